//! Checks that the TLS server name and each HTTP host agree with the destination. Many hosts share an
//! address, so without this an allowed name would be a way to any of its neighbours.

mod http;
mod tls;

use std::borrow::Cow;

use gabion_policy::Host;

pub use http::Forwarding;
pub(crate) use http::Requests;

/// The most that is held back while waiting for the rest of a hello or of a request's head.
pub(crate) const MAX_HELD: usize = 64 * 1024;

#[derive(Debug, PartialEq, Eq)]
pub enum Violation {
    Names(Host),
    Malformed(&'static str),
}

impl Violation {
    pub const TOO_LONG: Self = Self::Malformed("its TLS hello or HTTP head is over 64 KiB");
}

type Agrees<'a> = &'a (dyn Fn(&Host) -> bool + Sync);

enum State {
    /// Nothing tells the protocol yet. These bytes have been passed on: they are less than a request line,
    /// so no HTTP server acts on them, and another protocol may be waiting for its answer.
    Unknown(Vec<u8>),
    Tls,
    Http(http::Requests),
    Opaque,
}

pub struct Inspector<'a> {
    state: State,
    held: Vec<u8>,
    /// On ports 80 and 443, what merely resembles TLS or HTTP is refused, and not passed.
    strict: bool,
    agrees: Agrees<'a>,
}

impl<'a> Inspector<'a> {
    pub fn new(port: u16, forwarding: Option<Forwarding>, agrees: Agrees<'a>) -> Self {
        let state =
            forwarding.map_or(State::Unknown(Vec::new()), |to| State::Http(http::Requests::new(0, Some(to))));
        Self { state, held: Vec::new(), strict: [80, 443].contains(&port), agrees }
    }

    pub fn opaque() -> Self {
        Self { state: State::Opaque, held: Vec::new(), strict: false, agrees: &|_| true }
    }

    /// Whether it will pass everything from now on.
    pub fn has_finished(&self) -> bool {
        matches!(self.state, State::Opaque) && self.held.is_empty()
    }

    /// Whether nothing more can be judged until the server has answered a request to switch protocols.
    pub fn awaits_upgrade(&self) -> bool {
        matches!(&self.state, State::Http(requests) if requests.awaits_upgrade())
    }

    pub fn upgraded(&mut self, switched: bool) {
        match &mut self.state {
            State::Http(requests) if !switched => requests.upgrade_declined(),
            state => *state = State::Opaque,
        }
    }

    /// Takes what the sandbox sent, and returns what may go to the server now.
    pub fn pass<'d>(&mut self, data: &'d [u8]) -> Result<Cow<'d, [u8]>, Violation> {
        if self.has_finished() {
            return Ok(data.into());
        }
        self.held.extend(data);
        let mut passed = Vec::new();
        loop {
            let next = match &mut self.state {
                State::Unknown(seen) => recognize(seen, &mut self.held, &mut passed, self.strict)?,
                State::Tls => match tls::server_name(&self.held)? {
                    Some(Some(named)) if !(self.agrees)(&named) => return Err(Violation::Names(named)),
                    hello => hello.map(|_| State::Opaque),
                },
                State::Http(requests) => {
                    requests.pass(&mut self.held, &mut passed, self.agrees).map(|()| None)?
                }
                State::Opaque => {
                    passed.append(&mut self.held);
                    None
                }
            };
            match next {
                Some(state) => self.state = state,
                None if self.held.len() > MAX_HELD && !self.awaits_upgrade() => {
                    return Err(Violation::TOO_LONG);
                }
                None => return Ok(passed.into()),
            }
        }
    }
}

/// The next state, once the first bytes tell the protocol.
fn recognize(
    seen: &mut Vec<u8>,
    held: &mut Vec<u8>,
    passed: &mut Vec<u8>,
    strict: bool,
) -> Result<Option<State>, Violation> {
    let lenient = |what| if strict { Err(Violation::Malformed(what)) } else { Ok(Some(State::Opaque)) };
    match (seen.is_empty(), held.as_slice()) {
        // Some servers take a hello whatever its record's version.
        (true, [0x16, 3, ..] | [0x16, _, _, _, _, 1, ..]) => return Ok(Some(State::Tls)),
        (true, [0x16, rest @ ..]) if rest.len() < 5 => return Ok(None),
        (true, [0x14..=0x18, ..]) => return lenient("it starts with a TLS record that is not a hello"),
        _ => {}
    }
    // Servers skip blank lines before a request.
    let is_blank = seen.trim_ascii().is_empty();
    let blanks = if is_blank { held.len() - held.trim_ascii_start().len() } else { 0 };
    let Some(end) = held[blanks..].iter().position(|byte| *byte == b'\n') else {
        if seen.len() + held.len() > MAX_HELD {
            return lenient("its first line is over 64 KiB");
        }
        seen.extend(held.iter());
        passed.append(held);
        return Ok(None);
    };
    let line = [seen.as_slice(), &held[..blanks + end]].concat();
    if line.trim_ascii_start().starts_with(b"PRI * HTTP/2") {
        return lenient("the host of unencrypted HTTP/2 cannot be checked");
    }
    // Only the method tells, since servers take any bytes in a path.
    let mut method = line.trim_ascii_start().iter().take(8).take_while(|byte| !byte.is_ascii_whitespace());
    let is_binary = !method.all(u8::is_ascii_graphic);
    let has_version = line.windows(5).any(|word| word.eq_ignore_ascii_case(b"HTTP/"));
    if (is_binary && !strict) || !(has_version || is_simple_request(&line, strict)) {
        return Ok(Some(State::Opaque));
    }
    held.splice(..0, seen.iter().copied());
    Ok(Some(State::Http(http::Requests::new(seen.len(), None))))
}

/// HTTP/0.9 has no version, and nginx takes the host from its target.
fn is_simple_request(line: &[u8], strict: bool) -> bool {
    let target = line
        .trim_ascii_start()
        .strip_prefix(b"GET")
        .filter(|rest| rest.first().is_some_and(u8::is_ascii_whitespace));
    target.map(<[u8]>::trim_ascii_start).is_some_and(|target| {
        (strict && target.starts_with(b"/")) || target.windows(3).any(|word| word == b"://")
    })
}

#[cfg(test)]
mod tests;
