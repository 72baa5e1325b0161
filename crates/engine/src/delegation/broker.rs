//! Answers one request of a parent sandbox.
//!
//! The parent is not trusted. It can name only its own descendants, and no path or variable of the host's.

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use gabion_base::channel::{Channel, wait};
use gabion_base::text::count;
use gabion_base::{Context, Error, Result};
use gabion_guest::protocol::{Control, Work};
use gabion_policy::Key;
use gabion_review::{HistoryPlan, IgnoredFiles, Selection};
use gabion_sandbox::config::Parent;
use gabion_sandbox::garbage;
use gabion_sandbox::limits::allow_many_descriptors;
use gabion_sandbox::messages::{Started, SupervisorReply, Task};
use gabion_sandbox::sandboxes::State;
use gabion_sandbox::supervisor::{self, Afterwards, Run};
use gabion_store::StoredPath;
use rustix::event::PollFlags;

use super::commands::{self, check_flag_limits};
use super::forward::run_for_client;
use super::messages::{ChangesRequest, ChildRequest, Reply, Request, VERSION};

const MAX_REQUEST_SIZE: usize = 1 << 20;
/// How long the parent may take to send its request, and to write the changes that it was offered.
const TIMEOUT: Duration = Duration::from_secs(120);

/// Serves one connection from a parent.
pub fn answer(parent: &Parent<'_>, socket: UnixStream) {
    if socket.set_nonblocking(false).is_ok() {
        let _ = socket.set_read_timeout(Some(TIMEOUT));
    }
    allow_many_descriptors();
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
        Request::Command(command) => {
            run_for_client(client, |frontend| commands::run(parent, command, frontend))
        }
        Request::Project => send_reply(client, &Reply::Project(StoredPath(parent.project().to_owned()))),
    }
}

fn send_reply(client: &mut Channel, reply: &Reply) -> Result<()> {
    client.send(reply).cannot("answer")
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
    let mut child = supervisor::start(parent.store, &run)?;
    let started = supervisor::hear_start(&mut child, &mut |_, _, _| {})?;
    drop(lease);
    send_reply(client, &Reply::Made(run.config.mode()))?;
    let sent = client.send(&redact_started(started));
    if sent.is_ok() && !run.is_lasting() {
        let _ = relay(client, child);
        garbage::collect_layers(parent.store, parent.config.extensions);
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
    let (child, started) = parent.descendant(name)?.run(parent.config.extensions, task, |_| {})?;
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
        garbage::collect_layers(parent.store, parent.config.extensions);
    }
    send_reply(client, &Reply::Settled(is_spent))
}
