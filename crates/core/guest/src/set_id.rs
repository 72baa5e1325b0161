//! Stands in for the set-id bit of `sudo`, which gVisor ignores. That program asks to be run again as root,
//! with its own streams, directory and environment. `crates/core/sandbox/sudo/elevate.rs` is the other end.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use gabion_base::channel::Channel;
use gabion_jail::{Confinement, Kernel, Users, seccomp, sys};
use nix::sys::signal::SigSet;
use rustix::process::{self, Pid, Resource, Signal};
use rustix::thread::UnshareFlags;

use crate::processes;
use crate::spawn::JobSettings;

/// The paths of Gabion's `sudo`: where it replaces an image's own, and where a served sandbox has it.
const SUDO_PATHS: [&str; 2] = ["/usr/bin/sudo", "/opt/gabion/bin/sudo"];
const MAX_REQUEST_SIZE: u32 = 4 << 20;

/// Opens the socket that `sudo` connects to, if this sandbox needs one.
pub fn listen(confinement: Confinement) -> io::Result<Option<UnixListener>> {
    if confinement.kernel != Kernel::Gvisor || confinement.users != Users::Many {
        return Ok(None);
    }
    let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name("gabion-set-id")?)?;
    listener.set_nonblocking(true)?;
    Ok(Some(listener))
}

/// Accepts one connection, and forks a process that serves it and answers with the exit status.
pub fn accept(listener: &UnixListener, settings: JobSettings) {
    let Ok((client, _)) = listener.accept() else { return };
    let Ok(None) = sys::fork(UnshareFlags::empty()) else { return };
    sys::run_detached(client, |mut client| {
        let mut client_stderr = None;
        let status = match run_as_root(&client, settings, &mut client_stderr) {
            Ok(status) => status,
            Err(cause) => {
                if let Some(mut stderr) = client_stderr {
                    let _ = writeln!(stderr, "sudo: cannot become root: {cause}");
                }
                1
            }
        };
        if client.write_all(&[status]).is_ok() { 0 } else { 1 }
    })
}

/// Runs the client's program again as root, and returns its exit status. `client_stderr` is set as soon as
/// that descriptor has come, so that a later failure can be reported on it.
fn run_as_root(
    client: &UnixStream,
    settings: JobSettings,
    client_stderr: &mut Option<File>,
) -> io::Result<u8> {
    // The client first sends an empty frame with four descriptors.
    let mut channel = Channel::new(client.try_clone()?, 0);
    channel.receive::<()>()?;
    channel.send(&())?;
    let stdin = channel.descriptor();
    let stdout = channel.descriptor();
    let stderr = channel.descriptor();
    let directory = channel.descriptor();
    let stderr = client_stderr.insert(stderr?.into()).try_clone()?;

    // The request is a list of words with null bytes between them: three numbers, the arguments and the
    // environment.
    let request = read_request(client)?;
    let mut words = request.split(|byte| *byte == 0).map(OsStr::from_bytes);
    let mut next_number =
        || words.next().and_then(|word| word.to_str()?.parse::<u32>().ok()).ok_or(io::ErrorKind::InvalidData);
    let pid = next_number()?;
    let umask = next_number()?;
    let argument_count = next_number()?;
    // The program is checked before anything is done on the client's behalf.
    let program = sudo_program_of(pid)?;

    // The new process takes the client's mark, so that it ends with the job that asked for it.
    if let Some(pid) = Pid::from_raw(pid as i32 & i32::MAX)
        && let Some(job) = processes::job_of(pid, Kernel::Gvisor)
    {
        processes::mark_self(job, Kernel::Gvisor)?;
    }
    process::setrlimit(Resource::Nofile, settings.descriptor_limit)?;
    process::fchdir(directory?)?;
    process::umask(rustix::fs::Mode::from_raw_mode(umask));
    SigSet::empty().thread_set_mask()?;
    // As for any job, the filter comes first, because installing it takes a capability that the next step
    // drops.
    seccomp::restrict_unaudited(settings.confinement)?;
    settings.confinement.become_user(None)?;

    let mut command = Command::new(program);
    command.arg0(words.next().unwrap_or_default());
    command.args(words.by_ref().take((argument_count as usize).saturating_sub(1)));
    command.env_clear().envs(words.filter_map(gabion_base::text::assignment));
    command.stdin(stdin?).stdout(stdout?).stderr(stderr).process_group(0);
    let mut child = command.spawn()?;
    // This closes the copies of the streams that `command` holds.
    drop(command);

    let group = Pid::from_child(&child);
    let signals = client.as_fd().try_clone_to_owned()?;
    std::thread::Builder::new().spawn(move || forward_signals(&signals, group))?;
    let status = child.wait()?;
    Ok(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8)
}

fn read_request(mut client: &UnixStream) -> io::Result<Vec<u8>> {
    let mut length = [0; 4];
    client.read_exact(&mut length)?;
    let mut request = vec![0; u32::from_le_bytes(length).min(MAX_REQUEST_SIZE) as usize];
    client.read_exact(&mut request)?;
    Ok(request)
}

/// Returns the program that `pid` runs, provided that it is `sudo` and that Linux would have run it as root.
fn sudo_program_of(pid: u32) -> io::Result<PathBuf> {
    let program = std::fs::read_link(format!("/proc/{pid}/exe"))?;
    let metadata = program.metadata()?;
    let is_sudo = SUDO_PATHS.iter().any(|sudo| program == Path::new(sudo));
    let is_set_id_root = metadata.uid() == 0 && metadata.mode() & libc::S_ISUID != 0;
    if !is_sudo || !is_set_id_root {
        return Err(io::Error::other(format!(
            "on gVisor only {} can, while it is root's and set-id",
            SUDO_PATHS[0]
        )));
    }
    Ok(program)
}

/// Sends the process group each signal that the client passes on, as one byte each.
fn forward_signals(client: &OwnedFd, group: Pid) {
    let mut number = [0];
    while rustix::io::read(client, &mut number) == Ok(1) {
        if let Some(signal) = Signal::from_named_raw(number[0].into()) {
            let _ = process::kill_process_group(group, signal);
        }
    }
    // The connection has closed, which means that the client was killed.
    let _ = process::kill_process(group, Signal::KILL);
}
