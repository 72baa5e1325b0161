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

/// How deep a walk of a sandbox's files goes. Each level holds a descriptor and a stack frame.
pub const MAX_DEPTH: usize = 400;

/// Opens a directory by a trusted path.
pub fn open_root(path: &Path) -> Result<OwnedFd> {
    fs::open(path, OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())
}

/// Opens `path` below `root`. The empty path is `root` itself.
pub fn open(root: impl AsFd, path: impl AsRef<Path>, flags: OFlags) -> Result<OwnedFd> {
    let path = Some(path.as_ref()).filter(|path| !path.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let confined = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
    open_inside(root.as_fd(), path, flags, Mode::empty(), confined)
}

static LACKS_OPENAT2: AtomicBool = AtomicBool::new(false);

/// For code inside a sandbox, which may lack the call. Paths are then resolved as usual, and all that they can lead to is
/// the sandbox's own.
pub fn do_without_openat2() {
    LACKS_OPENAT2.store(true, Ordering::Relaxed);
}

/// `openat2`, for code that a guest runs too.
pub fn open_inside(
    root: BorrowedFd<'_>,
    path: &Path,
    flags: OFlags,
    mode: Mode,
    how: ResolveFlags,
) -> Result<OwnedFd> {
    if !LACKS_OPENAT2.load(Ordering::Relaxed) {
        return fs::openat2(root, path, flags | OFlags::CLOEXEC, mode, how);
    }
    let last = if how.contains(ResolveFlags::NO_SYMLINKS) { OFlags::NOFOLLOW } else { OFlags::empty() };
    fs::openat(root, path, flags | last | OFlags::CLOEXEC, mode)
}

pub fn open_dir(root: impl AsFd, path: impl AsRef<Path>) -> Result<OwnedFd> {
    open(root, path, OFlags::RDONLY | OFlags::DIRECTORY)
}

/// Opens a directory by an absolute path that has no link in it.
pub fn open_absolute(path: &Path) -> Result<OwnedFd> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    fs::openat2(fs::CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)
}

/// The directory that holds `path`, and its name in there.
pub fn open_parent(root: impl AsFd, path: &Path) -> Result<(OwnedFd, &OsStr)> {
    let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
    Ok((open_dir(root, parent)?, name))
}

/// The same, making the directories that are missing. They get the owner of the one above.
pub fn make_parent<'p>(
    root: BorrowedFd<'_>,
    path: &'p Path,
    mode: u32,
) -> std::io::Result<(OwnedFd, &'p OsStr)> {
    if let (Err(Errno::NOENT), Some(parent)) = (open_parent(root, path), path.parent()) {
        let (above, name) = make_parent(root, parent, mode)?;
        fs::mkdirat(&above, name, Mode::from_raw_mode(mode))?;
        crate::entry::give_owner((above.as_fd(), name), crate::entry::owner(&fs::fstat(&above)?))?;
    }
    Ok(open_parent(root, path)?)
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

/// Describes `path` itself, even if it is a link.
pub fn stat(root: impl AsFd, path: impl AsRef<Path>) -> Result<Stat> {
    fs::fstat(open(root, path, OFlags::PATH | OFlags::NOFOLLOW)?)
}

/// Describes one entry of `dir`.
pub fn stat_entry(dir: impl AsFd, name: &OsStr) -> Result<Stat> {
    fs::statat(dir, name, AtFlags::SYMLINK_NOFOLLOW)
}

pub fn kind(stat: &Stat) -> FileType {
    FileType::from_raw_mode(stat.st_mode)
}

/// The names and types in a directory that was just opened.
pub fn entries(dir: impl AsFd) -> Result<Vec<(OsString, FileType)>> {
    let mut buffer = [MaybeUninit::uninit(); 8192];
    let mut reader = RawDir::new(dir.as_fd(), &mut buffer);
    let mut found = Vec::new();
    while let Some(entry) = reader.next() {
        let entry = entry?;
        let name = OsStr::from_bytes(entry.file_name().to_bytes());
        if name == "." || name == ".." {
            continue;
        }
        let file_type = match entry.file_type() {
            FileType::Unknown => stat_entry(&dir, name).map_or(FileType::Unknown, |stat| kind(&stat)),
            known => known,
        };
        found.push((name.to_owned(), file_type));
    }
    Ok(found)
}

/// Removes `name` and everything in it, whatever its depth and modes.
pub fn remove(parent: impl AsFd, name: &OsStr) -> Result<()> {
    match fs::unlinkat(&parent, name, AtFlags::empty()) {
        Err(Errno::ISDIR) => {}
        Err(Errno::NOENT) => return Ok(()),
        done => return done,
    }
    let mut hoisted = 0;
    loop {
        let before = hoisted;
        let top = open_to_empty(parent.as_fd(), name)?;
        empty(top.as_fd(), top.as_fd(), 0, &mut hoisted)?;
        if hoisted == before {
            return tolerate_missing(fs::unlinkat(&parent, name, AtFlags::REMOVEDIR));
        }
    }
}

/// Directories too deep to recurse into are moved up to `top`, for the next pass.
fn empty(top: BorrowedFd<'_>, dir: BorrowedFd<'_>, depth: usize, hoisted: &mut u64) -> Result<()> {
    const HOIST_DEPTH: usize = 64;
    for (name, file_type) in entries(dir)? {
        if file_type != FileType::Directory {
            tolerate_missing(fs::unlinkat(dir, &name, AtFlags::empty()))?;
        } else if tolerate_missing(fs::unlinkat(dir, &name, AtFlags::REMOVEDIR)).is_err() {
            let child = open_to_empty(dir, &name)?;
            if depth < HOIST_DEPTH {
                empty(top, child.as_fd(), depth + 1, hoisted)?;
                tolerate_missing(fs::unlinkat(dir, &name, AtFlags::REMOVEDIR))?;
            } else {
                *hoisted += 1;
                fs::renameat(dir, &name, top, format!(".deep-{}", fs::fstat(&child)?.st_ino))?;
            }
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

/// A path that names exactly the file that `fd` has open.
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
