//! The types that are stored in a sandbox's `record.json` and in a snapshot's file. Their field names are the format.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use gabion_base::{Time, raw};
use gabion_policy::{Isolation, VmAccel, WorkspaceMode};
use rustix::fs::{AtFlags, CWD, StatxFlags};
use serde::{Deserialize, Serialize};

use crate::{SandboxImage, Service, StoredPath};

/// All that is stored about one sandbox, apart from its files.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Record {
    /// Unlike the sandbox's name, its id is never used twice.
    pub id: String,
    pub created: Time,
    pub isolation: Isolation,
    #[serde(default)]
    pub vm_accel: VmAccel,
    /// Its processes went on from saved memory at its latest start.
    #[serde(default)]
    pub is_resumed: bool,
    #[serde(with = "raw")]
    pub workspace: PathBuf,
    #[serde(default)]
    pub workspace_identity: Option<DirectoryIdentity>,
    pub workspace_mode: WorkspaceMode,
    #[serde(with = "raw::list")]
    pub command: Vec<OsString>,
    /// The process id of its supervisor.
    pub supervisor: i32,
    /// The kernel's boot id. A run's changes are not synced, so they may not have survived into another boot.
    pub boot: String,
    #[serde(with = "raw::list")]
    pub cgroups: Vec<PathBuf>,
    pub remove_afterwards: bool,
    /// Paths of the project that the sandbox did not see as they are, so `apply` leaves them alone.
    #[serde(with = "raw::list")]
    pub withheld: Vec<PathBuf>,
    /// Paths of the project that the host trusts later, though their names do not say so.
    #[serde(with = "raw::list")]
    pub trusted: Vec<PathBuf>,
    /// When and how it ended, if it has.
    pub ending: Option<Ending>,
    /// It stays until it is removed by name.
    #[serde(default)]
    pub lasting: bool,
    #[serde(default)]
    pub paused: bool,
    /// It was started with more than `--disk` allows.
    #[serde(default)]
    pub is_over_disk: bool,
    /// When `--timeout` ends it.
    #[serde(default)]
    pub deadline: Option<Time>,
    /// Counts the starts, so that no directory's name is used twice.
    #[serde(default)]
    pub generation: u32,
    /// Names the survey and the ledger, so that they change together with this record.
    #[serde(default)]
    pub epoch: u32,
    /// The time just before the project was looked at. A file that has changed since is one that the host changed meanwhile.
    #[serde(default)]
    pub since: Time,
    /// What a later start needs in order to come to the same settings.
    pub launch: Launch,
    #[serde(default)]
    pub areas: Vec<Area>,
    /// The upper directories that are becoming layers, each with its layer's id. Whoever finds one still there may move it.
    #[serde(default)]
    pub freezing: Vec<(StoredPath, String)>,
    #[serde(default)]
    pub repositories: Vec<Repository>,
    /// The copy of the project that its overlay lies on. Without this or `project`, it lies on the host's directory.
    #[serde(default)]
    pub baseline: Option<Baseline>,
    /// What stands in for the project, in a sandbox from a snapshot that took it in.
    #[serde(default)]
    pub project: Option<ProjectCopy>,
    #[serde(default)]
    pub image: Option<SandboxImage>,
    /// The state that `reset` goes back to.
    #[serde(default)]
    pub origin: Option<SavedState>,
}

impl Record {
    /// Returns the sandboxes that this one descends from, its parent first.
    pub fn ancestors(&self) -> &[Ancestor] {
        &self.launch.ancestors
    }

    pub fn descends_from(&self, id: &str) -> bool {
        self.ancestors().iter().any(|ancestor| ancestor.id == id)
    }

    pub fn is_reviewed(&self) -> bool {
        self.workspace_mode == WorkspaceMode::Review
    }

    /// Whether the project's areas can hold files that a ledger has to account for. In a read-only sandbox a sync puts
    /// them there.
    pub fn has_base(&self) -> bool {
        self.is_reviewed() || self.baseline.is_some()
    }

    /// Returns the ids of all the layers that the sandbox needs.
    pub fn references(&self) -> impl Iterator<Item = &String> {
        let own = self.areas.iter().flat_map(|area| &area.layers);
        own.chain(self.project.iter().flat_map(ProjectCopy::references))
            .chain(self.origin.iter().flat_map(SavedState::references))
    }

