//! The table of nodes, which are the files that the guest has looked up. Each is identified by its names.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use gabion_base::raw;
use rustix::fs::{self, Mode, OFlags, Stat};
use rustix::io::{Errno, Result};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

const ROOT: u64 = 1;
/// A guest with tens of gigabytes of memory could cache this many nodes.
const MAX_NODES: usize = 8 << 20;
/// This bounds the walk to the root, since a hostile guest's renames could make a loop of parents.
const MAX_DEPTH: usize = 1 << 14;
/// A longer path is continued from an open directory, so that it stays below `PATH_MAX`.
const MAX_PATH_LENGTH: usize = 3500;

/// A parent's node, and a name in that directory.
type Name = (u64, ByteBuf);

#[derive(Serialize, Deserialize)]
struct Node {
    /// A node has no name once it is deleted, and several once the guest has linked it.
    names: Vec<Name>,
    /// How many lookups the guest has not yet forgotten.
    lookups: u64,
    /// The `S_IFMT` bits of its mode.
    kind: u32,
    /// The inode number that the file had at first. An overlay changes the real number, and so does a copy of the sandbox.
    number: u64,
    /// Whether the host may change the file.
    is_shared: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Nodes {
    all: HashMap<u64, Node>,
    named: HashMap<Name, u64>,
    /// The id that was given out last.
    last: u64,
    /// The mounts whose files the host may change.
    #[serde(with = "raw::list")]
    shared: Vec<PathBuf>,
}

/// Where a node is on the host: a path from the root or, for a very deep node, from a directory on the way to it.
pub struct Location {
    base: Option<OwnedFd>,
    pub path: PathBuf,
}

impl Location {
    /// Returns the directory that `path` is relative to.
    pub fn base(&self) -> BorrowedFd<'_> {
        self.base.as_ref().map_or(fs::CWD, AsFd::as_fd)
    }

    pub fn open(&self, flags: OFlags, mode: u32) -> Result<OwnedFd> {
        fs::openat(
            self.base(),
            &self.path,
            flags | OFlags::NOFOLLOW | OFlags::CLOEXEC | OFlags::NOCTTY,
            Mode::from_raw_mode(mode),
        )
    }
}

fn key(parent: u64, name: &OsStr) -> Name {
    (parent, ByteBuf::from(name.as_bytes()))
}

/// Mixes the device into the inode number, since the guest sees only one device. Git keeps only the low 32 bits, so
/// those stay the host's.
#[allow(clippy::unnecessary_cast)]
fn inode_number_of(stat: &Stat) -> u64 {
    stat.st_ino as u64 ^ ((stat.st_dev as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 44 << 32)
}

impl Nodes {
    pub fn new(shared: Vec<PathBuf>) -> Self {
        let root = Node { names: Vec::new(), lookups: 1, kind: libc::S_IFDIR, number: 1, is_shared: false };
        Self { all: HashMap::from([(ROOT, root)]), named: HashMap::new(), last: ROOT, shared }
    }

    pub fn shared(&self) -> &[PathBuf] {
        &self.shared
    }

    pub fn is_shared(&self, node: u64) -> bool {
        self.all.get(&node).is_some_and(|node| node.is_shared)
    }

    pub fn kind(&self, node: u64) -> Result<u32> {
        self.all.get(&node).map(|node| node.kind).ok_or(Errno::STALE)
    }

    /// Returns the inode number that the guest is shown.
    pub fn inode_number(&self, node: u64, stat: &Stat) -> u64 {
        self.all.get(&node).map_or_else(|| inode_number_of(stat), |node| node.number)
    }

    /// Fails with `ESTALE` for an unknown node, and with `ENOENT` for one that has no name.
    pub fn locate(&self, mut node: u64) -> Result<Location> {
        let mut names = Vec::new();
        while node != ROOT {
            let current = self.all.get(&node).ok_or(Errno::STALE)?;
            if names.len() >= MAX_DEPTH {
                return Err(Errno::NOENT);
            }
            let (parent, name) = current.names.first().ok_or(Errno::NOENT)?;
            names.push(OsStr::from_bytes(name));
            node = *parent;
        }
        let mut location = Location { base: None, path: "/".into() };
        for name in names.into_iter().rev() {
            if location.path.as_os_str().len() > MAX_PATH_LENGTH {
                location = Location {
                    base: Some(location.open(OFlags::PATH | OFlags::DIRECTORY, 0)?),
                    path: PathBuf::new(),
                };
            }
            location.path.push(name);
        }
        Ok(location)
    }

    pub fn locate_child(&self, parent: u64, name: &OsStr) -> Result<Location> {
        self.locate(parent).map(|Location { base, path }| Location { base, path: path.join(name) })
    }

    /// Counts one more lookup of the node that has this name, and returns it. A new file gets a new node.
    pub fn record_lookup(&mut self, parent: u64, name: &OsStr, path: &Path, stat: &Stat) -> Result<u64> {
        let kind = stat.st_mode & libc::S_IFMT;
        // The host may have put another file there. In an overlay, a new number can also be the same file copied up.
        let is_outside_overlay =
            || fs::statfs(path).is_ok_and(|disk| disk.f_type != libc::OVERLAYFS_SUPER_MAGIC);
        let is_replaced = |node: &Node| {
            node.is_shared
                && kind == libc::S_IFREG
                && node.number != inode_number_of(stat)
                && is_outside_overlay()
        };
        if let Some(&id) = self.named.get(&key(parent, name))
            && let Some(node) = self.all.get_mut(&id)
            && node.kind == kind
            && !is_replaced(node)
        {
            node.lookups += 1;
            return Ok(id);
        }
        if self.all.len() >= MAX_NODES {
            return Err(Errno::NFILE);
        }
        let is_shared = self.is_shared(parent) || self.shared.iter().any(|shared| shared == path);
        self.last += 1;
        self.all.insert(
            self.last,
            Node { names: Vec::new(), lookups: 1, kind, number: inode_number_of(stat), is_shared },
        );
        self.add_name(self.last, parent, name);
        Ok(self.last)
    }

    /// Gives a node a name, and takes that name from any node that had it.
    pub fn add_name(&mut self, id: u64, parent: u64, name: &OsStr) {
        self.remove_name(parent, name);
        if let Some(node) = self.all.get_mut(&id) {
            node.names.push(key(parent, name));
            self.named.insert(key(parent, name), id);
        }
    }

    /// Removes a name, and returns the node that had it.
    pub fn remove_name(&mut self, parent: u64, name: &OsStr) -> Option<u64> {
        let name = key(parent, name);
        let id = self.named.remove(&name)?;
        self.all.get_mut(&id)?.names.retain(|other| *other != name);
        Some(id)
    }

    /// Subtracts `count` lookups from a node, and removes the node when none is left. The root always stays.
    pub fn forget(&mut self, id: u64, count: u64) {
        if id == ROOT {
            return;
        }
        let Some(node) = self.all.get_mut(&id) else { return };
        node.lookups = node.lookups.saturating_sub(count);
        if node.lookups == 0
            && let Some(node) = self.all.remove(&id)
        {
            for name in node.names {
                self.named.remove(&name);
            }
        }
    }
}
