//! The bodies of intercepted requests and responses. They are passed on as they come, whatever their size.

use std::io::{self, Write};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use flate2::write::MultiGzDecoder;
use gabion_policy::Request;
use hyper::body::{Body, Bytes, Frame, Incoming, SizeHint};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::Sleep;

use crate::scrub::Scrubber;

/// How long the scrubber's delayed bytes wait for what follows them, before they are passed on anyway.
const RELEASE_TIMEOUT: Duration = Duration::from_millis(100);
/// How many bytes of gzip are decompressed at a time. They expand to at most about a thousand times this.
const GZIP_STEP: usize = 2048;

pub(super) type BoxError = Box<dyn std::error::Error + Send + Sync>;
type PollFrame = Poll<Option<Result<Frame<Bytes>, BoxError>>>;

fn ready_with(data: Bytes) -> PollFrame {
    Poll::Ready(Some(Ok(Frame::data(data))))
}

/// The body of a request, on its way to the server.
pub(super) struct RequestBody {
    /// The start of the body, if the gateway has read that in order to decide on the request.
    pub already_read: Bytes,
    pub rest: Incoming,
    /// Whether trailers are left out, since they could hold credentials too.
    pub drops_trailers: bool,
    /// This keeps the request under way while its body is being sent, which may go on after the response.
    pub in_flight: Option<Arc<Request>>,
}

impl Body for RequestBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> PollFrame {
        if !self.already_read.is_empty() {
            return ready_with(std::mem::take(&mut self.already_read));
        }
        match ready!(Pin::new(&mut self.rest).poll_frame(context)).transpose()? {
            Some(frame) if frame.is_trailers() && self.drops_trailers => Poll::Ready(None),
            frame => Poll::Ready(frame.map(Ok)),
        }
    }

    fn is_end_stream(&self) -> bool {
        self.already_read.is_empty() && self.rest.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        match self.rest.size_hint().exact() {
            Some(rest) => SizeHint::with_exact(rest + self.already_read.len() as u64),
            None => SizeHint::default(),
        }
    }
}

/// How the gateway has to decode a response's body in order to scrub it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Encoding {
    Identity,
    Gzip,
}

struct Gunzip {
    decoder: MultiGzDecoder<Vec<u8>>,
    /// What has come from the server, and has yet to be decompressed.
    compressed: Bytes,
}

impl Gunzip {
    /// Decompresses at most [`GZIP_STEP`] bytes, and returns what they expand to.
    fn step(&mut self) -> io::Result<Bytes> {
        let input = self.compressed.split_to(GZIP_STEP.min(self.compressed.len()));
        self.decoder.write_all(&input)?;
        self.decoder.flush()?;
        Ok(std::mem::take(self.decoder.get_mut()).into())
    }
}

/// The body of a response, on its way to the client. It goes from `incoming` through `gunzip` and then `scrubber`.
#[derive(Default)]
pub(super) struct ResponseBody {
    /// The server's body, until the scrubber has seen its end.
    incoming: Option<Incoming>,
    /// The frame that is sent after all else: the trailers, or the whole of a body that the gateway wrote itself.
    last_frame: Option<Frame<Bytes>>,
    scrubber: Option<Scrubber>,
    /// The part of the latest chunk that the scrubber has yet to get.
    unscrubbed: Bytes,
    gunzip: Option<Box<Gunzip>>,
    /// This runs while the scrubber has delayed bytes and the server is silent.
    release_timer: Option<Pin<Box<Sleep>>>,
    /// This keeps the request under way for as long as its response is.
    _in_flight: Option<Arc<Request>>,
    _stream_permit: Option<OwnedSemaphorePermit>,
    /// A body of known length is no stream of events, so no client waits for its delayed bytes, and no timer
    /// releases them.
    has_length: bool,
}

