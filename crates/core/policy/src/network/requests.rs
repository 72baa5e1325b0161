//! Decides on the HTTP requests of a connection that has been allowed.

use super::NetworkPolicy;
use crate::host::Host;
use crate::request::{Destination, Request, RequestRefusal, RequestRule};

impl NetworkPolicy {
    /// Returns this policy's allow rules on requests to a destination.
    fn allow_rules_for(&self, to: &Destination) -> impl Iterator<Item = &RequestRule> {
        let host = to.host.with_canonical_loopback();
        self.allow_requests.iter().filter(move |rule| rule.destination.allows(&host, to.port))
    }

    /// Returns this policy's deny rules on requests to a destination. A denied address is denied under any
    /// name.
    fn deny_rules_for(&self, to: &Destination) -> impl Iterator<Item = &RequestRule> {
        let hosts = [Some(to.host.clone()), to.address.map(Host::from)];
        self.deny_requests.iter().filter(move |rule| {
            hosts
                .iter()
                .flatten()
                .any(|host| rule.destination.denies(&host.with_canonical_loopback(), to.port))
        })
    }

    /// Whether this policy or an ancestor's has any rule on requests to a destination.
    pub fn has_request_rules(&self, to: &Destination) -> bool {
        self.chain()
            .any(|policy| policy.allow_rules_for(to).chain(policy.deny_rules_for(to)).next().is_some())
    }

    /// Whether a push has to be read before it can be decided.
    pub fn has_push_rules(&self, to: &Destination) -> bool {
        self.chain()
            .flat_map(|policy| policy.allow_rules_for(to).chain(policy.deny_rules_for(to)))
            .any(RequestRule::is_for_push)
    }

    /// Whether the gateway has to read the requests on a connection, and so to intercept its TLS.
    pub fn reads_requests(&self, to: &Destination) -> bool {
        self.has_request_rules(to) || self.guards_credentials(to) || self.headers_for(to).next().is_some()
    }

    /// Decides on a request, over a connection that has already been allowed.
    pub fn decide_request(&self, to: &Destination, request: &Request) -> Result<(), RequestRefusal> {
        if let Some(rule) = self.deny_rules_for(to).find(|rule| rule.denies(request)) {
            return Err(RequestRefusal::Denied(Box::new(rule.clone())));
        }
        if let Some(parent) = &self.parent {
            parent
                .decide_request(to, request)
                .map_err(|refusal| RequestRefusal::ByParent(Box::new(refusal)))?;
        }
        let is_restricted = self.allow_rules_for(to).next().is_some();
        if self.allows_outright(&to.host, to.port)
            || (!is_restricted && self.secrets_for(to).next().is_some())
        {
            return Ok(());
        }
        let allowing: Vec<_> = self.allow_rules_for(to).filter(|rule| rule.allows(request)).collect();
        if allowing.is_empty() {
            return Err(RequestRefusal::NoRule);
        }
        for update in &request.updates {
            if !allowing.iter().any(|rule| rule.allows_update(update)) {
                let name = update.name.clone();
                return Err(if update.is_deletion {
                    RequestRefusal::Deletion(name)
                } else {
                    RequestRefusal::Ref(name)
                });
            }
        }
        Ok(())
    }

    /// Returns each allow rule on requests that restricts nothing, paired with the rule that allows its whole
    /// destination.
    pub fn needless_request_rules(&self) -> Vec<(String, String)> {
        let whole = |rule: &RequestRule| self.allow.iter().find(|whole| whole.overlaps(&rule.destination));
        self.allow_requests
            .iter()
            .filter_map(|rule| Some((rule.to_string(), whole(rule)?.to_string())))
            .collect()
    }
}
