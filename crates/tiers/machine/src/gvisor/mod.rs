//! Runs the guest on gVisor, with the host's `runsc`. gVisor's root is the jail's view, so the overlays, masks and limits
//! are the host's. The sentry is the process that is gVisor's kernel.

mod bundle;
mod calls;
pub(crate) mod inside;
mod nat;
mod redirect;
pub mod strace;
pub mod trace;

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::process::{Child, Command, Stdio};
use std::time::Instant;

use gabion_base::channel::{PollSource, wait};
use gabion_base::{Context, Error, ErrorKind, Result};
use gabion_guest::protocol::FromGuest;
use gabion_jail::seccomp::{self, Answer, Listener, Notification};
use gabion_jail::{Confinement, network};
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::mount::MountFlags;
use rustix::pipe::{PipeFlags, pipe_with};

use crate::config::RelayConfig;
use crate::console::{Console, is_about_full_disk};
use crate::machine::{Machine, Peers, RELAY_ID_BIT, StartedMachine};
use crate::wire::{FromTunnel, Wire};
use calls::Handling;
use trace::Trace;

/// The guest's program, as a path inside the sandbox. The jail's view has a file there to mount it on.
pub(crate) const GUEST: &str = gabion_guest::HOSTED_PATH;

// These paths are in the jail's outer root.
pub const RUNSC: &str = "/runsc";
/// The guest's program.
pub const PROGRAM: &str = "/guest";
/// The directory of saved memory to restore.
pub const SAVED: &str = "/saved";
/// The directory that memory is saved to.
pub const SAVING: &str = "/saving";
/// The directory for runsc's bundle and state.
pub const SCRATCH: &str = "/tmp";

const CONTAINER_ID: &str = "gabion";

struct Gvisor {
    /// The flags that each run of runsc gets.
    flags: Vec<&'static str>,
    runsc: Child,
    console: Console,
    trace: Trace,
    /// Receives the sentry's own calls to the host, until the sentry has gone.
    listener: Option<Listener>,
    /// Maps the id of each `Allocate` that waits for the supervisor's verdict to its seccomp notification.
    pending_allocations: HashMap<u64, u64>,
    allocation_count: u64,
}

/// A call of the sentry's that takes so much disk that the supervisor has to judge it.
struct Allocation {
    notification_id: u64,
    bytes: u64,
}

/// Starts runsc, and confines the relay.
pub(crate) fn start(config: &RelayConfig, confinement: Confinement) -> Result<StartedMachine> {
    gabion_jail::become_root(confinement.users).cannot("become root of a user namespace")?;
    network::claim_every_address().cannot("set up the sandbox's network")?;
    // runsc takes a setting in this directory for a sign that it is in the host's own network namespace. Since Linux
    // 6.10 every namespace has that setting, so it is hidden.
    rustix::mount::mount("tmpfs", "/proc/sys/net/core", "tmpfs", MountFlags::RDONLY, None)
        .cannot("mount a tmpfs")?;
    let trace = Trace::listen().cannot("listen for gVisor's trace points")?;
    std::fs::write("/tmp/config.json", bundle::runtime_config(config).to_string())
        .cannot("write runsc's bundle")?;

    let flags = runsc_flags(config);
    let pipe = || pipe_with(PipeFlags::CLOEXEC).cannot("make a pipe");
    let (stdin, wire_writer) = pipe()?;
    let (wire_reader, stdout) = pipe()?;
    let (console_reader, stderr) = pipe()?;
    let mut command = runsc_command(&flags);
    command.args(if config.resumes { &["restore", "--image-path=/saved"][..] } else { &["run"] });
    command.args(["--bundle=/tmp", CONTAINER_ID]).stdin(stdin).stdout(stdout).stderr(stderr);
    let _high_descriptor = open_high_descriptor();
    let (listener, runsc) =
        spawn_filtered(command, confinement, config.guards_mount_points).cannot("start runsc")?;
    seccomp::restrict().cannot("install the seccomp filter")?;
    let machine = Gvisor {
        flags,
        runsc,
        console: Console::new(console_reader),
        trace,
        listener: Some(listener),
        pending_allocations: HashMap::new(),
        allocation_count: 0,
    };
    let wire = Wire::new(wire_reader, wire_writer).cannot("reach the guest")?;
    Ok(StartedMachine { machine: Box::new(machine), wire })
}

