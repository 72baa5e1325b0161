//! The state of a supervisor whose sandbox has been launched.
//!
//! Each part owns its state, and has the methods that need only that part. What involves several parts is a method of
//! [`Supervisor`], in the module of the part that it mostly concerns.

use std::time::{Duration, Instant};

use gabion_audit::{Event, Writer};
use gabion_base::channel::Channel;
use gabion_base::{Context, Result, Time};
use gabion_review::ReviewedSandbox;
use gabion_store::{CachedDirectory, Record, Sandbox, Store};
use gabion_view::Outline;

use super::Run;
use super::activity::Activity;
use super::change_log::ChangeLog;
use super::clients::Clients;
use super::guest::Guest;
use super::inbox::Inbox;
use super::network::Network;
use super::pause::Pause;
use super::resources::Resources;
use super::sessions::Sessions;
use super::shutdown::Shutdown;
use super::sync::Syncs;
use super::tasks::{JobDefaults, Staleness};
use crate::messages::Started;

/// Everything that a supervisor knows and holds.
///
/// Fields are dropped in this order. The guest comes before the directories that its mounts lie on.
pub(super) struct Supervisor<'a> {
    /// What was asked for.
    pub run: &'a Run,
    pub storage: Storage<'a>,
    /// What each client is told about the sandbox when its command starts.
    pub start_report: Started,
    pub start_time: StartTime,
    pub guest: Guest,
    pub resources: Resources,
    pub network: Network,
    /// The audit log.
    pub log: Writer,
    pub inbox: Inbox,
    pub change_log: ChangeLog,
    /// Directories of the cache that the sandbox has mounted. Holding them keeps them from being pruned.
    pub _cached_directories: Vec<CachedDirectory>,
    pub activity: Activity,
    /// Which paths of the host the sandbox has.
    pub outline: Outline,
    pub job_defaults: JobDefaults,
    pub staleness: Staleness,
    pub syncs: Syncs,
    pub clients: Clients,
    pub sessions: Sessions,
    pub pause: Pause,
    pub shutdown: Shutdown,
    /// The link to the parent's supervisor, if this sandbox is a child.
    pub parent: Option<Channel>,
}

/// The sandbox in the state directory. The supervisor holds the lock on its directory, and so may change its record.
pub(super) struct Storage<'a> {
    pub store: &'a Store,
    pub sandbox: Sandbox,
    pub record: Record,
}

impl Storage<'_> {
    /// Returns the sandbox's name.
    pub fn name(&self) -> &str {
        &self.sandbox.name
    }

    /// Returns the sandbox in the form that review takes.
    pub fn subject(&self) -> ReviewedSandbox<'_> {
        ReviewedSandbox { store: self.store, sandbox: &self.sandbox, record: &self.record }
    }
}

/// When the sandbox was started.
#[derive(Clone, Copy)]
pub(super) struct StartTime {
    /// The end of the launch. Timeouts count from here.
    pub instant: Instant,
    /// The beginning of the launch by the wall clock, which the times of files are compared with.
    pub wall_clock: Time,
}

impl StartTime {
    pub fn elapsed(self) -> Duration {
        self.instant.elapsed()
    }
}

impl Supervisor<'_> {
    /// Logs something that happened to the sandbox as a whole.
    pub fn log_lifecycle(&mut self, event: &str, message: Option<String>) {
        self.log.record(Event::lifecycle(event, self.storage.name(), message));
    }

    pub fn flush_log(&mut self) -> Result<()> {
        self.log.flush().cannot("write the audit log")
    }
}
