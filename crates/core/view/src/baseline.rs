//! Puts a baseline, which is a copy of the project without its secrets, in place of the host's project.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use gabion_base::{Result, digest};
use gabion_baseline::{Capture, CaptureStep, Exception, Manifest, Project, Root};
use gabion_policy::paths::{below, is_within};
use gabion_policy::{Access, WorkspaceMode};
use gabion_store::{AreaKind, Baseline, Lease};
use gabion_survey::contents::is_in_dependency;
use gabion_survey::{Depth, EntryKind, FindingKind};
use serde::{Deserialize, Serialize};

use crate::{HideReason, Mask, ProjectBaseline, Request, Role, Share, View, dotfiles, file_clock, masking};

/// The parts of making a baseline that can take long, and that report their progress.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum BaselineStage {
    /// Git's objects are searched for secrets. Progress is counted in objects.
    ReadingHistory,
    /// The project is copied. Progress is counted in files.
    Copying,
}

impl View {
    /// Does what [`Self::complete`] does, and gives the project a baseline if it can have one.
    ///
    /// `progress` gets the stage, the amount done and the total. If it returns an error, the work stops.
    pub fn complete_with_baseline(
        self,
        request: &Request<'_>,
        lease: &Lease,
        progress: &(dyn Fn(BaselineStage, u64, u64) -> Result<()> + Sync),
    ) -> Result<Self> {
        let mut view = self.complete(request)?;
        if let Some(kept) = request.past.baseline {
            let manifest = Manifest::load(request.store, &kept.layers)?;
            view.hide_in_kept_baseline(request, kept, &manifest);
            return Ok(view.with_baseline(kept.clone(), manifest));
        }
        let mode = request.settings.workspace_mode.unwrap_or_default();
        let mode_has_baseline = matches!(mode, WorkspaceMode::Review | WorkspaceMode::ReadOnly);
        if !mode_has_baseline || request.past.project.is_some() || request.past.stays_on_host {
            return Ok(view);
        }
        if request.workspace == Path::new("/") {
            view.not_copied = Some("it is the whole machine".to_owned());
            file_clock::wait_for_next_tick();
            return Ok(view);
        }

        let report_history = |done, total| progress(BaselineStage::ReadingHistory, done, total);
        let report_copy = |done, total| progress(BaselineStage::Copying, done, total);
        let mut capture = Capture::new(request.store, lease);
        let mut has_retried = false;
        loop {
            view.find_git_secrets(request, &report_history)?;
            // The user's `git gc` may have removed a pack just as it was being read.
            if view.has_unsearched_repository() && !has_retried {
                has_retried = true;
                view = Self::of_system(request).complete(request)?;
                continue;
            }
            match capture.step(view.project(request), &report_copy)? {
                CaptureStep::Ready(baseline, manifest) => return Ok(view.with_baseline(baseline, manifest)),
                CaptureStep::TooLarge(reason) => {
                    file_clock::wait_for_next_tick();
                    return Ok(Self { not_copied: Some(reason), git_secrets: Vec::new(), ..view });
                }
                CaptureStep::Again => view = Self::of_system(request).complete(request)?,
            }
        }
    }

    /// Returns a view that has nothing but the project as it is now, which is all that a sync needs.
    pub fn of_project(request: &Request<'_>) -> Result<Self> {
        let mut view = Self::default();
        view.set_home(request);
        view.add_host_project(request, Access::CopyOnWrite)?;
        masking::add(&mut view, request)?;
        view.find_git_secrets(request, &|_, _| Ok(()))?;
        Ok(view)
    }

