//! The thread that syncs. It does so when it is asked to, and, while the sandbox has processes, soon after each save.
//!
//! A *round* is one attempt at a sync. It can be disturbed by the host's git or by another command of Gabion's.

use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use gabion_base::channel::wait;
use gabion_base::{Context, Error, Result};
use gabion_jail::mount_table::MountTable;
use gabion_jail::{CodeUnmapper, Identity};
use gabion_review::{HostGit, Ledger, ReviewedSandbox, SyncOutcome, SyncReport, Syncer, Trigger};
use gabion_store::{Record, Sandbox, Store};
use gabion_view::View;
use rustix::event::PollFlags;

use super::save_watcher::SaveWatcher;
use crate::config::Config;
use crate::supervisor::clients::ClientId;
use crate::supervisor::inbox::{Message, Sender, Waker};

/// How long a command's start, or `gabion sync`, waits for the host's git or another command of Gabion's to end.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(2);
const RETRY_DELAY: Duration = Duration::from_millis(50);
/// How often the project is scanned while a sync waits for the host's git, or when there are too few inotify watches.
const POLL_INTERVAL: Duration = Duration::from_millis(400);
/// How often it is scanned when all is watched. On a network filesystem, inotify does not report what other machines write.
const IDLE_INTERVAL: Duration = Duration::from_secs(15);
/// Scans that nothing has asked for take at most one part in this many of the time.
const POLL_SHARE: u32 = 10;

/// A client's wish for a sync.
#[derive(Clone, Copy)]
pub(super) struct SyncRequest {
    pub client: ClientId,
    pub trigger: Trigger,
    /// Whether the client has the sandbox occupied itself, so that waiting for that to end would be of no use.
    pub is_occupier: bool,
}

impl SyncRequest {
    fn can_share_sync_with(&self, other: &Self) -> bool {
        self.trigger == other.trigger && self.is_occupier == other.is_occupier
    }
}

/// What a round needs. The supervisor takes it away at the sandbox's end, and so knows that no round is under way.
pub(super) struct SyncState {
    pub store: Store,
    pub sandbox: Sandbox,
    pub record: Record,
    /// Only the settings that decide what of the project is visible.
    pub config: Config,
    pub identity: Identity,
    pub mounts: MountTable,
    pub syncer: Syncer,
}

impl SyncState {
    fn run_round(&mut self, trigger: Trigger) -> Result<SyncOutcome> {
        // An apply or an undo changes the project and the ledger, and a snapshot reads the sandbox's files.
        let Some(_busy) = self.sandbox.try_to_occupy() else {
            return Ok(SyncOutcome::Disturbed(RETRY_DELAY));
        };
        let subject = ReviewedSandbox { store: &self.store, sandbox: &self.sandbox, record: &self.record };
        let ledger = Ledger::load(subject)?;
        let host_git = HostGit::read(&ledger.repositories(&self.record));
        let request = self.config.view_request(&self.sandbox.name, self.identity, &self.store, &self.mounts);
        let view = View::of_project(&request)?;
        let mut project = view.project(&request);
        project.mounted = self.record.baseline.iter().flat_map(|baseline| baseline.mounted.clone()).collect();
        self.syncer.round(subject, ledger, &project, &host_git, trigger)
    }
}

/// What the event loop wants of the thread.
#[derive(Default)]
struct Orders {
    requests: Vec<SyncRequest>,
    /// Whether to watch the project for saves.
    is_watching: bool,
}

/// What the event loop and the thread share.
struct Shared {
    /// It is `None` once the sandbox has ended.
    state: Mutex<Option<SyncState>>,
    orders: Mutex<Orders>,
    /// Wakes the thread when the orders have changed.
    waker: Waker,
    sender: Sender,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The event loop's handle on the thread.
pub(super) struct SyncThread {
    shared: Arc<Shared>,
    /// The thread starts when it is first needed.
    is_started: bool,
    is_watching: bool,
}

impl SyncThread {
    pub fn new(state: SyncState, sender: Sender) -> Result<Self> {
        let waker = Waker::new()?;
        let shared = Shared { state: Mutex::new(Some(state)), orders: Mutex::default(), waker, sender };
        Ok(Self { shared: Arc::new(shared), is_started: false, is_watching: false })
    }

    /// Asks for a sync. The answer comes as a [`Message::Synced`].
    pub fn request(&mut self, request: SyncRequest) -> Result<()> {
        self.change_orders(|orders| orders.requests.push(request))
    }

    pub fn is_watching(&self) -> bool {
        self.is_watching
    }

    /// An idle sandbox watches nothing, since a user has only so many inotify instances. Its next command syncs anyway.
    pub fn set_watching(&mut self, is_watching: bool) -> Result<()> {
        if self.is_watching == is_watching {
            return Ok(());
        }
        self.is_watching = is_watching;
        self.change_orders(|orders| orders.is_watching = is_watching)
    }

