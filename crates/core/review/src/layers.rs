//! Compares two stacks of layers that share their lowest layers, which are called the foundation here. A child's review
//! and the server's diff both use this.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::os::fd::{BorrowedFd, OwnedFd};

use gabion_base::tree;
use gabion_store::Stack;
use rustix::fs::{FileType, Stat};
use rustix::io::Result;

use crate::content;

/// One directory, as some layers over a foundation show it.
pub struct Overlay {
    pub(crate) stack: Stack,
    /// The first level of the stack that belongs to the foundation.
    foundation: usize,
}

/// An entry of an [`Overlay`], in the topmost layer that has it.
pub struct Entry<'a> {
    pub directory: BorrowedFd<'a>,
    pub stat: Stat,
    pub level: usize,
    pub is_in_foundation: bool,
}

impl Entry<'_> {
    pub fn is_directory(&self) -> bool {
        tree::kind(&self.stat) == FileType::Directory
    }

    /// Whether the other side's entry of this name is the same. Only the content can tell, since a program can keep a
    /// file's size and time. Two directories count as the same only if no layer has touched either.
    pub fn is_same_as(&self, other: &Self, name: &OsStr) -> bool {
        if self.is_in_foundation && other.is_in_foundation {
            return true;
        }
        let is_same_inode = (self.stat.st_dev, self.stat.st_ino) == (other.stat.st_dev, other.stat.st_ino);
        !self.is_directory()
            && (is_same_inode
                || content::are_same(
                    (self.directory, name),
                    &self.stat,
                    (other.directory, name),
                    &other.stat,
                ))
    }
}

impl Overlay {
    /// Stacks `layers` over `foundation`. Both lists have the topmost layer first.
    pub fn new(mut layers: Vec<OwnedFd>, foundation: Vec<OwnedFd>) -> Self {
        let level = layers.len();
        layers.extend(foundation);
        Self { stack: Stack::new(layers), foundation: level }
    }

    /// Returns the names that either overlay has, in order.
    pub fn names_with(&self, other: &Self) -> Result<BTreeSet<OsString>> {
        Ok(self.stack.entries()?.into_keys().chain(other.stack.entries()?.into_keys()).collect())
    }

    pub(crate) fn in_foundation(&self, name: &OsStr) -> Option<Stat> {
        self.stack.find_from(name, self.foundation).map(|(stat, _)| stat)
    }

    /// Whether a layer above the foundation has anything of this name, even a whiteout.
    pub(crate) fn is_layered(&self, name: &OsStr) -> bool {
        self.stack.find(name).is_some_and(|(_, level)| level < self.foundation)
    }

    /// Returns the entry of this name, or `None` if there is none or a whiteout hides it.
    pub fn find(&self, name: &OsStr) -> Option<Entry<'_>> {
        let (stat, level) = self.stack.find(name)?;
        if tree::kind(&stat) == FileType::CharacterDevice {
            return None;
        }
        Some(Entry {
            directory: self.stack.at(level).ok()?,
            stat,
            level,
            is_in_foundation: level >= self.foundation,
        })
    }

    /// Returns the subdirectory `name`, which is empty unless `entry` is a directory.
    pub fn enter(&self, name: &OsStr, entry: Option<&Entry<'_>>) -> Result<Self> {
        let stack =
            if entry.is_some_and(Entry::is_directory) { self.stack.child(name)? } else { Stack::new([]) };
        Ok(Self { stack, foundation: self.foundation })
    }
}
