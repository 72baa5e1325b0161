//! A blocking HTTP client for Gabion's own requests, such as those for an image. Each request has its own connection.

use std::fs::File;
use std::io::{self, Read};
use std::net::IpAddr;
use std::pin::Pin;
use std::task::{self, Poll};
use std::time::Duration;

use gabion_base::{Context, Error, ErrorKind, Result, text};
use gabion_policy::{Host, NetworkPolicy, NetworkRule, Rule};
use http_body_util::BodyExt;
use hyper::body::{Body, Bytes, Frame, Incoming};
use hyper::header::{CONTENT_LENGTH, HOST, USER_AGENT};
use hyper::{HeaderMap, Request, Response, Uri};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::runtime::Runtime;
use tokio::time::timeout;

use crate::dial::{self, DialError, Upstream, is_own_address};
use crate::early_reply::IgnoreBrokenPipe;
use crate::inspect::Forwarding;
use crate::tls::{self, Roots};

/// How long to wait for a reply to begin, and for each further chunk of it.
const TIMEOUT: Duration = Duration::from_secs(60);
/// An upload gets as much extra time as it would take at this many bytes a second.
const MIN_UPLOAD_RATE: u64 = 20_000;
const UPLOAD_CHUNK_SIZE: usize = 256 * 1024;
/// How many redirects a caller of [`request`] should follow.
pub const MAX_REDIRECTS: usize = 8;

type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// An `http` or `https` URL with no login in it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Url {
    pub is_encrypted: bool,
    pub host: Host,
    pub port: u16,
    /// The host and any port, as they were written.
    authority: String,
    /// The path and the query.
    pub target: String,
}

impl Url {
    pub fn parse(text: &str) -> Result<Self> {
        Self::try_parse(text).ok_or_else(|| {
            // The message leaves out the query and the login, which may be secret.
            let without_query = text.split('?').next().unwrap_or_default();
            let shown = text::escape(without_query.rsplit('@').next().unwrap_or_default());
            Error::new(format!("`{shown}` is not an http or https URL, or has a login in it"))
        })
    }

    fn try_parse(text: &str) -> Option<Self> {
        let uri: Uri = text.split('#').next()?.parse().ok()?;
        let is_encrypted = match uri.scheme_str()? {
            "https" => true,
            "http" => false,
            _ => return None,
        };
        let authority = uri.authority()?.as_str();
        if authority.contains('@') {
            return None;
        }
        let (host, port) = gabion_policy::split_port(authority);
        let port = match port {
            Some(port) if !port.is_empty() => port.parse().ok()?,
            _ if is_encrypted => 443,
            _ => 80,
        };
        let target = match uri.query() {
            Some(query) => format!("{}?{query}", uri.path()),
            None => uri.path().to_owned(),
        };
        Some(Self {
            is_encrypted,
            host: Host::parse(host).ok()?,
            port,
            authority: authority.to_owned(),
            target,
        })
    }

    fn scheme(&self) -> &'static str {
        if self.is_encrypted { "https" } else { "http" }
    }

    /// Returns the URL without its path and query.
    pub fn origin(&self) -> String {
        format!("{}://{}", self.scheme(), self.authority)
    }

    /// Resolves a reference, such as the value of a `Location` header, against this URL.
    pub fn join(&self, location: &str) -> Result<Self> {
        let absolute = if location.starts_with("http://") || location.starts_with("https://") {
            location.to_owned()
        } else if location.starts_with("//") {
            format!("{}:{location}", self.scheme())
        } else if location.starts_with('/') {
            self.origin() + location
        } else {
            let path = self.target.split('?').next().unwrap_or_default();
            let directory = path.rsplit_once('/').map_or("", |(directory, _)| directory);
            format!("{}{directory}/{location}", self.origin())
        };
        Self::parse(&absolute)
    }

    /// Adds parameters, which are already percent-encoded, to the query.
    pub fn append_query(&mut self, parameters: &str) {
        let separator = if self.target.contains('?') { '&' } else { '?' };
        self.target.push(separator);
        self.target.push_str(parameters);
    }
}

