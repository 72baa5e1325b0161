//! The syntax of `--allow` and `--deny`.

use std::fmt;
use std::net::IpAddr;

use gabion_base::{Error, Result, text};
use ipnet::IpNet;

use crate::host::{Host, HostName};
use crate::values::parse_port;

/// The ports that an allow rule opens when it names none.
pub(crate) const WEB_PORTS: [u16; 2] = [80, 443];

/// A rule as the user wrote it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum NetworkRule {
    Rule(Rule),
    Preset(Preset),
}

/// A package manager, whose hosts are read from its own settings on this machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Preset {
    Apt,
    Cargo,
    Npm,
    Pip,
}

impl Preset {
    pub const ALL: [Self; 4] = [Self::Apt, Self::Cargo, Self::Npm, Self::Pip];

    pub fn name(self) -> &'static str {
        match self {
            Self::Apt => "@apt",
            Self::Cargo => "@cargo",
            Self::Npm => "@npm",
            Self::Pip => "@pip",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    pub(crate) target: Target,
    pub(crate) port: Option<u16>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Target {
    Name(HostName),
    /// Every name below this one, but not the name itself.
    Below(HostName),
    AnyName,
    Network(IpNet),
}

impl Rule {
    pub fn exactly(host: Host, port: Option<u16>) -> Self {
        let target = match host {
            Host::Name(name) => Target::Name(name),
            Host::Address(address) => Target::Network(address.into()),
        };
        Self { target, port }
    }

    /// The shortest rule that allows this destination.
    pub fn allowing(host: Host, port: u16) -> Self {
        Self::exactly(host, Some(port).filter(|port| !WEB_PORTS.contains(port)))
    }

    pub(crate) fn covers(&self, host: &Host) -> bool {
        match (&self.target, host) {
            (Target::Name(wanted), Host::Name(name)) => wanted == name,
            (Target::Below(parent), Host::Name(name)) => name.is_below(parent),
            (Target::AnyName, Host::Name(_)) => true,
            (Target::Network(network), Host::Address(address)) => network.contains(address),
            _ => false,
        }
    }

    pub(crate) fn allows(&self, host: &Host, port: u16) -> bool {
        self.covers(host) && self.port.map_or(WEB_PORTS.contains(&port), |wanted| wanted == port)
    }

    /// Unlike an allow rule, a deny rule with no port covers every port.
    pub(crate) fn denies(&self, host: &Host, port: u16) -> bool {
        self.covers(host) && self.port.is_none_or(|wanted| wanted == port)
    }
}

impl NetworkRule {
    pub fn parse(rule: &str) -> Result<Self> {
        let invalid =
            |reason: &str| Error::new(format!("`{}` is not a network rule: {reason}", text::escape(rule)));
        if rule.starts_with('@') {
            let names = Preset::ALL.map(Preset::name);
            let preset = Preset::ALL.into_iter().find(|preset| preset.name().eq_ignore_ascii_case(rule));
            return preset.map(Self::Preset).ok_or_else(|| {
                invalid("there is no such preset").fix(format!("use one of {}", names.join(", ")))
            });
        }
        if let Some((_, rest)) = rule.split_once("://") {
            let authority = rest.split(['/', '?', '#']).next().unwrap_or(rest);
            let host = text::escape(authority.rsplit('@').next().unwrap_or(authority));
            return Err(invalid("it is a URL").fix(format!("give the host alone: {host}")));
        }
        let forms = "write HOST[:PORT], *.HOST[:PORT], an address, a range such as 10.1.0.0/16, or a preset such as @npm";
        let (target, port) = split_port(rule);
        let port = port.map(parse_port).transpose().map_err(|error| invalid(&error.message).fix(forms))?;
        let target = parse_target(target).map_err(|reason| invalid(reason).fix(forms))?;
        Ok(Self::Rule(Rule { target, port }))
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

fn parse_target(text: &str) -> std::result::Result<Target, &'static str> {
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
    let address: IpAddr =
        address.parse().map_err(|_| "a rule has no path, and this is not an address range")?;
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
        self.port.map_or(Ok(()), |port| write!(out, ":{port}"))
    }
}

impl fmt::Display for NetworkRule {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rule(rule) => rule.fmt(formatter),
            Self::Preset(preset) => formatter.write_str(preset.name()),
        }
    }
}
