//! Intercepts a connection to a host that has a secret or a rule on requests.
//!
//! The gateway ends the sandbox's TLS with a certificate from the sandbox's CA, reads each request, decides on it, puts
//! secrets in the place of their placeholders, and scrubs the reply. An intercepted connection keeps its one connection
//! upstream and its version of HTTP, so clients and servers behave as they would without the gateway.
//!
//! This file has the connection, and `exchange` has what happens to each request.

mod body;
mod credentials;
mod exchange;
mod framing;
mod head;
mod push;
mod rejection;
mod upstream;
mod websocket;

use std::pin::{Pin, pin};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use gabion_base::Error;
use gabion_policy::{Destination, Host, NetworkPolicy, Request};
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::server::Acceptor;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::LazyConfigAcceptor;

use crate::inspect::{Forwarding, MAX_HEAD_SIZE, Violation};
use crate::notice::Notice;
use crate::state::GatewayState;
use crate::sync::lock;
use framing::FramingCheck;
pub use push::Push;
use upstream::{Driver, RequestSender, ServerConnection};
use websocket::WebSocketTunnel;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);
/// The first byte of a TLS handshake record.
const TLS_HANDSHAKE: u8 = 0x16;
const ALPN_HTTP1: &[u8] = b"http/1.1";
const ALPN_HTTP2: &[u8] = b"h2";
const TLS_WRITE_BUFFER_SIZE: usize = 256 * 1024;
const MAX_STREAMS_PER_CONNECTION: u32 = 100;
/// How much of one HTTP/2 body the gateway takes in before it has passed that on.
const STREAM_WINDOW_SIZE: u32 = 1 << 20;
/// The same for all of the bodies that the sandbox sends on one connection.
const CONNECTION_WINDOW_SIZE: u32 = 4 << 20;
const UNCHECKED_PUSH: &str = "a rule on pushes came while this one was under way";

/// A plain or an encrypted stream.
trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

/// One intercepted connection, with the state that its requests share.
pub(crate) struct Interceptor {
    state: Arc<GatewayState>,
    pid: u32,
    destination: Destination,
    forwarding: Option<Forwarding>,
    /// The requests that are under way, which a new policy is checked against.
    in_flight: Mutex<Vec<Weak<Request>>>,
    /// Whether the latest request asked for a WebSocket.
    is_upgrading: AtomicBool,
    /// Whether the server has agreed to one.
    has_upgraded: AtomicBool,
    /// The WebSocket, which runs once the HTTP server has let go of the connection.
    tunnel: Mutex<Option<WebSocketTunnel>>,
}

/// Both sides of a connection, ready for requests.
struct Established {
    inside: Box<dyn Stream>,
    server: ServerConnection,
    driver: Driver,
}

/// What came of the TLS handshake with the real server.
struct ServerHandshake {
    /// The protocol that the server chose by ALPN.
    protocol: Option<Vec<u8>>,
    sender: RequestSender,
    driver: Driver,
}

impl Interceptor {
    pub fn new(
        state: Arc<GatewayState>,
        pid: u32,
        destination: Destination,
        forwarding: Option<Forwarding>,
    ) -> Arc<Self> {
        Arc::new(Self {
            state,
            pid,
            destination,
            forwarding,
            in_flight: Mutex::default(),
            is_upgrading: AtomicBool::new(false),
            has_upgraded: AtomicBool::new(false),
            tunnel: Mutex::default(),
        })
    }

    /// Returns why a request that is under way may not go on under a new policy.
    pub fn objection(&self, policy: &NetworkPolicy) -> Option<String> {
        let in_flight = lock(&self.in_flight);
        for request in in_flight.iter().filter_map(Weak::upgrade) {
            if let Err(refusal) = policy.decide_request(&self.destination, &request) {
                return Some(refusal.to_string());
            }
            // The refs of a push are read only if there was a rule on pushes when it began.
            if request.updates.is_empty() && request.may_be_push() && policy.has_push_rules(&self.destination)
            {
                return Some(UNCHECKED_PUSH.to_owned());
            }
        }
        None
    }

