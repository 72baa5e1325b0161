//! The event loop between this process's streams and signals, and the supervisor of a command.

use std::io;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use gabion_base::channel::{Channel, wait};
use gabion_base::{Context, Result};
use gabion_engine::shell::DetachKeys;
use gabion_engine::{CodeUnmapper, Started, Summary, SupervisorReply, report};
use gabion_guest::protocol::{Control, Report, Stream, WindowSize};
use nix::sys::signal::{self, SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::stdio;

use super::input::Input;
use super::output::Output;
use super::terminal::Terminal;
use super::{Attachment, CommandEnd, Interrupt, OWN_PROCESS_GROUP};
use crate::progress::StartMeter;

const FORWARDED_SIGNALS: [Signal; 8] = [
    Signal::SIGHUP,
    Signal::SIGINT,
    Signal::SIGQUIT,
    Signal::SIGTERM,
    Signal::SIGUSR1,
    Signal::SIGUSR2,
    Signal::SIGALRM,
    Signal::SIGTSTP,
];
/// How long a command may take over a hang-up before its sandbox is ended.
const HANG_UP_GRACE: Duration = Duration::from_secs(2);
/// How often to look whether the terminal has become free. A shell sends no signal when it brings a running job to the
/// foreground.
const FOREGROUND_POLL_INTERVAL: Duration = Duration::from_millis(200);

const CONTROL_C: u8 = 3;

pub struct Relay {
    supervisor: Channel,
    /// The signals that are blocked, and read from `signals` instead.
    watched_signals: SigSet,
    signals: SignalFd,
    terminal: Option<Terminal>,
    /// Standard input, unless it is relayed as the terminal's keys.
    input: Option<Input>,
    /// The destinations of the command's output, indexed by [`Stream`]. The terminal's goes when it hangs up.
    outputs: [Option<Output>; 3],
    has_started: bool,
    /// Whether the command can go on without this process, as one in a lasting sandbox can.
    can_detach: bool,
    /// Whether SIGQUIT detaches. It takes the place of the [`DetachKeys`] in `gabion attach` without a terminal.
    quit_detaches: bool,
    is_detached: bool,
    detach_keys: DetachKeys,
    hung_up_at: Option<Instant>,
    interrupt: Option<Interrupt>,
    code_unmapper: CodeUnmapper,
    start_meter: StartMeter,
    /// Whether the supervisor is still copying the project.
    is_copying: bool,
}

impl Relay {
    /// Takes over this process's signals. `started` is given for a command that already runs in a lasting sandbox.
    pub fn new(attachment: Attachment, supervisor: Channel, started: Option<&Started>) -> Result<Self> {
        let Attachment { terminal, is_resumed, is_quiet } = attachment;
        let forwarded =
            FORWARDED_SIGNALS.into_iter().filter(|signal| !gabion_engine::signal_is_ignored(*signal as i32));
        let watched_signals: SigSet = forwarded.chain([Signal::SIGWINCH, Signal::SIGCONT]).collect();
        let signals = watched_signals
            .thread_block()
            .and_then(|()| SignalFd::with_flags(&watched_signals, SfdFlags::SFD_CLOEXEC));
        let terminal_output = match &terminal {
            Some(terminal) => Output::new(terminal.clone_device().cannot("open the terminal")?),
            None => Output::new(stdio::stdout()),
        };
        let is_input_typed = terminal.is_some() && rustix::termios::isatty(stdio::stdin());
        let mut relay = Self {
            supervisor,
            watched_signals,
            signals: signals.cannot("watch for signals")?,
            input: if is_input_typed { None } else { Some(Input::new()) },
            outputs: [
                Some(Output::new(stdio::stdout())),
                Some(Output::new(stdio::stderr())),
                Some(terminal_output),
            ],
            quit_detaches: is_resumed && terminal.is_none(),
            terminal,
            has_started: false,
            can_detach: started.is_some(),
            is_detached: false,
            detach_keys: DetachKeys::default(),
            hung_up_at: None,
            interrupt: None,
            code_unmapper: CodeUnmapper::begin(),
            start_meter: StartMeter::new(is_quiet),
            is_copying: false,
        };
        if let Some(started) = started {
            relay.mark_started(started);
        }
        if is_resumed {
            relay.force_redraw();
        }
        Ok(relay)
    }

    /// Relays until the command ends, and then restores the terminal. Returns `None` if the user has detached.
    pub fn run(mut self, on_start: impl FnOnce(&Started)) -> Result<Option<CommandEnd>> {
        let summary = self.run_event_loop(on_start);
        let interrupt = self.interrupt;
        let flushed = self.flush();
        let Some(mut summary) = summary? else { return Ok(None) };
        // The command's own writes succeeded, so it cannot have reported this error.
        if let Err(error) = flushed
            && summary.error.is_none()
        {
            summary.code = crate::say::FAILED;
            summary.error = Some(error);
        }
        let died_of_interrupt = summary.signal == Some(Signal::SIGINT as u8);
        Ok(Some(CommandEnd { summary, interrupt: if died_of_interrupt { interrupt } else { None } }))
    }

    fn run_event_loop(&mut self, on_start: impl FnOnce(&Started)) -> Result<Option<Summary>> {
        let mut on_start = Some(on_start);
        let mut is_open = true;
        while !self.is_detached {
            while let Some(reply) = self.supervisor.take().cannot("understand the supervisor")? {
                if let Some(summary) = self.handle_reply(reply, &mut on_start)? {
                    return Ok(Some(summary));
                }
            }
            if !is_open {
                return Err(report::supervisor_killed());
            }
            if self.hung_up_at.is_some_and(|time| time.elapsed() >= HANG_UP_GRACE) {
                self.hung_up_at = None;
                // The supervisor then ends the sandbox, and still reports on it.
                let _ = rustix::net::shutdown(&self.supervisor, rustix::net::Shutdown::Write);
            }
            is_open = self.turn().cannot("relay the command's streams")?;
        }
        Ok(None)
    }

    /// Acts on one message from the supervisor. Returns the summary if the command has ended.
    fn handle_reply(
        &mut self,
        reply: SupervisorReply,
        on_start: &mut Option<impl FnOnce(&Started)>,
    ) -> Result<Option<Summary>> {
        match reply {
            SupervisorReply::Started(started) => {
                if let Some(on_start) = on_start.take() {
                    on_start(&started);
                }
                self.mark_started(&started);
            }
            SupervisorReply::Copying { stage, done, total } => {
                self.start_meter.show(stage, done, total);
                self.is_copying = done < total;
            }
            SupervisorReply::Report(report) => self.handle_report(report),
            SupervisorReply::Failed(error) => return Err(error),
            SupervisorReply::Detached => {
                return Err(report::taken_over());
            }
            SupervisorReply::Note(note) if self.terminal.is_none() => crate::say::line(note),
            SupervisorReply::SignInPage(url) => gabion_engine::agents::login::open_in_browser(&url),
            SupervisorReply::Note(_)
            | SupervisorReply::Stale
            | SupervisorReply::NeedsAuthority
            | SupervisorReply::Synced(..)
            | SupervisorReply::Status(_)
            | SupervisorReply::Carried(_)
            | SupervisorReply::Done
            | SupervisorReply::Spawned(_)
            | SupervisorReply::Commands(_)
            | SupervisorReply::Adopted(..)
            | SupervisorReply::Policy(_)
            | SupervisorReply::Sockets(_) => {}
            SupervisorReply::Finished(summary) => {
                if let Some(input) = &self.input
                    && let Some(bytes_read) = summary.input_read
                {
                    input.leave_after(bytes_read);
                }
                return Ok(Some(summary));
            }
        }
        Ok(None)
    }

    fn handle_report(&mut self, report: Report) {
        match report {
            Report::Output(stream, data) => {
                let dropped = match &mut self.outputs[stream as usize] {
                    Some(output) => output.push(&data),
                    None => data.len(),
                };
                if dropped > 0 {
                    self.send(&Control::Written(stream, dropped));
                }
            }
            Report::InputTaken => {
                if let Some(input) = &mut self.input {
                    input.mark_taken();
                }
            }
            Report::KeysTaken => {
                if let Some(terminal) = &mut self.terminal {
                    terminal.mark_keys_taken();
                }
            }
            Report::TerminalWanted => {
                if let Some(terminal) = &mut self.terminal {
                    terminal.request_raw();
                }
            }
            Report::Stopped => self.suspend(),
        }
    }

    fn mark_started(&mut self, started: &Started) {
        self.has_started = true;
        if started.may_copy {
            for output in self.outputs.iter_mut().flatten() {
                output.allow_copying();
            }
        }
    }

    /// Changes the terminal's size and changes it back, which makes a full-screen program draw itself again.
    fn force_redraw(&mut self) {
        let Some(size) = self.terminal.as_ref().map(Terminal::size) else { return };
        self.send(&Control::Resize(WindowSize { columns: size.columns.saturating_sub(1), ..size }));
        self.send(&Control::Resize(size));
    }

    fn send(&mut self, control: &Control) {
        // An error is ignored, since a supervisor that has gone shows as the end of its channel.
        let _ = self.supervisor.post(control);
    }

    /// Waits once, and serves whatever is ready. Returns false when the supervisor has gone.
    fn turn(&mut self) -> io::Result<bool> {
        let mut timeout = None;
        let mut input_interest = None;
        let mut terminal_interest = None;
        if self.has_started {
            if let Some(terminal) = &mut self.terminal {
                if !terminal.try_acquire() {
                    timeout = Some(FOREGROUND_POLL_INTERVAL);
                }
                terminal_interest = Some(terminal.interest());
            }
            input_interest = self.input.as_ref().and_then(Input::interest);
        }
        // The loop also has to wake up to notice the end of a hang-up's grace.
        if self.hung_up_at.is_some() {
            timeout = Some(FOREGROUND_POLL_INTERVAL);
        }
        let [stdout, stderr, screen] = self.outputs.each_ref().map(|output| output.as_ref()?.interest());
        let interests = [
            Some((self.supervisor.as_fd(), self.supervisor.interest())),
            Some((self.signals.as_fd(), PollFlags::IN)),
            input_interest,
            terminal_interest,
            stdout,
            stderr,
            screen,
        ];
        let timeout = self.code_unmapper.turn(timeout);
        let [supervisor_events, signal_events, input_events, terminal_events, output_events @ ..] =
            wait(interests, timeout)?;

        for (stream, events) in
            [Stream::Stdout, Stream::Stderr, Stream::Terminal].into_iter().zip(output_events)
        {
            if !events.is_empty() {
                self.write_output(stream);
            }
        }
        if !input_events.is_empty() {
            self.forward_input();
        }
        if terminal_events.intersects(PollFlags::HUP | PollFlags::ERR) {
            self.hang_up();
        } else if !terminal_events.is_empty() {
            self.forward_keys();
        }
        if !signal_events.is_empty() {
            self.receive_signal()?;
        }
        let _ = self.supervisor.flush();
        if supervisor_events.is_empty() {
            return Ok(true);
        }
        self.supervisor.fill()
    }

    /// Writes what the destination has room for, and tells the guest how much that was, or that it takes no more.
    fn write_output(&mut self, stream: Stream) {
        if let Some(output) = &mut self.outputs[stream as usize]
            && let Ok(count) = output.write_some()
        {
            self.send(&Control::Written(stream, count));
        } else if stream == Stream::Terminal {
            self.hang_up();
        } else {
            self.send(&Control::Close(stream));
        }
    }

    fn forward_input(&mut self) {
        if let Some(input) = &mut self.input
            && let Some(chunk) = input.next_chunk()
        {
            self.send(&Control::Input(chunk));
        }
    }

    fn forward_keys(&mut self) {
        let Some(terminal) = &mut self.terminal else { return };
        let Some(mut keys) = terminal.read_keys() else { return };
        if keys.contains(&CONTROL_C) {
            self.interrupt = Some(Interrupt { reached_job: false });
        }
        if self.can_detach {
            self.is_detached |= self.detach_keys.cut_from(&mut keys);
        }
        self.send(&Control::Keys(keys));
    }

    fn receive_signal(&mut self) -> io::Result<()> {
        let Some(received) = self.signals.read_signal()? else { return Ok(()) };
        let signal = Signal::try_from(received.ssi_signo as i32)?;
        if signal == Signal::SIGINT && received.ssi_code == nix::libc::SI_KERNEL {
            self.interrupt = Some(Interrupt { reached_job: true });
        }
        // There is no command to pass the signal to yet. The supervisor starts none once this process has gone.
        if !self.has_started
            && matches!(signal, Signal::SIGHUP | Signal::SIGINT | Signal::SIGQUIT | Signal::SIGTERM)
        {
            exit_for_signal(signal);
        }
        self.handle_signal(signal);
        Ok(())
    }

    fn handle_signal(&mut self, signal: Signal) {
        match signal {
            // There is no command to pass the signal to yet. The supervisor gives up when this process has gone.
            Signal::SIGINT | Signal::SIGTERM | Signal::SIGHUP if self.is_copying => exit_for_signal(signal),
            Signal::SIGWINCH | Signal::SIGCONT => self.send_window_size(),
            Signal::SIGHUP if self.terminal.as_ref().is_some_and(Terminal::is_gone) => self.hang_up(),
            Signal::SIGQUIT if self.quit_detaches => self.is_detached = true,
            Signal::SIGHUP if self.can_detach => self.hang_up(),
            // With no terminal the command's process group is an orphan, for which the kernel drops SIGTSTP.
            Signal::SIGTSTP if self.terminal.is_none() => {
                self.signal_command(Signal::SIGSTOP);
                self.suspend();
            }
            _ => self.signal_command(signal),
        }
    }

    fn send_window_size(&mut self) {
        if let Some(size) = self.terminal.as_ref().map(Terminal::size) {
            self.send(&Control::Resize(size));
        }
    }

    fn signal_command(&mut self, signal: Signal) {
        // All signals but these come from a terminal, which sends them to a whole job.
        let whole_group =
            !matches!(signal, Signal::SIGTERM | Signal::SIGUSR1 | Signal::SIGUSR2 | Signal::SIGALRM);
        self.send(&Control::Signal { number: signal as i32, whole_group });
    }

    fn hang_up(&mut self) {
        self.terminal = None;
        self.outputs[Stream::Terminal as usize] = None;
        // The command goes on, and whoever waits for this process must not take it for done.
        if self.can_detach {
            exit_for_signal(Signal::SIGHUP);
        }
        self.hung_up_at = Some(Instant::now());
        self.signal_command(Signal::SIGHUP);
    }

    /// Stops this process as the command has stopped, and returns when the job is continued.
    fn suspend(&mut self) {
        if let Some(screen) = &mut self.outputs[Stream::Terminal as usize] {
            let written = screen.write_all();
            self.send(&Control::Written(Stream::Terminal, written));
        }
        let was_raw = match &mut self.terminal {
            Some(terminal) => terminal.release(),
            None => false,
        };
        // In raw mode the terminal did not signal the rest of this job, such as a script around Gabion.
        let target = if was_raw { OWN_PROCESS_GROUP } else { Pid::this() };
        let stop = SigSet::from(Signal::SIGTSTP);
        let _ = stop.thread_unblock();
        let _ = signal::kill(target, Signal::SIGTSTP);
        let _ = stop.thread_block();

        if let Some(terminal) = &mut self.terminal {
            terminal.try_acquire();
        }
        self.send_window_size();
        self.signal_command(Signal::SIGCONT);
    }

    /// Writes what is left, and restores the terminal. A reader that has gone is no error.
    fn flush(mut self) -> Result<()> {
        let [stdout, stderr, screen] = &mut self.outputs;
        if let Some(screen) = screen {
            screen.finish();
        }
        if let Some(terminal) = self.terminal.take() {
            terminal.restore();
        }
        // From here on a signal simply ends this process, even while a reader keeps it waiting.
        let _ = self.watched_signals.thread_unblock();
        let mut result = Ok(());
        for output in [stdout, stderr].into_iter().flatten() {
            output.finish();
            if result.is_ok()
                && let Some(errno) = output.failure
                && ![Errno::PIPE, Errno::CONNRESET].contains(&errno)
            {
                result = Err(errno);
            }
        }
        result.cannot("write the command's output")
    }
}

/// Exits with the status that a shell reports for a command that this signal has killed.
fn exit_for_signal(signal: Signal) -> ! {
    std::process::exit(128 + signal as i32)
}
