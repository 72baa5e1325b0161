//! The interface between the guest and the interpreter of a light tier.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;

use gabion_base::Error;

use crate::Process;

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
