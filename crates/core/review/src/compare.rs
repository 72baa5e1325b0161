//! Compares three things: the sandbox's layers, the project as the sandbox found it, and the project now.

use std::ffi::OsStr;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};

use gabion_base::{Context, Result, Time, tree, whiteout};
use gabion_policy::paths::is_within;
use gabion_policy::trusted_later::GIT_CONTROLS;
use gabion_store::Stack;
use gabion_survey::EntryKind as FileKind;
use rustix::fs::{self, FileType, Stat};

use crate::change::{Change, Hold, Kind, TRUSTED_INDIRECTLY};
use crate::change_list::Changes;
use crate::content::{self, Fingerprint};
use crate::ledger::{BaseEntry, Ledger};
use crate::merge_base::{HostDirectory, MergeBase};
use crate::sandbox_view::SYNC_DRAFTS;
use crate::trees::ComparedTrees;
use crate::{ReviewedSandbox, across_renames, database_files, databases, git, ignored, merge, new_secrets};

/// Lists the changes that are still to be applied to the host.
pub fn changes(reviewed: ReviewedSandbox<'_>) -> Result<Changes> {
    let record = reviewed.record;
    if !record.is_reviewed() {
        return Ok(Changes::default());
    }
    let trees = ComparedTrees::open(reviewed)?;
    let Some(project) = &trees.project else { return Ok(Changes::default()) };
    let changes = MergeBase::with(reviewed, &Ledger::load(reviewed)?, |base| {
        find_changes(base, &trees, project.as_fd())
    })?;
    Ok(Changes { trees, ..changes })
}

/// Walks the sandbox's layers, and then refines the list: git's history, secrets, databases, ignore rules and merges.
fn find_changes(base: &MergeBase<'_>, trees: &ComparedTrees, project: BorrowedFd<'_>) -> Result<Changes> {
    let record = base.reviewed.record;
    let mut finder =
        ChangeFinder { base, found: Vec::new(), dot_gits: Vec::new(), being_renamed: Vec::new() };
    for (prefix, stack) in &trees.areas {
        let host = base.host_directory(prefix, tree::open_dir(project, prefix).ok(), None);
        finder.compare_directory(stack, prefix, &host)?;
    }
    let ChangeFinder { found: mut all, dot_gits, being_renamed, .. } = finder;
    let has_unfinished_rename = omit_unfinished_renames(&mut all, &being_renamed);
    all.retain(|change| !git::is_default_config(trees, change));

    let mut repo_diffs = git::find_repo_diffs(base, trees, &dot_gits)?;
    // A working tree that the sandbox added arrives as commits, and not as files.
    for worktree in repo_diffs.iter().flat_map(|repo_diff| &repo_diff.added_worktrees) {
        all.retain(|change| {
            change.kind != Kind::Added || !worktree.holds(&record.workspace.join(&change.path))
        });
    }
    repo_diffs.retain(git::RepositoryDiff::has_work);

    crate::redacted::carry_edits(base, trees, &mut all)?;
    databases::group(base, trees, &mut all);
    ignored::mark(project, record, &mut all, &mut repo_diffs);
    if trees.is_project_gone {
        for change in &mut all {
            change.conflict = false;
        }
    }
    let renamed_ancestors = across_renames::ancestors_of_equal_renames(base, trees, &all)?;
    let unmerged = merge::reconcile(base, trees, &mut all, renamed_ancestors)?;
    mark_files_in_use(project, &mut all);
    across_renames::merge(base, trees, project, &mut all)?;
    Ok(Changes { all, repo_diffs, unmerged, has_unfinished_rename, ..Changes::default() })
}

/// Makes a conflict of each change to a file that a host process is using. Databases have been checked as a whole
/// already.
fn mark_files_in_use(project: BorrowedFd<'_>, changes: &mut [Change]) {
    for change in changes.iter_mut().filter(|change| change.database.is_none()) {
        if change.host.is_some_and(Fingerprint::is_file) && database_files::is_in_use(project, &change.path) {
            change.conflict = true;
            change.is_in_use = true;
        }
    }
}

/// Returns the rename holder at `holder`, which lies in `parent`, and the directories that it has parts of.
pub(crate) fn paths_being_renamed(parent: &Stack, holder: &Path) -> Vec<PathBuf> {
    let held = parent.child(holder.file_name().unwrap_or_default()).and_then(|holder| holder.entries());
    let names = held.unwrap_or_default().into_keys();
    names.map(|name| holder.with_file_name(name)).chain([holder.to_owned()]).collect()
}

/// Drops the changes in directories that are half moved, which would look half deleted. Returns whether there are any
/// such directories.
pub(crate) fn omit_unfinished_renames(all: &mut Vec<Change>, being_renamed: &[PathBuf]) -> bool {
    all.retain(|change| !being_renamed.iter().any(|directory| is_within(&change.path, directory)));
    !being_renamed.is_empty()
}

