//! Sends a file or a tree as a stream, for copying into and out of a sandbox. The receiver trusts nothing in
//! the stream: a name must be one component, no link is followed, and a file is replaced by a rename.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::fs::{self, AtFlags, FileType, Mode};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::entry::{self, EntryRef};
use crate::{Context, Error, Result, Time, blocks, raw, text, tree};

const MAX_FRAME: usize = 2 * blocks::BLOCK_SIZE as usize;

/// One frame of the stream. A file is an `Entry`, its `Data` and an `End`. A directory is an `Entry`, the
/// items of its entries and an `End`. A link is only an `Entry`.
#[derive(Serialize, Deserialize)]
pub enum Item {
    Entry {
        #[serde(with = "raw")]
        name: OsString,
        mode: u32,
        modified: Time,
        kind: Kind,
    },
    /// An offset in the file, and the bytes there.
    Data(u64, #[serde(with = "serde_bytes")] Vec<u8>),
    /// The end of a file or a directory.
    End,
}

/// What an [`Item::Entry`] is.
#[derive(Serialize, Deserialize)]
pub enum Kind {
    /// A regular file of this size.
    File(u64),
    Directory,
    /// A symbolic link with this target.
    Link(#[serde(with = "raw")] OsString),
}

impl Item {
    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        out.write_all(&crate::channel::frame(self)?)
    }

    pub fn read(from: &mut dyn Read) -> io::Result<Self> {
        let mut length = [0; 4];
        from.read_exact(&mut length)?;
        let length = u32::from_le_bytes(length) as usize;
        if length > MAX_FRAME {
            return Err(Errno::MSGSIZE.into());
        }
        let mut body = vec![0; length];
        from.read_exact(&mut body)?;
        postcard::from_bytes(&body).map_err(io::Error::other)
    }

    /// Returns the name of an item that was read within a directory, or `None` at the directory's end. Fails
    /// unless the name is one plain component.
    pub fn name_in_directory(&self) -> io::Result<Option<&OsStr>> {
        match self {
            Self::End => Ok(None),
            Self::Entry { name, .. } if Path::new(name).file_name() == Some(name) => Ok(Some(name)),
            _ => Err(Errno::PROTO.into()),
        }
    }
}

/// Writes files and trees to a stream.
pub struct Sender<'a> {
    pub out: &'a mut dyn Write,
    /// The device and inode of a directory to leave out.
    pub except: Option<(u64, u64)>,
}

impl Sender<'_> {
    fn write_item(&mut self, item: &Item) -> io::Result<()> {
        item.write(self.out)
    }

    /// Sends an entry with all that is in it. Pipes, sockets and devices within a directory are left out.
    /// `path` is only for error messages.
    pub fn send(&mut self, (directory, name): EntryRef<'_>, path: &Path, depth: usize) -> Result<()> {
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
                self.write_item(&entry(Kind::File(stat.st_size as u64))).cannot_on("copy", path)?;
                blocks::each(&file, |offset, bytes| self.write_item(&Item::Data(offset, bytes)))
                    .cannot_on("copy", path)?;
            }
            FileType::Symlink => {
                let target = fs::readlinkat(directory, name, []).cannot_on("read", path)?;
                let target = OsString::from_vec(target.into_bytes());
                return self.write_item(&entry(Kind::Link(target))).cannot_on("copy", path);
            }
            FileType::Directory if self.except != Some((stat.st_dev, stat.st_ino)) => {
                check_depth(depth, path)?;
                let subdirectory = tree::open_dir(directory, name).cannot_on("read", path)?;
                self.write_item(&entry(Kind::Directory)).cannot_on("copy", path)?;
                for (name, _) in tree::entries(&subdirectory).cannot_on("read", path)? {
                    self.send((subdirectory.as_fd(), &name), &path.join(&name), depth + 1)?;
                }
            }
            _ if depth > 0 => return Ok(()),
            _ => {
                return Err(Error::new(format!(
                    "{} is not a file or directory that can be copied",
                    text::path(path)
                )));
            }
        }
        self.write_item(&Item::End).cannot_on("copy", path)
    }
}

fn check_depth(depth: usize, path: &Path) -> Result<()> {
    if depth > tree::MAX_DEPTH {
        return Err(Error::new(format!("{} is nested over {} deep", text::path(path), tree::MAX_DEPTH)));
    }
    Ok(())
}

/// Opens the directory that holds a path that a user typed, and returns it with the name in it. For `DIR/.`
/// and `DIR/`, it returns that directory itself and the name `.`.
pub fn locate(path: &Path, open: &dyn Fn(&Path) -> io::Result<OwnedFd>) -> io::Result<(OwnedFd, OsString)> {
    let bytes = path.as_os_str().as_encoded_bytes();
    let is_directory_itself = bytes.ends_with(b"/.") || bytes.ends_with(b"/");
    if !is_directory_itself
        && let Some(parent) = path.parent()
        && let Some(name) = path.file_name()
    {
        return Ok((open(parent)?, name.into()));
    }
    Ok((open(path)?, ".".into()))
}

/// Returns the name that `source` gets when it is copied into a directory. Returns `None` for `DIR/.`, which
/// means only the directory's entries.
pub fn name_at_destination(source: &Path) -> Option<&OsStr> {
    if source.as_os_str().as_encoded_bytes().ends_with(b"/.") { None } else { source.file_name() }
}

