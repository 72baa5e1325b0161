//! The guest of the `wasm` and `simulated` tiers. It needs no namespace: it reads a jail's plan as a filesystem of its
//! own, and each command is a thread on which a [`Runner`] interprets it.

mod calls;
mod copy;
pub mod files;
pub mod http;
mod process;
mod serve;
mod workers;

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;

use gabion_base::Error;
use gabion_guest::protocol::Job;
pub use gabion_guest::protocol::Stream;
use serde::{Deserialize, Serialize};

pub use process::{Ended, Process, Sandbox};
pub use serve::main;
pub use workers::block_on;

/// The supervisor's first message once the walls stand.
#[derive(Serialize, Deserialize)]
pub struct Brief {
    pub name: String,
    pub user: String,
    /// What each command starts from.
    pub usual: Job,
    pub memory: u64,
    pub most_commands: u64,
    /// In PEM.
    #[serde(with = "serde_bytes")]
    pub trusted: Vec<u8>,
}

pub struct Command {
    /// Not empty.
    pub argv: Vec<OsString>,
    /// Of two for a name, the later counts.
    pub environment: Vec<OsString>,
    /// It exists.
    pub directory: PathBuf,
}

/// An exit status, or else one with Gabion's own words.
pub type Outcome = Result<u8, (u8, Error)>;

pub trait Runner: Send + Sync {
    /// Has to return soon after the process has been ended. What it returns then is ignored.
    fn run(&self, process: &Arc<Process>, command: Command) -> Outcome;

    /// Some process has been ended, which code that waits for nothing would not notice.
    fn interrupt(&self) {}
}

/// The directory of the wasm tier's shelf that has Python's standard library, and where its sandboxes have it.
pub const LIBRARIES: (&str, &str) = ("lib", "/usr/local/lib");
