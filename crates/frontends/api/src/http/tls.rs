//! The server's certificate. It is either the operator's, or is issued by a CA of the server's own, which can sign
//! for the server's domain alone.

use std::path::PathBuf;
use std::sync::Arc;

use gabion_base::{Context, Error, Result, digest};
use gabion_net::{certificate_parameters, new_key, provider};
use gabion_store::Store;
use rcgen::{
    BasicConstraints, CertificateParams, CidrSubnet, DnType, ExtendedKeyUsagePurpose, GeneralSubtree, IsCa,
    Issuer, KeyPair, KeyUsagePurpose, NameConstraints,
};
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::ParsedCertificate;
use serde::{Deserialize, Serialize};
use tokio_rustls::TlsAcceptor;

use crate::json_table::JsonTable;

const AUTHORITY_DAYS: u32 = 3650;
/// Apple's systems refuse a certificate that lasts longer. Each start of the server issues a new one.
const SERVER_DAYS: u32 = 820;

/// The server's own CA for one domain, as it is stored.
#[derive(Serialize, Deserialize)]
struct Authority {
    /// The certificate, in PEM.
    certificate: String,
    /// The private key, in PKCS #8.
    key: Vec<u8>,
}

type ChainAndKey = (Vec<CertificateDer<'static>>, PrivateKeyDer<'static>);

fn authority_parameters(domain: &str) -> std::result::Result<CertificateParams, rcgen::Error> {
    let mut parameters = certificate_parameters(Vec::new(), "Gabion", AUTHORITY_DAYS)?;
    parameters.distinguished_name.push(DnType::CommonName, format!("CA for {domain}"));
    parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    let addresses = [CidrSubnet::V4([0; 4], [0; 4]), CidrSubnet::V6([0; 16], [0; 16])];
    parameters.name_constraints = Some(NameConstraints {
        permitted_subtrees: vec![GeneralSubtree::DnsName(domain.to_owned())],
        excluded_subtrees: addresses.map(GeneralSubtree::IpAddress).to_vec(),
    });
    Ok(parameters)
}

fn new_authority(domain: &str) -> std::result::Result<Authority, rcgen::Error> {
    let key = new_key()?;
    let certificate = gabion_view::pem(authority_parameters(domain)?.self_signed(&key)?.der());
    Ok(Authority {
        certificate: String::from_utf8_lossy(&certificate).into_owned(),
        key: key.serialize_der(),
    })
}

fn issue_certificate(authority: &Authority, domain: &str) -> std::result::Result<ChainAndKey, rcgen::Error> {
    let issuer = Issuer::new(authority_parameters(domain)?, KeyPair::try_from(&authority.key[..])?);
    let mut parameters = certificate_parameters(
        vec![format!("*.{domain}"), domain.to_owned()],
        "Gabion's server",
        SERVER_DAYS,
    )?;
    parameters.is_ca = IsCa::ExplicitNoCa;
    parameters.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    parameters.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    let key = new_key()?;
    Ok((vec![parameters.signed_by(&key, &issuer)?.into()], PrivateKeyDer::Pkcs8(key.serialize_der().into())))
}

/// Reads a certificate chain and its key from PEM files.
pub fn read((certificate, key): &(PathBuf, PathBuf)) -> Result<ChainAndKey> {
    let chain = CertificateDer::pem_file_iter(certificate)
        .and_then(Iterator::collect)
        .cannot_on("read", certificate)?;
    Ok((chain, PrivateKeyDer::from_pem_file(key).cannot_on("read", key)?))
}

fn load_or_create_authority(store: &Store, domain: &str) -> Result<Authority> {
    let table = JsonTable::at(store.serve_path().join("authorities"));
    let id = digest(domain.as_bytes());
    if let Some(authority) = table.get(&id)? {
        return Ok(authority);
    }
    let authority = new_authority(domain).cannot("make a CA")?;
    table.put(&id, &authority)?;
    Ok(authority)
}

/// Sets TLS up with the operator's `files`, or else with the server's own CA. In that case it also returns the CA's
/// certificate, which clients have to trust.
pub fn acceptor(
    store: &Store,
    domain: &str,
    files: Option<&(PathBuf, PathBuf)>,
) -> Result<(TlsAcceptor, Option<String>)> {
    let advise = |error: Error| error.fix("give --tls-cert a chain in PEM, and --tls-key its key");
    let (credentials, authority) = match files {
        Some(files) => (read(files).map_err(advise)?, None),
        None => {
            let authority = load_or_create_authority(store, domain)?;
            let credentials =
                issue_certificate(&authority, domain).cannot("make the server's certificate")?;
            (credentials, Some(authority.certificate))
        }
    };
    Ok((acceptor_of(credentials, domain).map_err(advise)?, authority))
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
        crate::observe::warn("certificate", serde_json::json!({ "message": message }));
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
