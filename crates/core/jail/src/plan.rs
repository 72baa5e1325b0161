//! The plan that a jail is built from. It says where everything goes, and holds no policy.

use std::path::PathBuf;

use gabion_base::{Time, raw};
use serde::{Deserialize, Serialize};

use crate::Ids;

/// The path at which the sandbox's root appears inside the root that [`Plan::outer`] describes.
pub const NESTED_ROOT: &str = "/sandbox";
/// The symbolic links that every sandbox has in `/dev`, each with its target.
pub const DEVICE_LINKS: [(&str, &str); 5] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/ptmx", "pts/ptmx"),
    ("/dev/stderr", "/proc/self/fd/2"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
];

/// A description of a sandbox's filesystem, and of the few settings that go with it.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Plan {
    pub hostname: String,
    /// The host's files and directories that the overlays and entries refer to by index.
    pub sources: Vec<HostSource>,
    pub overlays: Vec<Overlay>,
    /// The index of the writable overlay that is the root. Without one, the root starts empty.
    pub root: Option<usize>,
    /// The contents of the root filesystem. Each entry comes after the entries that contain it.
    pub entries: Vec<Entry>,
    /// The root for a program that runs another kernel. If this list has entries, they are the jail's root,
    /// and the sandbox's root is at [`NESTED_ROOT`] inside it.
    pub outer: Vec<Entry>,
    /// The sandbox's own directories that it has written to before. What it left there may be in the way of a
    /// mount.
    #[serde(with = "raw::list")]
    pub inherited: Vec<PathBuf>,
    /// The limit on the size of one file, in bytes.
    pub largest_file: u64,
    /// Whether set-id bits are refused. This is set when some file reaches the host directly, where such a
    /// bit would outlive the sandbox.
    pub forbid_set_id: bool,
    /// The number of cores that programs are told of, if that is not all.
    pub visible_cores: Option<usize>,
}

/// A file or directory of the host that may be private to the caller.
#[derive(Debug, Serialize, Deserialize)]
pub struct HostSource {
    #[serde(with = "raw")]
    pub path: PathBuf,
    pub is_directory: bool,
    /// The host's user whose files the workload should own in this source, when root starts the sandbox.
    pub owner: Option<Ids>,
    /// Whether the launch fails if the source's filesystem cannot give the workload that ownership, because
    /// the sandbox would be useless without it.
    pub must_own: bool,
    /// Whether writes to this source reach the host.
    pub is_written_through: bool,
}

/// An overlay filesystem to mount.
#[derive(Debug, Serialize, Deserialize)]
pub struct Overlay {
    /// The path that the overlay shows. It is used only in error messages.
    #[serde(with = "raw")]
    pub label: PathBuf,
    /// The read-only layers, topmost first.
    pub layers: Vec<Layer>,
    /// The writable layer. Without one, the overlay is read-only.
    pub upper: Option<Upper>,
    pub host_changes: HostChanges,
}

/// How the host changes what an overlay shows while the jail is up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum HostChanges {
    Never,
    /// The lowest layer is a directory of the user's, so the host gets a handle for
    /// [`crate::drop_lookup_cache`].
    Below,
    /// The host gets a descriptor of the overlay's top directory, and writes through it.
    Through,
}

impl Overlay {
    /// Returns the highest index of a source that this overlay needs.
    pub(crate) fn last_source(&self) -> Option<usize> {
        let mut last = self.upper.as_ref().map(|upper| upper.source);
        for layer in &self.layers {
            if let Layer::Stored(MountOrigin::Source(index, _)) = layer {
                last = last.max(Some(*index));
            }
        }
        last
    }
}

/// A read-only layer of an overlay.
#[derive(Debug, Serialize, Deserialize)]
pub enum Layer {
    /// A directory that exists already.
    Stored(MountOrigin),
    /// A layer that the jail writes in memory, to hide or replace files of the layers below it.
    Mask(Vec<MaskEntry>),
}

/// The writable layer of an overlay. Its two directories are in the same source, because the kernel needs
/// them on one mount.
#[derive(Debug, Serialize, Deserialize)]
pub struct Upper {
    /// An index into [`Plan::sources`].
    pub source: usize,
    /// The overlay's `upperdir`, relative to the source.
    #[serde(with = "raw")]
    pub changes: PathBuf,
    /// The overlay's `workdir`, relative to the source.
    pub work: String,
    /// Whether `fsync` does nothing, so that unmounting does not wait for the whole filesystem to be synced.
    pub is_volatile: bool,
}

/// One name in a mask layer.
#[derive(Debug, Serialize, Deserialize)]
pub struct MaskEntry {
    /// The path relative to the layer. An entry is listed after its parent.
    #[serde(with = "raw")]
    pub path: PathBuf,
    pub kind: MaskKind,
    /// The owner as seen inside the sandbox. The default is the project's owner.
    pub owner: Option<Ids>,
}

/// What a mask puts at a name.
#[derive(Debug, Serialize, Deserialize)]
pub enum MaskKind {
    /// The name does not exist, whatever the layers below have.
    Whiteout,
    Directory {
        mode: u32,
        modified: Time,
    },
    File {
        mode: u32,
        modified: Time,
        #[serde(with = "serde_bytes")]
        content: Vec<u8>,
    },
    Symlink(#[serde(with = "raw")] PathBuf),
}

/// Where a bind mount or a layer takes its files from.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum MountOrigin {
    /// A path that every user of the host can reach.
    Public(#[serde(with = "raw")] PathBuf),
    /// A path below an entry of [`Plan::sources`].
    Source(usize, #[serde(with = "raw")] PathBuf),
    /// A path below an entry of [`Plan::overlays`]. The rest of that overlay stays out of reach.
    Overlay(usize, #[serde(with = "raw")] PathBuf),
}

/// One path of the root filesystem, and what goes there.
#[derive(Debug, Serialize, Deserialize)]
pub struct Entry {
    /// An absolute path with no symbolic link in it.
    #[serde(with = "raw")]
    pub path: PathBuf,
    pub content: Content,
}

/// What an [`Entry`] puts at its path.
#[derive(Debug, Serialize, Deserialize)]
pub enum Content {
    /// A generated file with this content.
    File(#[serde(with = "serde_bytes")] Vec<u8>),
    Symlink(#[serde(with = "raw")] PathBuf),
    /// A link that is a mount, so that it cannot be removed or replaced.
    FixedLink(#[serde(with = "raw")] PathBuf),
    /// A bind mount, which includes the mounts below its origin.
    Bind {
        from: MountOrigin,
        is_directory: bool,
        writable: bool,
    },
    /// The host's device of the same path.
    Device,
    /// Covers what is there with a file that cannot be opened, or with an empty directory.
    Blank {
        is_directory: bool,
    },
    /// Covers what is there with a read-only file.
    Replacement(#[serde(with = "serde_bytes")] Vec<u8>),
    /// Mounts what is there onto itself, so that it cannot be renamed or removed.
    Pin {
        read_only: bool,
    },
    /// A new `proc` filesystem.
    Processes,
    /// A new `devpts` filesystem.
    Terminals,
    /// A new `tmpfs` of `size` bytes that every user can write to.
    SharedMemory {
        size: u64,
    },
}
