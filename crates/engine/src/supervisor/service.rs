//! What a supervisor does for `gabion serve`: deadlines, input from any client, and sockets for ports.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use gabion_audit::Event;
use gabion_base::{Error, Result};
use gabion_guest::protocol::{Control, Inbound, OUTPUT_WINDOW, ToGuest};
use gabion_store::{AtDeadline, Service};

use super::clients::Role;
use super::network::policy_event;
use super::serve::Running;
use super::stillness::Stillness;
use crate::limits::Resource;
use crate::news::News;

/// Marks the requests for sockets that are a client's, and not the gateway's.
pub(super) const FOR_CLIENT: u64 = 1 << 63;

const GUARD_ROUND: Duration = Duration::from_secs(5);
const CPU_WHILE_PAUSED: Duration = Duration::from_millis(100);

#[derive(Clone, Copy)]
pub(super) struct PauseGuard {
    /// What the sandbox had used when it came to rest.
    cpu: Duration,
    pub due: Instant,
}

impl Running<'_> {
    pub fn at_deadline(&self) -> AtDeadline {
        let service = self.record.launch.as_ref().and_then(|launch| launch.service.as_ref());
        service.map_or(AtDeadline::Nothing, |service| service.at_deadline)
    }

    /// One that cannot be held still is stopped.
    pub fn meet_deadline(&mut self) {
        let pauses = self.at_deadline() == AtDeadline::Pause;
        let is_held = match self.stillness {
            _ if !pauses => false,
            Stillness::Asked(_) => true,
            Stillness::Still => self.note_paused(true).map(|()| self.limits.timeout = None).is_ok(),
            Stillness::Moving => self.note_paused(true).map(|()| self.begin_pausing()).is_ok(),
        };
        if !is_held {
            self.hit(Resource::Timeout, true);
        }
    }

    /// Whether only its pause keeps it from running with no deadline.
    pub fn is_paused_for_good(&self) -> bool {
        let is_served = self.run.config.additions.is_served;
        is_served
            && self.record.paused
            && self.limits.timeout.is_none_or(|limit| self.began.elapsed() >= limit)
    }

    /// A hostile process can undo a pause, so a sandbox that goes on using the CPU is stopped.
    pub fn guard_pause(&mut self) {
        // Saving a machine's memory is work for it.
        let is_saving = || !self.clients_in(|role| matches!(role, Role::Saving)).is_empty();
        if !self.is_paused_for_good() || self.stillness != Stillness::Still || is_saving() {
            self.pause_guard = None;
        } else if self.pause_guard.is_none_or(|guard| guard.due <= Instant::now()) {
            let usage = self.watch.usage();
            let cpu = self.pause_guard.map_or(usage.cpu, |guard| guard.cpu);
            // What runs another kernel has timers of its own, so it gets as much for each round.
            let base = if self.machine.is_some() { usage.cpu } else { cpu };
            self.pause_guard = Some(PauseGuard { cpu: base, due: Instant::now() + GUARD_ROUND });
            if usage.cpu.abs_diff(cpu) > CPU_WHILE_PAUSED {
                self.hit(Resource::Timeout, true);
            }
        }
    }

    /// Returns the news for the client.
    pub fn amend(&mut self, service: Service) -> Result<News> {
        let mut policy = (*self.gateway.policy()).clone();
        crate::served::narrow(&mut policy, self.store, &service)?;
        if policy.needs_authority() && !self.gateway.has_authority() {
            return Ok(News::Stale);
        }
        let mut record = self.record.clone();
        record.deadline = service.running_deadline();
        record.launch.iter_mut().for_each(|launch| launch.service = Some(service.clone()));
        self.sandbox.save_durably(&record)?;
        let now = gabion_base::Time::now();
        self.limits.timeout = record.deadline.map(|deadline| self.began.elapsed() + deadline.since(now));
        self.record = record;
        let describe = |policy: &gabion_policy::NetworkPolicy| {
            policy_event(&self.run.config, policy, &self.rules, &self.started.limits)
        };
        let [before, after] = [describe(&self.gateway.policy()), describe(&policy)];
        if serde_json::to_string(&before).ok() != serde_json::to_string(&after).ok() {
            self.log.record(after);
        }
        self.gateway.set_policy(policy);
        Ok(News::Done)
    }

    /// The client waits while the command is a window behind with its input.
    pub fn steer(&mut self, client: u32, job: u32, control: Control) -> Result<()> {
        let session = self.sessions.get_mut(&job).filter(|session| session.is_running());
        let session = session.ok_or_else(|| Error::new(format!("command {job} has ended")))?;
        if let Control::Input(bytes) | Control::Keys(bytes) = &control {
            if !bytes.is_empty() && session.unread >= OUTPUT_WINDOW {
                self.set_role(client, Role::Feeding(job, control));
                return Ok(());
            }
            if matches!(control, Control::Input(_)) && session.is_input_closed && !bytes.is_empty() {
                return Err(Error::new("the command's standard input is closed"));
            }
            session.is_input_closed |= bytes.is_empty() && matches!(control, Control::Input(_));
            session.unread += bytes.len();
        }
        self.tell_guest(&ToGuest::Control(job, control));
        self.dismiss(client, &News::Done);
        Ok(())
    }

    /// For when the command has taken its input, or has ended.
    pub fn feed_again(&mut self, job: u32) {
        self.sessions.get_mut(&job).into_iter().for_each(|session| session.unread = 0);
        for id in self.clients_in(|role| matches!(role, Role::Feeding(fed, _) if *fed == job)) {
            let role =
                self.clients.get_mut(&id).map(|client| std::mem::replace(&mut client.role, Role::Greeted));
            if let Some(Role::Feeding(_, control)) = role {
                self.steer(id, job, control).unwrap_or_else(|error| self.dismiss(id, &News::Failed(error)));
            }
        }
    }

    pub fn ask_for_sockets(&mut self, client: u32, port: Inbound) {
        let host = "localhost".to_owned();
        self.log.record(Event::Connect {
            pid: None,
            host,
            port: port.port,
            allowed: true,
            inbound: true,
            address: None,
            reason: None,
        });
        self.set_role(client, Role::Dismissed);
        self.tell_guest(&ToGuest::OpenSockets { id: FOR_CLIENT | u64::from(client), port });
    }

    pub fn hand_out_sockets(&mut self, id: u64, sockets: Vec<OwnedFd>) {
        if let Some(client) = self.clients.get_mut(&(id as u32)) {
            let _ = client
                .channel
                .queue(&News::Sockets(sockets.len()), sockets)
                .and_then(|()| client.channel.flush());
        }
    }
}
