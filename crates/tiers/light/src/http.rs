//! HTTP requests, which are the only way out of a light sandbox. The supervisor's gateway decides on each
//! connection, as it does on a socket's in the other tiers.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use gabion_guest::protocol::FromGuest;
use gabion_policy::Host;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::{Body, Bytes, Incoming};
use hyper::header::{HOST, HeaderValue};
use hyper::{Request, Response, Uri};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::oneshot;

use crate::Process;
use crate::lock;

/// The limit on the size of a reply that is held whole in memory.
pub const MAX_REPLY_SIZE: usize = 256 << 20;

/// The reason why a request got no reply.
pub enum Failure {
    /// The policy forbids this destination.
    Denied(String),
    Invalid(String),
    Unreachable(io::Error),
    Tls(io::Error),
    Broken(String),
    TooLarge,
}

impl std::fmt::Display for Failure {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Denied(destination) => write!(out, "the sandbox may not connect to {destination}"),
            Self::Invalid(reason) => write!(out, "the request is invalid: {reason}"),
            Self::Unreachable(cause) => write!(out, "cannot connect: {cause}"),
            Self::Tls(cause) => write!(out, "TLS failed: {cause}"),
            Self::Broken(reason) => write!(out, "the connection broke: {reason}"),
            Self::TooLarge => write!(out, "the reply is over {} MiB", MAX_REPLY_SIZE >> 20),
        }
    }
}

fn invalid(reason: impl ToString) -> Failure {
    Failure::Invalid(reason.to_string())
}

/// A reply with its whole body.
pub struct Reply {
    pub status: u16,
    pub headers: Vec<(String, String)>,
    pub body: Vec<u8>,
}

impl Process {
    /// Asks the gateway for a connection, and gives it one end of a socket pair if it agrees.
    async fn connect(&self, host: &Host, port: u16) -> Result<TcpStream, Failure> {
        let id = self.sandbox.allocate_id().into();
        let (sender, verdict) = oneshot::channel();
        lock(&self.sandbox.verdicts).insert(id, sender);
        self.sandbox.send(&[FromGuest::Dial { id, pid: self.pid, host: host.to_string(), port }]);
        let mut pending = PendingConnection { process: self, id, needs_answer: true };
        match verdict.await.unwrap_or(Some(libc::ECONNABORTED)) {
            Some(libc::EACCES) => return Err(Failure::Denied(host.with_port(port))),
            Some(errno) => return Err(Failure::Unreachable(io::Error::from_raw_os_error(errno))),
            None => {}
        }
        let (ours, theirs) = UnixStream::pair().map_err(Failure::Unreachable)?;
        let connected = FromGuest::Connected { id, succeeded: true };
        self.sandbox.send_with(&connected, theirs.into()).map_err(Failure::Unreachable)?;
        pending.needs_answer = false;
        ours.set_nonblocking(true).map_err(Failure::Unreachable)?;
        // A Unix socket can pass for TCP, because both ends use only what any stream socket has.
        TcpStream::from_std(OwnedFd::from(ours).into()).map_err(Failure::Unreachable)
    }

    /// Sends `request` on a new connection. It follows no redirection.
    pub async fn send<B>(&self, mut request: Request<B>) -> Result<Response<Incoming>, Failure>
    where
        B: Body<Data = Bytes, Error: std::error::Error + Send + Sync> + Send + 'static,
    {
        let uri = request.uri().clone();
        let default_port = match uri.scheme_str() {
            Some("http") => 80,
            Some("https") => 443,
            _ => return Err(invalid("its URL starts with neither http:// nor https://")),
        };
        let name = uri.host().unwrap_or_default();
        let host = Host::parse(if name.eq_ignore_ascii_case("localhost") { "127.0.0.1" } else { name })
            .map_err(invalid)?;
        let authority = uri.authority().and_then(|authority| authority.as_str().rsplit('@').next());
        let authority = HeaderValue::from_str(authority.unwrap_or_default()).map_err(invalid)?;
        request.headers_mut().entry(HOST).or_insert(authority);
        *request.uri_mut() = uri.path_and_query().cloned().map_or_else(Uri::default, Uri::from);
        let stream = self.connect(&host, uri.port_u16().unwrap_or(default_port)).await?;
        if default_port == 80 {
            return exchange(stream, request).await;
        }
        let server_name = Host::parse(name).map_err(invalid)?;
        let stream =
            self.sandbox.roots.connect(&server_name, Vec::new(), stream).await.map_err(Failure::Tls)?;
        exchange(stream, request).await
    }

    /// Does what [`Self::send`] does, with both bodies whole in memory.
    pub async fn fetch(
        &self,
        method: &str,
        url: &str,
        headers: &[(String, String)],
        body: Vec<u8>,
    ) -> Result<Reply, Failure> {
        let mut builder = Request::builder().method(method).uri(url);
        for (name, value) in headers {
            builder = builder.header(name, value);
        }
        let request = builder.body(Full::new(body.into())).map_err(invalid)?;
        let (head, body) = self.send(request).await?.into_parts();
        let body = Limited::new(body, MAX_REPLY_SIZE).collect().await.map_err(|error| {
            if error.is::<http_body_util::LengthLimitError>() {
                Failure::TooLarge
            } else {
                Failure::Broken(error.to_string())
            }
        })?;
        let text = |value: &HeaderValue| String::from_utf8_lossy(value.as_bytes()).into_owned();
        let headers = head.headers.iter().map(|(name, value)| (name.to_string(), text(value))).collect();
        Ok(Reply { status: head.status.as_u16(), headers, body: body.to_bytes().into() })
    }
}

/// Tells the gateway when a connection is abandoned. The gateway would otherwise wait for ever for its
/// socket.
struct PendingConnection<'a> {
    process: &'a Process,
    id: u64,
    needs_answer: bool,
}

impl Drop for PendingConnection<'_> {
    fn drop(&mut self) {
        if !self.needs_answer {
            return;
        }
        // If the verdict is still to come, the guest's loop sends this message when it finds nobody waiting.
        let awaits_verdict = lock(&self.process.sandbox.verdicts).remove(&self.id).is_some();
        if !awaits_verdict {
            self.process.sandbox.send(&[FromGuest::Connected { id: self.id, succeeded: false }]);
        }
    }
}

/// Sends one request over `stream` in HTTP/1.1, and waits for the head of the reply.
async fn exchange<B>(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    request: Request<B>,
) -> Result<Response<Incoming>, Failure>
where
    B: Body<Data = Bytes, Error: std::error::Error + Send + Sync> + Send + 'static,
{
    let broken = |error: hyper::Error| Failure::Broken(error.to_string());
    let mut client = hyper::client::conn::http1::Builder::new();
    let (mut sender, connection) =
        client.title_case_headers(true).handshake(TokioIo::new(stream)).await.map_err(broken)?;
    tokio::spawn(connection);
    sender.send_request(request).await.map_err(broken)
}
