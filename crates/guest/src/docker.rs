//! Gives a Docker daemon in a microVM a disk. Its overlays cannot be written to the shared files, and without them it
//! would copy the whole image for each step.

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

const DATA: &str = "/var/lib/docker";
/// A sparse file among the sandbox's own, so it counts for `--disk`, and snapshots have it.
const IMAGE: &str = "/var/lib/docker.ext4";
const DEVICE: &str = "/dev/loop0";
const LARGEST: u64 = 64 << 30;
const FORMAT: [&str; 12] = [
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
    DRAFT,
];
const DRAFT: &str = "/var/lib/docker.ext4.new";

/// If this fails, Docker falls back to copying.
pub fn prepare_for(exec: &Exec, host: &mut Channel) {
    let is_root = || std::fs::metadata(format!("/proc/{}", exec.pid)).is_ok_and(|process| process.uid() == 0);
    let is_unused = || std::fs::read_dir(DATA).map_or(true, |mut entries| entries.next().is_none());
    if exec.program.ends_with("dockerd") && is_root() && is_unused() {
        let _ = (if Path::new(IMAGE).exists() { Ok(()) } else { format(host) }).and_then(|()| attach());
    }
}

fn format(host: &mut Channel) -> io::Result<()> {
    let size = process::getrlimit(Resource::Fsize).current.unwrap_or(LARGEST).min(LARGEST);
    File::options().write(true).create(true).truncate(true).mode(0o600).open(DRAFT)?.set_len(size)?;
    let mut child = Command::new(FORMAT[0]).args(&FORMAT[1..]).stdin(Stdio::null()).spawn()?;
    let (program, argv) = (FORMAT[0].into(), FORMAT.map(Into::into).into());
    host.send(&FromGuest::Exec(Exec {
        pid: child.id(),
        parent: 1,
        program,
        argv,
        truncated: false,
        directory: "/".into(),
    }))?;
    if child.wait()?.success() { std::fs::rename(DRAFT, IMAGE) } else { std::fs::remove_file(DRAFT) }
}

fn attach() -> io::Result<()> {
    let open = |path| File::options().read(true).write(true).open(path);
    let image = open(IMAGE)?;
    fs::mknodat(fs::CWD, DEVICE, FileType::BlockDevice, Mode::RUSR | Mode::WUSR, fs::makedev(7, 0))?;
    gabion_jail::sys::attach_loop_device(open(DEVICE)?.as_fd(), image.as_fd())?;
    std::fs::create_dir_all(DATA)?;
    Ok(mount::mount(DEVICE, DATA, "ext4", MountFlags::NOATIME, c"discard,noinit_itable")?)
}
