//! Turns a sandbox's writable layer into a list of changes, and brings them over to the host.

mod apply;
mod change;
mod compare;
mod content;
mod history;
mod ignored;
mod live;

pub use apply::{Outcome, apply};
pub use change::{Change, Changes, Hold, Kind, Tally};
pub use compare::changes;
pub use history::History;
pub use live::live_changes;
