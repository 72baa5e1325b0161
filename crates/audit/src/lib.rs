//! The audit trail: one JSON object a line, written by the supervisor where the sandbox cannot reach.

mod event;
mod reader;
mod words;
mod writer;

pub use event::{Event, Http, Record, TYPES};
pub use reader::Reader;
pub use words::describe;
pub use writer::{MAX_LOG_SIZE, Writer};
