//! Marks the changes that git would ignore. The rules come from the host's copy, so a sandbox cannot tuck a change
//! out of sight by editing `.gitignore`.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use gabion_base::tree;
use gabion_policy::paths::below;
use gabion_store::Record;
use gabion_survey::git_ignore::{self, IgnoreRules};
use gabion_survey::git_index;

use crate::change::{Change, Hold, Kind};
use crate::content::Fingerprint;
use crate::git::RepositoryDiff;

/// Sets `ignored` on the `changes`, and `is_ignored` on the new repositories, that the host's rules match.
pub(crate) fn mark(
    project: BorrowedFd<'_>,
    record: &Record,
    changes: &mut [Change],
    repo_diffs: &mut [RepositoryDiff],
) {
    if changes.is_empty() && repo_diffs.is_empty() {
        return;
    }
    let mut rules = IgnoreRules::new(project, &record.workspace, &record.repositories);
    for repo_diff in repo_diffs.iter_mut().filter(|repo_diff| repo_diff.is_new) {
        let root =
            repo_diff.agreed.worktrees.first().and_then(|worktree| below(&worktree.root, &record.workspace));
        repo_diff.is_ignored = root.is_some_and(|root| rules.outermost_match(root, true).is_some());
    }
    // What can never be applied must not be offered as merely ignored.
    for change in changes.iter_mut().filter(|change| !matches!(change.hold, Some(Hold::Always(_)))) {
        change.ignored = match &change.database {
            // All files of a database get the verdict of its main file, or of its directory.
            Some(database) => match rules.outermost_match(&database.path, database.is_directory) {
                Some(root) if root == database.path && !database.is_directory => Some(change.path.clone()),
                verdict => verdict,
            },
            None => rules.outermost_match(&change.path, change.is_directory),
        };
    }
    unmark_tracked(project, record, changes);
    unmark_moved(changes);
    unmark_partly_ignored_databases(changes);
}

/// A file that was moved to an ignored path is not ignored, because applying only the deletion would lose it.
fn unmark_moved(changes: &mut [Change]) {
    let deleted = changes.iter().filter(|change| change.kind == Kind::Deleted && change.ignored.is_none());
    let deleted: HashSet<_> =
        deleted.filter_map(|change| change.host).map(Fingerprint::time_and_size).collect();
    let is_moved =
        |change: &&mut Change| change.own.is_some_and(|own| deleted.contains(&own.time_and_size()));
    for change in changes.iter_mut().filter(is_moved) {
        change.ignored = None;
    }
}

/// The files of a database are applied together, so none is ignored unless all are.
fn unmark_partly_ignored_databases(changes: &mut [Change]) {
    let unignored = changes.iter().filter(|change| change.ignored.is_none());
    let wanted: HashSet<PathBuf> =
        unignored.filter_map(|change| Some(change.database.as_ref()?.path.clone())).collect();
    for change in changes {
        if change.database.as_ref().is_some_and(|database| wanted.contains(&database.path)) {
            change.ignored = None;
        }
    }
}

/// Ignore rules do not apply to a tracked file. One that the project's own index has no say on may be tracked.
fn unmark_tracked(project: BorrowedFd<'_>, record: &Record, changes: &mut [Change]) {
    let mut maybe_tracked: Vec<&mut Change> =
        changes.iter_mut().filter(|change| change.ignored.is_some() && change.kind != Kind::Added).collect();
    if maybe_tracked.is_empty() {
        return;
    }
    let paths: HashSet<&[u8]> =
        maybe_tracked.iter().map(|change| change.path.as_os_str().as_bytes()).collect();
    let dot_git = record.workspace.join(".git");
    let (stored, prefix) = match git_ignore::enclosing(&record.workspace, &record.repositories) {
        Some((repository, worktree, prefix)) => {
            (git_index::IndexFile::read(&worktree.directory, &repository.common), prefix)
        }
        None => (git_index::IndexFile::read(&dot_git, &dot_git), Path::new("")),
    };
    let inner = |path: &[u8]| {
        Some(below(Path::new(OsStr::from_bytes(path)), prefix)?.as_os_str().as_bytes().to_vec())
    };
    let tracked = stored
        .as_ref()
        .and_then(git_index::IndexFile::index)
        .map(|index| index.paths(|path| inner(path).is_some_and(|path| paths.contains(path.as_slice()))));
    let tracked: Option<HashSet<Vec<u8>>> =
        tracked.map(|paths| paths.iter().filter_map(|path| inner(path)).collect());
    let is_in_submodule = |ignored: &PathBuf| {
        let mut above = ignored.ancestors().skip(1).filter(|above| !above.as_os_str().is_empty());
        above.any(|above| tree::stat(project, above.join(".git")).is_ok())
    };
    for change in &mut maybe_tracked {
        let may_be_tracked =
            tracked.as_ref().is_none_or(|tracked| tracked.contains(change.path.as_os_str().as_bytes()));
        if change.ignored.as_ref().is_some_and(|ignored| may_be_tracked || is_in_submodule(ignored)) {
            change.ignored = None;
        }
    }
}
