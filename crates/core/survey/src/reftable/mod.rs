//! Reads and writes git's reftable format, which keeps refs and reflogs in a stack of binary tables.
//!
//! `reftable/tables.list` names the tables, oldest first, and a later record replaces an earlier one of the same key. A
//! table has a header, blocks of refs, optional indexes, compressed blocks of log entries, and a footer that says where
//! each section starts. Anyone may have written a table, so every length is checked.

mod cursor;
mod redact;
mod write;

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io::Read;
use std::ops::Range;
use std::path::Path;

use cursor::Cursor;
use gabion_base::hex;
pub use redact::redact;
pub use write::Update;

/// The file in a git directory that names the tables.
pub const LIST: &str = "reftable/tables.list";
/// The limit for one table, and for all the log entries of a stack once they are inflated.
pub const MAX_SIZE: u64 = 256 << 20;
const MAX_TABLES: usize = 10_000;
/// Five offsets and a checksum follow the footer's copy of the header.
const FOOTER_TAIL: usize = 5 * 8 + 4;

// The first byte of a block says what it holds.
const REF_BLOCK: u8 = b'r';
const LOG_BLOCK: u8 = b'g';

// These are the kinds of a ref's record.
const REF_DELETION: u64 = 0;
const REF_ID: u64 = 1;
/// The record also has the id that an annotated tag leads to.
const REF_PEELED_ID: u64 = 2;
const REF_SYMBOLIC: u64 = 3;

/// One entry of a reflog: a ref moved from the id `old` to `new`, at `seconds` since the epoch.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LogEntry {
    pub old: String,
    pub new: String,
    pub seconds: u64,
    pub message: Vec<u8>,
}

/// Which sections of a table to read. Logs take much longer, since they are compressed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sections {
    Refs,
    RefsAndLogs,
}

/// What a stack of tables says as a whole.
#[derive(Debug, Default)]
pub struct Tables {
    /// Each value is an object id, or `ref: ` and a name.
    pub refs: BTreeMap<String, String>,
    /// The logs, by the ref's name and then by the number of the update.
    pub logs: BTreeMap<String, BTreeMap<u64, LogEntry>>,
    /// The number of the latest update in any table.
    pub last_update: u64,
    pub uses_sha256: bool,
    /// How many bytes of logs have been inflated so far.
    log_size: u64,
}

impl Tables {
    /// Reads a whole stack. `read` is given a path in the git directory. Returns `None` if a table is missing or damaged.
    pub fn read(read: impl Fn(&str) -> Option<Vec<u8>>, sections: Sections) -> Option<Self> {
        let list = String::from_utf8(read(LIST)?).ok()?;
        let mut tables = Self::default();
        for (number, name) in list.lines().enumerate() {
            if number >= MAX_TABLES || name.contains('/') {
                return None;
            }
            tables.add(&read(&format!("reftable/{name}"))?, sections)?;
        }
        Some(tables)
    }

    /// Puts one more table on the stack. Returns `None` if it is damaged.
    pub fn add(&mut self, table: &[u8], sections: Sections) -> Option<()> {
        let table = Table::parse(table)?;
        self.uses_sha256 = table.uses_sha256;
        self.last_update = self.last_update.max(table.last_update);
        for block in &table.ref_blocks {
            self.add_refs(&table.body[block.clone()])?;
        }
        if sections == Sections::RefsAndLogs {
            for block in table.log_blocks(MAX_SIZE - self.log_size)? {
                self.log_size += block.len() as u64;
                self.add_logs(&block)?;
            }
        }
        Some(())
    }

    fn id_length(&self) -> usize {
        if self.uses_sha256 { 32 } else { 20 }
    }

    fn add_refs(&mut self, block: &[u8]) -> Option<()> {
        let mut records = Cursor::over_records(block)?;
        let mut key = Vec::new();
        while !records.0.is_empty() {
            let kind = records.key(&mut key)?;
            let _update = records.varint()?;
            let value = match kind {
                REF_DELETION => None,
                REF_ID => Some(hex(records.bytes(self.id_length())?)),
                REF_PEELED_ID => Some(hex(&records.bytes(2 * self.id_length())?[..self.id_length()])),
                REF_SYMBOLIC => Some(format!("ref: {}", String::from_utf8_lossy(records.string()?))),
                _ => return None,
            };
            let Ok(name) = std::str::from_utf8(&key) else { continue };
            match value {
                Some(value) => self.refs.insert(name.to_owned(), value),
                None => self.refs.remove(name),
            };
        }
        Some(())
    }

    fn add_logs(&mut self, block: &[u8]) -> Option<()> {
        let mut records = Cursor::over_records(block)?;
        let mut key = Vec::new();
        while !records.0.is_empty() {
            let is_deletion = records.key(&mut key)? == 0;
            // The key is the name, a zero, and the inverted number of the update, so that the newest entry sorts first.
            let (name, inverted) = key.split_last_chunk::<8>()?;
            let name = name.strip_suffix(b"\0")?;
            let update = !u64::from_be_bytes(*inverted);
            let id_length = self.id_length();
            let log = self.logs.entry(String::from_utf8_lossy(name).into_owned()).or_default();
            if is_deletion {
                log.remove(&update);
                continue;
            }
            let mut entry = records.log_entry(id_length)?;
            entry.message.truncate(entry.message.trim_ascii_end().len());
            log.insert(update, entry);
        }
        Some(())
    }

