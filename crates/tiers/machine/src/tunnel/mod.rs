//! The tunnel, which is the wire's end on the other kernel. It stands in for the supervisor towards the guest.

mod census;

use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6, TcpStream, UdpSocket};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use gabion_base::Error;
use gabion_base::channel::{Channel, PollSource, wait_for_any};
use gabion_guest::protocol::{FIRST_JOB, FromGuest, Inbound, ToGuest};
use gabion_jail::network::OWN_ADDRESS;
use rustix::event::PollFlags;

use crate::connections::Connections;
use crate::wire::{FromTunnel, MAX_QUEUED, ToTunnel, WakeInfo, Wire, canonical};
use census::CensusTaker;
pub use census::Overruns;

/// This can be short, because on loopback only a server whose backlog is full takes any time.
const DIAL_TIMEOUT: Duration = Duration::from_millis(300);
/// How long the report of a command's exit waits for the verdicts on its last connections.
const VERDICT_TIMEOUT: Duration = Duration::from_secs(2);

/// The part of the tunnel that differs between gVisor and a microVM.
pub trait Platform {
    /// Returns the descriptors that the tunnel polls for the platform.
    fn sources(&self) -> Vec<PollSource<'_>>;
    fn handle_ready(&mut self, ready: &[PollFlags], wire: &mut Wire) -> io::Result<()>;
    /// Sees each message from the relay first, and may consume it. Returns what is left for the tunnel.
    fn intercept(
        &mut self,
        message: ToTunnel,
        wire: &mut Wire,
        connections: &mut Connections,
    ) -> io::Result<Option<ToTunnel>>;
    /// Returns whether a connection that the workload takes for open has yet to be judged.
    fn awaits_verdict(&self) -> bool;
    fn overruns(&self) -> Overruns;
    /// Prepares for the machine to be paused.
    fn freeze(&mut self) -> io::Result<()>;
    /// Brings the kernel up to date at the start, and after each pause.
    fn wake(&mut self, info: &WakeInfo) -> io::Result<()>;
}

/// The guest's report of a command's exit, which waits for verdicts until its deadline.
struct PendingExit {
    message: FromGuest,
    deadline: Instant,
}

/// The result of one poll.
struct Readiness {
    wire: bool,
    guest: bool,
    any_resolver: bool,
    platform: Vec<PollFlags>,
    connection_ids: Vec<u64>,
}

pub struct Tunnel<P> {
    platform: P,
    wire: Wire,
    guest: Channel,
    connections: Connections,
    /// The sockets that take DNS queries. Once the guest is ready, its own is the first.
    resolvers: Vec<UdpSocket>,
    census: CensusTaker,
    /// The ids of the guest's connections that wait for a verdict.
    awaiting_verdict: BTreeSet<u64>,
    /// While this is set, the tunnel takes no more messages from the guest.
    pending_exit: Option<PendingExit>,
}

impl<P: Platform> Tunnel<P> {
    /// Runs the tunnel until it fails, and then reports why. `resolvers` are in addition to the guest's own. `own_pid`
    /// is this process's id, if the workload can see it.
    pub fn run(
        platform: P,
        wire: Wire,
        guest: Channel,
        resolvers: Vec<UdpSocket>,
        own_pid: Option<u32>,
    ) -> io::Result<()> {
        let _ = rustix::thread::set_name(c"gabion-tunnel");
        let mut tunnel = Self {
            platform,
            wire,
            guest,
            connections: Connections::default(),
            resolvers,
            census: CensusTaker::new(own_pid),
            awaiting_verdict: BTreeSet::new(),
            pending_exit: None,
        };
        let failure = loop {
            if let Err(error) = tunnel.turn() {
                break error;
            }
        };
        tunnel.send_census()?;
        tunnel.wire.queue(&FromTunnel::Guest(FromGuest::Broken(Error::new(failure.to_string()))))?;
        while tunnel.wire.receive::<ToTunnel>(Duration::MAX)?.is_some() {}
        Ok(())
    }

