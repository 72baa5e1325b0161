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

/// The 32-bit machines whose programs the kernel runs by itself. Those of any other go to an emulator, or fail.
#[cfg(target_arch = "x86_64")]
const NATIVE_32_BIT_MACHINES: &[u16] = &[libc::EM_386];
#[cfg(target_arch = "aarch64")]
const NATIVE_32_BIT_MACHINES: &[u16] = &[libc::EM_ARM];

/// Returns the record of an `exec` that may go ahead, or the error to fail it with. `may_be_contained` says
/// that the caller may be in a container, with a root of its own.
pub fn inspect(mut caller: Caller, program: (i32, u64), argv: u64, may_be_contained: bool) -> Result<Exec> {
    let (fd, path_address) = program;
    let path = caller.path(path_address)?;
    let program = find_program(&caller, fd, path, may_be_contained)?;
    let (argv, truncated) = read_arguments(&mut caller, argv)?;
    let (pid, parent) = caller.process_and_parent();
    let directory = std::fs::read_link(caller.proc_path("cwd")).unwrap_or_default();
    Ok(Exec { pid, parent, program, argv, truncated, directory })
}

/// Returns whether the program in the `record` of the caller's `exec` is a 32-bit one, by its header (see elf(5)).
///
/// This only explains why the program will be killed, so in doubt the answer is no.
pub fn is_32_bit(caller: &Caller, record: &Exec) -> bool {
    const MACHINE_OFFSET: usize = 18;
    let path = record.directory.join(as_caller_sees(caller, &record.program));
    // The file may have been replaced by a pipe or a terminal since it was checked.
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let Ok(file) = fs::open(path, flags, Mode::empty()) else { return false };
    let mut header = [0; MACHINE_OFFSET + 2];
    if rustix::io::pread(file, &mut header, 0).is_err() {
        return false;
    }
    let machine = u16::from_le_bytes([header[MACHINE_OFFSET], header[MACHINE_OFFSET + 1]]);
    header.starts_with(b"\x7fELF") && NATIVE_32_BIT_MACHINES.contains(&machine)
}

/// Checks that the program at `path`, relative to the caller's `fd`, is there. Returns the path to record for
/// it.
fn find_program(caller: &Caller, fd: i32, path: PathBuf, may_be_contained: bool) -> Result<PathBuf> {
    // With an empty path, `execveat` runs the descriptor itself.
    if path.as_os_str().is_empty() {
        if fd == libc::AT_FDCWD {
            return Err(Errno::NOENT);
        }
        return std::fs::read_link(caller.directory_link(fd)).map_err(|_| Errno::BADF);
    }
    if may_be_contained && let Some(root) = container_root(caller) {
        check_present(&root, &path)?;
    } else {
        check_runnable(caller, fd, &path)?;
    }
    if path.is_relative() && fd != libc::AT_FDCWD {
        return Ok(std::fs::read_link(caller.directory_link(fd)).unwrap_or_default().join(path));
    }
    Ok(path)
}

/// Returns the caller's root, if that is not the guest's.
fn container_root(caller: &Caller) -> Option<OwnedFd> {
    let root = fs::open(caller.proc_path("root"), OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok()?;
    let identify = |dir, path| {
        let stat = fs::statx(dir, path, AtFlags::EMPTY_PATH, StatxFlags::MNT_ID | StatxFlags::INO).ok()?;
        Some((stat.stx_mnt_id, stat.stx_ino))
    };
    if identify(root.as_fd(), "") == identify(fs::CWD, "/") { None } else { Some(root) }
}

/// Fails only if the program is certainly missing from a container's root. In doubt the call is recorded, and
/// left to the kernel.
fn check_present(root: &OwnedFd, program: &Path) -> Result<()> {
    if program.is_relative() || ["/proc", "/dev"].iter().any(|special| program.starts_with(special)) {
        return Ok(());
    }
    match fs::openat2(root, program, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::IN_ROOT) {
        Err(Errno::NOENT) => Err(Errno::NOENT),
        _ => Ok(()),
    }
}

/// Fails unless the program is a regular file that can be executed.
fn check_runnable(caller: &Caller, fd: i32, program: &Path) -> Result<()> {
    let program = as_caller_sees(caller, program);
    let base = caller.open_base_directory(fd, &program)?;
    fs::accessat(&base, &program, Access::EXEC_OK, AtFlags::EACCESS)?;
    let is_file =
        gabion_base::tree::kind(&fs::statat(&base, &program, AtFlags::empty())?) == FileType::RegularFile;
    if is_file { Ok(()) } else { Err(Errno::ACCESS) }
}

/// Translates a path that means a different file for each process into the guest's path for the caller's
/// file.
fn as_caller_sees(caller: &Caller, path: &Path) -> PathBuf {
    let per_process =
        [("/proc/self", ""), ("/proc/thread-self", ""), ("/dev/fd", "fd"), ("/dev/stdin", "fd/0")];
    for (prefix, entry) in per_process {
        if let Ok(rest) = path.strip_prefix(prefix) {
            return caller.proc_path(entry).components().chain(rest.components()).collect();
        }
    }
    path.to_owned()
}

/// Reads the null-ended array of strings at the address `list`. Returns them, and whether some were left out.
fn read_arguments(caller: &mut Caller, list: u64) -> Result<(Vec<OsString>, bool)> {
    const POINTER_SIZE: usize = size_of::<u64>();
    let mut pointers = Vec::new();
    while list != 0 && pointers.len() * POINTER_SIZE < MAX_ARGUMENT_BYTES {
        let bytes = caller.bytes(list.wrapping_add((pointers.len() * POINTER_SIZE) as u64), POINTER_SIZE)?;
        match u64::from_ne_bytes(bytes.try_into().map_err(|_| Errno::FAULT)?) {
            0 => break,
            pointer => pointers.push(pointer),
        }
    }
    let mut room = MAX_ARGUMENT_BYTES;
    let mut argv = Vec::new();
    for pointer in pointers {
        let argument = caller.string(pointer, room)?;
        room = room.saturating_sub(argument.len() + POINTER_SIZE);
        argv.push(argument);
        if room == 0 {
            return Ok((argv, true));
        }
    }
    Ok((argv, false))
}
