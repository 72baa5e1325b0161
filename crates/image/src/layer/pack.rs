//! Writes a tar archive, and what a sandbox has changed as one.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use gabion_base::entry::Slot;
use gabion_base::ids::{IdMap, Ids};
use gabion_base::{Context, Error, Result, Time, text, tree};
use gabion_store::Stack;
use gabion_store::rooted::read_link;
use rustix::fs::{FileType, Stat, Timespec};
use tar::{Builder, EntryType, Header};

use super::archive::ATTRIBUTE;
use super::unpack::{OPAQUE, WHITEOUT};
use super::{Kind, Member, attributes};

/// What fits in a header. A longer name goes before it.
const LONGEST_NAME: usize = 100;
/// They are the sandbox's, and no part of its image.
const LEFT_OUT: [&str; 5] =
    ["etc/apt/apt.conf.d/00gabion", "etc/gabion", "etc/hostname", "etc/hosts", "etc/resolv.conf"];

/// The archive is ended when this is dropped.
pub struct Packer<W: Write> {
    builder: Builder<W>,
    room: u64,
    limit: u64,
    /// The first name of each file that has several, by its inode.
    linked: HashMap<u64, PathBuf>,
    /// It is no image's layer, so any name will do, and times keep their fractions.
    pub(super) is_exact: bool,
}

impl Member {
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

    /// With its content, if it is a file. `None` for what no archive can hold.
    pub fn of(
        slot: Slot<'_>,
        stat: &Stat,
        path: PathBuf,
        map: IdMap,
    ) -> io::Result<Option<(Self, Option<File>)>> {
        let (kind, opened) = match tree::kind(stat) {
            FileType::RegularFile => {
                (Kind::File(stat.st_size as u64), Some(tree::open_file(slot.0, slot.1)?))
            }
            FileType::Directory => (Kind::Directory, Some(tree::open_dir(slot.0, slot.1)?.into())),
            FileType::Symlink => (Kind::Symlink(read_link(slot).ok_or(io::ErrorKind::NotFound)?), None),
            FileType::Fifo => (Kind::Pipe, None),
            _ => return Ok(None),
        };
        let attributes = opened.as_ref().map(|opened| attributes::get(opened.as_fd())).unwrap_or_default();
        let (owner, content) =
            (map.inside(Ids::of(stat), Ids::of_caller()), opened.filter(|_| kind != Kind::Directory));
        Ok(Some((
            Self {
                path,
                kind,
                mode: stat.st_mode & 0o7777,
                owner,
                modified: Time::modified(stat),
                attributes,
            },
            content,
        )))
    }
}

impl<W: Write> Packer<W> {
    /// Its files may add up to `limit` bytes.
    pub fn new(out: W, limit: u64) -> Self {
        Self { builder: Builder::new(out), room: limit, limit, linked: HashMap::new(), is_exact: false }
    }

    pub fn add(&mut self, member: &Member, content: Option<&mut dyn Read>) -> Result<()> {
        if !self.is_exact && member.path.iter().any(|part| part.as_bytes().starts_with(WHITEOUT.as_bytes())) {
            return Err(Error::new(format!(
                "an image cannot hold {}, whose name would mean a deletion",
                text::path(&member.path)
            )));
        }
        self.write(member, content)
    }

    /// A further name of a file becomes a link to its first.
    pub fn add_file(
        &mut self,
        mut member: Member,
        stat: &Stat,
        content: Option<&mut dyn Read>,
    ) -> Result<()> {
        if stat.st_nlink > 1 && matches!(member.kind, Kind::File(_)) {
            let first = self.linked.entry(stat.st_ino).or_insert_with(|| member.path.clone());
            member.kind = if *first == member.path { member.kind } else { Kind::Link(first.clone()) };
        }
        self.add(&member, content)
    }

