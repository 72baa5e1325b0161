//! The commands that an operator runs, with their own rights in the cluster.

pub mod certificates;
pub mod keys;

use std::io::Write;

use gabion_base::{Context, Result};

/// Writes a line of a command's result to standard output.
fn print(text: &str) -> Result<()> {
    writeln!(std::io::stdout(), "{text}").cannot("print")
}

/// Writes a notice to standard error.
fn say(text: &str) {
    let _ = writeln!(std::io::stderr(), "gabion-router: {text}");
}
