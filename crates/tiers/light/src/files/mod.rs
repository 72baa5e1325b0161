//! The sandbox's filesystem, which needs no mount. Links and `..` are resolved here, so that no path leads to
//! the host's files. Writes go to the same layers as they would under the kernel's overlay.

mod changes;
mod handle;
mod layers;
mod mounts;
#[cfg(test)]
mod tests;
mod upper;

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::ops::Bound;
use std::path::{Component, Path, PathBuf};
use std::sync::{Arc, Mutex};

use gabion_base::tree;
use gabion_jail::{Grant, Plan};
use rustix::fs::FileType;
pub use rustix::fs::OFlags;
use rustix::io::{Errno, Result};

pub use handle::Handle;
pub use layers::FileInfo;
use layers::{Content, Directory, Level, MemoryEntry, Node};
use mounts::Mount;

const MAX_LINKS: usize = 40;
const MAX_PATH_LENGTH: usize = 4096;

/// The files that a sandbox sees. Every path starts at the sandbox's root, even a relative one.
pub struct Files {
    mounts: BTreeMap<PathBuf, Mount>,
    /// The empty directory that stands for each ancestor of a mount point that no other mount provides.
    placeholder: Arc<MemoryEntry>,
    /// A change holds this lock from looking a name up until it has changed the name.
    change_lock: Mutex<()>,
}

/// Whether a link at the end of a path is followed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FinalLink {
    Follow,
    NoFollow,
}

/// A name in a directory of an overlay, where there may be no file yet.
#[derive(Clone)]
struct Slot<'a> {
    /// The path in the sandbox, with no link in it.
    path: PathBuf,
    mount: Option<&'a Mount>,
    /// The path of the parent directory within the mount's overlay.
    inner: PathBuf,
    parent: Directory,
    name: OsString,
    /// The file that has the name, if any.
    node: Option<Node>,
}

impl Slot<'_> {
    fn existing(&self) -> Result<&Node> {
        self.node.as_ref().ok_or(Errno::NOENT)
    }

    /// Enters the directory that has this name.
    fn contents(&self) -> Result<Directory> {
        if !self.existing()?.info.is_directory() {
            return Err(Errno::NOTDIR);
        }
        self.check_allowed(0o1)?;
        self.parent.enter(&self.name)
    }

    /// Refuses access to another user's file, unless its mode gives `rights` to everyone. The kernel does that
    /// in the other tiers, but if root has started this process, the kernel lets it read anything.
    fn check_allowed(&self, rights: u32) -> Result<()> {
        let node = self.existing()?;
        let workload_owners = self.mount.and_then(|mount| mount.overlay.owners.as_ref());
        let is_foreign = match (workload_owners, node.info.owner) {
            (Some(owners), Some(owner)) => !owners.contains(&owner),
            _ => false,
        };
        if is_foreign && !node.is_upper && node.info.mode & rights == 0 {
            return Err(Errno::ACCESS);
        }
        Ok(())
    }
}

impl Files {
    /// Opens what `plan` would mount. It also returns the paths of the host to which the process must keep
    /// access. `is_privileged` says that root has started the process.
    pub fn new(plan: &Plan, is_privileged: bool) -> gabion_base::Result<(Self, Vec<Grant>)> {
        let (mounts, grants) = mounts::open(plan, is_privileged)?;
        let placeholder = Arc::new(MemoryEntry::new(0o555, Content::Directory(BTreeMap::new())));
        Ok((Self { mounts, placeholder, change_lock: Mutex::default() }, grants))
    }

    pub fn mount_points(&self) -> impl Iterator<Item = &Path> {
        self.mounts.keys().map(PathBuf::as_path)
    }

    /// Returns the mount points below `path`, relative to it.
    fn mounts_below(&self, path: &Path) -> impl Iterator<Item = &Path> {
        let after = self.mounts.range::<Path, _>((Bound::Excluded(path), Bound::Unbounded));
        after.map_while(move |(point, _)| point.strip_prefix(path).ok())
    }

    /// Looks up `name` in the directory `above`, whose contents are `inside`. It crosses mount points.
    fn step<'a>(&'a self, above: &Slot<'a>, inside: Directory, name: &OsStr) -> Result<Slot<'a>> {
        let path = if name.is_empty() { above.path.clone() } else { above.path.join(name) };
        if let Some(mount) = self.mounts.get(&path) {
            let (inner, name) = mount.slot.clone();
            let parent = mount.overlay.top.descend(&inner)?;
            return Ok(Slot { node: parent.find(&name)?, path, mount: Some(mount), inner, parent, name });
        }
        let node = inside.find(name)?;
        if !node.as_ref().is_some_and(|node| node.info.is_directory())
            && self.mounts_below(&path).next().is_some()
        {
            return Ok(self.placeholder(path));
        }
        let inner =
            above.inner.join(&above.name).components().filter(|part| *part != Component::CurDir).collect();
        Ok(Slot { path, mount: above.mount, inner, parent: inside, name: name.to_owned(), node })
    }

