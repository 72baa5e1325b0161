//! The bodies of requests and replies. They are passed on as they come, whatever their size.

use std::io::Write;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use flate2::write::MultiGzDecoder;
use gabion_policy::Request;
use hyper::body::{Body, Bytes, Frame, Incoming, SizeHint};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::Sleep;

use super::echo::Scrubber;

/// How long the last word of a reply waits for what follows it.
const PATIENCE: Duration = Duration::from_millis(100);
/// It unpacks to at most a thousand times this.
const GZIP_STEP: usize = 2048;

pub(super) type Failure = Box<dyn std::error::Error + Send + Sync>;
type Polled = Poll<Option<Result<Frame<Bytes>, Failure>>>;

pub(super) struct Upload {
    /// What the gateway has read of it already.
    pub start: Bytes,
    pub rest: Incoming,
    /// They could hold credentials too.
    pub drops_trailers: bool,
    /// It is under way while this lives, which may be after the reply.
    pub request: Option<Arc<Request>>,
}

impl Body for Upload {
    type Data = Bytes;
    type Error = Failure;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Polled {
        if !self.start.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut self.start)))));
        }
        let frame = ready!(Pin::new(&mut self.rest).poll_frame(context)).transpose()?;
        Poll::Ready(frame.filter(|frame| !(frame.is_trailers() && self.drops_trailers)).map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        self.start.is_empty() && self.rest.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.rest
            .size_hint()
            .exact()
            .map(|rest| SizeHint::with_exact(rest + self.start.len() as u64))
            .unwrap_or_default()
    }
}

#[derive(Default)]
pub(super) struct Reply {
    rest: Option<Incoming>,
    /// To be sent when all else has been.
    last: Option<Frame<Bytes>>,
    scrubber: Option<Scrubber>,
    /// What the scrubber has yet to get of the latest piece.
    unscrubbed: Bytes,
    /// With what it has yet to unpack.
    gzip: Option<Box<(MultiGzDecoder<Vec<u8>>, Bytes)>>,
    waiting: Option<Pin<Box<Sleep>>>,
    /// The request counts as under way for as long as this lives.
    _request: Option<Arc<Request>>,
    _turn: Option<OwnedSemaphorePermit>,
    /// Nobody waits for the last word of a reply whose length is known.
    has_length: bool,
}

impl Reply {
    pub fn fixed(bytes: Vec<u8>) -> Self {
        Self { last: Some(Frame::data(bytes.into())), ..Self::default() }
    }

    pub fn of(body: Incoming, request: Arc<Request>, scrubber: Option<Scrubber>, is_gzip: bool) -> Self {
        let gzip = is_gzip.then(|| Box::new((MultiGzDecoder::new(Vec::new()), Bytes::new())));
        let has_length = body.size_hint().exact().is_some();
        Self { rest: Some(body), scrubber, gzip, has_length, _request: Some(request), ..Self::default() }
    }

    pub fn keeping(self, turn: Option<OwnedSemaphorePermit>) -> Self {
        Self { _turn: turn, ..self }
    }

    fn poll_unpacked(&mut self, context: &mut Context<'_>) -> Polled {
        if !self.unscrubbed.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut self.unscrubbed)))));
        }
        let Some(rest) = &mut self.rest else { return Poll::Ready(None) };
        loop {
            if let Some((decoder, packed)) = self.gzip.as_deref_mut().filter(|(_, packed)| !packed.is_empty())
            {
                decoder
                    .write_all(&packed.split_to(GZIP_STEP.min(packed.len())))
                    .and_then(|()| decoder.flush())?;
                return Poll::Ready(Some(Ok(Frame::data(std::mem::take(decoder.get_mut()).into()))));
            }
            match (ready!(Pin::new(&mut *rest).poll_frame(context)).transpose()?, &mut self.gzip) {
                (Some(frame), Some(gzip)) if frame.is_data() => {
                    gzip.1 = frame.into_data().unwrap_or_default()
                }
                (frame, _) => return Poll::Ready(frame.map(Ok)),
            }
        }
    }
}

impl Body for Reply {
    type Data = Bytes;
    type Error = Failure;

    fn poll_frame(self: Pin<&mut Self>, context: &mut Context<'_>) -> Polled {
        let this = self.get_mut();
        while this.rest.is_some() {
            let polled = this.poll_unpacked(context)?;
            let Some(scrubber) = &mut this.scrubber else { return polled.map(|frame| frame.map(Ok)) };
            let passed = match polled.map(|frame| frame.map(Frame::into_data)) {
                Poll::Pending if this.has_length || !scrubber.is_holding() => return Poll::Pending,
                Poll::Pending => {
                    ready!(
                        this.waiting
                            .get_or_insert_with(|| Box::pin(tokio::time::sleep(PATIENCE)))
                            .as_mut()
                            .poll(context)
                    );
                    scrubber.release()
                }
                Poll::Ready(Some(Ok(mut piece))) => {
                    this.unscrubbed = piece.split_off(scrubber.first_part(&piece));
                    let is_last = this.unscrubbed.is_empty() && this.gzip.is_none();
                    scrubber.push(piece, is_last && this.rest.as_ref().is_some_and(Body::is_end_stream))
                }
                Poll::Ready(trailers) => {
                    (this.rest, this.last) = (None, trailers.and_then(Result::err));
                    this.last
                        .iter_mut()
                        .filter_map(Frame::trailers_mut)
                        .for_each(|fields| scrubber.echoes.scrub_headers(fields));
                    scrubber.release()
                }
            };
            this.waiting = None;
            if !passed.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(passed))));
            }
        }
        Poll::Ready(this.last.take().map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        self.last.is_none()
            && self.unscrubbed.is_empty()
            && self.rest.as_ref().is_none_or(|rest| rest.is_end_stream() && self.gzip.is_none())
            && !self.scrubber.as_ref().is_some_and(Scrubber::is_holding)
    }
}
