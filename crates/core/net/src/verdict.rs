//! Decides on a connection under a policy that may change: before it is made, and for as long as it is open.

use std::sync::Arc;
use std::time::Duration;

use gabion_policy::{Decision, Destination, Host, NetworkPolicy, Refusal};
use tokio::sync::watch;

use crate::dial::is_own_address;
use crate::notice::Notice;
use crate::state::GatewayState;
use crate::sync::lock;

/// How long a connection waits for the user's answer.
const ASK_TIMEOUT: Duration = Duration::from_secs(300);
/// How many connections may wait for an answer. Any more are refused at once.
const MAX_WAITING: usize = 256;

pub(crate) type PolicyChanges = watch::Receiver<Arc<NetworkPolicy>>;

/// Whether the destination is a port on the host's loopback that the user has given to the sandbox.
pub(crate) fn is_host_port(policy: &NetworkPolicy, host: &Host, port: u16) -> bool {
    host.is_loopback() && policy.all_host_ports().any(|host_port| host_port == port)
}

/// Decides by the host and the port alone. The addresses behind a name are decided when it is dialled.
fn decide(policy: &NetworkPolicy, host: &Host, port: u16) -> Decision<()> {
    if !is_host_port(policy, host, port) {
        policy.decide(host, port)?;
    }
    Ok(())
}

/// With `--ask`, the user is asked about a destination that no rule covers, but not about one that a rule forbids.
fn should_ask(policy: &NetworkPolicy, refusal: &Refusal) -> bool {
    policy.asks && *refusal == Refusal::NoRule
}

/// Returns why a connection is refused, or `None` if it is allowed or may wait for the user's answer.
pub(crate) fn immediate_refusal(policy: &NetworkPolicy, host: &Host, port: u16) -> Option<Refusal> {
    decide(policy, host, port).err().filter(|refusal| !should_ask(policy, refusal))
}

fn needs_answer(policy: &NetworkPolicy, host: &Host, port: u16) -> bool {
    decide(policy, host, port).is_err_and(|refusal| should_ask(policy, &refusal))
}

/// Returns the policy that allows a connection. With `--ask`, that may be one that the user has yet to make.
pub(crate) async fn wait_for_decision(
    state: &GatewayState,
    host: &Host,
    port: u16,
) -> Decision<Arc<NetworkPolicy>> {
    if needs_answer(&state.policy(), host, port) && lock(&state.waiting).len() < MAX_WAITING {
        ask_user(state, host, port).await;
    }
    let policy = state.policy();
    decide(&policy, host, port)?;
    Ok(policy)
}

/// Lists the destination as waiting, until a new policy settles it or the time is up.
async fn ask_user(state: &GatewayState, host: &Host, port: u16) {
    let destination = (host.clone(), port);
    let is_first_to_wait = !lock(&state.waiting).contains(&destination);
    lock(&state.waiting).push(destination.clone());
    if is_first_to_wait {
        state.notify(Notice::Asked(host.clone(), port));
    }

    let is_settled = |policy: &Arc<NetworkPolicy>| !needs_answer(policy, host, port);
    let _ = tokio::time::timeout(ASK_TIMEOUT, state.policy.subscribe().wait_for(is_settled)).await;

    let mut waiting = lock(&state.waiting);
    if let Some(index) = waiting.iter().rposition(|other| *other == destination) {
        waiting.remove(index);
    }
}

/// Waits until a new policy forbids an open connection, and returns the reason.
///
/// If a new policy still allows the destination, `objection` is asked whether it forbids what goes over the connection.
pub(crate) async fn wait_for_revocation(
    mut changes: PolicyChanges,
    destination: &Destination,
    objection: impl Fn(&NetworkPolicy) -> Option<String>,
) -> String {
    let Destination { host, port, address } = destination;
    while changes.changed().await.is_ok() {
        let policy = changes.borrow_and_update().clone();
        let decision = match *address {
            Some(_) if is_host_port(&policy, host, *port) => policy.decide_host_port(*port),
            Some(address) => policy.decide_address(host, *port, address, is_own_address(address)),
            None => decide(&policy, host, *port),
        };
        if let Err(refusal) = decision {
            return refusal.to_string();
        }
        if let Some(reason) = objection(&policy) {
            return reason;
        }
    }
    std::future::pending().await
}
