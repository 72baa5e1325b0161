//! HTTP servers on the upstream host, with and without TLS. They note each request as it arrived.

use std::convert::Infallible;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;

use http_body_util::{BodyExt, Full};
use hyper::body::{Bytes, Incoming};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ServerConfig, ServerConnection, StreamOwned};

use super::World;
use super::network::{Upstream, read_head};

/// The names in the certificate. `two.test` speaks HTTP/2, and answers with what it was sent.
const NAMES: [&str; 9] = ["api", "api.hub", "auth", "git", "hub", "model", "other", "private", "two"];

pub trait Stream: Read + Write {}
impl<T: Read + Write> Stream for T {}

pub struct Call<'a> {
    pub upstream: &'a Upstream,
    pub head: String,
    pub body: Vec<u8>,
    pub stream: &'a mut BufReader<Box<dyn Stream>>,
}

impl Call<'_> {
    pub fn method(&self) -> &str {
        self.head.split(' ').next().unwrap()
    }

    pub fn target(&self) -> &str {
        self.head.split(' ').nth(1).unwrap()
    }

    pub fn path(&self) -> &str {
        self.target().split('?').next().unwrap()
    }

    pub fn header(&self, name: &str) -> &str {
        let mut headers = self.head.lines().filter_map(|line| line.split_once(": "));
        headers.find(|(known, _)| known.eq_ignore_ascii_case(name)).map_or("", |(_, value)| value)
    }

    /// False once the client has gone.
    pub fn write(&mut self, bytes: impl AsRef<[u8]>) -> bool {
        let stream = self.stream.get_mut();
        stream.write_all(bytes.as_ref()).and_then(|()| stream.flush()).is_ok()
    }

    /// `start` is the status, and then any headers.
    pub fn reply(&mut self, start: &str, body: impl AsRef<[u8]>) {
        let body = body.as_ref();
        self.write(
            [format!("HTTP/1.1 {start}\r\nContent-Length: {}\r\n\r\n", body.len()).as_bytes(), body].concat(),
        );
    }

    pub fn begin_chunks(&mut self) {
        self.write(
            "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n",
        );
    }

    /// The empty one is the last.
    pub fn chunk(&mut self, text: &str) -> bool {
        self.write(format!("{:x}\r\n{text}\r\n", text.len()))
    }

    fn read_body(&mut self) -> Option<()> {
        let mut length = self.header("content-length").parse().unwrap_or(0);
        let is_chunked = self.header("transfer-encoding") == "chunked";
        loop {
            let mut line = String::new();
            if is_chunked {
                self.stream.read_line(&mut line).ok()?;
                length = u64::from_str_radix(line.trim(), 16).ok()?;
            }
            self.stream
                .take(length)
                .read_to_end(&mut self.body)
                .ok()
                .filter(|read| *read as u64 == length)?;
            if !is_chunked || self.stream.read_line(&mut line).ok().is_some_and(|_| length == 0) {
                return Some(());
            }
        }
    }
}

