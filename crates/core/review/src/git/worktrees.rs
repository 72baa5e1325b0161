//! Finds the working trees that a sandbox has added with `git worktree add`, in the project or beside it.
//!
//! Their paths mean nothing on the host, so they are not applied as files. Their branches arrive like any other, and
//! what is not committed in them becomes a commit on a branch of its own.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use gabion_base::{Time, tree};
use gabion_policy::paths::{self, below, is_within, normalize};
use gabion_store::{Repository, Stack};
use gabion_survey::git_ignore::IgnoreRules;
use gabion_survey::git_index::StagedFile;
use gabion_survey::git_refs;
use rustix::fs::FileType;

use super::repository_diff::RepositoryDiff;
use super::sandbox_view::{GitDirectory, WorkingTree};
use super::scratch::GITLINK_MODE;
use super::unreferenced::{self, Edit, UnreferencedKind, UnreferencedWork};
use crate::ReviewedSandbox;
use crate::layered_file::LayeredFile;

/// Where an image has the project.
const WORKSPACE_IN_IMAGE: &str = "/workspace";
const DIRECTORY_MODE: u32 = 0o040_000;

/// A working tree that only the sandbox has.
pub(crate) struct AddedWorktree {
    /// The path of its git directory.
    pub path: PathBuf,
    pub directory: GitDirectory,
    pub head: String,
    /// The top of its files, or `None` if they have been removed.
    pub root: Option<PathBuf>,
}

impl AddedWorktree {
    /// Whether this path of the host is in the working tree, or in its git directory.
    pub fn holds(&self, path: &Path) -> bool {
        is_within(path, &self.path) || self.root.as_ref().is_some_and(|root| is_within(path, root))
    }
}

/// Lists the working trees that the sandbox has added to a repository.
pub(super) fn find(
    reviewed: ReviewedSandbox<'_>,
    agreed: &Repository,
    common: &GitDirectory,
) -> io::Result<Vec<AddedWorktree>> {
    let mut found = Vec::new();
    for (name, (file_type, _)) in common.layers.child(OsStr::new("worktrees"))?.entries()? {
        let path = agreed.common.join("worktrees").join(&name);
        if file_type != FileType::Directory || agreed.worktrees.iter().any(|known| known.directory == path) {
            continue;
        }
        let Some(directory) = GitDirectory::open(reviewed, &path)? else { continue };
        let Some(pointer) = directory.written("gitdir") else { continue };
        let Some(head) = directory.head() else { continue };
        let dot_git = as_recorded(reviewed, &path, &pointer);
        let root = dot_git.parent().filter(|root| leads_back(reviewed, root, &path)).map(Path::to_owned);
        // A sync also brings the git directories of the user's working trees outside the project.
        let is_users = root.is_none() && (path.exists() || directory.at_start("gitdir").is_some());
        if !is_users {
            found.push(AddedWorktree { path, directory, head, root });
        }
    }
    Ok(found)
}

/// Returns where a pointer that git wrote inside leads, in the form that the record's areas have.
fn as_recorded(reviewed: ReviewedSandbox<'_>, holder: &Path, pointer: &[u8]) -> PathBuf {
    let path = normalize(&holder.join(OsStr::from_bytes(pointer.trim_ascii_end())));
    match below(&path, Path::new(WORKSPACE_IN_IMAGE)) {
        Some(rest) if reviewed.record.image.is_some() => paths::join(&reviewed.record.workspace, rest),
        _ => path,
    }
}

/// Opens the sandbox's own layers for any directory that it can write to, also outside the project.
fn writable_layers_at(reviewed: ReviewedSandbox<'_>, directory: &Path) -> Option<Stack> {
    let enclosing =
        reviewed.record.areas.iter().filter_map(|area| Some((area, below(directory, &area.target)?)));
    let (area, rest) = enclosing.min_by_key(|(_, rest)| rest.as_os_str().len())?;
    reviewed.store.stack(reviewed.sandbox, area).ok()?.descend(rest).ok()
}

/// Returns the git directory that the `.git` file of the sandbox's working tree at `root` names.
fn git_directory_of(reviewed: ReviewedSandbox<'_>, root: &Path) -> Option<PathBuf> {
    let pointer = LayeredFile::read(&writable_layers_at(reviewed, root)?, ".git", 4096).content()?;
    Some(as_recorded(reviewed, root, pointer.strip_prefix(b"gitdir: ")?))
}

fn leads_back(reviewed: ReviewedSandbox<'_>, root: &Path, git_directory: &Path) -> bool {
    !is_within(&reviewed.record.workspace, root)
        && git_directory_of(reviewed, root).is_some_and(|found| found == git_directory)
}

