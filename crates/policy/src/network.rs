//! The network decision, in two steps: may this destination be looked up at all, and may the address
//! that it led to be dialled.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use crate::settings::add;

use crate::address::{Class, classify, translated};
use crate::binding::Binding;
use crate::host::Host;
use crate::narrowing::{HeaderRule, Narrowing};
use crate::request::RequestRule;
use crate::rule::{NetworkRule, Rule, Target};

/// Rules with their presets expanded. The default denies everything.
#[derive(Clone, Debug, Default)]
pub struct NetworkPolicy {
    pub allow: Vec<Rule>,
    pub deny: Vec<Rule>,
    /// Ports of the host's loopback.
    pub host_ports: Vec<u16>,
    pub allow_requests: Vec<RequestRule>,
    pub deny_requests: Vec<RequestRule>,
    pub secrets: Vec<Binding>,
    /// A connection that no rule covers waits for one.
    pub asks: bool,
    pub narrowing: Narrowing,
    pub headers: Vec<HeaderRule>,
    /// A child's parent's, which has to agree to everything.
    pub above: Option<Arc<NetworkPolicy>>,
}

pub type Decision<T> = Result<T, Refusal>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Refusal {
    NoRule,
    Denied(Rule),
    /// By the client of the API.
    Narrowed,
    /// By a parent.
    Above(Box<Refusal>),
    /// A wildcard led to this private address.
    Private(IpAddr),
    /// The address is loopback, link-local, a metadata service or the host's own.
    Sensitive(IpAddr),
}

impl NetworkPolicy {
    /// A preset has to be expanded first.
    pub fn add(&mut self, rule: NetworkRule, allows: bool) {
        match rule {
            NetworkRule::Rule(rule) => add(if allows { &mut self.allow } else { &mut self.deny }, rule),
            NetworkRule::Request(rule) => {
                add(if allows { &mut self.allow_requests } else { &mut self.deny_requests }, rule)
            }
            NetworkRule::Preset(_) | NetworkRule::Agent(_) => {}
        }
    }

    pub fn denials(&self) -> Vec<String> {
        self.deny
            .iter()
            .map(ToString::to_string)
            .chain(self.deny_requests.iter().map(ToString::to_string))
            .collect()
    }

    pub fn lift_denial(&mut self, rule: &NetworkRule) {
        self.deny.retain(|known| !matches!(rule, NetworkRule::Rule(rule) if rule == known));
        self.deny_requests.retain(|known| !matches!(rule, NetworkRule::Request(rule) if rule == known));
    }

    /// Whether the gateway may have to open some connection's TLS.
    pub fn needs_authority(&self) -> bool {
        !(self.secrets.is_empty()
            && self.allow_requests.is_empty()
            && self.deny_requests.is_empty()
            && self.headers.is_empty())
            || self.above.as_deref().is_some_and(Self::needs_authority)
    }

    /// Where connections may go so that their requests can be judged.
    pub(crate) fn for_requests(&self) -> impl Iterator<Item = &Rule> {
        self.allow_requests
            .iter()
            .map(|rule| &rule.destination)
            .chain(self.secrets.iter().map(|secret| &secret.rule))
    }

    pub(crate) fn allows_outright(&self, host: &Host, port: u16) -> bool {
        (host.is_loopback() && self.host_ports.contains(&port))
            || self.allow.iter().any(|rule| rule.allows(host, port))
    }

    /// The ports at which `localhost` inside leads to the host's.
    pub fn all_host_ports(&self) -> impl Iterator<Item = u16> {
        let localhost = Host::Address(Ipv4Addr::LOCALHOST.into());
        let implied = self.for_requests().filter(move |rule| rule.host().as_ref() == Some(&localhost));
        self.host_ports.iter().copied().chain(implied.filter_map(|rule| rule.port))
    }

    /// Decides before any look-up, and returns the rule that allows the destination.
    pub fn decide(&self, host: &Host, port: u16) -> Decision<&Rule> {
        self.check_narrowing(host, port, None)?;
        self.check_denials(host, port)?;
        self.check_above(|above| above.decide(host, port).map(drop))?;
        let allowing = || self.allow.iter().chain(self.for_requests()).filter(|rule| rule.allows(host, port));
        let exact = allowing().find(|rule| matches!(rule.target, Target::Name(_)));
        exact.or_else(|| allowing().next()).ok_or(Refusal::NoRule)
    }

