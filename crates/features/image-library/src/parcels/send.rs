//! Writes a parcel to a registry.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use gabion_base::ids::IdMap;
use gabion_base::{Context, Result};
use gabion_image::{Artifact, Descriptor, Image};
use gabion_policy::image::Reference;
use gabion_sandbox::Extensions;
use gabion_sandbox::sandboxes::StoredSandbox;
use gabion_store::SavedState;

use super::{Parcel, ParcelContents, ParcelItem, connect_repository, id_map_of, layer_ids_mut};
use crate::library::Library;

impl<'a> Library<'a> {
    /// Writes `item` to the registry, as the parcel `to`.
    pub fn send(
        &'a self,
        extensions: &'static dyn Extensions,
        item: &ParcelItem,
        to: &Reference,
    ) -> Result<()> {
        let repository = connect_repository(&self.settings, to)?;
        let mut parcel = Parcel { library: self, extensions, repository, blobs: BTreeMap::new() };
        let mut contents =
            ParcelContents { has_one_id: self.map == IdMap::Single, ..ParcelContents::default() };
        match item {
            ParcelItem::Image(name) => {
                let image = self.images.get(&Reference::parse(name)?)?;
                contents.image = Some(parcel.add_image(&image)?);
            }
            ParcelItem::Snapshot(name) => {
                contents.saved = Some(parcel.add_saved(self.images.store.snapshot(name)?)?)
            }
            ParcelItem::Volume(path) => contents.volume = Some(parcel.add_directory(path, self.map)?),
            ParcelItem::Sandbox(spec) => parcel.add_sandbox(&spec.name, &mut contents)?,
        }
        let note = serde_json::to_string(&contents).cannot("describe it")?;
        let artifact = Artifact { note, blobs: parcel.blobs.into_values().collect() };
        parcel.repository.write(to.version.as_str(), &artifact)
    }
}

impl Parcel<'_> {
    /// Stops a sandbox, and sends its files, the files that it was created with, and its log.
    fn add_sandbox(&mut self, name: &str, contents: &mut ParcelContents) -> Result<()> {
        let images = &self.library.images;
        let mut stored = StoredSandbox::open(images.store, name)?;
        stored.stop(Duration::ZERO)?;
        let lease = images.store.lease_layers()?;
        let (saved, _) = stored.save_for_forks(self.extensions, &lease)?;
        contents.saved = Some(self.add_saved(saved)?);
        drop(lease);
        if let Some(origin) = stored.record.origin.clone() {
            contents.origin = Some(self.add_saved(SavedState { memory: None, ..origin })?);
        }
        let log_path = images.store.log_path(&stored.record.id, name);
        let log = images.make_layer(|out| {
            let mut file = std::fs::File::open(&log_path).cannot_on("read", &log_path)?;
            std::io::copy(&mut file, out).cannot_on("read", &log_path)?;
            Ok(())
        })?;
        contents.log = Some(self.add_temporary_blob(log.packed)?);
        Ok(())
    }

    /// Lists a blob in the parcel's manifest, and returns its digest.
    fn list_blob(&mut self, blob: Descriptor) -> String {
        self.blobs.insert(blob.digest.clone(), blob.clone());
        blob.digest
    }

    /// Sends a blob that was packed only to be sent, and removes the local copy even if that fails.
    fn add_temporary_blob(&mut self, blob: Descriptor) -> Result<String> {
        let images = &self.library.images;
        let sent = images.send_blob(&self.repository, &blob);
        images.remove_blob(&blob);
        sent?;
        Ok(self.list_blob(blob))
    }

    fn add_directory(&mut self, path: &Path, map: IdMap) -> Result<String> {
        let images = &self.library.images;
        let _lock = images.lock(&gabion_base::digest(path.as_os_str().as_encoded_bytes()))?;
        if let Ok(digest) = self.pack_and_send(path, map) {
            return Ok(digest);
        }
        // A process that handles another directory with the same content may have removed the blob in the meantime.
        self.pack_and_send(path, map)
    }

    fn pack_and_send(&mut self, path: &Path, map: IdMap) -> Result<String> {
        let blob = self.library.images.pack_exactly(path, map)?;
        self.add_temporary_blob(blob)
    }

    fn add_image(&mut self, image: &Image) -> Result<String> {
        let layers = image.layers.iter().map(|layer| &layer.packed);
        for blob in layers.chain([&image.config_descriptor, &image.manifest]) {
            self.library.images.send_blob(&self.repository, blob)?;
            self.list_blob(blob.clone());
        }
        Ok(image.manifest.digest.clone())
    }

    /// Sends the image and the layers of a saved state. Returns the state with digests in place of its layers' ids.
    fn add_saved(&mut self, mut saved: SavedState) -> Result<SavedState> {
        let images = &self.library.images;
        let map = id_map_of(&saved);
        if let Some(manifest) = saved.image.as_ref().and_then(|image| image.manifest.as_ref()) {
            self.add_image(&images.image(manifest)?)?;
        }
        for layer in layer_ids_mut(&mut saved) {
            let digest = match self.recall_blob(layer) {
                Some(blob) if self.repository.has(&blob)? => self.list_blob(blob),
                _ => self.add_directory(&images.store.layer_path(layer), map)?,
            };
            self.remember_blob(layer, &digest);
            *layer = digest;
        }
        Ok(saved)
    }
}
