//! Makes the report that clients get when the sandbox is up: its limits, and what of the project it is not shown.

use std::collections::BTreeSet;
use std::path::PathBuf;

use gabion_base::text;
use gabion_jail::cgroup::Cgroup;
use gabion_policy::NetworkPolicy;
use gabion_view::{HideReason, Mask, View};

use super::Launcher;
use crate::limits::Limit;
use crate::messages::Started;
use crate::supervisor::activity::examples_and_count;
use crate::supervisor::record::path_in_project;

/// What the search of git's objects for secrets has found.
#[derive(Default)]
struct GitFindings {
    /// The secrets that were taken out of stashes, reflogs and indexes.
    removed: BTreeSet<PathBuf>,
    /// The hidden files that the sandbox can still read in git's history.
    in_history: BTreeSet<PathBuf>,
    /// Each directory of objects that could not be searched, with the reason.
    unsearched: Vec<(String, String)>,
}

impl GitFindings {
    fn of(view: &View) -> Self {
        let mut findings = Self::default();
        // Where history has not been searched, the index has to stand for it.
        if view.git_secrets.is_empty() {
            findings.in_history.extend(view.tracked_secrets.iter().cloned());
        }
        for repository in &view.git_secrets {
            match &repository.redaction {
                Ok(redaction) => {
                    let worktree = &repository.worktree;
                    findings.removed.extend(redaction.secrets.values().map(|path| worktree.join(path)));
                    findings.in_history.extend(redaction.committed.iter().map(|path| worktree.join(path)));
                }
                Err(error) => {
                    let objects = text::path(&repository.common.join("objects"));
                    findings.unsearched.push((objects, error.message.clone()));
                }
            }
        }
        findings.in_history.retain(|path| !view.shows_as_committed(path));
        findings
    }
}

impl Launcher<'_> {
    pub(super) fn start_report(
        &self,
        name: &str,
        view: &View,
        cgroup: &Cgroup,
        policy: &NetworkPolicy,
        limits: Vec<Limit>,
    ) -> Started {
        let config = &self.run.config;
        let hidden = view
            .masks
            .iter()
            .filter(|(_, cover)| matches!(cover, Mask::Hidden(reason) if *reason != HideReason::Private))
            .map(|(path, _)| path);
        let left_out = view.baseline.iter().flat_map(|copy| &copy.baseline.left_out);
        let git = GitFindings::of(view);
        Started {
            name: name.to_owned(),
            id: self.id.clone(),
            limits,
            cgroup_obstacle: cgroup.obstacle.clone().map(|obstacle| (cgroup.backend, obstacle)),
            redacted: self.examples_in_project(&view.redacted),
            hidden: self.examples_in_project(hidden),
            tracked_secrets: self.examples_in_project(&git.in_history),
            secrets_in_git: self.examples_in_project(&git.removed),
            unsearched_git: git.unsearched,
            unmatched_patterns: view.unmatched_patterns.clone(),
            may_copy: config.settings.clipboard == Some(true),
            outer_git: view.outer.as_ref().map(|(_, common)| text::path(common)),
            not_copied: view.not_copied.clone(),
            left_out: examples_and_count(left_out.map(|path| path.as_path())),
            needless_rules: policy.needless_request_rules(),
            agents: config.agents.iter().map(|agent| agent.profile().name.clone()).collect(),
            ..Started::default()
        }
    }

    /// Returns a few of those `paths` that are in the project, relative to it, and how many there are.
    fn examples_in_project<'p>(&self, paths: impl IntoIterator<Item = &'p PathBuf>) -> (Vec<String>, usize) {
        examples_and_count(paths.into_iter().filter_map(|path| path_in_project(path, &self.run.config)))
    }
}
