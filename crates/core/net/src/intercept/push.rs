//! Reads the start of a git push, which lists the refs that it would change. `gitprotocol-pack(5)` has the format.

use gabion_policy::RefUpdate;
use http_body_util::BodyExt;
use hyper::body::{Body, Bytes};

const MAX_REF_LIST_SIZE: usize = 1 << 20;
const MAX_REF_NAME_LENGTH: usize = 1024;
/// A rejection gives its reason for this many refs.
const MAX_EXPLAINED_REFS: usize = 32;
/// Each packet starts with its length, in this many hexadecimal digits. The length counts those too.
const LENGTH_DIGITS: usize = 4;
/// The packet that ends a list.
const FLUSH_PACKET: &[u8] = b"0000";
/// A packet on a side band has at most 1000 bytes, with its length and the number of its band.
const MAX_SIDE_BAND_DATA: usize = 995;
const DATA_BAND: u8 = 1;
const MALFORMED: &str = "it is not a push as git sends one";

/// What a git push asks for.
#[derive(Default)]
pub struct Push {
    pub updates: Vec<RefUpdate>,
    /// What the client says that it understands, which decides the form of a rejection.
    capabilities: Vec<String>,
}

enum Packet<'a> {
    /// More of the packet has yet to come.
    Incomplete,
    Flush,
    Line(&'a [u8]),
}

impl Push {
    /// Reads up to the end of the list of refs, and also returns the bytes that it has read of `body`. The error says
    /// why the push cannot be checked.
    pub async fn read(body: &mut (impl Body<Data = Bytes> + Unpin)) -> Result<(Self, Bytes), &'static str> {
        let mut push = Self::default();
        let mut buffer = Vec::new();
        let mut parsed = 0;
        loop {
            match parse_packet(&buffer[parsed..])? {
                Packet::Flush => break,
                Packet::Line(line) => {
                    push.add_line(line)?;
                    parsed += LENGTH_DIGITS + line.len();
                }
                Packet::Incomplete if buffer.len() > MAX_REF_LIST_SIZE => {
                    return Err("its list of refs is over 1 MiB");
                }
                Packet::Incomplete => {
                    let frame = body.frame().await.and_then(Result::ok).ok_or(MALFORMED)?;
                    buffer.extend(frame.into_data().map_err(|_| MALFORMED)?);
                }
            }
        }
        // Git sends an empty push to try its login. Nothing may follow that, since a server could read on after it.
        if push.updates.is_empty() && (buffer.len() > parsed + FLUSH_PACKET.len() || !read_end(body).await) {
            return Err(MALFORMED);
        }
        Ok((push, buffer.into()))
    }

    fn add_line(&mut self, line: &[u8]) -> Result<(), &'static str> {
        let line = std::str::from_utf8(line.strip_suffix(b"\n").unwrap_or(line)).map_err(|_| MALFORMED)?;
        let (command, capabilities) = line.split_once('\0').unwrap_or((line, ""));
        if capabilities.contains("push-options") {
            return Err("push options can make a server merge, so they are not passed on");
        }
        if self.updates.is_empty() {
            self.capabilities = capabilities.split(' ').map(str::to_owned).collect();
        }
        match command.split(' ').collect::<Vec<_>>()[..] {
            ["push-cert"] => Err("a signed push cannot be checked"),
            ["shallow", id] if is_object_id(id) && command == line => Ok(()),
            [old, new, name]
                if is_object_id(old) && is_object_id(new) && old.len() == new.len() && is_ref_name(name) =>
            {
                let is_deletion = new.bytes().all(|digit| digit == b'0');
                self.updates.push(RefUpdate { name: name.to_owned(), is_deletion });
                Ok(())
            }
            _ => Err(MALFORMED),
        }
    }

    /// Returns the report with which a server would refuse the push, and which git shows to its user. Returns `None`
    /// if the client asked for no report.
    pub fn rejection(&self, reason: &str) -> Option<Vec<u8>> {
        if !self.has_capability("report-status") {
            return None;
        }
        let mut report = encode_packet(b"unpack ok\n");
        for (index, update) in self.updates.iter().enumerate() {
            let reason = if index < MAX_EXPLAINED_REFS { reason } else { "likewise" };
            report.extend(encode_packet(format!("ng {} gabion: {reason}\n", update.name).as_bytes()));
        }
        report.extend(FLUSH_PACKET);
        if !self.has_capability("side-band") {
            return Some(report);
        }
        let mut on_side_band = Vec::new();
        for chunk in report.chunks(MAX_SIDE_BAND_DATA) {
            on_side_band.extend(encode_packet(&[&[DATA_BAND], chunk].concat()));
        }
        on_side_band.extend(FLUSH_PACKET);
        Some(on_side_band)
    }

    /// Whether the client has this capability, or a later version of it, such as `side-band-64k`.
    fn has_capability(&self, prefix: &str) -> bool {
        self.capabilities.iter().any(|capability| capability.starts_with(prefix))
    }
}

/// Reads one more frame, and returns whether the body had ended or that was an empty data frame. Trailers give false.
async fn read_end(body: &mut (impl Body<Data = Bytes> + Unpin)) -> bool {
    match body.frame().await {
        None => true,
        Some(Ok(frame)) => frame.data_ref().is_some_and(Bytes::is_empty),
        Some(Err(_)) => false,
    }
}

/// An id is a SHA-1 or a SHA-256 digest.
fn is_object_id(id: &str) -> bool {
    [40, 64].contains(&id.len()) && id.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn is_ref_name(name: &str) -> bool {
    name.starts_with("refs/")
        && name.len() <= MAX_REF_NAME_LENGTH
        && name.split('/').all(|part| !part.is_empty() && !part.starts_with('.'))
        && !name.contains("..")
        && !name.contains(|character: char| character.is_control() || "~^:?*[\\".contains(character))
}

/// Parses the packet at the start of `bytes`.
fn parse_packet(bytes: &[u8]) -> Result<Packet<'_>, &'static str> {
    let Some(digits) = bytes.first_chunk::<LENGTH_DIGITS>() else { return Ok(Packet::Incomplete) };
    let mut length = 0;
    for digit in digits {
        length = length * 16 + char::from(*digit).to_digit(16).ok_or(MALFORMED)? as usize;
    }
    match length {
        0 => Ok(Packet::Flush),
        1..=LENGTH_DIGITS => Err(MALFORMED),
        _ => Ok(bytes.get(LENGTH_DIGITS..length).map_or(Packet::Incomplete, Packet::Line)),
    }
}

fn encode_packet(data: &[u8]) -> Vec<u8> {
    [format!("{:04x}", data.len() + LENGTH_DIGITS).as_bytes(), data].concat()
}
