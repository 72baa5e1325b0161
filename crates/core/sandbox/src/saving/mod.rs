//! Saves a sandbox's files, and starts sandboxes from saved ones: snapshots, forks, rollbacks and resets.
//!
//! This module has snapshots and forks, and the order of a save. [`files`] and [`memory`] do the saving, [`project`]
//! adds a copy of the project to a snapshot, and [`restore`] gives saved files to a new or an existing sandbox.

mod files;
mod memory;
mod project;
mod restore;

use gabion_base::{Context, Error, Result};
use gabion_store::{Lease, SavedState};
use serde::{Deserialize, Serialize};

use crate::config::{Config, Extensions};
use crate::garbage::collect_layers;
use crate::messages::Started;
use crate::sandboxes::StoredSandbox;
use crate::supervisor::{Past, Restart, Run, start_lasting};
pub use restore::{fit_to_workspace, has_project_files};

/// What a save does with the processes of a sandbox that has a kernel of its own.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum ProcessRetention {
    Dropped,
    KeptIfPossible,
    /// The save fails if the processes cannot be saved.
    Kept,
}

/// What saved changes lie over when they are used.
#[derive(Clone, Copy, PartialEq, Eq)]
enum RestoreOver {
    /// The same baseline as the sandbox's, so that a copy starts with exactly the sandbox's files.
    SameBaseline,
    /// The project as it is then, unless the sandbox has work in git or processes that go with its baseline.
    CurrentProject,
}

/// A sandbox's saved state, and the reason why its processes could not be saved too.
pub type SavedWithLoss = (SavedState, Option<Error>);

/// The outcome of a save that has succeeded.
struct CompletedSave {
    saved: SavedState,
    /// Why the sandbox's processes could not be saved too.
    lost_memory: Option<Error>,
    /// Whether an idle sandbox, which was stopped for the save, has started again.
    restarted: Result<()>,
}

impl StoredSandbox {
    /// Saves the sandbox as the snapshot `name`. With `with_project`, the snapshot has its own copy of the project.
    pub fn snapshot(
        &mut self,
        extensions: &'static dyn Extensions,
        name: &str,
        with_project: bool,
        may_replace: bool,
        processes: ProcessRetention,
    ) -> Result<SavedWithLoss> {
        let store = self.store.clone();
        store.check_snapshot_name(name, may_replace)?;
        let lease = store.lease_layers()?;
        let outcome = self.write_snapshot(extensions, &lease, name, with_project, may_replace, processes);
        drop(lease);
        if outcome.is_err() || may_replace {
            collect_layers(&store, extensions);
        }
        if outcome.is_ok() {
            self.log("snapshot", Some(name.to_owned()));
        }
        outcome
    }

    fn write_snapshot(
        &mut self,
        extensions: &'static dyn Extensions,
        lease: &Lease,
        name: &str,
        with_project: bool,
        may_replace: bool,
        processes: ProcessRetention,
    ) -> Result<SavedWithLoss> {
        let CompletedSave { mut saved, lost_memory, restarted } =
            self.save(extensions, lease, processes, RestoreOver::CurrentProject)?;
        if with_project {
            saved = self.add_project_copy(extensions, lease, saved)?;
        }
        saved.name = Some(name.to_owned());
        self.store.save_snapshot(name, &saved, may_replace)?;
        restarted.map_err(|error| error.at(format!("{name} is saved, but its source is stopped")))?;
        Ok((saved, lost_memory))
    }

