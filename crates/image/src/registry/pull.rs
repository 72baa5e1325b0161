//! Fetches an image, and unpacks each layer while the next ones come.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use gabion_base::ids::IdMap;
use gabion_base::{Context, Error, Result, text};
use gabion_policy::image::{Mirror, Reference, Version};

use super::{Remote, Routes, nothing};
use crate::blobs::{Metered, mismatch};
use crate::format::{ACCEPTED, Descriptor, LARGEST_DOCUMENT, digest_of};
use crate::{Image, Images, Layer};

pub(super) const AT_ONCE: usize = 4;
const RETRY_PAUSE: Duration = Duration::from_millis(500);

/// Those of the settings, those of Docker's daemon, and then the registry itself.
fn places(routes: &Routes<'_>, name: &Reference) -> Vec<Mirror> {
    let daemon: serde_json::Value =
        serde_json::from_slice(&std::fs::read("/etc/docker/daemon.json").unwrap_or_default())
            .unwrap_or_default();
    let of_daemon = daemon["registry-mirrors"]
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(|url| Mirror::parse(url.as_str()?).ok());
    let mirrors = routes.mirrors.iter().cloned().chain(of_daemon).filter(|mirror| mirror.of == name.registry);
    mirrors.chain([itself(name)]).collect()
}

pub(super) fn itself(name: &Reference) -> Mirror {
    Mirror {
        of: name.registry.clone(),
        registry: name.registry.clone(),
        prefix: String::new(),
        is_plain: false,
    }
}

impl Remote {
    fn manifest(&self, version: &str) -> Result<Vec<u8>> {
        let reply = self.call(
            "GET",
            self.url(&format!("manifests/{version}"))?,
            &[("accept", ACCEPTED.to_owned())],
            nothing,
        )?;
        if reply.status == 404 {
            return Err(self.not_found(version));
        }
        self.expect(reply)?.whole(LARGEST_DOCUMENT).cannot("read its manifest")
    }

    fn not_found(&self, version: &str) -> Error {
        let Self { registry, repository, .. } = self;
        let listed = self.url("tags/list").and_then(|url| self.call("GET", url, &[], nothing)).ok();
        let listed = listed
            .and_then(|mut reply| {
                serde_json::from_slice::<serde_json::Value>(&reply.whole(LARGEST_DOCUMENT).ok()?).ok()
            })
            .unwrap_or_default();
        let tags: Vec<&str> =
            listed["tags"].as_array().into_iter().flatten().filter_map(|tag| tag.as_str()).collect();
        let fix = match gabion_policy::nearest(version, tags.iter().copied()) {
            Some(meant) => format!("did you mean {meant}?"),
            None if tags.is_empty() => "check the image's name".to_owned(),
            None => format!("its tags include {}", tags[tags.len().saturating_sub(8)..].join(", ")),
        };
        let kind = if version.starts_with("sha256:") { "manifest" } else { "tag" };
        Error::new(format!("the {kind} {version} of {repository} was not found at {registry}"))
            .fix(text::escape(fix))
    }

    pub(super) fn blob(&self, blob: &Descriptor) -> Result<gabion_net::client::Reply> {
        self.expect(self.call("GET", self.url(&format!("blobs/{}", blob.digest))?, &[], nothing)?)
    }
}

impl Images<'_> {
    /// With its digest at the registry. It is not named yet.
    pub fn pull(&self, name: &Reference, routes: &Routes<'_>, map: IdMap) -> Result<(Image, String)> {
        let from = |place: &Mirror| {
            self.pull_from(&Remote::connect(routes, place, &name.repository, "pull")?, name, map)
        };
        for mirror in places(routes, name).split_last().into_iter().flat_map(|(_, mirrors)| mirrors) {
            match from(mirror) {
                Err(error) => {
                    self.progress.note(&format!("passing over the mirror {}: {error}", mirror.registry))
                }
                pulled => return pulled,
            }
        }
        from(&itself(name))
    }

    fn pull_from(&self, remote: &Remote, name: &Reference, map: IdMap) -> Result<(Image, String)> {
        let top = remote.manifest(name.version.as_str())?;
        let digest = digest_of(&top);
        if matches!(&name.version, Version::Digest(wanted) if *wanted != digest) {
            return Err(mismatch(&Descriptor {
                digest: name.version.as_str().to_owned(),
                ..Descriptor::default()
            }));
        }
        let (image, documents) = Image::read(top, &|wanted, is_manifest| match self.document(wanted) {
            Ok(known) => Ok(known),
            Err(_) if is_manifest => remote.manifest(&wanted.digest),
            Err(_) => remote.blob(wanted)?.whole(LARGEST_DOCUMENT).cannot("read its configuration"),
        })?;
        let fetch = |Layer { packed, .. }: &Layer| {
            let meter = || self.progress.meter(&format!("pulling {}", packed.short()), packed.size);
            self.fetch_blob(packed, || Ok(Metered(remote.blob(packed)?, meter())))
        };
        // A connection that breaks gets a second try.
        let insist = |layer: &Layer| {
            fetch(layer).or_else(|_| {
                std::thread::sleep(RETRY_PAUSE);
                fetch(layer)
            })
        };
        let next = AtomicUsize::new(0);
        std::thread::scope(|scope| {
            // Their failures show when the layer is asked for again.
            let work = || {
                std::iter::from_fn(|| image.layers.get(next.fetch_add(1, Ordering::Relaxed)))
                    .for_each(|layer| drop(fetch(layer)))
            };
            (0..AT_ONCE.min(image.layers.len()))
                .for_each(|_| drop(std::thread::Builder::new().spawn_scoped(scope, work)));
            let unpacked = self
                .unpack(&image.layers, map, insist)
                .and_then(|_| image.layers.iter().try_for_each(insist));
            next.store(image.layers.len(), Ordering::Relaxed);
            unpacked
        })?;
        self.keep_documents(documents).map(|()| (image, digest))
    }
}
