//! One request and its reply on an intercepted connection: the decision, the secrets, and the log's record of both.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use gabion_audit::{Event, Http};
use gabion_base::{Error, text};
use gabion_policy::{NetworkPolicy, Request, WEBSOCKET};
use http_body_util::BodyExt;
use hyper::body::{Body, Bytes, Incoming};
use hyper::client::conn::http1;
use hyper::header::{
    ACCEPT_ENCODING, CONTENT_ENCODING, CONTENT_LENGTH, HeaderName, HeaderValue, SEC_WEBSOCKET_EXTENSIONS, TE,
    TRANSFER_ENCODING,
};
use hyper::http::request::Parts;
use hyper::upgrade::OnUpgrade;
use hyper::{HeaderMap, Response, StatusCode};

use super::body::{BoxError, Encoding, RequestBody, ResponseBody};
use super::credentials::Credentials;
use super::push::Push;
use super::rejection::Rejection;
use super::upstream::{RequestSender, ServerConnection};
use super::websocket::WebSocketTunnel;
use super::{Interceptor, UNCHECKED_PUSH, head};
use crate::notice::{Blocked, Notice};
use crate::scrub::Scrubber;
use crate::secret::Secret;
use crate::sync::lock;

/// How many bytes of a text that the sandbox chose go into the log.
const MAX_LOGGED_LENGTH: usize = 2048;
/// How many items of a list that the sandbox chose go into the log.
const MAX_LOGGED_ITEMS: usize = 32;
/// How long the body of a rejected request is read and discarded. A client that cannot finish sending does not read
/// why it was rejected.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(30);

/// Answers one request from the sandbox. An error closes the client's connection, as the server has closed its own.
pub(super) async fn handle_request(
    interceptor: Arc<Interceptor>,
    server: Arc<ServerConnection>,
    request: hyper::Request<Incoming>,
) -> Result<Response<ResponseBody>, BoxError> {
    let stream_permit = match server.sender {
        RequestSender::Http2(_) => interceptor.state.stream_permits.clone().acquire_owned().await.ok(),
        _ => None,
    };
    let (mut head, incoming) = request.into_parts();
    let mut exchange = Exchange::new(interceptor, server, &head);
    let mut body = RequestBody {
        already_read: Bytes::new(),
        rest: incoming,
        drops_trailers: exchange.guards_credentials,
        in_flight: None,
    };
    let response = match exchange.prepare(&mut head, &mut body).await {
        Ok(request) => {
            body.in_flight = Some(request.clone());
            exchange.forward(head, body, request).await?
        }
        Err(rejection) => {
            let response = exchange.reject(rejection);
            // This logs the request, which should not wait for its body.
            drop(exchange);
            let drain = async { while let Some(Ok(_)) = body.rest.frame().await {} };
            let _ = tokio::time::timeout(DRAIN_TIMEOUT, drain).await;
            response
        }
    };
    Ok(response.map(|body| body.with_stream_permit(stream_permit)))
}

/// A request under way. It is logged when it is dropped, and so also if the client leaves before the reply.
struct Exchange {
    interceptor: Arc<Interceptor>,
    server: Arc<ServerConnection>,
    record: Http,
    /// Whether the destination had a secret when the request began. The sandbox's own credentials are then kept from
    /// the server, and the reply is scrubbed.
    guards_credentials: bool,
}

impl Drop for Exchange {
    fn drop(&mut self) {
        self.interceptor.state.notify(Notice::Record(Event::Http(std::mem::take(&mut self.record))));
    }
}

impl Exchange {
    fn new(interceptor: Arc<Interceptor>, server: Arc<ServerConnection>, head: &Parts) -> Self {
        let destination = &interceptor.destination;
        let record = Http {
            pid: interceptor.pid,
            host: destination.host.to_string(),
            port: destination.port,
            method: truncate_for_log(head.method.as_str()),
            path: truncate_for_log(head.uri.path()),
            ..Http::default()
        };
        let guards_credentials = interceptor.state.policy().guards_credentials(destination);
        Self { interceptor, server, record, guards_credentials }
    }

