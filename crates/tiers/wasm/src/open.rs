//! Opens a path as WASI does, which is the same in both of its versions.

use std::path::{Path, PathBuf};

use gabion_light::files::{Files, FinalLink, Handle, OFlags};
use rustix::io::{Errno, Result};

/// How a program has asked for a path to be opened.
pub struct OpenOptions {
    pub final_link: FinalLink,
    pub reads: bool,
    pub writes: bool,
    pub creates: bool,
    pub needs_directory: bool,
    pub is_exclusive: bool,
    pub truncates: bool,
}

/// What has been opened.
pub enum Opened {
    /// A directory, by its path with no link in it.
    Directory(PathBuf),
    File(Handle),
}

impl OpenOptions {
    pub fn open(&self, files: &Files, path: &Path) -> Result<Opened> {
        if self.needs_directory {
            let (path, info) = files.real_path(path, self.final_link)?;
            return if info.is_directory() { Ok(Opened::Directory(path)) } else { Err(Errno::NOTDIR) };
        }
        let mut flags = OFlags::empty();
        if self.writes {
            flags |= if self.reads { OFlags::RDWR } else { OFlags::WRONLY };
        }
        flags.set(OFlags::CREATE, self.creates);
        flags.set(OFlags::EXCL, self.is_exclusive);
        flags.set(OFlags::TRUNC, self.truncates);
        flags.set(OFlags::NOFOLLOW, self.final_link == FinalLink::NoFollow);
        match files.open(path, flags) {
            Err(Errno::ISDIR) if !(self.writes || self.creates || self.truncates) => {
                files.real_path(path, self.final_link).map(|(path, _)| Opened::Directory(path))
            }
            opened => opened.map(Opened::File),
        }
    }
}
