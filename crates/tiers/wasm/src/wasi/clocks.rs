//! WASI's calls that read clocks, and that wait for a clock or for input.

use std::time::Duration;

use rustix::io::Errno;
use rustix::time::{ClockId, clock_gettime};

use super::numbers::{self, encode_fields};
use super::{CallResult, Descriptor, WasiCall};

const SUBSCRIPTION_SIZE: usize = 48;
const MAX_SUBSCRIPTIONS: u32 = 1024;
/// The type of a subscription or an event that is about a clock.
const CLOCK: u64 = 0;

/// Returns the time of one of WASI's clocks, in nanoseconds.
fn now(clock: u32) -> Result<u64, Errno> {
    let clocks = [ClockId::Realtime, ClockId::Monotonic, ClockId::ThreadCPUTime, ClockId::ThreadCPUTime];
    let time = clock_gettime(*clocks.get(clock as usize).ok_or(Errno::INVAL)?);
    Ok(time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
}

/// One of the things that `poll_oneoff` waits for.
struct Subscription {
    /// The module's own value, which the event repeats.
    tag: u64,
    /// WASI's type of event.
    kind: u64,
    awaited: Awaited,
}

enum Awaited {
    After(Duration),
    Input,
    /// A file or an output, which never keeps a caller waiting here. It has WASI's error number, or 0.
    Nothing(u32),
}

impl Subscription {
    /// Returns the time after which it is ready without any input.
    fn delay(&self) -> Duration {
        match self.awaited {
            Awaited::After(delay) => delay,
            Awaited::Input => Duration::MAX,
            Awaited::Nothing(_) => Duration::ZERO,
        }
    }

    /// Returns the encoded event, if it is ready after a wait of at most `timeout`.
    fn event(&self, timeout: Duration, has_input: bool) -> Option<Vec<u8>> {
        let error = match self.awaited {
            Awaited::After(delay) if delay <= timeout && !has_input => 0,
            Awaited::Input if has_input => 0,
            Awaited::Nothing(error) => error,
            _ => return None,
        };
        Some(encode_fields([self.tag, u64::from(error) | self.kind << 16, u64::from(self.kind != CLOCK), 0]))
    }
}

impl WasiCall<'_> {
    pub(super) fn clock_res_get(&mut self, clock: u32, out: u32) -> CallResult {
        now(clock)?;
        Ok(self.put(out, &encode_fields([1]))?)
    }

    pub(super) fn clock_time_get(&mut self, clock: u32, _precision: u64, out: u32) -> CallResult {
        Ok(self.put(out, &encode_fields([now(clock)?]))?)
    }

    fn decode_subscription(&mut self, encoded: &[u8; SUBSCRIPTION_SIZE]) -> Result<Subscription, Errno> {
        let field = |index: usize| u64::from_le_bytes(encoded.as_chunks().0[index]);
        let kind = field(1) & 0xff;
        let clock_or_fd = field(2) as u32;
        let awaited = if kind == CLOCK {
            let is_absolute = field(5) & 1 != 0;
            let start = if is_absolute { now(clock_or_fd)? } else { 0 };
            Awaited::After(Duration::from_nanos(field(3).saturating_sub(start)))
        } else {
            match self.instance.descriptor(clock_or_fd) {
                Ok(Descriptor::Input) => Awaited::Input,
                Ok(_) => Awaited::Nothing(0),
                Err(errno) => Awaited::Nothing(numbers::errno_number(errno)),
            }
        };
        Ok(Subscription { tag: field(0), kind, awaited })
    }

    pub(super) fn poll_oneoff(
        &mut self,
        subscriptions_at: u32,
        events_at: u32,
        count: u32,
        out: u32,
    ) -> CallResult {
        if !(1..=MAX_SUBSCRIPTIONS).contains(&count) {
            return Err(Errno::INVAL.into());
        }
        let bytes = self.bytes(subscriptions_at, count * SUBSCRIPTION_SIZE as u32)?.to_vec();
        let mut subscriptions = Vec::new();
        for encoded in bytes.as_chunks::<SUBSCRIPTION_SIZE>().0 {
            subscriptions.push(self.decode_subscription(encoded)?);
        }
        let timeout = subscriptions.iter().map(Subscription::delay).min().unwrap_or_default();
        let wants_input =
            subscriptions.iter().any(|subscription| matches!(subscription.awaited, Awaited::Input));
        let process = &self.instance.process;
        let input =
            async { if wants_input { process.readable().await } else { std::future::pending().await } };
        let has_input =
            self.wait(process.unless_ended(async { tokio::time::timeout(timeout, input).await.is_ok() }))?;
        let events: Vec<Vec<u8>> =
            subscriptions.iter().filter_map(|subscription| subscription.event(timeout, has_input)).collect();
        self.put(events_at, &events.concat())?;
        self.put_size(out, events.len())
    }
}
