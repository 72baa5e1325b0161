//! The levels of the entries in E2B's logs, of sandboxes and of builds alike.

use gabion_http::{Outcome, Query};

const LEVELS: [&str; 4] = ["debug", "info", "warn", "error"];

/// Returns a log level's position in the order of severity.
pub fn rank(level: &str) -> Option<usize> {
    LEVELS.iter().position(|known| *known == level)
}

/// Returns the rank of the lowest level that the parameter `level` asks for.
pub fn min_rank(query: &Query) -> Outcome<Option<usize>> {
    Ok(query.choices("level", &LEVELS)?.first().and_then(|level| rank(level)))
}