impl ResponseBody {
    /// Makes a body that the gateway wrote itself.
    pub fn fixed(bytes: Vec<u8>) -> Self {
        Self { last_frame: Some(Frame::data(bytes.into())), ..Self::default() }
    }

    pub fn from_server(
        body: Incoming,
        request: Arc<Request>,
        scrubber: Option<Scrubber>,
        encoding: Encoding,
    ) -> Self {
        let gunzip = match encoding {
            Encoding::Identity => None,
            Encoding::Gzip => {
                Some(Box::new(Gunzip { decoder: MultiGzDecoder::new(Vec::new()), compressed: Bytes::new() }))
            }
        };
        let has_length = body.size_hint().exact().is_some();
        Self {
            incoming: Some(body),
            scrubber,
            gunzip,
            has_length,
            _in_flight: Some(request),
            ..Self::default()
        }
    }

    /// Holds the permit of an HTTP/2 stream until the body is dropped.
    pub fn with_stream_permit(self, permit: Option<OwnedSemaphorePermit>) -> Self {
        Self { _stream_permit: permit, ..self }
    }

    /// Polls for the next frame, decompressed but not yet scrubbed.
    fn poll_decoded(&mut self, context: &mut Context<'_>) -> PollFrame {
        if !self.unscrubbed.is_empty() {
            return ready_with(std::mem::take(&mut self.unscrubbed));
        }
        let Some(incoming) = &mut self.incoming else { return Poll::Ready(None) };
        loop {
            if let Some(gunzip) = &mut self.gunzip
                && !gunzip.compressed.is_empty()
            {
                return ready_with(gunzip.step()?);
            }
            let Some(frame) = ready!(Pin::new(&mut *incoming).poll_frame(context)).transpose()? else {
                return Poll::Ready(None);
            };
            match &mut self.gunzip {
                Some(gunzip) if frame.is_data() => gunzip.compressed = frame.into_data().unwrap_or_default(),
                _ => return Poll::Ready(Some(Ok(frame))),
            }
        }
    }
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(self: Pin<&mut Self>, context: &mut Context<'_>) -> PollFrame {
        let this = self.get_mut();
        while this.incoming.is_some() {
            let polled = this.poll_decoded(context)?;
            let Some(scrubber) = &mut this.scrubber else { return polled.map(|frame| frame.map(Ok)) };
            let scrubbed = match polled {
                Poll::Pending if this.has_length || !scrubber.has_delayed_bytes() => return Poll::Pending,
                Poll::Pending => {
                    let timer = this
                        .release_timer
                        .get_or_insert_with(|| Box::pin(tokio::time::sleep(RELEASE_TIMEOUT)));
                    ready!(timer.as_mut().poll(context));
                    scrubber.release()
                }
                Poll::Ready(Some(frame)) if frame.is_data() => {
                    let mut chunk = frame.into_data().unwrap_or_default();
                    this.unscrubbed = chunk.split_off(scrubber.split_point(&chunk));
                    let is_last = this.unscrubbed.is_empty()
                        && this.gunzip.is_none()
                        && this.incoming.as_ref().is_some_and(Body::is_end_stream);
                    scrubber.push(chunk, is_last)
                }
                // The body has ended, with or without trailers.
                Poll::Ready(mut trailers) => {
                    if let Some(fields) = trailers.as_mut().and_then(Frame::trailers_mut) {
                        scrubber.patterns.scrub_headers(fields);
                    }
                    this.incoming = None;
                    this.last_frame = trailers;
                    scrubber.release()
                }
            };
            this.release_timer = None;
            if !scrubbed.is_empty() {
                return ready_with(scrubbed);
            }
        }
        Poll::Ready(this.last_frame.take().map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        self.last_frame.is_none()
            && self.unscrubbed.is_empty()
            && self.incoming.as_ref().is_none_or(|incoming| incoming.is_end_stream() && self.gunzip.is_none())
            && !self.scrubber.as_ref().is_some_and(Scrubber::has_delayed_bytes)
    }
}
