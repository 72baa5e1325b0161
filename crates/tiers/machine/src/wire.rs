//! The wire, which is the one stream between the relay and the tunnel, and its messages. Neither end ever waits for
//! room on it.
//!
//! The messages are a stored format, because a saved machine has an older tunnel in its memory.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use gabion_base::Time;
use gabion_base::channel::{PollSource, frame, unframe, wait};
use gabion_guest::protocol::{FromGuest, Inbound, ToGuest};
use gabion_jail::{Confinement, Ids};
use rustix::buffer::spare_capacity;
use rustix::event::PollFlags;
use rustix::io::Errno;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::connections::Flow;

/// Once a queue holds this many bytes, the sources that fill it are not read.
pub(crate) const MAX_QUEUED: usize = 4 << 20;
const MAX_FRAME_SIZE: usize = 5 << 20;
const READ_SIZE: usize = 256 * 1024;

/// The walls that the other kernel is to build around the workload.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Setup {
    pub confinement: Confinement,
    /// The project's owner.
    pub owner: Ids,
    pub memory: u64,
    /// The limit on tasks, which includes the guest's own.
    pub tasks: u64,
    /// The limit on the size of a file.
    pub largest_file: u64,
}

/// Describes the jail's mounts. The host enforces which are read-only, and the other kernel is told too, so that
/// `access` gives the right answer.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Mounts {
    pub is_root_writable: bool,
    /// Each directory whose writability differs from that of the mount above it, and whether it is writable. Parents
    /// come first.
    pub below: Vec<(String, bool)>,
    /// The directories that the kernel's own `/dev` would cover.
    pub in_devices: Vec<String>,
}

/// What a kernel has to be told whenever it has been paused, or has been copied.
#[derive(Serialize, Deserialize)]
pub struct WakeInfo {
    /// The sandbox's name, which becomes the hostname.
    pub name: String,
    pub now: Time,
    /// Fresh bytes for the kernel's random number generator.
    pub seed: [u8; 32],
    /// Whether the machine has a new relay, so that the far end of each of its connections has gone.
    pub is_copy: bool,
}

