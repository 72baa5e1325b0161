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

use gabion_base::entry::Slot;
use gabion_base::tree;
use rustix::fs::{FileType, Stat};
use rustix::io::Errno;

use crate::Stack;

const MOST_LINKS: usize = 40;
/// The kernel's own limit.
const LONGEST_PATH: usize = 4095;
/// Each holds a descriptor for every layer that has it.
const MOST_REMEMBERED: usize = 24;
const MOST_FOUND: usize = 256;

/// The layers must not change meanwhile. A real path is a relative one with no link in it.
pub struct Rooted {
    top: Rc<Stack>,
    remembered: RefCell<HashMap<PathBuf, Rc<Stack>>>,
    /// The latest look-ups, each of which may have asked every layer.
    found: RefCell<HashMap<PathBuf, Option<(Stat, usize)>>>,
}

/// The real path that `path` leads to, whether or not anything is there. `link_at` reads the link at a real path.
pub fn resolve(path: &Path, link_at: impl Fn(&Path) -> Option<PathBuf>) -> io::Result<PathBuf> {
    let parts = |path: &Path| path.iter().rev().map(OsString::from).collect::<Vec<_>>();
    let (mut real, mut ahead, mut links) = (PathBuf::new(), parts(path), 0);
    while let Some(part) = ahead.pop() {
        match Path::new(&part).components().next() {
            Some(Component::RootDir) => real.clear(),
            Some(Component::ParentDir) => drop(real.pop()),
            Some(Component::Normal(name)) => {
                real.push(name);
                if let Some(target) = link_at(&real) {
                    links += 1;
                    real.pop();
                    ahead.extend(parts(&target));
                }
            }
            _ => {}
        }
        if links > MOST_LINKS {
            return Err(Errno::LOOP.into());
        }
        if real.as_os_str().len() > LONGEST_PATH || real.iter().count() > tree::MAX_DEPTH {
            return Err(Errno::NAMETOOLONG.into());
        }
    }
    Ok(real)
}

pub fn read_link((directory, name): Slot<'_>) -> Option<PathBuf> {
    let target = rustix::fs::readlinkat(directory, name, []).ok()?;
    Some(OsString::from_vec(target.into_bytes()).into())
}

impl Rooted {
    pub fn new(top: Stack) -> Self {
        Self { top: Rc::new(top), remembered: RefCell::default(), found: RefCell::default() }
    }

    /// Empty where there is no directory.
    pub fn directory(&self, real: &Path) -> io::Result<Rc<Stack>> {
        let Some((parent, name)) = real.parent().zip(real.file_name()) else { return Ok(self.top.clone()) };
        if let Some(known) = self.remembered.borrow().get(real) {
            return Ok(known.clone());
        }
        let found = match self.find(parent, name, real) {
            Some((_, level)) => Rc::new(self.directory(parent)?.child_from(name, level)?),
            None => Rc::new(Stack::new([])),
        };
        let remembered = &mut *self.remembered.borrow_mut();
        if remembered.len() >= MOST_REMEMBERED {
            remembered.retain(|known, _| real.starts_with(known));
        }
        remembered.insert(real.to_owned(), found.clone());
        Ok(found)
    }

    fn find(&self, parent: &Path, name: &OsStr, real: &Path) -> Option<(Stat, usize)> {
        if let Some(known) = self.found.borrow().get(real) {
            return *known;
        }
        let found = self
            .directory(parent)
            .ok()?
            .find(name)
            .filter(|(stat, _)| tree::kind(stat) != FileType::CharacterDevice);
        let latest = &mut *self.found.borrow_mut();
        if latest.len() == MOST_FOUND {
            latest.clear();
        }
        *latest.entry(real.to_owned()).or_insert(found)
    }

    /// Gives `work` the entry, if there is one.
    pub fn with<T>(&self, real: &Path, work: impl FnOnce(Slot<'_>, &Stat) -> T) -> Option<T> {
        let Some((parent, name)) = real.parent().zip(real.file_name()) else {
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

    pub fn link_at(&self, real: &Path) -> Option<PathBuf> {
        self.with(real, |slot, stat| (tree::kind(stat) == FileType::Symlink).then(|| read_link(slot)))??
    }

    pub fn resolve(&self, path: &Path) -> io::Result<PathBuf> {
        resolve(path, |real| self.link_at(real))
    }

    /// The same, but a link at the very end stays.
    pub fn resolve_parent(&self, path: &Path) -> io::Result<PathBuf> {
        match path.parent().zip(path.file_name()) {
            Some((parent, name)) => Ok(self.resolve(parent)?.join(name)),
            None => self.resolve(path),
        }
    }

    pub fn has(&self, path: &Path) -> bool {
        self.resolve_parent(path).is_ok_and(|real| self.stat(&real).is_some())
    }

    pub fn names(&self, real: &Path) -> io::Result<Vec<OsString>> {
        let entries = self.directory(real)?.entries()?.into_iter();
        Ok(entries
            .filter(|(_, (kind, _))| *kind != FileType::CharacterDevice)
            .map(|(name, _)| name)
            .collect())
    }

    pub fn open(&self, real: &Path) -> io::Result<File> {
        Ok(self.with(real, |(directory, name), _| tree::open_file(directory, name)).ok_or(Errno::NOENT)??)
    }

    /// Empty unless it is a file of at most `limit` bytes.
    pub fn read(&self, path: impl AsRef<Path>, limit: u64) -> Vec<u8> {
        let read =
            |real: PathBuf| self.with(&real, |(directory, name), _| tree::read(directory, name, limit).ok());
        self.resolve(path.as_ref()).ok().and_then(read).flatten().unwrap_or_default()
    }
}
