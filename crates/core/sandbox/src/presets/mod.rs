//! The hosts of `@npm`, `@pip`, `@cargo` and `@apt`. Gabion lists none: it reads each tool's own settings
//! and asks the tool for its defaults, so a company's mirror works as well as the public registry.
//!
//! Only the user's and the system's settings count. A project's could name any host at all.

mod apt;
mod cargo;
mod client_rules;
mod npm;
mod pip;
mod tool;

use std::collections::BTreeMap;
use std::path::Path;

use gabion_base::{Error, Result};
use gabion_policy::{Host, NetworkPolicy, NetworkRule, Preset, Rule, split_port};
use gabion_store::Store;

use crate::config::{Config, Extensions};
pub(crate) use client_rules::add_client_rules;
use tool::Tools;

/// The rules and secrets that each preset and agent stands for.
pub(crate) type Expansions = BTreeMap<String, Vec<String>>;

/// A package manager's preset needs the `config`.
pub(crate) fn expand(
    store: &Store,
    extensions: &'static dyn Extensions,
    config: Option<&Config>,
    rule: &NetworkRule,
) -> Result<Vec<NetworkRule>> {
    match rule {
        NetworkRule::Preset(preset) => {
            let config = config.ok_or_else(|| Error::new(format!("{rule} cannot be used here")))?;
            Ok(rules_of(*preset, &Tools { store, config, may_fetch: true })?
                .into_iter()
                .map(NetworkRule::Rule)
                .collect())
        }
        NetworkRule::Agent(name) => {
            let rules = extensions.agent_profile(name)?.all_rules()?;
            let expand_inner = |rule: &NetworkRule| match rule {
                NetworkRule::Agent(_) => Ok(Vec::new()),
                rule => expand(store, extensions, config, rule),
            };
            rules.iter().map(expand_inner).collect::<Result<Vec<_>>>().map(|lists| lists.concat())
        }
        rule => Ok(vec![rule.clone()]),
    }
}

/// The run's network rules and its agents', with their presets expanded.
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
        let written = rule.to_string();
        if written.starts_with('@') {
            expansions.entry(written).or_default().extend(expanded);
        }
    }
    for agent in &config.agents {
        for rule in agent.allowed() {
            let expanded = add_expanded(&mut policy, store, config, rule, true)?;
            expansions.entry(format!("@{}", agent.profile().name)).or_default().extend(expanded);
        }
    }
    for agent in &config.agents {
        expansions
            .entry(format!("@{}", agent.profile().name))
            .or_default()
            .extend(agent.bindings().iter().map(ToString::to_string));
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

/// The first of `candidates` that is not allowed yet, and that would allow the destination.
pub fn covering(
    store: &Store,
    config: &Config,
    candidates: &[Preset],
    host: &Host,
    port: u16,
) -> Option<Preset> {
    let covers = |preset: &Preset| match rules_of(*preset, &Tools { store, config, may_fetch: false }) {
        Ok(allow) => NetworkPolicy { allow, ..NetworkPolicy::default() }.decide(host, port).is_ok(),
        // Until it has used its registry once, cargo has not written down where that is.
        Err(_) => *preset == Preset::Cargo && port == 443,
    };
    candidates
        .iter()
        .copied()
        .filter(|preset| !config.settings.allow.contains(&NetworkRule::Preset(*preset)))
        .find(covers)
}

/// Returns the rules of those presets whose hosts can be found without the network.
pub fn rules_without_fetching(
    store: &Store,
    config: &Config,
    presets: &[Preset],
) -> Vec<(Preset, Vec<Rule>)> {
    let tools = Tools { store, config, may_fetch: false };
    presets.iter().filter_map(|preset| Some((*preset, rules_of(*preset, &tools).ok()?))).collect()
}

fn rules_of(preset: Preset, tools: &Tools<'_>) -> Result<Vec<Rule>> {
    let urls = match preset {
        Preset::Apt => apt::urls(tools.store, tools.config),
        Preset::Cargo => cargo::urls(tools),
        Preset::Npm => npm::urls(tools),
        Preset::Pip => pip::urls(tools),
    };
    let mut rules = Vec::new();
    for rule in urls.iter().filter_map(|url| rule_for(url)) {
        if !rules.contains(&rule) {
            rules.push(rule);
        }
    }
    if rules.is_empty() {
        let name = preset.name();
        let tool = &name[1..];
        return Err(Error::new(format!(
            "cannot find the hosts of {name}: {tool} is not installed, or names no registry"
        ))
        .fix(format!("check that {tool} works on the host, or name the hosts with --allow HOST")));
    }
    Ok(rules)
}

fn rule_for(url: &str) -> Option<Rule> {
    let (scheme, rest) = url.trim().trim_matches(['"', '\'']).split_once("://")?;
    let authority = rest.split(['/', '?', '#']).next()?.rsplit('@').next()?;
    let (host, port) = split_port(authority);
    if !scheme.ends_with("http") && !scheme.ends_with("https") {
        return None;
    }
    let port = match port {
        Some(port) => port.parse().ok()?,
        None => 443,
    };
    Some(Rule::allowing(Host::parse(host).ok()?, port))
}

fn read(path: impl AsRef<Path>) -> String {
    String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).into_owned()
}

/// The values of the settings in an INI text whose keys `wanted` picks. A value may go on over indented lines.
fn ini_values(text: &str, wanted: impl Fn(&str) -> bool) -> Vec<(String, String)> {
    let mut values: Vec<(String, String)> = Vec::new();
    for line in text.lines().filter(|line| !line.trim_start().starts_with(['#', ';'])) {
        let is_continuation = line.starts_with([' ', '\t']) && line.trim_start().starts_with("http");
        if is_continuation && let Some((_, value)) = values.last_mut() {
            value.push_str(line);
        } else if let Some((key, value)) = line.split_once('=') {
            values.push((key.trim().to_ascii_lowercase().replace('_', "-"), value.trim().to_owned()));
        }
    }
    values.retain(|(key, _)| wanted(key));
    values
}
