//! Handles the requests that open files and directories, and those on open ones.

use std::fs::File;
use std::os::unix::ffi::OsStringExt;

use gabion_base::tree;
use rustix::buffer::spare_capacity;
use rustix::fs::{self, FallocateFlags, FileType, Mode, OFlags, SeekFrom};
use rustix::io::{Errno, Result};

use super::abi::{Reply, Request, op};
use super::{FileServer, Handle, MAX_WRITE_SIZE};

const MAX_HANDLES: usize = 1 << 16;
const MAX_LISTED_ENTRIES: usize = 4 << 20;
/// The flags of `open` that are passed to the host. `O_APPEND` is not, since the guest gives each write its offset.
const KEPT_FLAGS: OFlags = OFlags::ACCMODE.union(OFlags::TRUNC).union(OFlags::EXCL);

/// Returns how many bytes of disk a `FALLOCATE` request may take.
pub(super) fn allocation_size(mut request: Request<'_>) -> Result<u64> {
    let [_handle, _offset, length] = request.u64s()?;
    let [mode] = request.u32s()?;
    let frees = FallocateFlags::from_bits_retain(mode).contains(FallocateFlags::PUNCH_HOLE);
    Ok(if frees { 0 } else { length })
}

fn require_regular(file: std::os::fd::OwnedFd) -> Result<File> {
    if tree::kind(&fs::fstat(&file)?) == FileType::RegularFile { Ok(file.into()) } else { Err(Errno::INVAL) }
}

impl FileServer {
    pub(super) fn file(&self, handle: u64) -> Result<&File> {
        self.handles.get(&handle).and_then(|handle| handle.file.as_ref()).ok_or(Errno::STALE)
    }

    pub(super) fn check_size(&self, offset: u64, length: u64) -> Result<()> {
        if offset.saturating_add(length) > self.max_file_size {
            return Err(Errno::FBIG);
        }
        Ok(())
    }

    /// Opens a node if it is a regular file. The guest's kernel handles pipes, sockets and devices, so the host's are
    /// never opened.
    pub(super) fn open_regular(&self, node: u64, flags: OFlags) -> Result<File> {
        if self.nodes.kind(node)? != libc::S_IFREG {
            return Err(Errno::OPNOTSUPP);
        }
        match self.nodes.locate(node) {
            Ok(location) => require_regular(location.open(flags | OFlags::NONBLOCK, 0)?),
            Err(_) => {
                let file = self.open_file_of(node)?.try_clone().map_err(|_| Errno::MFILE)?;
                if flags.contains(OFlags::TRUNC) {
                    fs::ftruncate(&file, 0)?;
                }
                Ok(file)
            }
        }
    }

    /// Records an open file, or a directory if `file` is `None`, and appends a `struct fuse_open_out` to `reply`.
    fn add_handle(&mut self, node: u64, flags: OFlags, file: Option<File>, reply: Reply) -> Result<Reply> {
        const FOPEN_KEEP_CACHE: u32 = 1 << 1;
        const FOPEN_CACHE_DIR: u32 = 1 << 3;
        if self.handles.len() >= MAX_HANDLES {
            return Err(Errno::NFILE);
        }
        let caching = match &file {
            _ if self.nodes.is_shared(node) => 0,
            Some(_) => FOPEN_KEEP_CACHE,
            None => FOPEN_KEEP_CACHE | FOPEN_CACHE_DIR,
        };
        self.last_handle += 1;
        self.handles.insert(
            self.last_handle,
            Handle { node, flags: (flags & OFlags::ACCMODE).bits(), file, listing: Vec::new() },
        );
        Ok(reply.u64s(&[self.last_handle]).u32s(&[caching, 0]))
    }

    pub(super) fn open(&mut self, request: &mut Request<'_>) -> Result<Reply> {
        let flags = OFlags::from_bits_retain(request.u32s::<1>()?[0]) & (KEPT_FLAGS - OFlags::EXCL);
        // This refuses an unknown node.
        self.nodes.kind(request.node)?;
        let file = if request.op == op::OPEN { Some(self.open_regular(request.node, flags)?) } else { None };
        self.add_handle(request.node, flags, file, Reply::default())
    }

    pub(super) fn create(&mut self, request: &mut Request<'_>) -> Result<Reply> {
        let [flags, mode, _, _] = request.u32s()?;
        let name = request.name()?;
        let location = self.nodes.locate_child(request.node, name)?;
        let flags = OFlags::from_bits_retain(flags) & KEPT_FLAGS;
        let file = match location.open(flags | OFlags::CREATE | OFlags::EXCL, mode & 0o7777) {
            Ok(file) => {
                self.give_to_caller(request, &location, mode);
                file
            }
            // The host has made the file since the guest looked it up.
            Err(Errno::EXIST) if !flags.contains(OFlags::EXCL) => {
                location.open(flags | OFlags::NONBLOCK, 0)?
            }
            Err(errno) => return Err(errno),
        };
        let file = require_regular(file)?;
        let (node, reply) = self.look_up_entry(request.node, name)?;
        self.add_handle(node, flags, Some(file), reply)
    }

