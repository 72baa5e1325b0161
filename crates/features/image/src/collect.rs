//! Garbage collection: removes the blobs and unpacked layers that no name, sandbox, snapshot or cached step uses.
//!
//! There are no reference counts. What is in use is found by reading all of the records, under a lock.

use std::collections::HashSet;
use std::path::Path;
use std::time::Duration;

use gabion_base::{Error, Time};
use gabion_policy::image::hex_of;
use gabion_store::{ImageDirectory, SandboxImage, Store};

use crate::format::{Descriptor, Image};
use crate::layer::chain;
use crate::names::{NameRecord, StepRecord, read_record, record_paths};

/// How long to keep things that nothing needs, but that may yet be of use.
#[derive(Clone, Copy)]
pub struct Retention {
    /// For blobs that nothing points to, such as the layers of a pull that was cut short.
    pub loose: Duration,
    /// For the cached steps and the cache mounts of builds, since their last use.
    pub cached: Duration,
}

/// Removes what is not in use, and returns how many unpacked layers it removed. It does nothing while anyone has the
/// images open.
///
/// `bases` returns the images of all sandboxes and snapshots. If it is in doubt it returns `None`, and all blobs and
/// layers stay.
pub fn collect(
    store: &Store,
    retention: Retention,
    bases: impl FnOnce() -> Option<Vec<SandboxImage>>,
) -> usize {
    if !store.has_had_images() {
        return 0;
    }
    let Some(lock) = store.exclude_leases() else { return 0 };

    // This only moves things to the trash. They are deleted once the lock is released, since that is slow.
    let discard = |shelf: ImageDirectory, is_unwanted: &dyn Fn(&str, &Path) -> bool| {
        let directory = store.image_directory(shelf);
        let mut discarded = Vec::new();
        for name in gabion_store::names_in(&directory) {
            let path = directory.join(&name);
            if is_unwanted(&name, &path)
                && let Ok(item) = store.discard(&path)
            {
                discarded.push(item);
            }
        }
        discarded
    };
    let mut trash = discard(ImageDirectory::Drafts, &|_, _| true);
    for shelf in [ImageDirectory::Steps, ImageDirectory::Caches] {
        trash.extend(discard(shelf, &|_, path| is_older_than(path, retention.cached)));
    }
    let mut removed_layers = 0;
    if let Some(bases) = bases()
        && let Some(in_use) = names_in_use(store, &bases)
    {
        let is_unused_blob =
            |name: &str, path: &Path| !in_use.contains(name) && is_older_than(path, retention.loose);
        trash.extend(discard(ImageDirectory::Blobs, &is_unused_blob));
        // An unpacked layer is called `CHAIN-MAP`, and a named image keeps its layers under every map of ids.
        let is_layer_in_use = |name: &str| {
            in_use.contains(name) || name.split('-').next().is_some_and(|chain| in_use.contains(chain))
        };
        let layers = discard(ImageDirectory::Unpacked, &|name, _| !is_layer_in_use(name));
        removed_layers = layers.len();
        trash.extend(layers);
    }
    drop(lock);

    for item in trash {
        let _ = item.delete();
    }
    removed_layers
}

fn is_older_than(path: &Path, age: Duration) -> bool {
    rustix::fs::lstat(path).is_ok_and(|stat| Time::now().since(Time::modified(&stat)) >= age)
}

/// Returns the names of the blobs, the unpacked layers and the chains that are in use. Returns `None` if a named image
/// cannot be read, since what it uses is then unknown.
fn names_in_use(store: &Store, bases: &[SandboxImage]) -> Option<HashSet<String>> {
    let mut in_use = HashSet::new();
    let mut images = Vec::new();
    for path in record_paths(&store.image_directory(ImageDirectory::Names)).ok()? {
        let record: NameRecord = read_record(&path).ok()??;
        let image = read_image(store, &record.manifest)?;
        in_use.extend(chain(&image.layers));
        images.push(image);
    }
    for base in bases {
        in_use.extend(base.layers.iter().cloned());
        if let Some(manifest) = &base.manifest
            && let Some(image) = read_image(store, manifest)
        {
            images.push(image);
        }
    }

    let mut blobs = Vec::new();
    for image in images {
        blobs.extend([image.manifest, image.config_descriptor]);
        blobs.extend(image.layers.into_iter().map(|layer| layer.packed));
    }
    for path in record_paths(&store.image_directory(ImageDirectory::Steps)).ok()? {
        if let Ok(Some(StepRecord { layer: Some(layer), .. })) = read_record(&path) {
            blobs.push(layer.packed);
        }
    }
    in_use.extend(blobs.iter().filter_map(|blob| hex_of(&blob.digest)).map(str::to_owned));
    Some(in_use)
}

/// Reads an image without [`crate::Images`], whose lease cannot be had during a collection.
fn read_image(store: &Store, manifest: &str) -> Option<Image> {
    let read_blob =
        |digest: &str| std::fs::read(store.image_directory(ImageDirectory::Blobs).join(hex_of(digest)?)).ok();
    let fetch = |blob: &Descriptor, _| read_blob(&blob.digest).ok_or(Error::new("it is gone"));
    let (image, _) = Image::read(read_blob(manifest)?, &fetch).ok()?;
    Some(image)
}