    /// Returns the ids of the layers of baselines that the sandbox needs.
    pub fn baseline_layers(&self) -> impl Iterator<Item = &String> {
        let own = self.baseline.iter().flat_map(|baseline| &baseline.layers);
        own.chain(self.origin.iter().flat_map(SavedState::baseline_layers))
    }
}

/// What stays the same when a directory is renamed. The number of its device may change at a reboot, so that is left out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DirectoryIdentity {
    inode: u64,
    /// The birth time tells the directory from a later one that got the same inode.
    born: (i64, u32),
}

impl DirectoryIdentity {
    /// Returns `None` if `path` cannot be examined, or if its filesystem keeps no birth times.
    pub fn of(path: &Path) -> Option<Self> {
        let fields = StatxFlags::INO | StatxFlags::BTIME;
        let stat = rustix::fs::statx(CWD, path, AtFlags::SYMLINK_NOFOLLOW, fields).ok()?;
        if !StatxFlags::from_bits_retain(stat.stx_mask).contains(fields) {
            return None;
        }
        Some(Self { inode: stat.stx_ino, born: (stat.stx_btime.tv_sec, stat.stx_btime.tv_nsec) })
    }
}

/// What a sandbox was started with. The settings files are read again at each start.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Launch {
    pub flags: Vec<(String, String)>,
    /// The directory from which the flags' relative paths start.
    #[serde(with = "raw")]
    pub directory: PathBuf,
    /// The variables that chose its tools. None of them holds a credential.
    #[serde(with = "raw::list")]
    pub environment: Vec<OsString>,
    /// Each path that it is given, and where that led.
    pub resolved: Vec<(StoredPath, StoredPath)>,
    pub workdir: Option<StoredPath>,
    /// A fork leaves the host's ports to its source.
    pub is_fork: bool,
    /// The command's program, if it was named by a path.
    #[serde(default)]
    pub program: Option<StoredPath>,
    /// The only credential that may go to an agent's own server, by agent.
    #[serde(default)]
    pub credentials: BTreeMap<String, Option<String>>,
    #[serde(default)]
    pub service: Option<Service>,
    /// The ancestors of a child sandbox, its parent first. A child's flags are only what it asked its parent for.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ancestors: Vec<Ancestor>,
    /// The name of the MCP server in `config.toml` that this sandbox runs, if any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mcp_server: Option<String>,
}

/// A sandbox that started this one, directly or through others.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ancestor {
    pub name: String,
    pub id: String,
}

/// A directory that the sandbox can write to without reaching the host.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Area {
    /// The area's path inside the sandbox.
    #[serde(with = "raw")]
    pub target: PathBuf,
    pub part: AreaKind,
    /// The overlay's upper directory, relative to the sandbox's directory.
    pub upper: Option<StoredPath>,
    /// The ids of its layers, topmost first.
    pub layers: Vec<String>,
}

/// What an area holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum AreaKind {
    /// The project. There are several such areas when the project spans mounts.
    Project,
    /// The project's git directory, where that lies outside it.
    Git,
    Other,
}

/// A git repository as the sandbox found it. Paths are absolute.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Repository {
    /// The git directory that its working trees share.
    #[serde(with = "raw")]
    pub common: PathBuf,
    /// The branches, by their full names.
    pub branches: BTreeMap<String, Branch>,
    pub stashes: Vec<String>,
    pub worktrees: Vec<Worktree>,
    /// Identifies each piece of the sandbox's work that no ref led to, and that `apply` has put on a branch.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub rescued: Vec<String>,
    /// The commits that the sandbox has in place of the host's stashes and reflog entries with a secret in them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub stand_ins: Vec<String>,
    /// The host's blobs that hold those secrets. The sandbox may know their ids, but no ref of its may lead to one.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub withheld_blobs: Vec<String>,
    /// The sandbox got its tags and notes from its present baseline, so it has deleted each of those that it lacks.
    #[serde(default)]
    pub has_refs_of_baseline: bool,
    /// The tags and notes whose deletion an `apply` has dealt with.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub deleted_refs: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Branch {
    pub commit: String,
    /// The branch had no file of its own.
    pub packed: bool,
}

/// A working tree at `root`, with its git directory `directory`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Worktree {
    #[serde(with = "raw")]
    pub root: PathBuf,
    #[serde(with = "raw")]
    pub directory: PathBuf,
    /// An object id, or `ref: ` and a branch.
    pub head: String,
    /// From format 2: the commit that its files are merged against.
    pub merge_base: Option<String>,
}

