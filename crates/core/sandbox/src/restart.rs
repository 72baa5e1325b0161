//! Starts a stopped sandbox again, by the same path as a new one.

use std::collections::HashSet;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use gabion_base::{Context, Result, tree};
use gabion_policy::paths::below;
use gabion_review::{CleanupPlan, Ledger, LowerLayers};
use gabion_store::{Area, Lease, Record, Repository, Stack, Store};

use crate::config::{Config, Extensions};
use crate::messages::{CarriedSecrets, Started, SupervisorReply, SupervisorRequest, Task};
use crate::sandboxes::relatives::open_ancestor;
use crate::sandboxes::{STOP_TIMEOUT, StoredSandbox, release_cgroups};
use crate::supervisor::{Past, Restart, Run, start_held};
use gabion_base::channel::Channel;

impl StoredSandbox {
    /// Returns the settings that the sandbox would get now: its own flags, over the settings files as they are.
    pub(crate) fn config(
        &self,
        extensions: &'static dyn Extensions,
        carried: Option<&CarriedSecrets>,
    ) -> Result<Config> {
        let Some(parent) = self.record.ancestors().first() else {
            return Config::for_restart(&self.store, extensions, &self.record, carried);
        };
        let parent_config = open_ancestor(&self.store, parent)?.config(extensions, carried)?;
        parent_config.for_child(&self.store, self.record.launch.clone(), carried)
    }

    /// Like [`Self::config`], with all that a start needs. It refuses a child, which only its parent can start.
    pub(crate) fn config_with_secrets(
        &self,
        extensions: &'static dyn Extensions,
        carried: Option<&CarriedSecrets>,
    ) -> Result<Config> {
        self.refuse_child("start")?;
        self.config(extensions, carried)?.resolve_secrets(&self.store, carried)
    }

    /// Starts the sandbox, or returns `None` if it is running already. The project as it is now becomes the base of
    /// new changes.
    pub fn start(&mut self, extensions: &'static dyn Extensions) -> Result<Option<(Run, Started)>> {
        self.occupy()?;
        if self.status()?.is_some() {
            return Ok(None);
        }
        let mut config = self.config_with_secrets(extensions, None)?;
        self.stop(Duration::ZERO)?;
        for launch in [&mut self.record.launch, &mut config.launch] {
            if let Some(service) = &mut launch.service {
                service.grant_grace();
            }
        }
        self.restart(config, Restart::Asked).map(Some)
    }

    /// Starts the sandbox so that files can be copied in or out, until this value is dropped. Returns false if it is
    /// running already.
    pub fn wake(&mut self, extensions: &'static dyn Extensions) -> Result<bool> {
        self.occupy()?;
        if self.status()?.is_some() {
            self.busy_lock = None;
            return Ok(false);
        }
        let mut config = self.config(extensions, None)?.without_secrets(&self.store)?;
        config.settings.publish.clear();
        self.stop(Duration::ZERO)?;
        self.restart(config, Restart::Brief)?;
        Ok(true)
    }

    /// Stops the sandbox if nothing would notice, and then returns the settings to start it again with.
    pub(crate) fn stop_if_idle(&mut self, extensions: &'static dyn Extensions) -> Result<Option<Config>> {
        self.occupy()?;
        if !self.record.lasting {
            return Ok(None);
        }
        let Some(carried) = self.carried_secrets()? else { return Ok(None) };
        // Settings that have gone bad must not cost a sandbox that is up.
        let Ok(config) = self.config_with_secrets(extensions, Some(&carried)) else { return Ok(None) };
        let is_still_up = self.ask(&SupervisorRequest::StopIfIdle)?.is_some();
        if is_still_up {
            return Ok(None);
        }
        let is_locked = self.lock(STOP_TIMEOUT)?;
        Ok(if is_locked { Some(config) } else { None })
    }

