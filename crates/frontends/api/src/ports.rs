//! Forwards requests, and WebSockets, to a server that listens inside a sandbox.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::time::Duration;

use gabion_base::Context;
use gabion_engine::{SupervisorReply, SupervisorRequest};
use gabion_guest::protocol::Inbound;
use gabion_http::{ByteStream, Failure, Outcome, Request, Response, remove_hop_headers};
use gabion_jail::network::OWN_ADDRESS;
use gabion_protocol::key::tokens_match;
use gabion_protocol::wire;
use http_body_util::BodyExt;
use hyper::header::{CONNECTION, COOKIE, HOST, HeaderValue, UPGRADE};
use hyper::upgrade::OnUpgrade;
use hyper::{Method, StatusCode, Version};
use hyper_util::rt::TokioIo;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{DigitallySignedStruct, SignatureScheme};
use tokio::net::TcpStream;

use crate::served::ServedSandbox;
use crate::server::Server;

/// The header with the token that a sandbox's private ports need.
pub const TRAFFIC_TOKEN: &str = "e2b-traffic-access-token";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// Checks that the client may reach a sandbox's port, and forwards its request there.
pub async fn answer(server: &Arc<Server>, id: &str, port: u16, request: &mut Request) -> Outcome<Response> {
    let (served, key) = ServedSandbox::find_with_key(server, id).await?;
    let network = &served.notes.network;
    if !network.is_public(server)
        && !tokens_match(request.header(TRAFFIC_TOKEN).unwrap_or_default(), &key.derive_token("traffic", id))
    {
        return Err(Failure::forbidden(
            "the sandbox's ports need its token, in the header E2B-Traffic-Access-Token",
        ));
    }
    // The sandbox must not see the API's own tokens. Other values stay, since its server may use the same headers.
    for name in ["x-access-token", "x-api-key"] {
        let token = request.header(name).unwrap_or_default();
        if tokens_match(token, &key.derive_token("envd", id))
            || (!token.is_empty() && crate::keys::of_token(&server.store, token)?.is_some())
        {
            request.head.headers.remove(name);
        }
    }
    let host_override =
        network.mask_request_host.as_ref().map(|pattern| pattern.replace("${PORT}", &port.to_string()));
    let is_encrypted = network.https_ports.iter().flatten().any(|known| *known == port);
    let reaches_loopback = network.expose_localhost_ports != Some(false);
    let served = served.ensure_running(server).await?;
    let stream = dial(&served, port, reaches_loopback).await?.ok_or_else(|| closed(port))?;
    let stream: Box<dyn ByteStream> =
        if is_encrypted { Box::new(start_tls(stream).await.map_err(no_reply)?) } else { Box::new(stream) };
    forward(server, &served, stream, host_override, request).await
}

/// Says that nothing listens on the port. The SDKs look for these words.
pub fn closed(port: u16) -> Failure {
    Failure::new(
        StatusCode::BAD_GATEWAY,
        format!("The sandbox is running but port is not open: nothing listens on {port}"),
    )
}

fn no_reply(cause: impl std::fmt::Display) -> Failure {
    Failure::new(StatusCode::BAD_GATEWAY, format!("the sandbox's server gave no reply: {cause}"))
}

/// Connects to a port inside the sandbox, and returns `None` if nothing listens there. The sockets belong to the
/// sandbox's network, so they can reach nothing else.
pub async fn dial(served: &ServedSandbox, port: u16, reaches_loopback: bool) -> Outcome<Option<TcpStream>> {
    let request = SupervisorRequest::Sockets(Inbound { port, on_loopback: reaches_loopback });
    let (mut link, reply) = served.ask(&request, |error| Failure::too_many(error.message)).await?;
    let SupervisorReply::Sockets(count) = reply else { return Err(Failure::gone()) };
    let addresses: Vec<IpAddr> = if reaches_loopback {
        vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()]
    } else {
        vec![OWN_ADDRESS.into()]
    };
    for address in addresses.into_iter().take(count) {
        let socket = link.descriptor().cannot("get a socket of the sandbox's")?;
        let connecting = gabion_net::connect_inside(socket, (address, port).into());
        if let Ok(Ok(stream)) = tokio::time::timeout(CONNECT_TIMEOUT, connecting).await {
            let _ = stream.set_nodelay(true);
            return Ok(Some(stream));
        }
    }
    Ok(None)
}

