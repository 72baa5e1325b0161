//! Framed messages over a Unix stream socket. A frame is a little-endian `u32` length, then a postcard body.
//!
//! File descriptors can be sent along with a frame. The receiver takes them in the order in which they were
//! sent.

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

const HEADER_SIZE: usize = 4;
/// The kernel's limit for one message, which unix(7) calls `SCM_MAX_FD`.
const MAX_DESCRIPTORS_PER_FRAME: usize = 253;
/// How many received descriptors may wait to be taken, so that a peer cannot fill this process's table.
const MAX_UNCLAIMED_DESCRIPTORS: usize = 1024;
const INITIAL_BUFFER_SIZE: usize = 4096;
/// The receive buffer grows beyond this size only to hold a larger frame.
const MAX_READ_AHEAD: usize = 256 * 1024;
/// How long [`Channel::drain`] waits for a peer that reads nothing.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

/// One end of a connection. `send` and `receive` block. An event loop uses `post`, `flush`, `fill` and `take`
/// instead, which do not.
pub struct Channel {
    socket: UnixStream,
    max_frame: usize,
    incoming: Vec<u8>,
    /// The bytes of `incoming[start..end]` have been read but not parsed.
    start: usize,
    end: usize,
    /// The descriptors that have been received and not yet taken.
    descriptors: VecDeque<OwnedFd>,
    outgoing: VecDeque<OutgoingFrame>,
    /// How many bytes of the first outgoing frame have been sent.
    sent: usize,
    /// How many bytes of all the outgoing frames are still to be sent.
    queued: usize,
}

struct OutgoingFrame {
    bytes: Vec<u8>,
    descriptors: Vec<OwnedFd>,
}

/// Encodes a message as a frame.
pub fn frame<T: Serialize>(message: &T) -> io::Result<Vec<u8>> {
    let mut frame = postcard::to_extend(message, vec![0; HEADER_SIZE]).map_err(io::Error::other)?;
    let length = u32::try_from(frame.len() - HEADER_SIZE).map_err(io::Error::other)?;
    frame[..HEADER_SIZE].copy_from_slice(&length.to_le_bytes());
    Ok(frame)
}

/// Decodes the first message in `bytes`, and returns it with the length of its frame. Returns `None` if the
/// frame is not complete yet.
pub fn unframe<T: DeserializeOwned>(bytes: &[u8], max_frame: usize) -> io::Result<Option<(T, usize)>> {
    let Some((header, rest)) = bytes.split_first_chunk::<HEADER_SIZE>() else { return Ok(None) };
    let length = u32::from_le_bytes(*header) as usize;
    if length > max_frame {
        return Err(io::Error::other(format!("a frame of {length} bytes is over {max_frame}")));
    }
    let Some(body) = rest.get(..length) else { return Ok(None) };
    Ok(Some((postcard::from_bytes(body).map_err(io::Error::other)?, HEADER_SIZE + length)))
}

impl Channel {
    /// Wraps a socket. A frame longer than `max_frame` is refused, which bounds the memory that the peer can
    /// make this end use.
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

    /// Sends a message, and blocks until the socket has taken all of it.
    pub fn send<T: Serialize>(&mut self, message: &T) -> io::Result<()> {
        self.send_with(message, Vec::new())
    }

    /// Like [`Self::send`], and passes `descriptors` with the message.
    pub fn send_with<T: Serialize>(&mut self, message: &T, descriptors: Vec<OwnedFd>) -> io::Result<()> {
        self.queue(message, descriptors)?;
        self.write(SendFlags::empty())
    }

    /// Like [`Self::post`], and passes `descriptors` with the message.
    pub fn post_with<T: Serialize>(&mut self, message: &T, descriptors: Vec<OwnedFd>) -> io::Result<()> {
        self.queue(message, descriptors)?;
        self.flush()
    }

    /// Queues a message, and sends as much as the socket takes without blocking. [`Self::flush`] sends the
    /// rest.
    pub fn post<T: Serialize>(&mut self, message: &T) -> io::Result<()> {
        self.post_with(message, Vec::new())
    }

    /// Sends as much of the queue as the socket takes without blocking.
    pub fn flush(&mut self) -> io::Result<()> {
        self.write(SendFlags::DONTWAIT)
    }

    /// Sends the rest of the queue, and gives up if the peer reads nothing for a few seconds.
    pub fn drain(&mut self) -> io::Result<()> {
        self.socket.set_write_timeout(Some(DRAIN_TIMEOUT))?;
        self.write(SendFlags::empty())
    }

    /// Returns how many queued bytes the peer has had no room for.
    pub fn backlog(&self) -> usize {
        self.queued
    }

