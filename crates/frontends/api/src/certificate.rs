//! The server's certificate. It is either the operator's, or is issued by a CA of the server's own, which can sign
//! for the server's domain alone.

use std::path::PathBuf;

use gabion_base::{Context, Error, Result, digest};
use gabion_http::tls::{self, ChainAndKey};
use gabion_net::{certificate_parameters, new_key};
use gabion_store::Store;
use rcgen::{
    BasicConstraints, CertificateParams, CidrSubnet, DnType, ExtendedKeyUsagePurpose, GeneralSubtree, IsCa,
    Issuer, KeyPair, KeyUsagePurpose, NameConstraints,
};
use rustls::pki_types::PrivateKeyDer;
use serde::{Deserialize, Serialize};
use tokio_rustls::TlsAcceptor;

use crate::records::json_table::JsonTable;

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
        Some(files) => (tls::read(files).map_err(advise)?, None),
        None => {
            let authority = load_or_create_authority(store, domain)?;
            let credentials =
                issue_certificate(&authority, domain).cannot("make the server's certificate")?;
            (credentials, Some(authority.certificate))
        }
    };
    Ok((tls::acceptor_of(credentials, domain).map_err(advise)?, authority))
}