/// Writes the file or tree in a stream to `destination`. As with `cp`, a destination that is a directory gets
/// the source inside it, under `name`. `open` opens a directory by its path.
pub fn receive(
    from: &mut dyn Read,
    destination: &Path,
    name: Option<&OsStr>,
    open: &dyn Fn(&Path) -> io::Result<OwnedFd>,
) -> Result<()> {
    let mut receiver = Receiver { from };
    let first = receiver.next().cannot("read the source")?;
    let is_directory = matches!(first, Item::Entry { kind: Kind::Directory, .. });
    if let Ok(directory) = open(destination) {
        let path = destination.join(name.unwrap_or_default());
        let name = name.unwrap_or(".".as_ref());
        return receiver.receive_entry(first, (directory.as_fd(), name), &path, 0);
    }
    // A directory may be copied to a `NEW/` that does not exist yet, so its trailing slash is dropped.
    let new_path = if is_directory { destination.components().as_path() } else { destination };
    let (parent, name) = locate(new_path, open).cannot_on("write to", destination)?;
    receiver.receive_entry(first, (parent.as_fd(), &name), destination, 0)
}

/// What a received entry is given besides its content.
struct Metadata {
    mode: Mode,
    owner: (u32, u32),
    modified: Time,
}

struct Receiver<'a> {
    from: &'a mut dyn Read,
}

impl Receiver<'_> {
    fn next(&mut self) -> io::Result<Item> {
        Item::read(self.from)
    }

    /// Writes the entry that starts with `item` to `to`. It gets the owner of the directory that holds it.
    fn receive_entry(&mut self, item: Item, to: EntryRef<'_>, path: &Path, depth: usize) -> Result<()> {
        let Item::Entry { mode, modified, kind, .. } = item else {
            return Err(Errno::PROTO).cannot_on("copy", path);
        };
        let (parent, _) = to;
        let owner = entry::owner(&fs::fstat(parent).cannot_on("write", path)?);
        let metadata = Metadata { mode: Mode::from_raw_mode(mode & 0o777), owner, modified };
        match kind {
            Kind::Directory => self.receive_directory(to, &metadata, path, depth),
            Kind::File(_) | Kind::Link(_) => self.receive_file_or_link(&kind, to, &metadata, path),
        }
    }

    /// Writes a file or a link under a temporary name, and then renames it into place.
    fn receive_file_or_link(
        &mut self,
        kind: &Kind,
        to: EntryRef<'_>,
        metadata: &Metadata,
        path: &Path,
    ) -> Result<()> {
        let (parent, name) = to;
        if let Ok(existing) = tree::stat_entry(parent, name)
            && !matches!(
                tree::kind(&existing),
                FileType::RegularFile | FileType::Symlink | FileType::Directory
            )
        {
            return Err(Error::new(format!(
                "cannot replace {}: it is a device, pipe or socket",
                text::path(path)
            )));
        }
        let draft = OsString::from(format!(".gabion-copy-{}", Time::now().0));
        let result = self.write_and_rename(kind, (parent, &draft), name, metadata);
        if result.is_err() {
            let _ = fs::unlinkat(parent, &draft, AtFlags::empty());
        }
        result.cannot_on("write", path)
    }

    fn write_and_rename(
        &mut self,
        kind: &Kind,
        draft: EntryRef<'_>,
        name: &OsStr,
        metadata: &Metadata,
    ) -> io::Result<()> {
        self.write_draft(kind, draft, metadata.mode)?;
        entry::set_owner(draft, metadata.owner)?;
        entry::set_time(draft, metadata.modified)?;
        let (parent, draft_name) = draft;
        Ok(fs::renameat(parent, draft_name, parent, name)?)
    }

    /// Creates a directory, or adds to one that exists, which then keeps its owner and mode.
    fn receive_directory(
        &mut self,
        to: EntryRef<'_>,
        metadata: &Metadata,
        path: &Path,
        depth: usize,
    ) -> Result<()> {
        check_depth(depth, path)?;
        let (parent, name) = to;
        let is_new = match fs::mkdirat(parent, name, Mode::RWXU) {
            Ok(()) => true,
            Err(Errno::EXIST) => false,
            Err(errno) => return Err(io::Error::from(errno)).cannot_on("make", path),
        };
        if is_new {
            entry::set_owner(to, metadata.owner).cannot_on("make", path)?;
        }
        let directory = tree::open_dir(parent, name).cannot_on("write to", path)?;
        self.receive_entries(directory.as_fd(), path, depth)?;
        // The mode comes last, because it may forbid writing the entries.
        if is_new {
            fs::fchmod(directory, metadata.mode).cannot_on("write", path)?;
        }
        Ok(())
    }

    /// Writes entries into `directory` until the stream ends that directory.
    fn receive_entries(&mut self, directory: BorrowedFd<'_>, path: &Path, depth: usize) -> Result<()> {
        loop {
            let item = self.next().cannot_on("copy", path)?;
            let Some(name) = item.name_in_directory().cannot_on("copy", path)?.map(OsStr::to_owned) else {
                return Ok(());
            };
            self.receive_entry(item, (directory, &name), &path.join(&name), depth + 1)?;
        }
    }

    fn write_draft(&mut self, kind: &Kind, draft: EntryRef<'_>, mode: Mode) -> io::Result<()> {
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
            for item in whole {
                sender.write_item(&item).unwrap();
            }
            let open = |path: &Path| Ok(tree::open_root(path)?);
            assert!(
                receive(&mut &stream[..], &scratch.path().join("into"), Some("top".as_ref()), &open).is_err()
            );
            assert!(scratch.path().join("into/top").is_dir() && !scratch.path().join("escaped").exists());
        }
    }
}
