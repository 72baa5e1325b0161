//! The host's side: answers one command of a parent sandbox.
//!
//! The parent is not trusted. It can name only its own descendants, and no path or variable of the host's.

use std::ffi::OsString;
use std::io::{PipeReader, Read};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use clap::{ColorChoice, Parser};
use gabion_base::channel::{Channel, wait};
use gabion_base::text::count;
use gabion_base::{Context, Error, Result};
use gabion_engine::EXTENSIONS;
use gabion_engine::family::Parent;
use gabion_engine::sandboxes::State;
use gabion_engine::{Afterwards, Run, Started, SupervisorReply, Task, VERSION};
use gabion_guest::protocol::{Control, Work};
use gabion_jail::sys;
use gabion_policy::Key;
use gabion_review::{HistoryPlan, IgnoredFiles, Selection};
use gabion_store::StoredPath;
use rustix::event::PollFlags;
use rustix::process::{Signal, WaitOptions};
use rustix::thread::UnshareFlags;

use super::{ChangesRequest, ChildRequest, MAX_REQUEST_SIZE, Reply, Request, unavailable_command};
use crate::arguments::{self, Arguments, Command};
use crate::commands::rules::{self, RuleKind};
use crate::commands::{diff, lifecycle, log, manage};
use crate::{FAILED, say};

/// How long the parent may take to send its request, and to write the changes that it was offered.
const TIMEOUT: Duration = Duration::from_secs(120);
/// A child's flags are limited because they are kept in its record.
const MAX_FLAGS: usize = 256;
const MAX_RULE_LENGTH: usize = 1024;

/// Serves one connection from a parent.
pub fn answer(parent: &Parent<'_>, socket: UnixStream) {
    if socket.set_nonblocking(false).is_ok() {
        let _ = socket.set_read_timeout(Some(TIMEOUT));
    }
    gabion_engine::allow_many_descriptors();
    let mut client = Channel::new(socket, MAX_REQUEST_SIZE);
    let received = client.receive::<u32>();
    let sent = client.send(&VERSION);
    let Ok(Some(version)) = received else { return };
    if sent.is_err() {
        return;
    }
    if version == VERSION
        && let Err(error) = handle_request(parent, &mut client)
    {
        let _ = client.send(&Reply::Failed(error));
    }
    // Closing with something unread would reset the connection, and lose the last reply.
    let _ = rustix::net::shutdown(&client, rustix::net::Shutdown::Write);
    while let Ok(Some(_)) = client.receive::<Control>() {}
}

fn handle_request(parent: &Parent<'_>, client: &mut Channel) -> Result<()> {
    let Some(request) = client.receive().cannot("understand the command")? else { return Ok(()) };
    match request {
        Request::New(request) => start_child(parent, *request, client),
        Request::Exec(name, task) => exec(parent, &name, *task, client),
        Request::Offers(request) => offer_changes(parent, &request, client),
        Request::Words(words) => run_with_output_to(client, || run_command_line(parent, words)),
        Request::Project => send_reply(client, &Reply::Project(StoredPath(parent.project().to_owned()))),
    }
}

fn send_reply(client: &mut Channel, reply: &Reply) -> Result<()> {
    client.send(reply).cannot("answer")
}

/// Refuses to give a child `total` flags if that is too many, or any of `rules` that is too long.
fn check_flag_limits<'a>(total: usize, mut rules: impl Iterator<Item = &'a String>) -> Result<()> {
    if total > MAX_FLAGS || rules.any(|rule| rule.len() > MAX_RULE_LENGTH) {
        return Err(Error::new(format!(
            "a child has at most {MAX_FLAGS} flags and rules, and a rule {MAX_RULE_LENGTH} bytes"
        )));
    }
    Ok(())
}

/// Returns the message of a start without what it says about the host, such as the names of hidden files.
fn redact_started(started: Started) -> SupervisorReply {
    let Started { name, id, command, .. } = started;
    SupervisorReply::Started(Started { name, id, command, ..Started::default() })
}

fn start_child(parent: &Parent<'_>, request: ChildRequest, client: &mut Channel) -> Result<()> {
    let ChildRequest { name, flags, command, directory, stdio, is_input_null, is_removed_afterwards } =
        request;
    let rules = flags.iter().filter(|(key, _)| key != Key::Env.name()).map(|(_, value)| value);
    check_flag_limits(flags.len(), rules)?;
    let (lasting, lease) =
        parent.new_child(name.as_deref(), flags, command.first(), directory.map(|path| path.0))?;
    let afterwards = if is_removed_afterwards && !command.is_empty() {
        Afterwards::Remove
    } else {
        Afterwards::KeepForReview
    };
    let run = Run { command, stdio, is_input_null, afterwards, ..lasting };
    let mut child = gabion_engine::start(parent.store, &run)?;
    let started = gabion_engine::hear_start(&mut child, &mut |_, _, _| {})?;
    drop(lease);
    send_reply(client, &Reply::Made(run.config.mode()))?;
    let sent = client.send(&redact_started(started));
    if sent.is_ok() && !run.is_lasting() {
        let _ = relay(client, child);
        gabion_engine::garbage::collect_layers(parent.store, EXTENSIONS);
    }
    Ok(())
}

