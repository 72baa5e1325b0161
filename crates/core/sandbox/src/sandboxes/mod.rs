//! Sandboxes after their start: finding them, keeping others off them, and removing them.

pub(crate) mod relatives;

use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use gabion_audit::{Event, Writer};
use gabion_base::channel::Channel;
use gabion_base::{Context, Error, Result, text};
use gabion_policy::paths::is_within;
use gabion_review::{ChangeCounts, Changes, Journal, ReviewedSandbox};
use gabion_store::{BusyLock, Record, Sandbox, Service, Store};
use rustix::net::sockopt::socket_peercred;
use rustix::process::{Pid, PidfdFlags, Signal};

use crate::messages::SupervisorRequest;
use crate::remains::{self, LeftBehind};

/// How long a supervisor may take to end once it has been told to.
pub(crate) const STOP_TIMEOUT: Duration = Duration::from_secs(60);
/// How long to wait for the lock of a sandbox that is stopped already.
pub(crate) const LOCK_TIMEOUT: Duration = Duration::from_secs(5);

/// A sandbox in the state directory, running or not, with the locks that this process holds on it.
pub struct StoredSandbox {
    pub store: Store,
    pub sandbox: Sandbox,
    pub record: Record,
    /// The lock that [`Self::occupy`] takes.
    pub(crate) busy_lock: Option<BusyLock>,
    /// Whether this process has the lock that a supervisor would have.
    pub(crate) is_locked_here: bool,
    /// The sandbox is paused, or awake for copies, for as long as this channel is open.
    pub(crate) hold_channel: Option<Channel>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum State {
    Running,
    Paused,
    Stopped,
}

impl State {
    pub fn name(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Paused => "paused",
            Self::Stopped => "stopped",
        }
    }
}

impl StoredSandbox {
    pub fn open(store: &Store, name: &str) -> Result<Self> {
        let not_started = || Error::new(format!("{name} has not started")).fix("try again in a moment");
        Self::of(store, store.sandbox(name)?)?.ok_or_else(not_started)
    }

    /// Returns `None` if the sandbox is missing, has not started or is damaged.
    pub fn find(store: &Store, name: &str) -> Option<Self> {
        Self::try_to_find(store, name).ok()?
    }

    /// Like [`Self::find`], but damage is an error.
    pub fn try_to_find(store: &Store, name: &str) -> Result<Option<Self>> {
        match store.sandbox_if_there(name) {
            Some(sandbox) => Self::of(store, sandbox),
            None => Ok(None),
        }
    }

    /// Reads the record in a sandbox's directory. Returns `None` if the sandbox has not started.
    pub fn of(store: &Store, sandbox: Sandbox) -> Result<Option<Self>> {
        let Some(mut record) = sandbox.record()? else { return Ok(None) };
        store.finish_freezing(&sandbox, &mut record)?;
        Ok(Some(Self {
            store: store.clone(),
            sandbox,
            record,
            busy_lock: None,
            is_locked_here: false,
            hold_channel: None,
        }))
    }

    /// Returns what the server has added, if the sandbox is one of `gabion serve`.
    pub fn service(&self) -> Option<&Service> {
        self.record.launch.service.as_ref()
    }

    /// Returns whether `directory` is in the sandbox's project.
    pub fn belongs_to(&self, directory: &Path) -> bool {
        is_within(directory, &self.record.workspace)
    }

    pub fn state(&self) -> State {
        let has_supervisor = self.record.ending.is_none() && !self.is_locked_here && self.sandbox.is_locked();
        if !has_supervisor {
            State::Stopped
        } else if self.record.paused {
            State::Paused
        } else {
            State::Running
        }
    }

