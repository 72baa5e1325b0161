//! Decides on connections, in two steps. [`NetworkPolicy::decide`] says whether a destination may be looked
//! up at all, and [`NetworkPolicy::decide_address`] whether the address that it resolved to may be dialled.

mod credentials;
mod requests;

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use ipnet::IpNet;

use crate::address::{Class, classify, translated};
use crate::binding::Binding;
use crate::host::Host;
use crate::lists::push_unique;
use crate::narrowing::{HeaderRule, Narrowing};
use crate::network_rule::NetworkRule;
use crate::request::RequestRule;
use crate::rule::{Rule, Target};

/// A sandbox's network rules, with their presets expanded. The default denies everything.
#[derive(Clone, Debug, Default)]
pub struct NetworkPolicy {
    pub allow: Vec<Rule>,
    pub deny: Vec<Rule>,
    /// The ports of the host's loopback that the sandbox may reach.
    pub host_ports: Vec<u16>,
    pub allow_requests: Vec<RequestRule>,
    pub deny_requests: Vec<RequestRule>,
    pub secrets: Vec<Binding>,
    /// Whether a connection that no rule covers waits for the user to add one.
    pub asks: bool,
    pub narrowing: Narrowing,
    pub headers: Vec<HeaderRule>,
    /// For a child sandbox, its parent's policy, which has to allow everything too.
    pub parent: Option<Arc<NetworkPolicy>>,
}

pub type Decision<T> = Result<T, Refusal>;

/// Why a connection is refused.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// No allow rule covers the destination.
    NoRule,
    /// This deny rule covers the destination.
    Denied(Rule),
    /// The rules of the API's client refuse the destination.
    Narrowed,
    /// An ancestor's policy refuses the destination, for this reason.
    ByParent(Box<Refusal>),
    /// A wildcard led to this private address.
    Private(IpAddr),
    /// The address is loopback, link-local, a metadata service or the host's own.
    Sensitive(IpAddr),
}

