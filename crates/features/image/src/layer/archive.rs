//! Reads a tar archive.
//!
//! The `tar` crate parses each header here, but its own loop over them is not used: that holds a long name of any size
//! in memory, and cuts an attribute at a newline.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io::{self, BufRead, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use gabion_base::ids::Ids;
use gabion_base::{Context, Error, Result, Time, text};
use gabion_policy::paths::normalize;
use tar::{EntryType, Header};

use crate::format::layer_too_large;

const BLOCK_SIZE: u64 = 512;
/// The start of the key of a pax record that holds an extended attribute.
pub(super) const ATTRIBUTE_PREFIX: &str = "SCHILY.xattr.";
/// How large the extension headers of one member may be, together.
const MAX_EXTENSION_SIZE: u64 = 1 << 20;
const MAX_HEADERS: u64 = 4_000_000;
const NANOS_PER_SECOND: i64 = 1_000_000_000;

/// What kind of file a [`Member`] is.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    /// A regular file of this size.
    File(u64),
    Directory,
    Symlink(PathBuf),
    /// A hard link to an earlier member.
    Link(PathBuf),
    Pipe,
    Device,
}

/// One entry of an archive, without its content.
#[derive(Clone, Debug)]
pub struct Member {
    /// The path is relative, and has no `..` in it. The archive's top directory has the empty path.
    pub path: PathBuf,
    pub kind: Kind,
    pub mode: u32,
    pub owner: Ids,
    pub modified: Time,
    /// The names and values of its extended attributes.
    pub attributes: Vec<(String, Vec<u8>)>,
}

/// A tar archive that is being read. Reading from it gives the content of the latest member.
pub struct Archive<R> {
    source: R,
    /// How much of the latest member's content has not been read yet.
    content_left: u64,
    /// How many bytes follow that content, to fill its last block.
    padding: u64,
    /// How much of `size_limit` the members so far have left.
    size_left: u64,
    size_limit: u64,
    header_count: u64,
}

/// The pax records of a member, which take the place of fields of its header. GNU's long names go in here too.
type PaxRecords = BTreeMap<String, Vec<u8>>;

fn malformed() -> Error {
    Error::new("it is not a tar archive, or is damaged")
}

fn truncated() -> Error {
    Error::new("its archive is truncated")
}

/// Makes a member's name relative, with no `..` in it. A name that climbs too far stays at the top, as it would in a
/// root filesystem.
fn clean_path(name: &[u8]) -> PathBuf {
    normalize(&Path::new("/").join(OsStr::from_bytes(name))).iter().skip(1).collect()
}

fn until_nul(bytes: &[u8]) -> Vec<u8> {
    bytes.split(|byte| *byte == 0).next().unwrap_or_default().to_vec()
}

/// Adds the records of a pax header to `records`, or returns `None` if one is malformed. Each is `LENGTH KEY=VALUE` and
/// a newline, where the length counts the whole record.
fn parse_records(mut bytes: &[u8], records: &mut PaxRecords) -> Option<()> {
    while bytes.first().is_some_and(|byte| *byte != 0) {
        let space = bytes.iter().position(|byte| *byte == b' ')?;
        let length = std::str::from_utf8(&bytes[..space]).ok()?.parse().ok()?;
        let (record, rest) = bytes.split_at_checked(length)?;
        let assignment = record.get(space + 1..)?.strip_suffix(b"\n")?;
        let equals = assignment.iter().position(|byte| *byte == b'=')?;
        let key = String::from_utf8_lossy(&assignment[..equals]).into_owned();
        records.insert(key, assignment[equals + 1..].to_vec());
        bytes = rest;
    }
    Some(())
}

/// Parses a pax time, which is in seconds and may have a fraction.
fn parse_time(text: &str) -> Option<Time> {
    let (seconds, fraction) = text.split_once('.').unwrap_or((text, ""));
    let seconds: i64 = seconds.parse().ok()?;
    // The fraction is cut or padded to nine digits.
    let nanos: i64 = format!("{fraction:0<9.9}").parse().ok()?;
    Some(Time(seconds.saturating_mul(NANOS_PER_SECOND).saturating_add(nanos)))
}

