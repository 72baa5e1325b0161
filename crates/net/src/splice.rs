//! Passes on a stream that nothing reads, with no copy through this process.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use rustix::pipe::{self, PipeFlags, SpliceFlags};
use tokio::io::Interest;
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, SemaphorePermit};

const CAPACITY: usize = 1 << 20;
/// The kernel shrinks all of a user's new pipes once theirs hold 64 MiB.
static PIPES: Semaphore = Semaphore::const_new(4);

pub(crate) struct Pipe {
    ends: (OwnedFd, OwnedFd),
    _permit: SemaphorePermit<'static>,
}

impl Pipe {
    pub fn new() -> Option<Self> {
        let (_permit, ends) =
            (PIPES.try_acquire().ok()?, pipe::pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK).ok()?);
        pipe::fcntl_setpipe_size(&ends.1, CAPACITY).ok().map(|_| Self { ends, _permit })
    }

    /// Returns at the end of the stream.
    pub async fn carry(self, from: &TcpStream, to: &TcpStream) -> io::Result<()> {
        fn splice(from: impl AsFd, to: impl AsFd, length: usize) -> io::Result<usize> {
            Ok(pipe::splice(from, None, to, None, length, SpliceFlags::NONBLOCK)?)
        }
        loop {
            let mut left = from.async_io(Interest::READABLE, || splice(from, &self.ends.1, CAPACITY)).await?;
            if left == 0 {
                return Ok(());
            }
            while left > 0 {
                left -= to.async_io(Interest::WRITABLE, || splice(&self.ends.0, to, left)).await?;
            }
        }
    }
}
