//! What the supervisor knows of each job that it has given the guest. A job is a program, or a copy of files.
//!
//! A session is *running* until the job's main process exits. It is *concluded* once its summary has been made, and
//! *spent* once none of the processes that it started is left. It is forgotten when it is spent and nobody can ask for
//! its summary any more.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::OsString;
use std::time::{Duration, Instant};

use gabion_audit::{Event, Writer};
use gabion_base::{Error, Time, text};
use gabion_guest::protocol::{FIRST_JOB, Job, OUTPUT_WINDOW, Status, Stream, Work};
use gabion_policy::units::show_duration;
use serde::{Deserialize, Serialize};

use super::activity::Refusals;
use super::clients::ClientId;
use super::clues::ClueCollector;
use crate::limits::Resource;
use crate::messages::{CommandStatus, Summary};

/// The number of a job. The command that the sandbox was started for is [`FIRST_JOB`], and later ones count from 1.
pub(super) type JobId = u32;

pub(super) const SIGKILL: u8 = nix::libc::SIGKILL as u8;
const SIGXFSZ: u8 = nix::libc::SIGXFSZ as u8;
/// The exit status of a command that ran past its timeout, as in timeout(1).
const TIMED_OUT: u8 = 124;
/// The exit status for a failure of Gabion's own.
pub(super) const GABION_FAILED: u8 = 125;
/// As in a shell, the exit status of a command that a signal ended is this plus the signal's number.
const SIGNAL_BASE: u8 = 128;
pub(super) const KILLED: u8 = SIGNAL_BASE + SIGKILL;

/// How many commands that ended with nobody attached are remembered.
const MAX_UNCLAIMED_SUMMARIES: usize = 32;
/// How much of a command line `inspect` shows. The log has all of it.
const MAX_WORDS: usize = 16;
const MAX_WORD_BYTES: usize = 200;
/// A command that outlasts its timeout by twice this takes the sandbox with it.
const KILL_TIMEOUT: Duration = Duration::from_secs(10);

/// Why a job could not be started or finished.
pub(super) struct Failure {
    /// The exit status to report.
    pub code: u8,
    pub error: Error,
}

/// How a job ended, as its summary has it.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Outcome {
    pub code: u8,
    pub signal: Option<u8>,
    pub error: Option<Error>,
}

impl Outcome {
    pub const SUCCESS: Self = Self { code: 0, signal: None, error: None };
    pub const KILLED: Self = Self { code: KILLED, signal: Some(SIGKILL), error: None };
    pub const TIMED_OUT: Self = Self { code: TIMED_OUT, signal: Some(SIGKILL), error: None };
}

/// The latest output of a job that nobody is attached to. The oldest chunks make room for new ones.
#[derive(Default)]
pub(super) struct MissedOutput {
    chunks: VecDeque<(Stream, Vec<u8>)>,
    total_bytes: usize,
}

impl MissedOutput {
    const MAX_CHUNKS: usize = 4096;
    /// A chunk of fewer bytes is joined with the next of its stream.
    const SMALL_CHUNK: usize = 4096;

    pub fn push(&mut self, stream: Stream, data: Vec<u8>) {
        self.total_bytes += data.len();
        match self.chunks.back_mut() {
            Some((last_stream, last)) if *last_stream == stream && last.len() < Self::SMALL_CHUNK => {
                last.extend(data);
            }
            _ => self.chunks.push_back((stream, data)),
        }
        while self.total_bytes > OUTPUT_WINDOW || self.chunks.len() > Self::MAX_CHUNKS {
            let Some((_, oldest)) = self.chunks.pop_front() else { break };
            self.total_bytes -= oldest.len();
        }
    }

    /// Empties the buffer, and returns its chunks with the oldest first.
    pub fn take(&mut self) -> VecDeque<(Stream, Vec<u8>)> {
        std::mem::take(self).chunks
    }
}

