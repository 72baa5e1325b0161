//! Limits how much of a repository's history is searched for secrets by content, since reading all of a large one takes minutes.
//!
//! Each kind of version has a budget of its own, so that no kind can crowd out another.

use std::collections::HashMap;
use std::ffi::OsString;
use std::path::Path;

use gabion_base::Result;
use gabion_policy::secret_contents::MAX_SIZE;

use crate::git_objects::ObjectSizes;
use crate::git_scratch::ScratchRepository;

/// For the newest versions of the files that the project still has. The user can see those without git.
const CURRENT_BUDGET: u64 = 16 << 20;
/// For the last versions of deleted files.
const DELETED_BUDGET: u64 = 128 << 20;
/// For all older versions.
const OLDER_BUDGET: u64 = 256 << 20;
/// For older versions of what is now a directory. Nearly all of those are directories too.
const DIRECTORY_BUDGET: u64 = 64 << 20;
/// Asking git for an object takes about as long as reading this much.
const MIN_COST: u64 = 8 << 10;

/// How many bytes may still be read of each kind of version.
pub(super) struct ContentBudget<'a> {
    worktree: &'a Path,
    sizes: ObjectSizes,
    /// The paths that have been met so far, each with whether it is a directory now.
    seen: HashMap<OsString, bool>,
    current: u64,
    deleted: u64,
    older: u64,
    directories: u64,
}

impl<'a> ContentBudget<'a> {
    pub fn new(worktree: &'a Path, git: &ScratchRepository) -> Result<Self> {
        Ok(Self {
            worktree,
            sizes: git.object_sizes()?,
            seen: HashMap::new(),
            current: CURRENT_BUDGET,
            deleted: DELETED_BUDGET,
            older: OLDER_BUDGET,
            directories: DIRECTORY_BUDGET,
        })
    }

    /// Whether the object `id`, which is the next version of `path`, is a blob that should be searched. If so, it is paid for.
    ///
    /// The versions have to come newest first, which is the order of `git rev-list --objects`.
    pub fn allows(&mut self, id: &str, path: &Path) -> bool {
        // Commits, and their top directories, have no path.
        if path.as_os_str().is_empty() {
            return false;
        }
        let left = match self.seen.get(path.as_os_str()) {
            Some(true) => &mut self.directories,
            Some(false) => &mut self.older,
            None => {
                let metadata = self.worktree.join(path).symlink_metadata();
                self.seen.insert(path.into(), metadata.as_ref().is_ok_and(|metadata| metadata.is_dir()));
                if metadata.is_ok() { &mut self.current } else { &mut self.deleted }
            }
        };
        if *left == 0 {
            return false;
        }
        let size = self.sizes.of_blob(id).filter(|size| *size <= MAX_SIZE);
        *left = left.saturating_sub(size.unwrap_or(0).max(MIN_COST));
        size.is_some()
    }
}
