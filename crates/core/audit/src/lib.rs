//! The audit log, which has one JSON object on each line. The supervisor writes it where the sandbox cannot
//! reach.

mod describe;
mod event;
mod reader;
mod writer;

pub use describe::describe;
pub use event::{EVENT_TYPES, Event, Http, Record};
pub use reader::Reader;
pub use writer::{MAX_LOG_SIZE, Writer};