/// Walks the sandbox's layers, and collects a change for each path that differs from the base.
struct ChangeFinder<'a> {
    base: &'a MergeBase<'a>,
    found: Vec<Change>,
    /// Each `.git` that the sandbox wrote, or wrote in.
    dot_gits: Vec<PathBuf>,
    being_renamed: Vec<PathBuf>,
}

impl ChangeFinder<'_> {
    fn is_withheld(&self, path: &Path) -> bool {
        let withheld = &self.base.withheld;
        !withheld.is_empty() && path.ancestors().any(|above| withheld.contains(above))
    }

    /// Records `change`, and holds it back if the host trusts its path or has a secret there.
    fn add(&mut self, mut change: Change, host: Option<&Stat>, conflict: bool) {
        // A link in the place of a directory above a trusted path would lead the host elsewhere.
        let is_link = change.own.is_some_and(|own| own.file_type() == FileType::Symlink);
        let leads_to_trusted = |trusted: &PathBuf| {
            change.path.starts_with(trusted) || (is_link && trusted.starts_with(&change.path))
        };
        if self.base.reviewed.record.trusted.iter().any(leads_to_trusted) {
            change.hold = Some(Hold::UntilNamed(TRUSTED_INDIRECTLY));
        }
        // The host may have made the secret after the last sync, or with no sync at all.
        let is_new_secret = conflict && host.is_some() && new_secrets::is_new_secret(self.base, &change.path);
        if is_new_secret || self.is_withheld(&change.path) {
            change.hold = Some(Hold::Always("the host's file there holds a secret"));
        }
        self.found.push(Change { host: host.map(Fingerprint::of), conflict, ..change });
    }

    fn compare_directory(&mut self, layers: &Stack, path: &Path, host: &HostDirectory) -> Result<()> {
        let entries = layers.entries().cannot_on("read the sandbox's", path)?;
        let found_before = self.found.len();
        let head = OsStr::new("HEAD");
        let has_head = entries.contains_key(head) || host.stat(head).is_some();
        let mut base = self.base.entries(path, host);
        for (name, (file_type, level)) in entries {
            // A sync that was killed has left its drafts.
            if name == SYNC_DRAFTS {
                continue;
            }
            if file_type == FileType::Directory && whiteout::is_rename_holder(&name) {
                self.being_renamed.extend(paths_being_renamed(layers, &path.join(&name)));
                continue;
            }
            let path = path.join(&name);
            let before = base.remove(&name);
            let now = FileKind::from(file_type);
            // Whiteouts are special files. Pipes and sockets are too, and are not carried over.
            let is_gone = now == FileKind::Special
                || before.is_some_and(|was| (was == FileKind::Directory) != (now == FileKind::Directory));
            if is_gone && let Some(was) = before {
                self.add_deletion(&path, was, host);
            }
            if name == ".git" && now != FileKind::Special {
                self.dot_gits.push(path.clone());
            }
            match now {
                FileKind::Special => {}
                FileKind::Directory if git::holds_only_bookkeeping(&path) => {}
                FileKind::Directory => self.compare_subdirectory(layers, &path, host, before)?,
                FileKind::File | FileKind::Symlink => self.compare_file(layers, level, path, host, before),
            }
        }
        for (name, was) in base {
            let path = path.join(name);
            if layers.opaque || self.base.is_only_in_sandbox_layers(&path) {
                self.add_deletion(&path, was, host);
            }
        }
        // Git takes a directory with a `HEAD` for a repository, whatever it is called.
        if has_head {
            hold_git_controls(&mut self.found[found_before..], path);
        }
        Ok(())
    }

    fn compare_subdirectory(
        &mut self,
        parent: &Stack,
        path: &Path,
        host: &HostDirectory,
        before: Option<FileKind>,
    ) -> Result<()> {
        let name = path.file_name().unwrap_or_default();
        let base_entry = self.base.base_entry(path, before, host);
        let change = |kind| Change { base_entry, ..Change::new(path.to_owned(), kind, FileKind::Directory) };
        if path.iter().count() > tree::MAX_DEPTH {
            self.found
                .push(Change { hold: Some(Hold::Always("it is nested too deeply")), ..change(Kind::Added) });
            return Ok(());
        }
        let layers = parent.child(name).cannot_on("read the sandbox's", path)?;
        // A running sandbox may have removed it since it was listed.
        let Some(sandbox_stat) = layers.top().and_then(|top| fs::fstat(top).ok()) else { return Ok(()) };
        let host_stat = host.stat(name);
        let mut host_subdirectory = self.base.host_subdirectory(host, path);
        let existed = before == Some(FileKind::Directory);
        let on_host = host_subdirectory.directory.is_some();
        host_subdirectory.lost |= !on_host && (existed || (host_stat.is_some() && before.is_none()));

        let found_before = self.found.len();
        self.compare_directory(&layers, path, &host_subdirectory)?;
        if git::is_in_repository(path) {
            return Ok(());
        }
        let mode = content::permissions(&sandbox_stat);
        let own = Some(Fingerprint::of(&sandbox_stat));
        let base_mode = if existed { self.base.mode(path) } else { None };
        let host_mode = host_stat.as_ref().map(content::permissions);
        if !existed && !on_host && self.found.len() == found_before {
            self.add(Change { own, ..change(Kind::Added) }, None, host_subdirectory.lost);
        } else if base_mode.is_some_and(|base| base != mode) && on_host && host_mode != Some(mode) {
            self.add(Change { own, ..change(Kind::Modified) }, host_stat.as_ref(), host_mode != base_mode);
        }
        Ok(())
    }

    fn compare_file(
        &mut self,
        layers: &Stack,
        level: usize,
        path: PathBuf,
        host: &HostDirectory,
        before: Option<FileKind>,
    ) {
        let name = path.file_name().unwrap_or_default();
        let Ok(layer) = layers.at(level) else { return };
        let Ok(sandbox_stat) = tree::stat_entry(layer, name) else { return };
        if git::is_bookkeeping(&path) {
            return;
        }
        let mut host_stat = host.stat(name);
        if let Some(directory) = &host.directory
            && let Some(host_stat) = &host_stat
            && content::are_same((layer, name), &sandbox_stat, (directory.as_fd(), name), host_stat)
        {
            return;
        }
        // A file that the sandbox only opened, or put back as it was, is no change whatever the host has done to it.
        let is_as_found = before.is_some() && self.base.has_content_of(&path, (layer, name), &sandbox_stat);
        if is_as_found
            && (!self.base.lacks_baseline()
                || self.base.ledger.base_entry(&path).and_then(BaseEntry::shared_version).is_some())
        {
            return;
        }
        let base_entry = self.base.base_entry(&path, before, host);
        // A directory that the file replaces has its own deletion, which comes first.
        if before == Some(FileKind::Directory)
            && host_stat.is_some_and(|stat| tree::kind(&stat) == FileType::Directory)
        {
            host_stat = None;
        }
        let existed = matches!(base_entry, BaseEntry::File(_));
        let conflict = match &host_stat {
            Some(host_stat) => !existed || !self.base.is_unchanged(&path, host_stat, host),
            None => existed || host.lost,
        };
        let change = Change::new(path, if existed { Kind::Modified } else { Kind::Added }, FileKind::File);
        let own = Some(Fingerprint::of(&sandbox_stat));
        let written = Some(Time::changed(&sandbox_stat));
        self.add(Change { own, written, level, base_entry, ..change }, host_stat.as_ref(), conflict);
    }

    /// Records the deletion of `path` and of all below it. That covers only what was there at the start, and visible.
    fn add_deletion(&mut self, path: &Path, was: FileKind, host: &HostDirectory) {
        let is_covered = was != FileKind::Special
            && !self.base.withheld.contains(path)
            && !git::holds_only_bookkeeping(path);
        let Some(host_stat) = host.stat(path.file_name().unwrap_or_default()) else { return };
        if !is_covered {
            return;
        }
        let base_entry = self.base.base_entry(path, Some(was), host);
        let change = Change { base_entry, ..Change::new(path.to_owned(), Kind::Deleted, was) };
        if was != FileKind::Directory {
            if !git::is_bookkeeping(path) {
                self.add(change, Some(&host_stat), !self.base.is_unchanged(path, &host_stat, host));
            }
            return;
        }
        let host_subdirectory = self.base.host_subdirectory(host, path);
        let entries = self.base.entries(path, &host_subdirectory);
        for (name, was) in &entries {
            self.add_deletion(&path.join(name), *was, &host_subdirectory);
        }
        // Whatever is left in the directory is the user's, or hidden, and keeps it from being removed.
        let is_empty = || {
            host_subdirectory
                .directory
                .as_ref()
                .and_then(|dir| tree::entries(dir).ok())
                .is_some_and(|in_it| in_it.is_empty())
        };
        if !git::is_in_repository(path) && host_subdirectory.directory.is_some() {
            self.add(
                Change { implied: !entries.is_empty() || !is_empty(), ..change },
                Some(&host_stat),
                false,
            );
        }
    }
}

/// Holds back those of the `changes` that git would run or obey if it took `directory` for a repository.
fn hold_git_controls(changes: &mut [Change], directory: &Path) {
    for change in changes {
        let is_in = |entry: &&str| change.path.starts_with(directory.join(entry));
        if GIT_CONTROLS.iter().chain(&["HEAD"]).any(is_in) {
            change.hold.get_or_insert(Hold::UntilNamed("git runs or obeys it"));
        }
    }
}
