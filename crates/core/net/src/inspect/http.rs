//! Follows the requests on a plain HTTP/1 connection, so that the host of each one is checked.
//!
//! Framing that two servers could read differently is refused, since a second request could hide in it. RFC 9112 has
//! the rules for the length of a body (section 6) and for chunks (section 7.1).

use std::mem::MaybeUninit;

use gabion_policy::{Host, split_port};
use httparse::{Request, Status};

use super::{HostCheck, MAX_HEAD_SIZE, Violation};

const MAX_HEADERS: usize = 256;
const BAD_HEAD: Violation = Violation::Malformed("its HTTP request is malformed");
const BAD_FRAMING: Violation = Violation::Malformed("the length of its HTTP request is ambiguous");

/// How to rewrite requests for a proxy that forwards them, and so needs the destination in each.
pub struct Forwarding {
    /// The destination's host and port.
    pub authority: String,
    /// The header line with the proxy's login, with its line ending. It is empty if there is no login.
    pub headers: String,
}

impl Forwarding {
    /// Returns the name and the value of the header with the proxy's login.
    pub(crate) fn login_header(&self) -> Option<(&str, &str)> {
        self.headers.trim_end().split_once(": ")
    }
}

/// The part of a request that comes next.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Expecting {
    Head,
    /// This many bytes of a body with a `Content-Length`.
    Body(u64),
    ChunkSize,
    /// This many bytes of a chunk's data.
    Chunk(u64),
    /// The line ending after a chunk's data.
    ChunkEnd,
    Trailers,
}

/// A part of a request that has been checked.
struct Parsed {
    length: usize,
    next: Expecting,
}

/// Checks the requests of one connection, in the order in which they come.
pub(crate) struct RequestChecker {
    expecting: Expecting,
    /// How much of the first head was passed on before it was known to be one.
    already_passed: usize,
    /// Whether the next request may switch protocols. Only the first may, because only the first response on a
    /// connection can be told from the body of an earlier one without parsing them.
    may_upgrade: bool,
    is_upgrading: bool,
    forwarding: Option<Forwarding>,
}

impl RequestChecker {
    pub fn new(already_passed: usize, forwarding: Option<Forwarding>) -> Self {
        Self {
            expecting: Expecting::Head,
            already_passed,
            may_upgrade: true,
            is_upgrading: false,
            forwarding,
        }
    }

    /// Makes a checker that never waits for an upgrade. It is for a caller that reads the responses, and so knows when
    /// the protocol has switched.
    pub fn without_upgrades() -> Self {
        Self { may_upgrade: false, ..Self::new(0, None) }
    }

    /// Whether a whole request to switch protocols has passed, and its answer is still unknown.
    pub fn awaits_upgrade(&self) -> bool {
        self.is_upgrading && self.expecting == Expecting::Head
    }

    /// Goes on with HTTP, since the server declined to switch protocols.
    pub fn cancel_upgrade(&mut self) {
        self.is_upgrading = false;
    }

    /// Moves as much as can be checked now from `pending` to `passed`.
    pub fn pass(
        &mut self,
        pending: &mut Vec<u8>,
        passed: &mut Vec<u8>,
        check_host: HostCheck<'_>,
    ) -> Result<(), Violation> {
        let mut rest = pending.as_slice();
        while !rest.is_empty() && !self.awaits_upgrade() {
            let parsed = match self.expecting {
                Expecting::Head => self.pass_head(rest, passed, check_host)?,
                expecting => pass_body_part(expecting, rest, passed)?,
            };
            let Some(parsed) = parsed else { break };
            rest = &rest[parsed.length..];
            self.expecting = parsed.next;
        }
        pending.drain(..pending.len() - rest.len());
        Ok(())
    }

    /// Checks the head at the start of `bytes`, and adds it to `passed`. Returns `None` if it is not complete yet.
    fn pass_head(
        &mut self,
        bytes: &[u8],
        passed: &mut Vec<u8>,
        check_host: HostCheck<'_>,
    ) -> Result<Option<Parsed>, Violation> {
        let mut headers = [const { MaybeUninit::uninit() }; MAX_HEADERS];
        let mut request = Request::new(&mut []);
        let status = request.parse_with_uninit_headers(bytes, &mut headers).map_err(|_| BAD_HEAD)?;
        let Status::Complete(length) = status else { return Ok(None) };
        if length > MAX_HEAD_SIZE {
            return Err(Violation::TOO_LONG);
        }
        let head = &bytes[..length];
        let method = request.method.ok_or(BAD_HEAD)?;
        let target = request.path.ok_or(BAD_HEAD)?;

        if let Some(authority) = single_header(&request, "host")? {
            check_authority(authority, check_host)?;
        }
        if let Some(authority) = authority_in_target(target) {
            check_authority(authority, check_host)?;
        }
        let next = part_after_head(&request)?;
        let may_upgrade = std::mem::take(&mut self.may_upgrade);
        self.is_upgrading = may_upgrade && single_header(&request, "upgrade")?.is_some();

        if let Some(Forwarding { authority, headers }) = &self.forwarding {
            // The proxy would echo its own login back to TRACE.
            if !target.starts_with('/') || method.eq_ignore_ascii_case("TRACE") {
                return Err(BAD_HEAD);
            }
            let version = request.version.unwrap_or(1);
            passed
                .extend(format!("{method} http://{authority}{target} HTTP/1.{version}\r\n{headers}").bytes());
            let after_request_line =
                head.trim_ascii_start().iter().skip_while(|byte| **byte != b'\n').skip(1);
            passed.extend(after_request_line);
        } else {
            let already_passed = std::mem::take(&mut self.already_passed);
            passed.extend(head.get(already_passed..).ok_or(BAD_HEAD)?);
        }
        Ok(Some(Parsed { length, next }))
    }
}

