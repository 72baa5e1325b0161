//! Unpacks an archive into a directory that an overlay can mount over the layers below it.
//!
//! The image's symbolic links are followed in memory, as if its top were the root directory. A path with no links left
//! in it is called `real` here. The kernel is only ever given one name in an open directory of the new layer, or a path
//! below the layer with links forbidden, so no member can lead out of the layer.
//!
//! An archive deletes a file of the lower layers with a member called `.wh.NAME`. An overlay does that with a whiteout,
//! which is a character device with the number 0. See `Documentation/filesystems/overlayfs.rst` in the kernel.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufRead};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use gabion_base::entry::{self, EntryRef};
use gabion_base::ids::{IdMap, Ids};
use gabion_base::{Context, Result, Time, tree};
use gabion_store::RootFilesystem;
use gabion_store::rooted::{read_link, resolve};
use rustix::fs::{self, AtFlags, FileType, Mode};
use rustix::io::Errno;

use super::{Archive, Kind, Member, attributes};

/// A member whose name starts with this deletes the rest of that name from the lower layers.
pub(super) const WHITEOUT_PREFIX: &str = ".wh.";
/// A member of this name deletes all that the lower layers have in its directory.
pub(super) const OPAQUE_MARKER: &str = ".wh..wh..opq";
const MAX_DEPTH: usize = 256;

/// Unpacks the archive into the empty directory `root`.
pub(super) fn unpack(
    archive: &mut Archive<impl BufRead>,
    root: BorrowedFd<'_>,
    lower: &RootFilesystem,
    map: IdMap,
) -> Result<()> {
    let mut unpacker = Unpacker {
        root,
        lower,
        map,
        caller: Ids::of_caller(),
        directories: BTreeMap::new(),
        last_parent: None,
    };
    unpacker.inherit_metadata((root, ".".as_ref()), Path::new("")).cannot("unpack it")?;
    while let Some(member) = archive.next_member()? {
        unpacker.add(&member, archive).cannot_on("unpack", &member.path)?;
    }
    // Children come before their parents, whose modes may forbid entering them.
    for (path, metadata) in unpacker.directories.iter().rev() {
        finish_directory(root, path, metadata).cannot_on("unpack", path)?;
    }
    Ok(())
}

/// Whether any part of the path has a name that stands for a deletion.
pub(super) fn has_whiteout_name(path: &Path) -> bool {
    path.iter().any(|part| part.as_bytes().starts_with(WHITEOUT_PREFIX.as_bytes()))
}

/// What a directory is given only once it has been filled, since filling it needs access and changes its time.
struct DirectoryMetadata {
    mode: u32,
    modified: Time,
}

impl DirectoryMetadata {
    /// For a directory that neither the archive nor a lower layer describes.
    fn implicit() -> Self {
        Self { mode: 0o755, modified: Time::now() }
    }
}

fn finish_directory(root: BorrowedFd<'_>, path: &Path, metadata: &DirectoryMetadata) -> io::Result<()> {
    let directory = tree::open_dir(root, path)?;
    entry::set_time((directory.as_fd(), ".".as_ref()), metadata.modified)?;
    Ok(fs::fchmod(directory, Mode::from_raw_mode(metadata.mode))?)
}

/// A directory of the new layer, which is open.
#[derive(Clone)]
struct OpenDirectory {
    real: PathBuf,
    descriptor: Rc<OwnedFd>,
}

struct Unpacker<'a> {
    root: BorrowedFd<'a>,
    lower: &'a RootFilesystem,
    map: IdMap,
    caller: Ids,
    /// Every directory of the new layer, by its real path.
    directories: BTreeMap<PathBuf, DirectoryMetadata>,
    /// The parent of the latest member, which is often that of the next one too.
    last_parent: Option<OpenDirectory>,
}

