//! Writes into a running sandbox's project. Every change is one rename, so a program inside sees a file whole.
//!
//! The sandbox may be writing too. So a file is replaced by trading places with its draft, and what was taken out is
//! checked afterwards, when nothing can open it any more. If the sandbox got there first, it is put back.

use std::cell::{Cell, OnceCell};
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use gabion_base::entry::{self, EntryRef};
use gabion_base::ids::Ids;
use gabion_base::{tree, whiteout};
use gabion_jail::{FileIdentity, sys};
use gabion_store::Stack;
use rustix::fs::{self, AtFlags, FileType, Mode, RenameFlags, XattrFlags};
use rustix::io::Errno;

use crate::content;
use crate::sandbox_view::SYNC_DRAFTS;

/// One of a baseline's roots, as a running sandbox has it.
pub struct SyncTarget {
    /// The top of the mounted overlay. A light tier mounts nothing, and there this is the top of its upper layer.
    pub root: OwnedFd,
    /// In a light tier, the layers below the upper one. The sync then makes the whiteouts itself.
    pub lower: Option<Stack>,
    /// The workload's ids on the host, when root has started the sandbox. Its overlay takes no file from any other
    /// user.
    pub workload: Option<Ids>,
}

impl SyncTarget {
    pub(super) fn stage(&self) -> Stage<'_> {
        Stage { target: self, drafts: OnceCell::new(), next_number: Cell::new(0) }
    }
}

/// The name of a file that waits to be put in place.
pub(super) struct Draft(OsString);

/// What a file has to be for a sync to replace or remove it.
pub(super) enum ExpectedFile {
    Nothing,
    /// The file with this digest, and not open for writing.
    Digest(String),
    /// Whatever the sandbox started with, and nothing that it has written.
    Inherited,
    /// Git's state is replaced under git's own lock.
    Anything,
}

/// The drafts of one round. Those that are left over are removed when it is dropped.
pub(super) struct Stage<'a> {
    target: &'a SyncTarget,
    /// The directory that holds the drafts' directory, and that one itself.
    drafts: OnceCell<(OwnedFd, OwnedFd)>,
    next_number: Cell<u64>,
}