    /// Counts the request as under way for as long as the `Arc` lives.
    fn track_request(&self, request: &Arc<Request>) {
        let mut in_flight = lock(&self.in_flight);
        in_flight.retain(|earlier| earlier.strong_count() > 0);
        in_flight.push(Arc::downgrade(request));
    }

    /// Whether a host that a hello or a request names is the connection's destination.
    fn is_destination(&self, host: &Host) -> bool {
        let destination = &self.destination.host;
        host == destination || (host.with_canonical_loopback().is_loopback() && destination.is_loopback())
    }

    /// Tells the user of a problem with this destination.
    fn warn_user(&self, error: Error) {
        self.state.notify(Notice::Trouble(error.at(self.destination.host.with_port(self.destination.port))));
    }

    /// Serves the connection until it ends. Its first byte tells whether it is TLS or plain HTTP.
    pub async fn serve(self: Arc<Self>, inside: TcpStream, outside: TcpStream) -> Result<(), Violation> {
        let _ = inside.set_nodelay(true);
        let _ = outside.set_nodelay(true);
        let mut first_byte = [0];
        let Ok(Ok(1..)) = timeout(HANDSHAKE_TIMEOUT, inside.peek(&mut first_byte)).await else {
            return Ok(());
        };
        let established = if first_byte == [TLS_HANDSHAKE] && self.forwarding.is_none() {
            match timeout(HANDSHAKE_TIMEOUT, self.establish_tls(inside, outside)).await {
                Ok(Ok(Some(established))) => established,
                Ok(Err(violation)) => return Err(violation),
                Ok(Ok(None)) | Err(_) => return Ok(()),
            }
        } else {
            let (sender, driver) = upstream::start_http(Box::new(outside), false).await;
            let server = ServerConnection { is_encrypted: false, sender };
            Established { inside: Box::new(inside), server, driver }
        };
        if matches!(established.server.sender, RequestSender::Http2(_)) {
            self.serve_http2(established).await;
            Ok(())
        } else {
            self.serve_http1(established).await
        }
    }

    /// Does the TLS handshakes with both sides. Returns `None` if the one with the client fails.
    ///
    /// The server's handshake comes first, so that the client is offered the protocol that the server chose.
    async fn establish_tls(
        &self,
        inside: TcpStream,
        outside: TcpStream,
    ) -> Result<Option<Established>, Violation> {
        let Some(authority) = &self.state.authority else {
            return Err(Violation::Malformed("the sandbox has no CA"));
        };
        let client_handshake = LazyConfigAcceptor::new(Acceptor::default(), crate::tls::buffered(inside))
            .await
            .map_err(|_| Violation::MALFORMED_HELLO)?;
        let hello = client_handshake.client_hello();
        let server_name = match hello.server_name() {
            Some(name) => Host::parse(name).map_err(|_| Violation::MALFORMED_HELLO)?,
            None => self.destination.host.clone(),
        };
        if !self.is_destination(&server_name) {
            return Err(Violation::OtherHost(server_name));
        }
        let offered = hello.alpn().into_iter().flatten();
        let protocols =
            offered.filter(|name| [ALPN_HTTP2, ALPN_HTTP1].contains(name)).map(Vec::from).collect();

        let ServerHandshake { protocol, sender, driver } =
            self.handshake_with_server(&server_name, protocols, outside).await;

        let mut config = match authority.server_config(&self.destination.host) {
            Ok(config) => config,
            Err(error) => {
                self.warn_user(error);
                return Ok(None);
            }
        };
        config.alpn_protocols.extend(protocol);
        match client_handshake.into_stream(Arc::new(config)).await {
            Ok(mut inside) => {
                let (_, session) = inside.get_mut();
                session.set_buffer_limit(Some(TLS_WRITE_BUFFER_SIZE));
                let server = ServerConnection { is_encrypted: true, sender };
                Ok(Some(Established { inside: Box::new(inside), server, driver }))
            }
            Err(cause) if cause.kind() == std::io::ErrorKind::InvalidData => {
                let fix = "have it trust the CAs in $SSL_CERT_FILE; a program that pins certificates cannot use this host";
                self.warn_user(Error::cannot("finish TLS with a program inside", &cause).fix(fix));
                Ok(None)
            }
            Err(_) => Ok(None),
        }
    }

