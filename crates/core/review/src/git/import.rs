//! Plans what an apply would do to one repository: which objects it gets, and how its refs and indexes change.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use gabion_base::{Error, Result, text, tree};
use gabion_policy::paths::{below, is_within};
use gabion_store::{Branch, Repository, StoredPath, Worktree};
use gabion_survey::git_refs::{self, BRANCHES};

use super::branch_only::BranchOnlyFiles;
use super::checkout::{self, Checkout, has_operation_in_progress, head_of};
use super::new_repository::first_head;
use super::ref_planner::{Action, HostRefs, RefChange, RefPlanner};
use super::repository_diff::RepositoryDiff;
use super::scratch::{ObjectFiles, ScratchGit};
use super::step::Step;
use super::unreferenced::UnreferencedWork;
use crate::ReviewedSandbox;
use crate::trees::ComparedTrees;

/// The limit on changed refs, since each needs a few runs of git.
const MAX_CHANGED_REFS: usize = 2000;

/// One repository's part of a [`super::HistoryPlan`].
pub(crate) struct Import {
    pub refs: Vec<RefChange>,
    /// The repository as the two sides agreed on it before the apply, and as they will afterwards.
    pub agreed: [Repository; 2],
    pub is_new: bool,
    pub steps: Vec<Step>,
    pub uses_reftable: bool,
    /// The commits of the host's refs.
    pub host_tips: Vec<String>,
    pub git: ScratchGit,
    /// The files of Git LFS that the host lacks.
    pub(super) large_files: ObjectFiles,
    /// The new objects that the indexes will name, and no commit does.
    pub(super) merged_blobs: Vec<String>,
    /// The files that change in the commits that the host will have checked out, by their paths there.
    pub(super) checked_out: Vec<PathBuf>,
    /// The files that arrive only with their branch, by their paths on the host.
    pub(super) branch_only: Vec<PathBuf>,
}

/// What happens in all working trees of a repository.
#[derive(Default)]
struct PlannedCheckouts {
    /// The changes of `HEAD`.
    switches: Vec<RefChange>,
    /// The steps for each `HEAD` and index, which come after those for the other refs.
    steps: Vec<Step>,
    checked_out: Vec<PathBuf>,
    merged_blobs: Vec<String>,
    branch_only: BranchOnlyFiles,
}

impl Import {
    pub(super) fn new(
        reviewed: ReviewedSandbox<'_>,
        repo_diff: &RepositoryDiff,
        named: &[PathBuf],
        trees: &ComparedTrees,
    ) -> Result<Self> {
        if let Some(obstacle) = repo_diff.obstacle {
            return Err(Error::new(obstacle));
        }
        if repo_diff.refs.len() + repo_diff.stashes.len() + repo_diff.unreferenced.len() > MAX_CHANGED_REFS {
            return Err(Error::new("over 2,000 refs changed"));
        }
        let git = ScratchGit::open(
            reviewed.store,
            &reviewed.record.workspace,
            &repo_diff.agreed.common,
            Some(&repo_diff.common),
        )?;
        // The host's refs are read before the sandbox's objects are there, which could stand in for some that the host
        // lacks.
        let host = read_host_refs(reviewed, &git, repo_diff)?;
        git.borrow_baseline(reviewed, &repo_diff.agreed.common)?;
        git.take_objects(&repo_diff.common.layers)?;
        check_types(&git, repo_diff)?;
        refuse_withheld_blobs(&git, repo_diff, &host)?;
        let large_files = git.take_large_files(&repo_diff.common.layers, &repo_diff.agreed.common)?;

        let repository = repo_diff
            .agreed
            .worktrees
            .first()
            .map(|worktree| in_project(reviewed, worktree))
            .unwrap_or_default();
        let planner = RefPlanner { git: &git, repo_diff, host: &host, reviewed, repository, named };
        let mut refs = Vec::new();
        for (name, tip) in &repo_diff.refs {
            refs.push(planner.decide(name, tip.as_deref())?);
        }
        planner.mark_tags_on_replayed_commits(&mut refs)?;
        let mut after = repo_diff.agreed.clone();
        let common = StoredPath(repo_diff.agreed.common.clone());
        let checkouts = plan_checkouts(&planner, trees, &mut refs, &mut after)?;
        planner.hold_unmerged(&mut refs);
        // What the two sides agree on is the sandbox's own commit, also where the host gets a copy of it.
        for change in refs.iter().filter(|change| change.hold.is_none()) {
            match repo_diff.refs.get(&change.name).cloned().flatten() {
                Some(commit) => after.branches.insert(change.name.clone(), Branch { commit, packed: false }),
                None => after.branches.remove(&change.name),
            };
            if change.to.is_none()
                && !change.name.starts_with(BRANCHES)
                && !after.deleted_refs.contains(&change.name)
            {
                after.deleted_refs.push(change.name.clone());
            }
        }
        if !repo_diff.unreferenced.is_empty() || !checkouts.branch_only.unreferenced.is_empty() {
            planner.rescue(
                checkouts.branch_only.unreferenced.iter().chain(&repo_diff.unreferenced),
                &mut refs,
            )?;
            after.rescued.extend(repo_diff.unreferenced.iter().map(|work| work.token.clone()));
        }

        let mut steps: Vec<Step> =
            refs.iter().filter_map(|change| ref_step(change, &host, &common, &common.0)).collect();
        refs.extend(checkouts.switches);
        steps.extend(checkouts.steps);
        for id in &repo_diff.stashes {
            let mut change =
                RefChange { action: Action::Stashed, ..planner.change("refs/stash", None, Some(id))? };
            change.commits.retain(|commit| commit.id == *id);
            let message =
                change.commits.first().map(|commit| text::escape(&commit.subject)).unwrap_or_default();
            steps.push(Step::Stash { common: common.clone(), id: id.clone(), message, is_added: true });
            after.stashes.push(id.clone());
            refs.push(change);
        }
        Ok(Self {
            refs,
            agreed: [repo_diff.agreed.clone(), after],
            is_new: repo_diff.is_new,
            steps,
            uses_reftable: repo_diff.common.has_written_tables(),
            host_tips: host.tips,
            git,
            large_files,
            merged_blobs: checkouts.merged_blobs,
            checked_out: checkouts.checked_out,
            branch_only: checkouts.branch_only.paths,
        })
    }
}

