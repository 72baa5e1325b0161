//! Forwards one request to a node, and the node's reply to the client, including streams and WebSockets.

use std::io;
use std::sync::{Arc, Mutex};

use gabion_base::lock;
use gabion_http::{ELSEWHERE_HEADER, Failure, Outcome, Request, Response, remove_hop_headers};
use gabion_protocol::trust::read_reply;
use gabion_protocol::wire;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::header::{AUTHORIZATION, CONNECTION, EXPECT, HOST, HeaderMap, HeaderValue, UPGRADE};
use hyper::upgrade::OnUpgrade;
use hyper::{Method, StatusCode, Uri};
use hyper_util::rt::TokioIo;

use super::replay::ReplayableBody;
use crate::node::{Node, SendError};
use crate::node_calls;
use crate::router::Router;

/// The most nodes that one request is sent to, as each names another.
const MAX_HOPS: usize = 6;

/// A client's request, made ready to be sent to a node, more than once if need be.
pub struct Forwarder<'a> {
    pub router: &'a Arc<Router>,
    method: Method,
    target: Uri,
    headers: HeaderMap,
    body: ReplayableBody,
    /// The name of the key whose token the client has shown.
    key: Option<String>,
    /// The client's end of the connection, if it has asked to switch protocols.
    upgrade: Mutex<Option<OnUpgrade>>,
}

/// Why a request could not be forwarded, with the tag of the node that was asked last.
pub struct ForwardError {
    pub tag: String,
    pub cause: SendError,
}

/// Does nothing if `value` cannot be a header's.
fn set_header(headers: &mut HeaderMap, name: &'static str, value: &str) {
    if let Ok(value) = HeaderValue::try_from(value) {
        headers.insert(name, value);
    }
}

/// Returns the request's headers, without those that a node must not get from a client.
fn headers_for_node(router: &Router, request: &Request) -> HeaderMap {
    let mut headers = request.head.headers.clone();
    remove_hop_headers(&mut headers);
    wire::strip(&mut headers);
    headers.remove(EXPECT);
    set_header(&mut headers, HOST.as_str(), request.host());
    // No node needs a key's token, and no sandbox may see one. Other values stay, since a server in the sandbox may use the same
    // headers.
    for (name, token) in [
        ("x-api-key", request.header("x-api-key")),
        ("x-access-token", request.header("x-access-token")),
        (AUTHORIZATION.as_str(), request.bearer()),
    ] {
        if token.is_some_and(|token| router.keys.for_token(token).is_some()) {
            headers.remove(name);
        }
    }
    // The client's word is enough here, since this only decides the scheme of links that go back to the same client.
    if request.is_encrypted || request.header("x-forwarded-proto") == Some("https") {
        set_header(&mut headers, wire::ENCRYPTED, "true");
    }
    headers
}

/// Copies bytes both ways after a switch of protocols, until the connection ends or the node is lost.
async fn relay_upgraded(client: OnUpgrade, node: OnUpgrade, node_lost: impl Future<Output = ()>) {
    let Ok((client, node)) = tokio::try_join!(client, node) else { return };
    let mut client = TokioIo::new(client);
    let mut node = TokioIo::new(node);
    tokio::select! {
        _ = tokio::io::copy_bidirectional(&mut client, &mut node) => {}
        () = node_lost => {}
    }
}

impl<'a> Forwarder<'a> {
    /// Takes the body out of `request`.
    pub fn new(router: &'a Arc<Router>, request: &mut Request) -> Outcome<Self> {
        let target = match request.head.uri.path_and_query() {
            Some(target) if request.head.method != Method::CONNECT => target.clone(),
            _ => return Err(Failure::unsupported("CONNECT")),
        };
        let mut headers = headers_for_node(router, request);
        let client = request.head.extensions.remove::<OnUpgrade>();
        let mut upgrade = None;
        if let Some(protocol) = request.head.headers.get(UPGRADE)
            && protocol != "h2c"
        {
            headers.insert(CONNECTION, HeaderValue::from_static("upgrade"));
            headers.insert(UPGRADE, protocol.clone());
            upgrade = client;
        }
        Ok(Self {
            router,
            method: request.head.method.clone(),
            target: target.into(),
            headers,
            body: ReplayableBody::new(request.body.take(), Vec::new()),
            key: None,
            upgrade: Mutex::new(upgrade),
        })
    }

