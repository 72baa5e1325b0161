//! The console's port. A browser tries both loopback addresses for a name under `localhost`, so whoever had the port
//! on the other one would have the console's origin.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};

use gabion_base::{Error, Result};

/// A port that the kernel picks may be taken on the other address.
const ATTEMPTS: usize = 16;

pub fn bind(wanted: SocketAddr) -> Result<(SocketAddr, Vec<TcpListener>)> {
    let other: IpAddr = match wanted.ip() {
        IpAddr::V4(Ipv4Addr::LOCALHOST | Ipv4Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
        IpAddr::V6(Ipv6Addr::LOCALHOST) => Ipv4Addr::LOCALHOST.into(),
        address => {
            return Err(Error::new(format!("the console cannot listen on {address}, as it has no TLS"))
                .fix("use 127.0.0.1 or [::1], with ssh -L from another machine; or in a container 0.0.0.0"));
        }
    };
    let mut bound = bind_both(wanted, other);
    for _ in 1..ATTEMPTS {
        if bound.is_err() && wanted.port() == 0 {
            bound = bind_both(wanted, other);
        }
    }
    bound.map_err(|cause| {
        Error::cannot(&format!("listen on port {} of {} and {other}", wanted.port(), wanted.ip()), &cause)
            .fix("choose another with --listen, or leave that out for any free port")
    })
}

fn bind_both(wanted: SocketAddr, other: IpAddr) -> io::Result<(SocketAddr, Vec<TcpListener>)> {
    let first = TcpListener::bind(wanted)?;
    let address = first.local_addr()?;
    let is_absent = |error: &io::Error| {
        error.kind() == ErrorKind::AddrNotAvailable
            || error.raw_os_error() == Some(rustix::io::Errno::AFNOSUPPORT.raw_os_error())
    };
    match TcpListener::bind((other, address.port())) {
        Ok(second) => Ok((address, vec![first, second])),
        Err(error) if is_absent(&error) => Ok((address, vec![first])),
        Err(error) => Err(error),
    }
}
