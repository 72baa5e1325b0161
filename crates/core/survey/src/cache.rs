//! Keeps what a search for secrets has learned about one project, in a file of the store's cache.

use std::path::{Path, PathBuf};

use gabion_base::{Context, Result};
use gabion_policy::secrets;
use gabion_store::Store;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// A file that holds one value in postcard form.
pub(crate) struct ProjectCache(PathBuf);

impl ProjectCache {
    /// Each version of the rules for secrets has a file of its own.
    pub fn new(store: &Store, kind: &str, project: &Path) -> Self {
        Self(store.cache_file(kind, format!("{:?}", (secrets::RULES_VERSION, project)).as_bytes()))
    }

    /// Returns the default value if the file is missing or damaged.
    pub fn load<T: DeserializeOwned + Default>(&self) -> T {
        let Ok(bytes) = std::fs::read(&self.0) else { return T::default() };
        postcard::from_bytes(&bytes).unwrap_or_default()
    }

    pub fn save(&self, value: &impl Serialize) -> Result<()> {
        let bytes = postcard::to_stdvec(value).cannot_on("write", &self.0)?;
        gabion_store::write_atomically(&self.0, &bytes).cannot_on("write", &self.0)?;
        Ok(())
    }
}
