//! The network decision, in two steps: may this destination be looked up at all, and may the address
//! that it led to be dialled.

use std::fmt;
use std::net::IpAddr;

use crate::address::{Class, classify, translated};
use crate::host::Host;
use crate::rule::{Rule, Target};

/// Rules with their presets expanded. The default denies everything.
#[derive(Clone, Debug, Default)]
pub struct NetworkPolicy {
    pub allow: Vec<Rule>,
    pub deny: Vec<Rule>,
    /// Ports of the host's loopback.
    pub host_ports: Vec<u16>,
}

pub type Decision<T> = Result<T, Refusal>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Refusal {
    NoRule,
    Denied(Rule),
    /// A wildcard led to this private address.
    Private(IpAddr),
    /// The address is loopback, link-local, a metadata service or the host's own.
    Sensitive(IpAddr),
}

impl NetworkPolicy {
    /// Decides before any look-up, and returns the rule that allows the destination.
    pub fn decide(&self, host: &Host, port: u16) -> Decision<&Rule> {
        self.check_denials(host, port)?;
        let allowing = || self.allow.iter().filter(|rule| rule.allows(host, port));
        let exact = allowing().find(|rule| matches!(rule.target, Target::Name(_)));
        exact.or_else(|| allowing().next()).ok_or(Refusal::NoRule)
    }

    /// Decides on an address that `host` led to. `own` says that it belongs to the machine Gabion runs on.
    pub fn decide_address(&self, host: &Host, port: u16, address: IpAddr, own: bool) -> Decision<()> {
        let rule = self.decide(host, port)?;
        let address = address.to_canonical();
        self.check_denials(&address.into(), port)?;
        let mut ranges = self.allow.iter().filter_map(|rule| match rule.target {
            Target::Network(network) if rule.allows(&address.into(), port) => Some(network),
            _ => None,
        });
        match classify(address) {
            Class::Loopback if self.host_ports.contains(&port) => Ok(()),
            class if own || matches!(class, Class::Loopback | Class::Restricted) => {
                // A broad range that happens to contain the address does not count as giving it.
                let given = ranges.any(|range| {
                    range.prefix_len() == range.max_prefix_len()
                        || (class == Class::Loopback && classify(range.network()) == class)
                });
                if given { Ok(()) } else { Err(Refusal::Sensitive(address)) }
            }
            Class::Private if !matches!(rule.target, Target::Name(_)) && ranges.next().is_none() => {
                Err(Refusal::Private(address))
            }
            _ => Ok(()),
        }
    }

    /// Where the sandbox's loopback leads to the host's: `--host-port`, and rules with such an address and a port.
    pub fn loopback_ports(&self) -> Vec<(Option<IpAddr>, u16)> {
        let given = self.allow.iter().filter_map(|rule| match rule.target {
            Target::Network(network)
                if network.addr().is_loopback() && network.prefix_len() == network.max_prefix_len() =>
            {
                Some((Some(network.addr()), rule.port?))
            }
            _ => None,
        });
        self.host_ports.iter().map(|port| (None, *port)).chain(given).collect()
    }

    /// Whether some port of `host` is allowed.
    pub fn mentions(&self, host: &Host) -> bool {
        let ports = |rule: &Rule| rule.port.map_or(crate::rule::WEB_PORTS, |port| [port; 2]);
        self.allow.iter().flat_map(ports).any(|port| self.decide(host, port).is_ok())
    }

    fn check_denials(&self, host: &Host, port: u16) -> Decision<()> {
        let behind_gateway = match host {
            Host::Address(IpAddr::V6(address)) => {
                translated(*address).map(|inner| Host::Address(inner.into()))
            }
            _ => None,
        };
        let denies = |rule: &&Rule| {
            rule.denies(host, port) || behind_gateway.iter().any(|inner| rule.denies(inner, port))
        };
        self.deny.iter().find(denies).map_or(Ok(()), |rule| Err(Refusal::Denied(rule.clone())))
    }
}

impl Refusal {
    /// The flag that would lift this refusal, if there is one.
    pub fn remedy(&self, host: &Host, port: u16) -> Option<String> {
        let allow = |host: Host| {
            format!("--allow {}", gabion_base::text::word(Rule::allowing(host, port).to_string()))
        };
        match self {
            Self::NoRule | Self::Private(_) => Some(allow(host.clone())),
            Self::Sensitive(address) if address.is_loopback() => Some(format!("--host-port {port}")),
            Self::Sensitive(address) => Some(allow((*address).into())),
            Self::Denied(_) => None,
        }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoRule => write!(out, "no rule allows it"),
            Self::Denied(rule) => write!(out, "the deny rule {rule} covers it"),
            Self::Private(address) => write!(out, "a wildcard cannot lead to the private address {address}"),
            Self::Sensitive(address) => {
                write!(out, "{address} is this machine or its link, and no rule gives it")
            }
        }
    }
}
