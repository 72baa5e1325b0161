//! The limits of a sandbox: their defaults, and what enforces each on this host.

use std::path::Path;
use std::time::Duration;

use gabion_base::{Error, Result};
use gabion_jail::cgroup::{Backend, Cgroup, Controller};
use gabion_jail::obstacles::Container;
use gabion_policy::units::{MIB, show_cpus, show_duration, show_size};
use gabion_policy::{Capabilities, MemoryGuard, Settings};
use serde::{Deserialize, Serialize};

/// The default timeout of a command that nobody attends.
pub(crate) const UNATTENDED_TIMEOUT: Duration = Duration::from_secs(3600);
/// In thousandths.
const DEFAULT_SHARE_OF_CORE: u64 = 950;
const MAX_DEFAULT_PIDS: u64 = 8192;
const WANTED_DESCRIPTORS: u64 = 8192;

/// Something of which a sandbox may use only so much.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Resource {
    Memory,
    Cpus,
    Pids,
    Disk,
    Timeout,
}

impl Resource {
    /// The resources that a cgroup can limit, each with its controller.
    pub(crate) const CONTROLLED: [(Self, Controller); 3] =
        [(Self::Memory, Controller::Memory), (Self::Cpus, Controller::Cpu), (Self::Pids, Controller::Pids)];

    /// Returns the resource's name, which is also that of its flag.
    pub fn name(self) -> &'static str {
        match self {
            Self::Memory => "memory",
            Self::Cpus => "cpus",
            Self::Pids => "pids",
            Self::Disk => "disk",
            Self::Timeout => "timeout",
        }
    }

    /// Formats an amount for people. It is not meant for a timeout, which [`Limits::show`] formats.
    pub(crate) fn show(self, amount: u64) -> String {
        match self {
            Self::Memory | Self::Disk => show_size(amount),
            Self::Cpus => show_cpus(amount),
            Self::Pids | Self::Timeout => amount.to_string(),
        }
    }
}

/// What keeps a sandbox within one of its limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Enforcement {
    Cgroup(Backend),
    Rlimit,
    Supervisor,
    /// Without a cgroup, the supervisor measures the memory at intervals.
    Polling,
    /// Without a cgroup, the processes only get a low CPU priority.
    Priority,
    /// Without a cgroup, a microVM's size still limits its memory.
    Machine,
    /// In a light tier, the interpreter keeps to the limit.
    Guest,
}

impl Enforcement {
    pub fn describe(self) -> &'static str {
        match self {
            Self::Cgroup(Backend::V1) => "cgroup v1",
            Self::Cgroup(Backend::V2) => "cgroup v2",
            Self::Cgroup(Backend::Systemd) => "cgroup v2, through systemd",
            Self::Rlimit => "RLIMIT_NPROC",
            Self::Supervisor => "the supervisor",
            Self::Polling => "polling",
            Self::Priority => "low priority alone",
            Self::Machine => "the microVM's size",
            Self::Guest => "the interpreter",
        }
    }

    /// Returns whether this is weaker than a cgroup, and only the best means available.
    pub fn is_fallback(self) -> bool {
        matches!(self, Self::Polling | Self::Priority)
    }
}

/// One limit of a sandbox, as it is reported.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Limit {
    pub resource: Resource,
    /// The limit as it is shown to people, and so rounded.
    pub value: String,
    /// The exact limit, in bytes, thousandths of a core, processes or milliseconds.
    pub amount: Option<u64>,
    pub enforcement: Enforcement,
}

impl Limit {
    /// Returns the limit's name and value in JSON output.
    pub fn field(&self) -> (String, serde_json::Value) {
        let in_whole_units = self.amount.map(|thousandths| thousandths as f64 / 1000.0);
        let (name, value) = match self.resource {
            Resource::Memory => ("memory_bytes", self.amount.into()),
            Resource::Cpus => ("cpus", in_whole_units.into()),
            Resource::Pids => ("pids", self.amount.into()),
            Resource::Disk => ("disk_bytes", self.amount.into()),
            Resource::Timeout => ("timeout_seconds", in_whole_units.into()),
        };
        (name.to_owned(), value)
    }
}

/// All the limits of a sandbox, in the units of [`Limit::amount`].
#[derive(Clone, Copy)]
pub(crate) struct Limits {
    pub memory: u64,
    pub cpus: u64,
    pub pids: u64,
    pub disk: u64,
    pub timeout: Option<Duration>,
}

impl Limits {
    /// Returns the default limits: half of the memory, 95% of the cores, a quarter of the user's processes and half of
    /// the free disk.
    fn of_host(state: &Path) -> Self {
        let machine = rustix::system::sysinfo();
        let cores = count_cores();
        let processes =
            rustix::process::getrlimit(rustix::process::Resource::Nproc).current.unwrap_or(u64::MAX);
        let free = rustix::fs::statvfs(state).map_or(0, |disk| disk.f_bavail.saturating_mul(disk.f_frsize));
        Self {
            memory: machine.totalram * u64::from(machine.mem_unit) / 2 / MIB * MIB,
            cpus: cores * DEFAULT_SHARE_OF_CORE,
            pids: (processes / 4).clamp(16, MAX_DEFAULT_PIDS),
            disk: (free / 2 / MIB).max(1) * MIB,
            timeout: Some(UNATTENDED_TIMEOUT),
        }
    }

    pub fn new(settings: &Settings, state: &Path, timeout: Option<Duration>) -> Self {
        let default = Self::of_host(state);

        Self {
            memory: memory_limit(settings, default.memory),
            cpus: settings.cpus.unwrap_or(default.cpus),
            pids: settings.pids.unwrap_or(default.pids),
            disk: settings.disk.unwrap_or(default.disk),
            timeout,
        }
    }

