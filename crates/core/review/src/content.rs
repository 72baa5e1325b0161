//! Tells files and links apart, by their attributes and by their content.

use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use gabion_base::entry::EntryRef;
use gabion_base::{Time, blocks, hex, tree};
use rustix::fs::{self, FileType, Stat};
use serde::{Deserialize, Serialize};
use sha2::Digest;

/// Larger files are neither merged nor shown.
pub const MAX_READ_SIZE: u64 = 64 << 20;

/// Identifies one version of a file. It changes when the file is written or replaced, but not when it is renamed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fingerprint {
    pub(crate) inode: u64,
    modified: Time,
    pub size: u64,
    pub(crate) mode: u32,
}

impl Fingerprint {
    pub(crate) fn of(stat: &Stat) -> Self {
        Self {
            inode: stat.st_ino,
            modified: Time::modified(stat),
            size: stat.st_size as u64,
            mode: stat.st_mode,
        }
    }

    /// Returns the attributes that a file keeps when it is moved or copied up.
    pub(crate) fn time_and_size(self) -> (Time, u64) {
        (self.modified, self.size)
    }

    pub(crate) fn is_executable(self) -> bool {
        self.permissions() & 0o100 != 0
    }

    pub fn permissions(self) -> u32 {
        self.mode & 0o777
    }

    pub(crate) fn file_type(self) -> FileType {
        FileType::from_raw_mode(self.mode)
    }

    pub(crate) fn is_file(self) -> bool {
        self.file_type() == FileType::RegularFile
    }

    pub fn type_name(self) -> &'static str {
        match self.file_type() {
            FileType::RegularFile => "file",
            FileType::Directory => "directory",
            FileType::Symlink => "symlink",
            _ => "special",
        }
    }
}

/// A file's inode and change time. It changes with anything that happens to the file, and no program can set it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Stamp(pub u64, pub Time);

impl Stamp {
    pub fn of(stat: &Stat) -> Self {
        Self(stat.st_ino, Time::changed(stat))
    }
}

/// Returns the permission bits that review carries over. Set-id bits stay behind.
pub(crate) fn permissions(stat: &Stat) -> u32 {
    stat.st_mode & 0o777
}

/// Whether two files or links have the same type, permissions and content. An unreadable one equals no other.
pub(crate) fn are_same(left: EntryRef<'_>, left_stat: &Stat, right: EntryRef<'_>, right_stat: &Stat) -> bool {
    let outline = |stat: &Stat| (tree::kind(stat), permissions(stat), stat.st_size);
    if outline(left_stat) != outline(right_stat) {
        return false;
    }
    if tree::kind(left_stat) == FileType::Symlink {
        return fs::readlinkat(left.0, left.1, [])
            .is_ok_and(|target| Ok(target) == fs::readlinkat(right.0, right.1, []));
    }
    have_same_blocks(left, right).unwrap_or(false)
}

/// Compares two regular files, and skips the holes that both have.
fn have_same_blocks(left: EntryRef<'_>, right: EntryRef<'_>) -> io::Result<bool> {
    let left = tree::open_file(left.0, left.1)?;
    let right = tree::open_file(right.0, right.1)?;
    let mut from = 0;
    loop {
        let next = [blocks::next(&left, from)?, blocks::next(&right, from)?];
        let Some(block) = next.into_iter().flatten().min_by_key(|block| block.start) else {
            return Ok(true);
        };
        if blocks::read(&left, &block)? != blocks::read(&right, &block)? {
            return Ok(false);
        }
        from = block.end;
    }
}

/// Hashes a file's type, mode and content. Holes and written zeroes count the same.
pub(crate) fn digest(slot: EntryRef<'_>) -> io::Result<String> {
    let (directory, name) = slot;
    let stat = tree::stat_entry(directory, name)?;
    let mut hasher = begin_digest(&stat);
    if tree::kind(&stat) == FileType::Symlink {
        hasher.update(fs::readlinkat(directory, name, [])?.as_bytes());
    } else {
        blocks::each(&tree::open_file(directory, name)?, |offset, bytes| {
            add_to_digest(&mut hasher, offset, &bytes);
            Ok(())
        })?;
    }
    Ok(hex(&hasher.finalize()))
}

