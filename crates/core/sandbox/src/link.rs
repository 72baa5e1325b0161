//! A channel to a supervisor or a worker, for async code.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;

use gabion_base::channel::Channel;
use gabion_base::{Context, Result};
use gabion_store::Sandbox;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::unix::AsyncFd;
use tokio::io::{Interest, Ready};

use crate::dial::{Dialer, RETRY_INTERVAL};
pub use crate::dial::{LinkError, TIMEOUT};
use crate::messages::{MAX_FRAME, SupervisorReply, SupervisorRequest};

/// Registers a descriptor with the async runtime.
#[expect(
    deprecated,
    reason = "it is unsound for a value that may lose its descriptor, which `AsFd` rules out"
)]
pub fn watch_descriptor<T: AsFd + AsRawFd>(source: T) -> Result<AsyncFd<T>> {
    AsyncFd::new(source).cannot("watch a descriptor")
}

/// A [`Channel`] that the async runtime waits on.
pub struct Link(AsyncFd<Channel>);

impl Link {
    pub fn new(stream: UnixStream) -> Result<Self> {
        Self::of(Channel::new(stream, MAX_FRAME))
    }

    /// Wraps a channel that is in use already.
    pub fn of(channel: Channel) -> Result<Self> {
        watch_descriptor(channel).map(Self)
    }

    /// Sends a message without waiting. What does not fit yet is sent during [`Self::receive`], which is also where a
    /// peer that has gone shows.
    pub fn post<T: Serialize>(&mut self, message: &T) {
        let _ = self.0.get_mut().post(message);
    }

    /// Takes the next descriptor that has come with a message.
    pub fn descriptor(&mut self) -> io::Result<OwnedFd> {
        self.0.get_mut().descriptor()
    }

    /// Returns the next message, or `None` when the peer has gone. It is safe to cancel.
    pub async fn receive<T: DeserializeOwned>(&mut self) -> Option<T> {
        loop {
            if let Some(message) = self.0.get_mut().take().ok()? {
                return Some(message);
            }
            let has_backlog = self.0.get_ref().backlog() > 0;
            let interest =
                if has_backlog { Interest::READABLE | Interest::WRITABLE } else { Interest::READABLE };
            let mut ready = self.0.ready_mut(interest).await.ok()?;
            if has_backlog {
                let flushed = ready.get_inner_mut().flush();
                if flushed.is_ok() && ready.get_inner().backlog() > 0 {
                    ready.clear_ready_matching(Ready::WRITABLE);
                }
            }
            match ready.get_inner_mut().try_fill() {
                Ok(true) => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    ready.clear_ready_matching(Ready::READABLE);
                }
                Ok(false) | Err(_) => return None,
            }
        }
    }

    /// Sends a request to a sandbox's supervisor. Returns the link and the first reply, which may be
    /// [`SupervisorReply::Failed`], or `None` if the sandbox is not up.
    pub async fn ask(
        sandbox: &Sandbox,
        request: &SupervisorRequest,
    ) -> std::result::Result<Option<(Self, SupervisorReply)>, LinkError> {
        let dialer = Dialer::new(sandbox);
        loop {
            if let Some(channel) = dialer.connect(false)? {
                let mut link = Self::of(channel)?;
                link.post(request);
                Dialer::check_version(link.receive().await)?;
                if let Some(reply) = link.receive().await {
                    return Ok(Some((link, reply)));
                }
            }
            if !dialer.should_retry(sandbox.is_busy() || sandbox.is_locked())? {
                return Ok(None);
            }
            tokio::time::sleep(RETRY_INTERVAL).await;
        }
    }
}