    /// Decides on the request, and rewrites `head` into what the server should get.
    async fn prepare(&mut self, head: &mut Parts, body: &mut RequestBody) -> Result<Arc<Request>, Rejection> {
        let interceptor = self.interceptor.clone();
        let destination = &interceptor.destination;
        let policy = interceptor.state.policy();
        let mut request = head::parse_request(&interceptor, head, policy.has_request_rules(destination))
            .map_err(Rejection::bad_request)?;
        self.record.method = truncate_for_log(&request.method);

        let mut push = None;
        if request.may_be_push() && policy.has_push_rules(destination) {
            // A request that is refused whatever its refs are is not worth reading.
            self.decide(&policy, &request)?;
            let parsed = self.read_push(head, body).await?;
            request.updates = parsed.updates.clone();
            push = Some(parsed);
        }

        // The policy may have changed while the push was read. From here on a change sees the request, so deciding
        // under the latest policy leaves no gap.
        let request = Arc::new(request);
        interceptor.track_request(&request);
        let policy = interceptor.state.policy();
        if push.is_none() && request.may_be_push() && policy.has_push_rules(destination) {
            return Err(Rejection::forbidden(UNCHECKED_PUSH));
        }
        if !self.guards_credentials && policy.guards_credentials(destination) {
            let reason = "its rules changed meanwhile; send it again";
            return Err(Rejection::new(StatusCode::SERVICE_UNAVAILABLE, reason));
        }
        if let Err(mut rejection) = self.decide(&policy, &request) {
            rejection.git_report = push.and_then(|push| push.rejection(&rejection.reason));
            return Err(rejection);
        }

        let query = if self.guards_credentials {
            self.insert_secrets(&policy, head).await?
        } else {
            request.query.clone()
        };
        self.add_rule_headers(&policy, head)?;
        head::rewrite_target(&interceptor, head, query.as_deref())
            .map_err(|_| Rejection::bad_request("its target is malformed"))?;
        self.record.allowed = true;
        Ok(request)
    }

    /// Reads the refs at the start of a push's body. What it reads stays in `body`, to be sent on.
    async fn read_push(&mut self, head: &Parts, body: &mut RequestBody) -> Result<Push, Rejection> {
        let _permit = self.interceptor.state.push_permits.acquire().await;
        if head.headers.contains_key(CONTENT_ENCODING) {
            return Err(Rejection::bad_request("a compressed push cannot be checked"));
        }
        let (push, already_read) = Push::read(&mut body.rest).await.map_err(Rejection::bad_request)?;
        body.already_read = already_read;
        self.record.refs =
            push.updates.iter().take(MAX_LOGGED_ITEMS).map(|update| update.name.clone()).collect();
        Ok(push)
    }

    /// Asks the policy. If it refuses, the record gets the rule that would allow the request.
    fn decide(&mut self, policy: &NetworkPolicy, request: &Request) -> Result<(), Rejection> {
        let destination = &self.interceptor.destination;
        let Err(denial) = policy.decide_request(destination, request) else { return Ok(()) };
        self.record.rule = denial.remedy(destination, request);
        let remedy = self.record.rule.as_ref().map(|rule| format!("--allow {}", text::word(rule)));
        Err(Rejection { remedy, ..Rejection::forbidden(denial.to_string()) })
    }

    /// Whether nobody on the network could read a secret on its way to the server.
    fn is_safe_for_secrets(&self) -> bool {
        self.server.is_encrypted
            || self.interceptor.destination.address.is_some_and(|address| address.is_loopback())
    }

    /// Sets the headers that the policy's header rules give for this destination.
    fn add_rule_headers(&mut self, policy: &NetworkPolicy, head: &mut Parts) -> Result<(), Rejection> {
        if !self.is_safe_for_secrets() {
            return Ok(());
        }
        let invalid = || Rejection::bad_request("a rule's value cannot stand in a header");
        for rule in policy.headers_for(&self.interceptor.destination) {
            let name = HeaderName::try_from(&rule.name).map_err(|_| invalid())?;
            let mut value = HeaderValue::try_from(&rule.value).map_err(|_| invalid())?;
            value.set_sensitive(true);
            head.headers.insert(name, value);
            self.record.secrets.extend(rule.secrets.iter().map(|(name, _)| name.clone()));
        }
        Ok(())
    }

