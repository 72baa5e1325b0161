//! Rewrites a git index so that git does not take masked files for deleted or changed ones.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use gabion_policy::paths::is_within;
use gabion_survey::git_index::{self, Index};

/// Says which entries of a repository's index are to be marked, so that git skips them in the working tree.
#[derive(Clone, Debug)]
pub struct IndexPatch {
    /// The working tree's own git directory, which has the index.
    pub(crate) git_directory: PathBuf,
    /// The git directory that all of the repository's working trees share.
    pub(crate) common: PathBuf,
    /// The paths in the index that are masked.
    pub(crate) masked_entries: Vec<Vec<u8>>,
    /// The part of the working tree that is shared, or an empty path if all of it is. Entries outside it are marked too.
    pub(crate) shared_part: PathBuf,
    /// A cache key, which differs whenever the patched index would.
    pub key: String,
    /// Whether the index is large enough for caching to pay.
    pub is_large: bool,
}

impl IndexPatch {
    /// Reads the host's index, and returns the patched one.
    pub fn content(&self) -> Option<Vec<u8>> {
        let stored = git_index::IndexFile::read(&self.git_directory, &self.common)?;
        self.mark_entries(&stored.index()?)
    }

    /// Patches another version of the index than the one that the host has.
    pub(crate) fn apply_to(&self, index: Vec<u8>) -> Option<Vec<u8>> {
        self.mark_entries(&git_index::IndexFile::with_bytes(index, &self.common).index()?)
    }

    fn mark_entries(&self, index: &Index<'_>) -> Option<Vec<u8>> {
        let masked: HashSet<&[u8]> = self.masked_entries.iter().map(Vec::as_slice).collect();
        let is_outside = |path: &[u8]| !is_within(Path::new(OsStr::from_bytes(path)), &self.shared_part);
        index.skipping(|path| masked.contains(path) || is_outside(path))
    }
}
