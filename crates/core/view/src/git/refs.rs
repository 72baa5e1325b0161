//! Keeps the sandbox's `HEAD` and branch from following the commits that the user makes meanwhile. If they followed,
//! the sandbox's next commit would undo the user's.

use std::path::{Path, PathBuf};

use gabion_base::tree;
use gabion_policy::WorkspaceMode;
use gabion_store::Repository;
use gabion_survey::git_refs;

use super::{DotGit, project_worktrees};
use crate::{Mask, Request, View};

/// Records the workspace's repositories in the view. The sandbox then sees each `HEAD` and its branch just as recorded,
/// whatever the layer below has.
pub(crate) fn pin_heads(view: &mut View, request: &Request<'_>, dot_gits: &[DotGit]) {
    let is_live = request.settings.workspace_mode.unwrap_or_default() == WorkspaceMode::Live;
    if request.past.project.is_some() || is_live {
        return;
    }
    if request.past.baseline.is_none() {
        let worktrees = project_worktrees(view, request, dot_gits);
        let bounds: Vec<&Path> = view.outer_git_directory().into_iter().chain([request.workspace]).collect();
        view.git = git_refs::read_repositories(worktrees.into_iter(), &bounds);
        for repository in &mut view.git {
            repository.has_refs_of_baseline = true;
        }
    }
    for earlier in request.past.repositories {
        view.git.retain(|current| current.common != earlier.common);
        view.git.push(earlier.clone());
    }
    for repository in &mut view.git {
        for (path, value) in pin_repository(repository) {
            view.masks.entry(path).or_insert_with(|| Mask::Pinned(format!("{value}\n").into()));
        }
    }
}

/// Returns the files of the refs to pin, with their values. A branch that gets such a file is marked as not packed.
fn pin_repository(repository: &mut Repository) -> Vec<(PathBuf, String)> {
    let Repository { common, branches, worktrees, .. } = repository;
    let mut pins = Vec::new();
    // A ref in a reftable has no file that could be replaced.
    if tree::open_absolute(common).is_ok_and(git_refs::uses_reftable) {
        return pins;
    }
    for worktree in worktrees {
        if worktree.head.is_empty() || !worktree.directory.is_dir() {
            continue;
        }
        pins.push((worktree.directory.join("HEAD"), worktree.head.clone()));
        if let Some(name) = worktree.head.strip_prefix("ref: ")
            && let Some(branch) = branches.get_mut(name)
        {
            branch.packed = false;
            pins.push((common.join(name), branch.commit.clone()));
        }
    }
    pins
}
