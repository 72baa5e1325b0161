//! Prints the warnings that come before a command, and the summary that comes after it.

use gabion_engine::report::{self, describe_waiting_sync, some_of};
use gabion_engine::{Started, Summary};
use gabion_policy::WorkspaceMode;

use crate::say;

/// Prints the summary of a run.
pub fn print_for_run(mode: WorkspaceMode, summary: &Summary, quiet: bool, shows_next_steps: bool) {
    for notice in report::run_summary(mode, summary, quiet, shows_next_steps) {
        say::lines(notice);
    }
}

/// Prints the summary of a command in a lasting sandbox.
pub fn print_for_exec(summary: &Summary, quiet: bool) {
    for notice in report::exec_summary(summary, quiet) {
        say::lines(notice);
    }
}

/// Warns that a lasting sandbox lags behind the project. Secrets that it can read are reported even when quiet.
pub fn warn_stale(started: &Started, quiet: bool) {
    let Started { name, exposed: (exposed, total), is_behind, sync_waits_because, .. } = started;
    if let Some(reason) = sync_waits_because
        && !quiet
    {
        say::line(describe_waiting_sync(reason));
    }
    if *is_behind && !quiet {
        say::lines([
            format!(
                "{name} has not caught up with your latest commit, or with your edits to files that you applied"
            ),
            format!("fix: gabion stop {name} && gabion start {name}"),
        ]);
    }
    if *total > 0 {
        say::lines([
            format!("{name} can read {}, which appeared after its start", some_of(exposed, *total)),
            format!("fix: gabion stop {name} && gabion start {name}"),
        ]);
    }
}