/// Returns the value of a header, if the request has it. A header that comes twice, or is not UTF-8, is refused.
fn single_header<'a>(request: &Request<'_, 'a>, name: &str) -> Result<Option<&'a str>, Violation> {
    let mut matching = request.headers.iter().filter(|header| header.name.eq_ignore_ascii_case(name));
    let Some(header) = matching.next() else { return Ok(None) };
    if matching.next().is_some() {
        return Err(BAD_HEAD);
    }
    std::str::from_utf8(header.value).map(Some).map_err(|_| BAD_HEAD)
}

/// Returns the host and port of a target that is a whole URL, or that is the target of a `CONNECT`.
fn authority_in_target(target: &str) -> Option<&str> {
    if target.starts_with('/') || target == "*" {
        return None;
    }
    match target.split_once("://") {
        Some((_, rest)) => rest.split(['/', '?']).next(),
        None => Some(target),
    }
}

fn check_authority(authority: &str, check_host: HostCheck<'_>) -> Result<(), Violation> {
    let (host, port) = split_port(authority);
    let host = Host::parse(host).map_err(|_| BAD_HEAD)?;
    if port.is_some_and(|port| port.parse::<u16>().is_err()) {
        return Err(BAD_HEAD);
    }
    if !check_host(&host) {
        return Err(Violation::OtherHost(host));
    }
    Ok(())
}

/// Returns what follows a request's head: its body, or the next head if it has no body.
fn part_after_head(request: &Request<'_, '_>) -> Result<Expecting, Violation> {
    let content_length = single_header(request, "content-length")?;
    let transfer_encoding = single_header(request, "transfer-encoding")?;
    match (content_length, transfer_encoding) {
        (None, None) => Ok(Expecting::Head),
        (Some(length), None) => match parse_length(length, 10)? {
            0 => Ok(Expecting::Head),
            length => Ok(Expecting::Body(length)),
        },
        (None, Some(coding)) if coding.eq_ignore_ascii_case("chunked") && request.version == Some(1) => {
            Ok(Expecting::ChunkSize)
        }
        _ => Err(BAD_FRAMING),
    }
}

/// Checks the part of a body at the start of `bytes`, and adds it to `passed`. Returns `None` if that part is a line,
/// and is not complete yet.
fn pass_body_part(
    expecting: Expecting,
    bytes: &[u8],
    passed: &mut Vec<u8>,
) -> Result<Option<Parsed>, Violation> {
    let available = bytes.len() as u64;
    let parsed = match expecting {
        Expecting::Body(left) if left > available => {
            Parsed { length: bytes.len(), next: Expecting::Body(left - available) }
        }
        Expecting::Body(left) => Parsed { length: left as usize, next: Expecting::Head },
        Expecting::Chunk(left) if left > available => {
            Parsed { length: bytes.len(), next: Expecting::Chunk(left - available) }
        }
        Expecting::Chunk(left) => Parsed { length: left as usize, next: Expecting::ChunkEnd },
        _ => {
            let Some(end) = bytes.iter().position(|byte| *byte == b'\n') else { return Ok(None) };
            Parsed { length: end + 1, next: part_after_line(expecting, &bytes[..end])? }
        }
    };
    passed.extend(&bytes[..parsed.length]);
    Ok(Some(parsed))
}

/// Checks a line of a chunked body, which comes without its line feed, and returns what follows it.
fn part_after_line(expecting: Expecting, line: &[u8]) -> Result<Expecting, Violation> {
    let line = line.strip_suffix(b"\r").ok_or(BAD_FRAMING)?;
    let line = std::str::from_utf8(line).map_err(|_| BAD_FRAMING)?;
    if line.contains('\r') {
        return Err(BAD_FRAMING);
    }
    let is_field = line.split_once(':').is_some_and(|(name, _)| !name.contains(' '));
    match expecting {
        Expecting::ChunkSize => {
            let without_extensions = line.split(';').next().unwrap_or(line);
            match parse_length(without_extensions, 16)? {
                0 => Ok(Expecting::Trailers),
                size => Ok(Expecting::Chunk(size)),
            }
        }
        Expecting::ChunkEnd if line.is_empty() => Ok(Expecting::ChunkSize),
        Expecting::Trailers if line.is_empty() => Ok(Expecting::Head),
        Expecting::Trailers if is_field => Ok(Expecting::Trailers),
        _ => Err(BAD_FRAMING),
    }
}

fn parse_length(digits: &str, radix: u32) -> Result<u64, Violation> {
    // Rust's parser takes a leading plus sign, and HTTP does not.
    if digits.starts_with('+') {
        return Err(BAD_FRAMING);
    }
    u64::from_str_radix(digits, radix).map_err(|_| BAD_FRAMING)
}
