//! Cgroup v1: a hierarchy for each controller, and usually root's alone.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use super::{Cgroup, Controller, Limits, directory_in, write, write_if_present};
use crate::mount_table::MountTable;

pub(super) fn own_directory(
    controller: Controller,
    membership: &str,
    mounts: &MountTable,
) -> Option<PathBuf> {
    let names = |list: &str| list.split(',').any(|name| name == controller.name());
    let (_, path) = membership
        .lines()
        .filter_map(|line| line.split_once(':')?.1.split_once(':'))
        .find(|line| names(line.0))?;
    let mut hierarchies =
        mounts.0.iter().filter(|mount| mount.filesystem == "cgroup" && names(&mount.options));
    hierarchies.find_map(|mount| directory_in(mount, path))
}

pub(super) fn create(
    name: &str,
    limits: Limits,
    membership: &str,
    mounts: &MountTable,
) -> (Cgroup, Vec<OwnedFd>) {
    let mut cgroup = Cgroup::default();
    let mut to_join = Vec::new();
    for controller in Controller::ALL {
        let Some(directory) = own_directory(controller, membership, mounts).map(|own| own.join(name)) else {
            cgroup.obstacle = Some(format!("the cgroup v1 {} controller is not mounted", controller.name()));
            continue;
        };
        let mut set_up = || {
            // Controllers may share a hierarchy.
            if !cgroup.made.contains(&directory) {
                std::fs::create_dir(&directory)?;
                cgroup.made.push(directory.clone());
            }
            limit(&directory, controller, limits)?;
            File::options().write(true).open(directory.join("tasks"))
        };
        match set_up() {
            Ok(tasks) => {
                to_join.push(tasks.into());
                cgroup.directories[controller as usize] = Some(directory);
            }
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                cgroup.obstacle = Some("this host has cgroup v1, which is for root alone".to_owned());
            }
            Err(error) => cgroup.obstacle = Some(format!("cannot use {}: {error}", directory.display())),
        }
    }
    (cgroup, to_join)
}

pub(super) fn limit(directory: &Path, controller: Controller, limits: Limits) -> io::Result<()> {
    match controller {
        Controller::Memory => {
            write(directory, "memory.limit_in_bytes", limits.memory)?;
            write_if_present(directory, "memory.memsw.limit_in_bytes", limits.memory)
        }
        Controller::Cpu => match write(directory, "cpu.cfs_quota_us", limits.cpu_quota_micros()) {
            // A cgroup above has a smaller quota, which then holds for this one.
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => Ok(()),
            written => written,
        },
        Controller::Pids => write(directory, "pids.max", limits.tasks),
    }
}
