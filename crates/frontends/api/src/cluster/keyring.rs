//! A node's copy of the keys, with their secrets and the records of their volumes. Routers bring it up to date.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use gabion_base::{Context, Result, Time, lock};
use gabion_http::{Failure, Outcome, observe};
use gabion_protocol::ids;
use gabion_protocol::key::Key;
use gabion_protocol::wire::{self, Offer, RouterRequest, SharedKey};
use gabion_store::Store;
use serde_json::json;

use super::Node;
use crate::server::Server;
use crate::{json_table, keys, sandboxes, secrets};

/// A key that is this new is kept even if a router does not offer it, since that router may not have heard of it
/// yet.
const NEW_FOR: Duration = Duration::from_secs(5);
const MAX_ATTEMPTS: usize = 16;
const REMOVAL_RETRY_DELAY: Duration = Duration::from_secs(3);
/// The file in a key's directory that says when the key was made. A later key of the same name must get nothing of
/// this one's.
const CREATED_FILE: &str = "created";

/// The keys by name, each with the time at which it was received.
type KeysByName = BTreeMap<String, (Arc<SharedKey>, Instant)>;
/// Changes to a key's files: the new content of each, or `None` to remove it.
pub type Changes = BTreeMap<String, Option<String>>;

#[derive(Default)]
pub struct Keyring {
    /// This is `None` until a router has been heard, because what is on the disk may have been revoked since.
    known: Mutex<Option<KeysByName>>,
    writing: tokio::sync::Mutex<()>,
    /// The names of the keys whose files are being deleted.
    removing: Mutex<BTreeSet<String>>,
}

/// Returns when the key was made whose files this node has under that name.
pub(super) fn creation_of(store: &Store, name: &str) -> Option<Time> {
    std::fs::read_to_string(store.key_path(name).join(CREATED_FILE)).ok()?.parse().ok().map(Time)
}

impl Keyring {
    pub fn digest(&self) -> Option<String> {
        let versions = |known: &KeysByName| {
            wire::digest_of_keys(known.iter().map(|(name, (key, _))| (name, key.version)))
        };
        lock(&self.known).as_ref().map(versions)
    }

    pub fn is_known(&self) -> bool {
        lock(&self.known).is_some()
    }

    pub fn get(&self, name: &str) -> Option<Arc<SharedKey>> {
        Some(lock(&self.known).as_ref()?.get(name)?.0.clone())
    }

    fn forget(&self, name: &str) {
        if let Some(known) = lock(&self.known).as_mut() {
            known.remove(name);
        }
    }

    /// Compares a router's offer with the keys that are here, and returns the names of those that the node needs. A
    /// key that is no longer offered stops working, but keeps what it owns.
    pub async fn compare_offer(
        &self,
        store: &Store,
        Offer { is_current, versions }: Offer,
    ) -> Result<Vec<String>> {
        let _guard = self.writing.lock().await;
        let is_first = !self.is_known();
        let is_old = |name: &String| {
            lock(&self.known)
                .iter()
                .flat_map(|known| known.get(name))
                .all(|(_, since)| since.elapsed() > NEW_FOR)
        };
        let mut names: Vec<String> = keys::all(store).into_iter().map(|key| key.name).collect();
        names.extend(lock(&self.known).iter().flat_map(KeysByName::keys).cloned());
        for name in names.iter().filter(|name| is_current && !versions.contains_key(*name) && is_old(name)) {
            self.forget(name);
            keys::forget(store, name)?;
        }
        let is_wanted = |(name, version): &(String, u64)| {
            self.get(name).map_or(is_current || is_first, |own| own.version < *version)
        };
        let wanted: Vec<String> = versions.into_iter().filter(is_wanted).map(|(name, _)| name).collect();
        if wanted.is_empty() {
            lock(&self.known).get_or_insert_default();
        }
        Ok(wanted)
    }

