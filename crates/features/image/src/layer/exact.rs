//! Packs a directory of the store's so that it comes back exactly the same on another machine.
//!
//! An image's layer would not: it has no fractions of a second, forbids some names, fills holes, and says what it hides
//! only in terms of the layers below. An exact archive is a tar archive too. A whiteout is a character device in it, an
//! opaque directory keeps the overlay's attribute, and a sparse file is in the format of [`super::sparse`].

use std::ffi::OsString;
use std::io::{self, BufRead, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use gabion_base::entry::{self, EntryRef};
use gabion_base::ids::{IdMap, Ids};
use gabion_base::{Context, Error, Result, Time, tree, whiteout};
use rustix::fs::{self, AtFlags, FileType, Mode, XattrFlags};

use super::pack::check_depth;
use super::sparse::{ExtentReader, SPARSE_ATTRIBUTE, SparseWriter};
use super::{Archive, Kind, Member, Packer, attributes, stream};
use crate::{Descriptor, Images};

/// The unit of `st_blocks`, by `stat(2)`.
const STAT_BLOCK_SIZE: i64 = 512;

impl Images<'_> {
    /// Packs a directory into a blob of the store. Nothing may change the directory meanwhile.
    pub fn pack_exactly(&self, directory: &Path, map: IdMap) -> Result<Descriptor> {
        let root = tree::open_root(directory).cannot_on("read", directory)?;
        let layer = self.make_layer(|out| {
            let mut packer = Packer::exact(out, self.layer_limit);
            pack_entry(&mut packer, (root.as_fd(), ".".as_ref()), PathBuf::new(), map)?;
            packer.finish()
        })?;
        Ok(layer.packed)
    }

    /// Unpacks what [`Self::pack_exactly`] made. Afterwards `directory` is whole and on the disk, or not there at all.
    pub fn unpack_exactly(&self, packed: &Descriptor, directory: &Path, map: IdMap) -> Result<()> {
        let draft = self.draft()?;
        let root = tree::open_root(&draft.0).cannot_on("open", &draft.0)?;
        stream::decompress_in_thread(self.open_blob(packed)?, self.layer_limit, |plain| {
            unpack(&mut Archive::new(plain, self.layer_limit), &root, map)
        })?;
        fs::syncfs(&root).cannot_on("write", directory)?;
        fs::rename(&draft.0, directory).cannot_on("write", directory)
    }
}

/// Packs one entry as `path`, and then all that is in it.
fn pack_entry(packer: &mut Packer<impl Write>, slot: EntryRef<'_>, path: PathBuf, map: IdMap) -> Result<()> {
    check_depth(&path)?;
    let (parent, name) = slot;
    let stat = tree::stat_entry(parent, name).cannot_on("read", &path)?;
    let found = Member::from_disk(slot, &stat, path.clone(), map).cannot_on("read", &path)?;
    let Some((mut member, mut content)) = found else {
        // This is a whiteout, or a socket. A socket has no listener any more, but still hides what lies below it.
        let whiteout =
            Member { kind: Kind::Device, modified: Time::default(), ..Member::directory(path, Ids::ROOT) };
        return packer.add(&whiteout, None);
    };
    if let Some(file) = &content
        && stat.st_size > stat.st_blocks * STAT_BLOCK_SIZE
    {
        let mut extents = ExtentReader::new(file).cannot_on("read", &path)?;
        member.kind = Kind::File(extents.encoded_size());
        member.attributes.push((SPARSE_ATTRIBUTE.to_owned(), stat.st_size.to_le_bytes().into()));
        return packer.add_file(member, &stat, Some(&mut extents));
    }
    if member.kind != Kind::Directory {
        return packer.add_file(member, &stat, content.as_mut().map(|file| file as _));
    }

    let directory = tree::open_dir(parent, name).cannot_on("read", &path)?;
    if whiteout::is_opaque(&directory) {
        member.attributes.push((whiteout::OPAQUE.to_owned(), b"y".into()));
    }
    packer.add(&member, None)?;
    let mut names: Vec<OsString> =
        tree::entries(&directory).cannot_on("read", &path)?.into_iter().map(|(name, _)| name).collect();
    names.sort_unstable();
    for name in &names {
        pack_entry(packer, (directory.as_fd(), name), path.join(name), map)?;
    }
    Ok(())
}

/// A directory that is still being filled.
struct OpenDirectory {
    member: Member,
    descriptor: OwnedFd,
}

