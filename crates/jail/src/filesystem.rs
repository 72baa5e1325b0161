//! Builds the sandbox's root and moves into it.
//!
//! Sources, masks and overlays are first laid out under short names on a tmpfs, the stage, which keeps
//! the user's paths out of mount options. The root is one directory of the stage, and the rest is dropped.

use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use gabion_base::{Context, Error, Result, tree};
use rustix::fs::{self, CWD, FileType, Mode, OFlags};
use rustix::io::Errno;
use rustix::mount::{self, MountAttrFlags, MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags};

use crate::mask::{write_mask, write_new};
use crate::plan::{Content, Entry, Layer, Overlay, Place, Plan};
use crate::sys;

/// Always there, and never the home of anything that a sandbox is given.
const STAGE: &str = "/proc/sys";
const INERT: MountAttrFlags = MountAttrFlags::MOUNT_ATTR_NOSUID.union(MountAttrFlags::MOUNT_ATTR_NODEV);
const READ_ONLY: MountAttrFlags = INERT.union(MountAttrFlags::MOUNT_ATTR_RDONLY);
const DIRECTORY_MODE: Mode = Mode::from_raw_mode(0o755);

pub(crate) fn detach_from_host() -> io::Result<()> {
    Ok(mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?)
}

/// `trees` are the sources as root prepared them. Without them, sources are reached by path.
pub(crate) fn build(plan: &Plan, trees: Vec<OwnedFd>) -> Result<()> {
    let root = prepare_stage().cannot("mount a tmpfs for the sandbox's root")?;
    let mut trees = trees.into_iter();
    for (index, source) in plan.sources.iter().enumerate() {
        let name = PathBuf::from(format!("s{index}"));
        match trees.next() {
            Some(tree) => {
                mount_point(CWD, &name, source.is_directory).and_then(|point| attach(&tree, &point))
            }
            None => std::os::unix::fs::symlink(&source.path, name),
        }
        .cannot_on("reach", &source.path)?;
    }
    for (index, overlay) in plan.overlays.iter().enumerate() {
        mount_overlay(index, overlay)?;
    }
    for (index, entry) in plan.entries.iter().enumerate() {
        place(root.as_fd(), index, entry).cannot_on("set up the sandbox's", &entry.path)?;
    }
    enter(&root).cannot("move into the sandbox's root")
}

fn prepare_stage() -> io::Result<OwnedFd> {
    mount::mount("tmpfs", STAGE, "tmpfs", MountFlags::NOSUID | MountFlags::NODEV, c"mode=755")?;
    rustix::process::chdir(STAGE)?;
    fs::mkdir("root", DIRECTORY_MODE)?;
    mount::mount_bind("root", "root")?;
    Ok(tree::open_root(Path::new("root"))?)
}

fn staged(place: &Place) -> PathBuf {
    let below =
        |name: String, rest: &Path| [Path::new(&name), rest].iter().flat_map(|path| path.iter()).collect();
    match place {
        Place::Public(path) => path.clone(),
        Place::Source(index, rest) => below(format!("s{index}"), rest),
        Place::Overlay(index, rest) => below(format!("o{index}"), rest),
    }
}

fn mount_overlay(index: usize, overlay: &Overlay) -> Result<()> {
    let mut lowers = Vec::new();
    for (position, layer) in overlay.layers.iter().enumerate() {
        let name = format!("l{index}.{position}");
        match layer {
            Layer::Stored(place) => fs::symlink(staged(place), &name).cannot("stage a layer")?,
            Layer::Mask(entries) => {
                let layer = fs::mkdir(&name, DIRECTORY_MODE).and_then(|()| tree::open_dir(CWD, &name));
                write_mask(layer.cannot("stage a layer")?.as_fd(), entries, None)?;
            }
        }
        lowers.push(name);
    }
    // `userxattr` is what lets an ordinary user's overlay record removed directories.
    let mut options = format!("userxattr,xino=off,lowerdir={}", lowers.join(":"));
    if let Some(upper) = &overlay.upper {
        // Without `volatile`, unmounting syncs the whole filesystem that holds the changes.
        options +=
            &format!(",volatile,upperdir=s{0}/{1},workdir=s{0}/{2}", upper.source, upper.changes, upper.work);
    }
    let (name, options) = (format!("o{index}"), CString::new(options).cannot("name a layer")?);
    fs::mkdir(&name, DIRECTORY_MODE)
        .and_then(|()| mount::mount("overlay", &name, "overlay", MountFlags::empty(), options.as_c_str()))
        .cannot_on("mount an overlay of", &overlay.label)
        .map_err(|error: Error| {
            error.fix(
                "keep the state directory ($GABION_HOME) on a local disk, not on an overlay, NFS or FUSE",
            )
        })
}

