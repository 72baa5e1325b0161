//! Reads and copies only the parts of a file that hold data. Holes are skipped, so a sparse terabyte costs no
//! more than the data in it.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::fs::{self, SeekFrom};
use rustix::io::Errno;

/// The most bytes that are read at once.
pub const BLOCK_SIZE: u64 = 128 * 1024;

/// Returns the next range of data at or after `from`, cut to [`BLOCK_SIZE`] bytes. Returns `None` if only a hole
/// follows. See `SEEK_DATA` in lseek(2).
pub fn next(file: &File, from: u64) -> io::Result<Option<Range<u64>>> {
    let start = match fs::seek(file, SeekFrom::Data(from)) {
        Ok(start) => start,
        Err(Errno::NXIO) => return Ok(None),
        Err(errno) => return Err(errno.into()),
    };
    let hole = fs::seek(file, SeekFrom::Hole(start))?;
    Ok(Some(start..hole.clamp(start + 1, start + BLOCK_SIZE)))
}

/// Reads exactly the bytes in the range `block`.
pub fn read(file: &File, block: &Range<u64>) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; (block.end - block.start) as usize];
    file.read_exact_at(&mut bytes, block.start)?;
    Ok(bytes)
}

/// Calls `visit` with the offset and the bytes of each block of data.
pub fn each(file: &File, mut visit: impl FnMut(u64, Vec<u8>) -> io::Result<()>) -> io::Result<()> {
    let mut from = 0;
    while let Some(block) = next(file, from)? {
        visit(block.start, read(file, &block)?)?;
        from = block.end;
    }
    Ok(())
}

/// Copies `source` into the empty file `target`, as a reflink where the filesystem can.
pub fn copy(source: &File, target: &File) -> io::Result<()> {
    if fs::ioctl_ficlone(target, source).is_ok() {
        return Ok(());
    }
    each(source, |offset, bytes| target.write_all_at(&bytes, offset))?;
    target.set_len(source.metadata()?.len())
}
