//! `exec`, `shell` and `attach`: run a command in a sandbox that is up, or come back to one.

use std::ffi::OsString;
use std::io::Write;

use gabion_base::channel::Channel;
use gabion_base::{Error, Result, text};
use gabion_engine::EXTENSIONS;
use gabion_engine::sandboxes::StoredSandbox;
use gabion_engine::{CommandStatus, Started, Task, report};
use gabion_guest::protocol::Work;
use gabion_policy::units::parse_duration;
use gabion_policy::{Isolation, Variable};
use gabion_store::{Store, StoredPath};

use super::summary;
use crate::attach::{self, Attachment, CommandEnd};
use crate::{arguments, ask, say};

pub fn shell(store: &Store, arguments: arguments::Shell) -> Result<u8> {
    let tier = StoredSandbox::open(store, &arguments.name)?.record.isolation;
    exec(store, shell_as_exec(arguments, tier)?)
}

/// Turns the arguments of `shell` into those of the `exec` that starts the shell.
pub(super) fn shell_as_exec(arguments: arguments::Shell, tier: Isolation) -> Result<arguments::Exec> {
    let is_typed = rustix::termios::isatty(rustix::stdio::stdin());
    let command = gabion_engine::shell::command(&arguments.name, tier, is_typed)?;
    let arguments::Shell { name, options } = arguments;
    Ok(arguments::Exec { name, command, detach: false, tty: false, interactive: false, options })
}

/// Returns the task to send to the supervisor, and the attachment that will relay its streams.
pub(super) fn prepare_task(arguments: &arguments::Exec, tier: Isolation) -> Result<(Task, Attachment)> {
    let options = &arguments.options;
    let timeout =
        options.timeout.as_deref().map(parse_duration).transpose().map_err(|error| error.at("--timeout"))?;
    let attachment = if arguments.detach { Attachment::without_terminal() } else { Attachment::new(tier)? };
    let stdio = attachment.stdio_for_exec(arguments.tty, arguments.detach);
    let task = Task {
        label: None,
        work: Work::Program(arguments.command.clone()),
        environment: environment(&options.env, stdio.terminal.is_some())?,
        directory: options.workdir.clone().map(StoredPath),
        stdio,
        // A detached command gets its input from whoever attaches later.
        is_input_null: !arguments.detach && attach::is_input_null(),
        timeout,
        user: options.user.clone(),
        is_detached: arguments.detach,
    };
    Ok((task, attachment))
}

/// Returns `NAME=VALUE` for each `--env`, after the variables that describe the terminal. A name alone takes this process's
/// value, and is left out if that has none.
fn environment(env_flags: &[String], has_terminal: bool) -> Result<Vec<OsString>> {
    let mut variables = if has_terminal { vec!["TERM", "COLORTERM"] } else { Vec::new() };
    variables.extend(env_flags.iter().map(String::as_str));
    let mut assignments = Vec::new();
    for variable in variables {
        let Variable { name, value } = Variable::parse(variable).map_err(|error| error.at("--env"))?;
        if let Some(value) = value.map(OsString::from).or_else(|| std::env::var_os(&name)) {
            let mut assignment = OsString::from(format!("{name}="));
            assignment.push(value);
            assignments.push(assignment);
        }
    }
    Ok(assignments)
}

pub fn exec(store: &Store, arguments: arguments::Exec) -> Result<u8> {
    let mut stored = StoredSandbox::open(store, &arguments.name)?;
    let options = &arguments.options;
    let (task, attachment) = prepare_task(&arguments, stored.record.isolation)?;
    let agent = arguments.command.first().and_then(|program| gabion_engine::agents::for_command(program));
    let (channel, started) = stored.run(EXTENSIONS, task, say::warn_about_settings)?;
    summary::warn_stale(&started, options.quiet);
    if let Some(agent) = agent
        && !started.agents.contains(&agent)
        && !options.quiet
    {
        say::lines([
            format!("{} does not have the hosts, settings and key of {agent}", started.name),
            format!("fix: create it with --agent {agent}"),
        ]);
    }
    if arguments.detach {
        say::report(|out| writeln!(out, "{}", started.command))?;
        return Ok(0);
    }
    follow(attachment, channel, &started, options.quiet)
}

pub fn attach(store: &Store, arguments: &arguments::Attach) -> Result<u8> {
    let stored = StoredSandbox::open(store, &arguments.name)?;
    let status = stored.status()?.ok_or_else(|| stored.not_running())?;
    let command = choose_command(&status.commands, arguments)?;
    let attachment = if command.has_terminal {
        Attachment::new(stored.record.isolation)?
    } else {
        Attachment::without_terminal()
    };
    let (channel, started) = stored.attach(command.id)?;
    if command.has_terminal && ask::is_possible() {
        say::line(format!("attached to command {}; Ctrl-P and then Ctrl-Q leaves it running", command.id));
    }
    follow(attachment.resumed(), channel, &started, false)
}

/// Finds the command with the given number. Without one it takes the latest, and prefers those that are detached.
fn choose_command<'a>(
    commands: &'a [CommandStatus],
    arguments: &arguments::Attach,
) -> Result<&'a CommandStatus> {
    let attachable = commands.iter().rev().filter(|command| command.id > 0);
    let found = match arguments.number {
        Some(number) => attachable.clone().find(|command| command.id == number),
        None => attachable.clone().min_by_key(|command| command.is_attached),
    };
    if let Some(command) = found {
        return Ok(command);
    }
    let name = &arguments.name;
    let message = match arguments.number {
        Some(number) => format!("{name} has no command {number}"),
        None => format!("{name} has no command to attach to"),
    };
    let others: Vec<String> =
        attachable.map(|command| format!("{} ({})", command.id, text::command_line(&command.argv))).collect();
    let fix = if others.is_empty() {
        format!("start one with: gabion exec --detach {name} -- CMD")
    } else {
        format!("it has {}", others.join(", "))
    };
    Err(Error::new(message).fix(fix))
}

/// Relays a command of a lasting sandbox until it ends or the user detaches, and returns the exit status.
pub(super) fn follow(attachment: Attachment, channel: Channel, started: &Started, quiet: bool) -> Result<u8> {
    let Some(CommandEnd { summary: ended, interrupt }) = attachment.follow(channel, started)? else {
        say::line(report::how_to_come_back(started));
        return Ok(0);
    };
    summary::print_for_exec(&ended, quiet);
    if let Some(interrupt) = interrupt {
        interrupt.pass_on();
    }
    Ok(ended.code)
}
