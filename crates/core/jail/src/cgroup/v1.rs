//! Makes cgroups under v1, which has a hierarchy for each controller and is usually for root alone.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use super::{Cgroup, Controller, Limits, directory_in, write, write_if_present};
use crate::mount_table::MountTable;

/// Returns the directory of the caller's cgroup in this controller's hierarchy.
pub(super) fn own_directory(
    controller: Controller,
    membership: &str,
    mounts: &MountTable,
) -> Option<PathBuf> {
    let has_controller = |list: &str| list.split(',').any(|name| name == controller.name());
    // Each line is `ID:CONTROLLERS:PATH`.
    let (_, path) = membership
        .lines()
        .filter_map(|line| line.split_once(':')?.1.split_once(':'))
        .find(|(controllers, _)| has_controller(controllers))?;
    let mut hierarchies =
        mounts.0.iter().filter(|mount| mount.filesystem == "cgroup" && has_controller(&mount.options));
    hierarchies.find_map(|mount| directory_in(mount, path))
}

/// Makes a cgroup for each controller that allows it. Returns them with their `tasks` files, open for
/// writing.
pub(super) fn create(
    name: &str,
    limits: Limits,
    membership: &str,
    mounts: &MountTable,
) -> (Cgroup, Vec<OwnedFd>) {
    let mut cgroup = Cgroup::default();
    let mut tasks_files = Vec::new();
    for controller in Controller::ALL {
        let Some(directory) = own_directory(controller, membership, mounts).map(|own| own.join(name)) else {
            cgroup.obstacle = Some(format!("the cgroup v1 {} controller is not mounted", controller.name()));
            continue;
        };
        match set_up(&directory, controller, limits, &mut cgroup.made) {
            Ok(tasks) => {
                tasks_files.push(tasks.into());
                cgroup.directories[controller as usize] = Some(directory);
            }
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                cgroup.obstacle = Some("this host has cgroup v1, which is for root alone".to_owned());
            }
            Err(error) => cgroup.obstacle = Some(format!("cannot use {}: {error}", directory.display())),
        }
    }
    (cgroup, tasks_files)
}

/// Makes one controller's cgroup, sets its limit, and opens its `tasks` file.
fn set_up(
    directory: &PathBuf,
    controller: Controller,
    limits: Limits,
    made: &mut Vec<PathBuf>,
) -> io::Result<File> {
    // Controllers may share a hierarchy, and then the directory has been made already.
    if !made.contains(directory) {
        std::fs::create_dir(directory)?;
        made.push(directory.clone());
    }
    set_limit(directory, controller, limits)?;
    File::options().write(true).open(directory.join("tasks"))
}

pub(super) fn set_limit(directory: &Path, controller: Controller, limits: Limits) -> io::Result<()> {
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
