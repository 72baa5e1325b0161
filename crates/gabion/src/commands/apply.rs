//! `apply`: asks the user what has to be asked, and then has the engine do it.

use gabion_base::Result;
use gabion_engine::operation::{ApplyOutput, ApplyRequest, Operation, Outcome, Resolution, paths_in_project};
use gabion_engine::report::ApplyJson;
use gabion_engine::sandboxes::StoredSandbox;
use gabion_review::{IgnoredFiles, Selection};
use gabion_store::Store;

use super::choose::{self, AskAbout};
use super::merge_tool;
use crate::frontend::TerminalFrontend;
use crate::say::{self, FAILED};
use crate::{arguments, ask};

pub fn apply(store: &Store, arguments: &arguments::Apply) -> Result<u8> {
    let stored = match &arguments.name {
        Some(name) => choose::named(store, name)?,
        None => choose::sandbox_to_apply(store, arguments)?,
    };
    let Some(stored) = stored else {
        say::line("there is nothing to apply");
        if arguments.format.json {
            say::json(&ApplyJson { name: arguments.name.clone(), ..ApplyJson::default() })?;
        }
        return Ok(0);
    };
    stored.refuse_child("apply")?;

    let mut request = ApplyRequest {
        name: stored.sandbox.name.clone(),
        id: Some(stored.record.id.clone()),
        paths: arguments.paths.clone(),
        ignored: if arguments.ignored { IgnoredFiles::All } else { IgnoredFiles::IfNamed },
        dry_run: arguments.dry_run,
        asks_about_unseen: ask::is_possible()
            && !arguments.dry_run
            && !arguments.interactive
            && !arguments.format.json,
        prefer: arguments.prefer.map(Into::into),
        output: if arguments.format.json { ApplyOutput::Json } else { ApplyOutput::List },
        ..ApplyRequest::default()
    };
    let paths = paths_in_project(&arguments.paths, &stored)?;
    let selection = Selection { paths: &paths, ignored: request.ignored };
    if arguments.interactive {
        request.answers = Some(choose::ask_about_changes(&stored, &selection, AskAbout::Everything)?);
    }
    if let Some(tool) = &arguments.tool {
        request.resolution = merge_tool::resolve(&stored, &selection, tool.as_deref())?;
    } else if arguments.markers {
        request.resolution = Resolution::Markers;
    }
    execute(store, request)
}

/// For `run --apply`. Standard output is left to the sandbox's command.
pub fn apply_after_run(store: &Store, name: String) -> Result<u8> {
    execute(store, ApplyRequest { name, output: ApplyOutput::Nothing, ..ApplyRequest::default() })
}

/// For the question at the end of a run. Each held-back file and ref is shown, and comes along if the user agrees.
pub fn apply_and_ask_about_held_back(store: &Store, name: String) -> Result<u8> {
    let selection = Selection { paths: &[], ignored: IgnoredFiles::IfNamed };
    let stored = StoredSandbox::open(store, &name)?;
    let answers = choose::ask_about_changes(&stored, &selection, AskAbout::HeldBack)?;
    execute(
        store,
        ApplyRequest { name, id: Some(stored.record.id), answers: Some(answers), ..ApplyRequest::default() },
    )
}

/// Returns the exit status.
fn execute(store: &Store, request: ApplyRequest) -> Result<u8> {
    let frontend = TerminalFrontend::new(matches!(request.output, ApplyOutput::Json));
    match frontend.execute(store, Operation::Apply(request))? {
        Outcome::Applied { is_complete: true } => Ok(0),
        Outcome::Applied { is_complete: false } => Ok(FAILED),
        _ => Err(Outcome::unexpected()),
    }
}
