//! Builds the console's replies, each of which has the security headers that confine the page.

use gabion_base::{Context, Error, Result, text};
use http_body_util::Full;
use hyper::body::Bytes;
use hyper::header::HeaderValue;
use hyper::{Response, StatusCode};
use serde::Serialize;

pub type Reply = Response<Full<Bytes>>;

/// It requires trusted types and allows none to be made, so no string can become markup or script.
const CONTENT_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; worker-src 'none'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";
const HEADERS: [(&str, &str); 7] = [
    ("content-security-policy", CONTENT_POLICY),
    ("cross-origin-opener-policy", "same-origin"),
    ("cross-origin-resource-policy", "same-origin"),
    ("x-content-type-options", "nosniff"),
    ("x-frame-options", "DENY"),
    ("referrer-policy", "same-origin"),
    ("cache-control", "no-store"),
];

/// An error for the page, with the HTTP status that it is sent under.
pub struct Failure {
    pub status: StatusCode,
    pub error: Error,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { status: StatusCode::UNPROCESSABLE_ENTITY, error }
    }
}

impl Failure {
    pub fn new(status: StatusCode, message: impl Into<String>, fix: &str) -> Self {
        Self { status, error: Error::new(message).fix(fix) }
    }

    pub fn reply(&self) -> Reply {
        let mut reply = json(&self.error);
        *reply.status_mut() = self.status;
        reply
    }
}

pub fn json(value: &impl Serialize) -> Reply {
    let mut body = Vec::new();
    let _ = text::write_json(&mut body, value);
    content("application/json", body.into())
}

pub fn content(content_type: &'static str, body: Bytes) -> Reply {
    let mut reply = Response::new(Full::new(body));
    for (name, value) in HEADERS.into_iter().chain([("content-type", content_type)]) {
        reply.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    reply
}

pub fn to_json(reply: impl Serialize) -> Result<serde_json::Value> {
    serde_json::to_value(reply).cannot("write the reply")
}
