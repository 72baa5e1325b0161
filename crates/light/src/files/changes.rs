//! Writes to an overlay's upper layer, in the kernel's own format. A name appears there only once it is whole.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::{Arc, MutexGuard, PoisonError};

use gabion_base::{Time, blocks, entry, tree, whiteout};
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, XattrFlags};
use rustix::io::{Errno, Result};

use super::layers::{Content, Level};
use super::mounts::Overlay;
use super::{Files, Handle, Last, Slot};

/// Changes take turns, so one name is enough.
const DRAFT: &str = "draft";

fn errno(error: std::io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::IO)
}

/// With no user namespace, review and the disk limit have only the owner's rights. So the owner keeps those.
fn reachable(mode: u32, is_directory: bool) -> Mode {
    Mode::from_raw_mode(mode & 0o1777 | if is_directory { 0o700 } else { 0o400 })
}

impl Slot<'_> {
    fn overlay(&self) -> Result<&Overlay> {
        self.mount.filter(|mount| mount.is_writable).map(|mount| &*mount.overlay).ok_or(Errno::ROFS)
    }

    /// The directory that holds it in the upper layer, made after the lower ones.
    fn upper(&self) -> Result<Arc<OwnedFd>> {
        let mut directory = self.overlay()?.top.clone();
        if let Some(upper) = &self.parent.upper {
            return Ok(upper.clone());
        }
        for name in &self.inner {
            let about = directory.find(name)?.ok_or(Errno::NOENT)?.about;
            let upper = directory.upper.as_ref().ok_or(Errno::ROFS)?;
            match fs::mkdirat(upper, name, Mode::RWXU) {
                Err(Errno::EXIST) => {}
                made => {
                    made.and_then(|()| fs::fchmod(tree::open_dir(upper, name)?, reachable(about.mode, true)))?
                }
            }
            directory = directory.enter(name)?;
        }
        directory.upper.ok_or(Errno::ROFS)
    }

    fn is_in_lower(&self) -> Result<bool> {
        Ok(self.parent.without_upper().find(&self.name)?.is_some())
    }

    /// Puts what `make` makes in its place, over a whiteout if there is one.
    fn place<T>(&self, make: impl FnOnce(&OwnedFd, &OsStr) -> Result<T>) -> Result<T> {
        let upper = self.upper()?;
        let is_free = self.node.is_none() && tree::stat_entry(&upper, &self.name).is_err();
        let Some(work) = self.overlay()?.work.as_ref().filter(|_| !is_free) else {
            return make(&upper, &self.name);
        };
        tree::remove(work, DRAFT.as_ref())?;
        let made = make(work, DRAFT.as_ref())?;
        match fs::renameat(work, DRAFT, &upper, &self.name) {
            // One of the two is a directory, and the other a whiteout.
            Err(Errno::NOTDIR | Errno::ISDIR) => {
                fs::renameat_with(work, DRAFT, &upper, &self.name, fs::RenameFlags::EXCHANGE)?;
                tree::remove(work, DRAFT.as_ref())?;
            }
            renamed => renamed?,
        }
        Ok(made)
    }

    pub(super) fn create(&self, flags: OFlags) -> Result<Handle> {
        let flags = flags & OFlags::RWMODE | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let file =
            self.place(|directory, name| fs::openat(directory, name, flags, Mode::from_raw_mode(0o666)))?;
        Ok(Handle::Stored(file.into(), true))
    }

    /// Returns the upper directory, which then has it.
    fn copy_up(&self, has_content: bool) -> Result<Arc<OwnedFd>> {
        let node = self.existing()?;
        let copy = |directory: &OwnedFd, name: &OsStr| {
            match node.about.kind {
                FileType::Directory => {
                    fs::mkdirat(directory, name, Mode::RWXU)?;
                    fs::fchmod(tree::open_dir(directory, name)?, reachable(node.about.mode, true))?;
                }
                FileType::Symlink => fs::symlinkat(node.link_target(&self.name)?, directory, name)?,
                FileType::RegularFile => {
                    let mut file = entry::create((directory.as_fd(), name)).map_err(errno)?;
                    if has_content {
                        self.copy_content(&mut file)?;
                    }
                    // Review then knows what it was made from.
                    let _ = fs::fsetxattr(&file, whiteout::ORIGIN, &[], XattrFlags::empty());
                    fs::fchmod(&file, reachable(node.about.mode, false))?;
                }
                _ => return Err(Errno::PERM),
            }
            entry::set_time((directory.as_fd(), name), node.about.modified).map_err(errno)
        };
        if !node.is_upper {
            self.place(copy)?;
        }
        self.upper()
    }

    fn copy_content(&self, to: &mut File) -> Result<()> {
        match &self.existing()?.level {
            Level::Stored(directory) => {
                self.check_allowed(0o4)?;
                let from = tree::open_file(directory, &self.name)?;
                entry::copy_attributes(from.as_fd(), to.as_fd());
                blocks::copy(&from, to).map_err(errno)
            }
            Level::Made(made) => {
                if let Content::File(bytes) = &made.content {
                    to.write_all(bytes).map_err(errno)
                } else {
                    Ok(())
                }
            }
        }
    }

    pub(super) fn open_to_write(&self, flags: OFlags) -> Result<Handle> {
        self.overlay()?;
        (self.existing()?.about.mode & 0o200 != 0).then_some(()).ok_or(Errno::ACCESS)?;
        let upper = self.copy_up(!flags.contains(OFlags::TRUNC))?;
        Ok(Handle::Stored(
            tree::open(upper, &self.name, flags & (OFlags::RWMODE | OFlags::TRUNC))?.into(),
            true,
        ))
    }

    fn make_directory(&self) -> Result<()> {
        let covered = self.parent.without_upper().enter(&self.name)?.list()?;
        // A whiteout for each name does what the mark of an opaque directory would, and needs no extended attribute.
        self.place(|directory, name| {
            fs::mkdirat(directory, name, Mode::from_raw_mode(0o777))?;
            let made = tree::open_dir(directory, name)?;
            covered.keys().try_for_each(|name| whiteout::make(&made, name))
        })
    }

    /// A directory has to be empty, but for whiteouts.
    fn remove(&self) -> Result<()> {
        if self.is_in_lower()? {
            self.place(|directory, name| whiteout::make(directory, name))
        } else {
            tree::remove(self.upper()?, &self.name)
        }
    }
}