/// Plans the `HEAD` and the index of each working tree, which may hold back some of the `refs`. Notes in `after` each
/// `HEAD` that the two sides agree on afterwards.
fn plan_checkouts(
    planner: &RefPlanner<'_>,
    trees: &ComparedTrees,
    refs: &mut [RefChange],
    after: &mut Repository,
) -> Result<PlannedCheckouts> {
    let RefPlanner { repo_diff, host, reviewed, .. } = *planner;
    let common = StoredPath(repo_diff.agreed.common.clone());
    let mut planned = PlannedCheckouts::default();
    for ((worktree, sandbox_head), agreed) in
        repo_diff.agreed.worktrees.iter().zip(&repo_diff.heads).zip(&mut after.worktrees)
    {
        let host_head =
            if repo_diff.is_new { Some(first_head(sandbox_head)) } else { head_of(&worktree.directory) };
        // The user has removed this working tree.
        let Some(host_head) = host_head else { continue };
        let checkout = Checkout {
            planner: RefPlanner { repository: in_project(reviewed, worktree), ..*planner },
            record: reviewed.record,
            trees,
            worktree,
            sandbox_head,
            host_head,
        };
        let (switch, index) = checkout.decide(refs)?;
        if switch.as_ref().is_none_or(|switch| switch.hold.is_none()) {
            agreed.head.clone_from(sandbox_head);
        }
        if let Some(switch) = &switch {
            planned.steps.extend(ref_step(switch, host, &common, &worktree.directory));
        }
        planned.steps.extend(index.step);
        planned.checked_out.extend(index.paths);
        planned.merged_blobs.extend(index.merged_blobs);
        if checkout.arrives_elsewhere(switch.as_ref(), refs) {
            planned.branch_only.add(&checkout)?;
        }
        planned.switches.extend(switch);
    }
    Ok(planned)
}

/// Returns the step that moves the ref of `change` or its side branch, if either moves.
fn ref_step(change: &RefChange, host: &HostRefs, common: &StoredPath, directory: &Path) -> Option<Step> {
    let (directory, name, old) = match &change.action {
        _ if change.moves() => (StoredPath(directory.to_owned()), &change.name, change.from.clone()),
        Action::Diverted(name, _) => (common.clone(), name, host.refs.get(name).cloned()),
        _ => return None,
    };
    Some(Step::Ref { directory, common: common.clone(), name: name.clone(), old, new: change.to.clone() })
}

