//! File calls on a tree that someone else controls. Links are followed as if the tree were the root.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Component, Path, PathBuf};

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, ResolveFlags, Stat};
use rustix::io::{Errno, Result};

use crate::ids::Ids;
use crate::tree;

pub struct Confined(pub OwnedFd);

/// From the root, with no `.` or `..` in it.
pub fn cleaned(path: &Path) -> PathBuf {
    let mut clean = PathBuf::from("/");
    for part in path.components() {
        match part {
            Component::Normal(name) => clean.push(name),
            Component::ParentDir => _ = clean.pop(),
            _ => {}
        }
    }
    clean
}

/// A filesystem or a map with one owner refuses, and the file is then as good as theirs.
fn hand_over(file: impl AsFd, owner: Ids) {
    let (uid, gid) = owner.typed();
    let _ = fs::chownat(file, "", uid, gid, AtFlags::EMPTY_PATH);
}

impl Confined {
    pub fn open(&self, path: &Path, flags: OFlags, mode: u32) -> Result<OwnedFd> {
        const MOST_RACES: usize = 64;
        let within = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
        let open = |_| tree::open_inside(self.0.as_fd(), path, flags, Mode::from_raw_mode(mode), within);
        (0..MOST_RACES)
            .map(open)
            .find(|opened| !matches!(opened, Err(Errno::AGAIN)))
            .unwrap_or(Err(Errno::AGAIN))
    }

    /// The directory that holds `path`, and the name in it. The root has none.
    pub fn parent<'p>(&self, path: &'p Path) -> Result<(OwnedFd, &'p OsStr)> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
        Ok((self.open(parent, OFlags::PATH | OFlags::DIRECTORY, 0)?, name))
    }

    /// Of a link itself, with where it points.
    pub fn stat(&self, path: &Path) -> Result<(Stat, Option<PathBuf>)> {
        use std::os::unix::ffi::OsStringExt;
        let entry = self.open(path, OFlags::PATH | OFlags::NOFOLLOW, 0)?;
        let stat = fs::fstat(&entry)?;
        let target = (tree::kind(&stat) == FileType::Symlink).then(|| fs::readlinkat(&entry, "", Vec::new()));
        Ok((stat, target.transpose()?.map(|target| OsString::from_vec(target.into_bytes()).into())))
    }

    pub fn kind_behind(&self, path: &Path) -> Result<FileType> {
        fs::fstat(self.open(path, OFlags::PATH, 0)?).map(|stat| tree::kind(&stat))
    }

    pub fn make_directory(&self, path: &Path, mode: u32, owner: Ids) -> Result<()> {
        let (parent, name) =
            self.parent(path).map_err(|errno| if errno == Errno::INVAL { Errno::EXIST } else { errno })?;
        fs::mkdirat(&parent, name, Mode::RWXU)?;
        let made = tree::open_dir(&parent, name)?;
        hand_over(&made, owner);
        fs::fchmod(made, Mode::from_raw_mode(mode))
    }

    /// Makes the directories above `path` that are missing.
    pub fn make_parents(&self, path: &Path, owner: Ids) -> Result<()> {
        let is_missing = |above: &&Path| self.kind_behind(above) == Err(Errno::NOENT);
        let missing: Vec<&Path> = path.ancestors().skip(1).take_while(is_missing).collect();
        missing.into_iter().rev().try_for_each(|above| match self.make_directory(above, 0o755, owner) {
            Err(Errno::EXIST) => Ok(()),
            made => made,
        })
    }

    /// A pipe or a device would keep the caller waiting for ever.
    pub fn open_file(&self, path: &Path, flags: OFlags, mode: u32) -> Result<File> {
        let file = self.open(path, flags | OFlags::NONBLOCK | OFlags::NOCTTY, mode)?;
        match tree::kind(&fs::fstat(&file)?) {
            FileType::RegularFile => Ok(file.into()),
            FileType::Directory => Err(Errno::ISDIR),
            _ => Err(Errno::NXIO),
        }
    }

    /// Empties a file that is there, which keeps its owner and mode.
    pub fn create(&self, path: &Path, owner: Ids) -> Result<File> {
        match self.open_file(path, OFlags::WRONLY | OFlags::TRUNC, 0) {
            Err(Errno::NOENT) => self
                .open_file(path, OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC, 0o644)
                .inspect(|file| hand_over(file, owner)),
            opened => opened,
        }
    }

    pub fn remove(&self, path: &Path) -> Result<()> {
        let (parent, name) = self.parent(path)?;
        tree::stat_entry(&parent, name).and_then(|_| tree::remove(&parent, name))
    }

    /// The paths down to `depth`, each before those below it. Past `most` of them it is `E2BIG`.
    pub fn list(&self, path: &Path, depth: usize, most: usize) -> Result<Vec<PathBuf>> {
        fn walk(
            directory: &OwnedFd,
            path: &Path,
            depth: usize,
            most: usize,
            found: &mut Vec<PathBuf>,
        ) -> Result<()> {
            let mut entries = tree::entries(directory)?;
            entries.sort_unstable_by(|left, right| left.0.cmp(&right.0));
            for (name, kind) in entries {
                (found.len() < most).then(|| found.push(path.join(&name))).ok_or(Errno::TOOBIG)?;
                if let Some(Ok(inner)) =
                    (depth > 1 && kind == FileType::Directory).then(|| tree::open_dir(directory, &name))
                {
                    walk(&inner, &path.join(&name), depth - 1, most, found)?;
                }
            }
            Ok(())
        }
        let (top, mut found) = (self.open(path, OFlags::DIRECTORY, 0)?, Vec::new());
        walk(&top, path, depth.min(tree::MAX_DEPTH), most, &mut found).map(|()| found)
    }
}