    pub(super) fn release(&mut self, request: &mut Request<'_>) -> Result<()> {
        let handle = self.handles.remove(&request.u64()?).ok_or(Errno::BADF)?;
        self.listed_entries -= handle.listing.len();
        Ok(())
    }

    pub(super) fn read(&self, request: &mut Request<'_>) -> Result<Reply> {
        let [handle, offset] = request.u64s()?;
        let [size] = request.u32s()?;
        let size = size.min(MAX_WRITE_SIZE) as usize;
        // rustix needs the buffer to have some spare capacity.
        let mut bytes = Vec::with_capacity(size.max(1));
        rustix::io::pread(self.file(handle)?, spare_capacity(&mut bytes), offset)?;
        bytes.truncate(size);
        Ok(Reply(bytes))
    }

    pub(super) fn write(&self, request: &mut Request<'_>) -> Result<Reply> {
        const WRITE_KILL_SUIDGID: u32 = 1 << 2;
        let [handle, offset] = request.u64s()?;
        let [_size, flags, ..] = request.u32s::<6>()?;
        let file = self.file(handle)?;
        self.check_size(offset, request.rest.len() as u64)?;
        if flags & WRITE_KILL_SUIDGID != 0 && self.users != gabion_jail::Users::One {
            let mode = fs::fstat(file)?.st_mode;
            let set_id = libc::S_ISUID | if mode & libc::S_IXGRP == 0 { 0 } else { libc::S_ISGID };
            if mode & set_id != 0 {
                fs::fchmod(file, Mode::from_raw_mode(mode & !set_id))?;
            }
        }
        let count = rustix::io::pwrite(file, request.rest, offset)?;
        Ok(Reply::default().u32s(&[count as u32, 0]))
    }

    pub(super) fn sync(&self, request: &mut Request<'_>) -> Result<()> {
        if request.op == op::FSYNC {
            fs::fsync(self.file(request.u64()?)?)
        } else {
            fs::fsync(self.nodes.locate(request.node)?.open(OFlags::DIRECTORY, 0)?)
        }
    }

    pub(super) fn allocate(&self, request: &mut Request<'_>) -> Result<()> {
        let [handle, offset, length] = request.u64s()?;
        let [mode] = request.u32s()?;
        let mode = FallocateFlags::from_bits_retain(mode);
        let supported = FallocateFlags::KEEP_SIZE | FallocateFlags::PUNCH_HOLE | FallocateFlags::ZERO_RANGE;
        if !supported.contains(mode) {
            return Err(Errno::OPNOTSUPP);
        }
        if !mode.contains(FallocateFlags::KEEP_SIZE) {
            self.check_size(offset, length)?;
        }
        fs::fallocate(self.file(handle)?, mode, offset, length)
    }

    pub(super) fn seek(&self, request: &mut Request<'_>) -> Result<Reply> {
        let [handle, offset] = request.u64s()?;
        let [whence] = request.u32s()?;
        let from =
            if whence as i32 == libc::SEEK_HOLE { SeekFrom::Hole(offset) } else { SeekFrom::Data(offset) };
        fs::seek(self.file(handle)?, from).map(|at| Reply::default().u64s(&[at]))
    }

    /// Replies with as many `struct fuse_dirent` as fit. The offset is an index into the listing that the handle keeps.
    pub(super) fn read_directory(&mut self, request: &mut Request<'_>) -> Result<Reply> {
        const ENTRY_HEADER_SIZE: usize = 24;
        /// Programs skip an entry whose inode is 0. Any other number will do, since they ask `stat` for the real one.
        const PLACEHOLDER_INODE: u64 = u32::MAX as u64;
        let [handle, offset] = request.u64s()?;
        let [size] = request.u32s()?;
        let handle = self.handles.get_mut(&handle).ok_or(Errno::BADF)?;
        if offset == 0 || handle.listing.is_empty() {
            let mut entries = tree::entries(self.nodes.locate(handle.node)?.open(OFlags::DIRECTORY, 0)?)?;
            entries.splice(..0, [".", ".."].map(|name| (name.into(), FileType::Directory)));
            let listed = self.listed_entries - handle.listing.len() + entries.len();
            if listed > MAX_LISTED_ENTRIES {
                return Err(Errno::NOMEM);
            }
            self.listed_entries = listed;
            handle.listing = entries
                .into_iter()
                .map(|(name, kind)| (name.into_vec().into(), (kind.as_raw_mode() & libc::S_IFMT) >> 12))
                .collect();
        }
        let mut reply = Reply::default();
        for (index, (name, kind)) in handle.listing.iter().enumerate().skip(offset as usize) {
            let end = reply.0.len() + ENTRY_HEADER_SIZE + name.len().next_multiple_of(8);
            if end > size.min(MAX_WRITE_SIZE) as usize {
                break;
            }
            reply = reply.u64s(&[PLACEHOLDER_INODE, index as u64 + 1]).u32s(&[name.len() as u32, *kind]);
            reply.0.extend(name.iter());
            reply.0.resize(end, 0);
        }
        Ok(reply)
    }
}
