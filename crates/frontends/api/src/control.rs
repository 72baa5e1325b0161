//! The control plane: the calls that take an API key. This module authenticates them, makes retries safe, and
//! routes them.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use gabion_base::{Context, Time, digest, lock};
use gabion_http::observe::{self, Metrics};
use gabion_http::{Failure, Outcome, Query, Reply, Request, Response, parse_json, respond, whole};
use gabion_protocol::key::Key;
use gabion_protocol::wire;
use hyper::header::{HeaderName, HeaderValue};
use hyper::{Method, StatusCode};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::sync::OnceCell;

use crate::cluster::keyring::Changes;
use crate::sandboxes::{StateCounts, create, fork, lifecycle, listing, logs, metrics, network};
use crate::server::Server;
use crate::templates::{builds, catalogue, snapshots, tags, uploads};
use crate::{extensions, json_table, keys, mcp, secrets, volumes};

const MAX_BODY_SIZE: usize = 1 << 20;
/// How many replies to calls with an `Idempotency-Key` are kept for retries.
const MAX_CACHED_REPLIES: usize = 4096;
const REPLY_CACHE_TIME: Duration = Duration::from_secs(600);

/// An authenticated call to the control plane, with its whole body.
pub struct Call {
    pub server: Arc<Server>,
    pub key: Key,
    /// The scheme and host that the client used.
    pub base_url: String,
    /// The digest of the call's `Idempotency-Key`, the key's name and the path. All retries of a call share it.
    pub attempt: Option<String>,
    /// How many sandboxes the key has on a cluster's other nodes.
    pub sandboxes_elsewhere: usize,
    method: Method,
    segments: Vec<String>,
    query: String,
    body: Vec<u8>,
}

struct CachedReply {
    since: Instant,
    /// The digest of the request's body, which a retry has to match.
    body_digest: String,
    reply: Arc<OnceCell<Reply>>,
}

/// The replies to recent calls that had an `Idempotency-Key`, by [`Call::attempt`].
#[derive(Default)]
pub struct Replies(Mutex<HashMap<String, CachedReply>>);

impl Replies {
    /// Returns the cell that holds, or will hold, the reply to this call and its retries.
    fn slot(&self, attempt: &str, body: &[u8]) -> Outcome<Arc<OnceCell<Reply>>> {
        let mut all = lock(&self.0);
        let body_digest = digest(body);
        if all.len() >= MAX_CACHED_REPLIES {
            let oldest = all.values().map(|cached| cached.since.elapsed()).max().unwrap_or_default();
            all.retain(|_, cached| cached.since.elapsed() < REPLY_CACHE_TIME.min(oldest / 2));
        }
        let new =
            || CachedReply { since: Instant::now(), body_digest: body_digest.clone(), reply: Arc::default() };
        let cached = all.entry(attempt.to_owned()).or_insert_with(new);
        if cached.body_digest != body_digest {
            return Err(Failure::conflict("this Idempotency-Key came with another body before"));
        }
        Ok(cached.reply.clone())
    }
}

impl Call {
    pub fn json<T: DeserializeOwned>(&self) -> Outcome<T> {
        parse_json(&self.body)
    }

    /// Makes an empty call on behalf of a key, for work that no client has asked this server for directly.
    pub fn internal(server: &Arc<Server>, key: Key) -> Self {
        Self {
            server: server.clone(),
            key,
            base_url: String::new(),
            attempt: None,
            sandboxes_elsewhere: 0,
            method: Method::POST,
            segments: Vec::new(),
            query: String::new(),
            body: Vec::new(),
        }
    }

    /// Makes another call by the same key, with this body and query.
    pub fn subcall(&self, body: &serde_json::Value, query: &str) -> Self {
        Self {
            base_url: self.base_url.clone(),
            sandboxes_elsewhere: self.sandboxes_elsewhere,
            query: query.to_owned(),
            body: body.to_string().into(),
            ..Self::internal(&self.server, self.key.clone())
        }
    }

    /// Parses the query, and refuses any parameter that is not in `known`.
    pub fn query(&self, known: &[&str]) -> Outcome<Query> {
        Query::parse(&self.query, known)
    }

    /// Runs `work` under the lock on the keys' records. It may block on the disk.
    pub fn with_records<T>(&self, work: impl FnOnce() -> T) -> T {
        tokio::task::block_in_place(|| {
            let _guard = lock(&self.server.records);
            work()
        })
    }

    /// Changes the files of the key's secrets and volumes. `plan` looks at the current files, and returns the
    /// changes and a value for the caller. In a cluster it may be called several times.
    pub async fn change_files<T>(&self, plan: impl Fn() -> Outcome<(Changes, T)>) -> Outcome<T> {
        if let Some(node) = &self.server.node {
            return node.amend(&self.server, &self.key.name, plan).await;
        }
        self.with_records(|| {
            let (changes, outcome) = plan()?;
            for (file, content) in &changes {
                if let Some((directory, name)) = wire::location_of(file) {
                    json_table::set_file(
                        &keys::directory(&self.server.store, &self.key, directory),
                        name,
                        content.as_deref(),
                    )?;
                }
            }
            Ok(outcome)
        })
    }
}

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
    let StateCounts { running, paused } = server.index.count_states(&server.store);
    all.by_state("sandboxes", "Sandboxes of all keys.", &[("running", running), ("paused", paused)]);
    all.gauge("sandboxes_max", "The most that the server holds.", server.options.max_sandboxes);
    all.gauge("builds", "Builds under way.", server.builds.under_way());
    observe::with_gauges(all, &server.gauges)
}
