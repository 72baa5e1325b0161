//! Stands in for the set-id bit of `sudo`, which gVisor ignores. That program asks to be run again as root, with
//! its own streams, directory and environment. `crates/engine/sudo/elevate.rs` is the other end.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::Command;

use gabion_base::channel::Channel;
use gabion_jail::{Confinement, Kernel, Users, seccomp, sys};
use nix::sys::signal::SigSet;
use rustix::process::{self, Pid, Resource, Signal};
use rustix::thread::UnshareFlags;

use crate::processes;
use crate::spawn::Inheritance;

/// Where an image that had one gets ours, and where a served sandbox has it.
const SUDO: [&str; 2] = ["/usr/bin/sudo", "/opt/gabion/bin/sudo"];
const LARGEST_REQUEST: u32 = 4 << 20;

pub fn listen(confinement: Confinement) -> io::Result<Option<UnixListener>> {
    let listen = || {
        let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name("gabion-set-id")?)?;
        listener.set_nonblocking(true).map(|()| listener)
    };
    (confinement.kernel == Kernel::Gvisor && confinement.users == Users::Many).then(listen).transpose()
}

pub fn accept(listener: &UnixListener, inheritance: Inheritance) {
    if let Ok((caller, _)) = listener.accept()
        && let Ok(None) = sys::fork(UnshareFlags::empty())
    {
        sys::detached(caller, |mut caller| {
            let mut complaints = None;
            let status = run(&caller, inheritance, &mut complaints).unwrap_or_else(|cause| {
                complaints.map(|mut to| writeln!(to, "sudo: cannot become root: {cause}"));
                1
            });
            caller.write_all(&[status]).is_err().into()
        })
    }
}

fn run(
    mut caller: &UnixStream,
    Inheritance { confinement, descriptors }: Inheritance,
    complaints: &mut Option<File>,
) -> io::Result<u8> {
    let mut channel = Channel::new(caller.try_clone()?, 0);
    channel.receive::<()>().and_then(|_| channel.send(&()))?;
    let [stdin, stdout, stderr, directory] = [(); 4].map(|()| channel.descriptor());
    let stderr = complaints.insert(stderr?.into()).try_clone()?;
    let mut length = [0; 4];
    caller.read_exact(&mut length)?;
    let mut request = vec![0; u32::from_le_bytes(length).min(LARGEST_REQUEST) as usize];
    caller.read_exact(&mut request)?;
    let mut words = request.split(|byte| *byte == 0).map(OsStr::from_bytes);
    let mut number =
        || words.next().and_then(|word| word.to_str()?.parse::<u32>().ok()).ok_or(io::ErrorKind::InvalidData);
    let (pid, mask, count) = (number()?, number()?, number()?);
    let program = std::fs::read_link(format!("/proc/{pid}/exe"))?;
    let about = program.metadata()?;
    if !SUDO.iter().any(|sudo| program == std::path::Path::new(sudo))
        || about.uid() != 0
        || about.mode() & libc::S_ISUID == 0
    {
        return Err(io::Error::other(format!(
            "on gVisor only {} can, while it is root's and set-id",
            SUDO[0]
        )));
    }
    // So it ends with the job that asked for it.
    let job = Pid::from_raw(pid as i32 & i32::MAX).and_then(|pid| processes::job_of(pid, Kernel::Gvisor));
    job.map_or(Ok(()), |job| processes::mark_self(job, Kernel::Gvisor))?;
    process::setrlimit(Resource::Nofile, descriptors)?;
    process::fchdir(directory?)?;
    process::umask(rustix::fs::Mode::from_raw_mode(mask));
    SigSet::empty().thread_set_mask()?;
    seccomp::restrict_unaudited(confinement).and_then(|()| confinement.become_user(None))?;

    let mut command = Command::new(program);
    command
        .arg0(words.next().unwrap_or_default())
        .args(words.by_ref().take((count as usize).saturating_sub(1)));

    let mut child = command
        .env_clear()
        .envs(words.filter_map(gabion_base::text::assignment))
        .stdin(stdin?)
        .stdout(stdout?)
        .stderr(stderr)
        .process_group(0)
        .spawn()?;
    drop(command);
    let (group, signals) = (Pid::from_child(&child), caller.as_fd().try_clone_to_owned()?);
    std::thread::Builder::new().spawn(move || {
        let mut number = [0];
        while rustix::io::read(&signals, &mut number) == Ok(1) {
            Signal::from_named_raw(number[0].into()).map(|signal| process::kill_process_group(group, signal));
        }
        // The caller was killed.
        process::kill_process(group, Signal::KILL)
    })?;
    let status = child.wait()?;
    Ok(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8)
}
