//! Moves an image, a snapshot, a sandbox or a volume to another machine, as a parcel in a registry.
//!
//! A parcel lists every blob that it needs, so deleting one parcel harms no other.

mod receive;
mod send;

use std::collections::BTreeMap;
use std::path::PathBuf;

use gabion_base::Result;
use gabion_base::ids::IdMap;
use gabion_image::{ArtifactRepository, Descriptor};
use gabion_policy::Settings;
use gabion_policy::image::Reference;
use gabion_sandbox::Extensions;
use gabion_sandbox::served::ServedSandboxSpec;
use gabion_store::SavedState;
use serde::{Deserialize, Serialize};

use crate::library::{Library, registry_settings};

/// The thing to send, or the thing that a received parcel is stored as.
#[derive(Clone, Serialize, Deserialize)]
pub enum ParcelItem {
    Image(String),
    Snapshot(String),
    /// A sandbox is stopped before it is sent, and arrives stopped.
    Sandbox(Box<ServedSandboxSpec>),
    Volume(PathBuf),
}

/// The description in a parcel's manifest. It names layers and all other blobs by their digests.
#[derive(Default, Serialize, Deserialize)]
struct ParcelContents {
    /// Whether the sender had no subordinate ids, so that all the files have one owner.
    has_one_id: bool,
    image: Option<String>,
    saved: Option<SavedState>,
    /// The files that a sandbox was created with.
    origin: Option<SavedState>,
    log: Option<String>,
    volume: Option<String>,
}

/// A parcel that is being sent or received.
struct Parcel<'a> {
    library: &'a Library<'a>,
    extensions: &'static dyn Extensions,
    repository: ArtifactRepository,
    /// The blobs in the parcel's manifest, by digest.
    blobs: BTreeMap<String, Descriptor>,
}

/// Connects to the repository that has the parcel `name`.
pub fn connect_repository(settings: &Settings, name: &Reference) -> Result<ArtifactRepository> {
    ArtifactRepository::connect(&registry_settings(settings), name)
}

/// Returns the ids of all the layers of a saved state, those of its files and that of its memory.
fn layer_ids_mut(saved: &mut SavedState) -> impl Iterator<Item = &mut String> {
    let files = saved.areas.iter_mut().flat_map(|area| &mut area.layers);
    files.chain(saved.memory.iter_mut().map(|memory| &mut memory.layer))
}

fn id_map_of(saved: &SavedState) -> IdMap {
    saved.image.as_ref().map_or(IdMap::Single, |image| image.map)
}

impl Parcel<'_> {
    /// Returns the file that remembers a layer's blob. A layer never changes, so one that has been sent or received
    /// need not be packed again.
    fn blob_cache_file(&self, layer: &str) -> PathBuf {
        self.library.images.store.cache_file("packed", layer.as_bytes())
    }

    fn remember_blob(&self, layer: &str, digest: &str) {
        let bytes = serde_json::to_vec(&self.blobs.get(digest)).unwrap_or_default();
        let _ = gabion_store::write_atomically(&self.blob_cache_file(layer), &bytes);
    }

    fn recall_blob(&self, layer: &str) -> Option<Descriptor> {
        let bytes = std::fs::read(self.blob_cache_file(layer)).ok()?;
        serde_json::from_slice(&bytes).ok()
    }
}
