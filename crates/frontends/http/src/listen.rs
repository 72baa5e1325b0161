//! Accepts connections. One port takes both TLS and plain HTTP, each as HTTP/1.1 or HTTP/2.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use gabion_base::{Context, Result};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use rustix::net::sockopt;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Notify;
use tokio_rustls::TlsAcceptor;

use crate::observe::Gauges;
use crate::reply::Response;
use crate::request::Request;
use crate::tls;

const MAX_STREAMS_PER_CONNECTION: u32 = 512;
pub const MAX_HEAD_SIZE: usize = 64 * 1024;
/// How long a client has for the TLS handshake and the head of its first request.
const FIRST_REQUEST_TIMEOUT: Duration = Duration::from_secs(20);
/// How long a client has for the head of a later request, and how long it may acknowledge nothing.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
/// The first byte of a TLS connection: the content type of a handshake record (RFC 8446, section 5.1).
const TLS_HANDSHAKE: u8 = 0x16;
const SERVER_FULL_REPLY: &str = "HTTP/1.1 503 Service Unavailable\r\nretry-after: 1\r\nconnection: close\r\ncontent-type: application/json\r\n\r\n\
    {\"code\":503,\"message\":\"the server has all the connections that it can\"}";

/// Answers the requests that come to one port.
pub trait Front: Send + Sync + 'static {
    const MAX_CONNECTIONS: u64;
    /// A request is from a peer if the client's certificate is for this name.
    const PEER: &'static str;

    fn gauges(&self) -> &Gauges;
    fn tls(&self) -> Option<TlsAcceptor>;
    fn answer(self: Arc<Self>, request: Request) -> impl Future<Output = Response> + Send;
}

/// Serves the connections that come to `listener`. It returns only if the listener cannot be set up.
pub async fn listen<F: Front>(handler: Arc<F>, listener: std::net::TcpListener) -> Result<()> {
    let _ = rustix::net::listen(&listener, F::MAX_CONNECTIONS as i32);
    listener.set_nonblocking(true).cannot("listen")?;
    let listener = TcpListener::from_std(listener).cannot("listen")?;
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            // The process has most likely run out of descriptors.
            tokio::time::sleep(Duration::from_millis(50)).await;
            continue;
        };
        if handler.gauges().connections.load(Ordering::Relaxed) >= F::MAX_CONNECTIONS {
            handler.gauges().refused_connections.fetch_add(1, Ordering::Relaxed);
            refuse_connection(&stream);
            continue;
        }
        handler.gauges().connections.fetch_add(1, Ordering::Relaxed);
        let handler = handler.clone();
        tokio::spawn(async move {
            let first_request = Arc::new(Notify::new());
            tokio::select! {
                _ = serve_connection(&handler, stream, &first_request) => {}
                () = first_request_is_overdue(&first_request) => {}
            }
            handler.gauges().connections.fetch_sub(1, Ordering::Relaxed);
        });
    }
}

fn refuse_connection(stream: &TcpStream) {
    // A request that was left unread would turn the close into a reset.
    let _ = rustix::io::read(stream, &mut [0; 4096]);
    let _ = rustix::net::send(stream, SERVER_FULL_REPLY.as_bytes(), rustix::net::SendFlags::NOSIGNAL);
}

/// Returns if the first request does not come in time, and otherwise never.
async fn first_request_is_overdue(first_request: &Notify) {
    if tokio::time::timeout(FIRST_REQUEST_TIMEOUT, first_request.notified()).await.is_ok() {
        std::future::pending::<()>().await;
    }
}

/// What the start of a connection has shown about all of its requests.
#[derive(Clone, Copy, Default)]
struct Transport {
    is_encrypted: bool,
    is_from_peer: bool,
}

async fn serve_connection<F: Front>(
    handler: &Arc<F>,
    stream: TcpStream,
    first_request: &Arc<Notify>,
) -> std::io::Result<()> {
    stream.set_nodelay(true)?;
    sockopt::set_socket_keepalive(&stream, true)?;
    sockopt::set_tcp_keepidle(&stream, IDLE_TIMEOUT / 2)?;
    sockopt::set_tcp_keepintvl(&stream, IDLE_TIMEOUT / 12)?;
    sockopt::set_tcp_user_timeout(&stream, IDLE_TIMEOUT.as_millis() as u32)?;
    let mut first_byte = [0];
    stream.peek(&mut first_byte).await?;
    if first_byte == [TLS_HANDSHAKE] {
        let acceptor = handler.tls().ok_or(std::io::ErrorKind::Unsupported)?;
        let stream = Box::pin(acceptor.accept(stream)).await?;
        let is_from_peer = tls::is_for_name(stream.get_ref().1.peer_certificates(), F::PEER);
        serve_requests(handler, stream, Transport { is_encrypted: true, is_from_peer }, first_request).await;
    } else {
        serve_requests(handler, stream, Transport::default(), first_request).await;
    }
    Ok(())
}

/// A connection's stream of bytes, with or without TLS.
pub trait ByteStream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> ByteStream for T {}

async fn serve_requests(
    handler: &Arc<impl Front>,
    stream: impl ByteStream + 'static,
    Transport { is_encrypted, is_from_peer }: Transport,
    first_request: &Arc<Notify>,
) {
    let handler = handler.clone();
    let first_request = first_request.clone();
    let service = service_fn(move |request: hyper::Request<hyper::body::Incoming>| {
        first_request.notify_one();
        let handler = handler.clone();
        let (head, body) = request.into_parts();
        let request = Request { head, body: Some(body), is_encrypted, is_from_peer, key: None, memory: None };
        Box::pin(async move { Ok::<_, Infallible>(handler.answer(request).await) })
    });
    let mut builder = Builder::new(TokioExecutor::new());
    builder.http1().timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT).max_buf_size(MAX_HEAD_SIZE);
    let mut http2 = builder.http2();
    http2.timer(TokioTimer::new()).keep_alive_interval(IDLE_TIMEOUT / 2).keep_alive_timeout(IDLE_TIMEOUT / 2);
    http2.max_concurrent_streams(MAX_STREAMS_PER_CONNECTION).max_header_list_size(MAX_HEAD_SIZE as u32);
    // An upload that waits must not use up the window that the other streams share.
    http2.initial_stream_window_size(256 << 10).initial_connection_window_size(8 << 20);
    let stream: Box<dyn ByteStream> = Box::new(stream);
    let _ = builder.serve_connection_with_upgrades(TokioIo::new(stream), service).await;
}
