//! Lists the sandboxes that exist or have been removed, and the resources that they use.

use std::collections::HashSet;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use gabion_base::{Error, Result, Time, lock};
use gabion_engine::operation::{Operation, Outcome};
use gabion_engine::worker::Workers;
use gabion_store::{LogFile, Store};
use serde::Serialize;
use serde_json::Value;

use crate::operations;
use crate::reply::to_json;

const MAX_REMOVED_LISTED: usize = 50;
const MIN_CACHE_TIME: Duration = Duration::from_secs(1);
const MAX_CACHE_TIME: Duration = Duration::from_secs(60);

/// Listing and measuring sandboxes walks all that they have written, so the browser's tabs share the reports.
#[derive(Default)]
pub struct Reports {
    listing: CachedReport,
    usage: CachedReport,
}

/// A report, and the time until which it is good.
#[derive(Default)]
struct CachedReport(Mutex<Option<(Value, Instant)>>);

/// A sandbox of which only the log is left.
#[derive(Serialize)]
struct RemovedSandbox<'a> {
    name: &'a str,
    id: &'a str,
    state: &'static str,
    ended: Time,
}

impl CachedReport {
    fn get(&self, workers: &Workers, operation: Operation) -> Result<Value> {
        let mut cached = lock(&self.0);
        if let Some((report, good_until)) = &*cached
            && Instant::now() < *good_until
        {
            return Ok(report.clone());
        }
        let began = Instant::now();
        let report = match operations::run(workers, operation)? {
            (Outcome::Sandboxes(entries), _) => to_json(entries)?,
            (Outcome::Stats(stats), _) => to_json(stats)?,
            _ => return Err(Outcome::unexpected()),
        };
        // However large the sandboxes are, watching them takes a quarter of a core at most.
        let cache_time = (began.elapsed() * 3).clamp(MIN_CACHE_TIME, MAX_CACHE_TIME);
        *cached = Some((report.clone(), Instant::now() + cache_time));
        Ok(report)
    }
}

impl Reports {
    /// The sandboxes that exist, and then the latest of those that were removed.
    pub fn sandboxes(&self, store: &Store, workers: &Workers) -> Result<Value> {
        let listing = self.listing.get(workers, Operation::List)?;
        let existing = listing.as_array().map_or(&[][..], Vec::as_slice);
        let ids: HashSet<&str> = existing.iter().filter_map(|sandbox| sandbox["id"].as_str()).collect();
        let is_removed = |log: &LogFile| !ids.contains(log.id.as_str()) && current_name(store, log).is_err();
        let mut all = existing.to_vec();
        for log in store.logs().into_iter().filter(is_removed).take(MAX_REMOVED_LISTED) {
            let ended = Time::now().minus(log.age());
            all.push(to_json(RemovedSandbox { name: &log.name, id: &log.id, state: "removed", ended })?);
        }
        Ok(all.into())
    }

    pub fn usage(&self, workers: &Workers) -> Result<Value> {
        self.usage.get(workers, Operation::Stats)
    }

    /// Drops the cached list, after a call that may have changed a sandbox.
    pub fn forget_listing(&self) {
        *lock(&self.listing.0) = None;
    }
}

/// Finds the log of the sandbox with this id.
pub fn find_log(store: &Store, id: &str) -> Result<LogFile> {
    let found = store.logs().into_iter().find(|log| log.id == id);
    found.ok_or_else(|| Error::new("that sandbox has no log any more").fix("choose another"))
}

/// The name that operations know the log's sandbox by. It fails if that name is now another sandbox's.
pub fn current_name(store: &Store, log: &LogFile) -> Result<String> {
    let record = store.sandbox_if_there(&log.name).and_then(|sandbox| sandbox.record().ok().flatten());
    match record {
        Some(record) if record.id == log.id => Ok(log.name.clone()),
        _ => Err(Error::new(format!("{} has been removed", log.name)).fix("only its log is left to read")),
    }
}
