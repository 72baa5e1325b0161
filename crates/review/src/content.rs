//! Compares and copies files. Holes are skipped, so a sparse file of a terabyte costs no more than its data.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::FileExt;

use gabion_base::{Time, tree};
use rustix::fs::{self, FileType, SeekFrom, Stat};
use rustix::io::Errno;

const BLOCK: u64 = 128 * 1024;

/// Changes when a file is written or replaced, but not when it is renamed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Fingerprint(u64, Time, i64, u32);

impl Fingerprint {
    pub fn of(stat: &Stat) -> Self {
        Self(stat.st_ino, Time::modified(stat), stat.st_size, stat.st_mode)
    }

    /// The time and the size, which a file keeps when a sandbox moves it.
    pub fn portable(self) -> (i64, i64) {
        (self.1.0, self.2)
    }
}

/// The bits that review carries over. Set-id bits stay behind.
pub(crate) fn permissions(stat: &Stat) -> u32 {
    stat.st_mode & 0o777
}

pub(crate) fn are_same(name: &OsStr, ours: (BorrowedFd<'_>, &Stat), theirs: (BorrowedFd<'_>, &Stat)) -> bool {
    let outline = |stat: &Stat| (tree::kind(stat), permissions(stat), stat.st_size);
    if outline(ours.1) != outline(theirs.1) {
        return false;
    }
    if tree::kind(ours.1) == FileType::Symlink {
        return fs::readlinkat(ours.0, name, [])
            .is_ok_and(|target| Ok(target) == fs::readlinkat(theirs.0, name, []));
    }
    let compare = || -> io::Result<bool> {
        let (left, right) = (tree::open_file(ours.0, name)?, tree::open_file(theirs.0, name)?);
        let mut from = 0;
        loop {
            let blocks = [next_block(&left, from)?, next_block(&right, from)?];
            let Some(block) = blocks.into_iter().flatten().min_by_key(|block| block.start) else {
                return Ok(true);
            };
            if read(&left, &block)? != read(&right, &block)? {
                return Ok(false);
            }
            from = block.end;
        }
    };
    compare().unwrap_or(false)
}

pub(crate) fn copy(source: &File, target: &File) -> io::Result<()> {
    let mut from = 0;
    while let Some(block) = next_block(source, from)? {
        target.write_all_at(&read(source, &block)?, block.start)?;
        from = block.end;
    }
    target.set_len(source.metadata()?.len())
}

/// The next stretch of data at or after `from`.
fn next_block(file: &File, from: u64) -> io::Result<Option<Range<u64>>> {
    let start = match fs::seek(file, SeekFrom::Data(from)) {
        Err(Errno::NXIO) => return Ok(None),
        start => start?,
    };
    Ok(Some(start..fs::seek(file, SeekFrom::Hole(start))?.min(start + BLOCK)))
}

fn read(file: &File, block: &Range<u64>) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; (block.end - block.start) as usize];
    file.read_exact_at(&mut bytes, block.start).map(|()| bytes)
}
