//! The `simulated` tier, which runs bashkit's shell and text tools over the sandbox's files. It runs no
//! program.

mod corrections;
mod files;
mod input;
mod interpreter;
mod invocation;
mod limits;
mod missing;
mod network;
mod options;
mod refusals;
mod session;
mod state;
mod tools;

use std::sync::Arc;

use gabion_base::Context;
use gabion_light::{Command, Outcome, Process, Runner, block_on};

use invocation::Invocation;

/// The [`Runner`] of the simulated tier.
pub struct Shell;

impl Runner for Shell {
    fn run(&self, process: &Arc<Process>, command: Command) -> Outcome {
        let invocation = Invocation::parse(&command.argv)?;
        let result = block_on(process.unless_ended(session::run(process, &command, invocation)));
        let result = result.cannot("start the shell").map_err(|error| (125, error))?;
        // The outcome of a process that has been ended is ignored.
        result.unwrap_or(Ok(0))
    }
}
