//! The two sides of intercepted TLS: the CA that programs in the sandbox trust, and the verification of real servers.

mod authority;
mod roots;

use std::sync::Arc;

pub use authority::{Authority, certificate_parameters, new_key};
pub use roots::Roots;
pub(crate) use roots::failure_kind;
use rustls::crypto::CryptoProvider;
use tokio::io::BufReader;
use tokio::net::TcpStream;

/// Puts a large buffer under a TLS stream, because rustls reads only 4 KiB at a time.
pub(crate) fn buffered(stream: TcpStream) -> BufReader<TcpStream> {
    BufReader::with_capacity(128 * 1024, stream)
}

/// Returns the cryptography that all of Gabion's TLS uses.
#[expect(deprecated, reason = "the other provider adds minutes of C to the build, and work to every start")]
pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}
