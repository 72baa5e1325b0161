//! Classifies IP addresses by how explicit a rule has to be before a sandbox may reach them.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// The kind of network that an address belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Public,
    /// An address in a company or home network.
    Private,
    Loopback,
    /// A link-local address, a cloud's metadata service, or an address that names no single machine.
    Restricted,
}

/// The metadata services of Alibaba, Azure and Oracle, which are not link-local.
const METADATA_V4: [Ipv4Addr; 3] =
    [Ipv4Addr::new(100, 100, 100, 200), Ipv4Addr::new(168, 63, 129, 16), Ipv4Addr::new(192, 0, 0, 192)];
/// The prefixes of the metadata services of AWS and Google, which are not link-local.
const METADATA_V6_PREFIXES: [[u16; 2]; 2] = [[0xfd00, 0xec2], [0xfd20, 0xce]];

/// Classifies an address. An IPv6 address that stands for an IPv4 one has that one's class.
pub fn classify(address: IpAddr) -> Class {
    match address.to_canonical() {
        IpAddr::V4(address) => classify_v4(address),
        IpAddr::V6(address) => match translated(address) {
            Some(embedded) => classify_v4(embedded),
            None => classify_v6(address),
        },
    }
}

fn classify_v4(address: Ipv4Addr) -> Class {
    match address.octets() {
        [127, ..] => Class::Loopback,
        [0 | 224.., ..] | [169, 254, ..] => Class::Restricted,
        _ if METADATA_V4.contains(&address) => Class::Restricted,
        // Carrier-grade NAT (RFC 6598), benchmarking (RFC 2544), and the IETF's protocol assignments (RFC 6890).
        [100, 64..=127, ..] | [198, 18..=19, ..] | [192, 0, 0, _] => Class::Private,
        _ if address.is_private() => Class::Private,
        _ => Class::Public,
    }
}

fn classify_v6(address: Ipv6Addr) -> Class {
    let [first, second, ..] = address.segments();
    match first {
        _ if address.is_loopback() => Class::Loopback,
        _ if METADATA_V6_PREFIXES.contains(&[first, second]) => Class::Restricted,
        0x2000..=0x3fff => Class::Public,
        // Unique local addresses (RFC 4193), and the deprecated site-local ones (RFC 3879).
        0xfc00..=0xfdff | 0xfec0..=0xfeff => Class::Private,
        _ => Class::Restricted,
    }
}

/// Returns the IPv4 address to which a NAT64 (RFC 6052) or 6to4 (RFC 3056) gateway would deliver this one.
pub fn translated(address: Ipv6Addr) -> Option<Ipv4Addr> {
    let join = |high: u16, low: u16| Ipv4Addr::from(u32::from(high) << 16 | u32::from(low));
    match address.segments() {
        [0x64, 0xff9b, 0, 0, 0, 0, high, low] | [0x2002, high, low, ..] => Some(join(high, low)),
        _ => None,
    }
}
