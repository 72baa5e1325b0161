//! What a node remembers of the moves from it and to it, so that each happens only once.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use gabion_base::{Time, lock};
use gabion_http::{Failure, Outcome};
use gabion_store::{Service, Store};
use serde::{Deserialize, Serialize};

use crate::records::json_table::JsonTable;

/// How long to wait before a failed move is tried again.
const RETRY_DELAY: Duration = Duration::from_secs(30);
/// How long requests are redirected to a sandbox's new node. By then every router has heard from that node.
const FORWARDED_FOR: Duration = Duration::from_secs(60);
/// How long a source may stay down in the middle of a move, and still learn how that ended.
const REMEMBERED_FOR: Duration = Duration::from_secs(30 * 86_400);

/// One move of a sandbox. The source stores it while the move is in doubt, and sends it to the destination.
#[derive(Clone, Serialize, Deserialize)]
pub struct Move {
    /// The move's id, which is also the sandbox's tag in the registry.
    pub id: String,
    pub sandbox: String,
    pub to: String,
    pub service: Service,
    pub flags: Vec<(String, String)>,
}

pub struct Moves {
    /// By sandbox: the moves whose destination may have taken it. `departures` has the same on the disk.
    pub doubtful: Mutex<HashMap<String, Move>>,
    pub departures: JsonTable<Move>,
    /// The moves that this node has accepted, each with its id and the time.
    pub arrivals: JsonTable<(String, Time)>,
    /// For each sandbox that has moved away: the node that it went to, and when.
    pub gone: Mutex<HashMap<String, (String, Time)>>,
    /// When the latest move of each subject failed.
    failed: Mutex<HashMap<String, Time>>,
}

impl Moves {
    pub fn load(store: &Store) -> Self {
        let departures = JsonTable::<Move>::at(store.serve_path().join("cluster/departures"));
        Self {
            doubtful: Mutex::new(
                departures.all().into_iter().map(|one| (one.sandbox.clone(), one)).collect(),
            ),
            departures,
            arrivals: JsonTable::at(store.serve_path().join("cluster/arrivals")),
            gone: Mutex::default(),
            failed: Mutex::default(),
        }
    }

    /// Fails if the sandbox is moving, or has recently moved away.
    pub fn check_here(&self, id: &str) -> Outcome<()> {
        if lock(&self.doubtful).contains_key(id) {
            return Err(Failure::unavailable("the sandbox is moving to another node"));
        }
        let gone = lock(&self.gone).get(id).cloned();
        match gone {
            Some((to, when)) if Time::now().since(when) < FORWARDED_FOR => Err(Failure::elsewhere(&to)),
            _ => Ok(()),
        }
    }

    /// Whether a move of `subject` has failed recently. Each attempt ends a sandbox's processes, so one that keeps
    /// failing is tried less often.
    pub fn has_failed_recently(&self, subject: &str) -> bool {
        let mut failed = lock(&self.failed);
        failed.retain(|_, when| Time::now().since(*when) < RETRY_DELAY);
        failed.contains_key(subject)
    }

    pub fn note_failure(&self, subject: &str) {
        lock(&self.failed).insert(subject.to_owned(), Time::now());
    }

    pub fn doubtful(&self) -> Vec<Move> {
        lock(&self.doubtful).values().cloned().collect()
    }

    pub fn clean_up(&self) {
        lock(&self.gone).retain(|_, (_, when)| Time::now().since(*when) < FORWARDED_FOR);
        for (id, when) in self.arrivals.all() {
            if Time::now().since(when) > REMEMBERED_FOR {
                let _ = self.arrivals.remove(&id);
            }
        }
    }
}
