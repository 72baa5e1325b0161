//! Lets an HTTP client see the reply of a server that answers early and closes, as with status 413.
//!
//! The write of the rest of the request then fails, and the client would report that instead of the reply.

use std::io::{self, ErrorKind, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// A stream that discards what is written once the server has gone. Reading then finds the reply, and the end.
pub(crate) struct IgnoreBrokenPipe<T>(pub T);

/// Turns the error of a write to a closed connection into a success with the value `success`.
fn ignore_broken_pipe<T>(outcome: Poll<io::Result<T>>, success: T) -> Poll<io::Result<T>> {
    match outcome {
        Poll::Ready(Err(cause))
            if matches!(cause.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset) =>
        {
            Poll::Ready(Ok(success))
        }
        outcome => outcome,
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for IgnoreBrokenPipe<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(context, buffer)
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for IgnoreBrokenPipe<T> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        ignore_broken_pipe(Pin::new(&mut self.0).poll_write(context, bytes), bytes.len())
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let length = slices.iter().map(|slice| slice.len()).sum();
        ignore_broken_pipe(Pin::new(&mut self.0).poll_write_vectored(context, slices), length)
    }

    fn is_write_vectored(&self) -> bool {
        self.0.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        ignore_broken_pipe(Pin::new(&mut self.0).poll_flush(context), ())
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(context)
    }
}
