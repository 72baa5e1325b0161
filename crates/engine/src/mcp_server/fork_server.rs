//! Forks a relay for each server that the gateway asks for.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::{Mutex, PoisonError};

use gabion_base::channel::Channel;
use gabion_base::{Context, Error, Result};
use gabion_jail::sys;
use gabion_mcp_gateway::{KillOnDrop, ServerProcess, ServerStarter};
use gabion_sandbox::config::Parent;
use rustix::process::{self, Pid, PidfdFlags, Signal, WaitOptions};
use rustix::stdio;
use rustix::thread::UnshareFlags;

use super::relay;

/// A message is a server's name, or an error.
const MAX_MESSAGE_SIZE: usize = 64 << 10;

/// The gateway's handle on its fork server.
pub(super) struct ForkServer(Mutex<Channel>);

impl ForkServer {
    /// Starts the fork server, which ends when this process does. This process must have only one thread.
    pub(super) fn split_off(parent: &Parent<'_>) -> Result<Self> {
        let (ours, theirs) = UnixStream::pair().cannot("make a socket pair")?;
        let child = sys::fork(UnshareFlags::empty()).cannot("start the fork server")?;
        if child.is_some() {
            return Ok(Self(Mutex::new(Channel::new(ours, MAX_MESSAGE_SIZE))));
        }
        sys::run_detached(Channel::new(theirs, MAX_MESSAGE_SIZE), |gateway| {
            serve_forks(parent, gateway);
            0
        })
    }
}

impl ServerStarter for ForkServer {
    fn start(&self, name: &str) -> Result<ServerProcess> {
        let mut channel = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        channel.send(&name).cannot("reach the fork server")?;
        let reply: Option<Result<()>> = channel.receive().cannot("hear the fork server")?;
        reply.ok_or_else(|| Error::new("the fork server has gone"))??;
        let mut next_descriptor = || channel.descriptor().cannot("hear the fork server");
        Ok(ServerProcess {
            handle: KillOnDrop(next_descriptor()?),
            stdin: next_descriptor()?,
            stdout: next_descriptor()?,
            stderr: next_descriptor()?,
        })
    }
}

/// The life of the fork server. It answers each server's name with the descriptors of a [`ServerProcess`], or with an error.
fn serve_forks(parent: &Parent<'_>, mut gateway: Channel) {
    while let Ok(Some(name)) = gateway.receive::<String>() {
        // Relays are reaped only here, so the id of a new one cannot pass to another process before its pidfd is open.
        while let Ok(Some(_)) = process::wait(WaitOptions::NOHANG) {}
        let (reply, descriptors) = match fork_relay(parent, &name).cannot("start it") {
            Ok(descriptors) => (Ok(()), descriptors),
            Err(error) => (Err(error), Vec::new()),
        };
        if gateway.send_with(&reply, descriptors).is_err() {
            return;
        }
    }
}

/// Returns a pidfd of the relay, and then the pipes to its standard input, output and error.
fn fork_relay(parent: &Parent<'_>, name: &str) -> io::Result<Vec<OwnedFd>> {
    let (stdin_reader, stdin_writer) = io::pipe()?;
    let (stdout_reader, stdout_writer) = io::pipe()?;
    let (stderr_reader, stderr_writer) = io::pipe()?;
    let fork_server = process::getpid();
    let Some(pid) = sys::fork(UnshareFlags::empty())? else {
        let streams = [stdin_reader.into(), stdout_writer.into(), stderr_writer.into()];
        if set_up_relay_process(fork_server, streams).is_err() {
            sys::exit(1);
        }
        sys::run_with_one_descriptor(stdio::stdin(), |_| {
            relay::run_server(parent, name);
            0
        })
    };
    match process::pidfd_open(pid, PidfdFlags::empty()) {
        Ok(pidfd) => Ok(vec![pidfd, stdin_writer.into(), stdout_reader.into(), stderr_reader.into()]),
        Err(errno) => {
            let _ = process::kill_process(pid, Signal::KILL);
            Err(errno.into())
        }
    }
}

/// Gives a new relay its standard streams, and has it die with the fork server. A server's sandbox then ends even if the broker
/// is killed. See `PR_SET_PDEATHSIG` in prctl(2).
fn set_up_relay_process(fork_server: Pid, [input, output, errors]: [OwnedFd; 3]) -> io::Result<()> {
    process::set_parent_process_death_signal(Some(Signal::KILL))?;
    if process::getppid() != Some(fork_server) {
        return Err(io::Error::other("the fork server has gone"));
    }
    stdio::dup2_stdin(input)?;
    stdio::dup2_stdout(output)?;
    Ok(stdio::dup2_stderr(errors)?)
}
