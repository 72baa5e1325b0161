//! Shares the git directory of a workspace that is a subdirectory, a linked working tree or a submodule.
//!
//! A `.git` file of the project may name any directory at all. That directory is shared only if it names
//! this working tree in return.

use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use gabion_base::{Result, tree};
use gabion_policy::Access;
use gabion_policy::paths::{is_within, normalize};
use gabion_survey::{Depth, git_refs};

use crate::{Request, Role, View};

/// A working tree that contains the workspace, and whose git directories lie outside the workspace.
struct OuterRepository {
    /// The top of the working tree.
    root: PathBuf,
    git_directory: PathBuf,
    common: PathBuf,
}

/// Shares the workspace's git directory, if that lies outside the workspace and is not hidden.
pub(crate) fn add(view: &mut View, request: &Request<'_>, access: Access) -> Result<()> {
    let Some(OuterRepository { root, git_directory, common }) = find(request.workspace, &view.home) else {
        return Ok(());
    };
    if request.asks_to_hide(&common)
        || request.asks_to_hide(&root.join(".git"))
        || request.private.iter().any(|private| is_within(&common, private))
    {
        return Ok(());
    }
    // A share that writes to the host has no layer, so the rest of the working tree could not be kept from looking deleted.
    let access =
        if access == Access::ReadWrite && root != request.workspace { Access::ReadOnly } else { access };
    view.add_chosen_share(request, common.clone(), common.clone(), access, Role::Workspace)?;
    if let Some(added) = view.shares.last_mut() {
        added.depth = Some(Depth::Repository);
    }
    let below_common = git_directory.ancestors().take_while(|ancestor| *ancestor != common);
    view.pinned_git_directories.extend(below_common.map(PathBuf::from));
    connect(view, request, root, &git_directory, common);
    Ok(())
}

/// Records the outer repository in the view, and makes git find `git_directory` from the workspace.
pub(crate) fn connect(
    view: &mut View,
    request: &Request<'_>,
    root: PathBuf,
    git_directory: &Path,
    common: PathBuf,
) {
    if root != request.workspace && git_directory != root.join(".git") {
        let pointer = [b"gitdir: ", git_directory.as_os_str().as_bytes(), b"\n"].concat();
        view.files.insert(root.join(".git"), pointer);
    }
    view.outer = Some((root, common));
}

fn find(workspace: &Path, home: &Path) -> Option<OuterRepository> {
    // A repository of the whole home directory is one for dotfiles, and belongs to no project.
    let mut candidates =
        workspace.ancestors().take_while(|ancestor| *ancestor == workspace || !is_within(home, ancestor));
    let (root, dot_git) =
        candidates.find_map(|root| Some((root, root.join(".git").symlink_metadata().ok()?)))?;
    if root == workspace && !dot_git.is_file() {
        return None;
    }
    let (git_directory, common) = git_refs::locate(root);
    let overlaps_workspace = |path: &Path| is_within(path, workspace) || is_within(workspace, path);
    if overlaps_workspace(&git_directory) || overlaps_workspace(&common) {
        return None;
    }
    let opened = tree::open_absolute(&git_directory).ok()?;
    let owner = rustix::fs::fstat(&opened).ok()?.st_uid;
    if dot_git.uid() != owner || workspace.metadata().ok()?.uid() != owner {
        return None;
    }
    let repository = OuterRepository { root: root.to_owned(), git_directory, common };
    if !points_back(&repository, &opened) || tree::stat(&opened, "HEAD").is_err() {
        return None;
    }
    Some(repository)
}

/// Whether the git directory, which is open as `opened`, names the working tree as its own.
fn points_back(repository: &OuterRepository, opened: &OwnedFd) -> bool {
    let OuterRepository { root, git_directory, common } = repository;
    if *git_directory == root.join(".git") {
        // This is an ordinary repository, and the workspace is a subdirectory of it.
        common == git_directory
    } else if common != git_directory {
        // This is a linked working tree.
        git_directory.parent() == Some(&common.join("worktrees"))
            && git_refs::follow_pointer(git_directory, "gitdir", "") == Some(root.join(".git"))
    } else {
        // This is a submodule, whose settings name the working tree in `core.worktree`.
        let config = git_refs::read_list(opened, "config");
        String::from_utf8_lossy(&config).lines().filter_map(|line| line.split_once('=')).any(
            |(key, value)| key.trim() == "worktree" && normalize(&git_directory.join(value.trim())) == *root,
        )
    }
}
