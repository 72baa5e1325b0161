//! `--secret` and `--secret-from`: where a secret may go, and where its value comes from.

use std::fmt;
use std::path::PathBuf;

use gabion_base::{Error, Result, text};

use crate::host::Host;
use crate::network::NetworkPolicy;
use crate::paths::Anchors;
use crate::request::Destination;
use crate::rule::{Rule, WEB_PORTS, split_port};
use crate::values::parse_port;

/// How vendors' keys begin. Some programs check that, so a placeholder begins the same way.
#[rustfmt::skip]
const PUBLIC_PREFIXES: [&str; 17] = [
    "AIza", "gho_", "ghp_", "ghs_", "ghu_", "github_pat_", "glpat-", "hf_", "ksk_", "npm_", "sk-ant-api03-",
    "sk-ant-oat01-", "sk-ant-", "sk-proj-", "sk-", "xoxb-", "xoxp-",
];

/// One destination of a secret.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Binding {
    pub name: String,
    pub host: Host,
    pub port: u16,
    /// It may go there over plain HTTP.
    pub is_plain: bool,
    /// Allows the destination.
    pub(crate) rule: Rule,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SecretSource {
    pub name: String,
    pub source: Source,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    Variable(String),
    File(PathBuf),
    Command(String),
}

/// The same in every sandbox, so that one saved in a file still works after a restart or a fork.
pub fn placeholder(name: &str, value: &str) -> String {
    let prefix = PUBLIC_PREFIXES.into_iter().find(|prefix| value.starts_with(prefix)).unwrap_or_default();
    format!("{prefix}gabionplaceholder{}", &gabion_base::digest(name.as_bytes())[..23])
}

pub(crate) fn is_variable_name(name: &str) -> bool {
    name.starts_with(|first: char| !first.is_ascii_digit())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
}

impl Binding {
    /// `NAME@[http://]HOST[:PORT]`
    pub fn parse(value: &str) -> Result<Self> {
        // What is not a name may be the secret itself, so it is not repeated.
        match value.split_once('@').filter(|(name, _)| is_variable_name(name)) {
            Some((name, destination)) => Self::new(name, destination),
            None => Err(Error::new("a secret needs the name of a variable, and a host")
                .fix("write NAME@HOST[:PORT], such as GITHUB_TOKEN@api.github.com, and never the value")),
        }
    }

    /// What [`fmt::Display`] has written. An agent's login has a name that no variable could have.
    pub(crate) fn parse_stored(value: &str) -> Result<Self> {
        value
            .rsplit_once('@')
            .map_or_else(|| Self::parse(value), |(name, destination)| Self::new(name, destination))
    }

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
        let host = Host::parse(host).map_err(invalid)?.on_this_machine();
        let port = port
            .map_or(Ok(if is_plain { 80 } else { 443 }), parse_port)
            .map_err(|error| invalid(&error.message))?;
        Ok(Self {
            name: name.to_owned(),
            rule: Rule::exactly(host.clone(), Some(port)),
            host,
            port,
            is_plain,
        })
    }

    pub fn rule(&self) -> &Rule {
        &self.rule
    }
}

impl fmt::Display for Binding {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (scheme, usual) = if self.is_plain { ("http://", 80) } else { ("", 443) };
        let port = Some(self.port).filter(|port| *port != usual);
        write!(out, "{}@{scheme}{}", self.name, Rule::exactly(self.host.clone(), port))
    }
}

impl SecretSource {
    /// `NAME=env:VARIABLE`, `NAME=file:PATH` or `NAME=cmd:COMMAND`
    pub fn parse(value: &str, anchors: Anchors<'_>) -> Result<Self> {
        let parsed =
            value.split_once('=').filter(|(name, _)| is_variable_name(name)).and_then(|(name, source)| {
                let source = match source
                    .split_once(':')
                    .filter(|(_, rest)| !rest.trim().is_empty() && !rest.contains('\0'))?
                {
                    ("env", variable) if is_variable_name(variable) => Source::Variable(variable.to_owned()),
                    ("file", path) => Source::File(anchors.resolve(path)),
                    ("cmd", command) => Source::Command(command.to_owned()),
                    _ => return None,
                };
                Some(Self { name: name.to_owned(), source })
            });
        parsed.ok_or_else(|| {
            Error::new("this is not the source of a secret")
                .fix("write NAME=env:VARIABLE, NAME=file:PATH or NAME=cmd:COMMAND, and never the value")
        })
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

impl NetworkPolicy {
    /// The secrets that may be sent there.
    pub fn secrets_for(&self, to: &Destination) -> impl Iterator<Item = &Binding> {
        let host = to.host.on_this_machine();
        let bound =
            self.secrets.iter().filter(move |binding| binding.host == host && binding.port == to.port);
        bound.filter(|binding| self.chain().skip(1).all(|above| above.secrets.contains(binding)))
    }

    /// Whether the sandbox's own credentials are kept back there. With those it could send what it has read to
    /// an account of someone else's.
    pub fn guards_credentials(&self, to: &Destination) -> bool {
        let is_web = WEB_PORTS.contains(&to.port) && !to.host.is_loopback();
        self.secrets_for(to).next().is_some()
            || self.headers_for(to).any(|rule| !rule.secrets.is_empty())
            || (is_web && self.secrets.iter().any(|binding| binding.host == to.host))
            || self.above.as_ref().is_some_and(|above| above.guards_credentials(to))
    }
}
