//! The sandbox's network: a loopback interface and nothing else, so no packet has a way out.

use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::OwnedFd;

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

/// The gateway answers names with addresses from this range, which is reserved for tests of devices.
pub const NAME_RANGE: (Ipv4Addr, u8) = (Ipv4Addr::new(198, 18, 0, 0), 15);
/// The sandbox's own address. With only 127.0.0.1, `getaddrinfo` would think that there is no IPv4.
pub const OWN_ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
/// The address of the DNS server that the sandbox is told to use.
pub const RESOLVER: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(127, 0, 0, 53), 53);

const LOOPBACK_INDEX: u32 = 1;

/// Brings loopback up, and returns the socket on which the sandbox's DNS queries arrive.
pub fn set_up() -> io::Result<OwnedFd> {
    std::fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0")?;
    // There is only loopback in here, where an algorithm that paces, as a host's BBR does, spends its time on
    // timers.
    let _ = std::fs::write("/proc/sys/net/ipv4/tcp_congestion_control", "reno");
    let netlink = open_netlink()?;

    // This is a `struct ifinfomsg` of rtnetlink(7): family and type, index, flags, and which flags to change.
    let up = libc::IFF_UP as u32;
    send_request(&netlink, libc::RTM_NEWLINK, &[0, LOOPBACK_INDEX, up, up].map(u32::to_ne_bytes).concat())?;

    add_address(&netlink, OWN_ADDRESS, NAME_RANGE.1)?;
    bind_resolver_socket(RESOLVER)
}

/// Gives loopback an address with an empty prefix. runsc copies loopback's addresses at each start and
/// restore, and in its network stack this one makes every address local.
pub fn claim_every_address() -> io::Result<()> {
    add_address(&open_netlink()?, NAME_RANGE.0, 0)
}

fn open_netlink() -> io::Result<OwnedFd> {
    Ok(net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?)
}

/// Adds an address to loopback, where the whole range of its prefix becomes local.
fn add_address(netlink: &OwnedFd, address: Ipv4Addr, prefix_length: u8) -> io::Result<()> {
    // This is a `struct ifaddrmsg`, followed by one attribute of 8 bytes.
    let mut body = vec![libc::AF_INET as u8, prefix_length, 0, libc::RT_SCOPE_UNIVERSE];
    body.extend(LOOPBACK_INDEX.to_ne_bytes());
    body.extend([8, libc::IFA_LOCAL].map(u16::to_ne_bytes).concat());
    body.extend(address.octets());
    send_request(netlink, libc::RTM_NEWADDR, &body)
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

/// Sends one request, and waits for the kernel's acknowledgement (see netlink(7)).
fn send_request(netlink: &OwnedFd, kind: u16, body: &[u8]) -> io::Result<()> {
    const HEADER_SIZE: usize = 16;
    let flags = (libc::NLM_F_REQUEST | libc::NLM_F_ACK | libc::NLM_F_CREATE) as u16;
    let length = (HEADER_SIZE + body.len()) as u32;
    let message =
        [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], body].concat();
    net::send(netlink, &message, SendFlags::empty())?;
    let mut reply = [0; HEADER_SIZE + 4];
    net::recv(netlink, &mut reply, RecvFlags::empty())?;
    // The acknowledgement is a header, followed by 0 or a negated error number.
    let [.., a, b, c, d] = reply;
    match i32::from_ne_bytes([a, b, c, d]) {
        0 => Ok(()),
        code => Err(io::Error::from_raw_os_error(-code)),
    }
}