    /// Handles the messages that have been read, sends what is queued, waits once, and reads what is ready.
    fn turn(&mut self) -> io::Result<()> {
        while let Some(message) = self.wire.take()? {
            if let Some(message) = self.platform.intercept(message, &mut self.wire, &mut self.connections)? {
                self.handle_relay_message(message)?;
            }
        }
        self.handle_guest_messages()?;
        if self.census.deadline().is_some_and(|deadline| deadline <= Instant::now()) {
            self.send_census()?;
        }
        self.transfer(&[])?;
        self.wire.flush();
        let _ = self.guest.flush();

        let ready = self.poll()?;
        // A virtio port reads as closed for a moment after a restore. If the relay has really gone, this process will
        // soon be gone too.
        if ready.wire && !self.wire.fill() {
            std::thread::sleep(Duration::from_millis(1));
        }
        let is_guest_open = if ready.guest { self.guest.fill()? } else { true };
        if ready.any_resolver {
            self.forward_dns_queries()?;
        }
        self.platform.handle_ready(&ready.platform, &mut self.wire)?;
        self.transfer(&ready.connection_ids)?;
        if !is_guest_open {
            self.handle_guest_messages()?;
            return Err(io::Error::other("the sandbox's first process was killed"));
        }
        Ok(())
    }

    /// Waits for a source or a deadline. While the wire's queue is full, only the wire is polled.
    fn poll(&self) -> io::Result<Readiness> {
        let wire_has_room = self.wire.backlog() < MAX_QUEUED;
        let mut sources = self.wire.sources(true).to_vec();
        let guest_index = sources.len();
        if self.pending_exit.is_none() {
            sources.push(Some((self.guest.as_fd(), self.guest.interest())));
        } else {
            sources.push(None);
        }
        let resolvers_start = sources.len();
        sources.extend(self.resolvers.iter().map(|resolver| Some((resolver.as_fd(), PollFlags::IN))));
        let platform_start = sources.len();
        sources.extend(self.platform.sources());
        let connections_start = sources.len();
        sources.extend(self.connections.sources());
        if !wire_has_room {
            sources[guest_index..].fill(None);
        }

        let exit_deadline = self.pending_exit.as_ref().map(|exit| exit.deadline);
        let deadline = [self.census.deadline(), exit_deadline].into_iter().flatten().min();
        let timeout = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let ready = wait_for_any(&sources, timeout)?;
        Ok(Readiness {
            wire: !ready[0].is_empty(),
            guest: !ready[guest_index].is_empty(),
            any_resolver: ready[resolvers_start..platform_start].iter().any(|flags| !flags.is_empty()),
            platform: ready[platform_start..connections_start].to_vec(),
            connection_ids: self.connections.ready_ids(&ready[connections_start..]),
        })
    }

    fn transfer(&mut self, ready_ids: &[u64]) -> io::Result<()> {
        self.connections.transfer(ready_ids, |id, flow| self.wire.queue(&FromTunnel::Flow(id, flow)))
    }

    fn forward_dns_queries(&mut self) -> io::Result<()> {
        const MAX_PER_TURN: usize = 32;
        let mut packet = [0; 1500];
        for (index, resolver) in self.resolvers.iter().enumerate() {
            for _ in 0..MAX_PER_TURN {
                let Ok((length, SocketAddr::V4(client))) = resolver.recv_from(&mut packet) else { break };
                // The answer has to come from the same socket, so the form of the client's address says which that
                // was: plain IPv4 for the first, and IPv4-mapped IPv6 for the second.
                let client = if index == 0 {
                    client.into()
                } else {
                    SocketAddrV6::new(client.ip().to_ipv6_mapped(), client.port(), 0, 0).into()
                };
                self.wire
                    .queue(&FromTunnel::Guest(FromGuest::Question(client, packet[..length].to_vec())))?;
            }
        }
        Ok(())
    }

    /// Takes a census, and sends it if it has changed.
    fn send_census(&mut self) -> io::Result<()> {
        if let Some(census) = self.census.count(self.platform.overruns()) {
            self.wire.queue(&FromTunnel::Guest(FromGuest::Census(census)))?;
        }
        Ok(())
    }

    /// Passes on the guest's messages in order, and stops at an exit that has to wait for verdicts.
    fn handle_guest_messages(&mut self) -> io::Result<()> {
        loop {
            if let Some(exit) = &self.pending_exit
                && self.platform.awaits_verdict()
                && exit.deadline > Instant::now()
            {
                return Ok(());
            }
            if let Some(exit) = self.pending_exit.take() {
                self.wire.queue(&FromTunnel::Guest(exit.message))?;
            }
            let Some(message) = self.guest.take()? else { return Ok(()) };
            self.handle_guest_message(message)?;
        }
    }

