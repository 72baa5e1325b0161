//! Logs the files that a sandbox has changed, each once for each version.
//!
//! The project is scanned soon after each later command, before a client holds the sandbox, and at the sandbox's end.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use gabion_audit::{Event, Writer};
use gabion_base::{Time, text};
use gabion_review::{Change, Fingerprint, Kind, ReviewedSandbox};
use gabion_survey::Survey;

use super::inbox::Inbox;
use super::inbox::Message;
use super::state::Storage;
use crate::history;

/// How long after a command of a lasting sandbox its files are scanned, so that a burst of commands costs one scan.
const SCAN_DELAY: Duration = Duration::from_millis(200);
/// The delay is also at least this many times what the last scan took, which bounds the scans' share of the time.
const SCAN_DELAY_FACTOR: u32 = 20;
/// The times of files lag behind the clock by up to a tick.
const FILE_CLOCK_LAG: Duration = Duration::from_millis(20);

/// A file or directory of the host that the sandbox writes to directly, with no overlay between.
pub(super) struct LiveMount {
    pub path: PathBuf,
    /// What a directory had in it at the start.
    pub survey: Option<Survey>,
}

pub(super) struct ChangeLog {
    /// The agents' histories, each as its directory on the host and its path inside. They are saved at each scan.
    pub histories: Vec<(PathBuf, PathBuf)>,
    pub live_mounts: Vec<LiveMount>,
    /// A file that was written before this time came from an earlier start or a snapshot, and is not logged.
    since: Time,
    /// The version of each file that was last logged.
    logged: HashMap<PathBuf, (Kind, Option<Fingerprint>)>,
    scan_due: Option<Instant>,
    last_scan_duration: Duration,
    is_scanning: bool,
}

impl ChangeLog {
    pub fn new(histories: Vec<(PathBuf, PathBuf)>, live_mounts: Vec<LiveMount>, started: Time) -> Self {
        Self {
            histories,
            live_mounts,
            since: started.minus(FILE_CLOCK_LAG),
            logged: HashMap::new(),
            scan_due: None,
            last_scan_duration: Duration::ZERO,
            is_scanning: false,
        }
    }

    /// Schedules a scan, unless one is scheduled already.
    pub fn schedule_scan(&mut self) {
        let delay = SCAN_DELAY.max(self.last_scan_duration * SCAN_DELAY_FACTOR);
        self.scan_due.get_or_insert(Instant::now() + delay);
    }

    pub fn next_scan_in(&self) -> Option<Duration> {
        if self.is_scanning {
            return None;
        }
        Some(self.scan_due?.saturating_duration_since(Instant::now()))
    }

    /// Scans on a thread, since a large tree would keep the network waiting. The result comes to the inbox.
    pub fn start_scan_when_due(&mut self, storage: &Storage<'_>, inbox: &Inbox) {
        if self.next_scan_in() != Some(Duration::ZERO) {
            return;
        }
        self.scan_due = None;
        let began = Instant::now();
        let sender = inbox.sender();
        let histories = self.histories.clone();
        let store = storage.store.clone();
        let record = storage.record.clone();
        let Ok(sandbox) = store.sandbox(storage.name()) else { return };
        let scan = move || {
            let subject = ReviewedSandbox { store: &store, sandbox: &sandbox, record: &record };
            history::keep(subject, &histories);
            let changes = gabion_review::changes(subject).unwrap_or_default();
            let changes = changes.listed().into_iter().cloned().collect();
            sender.send(Message::ChangesScanned { changes, duration: began.elapsed() });
        };
        let thread = std::thread::Builder::new().name("files".into()).spawn(scan);
        self.is_scanning = thread.is_ok();
    }

    /// Logs what the scan on a thread has found.
    pub fn finish_scan(&mut self, log: &mut Writer, changes: &[Change], duration: Duration) {
        self.is_scanning = false;
        self.last_scan_duration = duration;
        self.log_changes(log, Path::new(""), changes, true);
    }

    /// Scans on this thread, and writes the log.
    pub fn scan_now(&mut self, log: &mut Writer, storage: &Storage<'_>) {
        let changes = gabion_review::changes(storage.subject()).unwrap_or_default();
        self.log_changes(log, Path::new(""), changes.listed(), true);
        let _ = log.flush();
    }

    /// Logs those of `changes` that are new, by their paths under `root`. Only reviewed changes can be held back.
    pub fn log_changes<'c>(
        &mut self,
        log: &mut Writer,
        root: &Path,
        changes: impl IntoIterator<Item = &'c Change>,
        is_reviewed: bool,
    ) {
        for change in changes {
            if change.written.is_some_and(|written| written < self.since) {
                continue;
            }
            let path = root.join(&change.path);
            let version = (change.kind, change.own);
            let last_logged = self.logged.insert(path.clone(), version);
            if last_logged != Some(version) {
                log.record(file_event(&path, change.kind, is_reviewed && change.hold.is_some()));
            }
        }
    }
}

pub(super) fn file_event(path: &Path, kind: Kind, held_back: bool) -> Event {
    Event::File {
        path: text::lossy(path.as_os_str().as_encoded_bytes()),
        kind: kind.name().to_owned(),
        held_back,
    }
}
