//! What a process has to do before it works on the sandboxes of a user's projects.

use std::path::{Path, PathBuf};

use gabion_base::{Context, Error, Result};
use gabion_policy::paths::{below, normalize};
use gabion_review::JournalLock;
use gabion_store::Store;

use super::Frontend;
use gabion_sandbox::limits::allow_many_descriptors;
use gabion_sandbox::moved;
use gabion_sandbox::sandboxes::StoredSandbox;

pub fn current_directory() -> Result<PathBuf> {
    std::env::current_dir().cannot("find the current directory")
}

/// Finishes or rolls back any apply or undo that was cut short, and tells the user which.
pub fn recover(store: &Store, frontend: &dyn Frontend) {
    for recovery in gabion_review::recover(store, || prepare_to_read_sandboxes(store)) {
        match recovery {
            Ok(lines) => frontend.notice(lines),
            Err(error) => frontend.warn(&error),
        }
    }
}

/// Lets this process read whatever sandboxes wrote, and walk deep stacks of layers.
pub fn prepare_to_read_sandboxes(store: &Store) {
    // If this fails, only a file that the sandbox made unreadable is out of reach, and the error about that file says so.
    let _ = gabion_jail::enter_user_namespace(store.has_had_images());
    allow_many_descriptors();
}

/// Points sandboxes at the new place of a project that the user has renamed, and tells the user.
pub fn follow_moved_projects(store: &Store, frontend: &dyn Frontend) {
    let current = std::env::current_dir().unwrap_or_default();
    for outcome in moved::follow_moved_projects(store, &current) {
        match outcome {
            Ok(line) => frontend.notice(vec![line]),
            Err(error) => frontend.warn(&error),
        }
    }
}

/// Waits for any other apply or undo. It fails while an earlier one is still half done.
pub fn take_turn(store: &Store, frontend: &dyn Frontend) -> Result<JournalLock> {
    let (turn, recoveries) = JournalLock::take(store)?;
    for lines in recoveries.into_iter().collect::<Result<Vec<_>>>()? {
        frontend.notice(lines);
    }
    Ok(turn)
}

/// Opens the sandbox called `name`. With an `id`, it fails if the name has passed to another sandbox.
pub(super) fn open_expected(store: &Store, name: &str, id: Option<&str>) -> Result<StoredSandbox> {
    let stored = StoredSandbox::open(store, name)?;
    if id.is_some_and(|id| id != stored.record.id) {
        return Err(Error::new(format!("{name} was removed meanwhile, and another sandbox has its name")));
    }
    Ok(stored)
}

/// Makes the paths that the user typed relative to the project. One outside it is left as it is, and matches nothing.
pub fn paths_in_project(paths: &[PathBuf], stored: &StoredSandbox) -> Result<Vec<PathBuf>> {
    let current = current_directory()?;
    let project = &stored.record.workspace;
    let start = if stored.belongs_to(&current) { &current } else { project };
    let mut relative = Vec::new();
    for path in paths {
        let whole = normalize(&start.join(path));
        relative.push(below(&whole, project).map_or_else(|| whole.clone(), Path::to_owned));
    }
    Ok(relative)
}
