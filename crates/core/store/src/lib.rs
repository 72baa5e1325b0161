//! The state directory. `docs/architecture.md` describes its layout. Writes are atomic, and safe between
//! concurrent processes.

mod agents;
mod baselines;
mod cache;
mod compose;
mod files;
mod images;
mod layers;
mod logs;
mod names;
mod record;
pub mod rooted;
mod sandbox;
mod service;
mod snapshots;
mod stack;
mod stored_path;
mod trust;

use std::fs::DirBuilder;
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use gabion_base::{Context, Error, Result, path_from_env, text, tree};

pub use baselines::{LATEST_BASELINE_PREFIX, LatestBaseline};
pub use cache::{CachedDirectory, ScratchDirectory};
pub use compose::{ComposeMethod, CopiedFiles, copy_directory_metadata, copy_flattened, copy_stack};
use files::{DRAFT_PREFIX, age};
pub use files::{
    list, lock, names_in, share_file, unique_id, write_atomically, write_durably, write_once_world_readable,
};
pub use images::{ImageDirectory, SandboxImage};
pub use layers::{Lease, MAX_AREA_LAYERS};
pub use logs::LogFile;
pub use names::check_name;
pub use record::{
    Ancestor, Area, AreaKind, Baseline, Branch, DirectoryIdentity, Ending, KeptBaseline, Launch, ProjectCopy,
    Record, Repository, SavedMemory, SavedState, Worktree,
};
pub use rooted::RootFilesystem;
pub use sandbox::{BusyLock, FAMILY_DIRECTORY, HANDED_OVER_DIRECTORY, MEMORY_DIRECTORY, Sandbox};
pub use service::{AtDeadline, Header, HeaderPart, Service};
pub use stack::Stack;
pub use stored_path::StoredPath;

/// The content of the file `format`.
const FORMAT: &str = "3\n";
/// A state directory of this format lacks some directories, and is upgraded in place.
const PREVIOUS_FORMAT: &str = "2\n";
const DIRECTORIES: [&str; 10] =
    ["baselines", "cache", "journals", "layers", "logs", "sandboxes", "snapshots", "trash", "trust", "undo"];

/// A handle on the state directory. Each module of this crate adds the methods for one part of it.
#[derive(Clone, Debug)]
pub struct Store {
    root: PathBuf,
}

impl Store {
    /// Opens the user's state directory, and makes it on first use.
    pub fn open() -> Result<Self> {
        let path = Self::location()?;
        let format = match std::fs::read(path.join("format")) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                check_unused(&path)?;
                initialize(&path).map(|()| FORMAT.into())
            }
            read => read,
        };
        let format = format.cannot_on("use the state directory", &path).map_err(suggest_new_home)?;
        let is_earlier = format == PREVIOUS_FORMAT.as_bytes();
        if format != FORMAT.as_bytes() && !is_earlier {
            return Err(Error::new(format!(
                "{} has a format that this version does not know",
                text::path(&path)
            ))
            .fix("upgrade Gabion, or set GABION_HOME to another directory"));
        }
        let root = path.canonicalize().cannot_on("use the state directory", &path)?;
        check_owner(&root)?;
        if is_earlier {
            initialize(&root).cannot_on("upgrade the state directory", &root)?;
        }
        Ok(Self { root })
    }

    fn location() -> Result<PathBuf> {
        if let Some(chosen) = std::env::var_os("GABION_HOME")
            && !chosen.is_empty()
        {
            return std::path::absolute(&chosen).cannot_on("find", &chosen);
        }
        Self::usual_location().ok_or_else(|| Error::new("HOME is not set").fix("set HOME or GABION_HOME"))
    }

    /// Returns where state is kept when `GABION_HOME` is not set.
    pub fn usual_location() -> Option<PathBuf> {
        let state = match path_from_env("XDG_STATE_HOME") {
            Some(state) => state,
            None => path_from_env("HOME")?.join(".local/state"),
        };
        Some(state.join("gabion"))
    }

    pub fn path(&self) -> &Path {
        &self.root
    }

    /// Deletes what was discarded by a process that did not live to delete it.
    pub fn empty_trash(&self) {
        if let Ok(trash) = tree::open_root(&self.root.join("trash")) {
            for (name, _) in tree::entries(&trash).unwrap_or_default() {
                let _ = tree::remove(&trash, &name);
            }
        }
    }

    /// Moves `path` into the trash, which takes it out of sight at once. Deleting it can be left for later.
    pub fn discard(&self, path: &Path) -> io::Result<Discarded> {
        let discarded = self.root.join("trash").join(unique_id());
        std::fs::rename(path, &discarded)?;
        Ok(Discarded(discarded))
    }

    /// Returns true at most once in each `interval`, for whichever process asks first.
    pub fn claim_housekeeping(&self, interval: Duration) -> bool {
        let stamp = self.root.join("cache/housekept");
        if age(&stamp).is_some_and(|age| age <= interval) {
            return false;
        }
        write_atomically(&stamp, b"").is_ok()
    }
}

