//! Parses the names of images and registries, with Docker's defaults.

use std::fmt;

use gabion_base::{Error, Result, text};

use crate::host::Host;
use crate::rule::split_port;

const HUB: &str = "docker.io";
const HUB_SERVER: &str = "registry-1.docker.io";
const HUB_ALIASES: [&str; 3] = ["index.docker.io", "registry.hub.docker.com", HUB_SERVER];
const OFFICIAL_PREFIX: &str = "library/";
const DEFAULT_TAG: &str = "latest";

/// An image registry, as `HOST[:PORT]` in lower case.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Registry(String);

/// The name of an image, with the defaults filled in.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reference {
    pub registry: Registry,
    pub repository: String,
    pub version: Version,
}

/// Which of a repository's images is meant.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Version {
    Tag(String),
    Digest(String),
}

/// A server to pull from in place of a registry, written `[REGISTRY=][http://]HOST[:PORT][/PREFIX]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mirror {
    /// The registry that is mirrored.
    pub of: Registry,
    /// The server that mirrors it.
    pub registry: Registry,
    /// What the mirror puts before each repository's name. It is empty, or ends with a slash.
    pub prefix: String,
    /// Whether the mirror is reached over plain HTTP.
    pub is_plain: bool,
}

/// Returns the hexadecimal part of a valid SHA-256 digest, which is safe to use as a file's name.
pub fn hex_of(digest: &str) -> Option<&str> {
    let is_hex =
        |hex: &&str| hex.len() == 64 && hex.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
    digest.strip_prefix("sha256:").filter(is_hex)
}

/// Whether `path` is a valid name for a repository, by the OCI Distribution Specification.
fn is_repository(path: &str) -> bool {
    let is_alphanumeric = |character: char| character.is_ascii_lowercase() || character.is_ascii_digit();
    let is_part = |part: &str| {
        part.starts_with(is_alphanumeric)
            && part.ends_with(is_alphanumeric)
            && part.split(is_alphanumeric).all(|separator| {
                [".", "_", "__"].contains(&separator) || separator.bytes().all(|byte| byte == b'-')
            })
    };
    path.len() <= 255 && path.split('/').all(is_part)
}

impl Registry {
    pub fn parse(text: &str) -> Result<Self> {
        let (host, port) = split_port(text);
        if Host::parse(host).is_err()
            || port.is_some_and(|port| !port.parse::<u16>().is_ok_and(|port| port > 0))
        {
            return Err(
                Error::new(format!("`{}` is not a registry", text::escape(text))).fix("write HOST[:PORT]")
            );
        }
        let text = text.to_ascii_lowercase();
        Ok(Self(if HUB_ALIASES.contains(&text.as_str()) { HUB.to_owned() } else { text }))
    }

    /// Whether this is Docker Hub.
    pub fn is_hub(&self) -> bool {
        self.0 == HUB
    }

    /// Returns the `HOST[:PORT]` that serves the registry's API.
    pub fn server(&self) -> &str {
        if self.is_hub() { HUB_SERVER } else { &self.0 }
    }

    pub fn is_loopback(&self) -> bool {
        Host::parse(split_port(&self.0).0).is_ok_and(|host| host.with_canonical_loopback().is_loopback())
    }
}

