//! The other commands that talk to a supervisor, through a socket in the sandbox's directory.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixListener;
use std::time::{Duration, Instant};

use gabion_audit::Event;
use gabion_base::channel::Channel;
use gabion_base::{Context, Error, Result, text, tree};
use gabion_guest::protocol::{Control, FIRST_JOB, Job, ToGuest, Work};
use gabion_policy::paths::{Anchors, below};
use gabion_review::Subject;

use super::observed::{Interruption, first_few};
use super::serve::Running;
use super::sessions::Session;
use crate::config::carried_variables;
use crate::news::{Ask, News, Started, Status, Task, VERSION};

const MOST_CLIENTS: usize = 512;
const MOST_COMMANDS: usize = 256;
const PAUSE_PATIENCE: Duration = Duration::from_secs(12);

pub(super) struct Client {
    pub channel: Channel,
    pub role: Role,
}

pub(super) enum Role {
    New,
    Greeted,
    /// It started a lasting sandbox, and waits for the walls to stand.
    Starter,
    Attached(u32),
    /// What it asked for has to wait until no other client holds the sandbox.
    Deferred(Box<Ask>),
    Pausing {
        holds: bool,
    },
    Holding,
    Stopping,
    /// It has had its last news, and goes when that has been sent.
    Dismissed,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stillness {
    Moving,
    Asked(Instant),
    Still,
}

impl Stillness {
    pub fn time_left(self) -> Option<Duration> {
        if let Self::Asked(since) = self {
            Some(PAUSE_PATIENCE.saturating_sub(since.elapsed()))
        } else {
            None
        }
    }
}

impl Running<'_> {
    pub fn listen(&mut self) -> Result<()> {
        let path = self.sandbox.socket_path();
        let _ = std::fs::remove_file(&path);
        let listener =
            UnixListener::bind(&path).and_then(|listener| listener.set_nonblocking(true).map(|()| listener));
        self.listener = Some(listener.cannot_on("listen in", self.sandbox.path())?);
        Ok(())
    }

    pub fn accept(&mut self) {
        let Some(Ok((stream, _))) = self.listener.as_ref().map(UnixListener::accept) else { return };
        let is_own = rustix::net::sockopt::socket_peercred(&stream)
            .is_ok_and(|peer| peer.uid == rustix::process::geteuid());
        if is_own {
            let client = self.admit(Channel::new(stream, super::MAX_FRAME), Role::New);
            self.hear_client(client);
        }
    }

    pub fn admit(&mut self, channel: Channel, role: Role) -> u32 {
        self.clients_seen = self.clients_seen.wrapping_add(1);
        self.clients.insert(self.clients_seen, Client { channel, role });
        self.clients_seen
    }

    /// A client that has gone shows as the end of its channel.
    pub fn tell(&mut self, client: u32, news: &News) {
        if let Some(Client { channel, .. }) = self.clients.get_mut(&client) {
            let _ = if self.is_closing { channel.queue(news, Vec::new()) } else { channel.post(news) };
        }
    }

    pub fn set_role(&mut self, client: u32, role: Role) {
        self.clients.get_mut(&client).into_iter().zip([role]).for_each(|(client, role)| client.role = role);
    }

    pub fn dismiss(&mut self, client: u32, news: &News) {
        self.tell(client, news);
        self.set_role(client, Role::Dismissed);
    }

    pub fn clients_in(&self, is_in: impl Fn(&Role) -> bool) -> Vec<u32> {
        self.clients.iter().filter(|(_, client)| is_in(&client.role)).map(|(id, _)| *id).collect()
    }

    pub fn hear_client(&mut self, id: u32) {
        if self.read_client(id).unwrap_or(false) {
            return;
        }
        match self.clients.get(&id).map(|client| &client.role) {
            // It may only have shut its end, and still wants the summary.
            Some(Role::Attached(FIRST_JOB)) => {
                return self.observed.interruption = Some(Interruption::Abandoned);
            }
            Some(Role::Attached(job)) => self.detach(*job),
            _ => {}
        }
        self.clients.remove(&id);
        self.go_on_unless_held();
    }

    /// False when the client has gone.
    fn read_client(&mut self, id: u32) -> io::Result<bool> {
        let Some(client) = self.clients.get_mut(&id) else { return Ok(true) };
        client.channel.flush()?;
        let open = client.channel.fill()?;
        while let Some(Client { channel, role }) = self.clients.get_mut(&id) {
            match role {
                Role::New => match channel.take::<u32>()? {
                    Some(version) => channel
                        .post(&VERSION)
                        .map(|()| *role = if version == VERSION { Role::Greeted } else { Role::Dismissed })?,
                    None => break,
                },
                Role::Greeted => match channel.take()? {
                    Some(ask) => self.answer(id, ask),
                    None => break,
                },
                _ => match (channel.take::<Control>()?, &*role) {
                    (Some(control), &Role::Attached(job)) => self.tell_guest(&ToGuest::Control(job, control)),
                    (Some(_), _) => {}
                    (None, _) => break,
                },
            }
        }
        Ok(open)
    }

