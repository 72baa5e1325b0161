//! An open file.

use std::fs::File;
use std::sync::Arc;

use gabion_base::Time;
use rustix::fs::{self, Timespec, Timestamps};
use rustix::io::{self, Errno, Result};

use super::About;

#[derive(Clone, Copy)]
pub enum Device {
    Null,
    Zero,
    Full,
    Random,
}

pub enum Handle {
    /// The flag says that it is the sandbox's own, and none of the host's or of a snapshot.
    Stored(File, bool),
    Made(Arc<[u8]>, About),
    Device(Device, About),
}

impl Handle {
    pub fn about(&self) -> Result<About> {
        match self {
            Self::Stored(file, _) => Ok(About::of(&fs::fstat(file)?)),
            Self::Made(_, about) | Self::Device(_, about) => Ok(*about),
        }
    }

    pub fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<usize> {
        match self {
            Self::Stored(file, _) => io::pread(file, buffer, offset),
            Self::Made(bytes, _) => {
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

    /// With no offset it appends.
    pub fn write_all(&self, mut bytes: &[u8], mut offset: Option<u64>) -> Result<()> {
        let file = match self {
            Self::Stored(file, _) => file,
            Self::Made(..) => return Err(Errno::BADF),
            Self::Device(Device::Full, _) => return Err(Errno::NOSPC),
            Self::Device(..) => return Ok(()),
        };
        while !bytes.is_empty() {
            let count = match offset {
                Some(offset) => io::pwrite(file, bytes, offset)?,
                None => io::pwritev2(file, &[std::io::IoSlice::new(bytes)], 0, io::ReadWriteFlags::APPEND)?,
            };
            (bytes, offset) = (&bytes[count..], offset.map(|offset| offset + count as u64));
        }
        Ok(())
    }

    /// A device has no end, so it gives `most` bytes. A file that has more is an error.
    pub fn read_all(&self, most: u64) -> Result<Vec<u8>> {
        let size = match self {
            Self::Device(Device::Null, _) => 0,
            Self::Device(..) => most,
            _ => Some(self.about()?.size).filter(|size| *size <= most).ok_or(Errno::NOMEM)?,
        };
        let (mut bytes, mut filled) = (vec![0; size as usize], 0);
        while filled < bytes.len() {
            match self.read_at(&mut bytes[filled..], filled as u64)? {
                0 => bytes.truncate(filled),
                count => filled += count,
            }
        }
        Ok(bytes)
    }

    fn own(&self) -> Result<&File> {
        if let Self::Stored(file, true) = self { Ok(file) } else { Err(Errno::BADF) }
    }

    pub fn set_size(&self, size: u64) -> Result<()> {
        fs::ftruncate(self.own()?, size)
    }

    pub fn set_modified(&self, time: Time) -> Result<()> {
        let time: Timespec = time.timespec();
        fs::futimens(self.own()?, &Timestamps { last_access: time, last_modification: time })
    }

    pub fn sync(&self) -> Result<()> {
        self.own().map_or(Ok(()), fs::fsync)
    }
}
