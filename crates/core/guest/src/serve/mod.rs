//! The guest's start and its event loop. [`requests`] handles the host's messages, and [`audit`] handles the
//! workload's audited calls.

mod audit;
mod requests;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::time::Instant;

use gabion_base::channel::{Channel, wait_for_any};
use gabion_base::{Context, Error, Result, tree};
use gabion_jail::seccomp::Answer;
use gabion_jail::{CodeUnmapper, Kernel, Walls};
use nix::sys::signal::{self, SigSet};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::PollFlags;
use rustix::process::{self, Resource, Rlimit, WaitOptions};

use crate::interruptions::Interruptions;
use crate::job::{POLL_SOURCES, RunningJob, sync_if_vm};
use crate::pause::Pause;
use crate::protocol::{FIRST_JOB, FromGuest, HostPort, Job, ToGuest, VERSION};
use crate::rebuilds::{self, Rebuilds};
use crate::spawn::JobSettings;
use crate::{processes, set_id};
use audit::PendingVerdict;

/// Runs jobs until the host goes, or until the first job ends if the sandbox was started for one.
pub fn main(mut host: Channel, walls: Result<Walls>) -> i32 {
    if let Err(error) = walls.and_then(|walls| serve(&mut host, walls)) {
        let _ = host.send(&FromGuest::Broken(error));
    }
    // The guest stays until the host hangs up. The host reads the limits' counters now, and systemd removes a
    // scope as soon as it is empty.
    while let Ok(Some(_)) = host.receive::<ToGuest>() {}
    0
}

fn serve(host: &mut Channel, walls: Walls) -> Result<()> {
    let _ = rustix::thread::set_name(c"gabion-guest");
    // The host gets these two directories. They are opened before any job can change what the paths lead to.
    let open = |path: &str| tree::open_root(Path::new(path)).cannot_on("open", path);
    let proc_directory = open("/proc")?;
    let shared_memory = open("/dev/shm")?;
    let Some(ToGuest::Begin { first, host_ports }) = host.receive().cannot("receive the command")? else {
        return Err(Error::new("the guest was not told to begin"));
    };

    // SIGCHLD is blocked before the first fork, so that no exit is missed.
    let child_signal = SigSet::from(signal::SIGCHLD);
    child_signal.thread_set_mask().cannot("block SIGCHLD")?;
    let child_events =
        SignalFd::with_flags(&child_signal, SfdFlags::SFD_CLOEXEC).cannot("watch for exits")?;

    // The first job is forked before the guest installs its own filter. The kernel takes a while to compile a
    // filter, and this way that overlaps with the child installing its own. The command cannot start before
    // the event loop answers its `exec`.
    let settings = JobSettings {
        confinement: walls.confinement,
        descriptor_limit: process::getrlimit(Resource::Nofile),
    };
    let mut jobs = BTreeMap::new();
    if let Some(job) = &first {
        jobs.insert(FIRST_JOB, RunningJob::start(FIRST_JOB, job, settings)?);
    }
    if !walls.confinement.owns_kernel() {
        gabion_jail::seccomp::restrict().cannot("install the seccomp filter")?;
    }
    let sudo_listener = set_id::listen(walls.confinement).cannot("listen for sudo")?;

    // The guest says that it is ready only now that its last wall stands.
    let (overlay_descriptors, overlays): (Vec<_>, _) = walls.overlays.into_iter().unzip();
    let ready = FromGuest::Ready { version: VERSION, enforced: walls.enforced, overlays };
    let mut descriptors = vec![walls.resolver, proc_directory, shared_memory];
    descriptors.extend(overlay_descriptors);
    host.send_with(&ready, descriptors).cannot("reach the supervisor")?;

    // Each waiting connection holds a descriptor, so the guest raises its own limit. That comes after the
    // first fork, because the commands keep the caller's limit.
    let maximum = settings.descriptor_limit.maximum;
    let _ = process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });

    let mut guest = Guest {
        host,
        host_ports,
        settings,
        jobs,
        pending_verdicts: BTreeMap::new(),
        last_verdict_id: 0,
        pause: None,
        rebuilds: Rebuilds::default(),
        interruptions: Interruptions::default(),
        sudo_listener,
        tried_ports: BTreeSet::new(),
    };
    if let Some(job) = &first {
        guest.begin_reports_for(job);
    }
    guest.run(&child_events).cannot("serve the command")
}

