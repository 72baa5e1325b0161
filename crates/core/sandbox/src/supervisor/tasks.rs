//! Starts a program or a copy in a sandbox that is up.
//!
//! A client sends a [`Task`]. The supervisor checks it, fills in the sandbox's defaults, and gives the guest a [`Job`].

use std::path::{Path, PathBuf};
use std::time::Duration;

use gabion_base::{Error, ErrorKind, Result, text};
use gabion_guest::calls::{Action, Call};
use gabion_guest::protocol::{Job, ToGuest, Work};
use gabion_policy::paths::{Anchors, below};
use gabion_review::LowerLayers;
use gabion_view::SecretScanner;

use super::activity::examples_and_count;
use super::clients::{ClientId, Role};
use super::sessions::{Session, command_line};
use super::state::Supervisor;
use crate::messages::{Started, SupervisorReply, Task};

const MAX_RUNNING_COMMANDS: usize = 256;

/// The one user of a sandbox that has the host's tools.
pub(super) struct SandboxUser {
    pub name: String,
    pub uid: u32,
}

impl SandboxUser {
    /// Fails unless `requested`, which is `USER[:GROUP]`, has this user's name or id.
    pub fn check_is(&self, requested: &str) -> Result<()> {
        let Self { name, uid } = self;
        let user = requested.split_once(':').map_or(requested, |(user, _group)| user);
        if user == name || user == uid.to_string() {
            return Ok(());
        }
        Err(Error::new(format!("the sandbox has no user {}", text::escape(requested)))
            .with_kind(ErrorKind::UnknownUser)
            .fix(format!(
                "leave out --user, or use an --image: a sandbox with the host's tools has only {name} ({uid})"
            )))
    }
}

/// What a job has where its task says nothing else.
pub(super) struct JobDefaults {
    /// The first job, whose environment, directory and user the later ones inherit.
    pub template: Job,
    pub user: SandboxUser,
    /// The home directory inside the sandbox.
    pub home: PathBuf,
}

impl JobDefaults {
    fn job_for(&self, mut task: Task) -> Job {
        let template = &self.template;
        let anchors = Anchors { base: &template.directory, home: &self.home };
        if task.directory.is_none()
            && let Work::Call(call) = &mut task.work
        {
            call.path = anchors.resolve(&call.path).to_string_lossy().into_owned();
        }
        // Only the guest can find the home of another of an image's users, so `HOME` and `~` are then left to it.
        let is_other_user = task.user.is_some() && template.user.is_some() && task.user != template.user;
        let mut environment = template.environment.clone();
        if is_other_user {
            environment.retain(|entry| !entry.as_encoded_bytes().starts_with(b"HOME="));
        }
        environment.extend(task.environment);
        let mut directory = task.directory.map(|place| place.0).unwrap_or_default();
        if !(is_other_user && directory.starts_with("~")) {
            directory = anchors.resolve(directory);
        }
        Job {
            directory,
            environment,
            user: if is_other_user { task.user } else { template.user.clone() },
            work: task.work,
            stdio: task.stdio,
            is_input_null: task.is_input_null,
            is_traced: template.is_traced,
        }
    }
}

/// Tracks how the host has moved on since the sandbox was started, in ways that only a restart catches up with.
pub(super) struct Staleness {
    /// Finds the secrets that have appeared since the start, which the sandbox can read.
    secret_scanner: SecretScanner,
    /// Whether a client has been warned that the sandbox is behind the project. That is said only once.
    has_warned: bool,
}

impl Staleness {
    pub fn new(secret_scanner: SecretScanner) -> Self {
        Self { secret_scanner, has_warned: false }
    }
}

