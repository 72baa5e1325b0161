//! Parses `--secret` and `--secret-from`, which say where a secret may go and where its value comes from.

use std::fmt;
use std::path::PathBuf;

use gabion_base::{Error, Result, text};

use crate::host::Host;
use crate::paths::Anchors;
use crate::rule::{Rule, split_port};
use crate::values::parse_port;

/// The prefixes of vendors' keys. Some programs check the prefix, so a placeholder keeps it.
#[rustfmt::skip]
const PUBLIC_PREFIXES: [&str; 17] = [
    "AIza", "gho_", "ghp_", "ghs_", "ghu_", "github_pat_", "glpat-", "hf_", "ksk_", "npm_", "sk-ant-api03-",
    "sk-ant-oat01-", "sk-ant-", "sk-proj-", "sk-", "xoxb-", "xoxp-",
];

/// A secret's name, with one destination to which it may be sent.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Binding {
    pub name: String,
    pub host: Host,
    pub port: u16,
    /// Whether the secret may be sent over plain HTTP.
    pub is_plain: bool,
    /// The rule that allows connections to the destination.
    pub(crate) rule: Rule,
}

/// A secret's name, with where its value comes from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SecretSource {
    pub name: String,
    pub source: Source,
}

/// Where on the host a secret's value comes from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    Variable(String),
    File(PathBuf),
    Command(String),
}

/// Returns the text that a sandbox sees in place of a secret. It is the same in every sandbox, so that one
/// that was saved in a file still works after a restart or a fork.
pub fn placeholder(name: &str, value: &str) -> String {
    let prefix = PUBLIC_PREFIXES.into_iter().find(|prefix| value.starts_with(prefix)).unwrap_or_default();
    format!("{prefix}gabionplaceholder{}", &gabion_base::digest(name.as_bytes())[..23])
}

fn default_port(is_plain: bool) -> u16 {
    if is_plain { 80 } else { 443 }
}

pub(crate) fn is_variable_name(name: &str) -> bool {
    name.starts_with(|first: char| !first.is_ascii_digit())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
}

impl Binding {
    /// Parses `NAME@[http://]HOST[:PORT]`.
    pub fn parse(value: &str) -> Result<Self> {
        // A value that is malformed may be the secret itself, so the error does not repeat it.
        match value.split_once('@').filter(|(name, _)| is_variable_name(name)) {
            Some((name, destination)) => Self::new(name, destination),
            None => Err(Error::new("a secret needs the name of a variable, and a host")
                .fix("write NAME@HOST[:PORT], such as GITHUB_TOKEN@api.github.com, and never the value")),
        }
    }

    /// Parses what [`fmt::Display`] has written. Unlike [`Self::parse`] it takes any name, because an agent's
    /// login has a name that no variable could have.
    pub(crate) fn parse_stored(value: &str) -> Result<Self> {
        match value.rsplit_once('@') {
            Some((name, destination)) => Self::new(name, destination),
            None => Self::parse(value),
        }
    }

    /// Binds the secret `name` to a destination of the form `[http://]HOST[:PORT]`.
    pub fn new(name: &str, destination: &str) -> Result<Self> {
        let invalid = |reason: &str| {
            Error::new(format!("`{}` is no destination for {name}: {reason}", text::escape(destination)))
                .fix("name one host, as HOST[:PORT], or as http://HOST[:PORT] if the secret may go there unencrypted")
        };
        let (is_plain, authority) = match destination.split_once("://") {
            Some(("http", rest)) => (true, rest),
            Some(("https", rest)) => (false, rest),
            Some(_) => return Err(invalid("secrets go only in HTTP requests")),
            None => (false, destination),
        };
        if authority.trim_end_matches('/').contains(['*', '/']) {
            return Err(invalid("it has a wildcard, a path or a range"));
        }
        let (host, port) = split_port(authority.trim_end_matches('/'));
        let host = Host::parse(host).map_err(invalid)?.with_canonical_loopback();
        let port = match port {
            Some(port) => parse_port(port).map_err(|error| invalid(&error.message))?,
            None => default_port(is_plain),
        };
        Ok(Self {
            name: name.to_owned(),
            rule: Rule::exactly(host.clone(), Some(port)),
            host,
            port,
            is_plain,
        })
    }

    /// Returns the rule that allows connections to the destination.
    pub fn rule(&self) -> &Rule {
        &self.rule
    }
}

impl fmt::Display for Binding {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scheme = if self.is_plain { "http://" } else { "" };
        let port = if self.port == default_port(self.is_plain) { None } else { Some(self.port) };
        write!(out, "{}@{scheme}{}", self.name, Rule::exactly(self.host.clone(), port))
    }
}

impl SecretSource {
    /// Parses `NAME=env:VARIABLE`, `NAME=file:PATH` or `NAME=cmd:COMMAND`.
    pub fn parse(value: &str, anchors: Anchors<'_>) -> Result<Self> {
        let invalid = || {
            Error::new("this is not the source of a secret")
                .fix("write NAME=env:VARIABLE, NAME=file:PATH or NAME=cmd:COMMAND, and never the value")
        };
        let (name, source) = value.split_once('=').ok_or_else(invalid)?;
        let (kind, argument) = source.split_once(':').ok_or_else(invalid)?;
        if !is_variable_name(name) || argument.trim().is_empty() || argument.contains('\0') {
            return Err(invalid());
        }
        let source = match kind {
            "env" if is_variable_name(argument) => Source::Variable(argument.to_owned()),
            "file" => Source::File(anchors.resolve(argument)),
            "cmd" => Source::Command(argument.to_owned()),
            _ => return Err(invalid()),
        };
        Ok(Self { name: name.to_owned(), source })
    }
}

impl fmt::Display for SecretSource {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.source {
            Source::Variable(variable) => write!(out, "{}=env:{variable}", self.name),
            Source::File(path) => write!(out, "{}=file:{}", self.name, path.display()),
            Source::Command(command) => write!(out, "{}=cmd:{command}", self.name),
        }
    }
}
