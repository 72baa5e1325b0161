//! Judges a single path of the host by its names, where no survey has looked.

use std::path::Path;

use gabion_policy::secrets::{self, Secrecy};

/// Judges `path` by its own name and its parent's.
pub(crate) fn secrecy_of(path: &Path, is_directory: bool) -> Option<Secrecy> {
    let parent = path.parent().and_then(Path::file_name).unwrap_or_default();
    secrets::classify(parent.as_encoded_bytes(), path.file_name()?.as_encoded_bytes(), is_directory)
}

/// Whether `path`, or a directory above it, has the name of a secret or of a file with credentials.
pub(crate) fn is_in_secret(path: &Path) -> bool {
    path.ancestors().any(|ancestor| secrecy_of(ancestor, ancestor != path || path.is_dir()).is_some())
}
