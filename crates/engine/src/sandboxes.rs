//! Sandboxes after their start: finding, applying, removing and pruning them.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use gabion_audit::{Event, Writer};
use gabion_base::{Error, Result, Time, text};
use gabion_policy::paths::is_within;
use gabion_review::{Changes, Tally};
use gabion_store::{Record, Sandbox, Store};
use rustix::process::{Pid, PidfdFlags, Signal};

const DAY: Duration = Duration::from_secs(86_400);
pub(crate) const HOUSEKEEPING_INTERVAL: Duration = Duration::from_secs(3600);
/// For a sandbox that has only ignored files.
pub const EXPIRY: Duration = DAY.saturating_mul(7);
/// For the log of a sandbox that is gone, and for caches.
const LOG_EXPIRY: Duration = DAY.saturating_mul(30);
/// A directory with no record and no lock may be one that is being made this instant.
const UNFINISHED_EXPIRY: Duration = Duration::from_secs(60);

pub struct Stored {
    pub sandbox: Sandbox,
    pub record: Record,
}

impl Stored {
    pub fn open(store: &Store, name: &str) -> Result<Self> {
        let sandbox = store.sandbox(name)?;
        let record = sandbox
            .record()?
            .ok_or_else(|| Error::new(format!("{name} has not started")).fix("try again in a moment"))?;
        Ok(Self { sandbox, record })
    }

    pub fn belongs_to(&self, directory: &Path) -> bool {
        is_within(directory, &self.record.workspace)
    }

    pub fn changes(&self) -> Result<Changes> {
        gabion_review::changes(&self.sandbox, &self.record)
    }

    /// Whether the machine has restarted since the sandbox wrote its changes, which were not synced.
    pub fn predates_boot(&self) -> bool {
        self.record.boot != boot_id()
    }

    /// Keeps every other command off the sandbox, until this value is dropped.
    pub fn lock(&mut self) -> Result<()> {
        let name = &self.sandbox.name;
        // `ls` holds a lock for an instant, to see whether anyone else does.
        if !lock_within(&self.sandbox, Duration::from_millis(200)) {
            return Err(Error::new(format!("{name} is still running")).fix("wait for its command to end"));
        }
        self.record = self.sandbox.record()?.unwrap_or_else(|| self.record.clone());
        Ok(())
    }

    /// Notes what has reached the host. The caller holds the lock.
    pub fn mark_applied(&mut self, store: &Store, paths: Vec<PathBuf>) -> Result<()> {
        let event = Event::lifecycle("applied", &self.sandbox.name, Some(text::count(paths.len(), "change")));
        let _ = Writer::append_to(&store.log_path(&self.record.id, &self.sandbox.name), event);
        self.record.applied.extend(paths);
        self.sandbox.save(&self.record)
    }
}

pub(crate) fn boot_id() -> String {
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().to_owned()
}

/// Oldest first, and then the names of those whose records are damaged.
pub fn all(store: &Store) -> (Vec<Stored>, Vec<String>) {
    let (mut found, mut damaged) = (Vec::new(), Vec::new());
    for sandbox in store.sandboxes() {
        match sandbox.record() {
            Ok(record) => found.extend(record.map(|record| Stored { sandbox, record })),
            Err(_) => damaged.push(sandbox.name),
        }
    }
    found.sort_by_key(|stored| stored.record.created);
    (found, damaged)
}

/// The sandboxes of the innermost project that holds `directory`, oldest first.
pub fn of_project(store: &Store, directory: &Path) -> Vec<Stored> {
    let mut found = all(store).0;
    found.retain(|stored| stored.belongs_to(directory) && !stored.record.layers.is_empty());
    let innermost = found.iter().map(|stored| stored.record.workspace.clone()).max();
    found.retain(|stored| Some(&stored.record.workspace) == innermost.as_ref());
    found
}

