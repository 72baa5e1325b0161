//! The only parser of host names. Rules, DNS questions, TLS names and HTTP hosts all go through it, so they
//! cannot disagree about a name.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

// These limits follow from RFC 1035, section 2.3.4.
const MAX_NAME_LENGTH: usize = 253;
const MAX_LABEL_LENGTH: usize = 63;

/// A lower-case ASCII name with no trailing dot, which no resolver could read as an address.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct HostName(String);

impl HostName {
    /// Parses and normalizes a name. The error says what is wrong with it.
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        let name = text.strip_suffix('.').unwrap_or(text);
        if !name.is_ascii() {
            return Err("it is not ASCII (write an international name in its xn-- form)");
        }
        if name.len() > MAX_NAME_LENGTH {
            return Err("it is longer than 253 characters");
        }
        for label in name.split('.') {
            if label.is_empty() || label.len() > MAX_LABEL_LENGTH {
                return Err("each part between dots must have 1 to 63 characters");
            }
            if !label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-' || byte == b'_') {
                return Err("a name has only letters, digits, hyphens, underscores and dots");
            }
            if label.starts_with('-') || label.ends_with('-') {
                return Err("a part cannot start or end with a hyphen");
            }
        }
        let name = name.to_ascii_lowercase();
        if name.rsplit('.').next().is_some_and(is_number) {
            return Err("it ends in a number but is not a plain address");
        }
        Ok(Self(name))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Whether this is `localhost` or a name below it, all of which mean loopback (RFC 6761, section 6.3).
    pub fn is_localhost(&self) -> bool {
        self.0.rsplit('.').next() == Some("localhost")
    }

    /// Whether this is a proper subdomain of `parent`.
    pub fn is_below(&self, parent: &Self) -> bool {
        self.0.strip_suffix(&parent.0).is_some_and(|front| front.ends_with('.'))
    }
}

/// Whether a label is a decimal or hexadecimal number. `getaddrinfo` reads `127.1`, `2130706433` and
/// `0x7f000001` as addresses, so a name must not end in one.
fn is_number(label: &str) -> bool {
    match label.strip_prefix("0x") {
        Some(digits) => digits.bytes().all(|byte| byte.is_ascii_hexdigit()),
        None => label.bytes().all(|byte| byte.is_ascii_digit()),
    }
}

impl fmt::Display for HostName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

/// A host name or an IP address.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Host {
    Name(HostName),
    /// An address, which is never an IPv4 address in its IPv6 form.
    Address(IpAddr),
}

impl Host {
    /// Parses a name or an address. An IPv6 address may be in brackets.
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        if let Some(inner) = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
            let address: Ipv6Addr = inner.parse().map_err(|_| "it is not an IPv6 address")?;
            return Ok(Self::from(IpAddr::V6(address)));
        }
        match text.parse::<IpAddr>() {
            Ok(address) => Ok(Self::from(address)),
            Err(_) => HostName::parse(text).map(Self::Name),
        }
    }

    /// Whether this is a loopback address. The name `localhost` is not, until [`Self::with_canonical_loopback`] has
    /// replaced it.
    pub fn is_loopback(&self) -> bool {
        matches!(self, Self::Address(address) if address.is_loopback())
    }

    /// Replaces `localhost` and `::1` with `127.0.0.1`, because those are one host for secrets and for rules
    /// on requests.
    pub fn with_canonical_loopback(&self) -> Self {
        match self {
            Self::Name(name) if name.as_str() == "localhost" => Self::Address(Ipv4Addr::LOCALHOST.into()),
            Self::Address(IpAddr::V6(Ipv6Addr::LOCALHOST)) => Self::Address(Ipv4Addr::LOCALHOST.into()),
            other => other.clone(),
        }
    }

    /// Formats `host:port`, with brackets around an IPv6 address.
    pub fn with_port(&self, port: u16) -> String {
        match self {
            Self::Address(IpAddr::V6(address)) => format!("[{address}]:{port}"),
            _ => format!("{self}:{port}"),
        }
    }
}

impl From<IpAddr> for Host {
    fn from(address: IpAddr) -> Self {
        Self::Address(address.to_canonical())
    }
}

impl fmt::Display for Host {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => name.fmt(formatter),
            Self::Address(address) => address.fmt(formatter),
        }
    }
}
