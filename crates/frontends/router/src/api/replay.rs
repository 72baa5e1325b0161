//! A request's body that is passed on as it arrives, and that can be sent again for as long as only a little of it has arrived.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};

use gabion_base::lock;
use gabion_http::Body;
use http_body_util::BodyExt;
use hyper::body::{Body as _, Bytes, Frame, Incoming, SizeHint};

const MAX_KEPT_SIZE: usize = 256 * 1024;

struct SharedBody {
    /// What is still to come from the client. It is `None` once that has ended.
    rest: Option<Incoming>,
    /// All that has been read so far. It is `None` once that is too much to keep.
    kept: Option<Vec<u8>>,
    /// How many copies have been made. Only the latest may read from the client.
    copies: u32,
}

pub struct ReplayableBody {
    shared: Arc<Mutex<SharedBody>>,
    length: Option<u64>,
}

/// The body of one attempt to send the request.
struct BodyCopy {
    shared: Arc<Mutex<SharedBody>>,
    number: u32,
    /// What had been read when this copy was made, which it yields first.
    replayed: Bytes,
    /// How many bytes it has yet to yield, if the length is known.
    remaining: Option<u64>,
}

impl ReplayableBody {
    /// Takes either a body that is still to be read, as `rest`, or one that has been read, as `whole`.
    pub fn new(rest: Option<Incoming>, whole: Vec<u8>) -> Self {
        let rest = rest.filter(|rest| !rest.is_end_stream());
        let length = rest.as_ref().map_or(Some(whole.len() as u64), |rest| rest.size_hint().exact());
        Self { shared: Arc::new(Mutex::new(SharedBody { rest, kept: Some(whole), copies: 0 })), length }
    }

    /// Returns the body from its start, or `None` if too much of it has been read for that.
    pub fn copy(&self) -> Option<Body> {
        let mut shared = lock(&self.shared);
        let replayed = shared.kept.clone()?.into();
        shared.copies += 1;
        let copy =
            BodyCopy { shared: self.shared.clone(), number: shared.copies, replayed, remaining: self.length };
        Some(copy.boxed_unsync())
    }
}

impl SharedBody {
    /// Adds a frame to what is kept. After an error, trailers or too much data, nothing is kept any more.
    fn keep(&mut self, frame: &hyper::Result<Frame<Bytes>>) {
        if let Some(kept) = &mut self.kept
            && let Ok(frame) = frame
            && let Some(data) = frame.data_ref()
            && kept.len() + data.len() <= MAX_KEPT_SIZE
        {
            kept.extend_from_slice(data);
        } else {
            self.kept = None;
        }
    }
}

impl BodyCopy {
    fn poll_client(&self, context: &mut Context<'_>) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let shared = &mut *lock(&self.shared);
        if shared.copies != self.number {
            return Poll::Ready(Some(Err(io::ErrorKind::Interrupted.into())));
        }
        let Some(rest) = &mut shared.rest else { return Poll::Ready(None) };
        let frame = ready!(Pin::new(rest).poll_frame(context));
        match &frame {
            Some(frame) => shared.keep(frame),
            None => shared.rest = None,
        }
        Poll::Ready(frame.map(|frame| frame.map_err(io::Error::other)))
    }
}

impl hyper::body::Body for BodyCopy {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let replayed = std::mem::take(&mut self.replayed);
        let frame = if replayed.is_empty() {
            ready!(self.poll_client(context))
        } else {
            Some(Ok(Frame::data(replayed)))
        };
        let length = match &frame {
            Some(Ok(frame)) => frame.data_ref().map_or(0, Bytes::len),
            _ => 0,
        };
        self.remaining = self.remaining.map(|remaining| remaining.saturating_sub(length as u64));
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.remaining == Some(0)
    }

    fn size_hint(&self) -> SizeHint {
        self.remaining.map(SizeHint::with_exact).unwrap_or_default()
    }
}