    /// Returns the sandbox in the form that `gabion_review` takes.
    pub fn subject(&self) -> ReviewedSandbox<'_> {
        ReviewedSandbox { store: &self.store, sandbox: &self.sandbox, record: &self.record }
    }

    /// Lists the sandbox's changes. In a stopped sandbox, a rename that was left half done is rolled back first.
    pub fn changes(&self) -> Result<Changes> {
        match self.list_changes() {
            Err(error) if error.fix.is_none() => {
                Err(error.fix(format!("what it wrote is in {}", text::path(self.sandbox.path()))))
            }
            listed => listed,
        }
    }

    fn list_changes(&self) -> Result<Changes> {
        let changes = gabion_review::changes(self.subject())?;
        if !changes.has_unfinished_rename || self.state() != State::Stopped {
            return Ok(changes);
        }
        gabion_review::roll_back_renames(self.subject())?;
        gabion_review::changes(self.subject())
    }

    /// Returns whether a crash of the machine may have cut the sandbox's last writes short.
    pub fn may_be_incomplete(&self) -> bool {
        self.record.boot != gabion_store::boot_id() && !(self.record.lasting && self.record.ending.is_some())
    }

    /// Keeps other commands from applying, saving or restarting the sandbox, until this value is dropped. It also reads
    /// the record again.
    pub fn occupy(&mut self) -> Result<()> {
        if self.busy_lock.is_none() {
            self.busy_lock = Some(self.sandbox.occupy()?);
        }
        self.reload()
    }

    /// Reads the record again, and keeps the old one if the file has gone.
    pub(crate) fn reload(&mut self) -> Result<()> {
        if let Some(record) = self.sandbox.record()? {
            self.record = record;
        }
        self.store.finish_freezing(&self.sandbox, &mut self.record)
    }

    /// Takes the lock that a supervisor would have. Returns false if the sandbox is still running after `timeout`. Even
    /// a stopped sandbox needs some wait, because `gabion ls` holds the lock for an instant.
    pub fn lock(&mut self, timeout: Duration) -> Result<bool> {
        if !self.is_locked_here {
            self.is_locked_here = lock_within(&self.sandbox, timeout);
        }
        self.reload()?;
        Ok(self.is_locked_here)
    }

    /// Occupies the sandbox, and pauses it if it is running, so that its files stay as they are.
    pub fn hold_still(&mut self) -> Result<()> {
        self.occupy()?;
        self.hold_channel = self.ask(&SupervisorRequest::Hold)?.map(|(channel, _)| channel);
        if self.hold_channel.is_some() {
            return Ok(());
        }
        if !self.lock(LOCK_TIMEOUT)? {
            return Err(
                Error::new(format!("{} is in use, or was removed", self.sandbox.name)).fix("try again")
            );
        }
        Ok(())
    }

    /// Stops the sandbox, and gives its processes `grace` to end. Returns whether it was running, and leaves it occupied
    /// and locked.
    pub fn stop(&mut self, grace: Duration) -> Result<bool> {
        self.occupy()?;
        let was_running = self.state() != State::Stopped;
        if was_running {
            let has_failed = self.ask(&SupervisorRequest::Stop { grace }).is_err();
            if has_failed {
                terminate_supervisor(self.record.supervisor, &self.sandbox.name);
            }
        }
        let is_locked = self.lock(STOP_TIMEOUT)?;
        // The sandbox may be gone, since a supervisor removes one that ran one command and changed nothing.
        if !is_locked && self.sandbox.is_in_place() {
            return Err(Error::new(format!("{} did not stop", self.sandbox.name)).fix("try again"));
        }
        Ok(was_running)
    }

    /// Appends a lifecycle event to the sandbox's log, and ignores a failure to.
    pub fn log(&self, event: &str, message: Option<String>) {
        let event = Event::lifecycle(event, &self.sandbox.name, message);
        let _ = Writer::append_to(&self.store.log_path(&self.record.id, &self.sandbox.name), event);
    }

    /// Removes a sandbox that has nothing left. With the journal of an `apply`, undoing that brings the sandbox back.
    pub fn retire(self, apply: Option<&Journal>) -> Result<()> {
        let Some(apply) = apply else { return delete(&self.store, &self.sandbox) };
        if relatives::has_had_children(&self.sandbox) {
            relatives::remove_descendants(&self.store, &self.record.id);
        }
        std::fs::rename(self.sandbox.path(), apply.spent_sandbox())
            .cannot_on("remove", self.sandbox.path())?;
        release_cgroups(&self.record);
        self.log("removed", None);
        Ok(())
    }

    /// Counts the changes that removing the sandbox would throw away.
    pub fn unapplied(&self) -> Result<ChangeCounts> {
        if self.record.remove_afterwards {
            return Ok(ChangeCounts::default());
        }
        let advise =
            |error: Error| error.fix(format!("to remove it unseen: gabion rm --force {}", self.sandbox.name));
        Ok(self.changes().map_err(advise)?.count_changes())
    }

    fn is_running_command(&self) -> Result<bool> {
        if self.state() == State::Stopped {
            return Ok(false);
        }
        if !self.record.lasting {
            return Ok(true);
        }
        let Some(status) = self.status()? else { return Ok(false) };
        Ok(status.commands.iter().any(|command| command.code.is_none()))
    }
}

