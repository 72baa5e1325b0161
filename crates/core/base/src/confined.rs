//! File calls on a tree that someone else controls. Links are followed as if the tree were the root, so none
//! leads out of it. See `RESOLVE_IN_ROOT` in openat2(2).

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Component, Path, PathBuf};

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, ResolveFlags, Stat};
use rustix::io::{Errno, Result};

use crate::ids::Ids;
use crate::tree;

/// The open directory at the top of such a tree.
pub struct Confined(pub OwnedFd);

/// Returns `path` as an absolute path with no `.` or `..` in it. A relative path starts at the root.
pub fn normalize_from_root(path: &Path) -> PathBuf {
    let mut clean = PathBuf::from("/");
    for part in path.components() {
        match part {
            Component::Normal(name) => clean.push(name),
            Component::ParentDir => {
                clean.pop();
            }
            _ => {}
        }
    }
    clean
}

/// Gives a file to `owner`. A filesystem or an id map with only one owner refuses, which is ignored, because
/// the file is then as good as `owner`'s.
fn try_chown(file: impl AsFd, owner: Ids) {
    let (uid, gid) = owner.for_chown();
    let _ = fs::chownat(file, "", uid, gid, AtFlags::EMPTY_PATH);
}

impl Confined {
    /// Opens `path` in the tree. The kernel answers `EAGAIN` if a rename or a mount raced with the look-up,
    /// so that is tried again.
    pub fn open(&self, path: &Path, flags: OFlags, mode: u32) -> Result<OwnedFd> {
        const MAX_ATTEMPTS: usize = 64;
        let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
        for _ in 0..MAX_ATTEMPTS {
            match tree::open_with_resolve(self.0.as_fd(), path, flags, Mode::from_raw_mode(mode), resolve) {
                Err(Errno::AGAIN) => {}
                result => return result,
            }
        }
        Err(Errno::AGAIN)
    }

    /// Opens the directory that holds `path`, and returns it with the name in it. Fails with `EINVAL` for the
    /// root.
    pub fn parent<'p>(&self, path: &'p Path) -> Result<(OwnedFd, &'p OsStr)> {
        let parent = path.parent().ok_or(Errno::INVAL)?;
        let name = path.file_name().ok_or(Errno::INVAL)?;
        Ok((self.open(parent, OFlags::PATH | OFlags::DIRECTORY, 0)?, name))
    }

    /// Returns the status of `path` itself and, if it is a link, its target.
    pub fn stat(&self, path: &Path) -> Result<(Stat, Option<PathBuf>)> {
        use std::os::unix::ffi::OsStringExt;
        let entry = self.open(path, OFlags::PATH | OFlags::NOFOLLOW, 0)?;
        let stat = fs::fstat(&entry)?;
        if tree::kind(&stat) != FileType::Symlink {
            return Ok((stat, None));
        }
        let target = fs::readlinkat(&entry, "", Vec::new())?;
        Ok((stat, Some(OsString::from_vec(target.into_bytes()).into())))
    }

    /// Returns the type of the file that `path` leads to.
    pub fn resolved_kind(&self, path: &Path) -> Result<FileType> {
        let stat = fs::fstat(self.open(path, OFlags::PATH, 0)?)?;
        Ok(tree::kind(&stat))
    }

    /// Creates a directory with exactly this mode, whatever the umask is.
    pub fn make_directory(&self, path: &Path, mode: u32, owner: Ids) -> Result<()> {
        let (parent, name) = match self.parent(path) {
            // The root has no parent, and it exists.
            Err(Errno::INVAL) => return Err(Errno::EXIST),
            result => result?,
        };
        fs::mkdirat(&parent, name, Mode::RWXU)?;
        let directory = tree::open_dir(&parent, name)?;
        try_chown(&directory, owner);
        fs::fchmod(directory, Mode::from_raw_mode(mode))
    }

    /// Creates the directories above `path` that are missing.
    pub fn make_parents(&self, path: &Path, owner: Ids) -> Result<()> {
        let mut missing = Vec::new();
        for ancestor in path.ancestors().skip(1) {
            if self.resolved_kind(ancestor) != Err(Errno::NOENT) {
                break;
            }
            missing.push(ancestor);
        }
        for ancestor in missing.into_iter().rev() {
            match self.make_directory(ancestor, 0o755, owner) {
                Ok(()) | Err(Errno::EXIST) => {}
                Err(errno) => return Err(errno),
            }
        }
        Ok(())
    }

    /// Opens a regular file. Anything else is refused, because a pipe or a device could block the caller for
    /// ever.
    pub fn open_file(&self, path: &Path, flags: OFlags, mode: u32) -> Result<File> {
        let file = self.open(path, flags | OFlags::NONBLOCK | OFlags::NOCTTY, mode)?;
        match tree::kind(&fs::fstat(&file)?) {
            FileType::RegularFile => Ok(file.into()),
            FileType::Directory => Err(Errno::ISDIR),
            _ => Err(Errno::NXIO),
        }
    }

    /// Opens an empty file for writing. A file that exists is truncated, and keeps its owner and mode.
    pub fn create(&self, path: &Path, owner: Ids) -> Result<File> {
        match self.open_file(path, OFlags::WRONLY | OFlags::TRUNC, 0) {
            Err(Errno::NOENT) => {
                let file = self.open_file(path, OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC, 0o644)?;
                try_chown(&file, owner);
                Ok(file)
            }
            opened => opened,
        }
    }

    /// Removes `path` and everything in it. Fails if it does not exist.
    pub fn remove(&self, path: &Path) -> Result<()> {
        let (parent, name) = self.parent(path)?;
        tree::stat_entry(&parent, name)?;
        tree::remove(&parent, name)
    }

    /// Lists the paths below `path`, down to `depth` levels, with each directory before its entries. Fails with
    /// `E2BIG` if there are more than `max_paths`.
    pub fn list(&self, path: &Path, depth: usize, max_paths: usize) -> Result<Vec<PathBuf>> {
        let top = self.open(path, OFlags::DIRECTORY, 0)?;
        let mut paths = Vec::new();
        list_into(&top, path, depth.min(tree::MAX_DEPTH), max_paths, &mut paths)?;
        Ok(paths)
    }
}

/// Adds the entries of `directory`, which is at `path`, to `paths`. A subdirectory that cannot be opened is
/// listed without its entries.
fn list_into(
    directory: &OwnedFd,
    path: &Path,
    depth: usize,
    max_paths: usize,
    paths: &mut Vec<PathBuf>,
) -> Result<()> {
    let mut entries = tree::entries(directory)?;
    entries.sort_unstable_by(|left, right| left.0.cmp(&right.0));
    for (name, kind) in entries {
        if paths.len() >= max_paths {
            return Err(Errno::TOOBIG);
        }
        paths.push(path.join(&name));
        if depth > 1
            && kind == FileType::Directory
            && let Ok(subdirectory) = tree::open_dir(directory, &name)
        {
            list_into(&subdirectory, &path.join(&name), depth - 1, max_paths, paths)?;
        }
    }
    Ok(())
}
