//! Checks that the TLS server name and each HTTP host agree with the destination, on a connection that is not
//! intercepted.
//!
//! Many hosts share an address, so without this check an allowed name would be a way to any of its neighbours.

mod http;
mod tls;

use std::borrow::Cow;

use gabion_policy::Host;

pub use http::Forwarding;
pub(crate) use http::RequestChecker;
use tls::Hello;

/// How much may be buffered while waiting for the rest of a TLS hello or of a request's head.
pub(crate) const MAX_HEAD_SIZE: usize = 64 * 1024;

/// Why the gateway closes a connection over what the sandbox sent on it.
#[derive(Debug, PartialEq, Eq)]
pub enum Violation {
    /// The sandbox named this host, which is not the connection's destination.
    OtherHost(Host),
    /// What the sandbox sent cannot be checked, for this reason.
    Malformed(&'static str),
}

impl Violation {
    pub const TOO_LONG: Self = Self::Malformed("its TLS hello or HTTP head is over 64 KiB");
    pub(crate) const MALFORMED_HELLO: Self = Self::Malformed("its TLS hello is malformed");
}

/// Says whether a host may be named on the connection.
type HostCheck<'a> = &'a (dyn Fn(&Host) -> bool + Sync);

enum Protocol {
    /// Nothing tells the protocol yet. These bytes have been passed on already: they are less than a request line, so
    /// no HTTP server acts on them, and a client of another protocol may be waiting for the answer to them.
    Unknown(Vec<u8>),
    /// It is TLS, and the hello is not complete yet.
    Tls,
    Http(RequestChecker),
    /// There is nothing more to check, so everything passes.
    Opaque,
}

/// Checks what the sandbox sends on one connection. It does no I/O itself.
pub struct Inspector<'a> {
    protocol: Protocol,
    /// The bytes that have come, and have not been passed on yet.
    pending: Vec<u8>,
    /// On ports 80 and 443, what merely resembles TLS or HTTP is refused. On other ports it passes.
    is_strict: bool,
    check_host: HostCheck<'a>,
}

impl<'a> Inspector<'a> {
    /// Makes an inspector for a connection to `port`. With `forwarding`, only HTTP passes, rewritten for the proxy.
    pub fn new(port: u16, forwarding: Option<Forwarding>, check_host: HostCheck<'a>) -> Self {
        let protocol = match forwarding {
            Some(forwarding) => Protocol::Http(RequestChecker::new(0, Some(forwarding))),
            None => Protocol::Unknown(Vec::new()),
        };
        Self { protocol, pending: Vec::new(), is_strict: [80, 443].contains(&port), check_host }
    }

    /// Makes an inspector that passes everything.
    pub fn opaque() -> Self {
        Self { protocol: Protocol::Opaque, pending: Vec::new(), is_strict: false, check_host: &|_| true }
    }

    /// Whether the inspector will pass everything from now on.
    pub fn has_finished(&self) -> bool {
        matches!(self.protocol, Protocol::Opaque) && self.pending.is_empty()
    }

    /// Whether nothing more can be checked until the server has answered a request to switch protocols.
    pub fn awaits_upgrade(&self) -> bool {
        matches!(&self.protocol, Protocol::Http(checker) if checker.awaits_upgrade())
    }

    /// Takes the server's answer to a request to switch protocols.
    pub fn finish_upgrade(&mut self, switched: bool) {
        if !switched && let Protocol::Http(checker) = &mut self.protocol {
            checker.cancel_upgrade();
        } else {
            self.protocol = Protocol::Opaque;
        }
    }

