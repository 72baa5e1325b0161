//! Framed messages over a Unix stream: a little-endian `u32` length, then a postcard body.
//! Descriptors ride with a frame, and the receiver takes them in order.

use std::collections::VecDeque;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

const HEADER: usize = 4;
/// The kernel's limit for one message.
const DESCRIPTORS_PER_FRAME: usize = 253;
const MAX_UNCLAIMED_DESCRIPTORS: usize = 1024;
const FIRST_READ: usize = 4096;
const LARGEST_READ: usize = 256 * 1024;

pub struct Channel {
    socket: UnixStream,
    max_frame: usize,
    incoming: Vec<u8>,
    /// `incoming[start..end]` has been read but not parsed.
    start: usize,
    end: usize,
    descriptors: VecDeque<OwnedFd>,
    outgoing: VecDeque<(Vec<u8>, Vec<OwnedFd>)>,
    /// How much of the first outgoing frame has been sent.
    sent: usize,
    queued: usize,
}

pub fn frame<T: Serialize>(message: &T) -> io::Result<Vec<u8>> {
    let mut frame = postcard::to_extend(message, vec![0; HEADER]).map_err(io::Error::other)?;
    let length = u32::try_from(frame.len() - HEADER).map_err(io::Error::other)?;
    frame[..HEADER].copy_from_slice(&length.to_le_bytes());
    Ok(frame)
}

/// The first message in `bytes`, if all of it is there, and the length of its frame.
pub fn unframe<T: DeserializeOwned>(bytes: &[u8], max_frame: usize) -> io::Result<Option<(T, usize)>> {
    let Some((header, rest)) = bytes.split_first_chunk::<HEADER>() else { return Ok(None) };
    let length = u32::from_le_bytes(*header) as usize;
    if length > max_frame {
        return Err(io::Error::other(format!("a frame of {length} bytes is over {max_frame}")));
    }
    let Some(body) = rest.get(..length) else { return Ok(None) };
    Ok(Some((postcard::from_bytes(body).map_err(io::Error::other)?, HEADER + length)))
}

impl Channel {
    /// `max_frame` bounds what the peer can make this end hold.
    pub fn new(socket: UnixStream, max_frame: usize) -> Self {
        Self {
            socket,
            max_frame,
            incoming: Vec::new(),
            start: 0,
            end: 0,
            descriptors: VecDeque::new(),
            outgoing: VecDeque::new(),
            sent: 0,
            queued: 0,
        }
    }

    /// Sends a message, waiting for room.
    pub fn send<T: Serialize>(&mut self, message: &T) -> io::Result<()> {
        self.send_with(message, Vec::new())
    }

    pub fn send_with<T: Serialize>(&mut self, message: &T, descriptors: Vec<OwnedFd>) -> io::Result<()> {
        self.queue(message, descriptors)?;
        self.write(SendFlags::empty())
    }

    pub fn post_with<T: Serialize>(&mut self, message: &T, descriptors: Vec<OwnedFd>) -> io::Result<()> {
        self.queue(message, descriptors).and_then(|()| self.flush())
    }

    /// Sends what fits now. [`Self::flush`] sends the rest.
    pub fn post<T: Serialize>(&mut self, message: &T) -> io::Result<()> {
        self.queue(message, Vec::new())?;
        self.flush()
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.write(SendFlags::DONTWAIT)
    }

    /// Sends the rest, for as long as the peer takes some of it every few seconds.
    pub fn drain(&mut self) -> io::Result<()> {
        self.socket.set_write_timeout(Some(Duration::from_secs(5)))?;
        self.write(SendFlags::empty())
    }

    /// Bytes posted that the peer has had no room for.
    pub fn backlog(&self) -> usize {
        self.queued
    }

    /// What to poll for.
    pub fn interest(&self) -> PollFlags {
        if self.outgoing.is_empty() { PollFlags::IN } else { PollFlags::IN | PollFlags::OUT }
    }

    /// Sends nothing yet.
    pub fn queue<T: Serialize>(&mut self, message: &T, descriptors: Vec<OwnedFd>) -> io::Result<()> {
        let frame = frame(message)?;
        self.queued += frame.len();
        self.outgoing.push_back((frame, descriptors));
        Ok(())
    }

