//! Packs a directory of the store's so that it comes back the same on another machine. An image's layer would not: it has
//! no fractions of a second, forbids some names, and says what it hides only in terms of the layers below.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufRead, Cursor, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use gabion_base::entry::{self, Slot};
use gabion_base::ids::{IdMap, Ids};
use gabion_base::{Context, Error, Result, blocks, tree, whiteout};
use rustix::fs::{self, AtFlags, FileType, Mode, XattrFlags};

use super::{Archive, Kind, Member, Packer, attributes, stream};
use crate::{Descriptor, Images};

const BLOCK: usize = 4096;
/// An attribute with a file's length. Its content is then only its stretches of data, each after its offset and length.
const SPARSE: &str = "gabion.sparse";
const STRETCH_HEAD: u64 = 16;

impl Images<'_> {
    /// Nothing may change it meanwhile.
    pub fn pack_exactly(&self, directory: &Path, map: IdMap) -> Result<Descriptor> {
        let root = tree::open_root(directory).cannot_on("read", directory)?;
        let packed = self.make_layer(|out| {
            let mut packer = Packer::new(out, self.layer_limit);
            packer.is_exact = true;
            pack(&mut packer, (root.as_fd(), ".".as_ref()), PathBuf::new(), map)
                .and_then(|()| packer.finish())
        });
        packed.map(|layer| layer.packed)
    }

    /// `directory` is there whole and on the disk, or not at all.
    pub fn unpack_exactly(&self, packed: &Descriptor, directory: &Path, map: IdMap) -> Result<()> {
        let draft = self.draft()?;
        let root = tree::open_root(&draft.0).cannot_on("open", &draft.0)?;
        stream::alongside(self.open_blob(packed)?, self.layer_limit, |plain| {
            unpack(&mut Archive::new(plain, self.layer_limit), &root, map)
        })?;
        fs::syncfs(&root).and_then(|()| fs::rename(&draft.0, directory)).cannot_on("write", directory)
    }
}

fn pack(packer: &mut Packer<impl Write>, slot: Slot<'_>, path: PathBuf, map: IdMap) -> Result<()> {
    if path.iter().count() > tree::MAX_DEPTH {
        return Err(Error::new(format!("its directories are nested over {} deep", tree::MAX_DEPTH)));
    }
    let stat = tree::stat_entry(slot.0, slot.1).cannot_on("read", &path)?;
    let Some((mut member, mut content)) =
        Member::of(slot, &stat, path.clone(), map).cannot_on("read", &path)?
    else {
        // A socket has no listener any more, but still hides what lies below it.
        let hidden =
            Member { kind: Kind::Device, modified: Default::default(), ..Member::directory(path, Ids::ROOT) };
        return packer.add(&hidden, None);
    };
    if let Some(file) = content.as_ref().filter(|_| stat.st_size > stat.st_blocks * 512) {
        let mut data = Stretches::of(file).cannot_on("read", &path)?;
        member.kind = Kind::File(data.left.iter().map(|range| STRETCH_HEAD + range.end - range.start).sum());
        member.attributes.push((SPARSE.to_owned(), stat.st_size.to_le_bytes().into()));
        return packer.add_file(member, &stat, Some(&mut data));
    }
    if member.kind != Kind::Directory {
        return packer.add_file(member, &stat, content.as_mut().map(|file| file as _));
    }
    let directory = tree::open_dir(slot.0, slot.1).cannot_on("read", &path)?;
    member
        .attributes
        .extend(whiteout::is_opaque(&directory).then(|| (whiteout::OPAQUE.to_owned(), b"y".into())));
    packer.add(&member, None)?;
    let mut names: Vec<OsString> =
        tree::entries(&directory).cannot_on("read", &path)?.into_iter().map(|(name, _)| name).collect();
    names.sort_unstable();
    names.iter().try_for_each(|name| pack(packer, (directory.as_fd(), name), path.join(name), map))
}

/// Each member comes after its directory, which is still open, so no link is ever followed.
fn unpack(archive: &mut Archive<impl BufRead>, root: &OwnedFd, map: IdMap) -> Result<()> {
    let damaged = || Error::new("its archive is out of order");
    let top = archive.next_member()?.filter(|top| top.kind == Kind::Directory && top.path == Path::new(""));
    let mut open = vec![(top.ok_or_else(damaged)?, root.try_clone().cannot("open a directory")?)];
    loop {
        let member = archive.next_member()?;
        let parent = member.as_ref().and_then(|member| member.path.parent());
        while let Some((done, directory)) = open.pop_if(|(known, _)| Some(known.path.as_path()) != parent) {
            describe((directory.as_fd(), ".".as_ref()), Some(&directory), &done, map)
                .cannot_on("unpack", &done.path)?;
        }
        let Some(member) = member else { return Ok(()) };
        let ((_, parent), name) = open
            .last()
            .filter(|_| open.len() <= tree::MAX_DEPTH)
            .zip(member.path.file_name())
            .ok_or_else(damaged)?;
        let made =
            make((parent.as_fd(), name), &member, archive, root, map).cannot_on("unpack", &member.path)?;
        open.extend(made.map(|directory| (member, directory)));
    }
}

