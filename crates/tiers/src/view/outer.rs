//! Shares the git directory of a workspace that is a subdirectory, a linked working tree or a submodule.
//!
//! A `.git` file of the project may name any directory at all. That directory is shared only if it names
//! this working tree in return.

use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use gabion_base::{Result, tree};
use gabion_policy::Access;
use gabion_policy::paths::{is_within, normalize};
use gabion_survey::{Depth, git_refs};

use super::{Request, Role, View};

pub(super) fn add(view: &mut View, request: &Request<'_>, access: Access) -> Result<()> {
    let Some((root, directory, common)) = find(request.workspace, &view.home) else { return Ok(()) };
    let is_hidden = |path: &Path| request.settings.hide.iter().any(|pattern| pattern.covers(path));
    if is_hidden(&common)
        || is_hidden(&root.join(".git"))
        || request.private.iter().any(|own| is_within(&common, own))
    {
        return Ok(());
    }
    // With no layer, the rest of the working tree could not be kept from looking deleted.
    let access =
        if access == Access::ReadWrite && root != request.workspace { Access::ReadOnly } else { access };
    view.add_chosen(request, common.clone(), common.clone(), access, Role::Workspace)?;
    view.shares.last_mut().into_iter().for_each(|share| share.depth = Some(Depth::Repository));
    view.repositories.extend(directory.ancestors().take_while(|above| *above != common).map(PathBuf::from));
    lead_to(view, request, root, &directory, common);
    Ok(())
}

/// Makes git find `directory` from the workspace.
pub(super) fn lead_to(
    view: &mut View,
    request: &Request<'_>,
    root: PathBuf,
    directory: &Path,
    common: PathBuf,
) {
    if root != request.workspace && directory != root.join(".git") {
        view.files.insert(root.join(".git"), [b"gitdir: ", directory.as_os_str().as_bytes(), b"\n"].concat());
    }
    view.outer = Some((root, common));
}

/// The top of the working tree, its git directory, and the one that it shares with others.
fn find(workspace: &Path, home: &Path) -> Option<(PathBuf, PathBuf, PathBuf)> {
    // A repository of the whole home directory is one for dotfiles, and no project's.
    let mut candidates =
        workspace.ancestors().take_while(|above| *above == workspace || !is_within(home, above));
    let (root, dot_git) =
        candidates.find_map(|root| Some((root, root.join(".git").symlink_metadata().ok()?)))?;
    if root == workspace && !dot_git.is_file() {
        return None;
    }
    let (directory, common) = git_refs::locate(root);
    let is_apart = |path: &Path| !is_within(path, workspace) && !is_within(workspace, path);
    let opened =
        tree::open_absolute(&directory).ok().filter(|_| is_apart(&directory) && is_apart(&common))?;
    let owners = [rustix::fs::fstat(&opened).ok()?.st_uid, dot_git.uid(), workspace.metadata().ok()?.uid()];
    let names_root = if directory == root.join(".git") {
        common == directory
    } else if common != directory {
        directory.parent() == Some(&common.join("worktrees"))
            && git_refs::follow_pointer(&directory, "gitdir", "") == Some(root.join(".git"))
    } else {
        let config = String::from_utf8_lossy(&git_refs::read_list(&opened, "config")).into_owned();
        let mut settings = config.lines().filter_map(|line| line.split_once('='));
        settings
            .any(|(key, value)| key.trim() == "worktree" && normalize(&directory.join(value.trim())) == root)
    };
    let is_repository = tree::stat(&opened, "HEAD").is_ok();
    (names_root && is_repository && owners == [owners[0]; 3]).then(|| (root.to_owned(), directory, common))
}
