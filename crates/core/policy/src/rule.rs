//! Parses and matches the rules for whole hosts.

use std::fmt;
use std::net::IpAddr;

use ipnet::IpNet;

use crate::host::{Host, HostName};
use crate::values::parse_port;

/// The ports that an allow rule opens when it names none.
pub(crate) const WEB_PORTS: [u16; 2] = [80, 443];

/// A set of hosts, with a port or without one. An allow rule with no port covers 80 and 443, and a deny rule
/// with none covers every port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    pub(crate) target: Target,
    pub(crate) port: Option<u16>,
}

/// The hosts that a rule covers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Target {
    Name(HostName),
    /// Every name below this one, but not the name itself.
    Below(HostName),
    /// Every name, but no address.
    AnyName,
    Network(IpNet),
}

impl Rule {
    /// Returns the rule for one host.
    pub fn exactly(host: Host, port: Option<u16>) -> Self {
        let target = match host {
            Host::Name(name) => Target::Name(name),
            Host::Address(address) => Target::Network(address.into()),
        };
        Self { target, port }
    }

    /// Returns the shortest rule that allows this destination.
    pub fn allowing(host: Host, port: u16) -> Self {
        let port = if WEB_PORTS.contains(&port) { None } else { Some(port) };
        Self::exactly(host, port)
    }

    /// Parses `HOSTS[:PORT]`. The error says what is wrong with the rule.
    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        let (target, port) = split_port(text);
        let port = port.map(parse_port).transpose().map_err(|error| error.message)?;
        Ok(Self { target: parse_target(target)?, port })
    }

    /// Returns the rule's host, if it covers only one.
    pub fn host(&self) -> Option<Host> {
        match &self.target {
            Target::Name(name) => Some(Host::Name(name.clone())),
            Target::Network(network) if network.prefix_len() == network.max_prefix_len() => {
                Some(network.addr().into())
            }
            _ => None,
        }
    }

    /// Applies [`Host::with_canonical_loopback`] to the rule's host. A rule for loopback has to name a port.
    pub(crate) fn with_canonical_loopback(self) -> Result<Self, &'static str> {
        match self.host().map(|host| host.with_canonical_loopback()) {
            Some(host) if host.is_loopback() && self.port.is_none() => {
                Err("a rule for this machine needs a port")
            }
            Some(host) => Ok(Self::exactly(host, self.port)),
            None => Ok(self),
        }
    }

    /// Returns the ports that the rule opens as an allow rule. A single port comes twice.
    pub fn ports(&self) -> [u16; 2] {
        self.port.map_or(WEB_PORTS, |port| [port; 2])
    }

    /// Whether this rule allows the hosts of another allow rule, on at least one of that rule's ports.
    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        let has_hosts = match (&self.target, &other.target) {
            (Target::AnyName, Target::Below(_)) => true,
            (ours, theirs) => ours == theirs || other.host().is_some_and(|host| self.covers(&host)),
        };
        has_hosts && other.ports().iter().any(|port| self.ports().contains(port))
    }

    /// Whether this rule allows everything that another allow rule does.
    pub(crate) fn contains(&self, other: &Self) -> bool {
        let has_hosts = match (&self.target, &other.target) {
            (Target::AnyName, Target::Below(_)) => true,
            (Target::Below(ours), Target::Below(theirs)) if theirs.is_below(ours) => true,
            (Target::Network(ours), Target::Network(theirs)) => ours.contains(theirs),
            (ours, theirs) => ours == theirs || other.host().is_some_and(|host| self.covers(&host)),
        };
        has_hosts && other.ports().iter().all(|port| self.ports().contains(port))
    }

    /// Whether `host` is one of the rule's hosts, whatever the port.
    pub(crate) fn covers(&self, host: &Host) -> bool {
        match (&self.target, host) {
            (Target::Name(exact), Host::Name(name)) => exact == name,
            (Target::Below(parent), Host::Name(name)) => name.is_below(parent),
            (Target::AnyName, Host::Name(_)) => true,
            (Target::Network(network), Host::Address(address)) => network.contains(address),
            _ => false,
        }
    }

    /// Whether the rule matches a destination as an allow rule.
    pub fn allows(&self, host: &Host, port: u16) -> bool {
        self.covers(host) && self.ports().contains(&port)
    }

    /// Whether the rule matches a destination as a deny rule. Unlike an allow rule, one with no port covers
    /// every port.
    pub(crate) fn denies(&self, host: &Host, port: u16) -> bool {
        self.covers(host) && self.port.is_none_or(|denied| denied == port)
    }
}

/// Splits `host:port`. A bare IPv6 address has no port.
pub fn split_port(text: &str) -> (&str, Option<&str>) {
    match text.rsplit_once(':') {
        Some((host, port)) if !host.contains(':') || host.ends_with(']') || host.contains('/') => {
            (host, Some(port))
        }
        _ => (text, None),
    }
}

fn parse_target(text: &str) -> Result<Target, &'static str> {
    if text == "*" {
        return Ok(Target::AnyName);
    }
    if let Some(parent) = text.strip_prefix("*.") {
        return HostName::parse(parent).map(Target::Below);
    }
    if text.contains('*') {
        return Err("`*` can only stand for the whole first part");
    }
    let Some((address, length)) = text.split_once('/') else {
        return Host::parse(text).map(|host| Rule::exactly(host, None).target);
    };
    let address: IpAddr = address.parse().map_err(|_| "it is not an address range")?;
    if address.to_canonical() != address {
        return Err("write an IPv4 range in IPv4 form");
    }
    let network = length.parse().ok().and_then(|length| IpNet::new(address, length).ok());
    let network = network.ok_or("the prefix length is out of range")?;
    if network.trunc() != network {
        return Err("the address has bits set beyond the prefix length");
    }
    Ok(Target::Network(network))
}

impl fmt::Display for Rule {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.target {
            Target::Name(name) => write!(out, "{name}"),
            Target::Below(parent) => write!(out, "*.{parent}"),
            Target::AnyName => write!(out, "*"),
            Target::Network(network) if network.prefix_len() < network.max_prefix_len() => {
                write!(out, "{network}")
            }
            Target::Network(IpNet::V6(single)) if self.port.is_some() => write!(out, "[{}]", single.addr()),
            Target::Network(single) => write!(out, "{}", single.addr()),
        }?;
        if let Some(port) = self.port {
            write!(out, ":{port}")?;
        }
        Ok(())
    }
}