pub(super) struct Session {
    /// The start of the command line. It is empty for a copy.
    argv: Vec<String>,
    /// The client's own name for the job.
    pub label: Option<String>,
    has_terminal: bool,
    /// How many bytes of input clients that are not attached have sent since the job last took all of its input.
    pub unread_input: usize,
    pub is_input_closed: bool,
    /// The id of the job's main process inside the sandbox, or 0 until the guest has reported it.
    pub pid: u32,
    started_at: Time,
    /// What `timeout` counts from.
    started_instant: Instant,
    timeout: Option<Duration>,
    /// The `--timeout` that the job ran past, as it is shown. `timeout` then says when the job must have died.
    exceeded_timeout: Option<String>,
    /// Whether the sandbox was unpaused when the job was last found alive past its timeout.
    had_time_to_die: bool,
    /// The client that is attached.
    pub client: Option<ClientId>,
    pub missed_output: MissedOutput,
    pub failure: Option<Failure>,
    /// How the main process ended.
    pub status: Option<Status>,
    /// How many bytes of its input the job had read when it ended.
    pub input_read: Option<usize>,
    pub refusals: Refusals,
    pub clues: ClueCollector,
    /// The limits that were hit while the job ran, each with its message.
    pub limits_hit: Vec<(Resource, String)>,
    /// The summary of a job that ended with nobody attached, until a client attaches.
    pub unclaimed_summary: Option<Summary>,
    pub is_concluded: bool,
    pub is_spent: bool,
}

/// The stored form of a session that has processes in saved memory.
#[derive(Serialize, Deserialize)]
pub(super) struct SavedSession {
    argv: Vec<String>,
    label: Option<String>,
    has_terminal: bool,
    is_input_closed: bool,
    pid: u32,
    started: Time,
    time_left: Option<Duration>,
    status: Option<Status>,
}

impl Session {
    pub fn new(job: &Job, timeout: Option<Duration>, client: Option<ClientId>) -> Self {
        let shorten =
            |word: &OsString| text::lossy(&word.as_encoded_bytes()[..word.len().min(MAX_WORD_BYTES)]);
        let argv = command_line(&job.work).iter().take(MAX_WORDS).map(shorten).collect();
        let mut session = Self { client, ..Self::unattached(argv, job.stdio.terminal.is_some(), timeout) };
        session.clues.directory = job.directory.clone();
        session
    }

    fn unattached(argv: Vec<String>, has_terminal: bool, timeout: Option<Duration>) -> Self {
        Self {
            argv,
            has_terminal,
            label: None,
            unread_input: 0,
            is_input_closed: false,
            pid: 0,
            started_at: Time::now(),
            started_instant: Instant::now(),
            timeout,
            exceeded_timeout: None,
            had_time_to_die: false,
            client: None,
            missed_output: MissedOutput::default(),
            failure: None,
            status: None,
            input_read: None,
            refusals: Refusals::default(),
            clues: ClueCollector::default(),
            limits_hit: Vec::new(),
            unclaimed_summary: None,
            is_concluded: false,
            is_spent: false,
        }
    }

    pub fn from_saved(saved: SavedSession) -> Self {
        Self {
            label: saved.label,
            is_input_closed: saved.is_input_closed,
            pid: saved.pid,
            started_at: saved.started,
            status: saved.status,
            is_concluded: saved.status.is_some(),
            ..Self::unattached(saved.argv, saved.has_terminal, saved.time_left)
        }
    }

    fn to_saved(&self) -> SavedSession {
        SavedSession {
            argv: self.argv.clone(),
            label: self.label.clone(),
            has_terminal: self.has_terminal,
            is_input_closed: self.is_input_closed,
            pid: self.pid,
            started: self.started_at,
            time_left: if self.exceeded_timeout.is_none() { self.time_left() } else { None },
            status: self.status,
        }
    }

    /// Whether the job is a program. Otherwise it is a copy, whose streams are not for the log.
    pub fn is_program(&self) -> bool {
        !self.argv.is_empty()
    }

    pub fn is_running(&self) -> bool {
        self.status.is_none()
    }

