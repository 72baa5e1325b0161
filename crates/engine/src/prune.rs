//! Frees what nothing uses any more: old sandboxes, undo journals, logs, layers, images and caches.

use std::collections::HashSet;
use std::path::Path;
use std::time::Duration;

use gabion_base::ids::IdMap;
use gabion_base::{Context, Error, Result, Time, entry};
use gabion_image::Retention;
use gabion_review::{FinishedJournals, JournalLock};
use gabion_store::{LATEST_BASELINE_PREFIX, Store};

use gabion_sandbox::garbage::{all_records, collect_baselines, collect_sandbox_layers};
pub use gabion_sandbox::remains::EXPIRY;
use gabion_sandbox::sandboxes::{self, State, StoredSandbox, delete, release_cgroups};
use gabion_sandbox::{history, remains};

const DAY: Duration = Duration::from_secs(86_400);
/// How long the log of a sandbox that is gone is kept, and caches.
const LOG_EXPIRY: Duration = DAY.saturating_mul(30);
/// How long a directory with no record and no lock is kept. It may be one that is being made this instant.
const UNFINISHED_EXPIRY: Duration = Duration::from_secs(60);

pub(crate) const DEFAULT_RETENTION: Retention = Retention { loose: DAY, cached: LOG_EXPIRY };
/// The retention for the collection that follows the removal of an image, which frees its files at once.
pub const AFTER_REMOVAL: Retention = Retention { loose: Duration::ZERO, ..DEFAULT_RETENTION };

/// What `gabion prune` has removed and kept.
#[derive(Default, serde::Serialize)]
pub struct PruneReport {
    pub removed: Vec<String>,
    /// The sandboxes that are not running, but are lasting or have unapplied work.
    pub kept: Vec<String>,
    /// The sandboxes whose records cannot be read.
    pub damaged: Vec<String>,
    /// What is wrong with records other than sandboxes'.
    pub errors: Vec<String>,
    pub logs_removed: usize,
    pub layers_removed: usize,
    pub undos_removed: usize,
    /// How many earlier applies stay, because they have the last copy of a file that they deleted.
    pub undos_kept: usize,
}

/// Removes the stopped sandboxes of `run` that have no unapplied work, and all but each project's last undo and
/// those that keep a deleted file. With `force` it removes every stopped sandbox, every undo and all remains.
pub fn prune(store: &Store, force: bool, _: &JournalLock) -> PruneReport {
    let FinishedJournals { readable, damaged } = gabion_review::finished_journals(store);
    let mut projects_seen = HashSet::new();
    let mut undos_kept = 0;
    let mut kept = Vec::new();
    let mut obsolete = Vec::new();
    for journal in readable {
        let is_needed = if force {
            false
        } else if !journal.is_apply() {
            journal.has_only_copy()
        } else if !projects_seen.contains(journal.project()) {
            // This is the project's last apply.
            projects_seen.insert(journal.project().to_owned());
            true
        } else if journal.has_last_copy_of_deleted_file(store) {
            undos_kept += 1;
            true
        } else {
            false
        };
        if is_needed {
            kept.push(journal);
        } else {
            obsolete.push(journal);
        }
    }
    if force {
        remains::forget(store, None);
    }
    let undos_removed = obsolete.len();
    for journal in obsolete {
        journal.forget(store);
    }
    let report = sweep(store, force, Duration::ZERO, Duration::ZERO);
    let errors = damaged_records(store, FinishedJournals { readable: kept, damaged });
    PruneReport { undos_removed, undos_kept, errors, ..report }
}

/// Says what is wrong with the records of snapshots, undos and images. Each damaged one may name any layer.
fn damaged_records(store: &Store, journals: FinishedJournals) -> Vec<String> {
    let mut errors = Vec::new();
    for name in store.snapshot_names() {
        if let Err(error) = store.snapshot(&name) {
            errors.push(error);
        }
    }
    errors.extend(journals.damaged.into_iter().map(|(_, error)| error));
    for journal in journals.readable {
        if let Some(sandbox) = store.sandbox_at(&journal.spent_sandbox(), journal.sandbox())
            && let Err(error) = sandbox.record()
        {
            errors.push(error);
        }
    }
    errors.extend(gabion_image::names(store).into_iter().filter_map(Result::err));
    errors.into_iter().map(|error| error.message).collect()
}

/// Removes what agents remember of a project, and of the sandboxes that have none.
pub fn forget_histories(store: &Store, project: &Path) -> Result<()> {
    let (all, _) = sandboxes::all(store);
    let running =
        all.into_iter().find(|stored| stored.record.workspace == project && stored.state() != State::Stopped);
    if let Some(StoredSandbox { sandbox, .. }) = running {
        return Err(Error::new(format!("{} is running in this project", sandbox.name))
            .fix(format!("stop it first: gabion stop {}", sandbox.name)));
    }
    for project in [Some(project), None] {
        let path = history::project_directory(store, project);
        if path.exists() {
            store.discard(&path).cannot_on("remove", &path)?.delete()?;
        }
    }
    Ok(())
}