/// A message from the relay to the tunnel.
#[derive(Serialize, Deserialize)]
pub enum ToTunnel {
    Start(Setup, Mounts, WakeInfo),
    Guest(ToGuest),
    Flow(u64, Flow),
    /// Asks for a connection with this id to a port inside.
    Dial(u64, Inbound),
    /// A FUSE reply.
    Files(#[serde(with = "serde_bytes")] Vec<u8>),
    /// Nothing follows this until `Thaw`, so that no frame is half sent when the machine is saved.
    Freeze,
    Thaw(WakeInfo),
}

/// A message from the tunnel to the relay.
#[derive(Serialize, Deserialize)]
pub enum FromTunnel {
    /// A microVM's init is waiting for `Start`, so its boot can be saved.
    Booted,
    Guest(FromGuest),
    Flow(u64, Flow),
    /// Says whether the connection that `Dial` asked for is open.
    Dialled(u64, bool),
    /// A FUSE request.
    Files(#[serde(with = "serde_bytes")] Vec<u8>),
    /// This answers `Freeze`. Nothing follows it until `Thawed`.
    Frozen,
    Thawed,
}

/// Returns the address with an IPv4-mapped IPv6 address turned into plain IPv4.
pub fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}

/// One end of the wire, with its buffers.
pub struct Wire {
    reader: OwnedFd,
    writer: OwnedFd,
    incoming: Vec<u8>,
    /// How much of `incoming` has been taken.
    parsed: usize,
    outgoing: Vec<u8>,
    /// How much of `outgoing` has been written.
    sent: usize,
    /// While this is set, queued frames are kept in it and are not sent.
    pub held: Option<Vec<u8>>,
}

impl Wire {
    pub fn new(reader: OwnedFd, writer: OwnedFd) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&reader, true)?;
        rustix::io::ioctl_fionbio(&writer, true)?;
        Ok(Self {
            reader,
            writer,
            incoming: Vec::new(),
            parsed: 0,
            outgoing: Vec::new(),
            sent: 0,
            held: None,
        })
    }

    /// Makes a wire that reads and writes the same descriptor.
    pub fn duplex(stream: OwnedFd) -> io::Result<Self> {
        Self::new(stream.try_clone()?, stream)
    }

    pub fn queue<T: Serialize>(&mut self, message: &T) -> io::Result<()> {
        self.held.as_mut().unwrap_or(&mut self.outgoing).extend(frame(message)?);
        Ok(())
    }

    /// Stops holding frames. Queues `first`, and then those that were held.
    pub fn release<T: Serialize>(&mut self, first: &T) -> io::Result<()> {
        let held = self.held.take();
        self.queue(first)?;
        self.outgoing.extend(held.unwrap_or_default());
        Ok(())
    }

    /// Returns how many bytes are queued or held.
    pub fn backlog(&self) -> usize {
        self.outgoing.len() - self.sent + self.held.as_ref().map_or(0, Vec::len)
    }

    /// Returns the sources for reading and for writing, in that order.
    pub fn sources(&self, wants_to_read: bool) -> [PollSource<'_>; 2] {
        let wants_to_write = self.sent < self.outgoing.len();
        [
            if wants_to_read { Some((self.reader.as_fd(), PollFlags::IN)) } else { None },
            if wants_to_write { Some((self.writer.as_fd(), PollFlags::OUT)) } else { None },
        ]
    }

    /// Sends what fits now. Errors are ignored, since reading shows that the peer has gone.
    pub fn flush(&mut self) {
        while self.sent < self.outgoing.len() {
            match rustix::io::write(&self.writer, &self.outgoing[self.sent..]) {
                Ok(count) => self.sent += count,
                Err(Errno::AGAIN | Errno::INTR) => break,
                Err(_) => self.sent = self.outgoing.len(),
            }
        }
        if self.sent >= self.outgoing.len() / 2 {
            self.outgoing.drain(..self.sent);
            self.sent = 0;
        }
    }

    /// Reads what has arrived, for [`Self::take`]. Returns false when the peer has gone.
    pub fn fill(&mut self) -> bool {
        self.incoming.drain(..self.parsed);
        self.parsed = 0;
        self.incoming.reserve(READ_SIZE);
        let enough = self.incoming.len() + READ_SIZE;
        // A virtio port gives a page at a time.
        while self.incoming.len() < enough {
            match rustix::io::read(&self.reader, spare_capacity(&mut self.incoming)) {
                Ok(0) => return false,
                Ok(_) => {}
                Err(errno) => return matches!(errno, Errno::AGAIN | Errno::INTR),
            }
        }
        true
    }

    /// Returns the next message that has been read whole, without waiting.
    pub fn take<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        let Some((message, length)) = unframe(&self.incoming[self.parsed..], MAX_FRAME_SIZE)? else {
            return Ok(None);
        };
        self.parsed += length;
        Ok(Some(message))
    }

    /// Waits for the next message. Returns `None` if the peer goes or the timeout passes.
    pub fn receive<T: DeserializeOwned>(&mut self, timeout: Duration) -> io::Result<Option<T>> {
        let began = Instant::now();
        let mut is_open = true;
        loop {
            let message = self.take()?;
            let left = timeout.saturating_sub(began.elapsed());
            if message.is_some() || !is_open || left.is_zero() {
                return Ok(message);
            }
            self.flush();
            wait(self.sources(true), Some(left))?;
            is_open = self.fill();
        }
    }
}

impl WakeInfo {
    pub fn now(name: &str, is_copy: bool) -> io::Result<Self> {
        let mut seed = [0; 32];
        rustix::rand::getrandom(&mut seed, rustix::rand::GetRandomFlags::empty())?;
        Ok(Self { name: name.to_owned(), now: Time::now(), seed, is_copy })
    }
}
