//! Starts a shell in a sandbox, and relays between its supervisor and the program's end of a session's pseudo-terminal.
//!
//! The shell has a terminal of its own inside, so the pseudo-terminal is raw while the shell runs. A light tier has no
//! terminals, and there the pseudo-terminal goes on echoing and editing lines.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use gabion_base::{Context, Error, Result};
use gabion_engine::link::{Link, LinkError, watch_descriptor};
use gabion_engine::operation::Operation;
use gabion_engine::sandboxes::StoredSandbox;
use gabion_engine::screen::ScreenFilter;
use gabion_engine::shell::{self, DetachKeys};
use gabion_engine::worker::{Event, Workers};
use gabion_engine::{Started, Summary, SupervisorReply, SupervisorRequest, Task, report};
use gabion_guest::protocol::{self, Control, Report, Stdio, WindowSize, Work};
use gabion_store::Store;
use rustix::process::Signal;
use rustix::termios::{self, OptionalActions, QueueSelector, SpecialCodeIndex, Termios};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::Notify;

/// The variables that describe the page's terminal.
const TERMINAL_VARIABLES: [&str; 2] = ["TERM=xterm-256color", "COLORTERM=truecolor"];
const MAX_INPUT_CHUNK: usize = 4096;
/// How long a shell that has stopped stays so. The delay keeps one that stops again at once from taking a core.
const CONTINUE_DELAY: Duration = Duration::from_secs(1);

/// The sandbox in which a shell is to start.
pub struct Target {
    pub store: Store,
    /// A worker restarts the sandbox if that has fallen behind its project, since the console must not fork.
    pub workers: Arc<Workers>,
    pub name: String,
}

/// What a session tells the relay of its shell.
#[derive(Default)]
pub struct Signals {
    /// The pseudo-terminal has a new size.
    pub resized: Notify,
    /// The relay is to end, and to leave the shell running.
    pub hung_up: Notify,
}

/// The program's end of the pseudo-terminal.
struct Device {
    descriptor: AsyncFd<OwnedFd>,
    /// The settings to go back to after raw mode.
    settings: Termios,
}

/// A shell that has started.
struct Relay<'a> {
    device: &'a Device,
    link: Link,
    has_terminal: bool,
    filter: ScreenFilter,
    detach_keys: DetachKeys,
    /// Whether input has been sent that the shell has not taken yet. The end of the input stays in flight for good.
    is_input_in_flight: bool,
}

/// Runs a shell until it ends or is detached from. `device` must not block. Whatever goes wrong is shown on the terminal.
pub async fn run(target: Target, device: OwnedFd, signals: &Signals) {
    let Ok(settings) = termios::tcgetattr(&device) else { return };
    let Ok(descriptor) = watch_descriptor(device) else { return };
    let device = Device { descriptor, settings };
    let shown = async {
        if let Err(error) = start_and_relay(&target, &device, &signals.resized).await {
            device.say([report::error_lines(&error)]).await;
        }
    };
    tokio::select! {
        () = shown => {}
        () = signals.hung_up.notified() => {}
    }
}

async fn start_and_relay(target: &Target, device: &Device, resized: &Notify) -> Result<()> {
    let stored = StoredSandbox::open(&target.store, &target.name)?;
    let tier = stored.record.isolation;
    let has_terminal = tier.capabilities().terminals;
    let variables: &[&str] = if has_terminal { &TERMINAL_VARIABLES } else { &[] };
    let task = Task {
        label: None,
        work: Work::Program(shell::command(&target.name, tier, true)?),
        environment: variables.iter().map(Into::into).collect(),
        directory: None,
        stdio: Stdio { terminal: has_terminal.then(|| device.describe()), merged: true },
        is_input_null: false,
        timeout: None,
        user: None,
        is_detached: false,
    };
    let (link, started) = start(target, &stored, task, device).await?;
    device.say(report::stale_warnings(&started, false)).await;

    if has_terminal {
        device.make_raw()?;
    }
    let mut relay = Relay {
        device,
        link,
        has_terminal,
        filter: ScreenFilter::default(),
        detach_keys: DetachKeys::default(),
        is_input_in_flight: false,
    };
    let ended = relay.run(resized).await;
    device.write(&relay.filter.resets()).await;
    drop(relay);
    device.restore();
    match ended? {
        Some(summary) => device.say(report::exec_summary(&summary, false)).await,
        None => device.say([vec![report::how_to_come_back(&started)]]).await,
    }
    Ok(())
}

/// Starts the task. An idle sandbox that has fallen behind its project is restarted first.
async fn start(
    target: &Target,
    stored: &StoredSandbox,
    task: Task,
    device: &Device,
) -> Result<(Link, Started)> {
    let ask = async |may_be_stale| {
        let request = SupervisorRequest::Run { task: task.clone(), may_be_stale };
        Link::ask(&stored.sandbox, &request).await.map_err(|error| explain(error, &target.name))
    };
    let mut answer = ask(true).await?;
    if let Some((_, SupervisorReply::Stale)) = answer {
        let mut notices = Vec::new();
        let on_event = |event| {
            if let Event::Notice(lines) = event {
                notices.push(lines);
            }
        };
        let restarted =
            target.workers.follow(Operation::CatchUp { name: target.name.clone() }, on_event).await;
        device.say(notices).await;
        restarted?;
        answer = ask(false).await?;
    }
    match answer {
        Some((link, SupervisorReply::Started(started))) => Ok((link, started)),
        Some((_, SupervisorReply::Failed(error))) => Err(error),
        _ => Err(stored.not_running()),
    }
}

