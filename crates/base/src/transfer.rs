//! A file or a tree as a stream, for copying into and out of a sandbox. The receiver trusts nothing in it:
//! a name is one component, no link is followed, and a file is replaced by a rename.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use rustix::fs::{self, AtFlags, FileType, Mode};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::entry::{self, Slot};
use crate::{Context, Error, Result, Time, blocks, raw, text, tree};

const MAX_FRAME: usize = 2 * blocks::BLOCK as usize;

#[derive(Serialize, Deserialize)]
pub enum Item {
    Entry {
        #[serde(with = "raw")]
        name: OsString,
        mode: u32,
        modified: Time,
        kind: Kind,
    },
    Data(u64, #[serde(with = "serde_bytes")] Vec<u8>),
    /// Of a file or a directory.
    End,
}

#[derive(Serialize, Deserialize)]
pub enum Kind {
    File(u64),
    Directory,
    Link(#[serde(with = "raw")] OsString),
}

impl Item {
    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        out.write_all(&crate::channel::frame(self)?)
    }

    pub fn read(from: &mut dyn Read) -> io::Result<Self> {
        let mut length = [0; 4];
        from.read_exact(&mut length)?;
        let length = Some(u32::from_le_bytes(length) as usize).filter(|length| *length <= MAX_FRAME);
        let mut body = vec![0; length.ok_or(Errno::MSGSIZE)?];
        from.read_exact(&mut body)?;
        postcard::from_bytes(&body).map_err(io::Error::other)
    }

    /// `None` at the directory's end.
    pub fn name_in_directory(&self) -> io::Result<Option<&OsStr>> {
        match self {
            Self::End => Ok(None),
            Self::Entry { name, .. } if Path::new(name).file_name() == Some(name) => Ok(Some(name)),
            _ => Err(Errno::PROTO.into()),
        }
    }
}

pub struct Sender<'a> {
    pub out: &'a mut dyn Write,
    /// The device and inode of a directory to leave out.
    pub except: Option<(u64, u64)>,
}

impl Sender<'_> {
    fn put(&mut self, item: &Item) -> io::Result<()> {
        item.write(self.out)
    }

    /// Pipes, sockets and devices in a directory are left out. `path` is for errors.
    pub fn send(&mut self, (directory, name): Slot<'_>, path: &Path, depth: usize) -> Result<()> {
        let stat = tree::stat_entry(directory, name).cannot_on("read", path)?;
        let entry = |kind| Item::Entry {
            name: name.into(),
            mode: stat.st_mode,
            modified: Time::modified(&stat),
            kind,
        };
        match tree::kind(&stat) {
            FileType::RegularFile => {
                let file = tree::open_file(directory, name).cannot_on("read", path)?;
                self.put(&entry(Kind::File(stat.st_size as u64)))
                    .and_then(|()| blocks::each(&file, |offset, bytes| self.put(&Item::Data(offset, bytes))))
            }
            FileType::Symlink => {
                let target = fs::readlinkat(directory, name, []).cannot_on("read", path)?;
                let target = std::os::unix::ffi::OsStringExt::from_vec(target.into_bytes());
                return self.put(&entry(Kind::Link(target))).cannot_on("copy", path);
            }
            FileType::Directory if self.except != Some((stat.st_dev, stat.st_ino)) => {
                check_depth(depth, path)?;
                let inner = tree::open_dir(directory, name).cannot_on("read", path)?;
                self.put(&entry(Kind::Directory)).cannot_on("copy", path)?;
                for (name, _) in tree::entries(&inner).cannot_on("read", path)? {
                    self.send((inner.as_fd(), &name), &path.join(&name), depth + 1)?;
                }
                Ok(())
            }
            _ if depth > 0 => return Ok(()),
            _ => {
                return Err(Error::new(format!(
                    "{} is not a file or directory that can be copied",
                    text::path(path)
                )));
            }
        }
        .and_then(|()| self.put(&Item::End))
        .cannot_on("copy", path)
    }
}

fn check_depth(depth: usize, path: &Path) -> Result<()> {
    let too_deep = || Error::new(format!("{} is nested over {} deep", text::path(path), tree::MAX_DEPTH));
    (depth <= tree::MAX_DEPTH).then_some(()).ok_or_else(too_deep)
}

/// The directory that holds what a user typed, and its name in there. `DIR/.` and `DIR/` are the directory itself.
pub fn locate(path: &Path, open: &dyn Fn(&Path) -> io::Result<OwnedFd>) -> io::Result<(OwnedFd, OsString)> {
    let typed = path.as_os_str().as_encoded_bytes();
    match path.parent().zip(path.file_name()).filter(|_| !typed.ends_with(b"/.") && !typed.ends_with(b"/")) {
        Some((parent, name)) => Ok((open(parent)?, name.into())),
        None => Ok((open(path)?, ".".into())),
    }
}

/// The name that a source gets in a directory. `None` when only what is in it is meant.
pub fn own_name(source: &Path) -> Option<&OsStr> {
    source.file_name().filter(|_| !source.as_os_str().as_encoded_bytes().ends_with(b"/."))
}

