//! Creates and copies single entries of a directory, with their owners, times and extended attributes.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::fs::{self, AtFlags, FileType, Gid, Mode, OFlags, Stat, Timestamps, Uid, XattrFlags};
use rustix::io::Errno;

use crate::ids::Ids;
use crate::{Time, blocks, tree};

/// The extended attribute that holds a program's capabilities. See capabilities(7).
pub const CAPABILITIES: &str = "security.capability";

/// An open directory, and the name of an entry in it. The entry need not exist.
pub type EntryRef<'a> = (BorrowedFd<'a>, &'a OsStr);

/// Creates an empty file that only its owner can read. Fails if the name is taken.
pub fn create((directory, name): EntryRef<'_>) -> io::Result<File> {
    let flags = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    Ok(fs::openat(directory, name, flags, Mode::RUSR | Mode::WUSR)?.into())
}

/// Like [`tree::open_parent`], but creates the directories that are missing. Each gets the owner of the one
/// above it.
pub fn make_parent<'p>(root: BorrowedFd<'_>, path: &'p Path, mode: u32) -> io::Result<(OwnedFd, &'p OsStr)> {
    let is_missing = matches!(tree::open_parent(root, path), Err(Errno::NOENT));
    if is_missing && let Some(parent) = path.parent() {
        let (grandparent, name) = make_parent(root, parent, mode)?;
        fs::mkdirat(&grandparent, name, Mode::from_raw_mode(mode))?;
        set_owner((grandparent.as_fd(), name), owner(&fs::fstat(&grandparent)?))?;
    }
    Ok(tree::open_parent(root, path)?)
}

/// Copies anything but a directory, with its mode, modification time, owner and `user.` attributes.
pub fn copy(from: EntryRef<'_>, to: EntryRef<'_>) -> io::Result<()> {
    let (from_directory, from_name) = from;
    let (to_directory, to_name) = to;
    let stat = tree::stat_entry(from_directory, from_name)?;
    let mode = Mode::from_raw_mode(stat.st_mode);
    match tree::kind(&stat) {
        FileType::RegularFile => {
            let source = tree::open_file(from_directory, from_name)?;
            let target = create(to)?;
            blocks::copy(&source, &target)?;
            copy_attributes(source.as_fd(), target.as_fd());
            set_owner(to, owner(&stat))?;
            // The mode comes after the owner, because chown(2) clears the set-user-ID bit.
            fs::fchmod(&target, mode)?;
        }
        FileType::Symlink => {
            let target = fs::readlinkat(from_directory, from_name, [])?;
            fs::symlinkat(target.as_c_str(), to_directory, to_name)?;
            set_owner(to, owner(&stat))?;
        }
        special => {
            fs::mknodat(to_directory, to_name, special, mode, stat.st_rdev)?;
            set_owner(to, owner(&stat))?;
        }
    }
    set_time(to, Time::modified(&stat))
}

/// Makes a hard link, or a copy if the link fails.
pub fn link_or_copy(from: EntryRef<'_>, to: EntryRef<'_>) -> io::Result<()> {
    match fs::linkat(from.0, from.1, to.0, to.1, AtFlags::empty()) {
        Ok(()) => Ok(()),
        Err(_) => copy(from, to),
    }
}

/// Copies a program's capabilities, and ignores failures. [`copy`] leaves them out, because only a copy for
/// another sandbox should have them.
pub fn copy_capabilities(from: EntryRef<'_>, to: EntryRef<'_>) {
    let mut value = [0; 64];
    let Ok(source) = tree::open_file(from.0, from.1) else { return };
    let Ok(length) = fs::fgetxattr(source, CAPABILITIES, &mut value) else { return };
    let Ok(target) = tree::open_file(to.0, to.1) else { return };
    let _ = fs::fsetxattr(target, CAPABILITIES, &value[..length], XattrFlags::empty());
}

/// Whether an extended attribute is the user's data. Those under `user.overlay.` are not: an overlay obeys
/// them, and sets them itself.
pub fn is_user_attribute(name: &str) -> bool {
    name.starts_with("user.") && !name.starts_with("user.overlay.")
}

/// Returns the names and values of the extended attributes that `is_wanted` picks. Any that cannot be read
/// are left out.
pub fn attributes(file: BorrowedFd<'_>, is_wanted: impl Fn(&str) -> bool) -> Vec<(String, Vec<u8>)> {
    /// The kernel's limit, which xattr(7) gives.
    const MAX_VALUE_SIZE: usize = 64 * 1024;
    let mut names = vec![0; fs::flistxattr_query(file).unwrap_or(0)];
    let length = if names.is_empty() { 0 } else { fs::flistxattr(file, &mut names[..]).unwrap_or(0) };
    let mut attributes = Vec::new();
    for name in names[..length].split(|byte| *byte == 0).flat_map(std::str::from_utf8) {
        if !is_wanted(name) {
            continue;
        }
        let mut value = vec![0; MAX_VALUE_SIZE];
        if let Ok(length) = fs::fgetxattr(file, name, &mut value[..]) {
            attributes.push((name.to_owned(), value[..length].to_vec()));
        }
    }
    attributes
}

/// Copies the user's extended attributes, except for those that the target's filesystem refuses.
pub fn copy_attributes(from: BorrowedFd<'_>, to: BorrowedFd<'_>) {
    for (name, value) in attributes(from, is_user_attribute) {
        let _ = fs::fsetxattr(to, name, &value, XattrFlags::empty());
    }
}

/// Returns a file's uid and gid.
pub fn owner(stat: &Stat) -> (u32, u32) {
    (stat.st_uid, stat.st_gid)
}

static SUBORDINATE_IDS_MAPPED: AtomicBool = AtomicBool::new(false);

/// Records that this process has entered a user namespace that maps its user's subordinate ids. From then on
/// it can give files to those ids, and it meets files that they own.
pub fn note_subordinate_ids_mapped() {
    SUBORDINATE_IDS_MAPPED.store(true, Ordering::Relaxed);
}

/// Whether this process can read everything that the users of an image have written.
pub fn can_access_subordinate_ids() -> bool {
    SUBORDINATE_IDS_MAPPED.load(Ordering::Relaxed) || rustix::process::geteuid().is_root()
}

/// Gives an entry to an owner, as far as this process can. Thus a file that root writes for another user is
/// that user's, and a copy of a subordinate id's file stays that id's. For an ordinary user with no
/// subordinate ids mapped, it does nothing.
pub fn set_owner((directory, name): EntryRef<'_>, (uid, gid): (u32, u32)) -> io::Result<()> {
    let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH;
    let chown = |owner: Ids| {
        fs::chownat(directory, name, Some(Uid::from_raw(owner.uid)), Some(Gid::from_raw(owner.gid)), flags)
    };
    if rustix::process::geteuid().is_root() {
        return Ok(chown(Ids { uid, gid })?);
    }
    if !can_access_subordinate_ids() {
        return Ok(());
    }
    let changed = chown(Ids { uid, gid });
    if changed.is_err() {
        // The uid or the gid is another account's. The file must at least not stay a subordinate id's.
        let caller = Ids::of_caller();
        let current = fs::statat(directory, name, flags)?;
        if current.st_uid != caller.uid || (current.st_gid != caller.gid && current.st_gid != gid) {
            chown(caller)?;
        }
    }
    Ok(())
}

/// Sets an entry's access and modification times, without following a link.
pub fn set_time((directory, name): EntryRef<'_>, time: Time) -> io::Result<()> {
    let times = Timestamps { last_access: time.timespec(), last_modification: time.timespec() };
    Ok(fs::utimensat(directory, name, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}
