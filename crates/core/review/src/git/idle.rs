//! Tells whether a sandbox's state in git may be replaced by the host's, because it holds no work.

use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};

use gabion_base::{Context, Result, tree};
use gabion_store::{Repository, Worktree};
use gabion_survey::git_refs;

use super::repository_diff::RepositoryDiff;
use super::sandbox_view::{GitDirectory, sandbox_layers_at};
use super::unreferenced;
use crate::ReviewedSandbox;
use crate::ledger::Ledger;

/// Whether any working tree of the host has another commit or branch checked out than the sandbox knows of.
pub(crate) fn host_has_moved(repository: &Repository) -> bool {
    let has_moved = |worktree: &Worktree| {
        let head = git_refs::read_head(tree::open_absolute(&worktree.directory).ok()?)?;
        let commit = git_refs::resolve_head(&worktree.directory, &repository.common);
        Some(head != worktree.head || commit.as_deref() != repository.resolve(&head))
    };
    repository.worktrees.iter().any(|worktree| has_moved(worktree).unwrap_or(false))
}

/// Whether the host's branches and stashes are exactly those that the sandbox knows of.
pub(crate) fn host_has_refs_of(known: &Repository) -> bool {
    let roots = known.worktrees.iter().map(|worktree| worktree.root.as_path());
    let on_host = git_refs::read_repositories(roots, &[Path::new("/")]);
    on_host.iter().any(|host| host.has_same_refs(known) && host.stashes == known.stashes)
}

/// Whether the sandbox has anything in git that a newer state from the host would displace.
pub fn has_git_work(reviewed: ReviewedSandbox<'_>, ledger: &Ledger) -> Result<bool> {
    for repository in ledger.repositories(reviewed.record) {
        if has_git_work_in(reviewed, ledger, &repository)? {
            return Ok(true);
        }
    }
    Ok(false)
}

pub(crate) fn has_git_work_in(
    reviewed: ReviewedSandbox<'_>,
    ledger: &Ledger,
    repository: &Repository,
) -> Result<bool> {
    let discardable = discardable_bookkeeping(reviewed, ledger, repository)
        .cannot_on("read the sandbox's", &repository.common)?;
    Ok(discardable.is_none())
}

/// Returns what is known of `repository` in a form that holds over any baseline.
pub(crate) fn without_baseline(
    reviewed: ReviewedSandbox<'_>,
    ledger: &Ledger,
    repository: &Repository,
) -> io::Result<Repository> {
    Ok(match RepositoryDiff::find(reviewed, ledger, repository.clone())? {
        Some(repo_diff) => repo_diff.agreed_without_baseline(),
        None => Repository { has_refs_of_baseline: false, ..repository.clone() },
    })
}

/// Whether the sandbox has made a directory at this path of the host, or put anything else there.
pub(crate) fn has_sandbox_directory(reviewed: ReviewedSandbox<'_>, path: &Path) -> Result<bool> {
    let layers = sandbox_layers_at(reviewed, path).cannot_on("read the sandbox's", path)?;
    Ok(layers.is_some_and(|layers| layers.top().is_some()))
}

/// Returns the paths of the sandbox's copies of git's refs and index. Returns `None` if they hold anything: unapplied
/// history, staged changes, a merge or rebase under way, or a working tree of its own.
pub(crate) fn discardable_bookkeeping(
    reviewed: ReviewedSandbox<'_>,
    ledger: &Ledger,
    repository: &Repository,
) -> io::Result<Option<Vec<PathBuf>>> {
    let Some(repo_diff) = RepositoryDiff::find(reviewed, ledger, repository.clone())? else {
        let is_removed = sandbox_layers_at(reviewed, &repository.common)?
            .is_some_and(|layers| layers.opaque || layers.top().is_some());
        return Ok(if is_removed { None } else { Some(Vec::new()) });
    };
    if repo_diff.has_work() || !repo_diff.added_worktrees.is_empty() {
        return Ok(None);
    }
    let mut paths = Vec::new();
    for path in repository.worktrees.iter().map(|tree| &tree.directory).chain([&repository.common]) {
        let Some(directory) = GitDirectory::open(reviewed, path)? else { continue };
        if directory.layers.opaque || unreferenced::new_index(ledger, &directory, path, &repo_diff).is_some()
        {
            return Ok(None);
        }
        for name in ["HEAD", "index", "logs", "packed-refs", "refs", "reftable"] {
            if directory.layers.find(OsStr::new(name)).is_some() {
                paths.push(path.join(name));
            }
        }
    }
    Ok(Some(paths))
}
