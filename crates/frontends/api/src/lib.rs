//! `gabion serve`: E2B's API, on top of the engine's own sandboxes. A sandbox's record holds all that is known
//! about it, and its supervisor enforces its deadline, so the server can stop and start without affecting
//! sandboxes.

mod address;
pub mod allowance;
mod ceiling;
pub mod cluster;
mod control;
mod envd;
mod extensions;
pub mod http;
mod interpreter;
mod json_table;
pub mod keys;
mod mcp;
mod meter;
pub mod observe;
mod ports;
mod sandboxes;
mod secrets;
mod server;
mod templates;
mod volumes;

pub use address::{Address, Mode, dead_end_variables};
pub use interpreter::prepare as prepare_interpreter;
pub use json_table::{is_id, random};
pub use sandboxes::fork::MAX_FORKS;
pub use server::{Options, domain_of, serve};
pub use templates::template_id;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks a mutex, even if it is poisoned.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
