//! Parcels: an image, a snapshot, a sandbox or a volume in a registry, for another machine to take up. One has all that
//! it needs, so deleting it harms no other.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use gabion_base::ids::IdMap;
use gabion_base::{Context, Error, Result};
use gabion_image::layer::decompressed;
use gabion_image::{Artifact, ArtifactRepository, Descriptor, Image};
use gabion_policy::image::Reference;
use gabion_policy::{Settings, WorkspaceMode};
use gabion_store::{AreaKind, SandboxImage, SavedState};
use serde::{Deserialize, Serialize};

use crate::library::Library;
use crate::served;
use gabion_sandbox::Extensions;
use gabion_sandbox::sandboxes::StoredSandbox;
use gabion_sandbox::served::ServedSandboxSpec;

/// What is sent, or what it becomes.
#[derive(Clone, Serialize, Deserialize)]
pub enum ParcelItem {
    Image(String),
    Snapshot(String),
    /// It is stopped at both ends.
    Sandbox(Box<ServedSandboxSpec>),
    Volume(PathBuf),
}

/// It names layers and all else by their digests.
#[derive(Default, Serialize, Deserialize)]
struct ParcelContents {
    /// Its files have one owner.
    has_one_id: bool,
    image: Option<String>,
    saved: Option<SavedState>,
    /// What a sandbox was created with.
    origin: Option<SavedState>,
    log: Option<String>,
    volume: Option<String>,
}

struct Parcel<'a> {
    library: &'a Library<'a>,
    extensions: &'static dyn Extensions,
    repository: ArtifactRepository,
    blobs: BTreeMap<String, Descriptor>,
}

/// Connects to the repository that has the parcel `name`.
pub fn connect_repository(settings: &Settings, name: &Reference) -> Result<ArtifactRepository> {
    ArtifactRepository::connect(&crate::library::routes(settings), name)
}

fn layers_of(saved: &mut SavedState) -> impl Iterator<Item = &mut String> {
    let files = saved.areas.iter_mut().flat_map(|area| &mut area.layers);
    files.chain(saved.memory.iter_mut().map(|memory| &mut memory.layer))
}

