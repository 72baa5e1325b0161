//! Pulls an image, and unpacks each layer while the next ones are being downloaded.

use std::collections::HashMap;
use std::io::Read;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use gabion_base::ids::IdMap;
use gabion_base::{Context, Error, Result, text};
use gabion_policy::image::{Mirror, Reference, Version};
use gabion_policy::units::show_size;
use serde_json::Value;

use super::{PARALLEL_TRANSFERS, RegistrySettings, Repository, home_registry, no_body};
use crate::blobs::MeteredReader;
use crate::format::{ACCEPTED_MANIFEST_TYPES, Descriptor, MAX_DOCUMENT_SIZE, digest_mismatch, digest_of};
use crate::{Image, Images, Layer};

/// Returns the mirrors of the image's registry: first those in the settings, and then those of Docker's daemon.
fn mirrors_for(settings: &RegistrySettings<'_>, name: &Reference) -> Vec<Mirror> {
    let mut mirrors = settings.mirrors.to_vec();
    let daemon_settings = std::fs::read("/etc/docker/daemon.json").unwrap_or_default();
    let daemon_settings: Value = serde_json::from_slice(&daemon_settings).unwrap_or_default();
    if let Some(urls) = daemon_settings["registry-mirrors"].as_array() {
        mirrors.extend(urls.iter().filter_map(|url| Mirror::parse(url.as_str()?).ok()));
    }
    mirrors.retain(|mirror| mirror.of == name.registry);
    mirrors
}

impl Repository<'_> {
    fn get_manifest(&self, version: &str) -> Result<Vec<u8>> {
        self.find_manifest(version, ACCEPTED_MANIFEST_TYPES)?.ok_or_else(|| self.manifest_not_found(version))
    }

    fn get_configuration(&self, blob: &Descriptor) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        let mut download = self.get_blob(blob)?.take(MAX_DOCUMENT_SIZE + 1);
        download.read_to_end(&mut bytes).cannot("read its configuration")?;
        if download.limit() == 0 {
            return Err(Error::new(format!("its configuration is over {}", show_size(MAX_DOCUMENT_SIZE))));
        }
        Ok(bytes)
    }

    fn manifest_not_found(&self, version: &str) -> Error {
        let tags = self.first_page_of_tags().unwrap_or_default();
        let fix = match gabion_policy::nearest(version, tags.iter().map(String::as_str)) {
            Some(nearest) => format!("did you mean {nearest}?"),
            None if tags.is_empty() => "check the image's name".to_owned(),
            None => format!("its tags include {}", tags[tags.len().saturating_sub(8)..].join(", ")),
        };
        let kind = if version.starts_with("sha256:") { "manifest" } else { "tag" };
        Error::new(format!("the {kind} {version} of {} was not found at {}", self.name, self.registry))
            .fix(text::escape(fix))
    }

    fn first_page_of_tags(&self) -> Option<Vec<String>> {
        let mut reply = self.send("GET", self.url("tags/list").ok()?, &[], no_body).ok()?;
        let page: Value = serde_json::from_slice(&reply.read_body(MAX_DOCUMENT_SIZE).ok()?).ok()?;
        Some(page["tags"].as_array()?.iter().filter_map(Value::as_str).map(str::to_owned).collect())
    }
}

impl Images<'_> {
    /// Pulls and unpacks an image, from the first mirror that works or else from its own registry. Also returns the
    /// digest that the registry has for it. The image is not named yet.
    pub fn pull(
        &self,
        name: &Reference,
        settings: &RegistrySettings<'_>,
        map: IdMap,
    ) -> Result<(Image, String)> {
        for mirror in mirrors_for(settings, name) {
            match self.pull_from(&mirror, name, settings, map) {
                Ok(pulled) => return Ok(pulled),
                Err(error) => {
                    self.progress.note(&format!("passing over the mirror {}: {error}", mirror.registry));
                }
            }
        }
        self.pull_from(&home_registry(name), name, settings, map)
    }

    fn pull_from(
        &self,
        mirror: &Mirror,
        name: &Reference,
        settings: &RegistrySettings<'_>,
        map: IdMap,
    ) -> Result<(Image, String)> {
        let repository =
            Repository::connect(settings, mirror, &name.repository, "pull", Some(self.progress))?;
        let manifest_or_index = repository.get_manifest(name.version.as_str())?;
        let digest = digest_of(&manifest_or_index);
        if let Version::Digest(expected) = &name.version
            && *expected != digest
        {
            return Err(digest_mismatch(expected));
        }
        let fetch_document = |document: &Descriptor, is_manifest| match self.read_document(document) {
            Ok(stored) => Ok(stored),
            Err(_) if is_manifest => repository.get_manifest(&document.digest),
            Err(_) => repository.get_configuration(document),
        };
        let (image, documents) = Image::read(manifest_or_index, &fetch_document)?;
        self.pull_layers(&repository, &image.layers, map)?;
        self.store_documents(documents)?;
        Ok((image, digest))
    }

    /// Downloads the layers on several threads, while this thread unpacks them in order.
    fn pull_layers(&self, repository: &Repository<'_>, layers: &[Layer], map: IdMap) -> Result<()> {
        // Each blob is downloaded by the first thread that comes to it, and the others get the same outcome.
        let outcomes: HashMap<&str, OnceLock<Result<()>>> =
            layers.iter().map(|layer| (layer.packed.digest.as_str(), OnceLock::new())).collect();
        let download = |layer: &Layer| {
            let outcome = &outcomes[layer.packed.digest.as_str()];
            outcome.get_or_init(|| self.download_layer(repository, layer)).clone()
        };
        let next_index = AtomicUsize::new(0);
        let download_ahead = || {
            while let Some(layer) = layers.get(next_index.fetch_add(1, Ordering::Relaxed)) {
                // A failure is reported when the unpacking thread comes to the layer.
                if download(layer).is_err() {
                    break;
                }
            }
        };
        std::thread::scope(|scope| {
            for _ in 0..PARALLEL_TRANSFERS.min(layers.len()) {
                let _ = std::thread::Builder::new().spawn_scoped(scope, download_ahead);
            }
            // Unpacking does not ask for the blob of a layer that was unpacked already.
            let outcome =
                self.unpack(layers, map, download).and_then(|_| layers.iter().try_for_each(download));
            // After a failure, this keeps the threads from starting on more layers.
            next_index.store(layers.len(), Ordering::Relaxed);
            outcome
        })
    }

    /// Downloads a layer's blob, unless the store has it.
    fn download_layer(&self, repository: &Repository<'_>, layer: &Layer) -> Result<()> {
        let blob = &layer.packed;
        self.fetch_blob(blob, || {
            let download = repository.get_blob(blob)?;
            let meter = self.progress.meter(&format!("pulling {}", blob.short()), blob.size);
            Ok(MeteredReader { inner: download, meter })
        })
    }
}
