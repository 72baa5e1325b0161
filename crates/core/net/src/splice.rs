//! Passes on a stream that nothing has to inspect, with no copy through this process.
//!
//! `splice(2)` needs a pipe at one end, so the data goes from one socket into a pipe, and from there to the other.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use rustix::pipe::{self, PipeFlags, SpliceFlags};
use tokio::io::Interest;
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, SemaphorePermit};

const PIPE_CAPACITY: usize = 1 << 20;
/// Only a few pipes exist at once, because the kernel shrinks all of a user's new pipes once their pipes can hold
/// 64 MiB in all. See `pipe-user-pages-soft` in `pipe(7)`.
static PIPE_PERMITS: Semaphore = Semaphore::const_new(4);

pub(crate) struct Pipe {
    reader: OwnedFd,
    writer: OwnedFd,
    _permit: SemaphorePermit<'static>,
}

impl Pipe {
    /// Returns `None` if no large pipe can be had now, so the caller has to go on copying.
    pub fn try_new() -> Option<Self> {
        let permit = PIPE_PERMITS.try_acquire().ok()?;
        let (reader, writer) = pipe::pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK).ok()?;
        pipe::fcntl_setpipe_size(&writer, PIPE_CAPACITY).ok()?;
        Some(Self { reader, writer, _permit: permit })
    }

    /// Moves everything from one socket to the other, and returns at the end of the stream.
    pub async fn splice_to_end(self, from: &TcpStream, to: &TcpStream) -> io::Result<()> {
        loop {
            let mut in_pipe =
                from.async_io(Interest::READABLE, || splice(from, &self.writer, PIPE_CAPACITY)).await?;
            if in_pipe == 0 {
                return Ok(());
            }
            while in_pipe > 0 {
                in_pipe -= to.async_io(Interest::WRITABLE, || splice(&self.reader, to, in_pipe)).await?;
            }
        }
    }
}

fn splice(from: impl AsFd, to: impl AsFd, length: usize) -> io::Result<usize> {
    Ok(pipe::splice(from, None, to, None, length, SpliceFlags::NONBLOCK)?)
}
