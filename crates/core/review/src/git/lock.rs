//! Takes git's own locks, in a way that lets a later command tell them from git's after a kill.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::time::{Duration, Instant};

use gabion_base::{entry, tree};
use rustix::fs::{self, AtFlags, Mode};
use rustix::io::Errno;

const LOCK_TIMEOUT: Duration = Duration::from_secs(2);

/// Git's lock on a file, made as a second name for a draft. A lock that is the same file as our draft is ours.
pub(super) struct Lock {
    pub parent: OwnedFd,
    name: OsString,
    lock: OsString,
    pub draft: OsString,
}

impl Lock {
    pub fn at(parent: OwnedFd, name: OsString, tag: &str) -> Self {
        let lock = [name.clone(), ".lock".into()].into_iter().collect();
        Self { parent, name, lock, draft: Self::draft_name(tag) }
    }

    /// Returns the name of a journal's draft. It ends in `.lock`, because git takes no such file for a ref.
    pub fn draft_name(tag: &str) -> OsString {
        format!("gabion-{tag}.lock").into()
    }

    /// Makes the empty draft, with the owner and permissions that suit its directory.
    pub fn draft(&self) -> io::Result<File> {
        let file = entry::create((self.parent.as_fd(), &self.draft))?;
        let parent_stat = fs::fstat(&self.parent)?;
        entry::set_owner((self.parent.as_fd(), &self.draft), entry::owner(&parent_stat))?;
        fs::fchmod(&file, Mode::from_raw_mode(parent_stat.st_mode & 0o666))?;
        Ok(file)
    }

    /// Locks the file at `path`, and waits up to [`LOCK_TIMEOUT`] for git. Returns the lock, and its draft to be
    /// filled.
    pub fn take(root: BorrowedFd<'_>, path: &Path, tag: &str) -> io::Result<(Self, File)> {
        let (parent, name) = entry::make_parent(root, path, 0o777)?;
        let lock = Self::at(parent, name.to_owned(), tag);
        let began = Instant::now();
        let file = lock.draft()?;
        loop {
            match fs::linkat(&lock.parent, &lock.draft, &lock.parent, &lock.lock, AtFlags::empty()) {
                Err(Errno::EXIST) if began.elapsed() < LOCK_TIMEOUT => {
                    std::thread::sleep(Duration::from_millis(20))
                }
                Err(Errno::EXIST) => return Err(io::Error::other("another git command has it locked")),
                Err(errno) => return Err(errno.into()),
                Ok(()) => return Ok((lock, file)),
            }
        }
    }

    /// Writes `content` to the draft `file`, and renames the lock over the locked file.
    pub fn commit(self, mut file: File, content: &[u8]) -> io::Result<()> {
        file.write_all(content)?;
        file.sync_all()?;
        // Git leaves empty directories where refs were.
        let _ = fs::unlinkat(&self.parent, &self.name, AtFlags::REMOVEDIR);
        Ok(fs::renameat(&self.parent, &self.lock, &self.parent, &self.name)?)
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        let inode = |name: &OsString| tree::stat_entry(&self.parent, name).ok().map(|stat| stat.st_ino);
        if inode(&self.draft).is_some_and(|draft_inode| Some(draft_inode) == inode(&self.lock)) {
            let _ = fs::unlinkat(&self.parent, &self.lock, AtFlags::empty());
        }
        let _ = fs::unlinkat(&self.parent, &self.draft, AtFlags::empty());
    }
}
