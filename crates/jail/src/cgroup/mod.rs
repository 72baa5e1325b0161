//! Memory, CPU and process limits. A sandbox's cgroups are made beneath the caller's own, or by systemd.

mod dbus;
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

const PREFIX: &str = "gabion-";
const CPU_PERIOD_MICROS: u64 = 100_000;

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub memory: u64,
    /// Thousandths of a core.
    pub cpus: u64,
    /// Processes and threads, PID 1 included.
    pub tasks: u64,
}

impl Limits {
    fn cpu_quota_micros(&self) -> u64 {
        self.cpus * CPU_PERIOD_MICROS / 1000
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Controller {
    Memory,
    Cpu,
    Pids,
}

impl Controller {
    pub const ALL: [Self; 3] = [Self::Memory, Self::Cpu, Self::Pids];

    fn name(self) -> &'static str {
        ["memory", "cpu", "pids"][self as usize]
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Backend {
    #[default]
    V1,
    V2,
    Systemd,
}

#[derive(Clone, Debug, Default)]
pub struct Cgroup {
    pub backend: Backend,
    /// Where each controller's limit is in force.
    directories: [Option<PathBuf>; 3],
    /// The directories to remove afterwards.
    pub made: Vec<PathBuf>,
    /// Why some limit is not in force.
    pub obstacle: Option<String>,
}

impl Cgroup {
    /// Puts `limits` on `members` together, as far as this host allows. On v1, each joins by writing to the
    /// files returned.
    pub fn create(name: &str, limits: Limits, members: &[Pid], mounts: &MountTable) -> (Self, Vec<OwnedFd>) {
        let membership = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        if Controller::ALL
            .iter()
            .any(|controller| v1::own_directory(*controller, &membership, mounts).is_some())
        {
            return v1::create(name, limits, &membership, mounts);
        }
        (v2::create(name, limits, members, &membership, mounts), Vec::new())
    }

    pub fn enforces(&self, controller: Controller) -> bool {
        self.directories[controller as usize].is_some()
    }

    /// Replaces the limits that are in force. `before` are those.
    pub fn resize(&self, before: Limits, limits: Limits) -> io::Result<()> {
        for controller in Controller::ALL {
            match &self.directories[controller as usize] {
                None => {}
                Some(directory) if self.backend != Backend::V1 => v2::limit(directory, controller, limits)?,
                Some(directory) => {
                    // It may never be below the limit without swap.
                    if controller == Controller::Memory && limits.memory > before.memory {
                        write_if_present(directory, "memory.memsw.limit_in_bytes", limits.memory)?;
                    }
                    v1::limit(directory, controller, limits)?
                }
            }
        }
        Ok(())
    }

    /// How often the limit has killed a process, throttled the sandbox or refused a fork.
    pub fn hits(&self, controller: Controller) -> u64 {
        let (file, key) = match controller {
            Controller::Memory if self.backend == Backend::V1 => ("memory.oom_control", "oom_kill "),
            Controller::Memory => ("memory.events", "oom_kill "),
            Controller::Cpu => ("cpu.stat", "nr_throttled "),
            Controller::Pids => ("pids.events", "max "),
        };
        let directory = self.directories[controller as usize].as_ref();
        let text = directory.and_then(|directory| std::fs::read_to_string(directory.join(file)).ok());
        text.and_then(|text| text.lines().find_map(|line| line.strip_prefix(key)?.parse().ok())).unwrap_or(0)
    }

    pub fn remove(&self) {
        for directory in &self.made {
            let _ = std::fs::remove_dir(directory);
        }
    }
}

/// Removes those beneath the caller's own that have a sandbox's name, no process, and at least this age. A supervisor
/// that is killed before it has written its record, or after it has removed it, leaves them.
pub fn remove_abandoned(age: Duration) {
    let (Ok(mounts), Ok(membership)) = (MountTable::read(), std::fs::read_to_string("/proc/self/cgroup"))
    else {
        return;
    };
    let own = Controller::ALL.map(|controller| v1::own_directory(controller, &membership, &mounts));
    let own = own.into_iter().chain([v2::directory_of(&membership, &mounts)]).flatten();
    for entry in own.flat_map(std::fs::read_dir).flatten().flatten() {
        let is_ours = entry
            .file_name()
            .to_str()
            .and_then(|name| name.strip_prefix(PREFIX)?.split_once('-'))
            .is_some_and(|(id, start)| {
                id.len() == 20 && u128::from_str_radix(id, 16).is_ok() && start.parse::<u32>().is_ok()
            });
        let made = is_ours.then(|| entry.metadata().and_then(|about| about.modified()));
        if made.is_some_and(|made| made.is_ok_and(|made| made.elapsed().is_ok_and(|since| since > age))) {
            let _ = std::fs::remove_dir(entry.path());
        }
    }
}

/// For one start of the sandbox with this id.
pub fn name(id: &str, start: u32) -> String {
    format!("{PREFIX}{id}-{start}")
}

/// The directory of the cgroup at `path`, if `mount` shows it.
fn directory_in(mount: &Mount, path: &str) -> Option<PathBuf> {
    Some(mount.point.join(Path::new(path).strip_prefix(&mount.root).ok()?))
}

fn write(directory: &Path, file: &str, value: impl ToString) -> io::Result<()> {
    std::fs::File::options().write(true).open(directory.join(file))?.write_all(value.to_string().as_bytes())
}

/// The swap files are missing when the kernel does not account for swap.
fn write_if_present(directory: &Path, file: &str, value: impl ToString) -> io::Result<()> {
    write(directory, file, value)
        .or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
