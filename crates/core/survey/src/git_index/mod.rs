//! Reads git's index without running git, and adapts a copy of it to what a sandbox sees.
//!
//! A tracked file that is hidden would look deleted, and `git add -A` would commit that. Git leaves alone
//! an entry that has the skip-worktree bit.

mod ewah;
mod split;

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use gabion_base::ids::Ids;
use gabion_base::{Time, tree};
use sha1::Digest;

use crate::{git_refs, git_varint};

pub const MAX_SIZE: u64 = 1 << 30;

const HEADER_SIZE: usize = 12;
/// An entry starts with ten 32-bit fields that describe its file. See gitformat-index(5).
const STAT_DATA_SIZE: usize = 40;
// These are the positions of those fields. The device, at 4, is never used here.
const CHANGED_SECONDS: usize = 0;
const CHANGED_NANOSECONDS: usize = 1;
const MODIFIED_SECONDS: usize = 2;
const MODIFIED_NANOSECONDS: usize = 3;
const INODE: usize = 5;
const MODE: usize = 6;
const UID: usize = 7;
const GID: usize = 8;
const SIZE: usize = 9;
// These bits are in an entry's flags.
const STAGE_BITS: u16 = 0x3000;
const EXTENDED: u16 = 0x4000;
// These bits are in its extended flags.
const INTENT_TO_ADD: u16 = 0x2000;
const SKIP_WORKTREE: u16 = 0x4000;
/// These extensions hold offsets into the entries, or what git has remembered about the files on the host.
const DROPPED_EXTENSIONS: [&[u8]; 4] = [b"EOIE", b"IEOT", b"UNTR", b"FSMN"];

/// The bytes of an index, with the settings of its repository.
pub struct IndexFile {
    bytes: Vec<u8>,
    config: Vec<u8>,
}

impl IndexFile {
    /// Reads the index of the host's working tree that has the git directory `directory`.
    pub fn read(directory: &Path, common: &Path) -> Option<Self> {
        let bytes = tree::read(tree::open_absolute(directory).ok()?, "index", MAX_SIZE).ok()?;
        Some(Self::with_bytes(bytes, common).with_shared_index_in(directory))
    }

    /// Joins a split index with its shared index, which `read` gets by its file name. An index stays as it is if it is
    /// not split, or if either part cannot be read.
    #[must_use]
    pub fn with_shared_index(self, read: impl FnOnce(&str) -> Option<Vec<u8>>) -> Self {
        match self.index().and_then(|index| split::join(&index, &self.config, read)) {
            Some(bytes) => Self { bytes, ..self },
            None => self,
        }
    }

    /// Does the same with the shared index in the host's git directory `directory`.
    #[must_use]
    pub fn with_shared_index_in(self, directory: &Path) -> Self {
        self.with_shared_index(|name| tree::read(tree::open_absolute(directory).ok()?, name, MAX_SIZE).ok())
    }

    /// Takes an index from elsewhere that belongs to the host's repository at `common`.
    pub fn with_bytes(bytes: Vec<u8>, common: &Path) -> Self {
        let config = tree::open_absolute(common).map(|common| git_refs::read_list(common, "config"));
        Self { bytes, config: config.unwrap_or_default() }
    }

    /// Takes an index together with the text of its repository's settings.
    pub fn with_config(bytes: Vec<u8>, config: Vec<u8>) -> Self {
        Self { bytes, config }
    }

    /// Returns `None` if the bytes are not an index of a known version.
    pub fn index(&self) -> Option<Index<'_>> {
        Index::parse(&self.bytes, &self.config)
    }

    /// Returns a digest of what is staged: each path with its mode, object and stage. `git status` leaves that the same.
    pub fn entries_digest(&self) -> Option<String> {
        let mut hasher = sha2::Sha256::new();
        self.index()?.walk(|path, entry| {
            let mode = &entry.fixed[4 * MODE..][..4];
            let object = &entry.fixed[STAT_DATA_SIZE..];
            for part in [mode, object, &(entry.flags & STAGE_BITS).to_be_bytes(), path, b"\0"] {
                hasher.update(part);
            }
        })?;
        Some(gabion_base::hex(&hasher.finalize()))
    }
}

/// What the index remembers of a file, so that git need not read it again.
#[derive(Clone, Copy)]
pub struct FileStatus {
    pub inode: u64,
    pub changed: Time,
    pub modified: Time,
    pub size: u64,
}

impl FileStatus {
    /// Returns each value with its position among the ten fields that start an entry. Git keeps only the lower 32 bits.
    fn fields(self) -> [(usize, u32); 6] {
        let changed = self.changed.timespec();
        let modified = self.modified.timespec();
        [
            (CHANGED_SECONDS, changed.tv_sec as u32),
            (CHANGED_NANOSECONDS, changed.tv_nsec as u32),
            (MODIFIED_SECONDS, modified.tv_sec as u32),
            (MODIFIED_NANOSECONDS, modified.tv_nsec as u32),
            (INODE, self.inode as u32),
            (SIZE, self.size as u32),
        ]
    }
}

