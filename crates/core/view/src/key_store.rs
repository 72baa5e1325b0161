//! Adds a CA to a Java key store, since Java reads no PEM bundle.

use sha1::{Digest, Sha1};

const JKS_MAGIC: u32 = 0xfeed_feed;
const JKS_VERSION: u32 = 2;
const JKS_TRUSTED_CERTIFICATE_TAG: u32 = 2;
/// The JKS format mixes this phrase into its checksum.
const JKS_CHECKSUM_SALT: &str = "Mighty Aphrodite";
const DEFAULT_PASSWORD: &str = "changeit";

/// Returns a key store with the certificates of `store` and with `authority`, which is in DER. Returns `None` if no
/// certificate is found in `store`, which then is likely encrypted, and is better left as it is.
pub(crate) fn with_certificate(store: &[u8], authority: &[u8]) -> Option<Vec<u8>> {
    let mut certificates = find_certificates(store);
    if certificates.is_empty() {
        return None;
    }
    certificates.push(authority);
    Some(encode_jks(&certificates))
}

/// Scans a key store for certificates in DER, which both of Java's formats can keep in the clear.
fn find_certificates(mut bytes: &[u8]) -> Vec<&[u8]> {
    let mut certificates = Vec::new();
    while !bytes.is_empty() {
        // A certificate is a SEQUENCE that starts with another SEQUENCE, and then a version (RFC 5280, section 4.1).
        if let [0x30, 0x82, high, low, 0x30, 0x82, _, _, 0xa0, 3, 2, 1, ..] = bytes
            && let Some(certificate) = bytes.get(..4 + usize::from(u16::from_be_bytes([*high, *low])))
        {
            certificates.push(certificate);
            bytes = &bytes[certificate.len()..];
        } else {
            bytes = &bytes[1..];
        }
    }
    certificates
}

/// Writes a key store in the JKS format, which every Java reads, with the default password.
fn encode_jks(certificates: &[&[u8]]) -> Vec<u8> {
    let mut store = [JKS_MAGIC, JKS_VERSION, certificates.len() as u32].map(u32::to_be_bytes).concat();
    for (index, certificate) in certificates.iter().enumerate() {
        let alias = format!("ca-{index}");
        let creation_time = 0_u64;
        store.extend(JKS_TRUSTED_CERTIFICATE_TAG.to_be_bytes());
        push_string(&mut store, &alias);
        store.extend(creation_time.to_be_bytes());
        push_string(&mut store, "X.509");
        store.extend((certificate.len() as u32).to_be_bytes());
        store.extend_from_slice(certificate);
    }
    let password: Vec<u8> = DEFAULT_PASSWORD.encode_utf16().flat_map(u16::to_be_bytes).collect();
    let checksum =
        Sha1::new().chain_update(password).chain_update(JKS_CHECKSUM_SALT).chain_update(&store).finalize();
    store.extend(checksum);
    store
}

fn push_string(store: &mut Vec<u8>, text: &str) {
    store.extend((text.len() as u16).to_be_bytes());
    store.extend_from_slice(text.as_bytes());
}
