//! Binds the console's port on both IPv4 and IPv6.
//!
//! A browser tries both loopback addresses for a name under `localhost`, so whoever had the port
//! on the other one would have the console's origin.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};

use gabion_base::{Error, Result};

/// A port that the kernel picks on one address may be taken on the other, so several are tried.
const MAX_ATTEMPTS: usize = 16;

/// Returns the address that was bound, and a listener for each loopback address that the machine has.
pub fn bind(requested: SocketAddr) -> Result<(SocketAddr, Vec<TcpListener>)> {
    let other: IpAddr = match requested.ip() {
        IpAddr::V4(Ipv4Addr::LOCALHOST | Ipv4Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
        IpAddr::V6(Ipv6Addr::LOCALHOST) => Ipv4Addr::LOCALHOST.into(),
        address => {
            return Err(Error::new(format!("the console cannot listen on {address}, as it has no TLS"))
                .fix("use 127.0.0.1 or [::1], with ssh -L from another machine; or in a container 0.0.0.0"));
        }
    };
    let mut bound = bind_both(requested, other);
    for _ in 1..MAX_ATTEMPTS {
        if bound.is_ok() || requested.port() != 0 {
            break;
        }
        bound = bind_both(requested, other);
    }
    bound.map_err(|cause| {
        Error::cannot(
            &format!("listen on port {} of {} and {other}", requested.port(), requested.ip()),
            &cause,
        )
        .fix("choose another with --listen, or leave that out for any free port")
    })
}

fn bind_both(requested: SocketAddr, other: IpAddr) -> io::Result<(SocketAddr, Vec<TcpListener>)> {
    let first = TcpListener::bind(requested)?;
    let address = first.local_addr()?;
    let is_unavailable = |error: &io::Error| {
        error.kind() == ErrorKind::AddrNotAvailable
            || error.raw_os_error() == Some(rustix::io::Errno::AFNOSUPPORT.raw_os_error())
    };
    match TcpListener::bind((other, address.port())) {
        Ok(second) => Ok((address, vec![first, second])),
        Err(error) if is_unavailable(&error) => Ok((address, vec![first])),
        Err(error) => Err(error),
    }
}
