//! The sandbox's network: loopback, and an interface that only holds the sandbox's address. Both stay inside the
//! sandbox's namespace, which has no route to anywhere else, so no packet has a way out.

use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::OwnedFd;

use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

use crate::netlink::{Link, Netlink, Range};

/// The gateway answers names with addresses from this range.
///
/// Programs that fetch URLs for an agent refuse every range that is reserved for a special purpose, so this has to be
/// an ordinary one. It lies in a block of the US Department of Defense that has no public services.
pub const NAME_RANGE: Range = (Ipv4Addr::new(28, 18, 0, 0), 15);
/// Names get their addresses here when the user's rules are about [`NAME_RANGE`] itself. This range is reserved for
/// tests of devices.
pub const SPARE_NAME_RANGE: Range = (Ipv4Addr::new(198, 18, 0, 0), 15);
/// The sandbox's own address. With only 127.0.0.1, `getaddrinfo` would think that there is no IPv4.
pub const OWN_ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
/// The address of the DNS server that the sandbox is told to use.
pub const RESOLVER: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(127, 0, 0, 53), 53);

const LOOPBACK: Link = Link { index: 1, name: "lo" };
// These indexes leave room for the tunnels that some kernels put into every new namespace.
const INTERFACE: Link = Link { index: 100, name: "eth0" };
const INTERFACE_PEER: Link = Link { index: 101, name: "eth0-peer" };

/// Brings loopback up, and returns the socket on which the sandbox's DNS queries arrive.
pub fn set_up() -> io::Result<OwnedFd> {
    std::fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0")?;
    // All traffic in here is on loopback, where an algorithm that paces, as a host's BBR does, spends its time on
    // timers.
    let _ = std::fs::write("/proc/sys/net/ipv4/tcp_congestion_control", "reno");
    Netlink::open()?.bring_up(LOOPBACK)?;
    bind_resolver_socket(RESOLVER)
}

/// Gives a sandbox that runs on Linux its own address, and makes the addresses of names local.
pub fn add_addresses() -> io::Result<()> {
    let netlink = Netlink::open()?;
    // `hostname -I` and its like pass over loopback. Only a kernel without veth has the address there.
    let has_interface = netlink.add_veth_pair(INTERFACE, INTERFACE_PEER).is_ok();
    netlink.add_address(if has_interface { INTERFACE } else { LOOPBACK }, (OWN_ADDRESS, 32))?;
    // The guest listens at a name's address, so that a program finds the peer that it asked for.
    netlink.add_local_route(LOOPBACK, NAME_RANGE, OWN_ADDRESS)?;
    // The sandbox itself would now answer a `ping` of any name, as it still does on a kernel without routing rules.
    let _ = netlink.prohibit_icmp(NAME_RANGE);
    Ok(())
}

/// Lets the groups from `first` to `last` open the sockets that `ping` uses. See `ping_group_range` in icmp(7).
///
/// This is no wall, so a kernel that refuses it only goes without `ping`.
pub fn allow_ping(first: u32, last: u32) {
    let _ = std::fs::write("/proc/sys/net/ipv4/ping_group_range", format!("{first} {last}"));
}

/// Returns whether this process can open the socket that `ping` uses.
pub(crate) fn can_ping() -> bool {
    net::socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, Some(net::ipproto::ICMP))
        .is_ok()
}

/// Gives loopback the sandbox's address, and another with an empty prefix. runsc copies loopback's addresses at each
/// start and restore, and in its network stack the second one makes every address local.
pub fn claim_every_address() -> io::Result<()> {
    let netlink = Netlink::open()?;
    let (network, prefix_length) = SPARE_NAME_RANGE;
    netlink.add_address(LOOPBACK, (OWN_ADDRESS, prefix_length))?;
    netlink.add_address(LOOPBACK, (network, 0))
}

/// Returns a UDP socket on which the DNS queries for `address` arrive.
pub fn bind_resolver_socket(address: SocketAddrV4) -> io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let resolver = net::socket_with(AddressFamily::INET, SocketType::DGRAM, flags, None)?;
    // This lets a DNS server of the workload's own listen on every address.
    net::sockopt::set_socket_reuseaddr(&resolver, true)?;
    net::bind(&resolver, &address)?;
    Ok(resolver)
}
