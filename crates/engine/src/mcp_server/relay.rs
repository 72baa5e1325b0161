//! Starts a server's sandbox, and relays between its supervisor and this process's standard streams, which are pipes to the
//! gateway.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::os::fd::AsFd;

use gabion_base::channel::{Channel, wait};
use gabion_base::{Context, Error, Result};
use gabion_guest::protocol::{BULK_INPUT_CHUNK, Control, FIRST_INPUT_CHUNK, Report, Stream};
use gabion_image_library::NoProgress;
use gabion_image_library::build::Watcher;
use gabion_jail::CodeUnmapper;
use gabion_sandbox::config::Parent;
use gabion_sandbox::messages::{Summary, SupervisorReply};
use gabion_sandbox::supervisor;
use rustix::buffer::spare_capacity;
use rustix::event::PollFlags;
use rustix::io::{Errno, ioctl_fionbio};
use rustix::stdio::{stdin, stdout};

use super::run::prepare;
use crate::operation::{self, Activity, Frontend, WriteReport};
use crate::report;

/// Runs the server until it ends. What explains a failure goes to standard error, where the gateway looks for it.
pub(super) fn run_server(parent: &Parent<'_>, name: &str) {
    match start_and_relay(parent, name) {
        Ok(summary) => {
            for notice in report::exec_summary(&summary, false) {
                StderrFrontend.notice(notice);
            }
        }
        Err(error) => StderrFrontend.warn(&error),
    }
}

fn start_and_relay(parent: &Parent<'_>, name: &str) -> Result<Summary> {
    let workspace = &parent.config.workspace;
    std::env::set_current_dir(workspace).cannot_on("enter", workspace)?;
    operation::recover(parent.store, &StderrFrontend);
    let mut run = prepare(parent.store, parent.config.extensions, name, &StderrFrontend)?;
    // This process is a copy of the parent's supervisor, and has its secrets. The server's guest must not be a copy of it in turn.
    run.config.has_held_credentials = true;
    let supervisor = supervisor::start(parent.store, &run)?;

    // A write must not block, since the gateway may itself be waiting to write.
    ioctl_fionbio(stdout(), true).cannot("relay the command's streams")?;
    let mut relay = Relay { supervisor, wants_input: false, input_length: 0, output: VecDeque::new() };
    let summary = relay.run();
    relay.flush_output();
    summary
}

struct Relay {
    supervisor: Channel,
    /// Whether the server has started, and has taken the last chunk of its input.
    wants_input: bool,
    /// How many bytes of input have been sent.
    input_length: usize,
    /// The server's standard output that the gateway has had no room for yet.
    output: VecDeque<u8>,
}

impl Relay {
    fn run(&mut self) -> Result<Summary> {
        let mut code_unmapper = CodeUnmapper::begin();
        let mut is_open = true;
        loop {
            while let Some(reply) = self.supervisor.take().cannot("understand the supervisor")? {
                match reply {
                    SupervisorReply::Started(_) => self.wants_input = true,
                    SupervisorReply::Report(report) => self.handle_report(report),
                    SupervisorReply::Note(note) => StderrFrontend.notice(vec![note]),
                    SupervisorReply::Finished(summary) => return Ok(summary),
                    SupervisorReply::Failed(error) => return Err(error),
                    SupervisorReply::Detached => {
                        return Err(Error::new(
                            "another `gabion attach` has taken the command over, and it goes on there",
                        ));
                    }
                    _ => {}
                }
            }
            if !is_open {
                return Err(Error::new("the supervisor was killed, and the sandbox with it")
                    .fix("`gabion ls` shows what was kept"));
            }
            is_open = self.turn(&mut code_unmapper).cannot("relay the command's streams")?;
        }
    }

    fn handle_report(&mut self, report: Report) {
        match report {
            Report::Output(Stream::Stderr, data) => {
                // This write may block, because the gateway reads standard error whatever else it waits for.
                match io::stderr().write_all(&data) {
                    Ok(()) => self.send(&Control::Written(Stream::Stderr, data.len())),
                    Err(_) => self.send(&Control::Close(Stream::Stderr)),
                }
            }
            Report::Output(Stream::Stdout, data) => self.output.extend(data),
            Report::InputTaken => self.wants_input = true,
            // A server has no terminal.
            Report::Output(Stream::Terminal, _)
            | Report::KeysTaken
            | Report::TerminalWanted
            | Report::Stopped => {}
        }
    }

    fn send(&mut self, control: &Control) {
        // An error is ignored, since a supervisor that has gone shows as the end of its channel.
        let _ = self.supervisor.post(control);
    }

    /// Waits once, and serves whatever is ready. Returns false when the supervisor has gone.
    fn turn(&mut self, code_unmapper: &mut CodeUnmapper) -> io::Result<bool> {
        let interests = [
            Some((self.supervisor.as_fd(), self.supervisor.interest())),
            if self.wants_input { Some((stdin(), PollFlags::IN)) } else { None },
            if self.output.is_empty() { None } else { Some((stdout(), PollFlags::OUT)) },
        ];
        let [supervisor_events, input_events, output_events] = wait(interests, code_unmapper.turn(None))?;
        if !output_events.is_empty() {
            self.write_output();
        }
        if !input_events.is_empty() {
            self.forward_input();
        }
        let _ = self.supervisor.flush();
        if supervisor_events.is_empty() {
            return Ok(true);
        }
        self.supervisor.fill()
    }

    /// Sends the next chunk of input. An empty one marks the end.
    fn forward_input(&mut self) {
        let capacity =
            if self.input_length < BULK_INPUT_CHUNK { FIRST_INPUT_CHUNK } else { BULK_INPUT_CHUNK };
        let mut chunk = Vec::with_capacity(capacity);
        let read = rustix::io::read(stdin(), spare_capacity(&mut chunk));
        if matches!(read, Err(Errno::AGAIN | Errno::INTR)) {
            return;
        }
        self.input_length += chunk.len();
        self.wants_input = false;
        self.send(&Control::Input(chunk));
    }

    /// Writes what the pipe has room for, and tells the guest how much that was, or that the gateway takes no more.
    fn write_output(&mut self) {
        match rustix::io::write(stdout(), self.output.as_slices().0) {
            Ok(length) => {
                self.output.drain(..length);
                self.send(&Control::Written(Stream::Stdout, length));
            }
            Err(Errno::AGAIN | Errno::INTR) => {}
            Err(_) => {
                self.output.clear();
                self.send(&Control::Close(Stream::Stdout));
            }
        }
    }

    /// Waits until the rest of the output is written, or the gateway has closed its pipe.
    fn flush_output(&mut self) {
        while !self.output.is_empty() {
            if wait([Some((stdout(), PollFlags::OUT))], None).is_err() {
                return;
            }
            self.write_output();
        }
    }
}

/// Writes all that the user is told to standard error, since standard output is the server's.
struct StderrFrontend;

impl Frontend for StderrFrontend {
    fn notice(&self, lines: Vec<String>) {
        let _ = io::stderr().write_all(report::format_notice(lines).as_bytes());
    }

    fn output(&self, _may_page: bool, write: WriteReport<'_>) -> Result<()> {
        write(&mut io::stderr()).cannot("write the report")
    }

    fn progress(&self, _activity: Activity, _done: u64, _total: u64) {}

    fn confirm(&self, _question: &str) -> Option<bool> {
        None
    }

    fn image_watcher(&self) -> &dyn Watcher {
        &NoProgress
    }
}