    /// Returns an empty, read-only directory at `path`, which is on the way to a mount point.
    fn placeholder(&self, path: PathBuf) -> Slot<'_> {
        let node = Some(Node::in_memory(&self.placeholder));
        Slot {
            path,
            mount: None,
            inner: PathBuf::new(),
            parent: Directory::default(),
            name: OsString::new(),
            node,
        }
    }

    /// Walks `path` from the root, following links. Only its last name may be missing.
    fn resolve(&self, path: &Path, final_link: FinalLink) -> Result<Slot<'_>> {
        let bytes = path.as_os_str().as_encoded_bytes();
        if bytes.len() > MAX_PATH_LENGTH {
            return Err(Errno::NAMETOOLONG);
        }
        let needs_directory = bytes.ends_with(b"/") || bytes.ends_with(b"/.");
        let root = self.step(&self.placeholder("/".into()), Directory::default(), "".as_ref())?;
        let mut current = root.clone();
        let mut ancestors = Vec::new();
        let mut remaining = reversed_names(path);
        let mut links = 0;
        while let Some(name) = remaining.pop() {
            let inside = current.contents()?;
            if name == ".." {
                current = ancestors.pop().unwrap_or(current);
                continue;
            }
            if ancestors.len() >= tree::MAX_DEPTH {
                return Err(Errno::NAMETOOLONG);
            }
            let next = self.step(&current, inside, &name)?;
            let follows = !remaining.is_empty() || final_link == FinalLink::Follow || needs_directory;
            if follows
                && let Some(link) = &next.node
                && link.info.kind == FileType::Symlink
            {
                links += 1;
                if links > MAX_LINKS {
                    return Err(Errno::LOOP);
                }
                let target = link.link_target(&next.name)?;
                if target.is_absolute() {
                    current = root.clone();
                    ancestors.clear();
                }
                remaining.extend(reversed_names(&target));
            } else {
                ancestors.push(current);
                current = next;
            }
        }
        if needs_directory && current.node.as_ref().is_some_and(|node| !node.info.is_directory()) {
            return Err(Errno::NOTDIR);
        }
        Ok(current)
    }

    pub fn stat(&self, path: &Path, final_link: FinalLink) -> Result<FileInfo> {
        Ok(self.resolve(path, final_link)?.existing()?.info)
    }

    /// Returns the form of `path` that has no link in it, and the description of its file.
    pub fn real_path(&self, path: &Path, final_link: FinalLink) -> Result<(PathBuf, FileInfo)> {
        let slot = self.resolve(path, final_link)?;
        let info = slot.existing()?.info;
        Ok((slot.path, info))
    }

    pub fn link_target(&self, path: &Path) -> Result<PathBuf> {
        let slot = self.resolve(path, FinalLink::NoFollow)?;
        slot.existing()?.link_target(&slot.name)
    }

    /// Returns a directory's entries, with its mount points, in the order of their names.
    pub fn list(&self, path: &Path) -> Result<Vec<(OsString, FileInfo)>> {
        let slot = self.resolve(path, FinalLink::Follow)?;
        let inside = slot.contents()?;
        let mut found = inside.list()?;
        for name in self.mounts_below(&slot.path).filter_map(|inner| inner.iter().next()) {
            if let Some(node) = self.step(&slot, inside.clone(), name)?.node {
                found.insert(name.to_owned(), node);
            }
        }
        Ok(found.into_iter().map(|(name, node)| (name, node.info)).collect())
    }

    /// Opens any file but a directory. It heeds the access mode, `CREATE`, `EXCL`, `TRUNC` and `NOFOLLOW`.
    pub fn open(&self, path: &Path, flags: OFlags) -> Result<Handle> {
        let final_link = if flags.intersects(OFlags::NOFOLLOW | OFlags::EXCL) {
            FinalLink::NoFollow
        } else {
            FinalLink::Follow
        };
        let writes = flags.intersects(OFlags::WRONLY | OFlags::RDWR | OFlags::TRUNC);
        let _guard = if writes || flags.contains(OFlags::CREATE) { Some(self.lock_changes()) } else { None };
        let slot = self.resolve(path, final_link)?;
        let node = match &slot.node {
            None if !flags.contains(OFlags::CREATE) => return Err(Errno::NOENT),
            None if path.as_os_str().as_encoded_bytes().ends_with(b"/") => return Err(Errno::ISDIR),
            None => return slot.create(flags),
            Some(_) if flags.contains(OFlags::CREATE | OFlags::EXCL) => return Err(Errno::EXIST),
            Some(node) => node,
        };
        let content = if let Level::InMemory(entry) = &node.level { Some(&entry.content) } else { None };
        match (node.info.kind, content, &node.level) {
            (FileType::Directory, ..) => Err(Errno::ISDIR),
            (FileType::Symlink, ..) => Err(Errno::LOOP),
            (_, Some(Content::Device(device)), _) => Ok(Handle::Device(*device, node.info)),
            (FileType::RegularFile, ..) if writes => slot.open_to_write(flags),
            (_, Some(Content::File(bytes)), _) if node.info.mode != 0 => {
                Ok(Handle::InMemory(bytes.clone(), node.info))
            }
            (FileType::RegularFile, _, Level::OnDisk(directory)) => {
                slot.check_allowed(0o4)?;
                Ok(Handle::OnDisk(tree::open_file(directory, &slot.name)?, node.is_upper))
            }
            // A pipe or a socket of the host's is visible, but cannot be opened.
            _ => Err(Errno::ACCESS),
        }
    }

    /// Returns a file's content. See [`Handle::read_all`] for the meaning of `max_size`.
    pub fn read(&self, path: &Path, max_size: u64) -> Result<Vec<u8>> {
        self.open(path, OFlags::RDONLY)?.read_all(max_size)
    }

    pub fn write(&self, path: &Path, bytes: &[u8]) -> Result<()> {
        self.open(path, OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC)?.write_all(bytes, Some(0))
    }

    pub fn append(&self, path: &Path, bytes: &[u8]) -> Result<()> {
        self.open(path, OFlags::WRONLY | OFlags::CREATE)?.write_all(bytes, None)
    }
}

/// Returns the names in `path`, with each `..`, as a stack that has the first name on top.
fn reversed_names(path: &Path) -> Vec<OsString> {
    let names = path.components().filter(|part| matches!(part, Component::Normal(_) | Component::ParentDir));
    names.rev().map(|part| part.as_os_str().to_owned()).collect()
}