    /// Describes what a baseline of this view copies from the host, and what it has in place of the secrets.
    pub fn project<'a>(&'a self, request: &Request<'a>) -> Project<'a> {
        let mut roots = Vec::new();
        for share in self.shares.iter().filter(|share| share.role == Role::Workspace) {
            if let Some(survey) = self.surveys.get(&share.source) {
                let is_git_directory = share.depth == Some(Depth::Repository);
                roots.push(Root { path: &share.source, survey, is_git_directory });
            }
        }
        let mut exceptions = BTreeMap::new();
        for root in &roots {
            for path in self.shown_secrets(root) {
                exceptions.insert(path, Exception::Shown);
            }
        }
        for (path, mask) in &self.masks {
            if roots.iter().any(|root| is_within(path, root.path))
                && let Some(exception) = exception_for(mask)
            {
                exceptions.insert(path.clone(), exception);
            }
        }
        // A directory that has had an overlay of its own keeps it, since the sandbox's files for it are in there.
        let project_areas = request.past.areas.iter().filter(|area| area.part == AreaKind::Project);
        let mounted = project_areas
            .filter_map(|area| below(&area.target, request.workspace))
            .filter(|path| !path.as_os_str().is_empty())
            .map(PathBuf::from)
            .collect();
        let unsearched = self.add_git_exceptions(request.store, &mut exceptions);
        Project {
            roots,
            exceptions,
            cleared: &self.committed_files,
            repositories: &self.git,
            unsearched,
            mounted,
        }
    }

    /// Returns the secrets below `root` that have no mask, because the user has asked for them to be shown.
    fn shown_secrets(&self, root: &Root<'_>) -> Vec<PathBuf> {
        if !self.shows_secrets {
            return Vec::new();
        }
        let mut shown = self.revealed.clone();
        for (directory, finding) in root.survey.findings() {
            let path = root.path.join(directory).join(&finding.name);
            if self.masks.contains_key(&path) || self.shows_as_committed(&path) {
                continue;
            }
            if finding.kind != EntryKind::Directory && is_in_dependency(&path, root.path) {
                continue;
            }
            let is_secret = match finding.found {
                FindingKind::Secret | FindingKind::Hidden | FindingKind::Unsearched => true,
                FindingKind::Settings => {
                    dotfiles::read_scrubbed(&path).is_none_or(|scrubbed| scrubbed.had_credentials)
                }
                FindingKind::Certificates(_) | FindingKind::Repository | FindingKind::TrustedLater => false,
            };
            if is_secret {
                shown.push(path);
            }
        }
        shown
    }

    /// Applies the `--hide` patterns to files that only the baseline still has. A pattern may be newer than the
    /// baseline, and no survey finds a file that has left the host.
    fn hide_in_kept_baseline(&mut self, request: &Request<'_>, kept: &Baseline, manifest: &Manifest) {
        let patterns = &request.settings.hide;
        if patterns.is_empty() {
            return;
        }
        for (root, tree) in kept.roots.iter().zip(&manifest.trees) {
            for (parent, directory) in tree.directories() {
                let files = directory.files.iter().map(|file| (&file.name, !file.stamp.is_symlink()));
                for (name, is_file) in files.chain(directory.directories.iter().map(|name| (name, false))) {
                    let path = root.0.join(parent).join(name);
                    if patterns.iter().any(|pattern| pattern.matches(&path, is_file))
                        && path.symlink_metadata().is_err()
                    {
                        self.masks.insert(path, Mask::Hidden(HideReason::Requested));
                    }
                }
            }
        }
    }

    /// Records the baseline, and shares from the host the directories that it has mounted and not copied.
    fn with_baseline(mut self, baseline: Baseline, manifest: Manifest) -> Self {
        if let Some(workspace) = self.shares.iter().find(|share| share.role == Role::Workspace).cloned() {
            for relative in &baseline.mounted {
                let path = workspace.source.join(relative);
                if path.symlink_metadata().is_ok_and(|metadata| metadata.is_dir()) && !self.hides(&path) {
                    self.shares.push(Share { source: path.clone(), target: path, ..workspace.clone() });
                }
            }
        }
        Self { baseline: Some(ProjectBaseline { baseline, manifest }), ..self }
    }
}

/// Says what a baseline stores for a masked path. A pinned file is left out, as each start lays it over the baseline.
fn exception_for(mask: &Mask) -> Option<Exception<'_>> {
    let key = match mask {
        Mask::Pinned(_) => return None,
        Mask::Hidden(_) => return Some(Exception::Hidden),
        Mask::Scrubbed(content) => digest(content),
        Mask::GitIndex(patch) => patch.key.clone(),
    };
    Some(Exception::Replaced { key, content: Box::new(|| mask.replacement()) })
}
