//! The Connect protocol, with the JSON codec and no compression, as all the SDKs speak it.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use gabion_http::{Failure, Outcome, Reply, Request, Response, parse_json, respond, to_json, whole};
use http_body_util::BodyExt;
use hyper::StatusCode;
use hyper::body::{Bytes, Frame};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::mpsc;
use tokio::time::{Instant, Interval, Sleep};

use crate::server::feeds::Listener;

const MAX_MESSAGE_SIZE: usize = 4 << 20;
const STREAM_CONTENT_TYPE: &str = "application/connect+json";
/// The flag of the frame that ends a stream.
const END_STREAM_FLAG: u8 = 2;

#[derive(Serialize)]
struct RpcError<'a> {
    code: &'static str,
    message: &'a str,
}

/// The message that ends a stream.
#[derive(Serialize)]
struct EndOfStream<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<RpcError<'a>>,
}

pub fn check_codec(request: &Request) -> Outcome<()> {
    let kind = request.header("content-type").and_then(|kind| kind.split(';').next()).unwrap_or_default();
    let is_plain = |name: &&str| request.header(name).is_none_or(|coding| coding == "identity");
    let is_known = [STREAM_CONTENT_TYPE, "application/json"].contains(&kind)
        && ["content-encoding", "connect-content-encoding"].iter().all(is_plain);
    if !is_known {
        return Err(Failure::unsupported("any codec but uncompressed JSON"));
    }
    Ok(())
}

/// Returns the time limit that the client has set for the call, if any.
pub fn timeout(request: &Request) -> Outcome<Option<Duration>> {
    let Some(text) = request.header("connect-timeout-ms") else { return Ok(None) };
    match text.parse::<u64>() {
        Ok(millis) if text.len() <= 10 => Ok((millis > 0).then(|| Duration::from_millis(millis))),
        _ => Err(Failure::invalid("Connect-Timeout-Ms is malformed")),
    }
}

pub fn timed_out() -> Failure {
    Failure::new(StatusCode::GATEWAY_TIMEOUT, "the call's deadline passed")
}

/// Converts a failure to Connect's error, with the HTTP status that a unary call has for it.
fn error(failure: &Failure) -> (StatusCode, RpcError<'_>) {
    let (code, status) = match failure.status.as_u16() {
        400 => ("invalid_argument", failure.status),
        401 => ("unauthenticated", failure.status),
        403 => ("permission_denied", failure.status),
        404 => ("not_found", failure.status),
        409 => ("already_exists", failure.status),
        412 => ("failed_precondition", StatusCode::BAD_REQUEST),
        413 | 429 | 507 => ("resource_exhausted", StatusCode::TOO_MANY_REQUESTS),
        501 => ("unimplemented", failure.status),
        502 | 503 => ("unavailable", StatusCode::SERVICE_UNAVAILABLE),
        408 | 504 => ("deadline_exceeded", StatusCode::GATEWAY_TIMEOUT),
        _ => ("internal", StatusCode::INTERNAL_SERVER_ERROR),
    };
    (status, RpcError { code, message: &failure.message })
}

fn envelope(flags: u8, message: &str) -> Bytes {
    [&[flags][..], &(message.len() as u32).to_be_bytes(), message.as_bytes()].concat().into()
}

pub fn frame(message: impl Serialize) -> Bytes {
    text_frame(&to_json(message).to_string())
}

/// Frames a message that is JSON already.
pub fn text_frame(json: &str) -> Bytes {
    envelope(0, json)
}

pub fn last_frame(outcome: Result<(), &Failure>) -> Bytes {
    let end = EndOfStream { error: outcome.err().map(|failure| error(failure).1) };
    envelope(END_STREAM_FLAG, &to_json(end).to_string())
}

pub fn refusal(failure: &Failure, is_stream: bool) -> Response {
    let (status, body) = error(failure);
    if is_stream {
        respond(StatusCode::OK, STREAM_CONTENT_TYPE, whole(last_frame(Err(failure))))
    } else {
        Reply::new(status, body).into()
    }
}

