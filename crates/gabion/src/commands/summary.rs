//! Prints the warnings that come before a command, and the summary that comes after it.

use gabion_engine::{Started, Summary, hints, report};
use gabion_policy::WorkspaceMode;

use crate::say;

/// Prints the summary of a run.
pub fn print_for_run(mode: WorkspaceMode, summary: &Summary, quiet: bool, shows_next_steps: bool) {
    print_trace(summary);
    let hints = if quiet { Vec::new() } else { report::hint_lines(&hints::for_failure(summary), false) };
    for notice in report::run_summary(mode, summary, hints, quiet, shows_next_steps) {
        say::lines(notice);
    }
}

/// Prints the summary of a command in a lasting sandbox.
pub fn print_for_exec(summary: &Summary, quiet: bool) {
    for notice in report::exec_summary(summary, quiet) {
        say::lines(notice);
    }
    print_trace(summary);
    if !quiet {
        say::lines(report::hint_lines(&hints::for_failure(summary), true));
    }
}

/// Prints what a traced command has looked for. The user has asked for that, so it is printed even when quiet.
fn print_trace(summary: &Summary) {
    if let Some(trace) = hints::for_trace(summary) {
        say::lines(report::trace_lines(&trace));
    }
}

/// Warns that a lasting sandbox lags behind the project.
pub fn warn_stale(started: &Started, quiet: bool) {
    for warning in report::stale_warnings(started, quiet) {
        say::lines(warning);
    }
}