fn exec(parent: &Parent<'_>, name: &str, task: Task, client: &mut Channel) -> Result<()> {
    // Only a program is accepted, since file calls run as root inside. The task is taken apart whole, so that a field that is
    // added to it has to be thought about here.
    let Task {
        work: work @ Work::Program(_),
        user: None,
        environment,
        directory,
        stdio,
        is_input_null,
        timeout,
        is_detached,
        label: _,
    } = task
    else {
        return Err(Error::new("--user is more than the parent has: a child has its parent's user")
            .fix("leave it out"));
    };
    let task = Task {
        work,
        user: None,
        environment,
        directory,
        stdio,
        is_input_null,
        timeout,
        is_detached,
        label: None,
    };
    let (child, started) = parent.descendant(name)?.run(EXTENSIONS, task, |_| {})?;
    send_reply(client, &Reply::Attached)?;
    let sent = client.send(&redact_started(started));
    if sent.is_ok() && !is_detached {
        let _ = relay(client, child);
    }
    Ok(())
}

/// Relays between the parent and a child's supervisor, until the command ends or either side does. Each message is parsed,
/// so that only those of an attached client pass.
fn relay(client: &mut Channel, mut child: Channel) -> std::io::Result<()> {
    let mut is_client_open = true;
    loop {
        while let Some(control) = client.take::<Control>()? {
            // A failure is ignored, since the child's last messages may still be on the way.
            let _ = child.send(&control);
        }
        while let Some(reply) = child.take()? {
            match reply {
                SupervisorReply::Report(_) => client.send(&reply)?,
                SupervisorReply::Finished(_) | SupervisorReply::Failed(_) | SupervisorReply::Detached => {
                    return client.send(&reply);
                }
                _ => {}
            }
        }
        let client_interest = if is_client_open { Some((client.as_fd(), PollFlags::IN)) } else { None };
        let [client_events, child_events] =
            wait([client_interest, Some((child.as_fd(), PollFlags::IN))], None)?;
        if !client_events.is_empty() {
            is_client_open = client.fill().unwrap_or(false);
            if !is_client_open {
                rustix::net::shutdown(&child, rustix::net::Shutdown::Write)?;
            }
        }
        if !child_events.is_empty() {
            let is_child_open = child.fill()?;
            if !is_child_open {
                return Ok(());
            }
        }
    }
}

/// Sends a child's changes for the parent to apply. If it does, that is recorded, and a child with nothing left is removed.
fn offer_changes(parent: &Parent<'_>, request: &ChangesRequest, client: &mut Channel) -> Result<()> {
    let ChangesRequest { name, paths, has_ignored } = request;
    if name.is_none() && parent.descendants().len() > 1 {
        return Err(
            Error::new(format!("{} has several children", parent.name)).fix("name one; gabion ls lists them")
        );
    }
    let mut child = parent.child(name.as_deref())?;
    child.hold_still()?;
    let mut changes = child.changes()?;
    let name = child.sandbox.name.clone();
    let history = HistoryPlan::new(child.subject(), &mut changes, &[], |_, _| false);
    let ignored = if *has_ignored { IgnoredFiles::All } else { IgnoredFiles::IfNamed };
    let selection = Selection { paths, ignored };
    selection.check_paths(&name, &changes, &history)?;
    let mut offered = 0;
    for offer in changes.offers(|change| selection.covers(change)) {
        send_reply(client, &Reply::Offer(offer?))?;
        offered += 1;
    }
    send_reply(client, &Reply::Offered(name))?;
    let is_applied = matches!(client.receive(), Ok(Some(true)));
    if !is_applied {
        return Ok(());
    }
    changes.note_handed_over(child.subject(), |change| selection.covers(change))?;
    child.log("applied", Some(format!("{} to {}", count(offered, "change"), parent.name)));
    let is_spent = !child.record.lasting
        && child.state() == State::Stopped
        && child.changes()?.count_changes().is_empty()
        && child.child_with_work().is_none();
    if is_spent {
        child.retire(None)?;
        gabion_engine::garbage::collect_layers(parent.store, EXTENSIONS);
    }
    send_reply(client, &Reply::Settled(is_spent))
}

