//! Holds requests back while what they are about moves, arrives or starts again.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use tokio::sync::{OwnedRwLockReadGuard, OwnedRwLockWriteGuard, RwLock, watch};

use crate::lock;

#[derive(Default)]
pub struct Gates {
    all: Mutex<HashMap<String, Arc<RwLock<()>>>>,
    /// The subject of the latest.
    evictions: watch::Sender<String>,
}

pub type Pass = OwnedRwLockReadGuard<()>;
pub type Closed = OwnedRwLockWriteGuard<()>;

impl Gates {
    pub fn of(&self, subject: &str) -> Arc<RwLock<()>> {
        lock(&self.all).entry(subject.to_owned()).or_default().clone()
    }

    /// New requests wait from now on, and this waits for those under way.
    pub async fn close(&self, subject: &str) -> Closed {
        self.of(subject).write_owned().await
    }

    /// The same, but those that heed [`Self::eviction`] are broken off.
    pub async fn force(&self, subject: &str) -> Closed {
        tokio::join!(biased; self.close(subject), async { self.evictions.send_replace(subject.to_owned()) }).0
    }

    pub async fn eviction(&self, subject: &str) {
        let mut news = self.evictions.subscribe();
        while news.changed().await.is_ok() && *news.borrow_and_update() != subject {}
    }

    pub fn forget_unused(&self) {
        lock(&self.all).retain(|_, gate| Arc::strong_count(gate) > 1);
    }
}