impl Files {
    pub(super) fn take_turn(&self) -> MutexGuard<'_, ()> {
        self.turn.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn vacancy(&self, path: &Path) -> Result<Slot<'_>> {
        Some(self.resolve(path, Last::Itself)?).filter(|slot| slot.node.is_none()).ok_or(Errno::EXIST)
    }

    /// One that may be taken from its place.
    fn loose(&self, path: &Path) -> Result<Slot<'_>> {
        check_named(path)?;
        let slot = self.resolve(path.components().as_path(), Last::Itself)?;
        let is_fixed = self.mounts.contains_key(&slot.path) || self.mounts_below(&slot.path).next().is_some();
        if is_fixed { Err(Errno::BUSY) } else { Ok(slot) }
    }

    pub fn make_directory(&self, path: &Path) -> Result<()> {
        let _turn = self.take_turn();
        self.vacancy(path)?.make_directory()
    }

    pub fn make_directories(&self, path: &Path) -> Result<()> {
        match self.make_directory(path) {
            Err(Errno::NOENT) => {
                self.make_directories(path.parent().ok_or(Errno::NOENT)?)?;
                self.make_directory(path)
            }
            Err(Errno::EXIST) if self.about(path, Last::Follow).is_ok_and(|about| about.is_directory()) => {
                Ok(())
            }
            made => made,
        }
    }

    pub fn make_symlink(&self, target: &Path, path: &Path) -> Result<()> {
        let _turn = self.take_turn();
        self.vacancy(path)?.place(|directory, name| fs::symlinkat(target, directory, name))
    }

    pub fn make_link(&self, existing: &Path, last: Last, path: &Path) -> Result<()> {
        let _turn = self.take_turn();
        let (from, to) = (self.resolve(existing, last)?, self.vacancy(path)?);
        (!from.existing()?.about.is_directory()).then_some(()).ok_or(Errno::PERM)?;
        check_same_mount(&from, &to)?;
        let upper = from.copy_up(true)?;
        to.place(|directory, name| fs::linkat(&upper, &from.name, directory, name, AtFlags::empty()))
    }

    pub fn remove_file(&self, path: &Path) -> Result<()> {
        let _turn = self.take_turn();
        let slot = self.loose(path)?;
        if slot.existing()?.about.is_directory() { Err(Errno::ISDIR) } else { slot.remove() }
    }

    pub fn remove_directory(&self, path: &Path) -> Result<()> {
        let _turn = self.take_turn();
        let slot = self.loose(path)?;
        if slot.contents()?.list()?.is_empty() { slot.remove() } else { Err(Errno::NOTEMPTY) }
    }

    /// Like `rm -r`, it takes away all that it can.
    pub fn remove_all(&self, path: &Path) -> Result<()> {
        check_named(path)?;
        if !self.about(path.components().as_path(), Last::Itself)?.is_directory() {
            return self.remove_file(path);
        }
        let inner = self.list(path)?.into_iter().map(|(name, _)| self.remove_all(&path.join(name)));
        inner.fold(Ok(()), Result::and).and_then(|()| self.remove_directory(path))
    }

    pub fn rename(&self, from: &Path, to: &Path) -> Result<()> {
        let _turn = self.take_turn();
        self.rename_in_turn(from, to)
    }

    fn rename_in_turn(&self, from: &Path, to: &Path) -> Result<()> {
        let (from, to) = (self.loose(from)?, self.loose(to)?);
        let is_directory = from.existing()?.about.is_directory();
        check_same_mount(&from, &to)?;
        match to.node.as_ref().map(|node| node.about.is_directory()) {
            _ if to.node.as_ref().map(|node| node.about.identity)
                == Some(from.existing()?.about.identity) =>
            {
                return Ok(());
            }
            _ if to.path.starts_with(&from.path) => return Err(Errno::INVAL),
            Some(true) if !is_directory => return Err(Errno::ISDIR),
            Some(_) if is_directory && !to.contents()?.list()?.is_empty() => return Err(Errno::NOTEMPTY),
            _ => {}
        }
        if is_directory && (from.is_in_lower()? || to.is_in_lower()?) {
            return self.check_movable(&from.path).and_then(|()| self.move_entries(&from, &to));
        }
        let (source, target) = (from.copy_up(true)?, to.upper()?);
        if is_directory {
            // An empty directory may hold whiteouts, or be one.
            tree::remove(&target, &to.name)?;
        }
        fs::renameat(&source, &from.name, &target, &to.name)?;
        if from.is_in_lower()? { self.loose(&from.path)?.remove() } else { Ok(()) }
    }

    /// A pipe or a socket of the host's cannot be copied up, and would stop a move half way.
    fn check_movable(&self, directory: &Path) -> Result<()> {
        self.list(directory)?.into_iter().try_for_each(|(name, about)| match about.kind {
            FileType::Directory => self.check_movable(&directory.join(name)),
            FileType::RegularFile | FileType::Symlink => Ok(()),
            _ => Err(Errno::PERM),
        })
    }

    /// A directory of a lower layer cannot move.
    fn move_entries(&self, from: &Slot<'_>, to: &Slot<'_>) -> Result<()> {
        let (about, names): (_, Vec<OsString>) =
            (from.existing()?.about, from.contents()?.list()?.into_keys().collect());
        if to.node.is_none() {
            to.make_directory()?;
        }
        names.iter().try_for_each(|name| self.rename_in_turn(&from.path.join(name), &to.path.join(name)))?;
        self.resolve(&to.path, Last::Itself)?.set_mode(about.mode)?;
        self.loose(&from.path)?.remove()
    }

    /// Like `mv`, it copies between mounts.
    pub fn move_anywhere(&self, from: &Path, to: &Path) -> Result<()> {
        match self.rename(from, to) {
            Err(Errno::XDEV) => self.copy_all(from, to).and_then(|()| self.remove_all(from)),
            renamed => renamed,
        }
    }

    fn copy_all(&self, from: &Path, to: &Path) -> Result<()> {
        let about = self.about(from, Last::Itself)?;
        if about.is_directory() {
            self.make_directories(to)?;
            self.list(from)?
                .iter()
                .try_for_each(|(name, _)| self.copy_all(&from.join(name), &to.join(name)))?;
        } else {
            self.remove_file(to).or_else(|errno| if errno == Errno::NOENT { Ok(()) } else { Err(errno) })?;
            if about.kind == FileType::Symlink {
                return self.make_symlink(&self.link_target(from)?, to);
            }
            self.copy(from, to)?;
        }
        self.set_mode(to, about.mode).and_then(|()| self.set_modified(to, Last::Itself, about.modified))
    }

    /// A new file gets the mode of the other.
    pub fn copy(&self, from: &Path, to: &Path) -> Result<()> {
        let (source, before) = (self.open(from, OFlags::RDONLY)?, self.about(to, Last::Follow));
        let about = source.about()?;
        (!before.is_ok_and(|before| before.identity == about.identity)).then_some(()).ok_or(Errno::INVAL)?;
        match (&source, &self.open(to, OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC)?) {
            (Handle::Stored(source, _), Handle::Stored(target, _)) => {
                blocks::copy(source, target).map_err(errno)?
            }
            (_, target) => target.write_all(&source.read_all(about.size)?, Some(0))?,
        }
        if before.is_err() { self.set_mode(to, about.mode & 0o777) } else { Ok(()) }
    }

    pub fn set_mode(&self, path: &Path, mode: u32) -> Result<()> {
        let _turn = self.take_turn();
        self.resolve(path, Last::Follow)?.set_mode(mode)
    }

    pub fn set_modified(&self, path: &Path, last: Last, time: Time) -> Result<()> {
        let _turn = self.take_turn();
        let slot = self.resolve(path, last)?;
        entry::set_time((slot.copy_up(true)?.as_fd(), &slot.name), time).map_err(errno)
    }
}

impl Slot<'_> {
    fn set_mode(&self, mode: u32) -> Result<()> {
        let mode = reachable(mode, self.existing()?.about.is_directory());
        fs::fchmod(tree::open(self.copy_up(true)?, &self.name, OFlags::RDONLY | OFlags::NONBLOCK)?, mode)
    }
}

/// `.` and `..` lead to a directory, and are not its name.
fn check_named(path: &Path) -> Result<()> {
    let last = path.as_os_str().as_encoded_bytes().rsplit(|byte| *byte == b'/').find(|part| !part.is_empty());
    if matches!(last, None | Some(b"." | b"..")) { Err(Errno::INVAL) } else { Ok(()) }
}

fn check_same_mount(from: &Slot<'_>, to: &Slot<'_>) -> Result<()> {
    let is_same = from.mount.zip(to.mount).is_some_and(|(from, to)| std::ptr::eq(from, to));
    to.overlay().and_then(|_| is_same.then_some(()).ok_or(Errno::XDEV))
}
