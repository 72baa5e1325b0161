//! Frees the layers and baselines that no sandbox or snapshot has any more.

use std::time::Duration;

use gabion_base::Time;
use gabion_store::{Baseline, Record, SavedState, Store};

use crate::config::Extensions;

/// Removes the layers that no sandbox, snapshot or image has, and returns how many there were.
pub fn collect_layers(store: &Store, extensions: &dyn Extensions) -> usize {
    collect_sandbox_layers(store) + extensions.collect_images(store)
}

pub fn collect_sandbox_layers(store: &Store) -> usize {
    store.collect_layers(|| {
        let (records, snapshots) = all_records(store)?;
        let of_records = records.iter().flat_map(Record::references);
        Some(of_records.chain(snapshots.iter().flat_map(SavedState::references)).cloned().collect())
    })
}

/// Looks after the baseline of a sandbox that has ended. If its start added a layer, earlier layers may now be of no use,
/// and a large one is worth making durable, so that it need not be copied again after a reboot.
pub(crate) fn maintain_baseline(store: &Store, baseline: &Baseline, started: Time) {
    const MIN_COPY_TIME_WORTH_SYNCING: Duration = Duration::from_millis(300);
    let Some(top_layer) = baseline.layers.first() else { return };
    let Ok(stat) = rustix::fs::stat(store.baseline_layer(top_layer)) else { return };
    // File times lag by up to a tick.
    if Time::modified(&stat) < started.minus(Duration::from_millis(20)) {
        return;
    }
    if baseline.taken.since(started) > MIN_COPY_TIME_WORTH_SYNCING {
        let _ = store.sync_baseline(baseline);
    }
    collect_baselines(store);
}

pub fn collect_baselines(store: &Store) -> usize {
    store.collect_baselines(|| {
        let (records, snapshots) = all_records(store)?;
        let of_records = records.iter().flat_map(Record::baseline_layers);
        Some(of_records.chain(snapshots.iter().flat_map(SavedState::baseline_layers)).cloned().collect())
    })
}

/// Reads the records of all sandboxes and snapshots. Returns `None` if one cannot be read, since it may name any layer.
pub fn all_records(store: &Store) -> Option<(Vec<Record>, Vec<SavedState>)> {
    let mut records = Vec::new();
    // `apply` and `undo` move a sandbox from one directory to the other, so one of the two is read twice.
    for (directory, inner) in [("sandboxes", ""), ("undo", "sandbox"), ("sandboxes", "")] {
        for name in gabion_store::list(&store.path().join(directory)).ok()? {
            let path = store.path().join(directory).join(name).join(inner);
            if let Some(sandbox) = store.sandbox_at(&path, "") {
                records.extend(sandbox.record().ok()?);
            } else if path.try_exists().ok()? {
                return None;
            }
        }
    }
    let mut snapshots = Vec::new();
    for file in gabion_store::list(&store.path().join("snapshots")).ok()? {
        if let Some(name) = file.strip_suffix(".json") {
            snapshots.push(store.snapshot(name).ok()?);
        }
    }
    Some((records, snapshots))
}
