//! Writes a mask, which is a layer that hides or replaces files of the layers below it. Unlike a mount over a
//! file, a mask holds when the host renames another file into that place.

use std::io::{self, Write};
use std::os::fd::BorrowedFd;
use std::path::Path;

use gabion_base::{Context, Result};
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, Timestamps};

use crate::Ids;
use crate::plan::{MaskEntry, MaskKind};

/// Fills the empty directory `layer`. An entry with the empty path describes the layer's root.
/// `default_owner` is for the entries that name no owner.
pub fn write_mask(layer: BorrowedFd<'_>, entries: &[MaskEntry], default_owner: Option<Ids>) -> Result<()> {
    // The entries get exactly their modes, and the umask is restored even after a failure.
    let umask = rustix::process::umask(Mode::empty());
    let created = create_entries(layer, entries);
    rustix::process::umask(umask);
    created?;
    // The times are set last. The topmost layer's directories are the ones seen, and filling them has changed
    // their times.
    for entry in entries {
        set_owner_and_time(layer, entry, default_owner).cannot_on("mask", &entry.path)?;
    }
    Ok(())
}

fn create_entries(layer: BorrowedFd<'_>, entries: &[MaskEntry]) -> Result<()> {
    for entry in entries {
        create_entry(layer, entry).cannot_on("mask", &entry.path)?;
    }
    Ok(())
}

fn create_entry(layer: BorrowedFd<'_>, entry: &MaskEntry) -> io::Result<()> {
    match &entry.kind {
        // An overlay takes a character device with the number 0 for a whiteout.
        MaskKind::Whiteout => fs::mknodat(layer, &entry.path, FileType::CharacterDevice, Mode::empty(), 0)?,
        MaskKind::Directory { mode, .. } if entry.path.as_os_str().is_empty() => {
            fs::fchmod(layer, Mode::from_raw_mode(*mode))?;
        }
        MaskKind::Directory { mode, .. } => fs::mkdirat(layer, &entry.path, Mode::from_raw_mode(*mode))?,
        MaskKind::File { mode, content, .. } => write_new_file(layer, &entry.path, *mode, content)?,
        MaskKind::Symlink(target) => fs::symlinkat(target, layer, &entry.path)?,
    }
    Ok(())
}

fn set_owner_and_time(
    layer: BorrowedFd<'_>,
    entry: &MaskEntry,
    default_owner: Option<Ids>,
) -> io::Result<()> {
    let (MaskKind::Directory { modified, .. } | MaskKind::File { modified, .. }) = entry.kind else {
        return Ok(());
    };
    let path = if entry.path.as_os_str().is_empty() { Path::new(".") } else { &entry.path };
    if let Some((uid, gid)) = entry.owner.or(default_owner).map(Ids::for_chown) {
        fs::chownat(layer, path, uid, gid, AtFlags::SYMLINK_NOFOLLOW)?;
        // The change of owner has cleared the set-id bit (see chown(2)).
        if let MaskKind::File { mode: mode @ 0o4000.., .. } = entry.kind {
            fs::chmodat(layer, path, Mode::from_raw_mode(mode), AtFlags::empty())?;
        }
    }
    let times = Timestamps { last_access: modified.timespec(), last_modification: modified.timespec() };
    Ok(fs::utimensat(layer, path, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}

/// Creates a file with this content. It fails if the name exists, even as a link.
pub(crate) fn write_new_file(dir: BorrowedFd<'_>, path: &Path, mode: u32, content: &[u8]) -> io::Result<()> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    std::fs::File::from(fs::openat(dir, path, flags, Mode::from_raw_mode(mode))?).write_all(content)
}
