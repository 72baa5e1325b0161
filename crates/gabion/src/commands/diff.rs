//! `diff`.

use clap::ColorChoice;
use gabion_base::Result;
use gabion_engine::operation::{DiffForm, DiffRequest, Operation};
use gabion_engine::report::DiffJson;
use gabion_engine::sandboxes::StoredSandbox;
use gabion_store::Store;

use super::choose;
use crate::frontend::TerminalFrontend;
use crate::{arguments, say};

pub fn diff(store: &Store, arguments: &arguments::Diff) -> Result<()> {
    let stored = match &arguments.name {
        Some(name) => choose::named(store, name)?,
        None => choose::candidates(store)?.pop(),
    };
    if let Some(stored) = stored {
        return show(&stored, arguments);
    }
    if arguments.format.json {
        return say::json(&DiffJson { name: arguments.name.clone(), ..DiffJson::default() });
    }
    match &arguments.name {
        Some(name) => say::line(format!("{name}: no changes")),
        None => say::line("no sandbox of this project has changes"),
    }
    Ok(())
}

/// Shows the changes of this sandbox, whatever name the arguments have.
pub fn show(stored: &StoredSandbox, arguments: &arguments::Diff) -> Result<()> {
    let is_for_terminal = rustix::termios::isatty(rustix::stdio::stdout());
    let request = DiffRequest {
        name: stored.sandbox.name.clone(),
        id: Some(stored.record.id.clone()),
        paths: arguments.paths.clone(),
        shows_ignored: arguments.ignored,
        form: form(arguments),
        has_colours: uses_colours(arguments.color, is_for_terminal && !arguments.patch),
        is_for_terminal,
    };
    let mut frontend = TerminalFrontend::default();
    frontend.uses_pager = !arguments.no_pager;
    frontend.execute(&stored.store, Operation::Diff(request))?;
    Ok(())
}

/// Returns the form that the flags ask for.
pub fn form(arguments: &arguments::Diff) -> DiffForm {
    if arguments.format.json {
        DiffForm::Json
    } else if arguments.name_only {
        DiffForm::Names
    } else if arguments.patch {
        DiffForm::Patch
    } else if arguments.stat {
        DiffForm::Stat
    } else {
        DiffForm::Full
    }
}

pub fn uses_colours(choice: ColorChoice, is_terminal: bool) -> bool {
    let is_unwanted = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty())
        || std::env::var_os("TERM").is_some_and(|name| name == "dumb");
    match choice {
        ColorChoice::Always => true,
        ColorChoice::Auto => is_terminal && !is_unwanted,
        ColorChoice::Never => false,
    }
}
