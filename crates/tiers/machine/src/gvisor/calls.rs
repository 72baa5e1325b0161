//! Handles those of the sentry's own calls to the host that the relay makes for it, or corrects.
//!
//! The kernel keeps a mount point from being renamed or removed only for callers in whose namespace the mount is. The
//! sentry's namespace has none of the mounts, and a mount is all that guards a secret or a hook in a live project. The
//! relay's namespace has them all, so the relay renames and unlinks.

use std::ffi::OsString;
use std::os::fd::{AsFd, OwnedFd};

use gabion_guest::caller::Caller;
use gabion_guest::protocol::SMALL_ALLOCATION;
use gabion_guest::rename;
use gabion_jail::seccomp::{Answer, Call};
use rustix::fs::{self, AtFlags, RenameFlags};
use rustix::io::{Errno, Result};

/// What the relay does with a call.
pub enum Handling {
    Answer(Answer),
    /// The supervisor has to admit this many bytes of disk first.
    Allocation(u64),
}

/// Reads the arguments that name an entry of a directory that the caller has open, and opens that directory. Any other
/// kind of path is refused, since the relay has a different root.
fn open_entry(caller: &mut Caller, directory_fd: i32, name_address: u64) -> Result<(OwnedFd, OsString)> {
    let name = caller.path(name_address)?;
    if directory_fd == libc::AT_FDCWD || name.file_name() != Some(name.as_os_str()) {
        return Err(Errno::INVAL);
    }
    Ok((caller.open_base_directory(directory_fd, &name)?, name.into_os_string()))
}

/// Handles a call that one of the sentry's threads is waiting in.
pub fn handle(thread: u32, call: Call) -> Handling {
    let mut caller = Caller::new(thread);
    let answer = match call {
        // These calls are runsc's, on its own files. The sentry's root is empty, and its filter lets it have no other
        // working directory.
        Call::Rename { from: (libc::AT_FDCWD, _), to: (libc::AT_FDCWD, _), .. }
        | Call::Unlink { entry: (libc::AT_FDCWD, _), .. } => Answer::Continue,
        Call::Rename { from, to, flags } => Answer::Return(rename_entry(&mut caller, from, to, flags)),
        Call::Unlink { entry: (directory_fd, name_address), flags } => {
            Answer::Return(unlink_entry(&mut caller, directory_fd, name_address, flags))
        }
        // The sentry also asks for the attributes of links, which it has open only by path. `ls -l` would complain of
        // each failure.
        Call::ReadAttribute { fd } => match std::fs::metadata(caller.directory_link(fd)) {
            Ok(metadata) if !metadata.is_file() && !metadata.is_dir() => Answer::Return(Err(Errno::NODATA)),
            _ => Answer::Continue,
        },
        // The sentry's memory is a file too, and takes no disk.
        Call::Allocate { fd, length, .. } if length > SMALL_ALLOCATION && !is_on_tmpfs(&caller, fd) => {
            return Handling::Allocation(length);
        }
        _ => Answer::Continue,
    };
    Handling::Answer(answer)
}

/// `from` and `to` each have a directory's descriptor and the address of a name, as in [`Call::Rename`].
fn rename_entry(caller: &mut Caller, from: (i32, u64), to: (i32, u64), flags: u32) -> Result<()> {
    let (old_parent, old_name) = open_entry(caller, from.0, from.1)?;
    let (new_parent, new_name) = open_entry(caller, to.0, to.1)?;
    let flags = RenameFlags::from_bits_retain(flags);
    rename::rename_or_rebuild((old_parent.as_fd(), &old_name), (new_parent.as_fd(), &new_name), flags)
}

fn unlink_entry(caller: &mut Caller, directory_fd: i32, name_address: u64, flags: u32) -> Result<()> {
    let (parent, name) = open_entry(caller, directory_fd, name_address)?;
    fs::unlinkat(parent, name, AtFlags::from_bits_retain(flags))
}

fn is_on_tmpfs(caller: &Caller, fd: i32) -> bool {
    fs::statfs(caller.directory_link(fd)).is_ok_and(|filesystem| filesystem.f_type == libc::TMPFS_MAGIC)
}
