//! Finds or makes the directories that hold a sandbox's writes. A sandbox that has run before goes on in its old ones.

use std::cell::OnceCell;
use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use gabion_base::{Context, Result, Time, entry, tree};
use gabion_jail::{Ids, MaskEntry, Upper, write_mask};
use gabion_policy::paths::{below, is_within};
use gabion_store::{Area, AreaKind, Sandbox, Stack, StoredPath};
use gabion_view::{ImageView, Request, Role};
use rustix::fs::{self, AtFlags, FileType, Mode};

/// The index of the sandbox's own directory among a plan's sources.
pub(super) const SANDBOX_SOURCE: usize = 0;
/// How deep a directory is searched for files of the sandbox's own.
const MAX_SEARCH_DEPTH: usize = 16;

/// Says where a sandbox keeps its writes, and how.
#[derive(Clone, Copy)]
pub struct AreaStorage<'a> {
    pub sandbox: &'a Sandbox,
    /// How many starts the sandbox has had before.
    pub generation: u32,
    /// Only a lasting sandbox's writes are synced to the disk.
    pub is_lasting: bool,
}

/// The areas of one start. The paths of their directories are relative to the sandbox's directory.
pub(super) struct Areas<'a> {
    storage: AreaStorage<'a>,
    request: &'a Request<'a>,
    /// The areas that this start mounts.
    mounted: Vec<Area>,
    /// The directory for the writes to an image's root, once it exists.
    image_root: OnceCell<PathBuf>,
}

impl<'a> Areas<'a> {
    pub fn new(storage: AreaStorage<'a>, request: &'a Request<'a>) -> Self {
        Self { storage, request, mounted: Vec::new(), image_root: OnceCell::new() }
    }