impl<R: BufRead> Archive<R> {
    /// Starts to read an archive whose files may add up to `limit` bytes.
    pub fn new(source: R, limit: u64) -> Self {
        Self { source, content_left: 0, padding: 0, size_left: limit, size_limit: limit, header_count: 0 }
    }

    /// Copies what is left of the latest member's content.
    pub fn copy_to(&mut self, out: &mut impl Write) -> io::Result<()> {
        while self.content_left > 0 {
            let available = self.source.fill_buf()?;
            let length = available.len().min(self.content_left.try_into().unwrap_or(usize::MAX));
            if length == 0 {
                return Err(io::Error::other(truncated()));
            }
            out.write_all(&available[..length])?;
            self.source.consume(length);
            self.content_left -= length as u64;
        }
        Ok(())
    }

    /// Skips the rest of the latest member, and returns the next one, or `None` at the end of the archive.
    pub fn next_member(&mut self) -> Result<Option<Member>> {
        let mut records = PaxRecords::new();
        let mut extension_size = 0;
        while let Some(header) = self.next_header()? {
            let size = header.entry_size().map_err(|_| malformed())?;
            match header.entry_type() {
                EntryType::GNULongName => {
                    let name = self.read_extension(size, &mut extension_size)?;
                    records.insert("path".to_owned(), until_nul(&name));
                }
                EntryType::GNULongLink => {
                    let target = self.read_extension(size, &mut extension_size)?;
                    records.insert("linkpath".to_owned(), until_nul(&target));
                }
                EntryType::XHeader => {
                    let bytes = self.read_extension(size, &mut extension_size)?;
                    parse_records(&bytes, &mut records).ok_or_else(malformed)?;
                }
                EntryType::XGlobalHeader => {
                    let _ignored = self.read_extension(size, &mut extension_size)?;
                }
                _ => {
                    let member = parse_member(&header, size, &records)?;
                    self.begin_content(if let Kind::File(size) = member.kind { size } else { 0 })?;
                    return Ok(Some(member));
                }
            }
        }
        Ok(None)
    }

    /// Reads the content of an extension header, and adds its size to the `total` of the member that it is for.
    fn read_extension(&mut self, size: u64, total: &mut u64) -> Result<Vec<u8>> {
        *total = total.saturating_add(size);
        if *total > MAX_EXTENSION_SIZE {
            return Err(Error::new("the name and attributes of one of its entries are over 1 MiB"));
        }
        self.begin_content(size)?;
        let mut bytes = Vec::new();
        self.copy_to(&mut bytes).cannot("read it")?;
        Ok(bytes)
    }

    /// Notes that content of this size comes next, and counts it against the limit.
    fn begin_content(&mut self, size: u64) -> Result<()> {
        self.size_left = self.size_left.checked_sub(size).ok_or_else(|| layer_too_large(self.size_limit))?;
        self.content_left = size;
        self.padding = (BLOCK_SIZE - size % BLOCK_SIZE) % BLOCK_SIZE;
        Ok(())
    }

    /// Returns `None` at the end of the archive. Some tools leave out the last padding and the empty blocks there.
    fn next_header(&mut self) -> Result<Option<Header>> {
        self.copy_to(&mut io::sink()).cannot("read it")?;
        let padding = std::mem::take(&mut self.padding);
        let mut bytes = Vec::with_capacity(2 * BLOCK_SIZE as usize);
        self.source.by_ref().take(padding + BLOCK_SIZE).read_to_end(&mut bytes).cannot("read it")?;
        let block = bytes.get(padding as usize..).unwrap_or_default();
        if block.iter().all(|byte| *byte == 0) {
            return Ok(None);
        }
        if block.len() as u64 != BLOCK_SIZE {
            return Err(if self.header_count == 0 { malformed() } else { truncated() });
        }
        let header = Header::from_byte_slice(block).clone();
        self.header_count += 1;
        if !has_valid_checksum(&header) {
            return Err(malformed());
        }
        if self.header_count > MAX_HEADERS {
            return Err(Error::new(format!("it has over {MAX_HEADERS} entries")));
        }
        Ok(Some(header))
    }
}

