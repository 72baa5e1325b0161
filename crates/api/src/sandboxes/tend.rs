//! What is done with no client asking. A running sandbox's deadline is not here: its supervisor keeps that.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use gabion_base::Time;
use gabion_store::Store;

use super::{Served, lifecycle};
use crate::server::Server;
use crate::{keys, templates};

const ROUND: Duration = Duration::from_secs(5);
/// How long after a request a sandbox is still sampled.
const IN_USE: Duration = Duration::from_secs(60);
const ROUNDS_AN_HOUR: u64 = 720;

pub async fn tend(server: Arc<Server>) {
    for round in 0.. {
        tokio::task::block_in_place(|| server.index.forget_gone(&server.store));
        for entry in server.index.all() {
            let is_in_use = Time::now().since(entry.last_used()) < IN_USE;
            if entry.deadline() > Time::now() && !is_in_use {
                continue;
            }
            let Ok(turn) = entry.turn.try_lock() else { continue };
            let Some(served) = Served::read(&server.store, &entry) else { continue };
            entry.set_deadline(served.service.deadline);
            if served.has_expired() {
                let _ = lifecycle::remove(&server, &served, "expired").await;
            } else if is_in_use {
                drop(turn);
                let _ = tokio::time::timeout(Duration::from_millis(200), served.sample(false)).await;
            }
            tokio::task::yield_now().await;
        }
        if round % ROUNDS_AN_HOUR == 1 {
            tokio::task::block_in_place(|| keep_house(&server.store));
        }
        tokio::time::sleep(ROUND).await;
    }
}

fn keep_house(store: &Store) {
    for key in keys::all(store) {
        // In this order, since a sandbox has its log before its marker.
        let markers = gabion_store::names_in(&key.path(store, "sandboxes"));
        let logged: HashSet<String> = store.logs().into_iter().map(|log| log.name).collect();
        for id in markers.iter().filter(|id| !logged.contains(*id) && !store.has_sandbox(id)) {
            let _ = std::fs::remove_file(super::index::marker(store, &key.name, id));
        }
        templates::uploads::expire(store, &key);
    }
}
