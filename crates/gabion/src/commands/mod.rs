//! Runs each command: [`dispatch`] opens the store, and calls the module that has the command.

mod agents;
mod apply;
mod choose;
mod console;
mod copy;
pub mod delegation;
mod diff;
mod doctor;
mod exec;
mod images;
mod inspect;
mod keys;
mod lifecycle;
mod log;
mod manage;
mod mcp;
mod merge_tool;
mod prepare;
mod project;
mod rules;
mod run;
pub mod serve;
mod snapshots;
mod summary;
mod sync;
mod undo;
mod why;
mod workstation;

use std::io::Write;

use clap::CommandFactory;
use gabion_base::Result;
use gabion_engine::operation::{self, Operation, current_directory, prepare_to_read_sandboxes};
use gabion_store::Store;

use crate::arguments::{self, Arguments, Command};
use crate::frontend::{TerminalFrontend, perform};
use crate::say::{self, FAILED};

use rules::RuleKind;

/// Runs a command on the host, and returns its exit status.
pub fn dispatch(command: Command) -> Result<u8> {
    let result = match command {
        Command::Run(arguments) => return run::run(&store()?, *arguments),
        Command::Create(arguments) => lifecycle::create(&store()?, *arguments),
        Command::Exec(arguments) => return exec::exec(&store()?, arguments),
        Command::Shell(arguments) => return exec::shell(&store()?, arguments),
        Command::Attach(arguments) => return exec::attach(&store()?, &arguments),
        Command::Cp(arguments) => copy::copy(&store_following_moves()?, &arguments),
        Command::Sync(arguments) => return sync::sync(&store()?, &arguments),
        Command::Diff(arguments) => diff::diff(&store_for_review()?, &arguments),
        Command::Apply(arguments) => return apply::apply(&store_for_review()?, &arguments),
        Command::Undo(arguments) => undo::undo(&store_for_review()?, &arguments),
        Command::Log(arguments) => log::log(&store()?, arguments),
        Command::Ls(arguments) => manage::ls(&store_for_review()?, &arguments),
        Command::Inspect(arguments) => inspect::inspect(&store_for_review()?, &arguments),
        Command::Stats(arguments) => inspect::stats(&store_for_review()?, &arguments),
        Command::Stop(arguments) => return lifecycle::stop(&store()?, &arguments),
        Command::Start(arguments) => {
            return Ok(perform_for_each(&store_following_moves()?, &arguments.names, |name| {
                Operation::Start { name }
            }));
        }
        Command::Pause(arguments) => {
            return Ok(perform_for_each(&store()?, &arguments.names, |name| Operation::Pause { name }));
        }
        Command::Resume(arguments) => {
            return Ok(perform_for_each(&store()?, &arguments.names, |name| Operation::Resume { name }));
        }
        Command::Reset(arguments) => {
            let arguments::Reset { name, force } = arguments;
            perform(&store_for_review()?, Operation::Rollback { name, snapshot: None, force })
        }
        Command::Snapshot(arguments) => snapshots::snapshot(&store_for_review()?, &arguments),
        Command::Snapshots(arguments) => return snapshots::snapshots(&store_for_review()?, &arguments),
        Command::Rollback(arguments) => {
            let arguments::Rollback { name, snapshot, force } = arguments;
            perform(&store_for_review()?, Operation::Rollback { name, snapshot: Some(snapshot), force })
        }
        Command::Fork(arguments) => snapshots::fork(&store_for_review()?, &arguments),
        Command::Image { command } => return images::image(&store()?, command),
        Command::Rm(arguments) => return manage::rm(&store_for_review()?, &arguments),
        Command::Prune(arguments) => manage::prune(&store_for_review()?, &arguments),
        Command::Why(arguments) => why::why(*arguments),
        Command::Allow(arguments) => rules::change(&store()?, &arguments, RuleKind::Allow),
        Command::Deny(arguments) => rules::change(&store()?, &arguments, RuleKind::Deny),
        Command::Ask(arguments) => rules::ask(&store()?, &arguments),
        Command::Agents(format) => agents::list(&store()?, &format),
        Command::Login(arguments) => agents::login(&store()?, &arguments),
        Command::Logout { agent } => agents::logout(&store()?, &agent),
        Command::Serve(arguments) => serve::serve(store()?, *arguments),
        Command::Env(arguments) => serve::env(&arguments),
        Command::Mcp(arguments) => return mcp::mcp(store()?, *arguments),
        Command::Console(arguments) => console::console(store()?, &arguments),
        Command::Keys { command } => keys::keys(&store()?, command),
        Command::Prepare(arguments) => prepare::prepare(&store()?, arguments),
        Command::Workstation(arguments) => workstation::workstation(&store()?, *arguments),
        Command::Init(arguments) => match &arguments.from {
            Some(name) => project::init_from_log(name),
            None => project::init(),
        },
        Command::Trust(arguments) => project::trust(&arguments),
        Command::Doctor(format) => return doctor::doctor(&format),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "gabion", &mut script);
            say::report(|out| out.write_all(&script))
        }
    };
    result?;
    Ok(0)
}

/// Opens the store, and deals with any apply or undo that was cut short.
fn store() -> Result<Store> {
    let store = Store::open()?;
    operation::recover(&store, &TerminalFrontend::default());
    Ok(store)
}

/// Opens the store for a command that needs to know where a sandbox's project is now.
fn store_following_moves() -> Result<Store> {
    let store = store()?;
    operation::follow_moved_projects(&store, &TerminalFrontend::default());
    Ok(store)
}

/// Opens the store for a command that reads what sandboxes wrote, and needs to know where their projects are now.
fn store_for_review() -> Result<Store> {
    let store = store()?;
    prepare_to_read_sandboxes(&store);
    operation::follow_moved_projects(&store, &TerminalFrontend::default());
    Ok(store)
}

/// Does `work` for each name, also after a failure, and returns the exit status.
fn try_each_name(names: &[String], work: impl Fn(&str) -> Result<()>) -> u8 {
    let mut status = 0;
    for name in names {
        if let Err(error) = work(name) {
            say::error(&error);
            status = FAILED;
        }
    }
    status
}

/// Performs an operation on each named sandbox, also after a failure, and returns the exit status.
fn perform_for_each(store: &Store, names: &[String], operation_for: impl Fn(String) -> Operation) -> u8 {
    try_each_name(names, |name| perform(store, operation_for(name.to_owned())))
}
