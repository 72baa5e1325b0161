//! The relay, which is PID 1 of the jail. It starts the other kernel, and stands in for the guest towards the supervisor.
//! Everything that comes to it over the wire is untrusted.

mod messages;
mod pause;

use std::collections::{HashMap, VecDeque};
use std::fs::File;
use std::io::{BufReader, Read};
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::{AsFd, OwnedFd};
use std::time::Instant;

use gabion_base::channel::{Channel, wait_for_any};
use gabion_base::{Context, Error, ErrorKind, Result};
use gabion_guest::protocol::{FromGuest, ToGuest};
use gabion_jail::{Kernel, Walls};
use rustix::event::PollFlags;
use rustix::process::{self, Resource, Rlimit};
use serde::{Deserialize, Serialize};

use crate::config::RelayConfig;
use crate::connections::Connections;
use crate::machine::{Machine, Peers, StartedMachine};
use crate::state::read_state;
use crate::wire::{MAX_QUEUED, ToTunnel, WakeInfo};
use crate::{gvisor, vm};

/// With this much queued for the wire, the relay also stops handling the messages that it has already read.
const MAX_WIRE_BACKLOG: usize = 8 * MAX_QUEUED;

/// The first frame of the relay's saved state.
#[derive(Default, Serialize, Deserialize)]
struct SavedRelay {
    /// The frames that were held for the frozen tunnel.
    #[serde(with = "serde_bytes")]
    held: Vec<u8>,
    /// How many connections the relay had dialled.
    dialled: u64,
}

/// The machine's state. Each `Instant` is the deadline of its phase.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Starting(Instant),
    Running,
    /// The guest is writing out what its kernel has cached.
    Flushing(Instant),
    /// The relay is waiting for the tunnel's `Frozen`.
    Freezing(Instant),
    /// The machine can be saved only if the tunnel froze in time.
    Paused {
        is_frozen: bool,
    },
}

/// A message from the supervisor that waits for its turn.
struct PendingMessage {
    message: ToGuest,
    not_before: Option<Instant>,
}

/// What the relay has once the kernel is starting.
struct Startup {
    config: RelayConfig,
    started: StartedMachine,
    saved: SavedRelay,
    loopback_listener: TcpListener,
}

/// The result of one poll.
struct Readiness {
    supervisor: bool,
    wire: bool,
    machine: Vec<PollFlags>,
    connection_ids: Vec<u64>,
}

struct Relay {
    config: RelayConfig,
    peers: Peers,
    machine: Box<dyn Machine>,
    /// The relay keeps these until the guest is ready, and then passes them to the supervisor.
    walls: Option<Walls>,
    phase: Phase,
    connections: Connections,
    /// Makes the pairs of sockets for connections, since the supervisor has to get TCP sockets.
    loopback_listener: TcpListener,
    dial_count: u64,
    /// Maps each connection that is being dialled to the id of the supervisor's request.
    pending_dials: HashMap<u64, u64>,
    pending_messages: VecDeque<PendingMessage>,
    /// How many `Frozen` messages are still to come.
    unanswered_freezes: u32,
    /// Whether the wire's backlog stopped the relay from handling all the messages that it has read.
    has_unhandled_input: bool,
}

/// Runs the relay until the supervisor has gone, and returns its exit status.
pub fn main(mut supervisor: Channel, walls: Walls) -> i32 {
    let _ = rustix::thread::set_name(c"gabion-relay");
    let (mut supervisor, outcome) = match start_machine(&mut supervisor, &walls) {
        Ok(startup) => run_relay(supervisor, walls, startup),
        Err(error) => (supervisor, Err(error)),
    };
    if let Err(error) = outcome {
        let _ = supervisor.send(&FromGuest::Broken(error));
    }
    // The relay stays until the channel closes, because the supervisor reads the limits' counters now.
    while let Ok(Some(_)) = supervisor.receive::<ToGuest>() {}
    0
}

