//! Reads and copies files by their data. Holes are skipped, so a sparse terabyte costs no more than what it holds.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::fs::{self, SeekFrom};
use rustix::io::Errno;

pub const BLOCK: u64 = 128 * 1024;

/// The next stretch of data at or after `from`.
pub fn next(file: &File, from: u64) -> io::Result<Option<Range<u64>>> {
    let start = match fs::seek(file, SeekFrom::Data(from)) {
        Err(Errno::NXIO) => return Ok(None),
        start => start?,
    };
    Ok(Some(start..fs::seek(file, SeekFrom::Hole(start))?.clamp(start + 1, start + BLOCK)))
}

pub fn read(file: &File, block: &Range<u64>) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; (block.end - block.start) as usize];
    file.read_exact_at(&mut bytes, block.start).map(|()| bytes)
}

/// Visits each stretch of data with its offset.
pub fn each(file: &File, mut visit: impl FnMut(u64, Vec<u8>) -> io::Result<()>) -> io::Result<()> {
    let mut from = 0;
    while let Some(block) = next(file, from)? {
        visit(block.start, read(file, &block)?)?;
        from = block.end;
    }
    Ok(())
}

/// Fills the empty `target`, sharing the blocks where the filesystem can.
pub fn copy(source: &File, target: &File) -> io::Result<()> {
    if fs::ioctl_ficlone(target, source).is_ok() {
        return Ok(());
    }
    each(source, |offset, bytes| target.write_all_at(&bytes, offset))?;
    target.set_len(source.metadata()?.len())
}
