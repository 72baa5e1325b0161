//! Brings commits, branches, tags and stashes over.
//!
//! A sandbox's git directory is never applied as files, and git never runs on it. Its refs are read here,
//! its objects are checked as a stranger's would be, and git runs only in a scratch repository of ours.

mod attributes;
mod branch_only;
mod checkout;
mod contents;
mod deleted_refs;
mod idle;
mod import;
mod lock;
mod mergetool;
mod new_repository;
mod objects;
mod plan;
mod ref_planner;
mod replay;
mod repository_diff;
mod rescue;
mod reverted_edits;
mod sandbox_view;
mod scratch;
mod step;
mod tables;
mod unreferenced;
mod worktrees;

use std::path::Path;

use gabion_policy::trusted_later;
use serde::{Deserialize, Serialize};

pub(crate) use attributes::{Attributes, read as read_attributes};
pub(crate) use checkout::{has_operation_in_progress, heads};
pub use contents::Content;
pub use idle::has_git_work;
pub(crate) use idle::{
    discardable_bookkeeping, has_git_work_in, has_sandbox_directory, host_has_moved, host_has_refs_of,
    without_baseline,
};
pub(crate) use import::Import;
pub use mergetool::run_merge_tool;
pub use plan::HistoryPlan;
pub use ref_planner::{Action, Commit, RefChange};
pub(crate) use repository_diff::{RepositoryDiff, find_repo_diffs, is_default_config};
pub(crate) use scratch::{ObjectFiles, ScratchGit, committed_files};
pub(crate) use step::{RepositoryWriter, Step};
use unreferenced::UnreferencedKind;

/// A summary of the work in a sandbox's repositories, which is made without running git.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct History {
    /// Git has work inside that the host lacks: refs that have moved, or any of the things below.
    pub changed: bool,
    /// The number of commits, by the sandbox's reflog. A [`HistoryPlan`] has the true number.
    pub commits: usize,
    /// The index has content that no working file has.
    #[serde(default)]
    pub staged: bool,
    /// A merge, a rebase or the like is under way.
    #[serde(default)]
    pub unfinished: bool,
    /// How many of the worktrees that the sandbox added have changes that are not committed.
    #[serde(default)]
    pub worktrees: usize,
    /// A submodule of one of those worktrees has work in it, which cannot be applied.
    #[serde(default)]
    pub submodule_work: bool,
}

impl History {
    pub(crate) fn of(repo_diffs: &[RepositoryDiff]) -> Self {
        let mut history = Self::default();
        for repo_diff in repo_diffs.iter().filter(|repo_diff| !repo_diff.is_ignored) {
            let count = |kind: UnreferencedKind| {
                repo_diff.unreferenced.iter().filter(|work| work.kind == kind).count()
            };
            history.changed = true;
            history.commits += repo_diff.commits;
            // After a commit, only git can tell what is staged from what is committed.
            history.staged |= repo_diff.has_unreadable_index
                || (count(UnreferencedKind::Staged) > 0 && !repo_diff.has_moved_refs());
            history.unfinished |= !repo_diff.unfinished.is_empty();
            history.submodule_work |= repo_diff.has_submodule_work;
            history.worktrees += count(UnreferencedKind::Worktree);
        }
        history
    }
}

/// Whether `path` is git's own bookkeeping, and not a hook or a setting.
pub(crate) fn is_bookkeeping(path: &Path) -> bool {
    let in_git = path.parent().is_some_and(is_in_repository);
    in_git
        && (trusted_later::reason(path).is_none()
            || path.extension().is_some_and(|ending| ending == "sample"))
}

/// Whether `path` is a git directory, or in one.
pub(crate) fn is_in_repository(path: &Path) -> bool {
    path.iter().any(trusted_later::is_git_directory)
}

/// Whether nothing in `directory` can be a hook or a setting, so that review need not look inside.
pub(crate) fn holds_only_bookkeeping(directory: &Path) -> bool {
    [".git/objects", ".git/refs", ".git/logs", ".git/lfs"].iter().any(|known| directory.ends_with(known))
}