/// As with `cp`, a destination that is a directory gets the source in it, under `name`.
pub fn receive(
    from: &mut dyn Read,
    destination: &Path,
    name: Option<&OsStr>,
    open: &dyn Fn(&Path) -> io::Result<OwnedFd>,
) -> Result<()> {
    let mut receiver = Receiver { from };
    let first = receiver.next().cannot("read the source")?;
    let is_directory = matches!(first, Item::Entry { kind: Kind::Directory, .. });
    let (parent, name, path): (_, OsString, PathBuf) = match open(destination) {
        Ok(directory) => {
            (directory, name.unwrap_or(".".as_ref()).into(), destination.join(name.unwrap_or_default()))
        }
        Err(_) => {
            let bare = if is_directory { destination.components().as_path() } else { destination };
            let (parent, name) = locate(bare, open).cannot_on("write to", destination)?;
            (parent, name, destination.to_owned())
        }
    };
    receiver.entry(first, (parent.as_fd(), &name), &path, 0)
}

struct Receiver<'a> {
    from: &'a mut dyn Read,
}

impl Receiver<'_> {
    fn next(&mut self) -> io::Result<Item> {
        Item::read(self.from)
    }

    fn entry(&mut self, item: Item, to: Slot<'_>, path: &Path, depth: usize) -> Result<()> {
        let Item::Entry { mode, modified, kind, .. } = item else {
            return Err(Errno::PROTO).cannot_on("copy", path);
        };
        let (mode, owner) =
            (Mode::from_raw_mode(mode & 0o777), entry::owner(&fs::fstat(to.0).cannot_on("write", path)?));
        if !matches!(kind, Kind::Directory) {
            let is_plain = |there: FileType| {
                [FileType::RegularFile, FileType::Symlink, FileType::Directory].contains(&there)
            };
            if tree::stat_entry(to.0, to.1).is_ok_and(|there| !is_plain(tree::kind(&there))) {
                return Err(Error::new(format!(
                    "cannot replace {}: it is a device, pipe or socket",
                    text::path(path)
                )));
            }
            let draft = OsString::from(format!(".gabion-copy-{}", Time::now().0));
            let written = self.write_draft(&kind, (to.0, &draft), mode).and_then(|()| {
                entry::give_owner((to.0, &draft), owner)?;
                entry::set_time((to.0, &draft), modified)?;
                Ok(fs::renameat(to.0, &draft, to.0, to.1)?)
            });
            return written
                .inspect_err(|_| _ = fs::unlinkat(to.0, &draft, AtFlags::empty()))
                .cannot_on("write", path);
        }
        check_depth(depth, path)?;
        let is_new = match fs::mkdirat(to.0, to.1, Mode::RWXU) {
            Err(Errno::EXIST) => false,
            made => made
                .map_err(io::Error::from)
                .and_then(|()| entry::give_owner(to, owner))
                .map(|()| true)
                .cannot_on("make", path)?,
        };
        let directory = tree::open_dir(to.0, to.1).cannot_on("write to", path)?;
        self.fill(directory.as_fd(), path, depth)?;
        if is_new { fs::fchmod(directory, mode).cannot_on("write", path) } else { Ok(()) }
    }

    fn fill(&mut self, directory: BorrowedFd<'_>, path: &Path, depth: usize) -> Result<()> {
        loop {
            let item = self.next().cannot_on("copy", path)?;
            let Some(name) = item.name_in_directory().cannot_on("copy", path)?.map(OsStr::to_owned) else {
                return Ok(());
            };
            self.entry(item, (directory, &name), &path.join(&name), depth + 1)?;
        }
    }

    fn write_draft(&mut self, kind: &Kind, draft: Slot<'_>, mode: Mode) -> io::Result<()> {
        let size = match kind {
            Kind::Link(target) => return Ok(fs::symlinkat(target, draft.0, draft.1)?),
            Kind::File(size) => *size,
            Kind::Directory => return Err(Errno::ISDIR.into()),
        };
        let file: File = entry::create(draft)?;
        file.set_len(size)?;
        loop {
            match self.next()? {
                Item::Data(offset, bytes) => file.write_all_at(&bytes, offset)?,
                Item::End => return Ok(fs::fchmod(&file, mode)?),
                Item::Entry { .. } => return Err(Errno::PROTO.into()),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hostile_stream_writes_nothing_outside() {
        let entry =
            |name: &str, kind| Item::Entry { name: name.into(), mode: 0o755, modified: Time(0), kind };
        let file = |name: &str| vec![entry(name, Kind::File(0)), Item::End];
        let mut through_link = vec![entry("way", Kind::Link("../..".into())), entry("way", Kind::Directory)];
        through_link.extend(file("escaped"));
        for items in [file("../../escaped"), file(".."), through_link] {
            let scratch = tempfile::tempdir().unwrap();
            std::fs::create_dir(scratch.path().join("into")).unwrap();
            let mut stream = Vec::new();
            let mut sender = Sender { out: &mut stream, except: None };
            let whole =
                std::iter::once(entry("..", Kind::Directory)).chain(items).chain([Item::End, Item::End]);
            whole.for_each(|item| sender.put(&item).unwrap());
            let open = |path: &Path| Ok(tree::open_root(path)?);
            assert!(
                receive(&mut &stream[..], &scratch.path().join("into"), Some("top".as_ref()), &open).is_err()
            );
            assert!(scratch.path().join("into/top").is_dir() && !scratch.path().join("escaped").exists());
        }
    }
}
