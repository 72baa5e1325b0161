//! Resolves and compares paths as text, without looking at the filesystem.

use std::path::{Path, PathBuf};

/// The directories that a relative path and `~` start from, for one source of settings.
#[derive(Clone, Copy, Debug)]
pub struct Anchors<'a> {
    pub base: &'a Path,
    pub home: &'a Path,
}

impl Anchors<'_> {
    /// Returns an absolute path with no `.` or `..` in it. Links are not looked at.
    pub fn resolve(&self, path: impl AsRef<Path>) -> PathBuf {
        let path = path.as_ref();
        let absolute = match path.strip_prefix("~") {
            Ok(rest) => self.home.join(rest),
            Err(_) => self.base.join(path),
        };
        normalize(&absolute)
    }
}

/// Removes `.` and `..` from an absolute path.
pub fn normalize(path: &Path) -> PathBuf {
    gabion_base::confined::normalize_from_root(path)
}

/// Joins two paths, without the trailing slash that `Path::join` adds when `rest` is empty.
pub fn join(base: &Path, rest: &Path) -> PathBuf {
    if rest.as_os_str().is_empty() { base.to_owned() } else { base.join(rest) }
}

/// Returns the rest of `path` below `base`. Both must be normalized, which makes this much quicker than
/// `Path::strip_prefix`.
pub fn below<'a>(path: &'a Path, base: &Path) -> Option<&'a Path> {
    use std::os::unix::ffi::OsStrExt;
    let base = base.as_os_str().as_bytes();
    let rest = path.as_os_str().as_bytes().strip_prefix(base)?;
    let rest =
        if rest.is_empty() || base.is_empty() || base == b"/" { rest } else { rest.strip_prefix(b"/")? };
    Some(Path::new(std::ffi::OsStr::from_bytes(rest)))
}

/// Whether `path` is `base` or lies below it. Both must be normalized.
pub fn is_within(path: &Path, base: &Path) -> bool {
    below(path, base).is_some()
}
