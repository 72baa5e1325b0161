//! Reads certificates, and sets TLS up with them.

use std::path::PathBuf;
use std::sync::Arc;

use gabion_base::{Context, Result};
use gabion_net::provider;
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::server::ParsedCertificate;
use tokio_rustls::TlsAcceptor;

use crate::observe;

pub type ChainAndKey = (Vec<CertificateDer<'static>>, PrivateKeyDer<'static>);

/// Reads a certificate chain and its key from PEM files.
pub fn read((certificate, key): &(PathBuf, PathBuf)) -> Result<ChainAndKey> {
    let chain = CertificateDer::pem_file_iter(certificate)
        .and_then(Iterator::collect)
        .cannot_on("read", certificate)?;
    Ok((chain, PrivateKeyDer::from_pem_file(key).cannot_on("read", key)?))
}

/// Sets TLS up with a certificate chain and its key, and warns if the certificate does not cover `domain`.
pub fn acceptor_of((chain, key): ChainAndKey, domain: &str) -> Result<TlsAcceptor> {
    let covers = |name: String| {
        let parsed = ParsedCertificate::try_from(chain.first()?).ok()?;
        Some(rustls::client::verify_server_name(&parsed, &name.try_into().ok()?).is_ok())
    };
    if covers(format!("api.{domain}")) == Some(false) {
        let message =
            format!("the certificate is not for *.{domain}, so clients will refuse it; give its --domain");
        observe::warn("certificate", serde_json::json!({ "message": message }));
    }
    let builder = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .cannot("set TLS up")?;
    let mut config =
        builder.with_no_client_auth().with_single_cert(chain, key).cannot("use the certificate")?;
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    // A ticket that arrives while another thread writes can hang Python's threaded `websockets` client.
    config.send_tls13_tickets = 0;
    Ok(Arc::new(config).into())
}

/// Whether a chain's certificate is for `name`. The chain must have been verified already.
pub fn is_for_name(chain: Option<&[CertificateDer<'_>]>, name: &str) -> bool {
    let Some(certificate) = chain.and_then(|chain| chain.first()) else { return false };
    let Ok(parsed) = ParsedCertificate::try_from(certificate) else { return false };
    let Ok(name) = ServerName::try_from(name) else { return false };
    rustls::client::verify_server_name(&parsed, &name).is_ok()
}
