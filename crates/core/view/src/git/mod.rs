//! Keeps git working inside a sandbox, without giving away secrets or a way to run code on the host.
//!
//! A working tree has a git directory of its own, with `HEAD` and the index. The objects, refs and settings are in the
//! common directory, which all working trees of a repository share. In most repositories both are `.git`. See
//! gitrepository-layout(5).

pub(crate) mod borrowed;
pub(crate) mod config;
pub(crate) mod index;
pub(crate) mod outer;
pub(crate) mod refs;
pub(crate) mod secrets;

use std::path::{Path, PathBuf};

use gabion_policy::paths::is_within;

use crate::{Request, View};

/// A `.git` directory or file that belongs to a share.
pub(crate) struct DotGit {
    pub share_source: PathBuf,
    pub path: PathBuf,
}

impl DotGit {
    /// Returns the top of the working tree.
    pub fn worktree(&self) -> Option<&Path> {
        self.path.parent()
    }
}

/// Whether `path` lies in the share at `share_source`, or in the git directory outside the workspace.
pub(crate) fn is_shared(view: &View, share_source: &Path, path: &Path) -> bool {
    is_within(path, share_source) || view.outer_git_directory().is_some_and(|common| is_within(path, common))
}

/// Returns the tops of the project's working trees, but for those whose `.git` is hidden.
fn project_worktrees<'a>(view: &View, request: &Request<'_>, dot_gits: &'a [DotGit]) -> Vec<&'a Path> {
    dot_gits
        .iter()
        .filter(|dot_git| dot_git.share_source == request.workspace && !view.hides(&dot_git.path))
        .filter_map(DotGit::worktree)
        .collect()
}
