//! Writes a tar archive: member by member, or from what a sandbox has changed in an overlay.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use gabion_base::entry::EntryRef;
use gabion_base::ids::{IdMap, Ids};
use gabion_base::{Context, Error, Result, Time, text, tree};
use gabion_store::Stack;
use gabion_store::rooted::read_link;
use rustix::fs::{FileType, Stat, Timespec};
use tar::{Builder, EntryType, Header};

use super::archive::ATTRIBUTE_PREFIX;
use super::unpack::{OPAQUE_MARKER, WHITEOUT_PREFIX, has_whiteout_name};
use super::{Kind, Member, attributes};
use crate::format::layer_too_large;

/// These files belong to the sandbox, and are no part of its image.
const SANDBOX_FILES: [&str; 5] =
    ["etc/apt/apt.conf.d/00gabion", "etc/gabion", "etc/hostname", "etc/hosts", "etc/resolv.conf"];

impl Member {
    /// Returns a directory with the usual mode and the current time.
    pub fn directory(path: PathBuf, owner: Ids) -> Self {
        Self {
            path,
            kind: Kind::Directory,
            mode: 0o755,
            owner,
            modified: Time::now(),
            attributes: Vec::new(),
        }
    }

    /// Describes an entry on the disk as a member at `path`, and opens it if it is a regular file. Returns `None` for a
    /// device or a socket.
    pub(crate) fn from_disk(
        slot: EntryRef<'_>,
        stat: &Stat,
        path: PathBuf,
        map: IdMap,
    ) -> io::Result<Option<(Self, Option<File>)>> {
        let (parent, name) = slot;
        let (kind, opened) = match tree::kind(stat) {
            FileType::RegularFile => (Kind::File(stat.st_size as u64), Some(tree::open_file(parent, name)?)),
            FileType::Directory => (Kind::Directory, Some(tree::open_dir(parent, name)?.into())),
            FileType::Symlink => (Kind::Symlink(read_link(slot).ok_or(io::ErrorKind::NotFound)?), None),
            FileType::Fifo => (Kind::Pipe, None),
            _ => return Ok(None),
        };
        let attributes = opened.as_ref().map(|opened| attributes::read(opened.as_fd())).unwrap_or_default();
        let owner = map.inside(Ids::of(stat), Ids::of_caller());
        let content = if kind == Kind::Directory { None } else { opened };
        let member = Self {
            path,
            kind,
            mode: stat.st_mode & 0o7777,
            owner,
            modified: Time::modified(stat),
            attributes,
        };
        Ok(Some((member, content)))
    }
}

/// A tar archive that is being written. It is ended by [`Self::finish`], or else when this is dropped.
pub struct Packer<W: Write> {
    builder: Builder<W>,
    /// How much of `size_limit` the members so far have left.
    size_left: u64,
    size_limit: u64,
    /// The first name of each file that has several, by its inode.
    first_names: HashMap<u64, PathBuf>,
    /// Whether this is an exact archive, and no image's layer. Then any name will do, and times keep their fractions.
    is_exact: bool,
}

impl<W: Write> Packer<W> {
    /// Starts an image's layer, whose files may add up to `limit` bytes.
    pub fn new(out: W, limit: u64) -> Self {
        Self {
            builder: Builder::new(out),
            size_left: limit,
            size_limit: limit,
            first_names: HashMap::new(),
            is_exact: false,
        }
    }

    /// Starts an archive in the format of [`super::exact`].
    pub(super) fn exact(out: W, limit: u64) -> Self {
        Self { is_exact: true, ..Self::new(out, limit) }
    }

    /// Adds a member. A regular file needs `content` of at least its size.
    pub fn add(&mut self, member: &Member, content: Option<&mut dyn Read>) -> Result<()> {
        if !self.is_exact && has_whiteout_name(&member.path) {
            let path = text::path(&member.path);
            return Err(Error::new(format!("an image cannot hold {path}, whose name would mean a deletion")));
        }
        self.append(member, content)
    }

    /// Like [`Self::add`], for an entry on the disk. A further name of a file becomes a hard link to its first.
    pub fn add_file(
        &mut self,
        mut member: Member,
        stat: &Stat,
        content: Option<&mut dyn Read>,
    ) -> Result<()> {
        if stat.st_nlink > 1 && matches!(member.kind, Kind::File(_)) {
            let first_name = self.first_names.entry(stat.st_ino).or_insert_with(|| member.path.clone());
            if *first_name != member.path {
                member.kind = Kind::Link(first_name.clone());
            }
        }
        self.add(&member, content)
    }

    fn append(&mut self, member: &Member, content: Option<&mut dyn Read>) -> Result<()> {
        let size = if let Kind::File(size) = member.kind { size } else { 0 };
        self.size_left = self.size_left.checked_sub(size).ok_or_else(|| layer_too_large(self.size_limit))?;
        let (header, records) = self.build_header(member, size);
        let records = records.iter().map(|(key, value)| (key.as_str(), value.as_slice()));
        self.builder.append_pax_extensions(records).cannot_on("pack", &member.path)?;

        let mut no_content = io::empty();
        let content: &mut dyn Read = match content {
            Some(content) => content,
            None => &mut no_content,
        };
        let mut content = content.take(size);
        self.builder.append(&header, &mut content).cannot_on("pack", &member.path)?;
        if content.limit() > 0 {
            let path = text::path(&member.path);
            return Err(Error::new(format!("{path} shrank while it was read")).fix("try again"));
        }
        Ok(())
    }