/// Returns the [`digest`] of a regular file whose content has been read already.
pub(crate) fn digest_of_bytes(stat: &Stat, bytes: &[u8]) -> String {
    let mut hasher = begin_digest(stat);
    add_to_digest(&mut hasher, 0, bytes);
    hex(&hasher.finalize())
}

fn begin_digest(stat: &Stat) -> sha2::Sha256 {
    sha2::Sha256::new()
        .chain_update((stat.st_mode & !0o7000).to_le_bytes())
        .chain_update(stat.st_size.to_le_bytes())
}

fn add_to_digest(hasher: &mut sha2::Sha256, offset: u64, bytes: &[u8]) {
    /// No filesystem has smaller holes.
    const SECTOR: usize = 512;
    for (sector, start) in bytes.chunks(SECTOR).zip((offset..).step_by(SECTOR)) {
        if sector.iter().any(|byte| *byte != 0) {
            hasher.update(start.to_le_bytes());
            hasher.update(sector);
        }
    }
}

/// Returns the [`digest`] of the file at `path` below `root`, or `None` if it cannot be read.
pub(crate) fn digest_at(root: BorrowedFd<'_>, path: &Path) -> Option<String> {
    let (parent, name) = tree::open_parent(root, path).ok()?;
    digest((parent.as_fd(), name)).ok()
}

/// Reads a file's content or a link's target, which is what git stores for each.
pub(crate) fn read(root: BorrowedFd<'_>, path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    let (parent, name) = tree::open_parent(root, path)?;
    match fs::readlinkat(&parent, name, []) {
        Ok(target) => Ok(target.into_bytes()),
        Err(_) => tree::read(&parent, name, limit),
    }
}

/// Whether the content is binary by git's rule: it has a zero byte among its first 8000.
pub(crate) fn is_binary(bytes: &[u8]) -> bool {
    bytes[..bytes.len().min(8000)].contains(&0)
}

pub(crate) fn lines(bytes: &[u8]) -> Vec<&[u8]> {
    bytes.split_inclusive(|byte| *byte == b'\n').collect()
}

/// Returns the id that git gives an object whose stored form is `source`.
pub(crate) fn object_id(source: impl Read, sha256: bool) -> io::Result<String> {
    fn hash<H: Digest>(mut source: impl Read) -> io::Result<String> {
        let mut hasher = H::new();
        let mut buffer = [0; 16 * 1024];
        loop {
            match source.read(&mut buffer)? {
                0 => return Ok(hex(&hasher.finalize())),
                length => hasher.update(&buffer[..length]),
            }
        }
    }
    if sha256 { hash::<sha2::Sha256>(source) } else { hash::<sha1::Sha1>(source) }
}

/// Whether git has these bytes under `id`, as they are or with their line ends converted.
pub(crate) fn is_blob(bytes: &[u8], id: &str) -> bool {
    let sha256 = id.len() == 64;
    blob_id(bytes, sha256) == id
        || (has_crlf(bytes) && !is_binary(bytes) && blob_id(&with_lf(bytes), sha256) == id)
}

pub(crate) fn has_crlf(bytes: &[u8]) -> bool {
    bytes.windows(2).any(|pair| pair == b"\r\n")
}

pub(crate) fn with_lf(bytes: &[u8]) -> Vec<u8> {
    with_line_end(bytes, b"\n")
}

pub(crate) fn with_line_end(bytes: &[u8], line_end: &[u8]) -> Vec<u8> {
    let mut converted = Vec::with_capacity(bytes.len());
    for line in lines(bytes) {
        match line.strip_suffix(b"\r\n").or(line.strip_suffix(b"\n")) {
            Some(text) => converted.extend([text, line_end].concat()),
            None => converted.extend(line),
        }
    }
    converted
}

pub(crate) fn blob_id(bytes: &[u8], sha256: bool) -> String {
    object_id(format!("blob {}\0", bytes.len()).as_bytes().chain(bytes), sha256).unwrap_or_default()
}
