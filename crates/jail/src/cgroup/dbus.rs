//! Just enough D-Bus for one method call. The libraries bring an async runtime, which a start cannot afford.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;

const MAX_MESSAGE: usize = 1 << 20;

/// Little-endian values, each aligned to its size.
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

    pub fn array(&mut self, item_alignment: usize, items: impl FnOnce(&mut Self)) {
        self.u32(0);
        let length_at = self.0.len() - 4;
        self.align(item_alignment);
        let start = self.0.len();
        items(self);
        let length = (self.0.len() - start) as u32;
        self.0[length_at..length_at + 4].copy_from_slice(&length.to_le_bytes());
    }

    /// Starts a `(sv)`. The value comes next.
    pub fn property(&mut self, name: &str, types: &str) -> &mut Self {
        self.align(8);
        self.string(name);
        self.signature(types);
        self
    }

    /// Starts a header field, a `(yv)`.
    fn field(&mut self, code: u8, types: &str) -> &mut Self {
        self.align(8);
        self.0.push(code);
        self.signature(types);
        self
    }
}

pub(super) fn authenticate(bus: &mut UnixStream) -> io::Result<()> {
    bus.write_all(b"\0AUTH EXTERNAL\r\nDATA\r\nBEGIN\r\n")?;
    // The answer is `DATA`, then `OK` and 32 digits.
    let mut answer = [0; 43];
    bus.read_exact(&mut answer)?;
    if answer.starts_with(b"DATA\r\nOK ") { Ok(()) } else { Err(io::Error::other("it refused this user")) }
}

pub(super) fn call(bus: &mut UnixStream, method: [&str; 3], types: &str, body: Writer) -> io::Result<()> {
    let [path, interface, member] = method;
    // Little-endian, a method call, no flags, version 1. Then the body's length and a serial number.
    let mut message = Writer(vec![b'l', 1, 0, 1]);
    message.u32(body.0.len() as u32);
    message.u32(1);
    message.array(8, |fields| {
        fields.field(1, "o").string(path);
        fields.field(2, "s").string(interface);
        fields.field(3, "s").string(member);
        fields.field(8, "g").signature(types);
    });
    message.align(8);
    bus.write_all(&[message.0, body.0].concat())
}

pub(super) enum Kind {
    Error,
    Signal,
    Other,
}

pub(super) struct Message {
    pub kind: Kind,
    /// The header fields, then the body.
    bytes: Vec<u8>,
    body_at: usize,
}

impl Message {
    pub fn mentions(&self, text: &str) -> bool {
        self.bytes.split(|byte| *byte == 0).any(|piece| piece == text.as_bytes())
    }

    pub fn first_string(&self) -> String {
        let text = self.bytes.get(self.body_at + 4..).unwrap_or_default();
        gabion_base::text::escape(text.split(|byte| *byte == 0).next().unwrap_or_default())
    }
}

pub(super) fn receive(bus: &mut UnixStream) -> io::Result<Message> {
    let mut header = [[0; 4]; 4];
    bus.read_exact(header.as_flattened_mut())?;
    let [[_, kind, ..], body, _, fields] = header;
    let body_at = (u32::from_le_bytes(fields) as usize).next_multiple_of(8);
    let length = body_at + u32::from_le_bytes(body) as usize;
    if length > MAX_MESSAGE {
        return Err(io::Error::other("its message is too long"));
    }
    let mut bytes = vec![0; length];
    bus.read_exact(&mut bytes)?;
    let kind = match kind {
        3 => Kind::Error,
        4 => Kind::Signal,
        _ => Kind::Other,
    };
    Ok(Message { kind, bytes, body_at })
}