pub type Answer = Arc<dyn Fn(&mut Call<'_>) + Send + Sync>;

/// HTTPS on 443 and 8443, and HTTP on 8080. The host trusts their CA, which is at `~/ca.crt`.
pub fn start(answer: impl Fn(&mut Call<'_>) + Send + Sync + 'static) -> Option<(World, Upstream)> {
    let (mut world, upstream) = Upstream::start()?;
    let names = NAMES.map(|name| format!("DNS:{name}.test")).join(",");
    let new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2";
    world
        .host(&format!(
            "cd ..; {new} -subj /CN=Authority -keyout ca.key -out ca.crt
            {new} -subj /CN=server -addext subjectAltName={names} -addext basicConstraints=CA:FALSE \\
                -CA ca.crt -CAkey ca.key -keyout tls.key -out tls.crt
            {new} -subj /CN=self -addext subjectAltName=DNS:self.test -keyout self.key -out self.crt"
        ))
        .ok();
    world.set("SSL_CERT_FILE", world.path("~/ca.crt"));
    let (answer, [usual, own]): (Answer, _) =
        (Arc::new(answer), ["tls", "self"].map(|name| tls(&world, name)));
    for port in [443, 8443, 8080] {
        let (answer, usual, own) = (answer.clone(), usual.clone(), own.clone());
        upstream.serve(port, move |upstream, stream| match port {
            8080 => converse(upstream, Box::new(stream), &answer),
            _ => drop(serve_tls(upstream, stream, [&usual, &own], &answer)),
        });
    }
    Some((world, upstream))
}

/// With `~/NAME.crt` and `~/NAME.key`.
fn tls(world: &World, name: &str) -> ServerConfig {
    let chain = vec![CertificateDer::from_pem_file(world.path(&format!("~/{name}.crt"))).unwrap()];
    let key = PrivateKeyDer::from_pem_file(world.path(&format!("~/{name}.key"))).unwrap();
    #[expect(deprecated, reason = "it is the one that Gabion is built with")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(chain, key)
        .unwrap()
}

fn serve_tls(
    upstream: &Upstream,
    stream: TcpStream,
    [usual, own]: [&ServerConfig; 2],
    answer: &Answer,
) -> Option<()> {
    stream.set_nodelay(true).ok()?;
    let mut hello = [0; 4096];
    let length = stream.peek(&mut hello).ok()?;
    let is_for = |name: &str| hello[..length].windows(name.len()).any(|window| window == name.as_bytes());
    if is_for("two.test") {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        return runtime.block_on(serve_second_version(upstream.clone(), stream, usual.clone()));
    }
    let connection =
        ServerConnection::new(Arc::new(if is_for("self.test") { own } else { usual }.clone())).ok()?;
    converse(upstream, Box::new(StreamOwned::new(connection, stream)), answer);
    Some(())
}

pub fn converse(upstream: &Upstream, stream: Box<dyn Stream>, answer: &Answer) {
    let mut stream = BufReader::new(stream);
    while let Some(head) = read_head(&mut stream) {
        upstream.note(&head);
        let mut call = Call { upstream, head, body: Vec::new(), stream: &mut stream };
        // These are answered first. Then the server closes, or goes on reading.
        let is_early = call.path().starts_with("/early");
        is_early.then(|| answer(&mut call));
        if call.path() == "/early/closing" {
            return;
        }
        let Some(()) = call.read_body() else { return upstream.note("cut short") };
        (!is_early).then(|| answer(&mut call));
        if call.header("connection") == "close" {
            return;
        }
    }
}

async fn serve_second_version(upstream: Upstream, stream: TcpStream, mut tls: ServerConfig) -> Option<()> {
    tls.alpn_protocols = vec![b"h2".to_vec()];
    stream.set_nonblocking(true).ok()?;
    let stream = tokio::net::TcpStream::from_std(stream).ok()?;
    let stream = tokio_rustls::TlsAcceptor::from(Arc::new(tls)).accept(stream).await.ok()?;
    let echo = hyper::service::service_fn(|request: hyper::Request<Incoming>| {
        let headers =
            request.headers().iter().map(|(name, value)| format!("{name}: {}\r\n", value.to_str().unwrap()));
        let head = format!(
            "{} {} {:?}\r\n{}",
            request.method(),
            request.uri(),
            request.version(),
            headers.collect::<String>()
        );
        upstream.note(&head);
        async move {
            if request.uri().path() == "/large" {
                return Ok(hyper::Response::new(Full::new(vec![b'\n'; 8 << 20].into())));
            }
            let length = request.collect().await.map_or(0, |body| body.to_bytes().len());
            Ok::<_, Infallible>(hyper::Response::new(Full::new(Bytes::from(format!("{head}{length} bytes")))))
        }
    });
    hyper::server::conn::http2::Builder::new(TokioExecutor::new())
        .serve_connection(TokioIo::new(stream), echo)
        .await
        .ok()
}
