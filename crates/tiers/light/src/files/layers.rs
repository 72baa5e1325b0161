//! Reads a stack of layers as the kernel's overlay would. Nothing is cached, and no link of the host's is followed.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use gabion_base::{Time, tree, whiteout};
use rustix::fs::{self, FileType, Stat};
use rustix::io::{Errno, Result};

use super::handle::Device;

/// The name of a directory within itself, so that the top of a layer can be looked up like any entry.
pub(super) const ITSELF: &str = ".";

/// The description of a file, as `stat` would give it.
#[derive(Clone, Copy, Debug)]
pub struct FileInfo {
    pub kind: FileType,
    pub mode: u32,
    pub size: u64,
    pub modified: Time,
    pub changed: Time,
    pub links: u64,
    /// The numbers of the device and the inode.
    pub identity: (u64, u64),
    /// The owner's uid on the host. A file in memory has none.
    pub(super) owner: Option<u32>,
}

impl FileInfo {
    pub(super) fn from_stat(stat: &Stat) -> Self {
        Self {
            kind: tree::kind(stat),
            mode: stat.st_mode & 0o7777,
            size: stat.st_size as u64,
            modified: Time::modified(stat),
            changed: Time::changed(stat),
            links: stat.st_nlink as _,
            identity: (stat.st_dev, stat.st_ino),
            owner: Some(stat.st_uid),
        }
    }

    pub fn is_directory(&self) -> bool {
        self.kind == FileType::Directory
    }
}

/// An entry of a layer that is in memory.
pub(super) struct MemoryEntry {
    pub mode: u32,
    pub modified: Time,
    pub content: Content,
}

pub(super) enum Content {
    Whiteout,
    Directory(BTreeMap<OsString, Arc<MemoryEntry>>),
    File(Arc<[u8]>),
    Symlink(PathBuf),
    Device(Device),
}

impl MemoryEntry {
    pub fn new(mode: u32, content: Content) -> Self {
        Self { mode, modified: Time::now(), content }
    }

    fn entries(&self) -> Option<&BTreeMap<OsString, Arc<MemoryEntry>>> {
        if let Content::Directory(entries) = &self.content { Some(entries) } else { None }
    }

    fn stat(&self) -> FileInfo {
        let (kind, size) = match &self.content {
            Content::Directory(_) => (FileType::Directory, 0),
            Content::File(bytes) => (FileType::RegularFile, bytes.len()),
            Content::Symlink(target) => (FileType::Symlink, target.as_os_str().len()),
            Content::Whiteout | Content::Device(_) => (FileType::CharacterDevice, 0),
        };
        let Self { mode, modified, .. } = *self;
        // The entry's address serves as its inode number.
        let identity = (0, std::ptr::from_ref(self).addr() as u64);
        FileInfo {
            kind,
            mode,
            size: size as u64,
            modified,
            changed: modified,
            links: 1,
            identity,
            owner: None,
        }
    }
}

/// A directory or an entry within one layer.
#[derive(Clone)]
pub(super) enum Level {
    OnDisk(Arc<OwnedFd>),
    InMemory(Arc<MemoryEntry>),
}

/// The file that a name stands for.
#[derive(Clone)]
pub(super) struct Node {
    pub info: FileInfo,
    /// For a file on disk, the directory that holds it. For one in memory, the entry itself.
    pub level: Level,
    pub is_upper: bool,
}

impl Node {
    pub fn in_memory(entry: &Arc<MemoryEntry>) -> Self {
        Self { info: entry.stat(), level: Level::InMemory(entry.clone()), is_upper: false }
    }

    pub fn link_target(&self, name: &OsStr) -> Result<PathBuf> {
        match &self.level {
            Level::OnDisk(directory) => {
                Ok(OsString::from_vec(fs::readlinkat(directory, name, [])?.into_bytes()).into())
            }
            Level::InMemory(entry) => {
                if let Content::Symlink(target) = &entry.content {
                    Ok(target.clone())
                } else {
                    Err(Errno::INVAL)
                }
            }
        }
    }
}

/// A directory of an overlay, with its part in each layer that has it.
#[derive(Clone, Default)]
pub(super) struct Directory {
    pub upper: Option<Arc<OwnedFd>>,
    /// The lower layers' parts, topmost first.
    pub lower: Vec<Level>,
    /// Whether the host's filesystem ignores case. It then takes `.ENV` for `.env`, which a mask does not.
    pub folds_case: bool,
}

impl Directory {
    pub fn without_upper(&self) -> Self {
        Self { upper: None, ..self.clone() }
    }

    /// Returns the levels from the top down, each with whether it is the upper one.
    fn levels(&self) -> impl Iterator<Item = (Level, bool)> {
        let lower = self.lower.iter().map(|level| (level.clone(), false));
        self.upper.iter().map(|upper| (Level::OnDisk(upper.clone()), true)).chain(lower)
    }