    fn write(&mut self, member: &Member, content: Option<&mut dyn Read>) -> Result<()> {
        let (kind, size, target) = match &member.kind {
            Kind::File(size) => (EntryType::Regular, *size, None),
            Kind::Directory => (EntryType::Directory, 0, None),
            Kind::Symlink(target) => (EntryType::Symlink, 0, Some(target)),
            Kind::Link(target) => (EntryType::Link, 0, Some(target)),
            Kind::Device if self.is_exact => (EntryType::Char, 0, None),
            Kind::Pipe | Kind::Device => (EntryType::Fifo, 0, None),
        };
        self.room = self.room.checked_sub(size).ok_or_else(|| super::too_large(self.limit))?;
        let mut header = Header::new_ustar();
        let name = [member.path.as_os_str().as_bytes(), if kind.is_dir() { b"/" } else { b"" }].concat();
        let target = target.map(|target| target.as_os_str().as_bytes()).unwrap_or_default();
        let Timespec { tv_sec, tv_nsec } = member.modified.timespec();
        let time = format!("{tv_sec}.{tv_nsec:09}");
        let mut records: Vec<(String, &[u8])> = member
            .attributes
            .iter()
            .map(|(name, value)| (format!("{ATTRIBUTE}{name}"), &value[..]))
            .collect();
        records.extend(self.is_exact.then(|| ("mtime".to_owned(), time.as_bytes())));
        let fields = header.as_old_mut();
        for (key, text, field) in
            [("path", &name[..], &mut fields.name), ("linkpath", target, &mut fields.linkname)]
        {
            let fitting = text.len().min(LONGEST_NAME);
            field[..fitting].copy_from_slice(&text[..fitting]);
            records.extend((text.len() > fitting).then(|| (key.to_owned(), text)));
        }
        header.set_entry_type(kind);
        header.set_size(size);
        header.set_mode(member.mode);
        header.set_uid(member.owner.uid.into());
        header.set_gid(member.owner.gid.into());
        header.set_mtime(member.modified.since(Time::default()).as_secs());
        header.set_cksum();
        let mut content = content
            .map_or_else(|| Box::new(io::empty()) as Box<dyn Read>, |content| Box::new(content))
            .take(size);
        let extended =
            self.builder.append_pax_extensions(records.iter().map(|(key, value)| (key.as_str(), *value)));
        extended.and_then(|()| self.builder.append(&header, &mut content)).cannot_on("pack", &member.path)?;
        (content.limit() == 0).then_some(()).ok_or_else(|| {
            Error::new(format!("{} shrank while it was read", text::path(&member.path))).fix("try again")
        })
    }

    fn mark(&mut self, path: PathBuf) -> Result<()> {
        self.write(
            &Member {
                kind: Kind::File(0),
                mode: 0,
                modified: Time::default(),
                ..Member::directory(path, Ids::ROOT)
            },
            None,
        )
    }

    /// `stack` is a directory of an overlay's layers, and `path` its place in the image.
    pub fn add_changes(&mut self, stack: &Stack, path: &Path, map: IdMap) -> Result<()> {
        if path.iter().count() > tree::MAX_DEPTH {
            return Err(Error::new(format!("its directories are nested over {} deep", tree::MAX_DEPTH)));
        }
        for (name, (kind, level)) in stack.entries().cannot_on("read", path)? {
            let inner = path.join(&name);
            if LEFT_OUT.iter().any(|own| inner == Path::new(own)) {
                continue;
            }
            if kind == FileType::CharacterDevice {
                (!stack.opaque)
                    .then(|| {
                        self.mark(
                            path.join(
                                [WHITEOUT.as_ref(), &*name].into_iter().collect::<std::ffi::OsString>(),
                            ),
                        )
                    })
                    .transpose()?;
                continue;
            }
            let parent = stack.at(level).cannot_on("read", &inner)?;
            let stat = tree::stat_entry(parent, &name).cannot_on("read", &inner)?;
            let Some((member, mut content)) =
                Member::of((parent, &name), &stat, inner.clone(), map).cannot_on("read", &inner)?
            else {
                continue;
            };
            self.add_file(member, &stat, content.as_mut().map(|file| file as _))?;
            if kind == FileType::Directory {
                let child = stack.child(&name).cannot_on("read", &inner)?;
                (child.opaque && !stack.opaque).then(|| self.mark(inner.join(OPAQUE))).transpose()?;
                self.add_changes(&child, &inner, map)?;
            }
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<()> {
        self.builder.finish().cannot("write a layer")
    }
}