    /// Starts TLS and HTTP with the real server. If that fails, the result answers each request with the reason.
    async fn handshake_with_server(
        &self,
        server_name: &Host,
        protocols: Vec<Vec<u8>>,
        outside: TcpStream,
    ) -> ServerHandshake {
        match self.state.roots.connect(server_name, protocols, outside).await {
            Ok(outside) => {
                let (_, session) = outside.get_ref();
                let protocol = session.alpn_protocol().map(Vec::from);
                let is_http2 = protocol.as_deref() == Some(ALPN_HTTP2);
                let (sender, driver) = upstream::start_http(Box::new(outside), is_http2).await;
                ServerHandshake { protocol, sender, driver }
            }
            Err(cause) => {
                let error = Error::cannot("verify the server", &cause);
                let fix = "if it has a CA of its own, name that in SSL_CERT_FILE on the host";
                self.warn_user(error.clone().fix(fix));
                let (sender, driver) = upstream::broken(error.message);
                ServerHandshake { protocol: None, sender, driver }
            }
        }
    }

    async fn serve_http2(self: Arc<Self>, established: Established) {
        let Established { inside, server, driver } = established;
        let server = Arc::new(server);
        let service = service_fn(|request| exchange::handle_request(self.clone(), server.clone(), request));
        let mut builder = http2::Builder::new(TokioExecutor::new());
        builder
            .auto_date_header(false)
            .max_concurrent_streams(MAX_STREAMS_PER_CONNECTION)
            .max_header_list_size(MAX_HEAD_SIZE as u32)
            .initial_stream_window_size(STREAM_WINDOW_SIZE)
            .initial_connection_window_size(CONNECTION_WINDOW_SIZE);
        let connection = builder.serve_connection(TokioIo::new(inside), service);
        drive_both(connection, driver, |connection| connection.graceful_shutdown()).await;
    }

    async fn serve_http1(self: Arc<Self>, established: Established) -> Result<(), Violation> {
        let Established { inside, server, driver } = established;
        let server = Arc::new(server);
        let service = service_fn(|request| exchange::handle_request(self.clone(), server.clone(), request));
        let violation = Arc::new(Mutex::new(None));
        let inside = TokioIo::new(FramingCheck::new(inside, self.clone(), violation.clone()));
        let mut builder = http1::Builder::new();
        builder.auto_date_header(false).preserve_header_case(true).half_close(true);
        let connection = builder.serve_connection(inside, service).with_upgrades();
        drive_both(connection, driver, |connection| {
            // The driver also ends when the server's connection becomes a WebSocket, and the client's must then stay.
            if !self.is_upgrading.load(Ordering::Relaxed) {
                connection.graceful_shutdown();
            }
        })
        .await;

        let tunnel = lock(&self.tunnel).take();
        if let Some(tunnel) = tunnel {
            tunnel.run().await;
        }
        match lock(&violation).take() {
            Some(violation) => Err(violation),
            None => Ok(()),
        }
    }
}

/// Runs the client's connection and the server's together, until the client's ends.
///
/// If the server closes first, `shut_down` is called, so that the client gets what is still due to it and is then
/// closed too.
async fn drive_both<C: Future>(client: C, server: Driver, shut_down: impl FnOnce(Pin<&mut C>)) {
    let mut client = pin!(client);
    tokio::select! {
        biased;
        _ = &mut client => return,
        () = server => shut_down(client.as_mut()),
    }
    client.await;
}
