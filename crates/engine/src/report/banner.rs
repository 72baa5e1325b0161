//! What the user is told when a sandbox starts.

use std::collections::BTreeSet;

use gabion_base::{Error, text};
use gabion_policy::{Binding, Key, NetworkRule, Rule, Settings, VmAccel, WorkspaceMode};

use super::{error_lines, some_of};
use gabion_sandbox::config::Config;
use gabion_sandbox::messages::Started;

/// Names at most `limit` of `all`, and counts the rest.
fn at_most(limit: usize, all: &[String]) -> String {
    some_of(&all[..all.len().min(limit)], all.len())
}

/// Names the first few of a list and counts the rest, unless the list is empty.
fn unless_empty((first, total): &(Vec<String>, usize)) -> Option<String> {
    if *total == 0 { None } else { Some(some_of(first, *total)) }
}

/// The notices about a sandbox's settings that the user gets even when quiet.
pub fn settings_warnings(config: &Config) -> Vec<Vec<String>> {
    let mut warnings: Vec<Vec<String>> = config.warnings.iter().map(error_lines).collect();
    if config.has_flag(Key::VmAccel) && !config.capabilities().virtual_processor {
        let tier = config.isolation().name();
        warnings.push(vec![format!("--vm-accel does nothing in the {tier} tier; add --isolation microvm")]);
    }
    if let Some(file) = &config.untrusted {
        let ignored = at_most(5, &file.widenings);
        warnings.push(vec![
            format!("{} is not trusted, so these are ignored: {ignored}", text::path(&file.path)),
            "fix: read it, then run: gabion trust".to_owned(),
        ]);
    }
    warnings
}

/// What the user has to know of a start even when quiet, since a wall may not be where they think.
pub fn start_warnings(started: &Started) -> Vec<String> {
    started.unmatched_patterns.iter().map(|pattern| format!("{pattern} matches nothing")).collect()
}

pub fn lost_memory(reason: &Error) -> String {
    format!("the files are there, but not the processes: {}", reason.message)
}

pub fn needless_rule(rule: &str, whole_host: &str) -> String {
    format!("`{rule}` limits nothing, because the rule {whole_host} allows all of that host")
}

/// The lines that say what a sandbox that has just started can reach.
pub fn banner(config: &Config, started: &Started) -> Vec<String> {
    let rules = network_rules(&config.settings, started);
    let mut lines = vec![first_line(config, started, &rules)];
    add_credentials(&mut lines, config);
    if config.capabilities().virtual_processor && config.settings.vm_accel == Some(VmAccel::Emulated) {
        let line =
            "the microVM is emulated, so it is slow, and no security boundary beyond the process tier's";
        lines.push(line.to_owned());
    }
    lines.extend(config.notes.iter().cloned());
    for (rule, whole_host) in started.needless_rules.iter().take(3) {
        lines.push(needless_rule(rule, whole_host));
    }
    add_grants(&mut lines, &config.settings, &started.name);
    if rules.iter().any(|rule| rule.split(':').next() == Some("localhost")) {
        lines.push(
            "localhost is the sandbox's own; to reach a port of the host's, use --host-port".to_owned(),
        );
    }
    add_project_notes(&mut lines, started);

    let mut fallbacks = Vec::new();
    for limit in started.limits.iter().filter(|limit| limit.enforcement.is_fallback()) {
        fallbacks.push(format!("{} by {}", limit.resource.name(), limit.enforcement.describe()));
    }
    if !fallbacks.is_empty() {
        lines.push(format!("no cgroup, so it limits {} (see gabion doctor)", fallbacks.join(" and ")));
    }
    lines
}

/// All that the sandbox may connect to.
fn network_rules(settings: &Settings, started: &Started) -> Vec<String> {
    // A secret allows its whole destination, unless a rule says what may go there.
    let mut for_secrets = BTreeSet::new();
    for secret in settings.secrets.iter().filter(|secret| !has_rule_for(settings, secret)) {
        for_secrets.insert(Rule::allowing(secret.host.clone(), secret.port).to_string());
    }
    let mut rules = Vec::from_iter(for_secrets);
    rules.extend(started.agents.iter().map(|name| format!("@{name}")));
    rules.extend(settings.allow.iter().map(ToString::to_string));
    rules.extend(settings.host_ports.iter().map(|port| format!("host port {port}")));
    rules
}