impl Supervisor<'_> {
    /// Whether a restart would go unnoticed.
    ///
    /// A sandbox that can write to the host could steer its next start, so it is restarted only when the user says so.
    pub fn is_idle(&self) -> bool {
        self.run.is_lasting()
            && self.change_log.live_mounts.is_empty()
            && !self.clients.has_children()
            && self.parent.is_none()
            && !self.storage.record.paused
            && !self.sessions.any_running()
            && !self.sessions.any_listed()
            && !self.clients.any_syncing()
            && self.has_no_processes()
            && self.guest.is_shared_memory_empty()
    }

    /// Starts a task for a client.
    ///
    /// With `may_be_stale`, an idle sandbox that a restart would bring up to date answers [`SupervisorReply::Stale`] instead.
    pub fn run_task(&mut self, client: ClientId, mut task: Task, may_be_stale: bool) -> Result<()> {
        let config = &self.run.config;
        self.check_task(&task)?;

        let exposed_secrets =
            self.staleness.secret_scanner.find_exposed(self.storage.store, &config.settings);
        let may_restart = may_be_stale && self.is_idle();
        let may_warn = !self.staleness.has_warned
            && self.parent.is_none()
            && config.launch.service.is_none()
            && is_program(&task);
        let is_behind = (may_restart || may_warn) && self.is_behind_project();
        if may_restart && (!exposed_secrets.is_empty() || is_behind) {
            self.clients.dismiss(client, &SupervisorReply::Stale);
            return Ok(());
        }
        let warns = is_behind && may_warn;
        self.staleness.has_warned |= warns;
        self.guest.refresh_host_overlays()?;

        let timeout = self.timeout_for(&task);
        let is_detached = task.is_detached;
        let label = task.label.take();
        let job = self.job_defaults.job_for(task);
        self.log_file_access(&job);
        let mut session = Session::new(&job, timeout, if is_detached { None } else { Some(client) });
        session.label = label;
        let id = self.sessions.add(session);
        self.resources.watcher.set_busy(true);
        self.guest.send(&ToGuest::Run(id, job));

        let exposed = exposed_secrets.iter().map(|path| below(path, &config.workspace).unwrap_or(path));
        let started = Started {
            command: id,
            exposed: examples_and_count(exposed),
            is_behind: warns,
            sync_waits_because: self.syncs.waits_because.clone(),
            ..self.start_report.clone()
        };
        self.clients.send(client, &SupervisorReply::Started(started));
        self.clients.set_role(client, if is_detached { Role::Dismissed } else { Role::Attached(id) });
        Ok(())
    }

    /// Fails if the sandbox cannot or must not run `task` now.
    fn check_task(&self, task: &Task) -> Result<()> {
        let name = self.storage.name();
        let config = &self.run.config;
        if self.run.is_only_for_copies() && is_program(task) {
            return Err(
                Error::new(format!("{name} is not running")).fix(format!("start it: gabion start {name}"))
            );
        }
        if self.storage.record.paused {
            return Err(Error::new(format!("{name} is paused"))
                .with_kind(ErrorKind::NotRunning)
                .fix(format!("let it go on: gabion resume {name}")));
        }
        if self.sessions.running_count() >= MAX_RUNNING_COMMANDS {
            return Err(Error::new(format!("{name} is running {MAX_RUNNING_COMMANDS} commands already"))
                .with_kind(ErrorKind::TooMany)
                .fix("wait for one to end"));
        }
        if config.image.is_none()
            && let Some(user) = &task.user
        {
            self.job_defaults.user.check_is(user)?;
        }
        if !self.guest.capabilities.terminals && task.stdio.terminal.is_some() {
            return Err(gabion_tier::lacks(self.run.config.isolation(), "terminals"));
        }
        config.check_for_secrets("the command line", command_line(&task.work).iter().chain(&task.environment))
    }

    /// Whether a restart would show the sandbox commits or applied files that it does not see.
    fn is_behind_project(&self) -> bool {
        // A sandbox that has a baseline has just been synced.
        if self.storage.record.baseline.is_some() {
            return false;
        }
        let settlement = gabion_review::plan_cleanup(self.storage.subject(), LowerLayers::Same);
        settlement.is_ok_and(|settlement| settlement.is_behind)
    }

    /// Returns the task's own timeout, or else a program's default. A timeout of zero means none.
    fn timeout_for(&self, task: &Task) -> Option<Duration> {
        let default = if is_program(task) {
            self.run.config.command_timeout(task.stdio.terminal.is_some() || task.is_detached)
        } else {
            None
        };
        task.timeout.or(default).filter(|timeout| !timeout.is_zero())
    }

    /// Logs a job that copies or changes files for a client. The guest itself reports the programs that run.
    fn log_file_access(&mut self, job: &Job) {
        let (event, path) = match &job.work {
            Work::Program(_) => return,
            Work::Send(path) => ("copied-out", job.directory.join(path)),
            Work::Receive(path, _) => ("copied-in", job.directory.join(path)),
            Work::Call(Call { path, action }) => {
                let event = match action {
                    Action::Read => "copied-out",
                    Action::Write(_) => "copied-in",
                    Action::MakeDirectory => "made-directory",
                    Action::MoveTo(_) => "moved",
                    Action::Remove => "deleted",
                    Action::Stat | Action::List { .. } | Action::Watch { .. } => return,
                };
                (event, Path::new(path).to_owned())
            }
        };
        self.log_lifecycle(event, Some(text::lossy(path.as_os_str().as_encoded_bytes())));
    }
}

fn is_program(task: &Task) -> bool {
    matches!(task.work, Work::Program(_))
}
