//! Carries the workload's TCP connections to the gateway.
//!
//! When the gateway agrees, the guest connects the workload's socket to a listener that exists for that
//! one connection, and hands the far end out. The sandbox has no route, so a call that slips past this
//! reaches nothing.

use std::fs::File;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use gabion_jail::network::{NAME_RANGE, OWN_ADDRESS, RESOLVER};
use rustix::event::PollFlags;
use rustix::fs::OFlags;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::caller::{Caller, descriptor_of};
use crate::protocol::HostPort;

pub struct Attempt {
    pub pid: u32,
    pub address: SocketAddr,
    pub blocking: bool,
    socket: OwnedFd,
    /// That of the caller, where there can be several.
    network: Option<File>,
}

/// The attempt, unless it stays inside the sandbox or is not TCP.
pub fn inspect(
    mut caller: Caller,
    fd: i32,
    address: u64,
    length: u32,
    host_ports: &[HostPort],
    may_be_contained: bool,
) -> Option<Attempt> {
    let address = parse_address(&caller.bytes(address, length.min(24) as usize).ok()?)?;
    let ip = address.ip().to_canonical();
    let is_resolver = SocketAddr::new(ip, address.port()) == RESOLVER.into();
    let is_inside = ip.is_loopback() || ip.is_unspecified() || ip == OWN_ADDRESS;
    let is_hosts =
        ip != OWN_ADDRESS && [None, Some(ip)].iter().any(|at| host_ports.contains(&(*at, address.port())));
    if (is_inside && !is_resolver && !is_hosts) || (may_be_contained && !is_inside && is_on_a_bridge(ip)) {
        return None;
    }
    let (pid, _) = caller.lineage();
    let socket = descriptor_of(pid, fd).ok()?;
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let is_new_stream = sockopt::socket_type(&socket) == Ok(SocketType::STREAM)
        && sockopt::socket_domain(&socket) == Ok(family)
        && net::getpeername(&socket).is_err();
    let blocking = !rustix::fs::fcntl_getfl(&socket).ok()?.contains(OFlags::NONBLOCK);
    let network = may_be_contained.then(|| File::open(caller.proc("ns/net")).ok()).flatten();
    is_new_stream.then_some(Attempt { pid, address, blocking, socket, network })
}

/// There is no default route, so any other that leads somewhere is for a network of the sandbox's own making.
fn is_on_a_bridge(ip: IpAddr) -> bool {
    let is_name =
        matches!(ip, IpAddr::V4(ip) if (u32::from(ip) ^ u32::from(NAME_RANGE.0)) >> (32 - NAME_RANGE.1) == 0);
    let any: IpAddr = if ip.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    !is_name && UdpSocket::bind((any, 0)).and_then(|probe| probe.connect((ip, 9))).is_ok()
}

fn in_network<T>(network: Option<&File>, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let Some(network) = network else { return work() };
    let enter = |network: &File| move_into_link_name_space(network.as_fd(), Some(LinkNameSpaceType::Network));
    let own = File::open("/proc/self/ns/net")?;
    enter(network)?;
    let outcome = work();
    enter(&own)?;
    outcome
}

pub fn parse_address(bytes: &[u8]) -> Option<SocketAddr> {
    let ([family @ .., high, low], rest) = bytes.split_first_chunk::<4>()?;
    let ip = match i32::from(u16::from_ne_bytes(*family)) {
        libc::AF_INET => IpAddr::from(*rest.first_chunk::<4>()?),
        libc::AF_INET6 => IpAddr::from(*rest.get(4..)?.first_chunk::<16>()?),
        _ => return None,
    };
    Some(SocketAddr::new(ip, u16::from_be_bytes([*high, *low])))
}

impl Attempt {
    /// Returns the far end of the connection, and what the workload's call should return.
    pub fn complete(self) -> io::Result<(TcpStream, Result<(), Errno>)> {
        const PATIENCE: Duration = Duration::from_millis(200);
        let loopback: IpAddr = match self.address.ip() {
            IpAddr::V4(_) => Ipv4Addr::LOCALHOST.into(),
            IpAddr::V6(ip) if ip.to_ipv4_mapped().is_some() => Ipv4Addr::LOCALHOST.to_ipv6_mapped().into(),
            IpAddr::V6(_) => Ipv6Addr::LOCALHOST.into(),
        };
        // The real port is left free for the workload's servers. The address is kept where it is local.
        let listen =
            || TcpListener::bind((self.address.ip(), 0)).or_else(|_| TcpListener::bind((loopback, 0)));
        let listener = in_network(self.network.as_ref(), listen)?;
        let result = net::connect(&self.socket, &listener.local_addr()?);
        if let Err(errno) = result
            && errno != Errno::INPROGRESS
        {
            return Err(errno.into());
        }
        let own = SocketAddr::try_from(net::getsockname(&self.socket)?)?;
        loop {
            let [ready] =
                gabion_base::channel::wait([Some((listener.as_fd(), PollFlags::IN))], Some(PATIENCE))?;
            if ready.is_empty() {
                return Err(Errno::TIMEDOUT.into());
            }
            let (stream, peer) = listener.accept()?;
            if (peer.ip(), peer.port()) == (own.ip(), own.port()) {
                return Ok((stream, result));
            }
        }
    }
}

/// A socket stays in the network namespace that made it, wherever its descriptor goes.
pub fn open_sockets() -> Vec<OwnedFd> {
    let open = |family| {
        net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)
    };
    [AddressFamily::INET, AddressFamily::INET6].into_iter().map_while(|family| open(family).ok()).collect()
}
