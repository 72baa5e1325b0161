//! Reads the copies that a sandbox of state format 2 kept of some files as it found them. Such a sandbox had no
//! baseline, and relied on the commit that was checked out for the other files' bases.

use std::collections::BTreeMap;
use std::path::Path;

use gabion_store::StoredPath;
use serde::Deserialize;

use crate::ReviewedSandbox;
use crate::ancestor::Ancestor;

#[derive(Deserialize)]
struct KeptCopy {
    content: String,
    executable: bool,
}

/// The kept copies. `None` stands for a file that differed from the commit, and that could not be kept.
pub(crate) struct KeptCopies(BTreeMap<StoredPath, Option<KeptCopy>>);

impl KeptCopies {
    pub fn load(reviewed: ReviewedSandbox<'_>) -> Self {
        let bytes = std::fs::read(reviewed.sandbox.bases_path(reviewed.record)).unwrap_or_default();
        Self(serde_json::from_slice::<Vec<_>>(&bytes).map(BTreeMap::from_iter).unwrap_or_default())
    }

    /// Whether the commit is known to be the wrong base for the file.
    pub fn has(&self, path: &Path) -> bool {
        self.0.contains_key(path)
    }

    pub fn ancestor(&self, path: &Path) -> Option<Ancestor> {
        let KeptCopy { content, executable } = self.0.get(path)?.as_ref()?;
        Some(Ancestor { bytes: content.clone().into(), executable: *executable, is_link: false })
    }
}
