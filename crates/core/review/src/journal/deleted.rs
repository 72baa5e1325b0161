//! Tells whether an apply's record has the last copy of a file that the apply deleted.

use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use gabion_base::{Context, Result, tree};
use gabion_store::Store;
use gabion_survey::git_refs;

use super::{BACKUPS, Journal, Step};
use crate::content::{self, MAX_READ_SIZE, blob_id};
use crate::git;

impl Journal {
    /// Whether the apply deleted a file whose content the project's repository lacks. In doubt, the answer is yes.
    pub fn has_last_copy_of_deleted_file(&self, store: &Store) -> bool {
        let Ok(steps) = self.read::<Vec<Step>>("steps") else { return true };
        let mut deleted = Vec::new();
        for step in steps {
            if let Step::File { path, old: Some((file, _)), new: None, .. } = step
                && file.size > 0
            {
                deleted.push(path.0);
            }
        }
        !deleted.is_empty() && !self.are_in_git(store, &deleted).unwrap_or(false)
    }

    fn are_in_git(&self, store: &Store, deleted: &[PathBuf]) -> Result<bool> {
        let Some(root) = self.project().ancestors().find(|above| above.join(".git").exists()) else {
            return Ok(false);
        };
        let git = git::ScratchGit::open_host(store, self.project(), &git_refs::locate(root).1)?;
        let journal = tree::open_root(&self.path).cannot_on("read", &self.path)?;
        let mut ids = Vec::new();
        for path in deleted {
            let bytes = content::read(journal.as_fd(), &Path::new(BACKUPS).join(path), MAX_READ_SIZE)
                .cannot_on("read", path)?;
            ids.push([blob_id(&bytes, git.sha256), blob_id(&content::with_lf(&bytes), git.sha256)]);
        }
        let types = git.types(ids.iter().flatten().map(String::as_str))?;
        Ok(ids
            .iter()
            .all(|either| either.iter().any(|id| types.get(id.as_str()).is_some_and(|kind| kind == "blob"))))
    }
}
