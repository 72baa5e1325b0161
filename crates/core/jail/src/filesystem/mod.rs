//! Builds the sandbox's root and moves into it.
//!
//! Sources, masks and overlays are first laid out under short names on a tmpfs, the stage, which keeps
//! the user's paths out of mount options. The root is one directory of the stage, and the rest is dropped.
//!
//! This module has the order of the work. [`stage`] lays out the sources and overlays, [`entries`] puts each
//! entry of the plan into the root, and [`mounts`] wraps the system calls.

mod entries;
mod mounts;
mod stage;

use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use gabion_base::{Context, Result, tree};
use rustix::fs::{self, CWD, OFlags};
use rustix::mount::{self, MountAttrFlags};

use crate::plan::{Entry, NESTED_ROOT, Plan};
use crate::sys;
use mounts::{DIRECTORY_MODE, READ_ONLY, mount_tmpfs};

pub use entries::GENERATED_FILE_TIME;
pub(crate) use mounts::{clone_mounts, make_mounts_private};
pub use stage::{OverlayHandle, drop_lookup_cache};

/// The mount point of the stage. This directory always exists, and never holds anything that a sandbox is
/// given.
const STAGE: &str = "/proc/sys";
/// The sandbox's root, relative to the stage. The stage is the current directory throughout.
const ROOT: &str = "root";

/// The sandbox's root while it is being built.
pub(crate) struct RootBuilder {
    /// The directories that were made here, with no mount or link at or above them. Paths in these need no
    /// checking.
    fresh_directories: Vec<PathBuf>,
    /// The sandbox's own directories that it has written to before, as paths in the stage.
    inherited_directories: Vec<PathBuf>,
    /// How many names [`Self::unused_name`] has handed out.
    names_used: usize,
}

impl RootBuilder {
    /// Mounts the stage, makes it the current directory, and makes an empty root in it.
    pub fn new() -> io::Result<Self> {
        mount_tmpfs(STAGE)?;
        rustix::process::chdir(STAGE)?;
        fs::mkdir(ROOT, DIRECTORY_MODE)?;
        // The new root has to be a mount point (see pivot_root(2)).
        mount::mount_bind(ROOT, ROOT)?;
        Ok(Self { fresh_directories: vec![ROOT.into()], inherited_directories: Vec::new(), names_used: 0 })
    }

    /// Puts the entries into the root, in order.
    pub fn place_all(&mut self, entries: &[Entry]) -> Result<()> {
        for entry in entries {
            self.place(entry).cannot_on("set up the sandbox's", &entry.path)?;
        }
        Ok(())
    }

    /// Builds the rest of `plan`, and makes it this process's root. Returns a handle on each overlay that the
    /// host changes.
    ///
    /// `next_source_mount` gives the mounts of the sources in order, as root prepares them. Where it gives
    /// `None`, the source is reached by its path.
    pub fn finish(
        mut self,
        plan: &Plan,
        next_source_mount: impl FnMut() -> Result<Option<OwnedFd>>,
    ) -> Result<Vec<(OwnedFd, OverlayHandle)>> {
        // The sources and overlays come first, because the entries are mounts of parts of them.
        let handles = stage::stage_sources_and_overlays(plan, next_source_mount)?;
        // An image becomes the root before the plan's entries are placed, or it would cover them.
        if let Some(index) = plan.root {
            self.use_overlay_as_root(Path::new(&stage::overlay_name(index))).cannot("mount the image")?;
        }
        self.inherited_directories = plan
            .inherited
            .iter()
            .filter_map(|path| Some(Path::new(ROOT).join(path.strip_prefix("/").ok()?)))
            .collect();
        self.place_all(&plan.entries)?;
        // The root is sealed only now, because placing an entry makes its mount point.
        seal_root(plan.root.is_some()).cannot("seal the sandbox's root")?;
        // Another kernel's root goes around the sandbox's once that is complete, and is sealed in its turn.
        if !plan.outer.is_empty() {
            self.nest_in_new_root().cannot("make a root for the sandbox's kernel")?;
            self.place_all(&plan.outer)?;
            seal_root(false).cannot("seal the sandbox's root")?;
        }
        // This is last, because it drops the host's mounts and the stage, which every step above needs.
        pivot_into_root().cannot("move into the sandbox's root")?;
        Ok(handles)
    }

    /// Begins a new root, and moves the root that has been built so far to [`NESTED_ROOT`] in it.
    fn nest_in_new_root(&mut self) -> io::Result<()> {
        let parked = self.unused_name();
        let nested = Path::new(ROOT).join(&NESTED_ROOT[1..]);
        fs::mkdir(&parked, DIRECTORY_MODE)?;
        mount::mount_move(ROOT, &parked)?;
        mount_tmpfs(ROOT)?;
        self.fresh_directories = vec![ROOT.into()];
        self.inherited_directories = Vec::new();
        fs::mkdir(&nested, DIRECTORY_MODE)?;
        Ok(mount::mount_move(&parked, &nested)?)
    }

    /// Makes an image's overlay the root, and carries over the top-level directories that have been placed so
    /// far.
    fn use_overlay_as_root(&mut self, overlay: &Path) -> io::Result<()> {
        // This makes `sys`, so that the image's own is covered too.
        self.make_parents(&Path::new(ROOT).join("sys/devices"))?;
        for (name, _) in tree::entries(tree::open_root(Path::new(ROOT))?)? {
            let placed = Path::new(ROOT).join(&name);
            let mount_point = overlay.join(&name);
            // The image must have a real directory there, since the mount would follow a link.
            tree::open(CWD, &mount_point, OFlags::PATH | OFlags::DIRECTORY)?;
            mount::mount_bind_recursive(placed, &mount_point)?;
        }
        self.fresh_directories.clear();
        mount::mount_move(overlay, ROOT)?;
        sys::set_mount_attributes(CWD, Path::new(ROOT), MountAttrFlags::MOUNT_ATTR_NODEV, false, None)
    }

    /// Returns a name that nothing in the stage has.
    fn unused_name(&mut self) -> PathBuf {
        self.names_used += 1;
        format!("e{}", self.names_used).into()
    }
}

/// Makes the parts of the root that lie on the stage read-only. An image's root stays writable, and only its
/// `/dev` and `/sys` are such parts.
fn seal_root(is_image: bool) -> io::Result<()> {
    let make_read_only = |path: &Path| sys::set_mount_attributes(CWD, path, READ_ONLY, false, None);
    if is_image {
        make_read_only(&Path::new(ROOT).join("dev"))?;
        make_read_only(&Path::new(ROOT).join("sys"))
    } else {
        make_read_only(Path::new(ROOT))
    }
}

fn pivot_into_root() -> io::Result<()> {
    rustix::process::chdir(ROOT)?;
    // This stacks the host's root on top of the new one, from where it can be unmounted (see pivot_root(2)).
    rustix::process::pivot_root(".", ".")?;
    mount::unmount(".", mount::UnmountFlags::DETACH)?;
    Ok(rustix::process::chdir("/")?)
}
