//! Holds requests back while what they are about moves, arrives or starts again.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use tokio::sync::{OwnedRwLockReadGuard, OwnedRwLockWriteGuard, RwLock};

use crate::lock;

#[derive(Default)]
pub struct Gates(Mutex<HashMap<String, Arc<RwLock<()>>>>);

pub type Pass = OwnedRwLockReadGuard<()>;
pub type Closed = OwnedRwLockWriteGuard<()>;

impl Gates {
    pub fn of(&self, subject: &str) -> Arc<RwLock<()>> {
        lock(&self.0).entry(subject.to_owned()).or_default().clone()
    }

    /// New requests wait from now on, and this waits for those under way.
    pub async fn close(&self, subject: &str) -> Closed {
        self.of(subject).write_owned().await
    }

    pub fn forget_unused(&self) {
        lock(&self.0).retain(|_, gate| Arc::strong_count(gate) > 1);
    }
}