impl Stage<'_> {
    /// Takes on the workload's ids for file access until the returned guard is dropped.
    fn as_workload(&self) -> io::Result<Option<FileIdentity>> {
        self.target.workload.map(FileIdentity::assume).transpose()
    }

    /// Returns the drafts' directory, and makes it at the first call. A rename cannot leave the overlay, so the drafts
    /// have to be in it. In `.git` they disturb no watcher.
    fn drafts(&self) -> io::Result<BorrowedFd<'_>> {
        if let Some((_, drafts)) = self.drafts.get() {
            return Ok(drafts.as_fd());
        }
        let root = &self.target.root;
        let holder = tree::open_dir(root, ".git").or_else(|_| tree::open_dir(root, ""))?;
        tree::remove(&holder, SYNC_DRAFTS.as_ref())?;
        fs::mkdirat(&holder, SYNC_DRAFTS, Mode::RWXU)?;
        let drafts = tree::open_dir(&holder, SYNC_DRAFTS)?;
        entry::create((drafts.as_fd(), ".gitignore".as_ref()))?.write_all(b"*\n")?;
        Ok(self.drafts.get_or_init(|| (holder, drafts)).1.as_fd())
    }

    fn new_draft(&self) -> Draft {
        let number = self.next_number.get();
        self.next_number.set(number + 1);
        Draft(number.to_string().into())
    }

    pub fn slot<'s>(&'s self, draft: &'s Draft) -> io::Result<EntryRef<'s>> {
        Ok((self.drafts()?, &draft.0))
    }

    /// Makes an empty file for the caller to fill.
    pub fn draft_file(&self) -> io::Result<(Draft, File)> {
        let _identity = self.as_workload()?;
        let draft = self.new_draft();
        let file = entry::create(self.slot(&draft)?)?;
        Ok((draft, file))
    }

    /// Gives a filled draft its permissions, and its time unless it is to count as written now.
    pub fn finish_file(
        &self,
        draft: &Draft,
        file: File,
        mode: u32,
        time: Option<gabion_base::Time>,
    ) -> io::Result<()> {
        let _identity = self.as_workload()?;
        fs::fchmod(&file, Mode::from_raw_mode(mode & 0o777))?;
        drop(file);
        match time {
            Some(time) => entry::set_time(self.slot(draft)?, time),
            None => Ok(()),
        }
    }

    pub fn draft_symlink(&self, destination: &std::ffi::CStr) -> io::Result<Draft> {
        let _identity = self.as_workload()?;
        let draft = self.new_draft();
        fs::symlinkat(destination, self.drafts()?, &draft.0)?;
        Ok(draft)
    }

    /// Puts `draft` at `path`. Returns false if the sandbox does not have what is `expected` there. With
    /// `is_in_sandbox_layers`, the caller says whether the sandbox's own layers have a file there at this very moment.
    pub fn replace(
        &self,
        path: &Path,
        draft: &Draft,
        expected: &ExpectedFile,
        is_in_sandbox_layers: impl FnOnce() -> bool,
    ) -> io::Result<bool> {
        let _identity = self.as_workload()?;
        let (parent, name) = self.open_parent(path)?;
        let place = (parent.as_fd(), name);
        let draft = self.slot(draft)?;
        let present = tree::stat_entry(place.0, place.1).ok();
        let digest = match (expected, present) {
            (_, None) => return succeeded_unless_raced(rename(draft, place, RenameFlags::NOREPLACE)),
            (ExpectedFile::Anything, _) => {
                return succeeded_unless_raced(rename(draft, place, RenameFlags::empty()));
            }
            (ExpectedFile::Nothing, Some(present))
                if whiteout::is_whiteout(&present) && self.target.lower.is_some() =>
            {
                None
            }
            (ExpectedFile::Nothing, Some(_)) => return Ok(false),
            _ => match self.expected_digest(place, expected, is_in_sandbox_layers) {
                Some(digest) => Some(digest),
                None => return Ok(false),
            },
        };
        // In this order, a watcher hears last that the name was moved to, and not that it was moved away.
        if !succeeded_unless_raced(rename(place, draft, RenameFlags::EXCHANGE))? {
            return Ok(false);
        }
        let was_expected = match &digest {
            Some(digest) => is_untouched(draft, digest),
            None => tree::stat_entry(draft.0, draft.1).is_ok_and(|stat| whiteout::is_whiteout(&stat)),
        };
        if !was_expected {
            rename(place, draft, RenameFlags::EXCHANGE)?;
        }
        Ok(was_expected)
    }

    /// Returns the digest of the file in `place`, if it is the one that is `expected`.
    fn expected_digest(
        &self,
        place: EntryRef<'_>,
        expected: &ExpectedFile,
        is_in_sandbox_layers: impl FnOnce() -> bool,
    ) -> Option<String> {
        let digest = content::digest(place).ok()?;
        // The question comes after the reading: a write before that has put the file into the sandbox's own layer.
        let is_expected = match expected {
            ExpectedFile::Digest(wanted) => digest == *wanted && !is_open_for_writing(place),
            _ => !is_in_sandbox_layers(),
        };
        if is_expected { Some(digest) } else { None }
    }

    /// Removes the file at `path`, with the same checks as [`Self::replace`].
    pub fn remove(
        &self,
        path: &Path,
        expected: &ExpectedFile,
        is_in_sandbox_layers: impl FnOnce() -> bool,
    ) -> io::Result<bool> {
        if self.needs_whiteout(path) {
            return self.replace(path, &self.draft_whiteout()?, expected, is_in_sandbox_layers);
        }
        let _identity = self.as_workload()?;
        let aside = self.new_draft();
        let (parent, name) = self.open_parent(path)?;
        let place = (parent.as_fd(), name);
        let aside = self.slot(&aside)?;
        if tree::stat_entry(place.0, place.1).is_err() {
            return Ok(true);
        }
        if matches!(expected, ExpectedFile::Anything) {
            return succeeded_unless_raced(fs::unlinkat(place.0, place.1, AtFlags::empty()));
        }
        let Some(digest) = self.expected_digest(place, expected, is_in_sandbox_layers) else {
            return Ok(false);
        };
        rename(place, aside, RenameFlags::NOREPLACE)?;
        if is_untouched(aside, &digest) {
            return Ok(true);
        }
        rename(aside, place, RenameFlags::NOREPLACE)?;
        Ok(false)
    }

    /// Makes a directory, or sets the mode of one that exists. Returns false if something else is in the way.
    pub fn make_directory(&self, path: &Path, mode: u32) -> io::Result<bool> {
        let _identity = self.as_workload()?;
        let (parent, name) = self.open_parent(path)?;
        let present = tree::stat_entry(&parent, name).ok();
        if self.target.lower.is_some() && present.is_some_and(|present| whiteout::is_whiteout(&present)) {
            let draft = self.new_draft();
            fs::mkdirat(self.drafts()?, &draft.0, Mode::RWXU)?;
            fs::fsetxattr(
                tree::open_dir(self.drafts()?, &draft.0)?,
                whiteout::OPAQUE,
                b"y",
                XattrFlags::empty(),
            )?;
            rename((parent.as_fd(), name), self.slot(&draft)?, RenameFlags::EXCHANGE)?;
        } else if present.is_none() {
            fs::mkdirat(&parent, name, Mode::RWXU)?;
        }
        let Ok(directory) = tree::open_dir(&parent, name) else { return Ok(false) };
        fs::fchmod(directory, Mode::from_raw_mode(mode))?;
        Ok(true)
    }

    /// Removes a directory. Returns false if the sandbox still has something in it.
    pub fn remove_directory(&self, path: &Path) -> io::Result<bool> {
        let Some(lower) = &self.target.lower else {
            let _identity = self.as_workload()?;
            let (parent, name) = self.open_parent(path)?;
            return succeeded_unless_raced(fs::unlinkat(parent, name, AtFlags::REMOVEDIR));
        };
        let layers = std::iter::once(tree::open_dir(&self.target.root, "")).chain(lower.duplicate_layers());
        let merged = Stack::new(layers.collect::<Result<Vec<_>, _>>()?).descend(path)?;
        if merged.entries()?.values().any(|(kind, _)| *kind != FileType::CharacterDevice) {
            return Ok(false);
        }
        let needs_whiteout = self.needs_whiteout(path);
        let _identity = self.as_workload()?;
        let (parent, name) = self.open_parent(path)?;
        if let Ok(directory) = tree::open_dir(&parent, name) {
            for (name, _) in tree::entries(&directory)? {
                if tree::stat_entry(&directory, &name).is_ok_and(|stat| whiteout::is_whiteout(&stat)) {
                    fs::unlinkat(&directory, &name, AtFlags::empty())?;
                }
            }
            fs::unlinkat(&parent, name, AtFlags::REMOVEDIR)?;
        }
        if needs_whiteout {
            whiteout::make(&parent, name)?;
        }
        Ok(true)
    }

    /// Takes one of git's locks. Returns `None` if git inside has it.
    pub fn lock(&self, path: &Path) -> io::Result<Option<GitLock<'_>>> {
        const MARK: &[u8] = b"gabion sync\n";
        let (draft, mut file) = self.draft_file()?;
        file.write_all(MARK)?;
        drop(file);
        // A lock with the mark in it is one that a killed sync has left.
        let is_ours =
            tree::read(&self.target.root, path, MARK.len() as u64).is_ok_and(|content| content == MARK);
        if !is_ours && !self.replace(path, &draft, &ExpectedFile::Nothing, || false)? {
            return Ok(None);
        }
        Ok(Some(GitLock { stage: self, path: path.to_owned() }))
    }

    /// Whether the sandbox's file at `path` is known to have the content of the host's file `original`.
    pub fn has_content_of(&self, path: &Path, original: EntryRef<'_>) -> bool {
        let compare = || -> io::Result<bool> {
            let (parent, name) = tree::open_parent(&self.target.root, path)?;
            let inside = tree::stat_entry(&parent, name)?;
            let host = tree::stat_entry(original.0, original.1)?;
            Ok(content::are_same((parent.as_fd(), name), &inside, original, &host))
        };
        compare().unwrap_or(false)
    }

    fn draft_whiteout(&self) -> io::Result<Draft> {
        let _identity = self.as_workload()?;
        let draft = self.new_draft();
        whiteout::make(self.drafts()?, &draft.0)?;
        Ok(draft)
    }

    /// Whether, in a light tier, a lower layer's entry would show through at `path` without a whiteout.
    fn needs_whiteout(&self, path: &Path) -> bool {
        let Some(lower) = &self.target.lower else { return false };
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else { return false };
        let is_opaque =
            |above: &Path| tree::open_dir(&self.target.root, above).is_ok_and(whiteout::is_opaque);
        !parent.ancestors().any(is_opaque)
            && lower.descend(parent).is_ok_and(|directory| directory.find(name).is_some())
    }

    /// Opens the parent of `path`. In a light tier, this first gives the upper layer the directories that only lower
    /// ones have.
    fn open_parent<'p>(&self, path: &'p Path) -> io::Result<(OwnedFd, &'p OsStr)> {
        let root = &self.target.root;
        if let (Some(lower), Some(parent)) = (&self.target.lower, path.parent())
            && tree::open_dir(root, parent).err() == Some(Errno::NOENT)
        {
            let original = fs::fstat(lower.descend(parent)?.top().ok_or(Errno::NOENT)?)?;
            let (above, name) = self.open_parent(parent)?;
            fs::mkdirat(&above, name, Mode::RWXU)?;
            fs::fchmod(tree::open_dir(&above, name)?, Mode::from_raw_mode(original.st_mode))?;
        }
        Ok(tree::open_parent(root, path)?)
    }
}

