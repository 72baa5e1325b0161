//! An image's layers in their two forms: packed, as tar archives, and unpacked, as directories that an overlay can
//! mount. This file keeps the unpacked layers in the state directory.

mod archive;
mod attributes;
mod exact;
mod pack;
mod sparse;
mod stream;
mod unpack;

use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use gabion_base::ids::IdMap;
use gabion_base::{Context, Error, Result, digest, tree};
use gabion_store::{ImageDirectory, RootFilesystem, Stack};

pub use archive::{Archive, Kind, Member};
pub use pack::Packer;
pub use stream::decompressed;

use crate::blobs::MeteredReader;
use crate::{Draft, Images, Layer};

/// Layers of at most this size, when packed, are merged with their small neighbours.
const MAX_SMALL_LAYER_SIZE: u64 = 256 * 1024;
const CHAIN_ID_LENGTH: usize = 40;

/// Returns an id for each layer, lowest first, which stands for that layer and all below it. What a layer unpacks to
/// depends on those too.
pub fn chain(layers: &[Layer]) -> Vec<String> {
    let mut ids = Vec::new();
    let mut digest_so_far = String::new();
    for layer in layers {
        digest_so_far = digest(format!("{digest_so_far} {}", layer.diff_id).as_bytes());
        ids.push(digest_so_far[..CHAIN_ID_LENGTH].to_owned());
    }
    ids
}

/// A layer that has been unpacked, and has yet to be renamed into place.
struct UnpackedDraft<'a> {
    draft: Draft,
    name: &'a str,
}

