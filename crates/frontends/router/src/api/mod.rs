//! Decides which node a client's request is for. The router only finds the client's key, and the node decides whether that
//! key may do what is asked.

mod create;
mod forward;
pub mod lists;
mod replay;

use std::sync::Arc;
use std::sync::atomic::Ordering;

use gabion_base::lock;
use gabion_http::observe::{self, Gauges, Metrics};
use gabion_http::{Failure, Front, Health, Outcome, Reply, Request, Response, respond, whole};
use gabion_protocol::json_rpc::RpcReply;
use gabion_protocol::limits::{MAX_MCP_MESSAGE_SIZE, mcp_message_too_large};
use gabion_protocol::route::{self, Entry};
use gabion_protocol::template_names::template_id;
use gabion_protocol::trust::Role;
use gabion_protocol::wire::{self, SharedKey};
use hyper::{Method, StatusCode};
use serde_json::Value;
use tokio_rustls::TlsAcceptor;

use crate::node::SendError;
use crate::router::Router;
use forward::{ForwardError, Forwarder};

impl Front for Router {
    const MAX_CONNECTIONS: u64 = 32_768;
    const PEER: &'static str = Role::Node.name();

    fn gauges(&self) -> &Gauges {
        &self.gauges
    }

    fn tls(&self) -> Option<TlsAcceptor> {
        lock(&self.tls).clone()
    }

    async fn answer(self: Arc<Self>, mut request: Request) -> Response {
        let target = route::target(&self.domain, &request);
        let _active = self.active_requests.clone();
        if matches!(target, Ok(None))
            && request.head.method == Method::GET
            && request.head.uri.path() == "/health"
        {
            if self.is_stopping.load(Ordering::Relaxed) {
                return Reply::from(Failure::unavailable("the router is stopping")).into();
            }
            return Reply::ok(Health::OK).into();
        }
        let entry = Entry::of(&request, &target);
        let outcome = match route::check_head(&request, target) {
            Ok(target) => dispatch(&self, &mut request, target.map(|(id, _)| id)).await,
            Err(failure) => Err(failure),
        };
        entry.close(&self.gauges, &mut request, outcome).await
    }
}

pub fn no_node() -> Failure {
    Failure::unavailable("no node of the cluster answers")
}

impl Router {
    /// Turns the error into a 503 for the client, which says why the node did not take the request.
    fn send_failure(&self, error: ForwardError) -> Failure {
        match error.cause {
            SendError::Refused(reason) => Failure::unavailable(reason),
            SendError::Unsent | SendError::Broken => Failure::unavailable(self.explain_absence(&error.tag)),
        }
    }
}

/// `sandbox` is set if the request is addressed to the inside of that sandbox, and not to the API.
async fn dispatch(router: &Arc<Router>, request: &mut Request, sandbox: Option<String>) -> Outcome<Response> {
    if let Some(id) = sandbox {
        return forward_into_sandbox(router, request, &id).await;
    }
    let segments = request.segments();
    let segments: Vec<&str> = segments.iter().map(String::as_str).collect();
    match &segments[..] {
        ["files"] => {
            let id = lists::find_signer(router, request).await?;
            forward_into_sandbox(router, request, &id).await
        }
        ["volumecontent", ..] => {
            let key = request.bearer().and_then(|token| router.keys.named(token.split_once('.')?.0));
            let key =
                key.ok_or_else(|| Failure::unauthenticated("the token is missing, or is not this volume's"))?;
            let forwarder = Forwarder::new(router, request)?.with_subject(wire::volumes_of(&key.key.name));
            forwarder.forward(key.volumes_node().or_else(|| router.fleet.any_node())).await
        }
        ["gabion", "v1", "uploads", key, _] => {
            Forwarder::new(router, request)?.forward(router.fleet.home_of(key)).await
        }
        segments => dispatch_control(router, request, segments).await,
    }
}

/// Forwards a request for a command, a file or a port in a sandbox. Its token is the sandbox's own, which the node checks.
async fn forward_into_sandbox(router: &Arc<Router>, request: &mut Request, id: &str) -> Outcome<Response> {
    let tag = router.fleet.locate(id).ok_or_else(Failure::gone)?;
    let forwarder = Forwarder::new(router, request)?.with_subject(id.to_owned());
    forwarder.try_forward(tag).await.map_err(|error| match error.cause {
        SendError::Refused(reason) => Failure::unavailable(reason),
        _ if router.node_name(&error.tag).is_none() => Failure::gone(),
        _ if router.fleet.is_restarting(&error.tag) => router.send_failure(error),
        // The SDKs look for these words, with this status.
        _ => Failure::new(
            StatusCode::BAD_GATEWAY,
            format!("The sandbox was not found: {}", router.explain_absence(&error.tag)),
        ),
    })
}

