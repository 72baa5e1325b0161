//! How a client reaches a supervisor: the connection, the check of versions, and when to try again.
//!
//! [`crate::client`] waits for these steps by blocking, and [`crate::link`] waits for them in async code.

use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use gabion_base::channel::Channel;
use gabion_base::{Context, Error};
use gabion_store::Sandbox;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use crate::messages::{MAX_FRAME, VERSION};

/// How long to wait for a supervisor that is starting, or that another call has down for a moment.
pub const TIMEOUT: Duration = Duration::from_secs(120);
/// The pause between two attempts.
pub(crate) const RETRY_INTERVAL: Duration = Duration::from_millis(1);

/// Why a supervisor has not replied to a request.
pub enum LinkError {
    /// Another version of Gabion started the sandbox.
    OtherVersion,
    /// No reply came within [`TIMEOUT`].
    Silent,
    /// This process could not make the connection.
    Broken(Error),
}

impl From<Error> for LinkError {
    fn from(error: Error) -> Self {
        Self::Broken(error)
    }
}

impl From<LinkError> for Error {
    fn from(error: LinkError) -> Self {
        match error {
            LinkError::OtherVersion => Self::new("another version of Gabion started the sandbox"),
            LinkError::Silent => Self::new("the sandbox does not answer"),
            LinkError::Broken(error) => error,
        }
    }
}

/// The attempts to get one request to a sandbox's supervisor.
pub(crate) struct Dialer<'a> {
    sandbox: &'a Sandbox,
    waiting_since: Instant,
}

impl<'a> Dialer<'a> {
    pub fn new(sandbox: &'a Sandbox) -> Self {
        Self { sandbox, waiting_since: Instant::now() }
    }

    /// Returns a channel on which this program's version is queued, or `None` if no supervisor takes the connection at once.
    pub fn connect(&self, is_blocking: bool) -> Result<Option<Channel>, LinkError> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket =
            net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None).cannot("make a socket")?;
        let Ok(address) = SocketAddrUnix::new(self.sandbox.socket_path()) else { return Ok(None) };
        if net::connect(&socket, &address).is_err() {
            return Ok(None);
        }
        let stream = UnixStream::from(socket);
        if is_blocking {
            stream.set_nonblocking(false).cannot("make a socket")?;
        }
        let mut channel = Channel::new(stream, MAX_FRAME);
        channel.queue(&VERSION, Vec::new()).cannot("reach the supervisor")?;
        Ok(Some(channel))
    }

    /// Checks the supervisor's first frame, which is `None` if it went away without one.
    pub fn check_version(version: Option<u32>) -> Result<(), LinkError> {
        match version {
            Some(version) if version != VERSION => Err(LinkError::OtherVersion),
            _ => Ok(()),
        }
    }

    /// Counts the time from now on again, because the wait so far has had a known cause.
    pub fn restart_timeout(&mut self) {
        self.waiting_since = Instant::now();
    }

    /// Decides what follows an attempt that got no reply. Returns false if the sandbox is not up. `is_expected` says that
    /// another process has one of the sandbox's locks, and so may be starting a supervisor.
    pub fn should_retry(&self, is_expected: bool) -> Result<bool, LinkError> {
        if !is_expected || !self.sandbox.is_in_place() {
            return Ok(false);
        }
        if self.waiting_since.elapsed() > TIMEOUT {
            return Err(LinkError::Silent);
        }
        Ok(true)
    }
}
