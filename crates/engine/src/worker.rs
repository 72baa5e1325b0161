//! Does operations for a front end that has threads.
//!
//!     front end  ──socket──  fork server
//!         └───────socket───────  └─ worker, one for each operation  ──fork──  supervisor
//!
//! The engine has to fork, which a process with threads cannot do safely, and a sandbox starts as a copy of whoever starts
//! it. So a front end splits off a fork server before it has threads, tokens or clients. Each operation then gets a worker,
//! which is a fresh copy of that server.
//!
//! The server is a fork and not a new program for two reasons. An ordinary user's capabilities in a user namespace do not
//! survive `execve` (see capabilities(7)), and supervisors that are copies of one process share most of their memory.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::sync::{Mutex, MutexGuard, PoisonError};

use gabion_base::channel::Channel;
use gabion_base::{Context, Error, Result};
use gabion_image::{Meter, Progress};
use gabion_jail::sys;
use gabion_policy::units::show_size;
use gabion_store::Store;
use rustix::fs::MemfdFlags;
use rustix::net::Shutdown;
use rustix::process::{PidfdFlags, Signal, getpid, pidfd_open, pidfd_send_signal};
use rustix::thread::UnshareFlags;
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;

use crate::extensions::EXTENSIONS;
use crate::operation::{self, Activity, Frontend, Operation, Outcome, WriteReport};
use gabion_image_library::build::{StepFailure, StepStart, Watcher};
use gabion_sandbox::config::Config;
use gabion_sandbox::limits::allow_many_descriptors;
use gabion_sandbox::link::Link;

/// Further operations wait for one of these to end.
const MAX_WORKERS: usize = 64;
/// The largest message is the outcome of a review.
const MAX_MESSAGE_SIZE: usize = 64 << 20;
const OUTPUT_CHUNK_SIZE: usize = 64 << 10;
const MAX_LOG_LINE_LENGTH: usize = 2000;

/// Which front end the workers are for.
pub enum Role {
    /// `gabion serve`, whose sandboxes have no project. Ctrl-C is for the server alone, which lets its operations end.
    Server,
    /// `gabion console`. Ctrl-C is for the console alone, and a relative path is relative to the sandbox's project.
    Console,
    /// `gabion mcp`. The workers stay in its directory and its session. Each holds `input` open until it ends.
    Mcp { input: OwnedFd },
}

/// What an operation says while it runs.
#[derive(Serialize, Deserialize)]
pub enum Event {
    /// See [`Frontend::notice`].
    Notice(Vec<String>),
    /// A piece of [`Frontend::output`].
    Output(Vec<u8>),
    /// A line about a pull or a build, or from a step of a build.
    ImageLog(String),
    /// See [`Watcher::step_started`].
    StepStarted(StepStart),
    /// See [`Watcher::step_failed`].
    StepFailed(StepFailure),
}

/// What a worker sends to its front end.
#[derive(Serialize, Deserialize)]
enum Message {
    /// A build has begun. This comes with a pidfd of its worker.
    BuildBegan,
    Event(Event),
    /// The [`Outcome`], as JSON, since the channel's own format cannot hold the flattened fields of reports.
    Finished(String),
    Failed(Error),
}

/// A front end's handle on its fork server.
pub struct Workers {
    fork_server: Mutex<Channel>,
    slots: Semaphore,
}

