//! The list of all that a sandbox has and the host lacks, in its files and in its repositories.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::ReviewedSandbox;
use crate::change::{Change, Kind};
use crate::git::{History, HistoryPlan, RepositoryDiff};
use crate::text_merge::Unmerged;
use crate::trees::ComparedTrees;

/// Everything that a sandbox has and the host lacks.
#[derive(Default)]
pub struct Changes {
    /// The changes to files, in the order in which they can be applied.
    pub(crate) all: Vec<Change>,
    pub(crate) trees: ComparedTrees,
    /// The repositories whose refs are not as the host has them.
    pub(crate) repo_diffs: Vec<RepositoryDiff>,
    /// The conflicts that are between two versions of a text.
    pub(crate) unmerged: BTreeMap<PathBuf, Unmerged>,
    /// A directory is in the middle of being renamed, and its changes are left out.
    pub has_unfinished_rename: bool,
}

/// How many changes of each kind a sandbox has, for summaries. Each change counts in one field only.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ChangeCounts {
    pub deleted: usize,
    pub renamed: usize,
    pub modified: usize,
    pub added: usize,
    pub held_back: usize,
    pub ignored: usize,
    pub history: History,
}

impl ChangeCounts {
    /// Whether there is anything but ignored files.
    pub fn has_work(&self) -> bool {
        self.deleted + self.renamed + self.modified + self.added + self.held_back > 0 || self.history.changed
    }

    pub fn is_empty(&self) -> bool {
        !self.has_work() && self.ignored == 0
    }
}

impl Changes {
    /// Treats the files that would arrive only with their branch as ordinary changes again.
    pub fn disregard_branches(&mut self) {
        for change in &mut self.all {
            change.on_branch = false;
        }
    }

    /// Returns the changes to show. Held-back files come first, then marked ones, and then deletions.
    pub fn listed(&self) -> Vec<&Change> {
        let mut listed: Vec<&Change> = self.all.iter().filter(|change| !change.implied).collect();
        listed.sort_by_key(|change| {
            (
                change.ignored.is_some(),
                change.hold.is_none(),
                change.mark.is_none(),
                change.kind,
                &change.path,
            )
        });
        listed
    }

    pub fn count_changes(&self) -> ChangeCounts {
        let mut counts = ChangeCounts { history: History::of(&self.repo_diffs), ..ChangeCounts::default() };
        for change in self.all.iter().filter(|change| !change.implied && !change.is_renamed_away()) {
            if change.ignored.is_some() {
                counts.ignored += 1;
            } else if change.hold.is_some() {
                counts.held_back += 1;
            } else if change.counterpart.is_some() {
                counts.renamed += 1;
            } else {
                match change.kind {
                    Kind::Deleted => counts.deleted += 1,
                    Kind::Modified => counts.modified += 1,
                    Kind::Added => counts.added += 1,
                }
            }
        }
        counts
    }
}

impl HistoryPlan {
    /// Plans the history of `changes`. `wanted` is asked about each repository, by the path of its `.git` and whether
    /// it is ignored. `named` approves what would be held back. Marks the `changes` that arrive with their branch.
    pub fn new(
        reviewed: ReviewedSandbox<'_>,
        changes: &mut Changes,
        named: &[PathBuf],
        wanted: impl Fn(&Path, bool) -> bool,
    ) -> Self {
        Self::for_repositories(reviewed, &changes.repo_diffs, &changes.trees, &mut changes.all, named, wanted)
    }
}
