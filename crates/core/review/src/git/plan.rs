//! Plans all that an apply would do to the host's repositories.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use gabion_base::{Error, text};
use gabion_policy::paths::below;
use gabion_survey::git_refs;

use super::import::{Import, in_project};
use super::ref_planner::{Action, RefChange};
use super::repository_diff::RepositoryDiff;
use super::scratch::ObjectFiles;
use crate::ReviewedSandbox;
use crate::change::Change;
use crate::trees::ComparedTrees;

/// What an apply would do to each repository.
#[derive(Default)]
pub struct HistoryPlan {
    pub(crate) imports: Vec<Import>,
    /// The repositories whose history cannot be brought over.
    pub failures: Vec<Error>,
}

impl HistoryPlan {
    /// Does the work of [`Self::new`], on the parts of a list of changes.
    pub(crate) fn for_repositories(
        reviewed: ReviewedSandbox<'_>,
        repo_diffs: &[RepositoryDiff],
        trees: &ComparedTrees,
        changes: &mut [Change],
        named: &[PathBuf],
        wanted: impl Fn(&Path, bool) -> bool,
    ) -> Self {
        let mut plan = Self::default();
        for repo_diff in repo_diffs {
            let Some(dot_git) =
                repo_diff.agreed.worktrees.first().map(|tree| in_project(reviewed, tree).join(".git"))
            else {
                continue;
            };
            if !wanted(&dot_git, repo_diff.is_ignored) {
                continue;
            }
            match Import::new(reviewed, repo_diff, named, trees) {
                Ok(import) => plan.imports.push(import),
                Err(error) => plan.failures.push(refusal(&dot_git, error)),
            }
        }
        let changes_among = |files_of: fn(&Import) -> &Vec<PathBuf>| {
            let paths = plan.imports.iter().flat_map(files_of);
            changes_covering(
                changes,
                &paths.filter_map(|path| below(path, &reviewed.record.workspace)).collect(),
            )
        };
        let branch_only = changes_among(|import| &import.branch_only);
        let checked_out = changes_among(|import| &import.checked_out);
        for (index, change) in changes.iter_mut().enumerate() {
            change.on_branch = branch_only.contains(&index);
            // Ignore rules do not apply to a file that is tracked from now on.
            if checked_out.contains(&index) {
                change.ignored = None;
            }
        }
        plan
    }

    /// Returns the refs that change. What is held back or destructive comes first.
    pub fn refs(&self) -> Vec<&RefChange> {
        let all = self.imports.iter().flat_map(|import| &import.refs);
        let mut refs: Vec<&RefChange> = all.filter(|change| change.action != Action::Nothing).collect();
        refs.sort_by_key(|change| {
            (change.hold.is_none(), !matches!(change.action, Action::Deleted | Action::Rewritten))
        });
        refs
    }

    /// Counts the distinct commits that the refs bring, without the stashes.
    pub fn commit_count(&self) -> usize {
        let refs = self.refs().into_iter().filter(|change| change.action != Action::Stashed);
        refs.flat_map(|change| &change.commits).map(|commit| &commit.id).collect::<HashSet<_>>().len()
    }

    /// Checks the objects, and returns each repository's pack. A repository that fails is left out from here on.
    pub(crate) fn check(&mut self) -> Vec<ObjectFiles> {
        let mut packs = Vec::new();
        for import in std::mem::take(&mut self.imports) {
            let arriving =
                import.refs.iter().filter(|change| change.hold.is_none() && change.action != Action::Nothing);
            let tips: Vec<&str> = arriving
                .filter_map(|change| change.to.as_deref())
                .chain(import.merged_blobs.iter().map(String::as_str))
                .filter(|id| git_refs::is_object_id(id))
                .collect();
            match import.git.checked_pack(&tips, &import.host_tips) {
                Ok(pack) => {
                    packs.push([import.large_files.clone(), pack].concat());
                    self.imports.push(import);
                }
                Err(error) => self.failures.push(refusal(&import.agreed[0].common, error)),
            }
        }
        packs
    }
}

/// Returns the indexes of the changes to the files at `paths`, and to the other files of their databases.
fn changes_covering(changes: &[Change], paths: &HashSet<&Path>) -> HashSet<usize> {
    let is_named = |change: &Change| !change.is_directory && paths.contains(change.sandbox_path());
    let named = changes.iter().filter(|change| is_named(change));
    let databases: HashSet<&PathBuf> =
        named.filter_map(|change| Some(&change.database.as_ref()?.path)).collect();
    let is_covered = |change: &Change| {
        is_named(change)
            || change.database.as_ref().is_some_and(|database| databases.contains(&database.path))
    };
    (0..changes.len()).filter(|index| is_covered(&changes[*index])).collect()
}

fn refusal(dot_git: &Path, error: Error) -> Error {
    error.at(format!("the history of {} stays in the sandbox", text::path(dot_git)))
}