/// Ends a build that nobody waits for any more. The sandbox of its step ends with it.
struct KillOnDrop(OwnedFd);

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        let _ = pidfd_send_signal(&self.0, Signal::KILL);
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Workers {
    /// Starts the fork server. This process must have only one thread, and nothing in its memory that a sandbox may not have.
    pub fn start(store: &Store, role: Role) -> Result<Self> {
        let (ours, theirs) = UnixStream::pair().cannot("make a socket pair")?;
        if sys::fork(UnshareFlags::empty()).cannot("start the fork server")?.is_some() {
            return Ok(Self {
                fork_server: Mutex::new(Channel::new(ours, 0)),
                slots: Semaphore::new(MAX_WORKERS),
            });
        }
        let has_projects = !matches!(role, Role::Server);
        let run = |front_end| serve_forks(store, front_end, has_projects);
        let front_end = Channel::new(theirs, 0);
        match role {
            Role::Server | Role::Console => sys::run_detached(front_end, |front_end| {
                let _ = rustix::process::setsid();
                let _ = rustix::process::chdir("/");
                run(front_end)
            }),
            Role::Mcp { input } => {
                if redirect_streams(&input).is_err() {
                    sys::exit(125);
                }
                sys::run_with_one_descriptor(front_end, run)
            }
        }
    }

    /// Returns a descriptor that becomes readable when the fork server has gone.
    pub fn lifeline(&self) -> Result<OwnedFd> {
        lock(&self.fork_server).as_fd().try_clone_to_owned().cannot("watch the fork server")
    }

    /// Ends the fork server. The operations that are under way go on to their end.
    pub fn close(&self) {
        let _ = rustix::net::shutdown(&*lock(&self.fork_server), Shutdown::Write);
    }

    /// Does the operation, and discards what it says meanwhile.
    pub async fn run(&self, operation: Operation) -> Result<Outcome> {
        self.follow(operation, |_| ()).await
    }

    /// Does the operation, and passes what it says to `on_event`. If this future is dropped, a build is killed. Any other
    /// operation goes on to its end, so that nothing is left half done.
    pub async fn follow(&self, operation: Operation, mut on_event: impl FnMut(Event)) -> Result<Outcome> {
        // Builds take minutes, and have a limit of their own.
        let is_build = matches!(operation, Operation::BuildTemplate(_));
        let _slot = if is_build { None } else { self.slots.acquire().await.ok() };
        let (ours, theirs) = UnixStream::pair().cannot("make a socket pair")?;
        lock(&self.fork_server)
            .send_with(&(), vec![theirs.into()])
            .cannot("reach the fork server")
            .map_err(|error| error.fix("it was killed; start this command of Gabion's again"))?;
        let mut worker = Link::of(Channel::new(ours, MAX_MESSAGE_SIZE))?;
        worker.post(&operation);
        let mut _build = None;
        loop {
            match worker.receive().await {
                Some(Message::BuildBegan) => _build = worker.descriptor().ok().map(KillOnDrop),
                Some(Message::Event(event)) => on_event(event),
                Some(Message::Finished(outcome)) => {
                    return serde_json::from_str(&outcome).cannot("read an outcome");
                }
                Some(Message::Failed(error)) => return Err(error),
                None => return Err(Error::new("the worker ended early, or could not be started")),
            }
        }
    }
}

/// Standard output is the protocol's in `gabion mcp`, so a worker must not have it.
fn redirect_streams(input: &OwnedFd) -> io::Result<()> {
    let null = File::options().write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdin(input)?;
    rustix::stdio::dup2_stdout(&null)?;
    Ok(rustix::stdio::dup2_stderr(&null)?)
}

/// The life of the fork server. It gets one socket for each operation, and never reads an operation itself.
fn serve_forks(store: &Store, mut front_end: Channel, has_projects: bool) -> i32 {
    sys::disown_children();
    while let Ok(Some(())) = front_end.receive() {
        let Ok(socket) = front_end.descriptor() else { continue };
        if let Ok(None) = sys::fork(UnshareFlags::empty()) {
            sys::restore_default_action(nix::libc::SIGCHLD);
            sys::run_with_one_descriptor(Channel::new(socket.into(), MAX_MESSAGE_SIZE), |channel| {
                work(store, channel, has_projects)
            });
        }
    }
    0
}

/// The life of a worker. Returns its exit status.
fn work(store: &Store, mut channel: Channel, has_projects: bool) -> i32 {
    let Ok(Some(operation)) = channel.receive::<Operation>() else { return 0 };
    let frontend = RemoteFrontend {
        channel: Mutex::new(channel),
        unfinished_line: Mutex::default(),
        is_build: matches!(operation, Operation::BuildTemplate(_)),
    };
    let helpers_errors = if has_projects { capture_standard_error() } else { None };
    let outcome = prepare_and_execute(store, operation, &frontend, has_projects);
    if outcome.is_err()
        && let Some(file) = helpers_errors
    {
        let mut start = [0; MAX_LOG_LINE_LENGTH];
        let length = file.read_at(&mut start, 0).unwrap_or(0);
        frontend.notice(String::from_utf8_lossy(&start[..length]).lines().map(str::to_owned).collect());
    }
    frontend.end_log_line();
    let message = match outcome.and_then(|outcome| serde_json::to_string(&outcome).cannot("write an outcome"))
    {
        Ok(outcome) => Message::Finished(outcome),
        Err(error) => Message::Failed(error),
    };
    i32::from(frontend.send(&message).is_err())
}

