//! Makes one entry of a directory like another.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::fs::{self, AtFlags, FileType, Gid, Mode, OFlags, Stat, Timestamps, Uid, XattrFlags};

use crate::ids::Ids;
use crate::{Time, blocks, tree};

pub const CAPABILITIES: &str = "security.capability";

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

/// A program's capabilities, which only a copy for another sandbox should have.
pub fn copy_capabilities(from: Slot<'_>, to: Slot<'_>) {
    let mut value = [0; 64];
    if let Ok(length) =
        tree::open_file(from.0, from.1).and_then(|file| fs::fgetxattr(file, CAPABILITIES, &mut value))
    {
        let _ = tree::open_file(to.0, to.1)
            .map(|file| fs::fsetxattr(file, CAPABILITIES, &value[..length], XattrFlags::empty()));
    }
}

/// An overlay obeys its own, and sets them itself.
pub fn is_users_attribute(name: &str) -> bool {
    name.starts_with("user.") && !name.starts_with("user.overlay.")
}

/// The extended attributes that `is_wanted` picks, with their values.
pub fn attributes(file: BorrowedFd<'_>, is_wanted: impl Fn(&str) -> bool) -> Vec<(String, Vec<u8>)> {
    const LARGEST: usize = 64 * 1024;
    let mut names = vec![0; fs::flistxattr_query(file).unwrap_or(0)];
    let length = if names.is_empty() { 0 } else { fs::flistxattr(file, &mut names[..]).unwrap_or(0) };
    let read = |name: &str| {
        let mut value = vec![0; LARGEST];
        fs::fgetxattr(file, name, &mut value[..])
            .ok()
            .map(|length| (name.to_owned(), value[..length].to_vec()))
    };
    let names = names[..length].split(|byte| *byte == 0).flat_map(std::str::from_utf8);
    names.filter(|name| is_wanted(name)).filter_map(read).collect()
}

/// Those that the target's filesystem refuses stay behind.
pub fn copy_attributes(from: BorrowedFd<'_>, to: BorrowedFd<'_>) {
    for (name, value) in attributes(from, is_users_attribute) {
        let _ = fs::fsetxattr(to, name, &value, XattrFlags::empty());
    }
}

pub fn owner(stat: &Stat) -> (u32, u32) {
    (stat.st_uid, stat.st_gid)
}

static HAS_WIDE_REACH: AtomicBool = AtomicBool::new(false);

/// From now on this process can give files to its user's subordinate ids, and meets files of theirs.
pub fn note_wide_reach() {
    HAS_WIDE_REACH.store(true, Ordering::Relaxed);
}

/// Whether it can read all that the users of an image have written.
pub fn has_wide_reach() -> bool {
    HAS_WIDE_REACH.load(Ordering::Relaxed) || rustix::process::geteuid().is_root()
}

/// What root writes for another user stays that user's, and a copy of a subordinate id's file stays that id's.
pub fn give_owner((directory, name): Slot<'_>, (uid, gid): (u32, u32)) -> io::Result<()> {
    let give = |uid: Option<u32>, gid: Option<u32>| {
        let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH;
        fs::chownat(directory, name, uid.map(Uid::from_raw), gid.map(Gid::from_raw), flags)
    };
    if rustix::process::geteuid().is_root() {
        give(Some(uid), Some(gid))?;
    } else if has_wide_reach() && give(Some(uid), Some(gid)).is_err() {
        // One of them is another account's. The file must at least not stay a subordinate id's.
        let own = Ids::of_caller();
        let now = fs::statat(directory, name, AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH)?;
        if now.st_uid != own.uid || (now.st_gid != own.gid && now.st_gid != gid) {
            give(Some(own.uid), Some(own.gid))?;
        }
    }
    Ok(())
}

pub fn set_time((directory, name): Slot<'_>, time: Time) -> io::Result<()> {
    let times = Timestamps { last_access: time.timespec(), last_modification: time.timespec() };
    Ok(fs::utimensat(directory, name, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}
