//! Verifies servers against the CAs that the host trusts. Nothing turns that off.

use std::io;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use gabion_base::ErrorKind;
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

/// The CAs that the host trusts.
#[derive(Default)]
pub struct Roots {
    pem: Vec<u8>,
    directories: Vec<PathBuf>,
    config: OnceLock<gabion_base::Result<Arc<ClientConfig>>>,
}

impl Roots {
    /// Takes certificates in PEM, and directories of files with more. They are read when they are first needed.
    pub fn new(sources: (Vec<u8>, Vec<PathBuf>)) -> Self {
        let (pem, directories) = sources;
        Self { pem, directories, config: OnceLock::new() }
    }

    /// Returns each certificate once. Whatever cannot be read or parsed is skipped.
    fn load_certificates(&self) -> Vec<CertificateDer<'static>> {
        let mut certificates: Vec<_> = CertificateDer::pem_slice_iter(&self.pem).flatten().collect();
        for directory in &self.directories {
            let Ok(entries) = directory.read_dir() else { continue };
            for entry in entries.flatten() {
                let path = entry.path();
                if path.is_file()
                    && let Ok(in_file) = CertificateDer::pem_file_iter(path)
                {
                    certificates.extend(in_file.flatten());
                }
            }
        }
        certificates.sort_unstable_by(|left, right| left[..].cmp(right));
        certificates.dedup();
        certificates
    }

    fn build_config(&self) -> gabion_base::Result<Arc<ClientConfig>> {
        let trusted = self.load_certificates();
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(trusted.iter().cloned());
        let standard = WebPkiServerVerifier::builder_with_provider(Arc::new(store), super::provider())
            .build()
            .map_err(|_| {
                gabion_base::Error::new("the host has no CA certificates")
                    .with_kind(ErrorKind::UntrustedCertificate)
            })?;
        let config = ClientConfig::builder_with_provider(super::provider())
            .with_safe_default_protocol_versions()
            .map_err(|error| gabion_base::Error::new(error.to_string()))?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(Verifier { standard, trusted }))
            .with_no_client_auth();
        Ok(Arc::new(config))
    }

    /// Starts TLS on the stream, and verifies that the server is `host`. It offers `protocols` by ALPN.
    pub async fn connect(
        &self,
        host: &Host,
        protocols: Vec<Vec<u8>>,
        stream: TcpStream,
    ) -> io::Result<TlsStream<BufReader<TcpStream>>> {
        let config = self.config.get_or_init(|| self.build_config()).clone().map_err(io::Error::other)?;
        let name = ServerName::try_from(host.to_string()).map_err(io::Error::other)?;
        TlsConnector::from(config).with_alpn(protocols).connect(name, super::buffered(stream)).await
    }
}

/// Returns the kind of a failure of [`Roots::connect`].
pub(crate) fn failure_kind(failure: &io::Error) -> ErrorKind {
    let Some(cause) = failure.get_ref() else { return ErrorKind::Other };
    if let Some(own) = cause.downcast_ref::<gabion_base::Error>() {
        return own.kind;
    }
    match cause.downcast_ref::<Error>() {
        Some(Error::InvalidCertificate(_) | Error::NoCertificatesPresented) => {
            ErrorKind::UntrustedCertificate
        }
        Some(Error::InvalidMessage(_)) => ErrorKind::NotTls,
        _ => ErrorKind::Other,
    }
}

/// The standard verifier, except that it also accepts a self-signed certificate that is itself trusted, as OpenSSL
/// does. `openssl req -x509` marks such certificates as CAs, which the standard verifier refuses in a server.
#[derive(Debug)]
struct Verifier {
    standard: Arc<WebPkiServerVerifier>,
    trusted: Vec<CertificateDer<'static>>,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        match self.standard.verify_server_cert(certificate, intermediates, name, ocsp_response, now) {
            // The standard verifier has checked the certificate's dates by the time it gives this error.
            Err(Error::InvalidCertificate(CertificateError::Other(cause)))
                if matches!(cause.0.downcast_ref(), Some(webpki::Error::CaUsedAsEndEntity))
                    && self.trusted.contains(certificate) =>
            {
                verify_server_name(&certificate.try_into()?, name)?;
                Ok(ServerCertVerified::assertion())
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
        self.standard.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.standard.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.standard.supported_verify_schemes()
    }
}
