//! Speaks just enough D-Bus for one method call. The libraries bring an async runtime, which a start cannot
//! afford.
//!
//! The D-Bus specification has the formats, under "Message Protocol" and "Authentication Protocol".

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;

const MAX_MESSAGE_SIZE: usize = 1 << 20;

/// Encodes values in little-endian order, each aligned to its size.
#[derive(Default)]
pub(super) struct Writer(Vec<u8>);

impl Writer {
    fn align(&mut self, to: usize) {
        self.0.resize(self.0.len().next_multiple_of(to), 0);
    }

    pub fn u32(&mut self, value: u32) {
        self.align(4);
        self.0.extend(value.to_le_bytes());
    }

    pub fn u64(&mut self, value: u64) {
        self.align(8);
        self.0.extend(value.to_le_bytes());
    }

    pub fn string(&mut self, text: &str) {
        self.u32(text.len() as u32);
        self.0.extend(text.bytes().chain([0]));
    }

    fn signature(&mut self, types: &str) {
        self.0.push(types.len() as u8);
        self.0.extend(types.bytes().chain([0]));
    }

    /// Writes an array, whose items `items` writes. Its length is filled in afterwards.
    pub fn array(&mut self, item_alignment: usize, items: impl FnOnce(&mut Self)) {
        self.u32(0);
        let length_offset = self.0.len() - 4;
        self.align(item_alignment);
        let start = self.0.len();
        items(self);
        let length = (self.0.len() - start) as u32;
        self.0[length_offset..length_offset + 4].copy_from_slice(&length.to_le_bytes());
    }

    /// Starts a property, which has the type `(sv)`. The caller writes its value next.
    pub fn property(&mut self, name: &str, types: &str) -> &mut Self {
        self.align(8);
        self.string(name);
        self.signature(types);
        self
    }

    /// Starts a header field, which has the type `(yv)`. The caller writes its value next.
    fn field(&mut self, code: u8, types: &str) -> &mut Self {
        self.align(8);
        self.0.push(code);
        self.signature(types);
        self
    }
}

/// Authenticates as the user that the kernel reports for this end of the socket.
pub(super) fn authenticate(bus: &mut UnixStream) -> io::Result<()> {
    bus.write_all(b"\0AUTH EXTERNAL\r\nDATA\r\nBEGIN\r\n")?;
    // The answer is `DATA`, then `OK` and 32 digits.
    let mut answer = [0; 43];
    bus.read_exact(&mut answer)?;
    if answer.starts_with(b"DATA\r\nOK ") { Ok(()) } else { Err(io::Error::other("it refused this user")) }
}

/// A method of an object.
pub(super) struct Method {
    pub path: &'static str,
    pub interface: &'static str,
    pub member: &'static str,
    /// The types of its arguments.
    pub signature: &'static str,
}

/// Sends a call, and does not wait for the reply.
pub(super) fn call(bus: &mut UnixStream, method: &Method, body: Writer) -> io::Result<()> {
    // The header says little-endian, a method call, no flags and version 1. The body's length and a serial
    // number follow.
    let mut message = Writer(vec![b'l', 1, 0, 1]);
    message.u32(body.0.len() as u32);
    message.u32(1);
    message.array(8, |fields| {
        fields.field(1, "o").string(method.path);
        fields.field(2, "s").string(method.interface);
        fields.field(3, "s").string(method.member);
        fields.field(8, "g").signature(method.signature);
    });
    message.align(8);
    bus.write_all(&[message.0, body.0].concat())
}

pub(super) enum MessageKind {
    Error,
    Signal,
    Other,
}

/// A message that has been received, and is left mostly undecoded.
pub(super) struct Message {
    pub kind: MessageKind,
    /// The header fields, followed by the body.
    bytes: Vec<u8>,
    body_offset: usize,
}

impl Message {
    /// Returns whether one of the message's strings is `text`.
    pub fn mentions(&self, text: &str) -> bool {
        self.bytes.split(|byte| *byte == 0).any(|piece| piece == text.as_bytes())
    }

    /// Returns the string that the body starts with, escaped. In an error, that is the description.
    pub fn first_string(&self) -> String {
        let text = self.bytes.get(self.body_offset + 4..).unwrap_or_default();
        gabion_base::text::escape(text.split(|byte| *byte == 0).next().unwrap_or_default())
    }
}

pub(super) fn receive(bus: &mut UnixStream) -> io::Result<Message> {
    let mut header = [[0; 4]; 4];
    bus.read_exact(header.as_flattened_mut())?;
    let [[_, kind, ..], body_length, _serial, fields_length] = header;
    let body_offset = (u32::from_le_bytes(fields_length) as usize).next_multiple_of(8);
    let length = body_offset + u32::from_le_bytes(body_length) as usize;
    if length > MAX_MESSAGE_SIZE {
        return Err(io::Error::other("its message is too long"));
    }
    let mut bytes = vec![0; length];
    bus.read_exact(&mut bytes)?;
    let kind = match kind {
        3 => MessageKind::Error,
        4 => MessageKind::Signal,
        _ => MessageKind::Other,
    };
    Ok(Message { kind, bytes, body_offset })
}
