//! The calls that ask several nodes, and put their replies together.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::{Stream, StreamExt, stream};
use gabion_base::{Context, Time};
use gabion_http::{ELSEWHERE_HEADER, Failure, Outcome, Query, Reply, Request, Response, whole};
use gabion_protocol::trust::{Role, read_reply};
use gabion_protocol::wire::{self, Signed};
use http_body_util::{BodyExt, Limited};
use hyper::body::Bytes;
use hyper::header::{CONTENT_LENGTH, HOST, HeaderValue};
use hyper::http::response::Parts;
use hyper::{Method, StatusCode};
use serde_json::{Map, Value, json};

use crate::node::Node;
use crate::node_calls;
use crate::router::Router;

/// In a list's reply, this says how many nodes' sandboxes are not in the list.
const MISSING_NODES_HEADER: &str = "gabion-missing-nodes";
const NEXT_TOKEN_HEADER: &str = "x-next-token";
const MAX_CONCURRENT_NODES: usize = 64;
const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REPLY_SIZE: usize = 64 << 20;

/// One node's reply to a list.
struct Page {
    body: Value,
    has_more: bool,
}

/// Asks several nodes at a time, and yields their answers as they come.
fn ask_each<T, F: Future<Output = T> + Send>(
    nodes: Vec<Arc<Node>>,
    ask: impl FnMut(Arc<Node>) -> F + Send,
) -> impl Stream<Item = T> + Send {
    stream::iter(nodes).map(ask).buffer_unordered(MAX_CONCURRENT_NODES)
}

/// Returns `None` if the node does not answer, or cannot take the request.
async fn get_page(router: &Router, node: Arc<Node>, key: &str, target: &str) -> Outcome<Option<Page>> {
    let request = hyper::Request::get(target).header(HOST, Role::Node.name()).header(wire::KEY, key);
    let request = request.body(whole("")).cannot("call a node")?;
    let read = async {
        let Ok(response) = node_calls::send(router, &node, request).await else { return Ok(None) };
        if response.headers().contains_key(ELSEWHERE_HEADER) {
            return Ok(None);
        }
        let has_more = response.headers().contains_key(NEXT_TOKEN_HEADER);
        read_reply(response).await.map(|body| Some(Page { body, has_more }))
    };
    tokio::time::timeout(TIMEOUT, read).await.unwrap_or(Ok(None))
}

/// Where a sandbox comes in a list.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct SortKey {
    /// The time of its start, which is negated if the newest come first.
    rank: i64,
    id: String,
}

struct Row {
    started: Time,
    sandbox: Value,
}

/// The sandboxes of all nodes that answered.
struct MergedList {
    /// A sandbox that is moving may be listed by two nodes, and the map keeps it once.
    rows: BTreeMap<SortKey, Row>,
    has_more: bool,
    missing_nodes: usize,
}

impl MergedList {
    fn into_sandboxes(self) -> Vec<Value> {
        self.rows.into_values().map(|row| row.sandbox).collect()
    }

    /// Returns the token of the next page, if there is one. It is a position in the order, which is the same on every node.
    fn next_token(&self) -> Option<String> {
        if !self.has_more {
            return None;
        }
        let (last, row) = self.rows.last_key_value()?;
        Some(format!("{}.{}", row.started.0, last.id))
    }
}

/// Asks every node for `target`, and keeps the first `max_rows` sandboxes of them all. It fails if no node answers.
async fn merge(
    router: &Router,
    key: &str,
    target: &str,
    is_oldest_first: bool,
    max_rows: usize,
) -> Outcome<MergedList> {
    let _permit = router.lists.take(key, 1)?;
    let nodes = router.fleet.answering();
    let ledger_names = router.ledger_names();
    let asked = nodes.len();
    let asked_in_ledger = nodes.iter().filter(|node| ledger_names.binary_search(&node.name).is_ok()).count();
    let mut merged = MergedList { rows: BTreeMap::new(), has_more: false, missing_nodes: 0 };
    let mut pages = Box::pin(ask_each(nodes, |node| get_page(router, node, key, target)));
    while let Some(page) = pages.next().await {
        let Some(Page { body: Value::Array(sandboxes), has_more }) = page? else {
            merged.missing_nodes += 1;
            continue;
        };
        for sandbox in sandboxes {
            let started = sandbox["startedAt"].as_str().and_then(Time::parse).unwrap_or_default();
            let id = sandbox["sandboxID"].as_str().unwrap_or_default().to_owned();
            let rank = if is_oldest_first { started.0 } else { started.0.saturating_neg() };
            merged.rows.insert(SortKey { rank, id }, Row { started, sandbox });
            if merged.rows.len() > max_rows {
                merged.rows.pop_last();
                merged.has_more = true;
            }
        }
        merged.has_more |= has_more;
    }
    if merged.missing_nodes >= asked {
        return Err(super::no_node());
    }
    // The ledger's nodes that were not asked may have sandboxes too.
    merged.missing_nodes += ledger_names.len() - asked_in_ledger;
    Ok(merged)
}

/// Returns the key's running sandboxes on all nodes that answer, the newest first.
pub async fn running(router: &Router, key: &str, target: &str) -> Outcome<Vec<Value>> {
    Ok(merge(router, key, target, false, usize::MAX).await?.into_sandboxes())
}

fn target_of(request: &Request) -> &str {
    request.head.uri.path_and_query().map_or("/", |target| target.as_str())
}

