//! WASI's `open`, which is the same in both of its versions.

use std::path::{Path, PathBuf};

use gabion_light::files::{Files, Handle, Last, OFlags};
use rustix::io::{Errno, Result};

pub struct Wish {
    pub last: Last,
    pub reads: bool,
    pub writes: bool,
    pub creates: bool,
    pub needs_directory: bool,
    pub is_exclusive: bool,
    pub truncates: bool,
}

pub enum Opened {
    /// By its path, with no link in it.
    Directory(PathBuf),
    File(Handle),
}

impl Wish {
    pub fn open(&self, files: &Files, path: &Path) -> Result<Opened> {
        if self.needs_directory {
            let (path, about) = files.real_path(path, self.last)?;
            return about.is_directory().then_some(Opened::Directory(path)).ok_or(Errno::NOTDIR);
        }
        let chosen = [
            (self.writes, if self.reads { OFlags::RDWR } else { OFlags::WRONLY }),
            (self.creates, OFlags::CREATE),
            (self.is_exclusive, OFlags::EXCL),
            (self.truncates, OFlags::TRUNC),
            (self.last == Last::Itself, OFlags::NOFOLLOW),
        ];
        match files.open(
            path,
            chosen.into_iter().filter_map(|(is_chosen, flag)| is_chosen.then_some(flag)).collect(),
        ) {
            Err(Errno::ISDIR) if !(self.writes || self.creates || self.truncates) => {
                files.real_path(path, self.last).map(|(path, _)| Opened::Directory(path))
            }
            opened => opened.map(Opened::File),
        }
    }
}