    /// Whether some process that the job started may be left.
    fn is_alive(&self) -> bool {
        self.is_running() || !self.is_spent
    }

    /// Whether the job goes on when its client goes. A copy without a label is of no use without its client.
    pub fn outlasts_client(&self) -> bool {
        self.is_program() || self.label.is_some()
    }

    /// Whether clients are shown the job, and can attach to it.
    pub fn is_listed(&self) -> bool {
        self.outlasts_client() && (self.is_running() || self.unclaimed_summary.is_some())
    }

    pub fn elapsed(&self) -> Duration {
        self.started_instant.elapsed()
    }

    fn time_left(&self) -> Option<Duration> {
        if !self.is_running() {
            return None;
        }
        Some(self.timeout?.saturating_sub(self.elapsed()))
    }

    /// Whether the job died of the limit on one file's size. A sparse file can reach that without using any disk.
    pub fn wrote_too_large_file(&self) -> bool {
        self.status == Some(Status::Signalled(SIGXFSZ))
            || self.status == Some(Status::Exited(SIGNAL_BASE + SIGXFSZ))
    }

    /// Returns how the job ended. A job that is still running counts as killed.
    pub fn take_outcome(&mut self) -> Outcome {
        let failure = self.failure.take();
        if self.exceeded_timeout.is_some() {
            return Outcome::TIMED_OUT;
        }
        if let Some(Failure { code, error }) = failure {
            return Outcome { code, signal: None, error: Some(error) };
        }
        match self.status {
            Some(Status::Exited(code)) => Outcome { code, signal: None, error: None },
            Some(Status::Signalled(signal)) => {
                Outcome { code: signal.saturating_add(SIGNAL_BASE), signal: Some(signal), error: None }
            }
            None => Outcome::KILLED,
        }
    }

    fn describe(&self, id: JobId) -> CommandStatus {
        CommandStatus {
            id,
            pid: self.pid,
            argv: self.argv.clone(),
            started: self.started_at,
            has_terminal: self.has_terminal,
            is_attached: self.client.is_some(),
            label: self.label.clone(),
            code: self.unclaimed_summary.as_ref().map(|summary| summary.code),
        }
    }

    /// Logs that the job has just run past `timeout`, and notes that for its summary.
    fn note_timeout(&mut self, timeout: Duration, log: &mut Writer) {
        let value = show_duration(timeout);
        let message = format!("time limit reached (--timeout {value}): the command was stopped");
        log.record(Event::Limit {
            limit: Resource::Timeout.name().to_owned(),
            value: value.clone(),
            message: message.clone(),
        });
        self.limits_hit.push((Resource::Timeout, message));
        self.exceeded_timeout = Some(value);
    }
}

/// Returns the program and its arguments, or nothing for a copy.
pub(super) fn command_line(work: &Work) -> &[OsString] {
    if let Work::Program(argv) = work { argv } else { &[] }
}

/// The jobs that have been found running past their timeouts.
#[derive(Default)]
pub(super) struct OverdueJobs {
    /// The jobs that have only just run out of time.
    pub to_kill: Vec<JobId>,
    /// The `--timeout`, as it is shown, of a job that is still there long after it was to be killed.
    pub unenforced_timeout: Option<String>,
}

#[derive(Default)]
pub(super) struct Sessions {
    by_job: BTreeMap<JobId, Session>,
    /// The highest number that a job has been given.
    pub last_job: JobId,
}

impl Sessions {
    /// Adds the session of a new job, and returns the job's number.
    pub fn add(&mut self, session: Session) -> JobId {
        self.last_job += 1;
        self.insert(self.last_job, session);
        self.last_job
    }

    pub fn insert(&mut self, job: JobId, session: Session) {
        self.by_job.insert(job, session);
    }

    pub fn remove(&mut self, job: JobId) -> Option<Session> {
        self.by_job.remove(&job)
    }

    pub fn get(&self, job: JobId) -> Option<&Session> {
        self.by_job.get(&job)
    }