/// Which addresses the host of a URL may lead to.
#[derive(Clone, Copy)]
pub enum AddressScope<'a> {
    /// Any address. This is for a host that the user named.
    Anywhere,
    /// No address of this machine or its link. This is for a host that a server named.
    Elsewhere,
    /// The addresses that this policy allows. The caller has already checked the name against it.
    Within(&'a NetworkPolicy),
}

/// The body of a request.
pub enum Payload {
    Bytes(Vec<u8>),
    /// A file, its length, and a function that is told the size of each chunk that is sent.
    File(File, u64, Box<dyn FnMut(u64) + Send>),
}

impl Payload {
    fn length(&self) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes.len() as u64,
            Self::File(_, length, _) => *length,
        }
    }
}

impl Body for Payload {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(self: Pin<&mut Self>, _: &mut task::Context<'_>) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let chunk = match self.get_mut() {
            Self::Bytes(bytes) => std::mem::take(bytes),
            Self::File(file, _, report_progress) => {
                let mut chunk = Vec::with_capacity(UPLOAD_CHUNK_SIZE);
                let length = file.take(UPLOAD_CHUNK_SIZE as u64).read_to_end(&mut chunk)?;
                report_progress(length as u64);
                chunk
            }
        };
        if chunk.is_empty() {
            return Poll::Ready(None);
        }
        Poll::Ready(Some(Ok(Frame::data(chunk.into()))))
    }

    fn is_end_stream(&self) -> bool {
        matches!(self, Self::Bytes(bytes) if bytes.is_empty())
    }
}

/// Sends a request, and returns once the head of the reply has come. It follows no redirect.
pub fn request(
    roots: &Roots,
    scope: AddressScope<'_>,
    method: &str,
    url: &Url,
    headers: &[(&str, String)],
    payload: Payload,
) -> Result<Reply> {
    let action = format!("reach {}", url.origin());
    let time_limit = TIMEOUT + Duration::from_secs(payload.length() / MIN_UPLOAD_RATE);
    let exchange = async {
        let upstream = connect(scope, url).await?;
        let forwarding = if url.is_encrypted { None } else { upstream.forwarding.as_ref() };
        let request = build_request(method, url, headers, forwarding, payload)?;
        if url.is_encrypted {
            send(roots.connect(&url.host, Vec::new(), upstream.stream).await?, request).await
        } else {
            send(upstream.stream, request).await
        }
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().cannot(&action)?;
    let outcome = runtime.block_on(async {
        timeout(time_limit, exchange).await.unwrap_or_else(|_| Err("it does not answer".into()))
    });
    match outcome {
        Ok(response) => {
            let (head, body) = response.into_parts();
            Ok(Reply {
                status: head.status.as_u16(),
                headers: head.headers,
                body,
                unread: Bytes::new(),
                runtime: Some(runtime),
            })
        }
        Err(cause) => {
            runtime.shutdown_background();
            Err(Error::cannot(&action, &cause).with_kind(failure_kind(&cause)))
        }
    }
}

fn failure_kind(cause: &BoxError) -> ErrorKind {
    if let Some(cause) = cause.downcast_ref::<hyper::Error>() {
        let is_malformed = cause.is_parse() || cause.is_user();
        return if is_malformed { ErrorKind::Other } else { ErrorKind::ConnectionBroken };
    }
    match cause.downcast_ref::<io::Error>() {
        // The TLS handshake was cut short.
        Some(cause)
            if matches!(cause.kind(), io::ErrorKind::ConnectionReset | io::ErrorKind::UnexpectedEof) =>
        {
            ErrorKind::ConnectionBroken
        }
        Some(cause) => tls::failure_kind(cause),
        None => ErrorKind::Other,
    }
}

async fn connect(scope: AddressScope<'_>, url: &Url) -> std::result::Result<Upstream, BoxError> {
    let host = url.host.with_canonical_loopback();
    let port = url.port;
    // `Elsewhere` is decided by a policy that allows one made-up name. A rule with the URL's own host would not do,
    // since a rule with an address allows that address even if it is this machine's.
    let any_name = Host::parse("server.invalid")?;
    let mut elsewhere = NetworkPolicy::default();
    elsewhere.add(NetworkRule::Rule(Rule::allowing(any_name.clone(), port)), true);

    let decide = |address: IpAddr| match scope {
        AddressScope::Anywhere => Ok(()),
        AddressScope::Elsewhere => {
            elsewhere.decide_address(&any_name, port, address, is_own_address(address))
        }
        AddressScope::Within(policy) if host.is_loopback() && policy.host_ports.contains(&port) => {
            policy.decide_host_port(port)
        }
        AddressScope::Within(policy) => policy.decide_address(&host, port, address, is_own_address(address)),
    };
    dial::dial_with(decide, &url.host, port).await.map_err(|error| match error {
        DialError::Refused(refusal) => refusal.to_string().into(),
        DialError::Unreachable(_, reason) => reason.into(),
    })
}

fn build_request(
    method: &str,
    url: &Url,
    headers: &[(&str, String)],
    forwarding: Option<&Forwarding>,
    payload: Payload,
) -> hyper::http::Result<Request<Payload>> {
    // A proxy that forwards the request needs the whole URL.
    let target = if forwarding.is_some() { url.origin() + &url.target } else { url.target.clone() };
    let mut request = Request::builder()
        .method(method)
        .uri(target)
        .header(HOST, &url.authority)
        .header(USER_AGENT, concat!("gabion/", env!("CARGO_PKG_VERSION")));
    if !["GET", "HEAD"].contains(&method) {
        request = request.header(CONTENT_LENGTH, payload.length());
    }
    for (name, value) in headers {
        request = request.header(*name, value.as_str());
    }
    if let Some((name, value)) = forwarding.and_then(Forwarding::login_header) {
        request = request.header(name, value);
    }
    request.body(payload)
}

async fn send(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    request: Request<Payload>,
) -> std::result::Result<Response<Incoming>, BoxError> {
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(IgnoreBrokenPipe(stream))).await?;
    tokio::spawn(connection);
    Ok(sender.send_request(request).await?)
}

