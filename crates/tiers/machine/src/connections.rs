//! Carries TCP connections over the wire.
//!
//! Each end of the wire has a socket for each connection. Each direction of a connection has its own flow-control
//! window, so a connection that nobody reads holds up no other.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::os::fd::AsFd;
use std::time::Duration;

use gabion_base::channel::PollSource;
use rustix::event::PollFlags;
use serde::{Deserialize, Serialize};

const WINDOW_SIZE: usize = 256 * 1024;
const MAX_READ_SIZE: usize = 64 * 1024;
const MAX_CONNECTIONS: usize = 4096;

/// What one end of the wire tells the other about a connection.
#[derive(Serialize, Deserialize)]
pub enum Flow {
    Data(#[serde(with = "serde_bytes")] Vec<u8>),
    /// This many bytes have been written to the socket, so the peer may send that many more.
    Taken(usize),
    /// The sender's socket has reached the end of its data.
    End,
    /// The connection has failed.
    Reset,
}

struct Connection {
    socket: TcpStream,
    /// The peer's data that the socket has not taken yet.
    unwritten: Vec<u8>,
    /// How many more bytes may be sent to the peer.
    credit: usize,
    has_sent_end: bool,
    /// The peer's `End` or `Reset`, which takes effect once `unwritten` is empty.
    peer_ending: Option<Flow>,
    /// The socket takes no more data, though it may still have an answer to read.
    has_write_failed: bool,
}

/// The open connections at one end of the wire, by id.
#[derive(Default)]
pub struct Connections(BTreeMap<u64, Connection>);

/// Closes a socket with a reset, so that its peer cannot take a failure for the end of the data.
pub fn reset(socket: TcpStream) {
    let _ = rustix::net::sockopt::set_socket_linger(socket, Some(Duration::ZERO));
}

impl Connections {
    pub fn add(&mut self, id: u64, socket: TcpStream) -> io::Result<()> {
        if self.0.len() >= MAX_CONNECTIONS {
            return Err(rustix::io::Errno::NOBUFS.into());
        }
        socket.set_nonblocking(true)?;
        let _ = socket.set_nodelay(true);
        let connection = Connection {
            socket,
            unwritten: Vec::new(),
            credit: WINDOW_SIZE,
            has_sent_end: false,
            peer_ending: None,
            has_write_failed: false,
        };
        self.0.insert(id, connection);
        Ok(())
    }

    pub fn reset_all(&mut self) {
        for connection in std::mem::take(&mut self.0).into_values() {
            reset(connection.socket);
        }
    }

    /// Records a message from the other end of the wire. A message for an unknown connection is ignored.
    pub fn handle_flow(&mut self, id: u64, flow: Flow) -> io::Result<()> {
        let Some(connection) = self.0.get_mut(&id) else { return Ok(()) };
        match flow {
            Flow::Data(bytes) if connection.unwritten.len() + bytes.len() > WINDOW_SIZE => {
                return Err(io::Error::other("a connection has passed its window"));
            }
            Flow::Data(bytes) => connection.unwritten.extend(bytes),
            Flow::Taken(count) => {
                connection.credit = connection.credit.saturating_add(count).min(WINDOW_SIZE)
            }
            Flow::End | Flow::Reset => connection.peer_ending = Some(flow),
        }
        Ok(())
    }

    /// Returns one source for each connection, in the order of their ids.
    pub fn sources(&self) -> impl Iterator<Item = PollSource<'_>> {
        self.0.values().map(Connection::source)
    }

    /// Returns the sorted ids of the connections that are ready, given the result of polling [`Self::sources`].
    pub fn ready_ids(&self, ready: &[PollFlags]) -> Vec<u64> {
        self.0.keys().zip(ready).filter(|(_, ready)| !ready.is_empty()).map(|(id, _)| *id).collect()
    }

    /// Writes to every socket, reads those in `ready_ids`, and closes the connections that are over. `send` passes a
    /// message to the other end of the wire.
    pub fn transfer(
        &mut self,
        ready_ids: &[u64],
        mut send: impl FnMut(u64, Flow) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut finished = Vec::new();
        for (id, connection) in &mut self.0 {
            let mut flows = Vec::new();
            if let Some(taken) = connection.write() {
                flows.push(taken);
            }
            if connection.wants_to_read()
                && ready_ids.binary_search(id).is_ok()
                && let Some(flow) = connection.read()
            {
                flows.push(flow);
            }
            let is_drained = connection.unwritten.is_empty();
            let is_broken = matches!(flows.last(), Some(Flow::Reset))
                || (is_drained && matches!(connection.peer_ending, Some(Flow::Reset)));
            if is_broken || (is_drained && connection.has_sent_end && connection.peer_ending.is_some()) {
                finished.push((*id, is_broken));
            } else if connection.has_write_failed && connection.has_sent_end {
                flows.push(Flow::Reset);
                finished.push((*id, true));
            }
            for flow in flows {
                send(*id, flow)?;
            }
        }
        for (id, is_broken) in finished {
            let Some(connection) = self.0.remove(&id) else { continue };
            if is_broken {
                reset(connection.socket);
            }
        }
        Ok(())
    }
}

impl Connection {
    fn wants_to_read(&self) -> bool {
        !self.has_sent_end && self.credit > 0
    }

    fn source(&self) -> PollSource<'_> {
        let mut interest = PollFlags::empty();
        interest.set(PollFlags::IN, self.wants_to_read());
        interest.set(PollFlags::OUT, !self.unwritten.is_empty());
        if interest.is_empty() { None } else { Some((self.socket.as_fd(), interest)) }
    }

    /// Reads the socket once, and returns what the peer has to be told.
    fn read(&mut self) -> Option<Flow> {
        let mut bytes = vec![0; self.credit.min(MAX_READ_SIZE)];
        match self.socket.read(&mut bytes) {
            Ok(0) => {
                self.has_sent_end = true;
                Some(Flow::End)
            }
            Ok(count) => {
                bytes.truncate(count);
                self.credit -= count;
                Some(Flow::Data(bytes))
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => None,
            Err(_) => Some(Flow::Reset),
        }
    }

    /// Writes what the socket will take, and returns the credit for the peer. Data that cannot be written is discarded.
    fn write(&mut self) -> Option<Flow> {
        let mut taken = 0;
        if !self.unwritten.is_empty() {
            match self.socket.write(&self.unwritten) {
                Ok(count) => taken = count,
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Err(_) => {
                    self.has_write_failed = true;
                    taken = self.unwritten.len();
                }
            }
        }
        self.unwritten.drain(..taken);
        if self.unwritten.is_empty() && matches!(self.peer_ending, Some(Flow::End)) {
            let _ = self.socket.shutdown(Shutdown::Write);
        }
        if taken > 0 { Some(Flow::Taken(taken)) } else { None }
    }
}
