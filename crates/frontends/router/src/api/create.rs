//! Places a new sandbox, and sends every retry of one create to the same node, whichever router it comes to.
//!
//! Routers share no memory, so two nodes, the create's witnesses, remember which node it went to.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use gabion_http::{Failure, Outcome, Request, Response, whole};
use gabion_protocol::limits::MAX_FORKS;
use gabion_protocol::template_names::template_id;
use gabion_protocol::wire::{self, Claim, SharedKey};
use hyper::StatusCode;
use serde_json::Value;

use super::lists::read_whole;
use super::{ForwardError, Forwarder};
use crate::node::SendError;
use crate::router::Router;

const MAX_BODY_SIZE: usize = 1 << 20;
const MAX_NODES_TRIED: usize = 8;

/// Forwards a create. A sandbox that mounts volumes goes to the node that has them, and any other to a node with room.
pub async fn create(router: &Arc<Router>, request: &mut Request, key: &SharedKey) -> Outcome<Response> {
    let name = &key.key.name;
    let body = request.read_body(MAX_BODY_SIZE).await?;
    let asked: Value = serde_json::from_slice(&body).unwrap_or_default();
    let attempt = request.attempt(name);
    let forwarder = Forwarder::new(router, request)?.with_key(name).with_body(body);
    let has_volumes = asked["volumeMounts"].as_array().is_some_and(|mounts| !mounts.is_empty());
    let response = match key.volumes_node() {
        Some(tag) if has_volumes => {
            let _reservation = router.fleet.reserve(name, tag.clone(), 1);
            forwarder.with_subject(wire::volumes_of(name)).forward(Some(tag)).await?
        }
        _ => {
            let template = asked["templateID"].as_str().and_then(|template| template_id(name, template));
            place(&forwarder, name, template.as_ref(), attempt).await?
        }
    };
    if response.status() == StatusCode::CREATED {
        router.gauges.created.fetch_add(1, Ordering::Relaxed);
    }
    Ok(response)
}

/// Chooses a node and forwards the create to it, and tries another if that one cannot take it. `attempt` is the same for all
/// retries of one create, if the client has made that possible.
pub async fn place(
    forwarder: &Forwarder<'_>,
    key: &str,
    template: Option<&String>,
    attempt: Option<String>,
) -> Outcome<Response> {
    let router = forwarder.router;
    let mut refused = Vec::new();
    while refused.len() < MAX_NODES_TRIED {
        let mut reservation = router.fleet.place(key, template, &refused);
        let proposed = reservation.as_ref().map(|reservation| reservation.tag.clone());
        let earlier = match &attempt {
            Some(attempt) => claim(router, attempt, proposed.clone().unwrap_or_default(), &refused).await?,
            None => None,
        };
        let is_first = earlier.is_none();
        if !is_first {
            // A retry goes where the earlier attempt went, so it needs no room on the proposed node.
            drop(reservation.take());
        }
        let Some(tag) = earlier.or(proposed) else { break };
        match forwarder.try_forward(tag.clone()).await {
            Ok(response) => return Ok(response),
            Err(ForwardError { cause: SendError::Refused(_), .. }) => refused.push(tag),
            Err(ForwardError { cause: SendError::Unsent, .. }) if is_first => refused.push(tag),
            // That node may have made the sandbox, so no other node may.
            Err(error) => return Err(router.send_failure(error)),
        }
    }
    Err(Failure::unavailable(
        "the cluster is full: no node has room for a sandbox; try again, or the operator can add nodes",
    ))
}

/// Tells the witnesses which node is proposed for this create, and returns the node of an earlier attempt if they know of one.
/// The first witness decides. The second is told too, for when the first has gone or has forgotten.
async fn claim(
    router: &Router,
    attempt: &str,
    mut proposed: String,
    refused: &[String],
) -> Outcome<Option<String>> {
    let witnesses = router.fleet.witnesses_of(attempt);
    let mut earlier = None;
    let mut told = Vec::new();
    let claim = |proposed: &str, refused: Vec<String>| Claim {
        attempt: attempt.to_owned(),
        proposed: proposed.to_owned(),
        refused,
    };
    for witness in &witnesses {
        let Ok(known) =
            witness.call::<Option<String>>(&router.trust, "claim", &claim(&proposed, refused.to_vec())).await
        else {
            continue;
        };
        if let Some(known) = known {
            earlier = Some(known.clone());
            proposed = known;
        }
        told.push((witness, proposed.clone()));
    }
    // A witness that now remembers another node than the one that was settled on is corrected.
    for (witness, wrong) in told.iter().filter(|(_, known)| *known != proposed) {
        let _ = witness.call::<Value>(&router.trust, "claim", &claim(&proposed, vec![wrong.clone()])).await;
    }
    if told.is_empty() {
        return Err(super::no_node());
    }
    Ok(earlier)
}

/// Forwards a fork to the node that has the sandbox, with room reserved there for the copies.
pub async fn fork(router: &Arc<Router>, request: &mut Request, key: &str, id: &str) -> Outcome<Response> {
    let body = request.read_body(MAX_BODY_SIZE).await?;
    let count =
        serde_json::from_slice::<Value>(&body).ok().and_then(|asked| asked["count"].as_u64()).unwrap_or(1);
    let count = (count as usize).min(MAX_FORKS);
    let host = router.fleet.locate(id);
    let _reservation = host.map(|tag| router.fleet.reserve(key, tag, count));
    let forwarder = Forwarder::new(router, request)?.with_key(key).with_body(body);
    let (head, bytes) = read_whole(super::forward_sandbox_call(forwarder, id, false).await?).await?;
    let results: Vec<Value> = serde_json::from_slice(&bytes).unwrap_or_default();
    let made = results.iter().filter(|result| result["sandbox"].is_object()).count();
    router.gauges.created.fetch_add(made as u64, Ordering::Relaxed);
    Ok(Response::from_parts(head, whole(bytes)))
}
