//! The made-up addresses that stand for host names inside the sandbox.
//!
//! Each name that a sandbox looks up gets an address that stands for that name alone. So a connection is decided by
//! name, and no DNS question ever has to leave the machine to be answered.
//!
//! The addresses come from a range that counts as public. They are real addresses too, so one that a rule of the user's
//! is about stands for no name. When that leaves none, names get addresses from a spare range.

use std::collections::{BTreeMap, HashMap};
use std::net::{IpAddr, Ipv4Addr};
use std::ops::RangeInclusive;

use gabion_policy::{HostName, NetworkPolicy};

const MAX_NAMES: usize = 65_536;
/// Blocked names get addresses too, so that the refusal can name the port. This keeps them from using up the range.
const MAX_BLOCKED_NAMES: usize = 4096;

/// The names that have addresses.
pub struct NameTable {
    public_range: RangeInclusive<u32>,
    /// The lowest address of the public range that may be free.
    next_public: u32,
    first_spare: u32,
    /// The same for the spare range, which has room for every name.
    next_spare: u32,
    /// Every address that has been given out. A name has several if a new rule has taken an earlier one away.
    names: BTreeMap<Ipv4Addr, HostName>,
    latest_addresses: HashMap<HostName, Ipv4Addr>,
    blocked_count: usize,
}

impl NameTable {
    /// Makes a table for a public range, given with the length of its prefix, and a spare one that starts at `first_spare`.
    pub fn new((network, prefix_length): (Ipv4Addr, u8), first_spare: Ipv4Addr) -> Self {
        let network = u32::from(network);
        Self {
            public_range: network..=network | (u32::MAX >> prefix_length),
            next_public: network + 1,
            first_spare: first_spare.into(),
            next_spare: first_spare.into(),
            names: BTreeMap::new(),
            latest_addresses: HashMap::new(),
            blocked_count: 0,
        }
    }

    /// Returns the name's address, and gives it one if it has none yet. Returns `None` if the table is full.
    pub fn assign_address(
        &mut self,
        name: &HostName,
        allowed: bool,
        policy: &NetworkPolicy,
    ) -> Option<Ipv4Addr> {
        if let Some(&address) = self.latest_addresses.get(name)
            && !self.is_taken_by_rule(address, policy)
        {
            return Some(address);
        }
        if self.names.len() >= MAX_NAMES || (!allowed && self.blocked_count == MAX_BLOCKED_NAMES) {
            return None;
        }
        if !allowed {
            self.blocked_count += 1;
        }
        let address = self.find_free_address(policy);
        self.insert(address, name.clone());
        Some(address)
    }

    fn find_free_address(&mut self, policy: &NetworkPolicy) -> Ipv4Addr {
        while self.public_range.contains(&self.next_public) {
            let address = Ipv4Addr::from(self.next_public);
            if let Some(last) = policy.end_of_range_about(address) {
                self.next_public = u32::from(last).saturating_add(1);
            } else if self.names.contains_key(&address) {
                self.next_public += 1;
            } else {
                return address;
            }
        }
        while self.names.contains_key(&self.next_spare.into()) {
            self.next_spare += 1;
        }
        self.next_spare.into()
    }

    fn is_taken_by_rule(&self, address: Ipv4Addr, policy: &NetworkPolicy) -> bool {
        self.public_range.contains(&address.into()) && policy.end_of_range_about(address).is_some()
    }

    fn insert(&mut self, address: Ipv4Addr, name: HostName) {
        self.latest_addresses.insert(name.clone(), address);
        self.names.insert(address, name);
    }

    /// Returns the names and their addresses, in the same order.
    pub fn save(&self) -> (Vec<String>, Vec<Ipv4Addr>) {
        self.names.iter().map(|(address, name)| (name.to_string(), *address)).unzip()
    }

    /// Takes over what [`Self::save`] returned. Names that were saved without addresses had those of the spare range, in order.
    pub fn restore(&mut self, names: &[String], addresses: &[Ipv4Addr]) {
        for (index, name) in names.iter().take(MAX_NAMES).enumerate() {
            let address = addresses.get(index).copied().unwrap_or((self.first_spare + index as u32).into());
            if let Ok(name) = HostName::parse(name) {
                self.insert(address, name);
            }
        }
    }

    /// Returns the name that the address stands for, if it stands for one.
    pub fn name_of(&self, address: IpAddr, policy: &NetworkPolicy) -> Option<&HostName> {
        let IpAddr::V4(address) = address else { return None };
        if self.is_taken_by_rule(address, policy) { None } else { self.names.get(&address) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use gabion_policy::NetworkRule;

    fn table() -> NameTable {
        NameTable::new((Ipv4Addr::new(28, 18, 0, 0), 15), Ipv4Addr::new(198, 18, 0, 2))
    }

    fn policy(rule: &str, allows: bool) -> NetworkPolicy {
        let mut policy = NetworkPolicy::default();
        policy.add(NetworkRule::parse(rule).unwrap(), allows);
        policy
    }

    fn assign(table: &mut NameTable, name: &str, policy: &NetworkPolicy) -> String {
        table.assign_address(&HostName::parse(name).unwrap(), true, policy).unwrap().to_string()
    }

    fn name_of(table: &NameTable, address: &str, policy: &NetworkPolicy) -> Option<String> {
        table.name_of(address.parse().unwrap(), policy).map(ToString::to_string)
    }

    #[test]
    fn an_address_that_a_rule_is_about_stands_for_no_name() {
        for (rule, expected) in [
            ("a.test", "28.18.0.1"),
            ("0.0.0.0/0", "28.18.0.1"),
            ("28.18.0.1:22", "28.18.0.2"),
            ("28.18.0.0/24", "28.18.1.0"),
            ("28.0.0.0/8", "198.18.0.2"),
        ] {
            for allows in [true, false] {
                let (mut table, policy) = (table(), policy(rule, allows));
                assert_eq!(assign(&mut table, "a.test", &policy), expected, "{rule}");
                assert_eq!(name_of(&table, expected, &policy).as_deref(), Some("a.test"));
            }
        }
    }

    #[test]
    fn a_later_rule_takes_an_address_from_its_name() {
        let (mut table, later) = (table(), policy("28.18.0.1", false));
        assert_eq!(assign(&mut table, "a.test", &NetworkPolicy::default()), "28.18.0.1");
        assert_eq!(name_of(&table, "28.18.0.1", &later), None);
        assert_eq!(assign(&mut table, "a.test", &later), "28.18.0.2");
    }

    #[test]
    fn restored_names_keep_their_addresses() {
        let policy = NetworkPolicy::default();
        let mut first = table();
        first.restore(&["a.test".to_owned(), "b.test".to_owned()], &[]);
        assert_eq!(assign(&mut first, "c.test", &policy), "28.18.0.1");

        let (names, addresses) = first.save();
        let mut second = table();
        second.restore(&names, &addresses);
        assert_eq!(name_of(&second, "198.18.0.3", &policy).as_deref(), Some("b.test"));
        assert_eq!(name_of(&second, "28.18.0.1", &policy).as_deref(), Some("c.test"));
        assert_eq!(assign(&mut second, "d.test", &policy), "28.18.0.2");
    }
}
