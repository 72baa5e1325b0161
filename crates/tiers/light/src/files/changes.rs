//! The operations that change the sandbox's files. They resolve and check paths, and leave the writing of
//! each name to [`super::upper`].

use std::ffi::OsString;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::MutexGuard;

use gabion_base::{Time, blocks, entry, tree};
use rustix::fs::{self, AtFlags, FileType, OFlags};
use rustix::io::{Errno, Result};

use super::upper::to_errno;
use super::{Files, FinalLink, Handle, Slot};

impl Files {
    pub(super) fn lock_changes(&self) -> MutexGuard<'_, ()> {
        crate::lock(&self.change_lock)
    }

    /// Resolves a path that no file has yet.
    fn resolve_vacant(&self, path: &Path) -> Result<Slot<'_>> {
        let slot = self.resolve(path, FinalLink::NoFollow)?;
        if slot.node.is_some() { Err(Errno::EXIST) } else { Ok(slot) }
    }

    /// Resolves a path that may be removed or renamed, because no mount point is at it or below it.
    fn resolve_removable(&self, path: &Path) -> Result<Slot<'_>> {
        check_named(path)?;
        let slot = self.resolve(path.components().as_path(), FinalLink::NoFollow)?;
        let has_mount =
            self.mounts.contains_key(&slot.path) || self.mounts_below(&slot.path).next().is_some();
        if has_mount { Err(Errno::BUSY) } else { Ok(slot) }
    }

    pub fn make_directory(&self, path: &Path) -> Result<()> {
        let _guard = self.lock_changes();
        self.resolve_vacant(path)?.make_directory()
    }

    /// Makes a directory and its missing ancestors, as `mkdir -p` does.
    pub fn make_directories(&self, path: &Path) -> Result<()> {
        match self.make_directory(path) {
            Err(Errno::NOENT) => {
                self.make_directories(path.parent().ok_or(Errno::NOENT)?)?;
                self.make_directory(path)
            }
            Err(Errno::EXIST) if self.stat(path, FinalLink::Follow).is_ok_and(|info| info.is_directory()) => {
                Ok(())
            }
            result => result,
        }
    }

    pub fn make_symlink(&self, target: &Path, path: &Path) -> Result<()> {
        let _guard = self.lock_changes();
        self.resolve_vacant(path)?.install(|directory, name| fs::symlinkat(target, directory, name))
    }

    /// Makes a hard link at `path` to the file `existing`.
    pub fn make_link(&self, existing: &Path, final_link: FinalLink, path: &Path) -> Result<()> {
        let _guard = self.lock_changes();
        let from = self.resolve(existing, final_link)?;
        let to = self.resolve_vacant(path)?;
        if from.existing()?.info.is_directory() {
            return Err(Errno::PERM);
        }
        check_same_mount(&from, &to)?;
        let upper = from.copy_up(true)?;
        to.install(|directory, name| fs::linkat(&upper, &from.name, directory, name, AtFlags::empty()))
    }

    pub fn remove_file(&self, path: &Path) -> Result<()> {
        let _guard = self.lock_changes();
        let slot = self.resolve_removable(path)?;
        if slot.existing()?.info.is_directory() { Err(Errno::ISDIR) } else { slot.remove() }
    }

    pub fn remove_directory(&self, path: &Path) -> Result<()> {
        let _guard = self.lock_changes();
        let slot = self.resolve_removable(path)?;
        if slot.contents()?.list()?.is_empty() { slot.remove() } else { Err(Errno::NOTEMPTY) }
    }

    /// Removes a file or a tree. Like `rm -r`, it removes all that it can, and returns the first error.
    pub fn remove_all(&self, path: &Path) -> Result<()> {
        check_named(path)?;
        if !self.stat(path.components().as_path(), FinalLink::NoFollow)?.is_directory() {
            return self.remove_file(path);
        }
        let mut result = Ok(());
        for (name, _) in self.list(path)? {
            let removed = self.remove_all(&path.join(name));
            result = result.and(removed);
        }
        result?;
        self.remove_directory(path)
    }

    pub fn rename(&self, from: &Path, to: &Path) -> Result<()> {
        let _guard = self.lock_changes();
        self.rename_locked(from, to)
    }

    /// Renames a file. The caller holds the lock on changes.
    fn rename_locked(&self, from: &Path, to: &Path) -> Result<()> {
        let from = self.resolve_removable(from)?;
        let to = self.resolve_removable(to)?;
        let moved = from.existing()?.info;
        let is_directory = moved.is_directory();
        check_same_mount(&from, &to)?;
        if to.node.as_ref().is_some_and(|node| node.info.identity == moved.identity) {
            return Ok(());
        }
        if to.path.starts_with(&from.path) {
            return Err(Errno::INVAL);
        }
        if let Some(replaced) = &to.node {
            if !is_directory && replaced.info.is_directory() {
                return Err(Errno::ISDIR);
            }
            if is_directory && !to.contents()?.list()?.is_empty() {
                return Err(Errno::NOTEMPTY);
            }
        }
        if is_directory && (from.is_in_lower()? || to.is_in_lower()?) {
            self.check_movable(&from.path)?;
            return self.move_entries(&from, &to);
        }
        let source = from.copy_up(true)?;
        let target = to.make_upper_parent()?;
        if is_directory {
            // The target may be a whiteout, or an empty directory that holds whiteouts.
            tree::remove(&target, &to.name)?;
        }
        fs::renameat(&source, &from.name, &target, &to.name)?;
        if from.is_in_lower()? { self.resolve_removable(&from.path)?.remove() } else { Ok(()) }
    }

    /// Refuses a tree that has a pipe or a socket of the host's. That cannot be copied up, and would stop a move
    /// half way.
    fn check_movable(&self, directory: &Path) -> Result<()> {
        for (name, info) in self.list(directory)? {
            match info.kind {
                FileType::Directory => self.check_movable(&directory.join(name))?,
                FileType::RegularFile | FileType::Symlink => {}
                _ => return Err(Errno::PERM),
            }
        }
        Ok(())
    }

    /// Moves a directory one entry at a time, because a directory of a lower layer cannot be renamed.
    fn move_entries(&self, from: &Slot<'_>, to: &Slot<'_>) -> Result<()> {
        let info = from.existing()?.info;
        let names: Vec<OsString> = from.contents()?.list()?.into_keys().collect();
        if to.node.is_none() {
            to.make_directory()?;
        }
        for name in &names {
            self.rename_locked(&from.path.join(name), &to.path.join(name))?;
        }
        self.resolve(&to.path, FinalLink::NoFollow)?.set_mode(info.mode)?;
        self.resolve_removable(&from.path)?.remove()
    }

    /// Renames a file or a tree. Between mounts it copies and then removes, as `mv` does.
    pub fn move_anywhere(&self, from: &Path, to: &Path) -> Result<()> {
        match self.rename(from, to) {
            Err(Errno::XDEV) => {
                self.copy_all(from, to)?;
                self.remove_all(from)
            }
            renamed => renamed,
        }
    }

    fn copy_all(&self, from: &Path, to: &Path) -> Result<()> {
        let info = self.stat(from, FinalLink::NoFollow)?;
        if info.is_directory() {
            self.make_directories(to)?;
            for (name, _) in self.list(from)? {
                self.copy_all(&from.join(&name), &to.join(&name))?;
            }
        } else {
            match self.remove_file(to) {
                Err(Errno::NOENT) => {}
                removed => removed?,
            }
            if info.kind == FileType::Symlink {
                return self.make_symlink(&self.link_target(from)?, to);
            }
            self.copy(from, to)?;
        }
        self.set_mode(to, info.mode)?;
        self.set_modified(to, FinalLink::NoFollow, info.modified)
    }

    /// Copies a file's content. If `to` is new, it gets the permissions of `from`.
    pub fn copy(&self, from: &Path, to: &Path) -> Result<()> {
        let source = self.open(from, OFlags::RDONLY)?;
        let replaced = self.stat(to, FinalLink::Follow);
        let info = source.stat()?;
        if replaced.is_ok_and(|replaced| replaced.identity == info.identity) {
            return Err(Errno::INVAL);
        }
        match (&source, &self.open(to, OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC)?) {
            (Handle::OnDisk(source, _), Handle::OnDisk(target, _)) => {
                blocks::copy(source, target).map_err(to_errno)?
            }
            (_, target) => target.write_all(&source.read_all(info.size)?, Some(0))?,
        }
        if replaced.is_err() { self.set_mode(to, info.mode & 0o777) } else { Ok(()) }
    }

    pub fn set_mode(&self, path: &Path, mode: u32) -> Result<()> {
        let _guard = self.lock_changes();
        self.resolve(path, FinalLink::Follow)?.set_mode(mode)
    }

    pub fn set_modified(&self, path: &Path, final_link: FinalLink, time: Time) -> Result<()> {
        let _guard = self.lock_changes();
        let slot = self.resolve(path, final_link)?;
        entry::set_time((slot.copy_up(true)?.as_fd(), &slot.name), time).map_err(to_errno)
    }
}

/// Refuses a path that does not end in a file's own name. `.` and `..` lead to a directory, but are not its
/// name.
fn check_named(path: &Path) -> Result<()> {
    let name = path.as_os_str().as_encoded_bytes().rsplit(|byte| *byte == b'/').find(|part| !part.is_empty());
    if matches!(name, None | Some(b"." | b"..")) { Err(Errno::INVAL) } else { Ok(()) }
}

/// Checks that `to` is writable, and in the same mount as `from`.
fn check_same_mount(from: &Slot<'_>, to: &Slot<'_>) -> Result<()> {
    to.writable_overlay()?;
    match (from.mount, to.mount) {
        (Some(from), Some(to)) if std::ptr::eq(from, to) => Ok(()),
        _ => Err(Errno::XDEV),
    }
}
