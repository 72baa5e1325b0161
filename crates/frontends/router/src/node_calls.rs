//! The calls that keep the router and a node in step: heartbeats, and offers of keys.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use gabion_http::{Body, Outcome, observe};
use gabion_protocol::wire::{Heartbeat, Offer, SharedKey, Status};
use hyper::body::Incoming;
use serde_json::json;
use tokio::time::{sleep, timeout};

use crate::node::{Node, SendError, TIMEOUT};
use crate::router::Router;

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
/// After this much silence, a node counts as lost, and every connection to it is broken off.
const LOST_AFTER: Duration = Duration::from_secs(10);

/// Sends a request of the API, after making sure that the node has every key that this router has.
pub async fn send(
    router: &Router,
    node: &Arc<Node>,
    request: hyper::Request<Body>,
) -> Result<hyper::Response<Incoming>, SendError> {
    if node.is_lost() {
        return Err(SendError::Unsent);
    }
    offer_keys(router, node).await.map_err(|_| SendError::Unsent)?;
    node.transmit(&router.trust, request).await.map_err(|(error, _)| error)
}

/// Brings the node's keys up to date, unless it has been offered the current ones. The node is told each key's version, and
/// is then given the keys that it asks for.
pub async fn offer_keys(router: &Router, node: &Arc<Node>) -> Outcome<()> {
    let generation = *router.keys.generation.borrow();
    let is_offered = || node.offered_generation.load(Ordering::Relaxed) >= generation;
    if is_offered() {
        return Ok(());
    }
    let _guard =
        timeout(LOST_AFTER, node.offer_lock.lock()).await.map_err(|_| node.no_answer("it is busy"))?;
    if is_offered() {
        return Ok(());
    }
    let latest = *router.keys.generation.borrow();
    let offer = Offer { is_current: router.secrets.is_current(), versions: router.keys.versions() };
    let wanted: Vec<String> = node.call(&router.trust, "offer", &offer).await?;
    let keys: Vec<Arc<SharedKey>> = wanted.iter().filter_map(|name| router.keys.named(name)).collect();
    if !keys.is_empty() {
        let keys: Vec<&SharedKey> = keys.iter().map(Arc::as_ref).collect();
        let given = timeout(LOST_AFTER, node.ask::<()>(&router.trust, "give", "", &keys)).await;
        given.map_err(|_| node.no_answer("it is silent"))???;
    }
    node.offered_generation.store(latest, Ordering::Relaxed);
    Ok(())
}

/// Sends one heartbeat, records the node's status in the fleet, and brings its keys up to date.
pub async fn refresh(router: &Router, node: &Arc<Node>) -> Outcome<()> {
    let heartbeat: Heartbeat = router.fleet.heartbeat_for(node);
    let status: Status = match node.call(&router.trust, "status", &heartbeat).await {
        Ok(status) => status,
        Err(failure) => {
            router.fleet.record_silence(node);
            return Err(failure);
        }
    };
    if status.keys != router.keys.digest() {
        node.offered_generation.store(0, Ordering::Relaxed);
    }
    if node.set_lost(false) {
        observe::info("found", json!({ "node": node.name }));
    }
    router.fleet.record_status(node, status);
    offer_keys(router, node).await
}

/// Refreshes the node at each interval and at each change of the keys, for as long as it is in the fleet.
pub async fn send_heartbeats(router: Arc<Router>, node: Arc<Node>) {
    let mut keys = router.keys.generation.subscribe();
    let mut silent_since = None;
    // The first pause is random, so that a large fleet's heartbeats do not all come at once.
    let mut pause = HEARTBEAT_INTERVAL.mul_f32(fastrand::f32());
    while router.fleet.has(&node) {
        let began = Instant::now();
        match refresh(&router, &node).await {
            Ok(()) => silent_since = None,
            Err(failure) => {
                let silence = began - *silent_since.get_or_insert(began);
                let is_newly_lost = if silence >= LOST_AFTER - TIMEOUT { node.set_lost(true) } else { false };
                if is_newly_lost {
                    router.fleet.record_loss(&node);
                    observe::warn("lost", json!({ "node": node.name, "message": failure.message }));
                }
            }
        }
        tokio::select! {
            () = sleep(pause) => {}
            _ = keys.changed() => {}
        }
        pause = HEARTBEAT_INTERVAL;
    }
    node.set_lost(true);
}
