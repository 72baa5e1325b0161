//! Decides on a connection under a policy that may change: before it is made, and for as long as it is open.

use std::sync::Arc;
use std::time::Duration;

use gabion_policy::{Decision, Destination, Host, NetworkPolicy, Refusal};
use tokio::sync::watch;

use crate::dial::is_own;
use crate::gateway::{Notice, Shared, lock};

/// How long a connection waits for the user's answer.
const PATIENCE: Duration = Duration::from_secs(300);
const MOST_WAITING: usize = 256;

pub(crate) type Changes = watch::Receiver<Arc<NetworkPolicy>>;

pub(crate) fn is_host_port(policy: &NetworkPolicy, host: &Host, port: u16) -> bool {
    host.is_loopback() && policy.all_host_ports().any(|known| known == port)
}

pub(crate) fn decide(policy: &NetworkPolicy, host: &Host, port: u16) -> Decision<()> {
    if is_host_port(policy, host, port) { Ok(()) } else { policy.decide(host, port).map(drop) }
}

pub(crate) fn is_worth_asking(policy: &NetworkPolicy, refusal: &Refusal) -> bool {
    policy.asks && *refusal == Refusal::NoRule
}

/// Returns the policy that allows it. With `--ask` that may be one that the user has yet to make.
pub(crate) async fn until_decided(shared: &Shared, host: &Host, port: u16) -> Decision<Arc<NetworkPolicy>> {
    let is_open = |policy: &NetworkPolicy| {
        decide(policy, host, port).is_err_and(|refusal| is_worth_asking(policy, &refusal))
    };
    let destination = (host.clone(), port);
    if is_open(&shared.policy()) && lock(&shared.waiting).len() < MOST_WAITING {
        let is_new = !lock(&shared.waiting).contains(&destination);
        lock(&shared.waiting).push(destination.clone());
        if is_new {
            (shared.notify)(Notice::Asked(host.clone(), port));
        }
        let _ = tokio::time::timeout(PATIENCE, shared.policy.subscribe().wait_for(|policy| !is_open(policy)))
            .await;
        let mut waiting = lock(&shared.waiting);
        waiting.iter().rposition(|known| *known == destination).map(|place| waiting.remove(place));
    }
    let policy = shared.policy();
    decide(&policy, host, port).map(|()| policy)
}

/// Returns, with the reason, when a new policy forbids the connection.
pub(crate) async fn revocation(
    mut changes: Changes,
    to: &Destination,
    objection: impl Fn(&NetworkPolicy) -> Option<String>,
) -> String {
    while changes.changed().await.is_ok() {
        let policy = changes.borrow_and_update().clone();
        let decision = match to.address {
            Some(_) if is_host_port(&policy, &to.host, to.port) => policy.decide_host_port(to.port),
            Some(address) => policy.decide_address(&to.host, to.port, address, is_own(address)),
            None => decide(&policy, &to.host, to.port),
        };
        if let Some(reason) = decision.err().map(|refusal| refusal.to_string()).or_else(|| objection(&policy))
        {
            return reason;
        }
    }
    std::future::pending().await
}
