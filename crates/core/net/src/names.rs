//! The made-up addresses that stand for host names inside the sandbox.
//!
//! Each name that a sandbox looks up gets an address that stands for that name alone. So a connection is decided by
//! name, and no DNS question ever has to leave the machine to be answered.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr};

use gabion_policy::HostName;

const MAX_NAMES: usize = 65_536;
/// Blocked names get addresses too, so that the refusal can name the port. This keeps them from using up the range.
const MAX_BLOCKED_NAMES: usize = 4096;

/// The names that have addresses. A name's address is the first address plus the name's index.
pub struct NameTable {
    first_address: u32,
    names: Vec<HostName>,
    indexes: HashMap<HostName, usize>,
    blocked_count: usize,
}

impl NameTable {
    pub fn starting_at(first_address: Ipv4Addr) -> Self {
        Self {
            first_address: first_address.into(),
            names: Vec::new(),
            indexes: HashMap::new(),
            blocked_count: 0,
        }
    }

    /// Returns the name's address, and gives it one if it has none yet. Returns `None` if the table is full.
    pub fn assign_address(&mut self, name: &HostName, allowed: bool) -> Option<Ipv4Addr> {
        if let Some(index) = self.indexes.get(name) {
            return Some(self.address_at(*index));
        }
        if self.names.len() == MAX_NAMES || (!allowed && self.blocked_count == MAX_BLOCKED_NAMES) {
            return None;
        }
        if !allowed {
            self.blocked_count += 1;
        }
        let index = self.names.len();
        self.indexes.insert(name.clone(), index);
        self.names.push(name.clone());
        Some(self.address_at(index))
    }

    fn address_at(&self, index: usize) -> Ipv4Addr {
        (self.first_address + index as u32).into()
    }

    /// Returns the names in the order of their addresses.
    pub fn all(&self) -> &[HostName] {
        &self.names
    }

    /// Returns the name that the address stands for, if it stands for one.
    pub fn name_of(&self, address: IpAddr) -> Option<&HostName> {
        let IpAddr::V4(address) = address else { return None };
        let index = u32::from(address).checked_sub(self.first_address)?;
        self.names.get(index as usize)
    }
}