    fn handle_guest_message(&mut self, message: FromGuest) -> io::Result<()> {
        match message {
            FromGuest::Ready { .. } => {
                self.resolvers.insert(0, self.guest.descriptor()?.into());
                let processes = self.guest.descriptor()?;
                let shared_memory = self.guest.descriptor()?;
                self.census.set_directories(processes, shared_memory);
            }
            FromGuest::Connect { id, .. } => {
                self.awaiting_verdict.insert(id);
            }
            FromGuest::Connected { id, succeeded: true } => {
                let far_end = self.guest.descriptor()?.into();
                let succeeded = self.connections.add(id, far_end).is_ok();
                return self.wire.queue(&FromTunnel::Guest(FromGuest::Connected { id, succeeded }));
            }
            FromGuest::Started { job, .. } => {
                self.census.add_job(job);
                if job != FIRST_JOB {
                    self.send_census()?;
                }
            }
            FromGuest::Spent { job } => {
                self.census.remove_job(job);
                self.send_census()?;
            }
            FromGuest::Exited { .. } => {
                // What the command did just before its exit belongs in its summary, so that is sent first.
                let all_ready = vec![PollFlags::IN; self.platform.sources().len()];
                self.platform.handle_ready(&all_ready, &mut self.wire)?;
                self.forward_dns_queries()?;
                self.send_census()?;
                self.pending_exit = Some(PendingExit { message, deadline: Instant::now() + VERDICT_TIMEOUT });
                return Ok(());
            }
            _ => {}
        }
        self.wire.queue(&FromTunnel::Guest(message))
    }

    fn handle_relay_message(&mut self, message: ToTunnel) -> io::Result<()> {
        match message {
            ToTunnel::Guest(ToGuest::Answer(client, packet)) => {
                if let Some(resolver) = self.resolvers.get(usize::from(client.is_ipv6())) {
                    let _ = resolver.send_to(&packet, canonical(client));
                }
            }
            ToTunnel::Guest(message) => {
                if let ToGuest::Verdict { id, .. } = &message {
                    self.awaiting_verdict.remove(id);
                }
                self.guest.queue(&message, Vec::new())?;
            }
            ToTunnel::Flow(id, flow) => self.connections.handle_flow(id, flow)?,
            ToTunnel::Dial(id, port) => {
                let is_open = match dial(port) {
                    Some(socket) => self.connections.add(id, socket).is_ok(),
                    None => false,
                };
                self.wire.queue(&FromTunnel::Dialled(id, is_open))?;
            }
            ToTunnel::Freeze => self.freeze_until_thawed()?,
            ToTunnel::Start(..) | ToTunnel::Files(_) | ToTunnel::Thaw(_) => {}
        }
        Ok(())
    }

    /// Returns once the relay sends `Thaw`. By then this may be a copy of the machine, on another day.
    fn freeze_until_thawed(&mut self) -> io::Result<()> {
        self.platform.freeze()?;
        self.wire.queue(&FromTunnel::Frozen)?;
        let wake_info = loop {
            match self.wire.receive(Duration::MAX)? {
                Some(ToTunnel::Thaw(wake_info)) => break wake_info,
                _ => std::thread::sleep(Duration::from_millis(1)),
            }
        };
        if wake_info.is_copy {
            self.connections.reset_all();
            for id in std::mem::take(&mut self.awaiting_verdict) {
                self.guest.queue(&ToGuest::Verdict { id, refusal: Some(libc::ECONNRESET) }, Vec::new())?;
            }
        }
        self.platform.wake(&wake_info)?;
        self.census.forget_last();
        self.wire.queue(&FromTunnel::Thawed)?;
        self.send_census()
    }
}

/// Connects to a server of the workload's.
fn dial(Inbound { port, on_loopback }: Inbound) -> Option<TcpStream> {
    let addresses: &[IpAddr] = if on_loopback {
        &[Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()]
    } else {
        &[OWN_ADDRESS.into()]
    };
    for address in addresses {
        if let Ok(socket) = TcpStream::connect_timeout(&(*address, port).into(), DIAL_TIMEOUT) {
            return Some(socket);
        }
    }
    None
}
