//! Builds the `nat` table that redirects the workload's TCP connections, in the binary form that iptables uses. The
//! kernel's `include/uapi/linux/netfilter_ipv4/ip_tables.h` defines the structures.

use std::net::Ipv4Addr;

use gabion_jail::network::OWN_ADDRESS;

/// The destinations that a rule matches.
#[derive(Clone, Copy)]
struct Subnet {
    address: Ipv4Addr,
    mask: Ipv4Addr,
}

const ANYWHERE: Subnet = Subnet { address: Ipv4Addr::UNSPECIFIED, mask: Ipv4Addr::UNSPECIFIED };
const LOOPBACK: Subnet = Subnet { address: Ipv4Addr::new(127, 0, 0, 0), mask: Ipv4Addr::new(255, 0, 0, 0) };
const SANDBOX: Subnet = Subnet { address: OWN_ADDRESS, mask: Ipv4Addr::BROADCAST };

/// Returns a `struct ipt_entry` for packets to a subnet, followed by its target and the target's data.
fn rule(destination: Subnet, protocol: u16, target: &str, data: &[u8]) -> Vec<u8> {
    const PROTOCOL_OFFSET: usize = 80;
    const ENTRY_SIZE: u16 = 112;
    const TARGET_HEADER_SIZE: u16 = 32;
    let target_size = TARGET_HEADER_SIZE + data.len().next_multiple_of(8) as u16;
    let rule_size = ENTRY_SIZE + target_size;
    let mut rule = [[0; 4], destination.address.octets(), [0; 4], destination.mask.octets()].concat();
    rule.resize(PROTOCOL_OFFSET, 0);
    rule.extend([protocol, 0, 0, 0, ENTRY_SIZE, rule_size].map(u16::to_ne_bytes).concat());
    rule.resize(ENTRY_SIZE.into(), 0);
    rule.extend(target_size.to_ne_bytes());
    rule.extend(target.as_bytes());
    rule.resize((ENTRY_SIZE + TARGET_HEADER_SIZE).into(), 0);
    rule.extend(data);
    rule.resize(rule_size.into(), 0);
    rule
}

/// Returns a `struct ipt_replace` that redirects outgoing TCP to a local port, unless it goes to loopback or to the
/// sandbox's own address.
pub(super) fn redirect_table(port: u16) -> Vec<u8> {
    const ACCEPT: i32 = -2;
    const RANGE_HAS_PORTS: u32 = 2;
    /// The table has every hook but `FORWARD`.
    const VALID_HOOKS: u32 = 0b11011;
    const NAME_SIZE: usize = 32;
    let accept = |destination| rule(destination, 0, "", &ACCEPT.to_ne_bytes());
    // The redirect has one range, with no addresses, whose lowest and highest port are the same.
    let mut range = [1, RANGE_HAS_PORTS, 0, 0].map(u32::to_ne_bytes).concat();
    range.extend([port.to_be_bytes(); 2].concat());
    let rules = [
        // These are the chains `PREROUTING` and `INPUT`.
        accept(ANYWHERE),
        accept(ANYWHERE),
        // These four are `OUTPUT`.
        accept(LOOPBACK),
        accept(SANDBOX),
        rule(ANYWHERE, libc::IPPROTO_TCP as u16, "REDIRECT", &range),
        accept(ANYWHERE),
        // These are `POSTROUTING` and the end of the table.
        accept(ANYWHERE),
        rule(ANYWHERE, 0, "ERROR", &[&b"ERROR"[..], &[0; 25]].concat()),
    ];
    let offset_of_rule = |index: usize| rules[..index].iter().map(Vec::len).sum::<usize>() as u32;
    let summary = [VALID_HOOKS, rules.len() as u32, offset_of_rule(rules.len())];
    let chain_starts = [0, 1, 0, 2, 6].map(offset_of_rule);
    let chain_policies = [0, 1, 0, 5, 6].map(offset_of_rule);
    let no_counters = [0; 3];
    let header = [summary.as_slice(), &chain_starts, &chain_policies, &no_counters].concat();

    let mut table = b"nat".to_vec();
    table.resize(NAME_SIZE, 0);
    table.extend(header.into_iter().flat_map(u32::to_ne_bytes));
    table.extend(rules.concat());
    table
}
