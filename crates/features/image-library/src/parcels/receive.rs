//! Reads a parcel from a registry, and stores what it holds.

use std::io::Read;
use std::path::Path;
use std::time::Duration;

use gabion_base::ids::IdMap;
use gabion_base::{Context, Error, Result};
use gabion_image::layer::decompressed;
use gabion_image::{Artifact, Descriptor, Image};
use gabion_policy::WorkspaceMode;
use gabion_policy::image::Reference;
use gabion_sandbox::Extensions;
use gabion_sandbox::sandboxes::StoredSandbox;
use gabion_sandbox::served::ServedSandboxSpec;
use gabion_store::{AreaKind, SandboxImage, SavedState};

use super::{Parcel, ParcelContents, ParcelItem, connect_repository, id_map_of, layer_ids_mut};
use crate::library::Library;
use crate::served;

impl<'a> Library<'a> {
    /// Reads the parcel `from`, and stores its contents as `item`.
    pub fn receive(
        &'a self,
        extensions: &'static dyn Extensions,
        item: ParcelItem,
        from: &Reference,
    ) -> Result<()> {
        let repository = connect_repository(&self.settings, from)?;
        let Artifact { note, blobs } = repository
            .read(from.version.as_str())?
            .ok_or_else(|| Error::new(format!("{from} has been deleted")))?;
        let contents: ParcelContents = serde_json::from_str(&note).cannot(&format!("read {from}"))?;
        if contents.has_one_id != (self.map == IdMap::Single) {
            return Err(Error::new(format!(
                "of this node and the one that wrote {from}, only one has subordinate ids"
            ))
            .fix("give all nodes the same image and privileges"));
        }
        let blobs = blobs.into_iter().map(|blob| (blob.digest.clone(), blob)).collect();
        let parcel = Parcel { library: self, extensions, repository, blobs };
        match (item, contents) {
            (ParcelItem::Image(name), ParcelContents { image: Some(manifest), .. }) => {
                self.keep(parcel.receive_image(&manifest)?, &[Reference::parse(&name)?])?;
                Ok(())
            }
            (ParcelItem::Snapshot(name), ParcelContents { saved: Some(saved), .. }) => {
                self.images.store.save_snapshot(&name, &parcel.receive_saved(saved)?, true)
            }
            (ParcelItem::Volume(path), ParcelContents { volume: Some(digest), .. }) => {
                parcel.receive_directory(&digest, &path, self.map)
            }
            (
                ParcelItem::Sandbox(spec),
                ParcelContents { saved: Some(saved), origin, log: Some(log), .. },
            ) => parcel.receive_sandbox(*spec, saved, origin, &log),
            _ => Err(Error::new(format!("{from} holds something else"))),
        }
    }
}

impl Parcel<'_> {
    /// Creates a stopped sandbox with the parcel's files and log.
    fn receive_sandbox(
        &self,
        spec: ServedSandboxSpec,
        saved: SavedState,
        origin: Option<SavedState>,
        log: &str,
    ) -> Result<()> {
        let images = &self.library.images;
        let saved = self.receive_saved(saved)?;
        let origin = match origin {
            Some(origin) => Some(self.receive_saved(origin)?),
            None => None,
        };
        let packed_log = images.open_blob(self.fetch_blob(log)?)?;
        let name = spec.name.clone();
        served::start(images.store, self.extensions, spec, Some(saved))?;
        let mut stored = StoredSandbox::open(images.store, &name)?;
        stored.stop(Duration::ZERO)?;
        stored.record.origin = origin;
        stored.sandbox.save_durably(&stored.record)?;
        let path = images.store.log_path(&stored.record.id, &name);
        let plain_log = decompressed(packed_log).cannot_on("write", &path)?;
        let mut file = std::fs::File::create(&path).cannot_on("write", &path)?;
        std::io::copy(&mut plain_log.take(images.layer_limit), &mut file).cannot_on("write", &path)?;
        stored.log("arrived", None);
        Ok(())
    }

    /// Downloads a blob of the parcel to the local store.
    fn fetch_blob(&self, digest: &str) -> Result<&Descriptor> {
        let blob =
            self.blobs.get(digest).ok_or_else(|| Error::new("a part of it is missing from its manifest"))?;
        self.library.images.receive_blob(&self.repository, blob)?;
        Ok(blob)
    }

    fn receive_image(&self, manifest: &str) -> Result<Image> {
        let images = &self.library.images;
        let manifest_json: serde_json::Value =
            serde_json::from_reader(images.open_blob(self.fetch_blob(manifest)?)?)
                .cannot("read its image")?;
        self.fetch_blob(manifest_json["config"]["digest"].as_str().unwrap_or_default())?;
        let image = images.image(manifest)?;
        for layer in &image.layers {
            self.fetch_blob(&layer.packed.digest)?;
        }
        Ok(image)
    }

    /// Unpacks a blob at `path`, unless something is there already.
    fn receive_directory(&self, digest: &str, path: &Path, map: IdMap) -> Result<()> {
        let images = &self.library.images;
        let _lock = images.lock(&gabion_base::digest(digest.as_bytes()))?;
        if path.exists() {
            return Ok(());
        }
        let blob = self.fetch_blob(digest)?;
        let unpacked = images.unpack_exactly(blob, path, map);
        images.remove_blob(blob);
        unpacked
    }

    /// Stores the layers of a saved state, and removes all from it that could name a file of this machine.
    fn receive_saved(&self, mut saved: SavedState) -> Result<SavedState> {
        let library = self.library;
        let store = library.images.store;
        if let Some(sent_image) = saved.image.take() {
            let image = self.receive_image(sent_image.manifest.as_deref().unwrap_or_default())?;
            saved.image = Some(SandboxImage {
                layers: library.unpack_for_running(&image, library.map)?,
                map: library.map,
                ..sent_image
            });
        }
        let map = id_map_of(&saved);
        for layer in layer_ids_mut(&mut saved) {
            let digest = std::mem::take(layer);
            *layer = gabion_base::digest(format!("{digest} {}", map.key()).as_bytes())[..20].to_owned();
            self.receive_directory(&digest, &store.layer_path(layer), map)?;
            self.remember_blob(layer, &digest);
        }
        saved.areas.retain(|area| area.part == AreaKind::Other && area.upper.is_none());
        Ok(SavedState {
            workspace: store.serve_path(),
            workspace_mode: WorkspaceMode::None,
            repositories: Vec::new(),
            ledger: None,
            project: None,
            ..saved
        })
    }
}
