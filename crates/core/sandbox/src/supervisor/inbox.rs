//! The queue by which the supervisor's other threads reach its event loop.
//!
//! The gateway, the limit watcher, the sync and the scan for changes each have a [`Sender`]. The loop polls the [`Inbox`].

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use gabion_audit::Event;
use gabion_base::{Context, Result};
use gabion_net::Notice;
use gabion_review::{Change, SyncReport};
use rustix::event::EventfdFlags;

use super::clients::ClientId;
use crate::limits::Resource;

/// While requests stream through the gateway, the loop fetches their records this often, and is not woken for each.
const BATCH_INTERVAL: Duration = Duration::from_millis(5);

// Nearly all messages are of the large variant, so boxing that would save nothing.
#[allow(clippy::large_enum_variant)]
pub(crate) enum Message {
    Network(Notice),
    /// The sandbox has reached a limit.
    LimitHit {
        resource: Resource,
        /// Whether nothing but ending the sandbox holds the limit.
        is_fatal: bool,
    },
    /// A scan of the project for the sandbox's changes has ended.
    ChangesScanned {
        changes: Vec<Change>,
        duration: Duration,
    },
    /// A sync has ended.
    Synced {
        /// The clients that wait for this sync.
        clients: Vec<ClientId>,
        /// `Ok(None)` means that the sandbox should rather be restarted.
        outcome: Result<Option<SyncReport>>,
    },
}

impl Message {
    /// Whether the message can wait for the next batch.
    fn can_be_batched(&self) -> bool {
        matches!(self, Self::Network(Notice::Record(Event::Http(_))))
    }
}

/// An eventfd(2), by which one thread wakes another that polls it.
pub(super) struct Waker(OwnedFd);

impl Waker {
    pub fn new() -> Result<Self> {
        let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK;
        rustix::event::eventfd(0, flags).map(Self).cannot("make an eventfd")
    }

    /// Makes the descriptor readable.
    pub fn wake(&self) -> rustix::io::Result<()> {
        rustix::io::write(&self.0, &1_u64.to_ne_bytes())?;
        Ok(())
    }

    /// Makes the descriptor unreadable again.
    pub fn reset(&self) {
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

impl AsFd for Waker {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

#[derive(Default)]
struct Queue {
    messages: Vec<Message>,
    /// Whether the loop will come back within [`BATCH_INTERVAL`] without being woken.
    is_batching: bool,
}

struct Shared {
    queue: Mutex<Queue>,
    waker: Waker,
}

impl Shared {
    fn lock_queue(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The end of the queue that any thread can send to.
#[derive(Clone)]
pub(crate) struct Sender(Arc<Shared>);

impl Sender {
    pub fn send(&self, message: Message) {
        let mut queue = self.0.lock_queue();
        let can_wait = queue.is_batching && message.can_be_batched();
        queue.messages.push(message);
        drop(queue);
        if !can_wait {
            let _ = self.0.waker.wake();
        }
    }
}

/// The event loop's end of the queue. Its descriptor becomes readable when a message cannot wait.
pub(super) struct Inbox(Arc<Shared>);

impl Inbox {
    pub fn new() -> Result<Self> {
        let waker = Waker::new()?;
        Ok(Self(Arc::new(Shared { queue: Mutex::default(), waker })))
    }

    pub fn sender(&self) -> Sender {
        Sender(self.0.clone())
    }

    /// Returns how soon the messages must be taken even if nothing wakes the loop.
    pub fn next_batch_in(&self) -> Option<Duration> {
        if self.0.lock_queue().is_batching { Some(BATCH_INTERVAL) } else { None }
    }

    pub fn take_all(&self) -> Vec<Message> {
        self.0.waker.reset();
        let mut queue = self.0.lock_queue();
        queue.is_batching = queue.messages.iter().any(Message::can_be_batched);
        std::mem::take(&mut queue.messages)
    }
}

impl AsFd for Inbox {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.waker.as_fd()
    }
}
