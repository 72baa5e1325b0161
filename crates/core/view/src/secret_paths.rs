//! Judges a single path of the host by its names, where no survey has looked.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use gabion_policy::secrets;

/// Whether `path`, or a directory above it, has the name of a secret or of a file with credentials.
pub(crate) fn is_in_secret(path: &Path) -> bool {
    path.ancestors().any(|ancestor| {
        let parent_name = ancestor.parent().and_then(Path::file_name).unwrap_or_default();
        let name = ancestor.file_name().unwrap_or_default();
        let is_directory = ancestor != path || path.is_dir();
        secrets::classify(parent_name.as_bytes(), name.as_bytes(), is_directory).is_some()
    })
}
