//! Gives saved files to a sandbox: to a new one, or to an existing one in a rollback or a reset.

use std::path::Path;
use std::time::Duration;

use gabion_base::{Context, Error, Result, text, tree};
use gabion_policy::WorkspaceMode;
use gabion_store::{AreaKind, KeptBaseline, Record, SandboxImage, SavedState};

use crate::config::Extensions;
use crate::garbage::collect_layers;
use crate::sandboxes::{State, StoredSandbox};
use crate::supervisor::Restart;

/// Returns whether `saved` has a copy of a project, or changes to one.
pub fn has_project_files(saved: &SavedState) -> bool {
    saved.project.is_some() || saved.areas.iter().any(|area| area.part != AreaKind::Other)
}

/// Returns the part of a snapshot that a sandbox with this workspace can have.
pub fn fit_to_workspace(mut saved: SavedState, workspace: &Path, mode: WorkspaceMode) -> Result<SavedState> {
    let name = saved.name.clone().unwrap_or_default();
    let can_keep_baseline =
        saved.baseline.is_some() && saved.workspace == workspace && mode != WorkspaceMode::Live;
    if mode == WorkspaceMode::None || !(has_project_files(&saved) || can_keep_baseline) {
        saved.areas.retain(|area| area.part == AreaKind::Other);
        return Ok(SavedState {
            repositories: Vec::new(),
            ledger: None,
            project: None,
            baseline: None,
            ..saved
        });
    }
    if saved.workspace != workspace {
        return Err(Error::new(format!(
            "{name} holds changes to {}, and not to {}",
            text::path(&saved.workspace),
            text::path(workspace)
        ))
        .fix("use it in that project, or leave its changes out with --workspace-mode none"));
    }
    if mode == WorkspaceMode::Live {
        return Err(Error::new(format!("{name} holds changes to the project, which live mode cannot show"))
            .fix("use --workspace-mode review"));
    }
    Ok(saved)
}

impl StoredSandbox {
    /// Replaces the sandbox's files with those of a snapshot, or without a snapshot with those that it was created with.
    ///
    /// A sandbox that was running is running afterwards, with the snapshot's processes. If it lacks those, this
    /// returns the reason.
    pub fn roll_back(
        &mut self,
        extensions: &'static dyn Extensions,
        snapshot: Option<&str>,
    ) -> Result<Option<Error>> {
        let store = self.store.clone();
        self.occupy()?;
        let lease = store.lease_layers()?;
        let mut saved = match snapshot {
            Some(name) => self.load_fitting_snapshot(name)?,
            None => self.record.origin.clone().unwrap_or_default(),
        };
        self.check_can_restart()?;
        // Only a running sandbox answers, and only that is started again.
        let restart_config = match self.carried_secrets()? {
            Some(carried) => Some(self.config_with_secrets(extensions, Some(&carried))?),
            None => None,
        };
        self.stop(Duration::ZERO)?;
        self.sandbox.tidy(&self.record);

        let memory_layer = saved.memory.take().map(|memory| memory.layer);
        self.replace_files(saved)?;
        let _ = tree::remove(&self.sandbox, gabion_store::HANDED_OVER_DIRECTORY.as_ref());
        self.log(if snapshot.is_some() { "rolled-back" } else { "reset" }, snapshot.map(str::to_owned));
        self.sandbox.tidy(&self.record);

        let mut restarted = None;
        if let Some(config) = restart_config {
            restarted = Some(self.restart_with_memory(config, Restart::Asked, memory_layer));
        }
        drop(lease);
        collect_layers(&store, extensions);
        let Some(restarted) = restarted else { return Ok(None) };
        let (_, started) = restarted?;
        Ok(started.lost_memory)
    }

    /// Loads a snapshot, and refuses one that is of another project or another image.
    fn load_fitting_snapshot(&self, name: &str) -> Result<SavedState> {
        let saved =
            fit_to_workspace(self.store.snapshot(name)?, &self.record.workspace, self.record.workspace_mode)?;
        if !is_same_image(saved.image.as_ref(), self.record.image.as_ref()) {
            return Err(Error::new(format!(
                "{name} was not taken in the image that {} has",
                self.sandbox.name
            ))
            .fix(format!("start from it instead: gabion create --snapshot {name}")));
        }
        Ok(saved)
    }

    /// Refuses a sandbox that is up, and that this process could not start again.
    fn check_can_restart(&self) -> Result<()> {
        let name = &self.sandbox.name;
        if !self.record.lasting && self.state() != State::Stopped {
            return Err(Error::new(format!("{name} is still running")).fix("wait for its command to end"));
        }
        if self.state() != State::Stopped {
            self.refuse_child("start")
                .map_err(|error| error.fix(format!("stop it first: gabion stop {name}")))?;
        }
        Ok(())
    }

    /// Writes a record for the next epoch, which has the files of `saved`.
    fn replace_files(&mut self, saved: SavedState) -> Result<()> {
        let epoch = self.record.epoch + 1;
        self.share_ledger_and_survey(&saved, epoch)?;
        let mut record =
            Record { epoch, areas: saved.areas, repositories: saved.repositories, ..self.record.clone() };
        if let Some(copy) = &saved.project {
            record.since = copy.since;
            record.withheld = copy.withheld.clone();
            record.trusted = copy.trusted.clone();
            record.baseline = None;
        }
        if let Some(KeptBaseline { baseline, withheld, trusted }) = saved.baseline {
            record.baseline = Some(baseline);
            record.withheld = withheld;
            record.trusted = trusted;
        }
        record.project = saved.project;
        self.sandbox.save_durably(&record)?;
        self.record = record;
        Ok(())
    }

    /// Gives `epoch` the ledger and the survey that go with the files of `saved`.
    fn share_ledger_and_survey(&self, saved: &SavedState, epoch: u32) -> Result<()> {
        if let Some(layer) = &saved.ledger {
            let ledger = self.sandbox.ledger_path(epoch);
            gabion_store::share_file(&self.store.layer_path(layer), &ledger).cannot_on("write", &ledger)?;
        }
        let source = if let Some(copy) = &saved.project {
            self.store.layer_path(&copy.survey)
        } else if saved.baseline.is_none() && self.record.baseline.is_none() && self.record.is_reviewed() {
            self.sandbox.survey_path(self.record.epoch)
        } else {
            return Ok(());
        };
        let survey = self.sandbox.survey_path(epoch);
        gabion_store::share_file(&source, &survey).cannot_on("write", &survey)
    }
}

fn is_same_image(left: Option<&SandboxImage>, right: Option<&SandboxImage>) -> bool {
    match (left, right) {
        (Some(left), Some(right)) => left.layers == right.layers && left.map == right.map,
        (None, None) => true,
        _ => false,
    }
}
