//! The control plane: the calls that take an API key. This module authenticates them, makes retries safe, and
//! routes them.

use std::sync::Arc;

use gabion_base::{Context, Time};
use gabion_http::observe::{self, Metrics};
use gabion_http::{Failure, Outcome, Reply, Request, Response, respond, whole};
use gabion_protocol::key::Key;
use gabion_protocol::wire;
use hyper::header::{HeaderName, HeaderValue};
use hyper::{Method, StatusCode};
use serde::Serialize;
use serde_json::json;

use crate::call::Call;
use crate::sandboxes::metrics::{self, StateCounts};
use crate::sandboxes::{create, fork, lifecycle, listing, logs, network};
use crate::server::Server;
use crate::templates::{builds, catalogue, snapshots, tags, uploads};
use crate::{extensions, keys, mcp, secrets, volumes};

const MAX_BODY_SIZE: usize = 1 << 20;

/// Authenticates a request to the control plane, and answers it. On a node, the router has checked the token, and
/// names the key.
pub async fn answer(server: &Arc<Server>, request: &mut Request) -> Outcome<Response> {
    let key = match server.node {
        Some(_) => request.header(wire::KEY).and_then(|name| keys::find(&server.store, name).ok()),
        None => keys::of_token(&server.store, request.token())?,
    };
    let key = key.ok_or_else(|| {
        Failure::unauthenticated(
            "the API key is missing, or is not one of this server's; get one with: eval \"$(gabion env)\"",
        )
    })?;
    let name = key.name.clone();
    let mut response = answer_as_key(server, key, request).await?;
    if server.node.is_some() && request.head.method != Method::GET {
        let count = wire::Count(Time::now(), server.index.counts().get(&name).copied().unwrap_or(0));
        if let Ok(count) = HeaderValue::try_from(json!(count).to_string()) {
            response.headers_mut().insert(HeaderName::from_static(wire::COUNT), count);
        }
    }
    Ok(response)
}

async fn answer_as_key(server: &Arc<Server>, key: Key, request: &mut Request) -> Outcome<Response> {
    request.admit(&server.bodies, &key.name)?;
    let share = server.calls.take(&key.name, 1)?;
    let others = match server.node {
        Some(_) => request.header(wire::OTHERS),
        None => None,
    };
    let mut call = Call {
        server: server.clone(),
        attempt: request.attempt(&key.name),
        sandboxes_elsewhere: others.and_then(|count| count.parse().ok()).unwrap_or(0),
        key,
        base_url: format!("{}://{}", if request.is_encrypted { "https" } else { "http" }, request.host()),
        method: request.head.method.clone(),
        segments: request.segments(),
        query: request.head.uri.query().unwrap_or_default().to_owned(),
        body: Vec::new(),
    };
    if call.segments == ["mcp"] {
        return mcp::answer(call, request).await;
    }
    call.body = request.read_body(MAX_BODY_SIZE).await?;
    let segments: Vec<&str> = call.segments.iter().map(String::as_str).collect();
    match (&call.method, &segments[..]) {
        (&Method::GET, ["metrics"]) => {
            let text = tokio::task::block_in_place(|| metrics_page(server));
            return Ok(respond(StatusCode::OK, "text/plain; version=0.0.4", whole(text)));
        }
        (&Method::GET, ["gabion", "v1", "sandboxes", id, "audit"]) => {
            return extensions::audit::stream(&call, id);
        }
        _ => {}
    }
    let slot = match &call.attempt {
        Some(attempt) => server.replies.slot(attempt, &call.body)?,
        None => Arc::default(),
    };
    // The call runs in a task of its own, so that a client that disconnects cannot leave it half done.
    let work = tokio::spawn(async move {
        let reply = slot.get_or_try_init(|| route(&call)).await.cloned();
        drop(share);
        reply
    });
    work.await.cannot("finish the call")?.map(Into::into)
}

/// A team, as E2B lists them. Each key is the only member of its own team.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Team<'a> {
    #[serde(rename = "teamID")]
    team_id: &'a str,
    name: &'a str,
    is_default: bool,
}

