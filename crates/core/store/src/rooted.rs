//! Reads a stack of layers as a root filesystem, where links lead no further out than its top.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStringExt;
use std::path::{Component, Path, PathBuf};
use std::rc::Rc;

use gabion_base::entry::EntryRef;
use gabion_base::tree;
use rustix::fs::{FileType, Stat};
use rustix::io::Errno;

use crate::Stack;

const MAX_LINKS: usize = 40;
/// The kernel's own limit, `PATH_MAX`, without the terminating zero.
const MAX_PATH_LENGTH: usize = 4095;
/// Few directories are cached, because each holds a descriptor for every layer that has it.
const MAX_CACHED_DIRECTORIES: usize = 24;
const MAX_CACHED_LOOKUPS: usize = 256;

/// A stack of layers, read as a root filesystem. The layers must not change meanwhile.
///
/// A parameter called `real` is a real path: one that is relative to the root, and has no symbolic link in it.
pub struct RootFilesystem {
    top: Rc<Stack>,
    directories: RefCell<HashMap<PathBuf, Rc<Stack>>>,
    /// The latest look-ups, each of which may have asked every layer.
    lookups: RefCell<HashMap<PathBuf, Option<(Stat, usize)>>>,
}

/// Returns the real path that `path` leads to, whether or not anything is there. `link_at` reads the link at a real path.
pub fn resolve(path: &Path, link_at: impl Fn(&Path) -> Option<PathBuf>) -> io::Result<PathBuf> {
    let parts = |path: &Path| path.iter().rev().map(OsString::from).collect::<Vec<_>>();
    let mut real = PathBuf::new();
    let mut remaining = parts(path);
    let mut links = 0;
    while let Some(part) = remaining.pop() {
        match Path::new(&part).components().next() {
            Some(Component::RootDir) => real.clear(),
            Some(Component::ParentDir) => {
                real.pop();
            }
            Some(Component::Normal(name)) => {
                real.push(name);
                if let Some(target) = link_at(&real) {
                    links += 1;
                    real.pop();
                    remaining.extend(parts(&target));
                }
            }
            _ => {}
        }
        if links > MAX_LINKS {
            return Err(Errno::LOOP.into());
        }
        if real.as_os_str().len() > MAX_PATH_LENGTH || real.iter().count() > tree::MAX_DEPTH {
            return Err(Errno::NAMETOOLONG.into());
        }
    }
    Ok(real)
}

/// Returns the target of the symbolic link in a slot.
pub fn read_link(slot: EntryRef<'_>) -> Option<PathBuf> {
    let (directory, name) = slot;
    let target = rustix::fs::readlinkat(directory, name, []).ok()?;
    Some(OsString::from_vec(target.into_bytes()).into())
}

impl RootFilesystem {
    pub fn new(top: Stack) -> Self {
        Self { top: Rc::new(top), directories: RefCell::default(), lookups: RefCell::default() }
    }

    /// Opens the directory at `real`. The stack is empty where there is no directory.
    pub fn directory(&self, real: &Path) -> io::Result<Rc<Stack>> {
        let (Some(parent), Some(name)) = (real.parent(), real.file_name()) else {
            return Ok(self.top.clone());
        };
        if let Some(cached) = self.directories.borrow().get(real) {
            return Ok(cached.clone());
        }
        let found = match self.find(parent, name, real) {
            Some((_, level)) => Rc::new(self.directory(parent)?.child_from(name, level)?),
            None => Rc::new(Stack::new([])),
        };
        let directories = &mut *self.directories.borrow_mut();
        if directories.len() >= MAX_CACHED_DIRECTORIES {
            directories.retain(|cached, _| real.starts_with(cached));
        }
        directories.insert(real.to_owned(), found.clone());
        Ok(found)
    }

    fn find(&self, parent: &Path, name: &OsStr, real: &Path) -> Option<(Stat, usize)> {
        if let Some(cached) = self.lookups.borrow().get(real) {
            return *cached;
        }
        let parent = self.directory(parent).ok()?;
        let found = parent.find(name).filter(|(stat, _)| tree::kind(stat) != FileType::CharacterDevice);
        let lookups = &mut *self.lookups.borrow_mut();
        if lookups.len() == MAX_CACHED_LOOKUPS {
            lookups.clear();
        }
        *lookups.entry(real.to_owned()).or_insert(found)
    }

    /// Calls `work` with the entry at `real`. Returns `None` if there is no such entry.
    pub fn with<T>(&self, real: &Path, work: impl FnOnce(EntryRef<'_>, &Stat) -> T) -> Option<T> {
        let (Some(parent), Some(name)) = (real.parent(), real.file_name()) else {
            let top: BorrowedFd<'_> = self.top.top()?;
            return Some(work((top, ".".as_ref()), &rustix::fs::fstat(top).ok()?));
        };
        let (stat, level) = self.find(parent, name, real)?;
        Some(work((self.directory(parent).ok()?.at(level).ok()?, name), &stat))
    }

    pub fn stat(&self, real: &Path) -> Option<Stat> {
        self.with(real, |_, stat| *stat)
    }

    pub fn is_directory(&self, real: &Path) -> bool {
        real.as_os_str().is_empty()
            || self.stat(real).is_some_and(|stat| tree::kind(&stat) == FileType::Directory)
    }

    /// Returns the target of the entry at `real`, if that is a symbolic link.
    pub fn link_at(&self, real: &Path) -> Option<PathBuf> {
        self.with(
            real,
            |slot, stat| if tree::kind(stat) == FileType::Symlink { read_link(slot) } else { None },
        )?
    }

    /// Returns the real path that `path` leads to, whether or not anything is there.
    pub fn resolve(&self, path: &Path) -> io::Result<PathBuf> {
        resolve(path, |real| self.link_at(real))
    }

    /// Like [`Self::resolve`], but does not follow a link at the very end.
    pub fn resolve_parent(&self, path: &Path) -> io::Result<PathBuf> {
        match (path.parent(), path.file_name()) {
            (Some(parent), Some(name)) => Ok(self.resolve(parent)?.join(name)),
            _ => self.resolve(path),
        }
    }

    /// Whether there is an entry at `path`, even if it is a link that leads nowhere.
    pub fn has(&self, path: &Path) -> bool {
        self.resolve_parent(path).is_ok_and(|real| self.stat(&real).is_some())
    }

    /// Returns the names in a directory, without its whiteouts.
    pub fn names(&self, real: &Path) -> io::Result<Vec<OsString>> {
        let entries = self.directory(real)?.entries()?.into_iter();
        Ok(entries
            .filter(|(_, (kind, _))| *kind != FileType::CharacterDevice)
            .map(|(name, _)| name)
            .collect())
    }

    pub fn open(&self, real: &Path) -> io::Result<File> {
        let opened = self.with(real, |(directory, name), _| tree::open_file(directory, name));
        Ok(opened.unwrap_or(Err(Errno::NOENT))?)
    }

    /// Returns the content at `path`, or nothing unless that is a file of at most `limit` bytes.
    pub fn read(&self, path: impl AsRef<Path>, limit: u64) -> Vec<u8> {
        let Ok(real) = self.resolve(path.as_ref()) else { return Vec::new() };
        match self.with(&real, |(directory, name), _| tree::read(directory, name, limit)) {
            Some(Ok(content)) => content,
            _ => Vec::new(),
        }
    }
}