/// Makes the request to send into the sandbox, which takes over the client's body. `host_override` replaces its
/// `Host`.
fn outgoing_request(
    request: &mut Request,
    host_override: Option<String>,
    upgrade: Option<&HeaderValue>,
) -> Outcome<hyper::Request<hyper::body::Incoming>> {
    let host = request.host().to_owned();
    let mut headers = request.head.headers.clone();
    let value =
        |text: &[u8]| HeaderValue::from_bytes(text).map_err(|_| Failure::invalid("a header is malformed"));
    remove_hop_headers(&mut headers);
    wire::strip(&mut headers);
    for name in [TRAFFIC_TOKEN, "e2b-sandbox-id", "e2b-sandbox-port"] {
        headers.remove(name);
    }
    // HTTP/2 may have a header for each cookie, and HTTP/1.1 needs them joined (RFC 9113, section 8.2.3).
    let cookies =
        headers.get_all(COOKIE).iter().map(HeaderValue::as_bytes).collect::<Vec<_>>().join(&b"; "[..]);
    if !cookies.is_empty() {
        headers.insert(COOKIE, value(&cookies)?);
    }
    headers.insert(HOST, value(host_override.as_ref().unwrap_or(&host).as_bytes())?);
    headers.insert("x-forwarded-host", value(host.as_bytes())?);
    headers.insert(
        "x-forwarded-proto",
        HeaderValue::from_static(if request.is_encrypted { "https" } else { "http" }),
    );
    if let Some(protocol) = upgrade {
        headers.insert(CONNECTION, HeaderValue::from_static("upgrade"));
        headers.insert(UPGRADE, protocol.clone());
    }
    let target = match request.head.uri.path_and_query() {
        Some(target) if request.head.method != Method::CONNECT => target.clone(),
        _ => return Err(Failure::unsupported("CONNECT")),
    };
    let mut outgoing = hyper::Request::new(request.body.take().ok_or_else(Failure::gone)?);
    *outgoing.method_mut() = request.head.method.clone();
    *outgoing.uri_mut() = target.into();
    *outgoing.headers_mut() = headers;
    Ok(outgoing)
}

/// Sends a request over `stream` in HTTP/1.1, and returns the response. Each request has a connection of its own.
pub async fn forward(
    server: &Server,
    served: &ServedSandbox,
    stream: Box<dyn ByteStream>,
    host_override: Option<String>,
    request: &mut Request,
) -> Outcome<Response> {
    let Ok(permit) = served.entry.connections.clone().try_acquire_owned() else {
        return Err(Failure::too_many("too many connections are open to the ports of this sandbox"));
    };
    // The connection counts against the limits of the sandbox and the server until its last task has ended.
    let permits = Arc::new((permit, server.streams.take(&served.entry.owner, 1)?));
    let upgrade = request.head.headers.get(UPGRADE).filter(|protocol| *protocol != "h2c").cloned();
    let mut client = request.head.extensions.remove::<OnUpgrade>();
    if upgrade.is_none() {
        client = None;
    }
    let outgoing = outgoing_request(request, host_override, upgrade.as_ref())?;
    let handshake =
        hyper::client::conn::http1::Builder::new().max_buf_size(128 * 1024).handshake(TokioIo::new(stream));
    let (mut sender, connection) = handshake.await.map_err(no_reply)?;
    let connection_permits = permits.clone();
    tokio::spawn(async move {
        let _permits = connection_permits;
        let _ = connection.with_upgrades().await;
    });
    let mut response = sender.send_request(outgoing).await.map_err(no_reply)?;
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        let client = client.ok_or_else(|| no_reply("it switched protocols unasked"))?;
        let inside = hyper::upgrade::on(&mut response);
        tokio::spawn(async move {
            let _permits = permits;
            if let Ok((client, inside)) = tokio::try_join!(client, inside) {
                let _ =
                    tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(inside)).await;
            }
        });
    } else {
        remove_hop_headers(response.headers_mut());
    }
    wire::strip(response.headers_mut());
    *response.version_mut() = Version::HTTP_11;
    Ok(response.map(|body| body.map_err(io::Error::other).boxed_unsync()))
}

/// Accepts any certificate. The socket can only lead into the sandbox, so a certificate would prove nothing more.
#[derive(Debug)]
struct AnyCertificate;

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.verify_tls12_signature(message, certificate, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        gabion_net::provider().signature_verification_algorithms.supported_schemes()
    }
}

async fn start_tls(stream: TcpStream) -> io::Result<impl ByteStream> {
    let builder = rustls::ClientConfig::builder_with_provider(gabion_net::provider())
        .with_safe_default_protocol_versions();
    let config = builder
        .map_err(io::Error::other)?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(AnyCertificate));
    let connector = tokio_rustls::TlsConnector::from(Arc::new(config.with_no_client_auth()));
    let name = ServerName::try_from("localhost").map_err(io::Error::other)?;
    tokio::time::timeout(CONNECT_TIMEOUT, connector.connect(name, stream)).await?
}
