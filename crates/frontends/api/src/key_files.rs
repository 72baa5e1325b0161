//! Changes the files of a key's secrets and volumes, in a cluster on every node, and puts the changes into effect.

use std::sync::Arc;
use std::time::Duration;

use gabion_base::{Context, Time};
use gabion_http::{Failure, Outcome, observe};
use gabion_protocol::key::Key;
use gabion_protocol::wire::{self, RouterRequest, SharedKey};
use gabion_store::HeaderPart;
use serde_json::json;

use crate::call::Call;
use crate::keys;
use crate::node::Node;
use crate::node::keyring::Changes;
use crate::records::json_table;
use crate::served::ServedSandbox;
use crate::server::Server;

const MAX_ATTEMPTS: usize = 16;
const REMOVAL_RETRY_DELAY: Duration = Duration::from_secs(3);

/// Changes the files of the key's secrets and volumes. `plan` looks at the current files, and returns the
/// changes and a value for the caller. In a cluster it may be called several times.
pub async fn change<T>(call: &Call, plan: impl Fn() -> Outcome<(Changes, T)>) -> Outcome<T> {
    if let Some(node) = &call.server.node {
        return amend(&call.server, node, &call.key.name, plan).await;
    }
    call.with_records(|| {
        let (changes, outcome) = plan()?;
        for (file, content) in &changes {
            if let Some((directory, name)) = wire::location_of(file) {
                json_table::set_file(
                    &keys::directory(&call.server.store, &call.key, directory),
                    name,
                    content.as_deref(),
                )?;
            }
        }
        Ok(outcome)
    })
}

/// Changes a key's files on all nodes. `plan` is asked again whenever someone else has changed the key meanwhile.
pub async fn amend<T>(
    server: &Arc<Server>,
    node: &Node,
    key: &str,
    plan: impl Fn() -> Outcome<(Changes, T)>,
) -> Outcome<T> {
    for attempt in 0..MAX_ATTEMPTS {
        let version = node.keyring.get(key).ok_or_else(|| Failure::missing("key", key))?.version;
        let (files, outcome) = plan()?;
        if let Some(shared) = node.ask(&RouterRequest::Amend { key: key.to_owned(), version, files }).await? {
            take_keys(server, node, vec![shared]).await?;
            return Ok(outcome);
        }
        tokio::time::sleep(Duration::from_millis(20) * attempt as u32).await;
    }
    Err(Failure::unavailable("too many calls are changing this key's secrets and volumes at once"))
}

/// Stores the keys that a router has sent, removes those that are gone, and has sandboxes read changed secrets again.
pub async fn take_keys(server: &Arc<Server>, node: &Node, given: Vec<SharedKey>) -> Outcome<()> {
    let start_removal = |key, created| {
        tokio::spawn(remove_all_of(server.clone(), key, created));
    };
    let stale = node.keyring.take(&server.store, given, start_removal).await?;
    // A sandbox that is busy must not hold up the router's other calls.
    let server = server.clone();
    let refreshed = tokio::spawn(async move {
        for (key, changed) in stale.iter().filter(|(_, changed)| !changed.is_empty()) {
            if let Err(failure) = refresh_users(&server, key, changed).await {
                observe::warn("stale-secret", json!({ "key": key.name, "message": failure.message }));
            }
        }
    });
    let _ = tokio::time::timeout(Duration::from_secs(2), refreshed).await;
    Ok(())
}

/// Makes each sandbox that uses one of these secrets read it again. It tries them all, and returns the first
/// failure.
pub async fn refresh_users(server: &Server, key: &Key, ids: &[String]) -> Outcome<()> {
    let uses_secret = |served: &ServedSandbox| {
        let mut parts = served.service.headers.iter().flat_map(|header| &header.value);
        parts.any(|part| matches!(part, HeaderPart::Secret { id, .. } if ids.contains(id)))
    };
    let mut outcome = Ok(());
    for entry in server.index.of_key(key) {
        if let Some((_guard, served)) = ServedSandbox::lock_and_read(server, &entry).await
            && uses_secret(&served)
        {
            outcome = outcome.and(served.save(server).await);
        }
    }
    outcome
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
    node.keyring.note_removed(&key.name);
    while let Err(failure) = node.library.remove_all_of(&key.name, created) {
        warn_and_wait(failure).await;
    }
}

async fn remove_here(server: &Server, node: &Node, key: &Key) -> Outcome<()> {
    let store = &server.store;
    let path = store.key_path(&key.name);
    for entry in server.index.of_key(key) {
        if let Some((_guard, served)) = ServedSandbox::lock_and_read(server, &entry).await {
            served.remove(server, "killed").await?;
        }
    }
    node.library.drop_copies_of(&key.name).await;
    if path.exists() {
        tokio::task::block_in_place(|| store.discard(&path).cannot_on("remove", &path)?.delete())?;
    }
    Ok(())
}
