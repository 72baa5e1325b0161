//! A connection whose requests the gateway reads: one to a host that has a secret or a rule on requests. It keeps
//! its one connection upstream and its version of HTTP, so clients and servers behave as they would without it.

mod body;
mod credentials;
mod echo;
mod exchange;
mod framing;
mod head;
mod patient;
mod push;
mod websocket;

use std::pin::{Pin, pin};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

pub use credentials::ESCAPED;
pub(crate) use echo::Echoes;
use gabion_base::Error;
use gabion_policy::{Destination, Host, NetworkPolicy, Request};
use hyper::client::conn as client;
use hyper::server::conn as server;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::LazyConfigAcceptor;

use crate::gateway::{Notice, Shared, lock};
use crate::inspect::{Forwarding, MAX_HELD, Violation};
use body::Upload;
use framing::Strict;
pub(crate) use patient::Patient;
pub use push::Push;
use websocket::Tunnel;

const HANDSHAKE_PATIENCE: Duration = Duration::from_secs(30);
const TLS_HANDSHAKE: u8 = 0x16;
const HTTP2: &[u8] = b"h2";
const WRITE_BUFFER: usize = 256 * 1024;
const MOST_STREAMS: u32 = 100;
/// How much of one body, and of all on a connection, the gateway takes in before it has passed that on.
const WINDOWS: (u32, u32) = (1 << 20, 4 << 20);
const UNREAD_PUSH: &str = "a rule on pushes came while this one was under way";

trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

/// What the requests of one connection share.
pub(crate) struct Link {
    shared: Arc<Shared>,
    pid: u32,
    to: Destination,
    forwarding: Option<Forwarding>,
    in_flight: Mutex<Vec<Weak<Request>>>,
    is_upgrading: AtomicBool,
    has_switched: AtomicBool,
    tunnel: Mutex<Option<Tunnel>>,
}

struct Route {
    is_encrypted: bool,
    sender: Sender,
}

enum Sender {
    One(tokio::sync::Mutex<client::http1::SendRequest<Upload>>),
    Two(client::http2::SendRequest<Upload>),
    /// Each request is answered with this reason, which says more than a failed handshake would.
    Broken(String),
}

/// Ends when the server has closed the connection.
type Driver = Pin<Box<dyn Future<Output = ()> + Send>>;

impl Link {
    pub fn new(shared: Arc<Shared>, pid: u32, to: Destination, forwarding: Option<Forwarding>) -> Arc<Self> {
        let (in_flight, is_upgrading, has_switched, tunnel) = Default::default();
        Arc::new(Self { shared, pid, to, forwarding, in_flight, is_upgrading, has_switched, tunnel })
    }

    /// Why a request that is under way may not go on under a new policy.
    pub fn objection(&self, policy: &NetworkPolicy) -> Option<String> {
        let in_flight = lock(&self.in_flight);
        let mut requests = in_flight.iter().filter_map(Weak::upgrade);
        requests.find_map(|request| {
            let is_unread =
                request.updates.is_empty() && request.may_be_push() && policy.has_push_rules(&self.to);
            let refusal = policy.decide_request(&self.to, &request).err().map(|refusal| refusal.to_string());
            refusal.or_else(|| is_unread.then(|| UNREAD_PUSH.to_owned()))
        })
    }

    fn is_named(&self, named: &Host) -> bool {
        *named == self.to.host || (named.on_this_machine().is_loopback() && self.to.host.is_loopback())
    }

    fn complain(&self, trouble: Error) {
        (self.shared.notify)(Notice::Trouble(trouble.at(self.to.host.with_port(self.to.port))));
    }

    pub async fn serve(self: Arc<Self>, inside: TcpStream, outside: TcpStream) -> Result<(), Violation> {
        let _ = (inside.set_nodelay(true), outside.set_nodelay(true));
        let mut first = [0];
        match timeout(HANDSHAKE_PATIENCE, inside.peek(&mut first)).await {
            Ok(Ok(1..)) if first == [TLS_HANDSHAKE] && self.forwarding.is_none() => {
                let opened = timeout(HANDSHAKE_PATIENCE, self.open(inside, outside)).await;
                match opened.unwrap_or(Ok(None))? {
                    Some((inside, route, driver)) => self.serve_requests(inside, route, driver).await,
                    None => Ok(()),
                }
            }
            Ok(Ok(1..)) => {
                let (sender, driver) = greet(Box::new(outside), false).await;
                self.serve_requests(Box::new(inside), Route { is_encrypted: false, sender }, driver).await
            }
            _ => Ok(()),
        }
    }

