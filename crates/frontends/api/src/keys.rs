//! API keys. A key is a name that owns sandboxes, templates, volumes and secrets. It can have any number of tokens,
//! of which only digests are stored.

use std::path::PathBuf;

use gabion_base::{Context, Error, Result, Time, digest, hex, text};
use gabion_engine::sandboxes;
use gabion_store::Store;
use ring::hmac;
use serde::{Deserialize, Serialize};

use crate::json_table::{JsonTable, is_id, random};
use crate::{secrets, templates, volumes};

/// The name of the key that `gabion env` makes.
pub const DEFAULT: &str = "default";

#[derive(Clone, Serialize, Deserialize)]
pub struct Key {
    pub name: String,
    pub created: Time,
    pub quotas: Quotas,
    /// The tokens of the key's sandboxes and volumes are derived from the salt, so a new salt revokes them all.
    salt: String,
}

/// How many things of each kind a key may own.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Quotas {
    pub sandboxes: usize,
    /// This counts the builds and snapshots from which a sandbox can still be started.
    pub templates: usize,
    pub volumes: usize,
    pub secrets: usize,
}

/// The record of a token, which is stored under the token's digest.
#[derive(Serialize, Deserialize)]
struct TokenRecord {
    key: String,
    /// The digest of the key's salt when the token was made.
    salt: String,
}

/// What a key owns.
#[derive(Serialize)]
pub struct Holdings {
    pub sandboxes: Vec<String>,
    pub templates: usize,
    pub volumes: usize,
    pub secrets: usize,
}

impl Default for Quotas {
    fn default() -> Self {
        Self { sandboxes: 1024, templates: 256, volumes: 64, secrets: 256 }
    }
}

fn keys(store: &Store) -> JsonTable<Key> {
    JsonTable::at(store.serve_path().join("keys"))
}

fn tokens(store: &Store) -> JsonTable<TokenRecord> {
    JsonTable::at(store.serve_path().join("tokens"))
}

/// Takes the lock that a process holds while it changes a key.
fn lock_keys(store: &Store) -> Result<std::os::fd::OwnedFd> {
    let path = store.serve_path().join("keys");
    crate::json_table::make_directory(&path)?;
    gabion_store::lock(&path, rustix::fs::FlockOperation::LockExclusive).cannot_on("lock", &path)
}

/// Returns all keys, oldest first.
pub fn all(store: &Store) -> Vec<Key> {
    let mut all = keys(store).all();
    all.sort_by_key(|key| key.created);
    all
}

pub fn find(store: &Store, name: &str) -> Result<Key> {
    keys(store).get(name)?.ok_or_else(|| {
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
    let mut key = keys(store).get(name)?.unwrap_or(Key::new(name)?);
    adjust(&mut key.quotas);
    keys(store).put(name, &key)?;
    Ok(key)
}

/// Removes a key's record. What the key owns stays on the disk, but no call can reach it any more.
pub(crate) fn forget(store: &Store, name: &str) -> Result<()> {
    if keys(store).get(name)?.is_some() {
        keys(store).remove(name)?;
    }
    Ok(())
}

/// Returns a random token in E2B's format, which belongs to no key yet.
pub fn new_token() -> Result<String> {
    Ok(format!("e2b_{}", random(20)?))
}

/// Returns the key that a token belongs to, unless the token is unknown or has been revoked.
pub(crate) fn of_token(store: &Store, token: &str) -> Result<Option<Key>> {
    let Some(token) = tokens(store).get(&digest(token.as_bytes()))? else { return Ok(None) };
    Ok(keys(store).get(&token.key)?.filter(|key| digest(key.salt.as_bytes()) == token.salt))
}

/// Compares two tokens by their digests, so that the time taken says nothing about where they differ.
pub(crate) fn tokens_match(given: &str, expected: &str) -> bool {
    digest(given.as_bytes()) == digest(expected.as_bytes())
}

impl Key {
    pub fn new(name: &str) -> Result<Self> {
        Ok(Self { name: name.to_owned(), created: Time::now(), quotas: Quotas::default(), salt: random(32)? })
    }

    /// Returns the key with a new salt, with which none of its earlier tokens works.
    pub fn with_new_salt(self) -> Result<Self> {
        Ok(Self { salt: random(32)?, ..self })
    }

    pub(crate) fn save(&self, store: &Store) -> Result<()> {
        keys(store).put(&self.name, self)
    }

    /// Makes and records a new token for this key.
    pub fn new_token(&self, store: &Store) -> Result<String> {
        let token = new_token()?;
        let record = TokenRecord { key: self.name.clone(), salt: digest(self.salt.as_bytes()) };
        tokens(store).put(&digest(token.as_bytes()), &record)?;
        Ok(token)
    }

    /// Derives the token that gives one kind of access (`purpose`) to one of the key's things (`id`).
    pub(crate) fn derive_token(&self, purpose: &str, id: &str) -> String {
        let key = hmac::Key::new(hmac::HMAC_SHA256, self.salt.as_bytes());
        hex(hmac::sign(&key, format!("{purpose} {id}").as_bytes()).as_ref())
    }

    /// Returns the path of one of the key's directories, such as `secrets`.
    pub(crate) fn path(&self, store: &Store, directory: &str) -> PathBuf {
        store.key_path(&self.name).join(directory)
    }

    /// Makes all of the key's tokens invalid. The key keeps what it owns, which a new token can reach.
    pub fn revoke(&self, store: &Store) -> Result<()> {
        let _guard = lock_keys(store)?;
        find(store, &self.name)?.with_new_salt()?.save(store)?;
        let table = tokens(store);
        for file in gabion_store::names_in(&store.serve_path().join("tokens")) {
            let id = file.trim_end_matches(".json");
            if table.get(id).is_ok_and(|token| token.is_some_and(|token| token.key == self.name)) {
                table.remove(id)?;
            }
        }
        Ok(())
    }

    pub fn holdings(&self, store: &Store) -> Holdings {
        let owned = sandboxes::all(store).0.into_iter();
        let owned = owned.filter(|stored| {
            stored.service().is_some_and(|service| service.owner.as_ref() == Some(&self.name))
        });
        Holdings {
            sandboxes: owned.map(|stored| stored.sandbox.name).collect(),
            templates: templates::table(store, Some(&self.name)).all().len(),
            volumes: volumes::table(store, self).all().len(),
            secrets: secrets::table(store, self).all().len(),
        }
    }

    /// Removes the key, with all that it owns.
    pub fn remove(&self, store: &Store) -> Result<()> {
        self.revoke(store)?;
        for name in self.holdings(store).sandboxes {
            sandboxes::remove(store, &name, true, |_| true)?;
        }
        let all = templates::table(store, Some(&self.name)).all();
        let sources: Vec<_> = all.iter().flat_map(|template| template.sources()).collect();
        gabion_engine::images::template::release(store, &sources);
        let path = store.key_path(&self.name);
        if path.exists() {
            store.discard(&path).cannot_on("remove", &path)?.delete()?;
        }
        keys(store).remove(&self.name)
    }
}