impl NetworkPolicy {
    /// Returns this policy, then its parent's, and so on up.
    pub(crate) fn chain(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |policy| policy.parent.as_deref())
    }

    /// Adds an allow rule if `allows` is set, and otherwise a deny rule. A preset is ignored, so it has to be
    /// expanded first.
    pub fn add(&mut self, rule: NetworkRule, allows: bool) {
        match rule {
            NetworkRule::Rule(rule) if allows => push_unique(&mut self.allow, rule),
            NetworkRule::Rule(rule) => push_unique(&mut self.deny, rule),
            NetworkRule::Request(rule) if allows => push_unique(&mut self.allow_requests, rule),
            NetworkRule::Request(rule) => push_unique(&mut self.deny_requests, rule),
            NetworkRule::Preset(_) | NetworkRule::Agent(_) => {}
        }
    }

    /// Returns every deny rule as text.
    pub fn denials(&self) -> Vec<String> {
        self.deny
            .iter()
            .map(ToString::to_string)
            .chain(self.deny_requests.iter().map(ToString::to_string))
            .collect()
    }

    /// Removes the deny rule that equals `rule`, if there is one.
    pub fn lift_denial(&mut self, rule: &NetworkRule) {
        match rule {
            NetworkRule::Rule(rule) => self.deny.retain(|denied| denied != rule),
            NetworkRule::Request(rule) => self.deny_requests.retain(|denied| denied != rule),
            NetworkRule::Preset(_) | NetworkRule::Agent(_) => {}
        }
    }

    /// Whether the gateway may have to intercept some connection's TLS, for which it needs a certificate
    /// authority.
    pub fn needs_certificate_authority(&self) -> bool {
        !self.secrets.is_empty()
            || !self.allow_requests.is_empty()
            || !self.deny_requests.is_empty()
            || !self.headers.is_empty()
            || self.parent.as_deref().is_some_and(Self::needs_certificate_authority)
    }

    /// Returns the destinations of rules on requests and of secrets. Connections may go there, so that their
    /// requests can be judged.
    pub(crate) fn inspected_destinations(&self) -> impl Iterator<Item = &Rule> {
        self.allow_requests
            .iter()
            .map(|rule| &rule.destination)
            .chain(self.secrets.iter().map(|secret| &secret.rule))
    }

    /// Returns every rule under which a connection may be made.
    pub(crate) fn connection_rules(&self) -> impl Iterator<Item = &Rule> {
        self.allow.iter().chain(self.inspected_destinations())
    }

    /// Whether a destination is allowed whatever its requests are. Deny rules are not looked at.
    pub(crate) fn allows_outright(&self, host: &Host, port: u16) -> bool {
        (host.is_loopback() && self.host_ports.contains(&port))
            || self.allow.iter().any(|rule| rule.allows(host, port))
    }

    /// Returns the ports at which `localhost` in the sandbox leads to the host's loopback.
    pub fn all_host_ports(&self) -> impl Iterator<Item = u16> {
        let localhost = Host::Address(Ipv4Addr::LOCALHOST.into());
        let implied =
            self.inspected_destinations().filter(move |rule| rule.host().as_ref() == Some(&localhost));
        self.host_ports.iter().copied().chain(implied.filter_map(|rule| rule.port))
    }

    /// Decides on a destination before any look-up, and returns the rule that allows it. A rule with the
    /// exact name is preferred, because it may lead to a private address and a wildcard may not.
    pub fn decide(&self, host: &Host, port: u16) -> Decision<&Rule> {
        self.check_narrowing(host, port, None)?;
        self.check_denials(host, port)?;
        if let Some(parent) = &self.parent {
            parent.decide(host, port).map_err(Refusal::by_parent)?;
        }
        let allowing = || self.connection_rules().filter(|rule| rule.allows(host, port));
        let exact = allowing().find(|rule| matches!(rule.target, Target::Name(_)));
        exact.or_else(|| allowing().next()).ok_or(Refusal::NoRule)
    }

    /// Decides on an address that `host` resolved to. `is_local` says that the address belongs to the machine
    /// on which Gabion runs.
    pub fn decide_address(&self, host: &Host, port: u16, address: IpAddr, is_local: bool) -> Decision<()> {
        let rule = self.decide(host, port)?;
        if let Some(parent) = &self.parent {
            // The parent's own connection would be judged as one to a host port.
            if host.is_loopback() && parent.has_host_port(port) {
                parent.decide_host_port(port).map_err(Refusal::by_parent)?;
            }
            parent.decide_address(host, port, address, is_local).map_err(Refusal::by_parent)?;
        }
        let address = address.to_canonical();
        self.check_narrowing(host, port, Some(address))?;
        self.check_denials(&address.into(), port)?;

        let class = classify(address);
        if class == Class::Loopback && self.host_ports.contains(&port) {
            return Ok(());
        }
        let ranges = self.ranges_allowing(host, port, address);
        if is_local || matches!(class, Class::Loopback | Class::Restricted) {
            // A broad range that happens to contain the address is not enough. The rule has to name the
            // address itself or, for a loopback address, a range of loopback addresses.
            let is_explicit = ranges.iter().any(|range| {
                range.prefix_len() == range.max_prefix_len()
                    || (class == Class::Loopback && classify(range.network()) == class)
            });
            if !is_explicit {
                return Err(Refusal::Sensitive(address));
            }
        } else if class == Class::Private && !matches!(rule.target, Target::Name(_)) && ranges.is_empty() {
            return Err(Refusal::Private(address));
        }
        Ok(())
    }

    /// Returns the ranges of the rules that allow `address`, when it is reached as `host`.
    fn ranges_allowing(&self, host: &Host, port: u16, address: IpAddr) -> Vec<IpNet> {
        let address = Host::from(address);
        let mut rules: Vec<&Rule> = self.allow.iter().collect();
        // A rule on requests counts only if the sandbox asked for the address itself. Otherwise a name that
        // resolves to the address would get round the rule.
        if *host == address {
            rules.extend(self.inspected_destinations());
        }
        let range_of = |rule: &Rule| match rule.target {
            Target::Network(range) if rule.allows(&address, port) => Some(range),
            _ => None,
        };
        rules.into_iter().filter_map(range_of).collect()
    }

    fn has_host_port(&self, port: u16) -> bool {
        self.all_host_ports().any(|host_port| host_port == port)
    }

    /// Decides on a connection to one of [`Self::all_host_ports`]. It is tried at both of the host's loopback
    /// addresses, so neither may be denied.
    pub fn decide_host_port(&self, port: u16) -> Decision<()> {
        let loopback_v4 = Host::Address(Ipv4Addr::LOCALHOST.into());
        let loopback_v6 = Host::Address(Ipv6Addr::LOCALHOST.into());
        self.check_narrowing(&loopback_v4, port, None)?;
        if let Some(parent) = &self.parent {
            if !parent.has_host_port(port) {
                return Err(Refusal::NoRule.by_parent());
            }
            parent.decide_host_port(port).map_err(Refusal::by_parent)?;
        }
        self.check_denials(&loopback_v4, port)?;
        self.check_denials(&loopback_v6, port)
    }

    /// Returns where the sandbox's loopback leads to the host's. A host port comes with no address, and a
    /// rule that names a loopback address and a port comes with that address.
    pub fn loopback_ports(&self) -> Vec<(Option<IpAddr>, u16)> {
        let of_rules = self.connection_rules().filter_map(|rule| match rule.target {
            Target::Network(network)
                if network.addr().is_loopback() && network.prefix_len() == network.max_prefix_len() =>
            {
                Some((Some(network.addr()), rule.port?))
            }
            _ => None,
        });
        self.all_host_ports().map(|port| (None, port)).chain(of_rules).collect()
    }

    /// Returns the flag that would lift a refusal. If the host has rules on requests, the flag names the
    /// port, so that those rules still hold on its other port.
    pub fn remedy(&self, refusal: &Refusal, host: &Host, port: u16) -> Option<String> {
        let has_request_rules = self.allow_requests.iter().any(|rule| rule.destination.covers(host));
        if has_request_rules && *refusal == Refusal::NoRule {
            return Some(format!("--allow {}", gabion_base::text::word(host.with_port(port))));
        }
        refusal.remedy(host, port)
    }

    /// Whether some port of `host` is allowed.
    pub fn allows_some_port_of(&self, host: &Host) -> bool {
        self.connection_rules().flat_map(Rule::ports).any(|port| self.decide(host, port).is_ok())
    }

    /// Whether a rule allows this very name, and not just a wildcard that covers it.
    pub fn allows_by_name(&self, host: &Host) -> bool {
        self.connection_rules().any(|rule| rule.host().as_ref() == Some(host))
    }

    /// If an allow or deny rule is about `address`, returns the last address of that rule's range.
    ///
    /// A range that is wider than a /8, such as `0.0.0.0/0`, is about no address in particular.
    pub fn end_of_range_about(&self, address: Ipv4Addr) -> Option<Ipv4Addr> {
        const MIN_PREFIX_LENGTH: u8 = 8;
        for policy in self.chain() {
            let denied_requests = policy.deny_requests.iter().map(|rule| &rule.destination);
            let rules = policy.connection_rules().chain(&policy.deny).chain(denied_requests);
            for rule in rules.chain(&policy.narrowing.allow).chain(&policy.narrowing.deny) {
                if let Target::Network(IpNet::V4(range)) = rule.target
                    && range.prefix_len() >= MIN_PREFIX_LENGTH
                    && range.contains(&address)
                {
                    return Some(range.broadcast());
                }
            }
        }
        None
    }

    /// Whether this policy allows at least one of the destinations that a client's rule covers.
    pub fn allows_some_of(&self, rule: &Rule) -> bool {
        match (rule.host(), rule.port) {
            (Some(host), port)
                if host.with_canonical_loopback().is_loopback() && !self.host_ports.is_empty() =>
            {
                port.is_none_or(|port| self.host_ports.contains(&port))
            }
            (Some(host), Some(port)) => self.decide(&host, port).is_ok(),
            (Some(host), None) => self.allows_some_port_of(&host),
            (None, _) => self.connection_rules().any(|allowed| allowed.shares_hosts_with(rule)),
        }
    }

    fn check_narrowing(&self, host: &Host, port: u16, address: Option<IpAddr>) -> Decision<()> {
        if self.narrowing.admits(host, port, address) { Ok(()) } else { Err(Refusal::Narrowed) }
    }

    /// Fails if a deny rule covers the host, or the IPv4 address to which a gateway would translate it.
    fn check_denials(&self, host: &Host, port: u16) -> Decision<()> {
        let behind_gateway = match host {
            Host::Address(IpAddr::V6(address)) => {
                translated(*address).map(|embedded| Host::Address(embedded.into()))
            }
            _ => None,
        };
        let denies = |rule: &&Rule| {
            rule.denies(host, port) || behind_gateway.iter().any(|embedded| rule.denies(embedded, port))
        };
        match self.deny.iter().find(denies) {
            Some(rule) => Err(Refusal::Denied(rule.clone())),
            None => Ok(()),
        }
    }
}