/// Routes a call of the control plane, which needs an API key.
async fn dispatch_control(
    router: &Arc<Router>,
    request: &mut Request,
    segments: &[&str],
) -> Outcome<Response> {
    let key = router.keys.wait_for_token(request.token()).await.ok_or_else(|| {
        Failure::unauthenticated(
            "the API key is missing, or is not one of this cluster's; the operator makes one with: gabion-router keys create NAME",
        )
    })?;
    let name = &key.key.name;
    let method = request.head.method.clone();
    request.memory = Some(router.bodies.take(name, 0)?);
    request.key = Some(name.clone());
    // Gabion's own calls about a sandbox are routed like E2B's.
    let segments = match segments {
        ["gabion", "v1", rest @ ..] if rest.first() == Some(&"sandboxes") => rest,
        _ => segments,
    };
    let unversioned = segments.strip_prefix(&["v2"]).or(segments.strip_prefix(&["v3"])).unwrap_or(segments);
    match (method.as_str(), unversioned) {
        ("GET", ["metrics"]) => {
            Ok(respond(StatusCode::OK, "text/plain; version=0.0.4", whole(metrics(router))))
        }
        (_, ["mcp"]) => forward_mcp(router, request, &key).await,
        ("POST", ["sandboxes"]) => create::create(router, request, &key).await,
        ("GET", ["sandboxes"]) => lists::sandboxes(router, request, name, segments.len() > 1).await,
        ("GET", ["sandboxes", "metrics"]) => lists::metrics(router, request, name).await,
        ("POST", ["sandboxes", id, "fork"]) => create::fork(router, request, name, id).await,
        (_, ["sandboxes", id, ..]) => {
            forward_sandbox_call(
                Forwarder::new(router, request)?.with_key(name),
                id,
                method == Method::DELETE,
            )
            .await
        }
        (_, ["templates", rest @ ..]) => {
            let response =
                Forwarder::new(router, request)?.with_key(name).forward(router.fleet.home_of(name)).await?;
            let describes = method == Method::GET && rest.len() <= 1;
            if describes { lists::add_spawn_counts(router, name, response).await } else { Ok(response) }
        }
        ("POST" | "DELETE", ["volumes", ..]) => forward_volume_change(router, request, &key).await,
        _ => Forwarder::new(router, request)?.with_key(name).forward(router.fleet.any_node()).await,
    }
}

/// Forwards a call that makes or deletes a volume. All of a key's volumes are on one node.
async fn forward_volume_change(
    router: &Arc<Router>,
    request: &mut Request,
    key: &SharedKey,
) -> Outcome<Response> {
    let name = &key.key.name;
    // Once the volumes' node has gone for good, any other can delete their records.
    let holder = key.volumes_node().filter(|tag| router.node_name(tag).is_some());
    if request.head.method == Method::POST && holder.is_none() && key.volumes_node().is_some() {
        return Err(Failure::conflict(
            "the node that had this key's volumes has gone; delete them all, and new ones can be made",
        ));
    }
    let tag = if holder.is_some() {
        holder
    } else if let Some(reservation) = router.fleet.place(name, None, &[]) {
        // Only the choice of a node is wanted, so the reservation ends here.
        Some(reservation.tag.clone())
    } else {
        router.fleet.any_node()
    };
    Forwarder::new(router, request)?.with_key(name).with_subject(wire::volumes_of(name)).forward(tag).await
}

/// Forwards a call of the control plane to the node that has the sandbox.
async fn forward_sandbox_call(forwarder: Forwarder<'_>, id: &str, is_kill: bool) -> Outcome<Response> {
    let router = forwarder.router;
    let missing = Failure::missing("sandbox", id);
    let tag = router.fleet.locate(id).ok_or_else(|| missing.clone())?;
    forwarder.with_subject(id.to_owned()).try_forward(tag).await.map_err(|error| match error.cause {
        SendError::Unsent if router.node_name(&error.tag).is_none() => missing,
        // A kill must not get a 404 here, since its client would count it as done, and this sandbox may be back.
        SendError::Unsent if !is_kill && !router.fleet.is_restarting(&error.tag) => Failure {
            message: format!("{}: {}", missing.message, router.explain_absence(&error.tag)),
            ..missing
        },
        _ => router.send_failure(error),
    })
}

/// Forwards an MCP message. A tool's call goes to the node of the sandbox that it names, or is placed like any other create.
async fn forward_mcp(router: &Arc<Router>, request: &mut Request, key: &SharedKey) -> Outcome<Response> {
    let body = match request.read_body(MAX_MCP_MESSAGE_SIZE).await {
        Err(failure) if failure.status == StatusCode::PAYLOAD_TOO_LARGE => {
            request.drain().await;
            return Ok(mcp_message_too_large());
        }
        body => body?,
    };
    let message: Value = serde_json::from_slice(&body).unwrap_or_default();
    let call = &message["params"];
    let name = &key.key.name;
    let forwarder = Forwarder::new(router, request)?.with_key(name).with_body(body);
    let answered = match call["arguments"]["sandbox"].as_str() {
        Some(id) if let Some(tag) = router.fleet.locate(id) => {
            let _reservation =
                if call["name"] == "fork" { Some(router.fleet.reserve(name, tag, 1)) } else { None };
            forward_sandbox_call(forwarder, id, false).await
        }
        _ if call["name"] == "create_sandbox" => {
            let template =
                call["arguments"]["snapshot"].as_str().and_then(|snapshot| template_id(name, snapshot));
            create::place(&forwarder, name, template.as_ref(), None).await
        }
        _ => return forwarder.forward(router.fleet.any_node()).await,
    };
    // A failure is sent as the tool's result, since it is the model that has to hear of it.
    answered.or_else(|failure| {
        Ok(Reply::ok(RpcReply::tool_failure(message["id"].clone(), failure.message)).into())
    })
}

/// Returns the router's metrics, in Prometheus's text format.
fn metrics(router: &Router) -> String {
    let mut all = Metrics::default();
    let census = router.fleet.census();
    let stranded = router.stranded().len();
    let states = [
        ("open", census.open),
        ("full", census.full),
        ("draining", census.draining),
        ("silent", census.silent),
        ("stranded", stranded),
    ];
    all.by_state("cluster_nodes", "Nodes, as this router sees them.", &states);
    all.gauge("cluster_sandboxes", "Sandboxes of all keys, on nodes that are not lost.", census.sandboxes);
    all.gauge("cluster_sandboxes_max", "The most that the open and full nodes hold.", census.capacity);
    all.gauge(
        "cluster_api_up",
        "Whether this router is in touch with the Kubernetes API.",
        router.is_current().into(),
    );
    observe::with_gauges(all, &router.gauges)
}
