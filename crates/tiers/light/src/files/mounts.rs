//! Opens the directories that a jail's plan would mount, and builds in memory the files that it would make.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use gabion_base::{Context, Error, Result, text, tree};
use gabion_jail::{self as jail, Entry, Grant, Layer, MaskEntry, MaskKind, MountOrigin, Plan};

use super::handle::Device;
use super::layers::{Content, Directory, ITSELF, Level, MemoryEntry, has_other_spelling};

/// A stack of layers. A plain bind mount is a stack of one.
pub(super) struct Overlay {
    pub top: Directory,
    /// The directory in which drafts are made. Only an overlay that has lower layers needs it.
    pub work: Option<OwnedFd>,
    /// The users whose files count as the workload's, who are the owners of the layers' top directories. It
    /// is `None` where the kernel checks access.
    pub owners: Option<Vec<u32>>,
}

/// The part of an overlay that appears at a mount point.
pub(super) struct Mount {
    pub overlay: Arc<Overlay>,
    /// The directory of the overlay that holds the mounted file, and the file's name in that directory.
    pub slot: (PathBuf, OsString),
    pub is_writable: bool,
}

/// The state for opening one plan.
struct Opener<'a> {
    plan: &'a Plan,
    is_privileged: bool,
    grants: Vec<Grant>,
}

/// Returns the mounts by their mount points, and the paths of the host to which the process must keep access.
pub(super) fn open(plan: &Plan, is_privileged: bool) -> Result<(BTreeMap<PathBuf, Mount>, Vec<Grant>)> {
    let mut opener = Opener { plan, is_privileged, grants: Vec::new() };
    let mut overlays = Vec::new();
    for overlay in &plan.overlays {
        overlays.push(Arc::new(opener.open_overlay(overlay)?));
    }
    let mut mounts = BTreeMap::new();
    for entry in &plan.entries {
        mounts.insert(entry.path.clone(), opener.open_mount(entry, &overlays)?);
    }
    Ok((mounts, opener.grants))
}

/// Splits `path` into its directory and its name. The top of an overlay has the name [`ITSELF`].
fn split_path(path: &Path) -> (PathBuf, OsString) {
    (path.parent().unwrap_or(path).to_owned(), path.file_name().unwrap_or(ITSELF.as_ref()).to_owned())
}

/// Returns a read-only mount of one entry that is in memory.
fn memory_mount(mode: u32, content: Content) -> Mount {
    let top = Directory {
        lower: vec![Level::InMemory(Arc::new(MemoryEntry::new(mode, content)))],
        ..Directory::default()
    };
    Mount {
        overlay: Arc::new(Overlay { top, work: None, owners: None }),
        slot: split_path(Path::new("")),
        is_writable: false,
    }
}

