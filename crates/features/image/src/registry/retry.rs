//! Decides whether a failed request is tried again, and waits until then.

use std::time::Duration;

use gabion_base::{ErrorKind, Result};
use gabion_net::client::Reply;
use jiff::Timestamp;
use jiff::fmt::rfc2822::DateTimeParser;

use super::Repository;

const MAX_ATTEMPTS: u32 = 5;
/// The wait before the second attempt. Each further wait is twice as long.
const FIRST_DELAY: Duration = Duration::from_millis(200);
/// A registry that asks for a longer wait is not tried again.
const MAX_DELAY: Duration = Duration::from_secs(60);
/// The statuses of a server that is busy or is failing for the moment.
const TRANSIENT_STATUSES: [u16; 6] = [408, 429, 500, 502, 503, 504];

/// Counts the attempts at one piece of work.
pub(super) struct Backoff<'a> {
    repository: &'a Repository<'a>,
    failures: u32,
}

impl<'a> Backoff<'a> {
    pub fn new(repository: &'a Repository<'a>) -> Self {
        Self { repository, failures: 0 }
    }

    /// Waits after an attempt whose connection broke. Returns false at once if no attempt is left.
    pub fn wait_after_break(&mut self) -> bool {
        self.wait("broke the connection", Duration::ZERO)
    }

    /// Waits for at least `requested`. `failure` is what the registry did.
    fn wait(&mut self, failure: &str, requested: Duration) -> bool {
        let delay = requested.max(FIRST_DELAY * (1 << self.failures));
        if self.failures + 1 == MAX_ATTEMPTS || delay > MAX_DELAY {
            return false;
        }
        self.failures += 1;
        if let Some(progress) = self.repository.progress {
            let registry = &self.repository.registry;
            progress.note(&format!("{registry} {failure}; trying again in {:.1} s", delay.as_secs_f32()));
        }
        std::thread::sleep(delay);
        true
    }
}

pub(super) fn is_transient(reply: &Reply) -> bool {
    TRANSIENT_STATUSES.contains(&reply.status)
}

/// Returns the wait that a reply asks for. `Retry-After` has either seconds or a date (RFC 9110, section 10.2.3).
pub(super) fn retry_after(reply: &Reply) -> Option<Duration> {
    let value = reply.headers("retry-after").next()?;
    if let Ok(seconds) = value.parse() {
        return Some(Duration::from_secs(seconds));
    }
    let parse_date = |text: &str| DateTimeParser::new().parse_timestamp(text).ok();
    // The server's clock may differ from this machine's.
    let now = reply.headers("date").next().and_then(parse_date).unwrap_or_else(Timestamp::now);
    let seconds = parse_date(value)?.as_second() - now.as_second();
    Some(Duration::from_secs(seconds.try_into().unwrap_or(0)))
}

impl Repository<'_> {
    /// Calls `attempt` until its outcome is no transient failure, or no attempt is left. Returns the last outcome.
    ///
    /// A server that cannot be reached at all is not tried again, so that a dead mirror is passed over at once.
    pub(super) fn with_retries(&self, attempt: impl Fn() -> Result<Reply>) -> Result<Reply> {
        let mut backoff = Backoff::new(self);
        loop {
            match attempt() {
                Ok(reply) if is_transient(&reply) => {
                    let failure = format!("answered {}", reply.status);
                    if !backoff.wait(&failure, retry_after(&reply).unwrap_or_default()) {
                        return Ok(reply);
                    }
                }
                Err(error) if error.kind == ErrorKind::ConnectionBroken => {
                    if !backoff.wait_after_break() {
                        // The request for a token lies within another request, which must not try again too.
                        return Err(error.with_kind(ErrorKind::Other));
                    }
                }
                outcome => return outcome,
            }
        }
    }
}
