//! Reads the sentry's trace points, which say what is run and who connects. Each is written before its call returns, by
//! code that the workload cannot reach. A packet is a header of 8 bytes and a protocol buffer.

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;

use gabion_base::channel::PollSource;
use gabion_guest::protocol::Exec;
use rustix::event::PollFlags;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType};
use serde_json::json;

use super::strace::{self, Strace};
use crate::wire::canonical;

/// The flag that makes runsc send the trace points.
pub const FLAG: &str = "--pod-init-config=/tmp/trace.json";
const ENDPOINT: &str = "/tmp/trace";
const MAX_PACKET_SIZE: usize = 300 * 1024;
/// gVisor has this many process ids.
const MAX_REMEMBERED: usize = 1 << 16;
/// This is more packets than the socket holds.
const MAX_PACKETS_PER_READ: usize = 4096;

// These are the types of message in a packet's header.
const CLONE: u16 = 2;
const EXEC: u16 = 3;
const RAW_CALL: u16 = 6;
const CONNECT: u16 = 10;

/// The numbers of fields in gVisor's protocol buffers.
mod field {
    pub const CONTEXT: u64 = 1;
    pub const CONTEXT_PID: u64 = 4;
    pub const CONTEXT_DIRECTORY: u64 = 8;
    pub const CLONE_CHILD_PID: u64 = 4;
    pub const EXEC_PROGRAM: u64 = 2;
    pub const EXEC_ARGV: u64 = 3;
    pub const CALL_EXIT: u64 = 2;
    pub const EXIT_ERRNO: u64 = 2;
    pub const CONNECT_ADDRESS: u64 = 6;
}

/// Turns trace points into records of programs and of connections.
pub struct Trace {
    /// This is the listener at first, and then the sentry's one connection.
    socket: Option<OwnedFd>,
    is_connected: bool,
    has_shaken_hands: bool,
    buffer: Vec<u8>,
    /// Each process's parent.
    parents: HashMap<u32, u32>,
    /// The processes whose `exec` has been described, and has yet to return.
    described: HashSet<u32>,
    /// The process that last connected to each address.
    callers: HashMap<SocketAddr, u32>,
    pub strace: Strace,
    /// The programs that have been run, which the relay drains.
    pub programs: Vec<Exec>,
}

impl Trace {
    /// Writes the configuration that [`FLAG`] names, and listens for the sentry.
    pub fn listen() -> io::Result<Self> {
        std::fs::write("/tmp/trace.json", session_config().to_string())?;
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?;
        net::bind(&socket, &SocketAddrUnix::new(ENDPOINT)?)?;
        net::listen(&socket, 1)?;
        Ok(Self::of(Some(socket), Strace::listen()?))
    }

    /// Without a socket, the only input is what [`Self::note`] is given.
    pub fn of(socket: Option<OwnedFd>, strace: Strace) -> Self {
        Self {
            socket,
            is_connected: false,
            has_shaken_hands: false,
            buffer: vec![0; MAX_PACKET_SIZE],
            parents: HashMap::new(),
            described: HashSet::new(),
            callers: HashMap::new(),
            strace,
            programs: Vec::new(),
        }
    }

    pub fn source(&self) -> PollSource<'_> {
        self.socket.as_ref().map(|socket| (socket.as_fd(), PollFlags::IN))
    }

    /// Returns the process that last connected to an address, or 0 if none was seen to.
    pub fn caller_of(&self, address: SocketAddr) -> u32 {
        self.callers.get(&canonical(address)).copied().unwrap_or(0)
    }

    /// Reads all the packets and log lines that have arrived, without waiting.
    pub fn read(&mut self) {
        const HANDSHAKE_VERSION_1: [u8; 2] = [8, 1];
        let mut buffer = std::mem::take(&mut self.buffer);
        for _ in 0..MAX_PACKETS_PER_READ {
            let Some(socket) = &self.socket else { break };
            if !self.is_connected {
                let Ok(sentry) = net::accept_with(socket, SocketFlags::CLOEXEC) else { break };
                self.socket = Some(sentry);
                self.is_connected = true;
                continue;
            }
            match net::recv(socket, &mut buffer, RecvFlags::DONTWAIT) {
                Ok((0, _)) => self.socket = None,
                Ok(_) if !self.has_shaken_hands => {
                    self.has_shaken_hands =
                        net::send(socket, &HANDSHAKE_VERSION_1, SendFlags::NOSIGNAL).is_ok()
                }
                Ok((length, _)) => {
                    self.note(&buffer[..length]);
                }
                Err(_) => break,
            }
        }
        self.buffer = buffer;
        self.strace.read();
    }

    /// Records one packet. Returns `None` if it is malformed.
    pub fn note(&mut self, packet: &[u8]) -> Option<()> {
        let [size_low, size_high, type_low, type_high] = *packet.first_chunk()?;
        let header_size = usize::from(u16::from_le_bytes([size_low, size_high]));
        let body = Fields(packet.get(header_size..)?);
        let context = Fields(body.bytes(field::CONTEXT).next()?);
        let pid = context.number(field::CONTEXT_PID) as u32;
        if self.parents.len().max(self.described.len()).max(self.callers.len()) > MAX_REMEMBERED {
            self.parents = HashMap::new();
            self.described = HashSet::new();
            self.callers = HashMap::new();
        }
        match u16::from_le_bytes([type_low, type_high]) {
            CLONE => {
                let child = body.number(field::CLONE_CHILD_PID);
                if child != u64::from(pid) {
                    self.parents.insert(child as u32, pid);
                }
            }
            EXEC => {
                let text = |bytes: &[u8]| OsString::from_vec(bytes.to_vec());
                let record = Exec {
                    program: text(body.bytes(field::EXEC_PROGRAM).next()?).into(),
                    directory: text(context.bytes(field::CONTEXT_DIRECTORY).next().unwrap_or_default())
                        .into(),
                    argv: body.bytes(field::EXEC_ARGV).map(text).collect(),
                    truncated: false,
                    ..self.blank_record(pid)
                };
                self.described.insert(pid);
                self.programs.push(record);
            }
            RAW_CALL => {
                let exit = Fields(body.bytes(field::CALL_EXIT).next()?);
                if exit.number(field::EXIT_ERRNO) == 0 {
                    self.finish_exec(pid);
                }
            }
            CONNECT => {
                let address =
                    gabion_guest::connect::parse_address(body.bytes(field::CONNECT_ADDRESS).next()?)?;
                self.callers.insert(canonical(address), pid);
            }
            _ => {}
        }
        Some(())
    }

    /// Handles the return of a successful `exec`. gVisor drops a packet that is too long or has text that is not UTF-8,
    /// but the packet for the return has only numbers. If the `exec` was not described, the log fills in its record.
    fn finish_exec(&mut self, pid: u32) {
        self.strace.read();
        let logged_call = self.strace.take(pid);
        let was_described = self.described.remove(&pid);
        if was_described {
            return;
        }
        let mut record = self.blank_record(pid);
        if let Some(call) = logged_call {
            strace::describe(&call, &mut record);
        }
        self.programs.push(record);
    }

    fn blank_record(&self, pid: u32) -> Exec {
        let parent = self.parents.get(&pid).copied().unwrap_or(0);
        Exec { pid, parent, program: "".into(), argv: Vec::new(), truncated: true, directory: "".into() }
    }
}

