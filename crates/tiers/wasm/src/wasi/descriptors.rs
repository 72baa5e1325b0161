//! WASI's calls on a module's open descriptors.

use std::ffi::OsString;

use gabion_light::files::{FileInfo, FinalLink, Handle};
use rustix::io::Errno;

use super::numbers::{self, ALL_RIGHTS, APPEND, READ_RIGHT, WRITE_RIGHT, encode_fields};
use super::{CallResult, Descriptor, Instance, MAX_DESCRIPTORS, WasiCall};
use crate::command;

/// The limit on the number of buffers that one read or write uses.
const MAX_BUFFERS: u32 = 1024;
/// The limit on the bytes that one call moves, so that the end of its process is noticed soon.
const MAX_TRANSFER_SIZE: usize = 4 << 20;

pub(super) type Listing = Vec<(OsString, FileInfo)>;

impl Instance {
    /// Looks a descriptor up. The preopened directories are added when they are first needed.
    pub(super) fn descriptor(&mut self, fd: u32) -> Result<&mut Descriptor, Errno> {
        if fd > 2 && !self.has_preopens {
            self.has_preopens = true;
            for (name, path) in command::preopens(self.process.files(), &self.directory) {
                self.descriptors.push(Some(Descriptor::Directory {
                    path,
                    preopened_as: Some(name),
                    listing: None,
                }));
            }
        }
        self.descriptors.get_mut(fd as usize).and_then(Option::as_mut).ok_or(Errno::BADF)
    }

    /// Gives `descriptor` the lowest free number, and returns that.
    pub(super) fn add_descriptor(&mut self, descriptor: Descriptor) -> Result<usize, Errno> {
        let free = self.descriptors.iter().position(Option::is_none).unwrap_or(self.descriptors.len());
        if free >= MAX_DESCRIPTORS {
            return Err(Errno::MFILE);
        }
        self.descriptors.resize_with(self.descriptors.len().max(free + 1), || None);
        self.descriptors[free] = Some(descriptor);
        Ok(free)
    }

    /// Returns an open file's handle and position.
    fn file(&mut self, fd: u32) -> Result<(&Handle, &mut u64), Errno> {
        match self.descriptor(fd)? {
            Descriptor::File { handle, position, .. } => Ok((handle, position)),
            Descriptor::Directory { .. } => Err(Errno::BADF),
            _ => Err(Errno::SPIPE),
        }
    }

    /// Describes a descriptor's file, or returns `None` for a stream.
    fn stat(&mut self, fd: u32) -> Result<Option<FileInfo>, Errno> {
        let process = self.process.clone();
        match self.descriptor(fd)? {
            Descriptor::File { handle, .. } => handle.stat().map(Some),
            Descriptor::Directory { path, .. } => process.files().stat(path, FinalLink::Follow).map(Some),
            _ => Ok(None),
        }
    }
}