    fn change_orders(&mut self, change: impl FnOnce(&mut Orders)) -> Result<()> {
        if !self.is_started {
            let shared = self.shared.clone();
            let thread = std::thread::Builder::new().name("sync".into());
            thread.spawn(move || shared.run()).cannot("start the thread that syncs")?;
            self.is_started = true;
        }
        change(&mut lock(&self.shared.orders));
        self.shared.waker.wake().cannot("wake the thread that syncs")
    }
}

impl Drop for SyncThread {
    /// Waits for a round that is under way, and closes the handles on the overlays.
    fn drop(&mut self) {
        *lock(&self.shared.state) = None;
    }
}

impl Shared {
    /// The body of the thread.
    fn run(&self) {
        let mut save_watcher: Option<SaveWatcher> = None;
        let mut next_scan: Option<Instant> = None;
        let mut settling = CodeUnmapper::default();
        loop {
            let readable = |fd| (fd, PollFlags::IN);
            let saves = save_watcher.as_ref().and_then(SaveWatcher::descriptor);
            let sources = [Some(readable(self.waker.as_fd())), saves.map(readable)];
            let timeout = next_scan.map(|due| due.saturating_duration_since(Instant::now()));
            let Ok([_, save_events]) = wait(sources, settling.turn(timeout)) else { return };

            let Orders { requests, is_watching } = self.take_orders();
            self.answer(requests);
            if !is_watching {
                save_watcher = None;
                next_scan = None;
                continue;
            }

            let is_due = save_watcher.is_none() || next_scan.is_some_and(|due| due <= Instant::now());
            let save_watcher = save_watcher.get_or_insert_with(SaveWatcher::new);
            if !save_events.is_empty() {
                save_watcher.wait_for_quiet();
            } else if !is_due {
                continue;
            }
            let Some(delay) = self.sync_saves(save_watcher) else { return };
            next_scan = Some(Instant::now() + delay);
            // A round maps about as much code as a start does, which is unmapped again once the project is quiet.
            settling = if delay >= IDLE_INTERVAL { CodeUnmapper::begin() } else { CodeUnmapper::default() };
        }
    }

    fn take_orders(&self) -> Orders {
        self.waker.reset();
        let mut orders = lock(&self.orders);
        Orders { requests: std::mem::take(&mut orders.requests), is_watching: orders.is_watching }
    }

    /// Runs a round that no client has asked for.
    ///
    /// Returns the time until the next one, if no save comes sooner. `None` means that the sandbox has ended.
    fn sync_saves(&self, save_watcher: &mut SaveWatcher) -> Option<Duration> {
        let mut state = lock(&self.state);
        let state = state.as_mut()?;
        let began = Instant::now();
        let outcome = match state.run_round(Trigger::Save) {
            Ok(SyncOutcome::Done(synced)) => Ok(synced),
            Ok(SyncOutcome::Disturbed(delay)) => return Some(delay),
            Ok(SyncOutcome::WantsRestart) => return Some(POLL_INTERVAL),
            Err(error) => Err(error),
        };
        let duration = began.elapsed();
        let has_new_watches = save_watcher.add_watches(&state.record.workspace, state.syncer.listing());
        let is_quiet =
            outcome.as_ref().is_ok_and(|synced| synced.brought.is_empty() && synced.waits_because.is_none());
        self.sender.send(Message::Synced { clients: Vec::new(), outcome: outcome.map(Some) });
        // Something may have been saved just before its directory was watched, or deep in a package that is being installed.
        if has_new_watches {
            Some(RETRY_DELAY)
        } else if !is_quiet || !save_watcher.is_complete() {
            Some(POLL_INTERVAL.max(duration * POLL_SHARE))
        } else {
            Some(IDLE_INTERVAL.max(duration * POLL_SHARE * POLL_SHARE))
        }
    }

    /// Syncs for the clients that have asked. Commands that start at the same time share one sync.
    fn answer(&self, mut requests: Vec<SyncRequest>) {
        while let Some(&first) = requests.first() {
            let sharing = requests.extract_if(.., |other| other.can_share_sync_with(&first));
            let clients = sharing.map(|request| request.client).collect();
            let outcome = self.sync_with_retries(first);
            self.sender.send(Message::Synced { clients, outcome });
        }
    }

    /// Runs rounds until one is not disturbed, or [`REQUEST_TIMEOUT`] is up. Returns `None` if a restart would do better.
    fn sync_with_retries(&self, request: SyncRequest) -> Result<Option<SyncReport>> {
        let began = Instant::now();
        loop {
            let round = match lock(&self.state).as_mut() {
                Some(state) if request.is_occupier && state.sandbox.is_busy() => {
                    return Ok(Some(SyncReport::default()));
                }
                Some(state) => state.run_round(request.trigger)?,
                None => return Err(Error::new("the sandbox has ended")),
            };
            match round {
                SyncOutcome::Done(synced) => return Ok(Some(synced)),
                SyncOutcome::WantsRestart => return Ok(None),
                SyncOutcome::Disturbed(delay) if began.elapsed() < REQUEST_TIMEOUT => {
                    std::thread::sleep(delay)
                }
                SyncOutcome::Disturbed(_) => {
                    let waits_because = Some("git or another command of Gabion's is at work".to_owned());
                    return Ok(Some(SyncReport { waits_because, ..SyncReport::default() }));
                }
            }
        }
    }
}
