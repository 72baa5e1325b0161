//! The command line inside a parent sandbox. It has no state of its own, and asks the host for everything but the writing of
//! the parent's files.

use std::ffi::OsString;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use clap::ColorChoice;
use gabion_base::channel::Channel;
use gabion_base::text::{self, count};
use gabion_base::{Context, Error, Result};
use gabion_engine::delegation::{
    self, ChangesRequest, ChildDiffRequest, ChildRequest, Reply, Request, VERSION,
};
use gabion_engine::report::{lossy_path, some_of};
use gabion_engine::{SandboxOptions, Started, SupervisorReply};
use gabion_policy::paths::{below, normalize};
use gabion_policy::{Isolation, Key, Variable, WorkspaceMode};
use gabion_review::ChildImport;
use gabion_store::StoredPath;
use serde::Serialize;

use super::{current_directory, diff, exec, log, summary};
use crate::arguments::{self, Command};
use crate::attach::{self, Attachment, CommandEnd};
use crate::say::{self, FAILED};

/// A reply may be this large because an offer has two versions of a file.
const MAX_REPLY_SIZE: usize = 130 << 20;
const MAX_LISTED_CONFLICTS: usize = 10;

/// What `create --json` prints inside a sandbox.
#[derive(Serialize)]
struct CreatedJson {
    id: String,
    name: String,
}

/// What `apply --json` prints inside a sandbox.
#[derive(Serialize)]
struct AppliedJson<'a> {
    applied: Vec<ChangeJson>,
    conflicts: Vec<ConflictJson>,
    /// This is always empty, and is there because `apply --json` has it on the host.
    history: [(); 0],
    name: &'a str,
    removed: bool,
}

#[derive(Serialize)]
struct ChangeJson {
    kind: &'static str,
    path: String,
}

#[derive(Serialize)]
struct ConflictJson {
    /// This is always null, and is there because `apply --json` has it on the host.
    copy: Option<String>,
    path: String,
}

/// Has the host at `address` run a command, and returns the exit status.
pub fn send_to_host(address: &str, command: Command) -> Result<u8> {
    gabion_base::tree::disable_openat2();
    let host = Host { address };
    match command {
        Command::Run(arguments) => host.run(*arguments),
        Command::Create(arguments) => host.create(*arguments),
        Command::Exec(arguments) => host.exec(&arguments),
        Command::Shell(arguments) => host.exec(&exec::shell_as_exec(arguments, Isolation::Process)?),
        Command::Apply(arguments) => host.apply(&arguments),
        Command::Diff(arguments) => host.diff(&arguments),
        Command::Ls(arguments::Ls { all: _, format }) => {
            host.run_command(delegation::Command::List { is_json: format.json })
        }
        Command::Log(arguments) => host.run_command(delegation::Command::Log(log::request(arguments))),
        Command::Allow(arguments::Rules { name, rules }) => {
            host.run_command(delegation::Command::Allow { name, rules })
        }
        Command::Deny(arguments::Rules { name, rules }) => {
            host.run_command(delegation::Command::Deny { name, rules })
        }
        Command::Stop(arguments::Stop { sandboxes, timeout }) => {
            host.run_command(delegation::Command::Stop { names: sandboxes.names, timeout })
        }
        Command::Start(arguments::Names { names }) => host.run_command(delegation::Command::Start { names }),
        Command::Rm(arguments::Rm { names, force }) => {
            host.run_command(delegation::Command::Remove { names, force })
        }
        _ => Err(Error::new("that command is not available inside a sandbox")
            .fix("use run, create, exec, shell, ls, diff, apply, log, allow, deny, stop, start and rm")),
    }
}

/// The host, as a parent reaches it. Each request has a connection of its own.
struct Host<'a> {
    address: &'a str,
}

