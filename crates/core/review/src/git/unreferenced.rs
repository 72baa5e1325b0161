//! Finds the work in a sandbox's repository that no ref leads to, and that no changed file of the project holds.

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use gabion_store::Worktree;
use gabion_survey::git_index::{self, StagedFile};
use gabion_survey::git_refs;

use super::repository_diff::RepositoryDiff;
use super::sandbox_view::{GitDirectory, WorkingTree};
use super::scratch::{GITLINK_MODE, TreeItem, split_item};
use crate::ReviewedSandbox;
use crate::ledger::Ledger;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum UnreferencedKind {
    /// Commits that were made on a detached `HEAD`.
    Detached,
    /// Content that was staged, and that the working file no longer has.
    Staged,
    /// What is not committed in a working tree that the sandbox added.
    Worktree,
    /// What is not committed in files whose commits arrive on a branch that the user does not have checked out.
    Uncommitted,
}

/// What a piece of work has at one path.
pub(crate) enum Edit {
    /// An object that git has stored already.
    Object(TreeItem),
    /// The working tree's file, as it is.
    File,
    Removal,
}

/// Work that no ref leads to, and that `apply` puts on a branch of its own.
pub(crate) struct UnreferencedWork {
    pub kind: UnreferencedKind,
    /// The last part of that branch's name.
    pub label: String,
    /// Identifies the work, and differs whenever the work does. The ledger remembers it once the work is applied.
    pub token: String,
    /// The commit itself, or the one that the edits lie on.
    pub commit: Option<String>,
    pub edits: BTreeMap<PathBuf, Edit>,
    /// The edits name every file, so whatever else the commit has is removed.
    pub is_whole: bool,
    /// The working tree from which each [`Edit::File`] is read.
    pub files: Option<std::cell::RefCell<WorkingTree>>,
}

impl UnreferencedWork {
    pub fn detached(commit: &str) -> Self {
        let label = format!("detached-{}", &commit[..10]);
        Self {
            token: commit.to_owned(),
            ..Self::new(UnreferencedKind::Detached, label, Some(commit), BTreeMap::new())
        }
    }

    /// Returns the commit and the blobs that the work's branch would be made of.
    pub fn named_objects(&self) -> impl Iterator<Item = &str> {
        let blobs = self.edits.values().filter_map(|edit| match edit {
            Edit::Object(item) => Some(split_item(item).1),
            Edit::File | Edit::Removal => None,
        });
        self.commit.as_deref().into_iter().chain(blobs)
    }

    pub fn new(
        kind: UnreferencedKind,
        label: String,
        commit: Option<&str>,
        edits: BTreeMap<PathBuf, Edit>,
    ) -> Self {
        let mut facts = label.clone().into_bytes();
        for (path, edit) in &edits {
            let item = if let Edit::Object(item) = edit { item } else { "" };
            facts.extend([path.as_os_str().as_bytes(), item.as_bytes(), b""].join(&0));
        }
        let token = gabion_base::digest(&facts);
        let commit = commit.map(str::to_owned);
        Self { kind, label, token, commit, edits, is_whole: false, files: None }
    }
}

/// Finds the commits that were made on a detached `HEAD`, and from which it then moved away. `lines` are the sandbox's
/// own part of its reflog. Some of them may have been merged since, which only git can tell.
pub(super) fn left_behind(lines: &[&[u8]]) -> Vec<UnreferencedWork> {
    let mut made_commits = HashSet::new();
    let mut found = Vec::new();
    for line in lines {
        let Some(to) = git_refs::logged_id(line) else { continue };
        let message = git_refs::logged_message(line);
        let Some(places) = message.strip_prefix(b"checkout: moving from ") else {
            if !message.starts_with(b"reset:") {
                made_commits.insert(to.as_bytes());
            }
            continue;
        };
        // Git names the place that it left by its commit only if no branch was checked out.
        let from = places.split(|byte| *byte == b' ').next().unwrap_or_default();
        if made_commits.contains(from) && from != to.as_bytes() {
            found.push(UnreferencedWork::detached(&String::from_utf8_lossy(from)));
        }
    }
    // A later commit may lead to an earlier one, which then needs no branch.
    found.reverse();
    found
}

/// Returns the index in the sandbox's git directory at `path`, if it has anything staged that did not come from the
/// host.
pub(super) fn new_index(
    ledger: &Ledger,
    directory: &GitDirectory,
    path: &Path,
    repo_diff: &RepositoryDiff,
) -> Option<git_index::IndexFile> {
    let config = repo_diff.config();
    let stored = directory.index(&config)?;
    if stored.index().is_some_and(|index| index.is_a_known_tree()) {
        return None;
    }
    let Some(digest) = stored.entries_digest() else { return Some(stored) };
    let is_same = |other: Option<git_index::IndexFile>| {
        other.and_then(|other| other.entries_digest()).as_ref() == Some(&digest)
    };
    let is_from_host = ledger.indexes.iter().any(|(known, agreed)| known.0 == path && *agreed == digest)
        || is_same(directory.index_at_start(&config))
        || is_same(git_index::IndexFile::read(path, &repo_diff.agreed.common));
    if is_from_host { None } else { Some(stored) }
}

pub(super) fn entries_of(stored: Option<&git_index::IndexFile>) -> Option<BTreeMap<PathBuf, StagedFile>> {
    stored?.index()?.entries()
}

/// What an index has beyond the working files.
pub(super) enum StagedWork {
    Nothing,
    Found(Box<UnreferencedWork>),
    UnreadableIndex,
}

/// Finds what the sandbox has staged in `index`, and that its working files no longer have.
pub(super) fn staged(
    reviewed: ReviewedSandbox<'_>,
    directory: &GitDirectory,
    worktree: &Worktree,
    index: &git_index::IndexFile,
    repo_diff: &RepositoryDiff,
    head: &str,
) -> io::Result<StagedWork> {
    let Some(mut entries) = entries_of(Some(index)) else { return Ok(StagedWork::UnreadableIndex) };
    let on_host = git_index::IndexFile::read(&worktree.directory, &repo_diff.agreed.common);
    for known in [directory.index_at_start(&repo_diff.config()), on_host] {
        let known = entries_of(known.as_ref()).unwrap_or_default();
        entries.retain(|path, entry| known.get(path).is_none_or(|known| known.id != entry.id));
    }
    let edits = only_staged(&entries, &mut WorkingTree::open(reviewed, &worktree.root)?);
    if edits.is_empty() {
        return Ok(StagedWork::Nothing);
    }
    let work =
        UnreferencedWork::new(UnreferencedKind::Staged, "staged".to_owned(), repo_diff.resolve(head), edits);
    Ok(StagedWork::Found(Box::new(work)))
}

/// Returns the entries whose content the working files lack. Some may be what is committed, which only git can tell.
pub(super) fn only_staged(
    entries: &BTreeMap<PathBuf, StagedFile>,
    files: &mut WorkingTree,
) -> BTreeMap<PathBuf, Edit> {
    let mut edits = BTreeMap::new();
    for (path, entry) in entries {
        let is_in_file = entry.is_skipped
            || entry.mode == GITLINK_MODE
            || files.find(path).is_some_and(|file| file.is_as_staged(entry) || file.has_blob(&entry.id));
        if !is_in_file {
            edits.insert(path.clone(), Edit::Object(item_of(entry)));
        }
    }
    edits
}

pub(super) fn item_of(entry: &StagedFile) -> TreeItem {
    format!("{:06o} {}", entry.mode, entry.id)
}
