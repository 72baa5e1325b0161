//! Connects to a destination that the policy allows.
//!
//! The name is looked up once, each of its addresses is decided on, and the connection goes to an address that
//! passed. So a name cannot lead to one address for the decision and to another for the connection.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::time::Duration;

use gabion_base::Error;
use gabion_policy::{Host, NetworkPolicy, Refusal};
use rustix::io::Errno;
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::inspect::Forwarding;
use crate::proxy::Proxy;

const TIMEOUT: Duration = Duration::from_secs(30);
/// The timeout for an address that has another after it, and for a look-up that a proxy can do instead.
const SHORT_TIMEOUT: Duration = Duration::from_secs(3);

/// A connection to a server, or to the proxy that leads to it.
pub(crate) struct Upstream {
    pub stream: TcpStream,
    /// The server's address, which is unknown behind a proxy.
    pub address: Option<IpAddr>,
    /// It is set if the stream is no tunnel, so that each request has to be rewritten for the proxy.
    pub forwarding: Option<Forwarding>,
}

pub(crate) enum DialError {
    /// The policy does not allow the connection.
    Refused(Refusal),
    /// The connection failed. The workload gets the error number, and the log gets the text.
    Unreachable(Errno, String),
}

impl DialError {
    fn unreachable(action: &str, cause: &io::Error) -> Self {
        let errno = Errno::from_io_error(cause).unwrap_or(Errno::HOSTUNREACH);
        Self::Unreachable(errno, Error::cannot(action, cause).message)
    }
}

/// Connects to a port on the host's loopback.
pub(crate) async fn dial_host_port(policy: &NetworkPolicy, port: u16) -> Result<Upstream, DialError> {
    policy.decide_host_port(port).map_err(DialError::Refused)?;
    connect_directly(&[Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()], port).await
}

/// Connects to one of the host's addresses that the policy allows.
pub(crate) async fn dial(policy: &NetworkPolicy, host: &Host, port: u16) -> Result<Upstream, DialError> {
    dial_with(|address| policy.decide_address(host, port, address, is_own_address(address)), host, port).await
}

/// Connects to one of the host's addresses that `decide` allows, through the user's proxy if there is one.
pub(crate) async fn dial_with(
    decide: impl Fn(IpAddr) -> Result<(), Refusal>,
    host: &Host,
    port: u16,
) -> Result<Upstream, DialError> {
    let mut proxy = Proxy::for_destination(host, port)
        .map_err(|reason| DialError::Unreachable(Errno::NETUNREACH, reason))?;
    let addresses = if proxy.is_some() {
        // Behind a proxy, outside names often do not resolve.
        look_up(host, SHORT_TIMEOUT).await.unwrap_or_default()
    } else {
        look_up(host, TIMEOUT).await.map_err(|cause| DialError::unreachable("look it up", &cause))?
    };

    let mut allowed = Vec::new();
    let mut first_refusal = None;
    for address in addresses {
        match decide(address) {
            Ok(()) => allowed.push(address),
            Err(refusal) => first_refusal = first_refusal.or(Some(refusal)),
        }
    }
    if allowed.iter().any(IpAddr::is_loopback) {
        proxy = None;
    }
    // A proxy picks the address itself, so with a proxy all of them have to pass.
    if let Some(refusal) = first_refusal
        && (allowed.is_empty() || proxy.is_some())
    {
        return Err(DialError::Refused(refusal));
    }

    let Some(proxy) = proxy else { return connect_directly(&allowed, port).await };
    match connect_through_proxy(&proxy, host, port).await {
        Ok(upstream) => Ok(upstream),
        // Most proxies tunnel only HTTPS, and on the host, ssh or psql would not have used the proxy.
        Err(_) if ![80, 443].contains(&port) && !allowed.is_empty() => connect_directly(&allowed, port).await,
        Err(cause) => Err(DialError::unreachable("get through the proxy", &cause)),
    }
}

async fn look_up(host: &Host, time_limit: Duration) -> io::Result<Vec<IpAddr>> {
    match host {
        Host::Address(address) => Ok(vec![*address]),
        Host::Name(name) => {
            let found = timeout(time_limit, tokio::net::lookup_host((name.as_str(), 0))).await??;
            Ok(found.map(|address| address.ip().to_canonical()).collect())
        }
    }
}

/// Tries the addresses in turn. If all of them fail, it reports the first failure.
async fn connect_directly(addresses: &[IpAddr], port: u16) -> Result<Upstream, DialError> {
    let mut first_error = None;
    for (index, address) in addresses.iter().enumerate() {
        let time_limit = if index + 1 == addresses.len() { TIMEOUT } else { SHORT_TIMEOUT };
        let error = match timeout(time_limit, TcpStream::connect((*address, port))).await {
            Ok(Ok(stream)) => return Ok(Upstream { stream, address: Some(*address), forwarding: None }),
            Ok(Err(error)) => error,
            Err(_) => Errno::TIMEDOUT.into(),
        };
        first_error = first_error.or(Some(error));
    }
    Err(DialError::unreachable("connect", &first_error.unwrap_or(Errno::HOSTUNREACH.into())))
}

/// Connects to the proxy. Requests for port 80 are forwarded by it, and any other port gets a tunnel.
async fn connect_through_proxy(proxy: &Proxy, host: &Host, port: u16) -> io::Result<Upstream> {
    let addresses: Vec<SocketAddr> =
        look_up(&proxy.host, TIMEOUT).await?.into_iter().map(|ip| (ip, proxy.port).into()).collect();
    let mut stream = timeout(TIMEOUT, TcpStream::connect(addresses.as_slice())).await??;
    let authority = host.with_port(port);
    if port == 80 {
        let forwarding = Forwarding { authority, headers: proxy.headers.clone() };
        return Ok(Upstream { stream, address: None, forwarding: Some(forwarding) });
    }
    timeout(TIMEOUT, proxy.open_tunnel(&mut stream, &authority)).await??;
    Ok(Upstream { stream, address: None, forwarding: None })
}

/// Whether the address belongs to this machine. Nothing is sent. If the interfaces cannot be listed, the answer is yes.
pub fn is_own_address(address: IpAddr) -> bool {
    let Ok(interfaces) = nix::ifaddrs::getifaddrs() else { return true };
    let is_assigned = interfaces.filter_map(|interface| interface.address).any(|assigned| {
        assigned.as_sockaddr_in().is_some_and(|ipv4| address == ipv4.ip())
            || assigned.as_sockaddr_in6().is_some_and(|ipv6| address == ipv6.ip())
    });
    // A route can also make an address local. The kernel then picks that address as the source for reaching it.
    is_assigned || source_address_for(address).is_ok_and(|source| source == address)
}

/// Returns the address that the kernel would send from. Connecting a UDP socket chooses a route, and sends nothing.
fn source_address_for(destination: IpAddr) -> io::Result<IpAddr> {
    const DISCARD_PORT: u16 = 9;
    let unspecified: IpAddr =
        if destination.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((unspecified, 0))?;
    socket.connect((destination, DISCARD_PORT))?;
    Ok(socket.local_addr()?.ip())
}