    /// Puts secrets in the place of their placeholders, and removes the sandbox's own credentials. Returns the query
    /// to send.
    async fn insert_secrets(
        &mut self,
        policy: &NetworkPolicy,
        head: &mut Parts,
    ) -> Result<Option<String>, Rejection> {
        let interceptor = self.interceptor.clone();
        let is_bound = |secret: &&Secret| {
            policy.secrets_for(&interceptor.destination).any(|binding| binding.name == secret.name)
        };
        let bound: Vec<&Secret> = interceptor.state.keyring.secrets.iter().filter(is_bound).collect();
        let credentials = Credentials::extract(&mut head.headers, head.uri.query(), &bound)
            .map_err(Rejection::forbidden)?;
        self.record.dropped =
            credentials.dropped.iter().take(MAX_LOGGED_ITEMS).map(|name| truncate_for_log(name)).collect();

        let mut values = vec![String::new(); bound.len()];
        for (index, secret) in bound.iter().enumerate() {
            if credentials.uses_secret(index) {
                values[index] = self.value_to_send(policy, secret).await?;
                self.record.secrets.push(secret.name.clone());
            }
        }
        forbid_compression(&mut head.headers);
        credentials
            .fill_in(&mut head.headers, &values)
            .map_err(|_| Rejection::bad_request("a secret cannot stand in a header"))
    }

    /// Returns a secret's current value, if it may go over this connection.
    async fn value_to_send(&self, policy: &NetworkPolicy, secret: &Secret) -> Result<String, Rejection> {
        let destination = &self.interceptor.destination;
        let allows_plain_http =
            policy.secrets_for(destination).any(|binding| binding.name == secret.name && binding.is_plain);
        if !self.is_safe_for_secrets() && !allows_plain_http {
            let authority = destination.host.with_port(destination.port);
            return Err(Rejection {
                remedy: Some(format!("--secret {}@http://{authority}", secret.name)),
                ..Rejection::forbidden(format!("{} does not go over plain HTTP", secret.name))
            });
        }
        match self.interceptor.state.keyring.current_value(secret).await {
            Ok(value) => Ok(value),
            Err(error) => {
                self.interceptor.warn_user(error.clone());
                let reason = match error.fix {
                    Some(fix) => format!("{}; {fix}", error.message),
                    None => error.message,
                };
                Err(Rejection::forbidden(reason))
            }
        }
    }

    /// Sends a prepared request to the server, and returns the response for the client.
    async fn forward(
        mut self,
        mut head: Parts,
        body: RequestBody,
        request: Arc<Request>,
    ) -> Result<Response<ResponseBody>, BoxError> {
        let on_upgrade = head.extensions.remove::<OnUpgrade>();
        let client_upgrade = if request.method == WEBSOCKET { on_upgrade } else { None };
        self.interceptor.is_upgrading.store(client_upgrade.is_some(), Ordering::Relaxed);

        let outgoing = hyper::Request::from_parts(head, body);
        let server = self.server.clone();
        let sent = match &server.sender {
            RequestSender::Http1(sender) => send_http1(sender, outgoing).await,
            RequestSender::Http2(sender) => sender.clone().send_request(outgoing).await,
            RequestSender::Broken(reason) => {
                self.record.secrets.clear();
                return Ok(self.reject(Rejection::new(StatusCode::BAD_GATEWAY, reason)));
            }
        };
        let response = match sent {
            Ok(response) => response,
            Err(cause) => {
                self.record.reason = Some(Error::cannot("get a reply", &cause).message);
                return Err(error_for_client(cause));
            }
        };
        self.record.status = Some(response.status().as_u16());
        self.warn_of_dropped_credentials(response.status());
        self.pass_response(response, request, client_upgrade)
    }

    /// Tells the user if the server probably refused a request because the gateway removed its credentials.
    fn warn_of_dropped_credentials(&self, status: StatusCode) {
        let is_refused = status == StatusCode::UNAUTHORIZED || status == StatusCode::FORBIDDEN;
        if is_refused && self.record.secrets.is_empty() && !self.record.dropped.is_empty() {
            let names = text::escape(self.record.dropped.join(", "));
            self.interceptor.warn_user(
                Error::new(format!("it refused a request whose own {names} was kept back"))
                    .fix("a host that has a secret gets no other credential; send the placeholder"),
            );
        }
    }