impl Repository {
    /// Whether both describe one repository, with the same branches and `HEAD`s.
    pub fn has_same_refs(&self, other: &Self) -> bool {
        fn refs(repository: &Repository) -> impl Iterator<Item = (&String, &String)> {
            let heads = repository.worktrees.iter().map(|worktree| (&worktree.head, &worktree.head));
            repository.branches.iter().map(|(name, branch)| (name, &branch.commit)).chain(heads)
        }
        self.common == other.common && refs(self).eq(refs(other))
    }

    /// Returns the commit that a `HEAD` with this content stands for.
    pub fn resolve<'a>(&'a self, head: &'a str) -> Option<&'a str> {
        match head.strip_prefix("ref: ") {
            Some(name) => Some(&self.branches.get(name)?.commit),
            None => Some(head),
        }
    }
}

/// A sandbox at one moment.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SavedState {
    /// The name of the snapshot, if this state is one.
    pub name: Option<String>,
    pub created: Time,
    /// The name of the sandbox that was saved.
    pub source: String,
    #[serde(with = "raw")]
    pub workspace: PathBuf,
    pub workspace_mode: WorkspaceMode,
    /// These areas have only layers, and no upper directory.
    pub areas: Vec<Area>,
    /// The repositories in which the sandbox has work of its own. The others are taken as the host has them.
    pub repositories: Vec<Repository>,
    /// The id of the layer that holds its ledger.
    pub ledger: Option<String>,
    pub project: Option<ProjectCopy>,
    /// The baseline that its changes go with. Without one, they lie over the project as it is when they are used.
    #[serde(default)]
    pub baseline: Option<KeptBaseline>,
    #[serde(default)]
    pub image: Option<SandboxImage>,
    #[serde(default)]
    pub isolation: Isolation,
    #[serde(default)]
    pub vm_accel: VmAccel,
    #[serde(default)]
    pub memory: Option<SavedMemory>,
}

/// The copy of a project that a sandbox's overlay lies on.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Baseline {
    /// The ids of its layers, topmost first.
    pub layers: Vec<String>,
    /// The directories of the host that it stands for. Each layer has a subdirectory for each, named by its index.
    pub roots: Vec<StoredPath>,
    /// When it was found to match the project.
    pub taken: Time,
    /// The directories of the project that have an overlay of their own, on the host's files.
    #[serde(with = "raw::list")]
    pub mounted: Vec<PathBuf>,
    /// The files of the project that could not be read, or that never held still.
    #[serde(with = "raw::list")]
    pub left_out: Vec<PathBuf>,
}

/// A sandbox's baseline, with the fields of its [`Record`] that describe the project at that moment.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct KeptBaseline {
    pub baseline: Baseline,
    #[serde(with = "raw::list")]
    pub withheld: Vec<PathBuf>,
    #[serde(with = "raw::list")]
    pub trusted: Vec<PathBuf>,
}

/// The processes of a sandbox that had a kernel of its own.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SavedMemory {
    /// The id of the layer that holds the memory.
    pub layer: String,
    /// The flags that gave that kernel its size.
    pub limits: Vec<(String, String)>,
}

impl SavedState {
    pub fn baseline_layers(&self) -> impl Iterator<Item = &String> {
        self.baseline.iter().flat_map(|kept| &kept.baseline.layers)
    }

    pub fn references(&self) -> impl Iterator<Item = &String> {
        let own = self.areas.iter().flat_map(|area| &area.layers);
        own.chain(&self.ledger)
            .chain(self.memory.iter().map(|memory| &memory.layer))
            .chain(self.project.iter().flat_map(ProjectCopy::references))
    }
}

/// The project as a sandbox would see it, with what review needs to know of that moment.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ProjectCopy {
    /// The layer that stands in for each directory of the host.
    pub directories: Vec<(StoredPath, String)>,
    /// The id of the layer that holds the survey.
    pub survey: String,
    pub since: Time,
    #[serde(with = "raw::list")]
    pub withheld: Vec<PathBuf>,
    #[serde(with = "raw::list")]
    pub trusted: Vec<PathBuf>,
}

impl ProjectCopy {
    fn references(&self) -> impl Iterator<Item = &String> {
        self.directories.iter().map(|(_, layer)| layer).chain([&self.survey])
    }
}

/// When a sandbox ended, and with which exit status.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Ending {
    pub time: Time,
    pub code: u8,
}
