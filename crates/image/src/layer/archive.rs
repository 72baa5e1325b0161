//! Reads a tar archive. The `tar` crate reads each header, but its own loop holds a long name of any size in memory,
//! and cuts an attribute at a newline.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io::{self, BufRead, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use gabion_base::ids::Ids;
use gabion_base::{Context, Error, Result, Time, text};
use gabion_policy::paths::normalize;
use tar::{EntryType, Header};

pub(super) const BLOCK: u64 = 512;
pub(super) const ATTRIBUTE: &str = "SCHILY.xattr.";
const LARGEST_EXTENSION: u64 = 1 << 20;
const MOST_MEMBERS: u64 = 4_000_000;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    File(u64),
    Directory,
    Symlink(PathBuf),
    /// Another name for an earlier member.
    Link(PathBuf),
    Pipe,
    Device,
}

#[derive(Clone, Debug)]
pub struct Member {
    /// Relative, with no `..` in it. The top is the empty path.
    pub path: PathBuf,
    pub kind: Kind,
    pub mode: u32,
    pub owner: Ids,
    pub modified: Time,
    pub attributes: Vec<(String, Vec<u8>)>,
}

pub struct Archive<R> {
    source: R,
    /// What is left of the latest member's content, and the padding after it.
    unread: (u64, u64),
    room: u64,
    limit: u64,
    members: u64,
}

type Records = BTreeMap<String, Vec<u8>>;

fn malformed() -> Error {
    Error::new("it is not a tar archive, or is damaged")
}

fn truncated() -> Error {
    Error::new("its archive is truncated")
}

/// A name that climbs too far stays at the top, as in a root filesystem.
fn clean(name: &[u8]) -> PathBuf {
    normalize(&Path::new("/").join(OsStr::from_bytes(name))).iter().skip(1).collect()
}

/// Each is `LENGTH KEY=VALUE` and a newline.
fn parse_records(mut bytes: &[u8], records: &mut Records) -> Option<()> {
    while bytes.first().is_some_and(|byte| *byte != 0) {
        let space = bytes.iter().position(|byte| *byte == b' ')?;
        let (record, rest) =
            bytes.split_at_checked(std::str::from_utf8(&bytes[..space]).ok()?.parse().ok()?)?;
        let record = record.get(space + 1..)?.strip_suffix(b"\n")?;
        let (key, value) = record.split_at(record.iter().position(|byte| *byte == b'=')?);
        records.insert(String::from_utf8_lossy(key).into_owned(), value[1..].to_vec());
        bytes = rest;
    }
    Some(())
}

fn parse_time(text: &str) -> Option<Time> {
    let (seconds, fraction) = text.split_once('.').unwrap_or((text, ""));
    let nanos: i64 = format!("{fraction:0<9.9}").parse().ok()?;
    Some(Time(seconds.parse::<i64>().ok()?.saturating_mul(1_000_000_000).saturating_add(nanos)))
}

impl<R: BufRead> Archive<R> {
    /// Its files may add up to `limit` bytes.
    pub fn new(source: R, limit: u64) -> Self {
        Self { source, unread: (0, 0), room: limit, limit, members: 0 }
    }

    /// Copies what is left of the latest member's content.
    pub fn copy_to(&mut self, out: &mut impl Write) -> io::Result<()> {
        while self.unread.0 > 0 {
            let piece = self.source.fill_buf()?;
            let length = piece.len().min(self.unread.0.try_into().unwrap_or(usize::MAX));
            if length == 0 {
                return Err(io::Error::other(truncated()));
            }
            out.write_all(&piece[..length])?;
            self.source.consume(length);
            self.unread.0 -= length as u64;
        }
        Ok(())
    }

    fn expect(&mut self, size: u64) -> Result<()> {
        self.room = self.room.checked_sub(size).ok_or_else(|| super::too_large(self.limit))?;
        self.unread = (size, (BLOCK - size % BLOCK) % BLOCK);
        Ok(())
    }

    /// `None` at the end. Some tools leave out the last padding and the empty blocks.
    fn header(&mut self) -> Result<Option<Header>> {
        self.copy_to(&mut io::sink()).cannot("read it")?;
        let (padding, mut block) = (std::mem::take(&mut self.unread.1), Vec::with_capacity(1024));
        self.source.by_ref().take(padding + BLOCK).read_to_end(&mut block).cannot("read it")?;
        let block = block.get(padding as usize..).unwrap_or_default();
        if block.iter().all(|byte| *byte == 0) {
            return Ok(None);
        }
        let is_first = self.members == 0;
        let block = Some(block).filter(|block| block.len() as u64 == BLOCK);
        let header =
            Header::from_byte_slice(block.ok_or_else(if is_first { malformed } else { truncated })?).clone();
        let mut summed = header.clone();
        summed.set_cksum();
        self.members += 1;
        match header.cksum().ok() {
            stated if stated != summed.cksum().ok() => Err(malformed()),
            _ if self.members > MOST_MEMBERS => {
                Err(Error::new(format!("it has over {MOST_MEMBERS} entries")))
            }
            _ => Ok(Some(header)),
        }
    }

