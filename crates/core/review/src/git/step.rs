//! Changes the host's repository, under git's own locks. Each step can be repeated, and reversed.

use std::collections::HashSet;
use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use gabion_base::{Context, Result, Time, blocks, entry, text, tree};
use gabion_store::{Store, StoredPath};
use gabion_survey::git_refs::{self, STASH_LOG};
use gabion_survey::{git_index, reftable};
use rustix::fs::{self, AtFlags};
use serde::{Deserialize, Serialize};

use super::lock::Lock;
use super::scratch::{ObjectFiles, ScratchGit, TreeItem};

/// One change to a repository, with enough of the old state to reverse it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Step {
    /// Moves, makes or deletes a ref. `HEAD` is in `directory`, and any other ref in `common`.
    Ref { directory: StoredPath, common: StoredPath, name: String, old: Option<String>, new: Option<String> },
    /// Adds a stash, or without `is_added` removes it.
    Stash { common: StoredPath, id: String, message: String, is_added: bool },
    /// Changes entries of an index. An entry that is no longer the old one is the user's, and stays.
    Index {
        directory: StoredPath,
        common: StoredPath,
        /// Each path, with its old and its new item.
        entries: Vec<(StoredPath, Option<TreeItem>, Option<TreeItem>)>,
        /// Those of the entries that lie outside a sparse checkout.
        #[serde(default)]
        skipped: Vec<StoredPath>,
    },
}

impl Step {
    pub fn reversed(&self) -> Self {
        let mut step = self.clone();
        match &mut step {
            Self::Ref { old, new, .. } => std::mem::swap(old, new),
            Self::Stash { is_added, .. } => *is_added = !*is_added,
            Self::Index { entries, .. } => {
                for (_, old, new) in entries {
                    std::mem::swap(old, new);
                }
            }
        }
        step
    }

    /// Returns the same step for the git directory at `place`.
    pub(super) fn moved_to(&self, place: &Path) -> Self {
        let mut step = self.clone();
        let place = StoredPath(place.to_owned());
        match &mut step {
            Self::Ref { directory, common, .. } | Self::Index { directory, common, .. } => {
                *directory = place.clone();
                *common = place;
            }
            Self::Stash { common, .. } => *common = place,
        }
        step
    }

    pub fn common(&self) -> &Path {
        let (Self::Ref { common, .. } | Self::Stash { common, .. } | Self::Index { common, .. }) = self;
        &common.0
    }

    /// Returns the ref's name if someone else has moved it, so that it is at neither the old value nor the new.
    pub fn moved_ref(&self) -> Option<&str> {
        let Self::Ref { directory, name, old, new, .. } = self else { return None };
        let now = tree::open_absolute(&directory.0)
            .ok()
            .and_then(|directory| git_refs::read_ref(directory.as_fd(), name));
        if now != *old && now != *new { Some(name) } else { None }
    }
}

/// Performs steps in the host's repositories.
pub(crate) struct RepositoryWriter<'a> {
    pub store: &'a Store,
    pub project: &'a Path,
    /// Marks this journal's locks, so that they can be told from git's after a kill.
    pub tag: &'a str,
    /// The message for the reflogs.
    pub reason: &'a str,
}

