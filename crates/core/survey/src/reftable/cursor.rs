//! Reads the fields of a table's records. Every read returns `None` if the bytes are too few or damaged.

use gabion_base::hex;

use super::LogEntry;

const MAX_KEY_LENGTH: usize = 4096;

/// The bytes that are still to be read.
pub(super) struct Cursor<'a>(pub &'a [u8]);

impl<'a> Cursor<'a> {
    /// Leaves out the list of restart points at the end of `block`.
    pub fn over_records(block: &'a [u8]) -> Option<Self> {
        let (rest, count) = block.split_last_chunk::<2>()?;
        let length = rest.len().checked_sub(3 * usize::from(u16::from_be_bytes(*count)))?;
        Some(Self(&rest[..length]))
    }

    pub fn bytes(&mut self, length: usize) -> Option<&'a [u8]> {
        self.0.split_off(..length)
    }

    /// Reads an integer of `length` bytes, with its highest byte first.
    pub fn number(&mut self, length: usize) -> Option<u64> {
        Some(self.bytes(length)?.iter().fold(0, |number, byte| number << 8 | u64::from(*byte)))
    }

    pub fn varint(&mut self) -> Option<u64> {
        let (value, length) = crate::git_varint::decode(self.0)?;
        self.bytes(length)?;
        Some(value as u64)
    }

    pub fn string(&mut self) -> Option<&'a [u8]> {
        let length = self.varint()?;
        self.bytes(length as usize)
    }

    /// Reads what follows the key of a log's record. The message is last.
    pub fn log_entry(&mut self, id_length: usize) -> Option<LogEntry> {
        let old = hex(self.bytes(id_length)?);
        let new = hex(self.bytes(id_length)?);
        let _author = self.string()?;
        let _address = self.string()?;
        let seconds = self.varint()?;
        let _zone = self.bytes(2)?;
        Some(LogEntry { old, new, seconds, message: self.string()?.to_vec() })
    }

    /// Turns the previous record's key into this one's, and returns the record's kind.
    pub fn key(&mut self, key: &mut Vec<u8>) -> Option<u64> {
        let shared = self.varint()? as usize;
        let suffix_and_kind = self.varint()?;
        if shared > key.len() {
            return None;
        }
        key.truncate(shared);
        key.extend(self.bytes((suffix_and_kind >> 3) as usize)?);
        if key.len() > MAX_KEY_LENGTH {
            return None;
        }
        Some(suffix_and_kind & 7)
    }
}
