//! The names of images and registries, with Docker's defaults.

use std::fmt;

use gabion_base::{Error, Result, text};

use crate::host::Host;
use crate::rule::split_port;

const HUB: &str = "docker.io";
const HUB_SERVER: &str = "registry-1.docker.io";
const HUB_ALIASES: [&str; 3] = ["index.docker.io", "registry.hub.docker.com", HUB_SERVER];
const OFFICIAL: &str = "library/";
const LATEST: &str = "latest";

/// `HOST[:PORT]`
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Registry(String);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reference {
    pub registry: Registry,
    pub repository: String,
    pub version: Version,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Version {
    Tag(String),
    Digest(String),
}

/// `[REGISTRY=][http://]HOST[:PORT][/PREFIX]`
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mirror {
    pub of: Registry,
    pub registry: Registry,
    /// Empty, or with a slash at its end.
    pub prefix: String,
    pub is_plain: bool,
}

/// The hexadecimal part of a SHA-256 digest, which is safe as a file's name.
pub fn hex_of(digest: &str) -> Option<&str> {
    let is_hex =
        |hex: &&str| hex.len() == 64 && hex.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
    digest.strip_prefix("sha256:").filter(is_hex)
}

fn is_repository(path: &str) -> bool {
    let is_letter = |character: char| character.is_ascii_lowercase() || character.is_ascii_digit();
    let is_part = |part: &str| {
        part.starts_with(is_letter)
            && part.ends_with(is_letter)
            && part.split(is_letter).all(|between| {
                [".", "_", "__"].contains(&between) || between.bytes().all(|byte| byte == b'-')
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

    pub fn is_hub(&self) -> bool {
        self.0 == HUB
    }

    /// Where its API is.
    pub fn server(&self) -> &str {
        if self.is_hub() { HUB_SERVER } else { &self.0 }
    }

    pub fn is_loopback(&self) -> bool {
        Host::parse(split_port(&self.0).0).is_ok_and(|host| host.on_this_machine().is_loopback())
    }
}

impl Reference {
    pub fn parse(text: &str) -> Result<Self> {
        let refuse = |reason: &str| {
            Error::new(format!("`{}` is not the name of an image: {reason}", text::escape(text)))
                .fix("write [REGISTRY/]NAME[:TAG] or [REGISTRY/]NAME@sha256:DIGEST, such as python:3.13")
        };
        let name = text.strip_prefix("docker://").unwrap_or(text);
        let (name, digest) = name.split_once('@').map_or((name, None), |(name, digest)| (name, Some(digest)));
        let (name, tag) =
            name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((name, LATEST));
        let is_registry = |(first, _): &(&str, &str)| first.contains(['.', ':']) || *first == "localhost";
        let (registry, path) = name.split_once('/').filter(is_registry).unwrap_or((HUB, name));
        let registry = Registry::parse(registry).map_err(|_| refuse("its registry is no HOST[:PORT]"))?;
        let is_of_tag = |byte: u8| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte);
        if !is_repository(path) {
            return Err(refuse("it must be in lower-case letters and digits, with . _ - or / between them"));
        }
        if !(1..=128).contains(&tag.len()) || tag.starts_with(['.', '-']) || !tag.bytes().all(is_of_tag) {
            return Err(refuse("its tag must be 1 to 128 letters, digits, dots, hyphens and underscores"));
        }
        let version = match digest {
            Some(digest) if hex_of(digest).is_none() => {
                return Err(refuse("its digest is not sha256: and 64 digits"));
            }
            Some(digest) => Version::Digest(digest.to_owned()),
            None => Version::Tag(tag.to_owned()),
        };
        let official = if registry.is_hub() && !path.contains('/') { OFFICIAL } else { "" };
        Ok(Self { registry, repository: format!("{official}{path}"), version })
    }

    /// With nothing left out.
    pub fn full(&self) -> String {
        format!("{}/{}{}", self.registry, self.repository, self.ending())
    }

    fn ending(&self) -> String {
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
        let (of, place) = text.split_once('=').unwrap_or((HUB, text));
        let bare = place.strip_prefix("https://").or(place.strip_prefix("http://")).unwrap_or(place);
        let (registry, prefix) = bare.split_once('/').unwrap_or((bare, ""));
        let prefix = prefix.trim_matches('/');
        let prefix = if prefix == "v2" { "" } else { prefix.strip_prefix("v2/").unwrap_or(prefix) };
        let parsed = Registry::parse(of).and_then(|of| Ok((of, Registry::parse(registry)?)));
        let (of, registry) =
            parsed.ok().filter(|_| prefix.is_empty() || is_repository(prefix)).ok_or_else(|| {
                Error::new(format!("`{}` is not a mirror", text::escape(text)))
                    .fix("write [REGISTRY=]HOST[:PORT][/PREFIX], such as ghcr.io=mirror.example.com/ghcr")
            })?;
        let prefix = if prefix.is_empty() { String::new() } else { format!("{prefix}/") };
        Ok(Self { of, registry, prefix, is_plain: place.starts_with("http://") })
    }
}

impl fmt::Display for Registry {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.0)
    }
}

/// As people write it.
impl fmt::Display for Reference {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let short = self
            .repository
            .strip_prefix(OFFICIAL)
            .filter(|rest| !rest.contains('/'))
            .unwrap_or(&self.repository);
        let short = format!("{short}{}", self.ending());
        out.write_str(&if Self::parse(&short).as_ref() == Ok(self) { short } else { self.full() })
    }
}

impl fmt::Display for Mirror {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scheme = if self.is_plain { "http://" } else { "" };
        write!(out, "{}={scheme}{}/{}", self.of, self.registry, self.prefix)
    }
}