impl Reference {
    /// Parses `[REGISTRY/]NAME[:TAG][@sha256:DIGEST]`. A digest wins over a tag.
    pub fn parse(text: &str) -> Result<Self> {
        let invalid = |reason: &str| {
            Error::new(format!("`{}` is not the name of an image: {reason}", text::escape(text)))
                .fix("write [REGISTRY/]NAME[:TAG] or [REGISTRY/]NAME@sha256:DIGEST, such as python:3.13")
        };
        let name = text.strip_prefix("docker://").unwrap_or(text);
        let (name, digest) = match name.split_once('@') {
            Some((name, digest)) => (name, Some(digest)),
            None => (name, None),
        };
        // A colon with a slash after it starts the registry's port, and not a tag.
        let (name, tag) = match name.rsplit_once(':') {
            Some((name, tag)) if !tag.contains('/') => (name, tag),
            _ => (name, DEFAULT_TAG),
        };
        let (registry, path) = match name.split_once('/') {
            Some((first, rest)) if first.contains(['.', ':']) || first == "localhost" => (first, rest),
            _ => (HUB, name),
        };
        let registry = Registry::parse(registry).map_err(|_| invalid("its registry is no HOST[:PORT]"))?;
        let is_tag_byte = |byte: u8| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte);
        if !is_repository(path) {
            return Err(invalid("it must be in lower-case letters and digits, with . _ - or / between them"));
        }
        if !(1..=128).contains(&tag.len()) || tag.starts_with(['.', '-']) || !tag.bytes().all(is_tag_byte) {
            return Err(invalid("its tag must be 1 to 128 letters, digits, dots, hyphens and underscores"));
        }
        let version = match digest {
            Some(digest) if hex_of(digest).is_none() => {
                return Err(invalid("its digest is not sha256: and 64 digits"));
            }
            Some(digest) => Version::Digest(digest.to_owned()),
            None => Version::Tag(tag.to_owned()),
        };
        let official = if registry.is_hub() && !path.contains('/') { OFFICIAL_PREFIX } else { "" };
        Ok(Self { registry, repository: format!("{official}{path}"), version })
    }

    /// Formats the name with none of the defaults left out.
    pub fn full(&self) -> String {
        format!("{}/{}{}", self.registry, self.repository, self.version_suffix())
    }

    fn version_suffix(&self) -> String {
        match &self.version {
            Version::Tag(tag) => format!(":{tag}"),
            Version::Digest(digest) => format!("@{digest}"),
        }
    }
}

impl Version {
    pub fn as_str(&self) -> &str {
        let (Self::Tag(text) | Self::Digest(text)) = self;
        text
    }
}

impl Mirror {
    pub fn parse(text: &str) -> Result<Self> {
        let invalid = || {
            Error::new(format!("`{}` is not a mirror", text::escape(text)))
                .fix("write [REGISTRY=]HOST[:PORT][/PREFIX], such as ghcr.io=mirror.example.com/ghcr")
        };
        let (of, url) = text.split_once('=').unwrap_or((HUB, text));
        let without_scheme = url.strip_prefix("https://").or(url.strip_prefix("http://")).unwrap_or(url);
        let (registry, prefix) = without_scheme.split_once('/').unwrap_or((without_scheme, ""));
        let prefix = prefix.trim_matches('/');
        // `/v2` is the root of a registry's API, and no part of a repository's name.
        let prefix = if prefix == "v2" { "" } else { prefix.strip_prefix("v2/").unwrap_or(prefix) };
        let of = Registry::parse(of).map_err(|_| invalid())?;
        let registry = Registry::parse(registry).map_err(|_| invalid())?;
        if !prefix.is_empty() && !is_repository(prefix) {
            return Err(invalid());
        }
        let prefix = if prefix.is_empty() { String::new() } else { format!("{prefix}/") };
        Ok(Self { of, registry, prefix, is_plain: url.starts_with("http://") })
    }
}

impl fmt::Display for Registry {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.0)
    }
}

/// Writes the short form that people use, if that parses back to the same reference.
impl fmt::Display for Reference {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let short = self
            .repository
            .strip_prefix(OFFICIAL_PREFIX)
            .filter(|rest| !rest.contains('/'))
            .unwrap_or(&self.repository);
        let short = format!("{short}{}", self.version_suffix());
        out.write_str(&if Self::parse(&short).as_ref() == Ok(self) { short } else { self.full() })
    }
}

impl fmt::Display for Mirror {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scheme = if self.is_plain { "http://" } else { "" };
        write!(out, "{}={scheme}{}/{}", self.of, self.registry, self.prefix)
    }
}