    /// Starts a task, whose messages the channel then carries. An idle sandbox that has fallen behind the project is
    /// restarted first, and `on_restart` gets its new settings.
    pub fn run(
        &mut self,
        extensions: &'static dyn Extensions,
        task: Task,
        on_restart: impl FnOnce(&Config),
    ) -> Result<(Channel, Started)> {
        let may_be_stale = self.busy_lock.is_none();
        let mut answer = self.ask(&SupervisorRequest::Run { task: task.clone(), may_be_stale })?;
        if let Some((_, SupervisorReply::Stale)) = answer {
            if let Some(config) = self.catch_up(extensions)? {
                on_restart(&config);
            }
            answer = self.ask(&SupervisorRequest::Run { task, may_be_stale: false })?;
        }
        match answer {
            Some((channel, SupervisorReply::Started(started))) => Ok((channel, started)),
            _ => Err(self.not_running()),
        }
    }

    /// Restarts an idle sandbox, so that it sees the host as it is. Returns its new settings if it was restarted.
    pub fn catch_up(&mut self, extensions: &'static dyn Extensions) -> Result<Option<Config>> {
        let Some(config) = self.stop_if_idle(extensions)? else {
            self.busy_lock = None;
            return Ok(None);
        };
        let restarted = self.restart(config, Restart::CatchUp);
        self.busy_lock = None;
        let (run, _) = restarted?;
        Ok(Some(run.config))
    }

    /// Starts the stopped sandbox with `config`. The caller has the sandbox locked.
    pub(crate) fn restart(&mut self, config: Config, reason: Restart) -> Result<(Run, Started)> {
        self.restart_with_memory(config, reason, None)
    }

    /// Like [`Self::restart`], with the processes that are saved in the layer `memory`.
    pub(crate) fn restart_with_memory(
        &mut self,
        config: Config,
        reason: Restart,
        memory: Option<String>,
    ) -> Result<(Run, Started)> {
        config.enter_user_namespace(self.store.has_had_images())?;
        let past = self.prepare_next_epoch(&config, reason, memory.is_some())?;
        let directory = self.record.launch.workdir.clone().map(|path| path.0);
        let mut run =
            Run { memory, ..Run::lasting(config, Some(self.sandbox.name.clone()), directory, past) };
        self.sandbox.unlock();
        self.is_locked_here = false;
        let (channel, started) = start_held(&self.store, &mut run, &mut |_, _, _| {})?;
        if reason == Restart::Brief {
            self.hold_channel = Some(channel);
        } else {
            drop(channel);
            self.hold_channel = None;
        }
        self.reload()?;
        Ok((run, started))
    }

    /// Cleans up the sandbox's files and writes the ledger of its next start. Returns what that start begins from.
    fn prepare_next_epoch(&mut self, config: &Config, reason: Restart, has_memory: bool) -> Result<Past> {
        // Before the other kinds of restart, nothing was running that could have left a rename half done.
        if matches!(reason, Restart::Asked | Restart::Brief) {
            gabion_review::roll_back_renames(self.subject())?;
        }
        let ledger = Ledger::load(self.subject())?;
        let known_repositories = ledger.repositories(&self.record);
        let keeps_base = self.keeps_base(&ledger, reason, config, has_memory)?;
        let repositories = match &self.record.baseline {
            Some(_) if keeps_base => known_repositories.clone(),
            Some(_) => self.remove_obsolete_files(&self.store.lease_layers()?, LowerLayers::NewBaseline)?,
            None => self.remove_obsolete_files(&self.store.lease_layers()?, LowerLayers::Same)?,
        };
        self.sandbox.tidy(&self.record);
        release_cgroups(&self.record);

        let next_ledger = if keeps_base {
            gabion_review::renew_ledger(self.subject())?
        } else {
            gabion_review::carry_ledger_over(self.subject(), &HashSet::new())?
        };
        if let Some(bytes) = next_ledger {
            let path = self.sandbox.ledger_path(self.record.epoch + 1);
            gabion_store::write_durably(&path, &bytes).cannot_on("write", &path)?;
        }
        let record = Record { repositories: known_repositories, ..self.record.clone() };
        Ok(Past::Own { record: Box::new(record), repositories, restart: reason, keeps_base })
    }

