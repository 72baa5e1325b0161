//! Takes secrets out of a table. No record changes its length, so only the compressed blocks have to be written anew.

use std::collections::BTreeMap;
use std::io::Write;

use super::write::{put_block_header, put_id};
use super::{Cursor, LOG_BLOCK, MAX_SIZE, Table, crc32};
use crate::scrub;

/// Returns the same table with each stand-in in its original's place, and with no login in the URLs of its logs. Returns `None`
/// if it is damaged.
pub fn redact(bytes: &[u8], stand_ins: &BTreeMap<String, String>) -> Option<Vec<u8>> {
    let table = Table::parse(bytes)?;
    let mut redacted = table.body.get(..table.logs_start)?.to_vec();
    let mut logs = table.log_blocks(MAX_SIZE)?;
    let mut has_changed = false;
    for block in &mut logs {
        has_changed |= scrub_messages(block, if table.uses_sha256 { 32 } else { 20 })?;
    }
    for (original, stand_in) in stand_ins {
        let old = id_bytes(original)?;
        let new = id_bytes(stand_in)?;
        for part in logs.iter_mut().chain([&mut redacted]) {
            for start in memchr::memmem::find_iter(part, &old).collect::<Vec<_>>() {
                part[start..start + old.len()].copy_from_slice(&new);
                has_changed = true;
            }
        }
    }
    if !has_changed {
        return Some(bytes.to_vec());
    }

    for block in logs {
        let length = table.block_overhead(redacted.len()) + block.len();
        put_block_header(&mut redacted, LOG_BLOCK, length).ok()?;
        let mut encoder = flate2::write::ZlibEncoder::new(redacted, flate2::Compression::default());
        encoder.write_all(&block).ok()?;
        redacted = encoder.finish().ok()?;
    }
    // The blocks have moved, so their index is left out. Git then reads them in order.
    let mut footer = [table.header, &table.offsets[..4 * 8], &[0; 8]].concat();
    footer.extend(crc32(&footer).to_be_bytes());
    redacted.extend(footer);
    Some(redacted)
}

/// Overwrites each message that has a login, and fills up the rest of it with spaces. Returns whether there was any.
fn scrub_messages(block: &mut [u8], id_length: usize) -> Option<bool> {
    let mut records = Cursor::over_records(block)?;
    let mut key = Vec::new();
    let mut edits = Vec::new();
    let length = records.0.len();
    while !records.0.is_empty() {
        let is_deletion = records.key(&mut key)? == 0;
        if is_deletion {
            continue;
        }
        let message = records.log_entry(id_length)?.message;
        let start = length - records.0.len() - message.len();
        let line = message.trim_ascii_end();
        let mut clean = scrub::scrub_reflog(line);
        if clean != line {
            clean.resize(line.len(), b' ');
            edits.push((start, clean));
        }
    }
    for (start, clean) in &edits {
        block[*start..start + clean.len()].copy_from_slice(clean);
    }
    Some(!edits.is_empty())
}

fn id_bytes(id: &str) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    put_id(&mut bytes, id).ok()?;
    Some(bytes)
}
