//! The sandbox's network: a loopback interface and nothing else, so no packet has a way out.

use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::OwnedFd;

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

/// The gateway answers names with addresses from this range, which is reserved for tests of devices.
pub const NAME_RANGE: (Ipv4Addr, u8) = (Ipv4Addr::new(198, 18, 0, 0), 15);
/// The sandbox's own address. With only 127.0.0.1, `getaddrinfo` would think that there is no IPv4.
pub const OWN_ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
pub const RESOLVER: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(127, 0, 0, 53), 53);

const LOOPBACK_INDEX: u32 = 1;

/// Raises loopback, and returns the socket on which the sandbox's DNS questions arrive.
pub fn set_up() -> io::Result<OwnedFd> {
    std::fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0")?;
    // There is only loopback in here, where one that paces, as a host's BBR does, spends its time on timers.
    let _ = std::fs::write("/proc/sys/net/ipv4/tcp_congestion_control", "reno");
    let netlink = net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?;

    // struct ifinfomsg: family and type, index, flags, and which flags to change.
    let up = libc::IFF_UP as u32;
    request(&netlink, libc::RTM_NEWLINK, &[0, LOOPBACK_INDEX, up, up].map(u32::to_ne_bytes).concat())?;

    add_address(&netlink, OWN_ADDRESS, NAME_RANGE.1)?;
    listen_for_questions(RESOLVER)
}

/// runsc copies loopback's addresses at each start and restore. In its stack this makes every address a local one.
pub fn claim_every_address() -> io::Result<()> {
    let netlink = net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
    add_address(&netlink, NAME_RANGE.0, 0)
}

/// On loopback, the whole range becomes local.
fn add_address(netlink: &OwnedFd, own: Ipv4Addr, prefix: u8) -> io::Result<()> {
    // struct ifaddrmsg, then one attribute.
    let mut address = vec![libc::AF_INET as u8, prefix, 0, libc::RT_SCOPE_UNIVERSE];
    address.extend(LOOPBACK_INDEX.to_ne_bytes());
    address.extend([8, libc::IFA_LOCAL].map(u16::to_ne_bytes).concat());
    address.extend(own.octets());
    request(netlink, libc::RTM_NEWADDR, &address)
}

pub fn listen_for_questions(address: SocketAddrV4) -> io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let resolver = net::socket_with(AddressFamily::INET, SocketType::DGRAM, flags, None)?;
    // Lets a DNS server of the workload's own listen on every address.
    net::sockopt::set_socket_reuseaddr(&resolver, true)?;
    net::bind(&resolver, &address)?;
    Ok(resolver)
}

fn request(netlink: &OwnedFd, kind: u16, body: &[u8]) -> io::Result<()> {
    const HEADER: usize = 16;
    let flags = (libc::NLM_F_REQUEST | libc::NLM_F_ACK | libc::NLM_F_CREATE) as u16;
    let length = (HEADER + body.len()) as u32;
    let message =
        [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], body].concat();
    net::send(netlink, &message, SendFlags::empty())?;
    let mut reply = [0; HEADER + 4];
    net::recv(netlink, &mut reply, RecvFlags::empty())?;
    let [.., a, b, c, d] = reply;
    match i32::from_ne_bytes([a, b, c, d]) {
        0 => Ok(()),
        code => Err(io::Error::from_raw_os_error(-code)),
    }
}
