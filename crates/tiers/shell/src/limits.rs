//! The limits that the shell sets for itself.

use std::time::Duration;

/// A time limit that is never reached. The supervisor enforces the real one.
pub const NO_TIMEOUT: Duration = Duration::from_secs(10 * 365 * 86_400);
pub const MAX_SCRIPT_SIZE: u64 = 10 << 20;
/// The number of bytes that an endless device such as `/dev/zero` gives, because the shell reads every file
/// whole.
pub const DEVICE_READ_SIZE: u64 = 1 << 20;