/// Removes all that has expired.
pub(crate) fn run_housekeeping(store: &Store) {
    for journal in gabion_review::finished_journals(store).readable {
        if Time::now().since(journal.time()) > EXPIRY {
            journal.forget(store);
        }
    }
    sweep(store, false, EXPIRY, LOG_EXPIRY);
}

/// Removes the layers that no sandbox, snapshot or image has, and returns how many there were.
pub fn collect_layers(store: &Store) -> usize {
    collect_sandbox_layers(store) + collect_images(store, DEFAULT_RETENTION)
}

/// Removes the files of images that no name, sandbox or snapshot needs.
pub fn collect_images(store: &Store, retention: Retention) -> usize {
    gabion_image::collect(store, retention, || {
        let (records, snapshots) = all_records(store)?;
        let of_records = records.into_iter().filter_map(|record| record.image);
        Some(of_records.chain(snapshots.into_iter().filter_map(|saved| saved.image)).collect())
    })
}

/// Removes the disposable sandboxes that ended at least `sandbox_age` ago, the caches that are at least `cache_age`
/// old, and all that nothing refers to afterwards.
fn sweep(store: &Store, force: bool, sandbox_age: Duration, cache_age: Duration) -> PruneReport {
    let mut report = PruneReport::default();
    remove_sandboxes(store, force, sandbox_age, &mut report);
    let (readable, damaged) = sandboxes::all(store);
    let existing_ids: Vec<String> = readable.into_iter().map(|stored| stored.record.id).collect();
    report.logs_removed = remove_expired_logs(store, &existing_ids, &damaged);
    report.damaged = damaged;
    report.layers_removed = collect_sandbox_layers(store);
    report.layers_removed +=
        collect_images(store, Retention { loose: cache_age.min(DAY), cached: cache_age });
    clean_caches(store, cache_age);
    collect_baselines(store);
    remains::expire(store);
    store.empty_trash();
    gabion_jail::cgroup::remove_abandoned(UNFINISHED_EXPIRY);
    report
}

fn remove_sandboxes(store: &Store, force: bool, min_age: Duration, report: &mut PruneReport) {
    for sandbox in store.sandboxes() {
        if sandbox.is_locked() || sandbox.is_busy() {
            continue;
        }
        let is_due = match sandbox.record() {
            Ok(Some(record)) => {
                release_cgroups(&record);
                let ended = record.ending.map_or(record.created, |ending| ending.time);
                record.remove_afterwards || Time::now().since(ended) >= min_age
            }
            Ok(None) => sandbox.age() > UNFINISHED_EXPIRY,
            // Nobody can say what a damaged sandbox holds, so it is removed only by name.
            Err(_) => continue,
        };
        if !is_due {
            continue;
        }
        if !sandbox.try_lock() {
            continue;
        }
        if !force && !is_disposable(store, &sandbox.name) {
            report.kept.push(sandbox.name);
            continue;
        }
        match delete(store, &sandbox) {
            Ok(()) => report.removed.push(sandbox.name),
            Err(_) => report.kept.push(sandbox.name),
        }
    }
    report.removed.sort_unstable();
    report.kept.sort_unstable();
}

/// Returns whether a stopped sandbox is known to have nothing that anybody would miss.
fn is_disposable(store: &Store, name: &str) -> bool {
    let Ok(sandbox) = store.sandbox(name) else { return false };
    let stored = match StoredSandbox::of(store, sandbox) {
        Ok(Some(stored)) => stored,
        Ok(None) => return true,
        Err(_) => return false,
    };
    let image = stored.record.image.as_ref();
    let is_readable =
        image.is_none_or(|image| image.map == IdMap::Single || entry::can_access_subordinate_ids());
    !stored.record.lasting
        && is_readable
        && stored.child_with_work().is_none()
        && stored.unapplied().is_ok_and(|counts| !counts.has_work())
}

/// Removes the old logs of sandboxes that are gone, and returns how many it has removed.
fn remove_expired_logs(store: &Store, existing_ids: &[String], damaged_names: &[String]) -> usize {
    let mut removed = 0;
    for log in store.logs() {
        if log.age() <= LOG_EXPIRY || existing_ids.contains(&log.id) || damaged_names.contains(&log.name) {
            continue;
        }
        if std::fs::remove_file(&log.path).is_ok() {
            removed += 1;
        }
    }
    removed
}

fn clean_caches(store: &Store, min_age: Duration) {
    gabion_tiers::clean_caches(store, min_age);
    store.clean_cache(|name, age| {
        if name == "housekept" {
            false
        } else if name.contains("draft") {
            // A draft may be another process's work in progress.
            age >= DAY
        } else if name.starts_with("scratch") {
            age >= UNFINISHED_EXPIRY
        } else if name.starts_with(LATEST_BASELINE_PREFIX) {
            // A baseline's hard links keep files on the disk that the user has deleted.
            age >= min_age.min(EXPIRY)
        } else {
            age >= min_age
        }
    });
}