    /// The server's handshake comes first, so that the client is offered the protocol that the server chose.
    async fn open(
        &self,
        inside: TcpStream,
        outside: TcpStream,
    ) -> Result<Option<(Box<dyn Stream>, Route, Driver)>, Violation> {
        const MALFORMED: Violation = Violation::Malformed("its TLS hello is malformed");
        let Some(authority) = &self.shared.authority else {
            return Err(Violation::Malformed("the sandbox has no CA"));
        };
        let begun =
            LazyConfigAcceptor::new(rustls::server::Acceptor::default(), crate::tls::buffered(inside))
                .await
                .map_err(|_| MALFORMED)?;
        let hello = begun.client_hello();
        let named =
            hello.server_name().map_or(Ok(self.to.host.clone()), Host::parse).map_err(|_| MALFORMED)?;
        if !self.is_named(&named) {
            return Err(Violation::Names(named));
        }
        let offered =
            hello.alpn().into_iter().flatten().filter(|offered| [HTTP2, b"http/1.1"].contains(offered));
        let (chosen, (sender, driver)) =
            match self.shared.roots.connect(&named, offered.map(Vec::from).collect(), outside).await {
                Ok(outside) => {
                    let chosen = outside.get_ref().1.alpn_protocol().map(Vec::from);
                    (chosen.clone(), greet(Box::new(outside), chosen.as_deref() == Some(HTTP2)).await)
                }
                Err(cause) => {
                    let trouble = Error::cannot("verify the server", &cause);
                    self.complain(
                        trouble
                            .clone()
                            .fix("if it has a CA of its own, name that in SSL_CERT_FILE on the host"),
                    );
                    (None, broken(trouble.message))
                }
            };
        let Ok(mut server) = authority.server(&self.to.host).map_err(|trouble| self.complain(trouble)) else {
            return Ok(None);
        };
        server.alpn_protocols.extend(chosen);
        match begun.into_stream(Arc::new(server)).await {
            Ok(mut inside) => {
                inside.get_mut().1.set_buffer_limit(Some(WRITE_BUFFER));
                Ok(Some((Box::new(inside), Route { is_encrypted: true, sender }, driver)))
            }
            Err(cause) if cause.kind() == std::io::ErrorKind::InvalidData => {
                let fix = "have it trust the CAs in $SSL_CERT_FILE; a program that pins certificates cannot use this host";
                self.complain(Error::cannot("finish TLS with a program inside", &cause).fix(fix));
                Ok(None)
            }
            Err(_) => Ok(None),
        }
    }

    async fn serve_requests(
        self: Arc<Self>,
        inside: Box<dyn Stream>,
        route: Route,
        driver: Driver,
    ) -> Result<(), Violation> {
        let (is_second_version, route) = (matches!(route.sender, Sender::Two(_)), Arc::new(route));
        let answer =
            hyper::service::service_fn(|request| exchange::answer(self.clone(), route.clone(), request));
        if is_second_version {
            let mut builder = server::http2::Builder::new(TokioExecutor::new());
            builder
                .auto_date_header(false)
                .max_concurrent_streams(MOST_STREAMS)
                .max_header_list_size(MAX_HELD as u32);
            builder.initial_stream_window_size(WINDOWS.0).initial_connection_window_size(WINDOWS.1);
            let connection = builder.serve_connection(TokioIo::new(inside), answer);
            together(connection, driver, |connection| connection.graceful_shutdown()).await;
            return Ok(());
        }
        let violation = Arc::new(Mutex::new(None));
        let inside = TokioIo::new(Strict::new(inside, self.clone(), violation.clone()));
        let mut builder = server::http1::Builder::new();
        builder.auto_date_header(false).preserve_header_case(true).half_close(true);
        together(builder.serve_connection(inside, answer).with_upgrades(), driver, |connection| {
            if !self.is_upgrading.load(Ordering::Relaxed) {
                connection.graceful_shutdown();
            }
        })
        .await;
        let tunnel = lock(&self.tunnel).take();
        if let Some(tunnel) = tunnel {
            tunnel.carry().await;
        }
        lock(&violation).take().map_or(Ok(()), Err)
    }
}

/// When the server closes, the client gets what is still due to it, and is then closed too.
async fn together<C: Future>(connection: C, driver: Driver, close: impl FnOnce(Pin<&mut C>)) {
    let mut connection = pin!(connection);
    tokio::select! {
        biased;
        _ = &mut connection => return,
        () = driver => close(connection.as_mut()),
    }
    connection.await;
}

fn broken(reason: String) -> (Sender, Driver) {
    (Sender::Broken(reason), Box::pin(std::future::pending()))
}

async fn greet(outside: Box<dyn Stream>, is_second_version: bool) -> (Sender, Driver) {
    fn driver(connection: impl Future + Send + 'static) -> Driver {
        Box::pin(async { drop(connection.await) })
    }
    let outside = TokioIo::new(Patient(outside));
    let greeted = if is_second_version {
        let mut builder = client::http2::Builder::new(TokioExecutor::new());
        builder.max_header_list_size(MAX_HELD as u32);
        // Replies that the sandbox leaves unread must not be able to stall another in the middle of a secret.
        builder
            .initial_stream_window_size(WINDOWS.0)
            .initial_connection_window_size(4 * MOST_STREAMS * WINDOWS.0);
        builder.handshake(outside).await.map(|(sender, connection)| (Sender::Two(sender), driver(connection)))
    } else {
        let mut builder = client::http1::Builder::new();
        let greeted = builder.preserve_header_case(true).handshake(outside).await;
        greeted.map(|(sender, connection)| (Sender::One(sender.into()), driver(connection.with_upgrades())))
    };
    greeted.unwrap_or_else(|cause| broken(Error::cannot("speak HTTP to the server", &cause).message))
}
