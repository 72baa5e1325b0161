//! Makes a cgroup under v2. Only a cgroup with no processes may hand controllers down (see cgroups(7)), so
//! from a terminal the sandbox needs a scope from systemd. Without systemd, the caller's own cgroup may do.

use std::io;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use rustix::process::Pid;

use super::{
    Backend, CPU_PERIOD_MICROS, Cgroup, Controller, Limits, directory_in, systemd, write, write_if_present,
};
use crate::mount_table::MountTable;

/// Returns the directory of the cgroup that `membership` names.
pub(super) fn directory_of(membership: &str, mounts: &MountTable) -> Option<PathBuf> {
    let path = membership.lines().find_map(|line| line.strip_prefix("0::"))?;
    mounts.0.iter().filter(|mount| mount.filesystem == "cgroup2").find_map(|mount| directory_in(mount, path))
}

/// Makes a cgroup with `limits`, and moves `members` into it.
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
    let created = if let Some(manager) = systemd::connect() {
        create_scope(manager, name, limits, members, mounts)
            .map_err(|error| format!("systemd did not start a scope: {error}"))
    } else {
        cgroup.backend = Backend::V2;
        create_beneath(&own, name, limits, members, &mut cgroup.made).map_err(|error| {
            format!("no systemd manager answers, and {} cannot be divided: {error}", own.display())
        })
    };
    match created {
        Ok(directory) => record_enforced_limits(&mut cgroup, &directory),
        Err(obstacle) => cgroup.obstacle = Some(obstacle),
    }
    cgroup
}

/// Has systemd start a scope, checks that every member is in it, and returns its directory.
fn create_scope(
    manager: UnixStream,
    name: &str,
    limits: Limits,
    members: &[Pid],
    mounts: &MountTable,
) -> io::Result<PathBuf> {
    let scope = format!("{name}.scope");
    systemd::start_scope(manager, &scope, limits, members)?;
    let not_moved = || io::Error::other("the sandbox was not moved into it");
    let mut scope_directory = None;
    for pid in members {
        let membership = std::fs::read_to_string(format!("/proc/{}/cgroup", pid.as_raw_nonzero()))
            .map_err(|_| not_moved())?;
        match directory_of(&membership, mounts) {
            Some(directory) if directory.ends_with(&scope) => scope_directory = Some(directory),
            _ => return Err(not_moved()),
        }
    }
    scope_directory.ok_or_else(not_moved)
}

/// Reads each limit back. systemd accepts a limit whose controller it lacks, so only the kernel's word
/// counts.
fn record_enforced_limits(cgroup: &mut Cgroup, directory: &Path) {
    for controller in Controller::ALL {
        let limit = std::fs::read_to_string(directory.join(format!("{}.max", controller.name())));
        if limit.is_ok_and(|limit| !limit.starts_with("max")) {
            cgroup.directories[controller as usize] = Some(directory.to_owned());
        } else {
            cgroup.obstacle = Some(format!("the {} controller is not delegated", controller.name()));
        }
    }
}

/// Makes the cgroup directly beneath the caller's own, and returns its directory.
fn create_beneath(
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
    for controller in Controller::ALL {
        set_limit(&directory, controller, limits)?;
    }
    for pid in members {
        write(&directory, "cgroup.procs", pid.as_raw_nonzero())?;
    }
    Ok(directory)
}

pub(super) fn set_limit(directory: &Path, controller: Controller, limits: Limits) -> io::Result<()> {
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
