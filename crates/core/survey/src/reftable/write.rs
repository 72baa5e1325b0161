//! Encodes a table that changes one ref and its logs.

use std::io::{self, Write};

use super::{LOG_BLOCK, LogEntry, REF_BLOCK, REF_DELETION, REF_ID, REF_SYMBOLIC, crc32};

const BLOCK_SIZE: u32 = 4096;

/// A table that changes one ref.
pub struct Update<'a> {
    /// The number of the update, which is one more than the stack's last.
    pub number: u64,
    pub uses_sha256: bool,
    pub name: &'a str,
    /// `None` deletes the ref.
    pub value: Option<&'a str>,
    /// The log entries, each with its ref's name and the number of its update. `None` deletes an entry.
    pub logs: Vec<(&'a str, u64, Option<LogEntry>)>,
}

impl Update<'_> {
    /// Returns a name for the table's file, in the form that git uses.
    pub fn file_name(&self, salt: u32) -> String {
        format!("0x{0:012x}-0x{0:012x}-{salt:08x}.ref", self.number)
    }

    /// Returns the bytes of the table: a header, a block with the ref, a block of logs if there are any, and a footer.
    pub fn encode(mut self) -> io::Result<Vec<u8>> {
        let header = self.header();
        let mut table = header.clone();
        let block = with_restart(self.ref_record()?, header.len());
        put_block_header(&mut table, REF_BLOCK, header.len() + 4 + block.len())?;
        table.extend(block);

        let mut first_log = 0;
        if !self.logs.is_empty() {
            first_log = table.len() as u64;
            let block = with_restart(self.log_records()?, 0);
            put_block_header(&mut table, LOG_BLOCK, 4 + block.len())?;
            let mut encoder = flate2::write::ZlibEncoder::new(table, flate2::Compression::default());
            encoder.write_all(&block)?;
            table = encoder.finish()?;
        }
        let mut footer = header;
        footer.extend([0, 0, 0, first_log, 0].map(u64::to_be_bytes).as_flattened());
        footer.extend(crc32(&footer).to_be_bytes());
        table.extend(footer);
        Ok(table)
    }

    fn header(&self) -> Vec<u8> {
        let mut header = b"REFT".to_vec();
        header.push(if self.uses_sha256 { 2 } else { 1 });
        header.extend(&BLOCK_SIZE.to_be_bytes()[1..]);
        header.extend([self.number.to_be_bytes(); 2].as_flattened());
        if self.uses_sha256 {
            header.extend(b"s256");
        }
        header
    }

    fn ref_record(&self) -> io::Result<Vec<u8>> {
        let symbolic = self.value.and_then(|value| value.strip_prefix("ref: "));
        let kind = match (symbolic, self.value) {
            (Some(_), _) => REF_SYMBOLIC,
            (None, Some(_)) => REF_ID,
            (None, None) => REF_DELETION,
        };
        let mut record = Vec::new();
        put_key(&mut record, self.name.as_bytes(), kind);
        put_varint(&mut record, 0);
        if let Some(target) = symbolic {
            put_string(&mut record, target.as_bytes());
        } else if let Some(id) = self.value {
            put_id(&mut record, id)?;
        }
        Ok(record)
    }

    fn log_records(&mut self) -> io::Result<Vec<u8>> {
        let mut records = Vec::new();
        self.logs.sort_by_key(|(name, update, _)| (*name, !*update));
        for (name, update, entry) in &self.logs {
            let key = [name.as_bytes(), b"\0", &(!update).to_be_bytes()].concat();
            put_key(&mut records, &key, u64::from(entry.is_some()));
            let Some(entry) = entry else { continue };
            put_id(&mut records, &entry.old)?;
            put_id(&mut records, &entry.new)?;
            put_string(&mut records, b"Gabion");
            put_string(&mut records, b"gabion@localhost");
            put_varint(&mut records, entry.seconds);
            // The time zone is UTC.
            records.extend([0, 0]);
            // When git compacts the stack, each entry has to fit in one block.
            let message = &entry.message[..entry.message.len().min(BLOCK_SIZE as usize / 2)];
            put_string(&mut records, &[message, b"\n"].concat());
        }
        Ok(records)
    }
}

/// A block ends with the offsets of the records that a search may start at, and with their number. Here the first
/// record is the only one.
fn with_restart(mut records: Vec<u8>, header_length: usize) -> Vec<u8> {
    records.extend(&(header_length as u32 + 4).to_be_bytes()[1..]);
    records.extend(1_u16.to_be_bytes());
    records
}

pub(super) fn put_block_header(out: &mut Vec<u8>, kind: u8, length: usize) -> io::Result<()> {
    if length >= 1 << 24 {
        return Err(io::Error::other("its reflog is too long to rewrite"));
    }
    out.push(kind);
    out.extend(&(length as u32).to_be_bytes()[1..]);
    Ok(())
}

/// Writes a key that shares no prefix with the one before it.
fn put_key(out: &mut Vec<u8>, key: &[u8], kind: u64) {
    put_varint(out, 0);
    put_varint(out, (key.len() as u64) << 3 | kind);
    out.extend(key);
}

fn put_string(out: &mut Vec<u8>, bytes: &[u8]) {
    put_varint(out, bytes.len() as u64);
    out.extend(bytes);
}

pub(super) fn put_id(out: &mut Vec<u8>, id: &str) -> io::Result<()> {
    for pair in id.as_bytes().chunks(2) {
        out.push(u8::from_str_radix(&String::from_utf8_lossy(pair), 16).map_err(io::Error::other)?);
    }
    Ok(())
}

fn put_varint(out: &mut Vec<u8>, mut value: u64) {
    let mut reversed = vec![(value & 0x7f) as u8];
    while value > 0x7f {
        value = (value >> 7) - 1;
        reversed.push(0x80 | (value & 0x7f) as u8);
    }
    out.extend(reversed.iter().rev());
}
