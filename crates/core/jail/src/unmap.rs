//! Gives back the memory that a start needed. Starting a sandbox touches most of the binary, and running one
//! touches little of it.

use std::time::{Duration, Instant};

/// The time after which a start counts as over.
const UNMAP_DELAY: Duration = Duration::from_millis(100);

/// Unmaps this process's code once the start is over. The code that it still needs comes back from the page
/// cache. The default value never unmaps anything.
#[derive(Default)]
pub struct CodeUnmapper {
    /// When the delay began, until the code has been unmapped.
    began: Option<Instant>,
}

impl CodeUnmapper {
    /// Starts the delay.
    pub fn begin() -> Self {
        Self { began: Some(Instant::now()) }
    }

    /// Unmaps the code if that is due. An event loop calls this on each turn, and waits for the time
    /// returned, which is `timeout` shortened so that there is a turn when the delay ends.
    pub fn turn(&mut self, timeout: Option<Duration>) -> Option<Duration> {
        let Some(began) = self.began else { return timeout };
        let Some(remaining) = UNMAP_DELAY.checked_sub(began.elapsed()) else {
            self.began = None;
            crate::sys::unmap_code();
            return timeout;
        };
        Some(timeout.map_or(remaining, |timeout| timeout.min(remaining)))
    }
}