/// A file or directory that is waiting to be deleted.
#[must_use]
pub struct Discarded(PathBuf);

impl Discarded {
    pub fn delete(self) -> Result<()> {
        let (Some(trash), Some(name)) = (self.0.parent(), self.0.file_name()) else { return Ok(()) };
        match tree::open_root(trash).and_then(|trash| tree::remove(trash, name)) {
            // Another process may be emptying the trash.
            Err(rustix::io::Errno::NOENT) => Ok(()),
            removed => removed.cannot_on("remove", &self.0),
        }
    }
}

fn suggest_new_home(error: Error) -> Error {
    error.fix("set GABION_HOME to a new directory of your own on a local disk")
}

fn check_owner(root: &Path) -> Result<()> {
    let metadata = root
        .join("sandboxes")
        .metadata()
        .cannot_on("use the state directory", root)
        .map_err(suggest_new_home)?;
    if metadata.uid() != rustix::process::geteuid().as_raw() {
        let error = Error::new(format!("the state directory {} is another user's", text::path(root)));
        return Err(suggest_new_home(error));
    }
    Ok(())
}

/// Refuses a directory that has a user's files, because housekeeping deletes what it does not know in `cache`, `trash`
/// and the rest.
fn check_unused(root: &Path) -> Result<()> {
    let entries = match root.read_dir() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        entries => entries.cannot_on("use the state directory", root)?,
    };
    let Some(found) = entries.flatten().find(is_users_entry) else { return Ok(()) };
    // Another first run may have got further meanwhile.
    if root.join("format").exists() {
        return Ok(());
    }
    Err(Error::new(format!(
        "{} is no state directory of Gabion's, and has other files, such as {}",
        text::path(root),
        text::path(Path::new(&found.file_name()))
    ))
    .fix(format!("set GABION_HOME to a new directory, such as {}", text::path(&root.join("gabion")))))
}

/// Whether an entry of a would-be state directory may hold a user's files.
fn is_users_entry(entry: &std::fs::DirEntry) -> bool {
    let name = entry.file_name().to_string_lossy().into_owned();
    let path = entry.path();
    let is_unrelated_link = path.is_symlink() && !DIRECTORIES.contains(&name.as_str());
    if name.starts_with(DRAFT_PREFIX) || name == "lost+found" || is_unrelated_link {
        return false;
    }
    let is_empty_directory = path.read_dir().is_ok_and(|mut entries| entries.next().is_none());
    !is_empty_directory
}

fn initialize(root: &Path) -> io::Result<()> {
    for name in DIRECTORIES {
        DirBuilder::new().recursive(true).mode(0o700).create(root.join(name))?;
        // An inherited set-group-id bit would give the sandboxes' files a group that they cannot map.
        std::fs::set_permissions(root.join(name), std::os::unix::fs::PermissionsExt::from_mode(0o700))?;
    }
    write_durably(&root.join("format"), FORMAT.as_bytes())
}

/// Returns the kernel's boot id, which changes with each boot of the machine.
pub fn boot_id() -> String {
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().to_owned()
}
