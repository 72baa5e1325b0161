//! Mutual TLS within a cluster. Routers and nodes know each other by certificates from one CA, whose names say
//! which of the two each is.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use gabion_base::{Context, Error, Result, text};
use gabion_http::{Body, Failure, Outcome, tls};
use gabion_net::provider;
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper::client::conn::http1::{Connection, SendRequest, handshake};
use hyper_util::rt::TokioIo;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use serde::de::DeserializeOwned;
use tokio::net::{TcpStream, ToSocketAddrs};
use tokio_rustls::client::TlsStream;
use tokio_rustls::{TlsAcceptor, TlsConnector};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_REPLY_SIZE: usize = 256 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Node,
    Router,
}

pub struct Trust {
    pub acceptor: TlsAcceptor,
    connector: TlsConnector,
    peer: Role,
}

pub type Dialled = (SendRequest<Body>, Connection<TokioIo<TlsStream<TcpStream>>, Body>);

impl Role {
    pub const fn name(self) -> &'static str {
        match self {
            Self::Node => "node.gabion.internal",
            Self::Router => "router.gabion.internal",
        }
    }
}

impl Trust {
    /// Loads `ca.crt`, `tls.crt` and `tls.key` from `directory`, for the role `own`.
    pub fn load(directory: &Path, own: Role) -> Result<Self> {
        let load = || {
            let (chain, key) = tls::read(&(directory.join("tls.crt"), directory.join("tls.key")))?;
            if !tls::is_for_name(Some(&chain), own.name()) {
                return Err(Error::new(format!(
                    "{}/tls.crt is not for {}",
                    text::path(directory),
                    own.name()
                )));
            }
            let path = directory.join("ca.crt");
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(
                CertificateDer::pem_file_iter(&path).cannot_on("read", &path)?.flatten(),
            );
            let verifier = WebPkiClientVerifier::builder_with_provider(roots.clone().into(), provider());
            let verifier = verifier.build().cannot_on("use", &path)?;
            let versions = [&rustls::version::TLS13];
            let server = ServerConfig::builder_with_provider(provider())
                .with_protocol_versions(&versions)
                .and_then(|builder| {
                    builder
                        .with_client_cert_verifier(verifier)
                        .with_single_cert(chain.clone(), key.clone_key())
                });
            let client = ClientConfig::builder_with_provider(provider())
                .with_protocol_versions(&versions)
                .and_then(|builder| builder.with_root_certificates(roots).with_client_auth_cert(chain, key));
            Ok(Self {
                acceptor: Arc::new(server.cannot_on("use the certificate in", directory)?).into(),
                connector: Arc::new(client.cannot_on("use the certificate in", directory)?).into(),
                peer: if own == Role::Node { Role::Router } else { Role::Node },
            })
        };
        load().map_err(|error: Error| error.fix("`gabion-router init` makes the Secrets that belong there"))
    }

    /// Connects to a peer. Each request under way has a connection to itself, so that none can hold another up.
    pub async fn dial(&self, address: impl ToSocketAddrs) -> io::Result<Dialled> {
        let dial = async {
            let stream = TcpStream::connect(address).await?;
            stream.set_nodelay(true)?;
            let name = ServerName::try_from(self.peer.name()).map_err(io::Error::other)?;
            handshake(TokioIo::new(self.connector.connect(name, stream).await?))
                .await
                .map_err(io::Error::other)
        };
        tokio::time::timeout(CONNECT_TIMEOUT, dial).await?
    }
}

/// Parses a peer's reply. A refusal becomes a failure with the peer's status and message.
pub async fn read_reply<T: DeserializeOwned>(reply: hyper::Response<Incoming>) -> Outcome<T> {
    let status = reply.status();
    let bytes = Limited::new(reply.into_body(), MAX_REPLY_SIZE).collect().await;
    let bytes = bytes.map_err(|_| Failure::unavailable("a reply within the cluster broke off"))?.to_bytes();
    if !status.is_success() {
        return Err(Failure::from_reply(
            status.as_u16(),
            &serde_json::from_slice(&bytes).unwrap_or_default(),
        ));
    }
    Ok(serde_json::from_slice(&bytes).cannot("read a reply within the cluster")?)
}