/// Returns all sandboxes, oldest first, and the names of those whose records are damaged.
pub fn all(store: &Store) -> (Vec<StoredSandbox>, Vec<String>) {
    let mut found = Vec::new();
    let mut damaged = Vec::new();
    for sandbox in store.sandboxes() {
        let name = sandbox.name.clone();
        match StoredSandbox::of(store, sandbox) {
            Ok(stored) => found.extend(stored),
            Err(_) => damaged.push(name),
        }
    }
    found.sort_by_key(|stored| stored.record.created);
    (found, damaged)
}

/// Keeps those sandboxes that are of the innermost project that holds `directory`.
pub fn of_project(mut found: Vec<StoredSandbox>, directory: &Path) -> Vec<StoredSandbox> {
    found.retain(|stored| stored.record.is_reviewed() && stored.parent().is_none());
    if !found.iter().any(|stored| stored.belongs_to(directory)) {
        // The sandboxes of the repository's subdirectories will do.
        let is_in_repository = |stored: &StoredSandbox| {
            let mut trees = stored.record.repositories.iter().flat_map(|repository| &repository.worktrees);
            is_within(&stored.record.workspace, directory)
                && trees.any(|tree| is_within(directory, &tree.root))
        };
        return found.into_iter().filter(is_in_repository).collect();
    }
    found.retain(|stored| stored.belongs_to(directory));
    let innermost = found.iter().map(|stored| stored.record.workspace.clone()).max();
    found.retain(|stored| Some(&stored.record.workspace) == innermost.as_ref());
    found
}