    fn write(&mut self, flags: SendFlags) -> io::Result<()> {
        while let Some((frame, descriptors)) = self.outgoing.front_mut() {
            let borrowed: Vec<BorrowedFd<'_>> = descriptors.iter().map(AsFd::as_fd).collect();
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(DESCRIPTORS_PER_FRAME))];
            let mut control = SendAncillaryBuffer::new(&mut space);
            if !borrowed.is_empty() && !control.push(SendAncillaryMessage::ScmRights(&borrowed)) {
                return Err(io::Error::other("too many descriptors in one message"));
            }
            let rest = [IoSlice::new(&frame[self.sent..])];
            let count =
                match rustix::net::sendmsg(&self.socket, &rest, &mut control, flags | SendFlags::NOSIGNAL) {
                    Ok(count) => count,
                    Err(Errno::INTR) => continue,
                    Err(Errno::AGAIN) => return Ok(()),
                    Err(errno) => {
                        self.outgoing.clear();
                        (self.sent, self.queued) = (0, 0);
                        return Err(errno.into());
                    }
                };
            descriptors.clear();
            self.sent += count;
            self.queued -= count;
            if self.sent == frame.len() {
                self.outgoing.pop_front();
                self.sent = 0;
            }
        }
        Ok(())
    }

    /// Waits for the next message. `None` when the peer has gone.
    pub fn receive<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        loop {
            if let Some(message) = self.take()? {
                return Ok(Some(message));
            }
            if !self.read(RecvFlags::empty())? {
                return Ok(None);
            }
        }
    }

    /// Reads what has arrived, for [`Self::take`]. False when the peer has gone.
    pub fn fill(&mut self) -> io::Result<bool> {
        self.read(RecvFlags::DONTWAIT)
    }

    /// The same, with `WouldBlock` if nothing had.
    pub fn try_fill(&mut self) -> io::Result<bool> {
        let unparsed = self.end - self.start;
        match self.fill()? {
            true if self.end == unparsed => Err(io::ErrorKind::WouldBlock.into()),
            is_open => Ok(is_open),
        }
    }

    /// The next message, if all of it has been read.
    pub fn take<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        let taken = unframe(&self.incoming[self.start..self.end], self.max_frame)?;
        Ok(taken.map(|(message, length)| {
            self.start += length;
            message
        }))
    }

    /// The next descriptor that came with a message.
    pub fn descriptor(&mut self) -> io::Result<OwnedFd> {
        self.descriptors.pop_front().ok_or_else(|| io::Error::other("a message came without its descriptor"))
    }

    fn read(&mut self, flags: RecvFlags) -> io::Result<bool> {
        let was_full = self.end == self.incoming.len();
        self.incoming.copy_within(self.start..self.end, 0);
        (self.start, self.end) = (0, self.end - self.start);
        // The buffer grows only under load, so that an idle sandbox stays small.
        if self.end == self.incoming.len() || (was_full && self.incoming.len() < LARGEST_READ) {
            self.incoming.resize((self.incoming.len() * 2).max(FIRST_READ), 0);
        }
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(DESCRIPTORS_PER_FRAME))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let mut room = [IoSliceMut::new(&mut self.incoming[self.end..])];
        let count = match rustix::net::recvmsg(
            &self.socket,
            &mut room,
            &mut control,
            flags | RecvFlags::CMSG_CLOEXEC,
        ) {
            Ok(received) => received.bytes,
            Err(Errno::AGAIN | Errno::INTR) => return Ok(true),
            Err(Errno::CONNRESET) => return Ok(false),
            Err(errno) => return Err(errno.into()),
        };
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(descriptors) = message {
                self.descriptors.extend(descriptors);
            }
        }
        if self.descriptors.len() > MAX_UNCLAIMED_DESCRIPTORS {
            return Err(io::Error::other("too many descriptors were sent"));
        }
        self.end += count;
        Ok(count > 0)
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl AsRawFd for Channel {
    fn as_raw_fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }
}

pub type Source<'a> = Option<(BorrowedFd<'a>, PollFlags)>;

/// Waits until one of `sources` is ready, and returns what each is ready for. `None` entries are skipped.
pub fn wait<const N: usize>(
    sources: [Source<'_>; N],
    timeout: Option<Duration>,
) -> io::Result<[PollFlags; N]> {
    wait_for_any(&sources, timeout).map(|ready| std::array::from_fn(|index| ready[index]))
}

pub fn wait_for_any(sources: &[Source<'_>], timeout: Option<Duration>) -> io::Result<Vec<PollFlags>> {
    use rustix::event::{PollFd, Timespec, poll};
    let mut polled: Vec<PollFd<'_>> =
        sources.iter().flatten().map(|&(fd, flags)| PollFd::from_borrowed_fd(fd, flags)).collect();
    let timeout = timeout.and_then(|span| Timespec::try_from(span).ok());
    match poll(&mut polled, timeout.as_ref()) {
        Ok(_) | Err(Errno::INTR) => {}
        Err(errno) => return Err(errno.into()),
    }
    let mut results = polled.iter().map(PollFd::revents);
    Ok(sources
        .iter()
        .map(|source| source.and_then(|_| results.next()).unwrap_or(PollFlags::empty()))
        .collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pair(max_frame: usize) -> (Channel, Channel) {
        let (left, right) = UnixStream::pair().unwrap();
        (Channel::new(left, max_frame), Channel::new(right, max_frame))
    }

    #[test]
    fn a_frame_larger_than_the_socket_arrives_whole_and_in_order() {
        let (mut sender, mut receiver) = pair(8 << 20);
        let large = "x".repeat(3 << 20);
        sender.post(&large).unwrap();
        sender.post(&"after").unwrap();
        assert!(sender.backlog() > 0);
        let mut received = Vec::new();
        while received.len() < 2 {
            sender.flush().unwrap();
            assert!(receiver.fill().unwrap());
            received.extend(std::iter::from_fn(|| receiver.take::<String>().unwrap()));
        }
        assert_eq!(received, [large, "after".to_owned()]);
    }

    #[test]
    fn an_oversized_frame_is_refused_from_its_header() {
        let (mut sender, mut receiver) = pair(16);
        sender.send(&"x".repeat(17)).unwrap();
        assert!(receiver.receive::<String>().is_err());
    }
}
