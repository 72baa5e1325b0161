//! Gives a snapshot its own copy of the project, for `--with-project`.

use gabion_base::{Error, Result, Time};
use gabion_jail::Identity;
use gabion_jail::mount_table::MountTable;
use gabion_policy::WorkspaceMode;
use gabion_store::{AreaKind, KeptBaseline, Lease, ProjectCopy, SavedState, Store, StoredPath};
use gabion_survey::{Depth, SurveyScope};
use gabion_view::{PriorState, Role, View};

use crate::config::Extensions;
use crate::sandboxes::StoredSandbox;
use crate::supervisor::ProjectFacts;

impl StoredSandbox {
    /// Adds a copy of the project to `saved`: of its baseline if it keeps one, and otherwise of the host's files.
    pub(super) fn add_project_copy(
        &self,
        extensions: &'static dyn Extensions,
        lease: &Lease,
        saved: SavedState,
    ) -> Result<SavedState> {
        if saved.project.is_some() || saved.workspace_mode == WorkspaceMode::None {
            return Ok(saved);
        }
        if self.record.areas.iter().filter(|area| area.part == AreaKind::Project).count() > 1 {
            return Err(Error::new("a project that is in part mounted from the host cannot be taken in")
                .fix("leave out --with-project"));
        }
        if let Some(kept) = &saved.baseline {
            let project = Some(copy_baseline(&self.store, lease, kept)?);
            return Ok(SavedState { project, baseline: None, ..saved });
        }
        self.add_copy_from_host(extensions, lease, saved)
    }

    /// Copies the project as a sandbox would see it now, without its secrets.
    fn add_copy_from_host(
        &self,
        extensions: &'static dyn Extensions,
        lease: &Lease,
        saved: SavedState,
    ) -> Result<SavedState> {
        let store = &self.store;
        let mut config = self.config(extensions, None)?.without_secrets(store)?;
        let since = Time::now();
        config.settings.workspace_mode = Some(WorkspaceMode::Review);
        config.settings.show_nothing();
        config.image = None;
        config.additions.searches_contents = true;
        let mounts = MountTable::read()?;
        let request = gabion_view::Request {
            past: PriorState { repositories: &saved.repositories, ..PriorState::default() },
            ..config.view_request(&self.sandbox.name, Identity::for_caller()?, store, &mounts)
        };
        let view = View::of_system(&request).complete(&request)?;

        let mut directories = Vec::new();
        for share in view.shares.iter().filter(|share| share.role == Role::Workspace) {
            let layer = store.make_layer(lease, |to| view.copy_share(&share.source, to))?;
            directories.push((StoredPath(share.source.clone()), layer));
        }
        let survey =
            view.surveys.get(&config.workspace).ok_or_else(|| Error::new("the project was not searched"))?;
        let ProjectFacts { withheld, trusted } = ProjectFacts::of(&view, &config);
        let survey = store.make_file_layer(lease, |path| survey.keep_as(path))?;
        let project = Some(ProjectCopy { directories, survey, since, withheld, trusted });
        Ok(SavedState { project, repositories: view.git.clone(), ..saved })
    }
}

/// Makes a copy of a baseline that shares no file with the host, as the baseline's own hard links do.
fn copy_baseline(store: &Store, lease: &Lease, kept: &KeptBaseline) -> Result<ProjectCopy> {
    let mut directories = Vec::new();
    for root in &kept.baseline.roots {
        let mut stack = store.baseline_stack(&kept.baseline, &root.0)?;
        // Nothing lies below a baseline, so its whiteouts are not copied.
        stack.opaque = true;
        let layer = store.make_layer(lease, |to| gabion_store::copy_flattened(&stack, to))?;
        directories.push((root.clone(), layer));
    }
    let root = directories.first().map(|(_, layer)| store.layer_path(layer)).unwrap_or_default();
    let survey = SurveyScope { root: &root, depth: Depth::Everything, hide: &[], skip: &[] }.survey(store)?;
    Ok(ProjectCopy {
        directories,
        survey: store.make_file_layer(lease, |path| survey.keep_as(path))?,
        since: Time::default(),
        withheld: kept.withheld.clone(),
        trusted: kept.trusted.clone(),
    })
}
