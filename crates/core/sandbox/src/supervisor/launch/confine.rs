//! The phases of a launch that have the guest carry out the plan: mount its filesystem, and give up its privileges.

use std::io;
use std::os::fd::OwnedFd;

use gabion_base::{Context, Result};
use gabion_jail::cgroup::{self, Backend, Cgroup, CgroupMounts, Controller};
use gabion_jail::{Jail, Kernel, Plan};
use gabion_policy::Settings;
use gabion_store::{Record, Sandbox};
use gabion_tier::{AreaStorage, Layout, Machine, SizeLimits};
use gabion_view::{Request, View};

use super::Launcher;
use crate::limits::{Limit, Limits};
use crate::watch::Meminfo;

/// The nice value of the guest when no cgroup limits its CPU.
const LOW_PRIORITY: i32 = 10;

impl Launcher<'_> {
    /// Makes the sandbox's own directories, and turns the view into a plan of mounts.
    pub(super) fn lay_out(
        &self,
        sandbox: &Sandbox,
        record: &Record,
        view: &View,
        request: &Request<'_>,
        sizes: SizeLimits,
    ) -> Result<Layout> {
        let own = AreaStorage { sandbox, generation: record.generation, is_lasting: self.run.is_lasting() };
        Layout::new(view, request, own, sizes)
    }

    /// Sends the guest the plan, after a kernel of the sandbox's own has added what it needs.
    pub(super) fn build_filesystem(
        &self,
        jail: &mut Jail,
        machine: Option<&mut Box<dyn Machine>>,
        plan: &mut Plan,
    ) -> Result<()> {
        if let Some(machine) = machine {
            machine.prepare(self.store, plan)?;
        }
        jail.build(plan).map_err(|error| self.run.config.tier().explain_failure(error, self.store))
    }

    /// Makes the file that the plan mounts over `/proc/meminfo`. Another kernel has its own.
    pub(super) fn create_meminfo(&self, sandbox: &Sandbox, limits: &Limits) -> Result<Option<Meminfo>> {
        if self.identity.kernel != Kernel::Host {
            return Ok(None);
        }
        Meminfo::create(sandbox, limits.memory).map(Some).cannot_on("write in", sandbox.path())
    }

    /// Returns the cgroups that the sandbox gets to see.
    ///
    /// Under v1 that takes seven mounts. The default limits leave runtimes enough room, so a start with those is spared them.
    pub(super) fn cgroup_mounts(&self, cgroup: &Cgroup) -> CgroupMounts {
        let config = &self.run.config;
        let has_defaults = config.settings.memory.is_none()
            && config.settings.cpus.is_none()
            && config.launch.ancestors.is_empty();
        if self.identity.kernel != Kernel::Host || (cgroup.backend == Backend::V1 && has_defaults) {
            return CgroupMounts::None;
        }
        CgroupMounts::showing(cgroup)
    }

    /// Returns what enforces each limit, and fails if nothing can enforce one that was asked for.
    pub(super) fn check_enforcement(&self, limits: &Limits, cgroup: &Cgroup) -> Result<Vec<Limit>> {
        let config = &self.run.config;
        // Soft limits are held as well as the host allows, as if they had not been asked for.
        let is_soft = config.launch.service.as_ref().is_some_and(|service| service.has_soft_limits);
        let asked = if is_soft { &Settings::default() } else { &config.settings };
        limits.enforcement(asked, cgroup, config.capabilities())
    }
}

/// Returns the VMM's jail, if there is one, and then the guest's.
pub(super) fn all_jails<'j>(
    guest: &'j mut Jail,
    machine: Option<&'j mut Box<dyn Machine>>,
) -> Vec<&'j mut Jail> {
    let mut jails = Vec::new();
    if let Some(vmm) = machine.and_then(|machine| machine.vmm()) {
        jails.push(vmm);
    }
    jails.push(guest);
    jails
}

/// Has each jail join the cgroups through `cgroup_handles`, and give up its privileges.
///
/// Where no cgroup enforces them, a low priority stands in for the limit on CPU and RLIMIT_NPROC for that on processes.
pub(super) fn seal(
    jails: &mut [&mut Jail],
    cgroup: &Cgroup,
    cgroup_handles: &[OwnedFd],
    cgroup_mounts: &CgroupMounts,
    limits: cgroup::Limits,
) -> Result<()> {
    for jail in jails {
        if !cgroup.enforces(Controller::Cpu) {
            let _ = rustix::process::setpriority_process(Some(jail.pid()), LOW_PRIORITY);
        }
        let handles: io::Result<Vec<OwnedFd>> = cgroup_handles.iter().map(OwnedFd::try_clone).collect();
        let process_limit = if cgroup.enforces(Controller::Pids) { None } else { Some(limits.tasks) };
        jail.seal(handles.cannot("join a cgroup")?, cgroup_mounts.clone(), process_limit);
    }
    Ok(())
}
