//! Rebuilds directories for renames in a process of its own, since a large one takes seconds and every `exec`
//! and `connect` in the sandbox waits for the guest.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::net::UnixStream;

use gabion_base::channel::Channel;
use gabion_jail::sys;
use nix::sys::signal::SigSet;
use rustix::io::Errno;
use rustix::process::{self, Pid, WaitOptions, WaitStatus};
use rustix::thread::UnshareFlags;

use crate::caller::WaitingCall;
use crate::rename::{self, RenameRequest};

/// The limit on renames that wait, each of which holds some descriptors. Past it, a caller is told to copy
/// instead, as between two filesystems.
const MAX_WAITING: usize = 256;
const MAX_FRAME: usize = 4096;

/// The calls that can be answered now, each with its result.
pub type Answers = Vec<(WaitingCall, rustix::io::Result<()>)>;

/// The queue of renames that need a rebuild. One rebuild runs at a time, because two renames may be of the
/// same directory.
#[derive(Default)]
pub struct Rebuilds {
    running: Option<RunningRebuild>,
    waiting: VecDeque<(WaitingCall, RenameRequest)>,
}

struct RunningRebuild {
    /// The process that does the work.
    helper: Pid,
    call: WaitingCall,
    request: RenameRequest,
}

impl Rebuilds {
    /// Tries a rename, and queues it if it needs a rebuild.
    pub fn add(&mut self, call: WaitingCall, request: RenameRequest) -> Answers {
        // If this thread has an earlier call here, a signal has interrupted that one, and the thread is now
        // asking again.
        self.waiting.retain(|(earlier, _)| earlier.thread != call.thread);
        if let Some(running) = &mut self.running
            && running.call.thread == call.thread
        {
            running.call.id = WITHDRAWN;
        }
        if let Some(result) = request.attempt() {
            return vec![(call, result)];
        }
        if self.waiting.len() == MAX_WAITING {
            return vec![(call, Err(Errno::XDEV))];
        }
        self.waiting.push_back((call, request));
        self.start_next()
    }

    /// Finishes the running rebuild if `pid` was its helper. Every child of the guest that has ended has to
    /// come here.
    pub fn handle_child_exit(&mut self, pid: Pid, status: WaitStatus) -> Answers {
        let Some(RunningRebuild { call, request, .. }) =
            self.running.take_if(|running| running.helper == pid)
        else {
            return Vec::new();
        };
        if status.terminating_signal().is_some() {
            for directory in request.directories() {
                let _ = rename::undo_rebuild(directory);
            }
        }
        let mut answers = Vec::new();
        if call.id != WITHDRAWN {
            answers.push((call, request.attempt().unwrap_or(Err(Errno::XDEV))));
        }
        answers.extend(self.start_next());
        answers
    }

    /// Waits for all the rebuilds, so that no directory is half moved while the sandbox is paused.
    pub fn finish(&mut self) -> Answers {
        let mut answers = Vec::new();
        while let Some(running) = &self.running {
            let Ok(Some((pid, status))) = process::waitpid(Some(running.helper), WaitOptions::UNTRACED)
            else {
                break;
            };
            // The workload can signal the helper, and must not keep the guest waiting by that.
            if status.stopped() {
                let _ = process::kill_process(pid, process::Signal::KILL);
            } else {
                answers.extend(self.handle_child_exit(pid, status));
            }
        }
        answers
    }

    /// Starts the next rebuild unless one is running. An earlier rebuild may have made it needless, so each
    /// rename is tried again first.
    fn start_next(&mut self) -> Answers {
        let mut answers = Vec::new();
        while self.running.is_none()
            && let Some((call, request)) = self.waiting.pop_front()
        {
            if let Some(result) = request.attempt() {
                answers.push((call, result));
            } else if let Ok(helper) = start_helper(&request) {
                self.running = Some(RunningRebuild { helper, call, request });
            } else {
                // The sandbox is at its limit of processes, so the guest does the work itself.
                let _ = request.rebuild_directories();
                answers.push((call, request.attempt().unwrap_or(Err(Errno::XDEV))));
            }
        }
        answers
    }
}

/// The id of a call that nobody waits for any more.
const WITHDRAWN: u64 = 0;

/// Forks a process that rebuilds the request's directories, which it gets over a channel.
fn start_helper(request: &RenameRequest) -> io::Result<Pid> {
    let (guest_end, helper_end) = UnixStream::pair()?;
    let mut guest_end = Channel::new(guest_end, MAX_FRAME);
    for (parent, name) in request.directories() {
        guest_end.send_with(&name.as_encoded_bytes().to_vec(), vec![parent.try_clone_to_owned()?])?;
    }
    drop(guest_end);
    if let Some(helper) = sys::fork(UnshareFlags::empty())? {
        return Ok(helper);
    }
    // The helper keeps none of the guest's descriptors, or a command's input would not end while it runs.
    sys::run_with_one_descriptor(Channel::new(helper_end, MAX_FRAME), |mut guest| {
        let _ = SigSet::all().thread_block();
        while let Ok(Some(name)) = guest.receive::<Vec<u8>>() {
            let Ok(parent) = guest.descriptor() else { return 1 };
            if rename::rebuild((parent.as_fd(), &OsString::from_vec(name))).is_err() {
                return 1;
            }
        }
        0
    })
}