    /// Lets a workload that runs as another user reach into the sandbox's directory. Returns that directory.
    pub fn make_sandbox_searchable(&self) -> Result<&'a Path> {
        let sandbox = self.storage.sandbox;
        if self.request.identity.remapped.is_some() {
            fs::fchmod(sandbox, Mode::from_raw_mode(0o711)).cannot_on("open up", sandbox.path())?;
        }
        Ok(sandbox.path())
    }

    fn earlier_area(&self, target: &Path) -> Option<&'a Area> {
        self.request.past.areas.iter().find(|area| area.target == target)
    }

    /// Returns the directory that took an earlier start's writes to `target`, if it still exists.
    fn earlier_directory(&self, target: &Path) -> Option<&'a Path> {
        let upper = self.earlier_area(target)?.upper.as_ref()?.0.as_path();
        if tree::open_dir(self.storage.sandbox, upper).is_ok() { Some(upper) } else { None }
    }

    /// Whether an earlier start or a snapshot left anything at `target`. A share there needs an overlay to itself.
    pub fn has_earlier_writes(&self, target: &Path) -> bool {
        self.earlier_area(target).is_some_and(|area| !area.layers.is_empty())
            || self.earlier_directory(target).is_some()
    }

    /// Returns the directories of the layers that an earlier start or a snapshot left at `target`, topmost first.
    pub fn earlier_layers(&self, target: &Path) -> Vec<PathBuf> {
        let Some(area) = self.earlier_area(target) else { return Vec::new() };
        area.layers.iter().map(|id| self.request.store.layer_path(id)).collect()
    }

    /// Whether the sandbox has files of its own at a path in its home where the host has since come to have a tool.
    pub fn would_hide_own_files(&self, home: &Path, tool: &Path) -> bool {
        let Some(home_area) = self.earlier_area(home) else { return false };
        let Some(relative) = below(tool, home) else { return false };
        if self.earlier_area(tool).is_some() {
            return false;
        }
        let Ok(home_stack) = self.request.store.stack(self.storage.sandbox, home_area) else { return false };
        home_stack.descend(relative).is_ok_and(|directory| contains_file(&directory, MAX_SEARCH_DEPTH))
    }

    /// Finds or makes the directory for the writes to `target`. A new one has the mode of the layer below it, if there is one.
    pub fn changes_directory(
        &self,
        target: &Path,
        name: &str,
        mode: u32,
        modified: Option<Time>,
    ) -> Result<PathBuf> {
        if let Some(earlier) = self.earlier_directory(target) {
            return Ok(earlier.to_owned());
        }
        let top_layer = self.earlier_layers(target).first().and_then(|layer| fs::stat(layer).ok());
        let mode = top_layer.map_or(mode, |stat| stat.st_mode & 0o7777);
        self.make_directory(name, mode, modified).map(PathBuf::from)
    }

    /// Finds or makes the directory for the writes to an image's root. It belongs to the image's user `root`.
    pub fn image_root_directory(&self, image: &ImageView) -> Result<PathBuf> {
        if let Some(directory) = self.image_root.get() {
            return Ok(directory.clone());
        }
        let sandbox = self.storage.sandbox;
        let directory = self.changes_directory(Path::new("/"), "root", 0o755, None)?;
        chown_to_root((sandbox.as_fd(), directory.as_os_str()), image)
            .cannot_on("make", sandbox.path().join(&directory))?;
        Ok(self.image_root.get_or_init(|| directory).clone())
    }

    /// Finds or makes a directory in the [`Self::image_root_directory`], for another overlay's writes.
    pub fn directory_in_image_root(&self, image: &ImageView, name: &str) -> Result<PathBuf> {
        let sandbox = self.storage.sandbox;
        let root = self.image_root_directory(image)?;
        let make = || -> io::Result<()> {
            let parent = tree::open_dir(sandbox, &root)?;
            if fs::mkdirat(&parent, name, Mode::RWXU).is_ok() {
                fs::chmodat(&parent, name, Mode::from_raw_mode(0o755), AtFlags::empty())?;
                chown_to_root((parent.as_fd(), name.as_ref()), image)?;
            }
            // Opening it proves that it is a directory, and no link.
            tree::open_dir(parent, name)?;
            Ok(())
        };
        make().cannot_on("make", sandbox.path().join(&root).join(name))?;
        Ok(root.join(name))
    }

    /// Makes a directory for the workload, and returns its name. After the first start, that ends in the generation.
    fn make_directory(&self, name: &str, mode: u32, modified: Option<Time>) -> Result<String> {
        let AreaStorage { sandbox, generation, .. } = self.storage;
        let name = if generation == 0 { name.to_owned() } else { format!("{name}.{generation}") };
        let make = || -> io::Result<()> {
            fs::mkdirat(sandbox, &name, Mode::from_raw_mode(mode))?;
            // The umask may have cleared some bits.
            if mode != 0o700 {
                fs::chmodat(sandbox, &name, Mode::from_raw_mode(mode), AtFlags::empty())?;
            }
            let slot = (sandbox.as_fd(), name.as_ref());
            if let Some(Ids { uid, gid }) = self.request.identity.remapped {
                entry::set_owner(slot, (uid, gid))?;
            }
            if let Some(time) = modified {
                entry::set_time(slot, time)?;
            }
            Ok(())
        };
        make().cannot_on("make", sandbox.path().join(&name))?;
        Ok(name)
    }

    /// Makes the work directory that an overlay needs beside `changes`, and returns both as its upper layer.
    pub fn make_upper(&self, changes: PathBuf, overlay_index: usize) -> Result<Upper> {
        let work = self.make_directory(&format!("work-{overlay_index}"), 0o700, None)?;
        Ok(Upper { source: SANDBOX_SOURCE, changes, work, is_volatile: !self.storage.is_lasting })
    }

    /// Writes an overlay's layer of masks, which lasts for this start only, and returns its directory.
    pub fn store_masks(&self, entries: &[MaskEntry], overlay_index: usize) -> Result<PathBuf> {
        let sandbox = self.storage.sandbox;
        let name = self.make_directory(&format!("masks-{overlay_index}"), 0o700, None)?;
        let directory = tree::open_dir(sandbox, &name).cannot_on("open", sandbox.path().join(&name))?;
        write_mask(directory.as_fd(), entries, self.request.identity.remapped)?;
        Ok(name.into())
    }

    /// Records that this start's writes to `target` go to `directory`.
    pub fn record(&mut self, target: &Path, role: Role, directory: PathBuf) {
        let part = match role {
            Role::Workspace if is_within(target, self.request.workspace) => AreaKind::Project,
            Role::Workspace => AreaKind::Git,
            _ => AreaKind::Other,
        };
        let layers = self.earlier_area(target).map(|area| area.layers.clone()).unwrap_or_default();
        self.mounted.push(Area {
            target: target.to_owned(),
            part,
            upper: Some(StoredPath(directory)),
            layers,
        });
    }

    /// Returns the mounted areas, and then the earlier ones that hold writes and are not mounted this time.
    pub fn into_all(self) -> Vec<Area> {
        let is_left_out = |area: &&Area| {
            self.has_earlier_writes(&area.target)
                && self.mounted.iter().all(|mounted| mounted.target != area.target)
        };
        let left_out: Vec<Area> = self.request.past.areas.iter().filter(is_left_out).cloned().collect();
        [self.mounted, left_out].concat()
    }
}

/// Gives a file to the host's ids that stand for `root` in the image.
fn chown_to_root(slot: entry::EntryRef<'_>, image: &ImageView) -> io::Result<()> {
    let Ids { uid, gid } = image.base.map.on_host(Ids::ROOT, Ids::of_caller());
    entry::set_owner(slot, (uid, gid))
}

/// Whether there is a regular file in `directory`, or up to `depth` levels below it.
fn contains_file(directory: &Stack, depth: usize) -> bool {
    directory.entries().unwrap_or_default().into_iter().any(|(name, (file_type, _))| match file_type {
        FileType::RegularFile => true,
        FileType::Directory => {
            depth > 0 && directory.child(&name).is_ok_and(|child| contains_file(&child, depth - 1))
        }
        _ => false,
    })
}
