//! Thin wrappers around the system calls that make mounts and mount points.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{self, CWD, FileType, Mode};
use rustix::mount::{self, MountAttrFlags, MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags};

use crate::sys;

/// The attributes of a writable mount: its set-id bits and device nodes have no effect.
pub(super) const WRITABLE: MountAttrFlags =
    MountAttrFlags::MOUNT_ATTR_NOSUID.union(MountAttrFlags::MOUNT_ATTR_NODEV);
pub(super) const READ_ONLY: MountAttrFlags = WRITABLE.union(MountAttrFlags::MOUNT_ATTR_RDONLY);
pub(super) const DIRECTORY_MODE: Mode = Mode::from_raw_mode(0o755);

/// Ends all propagation of mounts between this namespace and the host's (see mount_namespaces(7)).
pub(crate) fn make_mounts_private() -> io::Result<()> {
    Ok(mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?)
}

pub(super) fn mount_tmpfs(path: &str) -> rustix::io::Result<()> {
    mount::mount("tmpfs", path, "tmpfs", MountFlags::NOSUID | MountFlags::NODEV, c"mode=755")
}

/// Makes an empty directory or an empty file.
pub(super) fn make_empty(path: &Path, is_directory: bool) -> rustix::io::Result<()> {
    if is_directory {
        fs::mkdir(path, DIRECTORY_MODE)
    } else {
        fs::mknodat(CWD, path, FileType::RegularFile, Mode::from_raw_mode(0o644), 0)
    }
}

/// Binds `from` with the mounts below it at `to`, and gives all of them `attributes`.
pub(super) fn bind(from: &Path, to: &Path, attributes: MountAttrFlags) -> io::Result<()> {
    mount::mount_bind_recursive(from, to)?;
    sys::set_mount_attributes(CWD, to, attributes, true, None)
}

/// Returns a detached copy of the mounts at and below `path`, with `attributes` added.
pub(crate) fn clone_mounts(
    dir: BorrowedFd<'_>,
    path: &Path,
    attributes: MountAttrFlags,
) -> io::Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_RECURSIVE
        | OpenTreeFlags::AT_EMPTY_PATH;
    let copy = mount::open_tree(dir, path, flags)?;
    sys::set_mount_attributes(copy.as_fd(), Path::new(""), attributes, true, None)?;
    Ok(copy)
}

/// Attaches the detached mount `tree` at `path`. With an empty path, it goes onto `dir` itself.
pub(super) fn attach(tree: &OwnedFd, dir: BorrowedFd<'_>, path: &Path) -> rustix::io::Result<()> {
    let by_descriptor = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    mount::move_mount(tree, "", dir, path, by_descriptor)
}
