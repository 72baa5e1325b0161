//! Each name that a sandbox asks for gets an address of its own, which stands for that name alone. So a
//! connection is judged by name, and no question ever has to leave the machine to be answered.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr};

use gabion_policy::HostName;

const MAX_NAMES: usize = 65_536;
/// Blocked names get addresses too, so that the refusal can name the port. They cannot use up the rest.
const MAX_BLOCKED_NAMES: usize = 4096;

pub struct Names {
    first: u32,
    names: Vec<HostName>,
    indexes: HashMap<HostName, usize>,
    blocked: usize,
}

impl Names {
    pub fn starting_at(first: Ipv4Addr) -> Self {
        Self { first: first.into(), names: Vec::new(), indexes: HashMap::new(), blocked: 0 }
    }

    pub fn address_of(&mut self, name: &HostName, allowed: bool) -> Option<Ipv4Addr> {
        if !self.indexes.contains_key(name) {
            if self.names.len() == MAX_NAMES || (!allowed && self.blocked == MAX_BLOCKED_NAMES) {
                return None;
            }
            self.blocked += usize::from(!allowed);
            self.indexes.insert(name.clone(), self.names.len());
            self.names.push(name.clone());
        }
        self.indexes.get(name).map(|index| (self.first + *index as u32).into())
    }

    pub fn all(&self) -> &[HostName] {
        &self.names
    }

    pub fn name_of(&self, address: IpAddr) -> Option<&HostName> {
        let IpAddr::V4(address) = address else { return None };
        self.names.get(u32::from(address).checked_sub(self.first)? as usize)
    }
}
