//! Confines a microVM's guest: gives it a cgroup, the sandbox's files as its root, and its own `/proc`, `/sys` and `/dev`.

use std::ffi::CString;

use gabion_base::channel::Channel;
use gabion_base::{Context, Result};
use gabion_jail::{Confinement, Enforced, Ids, Kernel, Walls, sys};
use rustix::fs::{self, FileType, Mode};
use rustix::mount::{self, MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags};
use rustix::thread::UnshareFlags;

use crate::wire::{Mounts, Setup};

/// Where the initramfs has the sandbox's files mounted.
pub(super) const SANDBOX_ROOT: &str = "/sandbox";
/// The cgroup that has the workload's limits. The guest is in its child, `commands`.
pub(super) const WORKLOAD_CGROUP: &str = "/sys/fs/cgroup/workload";
const CONTROLLERS: [&str; 5] = ["cpu", "cpuset", "io", "memory", "pids"];
/// Each device's name, and its major and minor numbers.
const DEVICES: [(&str, u32, u32); 6] =
    [("null", 1, 3), ("zero", 1, 5), ("full", 1, 7), ("random", 1, 8), ("urandom", 1, 9), ("tty", 5, 0)];

/// Mounts a new filesystem, and first makes its mount point if that is missing.
pub(super) fn mount_new(kind: &str, path: &str, flags: MountFlags, options: &str) -> Result<()> {
    let _ = fs::mkdir(path, Mode::from_raw_mode(0o755));
    mount::mount(kind, path, kind, flags, CString::new(options).unwrap_or_default().as_c_str())
        .cannot_on("mount", path)
}

pub(super) fn write_setting(path: &str, value: impl ToString) -> Result<()> {
    std::fs::write(path, value.to_string()).cannot_on("write", path)
}

/// Enables the controllers for a cgroup's children if `sign` is `+`, or disables them if it is `-`. Failures are ignored.
pub(super) fn switch_controllers(cgroup: &str, sign: char) {
    for controller in CONTROLLERS {
        let _ = write_setting(&format!("{cgroup}/cgroup.subtree_control"), format!("{sign}{controller}"));
    }
}

/// Confines the calling process, which is already in PID and mount namespaces of its own.
pub(super) fn confine_guest(setup: Setup, mounts: &Mounts, tunnel: &mut Channel) -> Result<Walls> {
    tunnel.receive::<()>().cannot("hear the tunnel")?;
    let resolver = tunnel.descriptor().cannot("hear the tunnel")?;
    let confinement = setup.confinement;
    join_cgroup(confinement)?;
    mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)
        .cannot("make the mounts private")?;
    enter_root().cannot("move into the sandbox's root")?;
    mount_kernel_filesystems(confinement)?;
    mount_devices(mounts, setup.memory)?;
    mark_read_only(mounts)?;
    gabion_jail::set_limits(setup.largest_file, None)?;
    let ids = if confinement.owns_kernel() { Ids::ROOT } else { setup.owner };
    confinement.become_guest_as(ids).cannot("drop capabilities")?;
    Ok(Walls {
        enforced: Enforced { landlock: 0 },
        resolver,
        confinement,
        overlays: Vec::new(),
        hosted_kernel: Kernel::Host,
    })
}

/// Joins the cgroup of the commands.
///
/// A workload that owns its kernel gets a cgroup namespace whose root is the cgroup above, so that Docker can make its
/// cgroups beside that of the commands. That root can take a process only while it enables no controller for its children.
fn join_cgroup(confinement: Confinement) -> Result<()> {
    let join = |cgroup: &str| write_setting(&format!("{cgroup}/cgroup.procs"), 0);
    if confinement.owns_kernel() {
        switch_controllers(WORKLOAD_CGROUP, '-');
        join(WORKLOAD_CGROUP)?;
        sys::unshare(UnshareFlags::NEWCGROUP).cannot("make a cgroup namespace")?;
    }
    join(&format!("{WORKLOAD_CGROUP}/commands"))?;
    if confinement.owns_kernel() {
        switch_controllers(WORKLOAD_CGROUP, '+');
    }
    Ok(())
}

/// Moves the sandbox's files over the root, because the initramfs cannot be pivoted away from. See pivot_root(2).
fn enter_root() -> rustix::io::Result<()> {
    rustix::process::chdir(SANDBOX_ROOT)?;
    mount::mount_move(".", "/")?;
    rustix::process::chroot(".")
}

fn mount_kernel_filesystems(confinement: Confinement) -> Result<()> {
    let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    mount_new("proc", "/proc", flags, "")?;
    if confinement.owns_kernel() {
        mount_new("sysfs", "/sys", flags, "")?;
        mount_new("cgroup2", "/sys/fs/cgroup", flags, "")
    } else {
        mount_new("sysfs", "/sys", flags | MountFlags::RDONLY, "")
    }
}

/// Mounts a new `/dev`. The sandbox's directories that it would cover are cloned first, and put back on top of it.
fn mount_devices(mounts: &Mounts, shared_memory_size: u64) -> Result<()> {
    let mut covered = Vec::new();
    for path in &mounts.in_devices {
        let tree =
            mount::open_tree(fs::CWD, path, OpenTreeFlags::OPEN_TREE_CLONE).cannot_on("mount", path)?;
        covered.push((path, tree));
    }
    mount_new("tmpfs", "/dev", MountFlags::NOSUID, "mode=755,size=1m")?;
    let old_umask = rustix::process::umask(Mode::empty());
    for (name, major, minor) in DEVICES {
        let mode = Mode::from_raw_mode(0o666);
        fs::mknodat(
            fs::CWD,
            format!("/dev/{name}"),
            FileType::CharacterDevice,
            mode,
            fs::makedev(major, minor),
        )
        .cannot("make a device")?;
    }
    rustix::process::umask(old_umask);
    for (link, target) in gabion_jail::DEVICE_LINKS {
        fs::symlink(target, link).cannot("make a link")?;
    }
    mount_new(
        "devpts",
        "/dev/pts",
        MountFlags::NOSUID | MountFlags::NOEXEC,
        "ptmxmode=666,mode=620,max=256",
    )?;
    let options = format!("mode=1777,size={shared_memory_size}");
    mount_new("tmpfs", "/dev/shm", MountFlags::NOSUID | MountFlags::NODEV, &options)?;
    for (path, tree) in covered {
        std::fs::create_dir_all(path).cannot_on("make", path)?;
        mount::move_mount(tree, "", fs::CWD, path, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)
            .cannot_on("mount", path)?;
    }
    Ok(())
}

/// Makes each listed directory a mount of its own, and then makes those read-only that are so on the host.
fn mark_read_only(mounts: &Mounts) -> Result<()> {
    for (path, _) in &mounts.below {
        mount::mount_bind(path, path).cannot_on("mount", path)?;
    }
    let flags = MountFlags::BIND | MountFlags::RDONLY | MountFlags::NODEV | MountFlags::NOATIME;
    for (path, is_writable) in &mounts.below {
        if !is_writable {
            mount::mount_remount(path, flags, "").cannot_on("mount", path)?;
        }
    }
    if !mounts.is_root_writable {
        mount::mount_remount("/", flags, "").cannot_on("mount", "/")?;
    }
    Ok(())
}
