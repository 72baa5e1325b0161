//! The few requests of rtnetlink(7) that set up a sandbox's network.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

/// An IPv4 network, as its first address and the length of its prefix.
pub type Range = (Ipv4Addr, u8);

// These come from the kernel's `linux/fib_rules.h` and `linux/veth.h`, which libc lacks.
const FRA_DST: u16 = 1;
const FRA_PRIORITY: u16 = 6;
const FRA_IP_PROTO: u16 = 22;
const FR_ACT_TO_TBL: u8 = 1;
const FR_ACT_PROHIBIT: u8 = 8;
const VETH_INFO_PEER: u16 = 1;

const IPV4: u8 = libc::AF_INET as u8;
/// IPv6 needs an MTU of 1,280, so below that the kernel does not spend time on setting it up for an interface.
const MTU_WITHOUT_IPV6: u32 = 1200;

/// A network interface.
#[derive(Clone, Copy)]
pub(crate) struct Link {
    pub index: u32,
    pub name: &'static str,
}

/// A socket for changing the network namespace in which it was opened.
pub(crate) struct Netlink(OwnedFd);

impl Netlink {
    pub fn open() -> io::Result<Self> {
        Ok(Self(net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?))
    }

    pub fn bring_up(&self, link: Link) -> io::Result<()> {
        self.request(libc::RTM_NEWLINK, 0, &link_header(link, true))
    }

    /// Makes two interfaces that are connected to each other, as veth(4) describes, and brings both up.
    pub fn add_veth_pair(&self, link: Link, peer: Link) -> io::Result<()> {
        let peer_info = attribute(VETH_INFO_PEER, &new_link(peer, false));
        let info = [attribute(libc::IFLA_INFO_KIND, b"veth"), attribute(libc::IFLA_INFO_DATA, &peer_info)];
        self.create(
            libc::RTM_NEWLINK,
            &[new_link(link, true), attribute(libc::IFLA_LINKINFO, &info.concat())],
        )?;
        // The peer is made first, and cannot come up while it is alone.
        self.bring_up(peer)
    }

    /// Adds an address. On loopback, the whole range of its prefix becomes local.
    pub fn add_address(&self, link: Link, (address, prefix_length): Range) -> io::Result<()> {
        // This is a `struct ifaddrmsg`.
        let header = [[IPV4, prefix_length, 0, libc::RT_SCOPE_UNIVERSE], link.index.to_ne_bytes()].concat();
        self.create(libc::RTM_NEWADDR, &[header, attribute(libc::IFA_LOCAL, &address.octets())])
    }

    /// Makes a range local without listing it among an interface's addresses. Packets to it come from `source`.
    pub fn add_local_route(&self, link: Link, range: Range, source: Ipv4Addr) -> io::Result<()> {
        let (network, prefix_length) = range;
        // This is a `struct rtmsg`.
        let header = [
            [IPV4, prefix_length, 0, 0],
            [libc::RT_TABLE_LOCAL, libc::RTPROT_BOOT, libc::RT_SCOPE_HOST, libc::RTN_LOCAL],
            [0; 4],
        ];
        let parts = [
            header.concat(),
            attribute(libc::RTA_DST, &network.octets()),
            attribute(libc::RTA_OIF, &link.index.to_ne_bytes()),
            attribute(libc::RTA_PREFSRC, &source.octets()),
        ];
        self.create(libc::RTM_NEWROUTE, &parts)
    }

    /// Makes sending ICMP to a local range fail with `EACCES`. See ip-rule(8).
    pub fn prohibit_icmp(&self, (network, prefix_length): Range) -> io::Result<()> {
        // Each rule starts with a `struct fib_rule_hdr`.
        let rule = |prefix_length: u8, table: u8, action: u8, priority: u32| {
            let header = [[IPV4, prefix_length, 0, 0], [table, 0, 0, action], [0; 4]].concat();
            [header, attribute(FRA_PRIORITY, &priority.to_ne_bytes())].concat()
        };
        let prohibition = [
            rule(prefix_length, 0, FR_ACT_PROHIBIT, 0),
            attribute(FRA_DST, &network.octets()),
            attribute(FRA_IP_PROTO, &[libc::IPPROTO_ICMP as u8]),
        ];
        self.create(libc::RTM_NEWRULE, &prohibition)?;
        // The kernel's own rule for local addresses comes before any other, so it is moved behind the new one.
        self.create(libc::RTM_NEWRULE, &[rule(0, libc::RT_TABLE_LOCAL, FR_ACT_TO_TBL, 1)])?;
        self.request(libc::RTM_DELRULE, 0, &rule(0, libc::RT_TABLE_LOCAL, FR_ACT_TO_TBL, 0))
    }

    fn create(&self, kind: u16, parts: &[Vec<u8>]) -> io::Result<()> {
        self.request(kind, libc::NLM_F_CREATE, &parts.concat())
    }

    /// Sends one request, and waits for the kernel's acknowledgement (see netlink(7)).
    fn request(&self, kind: u16, flags: i32, body: &[u8]) -> io::Result<()> {
        const HEADER_SIZE: usize = 16;
        let flags = (libc::NLM_F_REQUEST | libc::NLM_F_ACK | flags) as u16;
        let length = (HEADER_SIZE + body.len()) as u32;
        let message =
            [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], body].concat();
        net::send(&self.0, &message, SendFlags::empty())?;
        let mut reply = [0; HEADER_SIZE + 4];
        net::recv(&self.0, &mut reply, RecvFlags::empty())?;
        // The acknowledgement is a header, followed by 0 or a negated error number.
        let [.., a, b, c, d] = reply;
        match i32::from_ne_bytes([a, b, c, d]) {
            0 => Ok(()),
            code => Err(io::Error::from_raw_os_error(-code)),
        }
    }
}

/// Returns a `struct ifinfomsg`: the family and type, the index, the flags, and which flags to change.
fn link_header(link: Link, is_up: bool) -> Vec<u8> {
    let flags = if is_up { libc::IFF_UP as u32 } else { 0 };
    [0, link.index, flags, flags].map(u32::to_ne_bytes).concat()
}

/// Describes an interface that will carry no packet, and so needs only one queue each way.
fn new_link(link: Link, is_up: bool) -> Vec<u8> {
    [
        link_header(link, is_up),
        attribute(libc::IFLA_IFNAME, &[link.name.as_bytes(), &[0]].concat()),
        attribute(libc::IFLA_MTU, &MTU_WITHOUT_IPV6.to_ne_bytes()),
        attribute(libc::IFLA_NUM_TX_QUEUES, &1_u32.to_ne_bytes()),
        attribute(libc::IFLA_NUM_RX_QUEUES, &1_u32.to_ne_bytes()),
    ]
    .concat()
}

/// Returns a `struct rtattr` with its data, padded to a multiple of four bytes.
fn attribute(kind: u16, data: &[u8]) -> Vec<u8> {
    const HEADER_SIZE: usize = 4;
    let length = HEADER_SIZE + data.len();
    let mut bytes = [&(length as u16).to_ne_bytes(), &kind.to_ne_bytes(), data].concat();
    bytes.resize(length.next_multiple_of(4), 0);
    bytes
}