impl Opener<'_> {
    fn host_path(&self, origin: &MountOrigin) -> Result<PathBuf> {
        match origin {
            MountOrigin::Public(path) => Ok(path.clone()),
            MountOrigin::Source(index, inner) => {
                Ok(gabion_policy::paths::join(&self.plan.sources[*index].path, inner))
            }
            MountOrigin::Overlay(..) => Err(Error::new("an overlay cannot be a layer")),
        }
    }

    fn open_directory(&mut self, path: &Path, is_writable: bool) -> Result<OwnedFd> {
        self.grants.push(Grant { path: path.to_owned(), is_writable });
        tree::open_root(path).cannot_on("open", path)
    }

    /// Returns the owner of `name` in each layer on disk, or `None` if the kernel checks this process's access.
    fn owners(&self, top: &Directory, name: &OsStr) -> Option<Vec<u32>> {
        if !self.is_privileged {
            return None;
        }
        let lower = top.lower.iter().filter_map(|level| match level {
            Level::OnDisk(directory) => Some(directory),
            Level::InMemory(_) => None,
        });
        let owner = |directory: &Arc<OwnedFd>| tree::stat_entry(directory, name).ok().map(|stat| stat.st_uid);
        Some(lower.chain(&top.upper).filter_map(owner).collect())
    }

    fn open_overlay(&mut self, overlay: &jail::Overlay) -> Result<Overlay> {
        let mut top = Directory::default();
        let mut masked = Vec::new();
        for layer in &overlay.layers {
            top.lower.push(match layer {
                Layer::Stored(origin) => {
                    Level::OnDisk(Arc::new(self.open_directory(&self.host_path(origin)?, false)?))
                }
                Layer::Mask(entries) => {
                    masked.extend(entries.iter().map(|entry| &entry.path));
                    Level::InMemory(build_mask(entries))
                }
            });
        }
        if let Some(Level::OnDisk(host)) = top.lower.last() {
            top.folds_case = masked.iter().any(|path| has_other_spelling(host, path));
        }
        let mut work = None;
        if let Some(upper) = &overlay.upper {
            let source = &self.plan.sources[upper.source].path;
            top.upper = Some(Arc::new(self.open_directory(&source.join(&upper.changes), true)?));
            work = Some(self.open_directory(&source.join(&upper.work), true)?);
        }
        Ok(Overlay { owners: self.owners(&top, ITSELF.as_ref()), top, work })
    }

    fn open_mount(&mut self, Entry { path, content }: &Entry, overlays: &[Arc<Overlay>]) -> Result<Mount> {
        Ok(match content {
            jail::Content::File(bytes) | jail::Content::Replacement(bytes) => {
                memory_mount(0o444, Content::File(bytes[..].into()))
            }
            jail::Content::Symlink(target) | jail::Content::FixedLink(target) => {
                memory_mount(0o777, Content::Symlink(target.clone()))
            }
            jail::Content::Blank { is_directory: true } => {
                memory_mount(0o555, Content::Directory(BTreeMap::new()))
            }
            jail::Content::Blank { is_directory: false } => memory_mount(0, Content::File(Arc::default())),
            jail::Content::Device => memory_mount(0o666, Content::Device(device_at(path))),
            jail::Content::Bind { from: MountOrigin::Overlay(index, inner), writable, .. } => {
                Mount { overlay: overlays[*index].clone(), slot: split_path(inner), is_writable: *writable }
            }
            jail::Content::Bind { from, is_directory, writable } => {
                self.open_bind(from, *is_directory, *writable)?
            }
            _ => return Err(Error::new(format!("{} needs a kernel", text::path(path)))),
        })
    }

    /// Opens a file or a directory of the host's as an overlay of one layer.
    fn open_bind(&mut self, origin: &MountOrigin, is_directory: bool, is_writable: bool) -> Result<Mount> {
        let source = self.host_path(origin)?;
        let (directory, slot) = if is_directory {
            (self.open_directory(&source, is_writable)?, split_path(Path::new("")))
        } else {
            let (parent, name) = split_path(&source);
            self.grants.push(Grant { path: source.clone(), is_writable: false });
            (tree::open_root(&parent).cannot_on("open", &parent)?, (PathBuf::new(), name))
        };
        let mut top = Directory::default();
        if is_writable {
            top.upper = Some(Arc::new(directory));
        } else {
            top.lower.push(Level::OnDisk(Arc::new(directory)));
        }
        let owners = self.owners(&top, &slot.1);
        Ok(Mount { overlay: Arc::new(Overlay { top, work: None, owners }), slot, is_writable })
    }
}

fn device_at(path: &Path) -> Device {
    match path.file_name().and_then(OsStr::to_str) {
        Some("null") => Device::Null,
        Some("zero") => Device::Zero,
        Some("full") => Device::Full,
        _ => Device::Random,
    }
}

/// Builds a mask's tree in memory. Each entry comes after its parent, so in reverse order every directory is
/// complete when it is reached.
fn build_mask(entries: &[MaskEntry]) -> Arc<MemoryEntry> {
    let mut children: BTreeMap<&Path, BTreeMap<OsString, Arc<MemoryEntry>>> = BTreeMap::new();
    let mut top = None;
    for MaskEntry { path, kind, .. } in entries.iter().rev() {
        let entry = Arc::new(match kind {
            MaskKind::Whiteout => MemoryEntry::new(0, Content::Whiteout),
            MaskKind::Symlink(target) => MemoryEntry::new(0o777, Content::Symlink(target.clone())),
            MaskKind::File { mode, modified, content } => {
                MemoryEntry { mode: *mode, modified: *modified, content: Content::File(content[..].into()) }
            }
            MaskKind::Directory { mode, modified } => {
                let content = Content::Directory(children.remove(path.as_path()).unwrap_or_default());
                MemoryEntry { mode: *mode, modified: *modified, content }
            }
        });
        if let Some(parent) = path.parent()
            && let Some(name) = path.file_name()
        {
            children.entry(parent).or_default().insert(name.to_owned(), entry);
        } else {
            top = Some(entry);
        }
    }
    let top_content = Content::Directory(children.remove(Path::new("")).unwrap_or_default());
    top.unwrap_or_else(|| Arc::new(MemoryEntry::new(0o755, top_content)))
}
