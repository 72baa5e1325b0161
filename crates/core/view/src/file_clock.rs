//! Makes sure that the host's next edit can be told from those before a sandbox's start.

use std::time::Duration;

use gabion_base::Time;
use rustix::time::{ClockId, clock_gettime};

/// Waits until a file that is written would get a later time than any that [`Time::now`] has given so far.
///
/// Without a baseline, a file's change time is all that shows an edit of the user's. Files are stamped by a clock that
/// lags by up to a tick; see `CLOCK_REALTIME_COARSE` in clock_gettime(2).
pub(crate) fn wait_for_next_tick() {
    let began = Time::now();
    // The second test ends the wait if the clock has been set back.
    while clock_gettime(ClockId::RealtimeCoarse) < began.timespec() && Time::now() >= began {
        std::thread::sleep(Duration::from_micros(500));
    }
}
