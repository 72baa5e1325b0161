//! Layers: tar archives, and the directories that an overlay takes.

mod archive;
mod attributes;
mod exact;
mod pack;
mod stream;
mod unpack;

use std::io::Read;
use std::os::fd::{AsFd, OwnedFd};

use gabion_base::ids::IdMap;
use gabion_base::{Context, Error, Result, digest, tree};
use gabion_policy::units::show_size;
use gabion_store::{Rooted, Shelf, Stack};

pub use archive::{Archive, Kind, Member};
pub use pack::Packer;
pub use stream::decompressed;

use crate::blobs::Metered;
use crate::{Draft, Images, Layer};

/// Packed.
const SMALL: u64 = 256 * 1024;

pub(crate) fn too_large(limit: u64) -> Error {
    Error::new(format!("a layer expands to over {}", show_size(limit)))
        .fix("if you trust it, raise --layer-limit")
}

/// What a layer unpacks to depends on all below it, so each has a name that stands for those too.
pub fn chain(layers: &[Layer]) -> Vec<String> {
    let link = |below: &mut String, layer: &Layer| {
        *below = digest(format!("{below} {}", layer.diff_id).as_bytes());
        Some(below[..40].to_owned())
    };
    layers.iter().scan(String::new(), link).collect()
}

impl Images<'_> {
    /// Returns their names on the shelf, topmost first. `fetch` is asked for each that has to be unpacked.
    pub fn unpack(
        &self,
        layers: &[Layer],
        map: IdMap,
        fetch: impl Fn(&Layer) -> Result<()>,
    ) -> Result<Vec<String>> {
        let (shelf, drafts) = (self.store.shelf(Shelf::Unpacked), self.store.shelf(Shelf::Drafts));
        let names: Vec<String> = chain(layers).iter().map(|chain| format!("{chain}-{}", map.key())).collect();
        if let Some(lowest) = names.first().filter(|_| !names.iter().all(|name| shelf.join(name).exists())) {
            let (_turn, mut below, mut made) = (self.lock(lowest)?, Vec::<OwnedFd>::new(), Vec::new());
            let unpacked = names.iter().zip(layers).try_for_each(|(name, layer)| {
                let mut path = shelf.join(name);
                if !path.exists() {
                    fetch(layer)?;
                    path = drafts.join(name);
                    // One that a kill has left goes first.
                    drop(Draft(path.clone()));
                    let (draft, lower) = (Draft(path.clone()), below.iter().rev().map(OwnedFd::try_clone));
                    let lower = Rooted::new(Stack::new(
                        lower.collect::<std::io::Result<Vec<_>>>().cannot("open a layer")?,
                    ));
                    let root = std::fs::create_dir(&path)
                        .and_then(|()| Ok(tree::open_root(&path)?))
                        .cannot_on("make", &path)?;
                    self.unpack_layer(layer, &root, &lower, map)
                        .map_err(|error| error.at(format!("layer {}", layer.packed.short())))?;
                    made.push((draft, name));
                }
                tree::open_root(&path).map(|layer| below.push(layer)).cannot_on("read", &path)
            });
            // They reach the disk before their names say that they are whole.
            if !made.is_empty() {
                tree::open_root(&shelf).and_then(rustix::fs::syncfs).cannot_on("sync", &shelf)?;
            }
            made.iter()
                .try_for_each(|(draft, name)| std::fs::rename(&draft.0, shelf.join(name)))
                .cannot_on("write in", &shelf)?;
            unpacked?;
        }
        Ok(names.into_iter().rev().collect())
    }

    /// Each layer of an overlay adds to every start and look-up, so a row of small ones is copied into one. `names` are
    /// those of [`Self::unpack`].
    pub fn thinned(&self, layers: &[Layer], names: Vec<String>) -> Result<Vec<String>> {
        let shelf = self.store.shelf(Shelf::Unpacked);
        let sized: Vec<_> =
            names.into_iter().zip(layers.iter().rev().map(|layer| layer.packed.size <= SMALL)).collect();
        let join = |row: &[(String, bool)]| {
            let name = if row.len() == 1 { row[0].0.clone() } else { format!("{}-{}", row[0].0, row.len()) };
            let turn =
                (row.len() > 1 && !shelf.join(&name).exists()).then(|| self.lock(&name)).transpose()?;
            if turn.is_some() && !shelf.join(&name).exists() {
                let draft = self.draft()?;
                let copy = || {
                    let open = row.iter().map(|(name, _)| tree::open_root(&shelf.join(name)));
                    let (stack, root) = (
                        Stack::new(open.collect::<rustix::io::Result<Vec<_>>>()?),
                        tree::open_root(&draft.0)?,
                    );
                    gabion_store::copy_stack(&stack, root.as_fd())?;
                    rustix::fs::syncfs(root)?;
                    std::fs::rename(&draft.0, shelf.join(&name))
                };
                copy().cannot_on("write in", &shelf)?;
            }
            Ok(name)
        };
        sized.chunk_by(|upper, lower| upper.1 && lower.1).map(join).collect()
    }

    fn unpack_layer(&self, layer: &Layer, root: &OwnedFd, lower: &Rooted, map: IdMap) -> Result<()> {
        let meter = self.progress.meter(&format!("unpacking {}", layer.packed.short()), layer.packed.size);
        if self.unpack_archive(Metered(self.open_blob(&layer.packed)?, meter), root, lower, map)?
            != layer.diff_id
        {
            return Err(Error::new("its content has another digest than the image's configuration says")
                .fix("build or push the image again"));
        }
        Ok(())
    }

    /// Fills the empty directory `root`, and returns the digest of the plain archive.
    pub fn unpack_archive(
        &self,
        packed: impl Read + Send,
        root: &OwnedFd,
        lower: &Rooted,
        map: IdMap,
    ) -> Result<String> {
        stream::alongside(packed, self.layer_limit, |plain| {
            unpack::unpack(&mut Archive::new(plain, self.layer_limit), root.as_fd(), lower, map)
        })
    }
}
