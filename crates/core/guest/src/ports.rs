//! Tells which ports of loopback a program tries, and which have a listener. With these the user can be told that a
//! server is on the host's loopback, and not on the sandbox's.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::net::IpAddr;

use gabion_jail::network::RESOLVER;

use crate::caller::Caller;
use crate::connect::{MAX_ADDRESS_LENGTH, parse_address};

/// The state `TCP_LISTEN`, as `/proc/net/tcp` writes it.
const LISTENING: &str = "0A";

/// Returns the port of an audited `connect`, if the call is for loopback and not for the resolver.
pub(crate) fn loopback_port(mut caller: Caller, address: u64, length: u32) -> Option<u16> {
    let address = parse_address(&caller.bytes(address, length.min(MAX_ADDRESS_LENGTH) as usize).ok()?)?;
    if leads_to_loopback(address.ip()) && address != RESOLVER.into() { Some(address.port()) } else { None }
}

fn leads_to_loopback(address: IpAddr) -> bool {
    let address = address.to_canonical();
    address.is_loopback() || address.is_unspecified()
}

/// Returns the TCP ports on which something listens on loopback, in the caller's network namespace. It connects to none.
pub fn listening_ports() -> BTreeSet<u16> {
    let mut ports = BTreeSet::new();
    for table in ["/proc/net/tcp", "/proc/net/tcp6"] {
        let Ok(file) = File::open(table) else { continue };
        for line in BufReader::new(file).lines().map_while(Result::ok).skip(1) {
            // The kernel lists the listeners first. See `Documentation/networking/proc_net_tcp.rst` in its source.
            let fields: Vec<&str> = line.split_whitespace().collect();
            let [_, local, _, LISTENING, ..] = fields[..] else { break };
            if let Some((address, port)) = parse_local_address(local)
                && leads_to_loopback(address)
            {
                ports.insert(port);
            }
        }
    }
    ports
}

/// Parses `ADDRESS:PORT` in hexadecimal. The address is written as words of 32 bits, in the machine's byte order.
fn parse_local_address(field: &str) -> Option<(IpAddr, u16)> {
    let (address, port) = field.split_once(':')?;
    let mut bytes = Vec::new();
    for word in address.as_bytes().chunks(8) {
        bytes.extend(u32::from_str_radix(std::str::from_utf8(word).ok()?, 16).ok()?.to_ne_bytes());
    }
    let address = match <[u8; 4]>::try_from(bytes.as_slice()) {
        Ok(octets) => IpAddr::from(octets),
        Err(_) => IpAddr::from(<[u8; 16]>::try_from(bytes).ok()?),
    };
    Some((address, u16::from_str_radix(port, 16).ok()?))
}
