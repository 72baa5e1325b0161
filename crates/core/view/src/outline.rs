//! The paths of a view without their contents. That is enough to say afterwards whether a sandbox had a path of the host.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use gabion_base::raw;
use gabion_policy::Access;
use gabion_policy::paths::{self, below, is_within};
use gabion_store::StoredPath;
use serde::{Deserialize, Serialize};

use crate::system::package_files;
use crate::{HideReason, Mask, Role, View};

/// An outline has to fit in one message, so it lists only this many bytes of hidden paths. The others count as shown.
const MAX_HIDDEN_BYTES: usize = 1 << 20;

/// Which paths of the host a sandbox has.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Outline {
    /// The home directory on the host, with its links resolved.
    #[serde(with = "raw")]
    pub home: PathBuf,
    /// The project's directory on the host.
    #[serde(with = "raw")]
    pub project: PathBuf,
    #[serde(with = "raw")]
    pub project_inside: PathBuf,
    pub has_image: bool,
    pub shares: Vec<SharedPath>,
    /// The files and links that exist only inside.
    generated: BTreeSet<StoredPath>,
    hidden: BTreeMap<StoredPath, HideReason>,
}

/// What an outline has of a [`crate::Share`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SharedPath {
    #[serde(with = "raw")]
    pub source: PathBuf,
    #[serde(with = "raw")]
    pub target: PathBuf,
    /// Whether the user has mounted the path, and did so read-only.
    pub is_read_only_mount: bool,
}

/// What a sandbox has at a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Visibility {
    /// The path is in a share, or is generated.
    Shown,
    Hidden(HideReason),
    Unshared,
}

impl View {
    /// Gives up all of the view but its outline. `private` has the directories of Gabion's own state and settings.
    pub fn into_outline(self, project: &Path, private: &[PathBuf]) -> Outline {
        let project_inside = self.place(project);
        let mut hidden = BTreeMap::new();
        let mut hidden_bytes = 0;
        for (path, mask) in self.masks {
            if let Mask::Hidden(reason) = mask
                && hidden_bytes < MAX_HIDDEN_BYTES
            {
                hidden_bytes += path.as_os_str().len();
                hidden.insert(StoredPath(path), reason);
            }
        }
        hidden.extend(private.iter().map(|path| (StoredPath(path.clone()), HideReason::Private)));
        let shares = self.shares.into_iter().map(|share| SharedPath {
            is_read_only_mount: share.role == Role::Mount && share.access == Access::ReadOnly,
            source: share.source,
            target: share.target,
        });
        let generated =
            self.files.into_keys().chain(self.symlinks.into_keys()).chain(self.fixed_links.into_keys());
        Outline {
            home: self.home,
            project: project.to_owned(),
            project_inside,
            has_image: self.image.is_some(),
            shares: shares.collect(),
            generated: generated.map(StoredPath).collect(),
            hidden,
        }
    }
}

impl Outline {
    /// Returns the path of the host that a program inside means by the normalized path `inside`. In an image, a path
    /// outside the project and the host's home is the image's own affair.
    pub fn path_on_host(&self, inside: &Path) -> Option<PathBuf> {
        if let Some(rest) = below(inside, &self.project_inside) {
            return Some(paths::join(&self.project, rest));
        }
        if self.has_image && !is_within(inside, &self.home) { None } else { Some(inside.to_owned()) }
    }

    /// Returns the innermost share whose target contains `path`.
    pub fn share_showing(&self, path: &Path) -> Option<&SharedPath> {
        let containing = self.shares.iter().filter(|share| is_within(path, &share.target));
        containing.max_by_key(|share| share.target.as_os_str().len())
    }

    /// Says what the sandbox has at a normalized path of the host. No link is followed.
    pub fn visibility(&self, path: &Path) -> Visibility {
        let share = self.share_showing(path);
        // What the user shared by name is visible even if it lies in something hidden.
        let below_share =
            path.ancestors().take_while(|ancestor| share.is_none_or(|share| share.target != *ancestor));
        if let Some(reason) = below_share.filter_map(|ancestor| self.hidden.get(ancestor)).last() {
            return Visibility::Hidden(*reason);
        }
        if share.is_some() || self.generated.contains(path) || self.has_package_file(path) {
            Visibility::Shown
        } else {
            Visibility::Unshared
        }
    }

    /// Whether the sandbox's copy of what packages installed has `path`.
    fn has_package_file(&self, path: &Path) -> bool {
        let copy = self.shares.iter().find(|share| share.target == Path::new(package_files::MOUNT_POINT));
        copy.is_some_and(|copy| package_files::has(&copy.source, path))
    }

    /// Whether `path` itself is hidden, and not only a directory above it.
    pub fn hides_by_name(&self, path: &Path) -> bool {
        self.hidden.contains_key(path)
    }

    /// Whether the sandbox has a directory at `path` only because something below it is shared or generated.
    pub fn has_something_below(&self, path: &Path) -> bool {
        self.shares.iter().any(|share| is_within(&share.target, path))
            || self.generated.iter().any(|generated| is_within(&generated.0, path))
    }
}
