//! Takes back the rename of a directory that a kill has cut short.
//!
//! An overlay cannot rename a directory of its lower layers. So the guest moves that one entry by entry into a holder
//! beside it, under the same name, and then renames it back. In between, part of the directory is in the holder.

use std::ffi::OsStr;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use gabion_base::{Context, Result, tree, whiteout};
use rustix::fs::{self, FileType, XattrFlags};

use crate::ReviewedSandbox;

/// Moves the entries of each holder back to where they were. Nothing may be running in the sandbox.
pub fn roll_back_renames(reviewed: ReviewedSandbox<'_>) -> Result<()> {
    let areas = reviewed.record.areas.iter().filter(|area| area.part != gabion_store::AreaKind::Other);
    for upper in areas.filter_map(|area| area.upper.as_ref()) {
        if let Ok(directory) = tree::open_dir(reviewed.sandbox, &upper.0) {
            roll_back_below(directory.as_fd(), 0)
                .cannot_on("mend", reviewed.sandbox.path().join(&upper.0))?;
        }
    }
    Ok(())
}

fn roll_back_below(directory: BorrowedFd<'_>, depth: usize) -> rustix::io::Result<()> {
    for (name, file_type) in tree::entries(directory)? {
        if file_type != FileType::Directory || depth > tree::MAX_DEPTH {
            continue;
        }
        // Review reports a directory that cannot be read.
        let Ok(inner) = tree::open_dir(directory, &name) else { continue };
        roll_back_below(inner.as_fd(), depth + 1)?;
        if whiteout::is_rename_holder(&name) {
            move_back(tree::open_dir(directory, &name)?.as_fd(), directory, 0)?;
            tree::remove(directory, &name)?;
        }
    }
    Ok(())
}

fn move_back(from: BorrowedFd<'_>, to: BorrowedFd<'_>, depth: usize) -> rustix::io::Result<()> {
    for (name, file_type) in tree::entries(from)? {
        let is_directory = file_type == FileType::Directory;
        let existing = tree::stat_entry(to, &name).ok();
        if existing.is_none() && is_unfilled_directory(from, &name, depth) {
            continue;
        }
        if existing.as_ref().is_none_or(whiteout::is_whiteout) {
            // A whiteout says that all of the directory had been moved, so nothing of the lower layers belongs in it.
            if is_directory && existing.is_some() {
                make_opaque(from, &name)?;
            }
            tree::remove(to, &name)?;
            fs::renameat(from, &name, to, &name)?;
        } else if is_directory
            && depth < tree::MAX_DEPTH
            && let Ok(target) = tree::open_dir(to, &name)
        {
            move_back(tree::open_dir(from, &name)?.as_fd(), target.as_fd(), depth + 1)?;
        }
    }
    Ok(())
}

/// Whether `name` is a directory that nothing has been moved into yet. Such a directory still has the mode that it was
/// made with.
fn is_unfilled_directory(parent: BorrowedFd<'_>, name: &OsStr, depth: usize) -> bool {
    let Ok(directory) = tree::open_dir(parent, name) else { return false };
    let entries = tree::entries(&directory).unwrap_or_default();
    depth < tree::MAX_DEPTH
        && fs::fstat(&directory).is_ok_and(|stat| stat.st_mode & 0o777 == 0o700)
        && entries.iter().all(|(inner, _)| is_unfilled_directory(directory.as_fd(), inner, depth + 1))
}

fn make_opaque(parent: BorrowedFd<'_>, name: &OsStr) -> rustix::io::Result<()> {
    fs::fsetxattr(tree::open_dir(parent, Path::new(name))?, whiteout::OPAQUE, b"y", XattrFlags::empty())
}
