//! Replies: JSON documents, pages of lists, downloads and streams.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use gabion_base::Time;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::StatusCode;
use hyper::body::{Bytes, Frame};
use hyper::header::{CONTENT_LENGTH, CONTENT_TYPE, HeaderValue};
use serde::Serialize;
use serde_json::Value;
use tokio::sync::mpsc;

use crate::failure::{Failure, Outcome};
use crate::request::{Query, STALL_TIMEOUT};

/// In a node's reply, this header says that nothing was done. It has the tag of the node to ask instead, if that is known.
pub const ELSEWHERE_HEADER: &str = "gabion-cluster-elsewhere";

pub type Body = UnsyncBoxBody<Bytes, io::Error>;
pub type Response = hyper::Response<Body>;

/// Makes a body of bytes that are all in memory.
pub fn whole(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(io::Error::other).boxed_unsync()
}

/// Converts one of the API's types to JSON, in which the keys of each object are sorted.
pub fn to_json(value: impl Serialize) -> Value {
    // Only a map whose keys are not strings could fail, and the API has none.
    serde_json::to_value(value).unwrap_or_default()
}

/// The JSON object with no fields.
#[derive(Serialize)]
pub struct Empty {}

/// The reply to `GET /health`.
#[derive(Serialize)]
pub struct Health {
    status: &'static str,
}

impl Health {
    pub const OK: Self = Self { status: "ok" };
}

/// Makes a response, with headers that keep a browser from running what a sandbox wrote as a page of the server's.
pub fn respond(status: StatusCode, content_type: &'static str, body: Body) -> Response {
    let mut response = Response::new(body);
    *response.status_mut() = status;
    let headers = response.headers_mut();
    if status != StatusCode::NO_CONTENT {
        headers.insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    }
    headers.insert("x-content-type-options", HeaderValue::from_static("nosniff"));
    headers.insert("content-security-policy", HeaderValue::from_static("default-src 'none'; sandbox"));
    response
}

/// Makes a response that carries the file at `path` as an attachment.
pub fn download(path: &str, length: Option<u64>, body: Body) -> Response {
    let mut response = respond(StatusCode::OK, "application/octet-stream", body);
    let name = percent_encoding::utf8_percent_encode(
        path.rsplit('/').next().unwrap_or(path),
        gabion_net::PERCENT_ENCODED,
    );
    if let Ok(disposition) = HeaderValue::try_from(format!("attachment; filename*=UTF-8''{name}")) {
        response.headers_mut().insert(hyper::header::CONTENT_DISPOSITION, disposition);
    }
    if let Some(length) = length {
        response.headers_mut().insert(CONTENT_LENGTH, length.into());
    }
    response
}

/// A reply in JSON. It can be cloned, so that a retried call can be given the same one.
#[derive(Clone)]
pub struct Reply {
    status: StatusCode,
    body: Bytes,
    header: Option<(&'static str, String)>,
}

/// An item of a list that is returned in pages. Items are ordered by their time of creation, and then by id.
pub struct PageItem<T> {
    pub created: Time,
    pub id: String,
    pub value: T,
}

/// Parses a `nextToken`, which is the time and the id of the last item of the page before.
fn parse_page_token(token: &str) -> Option<(Time, &str)> {
    let (time, id) = token.split_once('.')?;
    Some((Time(time.parse().ok()?), id))
}

impl Reply {
    pub fn new(status: StatusCode, value: impl Serialize) -> Self {
        Self { status, body: to_json(value).to_string().into(), header: None }
    }

    pub fn ok(value: impl Serialize) -> Self {
        Self::new(StatusCode::OK, value)
    }

    pub fn created(value: impl Serialize) -> Self {
        Self::new(StatusCode::CREATED, value)
    }

    pub fn no_content() -> Self {
        Self { status: StatusCode::NO_CONTENT, body: Bytes::new(), header: None }
    }

    /// Returns the page of `items` that the query's `limit` and `nextToken` ask for. An item for which `describe` returns
    /// `None` is left out. A token is a position in the order, so it stays valid while the list changes.
    pub fn page<T, D: Serialize>(
        query: &Query,
        mut items: Vec<PageItem<T>>,
        is_oldest_first: bool,
        mut describe: impl FnMut(T) -> Option<D>,
    ) -> Outcome<Self> {
        let sort_key = |time: Time, id: &str| {
            (if is_oldest_first { time.0 } else { time.0.saturating_neg() }, id.to_owned())
        };
        if let Some(token) = query.get("nextToken").filter(|token| !token.is_empty()) {
            let (time, id) = parse_page_token(token)
                .ok_or_else(|| Failure::invalid("nextToken is not one that this server gave"))?;
            let after = sort_key(time, id);
            items.retain(|item| sort_key(item.created, &item.id) > after);
        }
        items.sort_by_cached_key(|item| sort_key(item.created, &item.id));
        let limit = query.page_size()?;
        let mut page = Vec::new();
        let mut last_token = String::new();
        for item in items {
            let Some(description) = describe(item.value) else { continue };
            if page.len() == limit {
                return Ok(Self { header: Some(("x-next-token", last_token)), ..Self::ok(page) });
            }
            page.push(description);
            last_token = format!("{}.{}", item.created.0, item.id);
        }
        Ok(Self::ok(page))
    }
}

impl From<Failure> for Reply {
    fn from(failure: Failure) -> Self {
        let header = match failure.status {
            StatusCode::TOO_MANY_REQUESTS => Some(("should-retry", "false".to_owned())),
            StatusCode::SERVICE_UNAVAILABLE => Some(("retry-after", "1".to_owned())),
            _ => failure.other_node().map(|tag| (ELSEWHERE_HEADER, tag.to_owned())),
        };
        Self { header, ..Self::new(failure.status, failure.body()) }
    }
}

impl From<Reply> for Response {
    fn from(Reply { status, body, header }: Reply) -> Self {
        let mut response = respond(status, "application/json", whole(body));
        if let Some((name, value)) = header
            && let Ok(value) = HeaderValue::try_from(value)
        {
            response.headers_mut().insert(name, value);
        }
        response
    }
}

/// The sending end of a streamed body. It buffers two chunks at most, and `None` marks the end.
pub struct BodySender(mpsc::Sender<Option<Bytes>>);

struct StreamedBody(mpsc::Receiver<Option<Bytes>>);

/// Makes a body that is sent as it is produced.
pub fn stream() -> (BodySender, Body) {
    let (sender, receiver) = mpsc::channel(2);
    (BodySender(sender), StreamedBody(receiver).boxed_unsync())
}

impl BodySender {
    /// Sends a chunk. Returns false if the client has gone, or has stalled.
    pub async fn send(&self, bytes: impl Into<Bytes>) -> bool {
        self.0.send_timeout(Some(bytes.into()), STALL_TIMEOUT).await.is_ok()
    }

    /// Ends the body. If the sender is dropped instead, the client sees that the body broke off.
    pub async fn finish(self) {
        let _ = self.0.send_timeout(None, STALL_TIMEOUT).await;
    }

    /// Waits until the client has gone.
    pub async fn closed(&self) {
        self.0.closed().await;
    }
}

impl hyper::body::Body for StreamedBody {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        self.0.poll_recv(context).map(|chunk| match chunk {
            Some(bytes) => bytes.map(|bytes| Ok(Frame::data(bytes))),
            None => Some(Err(io::ErrorKind::UnexpectedEof.into())),
        })
    }
}