    /// Supplies the body, when the caller has already read it from the request.
    pub fn with_body(self, whole: Vec<u8>) -> Self {
        Self { body: ReplayableBody::new(None, whole), ..self }
    }

    /// Tells the node which key the request is made with.
    pub fn with_key(mut self, name: &str) -> Self {
        set_header(&mut self.headers, wire::KEY, name);
        Self { key: Some(name.to_owned()), ..self }
    }

    /// Tells the node which sandbox, or whose volumes, the request is about.
    pub fn with_subject(mut self, subject: String) -> Self {
        set_header(&mut self.headers, wire::SUBJECT, &subject);
        self
    }

    /// Forwards a request that is not about one sandbox. `tag` is `None` if no node could be chosen for it.
    pub async fn forward(self, tag: Option<String>) -> Outcome<Response> {
        let tag = tag.ok_or_else(super::no_node)?;
        self.try_forward(tag).await.map_err(|error| self.router.send_failure(error))
    }

    /// Sends the request to the node with this tag. If that node says that the request's subject is elsewhere, it follows.
    pub async fn try_forward(&self, mut tag: String) -> Result<Response, ForwardError> {
        let router = self.router;
        let mut reason = String::new();
        let mut has_retried = false;
        for _ in 0..MAX_HOPS {
            let Some(body) = self.body.copy() else { break };
            let Some(node) = router.fleet.node(&tag) else {
                return Err(ForwardError { tag, cause: SendError::Unsent });
            };
            let mut request = hyper::Request::new(body);
            *request.method_mut() = self.method.clone();
            *request.uri_mut() = self.target.clone();
            *request.headers_mut() = self.headers.clone();
            if let Some(key) = &self.key {
                set_header(
                    request.headers_mut(),
                    wire::OTHERS,
                    &router.fleet.count_elsewhere(key, &tag).to_string(),
                );
            }
            let response = node_calls::send(router, &node, request)
                .await
                .map_err(|cause| ForwardError { tag: tag.clone(), cause })?;
            let Some(other) = response.headers().get(ELSEWHERE_HEADER) else {
                return Ok(self.relay_response(&node, response));
            };
            let other = other.to_str().unwrap_or_default().to_owned();
            reason =
                read_reply::<()>(response).await.err().map(|failure| failure.message).unwrap_or_default();
            if !other.is_empty() {
                tag = other;
            } else if has_retried {
                break;
            } else {
                has_retried = true;
            }
            // A node that has just started may only lack the keys, which a refresh gives it. The refresh also lets the next
            // request find the right node at once.
            if let Some(node) = router.fleet.node(&tag) {
                let _ = node_calls::refresh(router, &node).await;
            }
        }
        Err(ForwardError { tag, cause: SendError::Refused(format!("{reason}; try again")) })
    }

    /// Turns the node's response into the client's, and records the key's count of sandboxes if the node has sent that.
    fn relay_response(&self, node: &Node, mut response: hyper::Response<Incoming>) -> Response {
        let count = response
            .headers()
            .get(wire::COUNT)
            .and_then(|count| serde_json::from_slice(count.as_bytes()).ok());
        if let Some(key) = &self.key
            && let Some(count) = count
        {
            self.router.fleet.record_count(&node.tag, key, count);
        }
        wire::strip(response.headers_mut());
        let active = self.router.active_requests.clone();
        let client = lock(&self.upgrade).take();
        if let Some(client) = client
            && response.status() == StatusCode::SWITCHING_PROTOCOLS
        {
            let relay = relay_upgraded(client, hyper::upgrade::on(&mut response), node.wait_until_lost());
            let active = active.clone();
            tokio::spawn(async move {
                relay.await;
                drop(active);
            });
        } else {
            remove_hop_headers(response.headers_mut());
        }
        response.map(|body| {
            // The closure owns `active`, so the request counts as under way until its body is dropped.
            let convert_error = move |error| {
                let _active = &active;
                io::Error::other(error)
            };
            body.map_err(convert_error).boxed_unsync()
        })
    }
}