    /// Returns the events that the socket should be polled for.
    pub fn interest(&self) -> PollFlags {
        if self.outgoing.is_empty() { PollFlags::IN } else { PollFlags::IN | PollFlags::OUT }
    }

    /// Adds a message to the queue, and sends nothing yet.
    pub fn queue<T: Serialize>(&mut self, message: &T, descriptors: Vec<OwnedFd>) -> io::Result<()> {
        let frame = frame(message)?;
        self.queued += frame.len();
        self.outgoing.push_back(OutgoingFrame { bytes: frame, descriptors });
        Ok(())
    }

    fn write(&mut self, flags: SendFlags) -> io::Result<()> {
        while let Some(OutgoingFrame { bytes: frame, descriptors }) = self.outgoing.front_mut() {
            let borrowed: Vec<BorrowedFd<'_>> = descriptors.iter().map(AsFd::as_fd).collect();
            let mut space =
                [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS_PER_FRAME))];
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
                        self.sent = 0;
                        self.queued = 0;
                        return Err(errno.into());
                    }
                };
            // The descriptors went with the first bytes, and must not be sent again with the rest.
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

    /// Waits for the next message. Returns `None` when the peer has closed the connection.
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

    /// Reads what has arrived into the buffer, for [`Self::take`], without blocking. Returns false when the
    /// peer has closed the connection.
    pub fn fill(&mut self) -> io::Result<bool> {
        self.read(RecvFlags::DONTWAIT)
    }

    /// Like [`Self::fill`], but fails with `WouldBlock` if nothing had arrived.
    pub fn try_fill(&mut self) -> io::Result<bool> {
        let unparsed = self.end - self.start;
        let is_open = self.fill()?;
        // A read moves the unparsed bytes to the front, so they end at `unparsed` if it added none.
        if is_open && self.end == unparsed {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        Ok(is_open)
    }

    /// Takes the next message from the buffer, if all of it has been read.
    pub fn take<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        let Some((message, length)) = unframe(&self.incoming[self.start..self.end], self.max_frame)? else {
            return Ok(None);
        };
        self.start += length;
        Ok(Some(message))
    }

    /// Takes the next descriptor that came with a message.
    pub fn descriptor(&mut self) -> io::Result<OwnedFd> {
        self.descriptors.pop_front().ok_or_else(|| io::Error::other("a message came without its descriptor"))
    }

    /// Moves the unparsed bytes to the front of the buffer, and makes sure that there is room after them.
    fn make_room(&mut self) {
        let was_full = self.end == self.incoming.len();
        self.incoming.copy_within(self.start..self.end, 0);
        self.end -= self.start;
        self.start = 0;
        // The buffer grows only under load, so that an idle sandbox stays small.
        if self.end == self.incoming.len() || (was_full && self.incoming.len() < MAX_READ_AHEAD) {
            self.incoming.resize((self.incoming.len() * 2).max(INITIAL_BUFFER_SIZE), 0);
        }
    }

    /// Reads from the socket once. Returns false when the peer has closed the connection.
    fn read(&mut self, flags: RecvFlags) -> io::Result<bool> {
        self.make_room();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS_PER_FRAME))];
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

/// A descriptor to poll, with the events to wait for. `None` keeps a position in a list and is never ready.
pub type PollSource<'a> = Option<(BorrowedFd<'a>, PollFlags)>;

/// Waits until one of `sources` is ready or the timeout passes, and returns what each is ready for. A signal
/// also ends the wait.
pub fn wait<const N: usize>(
    sources: [PollSource<'_>; N],
    timeout: Option<Duration>,
) -> io::Result<[PollFlags; N]> {
    let ready = wait_for_any(&sources, timeout)?;
    Ok(std::array::from_fn(|index| ready[index]))
}

/// Like [`wait`], for a list whose length is not fixed.
pub fn wait_for_any(sources: &[PollSource<'_>], timeout: Option<Duration>) -> io::Result<Vec<PollFlags>> {
    use rustix::event::{PollFd, Timespec, poll};
    let mut polled: Vec<PollFd<'_>> =
        sources.iter().flatten().map(|&(fd, flags)| PollFd::from_borrowed_fd(fd, flags)).collect();
    let timeout = timeout.and_then(|span| Timespec::try_from(span).ok());
    match poll(&mut polled, timeout.as_ref()) {
        Ok(_) | Err(Errno::INTR) => {}
        Err(errno) => return Err(errno.into()),
    }
    let mut results = polled.iter().map(PollFd::revents);
    let mut ready = Vec::with_capacity(sources.len());
    for source in sources {
        let events = if source.is_some() { results.next() } else { None };
        ready.push(events.unwrap_or(PollFlags::empty()));
    }
    Ok(ready)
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
            while let Some(message) = receiver.take::<String>().unwrap() {
                received.push(message);
            }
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
