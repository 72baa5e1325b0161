//! A sandbox's certificate authority (CA). Its key exists only in the supervisor's memory, and each start makes a
//! new one.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use gabion_base::{Context, Result};
use gabion_policy::Host;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DistinguishedName, DnType, ExtendedKeyUsagePurpose,
    IsCa, KeyPair, KeyUsagePurpose,
};
use rustls::ServerConfig;
use rustls::pki_types::PrivateKeyDer;

use crate::sync::lock;

const DAY: Duration = Duration::from_secs(86_400);
/// Browsers refuse a server's certificate that is valid for much longer.
const SERVER_VALIDITY_DAYS: u32 = 365;
const AUTHORITY_VALIDITY_DAYS: u32 = 3650;
const MAX_CACHED_CONFIGS: usize = 256;

/// Issues the certificates with which the gateway stands in for the servers that it intercepts.
pub struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    cached_configs: Mutex<HashMap<Host, ServerConfig>>,
}

/// Generates a P-256 key. With rcgen's own choice, P-384, a handshake takes several times as long.
pub fn new_key() -> std::result::Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}

/// Returns the parameters of a certificate for `names`, which is valid from a day ago until `days` from now.
pub fn certificate_parameters(
    names: Vec<String>,
    organization: &str,
    days: u32,
) -> std::result::Result<CertificateParams, rcgen::Error> {
    let mut parameters = CertificateParams::new(names)?;
    let now = SystemTime::now();
    parameters.not_before = (now - DAY).into();
    parameters.not_after = (now + DAY * days).into();
    parameters.distinguished_name = DistinguishedName::new();
    parameters.distinguished_name.push(DnType::OrganizationName, organization);
    // Strict clients, such as Python's since 3.13, insist on this extension.
    parameters.use_authority_key_identifier_extension = true;
    Ok(parameters)
}

fn new_issuer(sandbox: &str) -> std::result::Result<CertifiedIssuer<'static, KeyPair>, rcgen::Error> {
    let mut parameters = certificate_parameters(Vec::new(), "Gabion", AUTHORITY_VALIDITY_DAYS)?;
    parameters.distinguished_name.push(DnType::CommonName, sandbox);
    parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    CertifiedIssuer::self_signed(parameters, new_key()?)
}

impl Authority {
    /// Makes a CA with a new key, for the sandbox of this name.
    pub fn new(sandbox: &str) -> Result<Self> {
        let issuer = new_issuer(sandbox).cannot("make the sandbox's CA")?;
        Ok(Self { issuer, cached_configs: Mutex::default() })
    }

    /// Returns the CA's own certificate, in DER.
    pub fn certificate(&self) -> &[u8] {
        self.issuer.der()
    }

    /// Returns the configuration of a TLS server that has a certificate for `host`.
    pub(crate) fn server_config(&self, host: &Host) -> Result<ServerConfig> {
        let mut cache = lock(&self.cached_configs);
        if let Some(config) = cache.get(host) {
            return Ok(config.clone());
        }
        if cache.len() == MAX_CACHED_CONFIGS {
            cache.clear();
        }
        let config = self.issue(host).cannot(&format!("make a certificate for {host}"))?;
        cache.insert(host.clone(), config.clone());
        Ok(config)
    }

    fn issue(&self, host: &Host) -> std::result::Result<ServerConfig, Box<dyn std::error::Error>> {
        let mut names = Vec::new();
        if host.is_loopback() {
            names.extend(["localhost".to_owned(), "::1".to_owned()]);
        }
        names.push(host.to_string());
        let mut parameters = certificate_parameters(names, "Gabion's gateway", SERVER_VALIDITY_DAYS)?;
        parameters.is_ca = IsCa::ExplicitNoCa;
        parameters.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        parameters.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let key = new_key()?;
        let chain = vec![parameters.signed_by(&key, &self.issuer)?.into()];
        let mut config = ServerConfig::builder_with_provider(super::provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, PrivateKeyDer::Pkcs8(key.serialize_der().into()))?;
        config.send_tls13_tickets = 0;
        Ok(config)
    }
}