async fn route(call: &Call) -> Outcome<Reply> {
    let segments: Vec<&str> = call.segments.iter().map(String::as_str).collect();
    if call.method != Method::GET {
        call.query(&[])?;
    }
    match (call.method.as_str(), &segments[..]) {
        ("POST", ["sandboxes"]) => create::create(call, 15).await.map(Reply::created),
        ("POST", ["v2", "sandboxes"]) => create::create(call, 300).await.map(Reply::created),
        ("GET", ["sandboxes"]) => listing::running(call).map(Reply::ok),
        ("GET", ["v2", "sandboxes"]) => listing::list(call),
        ("GET", ["sandboxes", "metrics"]) => metrics::of_several(call).await,
        ("GET", ["sandboxes", id]) => listing::detail(call, id).await,
        ("DELETE", ["sandboxes", id]) => lifecycle::kill(call, id).await,
        ("POST", ["sandboxes", id, "connect"] | ["v2", "sandboxes", id, "connect"]) => {
            lifecycle::connect(call, id, false).await
        }
        ("POST", ["sandboxes", id, "resume"]) => lifecycle::connect(call, id, true).await,
        ("POST", ["sandboxes", id, "timeout"]) => lifecycle::set_timeout(call, id).await,
        ("POST", ["sandboxes", id, "refreshes"]) => lifecycle::refresh(call, id).await,
        ("POST", ["sandboxes", id, "pause"]) => lifecycle::pause(call, id).await,
        ("PUT", ["sandboxes", id, "paused-retention"]) => lifecycle::set_retention(call, id).await,
        ("POST", ["sandboxes", id, "fork"]) => fork::fork(call, id).await.map(Reply::created),
        ("POST", ["sandboxes", id, "snapshots"]) => snapshots::take(call, id).await.map(Reply::created),
        ("PUT", ["sandboxes", id, "network"]) => network::update(call, id).await,
        ("GET", ["sandboxes", id, "metrics"]) => metrics::of_one(call, id).await,
        ("GET", ["sandboxes", id, "logs"]) => logs::list_v1(call, id),
        ("GET", ["v2", "sandboxes", id, "logs"]) => logs::list_v2(call, id),
        ("GET", ["snapshots"]) => snapshots::list(call),

        ("POST", ["v3", "templates"]) => builds::request(call),
        ("GET", ["templates", id, "files", hash]) => uploads::link(call, id, hash),
        ("POST", ["v2", "templates", id, "builds", build]) => builds::start(call, id, build).await,
        ("GET", ["templates", id, "builds", build, "status"]) => builds::status(call, id, build),
        ("GET", ["templates"]) => catalogue::list(call, false),
        ("GET", ["v2", "templates"]) => catalogue::list(call, true),
        ("GET", ["default-templates"]) => catalogue::defaults(call),
        ("GET", ["templates", "aliases", name]) => catalogue::alias(call, name),
        ("POST", ["templates", "tags"]) => tags::assign(call).await,
        ("DELETE", ["templates", "tags"]) => tags::remove(call).await,
        ("GET", ["templates", name, "tags"]) => tags::list(call, name),
        ("GET", ["templates", name, "builds"]) => catalogue::builds(call, name),
        ("GET", ["templates", name] | ["v2", "templates", name]) => catalogue::detail(call, name),
        ("PATCH", ["templates", name] | ["v2", "templates", name]) => catalogue::update(call, name),
        ("DELETE", ["templates", name]) => catalogue::delete(call, name).await,

        ("POST", ["volumes"]) => volumes::create(call).await,
        ("GET", ["volumes"]) => volumes::list(call),
        ("GET", ["volumes", id]) => volumes::detail(call, id),
        ("DELETE", ["volumes", id]) => volumes::destroy(call, id).await,
        ("POST", ["secrets"]) => secrets::create(call).await,
        ("GET", ["secrets"]) => secrets::list(call),
        ("GET", ["secrets", name]) => secrets::detail(call, name),
        ("POST", ["secrets", name]) => secrets::update(call, name).await,
        ("DELETE", ["secrets", name]) => secrets::destroy(call, name).await,
        ("GET", ["teams"]) => {
            Ok(Reply::ok([Team { team_id: &call.key.name, name: &call.key.name, is_default: true }]))
        }

        ("GET", ["gabion", "v1", "openapi.json"]) => extensions::description(),
        ("GET", ["gabion", "v1", "policy"]) => extensions::policy::of_server(call),
        ("GET", ["gabion", "v1", "sandboxes", id, "policy"]) => {
            extensions::policy::of_sandbox(call, id).await
        }
        ("POST", ["gabion", "v1", "sandboxes", id, "policy", "deny"]) => {
            extensions::policy::deny(call, id).await
        }
        ("GET", ["gabion", "v1", "sandboxes", id, "diff"]) => {
            extensions::diff::diff(call, id).await.map(Reply::ok)
        }
        _ => Err(Failure::no_route(&call.method, &format!("/{}", segments.join("/")))),
    }
}

/// Returns the server's page of metrics.
fn metrics_page(server: &Server) -> String {
    let mut all = Metrics::default();
    let StateCounts { running, paused } = metrics::count_states(server);
    all.by_state("sandboxes", "Sandboxes of all keys.", &[("running", running), ("paused", paused)]);
    all.gauge("sandboxes_max", "The most that the server holds.", server.options.max_sandboxes);
    all.gauge("builds", "Builds under way.", server.builds.under_way());
    observe::with_gauges(all, &server.gauges)
}
