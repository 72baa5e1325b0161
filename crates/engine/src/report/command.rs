//! What the user is told when a command starts in a lasting sandbox, and when they lose touch with it.
//! A notice is a list of lines.

use gabion_base::Error;
use gabion_sandbox::messages::Started;

use super::some_of;
use super::summary::describe_waiting_sync;

/// Returns the notices that a lasting sandbox lags behind the project. Secrets that it can read are reported even when quiet.
pub fn stale_warnings(started: &Started, quiet: bool) -> Vec<Vec<String>> {
    let Started { name, exposed: (exposed, total), is_behind, sync_waits_because, .. } = started;
    let fix = format!("fix: gabion stop {name} && gabion start {name}");
    let mut warnings = Vec::new();
    if let Some(reason) = sync_waits_because
        && !quiet
    {
        warnings.push(vec![describe_waiting_sync(reason)]);
    }
    if *is_behind && !quiet {
        let behind = format!(
            "{name} has not caught up with your latest commit, or with your edits to files that you applied"
        );
        warnings.push(vec![behind, fix.clone()]);
    }
    if *total > 0 {
        let exposed = format!("{name} can read {}, which appeared after its start", some_of(exposed, *total));
        warnings.push(vec![exposed, fix]);
    }
    warnings
}

/// Returns the line for a user who has detached from a command.
pub fn how_to_come_back(started: &Started) -> String {
    format!("the command goes on; to come back to it: gabion attach {} {}", started.name, started.command)
}

/// Returns the error for a user whose command another client has attached to.
pub fn taken_over() -> Error {
    Error::new("another `gabion attach` has taken the command over, and it goes on there")
}

/// Returns the error for a channel that has closed before its command's end.
pub fn supervisor_killed() -> Error {
    Error::new("the supervisor was killed, and the sandbox with it").fix("`gabion ls` shows what was kept")
}
