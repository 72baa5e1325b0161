//! Counts what a key owns, and removes a key with all of that.

use gabion_base::{Context, Result};
use gabion_engine::EXTENSIONS;
use gabion_engine::sandboxes;
use gabion_protocol::key::Key;
use gabion_store::Store;
use serde::Serialize;

use crate::records::template::Template;
use crate::{keys, secrets, volumes};

/// What a key owns.
#[derive(Serialize)]
pub struct Holdings {
    pub sandboxes: Vec<String>,
    pub templates: usize,
    pub volumes: usize,
    pub secrets: usize,
}

pub fn of(store: &Store, key: &Key) -> Holdings {
    let owned = sandboxes::all(store).0.into_iter();
    let owned = owned
        .filter(|stored| stored.service().is_some_and(|service| service.owner.as_ref() == Some(&key.name)));
    Holdings {
        sandboxes: owned.map(|stored| stored.sandbox.name).collect(),
        templates: Template::table(store, Some(&key.name)).all().len(),
        volumes: volumes::table(store, key).all().len(),
        secrets: secrets::table(store, key).all().len(),
    }
}

/// Removes the key, with all that it owns.
pub fn remove_key(store: &Store, key: &Key) -> Result<()> {
    keys::revoke(store, key)?;
    for name in of(store, key).sandboxes {
        sandboxes::remove(store, &name, true, |_| true)?;
    }
    let all = Template::table(store, Some(&key.name)).all();
    let sources: Vec<_> = all.iter().flat_map(|template| template.sources()).collect();
    gabion_engine::images::template::release(store, EXTENSIONS, &sources);
    let path = store.key_path(&key.name);
    if path.exists() {
        store.discard(&path).cannot_on("remove", &path)?.delete()?;
    }
    keys::table(store).remove(&key.name)
}
