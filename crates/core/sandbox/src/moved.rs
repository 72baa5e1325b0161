//! Follows a project that was renamed or moved while its sandboxes waited.
//!
//! A directory keeps its inode and its birth time when it is renamed, so a record knows its project by those too.

use std::path::{Path, PathBuf};

use gabion_base::{Context, Error, Result, text};
use gabion_policy::paths::{self, below};
use gabion_review::{Journal, JournalLock};
use gabion_store::{DirectoryIdentity, Record, Store, StoredPath};
use serde::Deserialize;
use serde_json::Value;

use crate::sandboxes::{self, LOCK_TIMEOUT, State, StoredSandbox};

/// Updates each sandbox whose project is now at or above `current`, or has a new name in the same directory. Returns a
/// message or an error for each.
pub fn follow_moved_projects(store: &Store, current: &Path) -> Vec<Result<String>> {
    let mut outcomes = Vec::new();
    let (all, _) = sandboxes::all(store);
    for mut stored in all {
        if let Some(new_path) =
            find_moved_project(&stored.record.workspace, stored.record.workspace_identity, current)
        {
            outcomes.push(stored.follow_project(&new_path));
        }
    }
    outcomes
}

/// Does the same for the applies that can be undone, with the sandboxes that they have removed.
pub fn follow_moved_applies(store: &Store, lock: &JournalLock, current: &Path) -> Result<()> {
    for apply in gabion_review::finished_journals(store).readable.into_iter().filter(Journal::is_apply) {
        let Some(new_path) = find_moved_project(apply.project(), apply.project_identity(), current) else {
            continue;
        };
        if let Some(removed) = store.sandbox_at(&apply.spent_sandbox(), apply.sandbox())
            && let Some(mut stored) = StoredSandbox::of(store, removed)?
            && stored.record.workspace != new_path
        {
            stored.follow_project(&new_path)?;
        }
        let project_move = ProjectMove { old: apply.project(), new: &new_path };
        apply.rewrite_paths(lock, |value| project_move.rewrite(value))?;
    }
    Ok(())
}

/// Returns the new path of a project that is no longer at `project`, if it can be found.
fn find_moved_project(
    project: &Path,
    identity: Option<DirectoryIdentity>,
    current: &Path,
) -> Option<PathBuf> {
    if identity.is_none() || DirectoryIdentity::of(project) == identity {
        return None;
    }
    let siblings =
        std::fs::read_dir(project.parent()?).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut candidates = current.ancestors().map(Path::to_owned).chain(siblings);
    candidates.find(|candidate| DirectoryIdentity::of(candidate) == identity)
}

impl StoredSandbox {
    /// Rewrites the sandbox's record and ledger for the project's new path, and returns a message that says so.
    fn follow_project(&mut self, new_path: &Path) -> Result<String> {
        let name = self.sandbox.name.clone();
        let old_path = self.record.workspace.clone();
        let message = format!(
            "the project of {name} has moved from {} to {}",
            text::path(&old_path),
            text::path(new_path)
        );
        if self.state() != State::Stopped {
            return Err(
                Error::new(message).fix(format!("it can follow once it has stopped: gabion stop {name}"))
            );
        }
        self.occupy()?;
        let is_locked = self.lock(LOCK_TIMEOUT)?;
        if !is_locked || self.record.workspace != old_path {
            return Ok(message);
        }
        // The ledger has to change together with the record, so it is written as the file of the next epoch.
        let project_move = ProjectMove { old: &old_path, new: new_path };
        let epoch = self.record.epoch + 1;
        project_move
            .copy_ledger(&self.sandbox.ledger_path(self.record.epoch), &self.sandbox.ledger_path(epoch))?;
        let survey = self.sandbox.survey_path(self.record.epoch);
        if survey.exists() {
            let next_survey = self.sandbox.survey_path(epoch);
            gabion_store::share_file(&survey, &next_survey).cannot_on("write", &next_survey)?;
        }
        let mut value = serde_json::to_value(&self.record).cannot("write the record")?;
        project_move.rewrite(&mut value);
        let record: Record = serde_json::from_value(value).cannot("write the record")?;
        self.sandbox.save_durably(&Record { epoch, ..record })?;
        self.log("project-moved", Some(text::path(new_path)));
        Ok(message)
    }
}

struct ProjectMove<'a> {
    old: &'a Path,
    new: &'a Path,
}

impl ProjectMove<'_> {
    /// Copies a ledger, if there is one, and rewrites the paths in the JSON of its first line.
    fn copy_ledger(&self, from: &Path, to: &Path) -> Result<()> {
        let Ok(bytes) = std::fs::read(from) else { return Ok(()) };
        let line_end = bytes.iter().position(|byte| *byte == b'\n').unwrap_or(bytes.len());
        let (first_line, rest) = bytes.split_at(line_end);
        let mut value: Value = serde_json::from_slice(first_line).cannot_on("read", from)?;
        self.rewrite(&mut value);
        gabion_store::write_durably(to, &[value.to_string().as_bytes(), rest].concat()).cannot_on("write", to)
    }

    /// Replaces each path in a record or a ledger that has moved. A path is a string, or else a list of bytes.
    fn rewrite(&self, value: &mut Value) {
        if let Ok(StoredPath(path)) = StoredPath::deserialize(&*value) {
            if let Some(moved) = self.moved_path(&path)
                && let Ok(moved) = serde_json::to_value(StoredPath(moved))
            {
                *value = moved;
            }
            return;
        }
        let inner: Vec<&mut Value> = match value {
            Value::Array(items) => items.iter_mut().collect(),
            Value::Object(fields) => fields.values_mut().collect(),
            _ => Vec::new(),
        };
        for value in inner {
            self.rewrite(value);
        }
    }

    /// Returns where `path` is now, or `None` if it has not moved.
    fn moved_path(&self, path: &Path) -> Option<PathBuf> {
        if !path.is_absolute() {
            return None;
        }
        if let Some(rest) = below(path, self.old) {
            return Some(paths::join(self.new, rest));
        }
        // A directory above the project may be what was renamed, together with the repository that holds the project.
        let (old, new) = self
            .old
            .ancestors()
            .zip(self.new.ancestors())
            .find(|(old, new)| old.file_name() != new.file_name())?;
        let moved = paths::join(new, below(path, old)?);
        if !path.exists() && moved.exists() { Some(moved) } else { None }
    }
}
