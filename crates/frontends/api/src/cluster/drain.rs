//! Drains a node and shuts it down. A node that will be back stops its sandboxes and keeps them on its volume. One
//! that leaves the cluster moves them to other nodes.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use gabion_engine::operation::Operation;
use gabion_engine::{SupervisorReply, SupervisorRequest};
use gabion_http::{Failure, Outcome, observe};
use gabion_protocol::key::Key;
use gabion_protocol::wire::{self, RouterRequest};
use serde_json::json;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::moves;
use crate::node::Node;
use crate::node::gates::Closed;
use crate::served::ServedSandbox;
use crate::served::start::UNLISTED;
use crate::server::Server;
use crate::server::index::IndexEntry;
use crate::{keys, volumes};

const POLL_INTERVAL: Duration = Duration::from_millis(250);
const RETRY_DELAY: Duration = Duration::from_secs(3);
const CLEANUP_INTERVAL: Duration = Duration::from_secs(3600);
/// How long new requests for a sandbox are held back, in the hope that its commands end.
const IDLE_WAIT: Duration = Duration::from_secs(2);
/// How long an empty node stays, so that every router hears where the sandboxes went.
const LINGER: Duration = Duration::from_secs(3);
/// At a shutdown, the node gives up moving after this long with no room on any other node.
const NO_ROOM_TIMEOUT: Duration = Duration::from_secs(60);
/// It gives up after this long in any case. The pod's grace period has five minutes more, for stopping what is
/// left.
const MAX_DRAIN_TIME: Duration = Duration::from_secs(25 * 60);
/// How long to wait for a gate to close once its sandbox has been stopped.
const GATE_TIMEOUT: Duration = Duration::from_secs(60);

const MAX_CONCURRENT_MOVES: usize = 4;

/// Runs for as long as the node does: finds out whether the node is leaving, and moves what has to move.
pub async fn maintain(server: Arc<Server>, node: Arc<Node>) {
    tokio::spawn(clean_up(server.clone(), node.clone()));
    let mut started_at = None;
    let mut has_reported = false;
    loop {
        sleep(POLL_INTERVAL).await;
        node.gates.forget_unused();
        let was_in_doubt = node.is_in_doubt.swap(false, Ordering::Relaxed);
        if was_in_doubt && !node.is_stopping.load(Ordering::Relaxed) {
            let _ = node.refresh_is_leaving().await;
        }
        let _draining = node.draining.lock().await;
        let is_leaving = node.is_leaving.load(Ordering::Relaxed);
        started_at = is_leaving.then(|| started_at.unwrap_or_else(Instant::now));
        match move_round(&server, &node, started_at.unwrap_or_else(Instant::now)).await {
            Ok(()) if !is_leaving => has_reported = false,
            Ok(()) if !has_reported => has_reported = node.report_if_empty(&server).await,
            Ok(()) => {}
            Err(failure) => {
                observe::warn("not-moved", json!({ "message": failure.message }));
                sleep(RETRY_DELAY).await;
            }
        }
    }
}

async fn clean_up(server: Arc<Server>, node: Arc<Node>) {
    let mut last_cleanup = Instant::now();
    loop {
        if let Err(failure) = node.library.share_prepared().await {
            observe::warn("not-shared", json!({ "message": failure.message }));
        }
        if last_cleanup.elapsed() > CLEANUP_INTERVAL {
            last_cleanup = Instant::now();
            node.moves.clean_up();
            node.reload_guests(&server.store);
            node.library.clean_up().await;
        }
        sleep(Duration::from_secs(5)).await;
    }
}

/// Prepares for the end of the process. A node that is leaving first moves what it can. Whatever is left is
/// stopped, once its commands have had time to finish.
pub async fn shut_down(server: &Arc<Server>, node: &Arc<Node>) {
    let started_at = Instant::now();
    node.is_stopping.store(true, Ordering::Relaxed);
    while node.refresh_is_leaving().await.is_err() && started_at.elapsed() < LINGER {
        sleep(POLL_INTERVAL).await;
    }
    let _draining = node.draining.lock().await;
    let mut last_had_room = started_at + node.drain_timeout;
    while node.is_leaving.load(Ordering::Relaxed)
        && last_had_room.elapsed() < NO_ROOM_TIMEOUT
        && started_at.elapsed() < MAX_DRAIN_TIME
    {
        if let Err(failure) = move_round(server, node, started_at).await {
            observe::warn("not-moved", json!({ "message": failure.message }));
            sleep(RETRY_DELAY).await;
        }
        if node.report_if_empty(server).await {
            sleep(LINGER).await;
            // A router that had not heard yet may have noted it as in use again.
            let _ = node.ask::<()>(&RouterRequest::Emptied(node.name.clone())).await;
            return;
        }
        if node.find_destination(1).await.is_ok() {
            last_had_room = last_had_room.max(Instant::now());
        }
        if node.is_in_doubt.swap(false, Ordering::Relaxed) {
            let _ = node.refresh_is_leaving().await;
        }
        sleep(POLL_INTERVAL).await;
    }
    if node.is_leaving.load(Ordering::Relaxed) {
        let message = "they stay on this node's volume; scale up again to reach them";
        observe::warn("stranded", json!({ "sandboxes": server.index.len(), "message": message }));
    }
    while started_at.elapsed() < node.drain_timeout && is_busy(server).await {
        sleep(POLL_INTERVAL).await;
    }
    let mut stops = JoinSet::new();
    for entry in server.index.all() {
        let server = server.clone();
        stops.spawn(async move {
            // The lock is never released, so that no call starts the sandbox again.
            std::mem::forget(entry.change_lock.clone().lock_owned().await);
            server.workers.run(Operation::Stop { name: entry.id.clone(), grace: Duration::ZERO }).await
        });
    }
    observe::info("saved", json!({ "sandboxes": stops.join_all().await.iter().flatten().count() }));
}

