//! Says where images are kept. A lease on the layers keeps their files from being removed too.

use std::fs::DirBuilder;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::PathBuf;

use gabion_base::ids::{IdMap, Ids};
use gabion_base::{Context, Result, tree};
use serde::{Deserialize, Serialize};

use crate::{RootFilesystem, Stack, Store};

/// A subdirectory of `images` in the state directory.
#[derive(Clone, Copy)]
pub enum ImageDirectory {
    /// Manifests, configurations and packed layers, by digest.
    Blobs,
    /// The manifest that each image's name stands for.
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

/// The name of each [`ImageDirectory`], in the order of the variants.
const DIRECTORY_NAMES: [&str; 6] = ["blobs", "names", "unpacked", "steps", "caches", "drafts"];

/// The image that a sandbox runs in.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SandboxImage {
    pub name: String,
    /// The digest of its manifest. A step of a build has none.
    pub manifest: Option<String>,
    /// Its layers in [`ImageDirectory::Unpacked`], topmost first.
    pub layers: Vec<String>,
    pub map: IdMap,
    /// The ids that own the project inside the sandbox.
    pub owner: Ids,
    /// The user to run as: `USER[:GROUP]`, or empty for root.
    pub user: String,
    /// Its variables, each as `NAME=VALUE`.
    pub environment: Vec<String>,
    /// Its working directory.
    pub directory: Option<PathBuf>,
    /// Its volumes. These directories are only made where the image lacks them.
    pub volumes: Vec<PathBuf>,
    /// Its `/usr` lies over the host's.
    #[serde(default)]
    pub has_host_tools: bool,
}

impl Store {
    pub fn image_directory(&self, directory: ImageDirectory) -> PathBuf {
        self.root.join("images").join(DIRECTORY_NAMES[directory as usize])
    }

    /// Whether images were ever kept here. If so, some files in the state directory may belong to subordinate ids.
    pub fn has_had_images(&self) -> bool {
        self.root.join("images").exists()
    }

    pub fn make_image_directories(&self) -> Result<()> {
        for path in DIRECTORY_NAMES.map(|name| self.root.join("images").join(name)) {
            DirBuilder::new().recursive(true).mode(0o700).create(&path).cannot_on("make", path)?;
        }
        // A guest that root has started looks its layers up in there. The directory above keeps all others out.
        let path = self.image_directory(ImageDirectory::Unpacked);
        std::fs::set_permissions(&path, PermissionsExt::from_mode(0o711)).cannot_on("open up", path)
    }

    /// Opens a sandbox's `layers` over the `unpacked` layers of its image, as one root filesystem.
    pub fn rooted(&self, layers: &[String], unpacked: &[String]) -> Result<RootFilesystem> {
        let mut directories = Vec::new();
        for id in layers {
            directories.push(self.open_layer(id)?);
        }
        for id in unpacked {
            let path = self.image_directory(ImageDirectory::Unpacked).join(id);
            directories.push(tree::open_root(&path).cannot_on("read", &path)?);
        }
        Ok(RootFilesystem::new(Stack::new(directories)))
    }
}
