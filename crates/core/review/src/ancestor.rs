//! The content of a file's merge base.

use std::os::fd::BorrowedFd;
use std::path::Path;

use gabion_base::tree;

use crate::content::{self, Fingerprint, MAX_READ_SIZE};

/// The content of a file's merge base: the version that both sides started from.
pub(crate) struct Ancestor {
    pub bytes: Vec<u8>,
    pub executable: bool,
    pub is_link: bool,
}

impl Ancestor {
    pub fn read(root: BorrowedFd<'_>, path: &Path) -> Option<Self> {
        let file = Fingerprint::of(&tree::stat(root, path).ok()?);
        let bytes = content::read(root, path, MAX_READ_SIZE).ok()?;
        Some(Self { bytes, executable: file.is_executable(), is_link: !file.is_file() })
    }

    /// Whether `file`, whose content is `bytes`, equals this version as git would compare them.
    pub fn is(&self, file: Fingerprint, bytes: &[u8]) -> bool {
        self.bytes == bytes
            && self.is_link != file.is_file()
            && (self.is_link || self.executable == file.is_executable())
    }
}
