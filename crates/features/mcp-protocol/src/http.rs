//! MCP's HTTP transport, without sessions: each request stands alone, so a restart of the server loses nothing.

use std::convert::Infallible;
use std::sync::Arc;

use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::Bytes;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::http::request::Parts;
use hyper::{Method, StatusCode};
use rmcp::transport::streamable_http_server::session::never::NeverSessionManager;
use rmcp::transport::streamable_http_server::{StreamableHttpServerConfig, StreamableHttpService};
use serde_json::Value;

use crate::handler::Handler;
use crate::lines::{self, MAX_MESSAGE_SIZE};

pub type Response = hyper::Response<BoxBody<Bytes, Infallible>>;

/// Makes a response with `error` as its JSON body.
pub fn refuse(status: StatusCode, error: &Value) -> Response {
    let mut response = Response::new(Full::new(error.to_string().into()).boxed());
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}

/// Returns the response to a request whose body is over [`MAX_MESSAGE_SIZE`].
pub fn too_large() -> Response {
    refuse(StatusCode::PAYLOAD_TOO_LARGE, &lines::too_large_error(&[]))
}

/// Answers one request. The caller must already have checked that the client may ask, and that it is not a web page.
pub async fn answer(handler: Handler, head: Parts, body: Vec<u8>) -> Response {
    if head.method == Method::POST
        && let Err(refusal) = lines::parse(&body)
    {
        return refuse(StatusCode::BAD_REQUEST, &refusal);
    }
    let config = StreamableHttpServerConfig::default()
        .disable_allowed_hosts()
        .with_legacy_session_mode(false)
        .with_max_request_body_bytes(MAX_MESSAGE_SIZE);
    let service = StreamableHttpService::new(
        move || Ok(handler.clone()),
        Arc::new(NeverSessionManager::default()),
        config,
    );
    service.handle(hyper::Request::from_parts(head, Full::new(Bytes::from(body)))).await
}