fn has_rule_for(settings: &Settings, secret: &Binding) -> bool {
    let covers = |rule: &Rule| rule.allows(&secret.host, secret.port);
    let is_about_requests =
        |rule: &NetworkRule| matches!(rule, NetworkRule::Request(rule) if covers(rule.destination()));
    let is_about_host = |rule: &NetworkRule| matches!(rule, NetworkRule::Rule(rule) if covers(rule));
    settings.allow.iter().any(is_about_requests)
        || settings.allow.iter().chain(&settings.deny).any(is_about_host)
}

fn first_line(config: &Config, started: &Started, rules: &[String]) -> String {
    let image = config.image.as_ref().map(|image| format!(" in {}", image.name)).unwrap_or_default();
    let mut parts = vec![format!("{}: {} isolation{image}", started.name, config.isolation().name())];
    let files = match config.mode() {
        WorkspaceMode::Review => "changes held for review",
        WorkspaceMode::Live => "changes go straight to the project",
        WorkspaceMode::ReadOnly => "project read-only",
        WorkspaceMode::None => "no project",
    };
    parts.push(files.to_owned());
    if rules.is_empty() {
        parts.push("no network".to_owned());
    } else {
        parts.push(format!("network {}", at_most(4, rules)));
    }
    for port in &config.settings.publish {
        parts.push(format!("port {} at 127.0.0.1:{}", port.port, port.host_port));
    }
    if let Some(files) = unless_empty(&started.hidden) {
        parts.push(format!("{files} hidden"));
    }
    if let Some(files) = unless_empty(&started.redacted) {
        parts.push(format!("{files} redacted"));
    }
    parts.join(", ")
}

fn add_credentials(lines: &mut Vec<String>, config: &Config) {
    let mut secrets: Vec<String> = config.settings.secrets.iter().map(ToString::to_string).collect();
    secrets.extend(config.agents.iter().filter_map(|agent| agent.credential_name()));
    if !secrets.is_empty() {
        lines.push(format!("it has only placeholders for {}", at_most(4, &secrets)));
    }
    for agent in config.agents.iter().filter(|agent| agent.inside_login().is_some()) {
        lines.push(format!(
            "your {} login is inside, where any program can read its tokens",
            agent.profile().name
        ));
    }
}

/// Adds what the sandbox may ask of Gabion or of the user.
fn add_grants(lines: &mut Vec<String>, settings: &Settings, name: &str) {
    let tools: Vec<String> = settings.mcp.iter().map(ToString::to_string).collect();
    if !tools.is_empty() {
        lines.push(format!("it may call the MCP tools {}", at_most(6, &tools)));
    }
    if settings.delegate == Some(true) {
        lines.push("it may make child sandboxes, out of what it has".to_owned());
    }
    if settings.ask == Some(true) {
        lines.push(format!("other connections wait; decide in another terminal with: gabion ask {name}"));
    }
}

/// Adds how the sandbox's copy of the project differs from what the user might expect.
fn add_project_notes(lines: &mut Vec<String>, started: &Started) {
    if let Some(path) = &started.outer_git {
        lines.push(format!("it can read the whole repository's history, in {path}"));
    }
    if let Some(reason) = &started.not_copied {
        lines.push(format!(
            "the project was not copied, as {reason}, so what you do in it meanwhile shows inside"
        ));
    }
    if let Some(files) = unless_empty(&started.left_out) {
        lines.push(format!("it starts without {files}, which something keeps writing"));
    }
    for (objects, reason) in &started.unsearched_git {
        lines.push(format!(
            "git will not work inside, as {objects} cannot be searched for secrets ({reason}); --show with that path shows it as it is"
        ));
    }
    if let Some(files) = unless_empty(&started.secrets_in_git) {
        lines.push(format!("its copy of your stashes, reflogs and staged changes lacks {files}"));
    }
    if let Some(files) = unless_empty(&started.tracked_secrets) {
        lines.push(format!("git's history still has {files}, and the sandbox can read that"));
    }
}
