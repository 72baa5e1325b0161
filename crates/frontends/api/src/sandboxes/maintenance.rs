//! The server's periodic work, which no client asks for. A running sandbox's deadline is not part of it, since its
//! supervisor enforces that.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use gabion_base::Time;
use gabion_store::Store;

use crate::served::ServedSandbox;
use crate::server::Server;
use crate::server::index::marker;
use crate::{keys, templates};

const INTERVAL: Duration = Duration::from_secs(5);
/// How long after a request a sandbox is still sampled.
const IN_USE_FOR: Duration = Duration::from_secs(60);
const ROUNDS_PER_HOUR: u64 = 720;

/// Removes expired sandboxes and samples those that are in use, for as long as the server runs.
pub async fn maintain(server: Arc<Server>) {
    for round in 0.. {
        tokio::task::block_in_place(|| server.index.forget_gone());
        for entry in server.index.all() {
            let is_in_use = Time::now().since(entry.last_used()) < IN_USE_FOR;
            if entry.deadline() > Time::now() && !is_in_use {
                continue;
            }
            let Ok(guard) = entry.change_lock.try_lock() else { continue };
            let Some(served) = ServedSandbox::read_record(&server.store, &entry) else { continue };
            entry.set_deadline(served.service.deadline);
            if served.has_expired() {
                let _ = served.remove(&server, "expired").await;
            } else if is_in_use {
                drop(guard);
                let _ = tokio::time::timeout(Duration::from_millis(200), served.sample(false)).await;
            }
            tokio::task::yield_now().await;
        }
        if round % ROUNDS_PER_HOUR == 1 {
            tokio::task::block_in_place(|| clean_up(&server.store));
        }
        tokio::time::sleep(INTERVAL).await;
    }
}

/// Removes the markers of sandboxes whose logs are gone, and expired uploads.
fn clean_up(store: &Store) {
    for key in keys::all(store) {
        // The markers are listed before the logs, since a new sandbox gets its log before its marker.
        let markers = gabion_store::names_in(&keys::directory(store, &key, "sandboxes"));
        let logged: HashSet<String> = store.logs().into_iter().map(|log| log.name).collect();
        for id in markers.iter().filter(|id| !logged.contains(*id) && !store.has_sandbox(id)) {
            let _ = std::fs::remove_file(marker(store, &key.name, id));
        }
        templates::uploads::expire(store, &key);
    }
}
