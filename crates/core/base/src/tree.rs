//! File access relative to an open directory, following no link. All host-side work on a tree that a
//! sandbox wrote goes through here.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Read;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, RawDir, ResolveFlags, Stat};
use rustix::io::{Errno, Result};

/// How deep a walk of a sandbox's files may go. The limit exists because each level holds a descriptor and a
/// stack frame.
pub const MAX_DEPTH: usize = 400;

/// Opens a directory by a trusted path, in which links are followed.
pub fn open_root(path: &Path) -> Result<OwnedFd> {
    fs::open(path, OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())
}

/// Opens `path` below `root`, and fails if it has a link in it or leads outside. The empty path is `root`
/// itself.
pub fn open(root: impl AsFd, path: impl AsRef<Path>, flags: OFlags) -> Result<OwnedFd> {
    let path = path.as_ref();
    let path = if path.as_os_str().is_empty() { Path::new(".") } else { path };
    let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
    open_with_resolve(root.as_fd(), path, flags, Mode::empty(), resolve)
}

static OPENAT2_DISABLED: AtomicBool = AtomicBool::new(false);

/// Makes this process use plain `openat` from now on. It is for code inside a sandbox, whose kernel may lack
/// `openat2`. Paths are then resolved as usual, which is safe there because all that they can lead to is the
/// sandbox's own.
pub fn disable_openat2() {
    OPENAT2_DISABLED.store(true, Ordering::Relaxed);
}

/// Calls openat2(2), or `openat` after [`disable_openat2`]. Code that a guest also runs has to use this.
pub fn open_with_resolve(
    root: BorrowedFd<'_>,
    path: &Path,
    flags: OFlags,
    mode: Mode,
    resolve: ResolveFlags,
) -> Result<OwnedFd> {
    if !OPENAT2_DISABLED.load(Ordering::Relaxed) {
        return fs::openat2(root, path, flags | OFlags::CLOEXEC, mode, resolve);
    }
    let no_follow =
        if resolve.contains(ResolveFlags::NO_SYMLINKS) { OFlags::NOFOLLOW } else { OFlags::empty() };
    fs::openat(root, path, flags | no_follow | OFlags::CLOEXEC, mode)
}

/// Opens a directory below `root` for reading.
pub fn open_dir(root: impl AsFd, path: impl AsRef<Path>) -> Result<OwnedFd> {
    open(root, path, OFlags::RDONLY | OFlags::DIRECTORY)
}

/// Opens a directory by an absolute path that has no link in it.
pub fn open_absolute(path: &Path) -> Result<OwnedFd> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    fs::openat2(fs::CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)
}

/// Opens the directory that holds `path`, and returns it with the name in it.
pub fn open_parent(root: impl AsFd, path: &Path) -> Result<(OwnedFd, &OsStr)> {
    let parent = path.parent().ok_or(Errno::INVAL)?;
    let name = path.file_name().ok_or(Errno::INVAL)?;
    Ok((open_dir(root, parent)?, name))
}

/// Opens a regular file for reading. A FIFO in its place is an error, not a hang.
pub fn open_file(root: impl AsFd, path: impl AsRef<Path>) -> Result<File> {
    let file = open(root, path, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY)?;
    if kind(&fs::fstat(&file)?) == FileType::RegularFile { Ok(file.into()) } else { Err(Errno::INVAL) }
}

/// Reads a regular file of at most `limit` bytes.
pub fn read(root: impl AsFd, path: impl AsRef<Path>, limit: u64) -> std::io::Result<Vec<u8>> {
    let file = open_file(root, path)?;
    let size = file.metadata()?.len();
    if size > limit {
        return Err(Errno::FBIG.into());
    }
    let mut content = Vec::with_capacity(size as usize + 1);
    file.take(limit).read_to_end(&mut content)?;
    Ok(content)
}

/// Returns the status of `path` itself, even if it is a link.
pub fn stat(root: impl AsFd, path: impl AsRef<Path>) -> Result<Stat> {
    fs::fstat(open(root, path, OFlags::PATH | OFlags::NOFOLLOW)?)
}

/// Returns the status of one entry of `dir`, without following a link.
pub fn stat_entry(dir: impl AsFd, name: &OsStr) -> Result<Stat> {
    fs::statat(dir, name, AtFlags::SYMLINK_NOFOLLOW)
}

pub fn kind(stat: &Stat) -> FileType {
    FileType::from_raw_mode(stat.st_mode)
}