/// Says why the supervisor of the sandbox `name` has not replied, and what the user can do about it.
fn explain(error: LinkError, name: &str) -> Error {
    match error {
        LinkError::OtherVersion => Error::new(format!("another version of Gabion started {name}"))
            .fix(format!("end it with `gabion stop {name}`, or wait for its command")),
        LinkError::Silent => {
            Error::new(format!("{name} does not answer")).fix(format!("end it: gabion rm --force {name}"))
        }
        LinkError::Broken(error) => error,
    }
}

impl Relay<'_> {
    /// Relays until the shell ends. Returns `None` if the user has typed the keys that detach.
    async fn run(&mut self, resized: &Notify) -> Result<Option<Summary>> {
        loop {
            tokio::select! {
                reply = self.link.receive() => {
                    let summary = self.handle_reply(reply.ok_or_else(report::supervisor_killed)?).await?;
                    if summary.is_some() {
                        return Ok(summary);
                    }
                }
                typed = self.device.read(), if !self.is_input_in_flight => {
                    let is_detached = self.forward_input(typed.cannot("read the terminal")?);
                    if is_detached {
                        return Ok(None);
                    }
                }
                () = resized.notified(), if self.has_terminal => {
                    self.link.post(&Control::Resize(self.device.size()));
                }
            }
        }
    }

    /// Acts on one message from the supervisor. Returns the summary if the shell has ended.
    async fn handle_reply(&mut self, reply: SupervisorReply) -> Result<Option<Summary>> {
        match reply {
            SupervisorReply::Report(Report::Output(stream, bytes)) => {
                self.device.write(&self.filter.filter(&bytes)).await;
                self.link.post(&Control::Written(stream, bytes.len()));
            }
            SupervisorReply::Report(Report::InputTaken | Report::KeysTaken) => {
                self.is_input_in_flight = false
            }
            // No shell is above this one to say `fg`.
            SupervisorReply::Report(Report::Stopped) => {
                tokio::time::sleep(CONTINUE_DELAY).await;
                self.link.post(&Control::Signal { number: Signal::CONT.as_raw(), whole_group: true });
            }
            SupervisorReply::Note(note) if !self.has_terminal => self.device.say([vec![note]]).await,
            SupervisorReply::SignInPage(url) => gabion_engine::agents::login::open_in_browser(&url),
            SupervisorReply::Finished(summary) => return Ok(Some(summary)),
            SupervisorReply::Failed(error) => return Err(error),
            SupervisorReply::Detached => return Err(report::taken_over()),
            _ => {}
        }
        Ok(None)
    }

    /// Sends on what was typed, and returns whether the user has detached. Without a terminal, an empty chunk ends the input.
    fn forward_input(&mut self, mut typed: Vec<u8>) -> bool {
        self.is_input_in_flight = true;
        if !self.has_terminal {
            self.link.post(&Control::Input(typed));
            return false;
        }
        if typed.is_empty() {
            typed.push(protocol::END_OF_FILE_KEY);
        }
        let is_detached = self.detach_keys.cut_from(&mut typed);
        self.link.post(&Control::Keys(typed));
        is_detached
    }
}

impl Device {
    /// Returns what the guest needs to make a terminal like this one.
    fn describe(&self) -> protocol::Terminal {
        protocol::Terminal {
            streams: [true; 3],
            size: self.size(),
            erase: self.settings.special_codes[SpecialCodeIndex::VERASE],
            utf8: true,
            shared: false,
        }
    }

    fn size(&self) -> WindowSize {
        match termios::tcgetwinsize(&self.descriptor) {
            Ok(size) => WindowSize { rows: size.ws_row, columns: size.ws_col },
            Err(_) => WindowSize::default(),
        }
    }

    fn make_raw(&self) -> Result<()> {
        let mut raw = self.settings.clone();
        raw.make_raw();
        termios::tcsetattr(&self.descriptor, OptionalActions::Now, &raw).cannot("set the terminal up")
    }

    /// Leaves raw mode, and drops what the shell has not read.
    fn restore(&self) {
        let _ = termios::tcflush(&self.descriptor, QueueSelector::IFlush);
        let _ = termios::tcsetattr(&self.descriptor, OptionalActions::Now, &self.settings);
    }

    /// Waits for what is typed. It is safe to cancel.
    async fn read(&self) -> io::Result<Vec<u8>> {
        let read = |descriptor: &OwnedFd| {
            let mut typed = vec![0; MAX_INPUT_CHUNK];
            let length = rustix::io::read(descriptor, &mut typed[..])?;
            typed.truncate(length);
            Ok(typed)
        };
        self.descriptor.async_io(Interest::READABLE, read).await
    }

    /// Writes all of `bytes`, as fast as the emulator takes them. An error means that nobody reads them any more.
    async fn write(&self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let write = |descriptor: &OwnedFd| Ok(rustix::io::write(descriptor, bytes)?);
            let Ok(length) = self.descriptor.async_io(Interest::WRITABLE, write).await else { return };
            bytes = &bytes[length..];
        }
    }

    /// Shows notices of Gabion's own, as the command line prints them.
    async fn say(&self, notices: impl IntoIterator<Item = Vec<String>>) {
        for notice in notices {
            self.write(report::format_notice(notice).as_bytes()).await;
        }
    }
}