    /// Returns a ref's log, with its lines as a file of a reflog has them. Who made each change is left out.
    pub fn log_as_text(&self, name: &str) -> Vec<u8> {
        let mut text = Vec::new();
        for entry in self.logs.get(name).into_iter().flat_map(BTreeMap::values) {
            // An entry with no ids only records that the log exists.
            if entry.old.bytes().chain(entry.new.bytes()).any(|digit| digit != b'0') {
                text.extend(format!("{} {} <> {} +0000\t", entry.old, entry.new, entry.seconds).bytes());
                text.extend(entry.message.iter().filter(|byte| **byte != b'\n'));
                text.push(b'\n');
            }
        }
        text
    }
}

/// The sections of one table.
struct Table<'a> {
    uses_sha256: bool,
    last_update: u64,
    header: &'a [u8],
    /// All but the footer.
    body: &'a [u8],
    /// Where the index of the refs, the objects, their index, the logs and their index start.
    offsets: &'a [u8],
    /// Where the records of each block of refs are in the body.
    ref_blocks: Vec<Range<usize>>,
    /// Where the blocks of logs start in the body, if there are any.
    logs_start: usize,
}

impl<'a> Table<'a> {
    fn parse(table: &'a [u8]) -> Option<Self> {
        let mut cursor = Cursor(table.strip_prefix(b"REFT")?);
        let version = cursor.number(1)?;
        let _block_size = cursor.number(3)?;
        let _first_update = cursor.number(8)?;
        let last_update = cursor.number(8)?;
        let uses_sha256 = match version {
            1 => false,
            2 => cursor.bytes(4)? == b"s256",
            _ => return None,
        };
        let header = &table[..table.len() - cursor.0.len()];
        let (body, footer) = table.split_at(table.len().checked_sub(header.len() + FOOTER_TAIL)?);
        let (checked, checksum) = footer.split_last_chunk::<4>()?;
        if crc32(checked) != u32::from_be_bytes(*checksum) {
            return None;
        }

        // The first block includes the file's header, and counts it in its length.
        let mut skipped = header.len();
        let mut start = 0;
        let mut ref_blocks = Vec::new();
        while body.get(start + skipped) == Some(&REF_BLOCK) {
            let length = Cursor(body.get(start + skipped + 1..)?).number(3)? as usize;
            let records = start + skipped + 4..start + length;
            body.get(records.clone())?;
            ref_blocks.push(records);
            start += length;
            // Zeros may pad a block.
            start += body[start..].iter().take_while(|byte| **byte == 0).count();
            skipped = 0;
        }
        let offsets = &checked[header.len()..];
        let logs_start = match Cursor(&offsets[3 * 8..]).number(8)? {
            0 => start + skipped,
            offset => offset as usize,
        };
        Some(Self { uses_sha256, last_update, header, body, offsets, ref_blocks, logs_start })
    }

    /// Returns how many bytes the length of a block at `start` counts before the block's records.
    fn block_overhead(&self, start: usize) -> usize {
        if start == self.header.len() { start + 4 } else { 4 }
    }

    /// Inflates each block of logs. Returns `None` if one is damaged, or if they are larger than `room` together.
    fn log_blocks(&self, mut room: u64) -> Option<Vec<Vec<u8>>> {
        let mut start = self.logs_start;
        let mut blocks = Vec::new();
        while self.body.get(start) == Some(&LOG_BLOCK) {
            let mut block = Cursor(&self.body[start + 1..]);
            let length = block.number(3)?.checked_sub(self.block_overhead(start) as u64)?;
            let mut decoder = flate2::bufread::ZlibDecoder::new(block.0);
            let mut inflated = Vec::new();
            // Asking for one more byte makes the decoder read the stream's end too.
            decoder.by_ref().take(length + 1).read_to_end(&mut inflated).ok()?;
            room = room.checked_sub(inflated.len() as u64)?;
            blocks.push(inflated);
            start += 4 + decoder.total_in() as usize;
        }
        Some(blocks)
    }
}

/// Whether this path in a git directory is a table's.
pub fn is_table(file: &Path) -> bool {
    file.parent().is_some_and(|parent| parent.ends_with("reftable"))
        && file.extension() == Some(OsStr::new("ref"))
}

pub(crate) fn crc32(bytes: &[u8]) -> u32 {
    let mut checksum = flate2::Crc::new();
    checksum.update(bytes);
    checksum.sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_later_table_replaces_and_deletes_what_an_earlier_one_has() {
        for (uses_sha256, digits) in [(false, 40), (true, 64)] {
            let name = "refs/heads/main";
            let id = "ab".repeat(digits / 2);
            let mut tables = Tables::default();
            let entry = LogEntry {
                old: "0".repeat(digits),
                new: id.clone(),
                seconds: 1 << 31,
                message: b"made".into(),
            };
            let mut add = |number, name, value, logs| {
                let table = Update { number, uses_sha256, name, value, logs }.encode().unwrap();
                assert!(Tables::default().add(&table[..table.len() - 1], Sections::Refs).is_none());
                tables.add(&table, Sections::RefsAndLogs).unwrap();
                (tables.refs.get(name).cloned(), tables.logs.values().flatten().count())
            };
            assert_eq!(
                add(1, "HEAD", Some("ref: refs/heads/main"), vec![]),
                (Some(format!("ref: {name}")), 0)
            );
            assert_eq!(add(2, name, Some(&id), vec![(name, 2, Some(entry))]), (Some(id.clone()), 1));
            assert_eq!(add(3, name, None, vec![(name, 2, None)]), (None, 0));
        }
    }
}
