//! What a node does with a router's request before the API sees it, and the calls that only routers make.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use gabion_base::{Context, Time, lock};
use gabion_http::{Failure, Health, Outcome, Query, Reply, Request, Response, parse_json};
use gabion_protocol::wire::{self, Heartbeat, Holdings, Signed, Status};
use hyper::Method;
use serde_json::{Value, json};

use super::{moves, pressure};
use crate::call::Call;
use crate::node::Node;
use crate::node::gates::Pass;
use crate::server::Server;
use crate::templates::snapshots;
use crate::{envd, key_files, keys};

const MAX_CALL_SIZE: usize = 256 << 20;

/// What has become of a request that a node accepts.
pub enum Admitted {
    /// It was a probe or one of the cluster's own calls, and this is the answer.
    Answered(Response),
    /// It goes on to the API. What it is about does not move for as long as the pass is held.
    Passed(Option<Pass>),
}

pub async fn admit(server: &Arc<Server>, node: &Arc<Node>, request: &mut Request) -> Outcome<Admitted> {
    if !request.is_from_peer {
        let is_probe = request.head.method == Method::GET && request.head.uri.path() == "/health";
        if !is_probe {
            return Err(Failure::forbidden("this is a node of a cluster, and only its routers may call it"));
        }
        return Ok(Admitted::Answered(Reply::ok(Health::OK).into()));
    }
    if request.header(wire::NODE) != Some(&node.tag) {
        return Err(Failure::not_here(format!("that address is now the node {}'s", node.name)));
    }
    request.is_encrypted = request.header(wire::ENCRYPTED).is_some();
    if let Some(call) = request.header(wire::CALL).map(str::to_owned) {
        let key = request.header(wire::KEY).map(str::to_owned);
        let body = request.read_body(MAX_CALL_SIZE).await?;
        let server = server.clone();
        let node = node.clone();
        // The call runs in a task of its own, so that a router that disconnects cannot leave it half done.
        let work = tokio::spawn(async move { answer(&server, &node, &call, key, &body).await });
        return Ok(Admitted::Answered(Reply::ok(work.await.cannot("finish the call")??).into()));
    }
    if !node.keyring.is_known() {
        return Err(Failure::not_here(format!("the node {} is starting", node.name)));
    }
    let Some(subject) = request.header(wire::SUBJECT) else { return Ok(Admitted::Passed(None)) };
    let pass = node.gates.of(subject).read_owned().await;
    node.moves.check_here(subject)?;
    Ok(Admitted::Passed(Some(pass)))
}

/// Answers one of the cluster's own calls, which the header [`wire::CALL`] names.
async fn answer(
    server: &Arc<Server>,
    node: &Node,
    call: &str,
    key: Option<String>,
    body: &[u8],
) -> Outcome<Value> {
    let key_call = || {
        keys::find(&server.store, key.as_deref().unwrap_or_default()).map(|key| Call::internal(server, key))
    };
    Ok(match call {
        "status" => json!(status(server, node, &parse_json(body)?)),
        "offer" => json!(node.keyring.compare_offer(&server.store, parse_json(body)?).await?),
        "give" => json!(key_files::take_keys(server, node, parse_json(body)?).await?),
        "claim" => node.claims.settle(parse_json(body)?).into(),
        "signer" => {
            let Signed { query, is_write } = parse_json(body)?;
            let query = Query::parse(&query, &envd::FILE_PARAMETERS)?;
            json!(envd::signer(server, None, &query, is_write).ok().map(|entry| entry.id.clone()))
        }
        "spawns" => json!(server.builds.spawns_of(&key_call()?.key)),
        "snapshot" => json!(snapshots::record(&key_call()?, parse_json(body)?).await?),
        "arrive" => json!(moves::arrive(server, node, key_call()?.key, parse_json(body)?).await?),
        "volumes" => json!(moves::take_volumes(server, node, &key_call()?.key, parse_json(body)?).await?),
        _ => return Err(Failure::unsupported("that call of a newer router's")),
    })
}

fn status(server: &Server, node: &Node, heartbeat: &Heartbeat) -> Status {
    if heartbeat.leaves != node.is_leaving.load(Ordering::Relaxed) {
        node.is_in_doubt.store(true, Ordering::Relaxed);
    }
    let templates = node.library.templates_held();
    let guests = Vec::from_iter(lock(&node.guests).iter().cloned());
    let version = wire::tag_of(&format!("{} {}", templates.join(","), guests.join(",")));
    let memory_used = pressure::memory_used();
    Status {
        as_of: Time::now(),
        is_open: node.is_open(),
        is_strained: pressure::is_strained(memory_used, server.store.path()),
        capacity: server.options.max_sandboxes,
        memory_used,
        sandboxes: server.index.counts(),
        keys: node.keyring.digest().unwrap_or_default(),
        holdings: (version != heartbeat.holdings).then_some(Holdings { version, templates, guests }),
    }
}