    /// Returns a member's header, and the pax records that go before it with what the header cannot hold.
    fn build_header(&self, member: &Member, size: u64) -> (Header, Vec<(String, Vec<u8>)>) {
        let mut records = Vec::new();
        for (name, value) in &member.attributes {
            records.push((format!("{ATTRIBUTE_PREFIX}{name}"), value.clone()));
        }
        if self.is_exact {
            let Timespec { tv_sec, tv_nsec } = member.modified.timespec();
            records.push(("mtime".to_owned(), format!("{tv_sec}.{tv_nsec:09}").into_bytes()));
        }

        let mut name = member.path.as_os_str().as_bytes().to_vec();
        if member.kind == Kind::Directory {
            name.push(b'/');
        }
        let target = match &member.kind {
            Kind::Symlink(target) | Kind::Link(target) => target.as_os_str().as_bytes(),
            _ => b"",
        };
        let mut header = Header::new_ustar();
        let fields = header.as_old_mut();
        for (key, text, field) in
            [("path", &name[..], &mut fields.name), ("linkpath", target, &mut fields.linkname)]
        {
            let length = text.len().min(field.len());
            field[..length].copy_from_slice(&text[..length]);
            if text.len() > length {
                records.push((key.to_owned(), text.to_vec()));
            }
        }

        header.set_entry_type(match member.kind {
            Kind::File(_) => EntryType::Regular,
            Kind::Directory => EntryType::Directory,
            Kind::Symlink(_) => EntryType::Symlink,
            Kind::Link(_) => EntryType::Link,
            Kind::Device if self.is_exact => EntryType::Char,
            Kind::Pipe | Kind::Device => EntryType::Fifo,
        });
        header.set_size(size);
        header.set_mode(member.mode);
        header.set_uid(member.owner.uid.into());
        header.set_gid(member.owner.gid.into());
        header.set_mtime(member.modified.since(Time::default()).as_secs());
        header.set_cksum();
        (header, records)
    }

    /// Adds an empty file whose name stands for a deletion.
    fn add_marker(&mut self, path: PathBuf) -> Result<()> {
        let marker = Member {
            path,
            kind: Kind::File(0),
            mode: 0,
            owner: Ids::ROOT,
            modified: Time::default(),
            attributes: Vec::new(),
        };
        self.append(&marker, None)
    }

    /// Adds all that is in a directory of an overlay's upper layers, with its whiteouts turned into an image's
    /// deletions. `path` is the directory's place in the image.
    pub fn add_changes(&mut self, stack: &Stack, path: &Path, map: IdMap) -> Result<()> {
        check_depth(path)?;
        for (name, (file_type, level)) in stack.entries().cannot_on("read", path)? {
            let entry_path = path.join(&name);
            if SANDBOX_FILES.iter().any(|file| entry_path == Path::new(file)) {
                continue;
            }
            if file_type == FileType::CharacterDevice {
                // In an opaque directory, everything of the lower layers has been deleted already.
                if !stack.opaque {
                    let mut marker = OsString::from(WHITEOUT_PREFIX);
                    marker.push(&name);
                    self.add_marker(path.join(marker))?;
                }
                continue;
            }
            let parent = stack.at(level).cannot_on("read", &entry_path)?;
            let was_added = self.add_entry(parent, &name, &entry_path, map)?;
            if was_added && file_type == FileType::Directory {
                let child = stack.child(&name).cannot_on("read", &entry_path)?;
                if child.opaque && !stack.opaque {
                    self.add_marker(entry_path.join(OPAQUE_MARKER))?;
                }
                self.add_changes(&child, &entry_path, map)?;
            }
        }
        Ok(())
    }

    /// Adds one entry on the disk as `path`. Returns false if it is of a kind that a layer does not hold.
    fn add_entry(&mut self, parent: BorrowedFd<'_>, name: &OsStr, path: &Path, map: IdMap) -> Result<bool> {
        let stat = tree::stat_entry(parent, name).cannot_on("read", path)?;
        let found = Member::from_disk((parent, name), &stat, path.to_owned(), map).cannot_on("read", path)?;
        let Some((member, mut content)) = found else { return Ok(false) };
        self.add_file(member, &stat, content.as_mut().map(|file| file as _))?;
        Ok(true)
    }

    /// Ends the archive.
    pub fn finish(mut self) -> Result<()> {
        self.builder.finish().cannot("write a layer")
    }
}

/// Bounds the recursion over a directory that is being packed.
pub(super) fn check_depth(path: &Path) -> Result<()> {
    if path.iter().count() > tree::MAX_DEPTH {
        return Err(Error::new(format!("its directories are nested over {} deep", tree::MAX_DEPTH)));
    }
    Ok(())
}
