//! Makes requests wait while their subject, a sandbox or a key's volumes, moves, arrives or starts again.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use gabion_base::lock;
use tokio::sync::{OwnedRwLockReadGuard, OwnedRwLockWriteGuard, RwLock, watch};

/// A read-write lock for each subject. Requests share it, and whoever closes the gate holds it alone.
#[derive(Default)]
pub struct Gates {
    all: Mutex<HashMap<String, Arc<RwLock<()>>>>,
    /// The subject of the latest eviction.
    evictions: watch::Sender<String>,
}

pub type Pass = OwnedRwLockReadGuard<()>;
pub type Closed = OwnedRwLockWriteGuard<()>;

impl Gates {
    pub fn of(&self, subject: &str) -> Arc<RwLock<()>> {
        lock(&self.all).entry(subject.to_owned()).or_default().clone()
    }

    /// Closes a gate. New requests wait from now on, and this waits for those that are under way.
    pub async fn close(&self, subject: &str) -> Closed {
        self.of(subject).write_owned().await
    }

    /// Like [`Self::close`], but breaks off the requests that wait on [`Self::eviction`].
    pub async fn force(&self, subject: &str) -> Closed {
        tokio::join!(biased; self.close(subject), async { self.evictions.send_replace(subject.to_owned()) }).0
    }

    /// Waits until the gate of `subject` is forced.
    pub async fn eviction(&self, subject: &str) {
        let mut evictions = self.evictions.subscribe();
        while evictions.changed().await.is_ok() {
            if *evictions.borrow_and_update() == subject {
                return;
            }
        }
    }

    pub fn forget_unused(&self) {
        lock(&self.all).retain(|_, gate| Arc::strong_count(gate) > 1);
    }
}
