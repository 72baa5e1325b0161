//! Finds the paths that the workload looks for and does not get, for `--trace`.
//!
//! The guest stops each thread at the entry and the exit of its calls, with ptrace(2). A seccomp notification would be
//! quicker, but a signal could then fail an `open` with EINTR.
//!
//! Tracing has one effect of its own, which is undone here: a signal that the thread ignores wakes it, and so ends a call
//! that was waiting.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use gabion_base::confined::normalize_from_root;
use gabion_jail::tracee::{CallStop, Tracee, UnfinishedWrite};
use rustix::process::Pid;

use crate::caller::Caller;
use crate::processes::has_signal;

/// The guest remembers this many of the paths that it has reported, so that it reports each only once.
const MAX_REMEMBERED_PATHS: usize = 10_000;
/// The kernel has the same limit. See path_resolution(7).
const MAX_LINKS: usize = 40;

/// The calls that look up the path in their first argument.
#[rustfmt::skip]
const CALLS_WITH_PATH: &[libc::c_long] = &[
    libc::SYS_chdir, libc::SYS_execve, libc::SYS_statfs,
    #[cfg(target_arch = "x86_64")] libc::SYS_access,
    #[cfg(target_arch = "x86_64")] libc::SYS_lstat,
    #[cfg(target_arch = "x86_64")] libc::SYS_open,
    #[cfg(target_arch = "x86_64")] libc::SYS_readlink,
    #[cfg(target_arch = "x86_64")] libc::SYS_stat,
];
/// The calls that take a directory's descriptor, and then a path to look up from there.
#[rustfmt::skip]
const CALLS_WITH_DIRECTORY: &[libc::c_long] = &[
    libc::SYS_execveat, libc::SYS_faccessat, libc::SYS_faccessat2, libc::SYS_newfstatat, libc::SYS_openat,
    libc::SYS_openat2, libc::SYS_readlinkat, libc::SYS_statx,
];

/// The call that a traced thread is in.
#[derive(Default)]
pub struct TracedCall {
    /// The directory's descriptor and the address of the path, if the call looks one up.
    lookup: Option<(i32, u64)>,
    /// The write that an ignored signal has cut short, and of which the thread is writing the rest.
    write: Option<UnfinishedWrite>,
}

impl TracedCall {
    /// Handles a stop at the entry or the exit of a call. Returns the path if a look-up has just found nothing.
    pub fn handle_call_stop(&mut self, thread: Pid) -> Option<PathBuf> {
        match Tracee(thread).call_stop()? {
            CallStop::Entry { number, arguments: [first, second] } => {
                self.lookup = if CALLS_WITH_PATH.contains(&number) {
                    Some((libc::AT_FDCWD, first))
                } else if CALLS_WITH_DIRECTORY.contains(&number) {
                    Some((first as i32, second))
                } else {
                    None
                };
                None
            }
            CallStop::Exit { result } => {
                if let Some(write) = self.write.take() {
                    Tracee(thread).end_write(write, result);
                }
                let (directory, address) = self.lookup.take()?;
                if result != -i64::from(libc::ENOENT) {
                    return None;
                }
                read_path(thread, directory, address)
            }
        }
    }

    /// Handles any other stop. `signal` is the one that is about to be delivered, or 0.
    pub fn handle_other_stop(&mut self, thread: Pid, signal: i32) {
        // No such stop comes within a call, so the thread has not begun to write the rest.
        if let Some(write) = self.write.take() {
            Tracee(thread).end_write(write, 0);
        }
        if is_needless_interruption(thread, signal) {
            self.write = Tracee(thread).undo_interruption();
        }
    }

    /// Whether the thread's registers have been changed, so that it cannot be left to another tracer yet.
    pub fn is_finishing_write(&self) -> bool {
        self.write.is_some()
    }
}

/// Whether a thread that had no tracer would never have noticed `signal`.
fn is_needless_interruption(thread: Pid, signal: i32) -> bool {
    match signal {
        // These two come from a write that has failed by itself.
        0 | libc::SIGPIPE | libc::SIGXFSZ => false,
        libc::SIGCHLD | libc::SIGURG | libc::SIGWINCH => !has_signal(thread, "SigCgt", signal),
        _ => has_signal(thread, "SigIgn", signal),
    }
}

/// Reads a call's path, and makes it absolute.
fn read_path(thread: Pid, directory: i32, address: u64) -> Option<PathBuf> {
    let mut caller = Caller::new(thread.as_raw_pid() as u32);
    let path = caller.path(address).ok()?;
    if path.is_absolute() {
        return Some(path);
    }
    Some(std::fs::read_link(caller.directory_link(directory)).ok()?.join(path))
}

/// The paths that have been looked for in vain.
#[derive(Default)]
pub struct MissingPaths {
    remembered: HashSet<PathBuf>,
    /// The paths that the host has yet to be told of. They have no link in them.
    pub unreported: Vec<PathBuf>,
}

impl MissingPaths {
    pub fn add(&mut self, path: PathBuf) {
        if self.remembered.contains(&path) || path.starts_with("/proc") {
            return;
        }
        if self.remembered.len() == MAX_REMEMBERED_PATHS {
            self.remembered.clear();
        }
        self.unreported.extend(follow_links(&path));
        self.remembered.insert(path);
    }

    /// Has each path reported again, for a new command.
    pub fn forget(&mut self) {
        self.remembered.clear();
    }
}

/// Follows the links on the way to a missing path, of which the last may lead nowhere.
fn follow_links(path: &Path) -> Option<PathBuf> {
    let mut path = path.to_owned();
    for _ in 0..MAX_LINKS {
        let present = path.ancestors().find(|ancestor| ancestor.symlink_metadata().is_ok())?;
        let rest = path.strip_prefix(present).ok()?;
        let Ok(target) = std::fs::read_link(present) else {
            return Some(normalize_from_root(&present.canonicalize().ok()?.join(rest)));
        };
        path = present.parent()?.join(target).components().chain(rest.components()).collect();
    }
    None
}
