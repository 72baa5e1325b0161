//! What the user is told when a command has ended.

use std::collections::BTreeSet;

use gabion_base::text::count;
use gabion_policy::WorkspaceMode;
use gabion_policy::units::show_duration;
use gabion_review::ChangeCounts;
use gabion_sandbox::limits::Resource;
use gabion_sandbox::messages::Summary;
use gabion_sandbox::remains::EXPIRY;
use nix::sys::signal::Signal;

use super::{describe_tally, error_lines, left_behind, some_of};

/// The exit status of a command that was ended at its timeout.
const TIMED_OUT: u8 = 124;

/// Returns the notices that sum up a run. Errors and limits are reported even when quiet, since they explain the exit status.
/// `hints` has the lines that say which walls the command has met.
pub fn run_summary(
    mode: WorkspaceMode,
    summary: &Summary,
    hints: Vec<String>,
    quiet: bool,
    shows_next_steps: bool,
) -> Vec<Vec<String>> {
    let mut notices = error_notices(summary);
    if quiet {
        notices.push(limits_other_than_cpu(summary));
        return notices;
    }
    if summary.error.is_some() && summary.commands == 0 {
        notices.push(hints);
        return notices;
    }
    let mut lines = vec![format!(
        "{} after {}: {}",
        describe_ending(summary),
        show_duration(summary.duration),
        describe_activity(summary)
    )];
    lines.extend(summary.limits_hit.iter().map(|(_, message)| message.clone()));
    lines.extend(remedies(summary, None));
    lines.extend(hints);
    if let Some(reason) = &summary.sync_waits_because {
        lines.push(describe_waiting_sync(reason));
    }
    if summary.changed_in_mounts > 0 {
        lines.push(format!(
            "{} on the host through rw mounts: gabion log {} --type file",
            count(summary.changed_in_mounts, "change"),
            summary.name
        ));
    }
    lines.extend(left_behind(&summary.name, &summary.left_behind));
    if !summary.changes.is_empty() {
        lines.push(describe_changes(mode, summary));
        if shows_next_steps {
            lines.push(describe_fate_of_changes(mode, summary));
        }
    } else if mode >= WorkspaceMode::Review && !summary.kept {
        lines.push("no changes to the project".to_owned());
    }
    notices.push(lines);
    notices
}

/// Returns the notices that sum up a command in a lasting sandbox. They have only what explains a failure.
pub fn exec_summary(summary: &Summary, quiet: bool) -> Vec<Vec<String>> {
    let mut notices = error_notices(summary);
    let mut lines = limits_other_than_cpu(summary);
    if !quiet {
        lines.extend(describe_blocked(summary));
        lines.extend(remedies(summary, Some(&summary.name)));
    }
    notices.push(lines);
    notices
}

fn error_notices(summary: &Summary) -> Vec<Vec<String>> {
    summary.troubles.iter().chain(&summary.error).map(error_lines).collect()
}

fn limits_other_than_cpu(summary: &Summary) -> Vec<String> {
    let limits = summary.limits_hit.iter().filter(|(resource, _)| *resource != Resource::Cpus);
    limits.map(|(_, message)| message.clone()).collect()
}

fn describe_ending(summary: &Summary) -> String {
    let code = summary.code;
    match summary.signal {
        Some(_) if code == TIMED_OUT => "timed out".to_owned(),
        Some(number) => {
            let name = Signal::try_from(i32::from(number)).map_or("a signal", Signal::as_str);
            format!("killed by {name} ({code})")
        }
        None => format!("exited {code}"),
    }
}

fn describe_activity(summary: &Summary) -> String {
    let mut parts = vec![count(summary.commands, "command")];
    if summary.hosts_reached > 0 {
        parts.push(format!("{} reached", count(summary.hosts_reached, "host")));
    }
    parts.extend(describe_blocked(summary));
    parts.join(", ")
}

pub(super) fn describe_waiting_sync(reason: &str) -> String {
    format!("your latest edits have not reached the sandbox: sync waits, because {reason}")
}

fn describe_blocked(summary: &Summary) -> Option<String> {
    let (blocked, total) = &summary.blocked;
    if *total == 0 {
        return None;
    }
    let destinations: Vec<String> = blocked.iter().map(|blocked| blocked.destination.clone()).collect();
    Some(format!("{total} blocked ({})", some_of(&destinations, *total)))
}

/// Returns the lines that say how to let through what was blocked. `running` names the sandbox if it can still be given a
/// rule.
fn remedies(summary: &Summary, running: Option<&str>) -> Vec<String> {
    let (blocked, _total) = &summary.blocked;
    let remedies: BTreeSet<&str> = blocked.iter().filter_map(|blocked| blocked.remedy.as_deref()).collect();
    let (flags, login_commands): (Vec<&str>, Vec<&str>) =
        remedies.into_iter().partition(|remedy| remedy.starts_with("--"));
    let mut lines = Vec::new();
    if !flags.is_empty() {
        // `gabion allow` is enough only if every flag is an `--allow`.
        let rules: Option<Vec<&str>> = flags.iter().map(|flag| flag.strip_prefix("--allow ")).collect();
        let advice = match (running, rules) {
            (None, _) => format!("add: {}", flags.join(" ")),
            (Some(name), Some(rules)) => format!("run: gabion allow {name} {}", rules.join(" ")),
            (Some(_), None) => format!("create the sandbox with: {}", flags.join(" ")),
        };
        lines.push(format!("to let that through, {advice}"));
    }
    for command in login_commands {
        lines.push(format!("to log in, run this outside the sandbox: {command}"));
    }
    lines
}

/// Returns the line that says what the user can do with a sandbox that has changes.
pub fn next_steps(name: &str) -> String {
    format!("next: gabion diff {name}, gabion apply {name}, or gabion rm --force {name}")
}

fn describe_changes(mode: WorkspaceMode, summary: &Summary) -> String {
    let counts = summary.changes;
    let mut parts = Vec::new();
    let ordinary = describe_tally(&ChangeCounts { held_back: 0, ..counts });
    if !ordinary.is_empty() {
        parts.push(ordinary);
    }
    if counts.held_back > 0 {
        let paths = some_of(&summary.held_back, counts.held_back);
        parts.push(match mode {
            WorkspaceMode::Live => format!("check what the host will trust: {paths}"),
            _ => format!("{} held back ({paths})", counts.held_back),
        });
    }
    parts.join("; ")
}

/// Says where the changes are now, and what the user can do with them.
fn describe_fate_of_changes(mode: WorkspaceMode, summary: &Summary) -> String {
    let name = &summary.name;
    if mode == WorkspaceMode::Live {
        "these are in the project already".to_owned()
    } else if !summary.kept {
        "thrown away, as --rm asks".to_owned()
    } else if summary.changes.has_work() {
        next_steps(name)
    } else {
        format!("kept for {}: gabion apply --ignored {name}", show_duration(EXPIRY))
    }
}
