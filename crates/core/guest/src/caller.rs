//! Inspects the thread that waits in an audited call: its memory, descriptors and directories.

use std::ffi::OsString;
use std::io::{IoSliceMut, Read};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, Result};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags};

/// No page is smaller than this, so a read that stays within it never fails halfway.
const PAGE_SIZE: u64 = 4096;

/// An audited call that waits for its answer.
pub struct WaitingCall {
    /// The job whose listener received the call.
    pub job: u32,
    /// The id of the notification.
    pub id: u64,
    pub thread: u32,
}

/// The thread that made an audited call.
pub struct Caller {
    thread: u32,
    /// The page that was read last. It is kept because arguments mostly sit side by side.
    page: Option<CachedPage>,
}

struct CachedPage {
    address: u64,
    bytes: Vec<u8>,
}

impl Caller {
    pub fn new(thread: u32) -> Self {
        Self { thread, page: None }
    }

    /// Returns the id of the thread.
    pub fn id(&self) -> Option<Pid> {
        Pid::from_raw(self.thread as i32)
    }

    /// Returns the process that one of the caller's pidfds stands for.
    pub fn process_of_pidfd(&self, fd: i32) -> Option<Pid> {
        let fdinfo = std::fs::read_to_string(self.proc_path(format!("fdinfo/{fd}"))).ok()?;
        let number: i32 = fdinfo.lines().find_map(|line| line.strip_prefix("Pid:"))?.trim().parse().ok()?;
        Pid::from_raw(number.max(0))
    }

    /// Returns the caller's memory from `address` to the end of its page.
    fn memory_from(&mut self, address: u64) -> Result<&[u8]> {
        let start = address - address % PAGE_SIZE;
        let page = match self.page.take() {
            Some(page) if page.address == start => page,
            Some(other) => self.read_page(start, other.bytes)?,
            None => self.read_page(start, vec![0; PAGE_SIZE as usize])?,
        };
        let page = self.page.insert(page);
        Ok(&page.bytes[(address - start) as usize..])
    }

    /// Reads the page at `address` into the buffer `bytes`.
    fn read_page(&self, address: u64, mut bytes: Vec<u8>) -> Result<CachedPage> {
        let thread = nix::unistd::Pid::from_raw(self.thread as i32);
        let remote = [RemoteIoVec { base: address as usize, len: bytes.len() }];
        process_vm_readv(thread, &mut [IoSliceMut::new(&mut bytes)], &remote)
            .map_err(|errno| Errno::from_raw_os_error(errno as i32))?;
        Ok(CachedPage { address, bytes })
    }

    /// Reads `length` bytes of the caller's memory.
    pub fn bytes(&mut self, address: u64, length: usize) -> Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(length);
        while bytes.len() < length {
            let memory = self.memory_from(address.wrapping_add(bytes.len() as u64))?;
            bytes.extend(&memory[..memory.len().min(length - bytes.len())]);
        }
        Ok(bytes)
    }

    /// Reads a C string from the caller's memory, and cuts it at `limit` bytes.
    pub fn string(&mut self, address: u64, limit: usize) -> Result<OsString> {
        let mut bytes = Vec::new();
        while bytes.len() < limit {
            let memory = self.memory_from(address.wrapping_add(bytes.len() as u64))?;
            let end = memory.iter().position(|byte| *byte == 0);
            bytes.extend(&memory[..end.unwrap_or(memory.len())]);
            if end.is_some() {
                break;
            }
        }
        bytes.truncate(limit);
        Ok(OsString::from_vec(bytes))
    }

    /// Reads a path from the caller's memory.
    pub fn path(&mut self, address: u64) -> Result<PathBuf> {
        self.string(address, libc::PATH_MAX as usize).map(PathBuf::from)
    }

    /// Returns the path of `entry` in the caller's directory of `/proc`.
    pub fn proc_path(&self, entry: impl AsRef<Path>) -> PathBuf {
        Path::new(&format!("/proc/{}", self.thread)).join(entry)
    }

    /// Returns the link in `/proc` to the directory that a call's descriptor argument stands for.
    pub fn directory_link(&self, fd: i32) -> PathBuf {
        if fd == libc::AT_FDCWD { self.proc_path("cwd") } else { self.proc_path(format!("fd/{fd}")) }
    }

    /// Opens the directory that `path` starts from, in a call whose descriptor argument is `fd`.
    pub fn open_base_directory(&self, fd: i32, path: &Path) -> Result<OwnedFd> {
        let base = if path.is_absolute() { PathBuf::from("/") } else { self.directory_link(fd) };
        rustix::fs::open(base, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())
    }

    /// Returns the ids of the caller's process and of that process's parent.
    pub fn process_and_parent(&self) -> (u32, u32) {
        let mut status = [0; 512];
        let length =
            std::fs::File::open(self.proc_path("status")).and_then(|mut file| file.read(&mut status));
        let status = String::from_utf8_lossy(&status[..length.unwrap_or(0)]);
        let field = |name: &str| status.lines().find_map(|line| line.strip_prefix(name)?.trim().parse().ok());
        (field("Tgid:").unwrap_or(self.thread), field("PPid:").unwrap_or(0))
    }
}

/// Returns a copy of a descriptor that `process` has open (see pidfd_getfd(2)).
pub fn duplicate_descriptor(process: u32, fd: i32) -> Result<OwnedFd> {
    let pid = Pid::from_raw(process as i32).ok_or(Errno::SRCH)?;
    let pidfd = rustix::process::pidfd_open(pid, PidfdFlags::empty())?;
    rustix::process::pidfd_getfd(pidfd, fd, PidfdGetfdFlags::empty())
}
