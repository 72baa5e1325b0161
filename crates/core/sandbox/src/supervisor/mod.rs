//! The supervisor: the process that builds one sandbox, serves it while it is up, and records its end.
//!
//! It is a process apart from the one at the terminal, so that limits hold while that one is suspended, and so that the
//! sandbox is ended and recorded when that one is killed.
//!
//! A supervisor's life has three stages, each in a module:
//! 1. `launch` builds the sandbox, and returns a `Supervisor`. `state` lists the parts of that.
//! 2. `event_loop` waits for the guest (`guest_messages`), for clients (`requests`), for the supervisor's own threads
//!    (`inbox`) and for timers.
//! 3. `finish` ends the sandbox, sends the summary and tidies up.
//!
//! This file has what the rest of the engine uses: the description of a start, and the functions that fork a supervisor.

mod activity;
mod change_log;
mod children;
mod clients;
mod clues;
mod commands;
mod event_loop;
mod finish;
mod guest;
mod guest_messages;
mod inbox;
mod launch;
mod network;
mod pause;
mod record;
mod requests;
mod resources;
mod saved_memory;
mod service;
mod sessions;
mod shutdown;
mod sign_in;
mod state;
mod summary;
mod sync;
mod tasks;

use std::ffi::OsString;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use gabion_base::channel::Channel;
use gabion_base::{Context, Error, Result};
use gabion_guest::protocol::Stdio;
use gabion_jail::sys;
use gabion_store::{Record, Repository, SavedState, Store};
use gabion_view::BaselineStage;
use rustix::thread::UnshareFlags;

use crate::config::Config;
use crate::messages::{MAX_FRAME, Started, SupervisorReply};
use crate::sandboxes::StoredSandbox;

pub(crate) use record::ProjectFacts;

/// A sandbox to start.
pub struct Run {
    pub config: Config,
    /// The sandbox's name. A new sandbox that has none is given one.
    pub name: Option<String>,
    /// The program and its arguments. It is empty for a lasting sandbox.
    pub command: Vec<OsString>,
    /// The working directory inside the sandbox. The default is the workspace.
    pub directory: Option<PathBuf>,
    pub stdio: Stdio,
    /// Whether the command's standard input is `/dev/null`, and not a pipe.
    pub is_input_null: bool,
    pub afterwards: Afterwards,
    pub past: Past,
    /// The id of the layer of saved memory whose processes the sandbox resumes.
    pub memory: Option<String>,
}

/// What becomes of a run's sandbox once its command has ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Afterwards {
    /// The sandbox is kept if it has changes to review.
    KeepForReview,
    Remove,
    /// The sandbox is kept if the command succeeds, because the caller wants its files.
    KeepOnSuccess,
}

/// The files that a sandbox starts with.
pub enum Past {
    /// The sandbox is new, and has only what it sees of the host.
    None,
    /// The sandbox is new, and starts with the files of a snapshot or of another sandbox.
    Saved(Box<SavedState>),
    /// The sandbox has run before, and starts with its own files.
    Own {
        record: Box<Record>,
        /// The repositories that the sandbox keeps as it knows them.
        repositories: Vec<Repository>,
        restart: Restart,
        /// Whether the sandbox's changes stay based on what they were, so that it gets no new baseline.
        keeps_base: bool,
    },
}

/// Why a sandbox that has run before is started again.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Restart {
    /// The user asked for the start.
    Asked,
    /// An idle sandbox is restarted for a snapshot or a new rule.
    Unnoticed,
    /// An idle sandbox is restarted so that its next command sees the host as it is.
    CatchUp,
    /// A stopped sandbox is started only to copy files in or out, and only for as long as the caller stays.
    Brief,
}

impl Run {
    /// Describes a sandbox that has no command of its own, and stays up until it is stopped.
    pub fn lasting(config: Config, name: Option<String>, directory: Option<PathBuf>, past: Past) -> Self {
        let memory = match &past {
            Past::Saved(saved) => saved.memory.as_ref().map(|memory| memory.layer.clone()),
            Past::None | Past::Own { .. } => None,
        };
        Self {
            memory,
            config,
            name,
            command: Vec::new(),
            directory,
            stdio: Stdio::default(),
            is_input_null: true,
            afterwards: Afterwards::KeepForReview,
            past,
        }
    }

