//! Works out from a sandbox's log the narrowest settings under which it would have reached what it did.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use gabion_audit::{Event, Http, Reader};
use gabion_base::{Context, Result};
use gabion_policy::{Binding, Host, NetworkRule, Preset, Refusal, Rule};
use gabion_store::Store;

use gabion_sandbox::config::Config;
use gabion_sandbox::presets;

use crate::extensions::EXTENSIONS;

/// The presets that may be proposed for a refused host. One comes before any that includes it. Those with GitHub's or
/// Hugging Face's hosts are left out, since they would allow much more than one such host.
const PROPOSED_PRESETS: [Preset; 13] = [
    Preset::Apk,
    Preset::Apt,
    Preset::Cargo,
    Preset::Conda,
    Preset::Dnf,
    Preset::Go,
    Preset::Maven,
    Preset::Gradle,
    Preset::Npm,
    Preset::Yarn,
    Preset::NuGet,
    Preset::Pip,
    Preset::RubyGems,
];

/// The limit on the rules of each kind.
const MAX_RULES: usize = 200;

/// The settings that are proposed.
#[derive(Default)]
pub struct Proposal {
    pub allow: BTreeSet<String>,
    /// The rules that would have let the rest through. The sandbox chose those destinations, and nobody else did.
    pub refused: BTreeSet<String>,
    pub deny: BTreeSet<String>,
    pub secrets: BTreeSet<String>,
    pub agents: BTreeSet<String>,
    pub host_ports: BTreeSet<u16>,
    pub publish: BTreeSet<String>,
    /// Whether the log had more destinations than the proposal holds.
    pub is_cut: bool,
}

/// The policy that was in force at one point of the log.
#[derive(Default)]
struct LoggedPolicy {
    allow: Vec<NetworkRule>,
    secrets: Vec<Binding>,
    host_ports: Vec<u16>,
    presets: BTreeMap<String, Vec<String>>,
}

impl LoggedPolicy {
    /// Returns the name of the preset or the agent that a rule or a secret came from.
    fn preset_of(&self, written: &String) -> Option<&String> {
        self.presets.iter().find(|(_, expansion)| expansion.contains(written)).map(|(name, _)| name)
    }
}

/// A proposal while the log is being read.
#[derive(Default)]
struct ProposalBuilder {
    proposal: Proposal,
    policy: LoggedPolicy,
    reached: BTreeSet<(Host, u16)>,
    refused: BTreeSet<(Host, u16)>,
}

impl Proposal {
    pub fn from_log(store: &Store, log: &Path) -> Result<Self> {
        let mut reader = Reader::open(log).cannot_on("read", log)?;
        let mut builder = ProposalBuilder::default();
        while let Some(record) = reader.next_record().cannot_on("read", log)? {
            builder.add_event(record.event);
        }
        builder.finish(store)
    }
}

impl ProposalBuilder {
    fn is_full(&self) -> bool {
        let refusals = self.refused.len() + self.proposal.refused.len();
        self.proposal.allow.len().max(refusals) >= MAX_RULES * 2
    }

    fn add_event(&mut self, event: Event) {
        match event {
            Event::Policy { allow, deny, host_ports, publish, secrets, agents, presets, .. } => {
                let allow = allow.iter().filter_map(|rule| NetworkRule::parse(rule).ok()).collect();
                let secrets = secrets.iter().filter_map(|secret| Binding::parse(secret).ok()).collect();
                self.policy = LoggedPolicy { allow, secrets, host_ports, presets };
                self.proposal.deny = deny.into_iter().collect();
                self.proposal.publish = publish.into_iter().collect();
                self.proposal.agents = agents.into_iter().collect();
            }
            Event::Connect { .. } | Event::Http(_) if self.is_full() => self.proposal.is_cut = true,
            Event::Connect { host, port, allowed, inbound: false, address, reason, .. } => {
                let Ok(host) = Host::parse(&host) else { return };
                if allowed {
                    let address = address.and_then(|address| Host::parse(&address).ok());
                    self.add_reached(&host, port, address);
                    self.reached.insert((host, port));
                } else if reason.is_some_and(|reason| is_for_lack_of_rule(&reason))
                    && self.refused.len() < MAX_RULES
                {
                    self.refused.insert((host, port));
                }
            }
            Event::Http(Http { rule: Some(rule), .. }) if self.proposal.refused.len() < MAX_RULES => {
                self.proposal.refused.insert(rule);
            }
            _ => {}
        }
    }

