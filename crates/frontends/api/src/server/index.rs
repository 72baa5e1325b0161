//! The index of the server's sandboxes and their owners. It is in memory, and is rebuilt from the records at each
//! start.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use gabion_base::{Context, Time, lock};
use gabion_engine::sandboxes::StoredSandbox;
use gabion_http::{Failure, Outcome, observe};
use gabion_protocol::ids;
use gabion_protocol::key::Key;
use gabion_store::{Service, Store};
use serde_json::json;
use tokio::sync::{OwnedMutexGuard, Semaphore};

use super::feeds::Feeds;
use crate::node::Node;
use crate::records::json_table;
use crate::records::notes::SandboxNotes;

/// The limit on connections to the ports of one sandbox.
const MAX_CONNECTIONS: usize = 512;

/// The lock on a sandbox. While it is held, no other call changes the sandbox.
pub type SandboxGuard = OwnedMutexGuard<()>;

/// What a sandbox was using at one moment.
#[derive(Clone, Copy)]
pub struct Sample {
    pub time: Time,
    pub cpu: Duration,
    /// The share of all the sandbox's cores that it has used since the sample before.
    pub cpu_percent: f64,
    pub memory: u64,
    pub disk: u64,
}

/// A sandbox's latest samples, oldest first.
#[derive(Default)]
pub struct History(pub VecDeque<Sample>);

/// What the server keeps in memory about a sandbox.
pub struct IndexEntry {
    pub id: String,
    pub owner: String,
    pub created: Time,
    /// The digest that all retries share of the call that created the sandbox.
    pub attempt: Option<String>,
    /// A call holds this lock while it changes the sandbox.
    pub change_lock: Arc<tokio::sync::Mutex<()>>,
    pub feeds: Feeds,
    pub history: Mutex<History>,
    pub connections: Arc<Semaphore>,
    /// A copy of the record's deadline, so that maintenance need not read every record.
    deadline: AtomicI64,
    last_used: AtomicI64,
    has_advised: AtomicBool,
    is_starting: AtomicBool,
    has_volumes: AtomicBool,
}

impl IndexEntry {
    pub fn new(id: String, owner: String, created: Time, attempt: Option<String>) -> Arc<Self> {
        Arc::new(Self {
            id,
            owner,
            created,
            attempt,
            change_lock: Arc::default(),
            feeds: Feeds::default(),
            history: Mutex::default(),
            connections: Arc::new(Semaphore::new(MAX_CONNECTIONS)),
            deadline: AtomicI64::default(),
            last_used: AtomicI64::default(),
            has_advised: AtomicBool::default(),
            is_starting: AtomicBool::new(true),
            has_volumes: AtomicBool::default(),
        })
    }

    /// Writes the sandbox's [`marker`].
    pub fn write_marker(&self, store: &Store) -> gabion_base::Result<()> {
        let path = marker(store, &self.owner, &self.id);
        let create = || std::fs::File::create(&path).map(drop).cannot_on("write", &path);
        if create().is_ok() {
            return Ok(());
        }
        json_table::make_directory(path.parent().unwrap_or(&path))?;
        create()
    }

    /// Records that the sandbox has finished starting.
    pub fn note_start(&self, service: &Service) {
        self.has_volumes.store(!service.volumes.is_empty(), Ordering::Relaxed);
        self.is_starting.store(false, Ordering::Relaxed);
    }

    pub fn is_starting(&self) -> bool {
        self.is_starting.load(Ordering::Relaxed)
    }

    pub fn has_volumes(&self) -> bool {
        self.has_volumes.load(Ordering::Relaxed)
    }

    pub fn deadline(&self) -> Time {
        Time(self.deadline.load(Ordering::Relaxed))
    }

    pub fn set_deadline(&self, deadline: Time) {
        self.deadline.store(deadline.0, Ordering::Relaxed);
    }

    pub fn last_used(&self) -> Time {
        Time(self.last_used.load(Ordering::Relaxed))
    }

    pub fn note_use(&self) {
        self.last_used.store(Time::now().0, Ordering::Relaxed);
    }

    /// Whether the client has been told about a blocked connection.
    pub fn has_advised(&self) -> bool {
        self.has_advised.load(Ordering::Relaxed)
    }

    /// Returns a line that tells the client how a blocked connection could be allowed, and logs the same. It does
    /// so only once for each sandbox.
    pub fn take_advice(&self, blocked: &[gabion_engine::Blocked]) -> Option<String> {
        let (destination, remedy) =
            blocked.iter().find_map(|blocked| Some((&blocked.destination, blocked.remedy.as_ref()?)))?;
        let had_advised = self.has_advised.swap(true, Ordering::Relaxed);
        if had_advised {
            return None;
        }
        let message = format!(
            "{destination} was blocked; the operator can let new sandboxes through with: gabion serve {remedy}"
        );
        observe::warn("blocked", json!({ "sandbox": self.id, "key": self.owner, "message": message }));
        Some(format!("gabion: {}\n", gabion_base::text::escape(message)))
    }
}

/// Why a sandbox is added to the index, which decides what limits apply.
#[derive(Clone, Copy)]
pub enum Admission<'a> {
    /// A key creates it, which has so many sandboxes on a cluster's other nodes.
    New { key: &'a Key, sandboxes_elsewhere: usize },
    /// It comes from another node, where it was counted against its key's quota. One that follows its volumes is
    /// taken even by a full node, since it can run only where they are.
    Moved { follows_volumes: bool },
}