/// What an index has for a path that is not in conflict.
#[derive(Clone, Debug)]
pub struct StagedFile {
    pub mode: u32,
    pub id: String,
    /// Git does not look at the working tree's file, as in a sparse checkout.
    pub is_skipped: bool,
    /// The seconds and nanoseconds of the file's last write, and its size, each in 32 bits.
    status: [u32; 3],
}

impl StagedFile {
    /// Whether git takes a file with this time and size to have the staged content.
    pub fn describes(&self, modified: Time, size: u64) -> bool {
        let time = modified.timespec();
        self.status == [time.tv_sec as u32, time.tv_nsec as u32, size as u32]
    }
}

/// An index whose header has been checked. Its entries are parsed anew on each use.
pub struct Index<'a> {
    bytes: &'a [u8],
    version: u32,
    count: u32,
    hash_length: usize,
}

#[derive(Clone, Copy)]
struct Entry<'a> {
    /// The file's times and size, and its object id.
    fixed: &'a [u8],
    flags: u16,
    extended: u16,
    /// The path as it is stored, with any compression and padding.
    stored_path: &'a [u8],
}

impl<'a> Index<'a> {
    /// `config` is the text of the repository's settings, which name its hash.
    pub fn parse(bytes: &'a [u8], config: &[u8]) -> Option<Self> {
        let [magic, version, count] = *bytes.as_chunks::<4>().0.first_chunk()?;
        let version = u32::from_be_bytes(version);
        if &magic != b"DIRC" || !(2..=4).contains(&version) {
            return None;
        }
        let hash_length = if git_refs::uses_sha256(config) { 32 } else { 20 };
        Some(Self { bytes, version, count: u32::from_be_bytes(count), hash_length })
    }

