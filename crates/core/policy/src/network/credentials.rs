//! Decides which secrets and headers the gateway adds to the requests to a destination.

use super::NetworkPolicy;
use crate::binding::Binding;
use crate::narrowing::HeaderRule;
use crate::request::Destination;
use crate::rule::WEB_PORTS;

impl NetworkPolicy {
    /// Returns the secrets that may be sent to a destination. A child may send only those that every ancestor
    /// may.
    pub fn secrets_for(&self, to: &Destination) -> impl Iterator<Item = &Binding> {
        let host = to.host.with_canonical_loopback();
        let bound =
            self.secrets.iter().filter(move |binding| binding.host == host && binding.port == to.port);
        bound.filter(|binding| self.chain().skip(1).all(|ancestor| ancestor.secrets.contains(binding)))
    }

    /// Whether the gateway removes the sandbox's own credentials from requests to a destination. With those,
    /// the sandbox could send what it has read to someone else's account there.
    pub fn guards_credentials(&self, to: &Destination) -> bool {
        let is_web = WEB_PORTS.contains(&to.port) && !to.host.is_loopback();
        self.secrets_for(to).next().is_some()
            || self.headers_for(to).any(|rule| !rule.secrets.is_empty())
            || (is_web && self.secrets.iter().any(|binding| binding.host == to.host))
            || self.parent.as_ref().is_some_and(|parent| parent.guards_credentials(to))
    }

    /// Returns the headers that the gateway sets in requests to a destination.
    pub fn headers_for(&self, to: &Destination) -> impl Iterator<Item = &HeaderRule> {
        let host = to.host.with_canonical_loopback();
        self.headers.iter().filter(move |rule| {
            rule.destination.covers(&host) && rule.destination.port.unwrap_or(443) == to.port
        })
    }
}