/// Runs the relay's loop, and then drops everything but the channel to the supervisor.
fn run_relay(supervisor: Channel, walls: Walls, startup: Startup) -> (Channel, Result<()>) {
    let Startup { config, started, saved, loopback_listener } = startup;
    let mut relay = Relay {
        phase: Phase::Starting(Instant::now() + config.patience),
        config,
        peers: Peers { supervisor, wire: started.wire },
        machine: started.machine,
        walls: Some(walls),
        connections: Connections::default(),
        loopback_listener,
        dial_count: saved.dialled,
        pending_dials: HashMap::new(),
        pending_messages: VecDeque::new(),
        unanswered_freezes: 0,
        has_unhandled_input: false,
    };
    let outcome = relay.run(saved.held).map_err(|error| explain(error, &relay.config, relay.walls.is_some()));
    (relay.peers.supervisor, outcome)
}

/// Adapts the error for a kernel that has ended. It comes with advice for a kernel that never starts, which fits only a
/// first start.
fn explain(error: Error, config: &RelayConfig, is_starting: bool) -> Error {
    if !matches!(error.kind, ErrorKind::KernelEnded | ErrorKind::KernelLacksFile) {
        error
    } else if !is_starting {
        error.fix(format!("its changes are kept: gabion diff {}", config.name))
    } else if !config.resumes {
        error
    } else if error.kind == ErrorKind::KernelLacksFile {
        Error::new("a file that one of them had open is no longer in the project or a mount")
    } else {
        error.at("the saved memory is damaged, or does not fit this host")
    }
}

/// Receives the supervisor's first message, and starts the kernel that it describes.
fn start_machine(supervisor: &mut Channel, walls: &Walls) -> Result<Startup> {
    let Some(config) = supervisor.receive::<RelayConfig>().cannot("hear the supervisor")? else {
        return Err(Error::new("the supervisor has gone"));
    };
    let maximum = process::getrlimit(Resource::Nofile).maximum;
    let _ = process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    let mut next_descriptor = || supervisor.descriptor().cannot("hear the supervisor");
    let mut state_file = None;
    let mut saved = SavedRelay::default();
    if config.resumes {
        let mut reader = BufReader::new(File::from(next_descriptor()?));
        saved = read_state(&mut reader).cannot("read the saved memory")?;
        state_file = Some(reader);
    }
    let started = match walls.hosted_kernel {
        Kernel::Vm => {
            let sockets = [next_descriptor()?, next_descriptor()?, next_descriptor()?];
            let state = state_file.as_mut().map(|reader| reader as &mut dyn Read);
            vm::start(&config, walls.confinement, sockets, state)
                .map_err(|error| explain(error, &config, true))?
        }
        _ => gvisor::start(&config, walls.confinement)?,
    };
    let loopback_listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).cannot("listen on loopback")?;
    Ok(Startup { config, started, saved, loopback_listener })
}

impl Relay {
    /// Starts or thaws the guest, sends it the `held` frames, and relays until the supervisor has gone.
    fn run(&mut self, held: Vec<u8>) -> Result<()> {
        let wake_info = WakeInfo::now(&self.config.name, true).cannot("get random bytes")?;
        self.peers.wire.held = Some(held);
        let first = if self.config.resumes {
            ToTunnel::Thaw(wake_info)
        } else {
            ToTunnel::Start(self.config.setup, self.config.mounts.clone(), wake_info)
        };
        self.peers.wire.release(&first).cannot("reach the guest")?;
        loop {
            self.handle_supervisor_messages()?;
            self.enforce_deadline()?;
            if !self.turn()? {
                return Ok(());
            }
        }
    }

    /// Handles the supervisor's messages in order. One that must see the host's current files waits until the machine's
    /// caches have expired, and so do those behind it.
    fn handle_supervisor_messages(&mut self) -> Result<()> {
        while let Some(message) = self.peers.supervisor.take().cannot("understand the supervisor")? {
            let not_before = match message {
                ToGuest::Run(..) | ToGuest::Touch(_) => Some(self.machine.caches_expire_at()),
                _ => None,
            };
            self.pending_messages.push_back(PendingMessage { message, not_before });
        }
        let is_due =
            |pending: &mut PendingMessage| pending.not_before.is_none_or(|time| time <= Instant::now());
        while let Some(pending) = self.pending_messages.pop_front_if(is_due) {
            self.handle_supervisor_message(pending.message)?;
        }
        Ok(())
    }

