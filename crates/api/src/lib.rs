//! `gabion serve`: E2B's API on the engine's own sandboxes. A sandbox's record has all that is known of it, and its
//! supervisor keeps its deadline, so the server can come and go.

mod address;
mod allowance;
mod ceiling;
mod control;
mod envd;
mod http;
mod interpreter;
mod keeper;
pub mod keys;
mod mcp;
mod meter;
mod observe;
mod own;
mod ports;
mod sandboxes;
mod secrets;
mod server;
mod shelf;
mod templates;
mod volumes;

pub use address::{Address, Mode, dead_end};
pub use interpreter::prepare as prepare_interpreter;
pub use server::{Options, serve};

use std::sync::{Mutex, MutexGuard, PoisonError};

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
