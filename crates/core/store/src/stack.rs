//! Reads a directory through an area's layers as an overlay would, without mounting one.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use gabion_base::{tree, whiteout};
use rustix::fs::{self, FileType, Stat};
use rustix::io::{Errno, Result};

/// One directory, as it is in each of an area's layers. A layer's position is its level, and the topmost is 0.
pub struct Stack {
    /// The directory in each layer that has it, topmost first, with that layer's position.
    levels: Vec<(usize, OwnedFd)>,
    /// Nothing below the layers shows through here.
    pub opaque: bool,
}

impl Stack {
    /// `layers` are the open directories, topmost first.
    pub fn new(layers: impl IntoIterator<Item = OwnedFd>) -> Self {
        Self { levels: layers.into_iter().enumerate().collect(), opaque: false }
    }

    /// Returns the directory in the topmost layer that has it.
    pub fn top(&self) -> Option<BorrowedFd<'_>> {
        self.levels.first().map(|(_, directory)| directory.as_fd())
    }

    /// Opens a new handle on the directory in each layer, topmost first.
    pub fn duplicate_layers(&self) -> impl Iterator<Item = Result<OwnedFd>> {
        self.levels.iter().map(|(_, directory)| tree::open_dir(directory, ""))
    }

    /// Returns the directory in the layer at `level`.
    pub fn at(&self, level: usize) -> Result<BorrowedFd<'_>> {
        let found = self.levels.iter().find(|(position, _)| *position == level);
        found.map(|(_, directory)| directory.as_fd()).ok_or(Errno::NOENT)
    }

    /// Returns each name with its type and the level of its topmost layer. A whiteout is listed as a character device.
    pub fn entries(&self) -> Result<BTreeMap<OsString, (FileType, usize)>> {
        let mut found = BTreeMap::new();
        for (level, directory) in &self.levels {
            fs::seek(directory, fs::SeekFrom::Start(0))?;
            let entries = match tree::entries(directory) {
                // A running sandbox may have removed the directory.
                Err(Errno::NOENT) => continue,
                entries => entries?,
            };
            for (name, file_type) in entries {
                // Where the state directory is itself on an overlay, a whiteout may be a socket.
                let is_socket_whiteout = file_type == FileType::Socket
                    && tree::stat_entry(directory, &name).is_ok_and(|stat| whiteout::is_whiteout(&stat));
                let file_type = if is_socket_whiteout { FileType::CharacterDevice } else { file_type };
                found.entry(name).or_insert((file_type, *level));
            }
        }
        Ok(found)
    }

    /// Returns the topmost entry of that name, with its level. A whiteout is described as a character device.
    pub fn find(&self, name: &OsStr) -> Option<(Stat, usize)> {
        self.find_from(name, 0)
    }

    /// Like [`Self::find`], but skips the layers above the level `first`.
    pub fn find_from(&self, name: &OsStr, first: usize) -> Option<(Stat, usize)> {
        for (level, directory) in self.levels.iter().filter(|(level, _)| *level >= first) {
            let Ok(mut stat) = tree::stat_entry(directory, name) else { continue };
            if whiteout::is_whiteout(&stat) {
                stat.st_mode = FileType::CharacterDevice.as_raw_mode();
            }
            return Some((stat, *level));
        }
        None
    }

    /// Returns how many layers have that name.
    pub fn count(&self, name: &OsStr) -> usize {
        self.levels.iter().filter(|(_, directory)| tree::stat_entry(directory, name).is_ok()).count()
    }

    /// Opens the subdirectory `name`, down to the first layer in which it is opaque or is no directory.
    pub fn child(&self, name: &OsStr) -> Result<Self> {
        self.child_from(name, 0)
    }

    /// Like [`Self::child`], for a name that no layer above the level `first` has.
    pub(crate) fn child_from(&self, name: &OsStr, first: usize) -> Result<Self> {
        let mut levels = Vec::new();
        for (level, parent) in self.levels.iter().filter(|(level, _)| *level >= first) {
            let directory = match tree::open_dir(parent, name) {
                Err(Errno::NOENT) => continue,
                Err(Errno::NOTDIR | Errno::LOOP) => return Ok(Self { levels, opaque: true }),
                opened => opened?,
            };
            let is_opaque = whiteout::is_opaque(&directory);
            levels.push((*level, directory));
            if is_opaque {
                return Ok(Self { levels, opaque: true });
            }
        }
        Ok(Self { levels, opaque: self.opaque })
    }

    /// Opens the directory at a relative path. An empty path opens this directory again.
    pub fn descend(&self, path: &Path) -> Result<Self> {
        let mut names = path.iter();
        let Some(first) = names.next() else { return self.reopen() };
        let mut stack = self.child(first)?;
        for name in names {
            stack = stack.child(name)?;
        }
        Ok(stack)
    }

    fn reopen(&self) -> Result<Self> {
        let mut levels = Vec::new();
        for (level, directory) in &self.levels {
            levels.push((*level, tree::open_dir(directory, "")?));
        }
        Ok(Self { levels, opaque: self.opaque })
    }
}