fn map_of(saved: &SavedState) -> IdMap {
    saved.image.as_ref().map_or(IdMap::Single, |base| base.map)
}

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
        parcel
            .repository
            .write(to.version.as_str(), &Artifact { note, blobs: parcel.blobs.into_values().collect() })
    }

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
                self.keep(parcel.take_image(&manifest)?, &[Reference::parse(&name)?])?;
                Ok(())
            }
            (ParcelItem::Snapshot(name), ParcelContents { saved: Some(saved), .. }) => {
                self.images.store.save_snapshot(&name, &parcel.take_saved(saved)?, true)
            }
            (ParcelItem::Volume(path), ParcelContents { volume: Some(digest), .. }) => {
                parcel.take_directory(&digest, &path, self.map)
            }
            (
                ParcelItem::Sandbox(spec),
                ParcelContents { saved: Some(saved), origin, log: Some(log), .. },
            ) => parcel.take_sandbox(*spec, saved, origin, &log),
            _ => Err(Error::new(format!("{from} holds something else"))),
        }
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

    /// Creates a stopped sandbox with the parcel's files and log.
    fn take_sandbox(
        &self,
        spec: ServedSandboxSpec,
        saved: SavedState,
        origin: Option<SavedState>,
        log: &str,
    ) -> Result<()> {
        let images = &self.library.images;
        let saved = self.take_saved(saved)?;
        let origin = match origin {
            Some(origin) => Some(self.take_saved(origin)?),
            None => None,
        };
        let packed_log = images.open_blob(self.fetch(log)?)?;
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

    /// Lists a blob in the parcel's manifest, and returns its digest.
    fn list_blob(&mut self, blob: Descriptor) -> String {
        self.blobs.insert(blob.digest.clone(), blob.clone());
        blob.digest
    }

    /// One that was packed only to be sent.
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
        // Whoever handles another directory with the same content may drop the blob under this one.
        let mut add = || self.add_temporary_blob(images.pack_exactly(path, map)?);
        add().or_else(|_| add())
    }

    fn add_image(&mut self, image: &Image) -> Result<String> {
        let layers = image.layers.iter().map(|layer| &layer.packed);
        for blob in layers.chain([&image.config_descriptor, &image.manifest]) {
            self.library.images.send_blob(&self.repository, blob)?;
            self.list_blob(blob.clone());
        }
        Ok(image.manifest.digest.clone())
    }

    /// A layer never changes, so one that has been sent or received is not packed again.
    fn blob_cache_file(&self, layer: &str) -> PathBuf {
        self.library.images.store.cache_file("packed", layer.as_bytes())
    }

    fn remember_blob(&self, layer: &str, digest: &str) {
        let bytes = serde_json::to_vec(&self.blobs.get(digest)).unwrap_or_default();
        let _ = gabion_store::write_atomically(&self.blob_cache_file(layer), &bytes);
    }

    fn add_saved(&mut self, mut saved: SavedState) -> Result<SavedState> {
        let images = &self.library.images;
        let map = map_of(&saved);
        if let Some(manifest) = saved.image.as_ref().and_then(|base| base.manifest.as_ref()) {
            self.add_image(&images.image(manifest)?)?;
        }
        for layer in layers_of(&mut saved) {
            let known = std::fs::read(self.blob_cache_file(layer))
                .ok()
                .and_then(|bytes| serde_json::from_slice(&bytes).ok());
            let digest = match known {
                Some(known) if self.repository.has(&known)? => self.list_blob(known),
                _ => self.add_directory(&images.store.layer_path(layer), map)?,
            };
            self.remember_blob(layer, &digest);
            *layer = digest;
        }
        Ok(saved)
    }

    fn fetch(&self, digest: &str) -> Result<&Descriptor> {
        let blob =
            self.blobs.get(digest).ok_or_else(|| Error::new("a part of it is missing from its manifest"))?;
        self.library.images.receive_blob(&self.repository, blob)?;
        Ok(blob)
    }

    fn take_image(&self, manifest: &str) -> Result<Image> {
        let images = &self.library.images;
        let listed: serde_json::Value =
            serde_json::from_reader(images.open_blob(self.fetch(manifest)?)?).cannot("read its image")?;
        self.fetch(listed["config"]["digest"].as_str().unwrap_or_default())?;
        let image = images.image(manifest)?;
        for layer in &image.layers {
            self.fetch(&layer.packed.digest)?;
        }
        Ok(image)
    }

    fn take_directory(&self, digest: &str, path: &Path, map: IdMap) -> Result<()> {
        let images = &self.library.images;
        let _lock = images.lock(&gabion_base::digest(digest.as_bytes()))?;
        if path.exists() {
            return Ok(());
        }
        let blob = self.fetch(digest)?;
        let unpacked = images.unpack_exactly(blob, path, map);
        images.remove_blob(blob);
        unpacked
    }

    /// Nothing in it can name a file of this machine's.
    fn take_saved(&self, mut saved: SavedState) -> Result<SavedState> {
        let library = self.library;
        let store = library.images.store;
        if let Some(base) = saved.image.take() {
            let image = self.take_image(base.manifest.as_deref().unwrap_or_default())?;
            saved.image = Some(SandboxImage {
                layers: library.for_running(&image, library.map)?,
                map: library.map,
                ..base
            });
        }
        let map = map_of(&saved);
        for layer in layers_of(&mut saved) {
            let digest = std::mem::take(layer);
            *layer = gabion_base::digest(format!("{digest} {}", map.key()).as_bytes())[..20].to_owned();
            self.take_directory(&digest, &store.layer_path(layer), map)?;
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
