//! Where images are kept. A lease on the layers holds these in place too.

use std::fs::DirBuilder;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::PathBuf;

use gabion_base::ids::{IdMap, Ids};
use gabion_base::{Context, Result, tree};
use serde::{Deserialize, Serialize};

use crate::{Rooted, Stack, Store};

#[derive(Clone, Copy)]
pub enum Shelf {
    /// Manifests, configurations and packed layers, by digest.
    Blobs,
    Names,
    /// Layers as overlays take them.
    Unpacked,
    /// The layer that each step of a build came to.
    Steps,
    /// The directories of cache mounts.
    Caches,
    /// Work under way, and its locks.
    Drafts,
}

const SHELVES: [&str; 6] = ["blobs", "names", "unpacked", "steps", "caches", "drafts"];

/// The image that a sandbox runs in.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Base {
    pub name: String,
    /// A step of a build has none.
    pub manifest: Option<String>,
    /// On the shelf of unpacked layers, topmost first.
    pub layers: Vec<String>,
    pub map: IdMap,
    /// Whose the project is, inside.
    pub owner: Ids,
    /// `USER[:GROUP]`, or empty for root.
    pub user: String,
    /// `NAME=VALUE`
    pub environment: Vec<String>,
    pub directory: Option<PathBuf>,
    /// They are only made, where the image lacks them.
    pub volumes: Vec<PathBuf>,
    /// Its `/usr` lies over the host's.
    #[serde(default)]
    pub has_host_tools: bool,
}

impl Store {
    pub fn shelf(&self, shelf: Shelf) -> PathBuf {
        self.root.join("images").join(SHELVES[shelf as usize])
    }

    /// Then some files in here may belong to subordinate ids.
    pub fn has_had_images(&self) -> bool {
        self.root.join("images").exists()
    }

    pub fn make_shelves(&self) -> Result<()> {
        for path in SHELVES.map(|name| self.root.join("images").join(name)) {
            DirBuilder::new().recursive(true).mode(0o700).create(&path).cannot_on("make", path)?;
        }
        // A guest that root has started looks its layers up in there. The directory above keeps all others out.
        let path = self.shelf(Shelf::Unpacked);
        std::fs::set_permissions(&path, PermissionsExt::from_mode(0o711)).cannot_on("open up", path)
    }

    /// `own` are layers of a sandbox, and `unpacked` those of its image.
    pub fn rooted(&self, own: &[String], unpacked: &[String]) -> Result<Rooted> {
        let shelf = self.shelf(Shelf::Unpacked);
        let open = |id: &String| tree::open_root(&shelf.join(id)).cannot_on("read", shelf.join(id));
        let layers = own.iter().map(|id| self.open_layer(id)).chain(unpacked.iter().map(open));
        layers.collect::<Result<Vec<_>>>().map(|layers| Rooted::new(Stack::new(layers)))
    }
}
