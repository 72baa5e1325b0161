//! Gives a Docker daemon in a microVM a disk. Its overlays cannot be written to the shared files, and without
//! them it would copy the whole image for each step.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::process::{Command, Stdio};

use gabion_base::channel::Channel;
use rustix::fs::{self, FileType, Mode};
use rustix::mount::{self, MountFlags};
use rustix::process::{self, Resource};

use crate::protocol::{Exec, FromGuest};

const DATA_DIRECTORY: &str = "/var/lib/docker";
/// The disk is a sparse file among the sandbox's own, so it counts for `--disk`, and snapshots have it.
const DISK_FILE: &str = "/var/lib/docker.ext4";
const LOOP_DEVICE: &str = "/dev/loop0";
const MAX_DISK_SIZE: u64 = 64 << 30;
const FORMAT_COMMAND: [&str; 12] = [
    "/sbin/mke2fs",
    "-qF",
    "-text4",
    "-b4096",
    "-m0",
    "-J",
    "size=16",
    "-O",
    "sparse_super2,^resize_inode",
    "-E",
    "lazy_itable_init=1,lazy_journal_init=1,nodiscard",
    NEW_DISK_FILE,
];
/// The disk has this name until it has been formatted.
const NEW_DISK_FILE: &str = "/var/lib/docker.ext4.new";

/// Mounts the disk if `exec` is root's start of `dockerd`, and nothing is in `/var/lib/docker` yet. If this fails, Docker
/// falls back to copying.
pub fn prepare_for(exec: &Exec, host: &mut Channel) {
    let is_root = || std::fs::metadata(format!("/proc/{}", exec.pid)).is_ok_and(|process| process.uid() == 0);
    let is_unused = || std::fs::read_dir(DATA_DIRECTORY).map_or(true, |mut entries| entries.next().is_none());
    if exec.program.ends_with("dockerd") && is_root() && is_unused() {
        let _ = provide_disk(host);
    }
}

fn provide_disk(host: &mut Channel) -> io::Result<()> {
    if !Path::new(DISK_FILE).exists() {
        format_disk(host)?;
    }
    mount_disk()
}

fn format_disk(host: &mut Channel) -> io::Result<()> {
    let size = process::getrlimit(Resource::Fsize).current.unwrap_or(MAX_DISK_SIZE).min(MAX_DISK_SIZE);
    File::options().write(true).create(true).truncate(true).mode(0o600).open(NEW_DISK_FILE)?.set_len(size)?;
    let mut child =
        Command::new(FORMAT_COMMAND[0]).args(&FORMAT_COMMAND[1..]).stdin(Stdio::null()).spawn()?;
    // The guest's own child is not audited, so the guest records it here.
    host.send(&FromGuest::Exec(Exec {
        pid: child.id(),
        parent: 1,
        program: FORMAT_COMMAND[0].into(),
        argv: FORMAT_COMMAND.map(Into::into).into(),
        truncated: false,
        directory: "/".into(),
    }))?;
    if child.wait()?.success() {
        std::fs::rename(NEW_DISK_FILE, DISK_FILE)
    } else {
        std::fs::remove_file(NEW_DISK_FILE)
    }
}

fn mount_disk() -> io::Result<()> {
    let open = |path| File::options().read(true).write(true).open(path);
    let image = open(DISK_FILE)?;
    fs::mknodat(fs::CWD, LOOP_DEVICE, FileType::BlockDevice, Mode::RUSR | Mode::WUSR, fs::makedev(7, 0))?;
    gabion_jail::sys::attach_loop_device(open(LOOP_DEVICE)?.as_fd(), image.as_fd())?;
    std::fs::create_dir_all(DATA_DIRECTORY)?;
    Ok(mount::mount(LOOP_DEVICE, DATA_DIRECTORY, "ext4", MountFlags::NOATIME, c"discard,noinit_itable")?)
}