    /// Scrubs the server's response for the client, and sets up a WebSocket if the server agreed to one.
    fn pass_response(
        &mut self,
        mut response: Response<Incoming>,
        request: Arc<Request>,
        client_upgrade: Option<OnUpgrade>,
    ) -> Result<Response<ResponseBody>, BoxError> {
        let mut scrubber = None;
        let mut encoding = Encoding::Identity;
        if self.guards_credentials {
            let patterns = self.interceptor.state.keyring.patterns();
            patterns.scrub_headers(response.headers_mut());
            response.extensions_mut().remove::<hyper::ext::ReasonPhrase>();
            let Some(found) = body_encoding(&response) else {
                let reason = "the reply is in an encoding that could hide a secret";
                return Ok(self.reject(Rejection::new(StatusCode::BAD_GATEWAY, reason)));
            };
            encoding = found;
            // The body is decompressed in order to be scrubbed, and reaches the client that way.
            if encoding == Encoding::Gzip {
                response.headers_mut().remove(CONTENT_ENCODING);
                response.headers_mut().remove(CONTENT_LENGTH);
            }
            scrubber = Some(Scrubber::new(patterns));
        }
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            let tunnel = WebSocketTunnel {
                inside: client_upgrade.ok_or("the server switched protocols unasked")?,
                outside: hyper::upgrade::on(&mut response),
                scrubber: scrubber.take(),
                _in_flight: request.clone(),
            };
            *lock(&self.interceptor.tunnel) = Some(tunnel);
            self.interceptor.has_upgraded.store(true, Ordering::Relaxed);
        }
        Ok(response.map(|body| ResponseBody::from_server(body, request, scrubber, encoding)))
    }

    /// Records a rejection, tells the user if the request never left, and returns the response for the client.
    fn reject(&mut self, rejection: Rejection) -> Response<ResponseBody> {
        let record = &mut self.record;
        record.status = Some(rejection.status.as_u16());
        record.reason = Some(truncate_for_log(&rejection.reason));
        if !record.allowed {
            record.secrets.clear();
            let destination = &self.interceptor.destination;
            let method = record.method.chars().take(20).collect();
            let path = record.path.chars().take(100).collect();
            self.interceptor.state.notify(Notice::Blocked(Blocked {
                host: destination.host.clone(),
                port: destination.port,
                request: Some((method, path)),
                remedy: rejection.remedy.clone(),
            }));
        }
        rejection.into_response()
    }
}

fn truncate_for_log(text: &str) -> String {
    text[..text.floor_char_boundary(MAX_LOGGED_LENGTH)].to_owned()
}

/// Asks the server for a reply that is not compressed in any way, since compression could hide a secret in it.
fn forbid_compression(headers: &mut HeaderMap) {
    headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
    headers.remove(SEC_WEBSOCKET_EXTENSIONS);
    headers.remove("grpc-accept-encoding");
    if headers.get_all(TE).iter().any(|value| value != "trailers") {
        headers.remove(TE);
    }
}

/// HTTP/1 takes one request at a time, so the sender stays locked until the head of the response has come.
async fn send_http1(
    sender: &tokio::sync::Mutex<http1::SendRequest<RequestBody>>,
    request: hyper::Request<RequestBody>,
) -> hyper::Result<Response<Incoming>> {
    let mut sender = sender.lock().await;
    sender.ready().await?;
    sender.send_request(request).await
}

/// Returns the error with which the client's stream fails.
///
/// If the server never took the request, that is `REFUSED_STREAM`, after which a client may try again by itself
/// (RFC 9113, section 8.7).
fn error_for_client(cause: hyper::Error) -> BoxError {
    let http2_error = std::error::Error::source(&cause).and_then(|source| source.downcast_ref::<h2::Error>());
    let has_gone_away =
        http2_error.is_some_and(|error| error.is_go_away() && error.reason() == Some(h2::Reason::NO_ERROR));
    if has_gone_away || cause.is_canceled() {
        h2::Error::from(h2::Reason::REFUSED_STREAM).into()
    } else {
        cause.into()
    }
}

/// Returns how the response's body is encoded, or `None` if the gateway cannot decode it.
fn body_encoding(response: &Response<Incoming>) -> Option<Encoding> {
    if response.body().is_end_stream() {
        return Some(Encoding::Identity);
    }
    let is = |value: &HeaderValue, name: &str| value.as_bytes().eq_ignore_ascii_case(name.as_bytes());
    let headers = response.headers();
    if headers.get_all(TRANSFER_ENCODING).iter().any(|value| !is(value, "chunked")) {
        return None;
    }
    let codings: Vec<_> =
        headers.get_all(CONTENT_ENCODING).iter().filter(|value| !is(value, "identity")).collect();
    match codings[..] {
        [] => Some(Encoding::Identity),
        [coding] if is(coding, "gzip") => Some(Encoding::Gzip),
        _ => None,
    }
}
