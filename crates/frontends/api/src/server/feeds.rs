//! Keeps track of the clients that listen to each of a sandbox's commands.

use std::collections::HashMap;
use std::sync::Mutex;

use gabion_base::lock;
use gabion_http::{Failure, Outcome, STALL_TIMEOUT};
use hyper::body::Bytes;
use tokio::sync::mpsc;

const MAX_LISTENERS: usize = 16;

/// The sending end of a streamed reply. Dropping it before the last frame tells the client that it fell behind.
#[derive(Clone)]
pub struct Listener(pub mpsc::Sender<Bytes>);

impl Listener {
    /// Sends a frame. Returns false if the client has gone, or has stalled.
    pub async fn send(&self, frame: Bytes) -> bool {
        self.0.send_timeout(frame, STALL_TIMEOUT).await.is_ok()
    }

    pub async fn closed(&self) {
        self.0.closed().await;
    }

    pub fn is_closed(&self) -> bool {
        self.0.is_closed()
    }

    pub fn is(&self, other: &Self) -> bool {
        self.0.same_channel(&other.0)
    }
}

/// The listeners of each of a sandbox's commands.
#[derive(Default)]
pub struct Feeds(Mutex<HashMap<FeedId, Vec<Listener>>>);

/// Identifies a command across all the starts of its sandbox.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct FeedId {
    pub command: u32,
    pub generation: u32,
}

impl Feeds {
    /// Adds a listener. Returns true for the first one, whose caller has to start the pump.
    pub fn join(&self, id: FeedId, listener: Listener) -> Outcome<bool> {
        let mut all = lock(&self.0);
        let is_first = !all.contains_key(&id);
        let listeners = all.entry(id).or_default();
        listeners.retain(|listener| !listener.is_closed());
        if listeners.len() >= MAX_LISTENERS {
            return Err(Failure::too_many(format!("the command has {MAX_LISTENERS} listeners already")));
        }
        listeners.push(listener);
        Ok(is_first)
    }

    /// Drops the listeners that are closed or in `gone`, and returns the rest. If none is left, the feed is over.
    pub fn listeners(&self, id: FeedId, gone: &[Listener]) -> Vec<Listener> {
        let mut all = lock(&self.0);
        let listeners = all.entry(id).or_default();
        listeners.retain(|listener| !listener.is_closed() && !gone.iter().any(|other| other.is(listener)));
        let listeners = listeners.clone();
        if listeners.is_empty() {
            all.remove(&id);
        }
        listeners
    }

    /// Returns all listeners, and drops none.
    pub fn all(&self, id: FeedId) -> Vec<Listener> {
        lock(&self.0).get(&id).cloned().unwrap_or_default()
    }

    /// Ends a feed, and sends the last `frames` to each of its listeners.
    pub async fn end(&self, id: FeedId, frames: Vec<Bytes>) {
        let listeners = lock(&self.0).remove(&id).unwrap_or_default();
        for listener in listeners {
            let frames = frames.clone();
            tokio::spawn(async move {
                for frame in frames {
                    listener.send(frame).await;
                }
            });
        }
    }
}
