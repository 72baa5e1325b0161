//! Resolves paths of the host, and notes the links on the way so that the same path works inside.

use std::io;
use std::path::{Component, Path, PathBuf};

use gabion_policy::paths::{is_within, normalize};
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

const MAX_LINKS: usize = 40;

pub struct Links<'a> {
    /// A link in here is input, never a grant: it may not lead out.
    pub workspace: Option<&'a Path>,
}

pub struct Resolved {
    pub path: PathBuf,
    pub links: Vec<(PathBuf, PathBuf)>,
}

impl Resolved {
    /// The links on the way, and where they lead.
    pub fn into_paths(self) -> impl Iterator<Item = PathBuf> {
        self.links.into_iter().map(|(link, _)| link).chain([self.path])
    }
}

impl<'a> Links<'a> {
    /// The home directory's own links are the user's.
    pub fn of(workspace: &'a Path, home: &Path) -> Self {
        Self { workspace: Some(workspace).filter(|workspace| !is_within(home, workspace)) }
    }

    /// Takes an absolute path, which must exist.
    pub fn resolve(&self, path: &Path) -> io::Result<Resolved> {
        match rustix::fs::openat2(
            CWD,
            path,
            OFlags::PATH | OFlags::CLOEXEC,
            Mode::empty(),
            ResolveFlags::NO_SYMLINKS,
        ) {
            Err(Errno::LOOP) => {}
            opened => return Ok(opened.map(|_| Resolved { path: normalize(path), links: Vec::new() })?),
        }
        let resolved = trace(path)?;
        resolved.path.symlink_metadata()?;
        let leads_out = |workspace: &Path| {
            resolved.links.iter().any(|(link, _)| is_within(link, workspace))
                && !is_within(&resolved.path, workspace)
        };
        if self.workspace.is_some_and(leads_out) {
            return Err(io::Error::other("a link in the project leads out of it"));
        }
        Ok(resolved)
    }
}

/// Where an absolute path leads, whether or not anything is there.
pub fn trace(path: &Path) -> io::Result<Resolved> {
    let mut resolved = Resolved { path: PathBuf::from("/"), links: Vec::new() };
    walk(path, &mut resolved)?;
    Ok(resolved)
}

fn walk(path: &Path, resolved: &mut Resolved) -> io::Result<()> {
    for component in path.components() {
        match component {
            Component::ParentDir => drop(resolved.path.pop()),
            Component::CurDir | Component::Prefix(_) => {}
            Component::RootDir | Component::Normal(_) => resolved.path.push(component),
        }
        if let Component::Normal(_) = component
            && let Ok(target) = std::fs::read_link(&resolved.path)
        {
            if resolved.links.len() == MAX_LINKS {
                return Err(Errno::LOOP.into());
            }
            resolved.links.push((resolved.path.clone(), target.clone()));
            resolved.path.pop();
            walk(&target, resolved)?;
        }
    }
    Ok(())
}