    /// Stores the keys that a router has sent, removes those that are gone, and has sandboxes read changed secrets
    /// again.
    pub async fn take(&self, server: &Arc<Server>, given: Vec<SharedKey>) -> Outcome<()> {
        let guard = self.writing.lock().await;
        let mut taken = KeysByName::new();
        let mut stale = Vec::new();
        for shared in given {
            let name = shared.key.name.clone();
            if !ids::is_id(&name) || self.get(&name).is_some_and(|own| own.version >= shared.version) {
                continue;
            }
            let earlier = creation_of(&server.store, &name);
            if shared.is_removed || earlier.is_some_and(|earlier| earlier != shared.key.created) {
                keys::forget(&server.store, &name)?;
                self.forget(&name);
                if lock(&self.removing).insert(name.clone()) {
                    let created = earlier.unwrap_or(shared.key.created);
                    tokio::spawn(remove_all_of(server.clone(), shared.key.clone(), created));
                }
            }
            if !shared.is_removed {
                // The earlier key of this name has to go first. The routers will offer this one again.
                if lock(&self.removing).contains(&name) {
                    continue;
                }
                let changed = tokio::task::block_in_place(|| write_files(&server.store, &shared))?;
                stale.push((shared.key.clone(), changed));
            }
            taken.insert(name, (Arc::new(shared), Instant::now()));
        }
        lock(&self.known).get_or_insert_default().extend(taken);
        drop(guard);
        // A sandbox that is busy must not hold up the router's other calls.
        let server = server.clone();
        let refreshed = tokio::spawn(async move {
            for (key, changed) in stale.iter().filter(|(_, changed)| !changed.is_empty()) {
                if let Err(failure) = secrets::refresh_users(&server, key, changed).await {
                    observe::warn("stale-secret", json!({ "key": key.name, "message": failure.message }));
                }
            }
        });
        let _ = tokio::time::timeout(Duration::from_secs(2), refreshed).await;
        Ok(())
    }
}

/// Makes a key's files on the disk match the shared ones, and returns the names of the secrets' files that changed.
fn write_files(store: &Store, SharedKey { key, files, .. }: &SharedKey) -> Result<Vec<String>> {
    let mut changed = Vec::new();
    if creation_of(store, &key.name).is_none() {
        json_table::set_file(&store.key_path(&key.name), CREATED_FILE, Some(&key.created.0.to_string()))?;
    }
    for (file, content) in files {
        let Some((directory, name)) = wire::location_of(file) else { continue };
        if !std::fs::read_to_string(keys::directory(store, key, directory).join(name))
            .is_ok_and(|stored| stored == *content)
        {
            json_table::set_file(&keys::directory(store, key, directory), name, Some(content))?;
            if directory == "secrets" {
                changed.push(name.to_owned());
            }
        }
    }
    for directory in ["secrets", "volumes"] {
        let names = gabion_store::names_in(&keys::directory(store, key, directory));
        for name in names.into_iter().filter(|name| !files.contains_key(&format!("{directory}.{name}"))) {
            // This fails for a volume's own directory, which only its deletion or its move removes.
            let is_removed = std::fs::remove_file(keys::directory(store, key, directory).join(&name)).is_ok();
            if is_removed && directory == "secrets" {
                changed.push(name);
            }
        }
    }
    keys::save(store, key)?;
    Ok(changed)
}

/// Removes all that the key of this name and time of creation had: first here, and then in the registry.
async fn remove_all_of(server: Arc<Server>, key: Key, created: Time) {
    let Some(node) = &server.node else { return };
    let warn_and_wait = async |failure: Failure| {
        observe::warn("key-not-removed", json!({ "key": key.name, "message": failure.message }));
        tokio::time::sleep(REMOVAL_RETRY_DELAY).await
    };
    while let Err(failure) = remove_here(&server, node, &key).await {
        warn_and_wait(failure).await;
    }
    lock(&node.keyring.removing).remove(&key.name);
    while let Err(failure) = node.library.remove_all_of(&key.name, created) {
        warn_and_wait(failure).await;
    }
}

async fn remove_here(server: &Server, node: &Node, key: &Key) -> Outcome<()> {
    let store = &server.store;
    let path = store.key_path(&key.name);
    for entry in server.index.of_key(key) {
        if let Some((_guard, served)) = sandboxes::ServedSandbox::lock_and_read(server, &entry).await {
            sandboxes::lifecycle::remove(server, &served, "killed").await?;
        }
    }
    node.library.drop_copies_of(server, &key.name).await;
    if path.exists() {
        tokio::task::block_in_place(|| store.discard(&path).cannot_on("remove", &path)?.delete())?;
    }
    Ok(())
}

impl Node {
    /// Changes a key's files on all nodes. `plan` is asked again whenever someone else has changed the key meanwhile.
    pub async fn amend<T>(
        &self,
        server: &Arc<Server>,
        key: &str,
        plan: impl Fn() -> Outcome<(Changes, T)>,
    ) -> Outcome<T> {
        for attempt in 0..MAX_ATTEMPTS {
            let version = self.keyring.get(key).ok_or_else(|| Failure::missing("key", key))?.version;
            let (files, outcome) = plan()?;
            if let Some(shared) =
                self.ask(&RouterRequest::Amend { key: key.to_owned(), version, files }).await?
            {
                self.keyring.take(server, vec![shared]).await?;
                return Ok(outcome);
            }
            tokio::time::sleep(Duration::from_millis(20) * attempt as u32).await;
        }
        Err(Failure::unavailable("too many calls are changing this key's secrets and volumes at once"))
    }
}
