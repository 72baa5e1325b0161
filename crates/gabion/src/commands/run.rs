//! `run`: runs a command in a new sandbox, and then deals with its changes.

use gabion_base::Result;
use gabion_engine::EXTENSIONS;
use gabion_engine::operation::prepare_to_read_sandboxes;
use gabion_engine::{Afterwards, Run, SandboxOptions, report, sandboxes};
use gabion_store::Store;

use super::{agents, apply, diff, summary};
use crate::attach::{self, Attachment, CommandEnd};
use crate::progress::ImageProgress;
use crate::{arguments, ask, say};

/// Returns the command's exit status, or that of the apply that `--apply` led to.
pub fn run(store: &Store, arguments: arguments::Run) -> Result<u8> {
    let arguments::New { name, workdir: directory, snapshot, quiet, policy } = arguments.new;
    let selection = SandboxOptions { program: arguments.command.first().cloned(), ..policy.into() };
    let progress = ImageProgress { is_quiet: quiet };
    let prepare =
        || gabion_engine::prepare(store, EXTENSIONS, selection.clone(), snapshot.as_deref(), &progress);
    let (mut config, mut past) = prepare()?;
    if !quiet {
        let has_logged_in = agents::offer_login(store, &config, &arguments.command)?;
        if has_logged_in {
            (config, past) = prepare()?;
        }
    }
    say::warn_about_settings(&config);
    let attachment = Attachment::new(config.isolation())?.showing_progress(!quiet);
    let run = Run {
        memory: None,
        command: config.command(arguments.entrypoint, arguments.command)?,
        config,
        name,
        directory,
        stdio: attachment.stdio(),
        is_input_null: attach::is_input_null(),
        afterwards: if arguments.rm { Afterwards::Remove } else { Afterwards::KeepForReview },
        past,
    };
    let supervisor = gabion_engine::start(store, &run)?;
    let CommandEnd { summary: ended, interrupt } = attachment.relay(supervisor, |started| {
        for warning in report::start_warnings(started) {
            say::line(warning);
        }
        if !quiet {
            say::lines(report::banner(&run.config, started));
        }
    })?;

    let has_work = ended.kept && ended.changes.has_work() && ended.error.is_none();
    let will_apply = has_work && arguments.apply && ended.code == 0;
    let is_interactive = || rustix::termios::isatty(rustix::stdio::stdout()) && ask::is_possible();
    let will_ask = has_work && !will_apply && !quiet && interrupt.is_none() && is_interactive();
    summary::print_for_run(run.config.mode(), &ended, quiet, !will_apply && !will_ask);
    if has_work && arguments.apply && !will_apply {
        say::line(format!(
            "nothing was applied, because the command failed; to apply it anyway: gabion apply {}",
            ended.name
        ));
    }
    if let Some(interrupt) = interrupt {
        interrupt.pass_on();
    }
    if will_apply {
        prepare_to_read_sandboxes(store);
        return apply::apply_after_run(store, ended.name);
    }
    if will_ask {
        prepare_to_read_sandboxes(store);
        ask_what_next(store, &ended.name);
    }
    Ok(ended.code)
}

/// Asks what to do with the changes until the sandbox has been dealt with. The run's exit status stays the command's,
/// whatever comes of this.
fn ask_what_next(store: &Store, name: &str) {
    ask::discard_typed_input();
    loop {
        match ask_once(store, name) {
            Ok(true) => return,
            Ok(false) => {}
            Err(error) => say::error(&error),
        }
    }
}

/// Returns whether the sandbox has been dealt with.
fn ask_once(store: &Store, name: &str) -> Result<bool> {
    match ask::choice("        [d]iff, [a]pply, [k]eep, [r]emove?", &["diff", "apply", "keep", "remove"]) {
        Some('d') => {
            diff::show(&sandboxes::StoredSandbox::open(store, name)?, &arguments::Diff::default())?;
            return Ok(false);
        }
        Some('a') => {
            apply::apply_and_ask_about_held_back(store, name.to_owned())?;
        }
        Some('r') => {
            // Unlike `rm --force`, this keeps what the sandbox left outside the project, as the summary has promised.
            sandboxes::remove(store, name, true, |_| true)?;
            say::line(format!("removed {name}"));
        }
        _ => say::line(gabion_engine::report::next_steps(name)),
    }
    Ok(true)
}