impl RepositoryWriter<'_> {
    pub fn perform(&self, step: &Step) -> Result<()> {
        let common = tree::open_absolute(step.common()).cannot_on("open", step.common())?;
        match step {
            Step::Ref { directory, name, old, new, .. } => {
                let opened = tree::open_absolute(&directory.0).cannot_on("open", &directory.0)?;
                let old = old.as_deref();
                let new = new.as_deref();
                let moved = if git_refs::uses_reftable(&common) {
                    self.set_ref_in_tables(opened.as_fd(), common.as_fd(), name, old, new)
                } else {
                    self.set_ref(opened.as_fd(), common.as_fd(), name, old, new)
                };
                moved.cannot_on("move", directory.0.join(name))
            }
            Step::Stash { id, message, is_added, .. } => {
                let message = if *is_added { Some(message) } else { None };
                let changed = if git_refs::uses_reftable(&common) {
                    self.set_stash_in_tables(common.as_fd(), id, message)
                } else {
                    self.set_stash(common.as_fd(), id, message)
                };
                changed.cannot("change the list of stashes")
            }
            Step::Index { directory, entries, skipped, .. } => {
                self.set_index(&directory.0, step.common(), entries, skipped)
            }
        }
    }

    /// Removes what a kill in the middle of `step` left.
    pub fn remove_leftovers(&self, step: &Step) {
        let (directory, name) = match step {
            Step::Ref { directory, name, .. } => (directory, name.as_str()),
            Step::Stash { common, .. } => (common, "refs/stash"),
            Step::Index { directory, .. } => (directory, "index"),
        };
        let Ok(root) = tree::open_absolute(&directory.0) else { return };
        let log = format!("logs/{name}");
        for path in
            [name, &log, "logs/HEAD", "packed-refs", reftable::LIST, "objects/pack/pack"].map(Path::new)
        {
            self.remove_locks_beside(root.as_fd(), path);
            remove_empty_parents(root.as_fd(), path);
        }
    }

    /// Removes this journal's draft from the directory of `path`, after each lock there that is the same file.
    fn remove_locks_beside(&self, root: BorrowedFd<'_>, path: &Path) {
        let parent = || tree::open_parent(root, path).map(|(parent, _)| parent);
        let inode = |name: &OsString| {
            parent().and_then(|parent| tree::stat_entry(parent, name)).map(|stat| stat.st_ino)
        };
        let draft = Lock::draft_name(self.tag);
        let Ok(draft_inode) = inode(&draft) else { return };
        let remove = |name: &OsString| {
            if let Ok(parent) = parent() {
                let _ = fs::unlinkat(parent, name, AtFlags::empty());
            }
        };
        for (name, _) in parent().and_then(tree::entries).unwrap_or_default() {
            if name != draft && name.as_bytes().ends_with(b".lock") && inode(&name) == Ok(draft_inode) {
                remove(&name);
            }
        }
        remove(&draft);
    }

    /// Copies checked objects into a repository. Objects that no ref leads to change nothing, so they are never taken
    /// out again.
    pub fn add_pack(&self, common: &Path, files: &ObjectFiles) -> Result<()> {
        let add = |path: &Path, file: &Path| -> io::Result<()> {
            let (parent, name) = entry::make_parent(tree::open_absolute(common)?.as_fd(), path, 0o777)?;
            let lock = Lock::at(parent, name.to_owned(), self.tag);
            let draft = lock.draft()?;
            blocks::copy(&File::open(file)?, &draft)?;
            draft.sync_all()?;
            Ok(fs::renameat(&lock.parent, &lock.draft, &lock.parent, name)?)
        };
        for (path, file) in files {
            add(path, file).cannot_on("add the commits to", common)?;
        }
        Ok(())
    }

    /// Replaces the file at `path` under git's lock, with what `edit` makes of its content.
    fn rewrite(
        &self,
        root: BorrowedFd<'_>,
        path: &str,
        edit: impl FnOnce(Vec<u8>) -> Vec<u8>,
    ) -> io::Result<()> {
        let (lock, file) = Lock::take(root, Path::new(path), self.tag)?;
        let content = match tree::read(root, path, git_refs::MAX_LIST_SIZE) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
            read => read?,
        };
        lock.commit(file, &edit(content))
    }

    fn log_line(&self, old: Option<&str>, new: &str, message: &str) -> Vec<u8> {
        let none = "0".repeat(new.len());
        let seconds = Time::now().0 / 1_000_000_000;
        format!("{} {new} Gabion <gabion@localhost> {seconds} +0000\t{message}\n", old.unwrap_or(&none))
            .into()
    }

    fn set_ref(
        &self,
        directory: BorrowedFd<'_>,
        common: BorrowedFd<'_>,
        name: &str,
        old: Option<&str>,
        new: Option<&str>,
    ) -> io::Result<()> {
        if git_refs::read_ref(directory, name).as_deref() == new {
            return Ok(());
        }
        let (lock, file) = Lock::take(directory, Path::new(name), self.tag)?;
        if git_refs::read_ref(directory, name).as_deref() != old {
            return Err(io::Error::other("it has moved meanwhile"));
        }
        let log = format!("logs/{name}");
        let Some(new) = new else {
            self.remove_packed_ref(directory, name)?;
            for path in [name, &log].map(Path::new) {
                if let Ok((parent, name)) = tree::open_parent(directory, path) {
                    let _ = fs::unlinkat(parent, name, AtFlags::empty());
                }
            }
            drop(lock);
            remove_empty_parents(directory, Path::new(name));
            remove_empty_parents(directory, Path::new(&log));
            return Ok(());
        };
        lock.commit(file, format!("{new}\n").as_bytes())?;
        let resolve = |value: &str| resolve_ref_value(common, value);
        let is_checked_out = git_refs::read_value(directory, "HEAD") == Some(format!("ref: {name}"));
        if let Some(commit) = resolve(new)
            && !name.starts_with(git_refs::TAGS)
        {
            let line = self.log_line(old.and_then(resolve).as_deref(), &commit, self.reason);
            // The journal has the old value too, so a reflog that cannot be written stops nothing.
            let append = |earlier: Vec<u8>| [earlier, line.clone()].concat();
            let _ = self.rewrite(directory, &log, append);
            if is_checked_out {
                let _ = self.rewrite(directory, "logs/HEAD", append);
            }
        }
        Ok(())
    }

    /// Takes a ref out of `packed-refs`, with the line after it that says what a tag leads to.
    fn remove_packed_ref(&self, common: BorrowedFd<'_>, name: &str) -> io::Result<()> {
        if git_refs::parse_packed(&git_refs::read_list(common, "packed-refs"), name)
            .all(|(found, _)| found != name)
        {
            return Ok(());
        }
        self.rewrite(common, "packed-refs", |packed| {
            let ending = format!(" {name}\n");
            let mut is_dropped = false;
            let mut kept = Vec::new();
            for line in packed.split_inclusive(|byte| *byte == b'\n') {
                is_dropped = line.ends_with(ending.as_bytes()) || (is_dropped && line.starts_with(b"^"));
                if !is_dropped {
                    kept.extend(line);
                }
            }
            kept
        })
    }

    /// Adds a stash with this message, or without one removes it. The list of stashes is the reflog of a ref that leads
    /// to the latest.
    fn set_stash(&self, common: BorrowedFd<'_>, id: &str, message: Option<&String>) -> io::Result<()> {
        let listed = || git_refs::read_stashes(common);
        let current = || git_refs::read_ref(common, "refs/stash");
        let is_listed = listed().iter().any(|known| known == id);
        if is_listed == message.is_some() && current().as_ref() == listed().last() {
            return Ok(());
        }
        let (lock, file) = Lock::take(common, Path::new("refs/stash"), self.tag)?;
        self.rewrite(common, STASH_LOG, |log| {
            let others = log
                .split_inclusive(|byte| *byte == b'\n')
                .filter(|line| git_refs::logged_id(line) != Some(id));
            let added = message.map(|message| self.log_line(current().as_deref(), id, message));
            others.flatten().copied().chain(added.unwrap_or_default()).collect()
        })?;
        match listed().last() {
            Some(latest) => lock.commit(file, format!("{latest}\n").as_bytes()),
            None => {
                drop(lock);
                self.set_ref(common, common, "refs/stash", current().as_deref(), None)
            }
        }
    }

    fn set_index(
        &self,
        directory: &Path,
        common: &Path,
        entries: &[(StoredPath, Option<TreeItem>, Option<TreeItem>)],
        skipped: &[StoredPath],
    ) -> Result<()> {
        let git = ScratchGit::open(self.store, self.project, common, None)?;
        let due = || -> Result<Vec<(&Path, Option<&TreeItem>)>> {
            let staged = git.borrow_index(directory)?;
            let unchanged = entries.iter().filter(|(path, old, _)| staged.get(&path.0) == old.as_ref());
            Ok(unchanged.map(|(path, _, new)| (path.0.as_path(), new.as_ref())).collect())
        };
        if due()?.is_empty() {
            return Ok(());
        }
        let index = directory.join("index");
        let root = tree::open_absolute(directory).cannot_on("open", directory)?;
        let (lock, file) =
            Lock::take(root.as_fd(), Path::new("index"), self.tag).cannot_on("lock", &index)?;
        let edits = due()?;
        let read = || std::fs::read(git.path("index")).unwrap_or_default();
        // Git drops the skip-worktree bit from each entry that it replaces.
        let earlier = git_index::IndexFile::with_bytes(read(), common);
        let mut sparse: HashSet<Vec<u8>> =
            earlier.index().iter().flat_map(|index| index.skipped_paths()).collect();
        sparse.extend(skipped.iter().map(|path| path.0.as_os_str().as_bytes().to_vec()));
        git.update_index(edits.into_iter())
            .map_err(|error| error.at(format!("cannot update {}", text::path(&index))))?;
        let mut bytes = std::fs::read(git.path("index")).cannot_on("write", &index)?;
        if !sparse.is_empty() {
            let updated = git_index::IndexFile::with_bytes(bytes.clone(), common);
            bytes = updated
                .index()
                .and_then(|index| index.skipping(|path| sparse.contains(path)))
                .unwrap_or(bytes);
        }
        let before = tree::stat(&root, "index").ok();
        lock.commit(file, &bytes).cannot_on("write", &index)?;
        // Git looks again at each file that is no older than the index. That must cover the same files as before.
        if let Some(before) = before {
            let _ = entry::set_time((root.as_fd(), "index".as_ref()), Time::modified(&before));
        }
        Ok(())
    }
}

/// Returns the commit that a ref's `value` stands for: the value itself, or that of the branch which it names.
pub(super) fn resolve_ref_value(common: BorrowedFd<'_>, value: &str) -> Option<String> {
    match value.strip_prefix("ref: ") {
        Some(branch) => git_refs::read_ref(common, branch),
        None => Some(value.to_owned()),
    }
}

/// Removes the empty directories above `path`. As git does, it leaves `refs/heads` and its like.
fn remove_empty_parents(root: BorrowedFd<'_>, path: &Path) {
    let kept = if path.starts_with("logs") { 3 } else { 2 };
    for directory in path.ancestors().skip(1).take_while(|directory| directory.iter().count() > kept) {
        if let Ok((parent, name)) = tree::open_parent(root, directory) {
            let _ = fs::unlinkat(parent, name, AtFlags::REMOVEDIR);
        }
    }
}