    /// Returns whether the host found `name` only by ignoring case, which would get round a mask.
    fn is_other_spelling(&self, directory: &OwnedFd, name: &OsStr) -> Result<bool> {
        if !self.folds_case || !self.lower.iter().any(|level| matches!(level, Level::InMemory(_))) {
            return Ok(false);
        }
        Ok(tree::entries(tree::open_dir(directory, "")?)?.iter().all(|(listed, _)| listed != name))
    }

    /// Looks `name` up in the topmost layer that has it. A whiteout there hides the layers below.
    pub fn find(&self, name: &OsStr) -> Result<Option<Node>> {
        for (level, is_upper) in self.levels() {
            match &level {
                Level::InMemory(entry) if name == ITSELF => return Ok(Some(Node::in_memory(entry))),
                Level::InMemory(entry) => match entry.entries().and_then(|entries| entries.get(name)) {
                    Some(entry) if matches!(entry.content, Content::Whiteout) => return Ok(None),
                    Some(entry) => return Ok(Some(Node::in_memory(entry))),
                    None => {}
                },
                Level::OnDisk(directory) => match tree::stat_entry(directory, name) {
                    Err(Errno::NOENT) => {}
                    Err(errno) => return Err(errno),
                    Ok(stat) if whiteout::is_whiteout(&stat) => return Ok(None),
                    Ok(_) if name != ITSELF && self.is_other_spelling(directory, name)? => {}
                    Ok(stat) => return Ok(Some(Node { info: FileInfo::from_stat(&stat), level, is_upper })),
                },
            }
        }
        Ok(None)
    }

    /// Returns the subdirectory `name`. The result has no level if `name` is not a directory.
    pub fn enter(&self, name: &OsStr) -> Result<Self> {
        if name == ITSELF {
            return Ok(self.clone());
        }
        let mut inner = Self { folds_case: self.folds_case, ..Self::default() };
        let mut levels = self.levels().peekable();
        while let Some((level, is_upper)) = levels.next() {
            match level {
                Level::InMemory(entry) => match entry.entries().and_then(|entries| entries.get(name)) {
                    Some(entry) if entry.entries().is_some() => {
                        inner.lower.push(Level::InMemory(entry.clone()))
                    }
                    Some(_) => break,
                    None => {}
                },
                Level::OnDisk(parent) => {
                    let directory = match tree::open_dir(&parent, name) {
                        Err(Errno::NOENT) => continue,
                        Err(Errno::NOTDIR | Errno::LOOP) => break,
                        Ok(_) if self.is_other_spelling(&parent, name)? => continue,
                        opened => Arc::new(opened?),
                    };
                    let is_last = levels.peek().is_none() || whiteout::is_opaque(&directory);
                    if is_upper {
                        inner.upper = Some(directory)
                    } else {
                        inner.lower.push(Level::OnDisk(directory))
                    }
                    if is_last {
                        break;
                    }
                }
            }
        }
        Ok(inner)
    }

    /// Enters each name of `path` in turn.
    pub fn descend(&self, path: &Path) -> Result<Self> {
        let mut directory = self.clone();
        for name in path {
            directory = directory.enter(name)?;
        }
        Ok(directory)
    }

    pub fn list(&self) -> Result<BTreeMap<OsString, Node>> {
        // A name that a whiteout hides maps to `None`.
        let mut found: BTreeMap<OsString, Option<Node>> = BTreeMap::new();
        for (level, is_upper) in self.levels() {
            match &level {
                Level::InMemory(entry) => {
                    for (name, entry) in entry.entries().into_iter().flatten() {
                        found.entry(name.clone()).or_insert_with(|| match entry.content {
                            Content::Whiteout => None,
                            _ => Some(Node::in_memory(entry)),
                        });
                    }
                }
                Level::OnDisk(directory) => {
                    // The directory is opened again, because threads share the descriptor and would share its
                    // position.
                    for (name, _) in tree::entries(tree::open_dir(directory, "")?)? {
                        let Ok(stat) = tree::stat_entry(directory, &name) else { continue };
                        found.entry(name).or_insert_with(|| {
                            if whiteout::is_whiteout(&stat) {
                                return None;
                            }
                            Some(Node { info: FileInfo::from_stat(&stat), level: level.clone(), is_upper })
                        });
                    }
                }
            }
        }
        Ok(found.into_iter().filter_map(|(name, node)| Some((name, node?))).collect())
    }
}

/// Returns whether `path` can also be reached below `top` with the case of its name swapped.
pub(super) fn has_other_spelling(top: &OwnedFd, path: &Path) -> bool {
    let swap = |byte: &u8| if byte.is_ascii_alphabetic() { byte ^ 0x20 } else { *byte };
    let name = path.file_name().unwrap_or_default().as_bytes();
    let swapped: Vec<u8> = name.iter().map(swap).collect();
    swapped != name && tree::stat(top, path.with_file_name(OsStr::from_bytes(&swapped))).is_ok()
}
