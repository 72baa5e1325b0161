//! The marks in an overlay's layers. A whiteout hides a name of the layers below, and an opaque directory
//! hides all that they have in it. The kernel's `Documentation/filesystems/overlayfs.rst` describes both.

use std::ffi::OsStr;
use std::os::fd::AsFd;

use rustix::fs::{self, FileType, Mode, Stat};
use rustix::io::{Errno, Result};

use crate::tree;

/// The extended attribute that marks a directory as opaque.
pub const OPAQUE: &str = "user.overlay.opaque";
/// The extended attribute with which an overlay marks what it has copied up.
pub const ORIGIN: &str = "user.overlay.origin";

/// The prefix of a temporary directory's name. An overlay cannot rename a lower layer's directory, so that
/// directory's content is first moved into the temporary one.
pub const RENAME_HOLDER: &str = ".gabion-renaming-";

pub fn is_rename_holder(name: &OsStr) -> bool {
    name.as_encoded_bytes().starts_with(RENAME_HOLDER.as_bytes())
}

/// Creates a whiteout.
///
/// The kernel's whiteout, a character device, cannot be made on an overlay, such as a container's root. There
/// a socket with the sticky bit stands in for it. The kernel does not know such sockets, but it cannot use a
/// layer that lies on an overlay anyway.
pub fn make(directory: impl AsFd, name: &OsStr) -> Result<()> {
    match fs::mknodat(&directory, name, FileType::CharacterDevice, Mode::empty(), 0) {
        Err(Errno::PERM) => fs::mknodat(&directory, name, FileType::Socket, Mode::SVTX, 0),
        result => result,
    }
}

/// Whether an entry of a layer is a whiteout, in either of the forms that [`make`] creates.
pub fn is_whiteout(stat: &Stat) -> bool {
    match tree::kind(stat) {
        FileType::Socket => stat.st_mode & 0o7777 == Mode::SVTX.bits(),
        kind => kind == FileType::CharacterDevice,
    }
}

/// Whether a directory hides what the layers below have in it.
pub fn is_opaque(directory: impl AsFd) -> bool {
    let mut mark = [0; 1];
    fs::fgetxattr(directory, OPAQUE, &mut mark) == Ok(1) && mark == *b"y"
}