/// Whether a submodule that the sandbox has checked out in this working tree has edits, or has been committed to.
pub(super) fn has_submodule_work(
    reviewed: ReviewedSandbox<'_>,
    added: &AddedWorktree,
    repo_diff: &RepositoryDiff,
) -> io::Result<bool> {
    let Some(top) = added.root.as_ref().filter(|root| root.iter().count() < tree::MAX_DEPTH) else {
        return Ok(false);
    };
    let index = added.directory.index(&repo_diff.config());
    for (inner, entry) in unreferenced::entries_of(index.as_ref()).unwrap_or_default() {
        // The sandbox wrote the index, and a path that does not lead downwards would be followed for ever.
        let leads_down = inner.file_name().is_some()
            && inner.components().all(|part| matches!(part, Component::Normal(_)));
        if entry.mode != GITLINK_MODE || !leads_down {
            continue;
        }
        let root = top.join(inner);
        let Some(path) = git_directory_of(reviewed, &root) else { continue };
        let Some(directory) = GitDirectory::open(reviewed, &path)? else { continue };
        let log = directory.log("HEAD");
        let has_commit = log
            .split(|byte| *byte == b'\n')
            .any(|line| git_refs::logged_message(line).starts_with(b"commit"));
        let head = directory.head().unwrap_or_default();
        let submodule = AddedWorktree { path, directory, head, root: Some(root) };
        if has_commit
            || !unreferenced_work(reviewed, &submodule, repo_diff)?.is_empty()
            || has_submodule_work(reviewed, &submodule, repo_diff)?
        {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Returns what is staged in the working tree, and what its files have, if either may differ from its commit.
pub(super) fn unreferenced_work(
    reviewed: ReviewedSandbox<'_>,
    added: &AddedWorktree,
    repo_diff: &RepositoryDiff,
) -> io::Result<Vec<UnreferencedWork>> {
    let Some(layers) = added.root.as_ref().and_then(|root| writable_layers_at(reviewed, root)) else {
        return Ok(Vec::new());
    };
    let index = added.directory.index(&repo_diff.config());
    let is_committed =
        index.as_ref().and_then(|stored| stored.index()).is_some_and(|index| index.is_a_known_tree());
    let entries = unreferenced::entries_of(index.as_ref());
    let is_whole = entries.as_ref().is_some_and(|all| all.values().all(|entry| entry.mode != DIRECTORY_MODE));
    let entries = entries.unwrap_or_default();
    let mut files = WorkingTree::from_sandbox_layers(layers);

    let top =
        repo_diff.agreed.worktrees.first().map_or(&reviewed.record.workspace, |worktree| &worktree.root);
    let host = tree::open_absolute(top).or_else(|_| tree::open_root(reviewed.sandbox.path()))?;
    let rules = IgnoreRules::new(host.as_fd(), top, std::slice::from_ref(&repo_diff.agreed));
    let mut finder = DirtyFileFinder { entries: &entries, rules, dirty: BTreeMap::new() };
    finder.search_directory(files.sandbox_layers(), Path::new(""))?;
    let mut edits: BTreeMap<PathBuf, Edit> = BTreeMap::new();
    let mut is_dirty = !finder.dirty.is_empty();
    for (path, entry) in entries.iter().filter(|(_, entry)| entry.mode != DIRECTORY_MODE) {
        let is_there = entry.is_skipped || entry.mode == GITLINK_MODE || files.find(path).is_some();
        is_dirty |= !is_there;
        edits.insert(
            path.clone(),
            if is_there { Edit::Object(unreferenced::item_of(entry)) } else { Edit::Removal },
        );
    }
    if !is_dirty && is_committed {
        return Ok(Vec::new());
    }

    let label = label_for(&added.path);
    let commit = repo_diff.resolve(&added.head);
    let mut found = Vec::new();
    let only_staged =
        if is_committed { BTreeMap::new() } else { unreferenced::only_staged(&entries, &mut files) };
    if !only_staged.is_empty() {
        found.push(UnreferencedWork::new(
            UnreferencedKind::Staged,
            format!("{label}-staged"),
            commit,
            only_staged,
        ));
    }
    edits.extend(finder.dirty.keys().map(|path| (path.clone(), Edit::File)));
    let work = UnreferencedWork::new(UnreferencedKind::Worktree, label, commit, edits);
    let token = gabion_base::digest(format!("{} {:?}", work.token, finder.dirty).as_bytes());
    found.push(UnreferencedWork { token, is_whole, files: Some(RefCell::new(files)), ..work });
    Ok(found)
}

/// Returns the last part of a branch's name for a working tree. Git's name for the tree may have characters that a
/// branch's must not.
fn label_for(git_directory: &Path) -> String {
    let name = git_directory.file_name().unwrap_or_default().to_string_lossy();
    let plain = name.chars().take(64).map(|found| if found.is_ascii_alphanumeric() { found } else { '-' });
    format!("worktree-{}", plain.collect::<String>())
}

/// Walks a working tree that the sandbox added, and collects the files that differ from its index.
struct DirtyFileFinder<'a> {
    entries: &'a BTreeMap<PathBuf, StagedFile>,
    rules: IgnoreRules<'a>,
    /// The files that are not as they are staged, each with its time and size.
    dirty: BTreeMap<PathBuf, (Time, i64)>,
}

impl DirtyFileFinder<'_> {
    fn search_directory(&mut self, directory: &Stack, path: &Path) -> io::Result<()> {
        for (name, (file_type, level)) in directory.entries()? {
            let path = path.join(&name);
            let entry = self.entries.get(&path);
            if name == ".git" || entry.is_some_and(|entry| entry.mode == GITLINK_MODE) {
                continue;
            }
            if file_type == FileType::Directory {
                let mut after = self.entries.range(path.clone()..);
                let has_tracked = after.next().is_some_and(|(next, _)| is_within(next, &path));
                let is_wanted = has_tracked || self.rules.outermost_match(&path, true).is_none();
                if is_wanted && path.iter().count() < tree::MAX_DEPTH {
                    self.search_directory(&directory.child(&name)?, &path)?;
                }
            } else if matches!(file_type, FileType::RegularFile | FileType::Symlink) {
                let layer = directory.at(level)?;
                let Ok(stat) = tree::stat_entry(layer, &name) else { continue };
                let file = super::sandbox_view::WorkingFile {
                    directory: layer,
                    name: &name,
                    stat,
                    is_in_sandbox_layers: true,
                };
                let is_dirty = match entry {
                    Some(entry) => !file.is_as_staged(entry),
                    None => self.rules.outermost_match(&path, false).is_none(),
                };
                if is_dirty {
                    self.dirty.insert(path, (Time::modified(&stat), stat.st_size));
                }
            }
        }
        Ok(())
    }
}
