//! What a supervisor does for `gabion serve`: deadlines, changes to the server's settings, and sockets for ports.

use gabion_audit::Event;
use gabion_base::{Result, Time};
use gabion_guest::protocol::{Inbound, ToGuest};
use gabion_policy::NetworkPolicy;
use gabion_store::{AtDeadline, Service};

use super::clients::{ClientId, Role};
use super::pause::PauseState;
use super::state::{Storage, Supervisor};
use crate::limits::Resource;
use crate::messages::SupervisorReply;

/// This bit marks the id of a request for sockets as a client's, and not the gateway's.
const FOR_CLIENT: u64 = 1 << 63;

/// Returns the client that the request for sockets with this id was made for, or `None` if it was the gateway's.
pub(super) fn client_of_socket_request(id: u64) -> Option<ClientId> {
    if id & FOR_CLIENT == 0 { None } else { Some(id as ClientId) }
}

impl Storage<'_> {
    /// Returns the server's settings for the sandbox, if it is one of `gabion serve`.
    pub fn service(&self) -> Option<&Service> {
        self.record.launch.service.as_ref()
    }

    pub fn action_at_deadline(&self) -> AtDeadline {
        self.service().map_or(AtDeadline::Nothing, |service| service.at_deadline)
    }
}

impl Supervisor<'_> {
    /// Pauses a sandbox whose time is up, if its settings say so. Otherwise, or if that fails, the sandbox is stopped.
    pub fn handle_deadline(&mut self) {
        if self.storage.action_at_deadline() != AtDeadline::Pause {
            self.stop_at_limit(Resource::Timeout);
            return;
        }
        if self.pause_at_deadline().is_err() {
            self.stop_at_limit(Resource::Timeout);
        }
    }

    /// Takes the next step of the pause. The deadline stays until the processes are paused.
    fn pause_at_deadline(&mut self) -> Result<()> {
        match self.pause.state {
            PauseState::Running => {
                self.record_paused(true)?;
                self.request_pause();
            }
            PauseState::Requested(_) => {}
            PauseState::Paused => {
                self.record_paused(true)?;
                self.resources.limits.timeout = None;
            }
        }
        Ok(())
    }

    /// Gives the sandbox the deadline and the network rules of `service`, and returns the answer for the client.
    pub fn update_service(&mut self, service: Service) -> Result<SupervisorReply> {
        let mut policy = NetworkPolicy::clone(&self.network.gateway.policy());
        crate::presets::add_client_rules(&mut policy, self.storage.store, &service)?;
        if !self.network.can_enforce(&policy) {
            return Ok(SupervisorReply::NeedsAuthority);
        }

        let mut record = self.storage.record.clone();
        record.deadline = service.running_deadline();
        record.launch.service = Some(service);
        self.storage.sandbox.save_durably(&record)?;
        let now = Time::now();
        self.resources.limits.timeout =
            record.deadline.map(|deadline| self.start_time.elapsed() + deadline.since(now));
        self.storage.record = record;

        let before = self.policy_event(&self.network.gateway.policy());
        let after = self.policy_event(&policy);
        if serde_json::to_string(&before).ok() != serde_json::to_string(&after).ok() {
            self.log.record(after);
        }
        self.network.gateway.set_policy(policy);
        Ok(SupervisorReply::Done)
    }

    /// Asks the guest for sockets with which a client can reach a port inside. They are the client's only answer.
    pub fn request_sockets(&mut self, client: ClientId, port: Inbound) {
        self.log.record(Event::Connect {
            pid: None,
            host: "localhost".to_owned(),
            port: port.port,
            allowed: true,
            inbound: true,
            address: None,
            reason: None,
        });
        self.clients.set_role(client, Role::Dismissed);
        self.clients.expect_sockets(client);
        self.guest.send(&ToGuest::OpenSockets { id: FOR_CLIENT | u64::from(client), port });
    }
}
