mod doctor;
mod log;
mod manage;
mod project;
mod review;
mod run;
mod summary;
mod why;

use std::io::Write;
use std::path::PathBuf;

use clap::CommandFactory;
use gabion_base::{Context, Result};
use gabion_store::Store;

use crate::arguments::{Arguments, Command};
use crate::say;

/// Returns the exit status.
pub fn dispatch(command: Command) -> Result<u8> {
    match command {
        Command::Run(arguments) => run::run(*arguments),
        Command::Diff(arguments) => review::diff(&arguments).map(|()| 0),
        Command::Apply(arguments) => review::apply(&arguments),
        Command::Log(arguments) => log::log(&arguments).map(|()| 0),
        Command::Ls(arguments) => manage::ls(&arguments).map(|()| 0),
        Command::Rm(arguments) => manage::rm(&arguments),
        Command::Prune(arguments) => manage::prune(&arguments).map(|()| 0),
        Command::Why(arguments) => why::why(*arguments).map(|()| 0),
        Command::Init => project::init().map(|()| 0),
        Command::Trust(arguments) => project::trust(&arguments).map(|()| 0),
        Command::Doctor(format) => doctor::doctor(&format),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "gabion", &mut script);
            say::report(|out| out.write_all(&script)).map(|()| 0)
        }
    }
}

fn current_directory() -> Result<PathBuf> {
    std::env::current_dir().cannot("find the current directory")
}

/// The store, for a command that reads what sandboxes wrote.
fn store_for_review() -> Result<Store> {
    let store = Store::open()?;
    // Without it, only a file that the sandbox made unreadable is out of reach, and the error says so.
    let _ = gabion_engine::reach_own_files();
    Ok(store)
}
