//! The supervisor's event loop, which runs for as long as the sandbox is up.

use std::os::fd::AsFd;
use std::time::Duration;

use gabion_audit::MAX_LOG_SIZE;
use gabion_base::channel::{Channel, wait_for_any};
use gabion_base::{Context, Error, ErrorKind, Result};
use gabion_guest::protocol::FIRST_JOB;
use gabion_jail::CodeUnmapper;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::PollFlags;

use super::clients::{ClientId, Role};
use super::inbox::Message;
use super::sessions::Session;
use super::shutdown::Interruption;
use super::state::Supervisor;

/// Which of the loop's sources need attention.
struct ReadySources {
    guest: bool,
    resolver: bool,
    inbox: bool,
    stop_signal: bool,
    listener: bool,
    parent: bool,
    clients: Vec<ClientId>,
}

impl Supervisor<'_> {
    /// Serves the sandbox until it is over, and then ends it. `starter` leads to the process that forked this one.
    pub fn supervise(mut self, starter: Channel) {
        self.add_starter(starter);
        if let Err(error) = self.run_event_loop() {
            log::debug!("{}: the event loop failed: {error}", self.storage.name());
            self.shutdown.interruption = Some(Interruption::Fault(error));
        }
        self.finish();
    }

    /// Makes the starter the first client. If the sandbox has a command, the starter is attached to that.
    pub fn add_starter(&mut self, starter: Channel) {
        if self.run.is_lasting() {
            self.clients.add(starter, Role::Starter);
        } else {
            let client = self.clients.add(starter, Role::Attached(FIRST_JOB));
            self.sessions.insert(FIRST_JOB, Session::new(&self.job_defaults.template, None, Some(client)));
        }
    }

    fn run_event_loop(&mut self) -> Result<()> {
        let stop_signals = open_stop_signals().cannot("watch for signals")?;
        let mut settling = CodeUnmapper::begin();
        // The parent's next message may have been read together with its first, and poll would not report that.
        self.read_parent()?;
        while !self.is_over() {
            self.flush_log()?;
            let Some(ready) = self.wait_for_sources(&stop_signals, &mut settling)? else { continue };
            self.serve_sources(ready)?;
            self.run_timers()?;
        }
        Ok(())
    }

    /// Waits until a source is ready or a timer is due.
    fn wait_for_sources(
        &self,
        stop_signals: &SignalFd,
        settling: &mut CodeUnmapper,
    ) -> Result<Option<ReadySources>> {
        let readable = |fd| (fd, PollFlags::IN);
        let guest = self.guest.channel();
        let mut sources = vec![
            Some((guest.as_fd(), guest.interest())),
            self.network.resolver.as_ref().map(AsFd::as_fd).map(readable),
            Some(readable(self.inbox.as_fd())),
            Some(readable(stop_signals.as_fd())),
            self.clients.listener().map(readable),
            self.parent.as_ref().map(AsFd::as_fd).map(readable),
        ];
        for (_, channel) in self.clients.channels() {
            sources.push(Some((channel.as_fd(), channel.interest())));
        }
        let events = wait_for_any(&sources, settling.turn(self.next_timer_in())).cannot("wait")?;

        let Some((fixed_events, client_events)) = events.split_first_chunk() else { return Ok(None) };
        let [guest, resolver, inbox, stop_signal, listener, parent] =
            fixed_events.map(|events| !events.is_empty());
        let mut clients = Vec::new();
        for ((id, _), events) in self.clients.channels().zip(client_events) {
            if !events.is_empty() {
                clients.push(id);
            }
        }
        Ok(Some(ReadySources { guest, resolver, inbox, stop_signal, listener, parent, clients }))
    }

    fn serve_sources(&mut self, ready: ReadySources) -> Result<()> {
        if ready.parent {
            self.read_parent()?;
        }
        // Batched records come before the guest's messages, so that a command's end finds its requests in the log.
        if self.inbox.next_batch_in().is_some() {
            self.read_inbox();
            self.flush_log()?;
        }
        if ready.guest {
            let is_open = self.read_guest()?;
            if !is_open && !self.is_over() {
                self.handle_lost_guest()?;
            }
        }
        for client in ready.clients {
            self.serve_client(client);
        }
        if ready.listener
            && let Some(client) = self.clients.accept()
        {
            self.serve_client(client);
        }
        if ready.resolver {
            self.network.answer_dns();
        }
        if ready.resolver || ready.inbox {
            self.read_inbox();
        }
        if ready.stop_signal || self.is_grace_period_over() {
            self.shutdown.abandon();
        }
        Ok(())
    }

    /// Handles all that the other threads have sent.
    pub fn read_inbox(&mut self) {
        for message in self.inbox.take_all() {
            match message {
                Message::LimitHit { resource, is_fatal: true } => self.stop_at_limit(resource),
                // At each check, the watcher repeats what the kernel has counted.
                Message::LimitHit { resource, .. } if self.resources.has_hit(resource) => {}
                Message::LimitHit { resource, .. } => self.note_limit_hit(resource),
                Message::ChangesScanned { changes, duration } => {
                    self.change_log.finish_scan(&mut self.log, &changes, duration);
                }
                Message::Synced { clients, outcome } => self.handle_synced(clients, outcome),
                Message::Network(notice) => self.handle_gateway_notice(notice),
            }
        }
    }

    /// Returns how long it is until [`Self::run_timers`] has something to do.
    fn next_timer_in(&self) -> Option<Duration> {
        // A pause that is under way may be the answer to the deadline, which has then passed.
        let deadline = if self.pause.time_left().is_none() { self.resources.limits.timeout } else { None };
        let first_check = if self.guest.is_ready { self.resources.watcher.start_delay() } else { None };
        let from_now = |since_start: Duration| since_start.saturating_sub(self.start_time.elapsed());
        let timers = [
            deadline.map(from_now),
            first_check.map(from_now),
            self.shutdown.next_check_in(),
            self.pause.time_left(),
            self.pause.next_cpu_check_in(),
            self.change_log.next_scan_in(),
            self.syncs.watching_starts_in(self.start_time),
            self.inbox.next_batch_in(),
            self.sessions.next_timeout_in(),
        ];
        timers.into_iter().flatten().min()
    }

    /// Does whatever has become due. It runs at each turn of the loop.
    fn run_timers(&mut self) -> Result<()> {
        if self.guest.is_ready {
            self.start_watcher_when_due()?;
        }
        if self.resources.is_past_deadline(self.start_time) && !self.is_over() {
            self.handle_deadline();
        }
        if self.pause.time_left() == Some(Duration::ZERO) {
            self.handle_paused(false);
        }
        self.check_cpu_while_paused();
        self.resources.watcher.set_busy(self.sessions.any_alive() || self.clients.has_children());
        self.enforce_command_timeouts();
        self.change_log.start_scan_when_due(&self.storage, &self.inbox);
        self.watch_project_while_busy();
        if self.log.size() > MAX_LOG_SIZE {
            return Err(Error::new("the audit log passed 1 GiB, so the sandbox was stopped")
                .with_kind(ErrorKind::NotRunning)
                .fix("split the work into several runs"));
        }
        Ok(())
    }

    /// A command that ends within moments pays for neither the watcher's thread nor the clients' socket.
    fn start_watcher_when_due(&mut self) -> Result<()> {
        let inbox = self.inbox.sender();
        let report = move |resource, is_fatal| inbox.send(Message::LimitHit { resource, is_fatal });
        let has_just_started = self.resources.watcher.start_when_due(self.start_time.elapsed(), report)?;
        if has_just_started && self.clients.listener().is_none() {
            // On a full disk, a run does without the socket.
            let _ = self.clients.listen(&self.storage.sandbox);
        }
        Ok(())
    }
}

/// Blocks the signals that ask a process to end, and returns a signalfd(2) on which they arrive instead.
fn open_stop_signals() -> nix::Result<SignalFd> {
    let signals = SigSet::from(Signal::SIGTERM) | Signal::SIGINT | Signal::SIGHUP;
    signals.thread_block()?;
    SignalFd::with_flags(&signals, SfdFlags::SFD_CLOEXEC)
}