/// Unpacks an exact archive into `root`. Each member has to come after its directory, which is then still open, so no
/// link is ever followed.
fn unpack(archive: &mut Archive<impl BufRead>, root: &OwnedFd, map: IdMap) -> Result<()> {
    let out_of_order = || Error::new("its archive is out of order");
    let top = archive.next_member()?.ok_or_else(out_of_order)?;
    if top.kind != Kind::Directory || top.path != Path::new("") {
        return Err(out_of_order());
    }
    // These are the directories from the top down to the latest member's.
    let mut ancestors =
        vec![OpenDirectory { member: top, descriptor: root.try_clone().cannot("open a directory")? }];
    while let Some(member) = archive.next_member()? {
        finish_directories(&mut ancestors, member.path.parent(), map)?;
        let (Some(parent), Some(name)) = (ancestors.last(), member.path.file_name()) else {
            return Err(out_of_order());
        };
        if ancestors.len() > tree::MAX_DEPTH {
            return Err(out_of_order());
        }
        let slot = (parent.descriptor.as_fd(), name);
        let directory = create_entry(slot, &member, archive, root, map).cannot_on("unpack", &member.path)?;
        if let Some(descriptor) = directory {
            ancestors.push(OpenDirectory { member, descriptor });
        }
    }
    finish_directories(&mut ancestors, None, map)
}

/// Gives the innermost directories their metadata and closes them, until the one at `until` is the innermost.
fn finish_directories(ancestors: &mut Vec<OpenDirectory>, until: Option<&Path>, map: IdMap) -> Result<()> {
    while let Some(OpenDirectory { member, descriptor }) =
        ancestors.pop_if(|directory| Some(directory.member.path.as_path()) != until)
    {
        set_metadata((descriptor.as_fd(), ".".as_ref()), Some(&descriptor), &member, map)
            .cannot_on("unpack", &member.path)?;
    }
    Ok(())
}

/// Creates a member. A directory is returned open, and gets its metadata only once it has been filled.
fn create_entry(
    slot: EntryRef<'_>,
    member: &Member,
    archive: &mut Archive<impl BufRead>,
    root: &OwnedFd,
    map: IdMap,
) -> io::Result<Option<OwnedFd>> {
    let (parent, name) = slot;
    match &member.kind {
        Kind::Directory => {
            fs::mkdirat(parent, name, Mode::RWXU)?;
            return Ok(Some(tree::open_dir(parent, name)?));
        }
        Kind::Device => whiteout::make(parent, name)?,
        Kind::Link(target) => {
            let (target_directory, target_name) = tree::open_parent(root, target)?;
            fs::linkat(target_directory, target_name, parent, name, AtFlags::empty())?;
        }
        Kind::Symlink(target) => {
            fs::symlinkat(target, parent, name)?;
            set_metadata(slot, None, member, map)?;
        }
        Kind::Pipe => {
            fs::mknodat(parent, name, FileType::Fifo, Mode::empty(), 0)?;
            set_metadata(slot, None, member, map)?;
            fs::chmodat(parent, name, Mode::from_raw_mode(member.mode), AtFlags::empty())?;
        }
        Kind::File(size) => {
            let mut writer = SparseWriter { file: entry::create(slot)? };
            if let Some((_, length)) = member.attributes.iter().find(|(name, _)| name == SPARSE_ATTRIBUTE) {
                let length = u64::from_le_bytes(length[..].try_into().map_err(io::Error::other)?);
                writer.write_extents(archive)?;
                writer.file.set_len(length)?;
            } else {
                archive.copy_to(&mut writer)?;
                writer.file.set_len(*size)?;
            }
            set_metadata(slot, Some(&writer.file.into()), member, map)?;
        }
    }
    Ok(None)
}

/// Sets an entry's owner and time, and also its attributes and mode if it is `opened`.
fn set_metadata(slot: EntryRef<'_>, opened: Option<&OwnedFd>, member: &Member, map: IdMap) -> io::Result<()> {
    // The owner comes first, since a change of owner clears set-id bits and capabilities.
    let Ids { uid, gid } = map.on_host(member.owner, Ids::of_caller());
    entry::set_owner(slot, (uid, gid))?;
    if let Some(opened) = opened {
        attributes::write(opened.as_fd(), &member.attributes, map);
        if member.attributes.iter().any(|(name, _)| name == whiteout::OPAQUE) {
            fs::fsetxattr(opened, whiteout::OPAQUE, b"y", XattrFlags::empty())?;
        }
        fs::fchmod(opened, Mode::from_raw_mode(member.mode))?;
    }
    entry::set_time(slot, member.modified)
}
