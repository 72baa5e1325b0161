//! Finds the user's uncommitted edits that a sandbox has committed along with its own, and that the user has taken back
//! since. `git commit -a` and `git add -A` sweep those up, and they must not return with the commit.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use gabion_base::Result;
use gabion_policy::paths::below;
use gabion_store::Worktree;
use gabion_survey::EntryKind as FileKind;

use super::attributes;
use super::checkout::{self, head_of};
use super::ref_planner::RefPlanner;
use super::scratch::{TreeItem, split_item};
use crate::ancestor::Ancestor;
use crate::ancestor_finder::AncestorFinder;
use crate::content;
use crate::ledger::{BaseEntry, Ledger};
use crate::merge_base::MergeBase;

/// For each such file, the version with the user's edit, which the sandbox worked from. It is `None` if the edit was a
/// deletion.
pub(super) type RevertedEdits = BTreeMap<PathBuf, Option<TreeItem>>;

impl RefPlanner<'_> {
    /// Finds those edits for the branch `name`, which the sandbox has moved from `before` to `sandbox_tip`, and which
    /// the host has at `now`.
    pub fn reverted_edits(
        &self,
        name: &str,
        before: &str,
        sandbox_tip: &str,
        now: &str,
    ) -> Result<RevertedEdits> {
        let head = format!("ref: {name}");
        let is_on_it = |worktree: &&Worktree| {
            worktree.head == head && head_of(&worktree.directory).as_ref() == Some(&head)
        };
        let Some(worktree) = self.repo_diff.agreed.worktrees.iter().find(is_on_it) else {
            return Ok(RevertedEdits::new());
        };
        // Only files count that the sandbox has committed, that the user has not, and that have no edit on the host
        // now.
        let committed_by_user: BTreeMap<_, _> =
            self.git.differences(Some(before), Some(now))?.into_iter().collect();
        let mut clean = self.git.differences(Some(before), Some(sandbox_tip))?;
        clean.retain(|(path, [old, _])| {
            !committed_by_user.contains_key(path) && checkout::has_item(&worktree.root, path, old.as_ref())
        });

        let mut reverted_edits = RevertedEdits::new();
        MergeBase::with(self.reviewed, &Ledger::load(self.reviewed)?, |base| {
            // Without a baseline, nothing says what the sandbox worked from.
            if base.lacks_baseline() {
                return Ok(());
            }
            let finder = AncestorFinder::new(base)?;
            for (path, [old, _]) in clean {
                let whole = worktree.root.join(&path);
                let Some(inner) = below(&whole, &self.reviewed.record.workspace) else { continue };
                match users_version(base, &finder, inner) {
                    Some(None) if old.is_some() => {
                        reverted_edits.insert(path, None);
                    }
                    Some(Some(seen)) => {
                        let is_committed =
                            old.as_ref().is_some_and(|old| content::is_blob(&seen.bytes, split_item(old).1));
                        if !is_committed {
                            let item = self.store_version(worktree, &path, &seen)?;
                            reverted_edits.insert(path, Some(item));
                        }
                    }
                    _ => {}
                }
            }
            Ok(())
        })?;
        Ok(reverted_edits)
    }

    fn store_version(&self, worktree: &Worktree, path: &Path, version: &Ancestor) -> Result<TreeItem> {
        let converts = content::has_crlf(&version.bytes)
            && !content::is_binary(&version.bytes)
            && attributes::read(self.reviewed, &self.repo_diff.agreed, Some(worktree), &[path.to_owned()])
                .values()
                .any(|found| found.converts_line_ends);
        let id = if converts {
            self.git.write_object("blob", &content::with_lf(&version.bytes))?
        } else {
            self.git.write_object("blob", &version.bytes)?
        };
        let mode = match version {
            Ancestor { is_link: true, .. } => "120000",
            Ancestor { executable: true, .. } => "100755",
            _ => "100644",
        };
        Ok(format!("{mode} {id}"))
    }
}

/// Returns the file that the sandbox last got from the host, or `Some(None)` if the host had none. Returns `None` if
/// that is not known, or if the base is the sandbox's own work.
fn users_version(base: &MergeBase<'_>, finder: &AncestorFinder<'_>, path: &Path) -> Option<Option<Ancestor>> {
    let is_secret = path.ancestors().any(|above| base.withheld.contains(above));
    match base.ledger.base_entry(path) {
        _ if is_secret => None,
        Some(BaseEntry::File(file)) if file.taken.as_ref().is_none_or(|taken| taken.is_synced) => {
            finder.find(path, file.text.as_ref()).map(Some)
        }
        Some(_) => None,
        None => match base.kind_in_baseline(path) {
            None => Some(None),
            Some(FileKind::Directory) => None,
            Some(_) => finder.find(path, None).map(Some),
        },
    }
}
