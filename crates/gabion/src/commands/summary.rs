//! Prints the warnings that come before a command, and the summary that comes after it.

use gabion_engine::report;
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

/// Warns that a lasting sandbox lags behind the project.
pub fn warn_stale(started: &Started, quiet: bool) {
    for warning in report::stale_warnings(started, quiet) {
        say::lines(warning);
    }
}