    /// Returns whether a restart leaves the sandbox on what it lies on. Otherwise the project as it is now becomes its
    /// baseline.
    fn keeps_base(
        &self,
        ledger: &Ledger,
        reason: Restart,
        config: &Config,
        has_memory: bool,
    ) -> Result<bool> {
        if self.record.baseline.is_none() {
            return Ok(reason != Restart::Asked || self.record.project.is_some());
        }
        let follows_host = config.settings.no_follow != Some(true);
        let wants_new_baseline = reason == Restart::Asked || (reason == Restart::CatchUp && follows_host);
        // The sandbox's commits and its index go with the files and objects of this baseline, and a child's changes go
        // with its parent's.
        Ok(!wants_new_baseline
            || has_memory
            || self.parent().is_some()
            || gabion_review::has_git_work(self.subject(), ledger)?)
    }

    /// Takes out of the stopped sandbox what needs no applying, and returns the repositories that it keeps.
    pub(crate) fn remove_obsolete_files(
        &mut self,
        lease: &Lease,
        lower_layers: LowerLayers,
    ) -> Result<Vec<Repository>> {
        let CleanupPlan { obsolete, repositories_with_work, .. } =
            gabion_review::plan_cleanup(self.subject(), lower_layers)?;
        let areas_before = self.record.areas.clone();
        if lower_layers == LowerLayers::NewBaseline {
            let mut areas = areas_before.clone();
            gabion_review::add_missing_whiteouts(self.subject(), lease, &mut areas)?;
            gabion_review::forget_obsolete(self.subject(), &obsolete)?;
            self.record.areas = areas;
        }
        // The paths leave the layers before the upper directories, or an older version would show through.
        for area in &mut self.record.areas {
            leave_out_of_layers(&self.store, lease, area, &obsolete)?;
        }
        if self.record.areas != areas_before {
            self.sync_filesystem()?;
            self.sandbox.save_durably(&self.record)?;
        }
        for area in &self.record.areas {
            self.remove_from_upper(area, &obsolete)?;
        }
        Ok(repositories_with_work)
    }

    fn remove_from_upper(&self, area: &Area, paths: &HashSet<PathBuf>) -> Result<()> {
        let Some(upper) = &area.upper else { return Ok(()) };
        let Ok(upper) = tree::open_dir(&self.sandbox, &upper.0) else { return Ok(()) };
        for path in paths.iter().filter_map(|path| below(path, &area.target)) {
            if let Ok((parent, name)) = tree::open_parent(upper.as_fd(), path) {
                tree::remove(parent, name).cannot_on("remove the sandbox's", path)?;
            }
        }
        Ok(())
    }
}

/// Replaces the area's layers with one that lacks `paths`, if the layers have any of them.
pub(crate) fn leave_out_of_layers(
    store: &Store,
    lease: &Lease,
    area: &mut Area,
    paths: &HashSet<PathBuf>,
) -> Result<()> {
    let stack = Stack::new(area.layers.iter().map(|id| store.open_layer(id)).collect::<Result<Vec<_>>>()?);
    let mut paths_in_area = paths.iter().filter_map(|path| below(path, &area.target));
    if paths_in_area.any(|path| has_entry(&stack, path)) {
        let merged = store.merge(lease, &area.layers, &|path| paths.contains(&area.target.join(path)))?;
        area.layers = vec![merged];
    }
    Ok(())
}

fn has_entry(stack: &Stack, path: &Path) -> bool {
    let Some(parent) = path.parent() else { return false };
    let Some(name) = path.file_name() else { return false };
    stack.descend(parent).is_ok_and(|directory| directory.find(name).is_some())
}
