//! The network rules that a client of the API sets for its sandbox. They can only take away from what the
//! operator's rules allow.

use std::net::IpAddr;

use gabion_base::{Error, Result, text};

use crate::address::translated;
use crate::host::Host;
use crate::rule::{Rule, Target};

/// A client's allow and deny rules. Unlike the operator's rules, these cover every port unless they name one,
/// and allow beats deny.
#[derive(Clone, Debug, Default)]
pub struct Narrowing {
    pub(crate) allow: Vec<Rule>,
    pub(crate) deny: Vec<Rule>,
    /// Whether everything that no allow rule covers is denied.
    denies_the_rest: bool,
}

/// A header that the gateway sets in each encrypted request to a destination.
#[derive(Clone, Debug)]
pub struct HeaderRule {
    pub destination: Rule,
    pub name: String,
    pub value: String,
    /// The name and value of each secret that `value` holds.
    pub secrets: Vec<(String, String)>,
}

impl Rule {
    /// Parses a client's rule, which is a host, a wildcard or a range, with or without a port.
    pub fn parse_client_rule(text: &str) -> Result<Self> {
        let rule = Self::parse(text).map_err(|reason| {
            Error::new(format!("`{}` is not a network rule: {reason}", text::escape(text)))
                .fix("write a host, *.HOST, an address or a range")
        })?;
        match rule.host() {
            Some(host) => Ok(Self::exactly(host.with_canonical_loopback(), rule.port)),
            None => Ok(rule),
        }
    }

    /// Whether this is `0.0.0.0/0`, by which a client means every destination, names included.
    fn is_everything(&self) -> bool {
        let is_all = |network: &ipnet::IpNet| network.prefix_len() == 0 && network.addr().is_ipv4();
        self.port.is_none() && matches!(&self.target, Target::Network(network) if is_all(network))
    }

    /// Whether some host is covered by both rules. Ports are ignored.
    pub(crate) fn shares_hosts_with(&self, other: &Self) -> bool {
        match (&self.target, &other.target) {
            (Target::Network(ours), Target::Network(theirs)) => {
                ours.contains(theirs) || theirs.contains(ours)
            }
            (Target::Network(_), _) | (_, Target::Network(_)) => false,
            (Target::AnyName, _) | (_, Target::AnyName) => true,
            (Target::Below(ours), Target::Below(theirs)) => {
                ours == theirs || ours.is_below(theirs) || theirs.is_below(ours)
            }
            _ => {
                other.host().is_some_and(|host| self.covers(&host))
                    || self.host().is_some_and(|host| other.covers(&host))
            }
        }
    }
}

impl Narrowing {
    /// Parses a client's lists. An allow list with no deny list beside it denies everything else.
    pub fn parse(allow: &[String], deny: &[String]) -> Result<Self> {
        let parse = |rules: &[String]| {
            rules.iter().map(|rule| Rule::parse_client_rule(rule)).collect::<Result<Vec<_>>>()
        };
        let allow = parse(allow)?;
        let deny = parse(deny)?;
        if allow.iter().any(Rule::is_everything) {
            return Ok(Self::default());
        }
        let denies_the_rest = deny.iter().any(Rule::is_everything) || (deny.is_empty() && !allow.is_empty());
        Ok(Self { allow, deny, denies_the_rest })
    }

    /// Returns the allow rules and the deny rules, as text.
    pub fn written(&self) -> [Vec<String>; 2] {
        let allow = self.allow.iter().map(ToString::to_string).collect();
        let mut deny: Vec<String> = self.deny.iter().map(ToString::to_string).collect();
        if self.denies_the_rest && deny.is_empty() {
            deny.push("0.0.0.0/0".to_owned());
        }
        [allow, deny]
    }

    /// Whether the client's rules let a connection through. `address` is what the host resolved to, once that
    /// is known.
    pub(crate) fn admits(&self, host: &Host, port: u16, address: Option<IpAddr>) -> bool {
        let direct = if let Host::Address(address) = host { Some(*address) } else { address };
        let behind_gateway = direct.and_then(|address| match address {
            IpAddr::V6(address) => translated(address).map(IpAddr::from),
            IpAddr::V4(_) => None,
        });
        let aliases: Vec<Host> = address.into_iter().chain(behind_gateway).map(Host::from).collect();
        // A client's allow rules match as deny rules do: one with no port covers every port.
        let covers = |rule: &Rule| aliases.iter().chain([host]).any(|alias| rule.denies(alias, port));
        if self.allow.iter().any(covers) {
            return true;
        }
        !self.denies_the_rest && !self.deny.iter().any(covers)
    }
}