fn place(root: BorrowedFd<'_>, index: usize, entry: &Entry) -> io::Result<()> {
    let path = entry.path.strip_prefix("/").map_err(io::Error::other)?;
    let spare = PathBuf::from(format!("e{index}"));
    let bind = |from: &Path, is_directory: bool, attributes: MountAttrFlags| {
        attach(&copy_of(CWD, from, attributes)?, &mount_point(root, path, is_directory)?)
    };
    // What is to be covered may be in a live project, where nothing must be made.
    let cover = |from: &Path| match tree::open(root, path, OFlags::PATH) {
        Err(Errno::NOENT) => Ok(()),
        point => attach(&copy_of(CWD, from, READ_ONLY)?, &point?),
    };
    let fresh = |filesystem: &str, flags: MountFlags, options: &str| {
        mount_point(root, path, true)?;
        let (target, options) = (Path::new("root").join(path), CString::new(options)?);
        Ok(mount::mount(filesystem, target, filesystem, flags | MountFlags::NOSUID, options.as_c_str())?)
    };
    match &entry.content {
        Content::Directory => mount_point(root, path, true).map(drop),
        Content::File(content) => in_parent(root, path, |dir, name| write_new(dir, name, 0o644, content)),
        Content::Symlink(target) => in_parent(root, path, |dir, name| Ok(fs::symlinkat(target, dir, name)?)),
        Content::Bind { from, is_directory, writable } => {
            bind(&staged(from), *is_directory, if *writable { INERT } else { READ_ONLY })
        }
        Content::Device => bind(&entry.path, false, READ_ONLY - MountAttrFlags::MOUNT_ATTR_NODEV),
        Content::Blank { is_directory: false } => cover(Path::new("/dev/null")),
        Content::Blank { is_directory: true } => {
            fs::mkdir(&spare, Mode::from_raw_mode(0o555))?;
            cover(&spare)
        }
        Content::Replacement(content) => {
            write_new(CWD, &spare, 0o644, content)?;
            cover(&spare)
        }
        Content::Pin { read_only } => {
            let point = tree::open(root, path, OFlags::PATH | OFlags::NOFOLLOW)?;
            attach(
                &copy_of(point.as_fd(), Path::new(""), if *read_only { READ_ONLY } else { INERT })?,
                &point,
            )
        }
        Content::Processes => fresh("proc", MountFlags::NODEV | MountFlags::NOEXEC, ""),
        Content::Terminals => fresh("devpts", MountFlags::NOEXEC, "ptmxmode=666,mode=620,max=256"),
        Content::SharedMemory { size } => {
            fresh("tmpfs", MountFlags::NODEV, &format!("mode=1777,size={size}"))
        }
    }
}

/// A detached copy of the mounts at and below `path`.
pub(crate) fn copy_of(dir: BorrowedFd<'_>, path: &Path, attributes: MountAttrFlags) -> io::Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_RECURSIVE
        | OpenTreeFlags::AT_EMPTY_PATH;
    let copy = mount::open_tree(dir, path, flags)?;
    sys::set_mount_attributes(copy.as_fd(), attributes, true, None)?;
    Ok(copy)
}

fn attach(tree: &OwnedFd, point: &OwnedFd) -> io::Result<()> {
    let by_descriptor = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    Ok(mount::move_mount(tree, "", point, "", by_descriptor)?)
}

/// Opens `path`, making it and its parents if need be. A link on the way is an error: the project's
/// links must not steer a mount.
fn mount_point(root: BorrowedFd<'_>, path: &Path, is_directory: bool) -> io::Result<OwnedFd> {
    match tree::open(root, path, OFlags::PATH) {
        Err(Errno::NOENT) => in_parent(root, path, |dir, name| {
            if is_directory {
                fs::mkdirat(dir, name, DIRECTORY_MODE)?;
            } else {
                fs::mknodat(dir, name, FileType::RegularFile, Mode::from_raw_mode(0o644), 0)?;
            }
            Ok(tree::open(dir, name, OFlags::PATH)?)
        }),
        opened => Ok(opened?),
    }
}

fn in_parent<T>(
    root: BorrowedFd<'_>,
    path: &Path,
    action: impl FnOnce(BorrowedFd<'_>, &Path) -> io::Result<T>,
) -> io::Result<T> {
    let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
        return Err(io::ErrorKind::InvalidInput.into());
    };
    action(mount_point(root, parent, true)?.as_fd(), Path::new(name))
}

fn enter(root: &OwnedFd) -> io::Result<()> {
    sys::set_mount_attributes(root.as_fd(), READ_ONLY, false, None)?;
    rustix::process::fchdir(root)?;
    // This stacks the host's root on top of the new one, from where it can be unmounted.
    rustix::process::pivot_root(".", ".")?;
    mount::unmount(".", mount::UnmountFlags::DETACH)?;
    Ok(rustix::process::chdir("/")?)
}