impl Drop for Stage<'_> {
    fn drop(&mut self) {
        if let (Some((holder, _)), Ok(_identity)) = (self.drafts.get(), self.as_workload()) {
            let _ = tree::remove(holder, SYNC_DRAFTS.as_ref());
        }
    }
}

/// One of git's lock files in the sandbox, which is removed when this is dropped.
pub(super) struct GitLock<'a> {
    stage: &'a Stage<'a>,
    path: PathBuf,
}

impl Drop for GitLock<'_> {
    fn drop(&mut self) {
        let _ = self.stage.remove(&self.path, &ExpectedFile::Anything, || false);
    }
}

fn rename(from: EntryRef<'_>, to: EntryRef<'_>, flags: RenameFlags) -> rustix::io::Result<()> {
    fs::renameat_with(from.0, from.1, to.0, to.1, flags)
}

/// Returns false if the call failed because the sandbox has just changed what is at that path.
fn succeeded_unless_raced(result: rustix::io::Result<()>) -> io::Result<bool> {
    match result {
        Ok(()) => Ok(true),
        Err(Errno::EXIST | Errno::NOENT | Errno::NOTEMPTY | Errno::NOTDIR | Errno::ISDIR) => Ok(false),
        Err(errno) => Err(errno.into()),
    }
}

fn is_open_for_writing(slot: EntryRef<'_>) -> bool {
    let (directory, name) = slot;
    tree::open_file(directory, name).is_ok_and(|file| sys::is_open_for_writing(file.as_fd()))
}

fn is_untouched(slot: EntryRef<'_>, digest: &str) -> bool {
    !is_open_for_writing(slot) && content::digest(slot).is_ok_and(|now| now == digest)
}
