//! The HTTP client side of an intercepted connection, which talks to the real server.

use std::pin::Pin;

use gabion_base::Error;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};

use super::body::RequestBody;
use super::{MAX_STREAMS_PER_CONNECTION, STREAM_WINDOW_SIZE, Stream};
use crate::early_reply::IgnoreBrokenPipe;
use crate::inspect::MAX_HEAD_SIZE;

/// The one connection on which all of a client's requests go to the server.
pub(super) struct ServerConnection {
    pub is_encrypted: bool,
    pub sender: RequestSender,
}

pub(super) enum RequestSender {
    Http1(tokio::sync::Mutex<http1::SendRequest<RequestBody>>),
    Http2(http2::SendRequest<RequestBody>),
    /// The handshake with the server failed. Each request is answered with this reason, which tells the client more
    /// than failing its own handshake would.
    Broken(String),
}

/// The future that does the I/O of the server's connection. It ends when the server has closed that.
pub(super) type Driver = Pin<Box<dyn Future<Output = ()> + Send>>;

/// Returns a sender that has no server, with a driver that never ends.
pub(super) fn broken(reason: String) -> (RequestSender, Driver) {
    (RequestSender::Broken(reason), Box::pin(std::future::pending()))
}

/// Starts HTTP on the stream. If that fails, the sender is [`RequestSender::Broken`].
pub(super) async fn start_http(outside: Box<dyn Stream>, is_http2: bool) -> (RequestSender, Driver) {
    match handshake(outside, is_http2).await {
        Ok(started) => started,
        Err(cause) => broken(Error::cannot("speak HTTP to the server", &cause).message),
    }
}

async fn handshake(outside: Box<dyn Stream>, is_http2: bool) -> hyper::Result<(RequestSender, Driver)> {
    let outside = TokioIo::new(IgnoreBrokenPipe(outside));
    if is_http2 {
        let mut builder = http2::Builder::new(TokioExecutor::new());
        builder.max_header_list_size(MAX_HEAD_SIZE as u32);
        builder.initial_stream_window_size(STREAM_WINDOW_SIZE);
        // The window is larger than all of the streams' together, because replies that the sandbox leaves unread must
        // not be able to stall another in the middle of a secret.
        builder.initial_connection_window_size(4 * MAX_STREAMS_PER_CONNECTION * STREAM_WINDOW_SIZE);
        let (sender, connection) = builder.handshake(outside).await?;
        Ok((RequestSender::Http2(sender), into_driver(connection)))
    } else {
        let mut builder = http1::Builder::new();
        builder.preserve_header_case(true);
        let (sender, connection) = builder.handshake(outside).await?;
        Ok((RequestSender::Http1(sender.into()), into_driver(connection.with_upgrades())))
    }
}

fn into_driver(connection: impl Future + Send + 'static) -> Driver {
    Box::pin(async {
        let _ = connection.await;
    })
}
