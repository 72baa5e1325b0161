//! Limits how much of a repository's history is searched for secrets by content, since reading all of a large one takes minutes.
//!
//! Three kinds of version each have a budget of their own, so that no kind can crowd out another.

use std::collections::HashMap;
use std::ffi::OsString;
use std::path::Path;

/// For the newest versions of the files that the project still has. The user can see those without git.
const CURRENT_BUDGET: usize = 32 << 20;
/// For the last versions of deleted files.
const DELETED_BUDGET: usize = 128 << 20;
/// For all older versions.
const OLDER_BUDGET: usize = 256 << 20;
/// Asking git for an object takes about as long as reading this much.
const MIN_COST: usize = 8 << 10;

/// How many bytes may still be read of each kind of version.
pub(super) struct ContentBudget<'a> {
    worktree: &'a Path,
    /// The paths that have been met so far, each with whether it is a directory now.
    seen: HashMap<OsString, bool>,
    current: usize,
    deleted: usize,
    older: usize,
}

impl<'a> ContentBudget<'a> {
    pub fn new(worktree: &'a Path) -> Self {
        Self {
            worktree,
            seen: HashMap::new(),
            current: CURRENT_BUDGET,
            deleted: DELETED_BUDGET,
            older: OLDER_BUDGET,
        }
    }

    /// Returns what `read` gives for the next version of `path`, or `None` if the budget for that version is spent.
    ///
    /// The versions have to come newest first, which is the order of `git rev-list --objects`.
    pub fn read(&mut self, path: &Path, read: impl FnOnce() -> Option<Vec<u8>>) -> Option<Vec<u8>> {
        let left = self.budget_for(path)?;
        if *left == 0 {
            return None;
        }
        let content = read();
        *left = left.saturating_sub(content.as_ref().map_or(0, Vec::len).max(MIN_COST));
        content
    }

    /// Returns `None` for a directory. A commit has the empty path, so it counts as one.
    fn budget_for(&mut self, path: &Path) -> Option<&mut usize> {
        if let Some(is_directory) = self.seen.get(path.as_os_str()) {
            return if *is_directory { None } else { Some(&mut self.older) };
        }
        let metadata = self.worktree.join(path).symlink_metadata();
        self.seen.insert(path.into(), metadata.as_ref().is_ok_and(|metadata| metadata.is_dir()));
        match metadata {
            Ok(metadata) if metadata.is_dir() => None,
            Ok(_) => Some(&mut self.current),
            Err(_) => Some(&mut self.deleted),
        }
    }
}
