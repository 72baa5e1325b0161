//! Writes an archive as an overlay's layer, over those below it.
//!
//! The image's links are followed in memory, as if its top were the root. The kernel is only ever given one name in
//! an open directory of the new layer, or a path below it with links forbidden.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io::{self, BufRead};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use gabion_base::entry::{self, Slot};
use gabion_base::ids::{IdMap, Ids};
use gabion_base::{Context, Result, Time, tree};
use gabion_store::Rooted;
use gabion_store::rooted::{read_link, resolve};
use rustix::fs::{self, AtFlags, FileType, Mode};
use rustix::io::Errno;

use super::{Archive, Kind, Member, attributes};

pub(super) const WHITEOUT: &str = ".wh.";
pub(super) const OPAQUE: &str = ".wh..wh..opq";
const DEEPEST: usize = 256;

struct Unpacker<'a> {
    root: BorrowedFd<'a>,
    lower: &'a Rooted,
    map: IdMap,
    caller: Ids,
    /// The mode and time of each directory, for when it has been filled.
    directories: BTreeMap<PathBuf, (u32, Time)>,
    /// The latest member's parent: as it was named, as it is, and open.
    latest: Option<(PathBuf, PathBuf, Rc<OwnedFd>)>,
}

pub(super) fn unpack(
    archive: &mut Archive<impl BufRead>,
    root: BorrowedFd<'_>,
    lower: &Rooted,
    map: IdMap,
) -> Result<()> {
    let mut unpacker =
        Unpacker { root, lower, map, caller: Ids::of_caller(), directories: BTreeMap::new(), latest: None };
    unpacker.inherit((root, ".".as_ref()), Path::new("")).cannot("unpack it")?;
    while let Some(member) = archive.next_member()? {
        unpacker.add(&member, archive).cannot_on("unpack", &member.path)?;
    }
    unpacker.directories.iter().rev().try_for_each(|(path, (mode, modified))| {
        let finish = |directory: OwnedFd| {
            entry::set_time((directory.as_fd(), ".".as_ref()), *modified)?;
            io::Result::Ok(fs::fchmod(directory, Mode::from_raw_mode(*mode))?)
        };
        tree::open_dir(root, path).map_err(io::Error::from).and_then(finish).cannot_on("unpack", path)
    })
}

fn kind_at((directory, name): Slot<'_>) -> Option<FileType> {
    tree::stat_entry(directory, name).ok().map(|stat| tree::kind(&stat))
}

