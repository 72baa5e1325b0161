//! Paths as users write them.

use std::path::{Component, Path, PathBuf};

/// What relative paths and `~` mean for one source of settings.
#[derive(Clone, Copy, Debug)]
pub struct Anchors<'a> {
    pub base: &'a Path,
    pub home: &'a Path,
}

impl Anchors<'_> {
    /// An absolute path with no `.` or `..`. Links are not looked at.
    pub fn resolve(&self, path: impl AsRef<Path>) -> PathBuf {
        let path = path.as_ref();
        normalize(&path.strip_prefix("~").map_or_else(|_| self.base.join(path), |rest| self.home.join(rest)))
    }
}

/// Takes an absolute path.
pub fn normalize(path: &Path) -> PathBuf {
    let mut clean = PathBuf::from("/");
    for component in path.components() {
        match component {
            Component::Normal(name) => clean.push(name),
            Component::ParentDir => drop(clean.pop()),
            Component::RootDir | Component::CurDir | Component::Prefix(_) => {}
        }
    }
    clean
}

/// `base` and then `rest`, with no trailing slash when `rest` is empty.
pub fn join(base: &Path, rest: &Path) -> PathBuf {
    if rest.as_os_str().is_empty() { base.to_owned() } else { base.join(rest) }
}

/// The rest of `path` below `base`, for normalized paths. Much quicker than `Path::strip_prefix`.
pub fn below<'a>(path: &'a Path, base: &Path) -> Option<&'a Path> {
    use std::os::unix::ffi::OsStrExt;
    let base = base.as_os_str().as_bytes();
    let rest = path.as_os_str().as_bytes().strip_prefix(base)?;
    let rest =
        if rest.is_empty() || base.is_empty() || base == b"/" { rest } else { rest.strip_prefix(b"/")? };
    Some(Path::new(std::ffi::OsStr::from_bytes(rest)))
}

pub fn is_within(path: &Path, base: &Path) -> bool {
    below(path, base).is_some()
}
