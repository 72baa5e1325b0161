//! Sends an image: the blobs that the registry lacks, and then the manifest.

use std::sync::atomic::{AtomicUsize, Ordering};

use gabion_base::{Context, Error, Result};
use gabion_net::client::Payload;
use gabion_policy::image::Reference;

use super::pull::{AT_ONCE, itself};
use super::{Remote, Routes, nothing};
use crate::format::Descriptor;
use crate::{Image, Images};

impl Images<'_> {
    pub fn push(&self, image: &Image, name: &Reference, routes: &Routes<'_>) -> Result<()> {
        let remote = Remote::connect(routes, &itself(name), &name.repository, "pull,push")?;
        // Alone, so that a refused login is tried once.
        self.push_blob(&remote, &image.configured_by)?;
        let next = AtomicUsize::new(0);
        let work = || {
            std::iter::from_fn(|| image.layers.get(next.fetch_add(1, Ordering::Relaxed)))
                .try_for_each(|layer| self.push_blob(&remote, &layer.packed))
        };
        std::thread::scope(|scope| {
            let threads: Vec<_> =
                (0..AT_ONCE).map(|_| std::thread::Builder::new().spawn_scoped(scope, work)).collect();
            threads.into_iter().try_for_each(|thread| {
                thread.cannot("start a thread")?.join().unwrap_or_else(|_| Err(Error::new("pushing failed")))
            })
        })?;
        let (url, kind) =
            (remote.url(&format!("manifests/{}", name.version.as_str()))?, image.manifest.media_type.clone());
        remote
            .expect(remote.call("PUT", url, &[("content-type", kind)], || {
                self.document(&image.manifest).map(Payload::Bytes)
            })?)
            .map(drop)
    }

    pub(super) fn push_blob(&self, remote: &Remote, blob: &Descriptor) -> Result<()> {
        remote.upload(blob, || {
            let meter = self.progress.meter(&format!("pushing {}", blob.short()), blob.size);
            Ok(Payload::File(self.open_blob(blob)?, blob.size, meter))
        })
    }
}

impl Remote {
    pub(super) fn has(&self, blob: &Descriptor) -> Result<bool> {
        Ok(self.call("HEAD", self.url(&format!("blobs/{}", blob.digest))?, &[], nothing)?.status == 200)
    }

    pub(super) fn upload(&self, blob: &Descriptor, payload: impl Fn() -> Result<Payload>) -> Result<()> {
        if self.has(blob)? {
            return Ok(());
        }
        let start = self.url("blobs/uploads/")?;
        let begun = self.expect(self.call("POST", start.clone(), &[], nothing)?)?;
        let nowhere = || Error::new(format!("{} named no place to upload to", self.registry));
        let mut url = start.join(begun.headers("location").next().ok_or_else(nowhere)?)?;
        url.target += &format!("{}digest={}", if url.target.contains('?') { '&' } else { '?' }, blob.digest);
        let kind = [("content-type", "application/octet-stream".to_owned())];
        self.expect(self.call("PUT", url, &kind, payload)?).map(drop)
    }
}
