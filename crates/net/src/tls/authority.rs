//! A sandbox's CA. Its key exists only in the supervisor's memory, and each start makes another.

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

use crate::gateway::lock;

const DAY: Duration = Duration::from_secs(86_400);
/// Browsers refuse a server's certificate that lasts much longer.
const SERVER_DAYS: u32 = 365;
const AUTHORITY_DAYS: u32 = 3650;
const MOST_CACHED: usize = 256;

pub struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    servers: Mutex<HashMap<Host, ServerConfig>>,
}

/// With rcgen's own choice, P-384, a handshake takes several times as long.
pub fn new_key() -> std::result::Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}

pub fn parameters(
    names: Vec<String>,
    title: &str,
    days: u32,
) -> std::result::Result<CertificateParams, rcgen::Error> {
    let (mut parameters, now) = (CertificateParams::new(names)?, SystemTime::now());
    (parameters.not_before, parameters.not_after) = ((now - DAY).into(), (now + DAY * days).into());
    parameters.distinguished_name = DistinguishedName::new();
    parameters.distinguished_name.push(DnType::OrganizationName, title);
    // Strict clients, such as Python's since 3.13, insist on it.
    parameters.use_authority_key_identifier_extension = true;
    Ok(parameters)
}

impl Authority {
    pub fn new(sandbox: &str) -> Result<Self> {
        let make = || {
            let mut parameters = parameters(Vec::new(), "Gabion", AUTHORITY_DAYS)?;
            parameters.distinguished_name.push(DnType::CommonName, sandbox);
            parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
            parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
            CertifiedIssuer::self_signed(parameters, new_key()?)
        };
        Ok(Self { issuer: make().cannot("make the sandbox's CA")?, servers: Mutex::default() })
    }

    /// In DER.
    pub fn certificate(&self) -> &[u8] {
        self.issuer.der()
    }

    pub(crate) fn server(&self, host: &Host) -> Result<ServerConfig> {
        let mut servers = lock(&self.servers);
        if let Some(known) = servers.get(host) {
            return Ok(known.clone());
        }
        if servers.len() == MOST_CACHED {
            servers.clear();
        }
        let server = self.issue(host).cannot(&format!("make a certificate for {host}"))?;
        servers.insert(host.clone(), server.clone());
        Ok(server)
    }

    fn issue(&self, host: &Host) -> std::result::Result<ServerConfig, Box<dyn std::error::Error>> {
        let local = ["localhost", "::1"].map(str::to_owned).into_iter().filter(|_| host.is_loopback());
        let mut parameters =
            parameters(local.chain([host.to_string()]).collect(), "Gabion's gateway", SERVER_DAYS)?;
        parameters.is_ca = IsCa::ExplicitNoCa;
        parameters.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        parameters.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let key = new_key()?;
        let chain = vec![parameters.signed_by(&key, &self.issuer)?.into()];
        let mut server = ServerConfig::builder_with_provider(super::provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, PrivateKeyDer::Pkcs8(key.serialize_der().into()))?;
        server.send_tls13_tickets = 0;
        Ok(server)
    }
}