    /// Visits each entry with its path, and returns what follows the last.
    fn walk(&self, mut visit: impl FnMut(&[u8], Entry<'a>)) -> Option<&'a [u8]> {
        let mut rest = &self.bytes[HEADER_SIZE..];
        let mut path = Vec::new();
        for _ in 0..self.count {
            let (fixed, after) = rest.split_at_checked(STAT_DATA_SIZE + self.hash_length)?;
            let (flags, after) = take_u16(after)?;
            let (extended, after) = if flags & EXTENDED == 0 { (0, after) } else { take_u16(after)? };
            // Version 4 stores how many bytes to drop from the previous path, and then what to append.
            let (dropped, suffix_at) =
                if self.version == 4 { git_varint::decode(after)? } else { (path.len(), 0) };
            let suffix = after.get(suffix_at..)?;
            let suffix = &suffix[..memchr::memchr(0, suffix)?];
            path.truncate(path.len().checked_sub(dropped)?);
            path.extend(suffix);
            let before_path = rest.len() - after.len();
            let stored_length = if self.version == 4 {
                suffix_at + suffix.len() + 1
            } else {
                padded_length(before_path, suffix.len())
            };
            let (stored_path, after) = after.split_at_checked(stored_length)?;
            visit(&path, Entry { fixed, flags, extended, stored_path });
            rest = after;
        }
        Some(rest)
    }

    /// Returns the tracked paths that `is_wanted` picks.
    pub fn paths(&self, mut is_wanted: impl FnMut(&[u8]) -> bool) -> Vec<Vec<u8>> {
        let mut found = Vec::new();
        self.walk(|path, _| {
            if is_wanted(path) {
                found.push(path.to_vec());
            }
        });
        found
    }

    /// Returns `None` if the index is damaged, or is split and has not been joined with its shared index.
    pub fn entries(&self) -> Option<BTreeMap<PathBuf, StagedFile>> {
        let mut entries = BTreeMap::new();
        let rest = self.walk(|path, entry| {
            if entry.flags & STAGE_BITS != 0 || entry.extended & INTENT_TO_ADD != 0 {
                return;
            }
            let field = |position: usize| u32::from_be_bytes(entry.fixed.as_chunks::<4>().0[position]);
            let staged = StagedFile {
                mode: field(MODE),
                id: gabion_base::hex(&entry.fixed[STAT_DATA_SIZE..]),
                is_skipped: entry.extended & SKIP_WORKTREE != 0,
                status: [MODIFIED_SECONDS, MODIFIED_NANOSECONDS, SIZE].map(field),
            };
            entries.insert(PathBuf::from(OsStr::from_bytes(path)), staged);
        })?;
        if self.link_extension(rest).is_some() {
            return None;
        }
        Some(entries)
    }

    /// Returns the content of the extension that a split index has.
    fn link_extension(&self, rest: &'a [u8]) -> Option<&'a [u8]> {
        self.extensions(rest).find(|extension| extension.starts_with(b"link"))?.get(8..)
    }

    /// Returns the paths that have the skip-worktree bit.
    pub fn skipped_paths(&self) -> Vec<Vec<u8>> {
        let mut found = Vec::new();
        self.walk(|path, entry| {
            if entry.extended & SKIP_WORKTREE != 0 {
                found.push(path.to_vec());
            }
        });
        found
    }

    pub fn for_each_path(&self, mut visit: impl FnMut(&Path)) {
        self.walk(|path, _| visit(Path::new(OsStr::from_bytes(path))));
    }

    /// Returns the same index for copies of the files, which belong to `owner`. `status_of` gives a path's original and its copy.
    /// An entry that does not match the original stays as it is, so git still finds that file changed.
    pub fn for_copies(
        &self,
        owner: Ids,
        status_of: impl Fn(&Path) -> Option<(FileStatus, FileStatus)>,
    ) -> Option<Vec<u8>> {
        let mut out = self.bytes.get(..self.bytes.len().checked_sub(self.hash_length)?)?.to_vec();
        self.walk(|path, entry| {
            let start = entry.fixed.as_ptr().addr() - self.bytes.as_ptr().addr();
            let Some((original, copy)) = status_of(Path::new(OsStr::from_bytes(path))) else { return };
            let Some(stat_data) = out.get_mut(start..start + STAT_DATA_SIZE) else { return };
            let fields = stat_data.as_chunks_mut::<4>().0;
            if original.fields().iter().all(|(position, value)| fields[*position] == value.to_be_bytes()) {
                for (position, value) in copy.fields().into_iter().chain([(UID, owner.uid), (GID, owner.gid)])
                {
                    fields[position] = value.to_be_bytes();
                }
            }
        })?;
        Some(self.with_checksum(out))
    }

    fn with_checksum(&self, mut content: Vec<u8>) -> Vec<u8> {
        let checksum = if self.hash_length == 32 {
            sha2::Sha256::digest(&content).to_vec()
        } else {
            sha1::Sha1::digest(&content).to_vec()
        };
        content.extend(checksum);
        content
    }

    /// Whether git has noted the tree that the entries make up. Staging anything drops that note.
    pub fn is_a_known_tree(&self) -> bool {
        let Some(rest) = self.walk(|_, _| {}) else { return false };
        let is_valid = |extension: &[u8]| {
            extension.starts_with(b"TREE") && extension.get(9).is_some_and(u8::is_ascii_digit)
        };
        let is_empty = self.count == 0 && self.link_extension(rest).is_none();
        is_empty || self.extensions(rest).any(is_valid)
    }

    /// Returns each extension in `rest`, starting with its name and length.
    fn extensions(&self, rest: &'a [u8]) -> impl Iterator<Item = &'a [u8]> {
        let mut rest = &rest[..rest.len().saturating_sub(self.hash_length)];
        std::iter::from_fn(move || {
            let [_, _, _, _, length @ ..] = *rest.first_chunk::<8>()?;
            let (extension, after) = rest.split_at_checked(8 + u32::from_be_bytes(length) as usize)?;
            rest = after;
            Some(extension)
        })
    }

    /// Returns the same index, with the skip-worktree bit on the paths that `is_skipped` picks.
    pub fn skipping(&self, is_skipped: impl Fn(&[u8]) -> bool) -> Option<Vec<u8>> {
        let mut out = Vec::with_capacity(self.bytes.len());
        out.extend([*b"DIRC", self.version.max(3).to_be_bytes(), self.count.to_be_bytes()].as_flattened());
        let rest = self.walk(|path, entry| {
            let start = out.len();
            let extended = entry.extended | if is_skipped(path) { SKIP_WORKTREE } else { 0 };
            out.extend(entry.fixed);
            if extended == 0 {
                out.extend((entry.flags & !EXTENDED).to_be_bytes());
            } else {
                out.extend([entry.flags | EXTENDED, extended].map(u16::to_be_bytes).as_flattened());
            }
            if self.version == 4 {
                out.extend(entry.stored_path);
            } else {
                let end = out.len() + padded_length(out.len() - start, path.len());
                out.extend(path);
                out.resize(end, 0);
            }
        })?;
        let is_kept = |extension: &&[u8]| !DROPPED_EXTENSIONS.iter().any(|name| extension.starts_with(name));
        out.extend(self.extensions(rest).filter(is_kept).flatten());
        Some(self.with_checksum(out))
    }
}

/// Returns the length of a path with the one to eight zeroes that end its entry on a multiple of eight.
fn padded_length(before_path: usize, path: usize) -> usize {
    (before_path + path + 1).next_multiple_of(8) - before_path
}

fn take_u16(bytes: &[u8]) -> Option<(u16, &[u8])> {
    bytes.split_first_chunk().map(|(value, rest)| (u16::from_be_bytes(*value), rest))
}

/// Returns the git directory that a `.git` file of the project names, unless it is outside the project.
pub fn linked_directory(content: &[u8], holder: &Path, project: &Path) -> Option<PathBuf> {
    let target = OsStr::from_bytes(content.strip_prefix(b"gitdir: ")?.trim_ascii_end());
    let target = gabion_policy::paths::normalize(&holder.join(target));
    if gabion_policy::paths::is_within(&target, project) { Some(target) } else { None }
}
