//! Records each program before it runs.
//!
//! The kernel does not say whether an `exec` went on to succeed, so the guest looks for the program
//! itself. Where there is none, it also fails the call itself: were the kernel to try again, a program
//! could appear in between and run unrecorded.

use std::ffi::OsString;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{self, Access, AtFlags, FileType, Mode, OFlags, ResolveFlags, StatxFlags};
use rustix::io::{Errno, Result};

use crate::caller::Caller;
use crate::protocol::{Exec, MAX_ARGUMENT_BYTES};

/// The record of an `exec` that may go ahead, or the error to fail it with.
pub fn inspect(
    mut caller: Caller,
    (fd, path): (i32, u64),
    argv: u64,
    may_be_contained: bool,
) -> Result<Exec> {
    let mut program = caller.path(path)?;
    if program.as_os_str().is_empty() {
        if fd == libc::AT_FDCWD {
            return Err(Errno::NOENT);
        }
        program = std::fs::read_link(caller.directory_link(fd)).map_err(|_| Errno::BADF)?;
    } else {
        match may_be_contained.then(|| own_root(&caller)).flatten() {
            Some(root) => check_present(&root, &program)?,
            None => check_runnable(&caller, fd, &program)?,
        }
        if program.is_relative() && fd != libc::AT_FDCWD {
            program = std::fs::read_link(caller.directory_link(fd)).unwrap_or_default().join(program);
        }
    }
    let (argv, truncated) = arguments(&mut caller, argv)?;
    let (pid, parent) = caller.lineage();
    let directory = std::fs::read_link(caller.proc("cwd")).unwrap_or_default();
    Ok(Exec { pid, parent, program, argv, truncated, directory })
}

/// The root of a caller that is in a container.
fn own_root(caller: &Caller) -> Option<OwnedFd> {
    let root = fs::open(caller.proc("root"), OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok()?;
    let identify = |dir, path| {
        let about = fs::statx(dir, path, AtFlags::EMPTY_PATH, StatxFlags::MNT_ID | StatxFlags::INO).ok()?;
        Some((about.stx_mnt_id, about.stx_ino))
    };
    (identify(root.as_fd(), "") != identify(fs::CWD, "/")).then_some(root)
}

/// In doubt the call is recorded, and left to the kernel.
fn check_present(root: &OwnedFd, program: &Path) -> Result<()> {
    if program.is_relative() || ["/proc", "/dev"].iter().any(|own| program.starts_with(own)) {
        return Ok(());
    }
    match fs::openat2(root, program, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::IN_ROOT) {
        Err(Errno::NOENT) => Err(Errno::NOENT),
        _ => Ok(()),
    }
}

fn check_runnable(caller: &Caller, fd: i32, program: &Path) -> Result<()> {
    let program = as_caller_sees(caller, program);
    let base = caller.base_of(fd, &program)?;
    fs::accessat(&base, &program, Access::EXEC_OK, AtFlags::EACCESS)?;
    let is_file =
        gabion_base::tree::kind(&fs::statat(&base, &program, AtFlags::empty())?) == FileType::RegularFile;
    if is_file { Ok(()) } else { Err(Errno::ACCESS) }
}

/// Some paths mean a different file for each process.
fn as_caller_sees(caller: &Caller, path: &Path) -> PathBuf {
    let own = [("/proc/self", ""), ("/proc/thread-self", ""), ("/dev/fd", "fd"), ("/dev/stdin", "fd/0")];
    let translate = |(prefix, entry): (&str, &str)| {
        let rest = path.strip_prefix(prefix).ok()?;
        Some(caller.proc(entry).components().chain(rest.components()).collect())
    };
    own.into_iter().find_map(translate).unwrap_or_else(|| path.to_owned())
}

fn arguments(caller: &mut Caller, list: u64) -> Result<(Vec<OsString>, bool)> {
    const POINTER: usize = size_of::<u64>();
    let mut pointers = Vec::new();
    while list != 0 && pointers.len() * POINTER < MAX_ARGUMENT_BYTES {
        let bytes = caller.bytes(list.wrapping_add((pointers.len() * POINTER) as u64), POINTER)?;
        match u64::from_ne_bytes(bytes.try_into().map_err(|_| Errno::FAULT)?) {
            0 => break,
            pointer => pointers.push(pointer),
        }
    }
    let mut room = MAX_ARGUMENT_BYTES;
    let mut argv = Vec::new();
    for pointer in pointers {
        let argument = caller.string(pointer, room)?;
        room = room.saturating_sub(argument.len() + POINTER);
        argv.push(argument);
        if room == 0 {
            return Ok((argv, true));
        }
    }
    Ok((argv, false))
}