pub struct Index {
    entries: Mutex<HashMap<String, Arc<IndexEntry>>>,
    store: Store,
    /// The most sandboxes that the server holds.
    capacity: usize,
    node: Option<Arc<Node>>,
}

/// Returns the path of a sandbox's marker: an empty file that says whose it was, for as long as its log is kept.
pub fn marker(store: &Store, key: &str, id: &str) -> PathBuf {
    store.key_path(key).join("sandboxes").join(id)
}

impl Index {
    pub fn load(store: &Store, capacity: usize, node: Option<Arc<Node>>) -> Self {
        let entry = |name: String| {
            let stored = find_stored(store, &name)?;
            let service = stored.service()?;
            let notes: SandboxNotes = serde_json::from_str(&service.notes).ok()?;
            let created = notes.created.unwrap_or(stored.record.created);
            let entry = IndexEntry::new(name.clone(), service.owner.clone()?, created, notes.attempt);
            entry.note_start(service);
            Some((name, entry))
        };
        let entries = Mutex::new(store.sandbox_names().into_iter().filter_map(entry).collect());
        Self { entries, store: store.clone(), capacity, node }
    }

    pub fn len(&self) -> usize {
        lock(&self.entries).len()
    }

    pub fn get(&self, id: &str) -> Option<Arc<IndexEntry>> {
        lock(&self.entries).get(id).cloned()
    }

    pub fn all(&self) -> Vec<Arc<IndexEntry>> {
        lock(&self.entries).values().cloned().collect()
    }

    pub fn of_key(&self, key: &Key) -> Vec<Arc<IndexEntry>> {
        lock(&self.entries).values().filter(|entry| entry.owner == key.name).cloned().collect()
    }

    pub fn forget(&self, id: &str) {
        lock(&self.entries).remove(id);
    }

    /// Forgets the sandboxes that a deadline or the operator has removed.
    pub fn forget_gone(&self) {
        for entry in self.all() {
            if entry.change_lock.try_lock().is_ok() && !self.store.has_sandbox(&entry.id) {
                self.forget(&entry.id);
            }
        }
    }

    /// Counts the sandboxes of each key, without those that are still starting.
    pub fn counts(&self) -> BTreeMap<String, usize> {
        let all = lock(&self.entries);
        let mut counts = BTreeMap::<&String, usize>::new();
        for entry in all.values().filter(|entry| !entry.is_starting()) {
            *counts.entry(&entry.owner).or_default() += 1;
        }
        counts.into_iter().map(|(key, count)| (key.clone(), count)).collect()
    }

    /// Chooses an id for a sandbox that is yet to start, and counts it against the quotas. It is returned locked.
    pub fn reserve(
        &self,
        key: &Key,
        sandboxes_elsewhere: usize,
        attempt: Option<String>,
    ) -> Outcome<(SandboxGuard, Arc<IndexEntry>)> {
        let id = format!("s{}{}", self.node.as_ref().map_or("", |node| &node.tag), ids::random(12)?);
        self.insert(
            IndexEntry::new(id, key.name.clone(), Time::now(), attempt),
            Admission::New { key, sandboxes_elsewhere },
        )
    }

    /// Locks an entry and adds it, if the limits allow that.
    pub fn insert(
        &self,
        entry: Arc<IndexEntry>,
        admission: Admission<'_>,
    ) -> Outcome<(SandboxGuard, Arc<IndexEntry>)> {
        let guard = entry.change_lock.clone().try_lock_owned().cannot("lock a new sandbox")?;
        if self.try_insert(&entry, admission).is_err() {
            // Sandboxes that are gone may still be counted.
            self.forget_gone();
            self.try_insert(&entry, admission)?;
        }
        Ok((guard, entry))
    }

    fn try_insert(&self, entry: &Arc<IndexEntry>, admission: Admission<'_>) -> Outcome<()> {
        let is_exempt = matches!(admission, Admission::Moved { follows_volumes: true });
        let max = if is_exempt { usize::MAX } else { self.capacity };
        let mut all = lock(&self.entries);
        if let Some(node) = &self.node {
            node.check_open()?;
        }
        if let Admission::New { key, sandboxes_elsewhere } = admission
            && all.values().filter(|other| other.owner == key.name).count() + sandboxes_elsewhere
                >= key.quotas.sandboxes
        {
            return Err(Failure::over_quota("sandboxes", key.quotas.sandboxes, &key.name));
        }
        if all.len() >= max && self.node.is_some() {
            return Err(Failure::not_here(format!("the node holds its {max} sandboxes")));
        }
        if all.len() >= max {
            return Err(Failure::too_many(format!(
                "the server holds its {max} sandboxes; kill some, or the operator can raise that: gabion serve --max-sandboxes COUNT"
            )));
        }
        all.insert(entry.id.clone(), entry.clone());
        Ok(())
    }
}

/// Reads a sandbox's record. A damaged one is logged, and counts as missing.
pub fn find_stored(store: &Store, name: &str) -> Option<StoredSandbox> {
    match StoredSandbox::try_to_find(store, name) {
        Ok(found) => found,
        Err(error) => {
            observe::damaged(&error);
            None
        }
    }
}
