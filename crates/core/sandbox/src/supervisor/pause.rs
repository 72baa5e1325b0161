//! Pausing a sandbox's processes.
//!
//! There are two kinds of pause. The user's is in the record, and lasts until `gabion resume`. A *hold* is for a client
//! that needs the files to stay as they are, and lasts for as long as that client is connected.

use std::time::{Duration, Instant};

use gabion_base::{Error, Result};

use super::clients::{ClientId, Role};
use super::state::Supervisor;
use crate::limits::Resource;
use crate::messages::SupervisorReply;

/// How long the guest has to pause the processes.
const PAUSE_TIMEOUT: Duration = Duration::from_secs(12);
const CPU_CHECK_INTERVAL: Duration = Duration::from_secs(5);
const MAX_CPU_WHILE_PAUSED: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum PauseState {
    #[default]
    Running,
    /// The guest was asked to pause at this time, and has not answered.
    Requested(Instant),
    Paused,
}

/// The next check that a paused sandbox really uses no CPU.
#[derive(Clone, Copy)]
struct CpuCheck {
    /// The CPU time that the check compares with.
    cpu_before: Duration,
    due: Instant,
}

#[derive(Default)]
pub(super) struct Pause {
    pub state: PauseState,
    cpu_check: Option<CpuCheck>,
}

impl Pause {
    /// Whether the processes are neither paused nor about to be.
    pub fn is_unpaused(&self) -> bool {
        self.state == PauseState::Running
    }

    pub fn is_paused(&self) -> bool {
        self.state == PauseState::Paused
    }

    /// Returns how much longer the guest has to answer, if it has been asked to pause.
    pub fn time_left(&self) -> Option<Duration> {
        let PauseState::Requested(since) = self.state else { return None };
        Some(PAUSE_TIMEOUT.saturating_sub(since.elapsed()))
    }

    pub fn next_cpu_check_in(&self) -> Option<Duration> {
        self.cpu_check.map(|check| check.due.saturating_duration_since(Instant::now()))
    }

    fn is_cpu_check_due(&self) -> bool {
        self.cpu_check.is_none_or(|check| check.due <= Instant::now())
    }

    /// Schedules the next check, and returns how much of the CPU time `cpu` counts against the pause.
    fn check_cpu(&mut self, cpu: Duration, has_own_kernel: bool) -> Duration {
        let cpu_before = self.cpu_check.map_or(cpu, |check| check.cpu_before);
        // What runs another kernel has timers of its own, so it gets the whole allowance for each interval.
        let next_before = if has_own_kernel { cpu } else { cpu_before };
        self.cpu_check = Some(CpuCheck { cpu_before: next_before, due: Instant::now() + CPU_CHECK_INTERVAL });
        cpu.abs_diff(cpu_before)
    }
}

impl Supervisor<'_> {
    /// Pauses the sandbox for a client, which waits in `role`.
    pub fn pause_for(&mut self, client: ClientId, role: Role) {
        self.clients.set_role(client, role);
        if self.pause.is_paused() {
            self.handle_paused(true);
        } else {
            self.request_pause();
        }
    }

    pub fn request_pause(&mut self) {
        self.pause.state = PauseState::Requested(Instant::now());
        if let Some(has_paused) = self.guest.pause() {
            self.handle_paused(has_paused);
        }
    }

    /// Handles the answer to a request to pause. `has_paused` is false if the guest failed, or did not answer in time.
    pub fn handle_paused(&mut self, has_paused: bool) {
        if self.pause.is_unpaused() {
            return;
        }
        self.pause.state = PauseState::Paused;
        let outcome = if has_paused { Ok(()) } else { Err(cannot_pause(self.storage.name())) };
        self.answer_pausing_clients(outcome);
        if !has_paused {
            if self.depends_on_pause() {
                self.stop_at_limit(Resource::Timeout);
                return;
            }
            let _ = self.record_paused(false);
        }
        self.resume_unless_held();
    }

    fn answer_pausing_clients(&mut self, mut outcome: Result<()>) {
        for client in self.clients.with_role(|role| matches!(role, Role::Pausing { will_hold: false })) {
            if outcome.is_ok() {
                outcome = self.record_paused(true);
            }
            match &outcome {
                Ok(()) => self.clients.dismiss(client, &SupervisorReply::Done),
                Err(error) => self.clients.dismiss(client, &SupervisorReply::Failed(error.clone())),
            }
        }
        for client in self.clients.with_role(|role| matches!(role, Role::Pausing { .. })) {
            match &outcome {
                Ok(()) => {
                    // The client may be about to apply the changes, which no later scan would then find.
                    self.change_log.scan_now(&mut self.log, &self.storage);
                    self.clients.send(client, &SupervisorReply::Done);
                    self.clients.set_role(client, Role::Holding);
                }
                Err(error) => self.clients.dismiss(client, &SupervisorReply::Failed(error.clone())),
            }
        }
    }

    /// Ends the user's pause, and answers the client that asked for that.
    pub fn resume_for(&mut self, client: ClientId) -> Result<()> {
        self.record_paused(false)?;
        self.clients.dismiss(client, &SupervisorReply::Done);
        self.resume_unless_held();
        Ok(())
    }

    /// Writes the beginning or end of the user's pause to the log and the record.
    pub fn record_paused(&mut self, is_paused: bool) -> Result<()> {
        if self.storage.record.paused == is_paused {
            return Ok(());
        }
        self.storage.record.paused = is_paused;
        self.log_lifecycle(if is_paused { "paused" } else { "resumed" }, None);
        match self.storage.sandbox.save(&self.storage.record) {
            Err(error) if is_paused => {
                self.storage.record.paused = false;
                Err(error)
            }
            // A sandbox can be resumed even on a full disk.
            _ => Ok(()),
        }
    }

    /// Resumes the processes if no pause of either kind is left, and tries the deferred requests again.
    pub fn resume_unless_held(&mut self) {
        if !self.clients.any_holding() && !self.storage.record.paused && !self.pause.is_unpaused() {
            self.pause.state = PauseState::Running;
            self.guest.resume();
        }
        for client in self.clients.with_role(|role| matches!(role, Role::Deferred(_))) {
            match self.clients.take_role(client) {
                Some(Role::Deferred(ask)) => self.answer(client, *ask),
                // Answering an earlier client has come back here, and has dealt with this one.
                Some(role) => self.clients.set_role(client, role),
                None => {}
            }
        }
    }

    /// Whether this is a sandbox of `gabion serve` that only its pause keeps from running with no deadline.
    fn depends_on_pause(&self) -> bool {
        self.run.config.additions.is_served
            && self.storage.record.paused
            && (self.resources.limits.timeout.is_none() || self.resources.is_past_deadline(self.start_time))
    }

    /// Ends a sandbox that depends on its pause and goes on using the CPU. A hostile process can undo a pause.
    pub fn check_cpu_while_paused(&mut self) {
        // Saving a machine's memory takes CPU time.
        if !self.depends_on_pause() || !self.pause.is_paused() || self.clients.any_saving() {
            self.pause.cpu_check = None;
            return;
        }
        if !self.pause.is_cpu_check_due() {
            return;
        }
        let used =
            self.pause.check_cpu(self.resources.watcher.usage().cpu, self.guest.capabilities.own_kernel);
        if used > MAX_CPU_WHILE_PAUSED {
            self.stop_at_limit(Resource::Timeout);
        }
    }
}

fn cannot_pause(name: &str) -> Error {
    Error::new(format!("cannot hold {name}'s processes still"))
        .fix(format!("it may be at its limit of processes; stop it first: gabion stop {name}"))
}
