//! The guest of the `wasm` and `simulated` tiers. It needs no namespace, because it reads a jail's plan as a
//! filesystem of its own. Each command is a thread, on which a [`Runner`] interprets the command.

mod calls;
mod copy;
pub mod files;
pub mod http;
mod job;
mod process;
mod sandbox;
mod serve;
mod workers;

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use gabion_base::Error;
use gabion_guest::protocol::Job;
pub use gabion_guest::protocol::Stream;
use serde::{Deserialize, Serialize};

pub use process::{Ended, Process};
pub use sandbox::Sandbox;
pub use serve::main;
pub use workers::block_on;

/// The supervisor's first message after the guest has confined itself.
#[derive(Serialize, Deserialize)]
pub struct Brief {
    pub name: String,
    pub user: String,
    /// The default job, which has the environment and the directory that each command starts from.
    pub usual: Job,
    /// The limit on the workload's memory, in bytes.
    pub memory: u64,
    /// The limit on the number of commands that run at once.
    pub most_commands: u64,
    /// The certificates that HTTPS requests trust, in PEM.
    #[serde(with = "serde_bytes")]
    pub trusted: Vec<u8>,
}

/// A command line for a [`Runner`].
pub struct Command {
    /// The program and its arguments. It is never empty.
    pub argv: Vec<OsString>,
    /// Entries of the form `NAME=VALUE`. If a name is repeated, the later entry counts.
    pub environment: Vec<OsString>,
    /// The working directory, which has been checked to exist.
    pub directory: PathBuf,
}

/// A command's exit status, or an exit status with an error that Gabion reports itself.
pub type Outcome = Result<u8, (u8, Error)>;

/// The interpreter of a light tier.
pub trait Runner: Send + Sync {
    /// Runs `command`. It must return soon after `process` has been ended, and its result is then ignored.
    fn run(&self, process: &Arc<Process>, command: Command) -> Outcome;

    /// Is called when any process has been ended, so that code which waits for nothing can notice.
    fn interrupt(&self) {}
}

/// The name of the directory that holds Python's standard library, among the wasm tier's runtimes, and the
/// path at which sandboxes see that directory.
pub const PYTHON_LIBRARY_MOUNT: (&str, &str) = ("lib", "/usr/local/lib");

/// Locks `mutex`, even if it has been poisoned.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