impl Images<'_> {
    /// Unpacks those of the layers that are not unpacked yet, and returns the names of all of their directories,
    /// topmost first. It calls `fetch` before it reads a layer's blob.
    pub fn unpack(
        &self,
        layers: &[Layer],
        map: IdMap,
        fetch: impl Fn(&Layer) -> Result<()>,
    ) -> Result<Vec<String>> {
        let directory = self.store.image_directory(ImageDirectory::Unpacked);
        let mut names: Vec<String> = chain(layers).iter().map(|id| format!("{id}-{}", map.key())).collect();
        if names.iter().any(|name| !directory.join(name).exists()) {
            // Images that share any unpacked layer also share their lowest.
            let _lock = self.lock(&names[0])?;
            let mut drafts = Vec::new();
            let outcome = self.unpack_missing(layers, &names, map, fetch, &mut drafts);
            // The layers that were finished are kept, even if a later one failed.
            commit_drafts(&drafts, &directory)?;
            outcome?;
        }
        names.reverse();
        Ok(names)
    }

    /// Unpacks each layer that is missing, and adds it to `drafts`.
    fn unpack_missing<'a>(
        &self,
        layers: &[Layer],
        names: &'a [String],
        map: IdMap,
        fetch: impl Fn(&Layer) -> Result<()>,
        drafts: &mut Vec<UnpackedDraft<'a>>,
    ) -> Result<()> {
        let mut below = Vec::new();
        for (name, layer) in names.iter().zip(layers) {
            let mut path = self.store.image_directory(ImageDirectory::Unpacked).join(name);
            if !path.exists() {
                fetch(layer)?;
                let draft = self.unpack_to_draft(layer, name, &below, map)?;
                path = draft.0.clone();
                drafts.push(UnpackedDraft { draft, name });
            }
            below.push(tree::open_root(&path).cannot_on("read", &path)?);
        }
        Ok(())
    }

    /// Unpacks one layer over the unpacked layers `below` it, which come lowest first.
    fn unpack_to_draft(&self, layer: &Layer, name: &str, below: &[OwnedFd], map: IdMap) -> Result<Draft> {
        let path = self.store.image_directory(ImageDirectory::Drafts).join(name);
        // This removes any draft of the same layer that a killed process has left.
        drop(Draft(path.clone()));
        let draft = Draft(path.clone());
        let topmost_first: io::Result<Vec<_>> = below.iter().rev().map(OwnedFd::try_clone).collect();
        let lower = RootFilesystem::new(Stack::new(topmost_first.cannot("open a layer")?));
        std::fs::create_dir(&path).cannot_on("make", &path)?;
        let root = tree::open_root(&path).map_err(io::Error::from).cannot_on("make", &path)?;
        self.unpack_and_verify(layer, &root, &lower, map)
            .map_err(|error| error.at(format!("layer {}", layer.packed.short())))?;
        Ok(draft)
    }

    fn unpack_and_verify(
        &self,
        layer: &Layer,
        root: &OwnedFd,
        lower: &RootFilesystem,
        map: IdMap,
    ) -> Result<()> {
        let meter = self.progress.meter(&format!("unpacking {}", layer.packed.short()), layer.packed.size);
        let packed = MeteredReader { inner: self.open_blob(&layer.packed)?, meter };
        let diff_id = self.unpack_archive(packed, root, lower, map)?;
        if diff_id != layer.diff_id {
            return Err(Error::new("its content has another digest than the image's configuration says")
                .fix("build or push the image again"));
        }
        Ok(())
    }

    /// Unpacks an archive into the empty directory `root`, as a layer over `lower`. Returns the digest of the plain
    /// archive.
    pub fn unpack_archive(
        &self,
        packed: impl Read + Send,
        root: &OwnedFd,
        lower: &RootFilesystem,
        map: IdMap,
    ) -> Result<String> {
        stream::decompress_in_thread(packed, self.layer_limit, |plain| {
            unpack::unpack(&mut Archive::new(plain, self.layer_limit), root.as_fd(), lower, map)
        })
    }

    /// Replaces each run of small layers with one copy of them all, since each layer of an overlay adds to every start
    /// and every look-up. It takes the names that [`Self::unpack`] returned, and returns those to mount instead.
    pub fn merge_small_layers(&self, layers: &[Layer], names: Vec<String>) -> Result<Vec<String>> {
        let is_small = |layer: &Layer| layer.packed.size <= MAX_SMALL_LAYER_SIZE;
        let topmost_first: Vec<(String, &Layer)> = names.into_iter().zip(layers.iter().rev()).collect();
        let mut merged = Vec::new();
        for run in topmost_first.chunk_by(|(_, upper), (_, lower)| is_small(upper) && is_small(lower)) {
            let names: Vec<&str> = run.iter().map(|(name, _)| name.as_str()).collect();
            merged.push(self.merge_run(&names)?);
        }
        Ok(merged)
    }

    /// Returns the name of one layer with the content of these, which come topmost first. It makes that if need be.
    fn merge_run(&self, names: &[&str]) -> Result<String> {
        if let [only] = names {
            return Ok((*only).to_owned());
        }
        let directory = self.store.image_directory(ImageDirectory::Unpacked);
        let merged_name = format!("{}-{}", names[0], names.len());
        let merged = directory.join(&merged_name);
        if !merged.exists() {
            let _lock = self.lock(&merged_name)?;
            // Whoever held the lock may have made it.
            if !merged.exists() {
                let draft = self.draft()?;
                copy_layers(&directory, names, &draft.0, &merged).cannot_on("write in", &directory)?;
            }
        }
        Ok(merged_name)
    }
}

/// Renames the drafts into `directory`. They reach the disk first, since a layer that is there counts as whole.
fn commit_drafts(drafts: &[UnpackedDraft<'_>], directory: &Path) -> Result<()> {
    if drafts.is_empty() {
        return Ok(());
    }
    tree::open_root(directory).and_then(rustix::fs::syncfs).cannot_on("sync", directory)?;
    for UnpackedDraft { draft, name } in drafts {
        std::fs::rename(&draft.0, directory.join(name)).cannot_on("write in", directory)?;
    }
    Ok(())
}

/// Copies the layers with these names in `directory` into `draft`, syncs that, and renames it to `destination`.
fn copy_layers(directory: &Path, names: &[&str], draft: &Path, destination: &Path) -> io::Result<()> {
    let mut layers = Vec::new();
    for name in names {
        layers.push(tree::open_root(&directory.join(name))?);
    }
    let stack = Stack::new(layers);
    let root = tree::open_root(draft)?;
    gabion_store::copy_stack(&stack, root.as_fd())?;
    rustix::fs::syncfs(root)?;
    std::fs::rename(draft, destination)
}
