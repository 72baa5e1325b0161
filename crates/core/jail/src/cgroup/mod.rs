//! Limits memory, CPU and processes with cgroups. A sandbox's cgroups are made beneath the caller's own, or
//! by systemd.
//!
//! Throughout, `membership` is the text of `/proc/PID/cgroup`, whose format is in cgroups(7).

mod dbus;
mod inside;
mod systemd;
mod v1;
mod v2;

use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::process::Pid;
use serde::{Deserialize, Serialize};

use crate::mount_table::{Mount, MountTable};
pub use inside::{CgroupMounts, MOUNT_POINT};

const NAME_PREFIX: &str = "gabion-";
const CPU_PERIOD_MICROS: u64 = 100_000;

/// The limits on all of a sandbox's processes together.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The memory, in bytes.
    pub memory: u64,
    /// The CPU time, in thousandths of a core.
    pub cpus: u64,
    /// The number of processes and threads, PID 1 included.
    pub tasks: u64,
}

impl Limits {
    fn cpu_quota_micros(&self) -> u64 {
        self.cpus * CPU_PERIOD_MICROS / 1000
    }
}

/// The part of the kernel that enforces one of the [`Limits`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Controller {
    Memory,
    Cpu,
    Pids,
}

impl Controller {
    pub const ALL: [Self; 3] = [Self::Memory, Self::Cpu, Self::Pids];

    fn name(self) -> &'static str {
        match self {
            Self::Memory => "memory",
            Self::Cpu => "cpu",
            Self::Pids => "pids",
        }
    }
}

/// How a sandbox's cgroups were made: directly under either version, or as a scope of systemd's under v2.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Backend {
    #[default]
    V1,
    V2,
    Systemd,
}

/// The cgroups of one sandbox.
#[derive(Clone, Debug, Default)]
pub struct Cgroup {
    pub backend: Backend,
    /// For each [`Controller`], the directory in which its limit is in force, if it is.
    directories: [Option<PathBuf>; 3],
    /// The directories that were made for the sandbox, and have to be removed afterwards.
    pub made: Vec<PathBuf>,
    /// The reason why some limit is not in force.
    pub obstacle: Option<String>,
}

impl Cgroup {
    /// Puts `limits` on `members` together, as far as this host allows. On v1 the members are not moved: each
    /// joins by writing to the `tasks` files that are returned.
    pub fn create(name: &str, limits: Limits, members: &[Pid], mounts: &MountTable) -> (Self, Vec<OwnedFd>) {
        let membership = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        let has_v1 = Controller::ALL
            .iter()
            .any(|controller| v1::own_directory(*controller, &membership, mounts).is_some());
        if has_v1 {
            return v1::create(name, limits, &membership, mounts);
        }
        (v2::create(name, limits, members, &membership, mounts), Vec::new())
    }

    /// Returns whether this controller's limit is in force.
    pub fn enforces(&self, controller: Controller) -> bool {
        self.directories[controller as usize].is_some()
    }

    /// Changes the limits that are in force from `before` to `limits`.
    pub fn resize(&self, before: Limits, limits: Limits) -> io::Result<()> {
        for controller in Controller::ALL {
            let Some(directory) = &self.directories[controller as usize] else { continue };
            if self.backend != Backend::V1 {
                v2::set_limit(directory, controller, limits)?;
                continue;
            }
            // The limit with swap may never be below the limit without it, so it is raised first.
            if controller == Controller::Memory && limits.memory > before.memory {
                write_if_present(directory, "memory.memsw.limit_in_bytes", limits.memory)?;
            }
            v1::set_limit(directory, controller, limits)?;
        }
        Ok(())
    }

    /// Returns how often the limit has killed a process, throttled the sandbox or refused a fork.
    pub fn hits(&self, controller: Controller) -> u64 {
        let (file, key) = match controller {
            Controller::Memory if self.backend == Backend::V1 => ("memory.oom_control", "oom_kill "),
            Controller::Memory => ("memory.events", "oom_kill "),
            Controller::Cpu => ("cpu.stat", "nr_throttled "),
            Controller::Pids => ("pids.events", "max "),
        };
        let Some(directory) = &self.directories[controller as usize] else { return 0 };
        let Ok(counters) = std::fs::read_to_string(directory.join(file)) else { return 0 };
        counters.lines().find_map(|line| line.strip_prefix(key)?.parse().ok()).unwrap_or(0)
    }

    /// Returns the bytes of memory in use that the kernel cannot just drop, if the limit on memory is in force.
    pub fn memory_in_use(&self) -> Option<u64> {
        let directory = self.directories[Controller::Memory as usize].as_ref()?;
        let counters = std::fs::read_to_string(directory.join("memory.stat")).ok()?;
        let keys =
            if self.backend == Backend::V1 { ["total_rss ", "total_shmem "] } else { ["anon ", "shmem "] };
        let value = |key: &str| counters.lines().find_map(|line| line.strip_prefix(key)?.parse::<u64>().ok());
        keys.into_iter().map(value).sum()
    }

    /// Removes the directories that were made. The kernel refuses that for any that still has a process.
    pub fn remove(&self) {
        for directory in &self.made {
            let _ = std::fs::remove_dir(directory);
        }
    }
}

/// Removes the cgroups beneath the caller's own that have a sandbox's name, have no process, and are older
/// than `age`. A supervisor leaves them if it is killed before it has written its record, or after it has
/// removed it.
pub fn remove_abandoned(age: Duration) {
    let Ok(mounts) = MountTable::read() else { return };
    let Ok(membership) = std::fs::read_to_string("/proc/self/cgroup") else { return };
    let v1_directories =
        Controller::ALL.map(|controller| v1::own_directory(controller, &membership, &mounts));
    let v2_directory = v2::directory_of(&membership, &mounts);
    for own in v1_directories.into_iter().flatten().chain(v2_directory) {
        let Ok(entries) = std::fs::read_dir(own) else { continue };
        for entry in entries.flatten() {
            if entry.file_name().to_str().is_some_and(is_sandbox_name) && is_older_than(&entry, age) {
                let _ = std::fs::remove_dir(entry.path());
            }
        }
    }
}

fn is_older_than(entry: &std::fs::DirEntry, age: Duration) -> bool {
    let Ok(modified) = entry.metadata().and_then(|metadata| metadata.modified()) else { return false };
    modified.elapsed().is_ok_and(|elapsed| elapsed > age)
}

/// Returns whether a cgroup's name is one that [`name`] gives.
fn is_sandbox_name(name: &str) -> bool {
    let Some((id, start)) = name.strip_prefix(NAME_PREFIX).and_then(|rest| rest.split_once('-')) else {
        return false;
    };
    id.len() == 20 && u128::from_str_radix(id, 16).is_ok() && start.parse::<u32>().is_ok()
}

/// Returns the name of the cgroups for one start of the sandbox with this id.
pub fn name(id: &str, start: u32) -> String {
    format!("{NAME_PREFIX}{id}-{start}")
}

/// Returns the directory of the cgroup at `path`, if `mount` shows it.
fn directory_in(mount: &Mount, path: &str) -> Option<PathBuf> {
    Some(mount.point.join(Path::new(path).strip_prefix(&mount.root).ok()?))
}

fn write(directory: &Path, file: &str, value: impl ToString) -> io::Result<()> {
    std::fs::File::options().write(true).open(directory.join(file))?.write_all(value.to_string().as_bytes())
}

/// Writes a setting unless its file is missing, as the swap files are when the kernel does not account for
/// swap.
fn write_if_present(directory: &Path, file: &str, value: impl ToString) -> io::Result<()> {
    match write(directory, file, value) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result,
    }
}
