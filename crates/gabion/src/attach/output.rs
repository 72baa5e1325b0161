//! Writes the command's output without ever blocking, so that signals still reach it past a slow reader.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use gabion_base::channel::wait;
use gabion_engine::screen::ScreenFilter;
use rustix::event::PollFlags;
use rustix::fs::FileType;
use rustix::io::{Errno, Result};
use rustix::pipe::PIPE_BUF;

/// One destination of the command's output, with the bytes that still have to be written to it.
pub struct Output {
    destination: Box<dyn AsFd>,
    /// Whether a large write could block. A pipe that polls as writable promises no more room than [`PIPE_BUF`].
    may_block: bool,
    /// Only a terminal has a filter. A pipe or a file gets every byte.
    filter: Option<ScreenFilter>,
    pending: VecDeque<u8>,
    /// The error after which the destination takes no more.
    pub failure: Option<Errno>,
}

impl Output {
    pub fn new(destination: impl AsFd + 'static) -> Self {
        let is_file = rustix::fs::fstat(&destination)
            .is_ok_and(|stat| gabion_base::tree::kind(&stat) == FileType::RegularFile);
        let filter = if rustix::termios::isatty(&destination) { Some(ScreenFilter::default()) } else { None };
        Self {
            filter,
            destination: Box::new(destination),
            may_block: !is_file,
            pending: VecDeque::new(),
            failure: None,
        }
    }

    pub fn allow_copying(&mut self) {
        if let Some(filter) = &mut self.filter {
            filter.allow_copying();
        }
    }

    /// Queues `data`, and returns by how many bytes the filter has shortened it.
    pub fn push(&mut self, data: &[u8]) -> usize {
        let passed = match &mut self.filter {
            Some(filter) => &filter.filter(data),
            None => data,
        };
        if self.failure.is_none() {
            self.pending.extend(passed);
        }
        data.len().saturating_sub(passed.len())
    }

    /// Writes all that is left, and undoes what the command has left changed in a terminal.
    pub fn finish(&mut self) {
        if let Some(filter) = self.filter.take()
            && self.failure.is_none()
        {
            self.pending.extend(filter.resets());
        }
        self.write_all();
    }

    /// Returns what to poll for, if anything has to be written.
    pub fn interest(&self) -> Option<(BorrowedFd<'_>, PollFlags)> {
        if self.pending.is_empty() { None } else { Some((self.destination.as_fd(), PollFlags::OUT)) }
    }

    /// Whether there is something to write, and the destination has room for it now.
    fn can_write_now(&self) -> bool {
        wait([self.interest()], Some(Duration::ZERO)).is_ok_and(|[ready]| !ready.is_empty())
    }

    /// Writes for as long as there is room, and returns how much that was.
    pub fn write_some(&mut self) -> Result<usize> {
        let before = self.pending.len();
        while self.can_write_now() {
            let next = self.pending.as_slices().0;
            let next = if self.may_block { &next[..next.len().min(PIPE_BUF)] } else { next };
            match rustix::io::write(&self.destination, next) {
                Err(Errno::AGAIN | Errno::INTR) => break,
                Err(errno) => {
                    self.pending = VecDeque::new();
                    self.failure = Some(errno);
                    return Err(errno);
                }
                Ok(written) => {
                    self.pending.drain(..written);
                }
            }
        }
        Ok(before - self.pending.len())
    }

    /// Waits until all is written or the reader has gone, and returns how much was waiting.
    pub fn write_all(&mut self) -> usize {
        let before = self.pending.len();
        while !self.pending.is_empty() {
            if wait([self.interest()], None).is_err() {
                break;
            }
            if self.write_some().is_err() {
                break;
            }
        }
        self.pending.clear();
        before
    }
}
