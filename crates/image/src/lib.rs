//! Images: their formats, how they are stored, moved and unpacked, and how a Dockerfile reads. Nothing here runs one.

mod blobs;
mod collect;
pub mod dockerfile;
mod format;
mod import;
pub mod layer;
mod names;
mod registry;

use std::fs::File;
use std::path::PathBuf;

use gabion_base::{Context, Result};
use gabion_store::{Lease, Shelf, Store};

pub use blobs::Hashing;
pub use collect::{Sweep, collect};
pub use format::{ARCHITECTURE, Configuration, Descriptor, Image, Layer, Runtime};
pub use names::{Named, names};
pub use registry::{Artifact, Depot, Remote, Routes, challenge_parameters};

/// Is told of each further count of bytes. The work is over when it is dropped.
pub type Meter = Box<dyn FnMut(u64) + Send>;

pub trait Progress: Sync {
    fn note(&self, line: &str);
    fn meter(&self, what: &str, total: u64) -> Meter;
}

/// The images of a store. Nothing of theirs is removed while this lives.
pub struct Images<'a> {
    pub store: &'a Store,
    pub progress: &'a dyn Progress,
    /// What one layer may expand to.
    pub layer_limit: u64,
    _lease: Lease,
}

/// A directory for work under way.
pub struct Draft(pub PathBuf);

impl<'a> Images<'a> {
    pub fn open(store: &'a Store, progress: &'a dyn Progress, layer_limit: u64) -> Result<Self> {
        if !store.shelf(Shelf::Drafts).exists() {
            store.make_shelves()?;
        }
        Ok(Self { store, progress, layer_limit, _lease: store.lease_layers()? })
    }

    /// Waits for whoever else works on `name`, in any process or thread.
    pub fn lock(&self, name: &str) -> Result<File> {
        let path = self.store.shelf(Shelf::Drafts).join(format!("{name}.lock"));
        File::create(&path).and_then(|file| file.lock().map(|()| file)).cannot_on("lock", path)
    }

    pub fn draft(&self) -> Result<Draft> {
        let path = self.store.shelf(Shelf::Drafts).join(gabion_store::unique());
        std::fs::create_dir(&path).cannot_on("make", &path).map(|()| Draft(path))
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if let Some((parent, name)) = self.0.parent().zip(self.0.file_name()) {
            let _ = gabion_base::tree::open_root(parent)
                .and_then(|parent| gabion_base::tree::remove(parent, name));
        }
    }
}
