//! Looks up what a sandbox has at a path, as far as its own layers and its baseline's listing tell.

use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};

use gabion_base::{Result, tree};
use gabion_baseline::Tree;
use gabion_store::Stack;
use rustix::fs::{FileType, Stat};

use crate::{ReviewedSandbox, content};

/// The directory in which a sync's drafts wait. Review ignores one that a kill has left behind.
pub(crate) const SYNC_DRAFTS: &str = ".gabion-sync";

/// What a sandbox has at a path.
pub(crate) enum SandboxEntry<'a> {
    /// The directory that would hold the path is missing too.
    NoParent,
    Absent,
    /// A directory, with its permissions if the sandbox's own layers have it.
    Directory(Option<u32>),
    /// The file that the sandbox started with.
    Inherited,
    /// A file of the sandbox's own layers, with the directory that it is in.
    Written(BorrowedFd<'a>, Stat),
}

/// Looks paths up in the sandbox's own layers, over the listing of its baseline.
pub(crate) struct SandboxView<'a> {
    layers: Stack,
    start: &'a Tree,
    /// The directory of the latest look-up, unless the sandbox lacks it. Paths mostly come in order.
    parent: Option<(PathBuf, Option<Stack>)>,
}

impl<'a> SandboxView<'a> {
    /// Opens the area that has the host's directory `root`.
    pub fn new(reviewed: ReviewedSandbox<'_>, root: &Path, start: &'a Tree) -> Result<Self> {
        let layers = match reviewed.record.areas.iter().find(|area| area.target == root) {
            Some(area) => reviewed.store.stack(reviewed.sandbox, area)?,
            None => Stack::new([]),
        };
        Ok(Self { layers, start, parent: None })
    }

    pub fn look_up(&mut self, path: &Path) -> SandboxEntry<'_> {
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
            return SandboxEntry::Directory(None);
        };
        if self.parent.as_ref().is_none_or(|(known, _)| known != parent) {
            self.parent = Some((parent.to_owned(), self.directory(parent)));
        }
        let Some((_, Some(directory))) = &self.parent else { return SandboxEntry::NoParent };
        match directory.find(name) {
            Some((stat, level)) => match (tree::kind(&stat), directory.at(level)) {
                (FileType::Directory, _) => SandboxEntry::Directory(Some(content::permissions(&stat))),
                (FileType::CharacterDevice, _) | (_, Err(_)) => SandboxEntry::Absent,
                (_, Ok(layer)) => SandboxEntry::Written(layer, stat),
            },
            None if directory.opaque => SandboxEntry::Absent,
            None if self.start.directory(path).is_some() => SandboxEntry::Directory(None),
            None if self.start.file(path).is_some() => SandboxEntry::Inherited,
            None => SandboxEntry::Absent,
        }
    }

    /// Returns the sandbox's own layers of the directory at `path`, or `None` if it has no directory there.
    pub fn directory(&self, path: &Path) -> Option<Stack> {
        let mut directory = self.layers.descend(Path::new("")).ok()?;
        let mut walked = PathBuf::new();
        for name in path {
            walked.push(name);
            let exists = match directory.find(name) {
                Some((stat, _)) => tree::kind(&stat) == FileType::Directory,
                None => !directory.opaque && self.start.directory(&walked).is_some(),
            };
            if !exists {
                return None;
            }
            directory = directory.child(name).ok()?;
        }
        Some(directory)
    }
}
