//! Parses and builds the messages of FUSE's protocol, version 7.36. The kernel's `include/uapi/linux/fuse.h` defines them.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use gabion_jail::Ids;
use rustix::fs::{Stat, StatVfs};
use rustix::io::{Errno, Result};

use super::MAX_WRITE_SIZE;

/// The opcodes of requests.
pub mod op {
    pub const LOOKUP: u32 = 1;
    pub const FORGET: u32 = 2;
    pub const GETATTR: u32 = 3;
    pub const SETATTR: u32 = 4;
    pub const READLINK: u32 = 5;
    pub const SYMLINK: u32 = 6;
    pub const MKNOD: u32 = 8;
    pub const MKDIR: u32 = 9;
    pub const UNLINK: u32 = 10;
    pub const RMDIR: u32 = 11;
    pub const RENAME: u32 = 12;
    pub const LINK: u32 = 13;
    pub const OPEN: u32 = 14;
    pub const READ: u32 = 15;
    pub const WRITE: u32 = 16;
    pub const STATFS: u32 = 17;
    pub const RELEASE: u32 = 18;
    pub const FSYNC: u32 = 20;
    pub const SETXATTR: u32 = 21;
    pub const GETXATTR: u32 = 22;
    pub const LISTXATTR: u32 = 23;
    pub const REMOVEXATTR: u32 = 24;
    pub const INIT: u32 = 26;
    pub const OPENDIR: u32 = 27;
    pub const READDIR: u32 = 28;
    pub const RELEASEDIR: u32 = 29;
    pub const FSYNCDIR: u32 = 30;
    pub const CREATE: u32 = 35;
    pub const BATCH_FORGET: u32 = 42;
    pub const FALLOCATE: u32 = 43;
    pub const RENAME2: u32 = 45;
    pub const LSEEK: u32 = 46;
}

/// A request's header, and a cursor over its body.
#[derive(Clone)]
pub struct Request<'a> {
    pub op: u32,
    /// The id that the reply has to carry.
    pub unique: u64,
    pub node: u64,
    pub caller: Ids,
    /// The part of the body that has not been read yet.
    pub rest: &'a [u8],
}

impl<'a> Request<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        let mut request = Self { op: 0, unique: 0, node: 0, caller: Ids::ROOT, rest: bytes };
        let [_length, op] = request.u32s()?;
        let [unique, node] = request.u64s()?;
        let [uid, gid, _pid, _] = request.u32s()?;
        Ok(Self { op, unique, node, caller: Ids { uid, gid }, ..request })
    }

    fn take<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (bytes, rest) = self.rest.split_first_chunk().ok_or(Errno::INVAL)?;
        self.rest = rest;
        Ok(*bytes)
    }

    pub fn u64(&mut self) -> Result<u64> {
        self.take().map(u64::from_ne_bytes)
    }

    pub fn u32s<const N: usize>(&mut self) -> Result<[u32; N]> {
        let mut values = [0; N];
        for value in &mut values {
            *value = u32::from_ne_bytes(self.take()?);
        }
        Ok(values)
    }

    pub fn u64s<const N: usize>(&mut self) -> Result<[u64; N]> {
        let mut values = [0; N];
        for value in &mut values {
            *value = self.u64()?;
        }
        Ok(values)
    }

    pub fn c_string(&mut self) -> Result<&'a OsStr> {
        let length = self.rest.iter().position(|byte| *byte == 0).ok_or(Errno::INVAL)?;
        let (text, rest) = self.rest.split_at(length);
        self.rest = &rest[1..];
        Ok(OsStr::from_bytes(text))
    }

    /// Reads the name of one entry in a directory, and refuses any that could lead elsewhere.
    pub fn name(&mut self) -> Result<&'a OsStr> {
        match self.c_string()? {
            name if name.len() > 255 => Err(Errno::NAMETOOLONG),
            name if name.is_empty() || name == "." || name == ".." || name.as_bytes().contains(&b'/') => {
                Err(Errno::INVAL)
            }
            name => Ok(name),
        }
    }
}

/// A reply's body.
#[derive(Default)]
pub struct Reply(pub Vec<u8>);

impl Reply {
    pub fn u32s(mut self, values: &[u32]) -> Self {
        self.0.extend(values.iter().flat_map(|value| value.to_ne_bytes()));
        self
    }

    pub fn u64s(mut self, values: &[u64]) -> Self {
        self.0.extend(values.iter().flat_map(|value| value.to_ne_bytes()));
        self
    }

