//! The guest of the `wasm` and `simulated` tiers. It needs no namespace, because it reads a jail's plan as a
//! filesystem of its own. Each command is a thread, on which a [`Runner`] interprets the command.

mod calls;
mod copy;
pub mod files;
pub mod http;
mod job;
mod process;
mod runner;
mod sandbox;
mod serve;
mod workers;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use gabion_guest::protocol::Stream;

pub use process::{Ended, Process};
pub use runner::{Command, Outcome, Runner};
pub use sandbox::{Brief, Sandbox};
pub use serve::main;
pub use workers::block_on;

/// The name of the directory that holds Python's standard library, among the wasm tier's runtimes, and the
/// path at which sandboxes see that directory.
pub const PYTHON_LIBRARY_MOUNT: (&str, &str) = ("lib", "/usr/local/lib");

/// Locks `mutex`, even if it has been poisoned.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
