//! Follows the requests on a plain HTTP/1 connection, so that the host of each one is checked. Framing
//! that two servers could read differently is refused.

use std::mem::MaybeUninit;

use gabion_policy::{Host, split_port};
use httparse::{Request, Status};

use super::{Agrees, Violation};

const MAX_HEADERS: usize = 256;
const BAD_HEAD: Violation = Violation::Malformed("its HTTP request is malformed");
const BAD_FRAMING: Violation = Violation::Malformed("the length of its HTTP request is ambiguous");

/// The requests go to a proxy, which wants the destination in each.
pub struct Forwarding {
    pub authority: String,
    pub headers: String,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Expecting {
    Head,
    Body(u64),
    ChunkSize,
    Chunk(u64),
    ChunkEnd,
    Trailers,
}

pub(crate) struct Requests {
    expecting: Expecting,
    /// How much of the first head was passed on before it was known to be one.
    already_passed: usize,
    is_first: bool,
    upgrading: bool,
    forwarding: Option<Forwarding>,
}

impl Requests {
    pub fn new(already_passed: usize, forwarding: Option<Forwarding>) -> Self {
        Self { expecting: Expecting::Head, already_passed, is_first: true, upgrading: false, forwarding }
    }

    /// For a caller that sees the answers, and so knows when the protocol has switched.
    pub fn without_upgrades() -> Self {
        Self { is_first: false, ..Self::new(0, None) }
    }

    pub fn awaits_upgrade(&self) -> bool {
        self.upgrading && self.expecting == Expecting::Head
    }

    pub fn upgrade_declined(&mut self) {
        self.upgrading = false;
    }

    /// Moves what has been judged from `held` to `passed`.
    pub fn pass(
        &mut self,
        held: &mut Vec<u8>,
        passed: &mut Vec<u8>,
        agrees: Agrees<'_>,
    ) -> Result<(), Violation> {
        let mut rest = held.as_slice();
        while !rest.is_empty() && !self.awaits_upgrade() {
            let step = match self.expecting {
                Expecting::Head => self.head(rest, passed, agrees)?,
                expecting => body(expecting, rest)?.inspect(|(length, _)| passed.extend(&rest[..*length])),
            };
            let Some((length, next)) = step else { break };
            (rest, self.expecting) = (&rest[length..], next);
        }
        held.drain(..held.len() - rest.len());
        Ok(())
    }

    fn head(
        &mut self,
        bytes: &[u8],
        passed: &mut Vec<u8>,
        agrees: Agrees<'_>,
    ) -> Result<Option<(usize, Expecting)>, Violation> {
        let mut headers = [const { MaybeUninit::uninit() }; MAX_HEADERS];
        let mut request = Request::new(&mut []);
        let Status::Complete(length) =
            request.parse_with_uninit_headers(bytes, &mut headers).map_err(|_| BAD_HEAD)?
        else {
            return Ok(None);
        };
        if length > super::MAX_HELD {
            return Err(Violation::TOO_LONG);
        }
        let (head, method, target) =
            (&bytes[..length], request.method.ok_or(BAD_HEAD)?, request.path.ok_or(BAD_HEAD)?);
        let only = |name: &str| {
            let mut values = request.headers.iter().filter(|header| header.name.eq_ignore_ascii_case(name));
            match (values.next(), values.next()) {
                (value, None) => {
                    value.map(|header| std::str::from_utf8(header.value).map_err(|_| BAD_HEAD)).transpose()
                }
                _ => Err(BAD_HEAD),
            }
        };
        let is_path = target.starts_with('/') || target == "*";
        let in_target = target
            .split_once("://")
            .map_or(target, |(_, rest)| rest.split(['/', '?']).next().unwrap_or(rest));
        for authority in only("host")?.into_iter().chain((!is_path).then_some(in_target)) {
            let (host, port) = split_port(authority);
            let named = Host::parse(host)
                .ok()
                .filter(|_| port.is_none_or(|port| port.parse::<u16>().is_ok()))
                .ok_or(BAD_HEAD)?;
            if !agrees(&named) {
                return Err(Violation::Names(named));
            }
        }
        let next = match (only("content-length")?, only("transfer-encoding")?) {
            (None, None) => Expecting::Head,
            (Some(length), None) => Expecting::Body(number(length, 10).ok_or(BAD_FRAMING)?),
            (None, Some(coding)) if coding.eq_ignore_ascii_case("chunked") && request.version == Some(1) => {
                Expecting::ChunkSize
            }
            _ => return Err(BAD_FRAMING),
        };
        // Only the first answer on a connection can be told from the body of an earlier one.
        self.upgrading = std::mem::take(&mut self.is_first) && only("upgrade")?.is_some();
        match &self.forwarding {
            None => passed.extend(head.get(std::mem::take(&mut self.already_passed)..).ok_or(BAD_HEAD)?),
            // The proxy would echo its own login back to TRACE.
            Some(_) if !target.starts_with('/') || method.eq_ignore_ascii_case("TRACE") => {
                return Err(BAD_HEAD);
            }
            Some(Forwarding { authority, headers }) => {
                let version = request.version.unwrap_or(1);
                passed.extend(
                    format!("{method} http://{authority}{target} HTTP/1.{version}\r\n{headers}").bytes(),
                );
                passed.extend(head.trim_ascii_start().iter().skip_while(|byte| **byte != b'\n').skip(1));
            }
        }
        Ok(Some((length, if next == Expecting::Body(0) { Expecting::Head } else { next })))
    }
}

/// How many bytes belong to the part of a body that is expected, and what comes next.
fn body(expecting: Expecting, bytes: &[u8]) -> Result<Option<(usize, Expecting)>, Violation> {
    let counted = |left: u64, more: fn(u64) -> Expecting, done: Expecting| {
        let length = left.min(bytes.len() as u64);
        Ok(Some((length as usize, if length == left { done } else { more(left - length) })))
    };
    match expecting {
        Expecting::Body(left) => return counted(left, Expecting::Body, Expecting::Head),
        Expecting::Chunk(left) => return counted(left, Expecting::Chunk, Expecting::ChunkEnd),
        _ => {}
    }
    let Some(end) = bytes.iter().position(|byte| *byte == b'\n') else { return Ok(None) };
    let line = bytes[..end].strip_suffix(b"\r").and_then(|line| std::str::from_utf8(line).ok());
    let next = match (expecting, line.filter(|line| !line.contains('\r')).ok_or(BAD_FRAMING)?) {
        (Expecting::ChunkSize, line) => {
            match number(line.split(';').next().unwrap_or(line), 16).ok_or(BAD_FRAMING)? {
                0 => Expecting::Trailers,
                size => Expecting::Chunk(size),
            }
        }
        (Expecting::ChunkEnd, "") => Expecting::ChunkSize,
        (Expecting::Trailers, "") => Expecting::Head,
        (Expecting::Trailers, line) if line.split_once(':').is_some_and(|(name, _)| !name.contains(' ')) => {
            Expecting::Trailers
        }
        _ => return Err(BAD_FRAMING),
    };
    Ok(Some((end + 1, next)))
}

fn number(digits: &str, radix: u32) -> Option<u64> {
    u64::from_str_radix(digits, radix).ok().filter(|_| !digits.starts_with('+'))
}