    /// Appends a `struct fuse_attr`.
    #[allow(clippy::unnecessary_cast)]
    fn stat(self, inode_number: u64, stat: &Stat) -> Self {
        let times = [stat.st_atime, stat.st_mtime, stat.st_ctime].map(|seconds| seconds as u64);
        let nanoseconds =
            [stat.st_atime_nsec, stat.st_mtime_nsec, stat.st_ctime_nsec].map(|part| part as u32);
        let rest = [mode_for_guest(stat), stat.st_nlink as u32, stat.st_uid, stat.st_gid, 0, 4096, 0];
        self.u64s(&[inode_number, stat.st_size as u64, stat.st_blocks as u64])
            .u64s(&times)
            .u32s(&nanoseconds)
            .u32s(&rest)
    }
}

/// Clears a program's set-id bits whose owner has no id in the jail. The host's kernel ignores such a bit, but the
/// guest's would run the program as `nobody`.
fn mode_for_guest(stat: &Stat) -> u32 {
    const UNMAPPED_ID: u32 = 65_534;
    let mut mode = stat.st_mode;
    if mode & libc::S_IFMT == libc::S_IFREG {
        if stat.st_uid == UNMAPPED_ID {
            mode &= !libc::S_ISUID;
        }
        if stat.st_gid == UNMAPPED_ID {
            mode &= !libc::S_ISGID;
        }
    }
    mode
}

/// Returns the whole reply to a request: a `struct fuse_out_header`, and the body unless the request failed.
pub fn reply_to(unique: u64, outcome: Result<Reply>) -> Vec<u8> {
    const HEADER_SIZE: u32 = 16;
    let (error, body) = match outcome {
        Ok(Reply(body)) => (0, body),
        Err(errno) => (-errno.raw_os_error(), Vec::new()),
    };
    let header = Reply::default().u32s(&[HEADER_SIZE + body.len() as u32, error as u32]).u64s(&[unique]);
    [header.0, body].concat()
}

/// Answers `INIT` with a `struct fuse_init_out`.
pub fn init_reply(request: &mut Request<'_>) -> Result<Reply> {
    const ASYNC_READ: u32 = 1;
    const ATOMIC_O_TRUNC: u32 = 1 << 3;
    const BIG_WRITES: u32 = 1 << 5;
    const AUTO_INVAL_DATA: u32 = 1 << 12;
    const PARALLEL_DIROPS: u32 = 1 << 18;
    const MAX_PAGES: u32 = 1 << 22;
    /// The server clears set-id bits on a write. Without this flag the guest would ask for a file's capabilities
    /// before each write.
    const HANDLE_KILLPRIV_V2: u32 = 1 << 28;
    let [_major, _minor, read_ahead, offered] = request.u32s()?;
    let wanted = ASYNC_READ
        | ATOMIC_O_TRUNC
        | BIG_WRITES
        | AUTO_INVAL_DATA
        | PARALLEL_DIROPS
        | MAX_PAGES
        | HANDLE_KILLPRIV_V2;
    Ok(Reply::default()
        .u32s(&[7, 36, read_ahead, offered & wanted, 0, MAX_WRITE_SIZE, 1, MAX_WRITE_SIZE / 4096])
        .u32s(&[0; 8]))
}

/// Builds a `struct fuse_attr_out`.
pub fn attributes_reply(validity: Duration, inode_number: u64, stat: &Stat) -> Reply {
    Reply::default().u64s(&[validity.as_secs()]).u32s(&[validity.subsec_nanos(), 0]).stat(inode_number, stat)
}

/// Builds a `struct fuse_entry_out` for a name that exists.
pub fn entry_reply(validity: Duration, node: u64, inode_number: u64, stat: &Stat) -> Reply {
    entry_header(validity, node).stat(inode_number, stat)
}

/// Builds a `struct fuse_entry_out` with node 0, which lets the guest remember that a name does not exist.
pub fn missing_entry_reply(validity: Duration) -> Reply {
    entry_header(validity, 0).u64s(&[0; 11])
}

fn entry_header(validity: Duration, node: u64) -> Reply {
    let seconds = validity.as_secs();
    Reply::default().u64s(&[node, 0, seconds, seconds]).u32s(&[validity.subsec_nanos(); 2])
}

/// Builds a `struct fuse_statfs_out`.
pub fn statfs_reply(disk: &StatVfs) -> Reply {
    let counts = [disk.f_blocks, disk.f_bfree, disk.f_bavail, disk.f_files, disk.f_ffree];
    Reply::default().u64s(&counts).u32s(&[disk.f_bsize as u32, 255, disk.f_frsize as u32]).u32s(&[0; 7])
}