    /// Starts a lasting sandbox for each of `names`, with this one's files and flags.
    pub fn fork(
        &mut self,
        extensions: &'static dyn Extensions,
        names: Vec<Option<String>>,
        mut on_start: impl FnMut(&Run, &Started),
    ) -> Result<()> {
        let store = self.store.clone();
        if let Some(parent) = self.parent() {
            let name = &self.sandbox.name;
            return Err(Error::new(format!("{name} is a child of {parent}, and cannot be forked"))
                .fix(format!("copy its files: gabion snapshot {name} SNAP; gabion create --snapshot SNAP")));
        }
        for name in names.iter().flatten() {
            store.check_free(name)?;
        }
        let carried = self.carried_secrets()?;
        let mut config = self.config_with_secrets(extensions, carried.as_ref())?;
        config.launch.is_fork = true;
        config.settings.publish.clear();
        config.remove_owner();
        let directory = self.record.launch.workdir.clone().map(|path| path.0);
        let lease = store.lease_layers()?;
        let (saved, lost_memory) = self.save_for_forks(extensions, &lease)?;
        let mut run = Run::lasting(config, None, directory, Past::Saved(Box::new(saved)));
        for name in names {
            run.name = name;
            let mut started = start_lasting(&store, &mut run)?;
            started.lost_memory = started.lost_memory.or(lost_memory.clone());
            self.log("forked", Some(started.name.clone()));
            on_start(&run, &started);
        }
        Ok(())
    }

    /// Saves the files of a running sandbox for a new child. The sandbox is never restarted for that, and is free for
    /// other commands afterwards.
    pub(crate) fn save_for_child(mut self, lease: &Lease) -> Result<SavedState> {
        self.hold_still()?;
        if self.hold_channel.is_none() {
            return Err(self.not_running());
        }
        self.save_by_copying(lease, self.record.baseline.is_some())
    }

    /// Saves the sandbox so that copies start with exactly its files, and then frees it for other commands.
    pub fn save_for_forks(
        &mut self,
        extensions: &'static dyn Extensions,
        lease: &Lease,
    ) -> Result<SavedWithLoss> {
        let CompletedSave { saved, lost_memory, restarted } =
            self.save(extensions, lease, ProcessRetention::KeptIfPossible, RestoreOver::SameBaseline)?;
        restarted?;
        self.busy_lock = None;
        self.sync_filesystem()?;
        Ok((saved, lost_memory))
    }

    /// Writes all that is cached for the filesystem of the sandbox's directory to the disk.
    pub(crate) fn sync_filesystem(&self) -> Result<()> {
        rustix::fs::syncfs(&self.sandbox).cannot_on("sync", self.sandbox.path())
    }

    /// Saves the sandbox. An idle one is stopped for that and started again, and one that is at work is paused.
    fn save(
        &mut self,
        extensions: &'static dyn Extensions,
        lease: &Lease,
        processes: ProcessRetention,
        over: RestoreOver,
    ) -> Result<CompletedSave> {
        let restart_config = self.stop_if_idle(extensions)?;
        self.hold_still()?;
        let outcome = self.save_memory_and_files(lease, processes, over);
        self.hold_channel = None;
        if let Ok((_, Some(loss))) = &outcome {
            self.log("memory-lost", Some(loss.message.clone()));
        }
        let restarted = match restart_config {
            Some(config) => self.restart_after_save(config),
            None => Ok(()),
        };
        let (saved, lost_memory) = outcome?;
        Ok(CompletedSave { saved, lost_memory, restarted })
    }

    fn save_memory_and_files(
        &mut self,
        lease: &Lease,
        processes: ProcessRetention,
        over: RestoreOver,
    ) -> Result<SavedWithLoss> {
        let saves_memory = self.hold_channel.is_some()
            && self.record.isolation.capabilities().saves_memory
            && processes != ProcessRetention::Dropped;
        if !saves_memory {
            return Ok((self.save_files(lease, over)?, None));
        }
        // The memory comes first, since gVisor writes out what it has cached as it saves.
        let (memory, lost_memory) = match self.save_memory(lease) {
            Ok(memory) => (Some(memory), None),
            Err(error) if processes == ProcessRetention::Kept => {
                return Err(error.at("cannot save its processes"));
            }
            Err(error) => (None, Some(error)),
        };
        let files = self.save_files(lease, RestoreOver::SameBaseline)?;
        Ok((SavedState { memory, ..files }, lost_memory))
    }

    fn restart_after_save(&mut self, config: Config) -> Result<()> {
        // A save may have failed at any step, and only the record on the disk says where the files are then.
        self.reload()?;
        self.restart(config, Restart::Unnoticed)?;
        Ok(())
    }
}
