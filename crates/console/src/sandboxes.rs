//! Which sandboxes there are or were, and what they use.

use std::collections::HashSet;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use gabion_base::{Error, Result, Time};
use gabion_store::{LogFile, Store};
use serde_json::{Value, json};

use crate::{lock, program};

const MOST_GONE: usize = 50;
const SHORTEST_REST: Duration = Duration::from_secs(1);
const LONGEST_REST: Duration = Duration::from_secs(60);

/// `ls` and `stats` walk all that sandboxes have written, so tabs share their reports.
#[derive(Default)]
pub struct Reports {
    listing: Shared,
    usage: Shared,
}

/// A report, and until when it is good.
#[derive(Default)]
struct Shared(Mutex<Option<(Value, Instant)>>);

impl Shared {
    fn get(&self, arguments: &[&str]) -> Result<Value> {
        let mut latest = lock(&self.0);
        if let Some((report, _)) = latest.as_ref().filter(|(_, until)| Instant::now() < *until) {
            return Ok(report.clone());
        }
        let began = Instant::now();
        let report = program::report(arguments)?;
        // However large the sandboxes are, watching them takes a quarter of a core at most.
        let rest = (began.elapsed() * 3).clamp(SHORTEST_REST, LONGEST_REST);
        *latest = Some((report.clone(), Instant::now() + rest));
        Ok(report)
    }
}

impl Reports {
    /// Those of `ls`, and then the latest of which only the log is left.
    pub fn sandboxes(&self, store: &Store) -> Result<Value> {
        let listing = self.listing.get(&["ls", "--all", "--json"])?;
        let listed = listing.as_array().map_or(&[][..], Vec::as_slice);
        let ids: HashSet<&str> = listed.iter().filter_map(|sandbox| sandbox["id"].as_str()).collect();
        let is_gone = |log: &LogFile| !ids.contains(log.id.as_str()) && current_name(store, log).is_err();
        let gone = store.logs().into_iter().filter(is_gone).take(MOST_GONE).map(|log| {
            json!({ "name": log.name, "id": log.id, "state": "removed", "ended": Time::now().minus(log.age()) })
        });
        Ok(listed.iter().cloned().chain(gone).collect())
    }

    pub fn usage(&self) -> Result<Value> {
        self.usage.get(&["stats", "--json"])
    }

    pub fn forget(&self) {
        *lock(&self.listing.0) = None;
    }
}

pub fn find(store: &Store, id: &str) -> Result<LogFile> {
    let found = store.logs().into_iter().find(|log| log.id == id);
    found.ok_or_else(|| Error::new("that sandbox has no log any more").fix("choose another"))
}

/// The name that commands know it by. It cannot be taken for a flag.
pub fn current_name<'a>(store: &Store, log: &'a LogFile) -> Result<&'a str> {
    let record = store.sandbox_if_there(&log.name).and_then(|sandbox| sandbox.record().ok().flatten());
    match record {
        Some(record) if record.id == log.id => Ok(&log.name),
        _ => Err(Error::new(format!("{} has been removed", log.name)).fix("only its log is left to read")),
    }
}
