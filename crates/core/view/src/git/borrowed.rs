//! Supports repositories that borrow objects from another, through `objects/info/alternates`.
//!
//! The lending repository is not shared. The sandbox gets a copy of the borrowed objects at the lender's path.

use std::path::PathBuf;

use gabion_base::{Result, text};
use gabion_baseline::{copy_borrowed, lenders};
use gabion_policy::paths::is_within;
use gabion_survey::git_refs;

use super::{DotGit, project_worktrees};
use crate::{Request, Role, Share, View};

/// Shares a copy of the borrowed objects in place of each lender that the sandbox cannot see.
pub(crate) fn add(view: &mut View, request: &Request<'_>, dot_gits: &[DotGit]) -> Result<()> {
    for common in shared_common_directories(view, request, dot_gits) {
        let mut missing_lenders = lenders(&common);
        missing_lenders.retain(|lender| view.share_showing(lender).is_none() && lender.is_dir());
        if missing_lenders.is_empty() {
            continue;
        }
        let copy = copy_borrowed(request.store, request.workspace, &common).map_err(|error| {
            error
                .at(format!("cannot copy the objects that {} borrows", text::path(&common)))
                .fix("check the repository with `git fsck`, or do without it: --hide .git")
        })?;
        for lender in missing_lenders {
            let share = Share::at_same_path(lender, true, Role::Prepared);
            view.shares.push(Share { source: copy.path.clone(), ..share });
        }
        view.borrowed_objects.push(copy);
    }
    if !view.borrowed_objects.is_empty()
        && let Some(image) = &mut view.image
    {
        image.link_host_home(request.home);
    }
    Ok(())
}

fn shared_common_directories(view: &View, request: &Request<'_>, dot_gits: &[DotGit]) -> Vec<PathBuf> {
    let mut directories = Vec::new();
    for worktree in project_worktrees(view, request, dot_gits) {
        let (_, common) = git_refs::locate(worktree);
        if is_within(&common, request.workspace) || view.outer_git_directory() == Some(&common) {
            directories.push(common);
        }
    }
    directories.sort_unstable();
    directories.dedup();
    directories
}
