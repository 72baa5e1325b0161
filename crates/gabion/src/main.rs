//! The command line: it parses, calls the engine and prints.

mod arguments;
mod ask;
mod attach;
mod commands;
mod frontend;
mod light;
mod pager;
mod progress;
mod say;

use std::io::Write;
use std::process::ExitCode;

use clap::Parser;
use gabion_base::Result;
use gabion_engine::{debug_log, doors};

use say::FAILED;

fn main() -> ExitCode {
    // A panic must not unwind, since a fork that did would go on in its parent's code.
    std::panic::set_hook(Box::new(|panic| {
        let _ = writeln!(std::io::stderr(), "gabion: {panic}");
        debug_log::record_panic(&panic.to_string());
        std::process::abort()
    }));
    gabion_engine::fork_guest_if_asked();
    light::run_guest_if_asked();
    let status = match arguments::Arguments::try_parse() {
        Ok(arguments) => match run(arguments.command) {
            Ok(status) => status,
            Err(error) => {
                say::error(&error);
                FAILED
            }
        },
        Err(error) => show_help_or_usage_error(error),
    };
    ExitCode::from(status)
}

/// Runs the command here, or through the host if this process is inside a sandbox that has `--delegate`. Returns the exit
/// status.
fn run(command: arguments::Command) -> Result<u8> {
    if let Err(error) = debug_log::start_if_asked() {
        print_dead_end_for_env();
        return Err(error);
    }
    match std::env::var(doors::DELEGATE_VARIABLE) {
        Ok(address) if !address.is_empty() => commands::delegation::send_to_host(&address, command),
        _ => commands::dispatch(command),
    }
}

/// Prints what clap has to say, and returns the exit status. To clap, a request for help is an error too.
fn show_help_or_usage_error(error: clap::Error) -> u8 {
    let error = arguments::with_grouped_help().try_get_matches().err().unwrap_or(error);
    let _ = error.print();
    if !error.use_stderr() {
        return 0;
    }
    print_dead_end_for_env();
    FAILED
}

/// If the command is `gabion env`, prints variables that lead the SDKs nowhere. Its output is evaluated even when it fails,
/// and with no variables the SDKs would go to E2B's own cloud.
fn print_dead_end_for_env() {
    if std::env::args_os().nth(1).is_some_and(|word| word == "env") {
        let _ = commands::serve::print_exports(gabion_api::dead_end_variables());
    }
}
