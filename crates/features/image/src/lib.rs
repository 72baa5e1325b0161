//! Container images: their formats, how they are stored, moved and unpacked, and how a Dockerfile is read. Nothing
//! here runs an image.
//!
//! Most operations are methods of [`Images`], and each module adds its own.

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

use gabion_base::{Context, Result, tree};
use gabion_store::{ImageDirectory, Lease, Store};

pub use blobs::Hashing;
pub use collect::{Retention, collect};
pub use format::{ARCHITECTURE, Configuration, Descriptor, Image, Layer, RunConfig};
pub use names::{NameRecord, names};
pub use registry::{Artifact, ArtifactRepository, Deletion, RegistrySettings, challenge_parameters};

/// A progress bar. It is called with the size of each further chunk, and the work is over when it is dropped.
pub type Meter = Box<dyn FnMut(u64) + Send>;

/// Where long operations report what they are doing.
pub trait Progress: Sync {
    /// Shows a line of text.
    fn note(&self, line: &str);
    /// Starts a progress bar for work of `total` bytes.
    fn meter(&self, what: &str, total: u64) -> Meter;
}

/// The images in the state directory. None of their files is collected while this lives.
pub struct Images<'a> {
    pub store: &'a Store,
    pub progress: &'a dyn Progress,
    /// How many bytes one layer may expand to.
    pub layer_limit: u64,
    _lease: Lease,
}

impl<'a> Images<'a> {
    pub fn open(store: &'a Store, progress: &'a dyn Progress, layer_limit: u64) -> Result<Self> {
        if !store.image_directory(ImageDirectory::Drafts).exists() {
            store.make_image_directories()?;
        }
        Ok(Self { store, progress, layer_limit, _lease: store.lease_layers()? })
    }

    /// Waits for whoever else works on `name`, in any process or thread. The lock lasts until the file is closed.
    pub fn lock(&self, name: &str) -> Result<File> {
        let path = self.store.image_directory(ImageDirectory::Drafts).join(format!("{name}.lock"));
        let file = File::create(&path).cannot_on("lock", &path)?;
        file.lock().cannot_on("lock", &path)?;
        Ok(file)
    }

    /// Makes an empty temporary directory in the state directory.
    pub fn draft(&self) -> Result<Draft> {
        let path = self.store.image_directory(ImageDirectory::Drafts).join(gabion_store::unique_id());
        std::fs::create_dir(&path).cannot_on("make", &path)?;
        Ok(Draft(path))
    }
}

/// A directory for work under way. It is removed when this is dropped, unless it has been renamed by then.
pub struct Draft(pub PathBuf);

impl Drop for Draft {
    fn drop(&mut self) {
        if let Some(parent) = self.0.parent()
            && let Some(name) = self.0.file_name()
            && let Ok(parent) = tree::open_root(parent)
        {
            let _ = tree::remove(parent, name);
        }
    }
}
