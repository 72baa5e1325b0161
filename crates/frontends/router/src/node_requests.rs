//! Answers what nodes ask of a router, on a port of its own. That is everything that needs Kubernetes or another node.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use gabion_base::{Context, Error};
use gabion_http::observe::Gauges;
use gabion_http::{Failure, Front, Outcome, Reply, Request, Response, parse_json};
use gabion_protocol::trust::Role;
use gabion_protocol::wire::{self, Recipient, Relayed, RouterRequest};
use k8s_openapi::ByteString;
use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::core::v1::{Pod, Secret};
use kube::api::{ListParams, Patch, PatchParams};
use serde_json::{Value, json};
use tokio_rustls::TlsAcceptor;

use crate::kubernetes::{self, Refusal};
use crate::router::Router;
use crate::{api, keys, node_calls};

const MAX_REQUEST_SIZE: usize = 8 << 20;
/// How long a change of a key gets to reach every node, before it is acknowledged anyway.
const KEY_PROPAGATION_TIMEOUT: Duration = Duration::from_secs(3);

/// The server on the port for nodes.
pub struct NodeRequests {
    pub router: Arc<Router>,
    pub gauges: Gauges,
}

impl NodeRequests {
    async fn handle(&self, request: &mut Request) -> Outcome<Value> {
        if !request.is_from_peer {
            return Err(Failure::forbidden("this port is for the cluster's nodes"));
        }
        let body = request.read_body(MAX_REQUEST_SIZE).await?;
        perform(&self.router, parse_json(&body)?).await
    }
}

impl Front for NodeRequests {
    const MAX_CONNECTIONS: u64 = 8192;
    const PEER: &'static str = Role::Node.name();

    fn gauges(&self) -> &Gauges {
        &self.gauges
    }

    fn tls(&self) -> Option<TlsAcceptor> {
        Some(self.router.trust.acceptor.clone())
    }

    async fn answer(self: Arc<Self>, mut request: Request) -> Response {
        match self.handle(&mut request).await {
            Ok(value) => Reply::ok(value).into(),
            Err(failure) => Reply::from(failure).into(),
        }
    }
}

fn unavailable(error: Error) -> Failure {
    Failure::unavailable(error.message)
}

async fn perform(router: &Arc<Router>, request: RouterRequest) -> Outcome<Value> {
    Ok(match request {
        RouterRequest::Leaves(name) => is_leaving(router, &name).await.map_err(unavailable)?.into(),
        RouterRequest::Emptied(name) => {
            router.write_ledger([(name, None)].into()).await.map_err(unavailable)?.into()
        }
        RouterRequest::Place { from, room } => {
            let full = || {
                Failure::unavailable(format!(
                    "no other node has room for {room} more; scale the StatefulSet up"
                ))
            };
            router.fleet.with_room_for(room, from).ok_or_else(full)?.into()
        }
        RouterRequest::Reclaim(claim) => {
            let witnesses = router.fleet.witnesses_of(&claim.attempt);
            join_all(witnesses.iter().map(|witness| witness.call::<Value>(&router.trust, "claim", &claim)))
                .await;
            Value::Null
        }
        RouterRequest::Relay { to, key, call, body } => json!(relay(router, to, &key, &call, &body).await?),
        RouterRequest::Holders(id) => router.fleet.hosts_of(&id).into(),
        RouterRequest::Amend { key, version, files } => amend_key(router, &key, version, files).await?,
        RouterRequest::Running(key) => api::lists::running(router, &key, "/sandboxes").await?.into(),
    })
}

/// Whether the named node is being drained or scaled away. This asks the Kubernetes API itself,
/// since a pod may get its signal before any watch has told why.
async fn is_leaving(router: &Router, name: &str) -> gabion_base::Result<bool> {
    let named = |name: &str| ListParams::default().fields(&format!("metadata.name={name}"));
    let pods = router.cluster.api::<Pod>();
    let sets = router.cluster.api::<StatefulSet>();
    let pod = kubernetes::call("read the pod", pods.list(&named(name))).await?;
    let set = kubernetes::parse_pod_name(name).map_or("", |(set, _)| set);
    let set = kubernetes::call("read the StatefulSet", sets.list(&named(set))).await?;
    Ok(kubernetes::is_leaving(name, pod.items.first(), set.items.first()))
}

/// Passes one node's call on to another.
async fn relay(router: &Router, to: Recipient, key: &str, call: &str, body: &Value) -> Outcome<Relayed> {
    if !["arrive", "snapshot", "volumes"].contains(&call) {
        return Err(Failure::forbidden("a node cannot make that call"));
    }
    let tag = match to {
        Recipient::Node(tag) => tag,
        Recipient::Home => router.fleet.home_of(key).ok_or_else(api::no_node)?,
    };
    let Some(node) = router.fleet.node(&tag) else {
        let is_gone = router.is_current() && router.node_name(&tag).is_none();
        if is_gone {
            return Ok(Relayed::Gone);
        }
        return Err(Failure::unavailable(router.explain_absence(&tag)));
    };
    node_calls::offer_keys(router, &node).await?;
    let answered = node.ask(&router.trust, call, key, body).await?;
    // This router has to know where a moved sandbox is, and how full that node is, before the calling node hears of the move.
    let _ = node_calls::refresh(router, &node).await;
    Ok(match answered {
        Ok(value) => Relayed::Answered(200, value),
        Err(failure) => Relayed::Answered(failure.status.as_u16(), failure.json()),
    })
}

/// Changes the files in a key's Secret, of which `None` deletes one. Returns the new key, or null if the Secret is no longer at
/// `version`.
async fn amend_key(
    router: &Router,
    key: &str,
    version: u64,
    files: BTreeMap<String, Option<String>>,
) -> Outcome<Value> {
    if !keys::is_name(key) || version == 0 || !files.keys().all(|file| wire::is_writable_by_nodes(file)) {
        return Err(Failure::forbidden("a node can change only a key's secrets and volumes"));
    }
    let data: BTreeMap<_, _> =
        files.into_iter().map(|(file, text)| (file, text.map(|text| ByteString(text.into())))).collect();
    let patch = Patch::Merge(json!({ "metadata": { "resourceVersion": version.to_string() }, "data": data }));
    let secrets = router.cluster.api::<Secret>();
    let name = keys::secret_name(key);
    let parameters = PatchParams::default();
    let patched = kubernetes::try_call("change the key", secrets.patch(&name, &parameters, &patch)).await;
    let secret = match patched.map_err(unavailable)? {
        Ok(secret) => secret,
        Err(Refusal { status: 409, .. }) => return Ok(Value::Null),
        Err(Refusal { status: 413 | 422, .. }) => {
            return Err(Failure::no_space("in a cluster, a key's secrets add up to at most 1 MiB"));
        }
        Err(Refusal { error, .. }) => return Err(unavailable(error)),
    };
    router.keys.update(&secret);
    let nodes = router.fleet.answering();
    let _ = tokio::time::timeout(
        KEY_PROPAGATION_TIMEOUT,
        join_all(nodes.iter().map(|node| node_calls::offer_keys(router, node))),
    )
    .await;
    Ok(serde_json::to_value(keys::read(&secret)?).cannot("describe the key")?)
}