/// A server's reply. Reading from it gives the body as it comes.
pub struct Reply {
    pub status: u16,
    headers: HeaderMap,
    body: Incoming,
    /// What is left of the latest chunk of the body.
    unread: Bytes,
    /// The runtime that drives the connection. It is `None` only while the reply is being dropped.
    runtime: Option<Runtime>,
}

impl Reply {
    /// Returns the values of the header with this name, except any that are not text.
    pub fn headers(&self, name: &str) -> impl Iterator<Item = &str> {
        self.headers.get_all(name).into_iter().filter_map(|value| value.to_str().ok())
    }

    /// Returns where the reply points to, if it is a redirect.
    pub fn redirect(&self) -> Option<&str> {
        match self.status {
            301 | 302 | 303 | 307 | 308 => self.headers("location").next(),
            _ => None,
        }
    }

    /// Reads the whole body, and fails if it is over `limit` bytes.
    pub fn read_body(&mut self, limit: u64) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.take(limit + 1).read_to_end(&mut bytes)?;
        if bytes.len() as u64 > limit {
            return Err(io::Error::other(format!("it is over {}", gabion_policy::units::show_size(limit))));
        }
        Ok(bytes)
    }
}

impl Read for Reply {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.unread.is_empty()
            && let Some(runtime) = &self.runtime
        {
            match runtime.block_on(async { timeout(TIMEOUT, self.body.frame()).await })? {
                Some(Ok(frame)) => self.unread = frame.into_data().unwrap_or_default(),
                Some(Err(_)) => {
                    return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the connection ended early"));
                }
                None => break,
            }
        }
        let chunk = self.unread.split_to(buffer.len().min(self.unread.len()));
        buffer[..chunk.len()].copy_from_slice(&chunk);
        Ok(chunk.len())
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        // Dropping the runtime would wait for its threads, and a look-up that timed out may still hang on one.
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}
