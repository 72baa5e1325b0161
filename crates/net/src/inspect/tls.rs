//! Finds the server name in a TLS client hello, which may be spread over several records.

use gabion_policy::Host;

use super::Violation;

const HANDSHAKE: u8 = 0x16;
const CLIENT_HELLO: u8 = 1;
const SERVER_NAME: usize = 0;
const MALFORMED: Violation = Violation::Malformed("its TLS hello is malformed");

struct Cursor<'a>(&'a [u8]);

impl<'a> Cursor<'a> {
    fn take(&mut self, count: usize) -> Option<&'a [u8]> {
        self.0.split_off(..count)
    }

    fn number(&mut self, width: usize) -> Option<usize> {
        Some(self.take(width)?.iter().fold(0, |value, byte| value << 8 | usize::from(*byte)))
    }

    /// Bytes that follow their own length.
    fn sized(&mut self, width: usize) -> Option<Cursor<'a>> {
        let length = self.number(width)?;
        self.take(length).map(Cursor)
    }
}

/// `None` until the hello is whole, and then its name if it has one.
pub(super) fn server_name(bytes: &[u8]) -> Result<Option<Option<Host>>, Violation> {
    let mut records = Cursor(bytes);
    let mut handshake = Vec::new();
    while let Some((header, record)) = records.take(3).zip(records.sized(2)) {
        handshake.extend(record.0);
        if header[0] != HANDSHAKE || handshake.first() != Some(&CLIENT_HELLO) {
            return Err(MALFORMED);
        }
        if let Some(hello) = Cursor(&handshake[1..]).sized(3) {
            return name_in(hello).map(Some).ok_or(MALFORMED);
        }
    }
    Ok(None)
}

/// `None` if it is malformed, or has two names, of which servers might pick either.
fn name_in(mut hello: Cursor<'_>) -> Option<Option<Host>> {
    // The version and the random bytes, then the session, the ciphers and the compression methods.
    hello.take(34)?;
    for width in [1, 2, 1] {
        hello.sized(width)?;
    }
    let mut extensions = if hello.0.is_empty() { Cursor(&[]) } else { hello.sized(2)? };
    let mut found = None;
    while !extensions.0.is_empty() {
        let (kind, mut body) = (extensions.number(2)?, extensions.sized(2)?);
        if kind == SERVER_NAME {
            let mut list = body.sized(2)?;
            let (_, name) = (list.take(1)?, list.sized(2)?);
            if found.is_some() || !list.0.is_empty() || !body.0.is_empty() {
                return None;
            }
            found = Some(Host::parse(std::str::from_utf8(name.0).ok()?).ok()?);
        }
    }
    hello.0.is_empty().then_some(found)
}
