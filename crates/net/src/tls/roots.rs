//! Verifies servers against the CAs that the host trusts. Nothing turns that off.

use std::io;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use gabion_policy::Host;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};
use tokio::io::BufReader;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

#[derive(Default)]
pub struct Roots {
    pem: Vec<u8>,
    directories: Vec<PathBuf>,
    client: OnceLock<Result<Arc<ClientConfig>, String>>,
}

impl Roots {
    /// They are read when they are first needed.
    pub fn new((pem, directories): (Vec<u8>, Vec<PathBuf>)) -> Self {
        Self { pem, directories, client: OnceLock::new() }
    }

    fn client(&self) -> Result<Arc<ClientConfig>, String> {
        let files = self.directories.iter().flat_map(|directory| directory.read_dir()).flatten().flatten();
        let in_files = files
            .map(|entry| entry.path())
            .filter(|path| path.is_file())
            .flat_map(CertificateDer::pem_file_iter)
            .flatten();
        let mut trusted: Vec<_> =
            CertificateDer::pem_slice_iter(&self.pem).chain(in_files).flatten().collect();
        trusted.sort_unstable_by(|left, right| left[..].cmp(right));
        trusted.dedup();
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(trusted.iter().cloned());
        let usual = WebPkiServerVerifier::builder_with_provider(Arc::new(store), super::provider()).build();
        let usual = usual.map_err(|_| "the host has no CA certificates".to_owned())?;
        let builder =
            ClientConfig::builder_with_provider(super::provider()).with_safe_default_protocol_versions();
        let verifier = Arc::new(Verifier { usual, trusted });
        let builder = builder
            .map_err(|error| error.to_string())?
            .dangerous()
            .with_custom_certificate_verifier(verifier);
        Ok(Arc::new(builder.with_no_client_auth()))
    }

    pub async fn connect(
        &self,
        host: &Host,
        protocols: Vec<Vec<u8>>,
        stream: TcpStream,
    ) -> io::Result<TlsStream<BufReader<TcpStream>>> {
        let client = self.client.get_or_init(|| self.client()).clone().map_err(io::Error::other)?;
        let name = ServerName::try_from(host.to_string()).map_err(io::Error::other)?;
        TlsConnector::from(client).with_alpn(protocols).connect(name, super::buffered(stream)).await
    }
}

/// Also takes a self-signed certificate that is itself trusted, as OpenSSL does. `openssl req -x509` marks those
/// as CAs, which the usual verifier refuses in a server.
#[derive(Debug)]
struct Verifier {
    usual: Arc<WebPkiServerVerifier>,
    trusted: Vec<CertificateDer<'static>>,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        status: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        match self.usual.verify_server_cert(certificate, intermediates, name, status, now) {
            // Its dates have been checked by then.
            Err(Error::InvalidCertificate(CertificateError::Other(cause)))
                if matches!(cause.0.downcast_ref(), Some(webpki::Error::CaUsedAsEndEntity))
                    && self.trusted.contains(certificate) =>
            {
                verify_server_name(&certificate.try_into()?, name).map(|()| ServerCertVerified::assertion())
            }
            verdict => verdict,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.usual.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.usual.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.usual.supported_verify_schemes()
    }
}
