//! `sync`: brings the user's edits into a running sandbox now.

use std::io::Write;

use gabion_base::text::{self, count};
use gabion_base::{Error, Result};
use gabion_engine::report::lossy_path;
use gabion_engine::sandboxes::{self, State, StoredSandbox};
use gabion_store::{Store, StoredPath};
use serde::Serialize;

use super::current_directory;
use crate::arguments;
use crate::say::{self, FAILED};

#[derive(Serialize)]
struct SyncJson<'a> {
    git_moved: bool,
    kept: Vec<String>,
    name: &'a str,
    synced: Vec<String>,
    waits_because: Option<&'a str>,
}

/// Finds the latest running sandbox of the project that holds the current directory.
fn latest_running(store: &Store) -> Result<StoredSandbox> {
    let current = current_directory()?;
    let can_be_synced = |stored: &StoredSandbox| {
        stored.belongs_to(&current)
            && stored.state() != State::Stopped
            && stored.record.baseline.is_some()
            && stored.parent().is_none()
    };
    let (all, _damaged) = sandboxes::all(store);
    all.into_iter().rfind(can_be_synced).ok_or_else(|| {
        Error::new("no sandbox of this project is running").fix("`gabion ls` lists the others")
    })
}

/// Returns the exit status, which says whether anything still waits.
pub fn sync(store: &Store, arguments: &arguments::Sync) -> Result<u8> {
    let stored = match &arguments.name {
        Some(name) => StoredSandbox::open(store, name)?,
        None => latest_running(store)?,
    };
    let name = &stored.sandbox.name;
    let (synced, (brought_count, kept_count)) = stored.sync()?;
    if arguments.format.json {
        let list = |paths: &[StoredPath]| paths.iter().map(|path| lossy_path(&path.0)).collect::<Vec<_>>();
        say::json(&SyncJson {
            git_moved: synced.has_git_moved,
            kept: list(&synced.kept),
            name,
            synced: list(&synced.brought),
            waits_because: synced.waits_because.as_deref(),
        })?;
    } else {
        say::report(|out| {
            for (word, paths) in [("synced", &synced.brought), ("kept", &synced.kept)] {
                for path in paths {
                    writeln!(out, "{word:8}  {}", text::path(&path.0))?;
                }
            }
            Ok(())
        })?;
    }
    let git = if synced.has_git_moved { ", and git's state" } else { "" };
    let mut lines = vec![format!("{name}: brought in {}{git}", count(brought_count, "change"))];
    if kept_count > 0 {
        lines.push(format!(
            "kept {} that the sandbox has changed too; `gabion apply` merges",
            count(kept_count, "file")
        ));
    }
    if let Some(reason) = &synced.waits_because {
        lines.push(format!("the rest waits, because {reason}"));
    }
    say::lines(lines);
    Ok(if synced.waits_because.is_some() { FAILED } else { 0 })
}
