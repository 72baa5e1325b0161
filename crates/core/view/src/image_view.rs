//! Describes the image that a sandbox runs in, and translates between its paths and the view's.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use gabion_base::accounts::Account;
use gabion_policy::paths::{self, below, is_within};
use gabion_store::{RootFilesystem, SandboxImage};

/// Where the project is in an image.
pub const WORKSPACE: &str = "/workspace";

/// The image that a sandbox runs in, and what Gabion lays over it. Its paths are those inside the sandbox.
pub struct ImageView {
    pub base: SandboxImage,
    /// Reads the image's own layers.
    pub root: RootFilesystem,
    /// The account that commands run as.
    pub account: Account,
    pub home: PathBuf,
    /// Of the mappings that contain a path, the first one counts.
    pub(crate) mappings: Vec<PathMapping>,
    /// Generated files, each with its mode and content. They take the place of the image's own.
    pub files: BTreeMap<PathBuf, (u32, Vec<u8>)>,
    /// Generated links, with their targets.
    pub symlinks: BTreeMap<PathBuf, PathBuf>,
    /// The directories to create if the image lacks them.
    pub required_directories: Vec<PathBuf>,
    /// The directory in which commands start.
    pub directory: PathBuf,
    /// Whether the user's variables or tools' settings name any CAs.
    pub(crate) host_names_certificates: bool,
}

/// Says where a directory of the view is in the image.
pub(crate) struct PathMapping {
    pub in_view: PathBuf,
    pub inside: PathBuf,
}

impl ImageView {
    /// Translates a path of the view into the path that the sandbox uses.
    pub fn path_inside(&self, path: &Path) -> PathBuf {
        for mapping in &self.mappings {
            if let Some(rest) = below(path, &mapping.in_view) {
                return paths::join(&mapping.inside, rest);
            }
        }
        path.to_owned()
    }

    /// Translates a path below [`WORKSPACE`], which the user gave as it is inside, into the view's. Others stay as they are.
    pub(crate) fn path_in_view(&self, path: &Path) -> PathBuf {
        let workspace = Path::new(WORKSPACE);
        let project = match self.mappings.iter().find(|mapping| mapping.inside == workspace) {
            Some(mapping) => Some(&mapping.in_view),
            None => self.symlinks.get(workspace),
        };
        if let Some(project) = project
            && let Some(rest) = below(path, workspace)
        {
            return paths::join(project, rest);
        }
        path.to_owned()
    }

    /// Links the path of the host's home to the image's home, if that path is free. Settings, links and the user's own
    /// shell may hand in paths of the host.
    pub(crate) fn link_host_home(&mut self, host_home: &Path) {
        let is_in_use = self.mappings.iter().any(|mapping| is_within(&mapping.inside, host_home));
        if !self.root.has(host_home) && !is_in_use && self.path_inside(host_home) == self.home {
            self.symlinks.insert(host_home.to_owned(), self.home.clone());
        }
    }

    pub(crate) fn add_mapping(&mut self, in_view: &Path, inside: &Path) {
        self.mappings.push(PathMapping { in_view: in_view.to_owned(), inside: inside.to_owned() });
    }
}
