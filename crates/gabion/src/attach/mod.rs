//! Stands in for the command at the user's end: its streams, its terminal and its signals.

mod input;
mod output;
mod relay;
mod terminal;

use gabion_base::channel::Channel;
use gabion_base::{Context, Error, Result};
use gabion_engine::{Started, Summary};
use gabion_guest::protocol::{self, Stdio, WindowSize};
use nix::sys::signal::{self, Signal};
use nix::unistd::Pid;
use rustix::stdio;

pub use input::is_input_null;
use relay::Relay;
use terminal::Terminal;

/// To `kill(2)`, this id means every process in the caller's group.
const OWN_PROCESS_GROUP: Pid = Pid::from_raw(0);

/// The user pressed Ctrl-C.
#[derive(Clone, Copy)]
pub struct Interrupt {
    /// Whether the terminal signalled the whole job. In raw mode it signals nobody.
    reached_job: bool,
}

impl Interrupt {
    /// Raises SIGINT again, because a shell leaves its loop or script only if it got the signal too, and its child died of it.
    pub fn pass_on(self) {
        // The leader of a session has no shell to tell.
        if rustix::process::getsid(None) == Ok(rustix::process::getpid()) {
            return;
        }
        let target = if self.reached_job { Pid::this() } else { OWN_PROCESS_GROUP };
        let _ = signal::kill(target, Signal::SIGINT);
    }
}

/// How this process's streams are to be connected to a command in a sandbox.
pub struct Attachment {
    terminal: Option<Terminal>,
    /// Whether the command was already running, as with `gabion attach`.
    is_resumed: bool,
    /// Whether to show no progress during a long copy of the project.
    is_quiet: bool,
}

/// How a command ended.
pub struct CommandEnd {
    pub summary: Summary,
    /// The Ctrl-C that killed the command, if one did.
    pub interrupt: Option<Interrupt>,
}

impl Attachment {
    /// Uses this process's terminal, if it has one. A light tier has no terminals, so there the user's own is left as it is,
    /// and goes on editing lines.
    pub fn new(tier: gabion_policy::Isolation) -> Result<Self> {
        let terminal = if tier.capabilities().terminals {
            Terminal::find().cannot("read the terminal's settings")?
        } else {
            None
        };
        Ok(Self { terminal, is_resumed: false, is_quiet: true })
    }

    /// Gives the command pipes, even if this process has a terminal.
    pub fn without_terminal() -> Self {
        Self { terminal: None, is_resumed: false, is_quiet: true }
    }

    pub fn showing_progress(self, shows_progress: bool) -> Self {
        Self { is_quiet: !shows_progress, ..self }
    }

    /// Marks the command as one that was already running.
    pub fn resumed(self) -> Self {
        Self { is_resumed: true, ..self }
    }

    /// Describes the streams for `exec`, where `--tty` gives the command a terminal even if this process has none.
    pub fn stdio_for_exec(&self, wants_terminal: bool, is_detached: bool) -> Stdio {
        let mut stdio = if is_detached { Stdio::default() } else { self.stdio() };
        if wants_terminal && stdio.terminal.is_none() {
            stdio.terminal = Some(protocol::Terminal {
                streams: [is_detached, true, true],
                size: WindowSize { rows: 24, columns: 80 },
                erase: 0x7f,
                utf8: true,
                shared: false,
            });
        }
        stdio
    }

    /// Describes the streams that the command needs to match this process's.
    pub fn stdio(&self) -> Stdio {
        let identity = |fd| rustix::fs::fstat(fd).map(|stat| (stat.st_dev, stat.st_ino)).ok();
        Stdio {
            terminal: self.terminal.as_ref().map(Terminal::describe),
            merged: identity(stdio::stdout()) == identity(stdio::stderr()),
        }
    }

    /// Relays a new sandbox's command. Returns when the sandbox has ended and all its output is written. The terminal is then
    /// as it was.
    pub fn relay(self, supervisor: Channel, on_start: impl FnOnce(&Started)) -> Result<CommandEnd> {
        let end = Relay::new(self, supervisor, None)?.run(on_start)?;
        end.ok_or_else(|| Error::new("the supervisor let go of the command"))
    }

    /// Does the same for a command that has started in a lasting sandbox. Returns `None` if the user detaches from it.
    pub fn follow(self, supervisor: Channel, started: &Started) -> Result<Option<CommandEnd>> {
        Relay::new(self, supervisor, Some(started))?.run(|_| {})
    }
}