/// Returns the configuration that tells the sentry which trace points to send, and where.
fn session_config() -> serde_json::Value {
    let point = |name: &str, fields: &[&str]| json!({ "name": name, "context_fields": fields });
    let mut points = vec![
        point("sentry/execve", &["group_id", "cwd"]),
        point("sentry/clone", &["group_id"]),
        point("syscall/connect/enter", &["group_id"]),
    ];
    // The entries are asked for too, because an exit is sent with the fields that were asked of its entry.
    for call in [libc::SYS_execve, libc::SYS_execveat] {
        for stage in ["enter", "exit"] {
            points.push(point(&format!("syscall/sysno/{call}/{stage}"), &["group_id"]));
        }
    }
    // With so many retries the sentry waits for room, where it would otherwise drop a packet.
    let config =
        json!({ "endpoint": ENDPOINT, "retries": 1 << 30, "backoff": "100us", "backoff_max": "10ms" });
    let session =
        json!({ "name": "Default", "points": points, "sinks": [{ "name": "remote", "config": config }] });
    json!({ "trace_session": session })
}

/// One field of a protocol buffer. A varint has only a `value`, and any other type has only `bytes`.
struct Field<'a> {
    number: u64,
    value: u64,
    bytes: &'a [u8],
}

/// An iterator over a protocol buffer's fields, which ends at the first malformed one.
#[derive(Clone, Copy)]
struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    fn varint(&mut self) -> Option<u64> {
        let (bytes, rest) = self.0.split_at(self.0.iter().take(10).position(|byte| *byte < 0x80)? + 1);
        self.0 = rest;
        Some(bytes.iter().rev().fold(0, |value, byte| value << 7 | u64::from(byte & 0x7f)))
    }

    /// Returns the value of the first field with this number, or 0.
    fn number(mut self, wanted: u64) -> u64 {
        self.find(|field| field.number == wanted).map_or(0, |field| field.value)
    }

    /// Returns the bytes of each field with this number.
    fn bytes(self, wanted: u64) -> impl Iterator<Item = &'a [u8]> {
        self.filter(move |field| field.number == wanted).map(|field| field.bytes)
    }
}

impl<'a> Iterator for Fields<'a> {
    type Item = Field<'a>;

    fn next(&mut self) -> Option<Self::Item> {
        let tag = self.varint()?;
        // The low bits are the wire type: a varint, 64 bits, a length and its bytes, or 32 bits.
        let (value, length) = match tag & 7 {
            0 => (self.varint()?, 0),
            1 => (0, 8),
            2 => (0, self.varint()?.try_into().ok()?),
            5 => (0, 4),
            _ => return None,
        };
        let bytes = self.0.split_off(..length)?;
        Some(Field { number: tag >> 3, value, bytes })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_packet_makes_at_most_one_record(kind in 0_u8..12, body in prop::collection::vec(prop_oneof![0_u8..40, any::<u8>()], 0..60)) {
            let mut trace = Trace::of(None, Strace::of(None));
            trace.note(&[&[8, 0, kind, 0, 0, 0, 0, 0, 10, 2, 32, 7][..], &body].concat());
            prop_assert!(trace.programs.len() <= 1 && trace.programs.iter().all(|exec| exec.pid == 7));
        }
    }
}