fn lock_within(sandbox: &Sandbox, patience: Duration) -> bool {
    let began = Instant::now();
    while !sandbox.try_lock() {
        if began.elapsed() > patience || !sandbox.path().exists() {
            return false;
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    true
}

/// Without `force`, refuses a sandbox that runs or has unapplied work.
pub fn remove(store: &Store, name: &str, force: bool) -> Result<()> {
    let sandbox = store.sandbox(name)?;
    let anyway = format!("gabion rm --force {name}");
    if force && sandbox.is_locked() {
        sandbox
            .record()
            .iter()
            .flatten()
            .filter(|record| record.ending.is_none())
            .for_each(|record| stop(record, name));
    }
    if !lock_within(&sandbox, Duration::from_millis(if force { 30_000 } else { 200 })) {
        // A supervisor removes a sandbox that changed nothing.
        let running =
            Error::new(format!("{name} is running")).fix(format!("end it and remove it with: {anyway}"));
        return if sandbox.path().exists() { Err(running) } else { Ok(()) };
    }
    if !force && unapplied(&sandbox)?.has_work() {
        return Err(Error::new(format!("{name} has changes that were not applied"))
            .fix(format!("see them with `gabion diff {name}`, or throw them away with: {anyway}")));
    }
    delete(store, &sandbox)
}

fn stop(record: &Record, name: &str) {
    let Some(supervisor) = Pid::from_raw(record.supervisor)
        .and_then(|pid| rustix::process::pidfd_open(pid, PidfdFlags::empty()).ok())
    else {
        return;
    };
    // In another PID namespace, the same number is some other process.
    let title = std::fs::read_to_string(format!("/proc/{}/cmdline", record.supervisor)).unwrap_or_default();
    let title = title.trim_end_matches('\0');
    if title.len() > "gabion ".len() && crate::supervisor::title(name).starts_with(title) {
        let _ = rustix::process::pidfd_send_signal(supervisor, Signal::TERM);
    }
}

fn unapplied(sandbox: &Sandbox) -> Result<Tally> {
    let wanted = sandbox.record()?.filter(|record| !record.remove_afterwards);
    let changes = wanted.map(|record| gabion_review::changes(sandbox, &record)).transpose();
    let advise = |error: Error| error.fix(format!("to remove it unseen: gabion rm --force {}", sandbox.name));
    Ok(changes.map_err(advise)?.map(|changes| changes.tally()).unwrap_or_default())
}

/// The caller holds the lock.
pub fn delete(store: &Store, sandbox: &Sandbox) -> Result<()> {
    let record = sandbox.record().ok().flatten();
    let discarded = store.discard_sandbox(sandbox)?;
    if let Some(record) = record {
        release_cgroups(&record);
        let _ = Writer::append_to(
            &store.log_path(&record.id, &sandbox.name),
            Event::lifecycle("removed", &sandbox.name, None),
        );
    }
    discarded.delete()
}

/// A supervisor that was killed leaves them behind, empty.
fn release_cgroups(record: &Record) {
    for cgroup in &record.cgroups {
        let _ = std::fs::remove_dir(cgroup);
    }
}

#[derive(Default, serde::Serialize)]
pub struct Pruned {
    pub removed: Vec<String>,
    /// Not running, but with unapplied work.
    pub kept: Vec<String>,
    pub logs_removed: usize,
}

/// Removes the stopped sandboxes that have no unapplied work, or with `force` all of them, and the caches.
pub fn prune(store: &Store, force: bool) -> Pruned {
    sweep(store, force, Duration::ZERO, Duration::ZERO)
}

pub(crate) fn keep_house(store: &Store) {
    sweep(store, false, EXPIRY, LOG_EXPIRY);
}

fn sweep(store: &Store, force: bool, sandbox_age: Duration, cache_age: Duration) -> Pruned {
    let mut pruned = Pruned::default();
    for sandbox in store.sandboxes().filter(|sandbox| !sandbox.is_locked()) {
        let is_due = match sandbox.record() {
            Ok(Some(record)) => {
                release_cgroups(&record);
                let ended = record.ending.map_or(record.created, |ending| ending.time);
                record.remove_afterwards || Time::now().since(ended) >= sandbox_age
            }
            Ok(None) => sandbox.age() > UNFINISHED_EXPIRY,
            Err(_) => true,
        };
        if !is_due || !sandbox.try_lock() {
            continue;
        }
        let is_spent = force || unapplied(&sandbox).is_ok_and(|tally| !tally.has_work());
        let list =
            if is_spent && delete(store, &sandbox).is_ok() { &mut pruned.removed } else { &mut pruned.kept };
        list.push(sandbox.name);
    }
    let existing: Vec<String> = all(store).0.into_iter().map(|stored| stored.record.id).collect();
    let expired =
        store.logs().into_iter().filter(|log| log.age() > LOG_EXPIRY && !existing.contains(&log.id));
    pruned.logs_removed = expired.filter(|log| std::fs::remove_file(&log.path).is_ok()).count();
    // A draft may be another process's work in progress.
    store.clean_cache(|name, age| {
        name != "housekept" && age >= if name.contains("draft") { DAY } else { cache_age }
    });
    store.empty_trash();
    pruned
}
