//! Decides when the sandbox is over. `finish` then ends it.

use std::time::Duration;

use gabion_base::Error;

use super::clients::{ClientId, Role};
use super::state::Supervisor;
use crate::limits::Resource;

/// How often a sandbox that is being stopped is checked for processes.
const STOP_CHECK_INTERVAL: Duration = Duration::from_millis(5);

/// Why a sandbox ends, other than by the exit of the command that it was started for.
pub(super) enum Interruption {
    Limit(Resource),
    /// Nobody is attached any more, or the supervisor was told to stop.
    Abandoned,
    /// The supervisor or the guest has failed.
    Fault(Error),
}

#[derive(Default)]
pub(super) struct Shutdown {
    /// Once this is set, the event loop ends.
    pub interruption: Option<Interruption>,
    /// How long after the sandbox's start a stop gives up waiting for the processes to end.
    pub stop_by: Option<Duration>,
}

impl Shutdown {
    /// Ends the event loop, and keeps any reason that it has for that already.
    pub fn abandon(&mut self) {
        self.interruption.get_or_insert(Interruption::Abandoned);
    }

    pub fn is_stopping(&self) -> bool {
        self.stop_by.is_some()
    }

    pub fn next_check_in(&self) -> Option<Duration> {
        if self.is_stopping() { Some(STOP_CHECK_INTERVAL) } else { None }
    }
}

impl Supervisor<'_> {
    pub fn is_over(&self) -> bool {
        self.shutdown.interruption.is_some() || self.sessions.has_first_job_ended()
    }

    /// Asks the processes to end, and gives them `grace` to do so. A second stop can only shorten the wait.
    pub fn begin_stopping(&mut self, client: ClientId, grace: Duration) {
        self.clients.set_role(client, Role::Stopping);
        if !self.shutdown.is_stopping() && !grace.is_zero() {
            self.guest.terminate();
        }
        let due = self.start_time.elapsed().saturating_add(grace);
        self.shutdown.stop_by = Some(self.shutdown.stop_by.map_or(due, |earlier| earlier.min(due)));
    }

    /// Whether a stop is under way, and either its time is up or there is nothing left to wait for.
    pub fn is_grace_period_over(&self) -> bool {
        let Some(due) = self.shutdown.stop_by else { return false };
        self.start_time.elapsed() >= due || (self.has_no_processes() && !self.sessions.any_running())
    }
}