    /// Takes what the sandbox sent, and returns what may go to the server now.
    pub fn pass<'d>(&mut self, data: &'d [u8]) -> Result<Cow<'d, [u8]>, Violation> {
        if self.has_finished() {
            return Ok(data.into());
        }
        self.pending.extend(data);
        let mut passed = Vec::new();
        while let Some(protocol) = self.advance(&mut passed)? {
            self.protocol = protocol;
        }
        if self.pending.len() > MAX_HEAD_SIZE && !self.awaits_upgrade() {
            return Err(Violation::TOO_LONG);
        }
        Ok(passed.into())
    }

    /// Moves what it can from `pending` to `passed`. Returns the protocol to go on with, or `None` if it needs more
    /// data.
    fn advance(&mut self, passed: &mut Vec<u8>) -> Result<Option<Protocol>, Violation> {
        match &mut self.protocol {
            Protocol::Unknown(already_passed) => {
                detect_protocol(already_passed, &mut self.pending, passed, self.is_strict)
            }
            Protocol::Tls => {
                let Hello::Complete { server_name } = tls::parse_hello(&self.pending)? else {
                    return Ok(None);
                };
                if let Some(name) = server_name
                    && !(self.check_host)(&name)
                {
                    return Err(Violation::OtherHost(name));
                }
                Ok(Some(Protocol::Opaque))
            }
            Protocol::Http(checker) => {
                checker.pass(&mut self.pending, passed, self.check_host)?;
                Ok(None)
            }
            Protocol::Opaque => {
                passed.append(&mut self.pending);
                Ok(None)
            }
        }
    }
}

/// Returns the protocol, once the first bytes of a connection tell it.
///
/// Until the first line is complete, it moves the `pending` bytes to `passed`, and keeps a copy in `already_passed`.
fn detect_protocol(
    already_passed: &mut Vec<u8>,
    pending: &mut Vec<u8>,
    passed: &mut Vec<u8>,
    is_strict: bool,
) -> Result<Option<Protocol>, Violation> {
    let refuse_if_strict =
        |reason| if is_strict { Err(Violation::Malformed(reason)) } else { Ok(Some(Protocol::Opaque)) };

    // A TLS record starts with its type, two bytes of version and two of length. The type 0x16 is a handshake, and a
    // handshake that starts with 1 is a client's hello.
    if already_passed.is_empty() {
        match pending.as_slice() {
            // Some servers take a hello whatever its record's version is.
            [0x16, 3, ..] | [0x16, _, _, _, _, 1, ..] => return Ok(Some(Protocol::Tls)),
            [0x16, rest @ ..] if rest.len() < 5 => return Ok(None),
            [0x14..=0x18, ..] => return refuse_if_strict("it starts with a TLS record that is not a hello"),
            _ => {}
        }
    }

    // Servers skip blank lines before a request.
    let is_blank_so_far = already_passed.trim_ascii().is_empty();
    let blank_length = if is_blank_so_far { pending.len() - pending.trim_ascii_start().len() } else { 0 };
    let Some(line_length) = pending[blank_length..].iter().position(|byte| *byte == b'\n') else {
        if already_passed.len() + pending.len() > MAX_HEAD_SIZE {
            return refuse_if_strict("its first line is over 64 KiB");
        }
        already_passed.extend(pending.iter());
        passed.append(pending);
        return Ok(None);
    };

    let first_line = [already_passed.as_slice(), &pending[..blank_length + line_length]].concat();
    let first_line = first_line.trim_ascii_start();
    if first_line.starts_with(b"PRI * HTTP/2") {
        return refuse_if_strict("the host of unencrypted HTTP/2 cannot be checked");
    }
    if !is_request_line(first_line, is_strict) {
        return Ok(Some(Protocol::Opaque));
    }
    // The checker has to parse the request from its first byte.
    pending.splice(..0, already_passed.iter().copied());
    Ok(Some(Protocol::Http(RequestChecker::new(already_passed.len(), None))))
}

/// Whether a server might take the line for the start of an HTTP request.
fn is_request_line(line: &[u8], is_strict: bool) -> bool {
    // Only the method can show that the line is binary, since servers take any bytes in a path.
    let mut method = line.iter().take(8).take_while(|byte| !byte.is_ascii_whitespace());
    let is_binary = !method.all(u8::is_ascii_graphic);
    if is_binary && !is_strict {
        return false;
    }
    let has_version = line.windows(5).any(|window| window.eq_ignore_ascii_case(b"HTTP/"));
    has_version || is_http_09_request(line, is_strict)
}

/// A request of HTTP/0.9 has no version, and nginx takes the host from its target.
fn is_http_09_request(line: &[u8], is_strict: bool) -> bool {
    let Some(rest) = line.strip_prefix(b"GET") else { return false };
    if !rest.first().is_some_and(u8::is_ascii_whitespace) {
        return false;
    }
    let target = rest.trim_ascii_start();
    (is_strict && target.starts_with(b"/")) || target.windows(3).any(|window| window == b"://")
}

#[cfg(test)]
mod tests;
