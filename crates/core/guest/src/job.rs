//! Follows one job, from its start until the last process that it started has gone.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use gabion_base::channel::Channel;
use gabion_base::{Context, Result};
use gabion_jail::Kernel;
use gabion_jail::seccomp::{Answer, Listener, Notification};
use rustix::event::PollFlags;
use rustix::process::{self, Pid, Signal, WaitStatus};

use crate::processes;
use crate::protocol::{Control, FIRST_JOB, FromGuest, Job, Report, Status, Stream};
use crate::spawn::{self, ChildEvent, JobSettings};
use crate::streams::Streams;

/// The number of descriptors that a job can wait on.
pub const POLL_SOURCES: usize = 7;
const OUTPUTS: [Stream; 3] = [Stream::Stdout, Stream::Stderr, Stream::Terminal];
/// How much of a stream is read when the command has ended. No pipe holds more, so what comes after that is
/// from a process that the job left running.
const MAX_FINAL_OUTPUT: usize = 1 << 20;
/// How long the processes of a killed job get to be gone.
const KILL_TIMEOUT: Duration = Duration::from_secs(3);

/// Writes a microVM's cache back. The host may end the machine at any moment after a job, with Docker's disk
/// and mapped files still in that cache.
pub fn sync_if_vm(kernel: Kernel) {
    if kernel == Kernel::Vm {
        rustix::fs::sync();
    }
}

/// The guest's side of a job that has been started.
pub struct RunningJob {
    id: u32,
    streams: Streams,
    /// The guest's child. That is the command, or the leader of its session when it has a terminal.
    child: Pid,
    command: Pid,
    /// The channel on which the child sends each [`ChildEvent`], until it closes.
    child_events: Option<Channel>,
    /// The listener for the job's audited calls. It hangs up when no process has the job's filter any more,
    /// and no process can shed a filter.
    listener: Option<Listener>,
    /// Whether some process of the job may be left. gVisor has no listeners, so there the marks tell.
    has_processes: bool,
    kernel: Kernel,
    /// How the command ended, once it has.
    status: Option<Status>,
    /// Whether the host has been told of the command's end.
    is_reported: bool,
    /// The time by which the processes of a killed job have to be gone.
    pub kill_deadline: Option<Instant>,
}

impl RunningJob {
    pub fn start(id: u32, job: &Job, settings: JobSettings) -> Result<Self> {
        let (streams, command_streams) =
            Streams::open(job, settings.confinement).cannot("make the command's streams")?;
        let (child, child_events) = spawn::spawn(id, job, command_streams, settings)?;
        Ok(Self {
            id,
            streams,
            child,
            command: child,
            child_events: Some(child_events),
            listener: None,
            has_processes: false,
            kernel: settings.confinement.kernel,
            status: None,
            is_reported: false,
            kill_deadline: None,
        })
    }