/// Points standard error at a file in memory. A helper program, such as a password manager, says there why it failed.
fn capture_standard_error() -> Option<File> {
    let file = rustix::fs::memfd_create("errors", MemfdFlags::CLOEXEC).ok()?;
    rustix::stdio::dup2_stderr(&file).ok()?;
    Some(file.into())
}

fn prepare_and_execute(
    store: &Store,
    operation: Operation,
    frontend: &RemoteFrontend,
    has_projects: bool,
) -> Result<Outcome> {
    if has_projects {
        operation::recover(store, frontend);
        if !operation.keeps_callers_limits() {
            operation::prepare_to_read_sandboxes(store);
        }
        operation::follow_moved_projects(store, frontend);
    } else if !operation.keeps_callers_limits() {
        allow_many_descriptors();
    }
    if frontend.is_build {
        let own = pidfd_open(getpid(), PidfdFlags::empty()).cannot("begin the build")?;
        lock(&frontend.channel).send_with(&Message::BuildBegan, vec![own]).cannot("begin the build")?;
    }
    operation::execute(store, EXTENSIONS, operation, frontend)
}

/// Passes what an operation says on to the front end's process.
struct RemoteFrontend {
    channel: Mutex<Channel>,
    /// What a step of a build has written since its last line end.
    unfinished_line: Mutex<Vec<u8>>,
    is_build: bool,
}

impl RemoteFrontend {
    fn send(&self, message: &Message) -> io::Result<()> {
        lock(&self.channel).send(message)
    }

    fn send_log_line(&self, line: &[u8]) {
        self.send_image_event(Event::ImageLog(String::from_utf8_lossy(line).into_owned()));
    }

    fn send_image_event(&self, event: Event) {
        // With the front end gone, nobody would keep the image.
        if self.send(&Message::Event(event)).is_err() && self.is_build {
            sys::exit(1);
        }
    }

    fn end_log_line(&self) {
        let line = std::mem::take(&mut *lock(&self.unfinished_line));
        if !line.is_empty() {
            self.send_log_line(&line);
        }
    }
}

impl Write for &RemoteFrontend {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let chunk = &bytes[..bytes.len().min(OUTPUT_CHUNK_SIZE)];
        self.send(&Message::Event(Event::Output(chunk.to_vec())))?;
        Ok(chunk.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Frontend for RemoteFrontend {
    fn notice(&self, lines: Vec<String>) {
        let _ = self.send(&Message::Event(Event::Notice(lines)));
    }

    fn output(&self, _may_page: bool, write: WriteReport<'_>) -> Result<()> {
        let mut out = BufWriter::with_capacity(OUTPUT_CHUNK_SIZE, self);
        write(&mut out).and_then(|()| out.flush()).cannot("write the report")
    }

    /// No front end with workers shows progress.
    fn progress(&self, _activity: Activity, _done: u64, _total: u64) {}

    fn confirm(&self, _question: &str) -> Option<bool> {
        None
    }

    fn image_watcher(&self) -> &dyn Watcher {
        self
    }
}

impl Progress for RemoteFrontend {
    fn note(&self, line: &str) {
        self.end_log_line();
        self.send_log_line(line.as_bytes());
    }

    fn meter(&self, what: &str, total: u64) -> Meter {
        if what.starts_with("pulling") {
            self.note(&format!("{what} ({})", show_size(total)));
        }
        Box::new(|_| ())
    }
}

impl Watcher for RemoteFrontend {
    fn begin(&self, _: &Config) {}

    fn step_started(&self, step: StepStart) {
        self.end_log_line();
        self.send_image_event(Event::StepStarted(step));
    }

    fn step_failed(&self, failure: StepFailure) {
        self.end_log_line();
        self.send_image_event(Event::StepFailed(failure));
    }

    fn output(&self, bytes: &[u8]) {
        for byte in bytes {
            if b"\r\n".contains(byte) {
                self.end_log_line();
                continue;
            }
            lock(&self.unfinished_line).push(*byte);
            if lock(&self.unfinished_line).len() >= MAX_LOG_LINE_LENGTH {
                self.end_log_line();
            }
        }
    }
}
