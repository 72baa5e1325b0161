//! Finds the server name in a TLS client hello, which may be spread over several records.
//!
//! RFC 8446 has the format of records (section 5.1) and of the hello (section 4.1.2). RFC 6066, section 3, has that of
//! the server name.

use gabion_policy::Host;

use super::Violation;

const HANDSHAKE_RECORD: u8 = 0x16;
const CLIENT_HELLO: u8 = 1;
const SERVER_NAME_EXTENSION: usize = 0;

pub(super) enum Hello {
    /// More of the hello has yet to come.
    Incomplete,
    Complete {
        server_name: Option<Host>,
    },
}

/// The bytes that are left to parse. Each method returns `None` if there are too few.
struct Cursor<'a>(&'a [u8]);

impl<'a> Cursor<'a> {
    fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn take(&mut self, count: usize) -> Option<&'a [u8]> {
        self.0.split_off(..count)
    }

    /// Takes a big-endian number of `width` bytes.
    fn take_number(&mut self, width: usize) -> Option<usize> {
        Some(self.take(width)?.iter().fold(0, |value, byte| value << 8 | usize::from(*byte)))
    }

    /// Takes a length of `width` bytes, and then that many bytes, which TLS calls a vector.
    fn take_vector(&mut self, width: usize) -> Option<Cursor<'a>> {
        let length = self.take_number(width)?;
        self.take(length).map(Cursor)
    }
}

/// Parses the hello at the start of what a client has sent so far.
pub(super) fn parse_hello(bytes: &[u8]) -> Result<Hello, Violation> {
    let mut records = Cursor(bytes);
    let mut handshake = Vec::new();
    while let Some(type_and_version) = records.take(3)
        && let Some(fragment) = records.take_vector(2)
    {
        handshake.extend(fragment.0);
        if type_and_version[0] != HANDSHAKE_RECORD || handshake.first() != Some(&CLIENT_HELLO) {
            return Err(Violation::MALFORMED_HELLO);
        }
        if let Some(body) = Cursor(&handshake[1..]).take_vector(3) {
            return parse_body(body).ok_or(Violation::MALFORMED_HELLO);
        }
    }
    Ok(Hello::Incomplete)
}

/// Returns `None` if the hello is malformed, or has two names, of which servers might pick either.
fn parse_body(mut body: Cursor<'_>) -> Option<Hello> {
    let _version_and_random = body.take(34)?;
    let _session_id = body.take_vector(1)?;
    let _cipher_suites = body.take_vector(2)?;
    let _compression_methods = body.take_vector(1)?;
    let mut extensions = if body.is_empty() { Cursor(&[]) } else { body.take_vector(2)? };
    if !body.is_empty() {
        return None;
    }
    let mut server_name = None;
    while !extensions.is_empty() {
        let extension_type = extensions.take_number(2)?;
        let extension = extensions.take_vector(2)?;
        if extension_type == SERVER_NAME_EXTENSION {
            if server_name.is_some() {
                return None;
            }
            server_name = Some(parse_server_name(extension)?);
        }
    }
    Some(Hello::Complete { server_name })
}

/// Returns `None` unless the extension holds exactly one valid name.
fn parse_server_name(mut extension: Cursor<'_>) -> Option<Host> {
    let mut list = extension.take_vector(2)?;
    let _name_type = list.take(1)?;
    let name = list.take_vector(2)?;
    if !list.is_empty() || !extension.is_empty() {
        return None;
    }
    Host::parse(std::str::from_utf8(name.0).ok()?).ok()
}
