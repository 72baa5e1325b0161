//! Which project files the user has approved. An approval is of one content at one path.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use gabion_base::{Context, Result, digest};

use crate::Store;

impl Store {
    fn approval_path(&self, file: &Path) -> PathBuf {
        self.root.join("trust").join(digest(file.as_os_str().as_bytes()))
    }

    /// Whether the user has approved `file` with exactly this content.
    pub fn trusts(&self, file: &Path, content: &str) -> bool {
        std::fs::read_to_string(self.approval_path(file))
            .is_ok_and(|approved| approved == digest(content.as_bytes()))
    }

    /// Approves `file` with this content, in place of any earlier approval.
    pub fn trust(&self, file: &Path, content: &str) -> Result<()> {
        let path = self.approval_path(file);
        crate::write_atomically(&path, digest(content.as_bytes()).as_bytes()).cannot_on("write", &path)?;
        Ok(())
    }

    /// Withdraws the approval of `file`. Returns false if there was none.
    pub fn distrust(&self, file: &Path) -> Result<bool> {
        let path = self.approval_path(file);
        match std::fs::remove_file(&path) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(false),
            removed => removed.map(|()| true).cannot_on("remove", &path),
        }
    }
}
