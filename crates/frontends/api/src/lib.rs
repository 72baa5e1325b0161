//! `gabion serve`: E2B's API, on top of the engine's own sandboxes. A sandbox's record holds all that is known
//! about it, and its supervisor enforces its deadline, so the server can stop and start without affecting
//! sandboxes.

mod address;
mod ceiling;
mod certificate;
pub mod cluster;
mod control;
mod envd;
mod extensions;
pub mod holdings;
mod interpreter;
mod json_table;
pub mod keys;
mod mcp;
mod meter;
mod ports;
mod routes;
mod sandboxes;
mod secrets;
mod server;
mod templates;
mod volumes;

pub use address::{Address, Mode, dead_end_variables};
pub use interpreter::prepare as prepare_interpreter;
pub use server::{Options, serve};
