//! Measures how much disk sandboxes and snapshots take.

use std::path::PathBuf;

use gabion_store::{SavedState, Store};

use crate::sandboxes::StoredSandbox;
use crate::watch::measure;

impl StoredSandbox {
    /// Returns the bytes that the sandbox has written since it was created or saved, and the bytes in its layers, which
    /// others may share.
    pub fn disk_usage(&self) -> (u64, u64) {
        let layers: Vec<PathBuf> = self.record.references().map(|id| self.store.layer_path(id)).collect();
        (measure(&[self.sandbox.path().to_owned()]), measure(&layers))
    }
}

/// Returns the bytes in a snapshot's layers, including the layers that it shares.
pub fn snapshot_size(store: &Store, saved: &SavedState) -> u64 {
    measure(&saved.references().map(|id| store.layer_path(id)).collect::<Vec<_>>())
}