    pub fn is_lasting(&self) -> bool {
        self.command.is_empty()
    }

    /// Whether the sandbox has run before.
    fn is_restart(&self) -> bool {
        matches!(self.past, Past::Own { .. })
    }

    /// Whether the sandbox is started only to copy files, and so runs no program.
    fn is_only_for_copies(&self) -> bool {
        matches!(self.past, Past::Own { restart: Restart::Brief, .. })
    }
}

/// Starts a lasting sandbox, and returns once it is up. The sandbox then needs the calling process no more.
pub fn start_lasting(store: &Store, run: &mut Run) -> Result<Started> {
    start_lasting_with(store, run, &mut |_, _, _| {})
}

/// Like [`start_lasting`], and tells `progress` how many of the project's files have been copied, and of how many.
pub fn start_lasting_with(
    store: &Store,
    run: &mut Run,
    progress: &mut dyn FnMut(BaselineStage, u64, u64),
) -> Result<Started> {
    let (_channel, started) = start_held(store, run, progress)?;
    Ok(started)
}

/// Like [`start_lasting_with`], and also returns the channel to the supervisor.
///
/// If this host cannot restore the sandbox's saved memory, the sandbox is started again with its files alone.
pub(crate) fn start_held(
    store: &Store,
    run: &mut Run,
    progress: &mut dyn FnMut(BaselineStage, u64, u64),
) -> Result<(Channel, Started)> {
    let reason = match start_and_wait(store, run, progress) {
        Ok(success) => return Ok(success),
        Err(error) => error,
    };
    let Some(memory) = run.memory.take() else { return Err(reason) };
    // The failed start has used up the names of its generation's directories.
    if let Past::Own { record, .. } = &mut run.past {
        record.generation += 1;
    }
    let without_memory = start_and_wait(store, run, progress);
    run.memory = Some(memory);
    let (channel, started) = without_memory?;
    if let Ok(stored) = StoredSandbox::open(store, &started.name) {
        stored.log("memory-lost", Some(reason.message.clone()));
    }
    Ok((channel, Started { lost_memory: Some(reason), ..started }))
}

fn start_and_wait(
    store: &Store,
    run: &Run,
    progress: &mut dyn FnMut(BaselineStage, u64, u64),
) -> Result<(Channel, Started)> {
    let mut channel = start(store, run)?;
    let started = hear_start(&mut channel, progress)?;
    Ok((channel, started))
}

/// Reads a new supervisor's messages until its sandbox is up, or has failed to start.
pub fn hear_start(
    channel: &mut Channel,
    progress: &mut dyn FnMut(BaselineStage, u64, u64),
) -> Result<Started> {
    loop {
        match channel.receive().cannot("hear the supervisor")? {
            Some(SupervisorReply::Copying { stage, done, total }) => progress(stage, done, total),
            Some(SupervisorReply::Started(started)) => return Ok(started),
            Some(SupervisorReply::Failed(error)) => return Err(error),
            _ => return Err(Error::new("the supervisor ended before the sandbox was up")),
        }
    }
}

/// Forks a supervisor, and returns the channel on which it sends [`SupervisorReply`].
///
/// Closing the channel ends a sandbox that has a command.
pub fn start(store: &Store, run: &Run) -> Result<Channel> {
    run.config.check_before_start()?;
    run.config.check_for_secrets("the command line", run.command.iter())?;
    if let Some(name) = &run.name {
        gabion_store::check_name(name)?;
    }
    let (callers_end, supervisors_end) = UnixStream::pair().cannot("make a socket pair")?;
    let child = sys::fork(UnshareFlags::empty()).cannot("start the supervisor")?;
    if child.is_some() {
        return Ok(Channel::new(callers_end, MAX_FRAME));
    }
    sys::run_detached(Channel::new(supervisors_end, MAX_FRAME), |mut starter| {
        match launch::launch(store, run, &mut starter) {
            Ok(supervisor) => supervisor.supervise(starter),
            Err(error) => {
                log::debug!("the launch failed: {error}");
                let _ = starter.send(&SupervisorReply::Failed(error));
            }
        }
        0
    })
}
