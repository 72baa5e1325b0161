//! Points in time, as files, records and the audit log hold them.

use std::fmt;
use std::time::Duration;

use rustix::fs::Stat;
use rustix::time::{ClockId, Timespec, clock_gettime};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

const NANOS_PER_SECOND: i64 = 1_000_000_000;

/// A point in time, in nanoseconds since 1970. JSON holds it in the form of RFC 3339.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Time(pub i64);

impl Time {
    pub fn now() -> Self {
        let now = clock_gettime(ClockId::Realtime);
        Self::from_parts(now.tv_sec, now.tv_nsec)
    }

    /// Returns a file's change time, which no program can set.
    pub fn changed(stat: &Stat) -> Self {
        Self::from_parts(stat.st_ctime, stat.st_ctime_nsec as i64)
    }

    /// Returns a file's modification time.
    pub fn modified(stat: &Stat) -> Self {
        Self::from_parts(stat.st_mtime, stat.st_mtime_nsec as i64)
    }

    fn from_parts(seconds: i64, nanos: i64) -> Self {
        Self(seconds.saturating_mul(NANOS_PER_SECOND).saturating_add(nanos))
    }

    #[must_use]
    pub fn minus(self, span: Duration) -> Self {
        Self(self.0.saturating_sub(i64::try_from(span.as_nanos()).unwrap_or(i64::MAX)))
    }

    #[must_use]
    pub fn plus(self, span: Duration) -> Self {
        Self(self.0.saturating_add(i64::try_from(span.as_nanos()).unwrap_or(i64::MAX)))
    }

    /// Returns the time that has passed since `earlier`, or zero if `earlier` is in fact later.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(u64::try_from(self.0.saturating_sub(earlier.0)).unwrap_or(0))
    }

    /// Whether the time has no fraction, which suggests a filesystem that counts in whole seconds.
    pub fn is_whole_second(self) -> bool {
        self.0 % NANOS_PER_SECOND == 0
    }

    pub fn timespec(self) -> Timespec {
        Timespec { tv_sec: self.0.div_euclid(NANOS_PER_SECOND), tv_nsec: self.0.rem_euclid(NANOS_PER_SECOND) }
    }

    /// Parses RFC 3339, or else a date or a date and time in the local zone.
    pub fn parse(text: &str) -> Option<Self> {
        let timestamp = match text.parse::<jiff::Timestamp>() {
            Ok(timestamp) => timestamp,
            Err(_) => {
                let civil: jiff::civil::DateTime = text.parse().ok()?;
                civil.to_zoned_datetime(jiff::tz::TimeZone::system()).ok()?.timestamp()
            }
        };
        i64::try_from(timestamp.as_nanosecond()).ok().map(Self)
    }

    /// Formats the time in the local zone, to the millisecond.
    pub fn local(self) -> String {
        self.timestamp().to_zoned_datetime(jiff::tz::TimeZone::system()).strftime("%F %T%.3f").to_string()
    }

    fn timestamp(self) -> jiff::Timestamp {
        jiff::Timestamp::from_nanosecond(self.0.into()).unwrap_or_default()
    }
}

impl fmt::Display for Time {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The width is fixed, so that times sort as text.
        write!(formatter, "{:.9}", self.timestamp())
    }
}

impl Serialize for Time {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() {
            serializer.collect_str(self)
        } else {
            serializer.serialize_i64(self.0)
        }
    }
}

impl<'de> Deserialize<'de> for Time {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if !deserializer.is_human_readable() {
            return i64::deserialize(deserializer).map(Self);
        }
        let text = String::deserialize(deserializer)?;
        Self::parse(&text).ok_or_else(|| serde::de::Error::custom("not an RFC 3339 time"))
    }
}