impl Narrowing {
    /// Returns the first allow rule of which the operator's policy, `ceiling`, allows nothing.
    pub fn first_rule_beyond(&self, ceiling: &NetworkPolicy) -> Option<&Rule> {
        self.allow.iter().find(|rule| !ceiling.allows_some_of(rule))
    }
}

impl Refusal {
    /// Turns a parent's refusal into its child's. However far up it began, it is wrapped only once.
    fn by_parent(self) -> Self {
        match self {
            Self::ByParent(_) => self,
            _ => Self::ByParent(Box::new(self)),
        }
    }

    /// Returns the flag that would lift this refusal, if there is one.
    pub fn remedy(&self, host: &Host, port: u16) -> Option<String> {
        let allow = |host: Host| {
            format!("--allow {}", gabion_base::text::word(Rule::allowing(host, port).to_string()))
        };
        match self {
            Self::NoRule | Self::Private(_) => Some(allow(host.clone())),
            Self::Sensitive(address) if address.is_loopback() => Some(format!("--host-port {port}")),
            Self::Sensitive(address) => Some(allow((*address).into())),
            Self::Denied(_) | Self::Narrowed | Self::ByParent(_) => None,
        }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoRule => write!(out, "no rule allows it"),
            Self::Denied(rule) => write!(out, "the deny rule {rule} covers it"),
            Self::Narrowed => write!(out, "the sandbox's network settings in the API deny it"),
            Self::ByParent(refusal) => write!(out, "for a parent of the sandbox, {refusal}"),
            Self::Private(address) => write!(out, "a wildcard cannot lead to the private address {address}"),
            Self::Sensitive(address) => {
                write!(out, "{address} is this machine or its link, and no rule gives it")
            }
        }
    }
}
