//! The constants and the layouts of WASI 0.1.

use gabion_base::Time;
use gabion_light::files::FileInfo;
use rustix::fs::FileType;
use rustix::io::Errno;

pub const READ_RIGHT: u64 = 1 << 1;
pub const WRITE_RIGHT: u64 = 1 << 6;
pub const ALL_RIGHTS: u64 = (1 << 30) - 1;
/// The descriptor flag that makes each write append.
pub const APPEND: u32 = 1;

/// WASI's number for each error.
#[rustfmt::skip]
const ERRNOS: [(Errno, u32); 28] = [
    (Errno::TOOBIG, 1), (Errno::ACCESS, 2), (Errno::AGAIN, 6), (Errno::BADF, 8), (Errno::BUSY, 10), (Errno::DQUOT, 19),
    (Errno::EXIST, 20), (Errno::FAULT, 21), (Errno::FBIG, 22), (Errno::INVAL, 28), (Errno::ISDIR, 31), (Errno::LOOP, 32),
    (Errno::MFILE, 33), (Errno::MLINK, 34), (Errno::NAMETOOLONG, 37), (Errno::NFILE, 41), (Errno::NOENT, 44),
    (Errno::NOMEM, 48), (Errno::NOSPC, 51), (Errno::NOTDIR, 54), (Errno::NOTEMPTY, 55), (Errno::NOTSOCK, 57),
    (Errno::NOTSUP, 58), (Errno::OVERFLOW, 61), (Errno::PERM, 63), (Errno::ROFS, 69), (Errno::SPIPE, 70), (Errno::XDEV, 75),
];
const IO_ERROR: u32 = 29;

/// Returns WASI's number for `errno`. An error that is not listed becomes `EIO`.
pub fn errno_number(errno: Errno) -> u32 {
    ERRNOS.iter().find(|(known, _)| *known == errno).map_or(IO_ERROR, |(_, number)| *number)
}

/// Returns WASI's number for a type of file.
pub fn filetype(kind: FileType) -> u64 {
    match kind {
        FileType::BlockDevice => 1,
        FileType::CharacterDevice => 2,
        FileType::Directory => 3,
        FileType::RegularFile => 4,
        FileType::Socket => 6,
        FileType::Symlink => 7,
        FileType::Fifo | FileType::Unknown => 0,
    }
}

/// Encodes a struct as fields of 8 bytes. Most of WASI's structs have that layout, some with small fields
/// packed together.
pub fn encode_fields<const N: usize>(fields: [u64; N]) -> Vec<u8> {
    fields.into_iter().flat_map(u64::to_le_bytes).collect()
}

/// Encodes WASI's `filestat`.
pub fn filestat(info: &FileInfo) -> Vec<u8> {
    let [modified, changed] = [info.modified, info.changed].map(|Time(nanos)| nanos.max(0) as u64);
    encode_fields([
        info.identity.0,
        info.identity.1,
        filetype(info.kind),
        info.links,
        info.size,
        // This is the time of access, which carries the mode. See `paths::SET_MODE`.
        (modified & !0o777) | u64::from(info.mode & 0o777),
        modified,
        changed,
    ])
}

/// Returns the time of modification that the flags `which` ask for, or `None` if it is to stay. The time of
/// access is not kept.
pub fn new_time(modified: u64, which: u32) -> Option<Time> {
    const GIVEN: u32 = 4;
    const NOW: u32 = 8;
    if which & NOW != 0 {
        Some(Time::now())
    } else if which & GIVEN != 0 {
        Some(Time(modified.try_into().unwrap_or(i64::MAX)))
    } else {
        None
    }
}