/// Returns the working tree's path in the project, which is empty for a working tree that holds the project.
pub(super) fn in_project(reviewed: ReviewedSandbox<'_>, worktree: &Worktree) -> PathBuf {
    below(&worktree.root, &reviewed.record.workspace).map(Path::to_owned).unwrap_or_default()
}

/// Reads the host's refs, and finds the branches that must not move.
fn read_host_refs(
    reviewed: ReviewedSandbox<'_>,
    git: &ScratchGit,
    repo_diff: &RepositoryDiff,
) -> Result<HostRefs> {
    let agreed = &repo_diff.agreed;
    let mut host =
        HostRefs { refs: BTreeMap::new(), tips: Vec::new(), pinned: BTreeMap::new(), heads: Vec::new() };
    let Ok(common) = tree::open_absolute(&agreed.common) else { return Ok(host) };
    if repo_diff.is_new {
        return Ok(host);
    }
    host.refs = git_refs::read_refs(common.as_fd(), "refs")
        .into_iter()
        .map(|(name, found)| (name, found.commit))
        .collect();
    let heads = checkout::heads(&agreed.common);

    let shared_heads: Vec<&String> =
        agreed.worktrees.iter().map(|tree| &tree.head).chain(&repo_diff.heads).collect();
    let is_busy = heads.iter().any(|(path, _)| has_operation_in_progress(path));
    let is_outside = !is_within(&agreed.common, &reviewed.record.workspace);
    for name in
        host.refs.keys().filter(|name| name.starts_with(BRANCHES) && repo_diff.refs.contains_key(*name))
    {
        if is_busy {
            host.pinned.insert(name.clone(), "a merge, rebase or bisection is under way");
        } else if is_outside && !shared_heads.contains(&&format!("ref: {name}")) {
            host.pinned.insert(name.clone(), "it is not this working tree's branch");
        }
    }
    for (_, head) in
        heads.iter().filter(|(path, _)| agreed.worktrees.iter().all(|tree| tree.directory != *path))
    {
        if let Some(name) = head.strip_prefix("ref: ") {
            host.pinned.insert(name.to_owned(), "another working tree has it checked out");
        }
    }
    host.heads = heads.iter().map(|(_, head)| head.clone()).collect();
    let tips = host.refs.values().chain(heads.iter().map(|(_, head)| head)).map(String::as_str);
    let types = git.types(tips.filter(|id| git_refs::is_object_id(id)))?;
    host.tips = types
        .into_iter()
        .filter(|(_, kind)| kind == "commit" || kind == "tag")
        .map(|(id, _)| id.to_owned())
        .collect();
    Ok(host)
}

/// Checks that each branch, stash and detached `HEAD` is at a commit.
fn check_types(git: &ScratchGit, repo_diff: &RepositoryDiff) -> Result<()> {
    let branches = repo_diff
        .refs
        .iter()
        .filter(|(name, _)| name.starts_with(BRANCHES))
        .filter_map(|(_, id)| id.as_ref());
    let ids = branches.chain(&repo_diff.stashes).chain(&repo_diff.heads).map(String::as_str);
    let types = git.types(ids.filter(|id| git_refs::is_object_id(id)))?;
    if let Some((id, _)) = types.into_iter().find(|(_, kind)| kind != "commit") {
        return Err(Error::new(format!("a ref leads to {id}, which is missing, damaged or not a commit")));
    }
    Ok(())
}

/// Refuses a history that leads to a withheld secret. A commit can name a blob that only the host has. `diff` would
/// print that blob, and `apply` would make it history.
fn refuse_withheld_blobs(git: &ScratchGit, repo_diff: &RepositoryDiff, host: &HostRefs) -> Result<()> {
    if repo_diff.agreed.withheld_blobs.is_empty() {
        return Ok(());
    }
    let unreferenced = repo_diff.unreferenced.iter().flat_map(UnreferencedWork::named_objects);
    let tips: Vec<&str> = repo_diff.sandbox_tips().map(String::as_str).chain(unreferenced).collect();
    let listing =
        ["rev-list", "--objects", "--no-object-names", "--ignore-missing", "--missing=allow-any", "--stdin"];
    git.for_each_line(&listing, git.revisions(&tips, &host.tips).as_bytes(), |id| {
        if repo_diff.agreed.withheld_blobs.iter().any(|withheld| withheld.as_bytes() == id) {
            return Err(Error::new("it leads to a secret of yours that the sandbox was never given"));
        }
        Ok(())
    })
}