impl Host<'_> {
    /// Connects, checks that the host has this version, and sends the request.
    fn send_request(&self, request: &Request) -> Result<Channel> {
        gabion_jail::sys::use_built_in_resolver();
        let socket = std::net::TcpStream::connect(self.address)
            .cannot(&format!("reach the host at {}", text::escape(self.address)))
            .map_err(|error| error.fix("outside a sandbox that has --delegate, unset GABION_DELEGATE"))?;
        let _ = socket.set_nodelay(true);
        let mut channel = Channel::new(OwnedFd::from(socket).into(), MAX_REPLY_SIZE);
        match channel.send(&VERSION).and_then(|()| channel.receive()) {
            Ok(Some(VERSION)) => {
                channel.send(request).cannot("reach the host")?;
                Ok(channel)
            }
            Ok(Some(_)) => Err(Error::new("another version of Gabion started this sandbox")
                .fix("use /dev/gabion/bin/gabion")),
            _ => Err(Error::new("the host is answering 64 commands of this sandbox already")
                .fix("wait for one to end")),
        }
    }

    /// Asks where this sandbox has the project.
    fn project_path(&self) -> Result<PathBuf> {
        let mut channel = self.send_request(&Request::Project)?;
        match receive_reply(&mut channel)? {
            Reply::Project(path) => Ok(path.0),
            _ => Err(unexpected_reply()),
        }
    }

    /// Has the host run a command, prints its output, and returns its exit status.
    fn run_command(&self, command: delegation::Command) -> Result<u8> {
        let mut channel = self.send_request(&Request::Command(command))?;
        loop {
            match receive_reply(&mut channel)? {
                Reply::Output(bytes) => {
                    let written = std::io::stdout().write_all(&bytes);
                    if written.is_err() {
                        return Ok(0);
                    }
                    let _ = std::io::stdout().flush();
                }
                Reply::Notice(lines) => say::lines(lines),
                Reply::Ended { has_succeeded } => return Ok(if has_succeeded { 0 } else { FAILED }),
                _ => return Err(unexpected_reply()),
            }
        }
    }

    fn diff(&self, arguments: &arguments::Diff) -> Result<u8> {
        self.run_command(delegation::Command::Diff(ChildDiffRequest {
            name: arguments.name.clone(),
            paths: relative_to_project(&arguments.paths, &self.project_path()?)?,
            shows_ignored: arguments.ignored,
            form: diff::form(arguments),
            has_colours: arguments.color == ColorChoice::Always,
        }))
    }

    /// Returns the connection, which goes on with the messages of the child's supervisor, and the child's mode.
    fn start_child(&self, request: ChildRequest) -> Result<(Channel, WorkspaceMode)> {
        let mut channel = self.send_request(&Request::New(Box::new(request)))?;
        match receive_reply(&mut channel)? {
            Reply::Made(mode) => Ok((channel, mode)),
            _ => Err(unexpected_reply()),
        }
    }

    fn create(&self, arguments: arguments::Create) -> Result<u8> {
        let (mut channel, _mode) = self.start_child(lasting_child_request(arguments.new)?)?;
        let Started { name, id, .. } = receive_started(&mut channel)?;
        drop(channel);
        if arguments.format.json {
            say::json(&CreatedJson { id, name })?;
        } else {
            say::report(|out| writeln!(out, "{name}"))?;
        }
        Ok(0)
    }

    fn run(&self, arguments: arguments::Run) -> Result<u8> {
        let arguments::Run { command, entrypoint, rm, apply, new } = arguments;
        let command: Vec<OsString> =
            entrypoint.into_iter().filter(|word| !word.is_empty()).chain(command).collect();
        if command.is_empty() {
            return Err(Error::new("there is no command to run").fix("give one, as in: gabion run -- sh"));
        }
        let attachment = Attachment::new(Isolation::Process)?;
        let quiet = new.quiet;
        let lasting = lasting_child_request(new)?;
        let (channel, mode) = self.start_child(ChildRequest {
            command,
            stdio: attachment.stdio(),
            is_input_null: attach::is_input_null(),
            is_removed_afterwards: rm,
            ..lasting
        })?;
        let CommandEnd { summary: ended, interrupt } = attachment.relay(channel, |started| {
            if !quiet {
                say::line(format!("{}: a child of this sandbox, with a copy of its files", started.name));
            }
        })?;
        let will_apply =
            apply && ended.kept && ended.changes.has_work() && ended.code == 0 && ended.error.is_none();
        summary::print_for_run(mode, &ended, quiet, !will_apply);
        if let Some(interrupt) = interrupt {
            interrupt.pass_on();
        }
        if will_apply {
            return self
                .import_changes(&arguments::Apply { name: Some(ended.name), ..Default::default() }, false);
        }
        Ok(ended.code)
    }

    fn exec(&self, arguments: &arguments::Exec) -> Result<u8> {
        let (task, attachment) = exec::prepare_task(arguments, Isolation::Process)?;
        let mut channel = self.send_request(&Request::Exec(arguments.name.clone(), Box::new(task)))?;
        let _attached = receive_reply(&mut channel)?;
        let started = receive_started(&mut channel)?;
        if arguments.detach {
            say::report(|out| writeln!(out, "{}", started.command))?;
            return Ok(0);
        }
        exec::follow(attachment, channel, &started, arguments.options.quiet)
    }

    fn apply(&self, arguments: &arguments::Apply) -> Result<u8> {
        if arguments.interactive {
            return Err(
                Error::new("--interactive is not available inside a sandbox").fix("name the paths after --")
            );
        }
        self.import_changes(arguments, true)
    }

    /// Writes a child's changes into this sandbox's project, unless any of them conflicts. Returns the exit status.
    ///
    /// Without `lists_changes`, standard output is left to the child's command.
    fn import_changes(&self, arguments: &arguments::Apply, lists_changes: bool) -> Result<u8> {
        let project = self.project_path()?;
        let mut import = ChildImport::new(&project, arguments.prefer.map(Into::into))?;
        let mut channel = self.send_request(&Request::Offers(ChangesRequest {
            name: arguments.name.clone(),
            paths: relative_to_project(&arguments.paths, &project)?,
            has_ignored: arguments.ignored,
        }))?;
        let name = loop {
            match receive_reply(&mut channel)? {
                Reply::Offer(offer) => import.consider(offer)?,
                Reply::Offered(name) => break name,
                _ => return Err(unexpected_reply()),
            }
        };
        if !import.conflicts.is_empty() {
            report_conflicts(&name, &import.conflicts, arguments.format.json)?;
            return Ok(FAILED);
        }

        let mut is_removed = false;
        if !arguments.dry_run {
            import.carry_out()?;
            channel.send(&true).cannot("reach the host")?;
            is_removed = matches!(receive_reply(&mut channel)?, Reply::Settled(true));
        }
        if arguments.format.json {
            let applied = import
                .steps()
                .map(|(path, kind)| ChangeJson { kind: kind.name(), path: lossy_path(path) })
                .collect();
            say::json(&AppliedJson {
                applied,
                conflicts: Vec::new(),
                history: [],
                name: &name,
                removed: is_removed,
            })?;
        } else if lists_changes {
            say::report(|out| {
                for (path, kind) in import.steps() {
                    writeln!(out, "{:8}  {}", kind.name(), text::path(path))?;
                }
                Ok(())
            })?;
        }
        let verb = if arguments.dry_run { "would apply" } else { "applied" };
        say::line(format!("{verb} {} of {name} to this sandbox", count(import.steps().count(), "change")));
        Ok(0)
    }
}

