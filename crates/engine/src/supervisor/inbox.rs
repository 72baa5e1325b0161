//! How the gateway's and the watcher's threads reach the supervisor's loop.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use gabion_base::{Context, Result};
use gabion_net::Notice;
use gabion_review::Change;
use rustix::event::EventfdFlags;

use crate::limits::Resource;

pub(crate) enum Message {
    Network(Notice),
    /// `fatal` when nothing but ending the sandbox holds the limit.
    Limit {
        resource: Resource,
        fatal: bool,
    },
    /// The project's changes, and how long it took to find them.
    Files(Vec<Change>, Duration),
}

pub(crate) struct Inbox {
    messages: Mutex<Vec<Message>>,
    bell: OwnedFd,
}

pub(crate) type Postman = Arc<Inbox>;

impl Inbox {
    pub fn new() -> Result<Postman> {
        let bell = rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .cannot("make an eventfd")?;
        Ok(Arc::new(Self { messages: Mutex::default(), bell }))
    }

    pub fn post(&self, message: Message) {
        self.messages.lock().unwrap_or_else(PoisonError::into_inner).push(message);
        let _ = rustix::io::write(&self.bell, &1_u64.to_ne_bytes());
    }

    pub fn take(&self) -> Vec<Message> {
        let _ = rustix::io::read(&self.bell, &mut [0; 8]);
        std::mem::take(&mut self.messages.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

impl AsFd for Inbox {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }
}