impl Unpacker<'_> {
    /// Whether this layer has nothing at a real path, and nothing above it that hides the lower ones.
    fn shows_lower(&self, real: &Path) -> bool {
        tree::stat(self.root, real).err() == Some(Errno::NOENT)
    }

    fn link_at(&self, real: &Path) -> Option<PathBuf> {
        if self.shows_lower(real) {
            return self.lower.link_at(real);
        }
        let (parent, name) = tree::open_parent(self.root, real).ok()?;
        read_link((parent.as_fd(), name))
    }

    fn resolve(&self, path: &Path) -> io::Result<PathBuf> {
        let real = if self.directories.contains_key(path) {
            path.to_owned()
        } else {
            resolve(path, |real| self.link_at(real))?
        };
        (real.iter().count() < DEEPEST)
            .then_some(real)
            .ok_or_else(|| io::Error::other(format!("it is over {DEEPEST} directories deep")))
    }

    fn give(&self, slot: Slot<'_>, owner: Ids) -> io::Result<()> {
        let Ids { uid, gid } = self.map.on_host(owner, self.caller);
        entry::give_owner(slot, (uid, gid))
    }

    /// A directory that no member describes is as the lower layers have it.
    fn inherit(&mut self, slot: Slot<'_>, real: &Path) -> io::Result<()> {
        let below = self.lower.stat(real).filter(|below| tree::kind(below) == FileType::Directory);
        self.directories.insert(
            real.to_owned(),
            below.map_or((0o755, Time::now()), |below| (below.st_mode & 0o7777, Time::modified(&below))),
        );
        let Some((below, Some(source))) = below.map(|below| (below, self.lower.directory(real).ok())) else {
            return self.give(slot, Ids::ROOT);
        };
        let made = tree::open_dir(slot.0, slot.1)?;
        source.top().inspect(|source| entry::copy_attributes(*source, made.as_fd()));
        entry::give_owner(slot, entry::owner(&below))
    }

    /// Opens a directory of this layer, and makes it and those above it where they are missing.
    fn directory(&mut self, real: &Path) -> io::Result<OwnedFd> {
        if let Some((parent, name)) =
            real.parent().zip(real.file_name()).filter(|_| !self.directories.contains_key(real))
        {
            let parent = self.directory(parent)?;
            let slot = (parent.as_fd(), name);
            let is_file_below = || self.lower.stat(real).is_some() && !self.lower.is_directory(real);
            match kind_at(slot) {
                Some(FileType::CharacterDevice) => {
                    self.make_directory(slot, real).and_then(|()| self.give(slot, Ids::ROOT))?
                }
                None if !is_file_below() => {
                    self.make_directory(slot, real).and_then(|()| self.inherit(slot, real))?
                }
                _ => return Err(Errno::NOTDIR.into()),
            }
        }
        Ok(tree::open_dir(self.root, real)?)
    }

    fn make_directory(&mut self, slot: Slot<'_>, real: &Path) -> io::Result<()> {
        let replaces =
            fs::mkdirat(slot.0, slot.1, Mode::RWXU).map(|()| false).or_else(|errno| match errno {
                Errno::EXIST => fs::unlinkat(slot.0, slot.1, AtFlags::empty())
                    .and_then(|()| fs::mkdirat(slot.0, slot.1, Mode::RWXU))
                    .map(|()| true),
                _ => Err(errno),
            })?;
        self.directories.insert(real.to_owned(), (0o755, Time::now()));
        if replaces {
            self.latest = None;
            self.hide_below(real)?;
        }
        Ok(())
    }

    /// An overlay has no opaque top, so each name gets a whiteout instead.
    fn hide_below(&mut self, real: &Path) -> io::Result<()> {
        self.lower.names(real)?.iter().try_for_each(|name| self.hide(real, name))
    }

    /// Hides what the lower layers have. What this one has stays.
    fn hide(&mut self, parent: &Path, name: &OsStr) -> io::Result<()> {
        let real = parent.join(name);
        if self.directories.contains_key(&real) {
            self.hide_below(&real)?;
        } else if self.shows_lower(&real) && self.lower.stat(&real).is_some() {
            self.latest = None;
            fs::mknodat(self.directory(parent)?, name, FileType::CharacterDevice, Mode::empty(), 0)?;
        }
        Ok(())
    }

    /// Takes away what an earlier member has put there.
    fn clear(&mut self, slot: Slot<'_>, real: &Path) -> io::Result<()> {
        let inner: Vec<PathBuf> = self
            .directories
            .range(real.to_owned()..)
            .map(|(path, _)| path.clone())
            .take_while(|path| path.starts_with(real))
            .collect();
        inner.iter().for_each(|path| _ = self.directories.remove(path));
        self.latest = None;
        Ok(tree::remove(slot.0, slot.1)?)
    }

    fn parent(&mut self, named: &Path) -> io::Result<(PathBuf, Rc<OwnedFd>)> {
        if let Some((_, real, open)) = self.latest.as_ref().filter(|(latest, ..)| latest == named) {
            return Ok((real.clone(), open.clone()));
        }
        let real = self.resolve(named)?;
        let open = Rc::new(self.directory(&real)?);
        // A member may replace one of the links that led here.
        self.latest = (real == named).then(|| (named.to_owned(), real.clone(), open.clone()));
        Ok((real, open))
    }

    fn add(&mut self, member: &Member, archive: &mut Archive<impl BufRead>) -> io::Result<()> {
        let Some((named, name)) = member.path.parent().zip(member.path.file_name()) else {
            return if member.kind == Kind::Directory {
                self.describe((self.root, ".".as_ref()), Path::new(""), member)
            } else {
                Err(Errno::ISDIR.into())
            };
        };
        // The bookkeeping of AUFS, which old images have.
        if named.iter().any(|part| part.as_bytes().starts_with(WHITEOUT.as_bytes())) {
            return Ok(());
        }
        if let Some(hidden) = name.as_bytes().strip_prefix(WHITEOUT.as_bytes()) {
            let real = self.resolve(named)?;
            return match hidden {
                _ if name == OPAQUE => self.directory(&real).and_then(|_| self.hide_below(&real)),
                b"" | b"." | b".." => Err(io::Error::other("a whiteout has to name a file")),
                hidden => self.hide(&real, OsStr::from_bytes(hidden)),
            };
        }
        let (above, parent) = self.parent(named)?;
        let (slot, real) = ((parent.as_fd(), name), above.join(name));
        if member.kind == Kind::Directory {
            if !self.directories.contains_key(&real) {
                self.make_directory(slot, &real)?;
            }
            return self.describe(slot, &real, member);
        }
        let target = if let Kind::Link(target) = &member.kind { Some(self.own_copy(target)?) } else { None };
        if target.as_ref() == Some(&real) {
            return Ok(());
        }
        let root = self.root;
        let make = || match (&member.kind, &target) {
            (_, Some(target)) => {
                let (from, target) = tree::open_parent(root, target)?;
                Ok(fs::linkat(from, target, slot.0, name, AtFlags::empty()).map(|()| None)?)
            }
            (Kind::Symlink(target), _) => Ok(fs::symlinkat(target, slot.0, name).map(|()| None)?),
            (Kind::File(_), _) => entry::create(slot).map(Some),
            _ => Ok(fs::mknodat(slot.0, name, FileType::Fifo, Mode::empty(), 0).map(|()| None)?),
        };
        let file = match make() {
            // A sandbox has its own few, and can open no other.
            _ if member.kind == Kind::Device => {
                return self.clear(slot, &real).and_then(|()| self.hide(&above, name));
            }
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                self.clear(slot, &real).and_then(|()| make())?
            }
            made => made?,
        };
        if target.is_some() {
            return Ok(());
        }
        // In this order, since a write or a change of owner clears set-id bits and capabilities.
        file.iter().try_for_each(|mut file| archive.copy_to(&mut file))?;
        self.give(slot, member.owner)?;
        if let Some(file) = &file {
            attributes::set(file.as_fd(), &member.attributes, self.map);
            fs::fchmod(file, Mode::from_raw_mode(member.mode))?;
        } else if member.kind == Kind::Pipe {
            fs::chmodat(slot.0, name, Mode::from_raw_mode(member.mode), AtFlags::empty())?;
        }
        entry::set_time(slot, member.modified)
    }

    fn describe(&mut self, slot: Slot<'_>, real: &Path, member: &Member) -> io::Result<()> {
        self.directories.insert(real.to_owned(), (member.mode, member.modified));
        if !member.attributes.is_empty() {
            attributes::set(tree::open_dir(slot.0, slot.1)?.as_fd(), &member.attributes, self.map);
        }
        self.give(slot, member.owner)
    }

    /// The real path of a hard link's target, which is copied up if it is a lower layer's.
    fn own_copy(&mut self, target: &Path) -> io::Result<PathBuf> {
        let missing = || io::Error::other("it is a hard link to a file that the image does not have");
        let (above, name) = target.parent().zip(target.file_name()).ok_or_else(missing)?;
        let above = self.resolve(above)?;
        let real = above.join(name);
        if self.shows_lower(&real) && !self.lower.is_directory(&real) && self.lower.stat(&real).is_some() {
            let parent = self.directory(&above)?;
            let to = (parent.as_fd(), name);
            self.lower
                .with(&real, |from, _| entry::copy(from, to).map(|()| entry::copy_capabilities(from, to)))
                .transpose()?;
        }
        match tree::stat(self.root, &real).map(|stat| tree::kind(&stat)) {
            Ok(FileType::RegularFile | FileType::Symlink | FileType::Fifo) => Ok(real),
            _ => Err(missing()),
        }
    }
}
