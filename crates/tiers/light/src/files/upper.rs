//! Writes one name to an overlay's upper layer, in the kernel's own format. A name that replaces another
//! appears only once its file is whole.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use gabion_base::{blocks, entry, tree, whiteout};
use rustix::fs::{self, FileType, Mode, OFlags, XattrFlags};
use rustix::io::{Errno, Result};

use super::layers::{Content, Level};
use super::mounts::Overlay;
use super::{Handle, Slot};

/// The name of a file that is being made in the work directory. Changes hold a lock, so one name is enough.
const DRAFT: &str = "draft";

pub(super) fn to_errno(error: std::io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::IO)
}

/// Returns `mode` without set-id bits, and with the rights that the owner needs to read the file. With no user
/// namespace, review and the disk limit have only the owner's rights.
fn with_owner_access(mode: u32, is_directory: bool) -> Mode {
    Mode::from_raw_mode(mode & 0o1777 | if is_directory { 0o700 } else { 0o400 })
}

impl Slot<'_> {
    pub(super) fn writable_overlay(&self) -> Result<&Overlay> {
        match self.mount {
            Some(mount) if mount.is_writable => Ok(&mount.overlay),
            _ => Err(Errno::ROFS),
        }
    }

    /// Returns the parent directory in the upper layer. Missing ancestors are made with their lower layers' modes.
    pub(super) fn make_upper_parent(&self) -> Result<Arc<OwnedFd>> {
        let mut directory = self.writable_overlay()?.top.clone();
        if let Some(upper) = &self.parent.upper {
            return Ok(upper.clone());
        }
        for name in &self.inner {
            let info = directory.find(name)?.ok_or(Errno::NOENT)?.info;
            let upper = directory.upper.as_ref().ok_or(Errno::ROFS)?;
            match fs::mkdirat(upper, name, Mode::RWXU) {
                Ok(()) => fs::fchmod(tree::open_dir(upper, name)?, with_owner_access(info.mode, true))?,
                Err(Errno::EXIST) => {}
                Err(errno) => return Err(errno),
            }
            directory = directory.enter(name)?;
        }
        directory.upper.ok_or(Errno::ROFS)
    }

    pub(super) fn is_in_lower(&self) -> Result<bool> {
        Ok(self.parent.without_upper().find(&self.name)?.is_some())
    }

    /// Gives this name to the file that `make` makes. If a file or a whiteout has the name already, the new file is
    /// made as a draft and then renamed.
    pub(super) fn install<T>(&self, make: impl FnOnce(&OwnedFd, &OsStr) -> Result<T>) -> Result<T> {
        let upper = self.make_upper_parent()?;
        let is_free = self.node.is_none() && tree::stat_entry(&upper, &self.name).is_err();
        let work = match &self.writable_overlay()?.work {
            Some(work) if !is_free => work,
            _ => return make(&upper, &self.name),
        };
        tree::remove(work, DRAFT.as_ref())?;
        let value = make(work, DRAFT.as_ref())?;
        match fs::renameat(work, DRAFT, &upper, &self.name) {
            // One of the two is a directory, and the other a whiteout.
            Err(Errno::NOTDIR | Errno::ISDIR) => {
                fs::renameat_with(work, DRAFT, &upper, &self.name, fs::RenameFlags::EXCHANGE)?;
                tree::remove(work, DRAFT.as_ref())?;
            }
            renamed => renamed?,
        }
        Ok(value)
    }

    pub(super) fn create(&self, flags: OFlags) -> Result<Handle> {
        let flags = flags & OFlags::RWMODE | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let file =
            self.install(|directory, name| fs::openat(directory, name, flags, Mode::from_raw_mode(0o666)))?;
        Ok(Handle::OnDisk(file.into(), true))
    }

    /// Copies the file to the upper layer unless it is there already, and returns its directory in that layer.
    pub(super) fn copy_up(&self, keeps_content: bool) -> Result<Arc<OwnedFd>> {
        if !self.existing()?.is_upper {
            self.install(|directory, name| self.copy_to(directory, name, keeps_content))?;
        }
        self.make_upper_parent()
    }

    fn copy_to(&self, directory: &OwnedFd, name: &OsStr, keeps_content: bool) -> Result<()> {
        let node = self.existing()?;
        match node.info.kind {
            FileType::Directory => {
                fs::mkdirat(directory, name, Mode::RWXU)?;
                fs::fchmod(tree::open_dir(directory, name)?, with_owner_access(node.info.mode, true))?;
            }
            FileType::Symlink => fs::symlinkat(node.link_target(&self.name)?, directory, name)?,
            FileType::RegularFile => {
                let mut file = entry::create((directory.as_fd(), name)).map_err(to_errno)?;
                if keeps_content {
                    self.copy_content(&mut file)?;
                }
                // This attribute tells review that the file was made from a lower one.
                let _ = fs::fsetxattr(&file, whiteout::ORIGIN, &[], XattrFlags::empty());
                fs::fchmod(&file, with_owner_access(node.info.mode, false))?;
            }
            _ => return Err(Errno::PERM),
        }
        entry::set_time((directory.as_fd(), name), node.info.modified).map_err(to_errno)
    }

    fn copy_content(&self, to: &mut File) -> Result<()> {
        match &self.existing()?.level {
            Level::OnDisk(directory) => {
                self.check_allowed(0o4)?;
                let from = tree::open_file(directory, &self.name)?;
                entry::copy_attributes(from.as_fd(), to.as_fd());
                blocks::copy(&from, to).map_err(to_errno)
            }
            Level::InMemory(entry) => match &entry.content {
                Content::File(bytes) => to.write_all(bytes).map_err(to_errno),
                _ => Ok(()),
            },
        }
    }

    pub(super) fn open_to_write(&self, flags: OFlags) -> Result<Handle> {
        self.writable_overlay()?;
        if self.existing()?.info.mode & 0o200 == 0 {
            return Err(Errno::ACCESS);
        }
        let upper = self.copy_up(!flags.contains(OFlags::TRUNC))?;
        let file = tree::open(upper, &self.name, flags & (OFlags::RWMODE | OFlags::TRUNC))?;
        Ok(Handle::OnDisk(file.into(), true))
    }

    pub(super) fn make_directory(&self) -> Result<()> {
        let covered = self.parent.without_upper().enter(&self.name)?.list()?;
        self.install(|parent, name| {
            fs::mkdirat(parent, name, Mode::from_raw_mode(0o777))?;
            let directory = tree::open_dir(parent, name)?;
            // A whiteout for each lower name does what the mark of an opaque directory would, and needs no extended
            // attribute.
            for covered_name in covered.keys() {
                whiteout::make(&directory, covered_name)?;
            }
            Ok(())
        })
    }

    /// Removes the name. A directory must hold nothing but whiteouts.
    pub(super) fn remove(&self) -> Result<()> {
        if self.is_in_lower()? {
            self.install(|directory, name| whiteout::make(directory, name))
        } else {
            tree::remove(self.make_upper_parent()?, &self.name)
        }
    }

    pub(super) fn set_mode(&self, mode: u32) -> Result<()> {
        let mode = with_owner_access(mode, self.existing()?.info.is_directory());
        let file = tree::open(self.copy_up(true)?, &self.name, OFlags::RDONLY | OFlags::NONBLOCK)?;
        fs::fchmod(file, mode)
    }
}
