//! Reaches a destination that the policy allows: one look-up, a decision on each address, and a
//! connection to an address that passed.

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

const PATIENCE: Duration = Duration::from_secs(30);
/// For an address that has another after it, and for a look-up that a proxy can do instead.
const SHORT_PATIENCE: Duration = Duration::from_secs(3);

pub(crate) struct Upstream {
    pub stream: TcpStream,
    /// Unknown behind a proxy.
    pub address: Option<IpAddr>,
    pub forwarding: Option<Forwarding>,
}

pub(crate) enum Failure {
    Refused(Refusal),
    Unreachable(Errno, String),
}

fn unreachable(action: &str, cause: &io::Error) -> Failure {
    Failure::Unreachable(
        Errno::from_io_error(cause).unwrap_or(Errno::HOSTUNREACH),
        Error::cannot(action, cause).message,
    )
}

pub(crate) async fn host_port(policy: &NetworkPolicy, port: u16) -> Result<Upstream, Failure> {
    policy.decide_host_port(port).map_err(Failure::Refused)?;
    direct(&[Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()], port).await
}

pub(crate) async fn dial(policy: &NetworkPolicy, host: &Host, port: u16) -> Result<Upstream, Failure> {
    dial_if(|address| policy.decide_address(host, port, address, is_own(address)), host, port).await
}

pub(crate) async fn dial_if(
    decide: impl Fn(IpAddr) -> Result<(), Refusal>,
    host: &Host,
    port: u16,
) -> Result<Upstream, Failure> {
    let proxy = Proxy::for_destination(host, port)
        .map_err(|reason| Failure::Unreachable(Errno::NETUNREACH, reason))?;
    let found = match look_up(host, if proxy.is_some() { SHORT_PATIENCE } else { PATIENCE }).await {
        // Behind a proxy, outside names often do not resolve.
        Err(_) if proxy.is_some() => Vec::new(),
        found => found.map_err(|cause| unreachable("look it up", &cause))?,
    };
    let (mut permitted, mut refusal) = (Vec::new(), None);
    for address in found {
        match decide(address) {
            Ok(()) => permitted.push(address),
            Err(reason) => refusal = refusal.or(Some(reason)),
        }
    }
    let proxy = proxy.filter(|_| !permitted.iter().any(IpAddr::is_loopback));
    // A proxy picks the address itself, so all of them have to pass.
    if let Some(refusal) = refusal.filter(|_| permitted.is_empty() || proxy.is_some()) {
        return Err(Failure::Refused(refusal));
    }
    let Some(proxy) = proxy else { return direct(&permitted, port).await };
    match through(&proxy, host, port).await {
        // Most proxies tunnel only HTTPS, and on the host, ssh or psql would not have used one.
        Err(_) if ![80, 443].contains(&port) && !permitted.is_empty() => direct(&permitted, port).await,
        reached => reached.map_err(|cause| unreachable("get through the proxy", &cause)),
    }
}

async fn look_up(host: &Host, patience: Duration) -> io::Result<Vec<IpAddr>> {
    match host {
        Host::Address(address) => Ok(vec![*address]),
        Host::Name(name) => {
            let found = timeout(patience, tokio::net::lookup_host((name.as_str(), 0))).await??;
            Ok(found.map(|address| address.ip().to_canonical()).collect())
        }
    }
}

async fn direct(addresses: &[IpAddr], port: u16) -> Result<Upstream, Failure> {
    let mut first_failure = None;
    for (index, address) in addresses.iter().enumerate() {
        let patience = if index + 1 == addresses.len() { PATIENCE } else { SHORT_PATIENCE };
        match timeout(patience, TcpStream::connect((*address, port)))
            .await
            .unwrap_or(Err(Errno::TIMEDOUT.into()))
        {
            Ok(stream) => return Ok(Upstream { stream, address: Some(*address), forwarding: None }),
            Err(cause) => first_failure = first_failure.or(Some(cause)),
        }
    }
    Err(unreachable("connect", &first_failure.unwrap_or(Errno::HOSTUNREACH.into())))
}

async fn through(proxy: &Proxy, host: &Host, port: u16) -> io::Result<Upstream> {
    let addresses: Vec<SocketAddr> =
        look_up(&proxy.host, PATIENCE).await?.into_iter().map(|ip| (ip, proxy.port).into()).collect();
    let mut stream = timeout(PATIENCE, TcpStream::connect(addresses.as_slice())).await??;
    let forwarding =
        (port == 80).then(|| Forwarding { authority: host.with_port(port), headers: proxy.headers.clone() });
    if forwarding.is_none() {
        timeout(PATIENCE, proxy.tunnel(&mut stream, &host.with_port(port))).await??;
    }
    Ok(Upstream { stream, address: None, forwarding })
}

/// Whether the address belongs to this machine. Nothing is sent, and doubt counts as yes.
pub fn is_own(address: IpAddr) -> bool {
    let Ok(mut interfaces) = nix::ifaddrs::getifaddrs() else { return true };
    let is_assigned = interfaces.any(|interface| {
        let assigned = interface.address.as_ref();
        assigned.and_then(|a| a.as_sockaddr_in()).is_some_and(|a| address == a.ip())
            || assigned.and_then(|a| a.as_sockaddr_in6()).is_some_and(|a| address == a.ip())
    });
    // A route can also make an address local. The kernel then picks it as its own source.
    let any: IpAddr =
        if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let source = || {
        UdpSocket::bind((any, 0))
            .and_then(|probe| probe.connect((address, 9)).and_then(|()| probe.local_addr()))
    };
    is_assigned || source().is_ok_and(|source| source.ip() == address)
}
