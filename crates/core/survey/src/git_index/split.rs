//! Joins a split index with its shared index, which has most of the entries. See "Split index" in gitformat-index(5).
//!
//! A sandbox may have written both files. Neither is joined if its entries take over [`MAX_SIZE`] with their paths
//! spelled out, and a shared index cannot be split in its turn.

use std::collections::BTreeMap;

use super::{DROPPED_EXTENSIONS, EXTENDED, Entry, Index, MAX_SIZE, STAGE_BITS, ewah, padded_length};

/// The bits of an entry's flags that have the length of its path. They are all set for a longer path.
const LENGTH_BITS: u16 = 0x0fff;
/// The oldest version of the format that has extended flags.
const VERSION: u32 = 3;

type Entries<'a> = Vec<(Vec<u8>, Entry<'a>)>;

/// Returns an ordinary index with the entries of both files. Returns `None` if `index` is not split, or if either file
/// is damaged. `read` gets the shared index by its file name.
pub(super) fn join(
    index: &Index<'_>,
    config: &[u8],
    read: impl FnOnce(&str) -> Option<Vec<u8>>,
) -> Option<Vec<u8>> {
    let rest = index.walk(|_, _| {})?;
    let (id, bitmaps) = index.link_extension(rest)?.split_at_checked(index.hash_length)?;
    // An id of zeroes says that there is no shared index.
    let shared_bytes;
    let mut shared = Vec::new();
    if id.iter().any(|byte| *byte != 0) {
        shared_bytes = read(&format!("sharedindex.{}", gabion_base::hex(id)))?;
        let shared_index = Index::parse(&shared_bytes, config)?;
        if shared_index.link_extension(shared_index.walk(|_, _| {})?).is_some() {
            return None;
        }
        shared = read_entries(&shared_index)?;
    }
    let entries = merge(shared, read_entries(index)?, bitmaps)?;

    let count = u32::try_from(entries.len()).ok()?;
    let mut out = [*b"DIRC", VERSION.to_be_bytes(), count.to_be_bytes()].concat();
    for ((path, _), entry) in &entries {
        write_entry(&mut out, path, entry);
    }
    for extension in index.extensions(rest) {
        if !extension.starts_with(b"link")
            && !DROPPED_EXTENSIONS.iter().any(|name| extension.starts_with(name))
        {
            out.extend(extension);
        }
    }
    Some(index.with_checksum(out))
}

/// Returns `None` for entries that are too large. Version 4 compresses paths, so a small file can spell out very many.
fn read_entries<'a>(index: &Index<'a>) -> Option<Entries<'a>> {
    let mut size = 0;
    index.walk(|path, entry| size += (entry.fixed.len() + path.len()) as u64)?;
    if size > MAX_SIZE {
        return None;
    }
    let mut entries = Vec::new();
    index.walk(|path, entry| entries.push((path.to_vec(), entry)))?;
    Some(entries)
}

/// Returns the entries by their paths and stages, which is the order of an index. The `bitmaps` say which of the `shared`
/// entries are deleted, and which are replaced by the first of the split index's `own`. The rest of those are added.
fn merge<'a>(
    shared: Entries<'a>,
    own: Entries<'a>,
    bitmaps: &[u8],
) -> Option<BTreeMap<(Vec<u8>, u16), Entry<'a>>> {
    let mut is_deleted = vec![false; shared.len()];
    let mut is_replaced = is_deleted.clone();
    if !bitmaps.is_empty() {
        let rest;
        (is_deleted, rest) = ewah::decode(bitmaps, shared.len())?;
        (is_replaced, _) = ewah::decode(rest, shared.len())?;
    }
    let mut own = own.into_iter();
    let mut merged = BTreeMap::new();
    for (position, (path, mut entry)) in shared.into_iter().enumerate() {
        // A replacement has no path of its own.
        if is_replaced[position] {
            (_, entry) = own.next()?;
        }
        if !is_deleted[position] {
            merged.insert((path, entry.flags & STAGE_BITS), entry);
        }
    }
    for (path, entry) in own {
        if path.is_empty() {
            return None;
        }
        merged.insert((path, entry.flags & STAGE_BITS), entry);
    }
    Some(merged)
}

fn write_entry(out: &mut Vec<u8>, path: &[u8], entry: &Entry<'_>) {
    let start = out.len();
    let flags = entry.flags & !LENGTH_BITS | path.len().min(LENGTH_BITS.into()) as u16;
    out.extend(entry.fixed);
    out.extend(flags.to_be_bytes());
    if flags & EXTENDED != 0 {
        out.extend(entry.extended.to_be_bytes());
    }
    let end = out.len() + padded_length(out.len() - start, path.len());
    out.extend(path);
    out.resize(end, 0);
}