impl<R: BufRead> Read for Archive<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.source.by_ref().take(self.content_left).read(buffer)?;
        self.content_left -= length as u64;
        Ok(length)
    }
}

fn has_valid_checksum(header: &Header) -> bool {
    let mut recomputed = header.clone();
    recomputed.set_cksum();
    header.cksum().ok() == recomputed.cksum().ok()
}

/// Puts a member together from its header, and the records that take the place of the header's fields.
fn parse_member(header: &Header, size_in_header: u64, records: &PaxRecords) -> Result<Member> {
    let text_record = |key: &str| records.get(key).and_then(|value| std::str::from_utf8(value).ok());
    let number_record = |key: &str| text_record(key).and_then(|value| value.parse::<u64>().ok());
    let name = match records.get("path") {
        Some(name) => name.clone(),
        None => header.path_bytes().into_owned(),
    };
    let target = match records.get("linkpath") {
        Some(target) => target.clone(),
        None => header.link_name_bytes().unwrap_or_default().into_owned(),
    };
    let size = number_record("size").unwrap_or(size_in_header);
    let is_sparse = records.keys().any(|key| key.starts_with("GNU.sparse."));
    let kind = match header.entry_type() {
        // Old archives mark a directory only by a slash.
        EntryType::Regular if name.ends_with(b"/") && size == 0 => Kind::Directory,
        EntryType::Regular | EntryType::Continuous if !is_sparse => Kind::File(size),
        EntryType::Directory => Kind::Directory,
        EntryType::Symlink => Kind::Symlink(OsStr::from_bytes(&target).into()),
        EntryType::Link => Kind::Link(clean_path(&target)),
        EntryType::Fifo => Kind::Pipe,
        EntryType::Char | EntryType::Block => Kind::Device,
        _ => {
            let name = text::escape(&name);
            return Err(Error::new(format!("its entry {name} is sparse, or of an unknown kind"))
                .fix("make the archive again, without --sparse"));
        }
    };
    let id = |key: &str, in_header: io::Result<u64>| {
        number_record(key).or(in_header.ok()).unwrap_or(0).try_into().unwrap_or(u32::MAX)
    };
    let seconds_in_header = i64::try_from(header.mtime().unwrap_or(0)).unwrap_or(0);
    Ok(Member {
        path: clean_path(&name),
        kind,
        mode: header.mode().unwrap_or(0) & 0o7777,
        owner: Ids { uid: id("uid", header.uid()), gid: id("gid", header.gid()) },
        modified: text_record("mtime")
            .and_then(parse_time)
            .unwrap_or(Time(seconds_in_header.saturating_mul(NANOS_PER_SECOND))),
        attributes: records
            .iter()
            .filter_map(|(key, value)| Some((key.strip_prefix(ATTRIBUTE_PREFIX)?.to_owned(), value.clone())))
            .collect(),
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::layer::Packer;

    proptest! {
        #[test]
        fn a_member_reads_back_as_it_was_written(
            path in "[a-z\n é]{1,200}(/[a-z]{1,200}){0,3}",
            target in "[a-z./\n]{1,300}",
            value in proptest::collection::vec(any::<u8>(), 0..300),
            uid in any::<u32>(),
        ) {
            let attributes = vec![("user.a".to_owned(), value)];
            let kind = Kind::Symlink(target.into());
            let owner = Ids { uid, gid: 7 };
            let member = Member { path: path.into(), kind, mode: 0o4755, owner, modified: Time(5_000_000_000), attributes };
            let mut bytes = Vec::new();
            Packer::new(&mut bytes, 0).add(&member, None).unwrap();
            let read = Archive::new(&bytes[..], 1 << 20).next_member().unwrap().unwrap();
            prop_assert_eq!(format!("{read:?}"), format!("{member:?}"));
        }

        #[test]
        fn no_records_break_the_parser(bytes in "([0-9]{0,3} [a=\n]{0,9}){0,4}", time in "-?[0-9.é]{0,25}") {
            let mut records = PaxRecords::new();
            parse_records(bytes.as_bytes(), &mut records);
            parse_time(&time);
            prop_assert!(records.keys().all(|key| !key.contains('=')));
        }
    }
}
