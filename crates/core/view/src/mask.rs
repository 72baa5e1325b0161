//! A mask hides or replaces one path within a share.

use serde::{Deserialize, Serialize};

use crate::index_patch::IndexPatch;

/// Why a path is hidden.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum HideReason {
    /// Its name or content marks it as a secret.
    Secret,
    /// A `--hide` pattern matches it.
    Requested,
    /// It is a directory that could not be searched, so it may hold anything.
    Unsearched,
    /// It is Gabion's own state or settings.
    Private,
}

/// What the sandbox sees in place of a path of the host.
#[derive(Clone, Debug)]
pub enum Mask {
    Hidden(HideReason),
    /// The file is shown with this content, which usually is its own without the secrets.
    Scrubbed(Vec<u8>),
    /// The file is a git index, and is shown with the entries of masked files marked.
    GitIndex(IndexPatch),
    /// The file is one of git's, such as a ref, and has this content whether or not the host has it.
    Pinned(Vec<u8>),
}

impl Mask {
    /// Whether the sandbox must not learn what the host has at this path.
    pub fn withholds(&self) -> bool {
        matches!(self, Self::Hidden(_) | Self::Scrubbed(_))
    }

    /// Returns the content that the sandbox sees instead. A hidden path has none, and nor has an index that
    /// cannot be read.
    pub fn replacement(&self) -> Option<Vec<u8>> {
        match self {
            Self::Hidden(_) => None,
            Self::Scrubbed(content) | Self::Pinned(content) => Some(content.clone()),
            Self::GitIndex(patch) => patch.content(),
        }
    }
}
