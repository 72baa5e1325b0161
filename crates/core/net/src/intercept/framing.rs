//! Checks the framing of HTTP/1 requests before hyper's server reads them.
//!
//! hyper would settle an ambiguous length in its own way and not say so, and the real server might read it in another.

use std::io;
use std::pin::Pin;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::{Interceptor, Stream};
use crate::inspect::{MAX_HEAD_SIZE, RequestChecker, Violation};
use crate::sync::lock;

/// hyper gets this in the place of a violation. No request or chunk can start with it, so hyper answers 400 once it
/// has answered the earlier requests, and closes.
const UNPARSABLE: &[u8] = b"\0\n";

/// The client's stream, from which only checked bytes can be read. Writes pass unchanged.
pub(super) struct FramingCheck {
    stream: Box<dyn Stream>,
    interceptor: Arc<Interceptor>,
    /// It is `None` once the connection has become a WebSocket.
    checker: Option<RequestChecker>,
    /// The bytes that have come, and cannot be checked yet.
    pending: Vec<u8>,
    /// The bytes that hyper may read.
    checked: io::Cursor<Vec<u8>>,
    /// Where a violation is left for the interceptor, since hyper owns this stream.
    violation: Arc<Mutex<Option<Violation>>>,
}

impl FramingCheck {
    pub fn new(
        stream: Box<dyn Stream>,
        interceptor: Arc<Interceptor>,
        violation: Arc<Mutex<Option<Violation>>>,
    ) -> Self {
        Self {
            stream,
            interceptor,
            checker: Some(RequestChecker::without_upgrades()),
            pending: Vec::new(),
            checked: io::Cursor::default(),
            violation,
        }
    }

    fn has_checked_bytes(&self) -> bool {
        self.checked.position() != self.checked.get_ref().len() as u64
    }

    /// Takes more bytes from the client, and refills `checked`, which has to have been read to its end.
    fn check(&mut self, bytes: &[u8]) {
        self.pending.extend(bytes);
        self.checked.set_position(0);
        let checked = self.checked.get_mut();
        checked.clear();
        let Some(checker) = &mut self.checker else {
            checked.append(&mut self.pending);
            return;
        };
        // Any host passes here, since each request's host is checked once hyper has parsed it.
        let violation = match checker.pass(&mut self.pending, checked, &|_| true) {
            Err(violation) => violation,
            Ok(()) if self.pending.len() > MAX_HEAD_SIZE => Violation::TOO_LONG,
            Ok(()) => return,
        };
        checked.extend(UNPARSABLE);
        *lock(&self.violation) = Some(violation);
    }
}

impl AsyncRead for FramingCheck {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let start = buffer.filled().len();
        while !self.has_checked_bytes() && lock(&self.violation).is_none() {
            // The caller's buffer is borrowed for this read, and is emptied again below.
            ready!(Pin::new(&mut self.stream).poll_read(context, buffer))?;
            if buffer.filled().len() == start {
                break;
            }
            if self.interceptor.has_upgraded.load(Ordering::Relaxed) {
                self.checker = None;
            }
            self.check(&buffer.filled()[start..]);
            buffer.set_filled(start);
        }
        Pin::new(&mut self.checked).poll_read(context, buffer)
    }
}

impl AsyncWrite for FramingCheck {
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
        slices: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(context, slices)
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