    pub fn next_member(&mut self) -> Result<Option<Member>> {
        let (mut records, mut extended) = (Records::new(), 0_u64);
        while let Some(header) = self.header()? {
            let (kind, size) = (header.entry_type(), header.entry_size().map_err(|_| malformed())?);
            let key = match kind {
                EntryType::GNULongName => "path",
                EntryType::GNULongLink => "linkpath",
                EntryType::XHeader | EntryType::XGlobalHeader => "",
                _ => return self.member(&header, size, records).map(Some),
            };
            extended = extended.saturating_add(size);
            if extended > LARGEST_EXTENSION {
                return Err(Error::new("the name and attributes of one of its entries are over 1 MiB"));
            }
            let mut bytes = Vec::new();
            self.expect(size).and_then(|()| self.copy_to(&mut bytes).cannot("read it"))?;
            match kind {
                EntryType::XHeader => parse_records(&bytes, &mut records).ok_or_else(malformed)?,
                EntryType::XGlobalHeader => {}
                _ => drop(records.insert(
                    key.to_owned(),
                    bytes.split(|byte| *byte == 0).next().unwrap_or_default().to_vec(),
                )),
            }
        }
        Ok(None)
    }

    fn member(&mut self, header: &Header, size: u64, records: Records) -> Result<Member> {
        let word = |key: &str| records.get(key).and_then(|value| std::str::from_utf8(value).ok());
        let number = |key: &str| word(key).and_then(|value| value.parse::<u64>().ok());
        let name = records.get("path").cloned().unwrap_or_else(|| header.path_bytes().into_owned());
        let target = records
            .get("linkpath")
            .cloned()
            .or_else(|| Some(header.link_name_bytes()?.into_owned()))
            .unwrap_or_default();
        let (size, is_sparse) =
            (number("size").unwrap_or(size), records.keys().any(|key| key.starts_with("GNU.sparse.")));
        let kind = match header.entry_type() {
            EntryType::Regular if name.ends_with(b"/") && size == 0 => Kind::Directory,
            EntryType::Regular | EntryType::Continuous if !is_sparse => Kind::File(size),
            EntryType::Directory => Kind::Directory,
            EntryType::Symlink => Kind::Symlink(OsStr::from_bytes(&target).into()),
            EntryType::Link => Kind::Link(clean(&target)),
            EntryType::Fifo => Kind::Pipe,
            EntryType::Char | EntryType::Block => Kind::Device,
            _ => {
                return Err(Error::new(format!(
                    "its entry {} is sparse, or of an unknown kind",
                    text::escape(&name)
                ))
                .fix("make the archive again, without --sparse"));
            }
        };
        self.expect(if let Kind::File(size) = kind { size } else { 0 })?;
        let id = |key: &str, stated: io::Result<u64>| {
            number(key).or(stated.ok()).unwrap_or(0).try_into().unwrap_or(u32::MAX)
        };
        let seconds = i64::try_from(header.mtime().unwrap_or(0)).unwrap_or(0);
        Ok(Member {
            path: clean(&name),
            kind,
            mode: header.mode().unwrap_or(0) & 0o7777,
            owner: Ids { uid: id("uid", header.uid()), gid: id("gid", header.gid()) },
            modified: word("mtime")
                .and_then(parse_time)
                .unwrap_or(Time(seconds.saturating_mul(1_000_000_000))),
            attributes: records
                .iter()
                .filter_map(|(key, value)| Some((key.strip_prefix(ATTRIBUTE)?.to_owned(), value.clone())))
                .collect(),
        })
    }
}

/// The latest member's content.
impl<R: BufRead> Read for Archive<R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.source.by_ref().take(self.unread.0).read(into).inspect(|length| self.unread.0 -= *length as u64)
    }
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
            let (kind, owner) = (Kind::Symlink(target.into()), Ids { uid, gid: 7 });
            let member = Member { path: path.into(), kind, mode: 0o4755, owner, modified: Time(5_000_000_000), attributes };
            let mut bytes = Vec::new();
            Packer::new(&mut bytes, 0).add(&member, None).unwrap();
            let read = Archive::new(&bytes[..], 1 << 20).next_member().unwrap().unwrap();
            prop_assert_eq!(format!("{read:?}"), format!("{member:?}"));
        }

        #[test]
        fn no_records_break_the_parser(bytes in "([0-9]{0,3} [a=\n]{0,9}){0,4}", time in "-?[0-9.é]{0,25}") {
            let mut records = Records::new();
            parse_records(bytes.as_bytes(), &mut records);
            parse_time(&time);
            prop_assert!(records.keys().all(|key| !key.contains('=')));
        }
    }
}
