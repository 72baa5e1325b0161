//! Renames directories that came from the host.
//!
//! An unprivileged overlay refuses that with EXDEV, which `mv` hides but `git mv`, pnpm and rustup do not.
//! The guest moves such a directory entry by entry instead, if the caller has the right to rename it.

use std::ffi::{OsStr, OsString};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use gabion_base::{tree, whiteout};
use gabion_jail::Confinement;
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, RenameFlags, ResolveFlags, StatxFlags, Timestamps};
use rustix::io::{Errno, Result};

use crate::caller::Caller;

/// A directory, and the name of an entry in that directory.
pub type EntryAt<'a> = (BorrowedFd<'a>, &'a OsStr);

/// An [`EntryAt`] that owns its parts.
struct OwnedEntry {
    parent: OwnedFd,
    name: OsString,
}

impl OwnedEntry {
    fn as_entry(&self) -> EntryAt<'_> {
        (self.parent.as_fd(), &self.name)
    }
}

/// A rename of a directory, as a program has asked for it.
pub struct RenameRequest {
    caller: Caller,
    from: OwnedEntry,
    to: OwnedEntry,
    flags: RenameFlags,
    confinement: Confinement,
}

impl RenameRequest {
    /// Reads the arguments of an audited rename. Returns `None` for a call that is left to the kernel.
    pub fn read(
        mut caller: Caller,
        from: (i32, u64),
        to: (i32, u64),
        flags: u32,
        confinement: Confinement,
    ) -> Option<Self> {
        let flags = RenameFlags::from_bits_retain(flags);
        let from = locate(&mut caller, from).ok()?;
        if !is_directory(from.as_entry()) && !flags.contains(RenameFlags::EXCHANGE) {
            return None;
        }
        let to = locate(&mut caller, to).ok()?;
        Some(Self { caller, from, to, flags, confinement })
    }

    /// Renames with the caller's rights. Returns `None` if the directories have to be rebuilt first.
    pub fn attempt(&self) -> Option<Result<()>> {
        let from = self.from.as_entry();
        let to = self.to.as_entry();
        let read_status = || {
            let status = std::fs::read(self.caller.proc_path("status")).unwrap_or_default();
            String::from_utf8_lossy(&status).into_owned()
        };
        let result = self
            .confinement
            .acting_as(read_status, || rename(from, to, self.flags))
            .unwrap_or(Err(Errno::PERM));
        if needs_rebuild(result, from, to) { None } else { Some(result) }
    }

    /// Returns the directories that this rename moves.
    pub fn directories(&self) -> impl Iterator<Item = EntryAt<'_>> {
        moved_directories(self.from.as_entry(), self.to.as_entry(), self.flags)
    }

    /// Rebuilds those directories in this process.
    pub fn rebuild_directories(&self) -> Result<()> {
        rebuild_all(self.directories())
    }
}

fn rename(from: EntryAt<'_>, to: EntryAt<'_>, flags: RenameFlags) -> Result<()> {
    let (from_parent, from_name) = from;
    let (to_parent, to_name) = to;
    fs::renameat_with(from_parent, from_name, to_parent, to_name, flags)
}

/// Returns whether `result` is the overlay's refusal, and not the EXDEV of a rename between two mounts.
fn needs_rebuild(result: Result<()>, from: EntryAt<'_>, to: EntryAt<'_>) -> bool {
    let (from_parent, _) = from;
    let (to_parent, _) = to;
    result == Err(Errno::XDEV) && mount_id(from_parent) == mount_id(to_parent)
}

/// Renames with this process's own rights, and rebuilds the directories first if the overlay refuses.
pub fn rename_or_rebuild(from: EntryAt<'_>, to: EntryAt<'_>, flags: RenameFlags) -> Result<()> {
    let result = rename(from, to, flags);
    if !needs_rebuild(result, from, to) {
        return result;
    }
    // After a failure the caller falls back to copying, as it would between two filesystems.
    rebuild_all(moved_directories(from, to, flags)).map_err(|_| Errno::XDEV)?;
    rename(from, to, flags)
}

fn rebuild_all<'a>(directories: impl Iterator<Item = EntryAt<'a>>) -> Result<()> {
    for directory in directories {
        rebuild(directory)?;
    }
    Ok(())
}

/// Returns those of the entries that a rename moves which are directories. Only an exchange moves `to`.
fn moved_directories<'a>(
    from: EntryAt<'a>,
    to: EntryAt<'a>,
    flags: RenameFlags,
) -> impl Iterator<Item = EntryAt<'a>> {
    let count = if flags.contains(RenameFlags::EXCHANGE) { 2 } else { 1 };
    [from, to].into_iter().take(count).filter(|entry| is_directory(*entry))
}

