//! The router's copy of the API keys. Each key is stored in a Kubernetes Secret, with
//! its tokens' digests, its own secrets and the records of its volumes.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use gabion_base::{Context, Error, Result, digest, lock};
use gabion_http::observe;
use gabion_protocol::key::Key;
use gabion_protocol::wire::{self, SharedKey};
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use serde_json::json;
use tokio::sync::watch;

/// The label that marks a key's Secret.
pub const LABEL: &str = "gabion/key";
/// The file in the Secret that has the key, as JSON.
pub const KEY_FILE: &str = "key";
/// The file in the Secret that has the digests of the key's tokens, one on each line.
pub const TOKENS_FILE: &str = "tokens";
/// The file in the Secret whose presence means that the key has been removed.
pub const REMOVED_FILE: &str = "removed";
/// How long after `keys create` a router may still not have heard of the token.
const WATCH_LAG: Duration = Duration::from_secs(1);

pub fn secret_name(key: &str) -> String {
    format!("gabion-key-{key}")
}

/// Whether a key may have this name, which becomes part of the names of a Secret and of a repository.
pub fn is_name(name: &str) -> bool {
    let is_word =
        |word: &str| !word.is_empty() && word.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9'));
    name.len() <= 63 && name.split('-').all(is_word)
}

pub fn file_text(secret: &Secret, file: &str) -> Option<String> {
    String::from_utf8(secret.data.as_ref()?.get(file)?.0.clone()).ok()
}

fn version_of(secret: &Secret) -> u64 {
    secret.resource_version().and_then(|version| version.parse().ok()).unwrap_or(0)
}

/// Parses a key's Secret into the form in which nodes get it, which has no tokens.
pub fn read(secret: &Secret) -> Result<SharedKey> {
    let action = format!("read the Secret {}", secret.name_any());
    let key: Key = serde_json::from_str(&file_text(secret, KEY_FILE).unwrap_or_default())
        // The parser's own message could quote the Secret.
        .map_err(|_| "it holds no key")
        .cannot(&action)?;
    if !is_name(&key.name) || secret_name(&key.name) != secret.name_any() {
        return Err(Error::cannot(&action, &"its key has another name"));
    }
    let names = secret.data.iter().flat_map(BTreeMap::keys).filter(|file| wire::is_writable_by_nodes(file));
    let files = names.filter_map(|file| Some((file.clone(), file_text(secret, file)?))).collect();
    Ok(SharedKey {
        key,
        version: version_of(secret),
        is_removed: file_text(secret, REMOVED_FILE).is_some(),
        files,
    })
}

struct KeyEntry {
    version: u64,
    /// It is `None` if the Secret is damaged.
    key: Option<Arc<SharedKey>>,
}

#[derive(Default)]
struct KeyTable {
    /// By the Secret's name.
    secrets: BTreeMap<String, KeyEntry>,
    /// For each token's digest, the name of the Secret that has it.
    tokens: HashMap<String, String>,
    /// A digest of all keys' names and versions. A node that reports the same one is up to date.
    digest: String,
}

#[derive(Default)]
pub struct Keys {
    table: Mutex<KeyTable>,
    /// Counts the changes.
    pub generation: watch::Sender<u64>,
}

impl KeyTable {
    /// Takes in the Secret, unless this version or a later one is known. Returns whether the table has changed.
    fn update(&mut self, secret: &Secret) -> bool {
        let name = secret.name_any();
        let version = version_of(secret);
        if self.secrets.get(&name).is_some_and(|entry| entry.version >= version) {
            return false;
        }
        let key = match read(secret) {
            Ok(key) => Some(Arc::new(key)),
            Err(error) => {
                observe::warn("damaged-key", json!({ "message": error.message }));
                None
            }
        };
        self.tokens.retain(|_, owner| *owner != name);
        let tokens = file_text(secret, TOKENS_FILE).unwrap_or_default();
        self.tokens.extend(tokens.lines().map(|token| (token.to_owned(), name.clone())));
        self.secrets.insert(name, KeyEntry { version, key });
        true
    }

    fn all(&self) -> impl Iterator<Item = &Arc<SharedKey>> {
        self.secrets.values().filter_map(|entry| entry.key.as_ref())
    }
}

impl Keys {
    /// Runs `work`, which returns whether it has changed the table, and announces any change.
    fn change(&self, work: impl FnOnce(&mut KeyTable) -> bool) {
        let mut table = lock(&self.table);
        let has_changed = work(&mut table);
        if has_changed || table.digest.is_empty() {
            table.digest = wire::digest_of_keys(table.all().map(|shared| (&shared.key.name, shared.version)));
            self.generation.send_modify(|count| *count += 1);
        }
    }

    /// Takes in a Secret that this router has just written, without waiting for the watch to bring it.
    pub fn update(&self, secret: &Secret) {
        self.change(|table| table.update(secret));
    }

    /// Brings the keys into line with the whole list of their Secrets.
    pub fn reconcile(&self, secrets: &BTreeMap<String, Secret>) {
        self.change(|table| {
            let before = table.secrets.len();
            table.secrets.retain(|name, _| secrets.contains_key(name));
            let mut has_changed = table.secrets.len() < before;
            for secret in secrets.values() {
                has_changed |= table.update(secret);
            }
            has_changed
        });
    }

    pub fn named(&self, name: &str) -> Option<Arc<SharedKey>> {
        lock(&self.table).secrets.get(&secret_name(name))?.key.clone()
    }

    /// Returns the key that has this token, unless the key has been removed.
    pub fn for_token(&self, token: &str) -> Option<Arc<SharedKey>> {
        let digest = digest(token.as_bytes());
        let table = lock(&self.table);
        let secret_name = table.tokens.get(&digest)?;
        table.secrets.get(secret_name)?.key.clone().filter(|key| !key.is_removed)
    }

    /// Like [`Self::for_token`], but it waits briefly for an unknown token, so that one that was printed a moment ago works too. It
    /// waits for the watch and does not ask the Kubernetes API, so that a stranger has no way to put load on that.
    pub async fn wait_for_token(&self, token: &str) -> Option<Arc<SharedKey>> {
        if let Some(key) = self.for_token(token) {
            return Some(key);
        }
        if !token.is_empty() {
            let mut changes = self.generation.subscribe();
            let arrival = async {
                while self.for_token(token).is_none() {
                    if changes.changed().await.is_err() {
                        break;
                    }
                }
            };
            let _ = tokio::time::timeout(WATCH_LAG, arrival).await;
        }
        self.for_token(token)
    }

    pub fn digest(&self) -> String {
        lock(&self.table).digest.clone()
    }

    pub fn versions(&self) -> BTreeMap<String, u64> {
        lock(&self.table).all().map(|shared| (shared.key.name.clone(), shared.version)).collect()
    }
}
