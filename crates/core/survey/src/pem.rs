//! Tells PEM files with only public material from those that may hold a private key.

use std::path::Path;

const MAX_PEM_SIZE: u64 = 4 << 20;

/// Whether `path` leads to a small regular file whose content passes [`is_only_certificates`].
pub fn holds_only_certificates(path: &Path) -> bool {
    let is_small_file =
        path.metadata().is_ok_and(|metadata| metadata.is_file() && metadata.len() <= MAX_PEM_SIZE);
    is_small_file && std::fs::read(path).is_ok_and(|content| is_only_certificates(&content))
}

/// Whether `content` is PEM with nothing private in it, such as certificates, public keys, requests or parameters.
pub fn is_only_certificates(content: &[u8]) -> bool {
    const PUBLIC_ENDINGS: [&str; 8] = [
        "CERTIFICATE",
        "PUBLIC KEY",
        "PUBLIC KEY BLOCK",
        "REQUEST",
        "PARAMETERS",
        "CRL",
        "PKCS7",
        "SIGNATURE",
    ];
    let content = String::from_utf8_lossy(content);
    let mut labels = content
        .split("-----BEGIN ")
        .skip(1)
        .map(|rest| rest.split("-----").next().unwrap_or_default())
        .peekable();
    labels.peek().is_some()
        && labels.all(|label| PUBLIC_ENDINGS.iter().any(|ending| label.ends_with(ending)))
        && !content.contains("PRIVATE KEY")
}