/// Parses and runs a command line of the parent's, with each name resolved among its descendants. Returns the exit status.
///
/// Each struct of arguments is taken apart whole, so that a flag that is added to one has to be thought about here.
fn run_command_line(parent: &Parent<'_>, words: Vec<OsString>) -> Result<u8> {
    let store = parent.store;
    match Arguments::try_parse_from(words).map_err(|error| Error::new(error.to_string()))?.command {
        Command::Ls(arguments::Ls { all: _, format }) => {
            manage::list(&parent.descendants().iter().rev().collect::<Vec<_>>(), &[], format.json)?;
        }
        Command::Diff(arguments) => show_diff(parent, arguments)?,
        Command::Log(arguments::Log { name, types, since, until, tree, follow, format }) => {
            let name = Some(parent.descendant_log_id(name.as_deref())?);
            log::log(store, &arguments::Log { name, types, since, until, tree, follow, format })?;
        }
        Command::Allow(arguments) => add_rules(parent, arguments, RuleKind::Allow)?,
        Command::Deny(arguments) => add_rules(parent, arguments, RuleKind::Deny)?,
        Command::Stop(arguments::Stop { sandboxes: arguments::Names { names }, timeout }) => {
            let sandboxes = arguments::Names { names: full_names(parent, &names)? };
            return lifecycle::stop(store, &arguments::Stop { sandboxes, timeout });
        }
        Command::Start(arguments::Names { names }) => {
            for name in &names {
                parent.start_again(&mut parent.child(Some(name))?)?;
            }
        }
        Command::Rm(arguments::Rm { names, force }) => {
            return manage::rm(store, &arguments::Rm { names: full_names(parent, &names)?, force });
        }
        _ => return Err(unavailable_command()),
    }
    Ok(0)
}

/// Returns the names that these descendants have on the host. Any other name is an error.
fn full_names(parent: &Parent<'_>, names: &[String]) -> Result<Vec<String>> {
    names.iter().map(|name| parent.descendant(name).map(|stored| stored.sandbox.name)).collect()
}

fn show_diff(parent: &Parent<'_>, arguments: arguments::Diff) -> Result<()> {
    let arguments::Diff { name, paths, patch, stat, name_only, ignored, color, no_pager: _, format } =
        arguments;
    let child = match name {
        Some(name) => parent.descendant(&name)?,
        None => parent.child(None)?,
    };
    let color = if color == ColorChoice::Always { color } else { ColorChoice::Never };
    let arguments =
        arguments::Diff { name: None, paths, patch, stat, name_only, ignored, color, no_pager: true, format };
    diff::show(&child, &arguments)
}

fn add_rules(parent: &Parent<'_>, arguments: arguments::Rules, kind: RuleKind) -> Result<()> {
    let arguments::Rules { name, rules } = arguments;
    let child = parent.descendant(&name)?;
    check_flag_limits(child.record.launch.flags.len() + rules.len(), rules.iter())?;
    rules::change(parent.store, &arguments::Rules { name: child.sandbox.name, rules }, kind)
}

/// Does `work` in a forked process, and sends the client its output and its exit status.
fn run_with_output_to(client: &mut Channel, work: impl FnOnce() -> Result<u8>) -> Result<()> {
    let (stdout_reader, stdout_writer) = std::io::pipe().cannot("make a pipe")?;
    let (stderr_reader, stderr_writer) = std::io::pipe().cannot("make a pipe")?;
    let Some(pid) = sys::fork(UnshareFlags::empty()).cannot("run the command")? else {
        if rustix::stdio::dup2_stdout(stdout_writer).is_ok() {
            let _ = rustix::stdio::dup2_stderr(stderr_writer);
        }
        sys::run_with_one_descriptor(rustix::stdio::stdin(), |_| match work() {
            Ok(status) => status.into(),
            Err(error) => {
                say::error(&error);
                FAILED.into()
            }
        })
    };
    drop(stdout_writer);
    drop(stderr_writer);

    let mut stdout = Some(stdout_reader);
    let mut stderr = Some(stderr_reader);
    let mut buffer = vec![0; 64 * 1024];
    while stdout.is_some() || stderr.is_some() {
        let interests = [
            stdout.as_ref().map(|pipe| (pipe.as_fd(), PollFlags::IN)),
            stderr.as_ref().map(|pipe| (pipe.as_fd(), PollFlags::IN)),
            Some((client.as_fd(), PollFlags::IN)),
        ];
        let [stdout_events, stderr_events, client_events] = wait(interests, None).cannot("wait")?;
        // The client sends nothing more, so it has gone. `log --follow` would otherwise go on for nobody.
        if !client_events.is_empty() {
            return rustix::process::kill_process(pid, Signal::TERM).cannot("end the command");
        }
        if !stdout_events.is_empty()
            && let Some(bytes) = read_or_close(&mut stdout, &mut buffer)
        {
            let _ = client.send(&Reply::Printed(true, bytes));
        }
        if !stderr_events.is_empty()
            && let Some(bytes) = read_or_close(&mut stderr, &mut buffer)
        {
            let _ = client.send(&Reply::Printed(false, bytes));
        }
    }
    let waited = rustix::process::waitpid(Some(pid), WaitOptions::empty()).cannot("wait")?;
    let status = waited.and_then(|(_, status)| status.exit_status()).map_or(FAILED, |code| code as u8);
    send_reply(client, &Reply::Exited(status))
}

/// Reads from a pipe once. At its end or after an error, closes it and returns `None`.
fn read_or_close(pipe: &mut Option<PipeReader>, buffer: &mut [u8]) -> Option<Vec<u8>> {
    match pipe.as_mut()?.read(buffer) {
        Ok(length @ 1..) => Some(buffer[..length].to_vec()),
        _ => {
            *pipe = None;
            None
        }
    }
}
