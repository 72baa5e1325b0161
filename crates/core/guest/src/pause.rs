//! Pauses a sandbox by stopping every thread with `ptrace`, as a debugger would.
//!
//! A cgroup's freezer is not there for every user, and SIGSTOP shows to shells and is undone by any SIGCONT.
//! The tracer is a process of its own, so that its exit lets all the threads go at once.

use std::collections::HashSet;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use gabion_base::channel::Channel;
use gabion_jail::sys;
use nix::sys::ptrace;
use rustix::process::{self, Pid, Signal, WaitOptions};
use rustix::thread::UnshareFlags;

use crate::processes;

/// A thread that waits in the kernel for longer than this, such as the parent of a `vfork`, counts as
/// stopped. It stops when it comes back.
const KERNEL_WAIT_TIMEOUT: Duration = Duration::from_millis(500);
const PAUSE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_FRAME: usize = 16;

/// The guest's handle on the tracer. Dropping it lets the sandbox go on.
pub struct Pause {
    tracer: Pid,
    channel: Channel,
}

impl Pause {
    /// Forks the tracer. The handle becomes readable once the outcome is known.
    pub fn begin() -> io::Result<Self> {
        let (guest_end, tracer_end) = UnixStream::pair()?;
        if let Some(tracer) = sys::fork(UnshareFlags::empty())? {
            return Ok(Self { tracer, channel: Channel::new(guest_end, MAX_FRAME) });
        }
        sys::run_detached(Channel::new(tracer_end, MAX_FRAME), |mut guest| {
            run_tracer(&mut guest);
            0
        })
    }

    /// Returns whether every thread is stopped. That is false if the tracer has given up, or has been killed.
    /// Call this when the handle is readable.
    pub fn receive_outcome(&mut self) -> bool {
        matches!(self.channel.receive(), Ok(Some(true)))
    }

    /// Ends the pause, and returns once the tracer has gone.
    pub fn end(self) {
        let _ = process::kill_process(self.tracer, Signal::KILL);
        let _ = process::waitpid(Some(self.tracer), WaitOptions::empty());
    }
}

impl AsFd for Pause {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}

/// Stops every thread, tells the guest, and waits until the guest closes the channel.
fn run_tracer(guest: &mut Channel) {
    let mut tracer = Tracer { began: Instant::now(), seen: HashSet::new(), signalled: Vec::new() };
    if tracer.stop_all() {
        let told = guest.send(&true);
        if told.is_ok() {
            let _ = guest.receive::<bool>();
        }
    }
    for pid in tracer.signalled {
        let _ = process::kill_process(pid, Signal::CONT);
    }
}

struct Tracer {
    began: Instant,
    /// The threads that the tracer has tried to attach to.
    seen: HashSet<Pid>,
    /// The processes that got SIGSTOP, and so need SIGCONT afterwards.
    signalled: Vec<Pid>,
}

impl Tracer {
    /// Goes over all the threads until a pass finds none that is new or running. Returns false if the time
    /// runs out.
    fn stop_all(&mut self) -> bool {
        while self.began.elapsed() < PAUSE_TIMEOUT {
            let mut are_all_stopped = true;
            for process in processes::others() {
                let tasks = format!("/proc/{}/task", process.as_raw_nonzero());
                for thread in processes::ids_in(&tasks) {
                    let state = thread_state(&tasks, thread);
                    are_all_stopped &= self.stop_thread(process, thread, state);
                }
            }
            if are_all_stopped {
                return true;
            }
            std::thread::sleep(Duration::from_micros(200));
        }
        false
    }

    /// Asks a thread to stop. Returns true if there was no need, because it has been seen before and is
    /// stopped.
    fn stop_thread(&mut self, process: Pid, thread: Pid, state: u8) -> bool {
        let is_new = self.seen.insert(thread);
        let is_stopped =
            b"tTZX".contains(&state) || (state == b'D' && self.began.elapsed() > KERNEL_WAIT_TIMEOUT);
        if is_stopped && !is_new {
            return true;
        }
        let interrupted = interrupt(thread, is_new);
        // A thread that cannot be traced, as one that has a debugger already, gets SIGSTOP. The guest stops
        // those that it traces itself.
        if interrupted.is_err() && !b"TZX".contains(&state) && !is_traced_by_guest(thread) {
            let sent = process::kill_process(thread, Signal::STOP);
            if sent.is_ok() && !self.signalled.contains(&process) {
                self.signalled.push(process);
            }
        }
        false
    }
}

/// Stops a thread with `ptrace`, after attaching to it if it is new.
fn interrupt(thread: Pid, is_new: bool) -> nix::Result<()> {
    let id = nix::unistd::Pid::from_raw(thread.as_raw_nonzero().get());
    if is_new {
        ptrace::seize(id, ptrace::Options::empty())?;
    }
    ptrace::interrupt(id)
}

/// Returns the letter for a thread's state (see proc(5)): `t` for stopped by a tracer, `T` for stopped by a
/// signal, `D` for waiting in the kernel, and `Z` or `X` for dead. A thread that is gone counts as `X`.
fn thread_state(tasks: &str, thread: Pid) -> u8 {
    let stat = std::fs::read(format!("{tasks}/{}/stat", thread.as_raw_nonzero())).unwrap_or_default();
    // The state follows the thread's name, which is in parentheses and may itself contain them.
    let after_name = stat.rsplit(|byte| *byte == b')').next().unwrap_or_default();
    after_name.get(1).copied().unwrap_or(b'X')
}

fn is_traced_by_guest(thread: Pid) -> bool {
    processes::status_field(thread, "TracerPid").is_some_and(|tracer| tracer == "1")
}
