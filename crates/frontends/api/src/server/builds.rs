//! Keeps track of the builds that are under way, and of how often each template has been used.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use gabion_base::{Time, lock};
use gabion_http::{Failure, Outcome};
use gabion_protocol::key::Key;
use tokio::sync::Notify;

const MAX_BUILDS: usize = 8;
const MAX_BUILDS_PER_KEY: usize = 4;

/// How many sandboxes were created from a template, and when the last one was. It is also sent to routers.
type Spawns = (u64, Option<Time>);

/// The builds that are under way, and how often each template has been used.
pub struct Builds {
    /// When the server started.
    pub since: Time,
    /// By the build's id: the name of its key, and the signal that cancels it.
    under_way: Mutex<HashMap<String, (String, Arc<Notify>)>>,
    /// The counts since the server started, by key and template.
    spawns: Mutex<HashMap<(String, String), Spawns>>,
}

impl Default for Builds {
    fn default() -> Self {
        Self { since: Time::now(), under_way: Mutex::default(), spawns: Mutex::default() }
    }
}

impl Builds {
    pub fn under_way(&self) -> usize {
        lock(&self.under_way).len()
    }

    /// Fails if the key or the server has too many builds under way. The caller holds the lock on the records.
    pub fn check_room_for(&self, key: &Key) -> Outcome<()> {
        let all = lock(&self.under_way);
        let own = all.values().filter(|(owner, _)| *owner == key.name).count();
        if own >= MAX_BUILDS_PER_KEY || all.len() >= MAX_BUILDS {
            return Err(Failure::too_many(format!(
                "a key has at most {MAX_BUILDS_PER_KEY} builds under way, and the server {MAX_BUILDS}"
            )));
        }
        Ok(())
    }

    /// Records that a key's build is under way, with the signal that cancels it.
    pub fn note_started(&self, build: &str, key: &Key, cancelled: Arc<Notify>) {
        lock(&self.under_way).insert(build.to_owned(), (key.name.clone(), cancelled));
    }

    pub fn is_under_way(&self, build: &str) -> bool {
        lock(&self.under_way).contains_key(build)
    }

    pub fn cancel(&self, build: &str) {
        if let Some((_, cancelled)) = lock(&self.under_way).get(build) {
            cancelled.notify_one();
        }
    }

    pub fn note_finished(&self, build: &str) {
        lock(&self.under_way).remove(build);
    }

    pub fn note_spawn(&self, key: &Key, template: &str) {
        let mut all = lock(&self.spawns);
        let spawns = all.entry((key.name.clone(), template.to_owned())).or_default();
        *spawns = (spawns.0 + 1, Some(Time::now()));
    }

    /// Returns a key's counts, by template.
    pub fn spawns_of(&self, key: &Key) -> HashMap<String, Spawns> {
        let all = lock(&self.spawns);
        all.iter()
            .filter(|((owner, _), _)| *owner == key.name)
            .map(|((_, id), spawns)| (id.clone(), *spawns))
            .collect()
    }

    pub fn spawns(&self, key: &Key, template: &str) -> (u64, Option<Time>) {
        lock(&self.spawns).get(&(key.name.clone(), template.to_owned())).copied().unwrap_or_default()
    }
}
