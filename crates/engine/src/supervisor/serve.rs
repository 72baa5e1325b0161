//! The supervisor's loop, while the command runs.

use std::io;
use std::net::UdpSocket;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::time::Instant;

use gabion_audit::{Event, MAX_LOG_SIZE, Writer};
use gabion_base::channel::{Channel, wait};
use gabion_base::{Context, Error, Result, text};
use gabion_guest::protocol::{Control, Exec, FromGuest, Report, ToGuest, VERSION};
use gabion_jail::cgroup::Cgroup;
use gabion_jail::{Jail, Settling};
use gabion_net::{Gateway, Notice};
use gabion_store::{CachedDirectory, Record, Sandbox, Store};
use gabion_survey::Survey;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::PollFlags;
use rustix::io::Errno;

use super::observed::{Interruption, Observed};
use super::{Message, Postman, Run};
use crate::limits::{Limits, Resource};
use crate::news::{News, Started};
use crate::watch::Watch;

/// An honest guest keeps within its windows, and at the end empties pipes of at most 1 MiB each.
const MAX_BACKLOG: usize = 8 << 20;
const DNS_QUESTIONS_PER_TURN: usize = 32;

pub(super) struct Running<'a> {
    pub store: &'a Store,
    pub run: &'a Run,
    pub sandbox: Sandbox,
    pub record: Record,
    pub started: Started,
    pub jail: Jail,
    pub cgroup: Cgroup,
    pub limits: Limits,
    pub gateway: Gateway,
    pub log: Writer,
    pub watch: Watch,
    pub inbox: Postman,
    pub resolver: Option<UdpSocket>,
    /// What the sandbox writes to directly, each directory with its survey.
    pub live: Vec<(PathBuf, Option<Survey>)>,
    pub _stored_masks: Vec<CachedDirectory>,
    pub observed: Observed,
    pub began: Instant,
}

