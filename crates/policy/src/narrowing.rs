//! What a client of the API makes of a sandbox's network. It can only take away from the operator's rules.

use std::net::IpAddr;

use gabion_base::{Error, Result, text};

use crate::address::translated;
use crate::host::Host;
use crate::network::NetworkPolicy;
use crate::request::Destination;
use crate::rule::{Rule, Target};

/// Unlike the operator's rules, these cover every port unless they name one, and allow beats deny.
#[derive(Clone, Debug, Default)]
pub struct Narrowing {
    allow: Vec<Rule>,
    deny: Vec<Rule>,
    denies_the_rest: bool,
}

/// A header that the gateway sets in each encrypted request to a destination.
#[derive(Clone, Debug)]
pub struct HeaderRule {
    pub destination: Rule,
    pub name: String,
    pub value: String,
    /// The secrets in the value, by name.
    pub secrets: Vec<(String, String)>,
}

impl Rule {
    /// A host, a wildcard or a range, with or without a port.
    pub fn of_client(rule: &str) -> Result<Self> {
        let here = |rule: Self| {
            rule.host().map_or(rule.clone(), |host| Self::exactly(host.on_this_machine(), rule.port))
        };
        Self::parse(rule).map(here).map_err(|reason| {
            Error::new(format!("`{}` is not a network rule: {reason}", text::escape(rule)))
                .fix("write a host, *.HOST, an address or a range")
        })
    }

    fn is_everything(&self) -> bool {
        let is_all = |network: &ipnet::IpNet| network.prefix_len() == 0 && network.addr().is_ipv4();
        self.port.is_none() && matches!(&self.target, Target::Network(network) if is_all(network))
    }

    fn shares_hosts_with(&self, other: &Self) -> bool {
        match (&self.target, &other.target) {
            (Target::Network(own), Target::Network(theirs)) => own.contains(theirs) || theirs.contains(own),
            (Target::Network(_), _) | (_, Target::Network(_)) => false,
            (Target::AnyName, _) | (_, Target::AnyName) => true,
            (Target::Below(own), Target::Below(theirs)) => {
                own == theirs || own.is_below(theirs) || theirs.is_below(own)
            }
            _ => [(self, other), (other, self)]
                .iter()
                .any(|(wide, narrow)| narrow.host().is_some_and(|host| wide.covers(&host))),
        }
    }
}

impl Narrowing {
    /// A list of what is allowed, with no denials beside it, denies the rest.
    pub fn parse(allow: &[String], deny: &[String]) -> Result<Self> {
        let parse =
            |rules: &[String]| rules.iter().map(|rule| Rule::of_client(rule)).collect::<Result<Vec<_>>>();
        let (allow, deny) = (parse(allow)?, parse(deny)?);
        if allow.iter().any(Rule::is_everything) {
            return Ok(Self::default());
        }
        let denies_the_rest = deny.iter().any(Rule::is_everything) || (deny.is_empty() && !allow.is_empty());
        Ok(Self { allow, deny, denies_the_rest })
    }

    /// Its allow rules, and its deny rules.
    pub fn written(&self) -> [Vec<String>; 2] {
        let rest = (self.denies_the_rest && self.deny.is_empty()).then(|| "0.0.0.0/0".to_owned());
        let texts = |rules: &[Rule]| rules.iter().map(ToString::to_string).collect::<Vec<_>>();
        [texts(&self.allow), texts(&self.deny).into_iter().chain(rest).collect()]
    }

    /// `address` is what the host led to, once that is known.
    pub(crate) fn admits(&self, host: &Host, port: u16, address: Option<IpAddr>) -> bool {
        let direct = if let Host::Address(address) = host { Some(*address) } else { address };
        let behind_gateway = direct.and_then(|address| match address {
            IpAddr::V6(address) => translated(address).map(IpAddr::from),
            IpAddr::V4(_) => None,
        });
        let names: Vec<Host> = address.into_iter().chain(behind_gateway).map(Host::from).collect();
        let covers = |rule: &Rule| names.iter().chain([host]).any(|name| rule.denies(name, port));
        self.allow.iter().any(covers) || !(self.denies_the_rest || self.deny.iter().any(covers))
    }

    /// The first thing that it allows, and of which `ceiling` allows nothing.
    pub fn beyond(&self, ceiling: &NetworkPolicy) -> Option<&Rule> {
        self.allow.iter().find(|rule| !ceiling.allows_some_of(rule))
    }
}

impl NetworkPolicy {
    pub fn allows_some_of(&self, rule: &Rule) -> bool {
        let mut own = self.allow.iter().chain(self.for_requests());
        match (rule.host(), rule.port) {
            (Some(host), port) if host.on_this_machine().is_loopback() && !self.host_ports.is_empty() => {
                port.is_none_or(|port| self.host_ports.contains(&port))
            }
            (Some(host), Some(port)) => self.decide(&host, port).is_ok(),
            (Some(host), None) => self.mentions(&host),
            (None, _) => own.any(|allowed| allowed.shares_hosts_with(rule)),
        }
    }

    pub fn headers_for(&self, to: &Destination) -> impl Iterator<Item = &HeaderRule> {
        let host = to.host.on_this_machine();
        self.headers.iter().filter(move |rule| {
            rule.destination.covers(&host) && rule.destination.port.unwrap_or(443) == to.port
        })
    }
}
