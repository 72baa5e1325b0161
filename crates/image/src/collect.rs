//! Removes what no name, sandbox, snapshot or remembered step has. Nothing counts users.

use std::collections::HashSet;
use std::path::Path;
use std::time::Duration;

use gabion_base::Time;
use gabion_policy::image::hex_of;
use gabion_store::{Base, Shelf, Store};

use crate::format::Image;
use crate::layer::chain;
use crate::names::{Named, Step, read, records_in};

/// How long things stay that nothing needs, and that may yet be of use.
#[derive(Clone, Copy)]
pub struct Sweep {
    /// Such as the layers of a pull that was cut short.
    pub loose: Duration,
    /// The steps and cache mounts of builds, since their last use.
    pub cached: Duration,
}

fn is_older(path: &Path, age: Duration) -> bool {
    rustix::fs::lstat(path).is_ok_and(|stat| Time::now().since(Time::modified(&stat)) >= age)
}

/// `bases` are those of all sandboxes and snapshots, or `None` when in doubt. Says how many layers have gone.
pub fn collect(store: &Store, sweep: Sweep, bases: impl FnOnce() -> Option<Vec<Base>>) -> usize {
    let Some(lock) = store.has_had_images().then(|| store.exclude_leases()).flatten() else { return 0 };
    let discard = |shelf: Shelf, is_unwanted: &dyn Fn(&str, &Path) -> bool| {
        let shelf = store.shelf(shelf);
        let names =
            gabion_store::names_in(&shelf).into_iter().filter(|name| is_unwanted(name, &shelf.join(name)));
        names.filter_map(|name| store.discard(&shelf.join(name)).ok()).collect::<Vec<_>>()
    };
    let mut discarded = discard(Shelf::Drafts, &|_, _| true);
    for shelf in [Shelf::Steps, Shelf::Caches] {
        discarded.extend(discard(shelf, &|_, path| is_older(path, sweep.cached)));
    }
    let mut layers = 0;
    if let Some(kept) = bases().and_then(|bases| in_use(store, &bases)) {
        discarded
            .extend(discard(Shelf::Blobs, &|name, path| !kept.contains(name) && is_older(path, sweep.loose)));
        // A named image keeps its layers under every map of ids.
        let is_kept = |name: &str| {
            kept.contains(name) || name.split('-').next().is_some_and(|chain| kept.contains(chain))
        };
        let unpacked = discard(Shelf::Unpacked, &|name, _| !is_kept(name));
        layers = unpacked.len();
        discarded.extend(unpacked);
    }
    drop(lock);
    discarded.into_iter().for_each(|item| _ = item.delete());
    layers
}

fn in_use(store: &Store, bases: &[Base]) -> Option<HashSet<String>> {
    let blob = |digest: &str| std::fs::read(store.shelf(Shelf::Blobs).join(hex_of(digest)?)).ok();
    let image = |manifest: &str| {
        let fetch = |wanted: &crate::format::Descriptor, _| {
            blob(&wanted.digest).ok_or(gabion_base::Error::new("it is gone"))
        };
        Image::read(blob(manifest)?, &fetch).ok().map(|(image, _)| image)
    };
    let (mut kept, mut images, mut layers) = (HashSet::new(), Vec::new(), Vec::new());
    for path in records_in(&store.shelf(Shelf::Names)).ok()? {
        let named = image(&read::<Named>(&path).ok()??.manifest)?;
        kept.extend(chain(&named.layers));
        images.push(named);
    }
    for base in bases {
        kept.extend(base.layers.iter().cloned());
        images.extend(base.manifest.as_deref().and_then(image));
    }
    for path in records_in(&store.shelf(Shelf::Steps)).ok()? {
        layers.extend(read::<Step>(&path).ok().flatten().and_then(|step| step.layer));
    }
    let documents = images.iter().flat_map(|image| [&image.manifest, &image.configured_by]);
    let packed = images.iter().flat_map(|image| &image.layers).chain(&layers).map(|layer| &layer.packed);
    kept.extend(documents.chain(packed).filter_map(|blob| Some(hex_of(&blob.digest)?.to_owned())));
    Some(kept)
}
