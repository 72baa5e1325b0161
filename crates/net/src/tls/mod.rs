//! Both ends of an opened connection's TLS.

mod authority;
mod roots;

use std::sync::Arc;

pub use authority::{Authority, new_key, parameters as certificate_parameters};
pub use roots::Roots;
use rustls::crypto::CryptoProvider;
use tokio::io::BufReader;
use tokio::net::TcpStream;

/// rustls reads 4 KiB at a time.
pub(crate) fn buffered(stream: TcpStream) -> BufReader<TcpStream> {
    BufReader::with_capacity(128 * 1024, stream)
}

#[expect(deprecated, reason = "the other provider adds minutes of C to the build, and work to every start")]
pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}