/// Returns a directory, which is described once it is filled.
fn make(
    slot: Slot<'_>,
    member: &Member,
    archive: &mut Archive<impl BufRead>,
    root: &OwnedFd,
    map: IdMap,
) -> io::Result<Option<OwnedFd>> {
    match &member.kind {
        Kind::Directory => {
            fs::mkdirat(slot.0, slot.1, Mode::RWXU)?;
            return Ok(Some(tree::open_dir(slot.0, slot.1)?));
        }
        Kind::Device => whiteout::make(slot.0, slot.1)?,
        Kind::Link(target) => {
            let (from, name) = tree::open_parent(root, target)?;
            fs::linkat(from, name, slot.0, slot.1, AtFlags::empty())?;
        }
        Kind::Symlink(target) => {
            fs::symlinkat(target, slot.0, slot.1)?;
            describe(slot, None, member, map)?;
        }
        Kind::Pipe => {
            fs::mknodat(slot.0, slot.1, FileType::Fifo, Mode::empty(), 0)?;
            describe(slot, None, member, map)?;
            fs::chmodat(slot.0, slot.1, Mode::from_raw_mode(member.mode), AtFlags::empty())?;
        }
        Kind::File(size) => {
            let mut file = WithHoles(entry::create(slot)?);
            match member.attributes.iter().find(|(name, _)| name == SPARSE) {
                Some((_, length)) => {
                    let length = length[..].try_into().map_err(io::Error::other)?;
                    place_stretches(archive, &mut file)
                        .and_then(|()| file.0.set_len(u64::from_le_bytes(length)))?
                }
                None => archive.copy_to(&mut file).and_then(|()| file.0.set_len(*size))?,
            }
            describe(slot, Some(&file.0.into()), member, map)?;
        }
    }
    Ok(None)
}

/// The owner comes first, since a change of it clears set-id bits and capabilities.
fn describe(slot: Slot<'_>, opened: Option<&OwnedFd>, member: &Member, map: IdMap) -> io::Result<()> {
    let Ids { uid, gid } = map.on_host(member.owner, Ids::of_caller());
    entry::give_owner(slot, (uid, gid))?;
    if let Some(opened) = opened {
        attributes::set(opened.as_fd(), &member.attributes, map);
        if member.attributes.iter().any(|(name, _)| name == whiteout::OPAQUE) {
            fs::fsetxattr(opened, whiteout::OPAQUE, b"y", XattrFlags::empty())?;
        }
        fs::fchmod(opened, Mode::from_raw_mode(member.mode))?;
    }
    entry::set_time(slot, member.modified)
}

/// Holes cost no time, and do not count against a layer's limit.
struct Stretches<'a> {
    file: &'a File,
    left: VecDeque<Range<u64>>,
    current: Cursor<Vec<u8>>,
}

impl<'a> Stretches<'a> {
    fn of(file: &'a File) -> io::Result<Self> {
        let mut left = VecDeque::<Range<u64>>::new();
        while let Some(range) = blocks::next(file, left.back().map_or(0, |last| last.end))? {
            left.push_back(range);
        }
        Ok(Self { file, left, current: Cursor::default() })
    }
}

impl Read for Stretches<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        if self.current.fill_buf()?.is_empty()
            && let Some(range) = self.left.pop_front()
        {
            let head = [range.start, range.end - range.start].map(u64::to_le_bytes);
            self.current = Cursor::new([head.as_flattened(), &blocks::read(self.file, &range)?].concat());
        }
        self.current.read(into)
    }
}

fn place_stretches(content: &mut impl Read, file: &mut WithHoles) -> io::Result<()> {
    loop {
        let mut head = Vec::new();
        content.take(STRETCH_HEAD).read_to_end(&mut head)?;
        let [offset, length] = head.as_chunks().0 else { return Ok(()) };
        file.0.seek(SeekFrom::Start(u64::from_le_bytes(*offset)))?;
        io::copy(&mut content.take(u64::from_le_bytes(*length)), file)?;
    }
}

/// A sparse file must not take more of the disk here than it did at its source.
struct WithHoles(File);

impl Write for WithHoles {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let is_hole = |block: &[u8]| *block == [0; BLOCK][..block.len()];
        let starts_with_hole = bytes.chunks(BLOCK).next().is_some_and(is_hole);
        let length =
            bytes.chunks(BLOCK).take_while(|block| is_hole(block) == starts_with_hole).map(<[u8]>::len).sum();
        if starts_with_hole {
            self.0.seek(SeekFrom::Current(length as i64)).map(|_| length)
        } else {
            self.0.write(&bytes[..length])
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