/// Answers a call that lists the key's sandboxes, either a page of them or all.
pub async fn sandboxes(router: &Router, request: &Request, key: &str, is_paged: bool) -> Outcome<Response> {
    let merged = if is_paged {
        let query = Query::any(request.head.uri.query().unwrap_or_default());
        let is_oldest_first = query.list("order") == ["asc"];
        let page_size = query.page_size()?;
        merge(router, key, target_of(request), is_oldest_first, page_size).await?
    } else {
        merge(router, key, target_of(request), false, usize::MAX).await?
    };
    let next_token = if is_paged { merged.next_token() } else { None };
    let missing_nodes = merged.missing_nodes;
    let mut response = Response::from(Reply::ok(merged.into_sandboxes()));
    if let Some(token) = next_token
        && let Ok(value) = HeaderValue::try_from(token)
    {
        response.headers_mut().insert(NEXT_TOKEN_HEADER, value);
    }
    if missing_nodes > 0 {
        response.headers_mut().insert(MISSING_NODES_HEADER, missing_nodes.into());
    }
    Ok(response)
}

#[derive(serde::Serialize)]
struct MetricsBySandbox {
    sandboxes: Map<String, Value>,
}

/// Answers a call for the metrics of several sandboxes, by asking the nodes that have them.
pub async fn metrics(router: &Router, request: &Request, key: &str) -> Outcome<Response> {
    let query = request.query(&["sandbox_ids"])?;
    let _permit = router.lists.take(key, 1)?;
    let tags: BTreeSet<String> =
        query.list("sandbox_ids").into_iter().filter_map(|id| router.fleet.locate(id)).collect();
    let nodes = tags.iter().filter_map(|tag| router.fleet.node(tag)).collect();
    let mut pages = Box::pin(ask_each(nodes, |node| get_page(router, node, key, target_of(request))));
    let mut all = Map::new();
    while let Some(page) = pages.next().await {
        if let Some(page) = page?
            && let Some(sandboxes) = page.body["sandboxes"].as_object()
        {
            all.extend(sandboxes.clone());
        }
    }
    Ok(Reply::ok(MetricsBySandbox { sandboxes: all }).into())
}

/// Returns the id of the sandbox whose signed URL this is. In plain mode such a URL names no sandbox, so every node is asked.
pub async fn find_signer(router: &Router, request: &Request) -> Outcome<String> {
    let refused =
        || Failure::unauthenticated("the signature is missing or wrong, or its sandbox was not found");
    let query = request.head.uri.query().unwrap_or_default().to_owned();
    if Query::any(&query).get("signature").is_none() {
        return Err(refused());
    }
    let permit = tokio::time::timeout(TIMEOUT, router.searches.acquire()).await;
    let _permit = permit
        .map_err(|_| Failure::unavailable("too many signed URLs are being looked up; use domain mode"))?;
    let signed = &Signed { query, is_write: request.head.method == Method::POST };
    let ask =
        |node: Arc<Node>| async move { node.call::<Option<String>>(&router.trust, "signer", signed).await };
    let mut answers = Box::pin(ask_each(router.fleet.answering(), ask));
    while let Some(answer) = answers.next().await {
        match answer {
            Ok(Some(id)) => return Ok(id),
            Err(failure) if failure.status == StatusCode::BAD_REQUEST => return Err(failure),
            _ => {}
        }
    }
    Err(refused())
}

/// Reads a node's response into memory. Its length is taken out of the headers, so that the caller may change the body.
pub async fn read_whole(response: Response) -> Outcome<(Parts, Bytes)> {
    let (mut head, body) = response.into_parts();
    head.headers.remove(CONTENT_LENGTH);
    let bytes = Limited::new(body, MAX_REPLY_SIZE).collect().await;
    Ok((head, bytes.map_err(|_| Failure::unavailable("a node's reply broke off"))?.to_bytes()))
}

/// Adds to a description of templates how many sandboxes have been made of each, and when the latest was. Each node counts only
/// its own, so all are asked.
pub async fn add_spawn_counts(router: &Router, key: &str, response: Response) -> Outcome<Response> {
    /// For each template's id, the count and the time of the latest.
    type Spawns = BTreeMap<String, (u64, Option<Time>)>;
    if response.status() != StatusCode::OK {
        return Ok(response);
    }
    let (head, bytes) = read_whole(response).await?;
    let _permit = router.lists.take(key, 1)?;
    let mut all = Spawns::new();
    let ask = |node: Arc<Node>| async move {
        match tokio::time::timeout(TIMEOUT, node.ask::<Spawns>(&router.trust, "spawns", key, &())).await {
            Ok(Ok(Ok(spawns))) => spawns,
            _ => Spawns::new(),
        }
    };
    let mut answers = Box::pin(ask_each(router.fleet.answering(), ask));
    while let Some(answer) = answers.next().await {
        for (id, (count, last)) in answer {
            let (total, latest) = all.entry(id).or_default();
            *total += count;
            *latest = (*latest).max(last);
        }
    }
    let mut reply: Value = serde_json::from_slice(&bytes).cannot("read a node's reply")?;
    let templates = match &mut reply {
        Value::Array(templates) => &mut templates[..],
        one => std::slice::from_mut(one),
    };
    for template in templates {
        if let Some((count, last)) = template["templateID"].as_str().and_then(|id| all.get(id)) {
            template["spawnCount"] = json!(count);
            template["lastSpawnedAt"] = json!(last);
        }
    }
    Ok(Response::from_parts(head, whole(reply.to_string())))
}
