//! Reads and writes an open file of the sandbox's.

use std::fs::File;
use std::sync::Arc;

use gabion_base::Time;
use rustix::fs::{self, Timespec, Timestamps};
use rustix::io::{self, Errno, Result};

use super::FileInfo;

/// A device that is simulated here.
#[derive(Clone, Copy)]
pub enum Device {
    Null,
    Zero,
    Full,
    Random,
}

/// An open file. It has no position, so each read and write says where it goes.
pub enum Handle {
    /// A file on disk. The flag says that it is in the upper layer, which alone may be changed.
    OnDisk(File, bool),
    /// A read-only file in memory.
    InMemory(Arc<[u8]>, FileInfo),
    Device(Device, FileInfo),
}

impl Handle {
    pub fn stat(&self) -> Result<FileInfo> {
        match self {
            Self::OnDisk(file, _) => Ok(FileInfo::from_stat(&fs::fstat(file)?)),
            Self::InMemory(_, info) | Self::Device(_, info) => Ok(*info),
        }
    }

    pub fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<usize> {
        match self {
            Self::OnDisk(file, _) => io::pread(file, buffer, offset),
            Self::InMemory(bytes, _) => {
                let rest = bytes.get(offset as usize..).unwrap_or_default();
                let count = rest.len().min(buffer.len());
                buffer[..count].copy_from_slice(&rest[..count]);
                Ok(count)
            }
            Self::Device(Device::Null, _) => Ok(0),
            Self::Device(Device::Zero | Device::Full, _) => {
                buffer.fill(0);
                Ok(buffer.len())
            }
            Self::Device(Device::Random, _) => {
                rustix::rand::getrandom(buffer, rustix::rand::GetRandomFlags::empty())
            }
        }
    }

    /// Writes `bytes` at `offset`, or appends them if there is none.
    pub fn write_all(&self, mut bytes: &[u8], mut offset: Option<u64>) -> Result<()> {
        let file = match self {
            Self::OnDisk(file, _) => file,
            Self::InMemory(..) => return Err(Errno::BADF),
            Self::Device(Device::Full, _) => return Err(Errno::NOSPC),
            Self::Device(..) => return Ok(()),
        };
        while !bytes.is_empty() {
            let count = match offset {
                Some(offset) => io::pwrite(file, bytes, offset)?,
                None => io::pwritev2(file, &[std::io::IoSlice::new(bytes)], 0, io::ReadWriteFlags::APPEND)?,
            };
            bytes = &bytes[count..];
            offset = offset.map(|offset| offset + count as u64);
        }
        Ok(())
    }

    /// Returns the whole content. A file of more than `max_size` bytes is an error, and an endless device
    /// gives exactly that many.
    pub fn read_all(&self, max_size: u64) -> Result<Vec<u8>> {
        let size = match self {
            Self::Device(Device::Null, _) => 0,
            Self::Device(..) => max_size,
            _ => self.stat()?.size,
        };
        if size > max_size {
            return Err(Errno::NOMEM);
        }
        let mut bytes = vec![0; size as usize];
        let mut filled = 0;
        while filled < bytes.len() {
            match self.read_at(&mut bytes[filled..], filled as u64)? {
                0 => bytes.truncate(filled),
                count => filled += count,
            }
        }
        Ok(bytes)
    }

    /// Returns the file if it is in the upper layer, where alone it may be changed.
    fn upper_file(&self) -> Result<&File> {
        if let Self::OnDisk(file, true) = self { Ok(file) } else { Err(Errno::BADF) }
    }

    pub fn set_size(&self, size: u64) -> Result<()> {
        fs::ftruncate(self.upper_file()?, size)
    }

    pub fn set_modified(&self, time: Time) -> Result<()> {
        let time: Timespec = time.timespec();
        fs::futimens(self.upper_file()?, &Timestamps { last_access: time, last_modification: time })
    }

    pub fn sync(&self) -> Result<()> {
        match self.upper_file() {
            Ok(file) => fs::fsync(file),
            Err(_) => Ok(()),
        }
    }
}