/// The state of the event loop.
struct Guest<'a> {
    host: &'a mut Channel,
    host_ports: Vec<HostPort>,
    settings: JobSettings,
    jobs: BTreeMap<u32, RunningJob>,
    /// The calls that the host has been asked about, by the id of the question.
    pending_verdicts: BTreeMap<u64, PendingVerdict>,
    last_verdict_id: u64,
    pause: Option<Pause>,
    rebuilds: Rebuilds,
    interruptions: Interruptions,
    /// The socket on which `sudo` asks to be run as root. Only gVisor needs one.
    sudo_listener: Option<UnixListener>,
    /// The ports of loopback that have been reported as tried since the latest job began.
    tried_ports: BTreeSet<u16>,
}

impl Guest<'_> {
    fn kernel(&self) -> Kernel {
        self.settings.confinement.kernel
    }

    /// Has each port and missing path reported anew, since the host gives them to the commands that run at the time.
    fn begin_reports_for(&mut self, job: &Job) {
        self.tried_ports.clear();
        if job.is_traced {
            self.interruptions.missing_paths.get_or_insert_default().forget();
        }
    }

    fn report_missing_paths(&mut self) -> io::Result<()> {
        let Some(missing_paths) = &mut self.interruptions.missing_paths else { return Ok(()) };
        for path in missing_paths.unreported.drain(..) {
            self.host.send(&FromGuest::MissingPath(path))?;
        }
        Ok(())
    }

    fn run(&mut self, child_events: &SignalFd) -> io::Result<()> {
        let mut unmapper = CodeUnmapper::begin();
        loop {
            while let Some(message) = self.host.take()? {
                self.handle_request(message)?;
            }
            self.report_missing_paths()?;
            // The end of the first job is the end of the sandbox.
            if let Some(first) = self.jobs.get_mut(&FIRST_JOB)
                && first.has_ended()
            {
                let orphans = kill_and_reap_all();
                return first.report_end(orphans, self.host);
            }
            self.report_ended_jobs()?;

            let ready = self.wait_for_events(child_events, &mut unmapper)?;
            let Some(([host, children, pause, sudo], jobs)) = ready.split_first_chunk() else { continue };
            if !host.is_empty() {
                let is_open = self.host.fill()?;
                if !is_open {
                    return Ok(());
                }
            }
            self.serve_jobs(jobs)?;
            if !pause.is_empty() {
                self.report_pause()?;
            }
            if !sudo.is_empty()
                && let Some(listener) = &self.sudo_listener
            {
                set_id::accept(listener, self.settings);
            }
            if !children.is_empty() {
                child_events.read_signal()?;
                self.reap()?;
                // The last process of a job is always the guest's to reap, so a job can only be gone at this
                // point.
                if self.kernel() == Kernel::Gvisor && !self.jobs.contains_key(&FIRST_JOB) {
                    self.find_gone_jobs_by_marks();
                }
            }
        }
    }

    /// Waits for an event or a deadline. Returns what is ready of the host, the children, the pause and
    /// `sudo`, in that order, followed by each job's [`RunningJob::poll_sources`].
    fn wait_for_events(
        &self,
        child_events: &SignalFd,
        unmapper: &mut CodeUnmapper,
    ) -> io::Result<Vec<PollFlags>> {
        // The deadline is read before the sources, since a source that waits for a time is left out of those.
        // The other way round, that time could pass in between and nothing would wake the loop.
        let deadline = self.jobs.values().filter_map(RunningJob::next_deadline).min();
        let readable = |fd| (fd, PollFlags::IN);
        let mut sources = vec![
            Some(readable(self.host.as_fd())),
            Some(readable(child_events.as_fd())),
            self.pause.as_ref().map(|pause| readable(pause.as_fd())),
            self.sudo_listener.as_ref().map(|listener| readable(listener.as_fd())),
        ];
        sources.extend(self.jobs.values().flat_map(RunningJob::poll_sources));
        let timeout =
            unmapper.turn(deadline.map(|deadline| deadline.saturating_duration_since(Instant::now())));
        wait_for_any(&sources, timeout)
    }

    /// Serves each job's sources. `ready` has [`POLL_SOURCES`] entries for each job, in the order of the
    /// jobs.
    fn serve_jobs(&mut self, ready: &[PollFlags]) -> io::Result<()> {
        let ids: Vec<u32> = self.jobs.keys().copied().collect();
        let (ready_by_job, _) = ready.as_chunks::<POLL_SOURCES>();
        for (id, ready) in ids.into_iter().zip(ready_by_job) {
            let Some(job) = self.jobs.get_mut(&id) else { continue };
            if let Some(notification) = job.serve(*ready, self.host)? {
                self.audit(id, notification)?;
            }
        }
        Ok(())
    }

    /// Tells the host whether the pause has taken hold, and lets the sandbox go on if it has not.
    fn report_pause(&mut self) -> io::Result<()> {
        let is_paused = match &mut self.pause {
            Some(pause) => pause.receive_outcome(),
            None => false,
        };
        if !is_paused {
            self.resume();
        }
        self.host.send(&FromGuest::Paused(is_paused))
    }

    /// Deals with the children that have ended, and with the traced threads that have stopped or ended.
    fn reap(&mut self) -> io::Result<()> {
        // A thread that gets signals without pause would otherwise keep the guest from all else.
        const MAX_EVENTS_PER_TURN: usize = 64;
        for _ in 0..MAX_EVENTS_PER_TURN {
            let Ok(Some((pid, status))) = process::wait(WaitOptions::NOHANG) else { return Ok(()) };
            for call in self.interruptions.handle_wait_status(pid, status) {
                self.answer(call.job, call.id, Answer::Continue);
            }
            if !status.stopped() {
                for job in self.jobs.values_mut() {
                    job.handle_child_exit(pid, status, self.host)?;
                }
                let answers = self.rebuilds.handle_child_exit(pid, status);
                self.answer_renames(answers);
            }
        }
        // There may be more, so the next turn has to come back here.
        Ok(signal::raise(signal::SIGCHLD)?)
    }

    /// Notes which jobs have no process left, on gVisor, which has no seccomp listener to say so.
    fn find_gone_jobs_by_marks(&mut self) {
        let alive = processes::jobs_alive(Kernel::Gvisor);
        // A process that has changed its mark could be any job's.
        if alive.iter().any(|id| !self.jobs.contains_key(id)) {
            return;
        }
        for (id, job) in &mut self.jobs {
            if !alive.contains(id) {
                job.note_processes_gone();
            }
        }
    }

    /// Ends a pause, if there is one.
    fn resume(&mut self) {
        self.pause = None;
        for call in self.interruptions.resume() {
            self.answer(call.job, call.id, Answer::Continue);
        }
    }

    /// Reports the jobs that have ended, and forgets those that have left nothing behind.
    fn report_ended_jobs(&mut self) -> io::Result<()> {
        for job in self.jobs.values_mut() {
            // Some process of a killed job has shed its mark, so it cannot be told from the others.
            if job.kill_deadline.is_some_and(|deadline| deadline <= Instant::now()) {
                job.kill_deadline = None;
                let _ = signal_everyone(signal::SIGKILL);
            }
            job.report_end(0, self.host)?;
        }
        let kernel = self.kernel();
        for (id, _) in self.jobs.extract_if(.., |_, job| job.has_nothing_left()) {
            sync_if_vm(kernel);
            self.host.send(&FromGuest::Spent { job: id })?;
        }
        Ok(())
    }

    /// Answers an audited call, unless its job has gone.
    fn answer(&self, job: u32, call: u64, answer: Answer) {
        if let Some(job) = self.jobs.get(&job) {
            job.answer(call, answer);
        }
    }

    fn answer_renames(&self, answers: rebuilds::Answers) {
        for (call, result) in answers {
            self.answer(call.job, call.id, Answer::Return(result));
        }
    }
}

/// Kills every other process in the sandbox, and returns how many were reaped.
fn kill_and_reap_all() -> u64 {
    let mut reaped = 0;
    loop {
        if signal_everyone(signal::SIGKILL).is_err() {
            return reaped;
        }
        if process::wait(WaitOptions::empty()).is_err() {
            return reaped;
        }
        reaped += 1;
        while let Ok(Some(_)) = process::wait(WaitOptions::NOHANG) {
            reaped += 1;
        }
    }
}

/// Signals every process but the guest. Fails if there is none.
fn signal_everyone(signal: signal::Signal) -> nix::Result<()> {
    signal::kill(nix::unistd::Pid::from_raw(-1), signal)
}