fn runsc_flags(config: &RelayConfig) -> Vec<&'static str> {
    let mut flags = vec![
        "--root=/tmp/state",
        "--ignore-cgroups",
        "--network=sandbox",
        "--net-raw",
        "--overlay2=none",
        "--file-access=shared",
        trace::FLAG,
        "--log=/proc/self/fd/2",
        "--panic-log=/proc/self/fd/2",
    ];
    flags.extend(strace::FLAGS);
    // The overlay cannot forget a name that the sentry keeps open, so the next command would miss the user's edit.
    if config.is_lasting && !config.shared.is_empty() {
        flags.push("--dcache=0");
    }
    flags
}

fn runsc_command(flags: &[&str]) -> Command {
    let mut command = Command::new(RUNSC);
    command.args(flags).env_clear();
    command
}

/// Opens a descriptor with a high number for runsc to inherit, so that its table of descriptors starts out large. The
/// sentry moves its streams to 256 and up, and growing the table takes some 15 ms once a process has threads.
fn open_high_descriptor() -> Option<OwnedFd> {
    let null = File::open("/dev/null").ok()?;
    let high = rustix::io::fcntl_dupfd_cloexec(null, 500).ok()?;
    rustix::io::fcntl_setfd(&high, rustix::io::FdFlags::empty()).ok()?;
    Some(high)
}

/// Spawns runsc under a seccomp filter, from a thread of its own. A filter covers only the thread that installs it and
/// what that thread starts, so the relay stays free to answer the filter's notifications.
fn spawn_filtered(
    mut command: Command,
    confinement: Confinement,
    guards_mount_points: bool,
) -> io::Result<(Listener, Child)> {
    let thread = std::thread::Builder::new().spawn(move || -> io::Result<_> {
        let listener = Listener::install_around_gvisor(confinement, guards_mount_points)?;
        Ok((listener, command.spawn()?))
    })?;
    thread.join().map_err(|_| io::ErrorKind::Other)?
}

impl Gvisor {
    fn listener_source(&self) -> PollSource<'_> {
        self.listener.as_ref().map(|listener| (listener.as_fd(), PollFlags::IN))
    }

    fn answer_notification(&self, id: u64, answer: Answer) {
        if let Some(listener) = &self.listener {
            listener.answer(id, answer);
        }
    }

    /// Handles one of the sentry's calls, if the listener is `ready`. A large allocation is returned unanswered.
    fn handle_notification(&mut self, ready: PollFlags) -> Option<Allocation> {
        if ready.is_empty() {
            return None;
        }
        if !ready.contains(PollFlags::IN) {
            self.listener = None;
        }
        let listener = self.listener.as_ref()?;
        let Notification { id, thread, call } = listener.receive()?;
        match calls::handle(thread, call) {
            Handling::Answer(answer) => {
                listener.answer(id, answer);
                None
            }
            Handling::Allocation(bytes) => Some(Allocation { notification_id: id, bytes }),
        }
    }

    /// Runs a subcommand of runsc on the sandbox. The sentry may need answers before it can comply, so its calls are
    /// handled meanwhile, and those that would wait for a verdict are interrupted.
    fn run_subcommand(&mut self, arguments: &[&str]) -> Result<()> {
        let action = format!("{} gVisor", arguments[0]);
        for notification_id in std::mem::take(&mut self.pending_allocations).into_values() {
            self.answer_notification(notification_id, Answer::Return(Err(Errno::INTR)));
        }
        let mut command = runsc_command(&self.flags);
        command.args(arguments).arg(CONTAINER_ID).stdout(Stdio::null()).stderr(Stdio::piped());
        let mut child = command.spawn().cannot(&action)?;
        let Some(stderr) = child.stderr.take() else { return Err(Error::new("runsc has no stream")) };
        let mut output = Console::new(stderr.into());
        while output.source().is_some() {
            let sources =
                [output.source(), self.listener_source(), self.trace.source(), self.trace.strace.source()];
            let [_, listener_ready, ..] = wait(sources, None).cannot("wait")?;
            output.read();
            self.trace.read();
            if let Some(allocation) = self.handle_notification(listener_ready) {
                self.answer_notification(allocation.notification_id, Answer::Return(Err(Errno::INTR)));
            }
        }
        if child.wait().cannot(&action)?.success() {
            Ok(())
        } else if output.contains("deleted and invalidated") {
            Err(Error::new("gVisor cannot save a process that has a deleted file open"))
        } else {
            let reason = output.failure_suffix();
            let kind = if is_about_full_disk(&reason) { ErrorKind::OutOfSpace } else { ErrorKind::Other };
            Err(Error::new(format!("cannot {action}{reason}")).with_kind(kind))
        }
    }
}

