//! Expands presets such as `@npm` into rules, and builds a sandbox's network policy.
//!
//! A preset's hosts come from its tool's own settings, and from the tool's own defaults wherever it can be asked for
//! them. So a company's mirror works as well as the public registry. Only the settings of the user, of the system and
//! of the image count, since a project's could name any host at all.
//!
//! `rules` chooses among the modules of the tools. They search through a `Lookup`, which joins the host and the image.

mod apk;
mod apt;
mod cargo;
mod client_rules;
mod composer;
mod conda;
mod dnf;
mod go;
mod host;
mod hubs;
mod image;
mod java;
mod lookup;
mod npm;
mod nuget;
mod parse;
mod pip;
mod python;
mod rubygems;
mod rules;
mod system;

use std::collections::BTreeMap;

use gabion_base::{Error, Result};
use gabion_policy::{Host, NetworkPolicy, NetworkRule, Preset, Rule};
use gabion_store::Store;

use crate::config::{Config, Extensions};
pub(crate) use client_rules::add_client_rules;
use lookup::Lookup;
use rules::{find_rules, not_found};

/// The rules and secrets that each preset and agent stands for.
pub(crate) type Expansions = BTreeMap<String, Vec<String>>;

/// Returns the rules that `rule` stands for. A [`Preset`] can be expanded only with a `config`.
pub(crate) fn expand(
    store: &Store,
    extensions: &'static dyn Extensions,
    config: Option<&Config>,
    rule: &NetworkRule,
) -> Result<Vec<NetworkRule>> {
    match rule {
        NetworkRule::Preset(preset) => {
            let Some(config) = config else { return Err(Error::new(format!("{rule} cannot be used here"))) };
            let rules = find_rules(*preset, &Lookup::new(store, config, true));
            // A build's presets are for all of its stages, and a stage need not have every tool. A denial always has to
            // take effect.
            let may_be_empty = config.additions.is_build_step && !config.settings.deny.contains(rule);
            if rules.is_empty() && !may_be_empty {
                return Err(not_found(*preset, config.image.is_some()));
            }
            Ok(rules.into_iter().map(NetworkRule::Rule).collect())
        }
        NetworkRule::Agent(name) => {
            let mut rules = Vec::new();
            for inner in extensions.agent_profile(name)?.all_rules()? {
                // An agent's profile cannot bring in another's.
                if !matches!(inner, NetworkRule::Agent(_)) {
                    rules.extend(expand(store, extensions, config, &inner)?);
                }
            }
            Ok(rules)
        }
        rule => Ok(vec![rule.clone()]),
    }
}

/// Returns the policy that the sandbox's rules and its agents' come to, and what each preset and agent stands for.
pub fn network_policy(store: &Store, config: &Config) -> Result<(NetworkPolicy, Expansions)> {
    let settings = &config.settings;
    let mut expansions = Expansions::new();
    if config.is_offline {
        return Ok((NetworkPolicy::default(), expansions));
    }
    let mut policy = NetworkPolicy {
        host_ports: settings.host_ports.clone(),
        secrets: config.bindings().cloned().collect(),
        asks: settings.ask == Some(true),
        ..NetworkPolicy::default()
    };
    for rule in &settings.allow {
        let expanded = add_expanded(&mut policy, store, config, rule, true)?;
        if matches!(rule, NetworkRule::Preset(_) | NetworkRule::Agent(_)) {
            expansions.entry(rule.to_string()).or_default().extend(expanded);
        }
    }
    for agent in &config.agents {
        let expansion = expansions.entry(format!("@{}", agent.profile().name)).or_default();
        for rule in agent.allowed() {
            expansion.extend(add_expanded(&mut policy, store, config, rule, true)?);
        }
        expansion.extend(agent.bindings().iter().map(ToString::to_string));
    }
    for rule in settings.deny.iter().chain(config.agents.iter().flat_map(|agent| agent.denied())) {
        add_expanded(&mut policy, store, config, rule, false)?;
    }
    if let Some(service) = &config.launch.service {
        add_client_rules(&mut policy, store, service)?;
    }
    Ok((policy, expansions))
}

/// Adds the rules that `rule` expands to, and returns them as text.
fn add_expanded(
    policy: &mut NetworkPolicy,
    store: &Store,
    config: &Config,
    rule: &NetworkRule,
    allows: bool,
) -> Result<Vec<String>> {
    let mut written = Vec::new();
    for expanded in expand(store, config.extensions, Some(config), rule)? {
        written.push(expanded.to_string());
        policy.add(expanded, allows);
    }
    Ok(written)
}

/// Returns the first of `candidates` that is not allowed yet, and that would allow the destination.
pub fn covering(
    store: &Store,
    config: &Config,
    candidates: &[Preset],
    host: &Host,
    port: u16,
) -> Option<Preset> {
    for &preset in candidates {
        if config.settings.allow.contains(&NetworkRule::Preset(preset)) {
            continue;
        }
        let rules = find_rules(preset, &Lookup::new(store, config, false));
        // Until it has used its registry once, cargo has not written down where that is.
        let is_unused_cargo = preset == Preset::Cargo && rules.is_empty() && port == 443;
        if is_unused_cargo || rules.iter().any(|rule| rule.allows(host, port)) {
            return Some(preset);
        }
    }
    None
}

/// Returns each preset with the rules that can be found for it without the network.
pub fn rules_without_fetching(
    store: &Store,
    config: &Config,
    presets: &[Preset],
) -> Vec<(Preset, Vec<Rule>)> {
    let lookup = Lookup::new(store, config, false);
    presets.iter().map(|&preset| (preset, find_rules(preset, &lookup))).collect()
}
