//! Pushes an image: first the blobs that the registry lacks, and then the manifest.

use std::sync::atomic::{AtomicUsize, Ordering};

use gabion_base::{Context, Error, Result};
use gabion_net::client::{Payload, Reply};
use gabion_policy::image::Reference;

use super::retry::is_transient;
use super::{PARALLEL_TRANSFERS, RegistrySettings, Repository, home_registry, no_body};
use crate::format::Descriptor;
use crate::{Image, Images, Layer};

impl Images<'_> {
    /// Pushes a stored image to the registry and the tag of `name`.
    pub fn push(&self, image: &Image, name: &Reference, settings: &RegistrySettings<'_>) -> Result<()> {
        let repository = Repository::connect(
            settings,
            &home_registry(name),
            &name.repository,
            "pull,push",
            Some(self.progress),
        )?;
        // The configuration goes first and alone, so that a login that is refused is tried only once.
        self.push_blob(&repository, &image.config_descriptor)?;
        self.push_layers(&repository, &image.layers)?;
        repository.put_manifest(name.version.as_str(), &image.manifest.media_type, || {
            self.read_document(&image.manifest).map(Payload::Bytes)
        })
    }

    fn push_layers(&self, repository: &Repository<'_>, layers: &[Layer]) -> Result<()> {
        let next_index = AtomicUsize::new(0);
        let push_remaining = || -> Result<()> {
            while let Some(layer) = layers.get(next_index.fetch_add(1, Ordering::Relaxed)) {
                self.push_blob(repository, &layer.packed)?;
            }
            Ok(())
        };
        std::thread::scope(|scope| {
            let mut threads = Vec::new();
            for _ in 0..PARALLEL_TRANSFERS {
                threads.push(std::thread::Builder::new().spawn_scoped(scope, push_remaining));
            }
            for thread in threads {
                thread
                    .cannot("start a thread")?
                    .join()
                    .unwrap_or_else(|_| Err(Error::new("pushing failed")))?;
            }
            Ok(())
        })
    }

    pub(super) fn push_blob(&self, repository: &Repository<'_>, blob: &Descriptor) -> Result<()> {
        repository.upload_blob(blob, || {
            let meter = self.progress.meter(&format!("pushing {}", blob.short()), blob.size);
            Ok(Payload::File(self.open_blob(blob)?, blob.size, meter))
        })
    }
}

impl Repository<'_> {
    pub(super) fn has_blob(&self, blob: &Descriptor) -> Result<bool> {
        Ok(self.send("HEAD", self.blob_url(blob)?, &[], no_body)?.status == 200)
    }

    /// Uploads a blob in one piece, unless the repository has it.
    pub(super) fn upload_blob(
        &self,
        blob: &Descriptor,
        make_payload: impl Fn() -> Result<Payload>,
    ) -> Result<()> {
        self.check_status(self.with_retries(|| self.attempt_upload(blob, &make_payload))?)?;
        Ok(())
    }

    /// Makes one attempt at an upload, and returns its last reply. Each attempt starts an upload of its own, since one
    /// that has failed may hold a part of the blob.
    fn attempt_upload(&self, blob: &Descriptor, make_payload: impl Fn() -> Result<Payload>) -> Result<Reply> {
        let found = self.send_with_login("HEAD", self.blob_url(blob)?, &[], no_body)?;
        if found.status == 200 || is_transient(&found) {
            return Ok(found);
        }
        let uploads_url = self.url("blobs/uploads/")?;
        let started = self.send_with_login("POST", uploads_url.clone(), &[], no_body)?;
        if !(200..300).contains(&started.status) {
            return Ok(started);
        }
        let Some(location) = started.headers("location").next() else {
            return Err(Error::new(format!("{} named no place to upload to", self.registry)));
        };
        let mut url = uploads_url.join(location)?;
        url.append_query(&format!("digest={}", blob.digest));
        let headers = [("content-type", "application/octet-stream".to_owned())];
        self.send_with_login("PUT", url, &headers, make_payload)
    }

    /// Uploads a manifest, under a tag or its digest.
    pub(super) fn put_manifest(
        &self,
        version: &str,
        media_type: &str,
        make_payload: impl Fn() -> Result<Payload>,
    ) -> Result<()> {
        let headers = [("content-type", media_type.to_owned())];
        self.check_status(self.send("PUT", self.manifest_url(version)?, &headers, make_payload)?)?;
        Ok(())
    }
}