    /// Ends the current phase if its deadline has passed.
    fn enforce_deadline(&mut self) -> Result<()> {
        match self.phase {
            Phase::Starting(deadline) if deadline <= Instant::now() => {
                Err(vm::timeout_error(self.config.patience))
            }
            Phase::Flushing(deadline) if deadline <= Instant::now() => self.freeze(),
            Phase::Freezing(deadline) if deadline <= Instant::now() => self.stop_machine(false),
            _ => Ok(()),
        }
    }

    /// Sends what is queued, waits once, and handles what is ready. Returns false when the supervisor has gone.
    fn turn(&mut self) -> Result<bool> {
        self.peers.wire.flush();
        let _ = self.peers.supervisor.flush();
        let ready = self.poll()?;
        if ready.supervisor && !self.peers.supervisor.fill().cannot("hear the supervisor")? {
            return Ok(false);
        }
        let is_wire_open = if ready.wire { self.peers.wire.fill() } else { true };
        self.machine.handle_ready(&ready.machine, &mut self.peers)?;
        self.handle_tunnel_messages()?;
        let wire = &mut self.peers.wire;
        self.connections
            .transfer(&ready.connection_ids, |id, flow| wire.queue(&ToTunnel::Flow(id, flow)))
            .cannot("reach the guest")?;
        if is_wire_open { Ok(true) } else { Err(self.machine.exit_error()) }
    }

    /// Waits for a source or a deadline. The wire is not read while either queue is full, nor the
    /// connections while the wire's is.
    fn poll(&self) -> Result<Readiness> {
        let Peers { supervisor, wire } = &self.peers;
        let is_paused = matches!(self.phase, Phase::Paused { .. });
        let wire_has_room = wire.backlog() < MAX_QUEUED;
        // The frames that are held for a freezing tunnel must not keep the relay from reading its `Frozen`.
        let accepts_input = supervisor.backlog() < MAX_QUEUED
            && (wire_has_room || (wire.held.is_some() && wire.backlog() < MAX_WIRE_BACKLOG));

        let mut sources = vec![Some((supervisor.as_fd(), supervisor.interest()))];
        sources.extend(wire.sources(accepts_input && !is_paused && !self.has_unhandled_input));
        let machine_start = sources.len();
        sources.extend(self.machine.sources());
        let connections_start = sources.len();
        if wire_has_room {
            sources.extend(self.connections.sources());
        }

        let phase_deadline = match self.phase {
            _ if self.has_unhandled_input && accepts_input => Some(Instant::now()),
            Phase::Starting(deadline) | Phase::Flushing(deadline) | Phase::Freezing(deadline) => {
                Some(deadline)
            }
            _ => None,
        };
        let next_message = self.pending_messages.front().and_then(|pending| pending.not_before);
        let deadline = [phase_deadline, next_message].into_iter().flatten().min();
        let timeout = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let ready = wait_for_any(&sources, timeout).cannot("wait")?;
        Ok(Readiness {
            supervisor: !ready[0].is_empty(),
            wire: !ready[1].is_empty(),
            machine: ready[machine_start..connections_start].to_vec(),
            connection_ids: self.connections.ready_ids(&ready[connections_start..]),
        })
    }

    fn handle_tunnel_messages(&mut self) -> Result<()> {
        loop {
            // A few short requests for files can ask for a great deal of data.
            self.has_unhandled_input = self.peers.wire.backlog() >= MAX_WIRE_BACKLOG;
            if self.has_unhandled_input {
                return Ok(());
            }
            let Some(message) = self.peers.wire.take().cannot("understand the guest")? else { return Ok(()) };
            if let Some(message) = self.machine.intercept(message, &mut self.peers)? {
                self.handle_tunnel_message(message)?;
            }
        }
    }

    fn send_to_supervisor(&mut self, message: &FromGuest, descriptors: Vec<OwnedFd>) -> Result<()> {
        self.peers.supervisor.queue(message, descriptors).cannot("reach the supervisor")
    }

    fn send_to_tunnel(&mut self, message: &ToTunnel) -> Result<()> {
        self.peers.wire.queue(message).cannot("reach the guest")
    }
}