    fn is_held(&self) -> bool {
        self.clients.values().any(|client| matches!(client.role, Role::Holding | Role::Pausing { .. }))
    }

    fn answer(&mut self, client: u32, ask: Ask) {
        let name = &self.sandbox.name;
        let answered = match ask {
            _ if self.clients.len() > MOST_CLIENTS => {
                Err(Error::new(format!("{name} has over {MOST_CLIENTS} clients")))
            }
            Ask::Status => Ok(self.dismiss(client, &News::Status(Box::new(self.status())))),
            Ask::Stop { grace } => Ok(self.begin_stopping(client, grace)),
            // Its channel ends with this process, and the client then finds the sandbox stopped or back up.
            _ if self.stop_by.is_some() => Ok(self.set_role(client, Role::Stopping)),
            Ask::Attach(job)
                if job != FIRST_JOB
                    && self.sessions.get(&job).is_some_and(|session| session.describe(job).is_some()) =>
            {
                self.tell(client, &News::Started(Started { command: job, ..self.started.clone() }));
                Ok(self.attach(job, client))
            }
            Ask::Attach(job) => Err(Error::new(format!("{name} has no command {job} to attach to"))
                .fix(format!("list them with: gabion inspect {name}"))),
            _ if self.is_held() => Ok(self.set_role(client, Role::Deferred(Box::new(ask)))),
            Ask::Run { task, may_be_stale } => self.run_task(client, task, may_be_stale),
            Ask::StopIfIdle if self.is_idle() => Ok(self.begin_stopping(client, Duration::ZERO)),
            Ask::StopIfIdle => Ok(self.dismiss(client, &News::Done)),
            Ask::Pause | Ask::Hold => Ok(self.pause(client, matches!(ask, Ask::Hold))),
            Ask::Resume => self.note_paused(false).map(|()| {
                self.dismiss(client, &News::Done);
                self.go_on_unless_held();
            }),
        };
        answered.unwrap_or_else(|error| self.dismiss(client, &News::Failed(error)));
    }

    /// Whether a restart would go unnoticed.
    fn is_idle(&self) -> bool {
        let is_empty = |directory| {
            tree::open_dir(directory, "").and_then(tree::entries).is_ok_and(|entries| entries.is_empty())
        };
        let has_commands =
            self.sessions.iter().any(|(id, session)| session.is_running() || session.describe(*id).is_some());
        self.run.is_lasting()
            && !self.record.paused
            && !has_commands
            && self.watch.is_empty()
            && self.shared_memory.as_ref().is_some_and(is_empty)
    }

    fn run_task(&mut self, client: u32, task: Task, may_be_stale: bool) -> Result<()> {
        let (name, config) = (&self.sandbox.name, &self.run.config);
        if self.record.paused {
            return Err(
                Error::new(format!("{name} is paused")).fix(format!("let it go on: gabion resume {name}"))
            );
        }
        if self.sessions.values().filter(|session| session.is_running()).count() >= MOST_COMMANDS {
            return Err(Error::new(format!("{name} is running {MOST_COMMANDS} commands already"))
                .fix("wait for one to end"));
        }
        task.user.as_deref().map_or(Ok(()), |user| self.check_user(user))?;
        let exposed = self.sentry.exposed(self.store, &config.settings);
        let subject = Subject { store: self.store, sandbox: &self.sandbox, record: &self.record };
        let is_behind =
            || gabion_review::settlement(subject, false).is_ok_and(|settlement| settlement.is_behind);
        if may_be_stale && self.is_idle() && (!exposed.is_empty() || is_behind()) {
            return Ok(self.dismiss(client, &News::Stale));
        }
        for (overlay, is_writable) in &self.overlays {
            gabion_jail::forget_lookups(overlay.as_fd(), *is_writable)
                .cannot("bring the project up to date")?;
        }
        let is_program = matches!(task.work, Work::Program(_));
        let default =
            config.command_timeout(task.stdio.terminal.is_some() || task.is_detached).filter(|_| is_program);
        let directory = Anchors { base: &self.template.directory, home: &config.home };
        let job = Job {
            environment: [self.template.environment.clone(), task.environment].concat(),
            directory: directory.resolve(task.directory.map(|place| place.0).unwrap_or_default()),
            work: task.work,
            stdio: task.stdio,
        };
        self.jobs_seen += 1;
        let (id, timeout) = (self.jobs_seen, task.timeout.or(default).filter(|limit| !limit.is_zero()));
        let exposed = first_few(exposed.iter().map(|path| below(path, &config.workspace).unwrap_or(path)));
        self.log_copy(&job);
        self.sessions.insert(id, Session::new(&job, timeout, (!task.is_detached).then_some(client)));
        self.tell_guest(&ToGuest::Run(id, job));
        self.tell(client, &News::Started(Started { command: id, exposed, ..self.started.clone() }));
        self.set_role(client, if task.is_detached { Role::Dismissed } else { Role::Attached(id) });
        Ok(())
    }