    /// Returns how many cores programs should count on, if that is not all. With the default limit, it is all.
    pub fn visible_cores(&self) -> Option<usize> {
        let cores = count_cores();
        let worth = self.cpus.div_ceil(1000).max(1);
        if worth < cores && self.cpus != cores * DEFAULT_SHARE_OF_CORE { Some(worth as usize) } else { None }
    }

    pub(crate) fn show(&self, resource: Resource) -> String {
        match resource {
            Resource::Memory => resource.show(self.memory),
            Resource::Cpus => resource.show(self.cpus),
            Resource::Pids => resource.show(self.pids),
            Resource::Disk => resource.show(self.disk),
            Resource::Timeout => self.timeout.map_or("none".to_owned(), show_duration),
        }
    }

    fn amount(&self, resource: Resource) -> Option<u64> {
        match resource {
            Resource::Memory => Some(self.memory),
            Resource::Cpus => Some(self.cpus),
            Resource::Pids => Some(self.pids),
            Resource::Disk => Some(self.disk),
            Resource::Timeout => {
                self.timeout.map(|timeout| timeout.as_millis().try_into().unwrap_or(u64::MAX))
            }
        }
    }

    fn describe(&self, resource: Resource, enforcement: Enforcement) -> Limit {
        Limit { resource, value: self.show(resource), amount: self.amount(resource), enforcement }
    }

    /// Lists each limit with what enforces it. A limit that was asked for and that nothing can enforce is an error.
    pub fn enforcement(
        &self,
        settings: &Settings,
        cgroup: &Cgroup,
        capabilities: Capabilities,
    ) -> Result<Vec<Limit>> {
        let mut limits = Vec::new();
        for (resource, controller) in Resource::CONTROLLED {
            let enforcement = if cgroup.enforces(controller) {
                Enforcement::Cgroup(cgroup.backend)
            } else {
                enforcement_without_cgroup(resource, capabilities)
            };
            let is_asked_for = match resource {
                Resource::Memory => settings.memory.is_some(),
                Resource::Cpus => settings.cpus.is_some(),
                Resource::Pids | Resource::Disk | Resource::Timeout => false,
            };
            if is_asked_for && enforcement.is_fallback() {
                return Err(self.cannot_enforce(resource, cgroup));
            }
            limits.push(self.describe(resource, enforcement));
        }
        limits.push(self.describe(Resource::Disk, Enforcement::Supervisor));
        limits.push(self.describe(Resource::Timeout, Enforcement::Supervisor));
        Ok(limits)
    }

    fn cannot_enforce(&self, resource: Resource, cgroup: &Cgroup) -> Error {
        let name = resource.name();
        let obstacle = cgroup.obstacle.as_deref().unwrap_or_default();
        Error::new(format!("cannot enforce --{name} {}: {obstacle}", self.show(resource))).fix(format!(
            "leave `{name}` out of the flags, gabion.toml and config.toml, or {}",
            cgroup_fix(cgroup.backend)
        ))
    }
}

fn count_cores() -> u64 {
    rustix::thread::sched_getaffinity(None).map_or(1, |cores| u64::from(cores.count()))
}

fn enforcement_without_cgroup(resource: Resource, capabilities: Capabilities) -> Enforcement {
    match resource {
        Resource::Memory => match capabilities.memory_guard {
            MemoryGuard::Machine => Enforcement::Machine,
            MemoryGuard::Guest => Enforcement::Guest,
            MemoryGuard::OneProcess => Enforcement::Supervisor,
            MemoryGuard::Polling => Enforcement::Polling,
        },
        Resource::Cpus => Enforcement::Priority,
        Resource::Pids if !capabilities.linux_programs => Enforcement::Guest,
        Resource::Pids => Enforcement::Rlimit,
        Resource::Disk | Resource::Timeout => Enforcement::Supervisor,
    }
}

/// Returns the memory that the settings ask for, or else the default share of the host's, which a tier may cap.
pub(crate) fn memory_limit(settings: &Settings, share_of_host: u64) -> u64 {
    let max_default =
        settings.isolation.unwrap_or_default().capabilities().max_default_memory.unwrap_or(u64::MAX);
    settings.memory.unwrap_or(share_of_host.min(max_default))
}

/// Says what the user can do to get a cgroup.
pub fn cgroup_fix(backend: Backend) -> &'static str {
    if Container::detect().is_some() {
        return "limit the container itself, which has no cgroups to hand out";
    }
    match backend {
        Backend::V1 => "boot with systemd.unified_cgroup_hierarchy=1 for cgroup v2, or run Gabion as root",
        Backend::V2 => "start your systemd user manager: sudo loginctl enable-linger $USER",
        Backend::Systemd => {
            "set `Delegate=cpu memory pids` under [Service] with: sudo systemctl edit user@.service"
        }
    }
}

/// Returns the default limits as settings. They are also the ceiling for a project's file that has not been trusted.
pub(crate) fn defaults(state: &Path) -> Settings {
    let Limits { memory, cpus, pids, disk, timeout } = Limits::of_host(state);
    Settings {
        memory: Some(memory),
        cpus: Some(cpus),
        pids: Some(pids),
        disk: Some(disk),
        timeout,
        ..Settings::default()
    }
}

/// Raises this process's limit on open files, because a walk holds a descriptor for each level of each layer.
pub fn allow_many_descriptors() {
    use rustix::process::{Resource, Rlimit};
    let Rlimit { current, maximum } = rustix::process::getrlimit(Resource::Nofile);
    let wanted = current.map(|current| current.max(WANTED_DESCRIPTORS).min(maximum.unwrap_or(u64::MAX)));
    let _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: wanted, maximum });
}