async fn is_busy(server: &Server) -> bool {
    for entry in server.index.all() {
        if entry.is_starting() || has_command(server, &entry).await {
            return true;
        }
    }
    server.builds.under_way() > 0
}

/// Whether a command of a client's is running in the sandbox. A template's start command does not count.
async fn has_command(server: &Server, entry: &Arc<IndexEntry>) -> bool {
    let Some(served) = ServedSandbox::read_unexpired(&server.store, entry) else { return false };
    let Ok((_, SupervisorReply::Status(status))) =
        served.ask(&SupervisorRequest::Status, Failure::from).await
    else {
        return false;
    };
    let mut commands = status.commands.iter();
    !status.paused
        && commands.any(|command| command.code.is_none() && command.label.as_deref() != Some(UNLISTED))
}

impl Node {
    async fn refresh_is_leaving(&self) -> Outcome<()> {
        let is_leaving = self.ask(&RouterRequest::Leaves(self.name.clone())).await?;
        if self.is_leaving.swap(is_leaving, Ordering::Relaxed) != is_leaving {
            observe::info(if is_leaving { "draining" } else { "staying" }, json!({ "node": self.name }));
        }
        Ok(())
    }

    /// Returns the tag of another node that has room for so many sandboxes.
    async fn find_destination(&self, room: usize) -> Outcome<String> {
        self.ask(&RouterRequest::Place { from: self.tag.clone(), room }).await
    }

    /// Returns a key whose Secret was deleted, and that still owns something here.
    fn locked_out_key(&self, server: &Server) -> Option<String> {
        let has_volume = |key: &String| {
            let entries = std::fs::read_dir(server.store.key_path(key).join("volumes"));
            entries.into_iter().flatten().flatten().any(|entry| entry.path().is_dir())
        };
        let stored = gabion_store::names_in(&server.store.serve_path().join("keys")).into_iter();
        let owners = server.index.counts().into_keys().chain(stored.filter(has_volume));
        owners.into_iter().find(|key| self.keyring.get(key).is_none())
    }

    fn keys_with_volumes(&self, server: &Server) -> Vec<Key> {
        let is_here = |key: &Key| {
            self.volumes_elsewhere(&key.name).is_none() && !volumes::ids(&server.store, key).is_empty()
        };
        keys::all(&server.store).into_iter().filter(is_here).collect()
    }

    /// Tells the routers if the node has nothing left, and returns whether they were told.
    async fn report_if_empty(&self, server: &Server) -> bool {
        let is_empty = self.keyring.is_known()
            && server.index.len() + server.builds.under_way() == 0
            && self.keys_with_volumes(server).is_empty()
            && self.locked_out_key(server).is_none();
        if !is_empty || self.ask::<()>(&RouterRequest::Emptied(self.name.clone())).await.is_err() {
            return false;
        }
        observe::info("drained", json!({ "node": self.name }));
        true
    }

    /// Closes a sandbox's gate and waits for its commands to end, since a move ends its processes. Returns `None`
    /// if it is still busy and the drain's timeout has not passed. After that, the sandbox is stopped, so that
    /// requests under way break off and are never acknowledged. The inner `None` means that the gate could not be
    /// closed even then.
    async fn quiesce(
        &self,
        server: &Server,
        entry: &Arc<IndexEntry>,
        started_at: Instant,
    ) -> Option<Option<Closed>> {
        let mut closed = None;
        let becomes_idle = async {
            closed = Some(self.gates.close(&entry.id).await);
            while has_command(server, entry).await {
                sleep(Duration::from_millis(20)).await;
            }
        };
        let limit = if started_at.elapsed() < self.drain_timeout { IDLE_WAIT } else { POLL_INTERVAL };
        if timeout(limit, becomes_idle).await.is_ok() {
            return Some(closed);
        }
        if started_at.elapsed() < self.drain_timeout {
            return None;
        }
        let _ = server.workers.run(Operation::Stop { name: entry.id.clone(), grace: Duration::ZERO }).await;
        if closed.is_none() {
            closed = timeout(GATE_TIMEOUT, self.gates.close(&entry.id)).await.ok();
        }
        Some(closed)
    }
}

