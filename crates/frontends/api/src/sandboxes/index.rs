//! The index of the server's sandboxes and their owners. It is in memory, and is rebuilt from the records at each
//! start.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};
use std::sync::{Arc, Mutex};

use gabion_base::{Context, Time, lock};
use gabion_engine::sandboxes::State;
use gabion_http::{Failure, Outcome};
use gabion_protocol::ids;
use gabion_protocol::key::Key;
use gabion_store::{Service, Store};
use tokio::sync::Semaphore;

use super::metrics::History;
use super::{SandboxGuard, SandboxNotes, ServedSandbox};
use crate::control::Call;
use crate::envd::Feeds;
use crate::json_table;
use crate::server::Server;

/// The limit on connections to the ports of one sandbox.
const MAX_CONNECTIONS: usize = 512;

/// What the server keeps in memory about a sandbox.
pub struct IndexEntry {
    pub id: String,
    pub owner: String,
    pub created: Time,
    /// The [`Call::attempt`] that created the sandbox.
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

    /// Records that the client has been told about a blocked connection, and returns whether it had been before.
    pub(super) fn mark_advised(&self) -> bool {
        self.has_advised.swap(true, Ordering::Relaxed)
    }
}

/// Why a sandbox is added to the index, which decides what limits apply.
#[derive(Clone, Copy)]
pub enum Admission<'a> {
    New(&'a Call),
    /// It comes from another node, where it was counted against its key's quota. One that follows its volumes is
    /// taken even by a full node, since it can run only where they are.
    Moved {
        follows_volumes: bool,
    },
}

pub struct StateCounts {
    pub running: usize,
    pub paused: usize,
}

pub struct Index(Mutex<HashMap<String, Arc<IndexEntry>>>);

/// Returns the path of a sandbox's marker: an empty file that says whose it was, for as long as its log is kept.
pub fn marker(store: &Store, key: &str, id: &str) -> PathBuf {
    store.key_path(key).join("sandboxes").join(id)
}

impl Index {
    pub fn load(store: &Store) -> Self {
        let entry = |name: String| {
            let stored = super::find(store, &name)?;
            let service = stored.service()?;
            let notes: SandboxNotes = serde_json::from_str(&service.notes).ok()?;
            let created = notes.created.unwrap_or(stored.record.created);
            let entry = IndexEntry::new(name.clone(), service.owner.clone()?, created, notes.attempt);
            entry.note_start(service);
            Some((name, entry))
        };
        Self(Mutex::new(store.sandbox_names().into_iter().filter_map(entry).collect()))
    }

    pub fn len(&self) -> usize {
        lock(&self.0).len()
    }

    pub fn get(&self, id: &str) -> Option<Arc<IndexEntry>> {
        lock(&self.0).get(id).cloned()
    }

    pub fn all(&self) -> Vec<Arc<IndexEntry>> {
        lock(&self.0).values().cloned().collect()
    }

    pub fn of_key(&self, key: &Key) -> Vec<Arc<IndexEntry>> {
        lock(&self.0).values().filter(|entry| entry.owner == key.name).cloned().collect()
    }

    pub fn forget(&self, id: &str) {
        lock(&self.0).remove(id);
    }

    /// Forgets the sandboxes that a deadline or the operator has removed.
    pub fn forget_gone(&self, store: &Store) {
        for entry in self.all() {
            if entry.change_lock.try_lock().is_ok() && !store.has_sandbox(&entry.id) {
                self.forget(&entry.id);
            }
        }
    }

    pub fn count_states(&self, store: &Store) -> StateCounts {
        let states: Vec<State> = self
            .all()
            .iter()
            .filter_map(|entry| Some(ServedSandbox::read_unexpired(store, entry)?.state))
            .collect();
        let running = states.iter().filter(|state| **state == State::Running).count();
        StateCounts { running, paused: states.len() - running }
    }

    /// Counts the sandboxes of each key, without those that are still starting.
    pub fn counts(&self) -> BTreeMap<String, usize> {
        let all = lock(&self.0);
        let mut counts = BTreeMap::<&String, usize>::new();
        for entry in all.values().filter(|entry| !entry.is_starting()) {
            *counts.entry(&entry.owner).or_default() += 1;
        }
        counts.into_iter().map(|(key, count)| (key.clone(), count)).collect()
    }

    /// Chooses an id for a sandbox that is yet to start, and counts it against the quotas. It is returned locked.
    pub fn reserve(&self, call: &Call, attempt: Option<String>) -> Outcome<(SandboxGuard, Arc<IndexEntry>)> {
        let id = format!("s{}{}", call.server.node.as_ref().map_or("", |node| &node.tag), ids::random(12)?);
        self.insert(
            &call.server,
            IndexEntry::new(id, call.key.name.clone(), Time::now(), attempt),
            Admission::New(call),
        )
    }

    /// Locks an entry and adds it, if the limits allow that.
    pub fn insert(
        &self,
        server: &Server,
        entry: Arc<IndexEntry>,
        admission: Admission<'_>,
    ) -> Outcome<(SandboxGuard, Arc<IndexEntry>)> {
        let guard = entry.change_lock.clone().try_lock_owned().cannot("lock a new sandbox")?;
        if self.try_insert(server, &entry, admission).is_err() {
            // Sandboxes that are gone may still be counted.
            self.forget_gone(&server.store);
            self.try_insert(server, &entry, admission)?;
        }
        Ok((guard, entry))
    }

    fn try_insert(&self, server: &Server, entry: &Arc<IndexEntry>, admission: Admission<'_>) -> Outcome<()> {
        let is_exempt = matches!(admission, Admission::Moved { follows_volumes: true });
        let max = if is_exempt { usize::MAX } else { server.options.max_sandboxes };
        let mut all = lock(&self.0);
        if let Some(node) = &server.node {
            node.check_open()?;
        }
        if let Admission::New(Call { key, sandboxes_elsewhere, .. }) = admission
            && all.values().filter(|other| other.owner == key.name).count() + sandboxes_elsewhere
                >= key.quotas.sandboxes
        {
            return Err(Failure::over_quota("sandboxes", key.quotas.sandboxes, &key.name));
        }
        if all.len() >= max && server.node.is_some() {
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