    fn check_user(&self, asked: &str) -> Result<()> {
        let (name, uid) = &self.user;
        let is_own = |part: &str| part == name || part == uid.to_string();
        asked.split(':').next().is_some_and(is_own).then_some(()).ok_or_else(|| {
            Error::new(format!("{} has no user {}", self.sandbox.name, text::escape(asked)))
                .fix(format!("leave out --user: a sandbox with the host's tools has only {name} ({uid})"))
        })
    }

    fn log_copy(&mut self, job: &Job) {
        let (event, path) = match &job.work {
            Work::Program(_) => return,
            Work::Send(path) => ("copied-out", path),
            Work::Receive(path, _) => ("copied-in", path),
        };
        let path = text::lossy(job.directory.join(path).as_os_str().as_encoded_bytes());
        self.log.record(Event::lifecycle(event, &self.sandbox.name, Some(path)));
    }

    fn status(&self) -> Status {
        fn texts<T: ToString>(values: &[T]) -> Vec<String> {
            values.iter().map(ToString::to_string).collect()
        }
        let settings = &self.run.config.settings;
        Status {
            started: self.began_at,
            paused: self.record.paused,
            commands: self.sessions.iter().filter_map(|(id, session)| session.describe(*id)).collect(),
            limits: self.started.limits.clone(),
            usage: self.watch.usage(),
            allow: texts(&settings.allow),
            deny: texts(&settings.deny),
            publish: texts(&settings.publish),
            mounts: texts(&settings.mounts),
            environment: carried_variables(settings),
        }
    }

    fn begin_stopping(&mut self, client: u32, grace: Duration) {
        self.set_role(client, Role::Stopping);
        if self.stop_by.is_none() && !grace.is_zero() {
            self.tell_guest(&ToGuest::Terminate);
        }
        let due = self.began.elapsed().saturating_add(grace);
        self.stop_by = Some(self.stop_by.map_or(due, |earlier| earlier.min(due)));
    }

    fn pause(&mut self, client: u32, holds: bool) {
        self.set_role(client, Role::Pausing { holds });
        if self.stillness == Stillness::Still {
            return self.hear_paused(true);
        }
        self.stillness = Stillness::Asked(Instant::now());
        self.tell_guest(&ToGuest::Pause);
    }

    pub fn hear_paused(&mut self, is_still: bool) {
        if self.stillness == Stillness::Moving {
            return;
        }
        let failure = || {
            Error::new(format!("cannot hold {}'s processes still", self.sandbox.name)).fix(format!(
                "it may be at its limit of processes; stop it first: gabion stop {}",
                self.sandbox.name
            ))
        };
        let mut outcome = if is_still { Ok(()) } else { Err(failure()) };
        self.stillness = Stillness::Still;
        for client in self.clients_in(|role| matches!(role, Role::Pausing { holds: false })) {
            outcome = outcome.and_then(|()| self.note_paused(true));
            self.dismiss(client, &outcome.clone().map_or_else(News::Failed, |()| News::Done));
        }
        for client in self.clients_in(|role| matches!(role, Role::Pausing { .. })) {
            match outcome.clone() {
                Ok(()) => {
                    // What is about to be applied would afterwards be no change.
                    self.log_files_now();
                    self.tell(client, &News::Done);
                    self.set_role(client, Role::Holding);
                }
                Err(error) => self.dismiss(client, &News::Failed(error)),
            }
        }
        if !is_still {
            let _ = self.note_paused(false);
        }
        self.go_on_unless_held();
    }

    fn note_paused(&mut self, paused: bool) -> Result<()> {
        if std::mem::replace(&mut self.record.paused, paused) == paused {
            return Ok(());
        }
        self.log.record(Event::lifecycle(
            if paused { "paused" } else { "resumed" },
            &self.sandbox.name,
            None,
        ));
        // On a full disk it can still be resumed.
        self.sandbox.save(&self.record).or_else(|error| {
            if paused {
                self.record.paused = false;
                Err(error)
            } else {
                Ok(())
            }
        })
    }

    fn go_on_unless_held(&mut self) {
        if !self.is_held() && !self.record.paused && self.stillness != Stillness::Moving {
            self.stillness = Stillness::Moving;
            self.tell_guest(&ToGuest::Resume);
        }
        for id in self.clients_in(|role| matches!(role, Role::Deferred(_))) {
            let role =
                self.clients.get_mut(&id).map(|client| std::mem::replace(&mut client.role, Role::Greeted));
            match role {
                Some(Role::Deferred(ask)) => self.answer(id, *ask),
                other => other.into_iter().for_each(|role| self.set_role(id, role)),
            }
        }
    }
}