    /// Decides on an address that `host` led to. `own` says that it belongs to the machine Gabion runs on.
    pub fn decide_address(&self, host: &Host, port: u16, address: IpAddr, own: bool) -> Decision<()> {
        let rule = self.decide(host, port)?;
        self.check_above(|above| {
            // The parent's own connection would be judged as one to a host port.
            if host.is_loopback() && above.all_host_ports().any(|known| known == port) {
                above.decide_host_port(port)?;
            }
            above.decide_address(host, port, address, own)
        })?;
        let address = address.to_canonical();
        self.check_narrowing(host, port, Some(address))?;
        self.check_denials(&address.into(), port)?;
        // A rule on requests gives its address only by that address, or another name would get round it.
        let by_address = self.for_requests().filter(|_| *host == address.into());
        let mut ranges = self.allow.iter().chain(by_address).filter_map(|rule| match rule.target {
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

    /// For one of [`Self::all_host_ports`], which is tried at both of the host's loopback addresses.
    pub fn decide_host_port(&self, port: u16) -> Decision<()> {
        let loopback: [IpAddr; 2] = [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
        self.check_narrowing(&loopback[0].into(), port, None)?;
        self.check_above(|above| {
            above.all_host_ports().find(|known| *known == port).ok_or(Refusal::NoRule)?;
            above.decide_host_port(port)
        })?;
        loopback.into_iter().try_for_each(|address| self.check_denials(&address.into(), port))
    }

    /// Where the sandbox's loopback leads to the host's: `--host-port`, and rules with such an address and a port.
    pub fn loopback_ports(&self) -> Vec<(Option<IpAddr>, u16)> {
        let given = self.allow.iter().chain(self.for_requests()).filter_map(|rule| match rule.target {
            Target::Network(network)
                if network.addr().is_loopback() && network.prefix_len() == network.max_prefix_len() =>
            {
                Some((Some(network.addr()), rule.port?))
            }
            _ => None,
        });
        self.all_host_ports().map(|port| (None, port)).chain(given).collect()
    }

    /// The flag that would lift a refusal, and that leaves the rules on requests to the host's other port as they are.
    pub fn remedy(&self, refusal: &Refusal, host: &Host, port: u16) -> Option<String> {
        let is_limited = self.allow_requests.iter().any(|rule| rule.destination.covers(host));
        let exact = format!("--allow {}", gabion_base::text::word(host.with_port(port)));
        if is_limited && *refusal == Refusal::NoRule { Some(exact) } else { refusal.remedy(host, port) }
    }

    /// Whether some port of `host` is allowed.
    pub fn mentions(&self, host: &Host) -> bool {
        self.allow
            .iter()
            .chain(self.for_requests())
            .flat_map(Rule::ports)
            .any(|port| self.decide(host, port).is_ok())
    }

    fn check_above(&self, decide: impl FnOnce(&Self) -> Decision<()>) -> Decision<()> {
        self.above.as_deref().map_or(Ok(()), decide).map_err(|refusal| match refusal {
            Refusal::Above(_) => refusal,
            _ => Refusal::Above(Box::new(refusal)),
        })
    }

    fn check_narrowing(&self, host: &Host, port: u16, address: Option<IpAddr>) -> Decision<()> {
        self.narrowing.admits(host, port, address).then_some(()).ok_or(Refusal::Narrowed)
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
            Self::Denied(_) | Self::Narrowed | Self::Above(_) => None,
        }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoRule => write!(out, "no rule allows it"),
            Self::Denied(rule) => write!(out, "the deny rule {rule} covers it"),
            Self::Narrowed => write!(out, "the sandbox's network settings in the API deny it"),
            Self::Above(refusal) => write!(out, "for a parent of the sandbox, {refusal}"),
            Self::Private(address) => write!(out, "a wildcard cannot lead to the private address {address}"),
            Self::Sensitive(address) => {
                write!(out, "{address} is this machine or its link, and no rule gives it")
            }
        }
    }
}
