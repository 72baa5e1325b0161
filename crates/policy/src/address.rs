//! How much trust an address needs before a sandbox may reach it.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Public,
    /// A company or home network.
    Private,
    Loopback,
    /// Link-local, a cloud's metadata service, or not an address of one machine.
    Restricted,
}

/// Metadata services that are not link-local: Alibaba's, Azure's and Oracle's, then AWS's and Google's.
const METADATA_V4: [Ipv4Addr; 3] =
    [Ipv4Addr::new(100, 100, 100, 200), Ipv4Addr::new(168, 63, 129, 16), Ipv4Addr::new(192, 0, 0, 192)];
const METADATA_V6_PREFIXES: [[u16; 2]; 2] = [[0xfd00, 0xec2], [0xfd20, 0xce]];

pub fn classify(address: IpAddr) -> Class {
    match address.to_canonical() {
        IpAddr::V4(address) => classify_v4(address),
        IpAddr::V6(address) => translated(address).map_or_else(|| classify_v6(address), classify_v4),
    }
}

fn classify_v4(address: Ipv4Addr) -> Class {
    match address.octets() {
        [127, ..] => Class::Loopback,
        [0 | 224.., ..] | [169, 254, ..] => Class::Restricted,
        _ if METADATA_V4.contains(&address) => Class::Restricted,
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
        0xfc00..=0xfdff | 0xfec0..=0xfeff => Class::Private,
        _ => Class::Restricted,
    }
}

/// The IPv4 address that a NAT64 or 6to4 gateway would deliver this to.
pub fn translated(address: Ipv6Addr) -> Option<Ipv4Addr> {
    let join = |high: u16, low: u16| Ipv4Addr::from(u32::from(high) << 16 | u32::from(low));
    match address.segments() {
        [0x64, 0xff9b, 0, 0, 0, 0, high, low] | [0x2002, high, low, ..] => Some(join(high, low)),
        _ => None,
    }
}
