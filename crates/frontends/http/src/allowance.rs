//! A limit on how much of a resource all keys hold together. Each key is assured a part that the others cannot
//! take.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use gabion_base::lock;

use crate::failure::{Failure, Outcome};

pub struct Allowance {
    limit: usize,
    /// How much a key can have even while the others have used up the limit.
    assured: usize,
    refusal: fn() -> Failure,
    /// How much each key holds.
    held: Mutex<HashMap<String, usize>>,
}

/// An amount that a key holds of an [`Allowance`]. It is given back when it is dropped.
pub struct Share {
    allowance: Arc<Allowance>,
    key: String,
    amount: usize,
}

impl Allowance {
    pub fn new(limit: usize, assured: usize, refusal: fn() -> Failure) -> Arc<Self> {
        Arc::new(Self { limit, assured, refusal, held: Mutex::default() })
    }

    pub fn take(self: &Arc<Self>, key: &str, amount: usize) -> Outcome<Share> {
        let mut share = Share { allowance: self.clone(), key: key.to_owned(), amount: 0 };
        share.resize(amount)?;
        Ok(share)
    }

    pub fn is_unused(&self) -> bool {
        lock(&self.held).is_empty()
    }
}

impl Share {
    /// Changes the amount that is held. Only an increase can fail.
    pub fn resize(&mut self, amount: usize) -> Outcome<()> {
        let mut held = lock(&self.allowance.held);
        let key_total = held.get(&self.key).unwrap_or(&0) - self.amount + amount;
        let total = held.values().sum::<usize>() - self.amount + amount;
        if amount > self.amount && total > self.allowance.limit && key_total > self.allowance.assured {
            return Err((self.allowance.refusal)());
        }
        self.amount = amount;
        if key_total == 0 {
            held.remove(&self.key);
        } else {
            held.insert(self.key.clone(), key_total);
        }
        Ok(())
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        let _ = self.resize(0);
    }
}
