//! The hosts of `@npm`, `@pip`, `@cargo` and `@apt`. Gabion lists none: it reads each tool's own settings
//! and asks the tool for its defaults, so a company's mirror works as well as the public registry.
//!
//! Only the user's and the system's settings count. A project's could name any host at all.

mod apt;
mod cargo;
mod npm;
mod pip;
mod tool;

use std::path::Path;

use gabion_base::{Error, Result};
use gabion_policy::{Host, NetworkPolicy, NetworkRule, Preset, Rule, split_port};
use gabion_store::Store;

use crate::config::Config;
use tool::Tools;

/// The run's network rules, with their presets expanded.
pub(crate) fn network_policy(store: &Store, config: &Config) -> Result<NetworkPolicy> {
    let expand = |rules: &[NetworkRule]| {
        let expanded = rules.iter().map(|rule| match rule {
            NetworkRule::Rule(rule) => Ok(vec![rule.clone()]),
            NetworkRule::Preset(preset) => rules_of(*preset, &Tools { store, config, may_fetch: true }),
        });
        expanded.collect::<Result<Vec<_>>>().map(|lists| lists.concat())
    };
    let settings = &config.settings;
    Ok(NetworkPolicy {
        allow: expand(&settings.allow)?,
        deny: expand(&settings.deny)?,
        host_ports: settings.host_ports.clone(),
    })
}

/// The first of `candidates` that is not allowed yet, and that would allow the destination.
pub(crate) fn covering(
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

fn rules_of(preset: Preset, tools: &Tools<'_>) -> Result<Vec<Rule>> {
    let urls = match preset {
        Preset::Apt => apt::urls(),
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
        let (name, tool) = (preset.name(), &preset.name()[1..]);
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
    let host = Host::parse(host).ok().filter(|_| scheme.ends_with("http") || scheme.ends_with("https"))?;
    Some(Rule::allowing(host, port.map_or(Some(443), |port| port.parse().ok())?))
}

fn read(path: impl AsRef<Path>) -> String {
    String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).into_owned()
}

/// The values of the settings in an INI text whose keys `wanted` picks. A value may go on over indented lines.
fn ini_values(text: &str, wanted: impl Fn(&str) -> bool) -> Vec<(String, String)> {
    let mut values: Vec<(String, String)> = Vec::new();
    for line in text.lines().filter(|line| !line.trim_start().starts_with(['#', ';'])) {
        match (line.split_once('='), values.last_mut()) {
            (_, Some((_, value)))
                if line.starts_with([' ', '\t']) && line.trim_start().starts_with("http") =>
            {
                *value += line
            }
            (Some((key, value)), _) => {
                values.push((key.trim().to_ascii_lowercase().replace('_', "-"), value.trim().to_owned()))
            }
            _ => {}
        }
    }
    values.retain(|(key, _)| wanted(key));
    values
}
