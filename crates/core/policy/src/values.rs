//! The values of settings that have a syntax of their own.

use std::fmt;
use std::path::PathBuf;

use gabion_base::{Error, Result, text};
use serde::{Deserialize, Serialize};

use crate::paths::Anchors;

/// Looks up `value` among named choices. `kind` says in the error what was expected.
pub(crate) fn one_of<T: Copy>(value: &str, kind: &str, choices: &[(&str, T)]) -> Result<T> {
    let found = choices.iter().find(|(name, _)| *name == value).map(|(_, choice)| *choice);
    found.ok_or_else(|| {
        let names: Vec<&str> = choices.iter().map(|(name, _)| *name).collect();
        Error::new(format!("`{}` is not {kind}", text::escape(value)))
            .fix(format!("use {}", names.join(", ")))
    })
}

/// A sandbox's tier, ordered from the weakest isolation to the strongest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Isolation {
    #[default]
    Process,
    Simulated,
    Wasm,
    Gvisor,
    Microvm,
}

impl Isolation {
    const NAMES: [(&str, Self); 5] = [
        ("process", Self::Process),
        ("simulated", Self::Simulated),
        ("wasm", Self::Wasm),
        ("gvisor", Self::Gvisor),
        ("microvm", Self::Microvm),
    ];

    pub fn parse(value: &str) -> Result<Self> {
        one_of(value, "an isolation tier of this version", &Self::NAMES)
    }

    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize].0
    }
}

/// How a microVM's processor is run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum VmAccel {
    #[default]
    Kvm,
    Emulated,
}

impl VmAccel {
    const NAMES: [(&str, Self); 2] = [("kvm", Self::Kvm), ("emulated", Self::Emulated)];

    pub fn parse(value: &str) -> Result<Self> {
        one_of(value, "a way to run a microVM", &Self::NAMES)
    }

    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize].0
    }
}

/// What a sandbox may do with its project, ordered from the least access to the most.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum WorkspaceMode {
    None,
    ReadOnly,
    #[default]
    Review,
    Live,
}

impl WorkspaceMode {
    const NAMES: [(&str, Self); 4] =
        [("none", Self::None), ("read-only", Self::ReadOnly), ("review", Self::Review), ("live", Self::Live)];

    pub fn parse(value: &str) -> Result<Self> {
        one_of(value, "a workspace mode", &Self::NAMES)
    }

    /// Returns how the project is mounted, or `None` if it is not.
    pub fn access(self) -> Option<Access> {
        match self {
            Self::None => None,
            Self::ReadOnly => Some(Access::ReadOnly),
            Self::Review => Some(Access::CopyOnWrite),
            Self::Live => Some(Access::ReadWrite),
        }
    }
}

impl fmt::Display for WorkspaceMode {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(Self::NAMES[*self as usize].0)
    }
}

/// Whether a sandbox can write to a path of the host, and whether its writes reach the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Access {
    ReadOnly,
    CopyOnWrite,
    ReadWrite,
}

impl Access {
    const NAMES: [(&str, Self); 3] =
        [("ro", Self::ReadOnly), ("cow", Self::CopyOnWrite), ("rw", Self::ReadWrite)];
}

/// A path of the host, `source`, that the sandbox sees at `target`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mount {
    pub source: PathBuf,
    pub target: PathBuf,
    pub access: Access,
}

impl Mount {
    /// Parses `SRC[:DST][:ro|rw|cow]`.
    pub fn parse(value: &str, anchors: Anchors<'_>) -> Result<Self> {
        let invalid = |reason: &str| {
            Error::new(format!("`{}` is not a mount: {reason}", text::escape(value)))
                .fix("write SRC[:DST][:ro|rw|cow], where DST is an absolute path")
        };
        let is_path = |part: &str| part.starts_with(['/', '~']);
        let (source, target, access) = match value.split(':').collect::<Vec<_>>()[..] {
            [source] => (source, source, "ro"),
            [source, target] if is_path(target) => (source, target, "ro"),
            [source, access] => (source, source, access),
            [source, target, access] if is_path(target) => (source, target, access),
            _ => return Err(invalid("its parts are not a source, an absolute path and a mode")),
        };
        if source.is_empty() {
            return Err(invalid("the source is empty"));
        }
        let access =
            one_of(access, "a mode or an absolute path", &Access::NAMES).map_err(|e| invalid(&e.message))?;
        Ok(Self { source: anchors.resolve(source), target: anchors.resolve(target), access })
    }
}

impl fmt::Display for Mount {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let access = Access::NAMES[self.access as usize].0;
        write!(out, "{}:{}:{access}", self.source.display(), self.target.display())
    }
}

pub(crate) fn parse_port(value: &str) -> Result<u16> {
    match value.parse() {
        Ok(port) if port != 0 && !value.starts_with('+') => Ok(port),
        _ => Err(Error::new(format!("`{}` is not a port", text::escape(value)))
            .fix("write a number from 1 to 65535")),
    }
}

/// A port of the sandbox, offered on the host's loopback.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Publish {
    pub host_port: u16,
    pub port: u16,
}

impl Publish {
    /// Parses `[HOSTPORT:]PORT`.
    pub fn parse(value: &str) -> Result<Self> {
        let (host_port, port) = value.split_once(':').unwrap_or((value, value));
        match (parse_port(host_port), parse_port(port)) {
            (Ok(host_port), Ok(port)) => Ok(Self { host_port, port }),
            _ => Err(Error::new(format!("`{}` is not a port to publish", text::escape(value)))
                .fix("write PORT or HOSTPORT:PORT, each from 1 to 65535; it is published on loopback")),
        }
    }
}

impl fmt::Display for Publish {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}:{}", self.host_port, self.port)
    }
}

/// An environment variable that `--env` gives to the sandbox.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Variable {
    pub name: String,
    /// The value, or `None` to pass on the caller's.
    pub value: Option<String>,
}

impl Variable {
    /// Parses `NAME[=VALUE]`.
    pub fn parse(text: &str) -> Result<Self> {
        let (name, value) = match text.split_once('=') {
            Some((name, value)) => (name, Some(value)),
            None => (text, None),
        };
        if name.is_empty()
            || text.contains('\0')
            || name.contains(|c: char| c.is_whitespace() || c.is_control())
        {
            // The value may be a secret, so only the name is repeated.
            return Err(Error::new(format!("`{}` is not a variable name", text::escape(name)))
                .fix("write NAME=VALUE, or NAME alone to pass on its current value"));
        }
        Ok(Self { name: name.to_owned(), value: value.map(str::to_owned) })
    }
}
