//! API keys, each in a Secret with its tokens' digests, its own secrets and the records of its volumes.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use gabion_api::cluster::wire::{self, SharedKey};
use gabion_api::{lock, observe};
use gabion_base::{Context, Error, Result, digest};
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use serde_json::json;
use tokio::sync::watch;

pub const LABEL: &str = "gabion/key";
pub const KEY: &str = "key";
/// A digest a line.
pub const TOKENS: &str = "tokens";
pub const REMOVED: &str = "removed";
/// How long after `keys create` a router may still not have heard of the token.
const WATCH_LAG: Duration = Duration::from_secs(1);

pub fn secret_name(key: &str) -> String {
    format!("gabion-key-{key}")
}

/// It is part of the names of a Secret and of a repository.
pub fn is_name(name: &str) -> bool {
    let is_word =
        |word: &str| !word.is_empty() && word.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9'));
    name.len() <= 63 && name.split('-').all(is_word)
}

pub fn text_of(secret: &Secret, file: &str) -> Option<String> {
    String::from_utf8(secret.data.as_ref()?.get(file)?.0.clone()).ok()
}

fn version_of(secret: &Secret) -> u64 {
    secret.resource_version().and_then(|version| version.parse().ok()).unwrap_or(0)
}

pub fn read(secret: &Secret) -> Result<SharedKey> {
    let action = format!("read the Secret {}", secret.name_any());
    let key: gabion_api::keys::Key = serde_json::from_str(&text_of(secret, KEY).unwrap_or_default())
        // The parser's own words could quote it.
        .map_err(|_| "it holds no key")
        .cannot(&action)?;
    if !is_name(&key.name) || secret_name(&key.name) != secret.name_any() {
        return Err(Error::cannot(&action, &"its key has another name"));
    }
    let names = secret.data.iter().flat_map(BTreeMap::keys).filter(|file| wire::is_of_nodes(file));
    let files = names.filter_map(|file| Some((file.clone(), text_of(secret, file)?))).collect();
    Ok(SharedKey { key, version: version_of(secret), is_removed: text_of(secret, REMOVED).is_some(), files })
}

#[derive(Default)]
struct Known {
    /// By the Secret's name. One that is damaged has only its version.
    secrets: BTreeMap<String, (u64, Option<Arc<SharedKey>>)>,
    /// By digest, the Secret that has it.
    tokens: HashMap<String, String>,
    digest: String,
}

#[derive(Default)]
pub struct Keys {
    known: Mutex<Known>,
    /// Counts the changes.
    pub generation: watch::Sender<u64>,
}

impl Known {
    fn take(&mut self, secret: &Secret) -> bool {
        let (name, version) = (secret.name_any(), version_of(secret));
        if self.secrets.get(&name).is_some_and(|(own, _)| *own >= version) {
            return false;
        }
        let key = read(secret)
            .inspect_err(|error| observe::warn("damaged-key", json!({ "message": error.message })));
        self.tokens.retain(|_, owner| *owner != name);
        let tokens = text_of(secret, TOKENS).unwrap_or_default();
        self.tokens.extend(tokens.lines().map(|token| (token.to_owned(), name.clone())));
        self.secrets.insert(name, (version, key.ok().map(Arc::new)));
        true
    }

    fn all(&self) -> impl Iterator<Item = &Arc<SharedKey>> {
        self.secrets.values().filter_map(|(_, key)| key.as_ref())
    }
}

impl Keys {
    fn change(&self, work: impl FnOnce(&mut Known) -> bool) {
        let mut known = lock(&self.known);
        if work(&mut known) || known.digest.is_empty() {
            known.digest = wire::digest_of_keys(known.all().map(|shared| (&shared.key.name, shared.version)));
            self.generation.send_modify(|count| *count += 1);
        }
    }

    /// For one that this router has just written.
    pub fn take(&self, secret: &Secret) {
        self.change(|known| known.take(secret));
    }

    pub fn reconcile(&self, secrets: &BTreeMap<String, Secret>) {
        self.change(|known| {
            let before = known.secrets.len();
            known.secrets.retain(|name, _| secrets.contains_key(name));
            let has_lost = known.secrets.len() < before;
            secrets.values().fold(has_lost, |has_changed, secret| known.take(secret) | has_changed)
        });
    }

    pub fn named(&self, name: &str) -> Option<Arc<SharedKey>> {
        lock(&self.known).secrets.get(&secret_name(name))?.1.clone()
    }

    pub fn of_token(&self, token: &str) -> Option<Arc<SharedKey>> {
        let (digest, known) = (digest(token.as_bytes()), lock(&self.known));
        known.secrets.get(known.tokens.get(&digest)?)?.1.clone().filter(|key| !key.is_removed)
    }

    /// As `of_token`, but a token that was printed a moment ago works too. Waiting for the watch, unlike asking
    /// the API, gives a stranger no way to load it.
    pub async fn of_fresh_token(&self, token: &str) -> Option<Arc<SharedKey>> {
        if let found @ Some(_) = self.of_token(token) {
            return found;
        }
        if !token.is_empty() {
            let mut changes = self.generation.subscribe();
            let arrival =
                async { while self.of_token(token).is_none() && changes.changed().await.is_ok() {} };
            let _ = tokio::time::timeout(WATCH_LAG, arrival).await;
        }
        self.of_token(token)
    }

    pub fn digest(&self) -> String {
        lock(&self.known).digest.clone()
    }

    pub fn versions(&self) -> BTreeMap<String, u64> {
        lock(&self.known).all().map(|shared| (shared.key.name.clone(), shared.version)).collect()
    }
}