    /// Proposes the secrets, ports and rules that a connection has used.
    fn add_reached(&mut self, host: &Host, port: u16, address: Option<Host>) {
        let Self { proposal, policy, .. } = self;
        let canonical_host = host.with_canonical_loopback();
        for secret in policy.secrets.iter().filter(|secret| secret.rule().allows(&canonical_host, port)) {
            let written = secret.to_string();
            if policy.preset_of(&written).is_none() {
                proposal.secrets.insert(written);
            }
        }
        let resolved = address.as_ref().filter(|address| *address != host);
        let is_loopback = host.is_loopback() || resolved.is_some_and(Host::is_loopback);
        if is_loopback && policy.host_ports.contains(&port) {
            proposal.host_ports.insert(port);
        }
        for rule in &policy.allow {
            let Some(narrowest) = narrowest_form(rule, host, port, resolved) else { continue };
            let proposed = policy.preset_of(&rule.to_string()).cloned().unwrap_or(narrowest);
            let comes_with_agent =
                proposed.strip_prefix('@').is_some_and(|name| proposal.agents.contains(name));
            if !comes_with_agent {
                proposal.allow.insert(proposed);
            }
        }
    }

    /// Proposes rules for the destinations that were never reached, and drops what need not be written.
    fn finish(self, store: &Store) -> Result<Proposal> {
        let Self { mut proposal, reached, refused, .. } = self;
        let config = Config::with_defaults(store, EXTENSIONS, Path::new("."))?;
        let preset_rules = if refused.is_subset(&reached) {
            Vec::new()
        } else {
            presets::rules_without_fetching(store, &config, &PROPOSED_PRESETS)
        };
        for (host, port) in refused.difference(&reached) {
            let covering =
                preset_rules.iter().find(|(_, rules)| rules.iter().any(|rule| rule.allows(host, *port)));
            let rule = match covering {
                Some((preset, _)) => preset.name().to_owned(),
                None => Rule::allowing(host.clone(), *port).to_string(),
            };
            proposal.refused.insert(rule);
        }
        let profiles = proposal.agents.iter().filter_map(|name| gabion_agents::profile(name).ok());
        let denials_of_agents: Vec<String> = profiles.flat_map(|profile| profile.deny).collect();
        proposal.deny.retain(|rule| !denials_of_agents.contains(rule));
        proposal.refused.retain(|rule| !proposal.allow.contains(rule));
        Ok(proposal)
    }
}

/// Returns the narrowest form of `rule` that still allows a connection, or `None` if the rule had no part in it.
/// `resolved` is the address that the host's name led to.
fn narrowest_form(rule: &NetworkRule, host: &Host, port: u16, resolved: Option<&Host>) -> Option<String> {
    match rule {
        NetworkRule::Rule(rule) if rule.allows(host, port) => {
            Some(Rule::allowing(host.clone(), port).to_string())
        }
        NetworkRule::Rule(rule) => {
            let address = resolved?;
            let is_for_address = rule.host().as_ref() == Some(address) && rule.allows(address, port);
            if is_for_address { Some(rule.to_string()) } else { None }
        }
        NetworkRule::Request(rule) if rule.destination().allows(&host.with_canonical_loopback(), port) => {
            Some(rule.to_string())
        }
        _ => None,
    }
}

/// Returns whether the reason in the log is one that an allow rule would remove.
fn is_for_lack_of_rule(reason: &str) -> bool {
    if Refusal::NoRule.to_string() == reason {
        return true;
    }
    let address = reason.rsplit(' ').next().and_then(|word| word.parse().ok());
    address.is_some_and(|address| Refusal::Private(address).to_string() == reason)
}
