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

use crate::caller::{Caller, duplicate_descriptor};
use crate::protocol::HostPort;

/// The size of a `struct sockaddr_in6` up to the end of its address.
pub(crate) const MAX_ADDRESS_LENGTH: u32 = 24;

/// The port of the discard service (RFC 863), on which nothing listens as a rule.
const DISCARD_PORT: u16 = 9;

/// A `connect` of the workload's to an address outside the sandbox.
pub enum Outward {
    Stream(ConnectAttempt),
    /// The guest's copy of a UDP socket, and its destination.
    Datagrams(OwnedFd, SocketAddr),
}

/// A `connect` of the workload's that the gateway has to decide about.
pub struct ConnectAttempt {
    pub pid: u32,
    pub address: SocketAddr,
    pub blocking: bool,
    /// The guest's copy of the workload's socket.
    socket: OwnedFd,
    /// The caller's network namespace, in a sandbox that can have several.
    network: Option<File>,
}

/// Reads the arguments of an audited `connect`. Returns `None` for a call that is left to the kernel, because
/// it stays inside the sandbox or is neither TCP nor UDP. `may_be_contained` says that the caller may be in a
/// container, with a network of its own.
pub fn inspect(
    mut caller: Caller,
    fd: i32,
    address: u64,
    length: u32,
    host_ports: &[HostPort],
    may_be_contained: bool,
) -> Option<Outward> {
    let address = parse_address(&caller.bytes(address, length.min(MAX_ADDRESS_LENGTH) as usize).ok()?)?;
    if !leads_to_gateway(address, host_ports, may_be_contained) {
        return None;
    }
    let (pid, _) = caller.process_and_parent();
    let socket = duplicate_descriptor(pid, fd).ok()?;
    if sockopt::socket_protocol(&socket) == Ok(Some(net::ipproto::UDP)) {
        // Only TCP leads out through loopback, and the sandbox has no IPv6 address for a program to learn.
        let ip = address.ip().to_canonical();
        return if ip.is_ipv4() && !ip.is_loopback() {
            Some(Outward::Datagrams(socket, address))
        } else {
            None
        };
    }
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let is_unconnected_stream = sockopt::socket_type(&socket) == Ok(SocketType::STREAM)
        && sockopt::socket_domain(&socket) == Ok(family)
        && net::getpeername(&socket).is_err();
    if !is_unconnected_stream {
        return None;
    }
    let blocking = !rustix::fs::fcntl_getfl(&socket).ok()?.contains(OFlags::NONBLOCK);
    let network = if may_be_contained { File::open(caller.proc_path("ns/net")).ok() } else { None };
    Some(Outward::Stream(ConnectAttempt { pid, address, blocking, socket, network }))
}

/// Connects a UDP socket. Programs do that, with any outside address, to learn their own from the socket's name.
///
/// There is no route to such an address, so the socket is connected to a closed port of the sandbox's own address
/// instead. It then has the right name, and what is sent on it is refused at once.
pub fn connect_udp(socket: &OwnedFd, address: SocketAddr) -> Result<(), Errno> {
    let own: IpAddr =
        if address.is_ipv4() { OWN_ADDRESS.into() } else { OWN_ADDRESS.to_ipv6_mapped().into() };
    match net::connect(socket, &address) {
        Err(Errno::NETUNREACH) => net::connect(socket, &SocketAddr::new(own, DISCARD_PORT)),
        result => result,
    }
}

/// Returns whether a connection to `address` leaves the sandbox.
fn leads_to_gateway(address: SocketAddr, host_ports: &[HostPort], may_be_contained: bool) -> bool {
    let ip = address.ip().to_canonical();
    let port = address.port();
    if ip.is_loopback() || ip.is_unspecified() || ip == OWN_ADDRESS {
        let is_resolver = SocketAddr::new(ip, port) == RESOLVER.into();
        let is_host_port = host_ports.contains(&(None, port)) || host_ports.contains(&(Some(ip), port));
        return is_resolver || (is_host_port && ip != OWN_ADDRESS);
    }
    !(may_be_contained && is_on_a_bridge(ip))
}