impl Machine for Gvisor {
    fn sources(&self) -> Vec<PollSource<'_>> {
        vec![self.console.source(), self.listener_source(), self.trace.source(), self.trace.strace.source()]
    }

    fn handle_ready(&mut self, ready: &[PollFlags], peers: &mut Peers) -> Result<()> {
        if !ready[0].is_empty() {
            self.console.read();
        }
        let mut messages = Vec::new();
        if let Some(Allocation { notification_id, bytes }) = self.handle_notification(ready[1]) {
            self.allocation_count += 1;
            let id = RELAY_ID_BIT | self.allocation_count;
            self.pending_allocations.insert(id, notification_id);
            messages.push(FromGuest::Allocate { id, bytes });
        }
        self.trace.read();
        messages.extend(self.trace.programs.drain(..).map(FromGuest::Exec));
        for message in &messages {
            peers.supervisor.queue(message, Vec::new()).cannot("reach the supervisor")?;
        }
        Ok(())
    }

    fn intercept(&mut self, mut message: FromTunnel, _: &mut Peers) -> Result<Option<FromTunnel>> {
        match &mut message {
            FromTunnel::Guest(FromGuest::Connect { pid, address, .. }) => {
                *pid = self.trace.caller_of(*address)
            }
            // The trace points are the record of what is run, so the guest's own reports are dropped.
            FromTunnel::Guest(FromGuest::Exec(_) | FromGuest::Exec32Bit(_)) => return Ok(None),
            _ => {}
        }
        Ok(Some(message))
    }

    fn apply_verdict(&mut self, id: u64, refusal: Option<i32>, _: &mut Wire) -> io::Result<()> {
        if let Some(notification_id) = self.pending_allocations.remove(&id) {
            let answer = match refusal {
                Some(errno) => Answer::Return(Err(Errno::from_raw_os_error(errno))),
                None => Answer::Continue,
            };
            self.answer_notification(notification_id, answer);
        }
        Ok(())
    }

    fn caches_expire_at(&self) -> Instant {
        Instant::now()
    }

    fn pause(&mut self) -> Result<()> {
        self.run_subcommand(&["pause"])
    }

    fn resume(&mut self) -> Result<()> {
        self.run_subcommand(&["resume"])
    }

    fn save(&mut self, _: File, _: &mut dyn Write) -> Result<()> {
        self.run_subcommand(&["checkpoint", "--leave-running", "--compression=none", "--image-path=/saving"])
    }

    fn exit_error(&mut self) -> Error {
        let error = self.console.ended_error("gVisor");
        let _ = self.runsc.try_wait();
        error.fix("if it never starts, check for runsc 20240729 or later: gabion doctor")
    }
}
