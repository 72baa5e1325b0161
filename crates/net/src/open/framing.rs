//! Stands before the HTTP/1 server, which would settle an ambiguous length and not say so.

use std::io;
use std::pin::Pin;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::{Link, Stream};
use crate::gateway::lock;
use crate::inspect::{MAX_HELD, Requests, Violation};

/// No request or chunk can start with it, so the server answers 400 in its turn, and closes.
const UNPARSABLE: &[u8] = b"\0\n";

pub(super) struct Strict {
    stream: Box<dyn Stream>,
    link: Arc<Link>,
    /// `None` after a switch to WebSocket.
    requests: Option<Requests>,
    held: Vec<u8>,
    judged: io::Cursor<Vec<u8>>,
    violation: Arc<Mutex<Option<Violation>>>,
}

impl Strict {
    pub fn new(stream: Box<dyn Stream>, link: Arc<Link>, violation: Arc<Mutex<Option<Violation>>>) -> Self {
        let (held, judged) = Default::default();
        Self { stream, link, requests: Some(Requests::without_upgrades()), held, judged, violation }
    }

    fn judge(&mut self, bytes: &[u8]) {
        self.held.extend(bytes);
        self.judged.set_position(0);
        let judged = self.judged.get_mut();
        judged.clear();
        let verdict = match &mut self.requests {
            Some(requests) => requests.pass(&mut self.held, judged, &|_| true),
            None => return judged.append(&mut self.held),
        };
        let too_long = (self.held.len() > MAX_HELD).then_some(Violation::TOO_LONG);
        if let Some(violation) = verdict.err().or(too_long) {
            judged.extend(UNPARSABLE);
            *lock(&self.violation) = Some(violation);
        }
    }
}

impl AsyncRead for Strict {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        out: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let start = out.filled().len();
        while self.judged.position() == self.judged.get_ref().len() as u64 && lock(&self.violation).is_none()
        {
            ready!(Pin::new(&mut self.stream).poll_read(context, out))?;
            if out.filled().len() == start {
                break;
            }
            if self.link.has_switched.load(Ordering::Relaxed) {
                self.requests = None;
            }
            self.judge(&out.filled()[start..]);
            out.set_filled(start);
        }
        Pin::new(&mut self.judged).poll_read(context, out)
    }
}

impl AsyncWrite for Strict {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        parts: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(context, parts)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
