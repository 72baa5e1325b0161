//! Cgroup v2. Only a cgroup with no processes may hand controllers down, so from a terminal the sandbox
//! needs a scope from systemd. Without systemd, the caller's own cgroup may do.

use std::io;
use std::path::{Path, PathBuf};

use rustix::process::Pid;

use super::{
    Backend, CPU_PERIOD_MICROS, Cgroup, Controller, Limits, directory_in, systemd, write, write_if_present,
};
use crate::mount_table::MountTable;

pub(super) fn directory_of(membership: &str, mounts: &MountTable) -> Option<PathBuf> {
    let path = membership.lines().find_map(|line| line.strip_prefix("0::"))?;
    mounts.0.iter().filter(|mount| mount.filesystem == "cgroup2").find_map(|mount| directory_in(mount, path))
}

pub(super) fn create(
    name: &str,
    limits: Limits,
    members: &[Pid],
    membership: &str,
    mounts: &MountTable,
) -> Cgroup {
    let mut cgroup = Cgroup { backend: Backend::Systemd, ..Cgroup::default() };
    let Some(own) = directory_of(membership, mounts) else {
        cgroup.obstacle = Some("no cgroup filesystem is mounted".to_owned());
        return cgroup;
    };
    let scope = format!("{name}.scope");
    let joined = match systemd::connect() {
        Some(manager) => systemd::start_scope(manager, &scope, limits, members)
            .and_then(|()| {
                let of = |pid: &Pid| {
                    let membership =
                        std::fs::read_to_string(format!("/proc/{}/cgroup", pid.as_raw_nonzero())).ok()?;
                    directory_of(&membership, mounts).filter(|directory| directory.ends_with(&scope))
                };
                let all = members.iter().map(of).collect::<Option<Vec<_>>>();
                all.and_then(|mut all| all.pop())
                    .ok_or_else(|| io::Error::other("the sandbox was not moved into it"))
            })
            .map_err(|error| format!("systemd did not start a scope: {error}")),
        None => {
            cgroup.backend = Backend::V2;
            beneath(&own, name, limits, members, &mut cgroup.made).map_err(|error| {
                format!("no systemd manager answers, and {} cannot be divided: {error}", own.display())
            })
        }
    };
    match joined {
        Ok(directory) => {
            // systemd accepts a limit whose controller it lacks, so only the kernel's word counts.
            for controller in Controller::ALL {
                let limit = std::fs::read_to_string(directory.join(format!("{}.max", controller.name())));
                if limit.is_ok_and(|limit| !limit.starts_with("max")) {
                    cgroup.directories[controller as usize] = Some(directory.clone());
                } else {
                    cgroup.obstacle = Some(format!("the {} controller is not delegated", controller.name()));
                }
            }
        }
        Err(obstacle) => cgroup.obstacle = Some(obstacle),
    }
    cgroup
}

fn beneath(
    own: &Path,
    name: &str,
    limits: Limits,
    members: &[Pid],
    made: &mut Vec<PathBuf>,
) -> io::Result<PathBuf> {
    // Memory goes first. The other two would be accepted by a cgroup with processes, and make it threaded.
    write(own, "cgroup.subtree_control", "+memory")?;
    for controller in ["+cpu", "+pids"] {
        let _ = write(own, "cgroup.subtree_control", controller);
    }
    let directory = own.join(name);
    std::fs::create_dir(&directory)?;
    made.push(directory.clone());
    write_if_present(&directory, "memory.swap.max", 0)?;
    Controller::ALL.into_iter().try_for_each(|controller| limit(&directory, controller, limits))?;
    members.iter().try_for_each(|pid| write(&directory, "cgroup.procs", pid.as_raw_nonzero()))?;
    Ok(directory)
}

pub(super) fn limit(directory: &Path, controller: Controller, limits: Limits) -> io::Result<()> {
    match controller {
        Controller::Memory => write(directory, "memory.max", limits.memory),
        Controller::Cpu => write_if_present(
            directory,
            "cpu.max",
            format!("{} {CPU_PERIOD_MICROS}", limits.cpu_quota_micros()),
        ),
        Controller::Pids => write_if_present(directory, "pids.max", limits.tasks),
    }
}