impl Running<'_> {
    pub fn supervise(mut self, mut client: Channel) {
        if let Err(error) = self.serve(&mut client) {
            self.observed.interruption = Some(Interruption::Fault(error));
        }
        self.finish(client);
    }

    fn is_over(&self) -> bool {
        let Observed { status, interruption, failure, pid, .. } = &self.observed;
        status.is_some() || interruption.is_some() || (failure.is_some() && *pid == 0)
    }

    fn serve(&mut self, client: &mut Channel) -> Result<()> {
        let endings = SigSet::from(Signal::SIGTERM) | Signal::SIGINT | Signal::SIGHUP;
        let endings =
            endings.thread_block().and_then(|()| SignalFd::with_flags(&endings, SfdFlags::SFD_CLOEXEC));
        let endings = endings.cannot("watch for signals")?;
        let mut settling = Settling::begin();
        while !self.is_over() {
            self.log.flush().cannot("write the audit log")?;
            let deadlines = [self.limits.timeout, self.watch.first_check()];
            let patience = deadlines
                .into_iter()
                .flatten()
                .min()
                .map(|deadline| deadline.saturating_sub(self.began.elapsed()));
            let sources = [
                Some((self.jail.channel.as_fd(), self.jail.channel.interest())),
                Some((client.as_fd(), client.interest())),
                self.resolver.as_ref().map(|resolver| (resolver.as_fd(), PollFlags::IN)),
                Some((self.inbox.as_fd(), PollFlags::IN)),
                Some((endings.as_fd(), PollFlags::IN)),
            ];
            let [guest, attached, dns, inbox, ending] =
                wait(sources, settling.turn(patience)).cannot("wait")?.map(|ready| !ready.is_empty());
            if guest && !self.hear_guest(client)? && !self.is_over() {
                self.lost_guest()?;
            }
            if ending || (attached && !self.hear_client(client).unwrap_or(false)) {
                self.observed.interruption = Some(Interruption::Abandoned);
            }
            if dns {
                self.answer_dns();
            }
            if dns || inbox {
                self.read_inbox();
            }
            self.watch.start_when_due(self.began.elapsed(), &self.inbox)?;
            if self.limits.timeout.is_some_and(|limit| self.began.elapsed() >= limit) && !self.is_over() {
                self.hit(Resource::Timeout, true);
            }
            if self.log.size() > MAX_LOG_SIZE {
                return Err(Error::new("the audit log passed 1 GiB, so the sandbox was stopped")
                    .fix("split the work into several runs"));
            }
        }
        Ok(())
    }

    /// The kernel may have picked the guest when memory ran out.
    fn lost_guest(&mut self) -> Result<()> {
        if let Some((_, error)) = self.observed.failure.take() {
            return Err(error);
        }
        if self.cgroup.hits(gabion_jail::cgroup::Controller::Memory) == 0 {
            return Err(Error::new("the sandbox's first process was killed"));
        }
        self.hit(Resource::Memory, true);
        Ok(())
    }

    fn tell_guest(&mut self, message: &ToGuest) {
        // A guest that has gone shows as the end of its channel.
        let _ = self.jail.channel.post(message);
    }

    /// False when the client has gone.
    fn hear_client(&mut self, client: &mut Channel) -> io::Result<bool> {
        client.flush()?;
        let open = client.fill()?;
        while let Some(control) = client.take::<Control>()? {
            self.tell_guest(&ToGuest::Control(control));
        }
        Ok(open)
    }

    /// False when the guest has gone.
    pub fn hear_guest(&mut self, client: &mut Channel) -> Result<bool> {
        let _ = self.jail.channel.flush();
        let open = self.jail.channel.fill().cannot("hear the guest")?;
        while let Some(message) = self.jail.channel.take().cannot("understand the guest")? {
            self.handle(message, client)?;
        }
        if client.backlog().max(self.jail.channel.backlog()) > MAX_BACKLOG {
            return Err(Error::new("the guest does not keep to the protocol"));
        }
        Ok(open)
    }

    fn handle(&mut self, message: FromGuest, client: &mut Channel) -> Result<()> {
        let channel = &mut self.jail.channel;
        let mut descriptors = |count: u8| {
            (0..count)
                .map(|_| channel.descriptor())
                .collect::<io::Result<Vec<_>>>()
                .cannot("understand the guest")
        };
        match message {
            FromGuest::Ready { version: VERSION, enforced } if !self.observed.is_ready => {
                let mut given = descriptors(2)?.into_iter();
                self.resolver = given.next().map(UdpSocket::from);
                self.watch.show_processes(given.next());
                (self.observed.is_ready, self.started.landlock) = (true, enforced.landlock);
                let _ = client.post(&News::Started(self.started.clone()));
            }
            FromGuest::Ready { .. } => return Err(Error::new("the guest speaks another protocol")),
            FromGuest::Failed { code, error } => self.observed.failure = Some((code, error)),
            FromGuest::Started { pid } => self.observed.pid = pid,
            FromGuest::Exec(exec) => {
                self.observed.note_exec(&exec);
                self.log.record(exec_event(&exec));
            }
            FromGuest::Report(report) => {
                if let Report::Output(stream, data) = &report {
                    self.log.output(
                        self.observed.pid,
                        ["stdout", "stderr", "terminal"][*stream as usize],
                        data,
                    );
                }
                let _ = client.post(&News::Report(report));
            }
            FromGuest::Connect { id, pid, address, blocking } => {
                self.gateway.connect(id, pid, address, blocking)?
            }
            FromGuest::Connected { id, succeeded } => {
                self.gateway.deliver(id, descriptors(succeeded.into())?)
            }
            FromGuest::Sockets { id, count } => self.gateway.deliver(id, descriptors(count)?),
            FromGuest::Allocate { id, bytes } => {
                let refusal = (!self.watch.admits(bytes)).then_some(Errno::NOSPC.raw_os_error());
                refusal.inspect(|_| self.hit(Resource::Disk, false));
                self.tell_guest(&ToGuest::Verdict { id, refusal });
            }
            FromGuest::Exited { status, input_read, orphans } => {
                (self.observed.status, self.observed.input_read, self.observed.orphans) =
                    (Some(status), Some(input_read), orphans);
            }
        }
        Ok(())
    }

    pub fn answer_dns(&self) {
        let Some(resolver) = &self.resolver else { return };
        let mut packet = [0; 1500];
        for _ in 0..DNS_QUESTIONS_PER_TURN {
            let Ok((length, asker)) = resolver.recv_from(&mut packet) else { return };
            self.gateway.answer_dns(&packet[..length]).map(|reply| resolver.send_to(&reply, asker));
        }
    }

    pub fn read_inbox(&mut self) {
        for message in self.inbox.take() {
            match message {
                Message::Limit { resource, fatal } => self.hit(resource, fatal),
                Message::Network(Notice::Record(event)) => self.log.record(event),
                Message::Network(Notice::Reached(host)) => self.observed.note_reached(host),
                Message::Network(Notice::Blocked { host, port, remedy }) => {
                    self.observed.note_blocked(host, port, remedy)
                }
                Message::Network(Notice::Verdict { id, refusal }) => {
                    self.tell_guest(&ToGuest::Verdict { id, refusal })
                }
                Message::Network(Notice::NeedSockets { id }) => self.tell_guest(&ToGuest::OpenSockets { id }),
            }
        }
    }

    /// Each limit is recorded the first time that it is hit.
    pub fn hit(&mut self, resource: Resource, fatal: bool) {
        if fatal && !self.is_over() {
            self.observed.interruption = Some(Interruption::Limit(resource));
        }
        if self.observed.limits_hit.iter().any(|(known, _)| *known == resource) {
            return;
        }
        let (name, value) = (resource.name(), self.limits.show(resource));
        let effect = match resource {
            _ if fatal => "the sandbox was stopped",
            Resource::Memory => "a process was killed",
            Resource::Cpus => "the sandbox was slowed",
            Resource::Pids => "no more processes could start",
            Resource::Disk | Resource::Timeout => "no more could be written",
        };
        let what = if resource == Resource::Timeout { "time" } else { name };
        let message = format!("{what} limit reached (--{name} {value}): {effect}");
        self.log.record(Event::Limit { limit: name.to_owned(), value, message: message.clone() });
        self.observed.limits_hit.push((resource, message));
    }
}

fn exec_event(exec: &Exec) -> Event {
    let lossy = |text: &std::ffi::OsStr| text::lossy(text.as_encoded_bytes());
    Event::Exec {
        pid: exec.pid,
        ppid: exec.parent,
        path: lossy(exec.program.as_os_str()),
        argv: exec.argv.iter().map(|word| lossy(word)).collect(),
        cwd: lossy(exec.directory.as_os_str()),
        truncated: exec.truncated,
    }
}
