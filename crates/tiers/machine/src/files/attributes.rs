//! Handles the requests that change a file's attributes, and those on its extended attributes. The guest's kernel has
//! already checked the caller's permissions.

use std::ffi::OsStr;

use rustix::fs::{self, AtFlags, Gid, Mode, OFlags, Timespec, Timestamps, Uid, XattrFlags};
use rustix::io::{Errno, Result};

use super::FileServer;
use super::abi::{Reply, Request, op};

const MAX_XATTR_SIZE: u32 = 64 * 1024;

/// The bits that say which fields of a `SETATTR` request are set.
mod field {
    pub const MODE: u32 = 1;
    pub const UID: u32 = 1 << 1;
    pub const GID: u32 = 1 << 2;
    pub const SIZE: u32 = 1 << 3;
    pub const ATIME: u32 = 1 << 4;
    pub const MTIME: u32 = 1 << 5;
    pub const HANDLE: u32 = 1 << 6;
    pub const ATIME_NOW: u32 = 1 << 7;
    pub const MTIME_NOW: u32 = 1 << 8;
}

impl FileServer {
    /// Changes a node's owner, mode, size and times, in that order. A node that has no name is reached through a file
    /// that the guest has open.
    pub(super) fn set_attributes(&mut self, request: &mut Request<'_>) -> Result<Reply> {
        let [valid, _] = request.u32s()?;
        let [handle, size, _, atime, mtime, _] = request.u64s()?;
        let [atime_nanos, mtime_nanos, _, mode, _, uid, gid, _] = request.u32s()?;
        let node = request.node;
        let has = |fields: u32| valid & fields != 0;
        let location = self.nodes.locate(node);
        if has(field::UID | field::GID) {
            let uid = if has(field::UID) && uid != u32::MAX { Some(Uid::from_raw(uid)) } else { None };
            let gid = if has(field::GID) && gid != u32::MAX { Some(Gid::from_raw(gid)) } else { None };
            match &location {
                Ok(location) => {
                    fs::chownat(location.base(), &location.path, uid, gid, AtFlags::SYMLINK_NOFOLLOW)?
                }
                Err(_) => fs::fchown(self.open_file_of(node)?, uid, gid)?,
            }
        }
        if has(field::MODE) {
            if self.nodes.kind(node)? == libc::S_IFLNK {
                return Err(Errno::OPNOTSUPP);
            }
            let mode = Mode::from_raw_mode(mode);
            match &location {
                Ok(location) => fs::chmodat(location.base(), &location.path, mode, AtFlags::empty())?,
                Err(_) => fs::fchmod(self.open_file_of(node)?, mode)?,
            }
        }
        if has(field::SIZE) {
            self.check_size(size, 0)?;
            if has(field::HANDLE) {
                fs::ftruncate(self.file(handle)?, size)?;
            } else {
                fs::ftruncate(self.open_regular(node, OFlags::WRONLY)?, size)?;
            }
        }
        if has(field::ATIME | field::MTIME) {
            let timespec = |time_field, now_field, seconds: u64, nanos: u32| Timespec {
                tv_sec: seconds as i64,
                tv_nsec: if !has(time_field) {
                    fs::UTIME_OMIT
                } else if has(now_field) {
                    fs::UTIME_NOW
                } else {
                    nanos.into()
                },
            };
            let times = Timestamps {
                last_access: timespec(field::ATIME, field::ATIME_NOW, atime, atime_nanos),
                last_modification: timespec(field::MTIME, field::MTIME_NOW, mtime, mtime_nanos),
            };
            match &location {
                Ok(location) => {
                    fs::utimensat(location.base(), &location.path, &times, AtFlags::SYMLINK_NOFOLLOW)?
                }
                Err(_) => fs::futimens(self.open_file_of(node)?, &times)?,
            }
        }
        self.attributes(node)
    }

    /// Gets, lists, sets or removes extended attributes. A node with no absolute path is opened for that.
    pub(super) fn handle_xattr(&self, request: &mut Request<'_>) -> Result<Reply> {
        let [size, flags] = if request.op == op::REMOVEXATTR { [0; 2] } else { request.u32s()? };
        let name = if request.op == op::LISTXATTR { OsStr::new("") } else { request.c_string()? };
        let location = self.nodes.locate(request.node);
        let path = location.as_ref().ok().map(|location| &location.path).filter(|path| path.is_absolute());
        let open = || self.open_regular(request.node, OFlags::RDONLY);
        if request.op == op::SETXATTR {
            let flags = XattrFlags::from_bits_retain(flags);
            match path {
                Some(path) => fs::lsetxattr(path, name, request.rest, flags)?,
                None => fs::fsetxattr(open()?, name, request.rest, flags)?,
            }
            return Ok(Reply::default());
        }
        if request.op == op::REMOVEXATTR {
            match path {
                Some(path) => fs::lremovexattr(path, name)?,
                None => fs::fremovexattr(open()?, name)?,
            }
            return Ok(Reply::default());
        }
        let mut value = vec![0; size.min(MAX_XATTR_SIZE) as usize];
        let length = match (request.op, path) {
            (op::GETXATTR, Some(path)) => fs::lgetxattr(path, name, &mut value[..])?,
            (op::GETXATTR, None) => fs::fgetxattr(open()?, name, &mut value[..])?,
            (_, Some(path)) => fs::llistxattr(path, &mut value[..])?,
            (_, None) => fs::flistxattr(open()?, &mut value[..])?,
        };
        value.truncate(length);
        // A size of 0 asks only for the length.
        Ok(if size == 0 { Reply::default().u32s(&[length as u32, 0]) } else { Reply(value) })
    }
}