/// Takes a sandbox's lock. Returns false if that takes longer than `timeout`, or if the sandbox is removed meanwhile.
pub(crate) fn lock_within(sandbox: &Sandbox, timeout: Duration) -> bool {
    let began = Instant::now();
    while !sandbox.try_lock() {
        if began.elapsed() > timeout || !sandbox.is_in_place() {
            return false;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    true
}

/// Removes a sandbox. Without `force`, it refuses a sandbox that runs a command, and one whose unapplied work
/// `may_lose` refuses.
pub fn remove(
    store: &Store,
    name: &str,
    force: bool,
    may_lose: impl Fn(&ChangeCounts) -> bool,
) -> Result<()> {
    match stop_for_removal(store, name, force, may_lose)? {
        Some(stored) => delete_if_present(&stored),
        None => Ok(()),
    }
}

/// Like [`remove`], for `gabion rm`. Without `force`, what a lasting sandbox has outside the project is kept for a
/// while, as a run's has been. With `force`, that goes too.
pub fn remove_for_user(
    store: &Store,
    name: &str,
    force: bool,
    may_lose: impl Fn(&ChangeCounts) -> bool,
) -> Result<LeftBehind> {
    let mut left_behind = LeftBehind::default();
    let Some(stored) = stop_for_removal(store, name, force, may_lose)? else { return Ok(left_behind) };
    if force {
        remains::forget(store, Some(&stored.record.id));
    } else if stored.record.lasting && stored.parent().is_none() && stored.service().is_none() {
        left_behind = remains::keep(stored.subject(), &crate::config::real_home())?;
        remains::expire(store);
    }
    delete_if_present(&stored)?;
    Ok(left_behind)
}

/// Checks that a sandbox may be removed, and stops it. Returns `None` if nothing is left to delete, because the
/// sandbox has gone meanwhile, or had no readable record and was deleted here.
fn stop_for_removal(
    store: &Store,
    name: &str,
    force: bool,
    may_lose: impl Fn(&ChangeCounts) -> bool,
) -> Result<Option<StoredSandbox>> {
    let mut stored = match StoredSandbox::of(store, store.sandbox(name)?) {
        Ok(Some(stored)) => stored,
        Err(error) if !force => return Err(error),
        Ok(None) | Err(_) => {
            remove_without_record(store, name, force)?;
            return Ok(None);
        }
    };
    if !force {
        if stored.is_running_command()? {
            return if stored.sandbox.is_in_place() { Err(running_command_error(name)) } else { Ok(None) };
        }
        if let Some(error) = stored.child_with_work() {
            return Err(error);
        }
        let unapplied = stored.unapplied()?;
        if unapplied.has_work() && !may_lose(&unapplied) {
            return Err(unapplied_changes_error(name));
        }
        let was_running = stored.stop(Duration::ZERO)?;
        // A process in the background may have written since the changes were counted.
        if was_running && !unapplied.has_work() && stored.unapplied()?.has_work() {
            return Err(unapplied_changes_error(name));
        }
    }
    stored.stop(Duration::ZERO)?;
    Ok(Some(stored))
}

fn remove_without_record(store: &Store, name: &str, force: bool) -> Result<()> {
    let sandbox = store.sandbox(name)?;
    let has_ended = force && stop_without_record(&sandbox);
    let is_locked = has_ended || lock_within(&sandbox, Duration::from_millis(200));
    if !sandbox.is_in_place() {
        return Ok(());
    }
    if !is_locked {
        return Err(running_command_error(name));
    }
    delete(store, &sandbox)
}

fn delete_if_present(stored: &StoredSandbox) -> Result<()> {
    if stored.sandbox.is_in_place() {
        delete(&stored.store, &stored.sandbox)?;
    }
    Ok(())
}

fn running_command_error(name: &str) -> Error {
    Error::new(format!("{name} is running a command"))
        .fix(format!("end it and remove it with: gabion rm --force {name}"))
}

fn unapplied_changes_error(name: &str) -> Error {
    Error::new(format!("{name} has changes that were not applied"))
        .fix(format!("see them with `gabion diff {name}`, or throw them away with: gabion rm --force {name}"))
}

/// Stops a sandbox, and gives its processes `grace` to end. This also works if the record is damaged, which the
/// supervisor then writes anew as it ends.
pub fn stop(store: &Store, name: &str, grace: Duration) -> Result<()> {
    match StoredSandbox::open(store, name) {
        Ok(mut stored) => {
            stored.stop(grace)?;
            Ok(())
        }
        Err(error) => {
            let Some(sandbox) = store.sandbox_if_there(name) else { return Err(error) };
            let has_ended = stop_without_record(&sandbox);
            if has_ended { Ok(()) } else { Err(error) }
        }
    }
}

/// Finds the supervisor by its socket, and ends it. Returns true if it has ended, and the sandbox is then locked or gone.
fn stop_without_record(sandbox: &Sandbox) -> bool {
    let Ok(stream) = UnixStream::connect(sandbox.socket_path()) else { return false };
    let Ok(peer) = socket_peercred(stream) else { return false };
    terminate_supervisor(peer.pid.as_raw_nonzero().get(), &sandbox.name);
    lock_within(sandbox, STOP_TIMEOUT) || !sandbox.is_in_place()
}

/// Sends SIGTERM to a supervisor that cannot be asked to stop, such as one of another version.
fn terminate_supervisor(pid: i32, name: &str) {
    let Some(process) = Pid::from_raw(pid) else { return };
    let Ok(supervisor) = rustix::process::pidfd_open(process, PidfdFlags::empty()) else { return };
    // In another PID namespace, the same number is some other process.
    let title = std::fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    let title = title.trim_end_matches('\0');
    if title.len() > "gabion ".len() && supervisor_title(name).starts_with(title) {
        let _ = rustix::process::pidfd_send_signal(supervisor, Signal::TERM);
    }
}

/// Deletes a sandbox and its descendants. The caller holds the sandbox's lock.
pub fn delete(store: &Store, sandbox: &Sandbox) -> Result<()> {
    let record = sandbox.record().ok().flatten();
    if let Some(record) = &record
        && relatives::has_had_children(sandbox)
    {
        relatives::remove_descendants(store, &record.id);
    }
    let discarded = store.discard_sandbox(sandbox)?;
    if let Some(record) = record {
        release_cgroups(&record);
        let event = Event::lifecycle("removed", &sandbox.name, None);
        let _ = Writer::append_to(&store.log_path(&record.id, &sandbox.name), event);
    }
    discarded.delete()
}

/// Removes the empty cgroups that a supervisor leaves behind when it is killed.
pub fn release_cgroups(record: &Record) {
    for cgroup in &record.cgroups {
        let _ = std::fs::remove_dir(cgroup);
    }
}

/// Returns what `ps` shows for the supervisor of the sandbox `name`.
pub(crate) fn supervisor_title(name: &str) -> String {
    format!("gabion {name}")
}
