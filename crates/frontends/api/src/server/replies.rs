//! Remembers the replies to recent calls, so that a retry gets the same reply and does nothing twice.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use gabion_base::{digest, lock};
use gabion_http::{Failure, Outcome, Reply};
use tokio::sync::OnceCell;

/// How many replies to calls with an `Idempotency-Key` are kept for retries.
const MAX_CACHED_REPLIES: usize = 4096;
const REPLY_CACHE_TIME: Duration = Duration::from_secs(600);

struct CachedReply {
    since: Instant,
    /// The digest of the request's body, which a retry has to match.
    body_digest: String,
    reply: Arc<OnceCell<Reply>>,
}

/// The replies to recent calls that had an `Idempotency-Key`, by attempt.
#[derive(Default)]
pub struct Replies(Mutex<HashMap<String, CachedReply>>);

impl Replies {
    /// Returns the cell that holds, or will hold, the reply to this call and its retries.
    pub fn slot(&self, attempt: &str, body: &[u8]) -> Outcome<Arc<OnceCell<Reply>>> {
        let mut all = lock(&self.0);
        let body_digest = digest(body);
        if all.len() >= MAX_CACHED_REPLIES {
            let oldest = all.values().map(|cached| cached.since.elapsed()).max().unwrap_or_default();
            all.retain(|_, cached| cached.since.elapsed() < REPLY_CACHE_TIME.min(oldest / 2));
        }
        let new =
            || CachedReply { since: Instant::now(), body_digest: body_digest.clone(), reply: Arc::default() };
        let cached = all.entry(attempt.to_owned()).or_insert_with(new);
        if cached.body_digest != body_digest {
            return Err(Failure::conflict("this Idempotency-Key came with another body before"));
        }
        Ok(cached.reply.clone())
    }
}
