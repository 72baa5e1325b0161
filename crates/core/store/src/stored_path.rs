//! A path in the form in which records and manifests hold it.

use std::path::{Path, PathBuf};

use gabion_base::raw;
use serde::{Deserialize, Serialize};

/// A path that can be stored even if it is not UTF-8, for where a field's attribute cannot reach, as in a map or a tuple.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct StoredPath(#[serde(with = "raw")] pub PathBuf);

/// Keys that are stored in manifests are digests of this text, so it must not follow the name of the type.
impl std::fmt::Debug for StoredPath {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_tuple("Place").field(&self.0).finish()
    }
}

impl std::borrow::Borrow<Path> for StoredPath {
    fn borrow(&self) -> &Path {
        &self.0
    }
}