/// Returns whether `ip` is on a network that the sandbox has made itself, such as Docker's. There is no
/// default route, so any route that is not to the gateway's addresses for names leads to such a network.
fn is_on_a_bridge(ip: IpAddr) -> bool {
    let (name_network, prefix_length) = NAME_RANGE;
    if let IpAddr::V4(ip) = ip
        && (u32::from(ip) ^ u32::from(name_network)) >> (32 - prefix_length) == 0
    {
        return false;
    }
    // Connecting a UDP socket looks up the route, and sends nothing.
    let any: IpAddr = if ip.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    UdpSocket::bind((any, 0)).and_then(|probe| probe.connect((ip, DISCARD_PORT))).is_ok()
}

/// Does `work` in the namespace `network`, if there is one, and then returns to the guest's own.
fn in_network_namespace<T>(network: Option<&File>, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let Some(network) = network else { return work() };
    let enter = |network: &File| move_into_link_name_space(network.as_fd(), Some(LinkNameSpaceType::Network));
    let own = File::open("/proc/self/ns/net")?;
    enter(network)?;
    let outcome = work();
    enter(&own)?;
    outcome
}

/// Decodes a `struct sockaddr_in` or a `struct sockaddr_in6`.
pub fn parse_address(bytes: &[u8]) -> Option<SocketAddr> {
    let ([family @ .., high, low], rest) = bytes.split_first_chunk::<4>()?;
    let ip = match i32::from(u16::from_ne_bytes(*family)) {
        libc::AF_INET => IpAddr::from(*rest.first_chunk::<4>()?),
        libc::AF_INET6 => IpAddr::from(*rest.get(4..)?.first_chunk::<16>()?),
        _ => return None,
    };
    Some(SocketAddr::new(ip, u16::from_be_bytes([*high, *low])))
}

impl ConnectAttempt {
    /// Connects the workload's socket to a new listener. Returns the far end of the connection, and what the
    /// workload's call should return.
    pub fn complete(self) -> io::Result<(TcpStream, Result<(), Errno>)> {
        const ACCEPT_TIMEOUT: Duration = Duration::from_millis(200);
        let loopback: IpAddr = match self.address.ip() {
            IpAddr::V4(_) => Ipv4Addr::LOCALHOST.into(),
            IpAddr::V6(ip) if ip.to_ipv4_mapped().is_some() => Ipv4Addr::LOCALHOST.to_ipv6_mapped().into(),
            IpAddr::V6(_) => Ipv6Addr::LOCALHOST.into(),
        };
        // The real port is left free for the workload's servers. The address is kept where it is local.
        let listen =
            || TcpListener::bind((self.address.ip(), 0)).or_else(|_| TcpListener::bind((loopback, 0)));
        let listener = in_network_namespace(self.network.as_ref(), listen)?;
        let result = net::connect(&self.socket, &listener.local_addr()?);
        if let Err(errno) = result
            && errno != Errno::INPROGRESS
        {
            return Err(errno.into());
        }
        // Any process inside can connect to the listener, so only the workload's socket is accepted.
        let expected_peer = SocketAddr::try_from(net::getsockname(&self.socket)?)?;
        loop {
            let [ready] =
                gabion_base::channel::wait([Some((listener.as_fd(), PollFlags::IN))], Some(ACCEPT_TIMEOUT))?;
            if ready.is_empty() {
                return Err(Errno::TIMEDOUT.into());
            }
            let (stream, peer) = listener.accept()?;
            if peer.ip() == expected_peer.ip() && peer.port() == expected_peer.port() {
                return Ok((stream, result));
            }
        }
    }
}

/// Returns an IPv4 socket and then an IPv6 one, as far as they can be made, for the host to connect with. A
/// socket stays in the network namespace that made it, wherever its descriptor goes.
pub fn open_sockets() -> Vec<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let mut sockets = Vec::new();
    for family in [AddressFamily::INET, AddressFamily::INET6] {
        let Ok(socket) = net::socket_with(family, SocketType::STREAM, flags, None) else { break };
        sockets.push(socket);
    }
    sockets
}