impl Unpacker<'_> {
    fn add(&mut self, member: &Member, archive: &mut Archive<impl BufRead>) -> io::Result<()> {
        let (Some(parent_path), Some(name)) = (member.path.parent(), member.path.file_name()) else {
            // The member is the top of the archive.
            if member.kind != Kind::Directory {
                return Err(Errno::ISDIR.into());
            }
            return self.set_directory_metadata((self.root, ".".as_ref()), Path::new(""), member);
        };
        // Old images have the bookkeeping of AUFS in directories with such names.
        if has_whiteout_name(parent_path) {
            return Ok(());
        }
        if let Some(deleted) = name.as_bytes().strip_prefix(WHITEOUT_PREFIX.as_bytes()) {
            return self.add_deletion(parent_path, name, deleted);
        }

        let parent = self.open_parent(parent_path)?;
        let slot = (parent.descriptor.as_fd(), name);
        let real = parent.real.join(name);
        match &member.kind {
            Kind::Directory => {
                if !self.directories.contains_key(&real) {
                    self.make_directory(slot, &real)?;
                }
                self.set_directory_metadata(slot, &real, member)
            }
            // A sandbox has its own few devices, and can open no other. So a device only deletes what was there.
            Kind::Device => {
                self.remove(slot, &real)?;
                self.hide(&parent.real, name)
            }
            Kind::Link(target) => self.add_hard_link(slot, &real, target),
            Kind::File(_) => {
                let file = self.create_replacing(slot, &real, || entry::create(slot))?;
                self.fill_file(slot, file, member, archive)
            }
            Kind::Symlink(target) => {
                self.create_replacing(slot, &real, || Ok(fs::symlinkat(target, &parent.descriptor, name)?))?;
                self.set_owner(slot, member.owner)?;
                entry::set_time(slot, member.modified)
            }
            Kind::Pipe => {
                let make_pipe =
                    || Ok(fs::mknodat(&parent.descriptor, name, FileType::Fifo, Mode::empty(), 0)?);
                self.create_replacing(slot, &real, make_pipe)?;
                self.set_owner(slot, member.owner)?;
                fs::chmodat(&parent.descriptor, name, Mode::from_raw_mode(member.mode), AtFlags::empty())?;
                entry::set_time(slot, member.modified)
            }
        }
    }

    /// Handles a member called `name`, which is [`WHITEOUT_PREFIX`] and then `deleted`.
    fn add_deletion(&mut self, parent_path: &Path, name: &OsStr, deleted: &[u8]) -> io::Result<()> {
        let parent = self.resolve(parent_path)?;
        if name == OPAQUE_MARKER {
            self.ensure_directory(&parent)?;
            return self.hide_contents(&parent);
        }
        if matches!(deleted, b"" | b"." | b"..") {
            return Err(io::Error::other("a whiteout has to name a file"));
        }
        self.hide(&parent, OsStr::from_bytes(deleted))
    }

    fn add_hard_link(&mut self, slot: EntryRef<'_>, real: &Path, target: &Path) -> io::Result<()> {
        let target = self.copy_up_link_target(target)?;
        if target == real {
            return Ok(());
        }
        let root = self.root;
        let (directory, name) = slot;
        self.create_replacing(slot, real, || {
            let (target_directory, target_name) = tree::open_parent(root, &target)?;
            Ok(fs::linkat(target_directory, target_name, directory, name, AtFlags::empty())?)
        })
    }

    /// Returns the real path of a hard link's target. If a lower layer has the target, it is copied into this one.
    fn copy_up_link_target(&mut self, target: &Path) -> io::Result<PathBuf> {
        let missing = || io::Error::other("it is a hard link to a file that the image does not have");
        let (Some(parent), Some(name)) = (target.parent(), target.file_name()) else { return Err(missing()) };
        let parent = self.resolve(parent)?;
        let real = parent.join(name);
        if self.is_lower_visible(&real) && !self.lower.is_directory(&real) && self.lower.stat(&real).is_some()
        {
            let directory = self.ensure_directory(&parent)?;
            let to = (directory.as_fd(), name);
            let copied = self.lower.with(&real, |from, _| -> io::Result<()> {
                entry::copy(from, to)?;
                entry::copy_capabilities(from, to);
                Ok(())
            });
            copied.transpose()?;
        }
        match tree::stat(self.root, &real).map(|stat| tree::kind(&stat)) {
            Ok(FileType::RegularFile | FileType::Symlink | FileType::Fifo) => Ok(real),
            _ => Err(missing()),
        }
    }

    /// Gives a new file its content and its metadata.
    fn fill_file(
        &self,
        slot: EntryRef<'_>,
        mut file: File,
        member: &Member,
        archive: &mut Archive<impl BufRead>,
    ) -> io::Result<()> {
        // The content and the owner come first, since a write or a change of owner clears set-id bits and capabilities.
        archive.copy_to(&mut file)?;
        self.set_owner(slot, member.owner)?;
        attributes::write(file.as_fd(), &member.attributes, self.map);
        fs::fchmod(&file, Mode::from_raw_mode(member.mode))?;
        entry::set_time(slot, member.modified)
    }

    /// Calls `create`. If an earlier member has put something there, it removes that and tries again.
    fn create_replacing<T>(
        &mut self,
        slot: EntryRef<'_>,
        real: &Path,
        create: impl Fn() -> io::Result<T>,
    ) -> io::Result<T> {
        match create() {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                self.remove(slot, real)?;
                create()
            }
            outcome => outcome,
        }
    }

    /// Removes whatever earlier members have put at a path, with all that is in it.
    fn remove(&mut self, slot: EntryRef<'_>, real: &Path) -> io::Result<()> {
        let removed: Vec<PathBuf> = self
            .directories
            .range(real.to_owned()..)
            .map(|(path, _)| path.clone())
            .take_while(|path| path.starts_with(real))
            .collect();
        for path in &removed {
            self.directories.remove(path);
        }
        self.last_parent = None;
        let (directory, name) = slot;
        Ok(tree::remove(directory, name)?)
    }

    /// Whether this layer has nothing at a real path, and nothing above it that hides the lower layers.
    fn is_lower_visible(&self, real: &Path) -> bool {
        tree::stat(self.root, real).err() == Some(Errno::NOENT)
    }

    /// Returns the target of the symbolic link at a real path, in this layer or in those that show through it.
    fn link_at(&self, real: &Path) -> Option<PathBuf> {
        if self.is_lower_visible(real) {
            return self.lower.link_at(real);
        }
        let (parent, name) = tree::open_parent(self.root, real).ok()?;
        read_link((parent.as_fd(), name))
    }

    /// Returns the real path that a path leads to.
    fn resolve(&self, path: &Path) -> io::Result<PathBuf> {
        let real = if self.directories.contains_key(path) {
            path.to_owned()
        } else {
            resolve(path, |real| self.link_at(real))?
        };
        if real.iter().count() >= MAX_DEPTH {
            return Err(io::Error::other(format!("it is over {MAX_DEPTH} directories deep")));
        }
        Ok(real)
    }

    /// Opens the directory that a member's parent leads to, and makes it if it is missing.
    fn open_parent(&mut self, path: &Path) -> io::Result<OpenDirectory> {
        if let Some(parent) = &self.last_parent
            && parent.real == path
        {
            return Ok(parent.clone());
        }
        let real = self.resolve(path)?;
        let parent = OpenDirectory { descriptor: Rc::new(self.ensure_directory(&real)?), real };
        // A path with links in it is not remembered, since a member may replace one of those.
        self.last_parent = if parent.real == path { Some(parent.clone()) } else { None };
        Ok(parent)
    }

    /// Opens a directory of this layer, and makes it and those above it where they are missing.
    fn ensure_directory(&mut self, real: &Path) -> io::Result<OwnedFd> {
        if !self.directories.contains_key(real)
            && let Some(parent) = real.parent()
            && let Some(name) = real.file_name()
        {
            let parent = self.ensure_directory(parent)?;
            let slot = (parent.as_fd(), name);
            let is_file_below = || self.lower.stat(real).is_some() && !self.lower.is_directory(real);
            match tree::stat_entry(parent.as_fd(), name).ok().map(|stat| tree::kind(&stat)) {
                // What the lower layers had here has been deleted, so the directory inherits nothing.
                Some(FileType::CharacterDevice) => {
                    self.make_directory(slot, real)?;
                    self.set_owner(slot, Ids::ROOT)?;
                }
                None if !is_file_below() => {
                    self.make_directory(slot, real)?;
                    self.inherit_metadata(slot, real)?;
                }
                _ => return Err(Errno::NOTDIR.into()),
            }
        }
        Ok(tree::open_dir(self.root, real)?)
    }

    /// Makes a directory. If it replaces a file or a whiteout, what the lower layers have in it stays hidden.
    fn make_directory(&mut self, slot: EntryRef<'_>, real: &Path) -> io::Result<()> {
        let (parent, name) = slot;
        let is_replacing = match fs::mkdirat(parent, name, Mode::RWXU) {
            Ok(()) => false,
            Err(Errno::EXIST) => {
                fs::unlinkat(parent, name, AtFlags::empty())?;
                fs::mkdirat(parent, name, Mode::RWXU)?;
                true
            }
            Err(errno) => return Err(errno.into()),
        };
        self.directories.insert(real.to_owned(), DirectoryMetadata::implicit());
        if is_replacing {
            self.last_parent = None;
            self.hide_contents(real)?;
        }
        Ok(())
    }

    fn set_directory_metadata(&mut self, slot: EntryRef<'_>, real: &Path, member: &Member) -> io::Result<()> {
        self.directories
            .insert(real.to_owned(), DirectoryMetadata { mode: member.mode, modified: member.modified });
        if !member.attributes.is_empty() {
            let (parent, name) = slot;
            attributes::write(tree::open_dir(parent, name)?.as_fd(), &member.attributes, self.map);
        }
        self.set_owner(slot, member.owner)
    }

    /// Makes a directory that no member describes look as it does in the lower layers.
    fn inherit_metadata(&mut self, slot: EntryRef<'_>, real: &Path) -> io::Result<()> {
        let Some(below) = self.lower.stat(real).filter(|stat| tree::kind(stat) == FileType::Directory) else {
            self.directories.insert(real.to_owned(), DirectoryMetadata::implicit());
            return self.set_owner(slot, Ids::ROOT);
        };
        let metadata = DirectoryMetadata { mode: below.st_mode & 0o7777, modified: Time::modified(&below) };
        self.directories.insert(real.to_owned(), metadata);
        let Ok(lower_directory) = self.lower.directory(real) else { return self.set_owner(slot, Ids::ROOT) };
        let (parent, name) = slot;
        let directory = tree::open_dir(parent, name)?;
        if let Some(topmost) = lower_directory.top() {
            entry::copy_attributes(topmost, directory.as_fd());
        }
        entry::set_owner(slot, entry::owner(&below))
    }

    /// Gives an entry the host's ids for an owner in the image.
    fn set_owner(&self, slot: EntryRef<'_>, owner: Ids) -> io::Result<()> {
        let Ids { uid, gid } = self.map.on_host(owner, self.caller);
        entry::set_owner(slot, (uid, gid))
    }

    /// Hides all that the lower layers have in a directory. The top of a layer cannot be marked as opaque, so each name
    /// gets a whiteout instead.
    fn hide_contents(&mut self, real: &Path) -> io::Result<()> {
        for name in self.lower.names(real)? {
            self.hide(real, &name)?;
        }
        Ok(())
    }

    /// Hides what the lower layers have under a name. What this layer has there stays.
    fn hide(&mut self, parent: &Path, name: &OsStr) -> io::Result<()> {
        let real = parent.join(name);
        if self.directories.contains_key(&real) {
            self.hide_contents(&real)?;
        } else if self.is_lower_visible(&real) && self.lower.stat(&real).is_some() {
            self.last_parent = None;
            fs::mknodat(self.ensure_directory(parent)?, name, FileType::CharacterDevice, Mode::empty(), 0)?;
        }
        Ok(())
    }
}
