//! Handles the messages that reach the relay from the supervisor and from the tunnel.

use std::io;
use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::path::Path;

use gabion_base::{Context, Error, Result, tree};
use gabion_guest::protocol::{FromGuest, ToGuest, VERSION};
use gabion_jail::Walls;

use super::{Phase, Relay};
use crate::connections::Flow;
use crate::machine::RELAY_ID_BIT;
use crate::wire::{FromTunnel, ToTunnel};

impl Relay {
    pub(super) fn handle_supervisor_message(&mut self, message: ToGuest) -> Result<()> {
        match message {
            ToGuest::Begin { host_ports, .. } if self.config.resumes => {
                self.send_to_tunnel(&ToTunnel::Guest(ToGuest::HostPorts(host_ports)))
            }
            ToGuest::Pause => self.begin_pause(),
            ToGuest::Resume => self.resume(),
            ToGuest::Terminate => {
                self.resume()?;
                self.send_to_tunnel(&ToTunnel::Guest(message))
            }
            ToGuest::Save => {
                let saved = self.save();
                self.send_to_supervisor(&FromGuest::Saved(saved), Vec::new())
            }
            ToGuest::Verdict { id, refusal } if id & RELAY_ID_BIT != 0 => {
                self.machine.apply_verdict(id, refusal, &mut self.peers.wire).cannot("reach the guest")
            }
            ToGuest::OpenSockets { id, port } => {
                self.dial_count += 1;
                let connection_id = RELAY_ID_BIT | self.dial_count;
                self.pending_dials.insert(connection_id, id);
                self.send_to_tunnel(&ToTunnel::Dial(connection_id, port))
            }
            other => self.send_to_tunnel(&ToTunnel::Guest(other)),
        }
    }

    pub(super) fn handle_tunnel_message(&mut self, message: FromTunnel) -> Result<()> {
        let is_starting = matches!(self.phase, Phase::Starting(_));
        match message {
            FromTunnel::Guest(FromGuest::Ready { version: VERSION, .. }) | FromTunnel::Thawed
                if is_starting =>
            {
                self.announce_ready()
            }
            FromTunnel::Guest(message) => self.handle_guest_message(message),
            FromTunnel::Flow(id, flow) => {
                self.connections.handle_flow(id, flow).cannot("understand the guest")
            }
            FromTunnel::Dialled(connection_id, is_open) => {
                let Some(id) = self.pending_dials.remove(&connection_id) else { return Ok(()) };
                let sockets = if is_open { self.open_connection(connection_id)? } else { Vec::new() };
                self.send_to_supervisor(&FromGuest::Sockets { id, count: sockets.len() as u8 }, sockets)
            }
            FromTunnel::Frozen => self.handle_frozen(),
            FromTunnel::Booted | FromTunnel::Thawed | FromTunnel::Files(_) => Ok(()),
        }
    }

    fn handle_guest_message(&mut self, message: FromGuest) -> Result<()> {
        match message {
            FromGuest::Connect { id, .. } | FromGuest::Connected { id, .. } if id >= RELAY_ID_BIT => {
                Err(protocol_violation())
            }
            FromGuest::Connected { id, succeeded: true } => {
                let sockets = self.open_connection(id)?;
                self.send_to_supervisor(&FromGuest::Connected { id, succeeded: !sockets.is_empty() }, sockets)
            }
            FromGuest::Paused(_) if matches!(self.phase, Phase::Flushing(_)) => self.freeze(),
            FromGuest::Paused(_) => Ok(()),
            // Only the relay may send these to the supervisor.
            FromGuest::Ready { .. }
            | FromGuest::Saved(_)
            | FromGuest::Sockets { .. }
            | FromGuest::Allocate { .. } => Err(protocol_violation()),
            other => self.send_to_supervisor(&other, Vec::new()),
        }
    }

    /// Opens the relay's side of a connection, and returns the one socket for the supervisor. If that fails, it resets
    /// the connection and returns no socket.
    fn open_connection(&mut self, id: u64) -> Result<Vec<OwnedFd>> {
        if let Ok(socket) = self.connect_over_loopback(id) {
            return Ok(vec![socket.into()]);
        }
        self.send_to_tunnel(&ToTunnel::Flow(id, Flow::Reset))?;
        Ok(Vec::new())
    }

    fn connect_over_loopback(&mut self, id: u64) -> io::Result<TcpStream> {
        let supervisor_end = TcpStream::connect(self.loopback_listener.local_addr()?)?;
        let (relay_end, _) = self.loopback_listener.accept()?;
        self.connections.add(id, relay_end)?;
        Ok(supervisor_end)
    }

    /// Tells the supervisor that the guest is ready, and passes it the jail's descriptors.
    fn announce_ready(&mut self) -> Result<()> {
        let Some(Walls { enforced, resolver, overlays, .. }) = self.walls.take() else { return Ok(()) };
        let open_proc = || tree::open_root(Path::new("/proc")).cannot("open /proc");
        let (overlay_handles, overlays): (Vec<_>, _) = overlays.into_iter().unzip();
        self.phase = Phase::Running;
        // The third descriptor only fills the place of `/dev/shm`, since the census reports on shared memory.
        let descriptors = [resolver, open_proc()?, open_proc()?].into_iter().chain(overlay_handles).collect();
        self.send_to_supervisor(&FromGuest::Ready { version: VERSION, enforced, overlays }, descriptors)
    }
}

fn protocol_violation() -> Error {
    Error::new("the guest does not keep to the protocol")
}
