//! Stores the API keys. A key can have any number of tokens, of which only digests are stored.

use std::path::PathBuf;

use gabion_base::{Context, Error, Result, digest, text};
use gabion_protocol::ids::is_id;
use gabion_protocol::key::{Key, Quotas, new_token};
use gabion_store::Store;
use serde::{Deserialize, Serialize};

use crate::records::json_table::{self, JsonTable};

/// The name of the key that `gabion env` makes.
pub const DEFAULT: &str = "default";

/// The record of a token, which is stored under the token's digest.
#[derive(Serialize, Deserialize)]
struct TokenRecord {
    key: String,
    /// The digest of the key's salt when the token was made.
    salt: String,
}

pub(crate) fn table(store: &Store) -> JsonTable<Key> {
    JsonTable::at(store.serve_path().join("keys"))
}

fn tokens(store: &Store) -> JsonTable<TokenRecord> {
    JsonTable::at(store.serve_path().join("tokens"))
}

/// Takes the lock that a process holds while it changes a key.
fn lock_keys(store: &Store) -> Result<std::os::fd::OwnedFd> {
    let path = store.serve_path().join("keys");
    json_table::make_directory(&path)?;
    gabion_store::lock(&path, rustix::fs::FlockOperation::LockExclusive).cannot_on("lock", &path)
}

/// Returns all keys, oldest first.
pub fn all(store: &Store) -> Vec<Key> {
    let mut all = table(store).all();
    all.sort_by_key(|key| key.created);
    all
}

pub fn find(store: &Store, name: &str) -> Result<Key> {
    table(store).get(name)?.ok_or_else(|| {
        Error::new(format!("there is no key called {}", text::escape(name)))
            .fix("`gabion keys ls` lists them")
    })
}

/// Makes the key if it is new, and lets `adjust` change its quotas.
pub fn create(store: &Store, name: &str, adjust: impl FnOnce(&mut Quotas)) -> Result<Key> {
    if !is_id(name) || name.len() > 63 {
        return Err(Error::new(format!("`{}` is not a key name", text::escape(name)))
            .fix("use up to 63 letters, digits, hyphens and underscores"));
    }
    let _guard = lock_keys(store)?;
    let mut key = table(store).get(name)?.unwrap_or(Key::new(name)?);
    adjust(&mut key.quotas);
    table(store).put(name, &key)?;
    Ok(key)
}

/// Removes a key's record. What the key owns stays on the disk, but no call can reach it any more.
pub(crate) fn forget(store: &Store, name: &str) -> Result<()> {
    if table(store).get(name)?.is_some() {
        table(store).remove(name)?;
    }
    Ok(())
}

/// Returns the key that a token belongs to, unless the token is unknown or has been revoked.
pub(crate) fn of_token(store: &Store, token: &str) -> Result<Option<Key>> {
    let Some(token) = tokens(store).get(&digest(token.as_bytes()))? else { return Ok(None) };
    Ok(table(store).get(&token.key)?.filter(|key| key.salt_digest() == token.salt))
}

pub(crate) fn save(store: &Store, key: &Key) -> Result<()> {
    table(store).put(&key.name, key)
}

/// Makes and records a new token for a key.
pub fn issue_token(store: &Store, key: &Key) -> Result<String> {
    let token = new_token()?;
    let record = TokenRecord { key: key.name.clone(), salt: key.salt_digest() };
    tokens(store).put(&digest(token.as_bytes()), &record)?;
    Ok(token)
}

/// Returns the path of one of the key's directories, such as `secrets`.
pub(crate) fn directory(store: &Store, key: &Key, name: &str) -> PathBuf {
    store.key_path(&key.name).join(name)
}

/// Makes all of the key's tokens invalid. The key keeps what it owns, which a new token can reach.
pub fn revoke(store: &Store, key: &Key) -> Result<()> {
    let _guard = lock_keys(store)?;
    save(store, &find(store, &key.name)?.with_new_salt()?)?;
    let records = tokens(store);
    for file in gabion_store::names_in(&store.serve_path().join("tokens")) {
        let id = file.trim_end_matches(".json");
        if records.get(id).is_ok_and(|token| token.is_some_and(|token| token.key == key.name)) {
            records.remove(id)?;
        }
    }
    Ok(())
}