    pub fn get_mut(&mut self, job: JobId) -> Option<&mut Session> {
        self.by_job.get_mut(&job)
    }

    /// Returns the session of `job`, unless that is unknown or has ended.
    pub fn running_mut(&mut self, job: JobId) -> Option<&mut Session> {
        self.get_mut(job).filter(|session| session.is_running())
    }

    /// Returns the sessions whose summaries are still to be made, and so should have what happens now.
    pub fn unconcluded_mut(&mut self) -> impl Iterator<Item = &mut Session> {
        self.by_job.values_mut().filter(|session| !session.is_concluded)
    }

    pub fn running_jobs(&self) -> impl Iterator<Item = JobId> {
        self.by_job.iter().filter(|(_, session)| session.is_running()).map(|(job, _)| *job)
    }

    pub fn count(&self) -> usize {
        self.by_job.len()
    }

    pub fn running_count(&self) -> usize {
        self.running_jobs().count()
    }

    pub fn any_running(&self) -> bool {
        self.by_job.values().any(Session::is_running)
    }

    /// Whether some process that a job started may be left.
    pub fn any_alive(&self) -> bool {
        self.by_job.values().any(Session::is_alive)
    }

    pub fn any_listed(&self) -> bool {
        self.by_job.values().any(Session::is_listed)
    }

    /// Whether the command that the sandbox was started for has ended, or has failed before it had a process.
    pub fn has_first_job_ended(&self) -> bool {
        let Some(first) = self.get(FIRST_JOB) else { return false };
        !first.is_running() || (first.failure.is_some() && first.pid == 0)
    }

    /// Describes the jobs that clients are shown.
    pub fn describe_all(&self) -> Vec<CommandStatus> {
        let listed = self.by_job.iter().filter(|(_, session)| session.is_listed());
        listed.map(|(job, session)| session.describe(*job)).collect()
    }

    /// Returns the stored form of each session that may have processes.
    pub fn to_saved(&self) -> Vec<(JobId, SavedSession)> {
        let alive = self.by_job.iter().filter(|(_, session)| session.is_alive());
        alive.map(|(job, session)| (*job, session.to_saved())).collect()
    }

    pub fn next_timeout_in(&self) -> Option<Duration> {
        self.by_job.values().filter_map(Session::time_left).min()
    }

    /// Finds the jobs whose time is up, and gives each [`KILL_TIMEOUT`] until it is looked at again.
    ///
    /// The first job is left out, since its timeout is the sandbox's.
    pub fn check_timeouts(&mut self, is_unpaused: bool, log: &mut Writer) -> OverdueJobs {
        let mut overdue = OverdueJobs::default();
        for (&job, session) in &mut self.by_job {
            let Some(timeout) = session.timeout else { continue };
            if job == FIRST_JOB || session.time_left() != Some(Duration::ZERO) {
                continue;
            }
            session.timeout = Some(session.elapsed() + KILL_TIMEOUT);
            if let Some(exceeded) = &session.exceeded_timeout {
                // Root in a kernel of the sandbox's own can keep the guest from obeying.
                if session.had_time_to_die && is_unpaused {
                    overdue.unenforced_timeout = Some(exceeded.clone());
                }
                session.had_time_to_die = is_unpaused;
            } else {
                session.note_timeout(timeout, log);
                overdue.to_kill.push(job);
            }
        }
        overdue
    }

    /// Forgets all but the newest unclaimed summaries, and then the sessions that nobody will ask for.
    pub fn forget_finished(&mut self) {
        let newest_first = self.by_job.values_mut().rev();
        let unclaimed = newest_first.filter(|session| session.unclaimed_summary.is_some());
        for session in unclaimed.skip(MAX_UNCLAIMED_SUMMARIES) {
            session.unclaimed_summary = None;
            session.missed_output = MissedOutput::default();
        }
        self.by_job.retain(|_, session| session.is_alive() || session.unclaimed_summary.is_some());
    }
}