/// Lists the names and types in a directory. It reads from the descriptor's offset, so the directory must
/// have just been opened.
pub fn entries(dir: impl AsFd) -> Result<Vec<(OsString, FileType)>> {
    let mut buffer = [MaybeUninit::uninit(); 8192];
    let mut reader = RawDir::new(dir.as_fd(), &mut buffer);
    let mut entries = Vec::new();
    while let Some(entry) = reader.next() {
        let entry = entry?;
        let name = OsStr::from_bytes(entry.file_name().to_bytes());
        if name == "." || name == ".." {
            continue;
        }
        let file_type = match entry.file_type() {
            FileType::Unknown => stat_entry(&dir, name).map_or(FileType::Unknown, |stat| kind(&stat)),
            file_type => file_type,
        };
        entries.push((name.to_owned(), file_type));
    }
    Ok(entries)
}

/// Removes `name` and everything in it, whatever its depth and modes. It is no error if `name` does not
/// exist.
pub fn remove(parent: impl AsFd, name: &OsStr) -> Result<()> {
    match fs::unlinkat(&parent, name, AtFlags::empty()) {
        Err(Errno::ISDIR) => {}
        Err(Errno::NOENT) => return Ok(()),
        result => return result,
    }
    loop {
        let mut needs_another_pass = false;
        let top = open_to_empty(parent.as_fd(), name)?;
        remove_entries(top.as_fd(), top.as_fd(), 0, &mut needs_another_pass)?;
        if !needs_another_pass {
            return tolerate_missing(fs::unlinkat(&parent, name, AtFlags::REMOVEDIR));
        }
    }
}

/// Removes the entries of `dir`. A directory that is too deep to recurse into is moved up to `top` instead,
/// and `needs_another_pass` is set.
fn remove_entries(
    top: BorrowedFd<'_>,
    dir: BorrowedFd<'_>,
    depth: usize,
    needs_another_pass: &mut bool,
) -> Result<()> {
    const MAX_RECURSION: usize = 64;
    for (name, file_type) in entries(dir)? {
        if file_type != FileType::Directory {
            tolerate_missing(fs::unlinkat(dir, &name, AtFlags::empty()))?;
            continue;
        }
        // An empty directory can be removed without opening it.
        let removed = tolerate_missing(fs::unlinkat(dir, &name, AtFlags::REMOVEDIR));
        if removed.is_ok() {
            continue;
        }
        let child = open_to_empty(dir, &name)?;
        if depth < MAX_RECURSION {
            remove_entries(top, child.as_fd(), depth + 1, needs_another_pass)?;
            tolerate_missing(fs::unlinkat(dir, &name, AtFlags::REMOVEDIR))?;
        } else {
            *needs_another_pass = true;
            fs::renameat(dir, &name, top, format!(".deep-{}", fs::fstat(&child)?.st_ino))?;
        }
    }
    Ok(())
}

/// Opens a directory so that its entries can be listed and unlinked, which its own mode may forbid.
fn open_to_empty(parent: BorrowedFd<'_>, name: &OsStr) -> Result<OwnedFd> {
    let handle = open(parent, name, OFlags::PATH | OFlags::DIRECTORY)?;
    if fs::fstat(&handle)?.st_mode & 0o700 != 0o700 {
        fs::chmod(proc_path(&handle), Mode::RWXU)?;
    }
    open_dir(&handle, "")
}

/// Returns a path that names exactly the file that `fd` has open.
pub fn proc_path(fd: &impl AsFd) -> String {
    format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&fd.as_fd()))
}

fn tolerate_missing(result: Result<()>) -> Result<()> {
    if result == Err(Errno::NOENT) { Ok(()) } else { result }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_link_or_parent_leads_out() {
        let scratch = tempfile::tempdir().unwrap();
        std::fs::create_dir(scratch.path().join("root")).unwrap();
        std::fs::write(scratch.path().join("outside"), "decoy").unwrap();
        std::fs::write(scratch.path().join("root/inside"), "fine").unwrap();
        std::os::unix::fs::symlink("..", scratch.path().join("root/up")).unwrap();
        let root = open_root(&scratch.path().join("root")).unwrap();
        assert_eq!(read(&root, "inside", 10).unwrap(), b"fine");
        assert!(read(&root, "up/outside", 10).is_err());
        assert!(read(&root, "../outside", 10).is_err());
        assert!(read(&root, scratch.path().join("outside"), 10).is_err());
    }

    #[test]
    fn removal_handles_any_depth_and_follows_no_link() {
        let scratch = tempfile::tempdir().unwrap();
        std::fs::create_dir(scratch.path().join("kept")).unwrap();
        std::fs::write(scratch.path().join("kept/file"), "").unwrap();
        let root = open_root(scratch.path()).unwrap();
        let mut dir = open_dir(&root, "").unwrap();
        for _ in 0..3000 {
            fs::mkdirat(&dir, "d", Mode::RWXU).unwrap();
            dir = open_dir(&dir, "d").unwrap();
        }
        fs::symlinkat(scratch.path().join("kept"), &dir, "link").unwrap();
        remove(&root, OsStr::new("d")).unwrap();
        assert!(!scratch.path().join("d").exists());
        assert!(scratch.path().join("kept/file").exists());
    }
}
