//! Reads one file from a sandbox's own layers, and tells a deleted file from one that they do not touch.

use std::path::Path;

use gabion_store::Stack;

use crate::content;

/// What some layers have at a path.
pub(crate) enum LayeredFile {
    /// The layers have nothing there, so whatever lies below them shows through.
    Untouched,
    /// The file is deleted, or cannot be read.
    Gone,
    Content(Vec<u8>),
}

impl LayeredFile {
    pub fn read(directory: &Stack, path: impl AsRef<Path>, limit: u64) -> Self {
        let Some(parent) = path.as_ref().parent().and_then(|parent| directory.descend(parent).ok()) else {
            return Self::Gone;
        };
        let Some(name) = path.as_ref().file_name() else { return Self::Gone };
        match parent.find(name) {
            None if parent.opaque => Self::Gone,
            None => Self::Untouched,
            Some((_, level)) => {
                let Ok(layer) = parent.at(level) else { return Self::Gone };
                content::read(layer, name.as_ref(), limit).map_or(Self::Gone, Self::Content)
            }
        }
    }

    pub fn content(self) -> Option<Vec<u8>> {
        if let Self::Content(content) = self { Some(content) } else { None }
    }
}