fn report_conflicts(child_name: &str, paths: &[PathBuf], is_json: bool) -> Result<()> {
    if is_json {
        let conflicts =
            paths.iter().map(|path| ConflictJson { copy: None, path: lossy_path(path) }).collect();
        say::json(&AppliedJson {
            applied: Vec::new(),
            conflicts,
            history: [],
            name: child_name,
            removed: false,
        })?;
    }
    let listed: Vec<String> = paths.iter().take(MAX_LISTED_CONFLICTS).map(|path| text::path(path)).collect();
    say::lines([
        format!(
            "nothing was applied, as this sandbox has changed these too: {}",
            some_of(&listed, paths.len())
        ),
        "fix: add --prefer sandbox for the child's versions, or --prefer host for these".to_owned(),
    ]);
    Ok(())
}

/// Receives the host's next reply, and returns [`Reply::Failed`] as an error.
fn receive_reply(channel: &mut Channel) -> Result<Reply> {
    match channel.receive().cannot("hear the host")? {
        Some(Reply::Failed(error)) => Err(error),
        Some(reply) => Ok(reply),
        None => Err(unexpected_reply()),
    }
}

fn receive_started(channel: &mut Channel) -> Result<Started> {
    match channel.receive().cannot("hear the host")? {
        Some(SupervisorReply::Started(started)) => Ok(started),
        _ => Err(unexpected_reply()),
    }
}

fn unexpected_reply() -> Error {
    Error::new("the host broke off its answer")
}

/// Makes paths relative to the project. They start from the current directory, or from the project if that is outside it.
fn relative_to_project(paths: &[PathBuf], project: &Path) -> Result<Vec<PathBuf>> {
    let current = current_directory()?;
    let start = if current.starts_with(project) { current.as_path() } else { project };
    let mut relative_paths = Vec::new();
    for path in paths {
        let absolute = normalize(&start.join(path));
        let Some(relative) = below(&absolute, project) else {
            return Err(Error::new(format!("{} is not in the project", text::path(path))));
        };
        relative_paths.push(relative.to_owned());
    }
    Ok(relative_paths)
}

/// Returns the request for a child that has no command. `run` adds its command to it.
fn lasting_child_request(new: arguments::New) -> Result<ChildRequest> {
    let arguments::New { name, workdir, snapshot, quiet: _, policy } = new;
    let SandboxOptions { workspace, flags, .. } = policy.into();
    let refuse = |flag: &str| {
        Error::new(format!("{flag} is more than the parent has: a child starts from its parent's files"))
            .fix("leave it out")
    };
    if snapshot.is_some() {
        return Err(refuse("--snapshot"));
    }
    if workspace.is_some() {
        return Err(refuse("--workspace"));
    }
    let current = current_directory().ok();
    let directory = match workdir {
        Some(named) if named.starts_with("~") => Some(named),
        named => current.map(|current| current.join(named.unwrap_or_default())),
    };
    Ok(ChildRequest {
        name,
        flags: flags.into_iter().filter_map(|(key, value)| resolve_flag(key, value)).collect(),
        command: Vec::new(),
        directory: directory.map(StoredPath),
        stdio: Default::default(),
        is_input_null: true,
        is_removed_afterwards: false,
    })
}

/// Returns a flag's name and value for the host. `-e NAME` is given its value here, so that it passes on the parent's and
/// never the host's. It is left out if the parent has none.
fn resolve_flag(key: Key, value: String) -> Option<(String, String)> {
    let value = match Variable::parse(&value) {
        Ok(Variable { name, value: None }) if key == Key::Env => {
            format!("{name}={}", std::env::var(&name).ok()?)
        }
        _ => value,
    };
    Some((key.name().to_owned(), value))
}
