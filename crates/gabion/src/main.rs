//! The command line: it parses, calls the engine and prints.

mod arguments;
mod ask;
mod attach;
mod commands;
mod light;
mod pager;
mod progress;
mod say;

use std::io::Write;
use std::process::ExitCode;

use clap::Parser;
use gabion_engine::doors::{self, Doormen};

/// Gabion itself failed or refused.
const FAILED: u8 = 125;

fn main() -> ExitCode {
    // A fork that unwound would go on in its parent's code.
    std::panic::set_hook(Box::new(|panic| {
        let _ = writeln!(std::io::stderr(), "gabion: {panic}");
        std::process::abort()
    }));
    gabion_engine::fork_guest_if_asked();
    light::run_guest_if_asked();
    let arguments = match arguments::Arguments::try_parse() {
        Ok(arguments) => arguments,
        Err(error) => {
            let _ = error.print();
            if error.use_stderr() && std::env::args_os().nth(1).is_some_and(|word| word == "env") {
                let _ = commands::serve::export(gabion_api::dead_end());
            }
            return ExitCode::from(if error.use_stderr() { FAILED } else { 0 });
        }
    };
    doors::appoint(Doormen { for_children: commands::delegation::answer, for_tools: gabion_mcp::keep_door });
    let outcome = match std::env::var(doors::DELEGATE_VARIABLE).ok().filter(|door| !door.is_empty()) {
        Some(door) => commands::delegation::ask(&door, arguments.command),
        None => commands::dispatch(arguments.command),
    };
    ExitCode::from(outcome.unwrap_or_else(|error| {
        say::error(&error);
        FAILED
    }))
}
