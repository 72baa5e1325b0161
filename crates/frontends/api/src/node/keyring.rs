//! A node's copy of the keys, with their secrets and the records of their volumes. Routers bring it up to date.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use gabion_base::{Result, Time, lock};
use gabion_protocol::ids;
use gabion_protocol::key::Key;
use gabion_protocol::wire::{self, Offer, SharedKey};
use gabion_store::Store;

use crate::keys;
use crate::records::json_table;

/// A key that is this new is kept even if a router does not offer it, since that router may not have heard of it
/// yet.
const NEW_FOR: Duration = Duration::from_secs(5);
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

    /// Stores the keys that a router has sent, and returns each with the names of its secrets' files that changed. For
    /// a key that is gone it calls `start_removal` with the time at which that was made, and expects [`Self::note_removed`].
    pub async fn take(
        &self,
        store: &Store,
        given: Vec<SharedKey>,
        start_removal: impl Fn(Key, Time),
    ) -> Result<Vec<(Key, Vec<String>)>> {
        let _guard = self.writing.lock().await;
        let mut taken = KeysByName::new();
        let mut stale = Vec::new();
        for shared in given {
            let name = shared.key.name.clone();
            if !ids::is_id(&name) || self.get(&name).is_some_and(|own| own.version >= shared.version) {
                continue;
            }
            let earlier = creation_of(store, &name);
            if shared.is_removed || earlier.is_some_and(|earlier| earlier != shared.key.created) {
                keys::forget(store, &name)?;
                self.forget(&name);
                if lock(&self.removing).insert(name.clone()) {
                    let created = earlier.unwrap_or(shared.key.created);
                    start_removal(shared.key.clone(), created);
                }
            }
            if !shared.is_removed {
                // The earlier key of this name has to go first. The routers will offer this one again.
                if lock(&self.removing).contains(&name) {
                    continue;
                }
                let changed = tokio::task::block_in_place(|| write_files(store, &shared))?;
                stale.push((shared.key.clone(), changed));
            }
            taken.insert(name, (Arc::new(shared), Instant::now()));
        }
        lock(&self.known).get_or_insert_default().extend(taken);
        Ok(stale)
    }

    /// Records that this node has nothing left of the earlier key of this name, so that a new one can be taken.
    pub fn note_removed(&self, name: &str) {
        lock(&self.removing).remove(name);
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