/// Returns the whole reply to a call in which the client streams.
pub fn empty_stream() -> Response {
    respond(StatusCode::OK, STREAM_CONTENT_TYPE, whole([text_frame("{}"), last_frame(Ok(()))].concat()))
}

/// Reads the message of a unary call.
pub async fn message<T: DeserializeOwned>(request: &mut Request) -> Outcome<T> {
    parse_json(&request.read_body(MAX_MESSAGE_SIZE).await?)
}

/// Reads the only message of a call whose reply is a stream.
pub async fn only_message<T: DeserializeOwned>(request: &mut Request) -> Outcome<T> {
    let mut messages = Messages(request.read_body(MAX_MESSAGE_SIZE).await?);
    messages.next(request).await?.ok_or_else(|| Failure::invalid("the call has no message"))
}

/// Reads the messages that a client streams. It holds the bytes that have not been parsed yet.
#[derive(Default)]
pub struct Messages(Vec<u8>);

impl Messages {
    /// Returns the next message. A client may wait as long as it likes between two messages, but not within one.
    pub async fn next<T: DeserializeOwned>(&mut self, request: &mut Request) -> Outcome<Option<T>> {
        loop {
            if let Some(([flags, length @ ..], rest)) = self.0.split_first_chunk::<5>() {
                let length = u32::from_be_bytes(*length) as usize;
                if length > MAX_MESSAGE_SIZE || *flags != 0 {
                    return Err(Failure::invalid("a message is over 4 MiB, or its frame is malformed"));
                }
                if let Some(message) = rest.get(..length).map(parse_json) {
                    self.0.drain(..5 + length);
                    return message.map(Some);
                }
            }
            self.0.shrink_to(2 * self.0.len());
            request.charge_memory(self.0.len())?;
            let chunk = if self.0.is_empty() {
                request.chunk_without_timeout().await?
            } else {
                request.chunk().await?
            };
            match chunk {
                Some(chunk) => self.0.extend(chunk),
                None if self.0.is_empty() => return Ok(None),
                None => return Err(Failure::invalid("the last message is cut short")),
            }
        }
    }
}

struct FrameStream {
    frames: mpsc::Receiver<Bytes>,
    keepalive_timer: Interval,
    keepalive_frame: Bytes,
    deadline: Option<Pin<Box<Sleep>>>,
    has_ended: bool,
}

/// Starts a streamed reply with the message `first`. It sends `keepalive` at intervals, and ends at the call's
/// deadline.
pub fn stream(
    request: &Request,
    first: impl Serialize,
    keepalive: impl Serialize,
) -> Outcome<(Listener, Response)> {
    let seconds =
        request.header("keepalive-ping-interval").and_then(|seconds| seconds.parse().ok()).unwrap_or(50);
    let period = Duration::from_secs(u64::clamp(seconds, 1, 3600));
    let (sender, frames) = mpsc::channel(2);
    let _ = sender.try_send(frame(first));
    let stream = FrameStream {
        frames,
        keepalive_timer: tokio::time::interval_at(Instant::now() + period, period),
        keepalive_frame: frame(keepalive),
        deadline: timeout(request)?.map(|limit| Box::pin(tokio::time::sleep(limit))),
        has_ended: false,
    };
    Ok((Listener(sender), respond(StatusCode::OK, STREAM_CONTENT_TYPE, stream.boxed_unsync())))
}

impl hyper::body::Body for FrameStream {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        if self.has_ended {
            return Poll::Ready(None);
        }
        let is_late =
            self.deadline.as_mut().is_some_and(|deadline| deadline.as_mut().poll(context).is_ready());
        let behind =
            || Failure::too_many("this stream was not read for 60 seconds, so it was ended; connect again");
        let frame = match self.frames.poll_recv(context) {
            _ if is_late => last_frame(Err(&timed_out())),
            Poll::Ready(frame) => frame.unwrap_or_else(|| last_frame(Err(&behind()))),
            Poll::Pending if self.keepalive_timer.poll_tick(context).is_ready() => {
                self.keepalive_frame.clone()
            }
            Poll::Pending => return Poll::Pending,
        };
        self.has_ended = frame.first() == Some(&END_STREAM_FLAG);
        Poll::Ready(Some(Ok(Frame::data(frame))))
    }
}
