//! Lays out a plan's sources and overlays in the stage, which is the current directory.
//!
//! Source N is called `sN`, and overlay N is called `oN`. That overlay's lower layers are `lN.0`, `lN.1` and
//! so on, and its upper layer is `uN`.

use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use gabion_base::{Context, Result, tree};
use rustix::fs::{self, CWD, StatVfsMountFlags};
use rustix::io::Errno;
use rustix::mount::{self, FsPickFlags, MountFlags};
use serde::{Deserialize, Serialize};

use super::mounts::{DIRECTORY_MODE, attach, make_empty};
use crate::mask::write_mask;
use crate::plan::{HostChanges, HostSource, Layer, MountOrigin, Overlay, Plan};

/// The handles go to the host in one message, which can carry only so many descriptors.
const MAX_HANDLES: usize = 240;

/// Says what a descriptor is that the host gets for an overlay.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum OverlayHandle {
    /// The overlay's filesystem context, for [`drop_lookup_cache`].
    Remount { is_writable: bool },
    /// The top directory of the plan's overlay with this index.
    Top(usize),
}

/// Makes an overlay look at its layers anew. It would otherwise go on showing a file that the host has
/// replaced, and missing one that the host has added. Remounting drops every name that nothing has open.
pub fn drop_lookup_cache(overlay: BorrowedFd<'_>, is_writable: bool) -> io::Result<()> {
    if !is_writable {
        mount::fsconfig_set_flag(overlay, "ro")?;
    }
    Ok(mount::fsconfig_reconfigure(overlay)?)
}

fn source_name(index: usize) -> String {
    format!("s{index}")
}

pub(super) fn overlay_name(index: usize) -> String {
    format!("o{index}")
}

/// Returns the path that leads to `origin` from the stage.
pub(super) fn staged_path(origin: &MountOrigin) -> PathBuf {
    // `join` would add a trailing slash for an empty `rest`, which a file does not allow.
    let below = |name: String, rest: &Path| Path::new(&name).iter().chain(rest).collect();
    match origin {
        MountOrigin::Public(path) => path.clone(),
        MountOrigin::Source(index, rest) => below(source_name(*index), rest),
        MountOrigin::Overlay(index, rest) => below(overlay_name(*index), rest),
    }
}

/// Stages every source and mounts every overlay. Returns a handle on each overlay that the host changes.
pub(super) fn stage_sources_and_overlays(
    plan: &Plan,
    mut next_source_mount: impl FnMut() -> Result<Option<OwnedFd>>,
) -> Result<Vec<(OwnedFd, OverlayHandle)>> {
    // The masks need no source, so the layers are staged while the sources are still on their way.
    let mut overlays = Vec::with_capacity(plan.overlays.len());
    for (index, overlay) in plan.overlays.iter().enumerate() {
        let lower_layers = stage_lower_layers(index, overlay)?;
        overlays.push((index, overlay, lower_layers));
    }
    // Each overlay is mounted as soon as its last source has come, while the host prepares the next ones.
    overlays.sort_by_key(|(_, overlay, _)| overlay.last_source());
    let mut pending_sources = plan.sources.iter().enumerate().peekable();
    let mut handles = Vec::new();
    for (index, overlay, lower_layers) in overlays {
        if let Some(last_needed) = overlay.last_source() {
            while let Some((position, source)) =
                pending_sources.next_if(|(position, _)| *position <= last_needed)
            {
                stage_source(position, source, next_source_mount()?).cannot_on("reach", &source.path)?;
            }
        }
        mount_overlay(index, overlay, &lower_layers)?;
        let handle = open_handle(index, overlay, handles.len());
        if let Some(handle) = handle.cannot_on("open the overlay of", &overlay.label)? {
            handles.push(handle);
        }
    }
    for (position, source) in pending_sources {
        stage_source(position, source, next_source_mount()?).cannot_on("reach", &source.path)?;
    }
    Ok(handles)
}

/// Gives a source its name in the stage: as the mount that the host sent, or else as a link to its path.
fn stage_source(index: usize, source: &HostSource, tree: Option<OwnedFd>) -> rustix::io::Result<()> {
    let name = PathBuf::from(source_name(index));
    let Some(tree) = tree else { return fs::symlink(&source.path, name) };
    make_empty(&name, source.is_directory)?;
    attach(&tree, CWD, &name)
}

/// Stages an overlay's lower layers, and returns their names as the `lowerdir` option lists them.
fn stage_lower_layers(index: usize, overlay: &Overlay) -> Result<String> {
    let mut names = Vec::new();
    for (position, layer) in overlay.layers.iter().enumerate() {
        let name = format!("l{index}.{position}");
        match layer {
            Layer::Stored(origin) => fs::symlink(staged_path(origin), &name).cannot("stage a layer")?,
            Layer::Mask(entries) => {
                fs::mkdir(&name, DIRECTORY_MODE).cannot("stage a layer")?;
                let directory = tree::open_dir(CWD, &name).cannot("stage a layer")?;
                write_mask(directory.as_fd(), entries, None)?;
            }
        }
        names.push(name);
    }
    Ok(names.join(":"))
}

fn mount_overlay(index: usize, overlay: &Overlay, lower_layers: &str) -> Result<()> {
    // `userxattr` is what lets an ordinary user's overlay record removed directories.
    let mut options = format!("userxattr,xino=off,index=off,lowerdir={lower_layers}");
    if let Some(upper) = &overlay.upper {
        let upper_name = format!("u{index}");
        fs::symlink(staged_path(&MountOrigin::Source(upper.source, upper.changes.clone())), &upper_name)
            .cannot("stage a layer")?;
        options += &format!(",upperdir={upper_name},workdir={}/{}", source_name(upper.source), upper.work);
        if upper.is_volatile {
            options += ",volatile";
        }
    }
    let options = CString::new(options).cannot("name a layer")?;
    let mounted = mount_with_options(&overlay_name(index), &options, overlay.upper.is_some());
    mounted.cannot_on("mount an overlay of", &overlay.label).map_err(|error| {
        let fix = if error.is_out_of_space() {
            "free some space where the state directory is; `gabion prune` may help"
        } else {
            "keep the state directory ($GABION_HOME) on a local disk, not on an overlay, NFS or FUSE"
        };
        error.fix(fix)
    })
}

fn mount_with_options(name: &str, options: &CString, is_writable: bool) -> rustix::io::Result<()> {
    fs::mkdir(name, DIRECTORY_MODE)?;
    mount::mount("overlay", name, "overlay", MountFlags::empty(), options.as_c_str())?;
    // With no room for its work directory, the kernel mounts an overlay read-only, and tells only its own
    // log.
    if is_writable && fs::statvfs(name)?.f_flag.contains(StatVfsMountFlags::RDONLY) {
        return Err(Errno::NOSPC);
    }
    Ok(())
}

/// Opens the descriptor that the host needs for a mounted overlay, if it needs one.
fn open_handle(
    index: usize,
    overlay: &Overlay,
    handles_so_far: usize,
) -> rustix::io::Result<Option<(OwnedFd, OverlayHandle)>> {
    match overlay.host_changes {
        HostChanges::Below if handles_so_far < MAX_HANDLES => {
            let context = mount::fspick(CWD, overlay_name(index), FsPickFlags::FSPICK_CLOEXEC)?;
            Ok(Some((context, OverlayHandle::Remount { is_writable: overlay.upper.is_some() })))
        }
        HostChanges::Through => {
            let top = tree::open_dir(CWD, overlay_name(index))?;
            Ok(Some((top, OverlayHandle::Top(index))))
        }
        HostChanges::Below | HostChanges::Never => Ok(None),
    }
}
