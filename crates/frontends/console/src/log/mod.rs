//! Serves a sandbox's audit log to the page, a window of rows at a time. Each call reads for only a moment and says how far it
//! got, so no log is too long to answer for.
//!
//! It works from the records' JSON, so a type of record that it does not know is listed and searched like any other.

mod blocked;
mod clip;
mod filter;
mod index;
mod lines;
mod search;
#[cfg(test)]
mod tests;
mod tree;

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use gabion_base::{Context, Error, Result, lock};
use gabion_store::LogFile;
use serde::Deserialize;
use serde_json::{Value, json};

use filter::{Filter, FilteredRows};
use index::Index;

/// How long one call spends on indexing, and again on filtering, before it replies with what it has.
const TIME_SLICE: Duration = Duration::from_millis(150);
/// How many logs keep their index in memory.
const MAX_LOGS: usize = 4;
/// How many filters of each log keep their results in memory.
const MAX_FILTERS: usize = 4;
const MAX_ROWS: usize = 200;
/// How many characters of each field are sent for a row of the list.
const MAX_ROW_FIELD_LENGTH: usize = 300;
/// How many characters of each field are sent for an event that is shown by itself.
const MAX_EVENT_FIELD_LENGTH: usize = 64 << 10;

/// A range of the rows that a filter leaves, as the page asks for it.
#[derive(Deserialize)]
pub struct Window {
    filter: Filter,
    /// The position of the first row, or `None` to get the last rows.
    first: Option<usize>,
    count: usize,
}

/// The logs that are open, each with its sandbox's id. The one that was used most recently comes last.
#[derive(Default)]
pub struct Logs(Mutex<Vec<(String, Arc<Mutex<Log>>)>>);

struct Log {
    index: Index,
    filtered: Vec<FilteredRows>,
}

impl Logs {
    /// Returns the rows in the window, and how much of the log has been read and filtered so far.
    pub fn events(&self, file: &LogFile, window: &Window) -> Result<Value> {
        window.filter.check()?;
        self.with_log(file, |log| log.window(window, TIME_SLICE))
    }

    /// Returns one event, by its number in the log.
    pub fn event(&self, file: &LogFile, number: usize) -> Result<Value> {
        self.with_log(file, |log| Ok(clip::record(log.index.record(number)?, MAX_EVENT_FIELD_LENGTH)))
    }

    /// Lists the hosts and requests that the sandbox was refused.
    pub fn blocked(&self, file: &LogFile) -> Result<Value> {
        self.with_log(file, |Log { index, .. }| {
            let is_read = index.advance(Instant::now() + TIME_SLICE)?;
            Ok(json!({ "hosts": index.blocked.list, "unlisted": index.blocked.unlisted, "is_read": is_read }))
        })
    }

    /// Returns the rule that would allow the entry with this number in the list of blocked hosts.
    pub fn rule_for_blocked(&self, file: &LogFile, number: usize) -> Result<String> {
        let rule = self.with_log(file, |log| {
            // Another tab may have pushed this log out of memory since the page listed it, so it may have to be read again.
            while log.index.blocked.list.len() <= number {
                let is_read = log.index.advance(Instant::now() + TIME_SLICE)?;
                if is_read {
                    break;
                }
            }
            Ok(log.index.blocked.list.get(number).and_then(|blocked| blocked.rule.clone()))
        })?;
        rule.ok_or_else(|| Error::new("no rule would allow that").fix("see why in the timeline"))
    }

    /// Runs `work` on the log, which is opened if need be. Only that log is locked meanwhile.
    fn with_log<T>(&self, file: &LogFile, work: impl FnOnce(&mut Log) -> std::io::Result<T>) -> Result<T> {
        let log = {
            let mut logs = lock(&self.0);
            let open = || {
                let log = Log { index: Index::open(&file.path)?, filtered: Vec::new() };
                Ok((file.id.clone(), Arc::new(Mutex::new(log))))
            };
            let found = find_or_insert_recent(&mut logs, MAX_LOGS, |(id, _)| *id == file.id, open);
            let (_, log) = found.cannot_on("read", &file.path)?;
            log.clone()
        };
        work(&mut lock(&log)).cannot_on("read", &file.path)
    }
}

impl Log {
    fn window(&mut self, window: &Window, time_slice: Duration) -> std::io::Result<Value> {
        let Self { index, filtered } = self;
        let is_read = index.advance(Instant::now() + time_slice)?;
        let has_same_filter = |rows: &FilteredRows| rows.filter == window.filter;
        let make = || Ok(FilteredRows::new(window.filter.clone()));
        let matching = find_or_insert_recent(filtered, MAX_FILTERS, has_same_filter, make)?;
        let searched = matching.advance(index, Instant::now() + time_slice)?;

        let total = matching.len();
        let count = window.count.min(MAX_ROWS);
        let first = window.first.unwrap_or(total.saturating_sub(count)).min(total);
        let mut rows = Vec::new();
        for position in first..total.min(first + count) {
            let mut row = matching.row(index, position);
            row.record = clip::record(index.record(row.number)?, MAX_ROW_FIELD_LENGTH);
            rows.push(row);
        }
        Ok(json!({
            "rows": rows,
            "first": first,
            "total": total,
            "events": index.entries.len(),
            "damaged": index.damaged,
            "is_cut": index.is_full(),
            "is_complete": is_read && searched == index.entries.len(),
            "progress": index.progress() * searched as f64 / index.entries.len().max(1) as f64,
        }))
    }
}

/// Finds or makes an item, and moves it to the end of `recent`. Beyond `capacity`, the least recently used item is dropped.
fn find_or_insert_recent<T>(
    recent: &mut Vec<T>,
    capacity: usize,
    is_wanted: impl Fn(&T) -> bool,
    make: impl FnOnce() -> std::io::Result<T>,
) -> std::io::Result<&mut T> {
    let item = match recent.iter().position(is_wanted) {
        Some(position) => recent.remove(position),
        None => make()?,
    };
    recent.drain(..(recent.len() + 1).saturating_sub(capacity));
    let last = recent.len();
    recent.push(item);
    Ok(&mut recent[last])
}
