//! The supervisor's clients: the process that started it, and those that connect to the socket in the sandbox's directory.
//!
//! This module keeps the connections. What clients ask for is answered in `requests`.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixListener;

use gabion_base::channel::Channel;
use gabion_base::{Context, Result};
use gabion_guest::protocol::Control;
use gabion_store::Sandbox;

use super::sessions::JobId;
use crate::messages::MAX_FRAME;
use crate::messages::{LimitShare, SupervisorReply, SupervisorRequest};

/// Clients are numbered from 1, in the order of their arrival.
pub(super) type ClientId = u32;

/// The process that forked the supervisor is its first client.
pub(super) const STARTER: ClientId = 1;

pub(super) struct Client {
    pub channel: Channel,
    pub role: Role,
    /// Whether the client has asked for sockets that have not come yet.
    awaits_sockets: bool,
}

/// Where a client is in its exchange with the supervisor.
pub(super) enum Role {
    /// The client has connected, and its first message will be its protocol's version.
    AwaitingVersion,
    /// The client's next message will be its request.
    AwaitingRequest,
    /// The client started a lasting sandbox, and waits for it to be up.
    Starter,
    /// The client gets this job's output, and sends its input.
    Attached(JobId),
    /// The client's request has to wait until no other client holds the sandbox.
    Deferred(Box<SupervisorRequest>),
    /// The client's request waits for a sync.
    Syncing(Box<SupervisorRequest>),
    /// The client waits for the sandbox to be paused.
    Pausing {
        /// Whether the client will then hold the sandbox. Otherwise the pause lasts until `gabion resume`.
        will_hold: bool,
    },
    /// The client has more input for this job, which must first take what it has been sent so far.
    SendingInput(JobId, Control),
    /// The sandbox stays paused for as long as the client is connected.
    Holding,
    /// The client is the supervisor of a child, which has this share of the limits.
    Child(LimitShare),
    /// The client waits for the sandbox's memory to be saved.
    Saving,
    /// The client waits for the supervisor to end.
    Stopping,
    /// The client has had its last message, and goes when that has been sent.
    Dismissed,
}

#[derive(Default)]
pub(super) struct Clients {
    listener: Option<UnixListener>,
    by_id: BTreeMap<ClientId, Client>,
    last_id: ClientId,
    /// Whether messages are only queued, to be sent when the supervisor has let go of the sandbox.
    is_withholding: bool,
}

impl Clients {
    /// Opens the socket in the sandbox's directory.
    pub fn listen(&mut self, sandbox: &Sandbox) -> Result<()> {
        let path = sandbox.socket_path();
        let _ = std::fs::remove_file(&path);
        let listener = UnixListener::bind(&path).cannot_on("listen in", sandbox.path())?;
        listener.set_nonblocking(true).cannot_on("listen in", sandbox.path())?;
        self.listener = Some(listener);
        Ok(())
    }

    pub fn stop_listening(&mut self, sandbox: &Sandbox) {
        if self.listener.is_some() {
            self.listener = None;
            let _ = std::fs::remove_file(sandbox.socket_path());
        }
    }

    pub fn listener(&self) -> Option<BorrowedFd<'_>> {
        self.listener.as_ref().map(AsFd::as_fd)
    }

    /// Accepts one connection, and keeps it if it comes from the supervisor's own user.
    pub fn accept(&mut self) -> Option<ClientId> {
        let (stream, _) = self.listener.as_ref()?.accept().ok()?;
        let peer = rustix::net::sockopt::socket_peercred(&stream).ok()?;
        if peer.uid != rustix::process::geteuid() {
            return None;
        }
        Some(self.add(Channel::new(stream, MAX_FRAME), Role::AwaitingVersion))
    }

    pub fn add(&mut self, channel: Channel, role: Role) -> ClientId {
        self.last_id = self.last_id.wrapping_add(1);
        self.by_id.insert(self.last_id, Client { channel, role, awaits_sockets: false });
        self.last_id
    }

    pub fn remove(&mut self, id: ClientId) -> Option<Client> {
        self.by_id.remove(&id)
    }

    pub fn remove_all(&mut self) -> impl Iterator<Item = Client> + use<> {
        std::mem::take(&mut self.by_id).into_values()
    }

    pub fn count(&self) -> usize {
        self.by_id.len()
    }

    pub fn get(&self, id: ClientId) -> Option<&Client> {
        self.by_id.get(&id)
    }

    pub fn get_mut(&mut self, id: ClientId) -> Option<&mut Client> {
        self.by_id.get_mut(&id)
    }

    pub fn channels(&self) -> impl Iterator<Item = (ClientId, &Channel)> {
        self.by_id.iter().map(|(id, client)| (*id, &client.channel))
    }

    pub fn roles(&self) -> impl Iterator<Item = &Role> {
        self.by_id.values().map(|client| &client.role)
    }

    /// Returns the clients whose role `matches`, oldest first.
    pub fn with_role(&self, matches: impl Fn(&Role) -> bool) -> Vec<ClientId> {
        self.by_id.iter().filter(|(_, client)| matches(&client.role)).map(|(id, _)| *id).collect()
    }

    pub fn set_role(&mut self, id: ClientId, role: Role) {
        if let Some(client) = self.by_id.get_mut(&id) {
            client.role = role;
        }
    }

    /// Returns a client's role, with the request that waits in it. The client is left as if it had just asked.
    pub fn take_role(&mut self, id: ClientId) -> Option<Role> {
        let client = self.by_id.get_mut(&id)?;
        Some(std::mem::replace(&mut client.role, Role::AwaitingRequest))
    }

    /// Whether some client holds the sandbox paused, or waits for it to be paused.
    pub fn any_holding(&self) -> bool {
        self.roles().any(|role| matches!(role, Role::Holding | Role::Pausing { .. }))
    }

    pub fn any_saving(&self) -> bool {
        self.roles().any(|role| matches!(role, Role::Saving))
    }

    pub fn any_syncing(&self) -> bool {
        self.roles().any(|role| matches!(role, Role::Syncing(_)))
    }

    /// Sends a message without waiting. Errors are ignored, since a client that has gone shows as the end of its channel.
    pub fn send(&mut self, id: ClientId, news: &SupervisorReply) {
        let Some(Client { channel, .. }) = self.by_id.get_mut(&id) else { return };
        let _ = if self.is_withholding { channel.queue(news, Vec::new()) } else { channel.post(news) };
    }

    /// Sends a message to each client that is attached to a job.
    pub fn send_to_attached(&mut self, news: &SupervisorReply) {
        for id in self.with_role(|role| matches!(role, Role::Attached(_))) {
            self.send(id, news);
        }
    }

    pub fn expect_sockets(&mut self, id: ClientId) {
        if let Some(client) = self.by_id.get_mut(&id) {
            client.awaits_sockets = true;
        }
    }

    /// Sends a client the sockets that it has asked for. The guest names the client, so any other gets nothing.
    pub fn send_sockets(&mut self, id: ClientId, sockets: Vec<OwnedFd>) {
        if let Some(client) = self.by_id.get_mut(&id)
            && client.awaits_sockets
        {
            client.awaits_sockets = false;
            let _ = client.channel.post_with(&SupervisorReply::Sockets(sockets.len()), sockets);
        }
    }

    /// Sends a client its last message.
    pub fn dismiss(&mut self, id: ClientId, news: &SupervisorReply) {
        self.send(id, news);
        self.set_role(id, Role::Dismissed);
    }

    /// From now on messages are only queued. A client that hears of its command's end may want the sandbox at once.
    pub fn withhold_messages(&mut self) {
        self.is_withholding = true;
    }
}
