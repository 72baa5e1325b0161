//! Takes snapshots of sandboxes, rolls them back and forks them.

use gabion_base::{Error, Result};
use gabion_sandbox::Extensions;
use gabion_store::Store;
use serde::{Deserialize, Serialize};

use super::lifecycle::warn_of_settings;
use super::{Frontend, NewSandbox, Outcome};
use crate::report;
use gabion_sandbox::sandboxes::StoredSandbox;
use gabion_sandbox::saving::ProcessRetention;

#[derive(Serialize, Deserialize)]
pub struct SnapshotRequest {
    /// The name of the sandbox.
    pub name: String,
    /// The name for the snapshot.
    pub snapshot: String,
    /// The snapshot gets a copy of the project, and no longer depends on the host's.
    pub with_project: bool,
    /// An earlier snapshot of that name is replaced.
    pub may_replace: bool,
    pub processes: ProcessRetention,
}

fn describe_contents(has_memory: bool) -> &'static str {
    if has_memory { "files, processes and memory" } else { "files, and no processes or memory" }
}

pub(super) fn snapshot(
    store: &Store,
    extensions: &'static dyn Extensions,
    request: &SnapshotRequest,
    frontend: &dyn Frontend,
) -> Result<()> {
    let SnapshotRequest { name, snapshot, with_project, may_replace, processes } = request;
    let (saved, lost_memory) = StoredSandbox::open(store, name)?.snapshot(
        extensions,
        snapshot,
        *with_project,
        *may_replace,
        *processes,
    )?;
    if let Some(reason) = &lost_memory {
        frontend.notice(vec![report::lost_memory(reason)]);
    }
    let contents = describe_contents(saved.memory.is_some());
    let project = if saved.project.is_some() { ", with a copy of the project" } else { "" };
    frontend.notice(vec![format!(
        "{snapshot} holds {name}'s {contents}{project}; start from it with: gabion create --snapshot {snapshot}"
    )]);
    Ok(())
}

/// Losing changes is the point of a rollback, so it goes ahead where nobody can be asked.
pub(super) fn roll_back(
    store: &Store,
    extensions: &'static dyn Extensions,
    name: &str,
    snapshot: Option<&str>,
    force: bool,
    frontend: &dyn Frontend,
) -> Result<()> {
    let mut stored = StoredSandbox::open(store, name)?;
    if let Some(snapshot) = snapshot {
        // A mistyped name is reported before the user is asked anything.
        store.snapshot(snapshot)?;
    }
    let unapplied = stored.unapplied().ok().filter(|tally| tally.has_work());
    if let Some(tally) = &unapplied
        && !force
        && frontend.confirm(&report::throw_away_question(name, tally)) == Some(false)
    {
        return Err(Error::new(format!("{name} stays as it is")));
    }
    if let Some(reason) = stored.roll_back(extensions, snapshot)? {
        frontend.notice(vec![report::lost_memory(&reason)]);
    }

    let has_processes = stored.record.is_resumed && stored.record.ending.is_none();
    let mut line = match snapshot {
        Some(snapshot) if has_processes => {
            format!("{name} is back at {snapshot}, with its files and processes")
        }
        Some(snapshot) => format!("{name} is back at {snapshot}, with its files and no processes"),
        None => format!("{name} is as it was created"),
    };
    if let Some(tally) = &unapplied {
        line += &format!("; until now it had {}", report::describe_tally(tally));
    }
    frontend.notice(vec![line]);
    Ok(())
}

pub(super) fn fork(
    store: &Store,
    extensions: &'static dyn Extensions,
    name: &str,
    new_names: Vec<Option<String>>,
    lists: bool,
    frontend: &dyn Frontend,
) -> Result<Outcome> {
    let mut forks = Vec::new();
    let forked = StoredSandbox::open(store, name)?.fork(extensions, new_names, |run, started| {
        if let Some(reason) = &started.lost_memory {
            frontend.notice(vec![report::lost_memory(reason)]);
        }
        if forks.is_empty() {
            warn_of_settings(&run.config, frontend);
            let contents = describe_contents(run.memory.is_some() && started.lost_memory.is_none());
            frontend.notice(vec![format!("a fork has {name}'s {contents}")]);
        }
        if lists {
            let _ = frontend.output(false, &mut |out| writeln!(out, "{}", started.name));
        }
        forks.push(NewSandbox { name: started.name.clone(), id: started.id.clone() });
    });
    Ok(Outcome::Forked { started: forks, failure: forked.err() })
}