impl WasiCall<'_> {
    /// Returns the ranges of memory that a list of `iovec`s names. They are checked, and cut to what one call moves.
    fn buffers(&self, at: u32, count: u32) -> Result<Vec<std::ops::Range<usize>>, Errno> {
        let mut buffers = Vec::new();
        let mut remaining = MAX_TRANSFER_SIZE;
        for iovec in self.bytes(at, count.min(MAX_BUFFERS) * 8)?.as_chunks::<8>().0 {
            let start_and_length = u64::from_le_bytes(*iovec);
            let start = start_and_length as u32;
            let length = self.bytes(start, (start_and_length >> 32) as u32)?.len().min(remaining);
            remaining -= length;
            buffers.push(start as usize..start as usize + length);
        }
        Ok(buffers)
    }

    /// Reads at `offset`, or at the descriptor's position if there is none.
    fn read(&mut self, fd: u32, iovecs: u32, count: u32, offset: Option<u64>, out: u32) -> CallResult {
        let buffers = self.buffers(iovecs, count)?;
        let process = self.instance.process.clone();
        let mut total = 0;
        let wanted = buffers.iter().map(ExactSizeIterator::len).sum();
        match self.instance.descriptor(fd)? {
            Descriptor::File { handle, position, rights, .. } if *rights & READ_RIGHT != 0 => {
                for buffer in buffers {
                    let length = buffer.len();
                    let start = offset.unwrap_or(*position).saturating_add(total as u64);
                    let count = handle.read_at(&mut self.memory[buffer], start)?;
                    total += count;
                    if count < length {
                        break;
                    }
                }
                if offset.is_none() {
                    *position += total as u64;
                }
            }
            Descriptor::Input if offset.is_some() => return Err(Errno::SPIPE.into()),
            Descriptor::Input if wanted > 0 => {
                let bytes = self.wait(process.read(wanted))?;
                for buffer in buffers {
                    let count = buffer.len().min(bytes.len() - total);
                    self.memory[buffer][..count].copy_from_slice(&bytes[total..][..count]);
                    total += count;
                }
            }
            Descriptor::Input => {}
            Descriptor::Directory { .. } => return Err(Errno::ISDIR.into()),
            _ => return Err(Errno::BADF.into()),
        }
        self.put_size(out, total)
    }

    /// Writes at `offset`, or at the descriptor's position if there is none.
    fn write(&mut self, fd: u32, iovecs: u32, count: u32, offset: Option<u64>, out: u32) -> CallResult {
        let bytes = self
            .buffers(iovecs, count)?
            .into_iter()
            .map(|buffer| &self.memory[buffer])
            .collect::<Vec<_>>()
            .concat();
        let process = self.instance.process.clone();
        match self.instance.descriptor(fd)? {
            Descriptor::File { handle, position, appends, rights } if *rights & WRITE_RIGHT != 0 => {
                let start = if *appends { offset } else { offset.or(Some(*position)) };
                process.end_if_too_large(handle.write_all(&bytes, start))?;
                if offset.is_none() {
                    *position = if *appends {
                        handle.stat()?.size
                    } else {
                        position.saturating_add(bytes.len() as u64)
                    };
                }
            }
            Descriptor::Output(_) if offset.is_some() => return Err(Errno::SPIPE.into()),
            &mut Descriptor::Output(stream) => self.wait(process.write(stream, &bytes))?,
            _ => return Err(Errno::BADF.into()),
        }
        self.put_size(out, bytes.len())
    }

    pub(super) fn fd_read(&mut self, fd: u32, iovecs: u32, count: u32, out: u32) -> CallResult {
        self.read(fd, iovecs, count, None, out)
    }

    pub(super) fn fd_pread(&mut self, fd: u32, iovecs: u32, count: u32, offset: u64, out: u32) -> CallResult {
        self.read(fd, iovecs, count, Some(offset), out)
    }

    pub(super) fn fd_write(&mut self, fd: u32, iovecs: u32, count: u32, out: u32) -> CallResult {
        self.write(fd, iovecs, count, None, out)
    }

    pub(super) fn fd_pwrite(
        &mut self,
        fd: u32,
        iovecs: u32,
        count: u32,
        offset: u64,
        out: u32,
    ) -> CallResult {
        self.write(fd, iovecs, count, Some(offset), out)
    }

    pub(super) fn fd_seek(&mut self, fd: u32, offset: i64, whence: u32, out: u32) -> CallResult {
        let (handle, position) = self.instance.file(fd)?;
        let start = match whence {
            0 => 0,
            1 => *position,
            2 => handle.stat()?.size,
            _ => return Err(Errno::INVAL.into()),
        };
        let target =
            start.checked_add_signed(offset).filter(|to| i64::try_from(*to).is_ok()).ok_or(Errno::INVAL)?;
        *position = target;
        Ok(self.put(out, &target.to_le_bytes())?)
    }

    pub(super) fn fd_tell(&mut self, fd: u32, out: u32) -> CallResult {
        self.fd_seek(fd, 0, 1, out)
    }

    pub(super) fn fd_close(&mut self, fd: u32) -> CallResult {
        self.instance.descriptor(fd)?;
        self.instance.descriptors[fd as usize] = None;
        Ok(())
    }

    pub(super) fn fd_renumber(&mut self, from: u32, to: u32) -> CallResult {
        self.instance.descriptor(to)?;
        self.instance.descriptor(from)?;
        self.instance.descriptors[to as usize] = self.instance.descriptors[from as usize].take();
        Ok(())
    }

    pub(super) fn fd_sync(&mut self, fd: u32) -> CallResult {
        if let Descriptor::File { handle, .. } = self.instance.descriptor(fd)? {
            Ok(handle.sync()?)
        } else {
            Ok(())
        }
    }

    pub(super) fn fd_datasync(&mut self, fd: u32) -> CallResult {
        self.fd_sync(fd)
    }

    pub(super) fn fd_fdstat_get(&mut self, fd: u32, out: u32) -> CallResult {
        let (kind, appends, rights) = match self.instance.descriptor(fd)? {
            Descriptor::Input => (0, false, READ_RIGHT),
            Descriptor::Output(_) => (0, false, WRITE_RIGHT),
            Descriptor::Directory { .. } => {
                (numbers::filetype(rustix::fs::FileType::Directory), false, ALL_RIGHTS)
            }
            Descriptor::File { handle, appends, rights, .. } => {
                (numbers::filetype(handle.stat()?.kind), *appends, *rights)
            }
        };
        Ok(self.put(out, &encode_fields([kind | u64::from(appends) << 16, rights, ALL_RIGHTS]))?)
    }

    pub(super) fn fd_fdstat_set_flags(&mut self, fd: u32, flags: u32) -> CallResult {
        if let Descriptor::File { appends, .. } = self.instance.descriptor(fd)? {
            *appends = flags & APPEND != 0;
        }
        Ok(())
    }

    pub(super) fn fd_filestat_get(&mut self, fd: u32, out: u32) -> CallResult {
        let stat = self.instance.stat(fd)?.as_ref().map_or_else(|| encode_fields([0; 8]), numbers::filestat);
        Ok(self.put(out, &stat)?)
    }

    pub(super) fn fd_filestat_set_size(&mut self, fd: u32, size: u64) -> CallResult {
        let resized = self.instance.file(fd)?.0.set_size(size);
        Ok(self.instance.process.end_if_too_large(resized)?)
    }

    pub(super) fn fd_filestat_set_times(
        &mut self,
        fd: u32,
        _accessed: u64,
        modified: u64,
        which: u32,
    ) -> CallResult {
        let process = self.instance.process.clone();
        let descriptor = self.instance.descriptor(fd)?;
        let Some(time) = numbers::new_time(modified, which) else { return Ok(()) };
        match descriptor {
            Descriptor::File { handle, .. } => handle.set_modified(time)?,
            Descriptor::Directory { path, .. } => {
                process.files().set_modified(path, FinalLink::Follow, time)?
            }
            Descriptor::Input | Descriptor::Output(_) => {}
        }
        Ok(())
    }

    fn preopened_name(&mut self, fd: u32) -> Result<Vec<u8>, Errno> {
        match self.instance.descriptor(fd)? {
            Descriptor::Directory { preopened_as: Some(name), .. } => Ok(name.as_encoded_bytes().to_vec()),
            _ => Err(Errno::BADF),
        }
    }

    pub(super) fn fd_prestat_get(&mut self, fd: u32, out: u32) -> CallResult {
        let length = self.preopened_name(fd)?.len() as u64;
        Ok(self.put(out, &encode_fields([length << 32]))?)
    }

    pub(super) fn fd_prestat_dir_name(&mut self, fd: u32, at: u32, length: u32) -> CallResult {
        let name = self.preopened_name(fd)?;
        if name.len() > length as usize {
            return Err(Errno::NAMETOOLONG.into());
        }
        Ok(self.put(at, &name)?)
    }

    /// The directory is listed once, when the module starts to read it, so that removing entries meanwhile
    /// skips none.
    pub(super) fn fd_readdir(&mut self, fd: u32, at: u32, length: u32, cookie: u64, out: u32) -> CallResult {
        let process = self.instance.process.clone();
        let Descriptor::Directory { path, listing, .. } = self.instance.descriptor(fd)? else {
            return Err(Errno::NOTDIR.into());
        };
        if cookie == 0 || listing.is_none() {
            let directory = process.files().stat(path, FinalLink::Follow)?;
            *listing = Some(
                [vec![(".".into(), directory), ("..".into(), directory)], process.files().list(path)?]
                    .concat(),
            );
        }
        let mut bytes = Vec::new();
        for (next, (name, info)) in (1..).zip(listing.iter().flatten()).skip(cookie as usize) {
            if bytes.len() >= length as usize {
                break;
            }
            bytes.extend(encode_fields([
                next,
                info.identity.1,
                name.len() as u64 | numbers::filetype(info.kind) << 32,
            ]));
            bytes.extend(name.as_encoded_bytes());
        }
        bytes.truncate(length as usize);
        self.put(at, &bytes)?;
        self.put_size(out, bytes.len())
    }
}
