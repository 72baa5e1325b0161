//! Makes one entry of a directory like another.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::fs::{self, AtFlags, FileType, Gid, Mode, OFlags, Stat, Timestamps, Uid, XattrFlags};

use crate::{Time, blocks, tree};

/// A directory, and the name of an entry in it.
pub type Slot<'a> = (BorrowedFd<'a>, &'a OsStr);

/// Makes an empty file that only its owner can read. Fails if anything has the name.
pub fn create((directory, name): Slot<'_>) -> io::Result<File> {
    let flags = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    Ok(fs::openat(directory, name, flags, Mode::RUSR | Mode::WUSR)?.into())
}

/// Copies anything but a directory, with its mode, time, owner and the user's attributes.
pub fn copy(from: Slot<'_>, to: Slot<'_>) -> io::Result<()> {
    let stat = tree::stat_entry(from.0, from.1)?;
    let mode = Mode::from_raw_mode(stat.st_mode);
    match tree::kind(&stat) {
        FileType::RegularFile => {
            let (source, target) = (tree::open_file(from.0, from.1)?, create(to)?);
            blocks::copy(&source, &target)?;
            copy_attributes(source.as_fd(), target.as_fd());
            give_owner(to, owner(&stat))?;
            fs::fchmod(&target, mode)?;
        }
        FileType::Symlink => {
            fs::symlinkat(fs::readlinkat(from.0, from.1, [])?.as_c_str(), to.0, to.1)?;
            give_owner(to, owner(&stat))?;
        }
        special => {
            fs::mknodat(to.0, to.1, special, mode, stat.st_rdev)?;
            give_owner(to, owner(&stat))?;
        }
    }
    set_time(to, Time::modified(&stat))
}

/// A second name for the same file, or a copy where there can be none.
pub fn link_or_copy(from: Slot<'_>, to: Slot<'_>) -> io::Result<()> {
    fs::linkat(from.0, from.1, to.0, to.1, AtFlags::empty()).or_else(|_| copy(from, to))
}

/// Those that the target's filesystem refuses stay behind.
pub fn copy_attributes(from: BorrowedFd<'_>, to: BorrowedFd<'_>) {
    const LARGEST: usize = 64 * 1024;
    let mut names = vec![0; fs::flistxattr(from, &mut [0_u8; 0]).unwrap_or(0)];
    let length = if names.is_empty() { 0 } else { fs::flistxattr(from, &mut names[..]).unwrap_or(0) };
    for name in names[..length].split(|byte| *byte == 0).filter(|name| name.starts_with(b"user.")) {
        let mut value = vec![0; LARGEST];
        if let Ok(length) = fs::fgetxattr(from, name, &mut value[..]) {
            let _ = fs::fsetxattr(to, name, &value[..length], XattrFlags::empty());
        }
    }
}

pub fn owner(stat: &Stat) -> (u32, u32) {
    (stat.st_uid, stat.st_gid)
}

/// Only root can, and only root needs to: what it writes for another user stays that user's.
pub fn give_owner((directory, name): Slot<'_>, (uid, gid): (u32, u32)) -> io::Result<()> {
    if rustix::process::geteuid().is_root() {
        let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH;
        fs::chownat(directory, name, Some(Uid::from_raw(uid)), Some(Gid::from_raw(gid)), flags)?;
    }
    Ok(())
}

pub fn set_time((directory, name): Slot<'_>, time: Time) -> io::Result<()> {
    let times = Timestamps { last_access: time.timespec(), last_modification: time.timespec() };
    Ok(fs::utimensat(directory, name, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}
