//! WASI's calls that take a path.
// WASI decides which arguments these functions have.
#![allow(clippy::too_many_arguments)]

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use gabion_light::files::{Files, FinalLink};
use rustix::io::Errno;

use super::numbers::{self, APPEND, READ_RIGHT, WRITE_RIGHT};
use super::{CallResult, Descriptor, WasiCall};
use crate::open::{OpenOptions, Opened};

const MAX_PATH_LENGTH: u32 = 4096;
/// The prefix by which Python's prelude changes a file's mode. It asks for a symbolic link at the file's path,
/// whose target is this prefix and the mode's number. The prelude reads a file's mode from the lowest bits of
/// its time of access, which is not kept anyway.
const SET_MODE: &[u8] = b"\x01";

// These are WASI's `oflags`.
const OPEN_CREATE: u32 = 1;
const OPEN_DIRECTORY: u32 = 2;
const OPEN_EXCLUSIVE: u32 = 4;
const OPEN_TRUNCATE: u32 = 8;

/// Decodes WASI's `lookupflags`.
fn final_link(lookup: u32) -> FinalLink {
    if lookup & 1 != 0 { FinalLink::Follow } else { FinalLink::NoFollow }
}

impl WasiCall<'_> {
    fn files(&self) -> &Files {
        self.instance.process.files()
    }

    /// Returns a path that is in the module's memory.
    fn path_at(&self, at: u32, length: u32) -> Result<&Path, Errno> {
        if length > MAX_PATH_LENGTH {
            return Err(Errno::NAMETOOLONG);
        }
        if length == 0 {
            return Err(Errno::NOENT);
        }
        self.bytes(at, length).map(|bytes| OsStr::from_bytes(bytes).as_ref())
    }

    /// Returns a path of the module's, joined to the directory `fd`.
    fn path(&mut self, fd: u32, at: u32, length: u32) -> Result<PathBuf, Errno> {
        let typed = self.path_at(at, length)?.to_owned();
        if let Descriptor::Directory { path, .. } = self.instance.descriptor(fd)? {
            Ok(path.join(typed))
        } else {
            Err(Errno::NOTDIR)
        }
    }

    pub(super) fn path_open(
        &mut self,
        fd: u32,
        lookup: u32,
        at: u32,
        length: u32,
        open_flags: u32,
        rights: u64,
        _inherited: u64,
        flags: u32,
        out: u32,
    ) -> CallResult {
        let path = self.path(fd, at, length)?;
        let options = OpenOptions {
            final_link: final_link(lookup),
            reads: rights & READ_RIGHT != 0,
            writes: rights & WRITE_RIGHT != 0,
            creates: open_flags & OPEN_CREATE != 0,
            needs_directory: open_flags & OPEN_DIRECTORY != 0,
            is_exclusive: open_flags & OPEN_EXCLUSIVE != 0,
            truncates: open_flags & OPEN_TRUNCATE != 0,
        };
        let descriptor = match options.open(self.files(), &path)? {
            Opened::Directory(path) => Descriptor::Directory { path, preopened_as: None, listing: None },
            Opened::File(handle) => {
                Descriptor::File { handle, position: 0, appends: flags & APPEND != 0, rights }
            }
        };
        let fd = self.instance.add_descriptor(descriptor)?;
        self.put_size(out, fd)
    }

    pub(super) fn path_filestat_get(
        &mut self,
        fd: u32,
        lookup: u32,
        at: u32,
        length: u32,
        out: u32,
    ) -> CallResult {
        let path = self.path(fd, at, length)?;
        Ok(self.put(out, &numbers::filestat(&self.files().stat(&path, final_link(lookup))?))?)
    }

    pub(super) fn path_filestat_set_times(
        &mut self,
        fd: u32,
        lookup: u32,
        at: u32,
        length: u32,
        _accessed: u64,
        modified: u64,
        which: u32,
    ) -> CallResult {
        let path = self.path(fd, at, length)?;
        match numbers::new_time(modified, which) {
            Some(time) => self.files().set_modified(&path, final_link(lookup), time)?,
            // There is nothing to change, but the file must exist.
            None => {
                self.files().stat(&path, final_link(lookup))?;
            }
        }
        Ok(())
    }

    pub(super) fn path_create_directory(&mut self, fd: u32, at: u32, length: u32) -> CallResult {
        let path = self.path(fd, at, length)?;
        Ok(self.files().make_directory(&path)?)
    }

    pub(super) fn path_remove_directory(&mut self, fd: u32, at: u32, length: u32) -> CallResult {
        let path = self.path(fd, at, length)?;
        Ok(self.files().remove_directory(&path)?)
    }

    pub(super) fn path_unlink_file(&mut self, fd: u32, at: u32, length: u32) -> CallResult {
        let path = self.path(fd, at, length)?;
        Ok(self.files().remove_file(&path)?)
    }

    pub(super) fn path_rename(
        &mut self,
        fd: u32,
        at: u32,
        length: u32,
        to_fd: u32,
        to_at: u32,
        to_length: u32,
    ) -> CallResult {
        let from = self.path(fd, at, length)?;
        let to = self.path(to_fd, to_at, to_length)?;
        Ok(self.files().rename(&from, &to)?)
    }

    pub(super) fn path_link(
        &mut self,
        fd: u32,
        lookup: u32,
        at: u32,
        length: u32,
        to_fd: u32,
        to_at: u32,
        to_length: u32,
    ) -> CallResult {
        let from = self.path(fd, at, length)?;
        let to = self.path(to_fd, to_at, to_length)?;
        Ok(self.files().make_link(&from, final_link(lookup), &to)?)
    }

    pub(super) fn path_symlink(
        &mut self,
        target_at: u32,
        target_length: u32,
        fd: u32,
        at: u32,
        length: u32,
    ) -> CallResult {
        let path = self.path(fd, at, length)?;
        let files = self.files();
        let target = self.path_at(target_at, target_length)?;
        if let Some(mode) = target.as_os_str().as_bytes().strip_prefix(SET_MODE) {
            let mode = str::from_utf8(mode).ok().and_then(|mode| mode.parse().ok());
            return Ok(files.set_mode(&path, mode.ok_or(Errno::INVAL)?)?);
        }
        Ok(files.make_symlink(target, &path)?)
    }

    pub(super) fn path_readlink(
        &mut self,
        fd: u32,
        at: u32,
        length: u32,
        buffer_at: u32,
        buffer_length: u32,
        out: u32,
    ) -> CallResult {
        let path = self.path(fd, at, length)?;
        let target = self.files().link_target(&path)?;
        let bytes = target.as_os_str().as_bytes();
        let bytes = &bytes[..bytes.len().min(buffer_length as usize)];
        self.put(buffer_at, bytes)?;
        self.put_size(out, bytes.len())
    }
}
