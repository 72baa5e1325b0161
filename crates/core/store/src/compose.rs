//! Writes what a stack of layers shows as one layer.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use gabion_base::entry::{self, EntryRef};
use gabion_base::whiteout::{OPAQUE, ORIGIN};
use gabion_base::{Time, tree};
use rustix::fs::{self, AtFlags, FileType, Mode, Stat, XattrFlags};
use serde::{Deserialize, Serialize};

use crate::stack::Stack;
use crate::stored_path::StoredPath;

/// Where a layer has the copy of each file of a running sandbox, by that file's inode and change time.
#[derive(Default, Serialize, Deserialize)]
pub struct CopiedFiles(HashMap<(u64, Time), StoredPath>);

/// How the files of a stack get into the new layer.
pub enum ComposeMethod<'a> {
    /// The files never change again, so they are shared.
    Link,
    /// The sandbox goes on writing to the files, so they are copied, and each copy is noted in `made`. A file that the
    /// `earlier` layer has unchanged is shared with that layer.
    Copy { earlier: Option<(OwnedFd, CopiedFiles)>, made: &'a mut CopiedFiles },
}

/// Writes one layer into the directory `root`.
pub(crate) struct Composer<'a> {
    pub root: BorrowedFd<'a>,
    pub method: ComposeMethod<'a>,
    pub is_excluded: &'a dyn Fn(&Path) -> bool,
}

impl Composer<'_> {
    /// Fills `to`, which is at `path` in the new layer, with what `stack` shows.
    pub fn write_directory(
        &mut self,
        stack: &Stack,
        to: BorrowedFd<'_>,
        path: &Path,
        is_under_opaque: bool,
    ) -> io::Result<()> {
        if path.iter().count() > tree::MAX_DEPTH {
            return Err(io::Error::other(format!(
                "its directories are nested over {} deep",
                tree::MAX_DEPTH
            )));
        }
        let mut has_whiteout = false;
        for (name, (file_type, level)) in stack.entries()? {
            let path = path.join(&name);
            // Where nothing shows through, an overlay would list a whiteout as a file.
            if (self.is_excluded)(&path) || (stack.opaque && file_type == FileType::CharacterDevice) {
                continue;
            }
            if file_type == FileType::Directory {
                fs::mkdirat(to, &name, Mode::RWXU)?;
                let subdirectory = tree::open_dir(to, &name)?;
                self.write_directory(&stack.child(&name)?, subdirectory.as_fd(), &path, stack.opaque)?;
            } else {
                self.write_file((stack.at(level)?, &name), (to, &name), path)?;
                has_whiteout |= file_type == FileType::CharacterDevice;
                // A file that stood over another layer's, or that is copied here, is no longer known to be the host's.
                if file_type == FileType::RegularFile
                    && (stack.count(&name) > 1 || matches!(self.method, ComposeMethod::Copy { .. }))
                    && let Ok(file) = tree::open_file(to, &name)
                {
                    let _ = fs::fremovexattr(file, ORIGIN);
                }
            }
        }
        let Some(top) = stack.top() else { return Ok(()) };
        entry::copy_attributes(top, to);
        // Without this attribute, an overlay would list the whiteouts of a directory that no other layer has.
        if has_whiteout {
            fs::fsetxattr(to, ORIGIN, b"", XattrFlags::empty())?;
        }
        if stack.opaque && !is_under_opaque {
            fs::fsetxattr(to, OPAQUE, b"y", XattrFlags::empty())?;
        }
        copy_directory_metadata(to, &fs::fstat(top)?)
    }

    fn write_file(&mut self, from: EntryRef<'_>, to: EntryRef<'_>, path: PathBuf) -> io::Result<()> {
        let ComposeMethod::Copy { earlier, made } = &mut self.method else {
            return entry::link_or_copy(from, to);
        };
        let stat = tree::stat_entry(from.0, from.1)?;
        let key = (stat.st_ino, Time::changed(&stat));
        let link_to =
            |root: BorrowedFd<'_>, copy: &StoredPath| fs::linkat(root, &copy.0, to.0, to.1, AtFlags::empty());
        // This layer already has a copy if the file has another name.
        let mut is_linked = false;
        if let Some(copy) = made.0.get(&key) {
            is_linked = link_to(self.root, copy).is_ok();
        }
        if !is_linked
            && let Some((root, copies)) = earlier
            && let Some(copy) = copies.0.get(&key)
        {
            is_linked = link_to(root.as_fd(), copy).is_ok();
        }
        if !is_linked {
            entry::copy(from, to)?;
            entry::copy_capabilities(from, to);
        }
        made.0.insert(key, StoredPath(path));
        Ok(())
    }
}

/// Fills the empty directory `root` with copies of what `stack` shows.
pub fn copy_stack(stack: &Stack, root: BorrowedFd<'_>) -> io::Result<()> {
    let method = ComposeMethod::Copy { earlier: None, made: &mut CopiedFiles::default() };
    Composer { root, method, is_excluded: &|_| false }.write_directory(stack, root, Path::new(""), false)
}

/// Like [`copy_stack`], for a stack that is opaque at its top. The copy has neither whiteouts nor opaque marks.
pub fn copy_flattened(stack: &Stack, root: BorrowedFd<'_>) -> io::Result<()> {
    let method = ComposeMethod::Copy { earlier: None, made: &mut CopiedFiles::default() };
    Composer { root, method, is_excluded: &|_| false }.write_directory(stack, root, Path::new(""), true)
}

/// Gives a directory the owner, mode and time of another.
pub fn copy_directory_metadata(directory: BorrowedFd<'_>, like: &Stat) -> io::Result<()> {
    let itself = (directory, OsStr::new("."));
    entry::set_owner(itself, entry::owner(like))?;
    entry::set_time(itself, Time::modified(like))?;
    Ok(fs::fchmod(directory, Mode::from_raw_mode(like.st_mode))?)
}
