//! Deals with files whose commits arrive on a branch that the user does not have checked out.
//!
//! As loose edits, those files would block the merge of that very branch. So they arrive only with it, and whatever the
//! sandbox has changed in them since goes into a commit on one more branch.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::PathBuf;

use gabion_base::{Context, Result};

use super::checkout::Checkout;
use super::sandbox_view::{GitDirectory, WorkingTree};
use super::scratch::{GITLINK_MODE, split_item};
use super::unreferenced::{self, Edit, UnreferencedKind, UnreferencedWork};

/// The files of one repository that arrive only with their branch.
#[derive(Default)]
pub(super) struct BranchOnlyFiles {
    /// The files that arrive only with their branch, by their paths on the host.
    pub paths: Vec<PathBuf>,
    /// The sandbox's later edits to those files.
    pub unreferenced: Vec<UnreferencedWork>,
}

impl BranchOnlyFiles {
    /// Adds the files that differ between the commit that the working tree started from and the one that it is on now.
    pub fn add(&mut self, checkout: &Checkout<'_>) -> Result<()> {
        let planner = &checkout.planner;
        let worktree = checkout.worktree;
        let start = planner.repo_diff.agreed.resolve(&worktree.head);
        let end = planner.repo_diff.resolve(checkout.sandbox_head);
        if start == end || end.is_none() {
            return Ok(());
        }
        let unreadable = "read the sandbox's";
        let mut files =
            WorkingTree::open(planner.reviewed, &worktree.root).cannot_on(unreadable, &worktree.root)?;
        let directory = GitDirectory::open(planner.reviewed, &worktree.directory)
            .cannot_on(unreadable, &worktree.directory)?;
        let index = directory.and_then(|directory| directory.index(&planner.repo_diff.config()));
        let staged = unreferenced::entries_of(index.as_ref()).unwrap_or_default();

        let mut edits = BTreeMap::new();
        for (path, [_, committed]) in planner.git.differences(start, end)? {
            let entry = staged.get(&path);
            let is_without_file = entry.is_some_and(|entry| entry.is_skipped || entry.mode == GITLINK_MODE);
            let edit = match (files.find(&path), &committed) {
                _ if is_without_file => None,
                (None, None) => None,
                (None, Some(_)) => Some(Edit::Removal),
                (Some(file), _) if !file.is_in_sandbox_layers => None,
                (Some(_), None) => Some(Edit::File),
                (Some(file), Some(item)) => {
                    let is_staged = entry.is_some_and(|entry| {
                        unreferenced::item_of(entry) == *item && file.is_as_staged(entry)
                    });
                    let (mode, id) = split_item(item);
                    let is_committed =
                        is_staged || (mode == format!("{:o}", file.git_mode()) && file.has_blob(id));
                    if is_committed { None } else { Some(Edit::File) }
                }
            };
            self.paths.push(worktree.root.join(&path));
            if let Some(edit) = edit {
                edits.insert(path, edit);
            }
        }
        if !edits.is_empty() {
            let work =
                UnreferencedWork::new(UnreferencedKind::Uncommitted, "uncommitted".to_owned(), end, edits);
            self.unreferenced.push(UnreferencedWork { files: Some(RefCell::new(files)), ..work });
        }
        Ok(())
    }
}