/// Finds the entry that a call names by a directory descriptor and the address of a path.
fn locate(caller: &mut Caller, path_at: (i32, u64)) -> Result<OwnedEntry> {
    let (fd, address) = path_at;
    let path = caller.path(address)?;
    // `Path` would drop a last `.`, which the kernel refuses.
    let last_component =
        path.as_os_str().as_bytes().rsplit(|byte| *byte == b'/').find(|part| !part.is_empty());
    let name = path.file_name().filter(|name| Some(name.as_bytes()) == last_component).ok_or(Errno::INVAL)?;
    let parent = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    // Links in `/proc` would lead to the guest's own files, so those calls are left to the kernel.
    let parent = fs::openat2(
        caller.open_base_directory(fd, &path)?,
        parent,
        flags,
        Mode::empty(),
        ResolveFlags::NO_MAGICLINKS,
    )?;
    Ok(OwnedEntry { parent, name: name.to_owned() })
}

fn is_directory(entry: EntryAt<'_>) -> bool {
    let (parent, name) = entry;
    tree::stat_entry(parent, name).is_ok_and(|stat| tree::kind(&stat) == FileType::Directory)
}

fn mount_id(directory: BorrowedFd<'_>) -> Result<u64> {
    fs::statx(directory, "", AtFlags::EMPTY_PATH, StatxFlags::MNT_ID).map(|stat| stat.stx_mnt_id)
}

/// Replaces a directory with an equal one that lives wholly in the writable layer.
///
/// The new directory is put together under its own name in a holder beside the old one. So after a kill, the
/// host can tell where the parts belong.
pub fn rebuild(directory: EntryAt<'_>) -> Result<()> {
    let (parent, name) = directory;
    let holder_name = OsString::from(format!("{}{}", whiteout::RENAME_HOLDER, gabion_base::Time::now().0));
    fs::mkdirat(parent, &holder_name, Mode::RWXU)?;
    let holder = tree::open_dir(parent, &holder_name)?;
    let moved = move_tree((parent, name), (holder.as_fd(), name), 0)
        .and_then(|()| move_out(holder.as_fd(), parent, name));
    if moved.is_err() {
        let _ = move_tree((holder.as_fd(), name), (parent, name), 0);
    }
    let _ = fs::unlinkat(parent, &holder_name, AtFlags::REMOVEDIR);
    moved
}

/// Moves the rebuilt directory out of its holder. A directory can change parents only while it is writable,
/// so a read-only one is moved entry by entry again.
fn move_out(holder: BorrowedFd<'_>, parent: BorrowedFd<'_>, name: &OsStr) -> Result<()> {
    match fs::renameat(holder, name, parent, name) {
        Err(Errno::ACCESS) => move_tree((holder, name), (parent, name), 0),
        renamed => renamed,
    }
}

/// Takes back a [`rebuild`] whose process was killed.
pub fn undo_rebuild(directory: EntryAt<'_>) -> Result<()> {
    let (parent, name) = directory;
    for (holder_name, _) in tree::entries(tree::open_dir(parent, "")?)? {
        if whiteout::is_rename_holder(&holder_name) {
            let _ = move_tree((tree::open_dir(parent, &holder_name)?.as_fd(), name), (parent, name), 0);
            fs::unlinkat(parent, &holder_name, AtFlags::REMOVEDIR)?;
        }
    }
    Ok(())
}

/// Moves the directory `from` to `to`, merging if that exists.
fn move_tree(from: EntryAt<'_>, to: EntryAt<'_>, depth: usize) -> Result<()> {
    if depth > tree::MAX_DEPTH {
        return Err(Errno::LOOP);
    }
    let (from_parent, from_name) = from;
    let (to_parent, to_name) = to;
    let source = tree::open_dir(from_parent, from_name)?;
    let before = fs::fstat(&source)?;
    let mode = Mode::from_raw_mode(before.st_mode);
    if !mode.contains(Mode::RWXU) {
        fs::fchmod(&source, mode | Mode::RWXU)?;
    }
    let is_new = match fs::mkdirat(to_parent, to_name, Mode::RWXU) {
        Ok(()) => true,
        Err(Errno::EXIST) => false,
        Err(errno) => return Err(errno),
    };
    let target = tree::open_dir(to_parent, to_name)?;
    for (name, file_type) in tree::entries(&source)? {
        match fs::renameat_with(&source, &name, &target, &name, RenameFlags::NOREPLACE) {
            // This directory is from the host, is half moved already, or is read-only and so cannot change
            // parents.
            Err(Errno::XDEV | Errno::EXIST | Errno::ACCESS) if file_type == FileType::Directory => {
                move_tree((source.as_fd(), &name), (target.as_fd(), &name), depth + 1)?;
            }
            moved => moved?,
        }
    }
    // When a move is taken back, the directory that is still there has the right attributes, and its
    // half-made copy has not.
    if !is_new {
        return fs::unlinkat(from_parent, from_name, AtFlags::REMOVEDIR);
    }
    let modified = gabion_base::Time::modified(&before).timespec();
    fs::futimens(&target, &Timestamps { last_access: modified, last_modification: modified })?;
    // The directory can be another user's only in an image.
    let (uid, gid) = gabion_jail::Ids::of(&before).for_chown();
    let _ = fs::fchown(&target, uid, gid);
    fs::fchmod(&target, mode)?;
    fs::unlinkat(from_parent, from_name, AtFlags::REMOVEDIR)
}