    /// Returns what the job waits for, in the order that [`Self::serve`] expects.
    pub fn poll_sources(&self) -> [Option<(BorrowedFd<'_>, PollFlags)>; POLL_SOURCES] {
        let [stdout, stderr, terminal] = OUTPUTS.map(|stream| self.streams.output_interest(stream));
        [
            self.child_events.as_ref().map(|channel| (channel.as_fd(), PollFlags::IN)),
            self.listener.as_ref().map(|listener| (listener.as_fd(), PollFlags::IN)),
            self.streams.input_interest(),
            self.streams.keys_interest(),
            stdout,
            stderr,
            terminal,
        ]
    }

    /// Serves those of [`Self::poll_sources`] that are ready. Returns a call that waits to be audited, if
    /// there is one.
    pub fn serve(
        &mut self,
        ready: [PollFlags; POLL_SOURCES],
        host: &mut Channel,
    ) -> io::Result<Option<Notification>> {
        let [child_events, listener, input, keys, outputs @ ..] = ready;
        for (stream, ready) in OUTPUTS.into_iter().zip(outputs) {
            if !ready.is_empty() {
                let output = self.streams.read(stream);
                self.report(output, host)?;
            }
        }
        let input_taken = if input.is_empty() { None } else { self.streams.write_input() };
        let keys_taken = if keys.is_empty() { None } else { self.streams.write_keys() };
        self.report(input_taken, host)?;
        self.report(keys_taken, host)?;
        if !child_events.is_empty() {
            self.read_child_events(host)?;
        }
        if listener.contains(PollFlags::IN) {
            return Ok(self.listener.as_ref().and_then(Listener::receive));
        }
        // Any other event of the listener is its hangup.
        if !listener.is_empty() {
            self.note_processes_gone();
        }
        Ok(None)
    }

    /// Returns the next time at which the job needs a turn of the event loop, even if nothing is ready.
    pub fn next_deadline(&self) -> Option<Instant> {
        [self.kill_deadline, self.streams.next_recheck()].into_iter().flatten().min()
    }

    /// Records that no process of the job is left.
    pub fn note_processes_gone(&mut self) {
        self.listener = None;
        self.kill_deadline = None;
        self.has_processes = false;
    }

    /// Sends the report to the host, if there is one.
    fn report(&self, report: Option<Report>, host: &mut Channel) -> io::Result<()> {
        match report {
            Some(report) => host.send(&FromGuest::Report(self.id, report)),
            None => Ok(()),
        }
    }

    fn read_child_events(&mut self, host: &mut Channel) -> io::Result<()> {
        let Some(mut channel) = self.child_events.take() else { return Ok(()) };
        let is_open = channel.fill()?;
        while let Some(event) = channel.take()? {
            match event {
                ChildEvent::Filtered { pid } => {
                    if self.kernel != Kernel::Gvisor {
                        self.listener = Some(Listener(channel.descriptor()?));
                    }
                    self.has_processes = true;
                    self.command = Pid::from_raw(pid as i32).unwrap_or(self.child);
                    host.send(&FromGuest::Started { job: self.id, pid })?;
                    let claim = self.streams.claim_terminal();
                    self.report(claim, host)?;
                }
                ChildEvent::Failed { code, error } => {
                    host.send(&FromGuest::Failed { job: self.id, code, error })?
                }
                ChildEvent::Stopped => {
                    let last_output = self.streams.read(Stream::Terminal);
                    self.report(last_output, host)?;
                    self.report(Some(Report::Stopped), host)?;
                }
                ChildEvent::Ended(status) => self.status = Some(status),
            }
        }
        if is_open {
            self.child_events = Some(channel);
        }
        Ok(())
    }

    /// Records the end of the job's child, if `pid` is that. Every job is told of every child that the guest
    /// reaps.
    pub fn handle_child_exit(&mut self, pid: Pid, status: WaitStatus, host: &mut Channel) -> io::Result<()> {
        if pid == self.child && self.status.is_none() {
            // What the child said last is read first. That takes two reads, because a frame that brings a
            // descriptor ends a read.
            self.read_child_events(host)?;
            self.read_child_events(host)?;
            self.status = self.status.or(spawn::exit_status_of(status));
        }
        Ok(())
    }

    /// Returns whether the command has ended. Processes that it started may still run.
    pub fn has_ended(&self) -> bool {
        self.status.is_some()
    }

    /// Sends what is still in the pipes, and then the command's status. This does nothing before the command
    /// has ended, or a second time. A job that was killed has not ended until all of its processes have.
    pub fn report_end(&mut self, orphans: u64, host: &mut Channel) -> io::Result<()> {
        let Some(status) = self.status else { return Ok(()) };
        if self.is_reported || self.kill_deadline.is_some() {
            return Ok(());
        }
        for stream in OUTPUTS {
            self.send_final_output(stream, host)?;
        }
        let input_read = self.streams.input_read();
        self.streams.leave_to_background();
        self.is_reported = true;
        sync_if_vm(self.kernel);
        host.send(&FromGuest::Exited { job: self.id, status, input_read, orphans })
    }

    fn send_final_output(&mut self, stream: Stream, host: &mut Channel) -> io::Result<()> {
        let mut sent = 0;
        while sent < MAX_FINAL_OUTPUT {
            let Some(report) = self.streams.read(stream) else { break };
            sent += if let Report::Output(_, data) = &report { data.len() } else { 1 };
            self.report(Some(report), host)?;
        }
        Ok(())
    }

    /// Returns whether the job's end has been reported, and none of its processes or outputs is left.
    pub fn has_nothing_left(&self) -> bool {
        self.is_reported && !self.has_processes && OUTPUTS.iter().all(|stream| !self.streams.is_open(*stream))
    }

    /// Answers one of the job's audited calls.
    pub fn answer(&self, call: u64, answer: Answer) {
        if let Some(listener) = &self.listener {
            listener.answer(call, answer);
        }
    }

    /// Returns whether one of the job's audited calls still waits for its answer.
    pub fn is_waiting(&self, call: u64) -> bool {
        self.listener.as_ref().is_some_and(|listener| listener.is_waiting(call))
    }

    /// Carries out a message from whoever is attached to the job.
    pub fn control(&mut self, control: &Control) {
        match control {
            Control::Input(chunk) => self.streams.accept_input(chunk),
            Control::Keys(keys) => self.streams.accept_keys(keys),
            Control::Written(stream, count) => self.streams.acknowledge_output(*stream, *count),
            Control::Close(stream) => self.streams.close(*stream),
            Control::Resize(size) => {
                self.streams.resize(*size);
                if self.kernel == Kernel::Gvisor {
                    self.signal_resize();
                }
            }
            Control::Signal { number, whole_group } => {
                if let Some(signal) = Signal::from_named_raw(*number) {
                    self.signal(signal, *whole_group);
                }
            }
        }
    }

    /// Sends SIGWINCH to every process of the job. gVisor tells nobody of a new size, nor says who is in the
    /// foreground.
    fn signal_resize(&self) {
        for pid in processes::others() {
            if self.id == FIRST_JOB || processes::job_of(pid, self.kernel) == Some(self.id) {
                let _ = process::kill_process(pid, Signal::WINCH);
            }
        }
    }

    /// Returns the processes that [`Control::Signal`] would reach.
    pub fn signal_receivers(&self, whole_group: bool) -> Vec<Pid> {
        if whole_group { processes::in_group(Some(self.command)) } else { vec![self.command] }
    }

    /// Signals the command or its process group. The command alone gets the signal if it leads no group.
    fn signal(&self, signal: Signal, whole_group: bool) {
        if self.has_ended() {
            return;
        }
        if whole_group {
            let sent = process::kill_process_group(self.command, signal);
            if sent.is_ok() {
                return;
            }
        }
        let _ = process::kill_process(self.command, signal);
    }

    /// Sends SIGHUP to a command that has a terminal, because an interactive shell ignores SIGTERM.
    pub fn hang_up(&self) {
        if self.streams.terminal().is_some() {
            self.signal(Signal::HUP, false);
        }
    }

    /// Ends all that the job started, and nothing else.
    pub fn kill(&mut self) {
        self.signal(Signal::KILL, false);
        processes::kill_marked(self.id, self.kernel);
        self.kill_deadline = if self.has_processes { Some(Instant::now() + KILL_TIMEOUT) } else { None };
    }
}