/// Moves what can be moved now. `started_at` is when the node learnt that it is leaving. It tries everything, and
/// returns one of the failures.
async fn move_round(server: &Arc<Server>, node: &Arc<Node>, started_at: Instant) -> Outcome<()> {
    let is_leaving = node.is_leaving.load(Ordering::Relaxed);
    let mut outcome = Ok(());
    if !node.keyring.is_known() {
        return outcome;
    }
    for moving in node.moves.doubtful() {
        let _closed = node.gates.close(&moving.sandbox).await;
        outcome = outcome.and(moves::conclude(server, node, &moving).await);
        restart_if_here(server, node, &moving.sandbox).await;
    }
    let permits = Arc::new(Semaphore::new(MAX_CONCURRENT_MOVES));
    let mut departures = JoinSet::new();
    let is_movable = |entry: &Arc<IndexEntry>| {
        let can_move = node.keyring.get(&entry.owner).is_some() && !node.moves.has_failed_recently(&entry.id);
        can_move && !entry.is_starting() && node.moves.check_here(&entry.id).is_ok()
    };
    if is_leaving && let Some(key) = node.locked_out_key(server) {
        outcome = Err(Failure::conflict(format!(
            "the key {key} has no Secret, so what it owns cannot move; restore that, or run: gabion-router keys rm --force {key}"
        )));
    }
    if is_leaving {
        for key in node.keys_with_volumes(server) {
            if !node.moves.has_failed_recently(&wire::volumes_of(&key.name)) {
                outcome = outcome.and(move_volumes(server, node, &key, started_at).await);
            }
        }
    }
    for entry in server.index.all().into_iter().filter(is_movable) {
        // A sandbox with volumes goes where they have gone, and nowhere else.
        let has_volumes = entry.has_volumes();
        let destination = if has_volumes { node.volumes_elsewhere(&entry.owner) } else { None };
        let must_move = if has_volumes { destination.is_some() } else { is_leaving };
        if !must_move {
            continue;
        }
        let server = server.clone();
        let node = node.clone();
        let permits = permits.clone();
        departures.spawn(async move {
            let _permit = permits.acquire().await;
            move_sandbox(&server, &node, &entry, destination, started_at).await
        });
    }
    departures.join_all().await.into_iter().fold(outcome, Result::and)
}

/// Starts a sandbox again that a move may have stopped, if it is still on this node.
async fn restart_if_here(server: &Server, node: &Node, id: &str) {
    if let Some(entry) = server.index.get(id)
        && node.moves.check_here(id).is_ok()
    {
        moves::start_again(server, &entry).await;
    }
}

async fn move_sandbox(
    server: &Server,
    node: &Node,
    entry: &Arc<IndexEntry>,
    to: Option<String>,
    started_at: Instant,
) -> Outcome<()> {
    let to = match to {
        Some(to) => to,
        None if !node.is_leaving.load(Ordering::Relaxed) => return Ok(()),
        None => node.find_destination(1).await?,
    };
    node.library.check(&entry.owner)?;
    let Some(_closed) = node.quiesce(server, entry, started_at).await else { return Ok(()) };
    let moved = moves::depart(server, node, entry, &to).await;
    if moved.is_err() {
        node.moves.note_failure(&entry.id);
    }
    restart_if_here(server, node, &entry.id).await;
    moved.map_err(|failure| Failure { message: format!("{}: {}", entry.id, failure.message), ..failure })
}

/// Moves a key's volumes to another node, and then the sandboxes that have them mounted.
async fn move_volumes(server: &Arc<Server>, node: &Node, key: &Key, started_at: Instant) -> Outcome<()> {
    let to = node
        .find_destination(server.index.of_key(key).iter().filter(|entry| entry.has_volumes()).count())
        .await?;
    node.library.check(&key.name)?;
    let subject = wire::volumes_of(&key.name);
    let close = async {
        if started_at.elapsed() < node.drain_timeout {
            node.gates.close(&subject).await
        } else {
            node.gates.force(&subject).await
        }
    };
    let busy = |_| Failure::unavailable(format!("a transfer to a volume of {} is still under way", key.name));
    let _closed = timeout(IDLE_WAIT, close).await.map_err(busy)?;
    let mut users = server.index.of_key(key);
    let mut gates = Vec::new();
    if users.iter().any(|entry| entry.is_starting()) {
        return Ok(());
    }
    users.retain(|entry| entry.has_volumes());
    let moved = async {
        for entry in &users {
            let Some(closed) = node.quiesce(server, entry, started_at).await else { return Ok(()) };
            gates.push(closed);
        }
        for entry in &users {
            let _guard = entry.change_lock.lock().await;
            if server.store.has_sandbox(&entry.id) {
                server.workers.run(Operation::Stop { name: entry.id.clone(), grace: Duration::ZERO }).await?;
            }
        }
        moves::send_volumes(server, node, key, &to).await?;
        for entry in &users {
            moves::depart(server, node, entry, &to).await?;
        }
        Ok(())
    };
    let moved = moved.await;
    if moved.is_err() {
        node.moves.note_failure(&subject);
    }
    for entry in &users {
        if node.volumes_elsewhere(&key.name).is_none() {
            restart_if_here(server, node, &entry.id).await;
        }
    }
    moved
}
