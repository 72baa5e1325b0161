//! Resolves paths of the host, and records the links on the way so that the same path can be made to work inside.

use std::io;
use std::path::{Component, Path, PathBuf};

use gabion_policy::paths::{is_within, normalize};
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

/// The kernel has the same limit. See path_resolution(7).
const MAX_LINKS: usize = 40;

/// Resolves paths, and refuses those on which a link of the project leads out of the project.
pub struct LinkResolver<'a> {
    /// A link in this directory is untrusted input, so it must not grant access to anything outside.
    workspace: Option<&'a Path>,
}

/// Where a path leads, and how it got there.
pub struct ResolvedPath {
    pub path: PathBuf,
    /// Each link on the way, with its target.
    pub links: Vec<(PathBuf, PathBuf)>,
}

impl ResolvedPath {
    /// Yields the path of each link on the way, and then the resolved path.
    pub fn into_paths(self) -> impl Iterator<Item = PathBuf> {
        self.links.into_iter().map(|(link, _)| link).chain([self.path])
    }
}

impl<'a> LinkResolver<'a> {
    /// A resolver that trusts every link.
    pub(crate) const UNRESTRICTED: Self = Self { workspace: None };

    /// Returns the resolver for a project. If the project contains the home directory, its links are the user's
    /// own, and are trusted.
    pub fn of(workspace: &'a Path, home: &Path) -> Self {
        if is_within(home, workspace) { Self::UNRESTRICTED } else { Self { workspace: Some(workspace) } }
    }

    /// Whether a link lies in the project, and is therefore untrusted.
    pub(crate) fn distrusts(&self, link: &Path) -> bool {
        self.workspace.is_some_and(|workspace| is_within(link, workspace))
    }

    /// Resolves an absolute path, which must exist.
    pub fn resolve(&self, path: &Path) -> io::Result<ResolvedPath> {
        // Most paths have no link, which one call can prove. It fails with ELOOP at a link. See openat2(2).
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        match rustix::fs::openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS) {
            Ok(_) => return Ok(ResolvedPath { path: normalize(path), links: Vec::new() }),
            Err(Errno::LOOP) => {}
            Err(error) => return Err(error.into()),
        }
        let resolved = trace(path)?;
        resolved.path.symlink_metadata()?;
        if let Some(workspace) = self.workspace
            && resolved.links.iter().any(|(link, _)| is_within(link, workspace))
            && !is_within(&resolved.path, workspace)
        {
            return Err(io::Error::other("a link in the project leads out of it"));
        }
        Ok(resolved)
    }
}

/// Finds where an absolute path leads, whether or not anything is there. It trusts every link.
pub(crate) fn trace(path: &Path) -> io::Result<ResolvedPath> {
    let mut resolved = ResolvedPath { path: PathBuf::from("/"), links: Vec::new() };
    walk(path, &mut resolved)?;
    Ok(resolved)
}

/// Follows `path` from where `resolved` stands.
fn walk(path: &Path, resolved: &mut ResolvedPath) -> io::Result<()> {
    for component in path.components() {
        match component {
            Component::CurDir | Component::Prefix(_) => {}
            Component::RootDir => resolved.path.push(component),
            Component::ParentDir => {
                resolved.path.pop();
            }
            Component::Normal(name) => {
                resolved.path.push(name);
                let Ok(target) = std::fs::read_link(&resolved.path) else { continue };
                if resolved.links.len() == MAX_LINKS {
                    return Err(Errno::LOOP.into());
                }
                resolved.links.push((resolved.path.clone(), target.clone()));
                resolved.path.pop();
                walk(&target, resolved)?;
            }
        }
    }
    Ok(())
}

/// Resolves the links in a path's parent, but not a link that the path itself names.
pub(crate) fn canonicalize_parent(path: &Path) -> Option<PathBuf> {
    Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?))
}
