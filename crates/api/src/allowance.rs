//! Limits on what all keys hold together, of which no key can take another's last part.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use crate::http::{Failure, Outcome};
use crate::lock;

pub struct Allowance {
    most: usize,
    /// What a key can have even while the others have all.
    assured: usize,
    refusal: fn() -> Failure,
    held: Mutex<HashMap<String, usize>>,
}

/// It is given back when it is dropped.
pub struct Share {
    of: Arc<Allowance>,
    key: String,
    amount: usize,
}

impl Allowance {
    pub fn new(most: usize, assured: usize, refusal: fn() -> Failure) -> Arc<Self> {
        Arc::new(Self { most, assured, refusal, held: Mutex::default() })
    }

    pub fn take(self: &Arc<Self>, key: &str, amount: usize) -> Outcome<Share> {
        let mut share = Share { of: self.clone(), key: key.to_owned(), amount: 0 };
        share.resize(amount).map(|()| share)
    }

    pub fn is_unused(&self) -> bool {
        lock(&self.held).is_empty()
    }
}

impl Share {
    pub fn resize(&mut self, amount: usize) -> Outcome<()> {
        let mut held = lock(&self.of.held);
        let own = held.get(&self.key).unwrap_or(&0) - self.amount + amount;
        let all = held.values().sum::<usize>() - self.amount + amount;
        if amount > self.amount && all > self.of.most && own > self.of.assured {
            return Err((self.of.refusal)());
        }
        self.amount = amount;
        match own {
            0 => held.remove(&self.key),
            _ => held.insert(self.key.clone(), own),
        };
        Ok(())
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        let _ = self.resize(0);
    }
}
