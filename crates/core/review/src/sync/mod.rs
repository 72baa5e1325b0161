//! Brings the host's later edits into a running sandbox.
//!
//! A baseline never changes, so a sync writes through the sandbox's overlay, as a program inside would. That is also
//! what wakes the watchers inside. Each version that it brings becomes the file's base in the ledger, so review does
//! not take it for the sandbox's work.
//!
//! One round of a sync has these steps:
//!
//! 1. Scan the project, and compare that with the previous round's scan.
//! 2. Decide for each repository whether its files may come, and whether git's state moves (`repositories`).
//! 3. Write a draft of each changed file that the sandbox has left alone (`files`).
//! 4. Check that the host's git has done nothing meanwhile.
//! 5. Note in the ledger what is coming, rename the drafts into place (`target`), and note what has come.

mod files;
mod repositories;
mod target;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use gabion_base::{Context, Error, Result, Time, text};
use gabion_baseline::{Exception, Manifest, Project, Tree, TreeKind, classify, scan};
use gabion_policy::paths::{below, is_within};
use gabion_store::StoredPath;
use gabion_survey::contents::note_suspects;
use rustix::fs;
use serde::{Deserialize, Serialize};

pub use target::SyncTarget;

use crate::content::Stamp;
use crate::ledger::{BaseEntry, Ledger, Texts};
use crate::merge_base::MergeBase;
use crate::{ReviewedSandbox, git};
use files::{SyncPlan, SyncPlanner};
pub use repositories::HostGit;
use repositories::{GitStateUpdate, Manifests, RepositoryVerdict};

/// With more changes than this, a new baseline is quicker than a sync, and its files are shared.
const MANY_CHANGES: usize = 2000;

/// What has asked for a sync.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Trigger {
    /// Something was saved on the host. Git's state stays as it is.
    Save,
    /// A command is about to start. With `may_restart`, the sandbox is idle, and can be given a new baseline unnoticed.
    Command { may_restart: bool },
    /// `gabion sync`, which also brings the changes in large ignored trees.
    User,
}

/// What a round of a sync has done.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SyncReport {
    /// The paths in the project that were written, made or removed.
    pub brought: Vec<StoredPath>,
    /// The paths that the host has changed, and that stay as the sandbox has them because it has changed them too.
    pub kept: Vec<StoredPath>,
    /// Git's state has moved to the host's.
    pub has_git_moved: bool,
    /// Why some of the host's edits have not come, as the rest of a sentence that starts with "sync waits, because".
    pub waits_because: Option<String>,
}

/// How a round of a sync ended.
pub enum SyncOutcome {
    Done(SyncReport),
    /// The host's git was at work, or some files have to be searched for secrets first, so nothing was brought. Another
    /// round after this pause may fare better.
    Disturbed(Duration),
    /// Nothing was brought, because a restart would do better.
    WantsRestart,
}

/// Which of the pending paths one round deals with.
struct DuePaths {
    paths: Vec<PathBuf>,
    /// Changes in a large ignored tree are left out.
    is_bulk_behind: bool,
    /// Why the paths of some repository are left out.
    waits_because: Option<String>,
}

/// What a sandbox's syncs remember from one round to the next.
pub struct Syncer {
    /// Where to write, for each of the baseline's roots.
    targets: Vec<SyncTarget>,
    /// The mount points inside the project, which a sync must not remove.
    mount_points: Vec<PathBuf>,
    /// How many bytes one round may write.
    max_bytes: u64,
    baseline: Manifest,
    /// The previous round's scan. Before the first round, that is the baseline.
    last: Option<Manifest>,
    /// The paths that an earlier round found changed, and did not bring.
    pending: BTreeSet<PathBuf>,
    /// The repositories whose state has changed on the host since it last came.
    changed_repositories: BTreeSet<PathBuf>,
    /// The ledger's file as the previous round left it. An apply or an undo replaces it.
    last_ledger_stamp: Option<Option<Stamp>>,
}

impl Syncer {
    pub fn new(
        baseline: Manifest,
        targets: Vec<SyncTarget>,
        mount_points: Vec<PathBuf>,
        max_bytes: u64,
    ) -> Self {
        Self {
            targets,
            mount_points,
            max_bytes,
            baseline,
            last: None,
            pending: BTreeSet::new(),
            changed_repositories: BTreeSet::new(),
            last_ledger_stamp: None,
        }
    }

    /// Returns the project's listing as of the latest round.
    pub fn listing(&self) -> &Tree {
        self.last.as_ref().unwrap_or(&self.baseline).workspace()
    }

    /// Runs one round. The caller has the sandbox occupied, and has read `host_git` before it surveyed `project`.
    pub fn round(
        &mut self,
        reviewed: ReviewedSandbox<'_>,
        mut ledger: Ledger,
        project: &Project<'_>,
        host_git: &HostGit,
        trigger: Trigger,
    ) -> Result<SyncOutcome> {
        let Some(baseline) = &reviewed.record.baseline else {
            return Ok(SyncOutcome::Done(SyncReport::default()));
        };
        self.scan_for_changes(reviewed, project)?;
        self.recheck_after_apply(reviewed, &ledger);
        let has_new_secrets = note_secrets(reviewed, project, &mut ledger);
        let verdicts = repositories::decide(reviewed, &ledger, project, &self.changed_repositories, trigger)?;
        let DuePaths { paths: due, is_bulk_behind, waits_because } =
            self.due_paths(reviewed, &verdicts, trigger);
        if trigger == (Trigger::Command { may_restart: true })
            && (is_bulk_behind || due.len() > MANY_CHANGES)
            && !git::has_git_work(reviewed, &ledger)?
        {
            return Ok(SyncOutcome::WantsRestart);
        }
        let mut report = SyncReport { waits_because, ..SyncReport::default() };
        let is_moving = verdicts.iter().any(|(_, verdict)| *verdict == RepositoryVerdict::Move);
        if due.is_empty() && !is_moving && !has_new_secrets {
            return Ok(SyncOutcome::Done(report));
        }
        if let Some(pause) = host_git.time_until_quiet() {
            return Ok(SyncOutcome::Disturbed(pause));
        }

        let now = self.last.as_ref().unwrap_or(&self.baseline);
        let mut texts = Ledger::texts(reviewed)?;
        let stages = self.targets.iter().map(SyncTarget::stage).collect::<Vec<_>>();
        let base = MergeBase::on_baseline(reviewed, &ledger, baseline, &self.baseline)?;
        let planned = SyncPlanner::new(
            &base,
            project,
            self.baseline.workspace(),
            now.workspace(),
            &stages[0],
            trigger,
            self.max_bytes,
        )?
        .plan(&due, &mut texts)
        .map_err(cannot_sync)?;
        if !planned.suspects.is_empty() {
            note_suspects(reviewed.store, project.workspace(), &planned.suspects)?;
            return Ok(SyncOutcome::Disturbed(Duration::ZERO));
        }
        let mut git_updates = Vec::new();
        for (repository, _) in verdicts.iter().filter(|(_, verdict)| *verdict == RepositoryVerdict::Move) {
            let listings = Manifests { baseline: &self.baseline, now };
            match GitStateUpdate::stage(reviewed, &ledger, project, repository, listings, &stages, host_git) {
                Ok(Some(staged)) => git_updates.push(staged),
                Ok(None) => return Ok(SyncOutcome::Disturbed(HostGit::QUIET_PERIOD)),
                Err(error) => return Err(cannot_sync(error)),
            }
        }
        drop(base);
        if host_git.has_changed() {
            return Ok(SyncOutcome::Disturbed(HostGit::QUIET_PERIOD));
        }
        let up_to_date = planned.up_to_date.clone();
        let too_large = planned.too_large.first().cloned();
        report.kept = planned.kept.iter().cloned().map(StoredPath).collect();
        report.has_git_moved = !git_updates.is_empty();
        let moved: Vec<PathBuf> = git_updates.iter().map(|staged| staged.repository.common.clone()).collect();
        let Some(brought) = commit(reviewed, ledger, &texts, planned, git_updates)? else {
            return Ok(SyncOutcome::Disturbed(HostGit::QUIET_PERIOD));
        };
        drop(stages);

        for path in up_to_date.iter().chain(&brought) {
            self.pending.remove(path);
        }
        self.changed_repositories.retain(|common| !moved.contains(common));
        self.last_ledger_stamp = Some(ledger_stamp(reviewed));
        report.brought = brought.into_iter().map(StoredPath).collect();
        if let Some(path) = too_large {
            let reason = format!("{} needs over a quarter of the sandbox's --disk", text::path(&path));
            report.waits_because.get_or_insert(reason);
        }
        Ok(SyncOutcome::Done(report))
    }

    /// Scans the project, and adds what has changed to `pending` and `changed_repositories`.
    fn scan_for_changes(&mut self, reviewed: ReviewedSandbox<'_>, project: &Project<'_>) -> Result<()> {
        let roots = reviewed.record.baseline.iter().flat_map(|baseline| &baseline.roots);
        if !roots.map(|root| root.0.as_path()).eq(project.roots.iter().map(|root| root.path)) {
            return Err(Error::new("the project's git directory is no longer where it was").fix(format!(
                "restart the sandbox: gabion stop {0} && gabion start {0}",
                reviewed.sandbox.name
            )));
        }
        let last = self.last.as_ref().unwrap_or(&self.baseline);
        let mut now = scan(project, last)?;
        let changes_in = |now: &Manifest, root: usize| now.tree(root).changed_since(last.tree(root), true);
        if (0..project.roots.len()).all(|root| changes_in(&now, root).is_empty()) {
            return Ok(());
        }
        classify(project, &mut now);
        for (index, root) in project.roots.iter().enumerate() {
            for path in changes_in(&now, index) {
                // The hooks and settings of a git directory in the project are files like any other.
                if index == 0 && !git::is_bookkeeping(&path) {
                    self.pending.insert(path.clone());
                }
                // Even `git status` rewrites the index, so that alone is no reason to move.
                if root.in_git_directory(&path).is_some()
                    && !path.ends_with("index")
                    && let Some(repository) = repositories::repository_of(project, &root.path.join(&path))
                {
                    self.changed_repositories.insert(repository.common.clone());
                }
            }
        }
        self.last = Some(now);
        Ok(())
    }

    /// Makes the ledger's paths pending whenever something else has replaced the ledger.
    ///
    /// A path that the ledger speaks of can be behind the host although no scan has seen it change: a merge has put
    /// something else on the host than the sandbox has, or the sandbox's own directory hides the baseline's.
    fn recheck_after_apply(&mut self, reviewed: ReviewedSandbox<'_>, ledger: &Ledger) {
        let stamp = ledger_stamp(reviewed);
        let previous = self.last_ledger_stamp.replace(stamp);
        if previous == Some(stamp) || ledger.origins.is_empty() {
            return;
        }
        let mut paths: Vec<PathBuf> = ledger.origins.keys().map(|path| path.0.clone()).collect();
        for (path, directory) in self.listing().directories() {
            if path.ancestors().any(|above| ledger.hides_start_below(above)) {
                paths.extend(directory.files.iter().map(|file| path.join(&file.name)));
                paths.extend(directory.directories.iter().map(|name| path.join(name)));
            }
        }
        self.pending.extend(paths.into_iter().filter(|path| !git::is_bookkeeping(path)));
    }

    /// Chooses the pending paths that this round deals with.
    fn due_paths(
        &self,
        reviewed: ReviewedSandbox<'_>,
        verdicts: &[(&gabion_store::Repository, RepositoryVerdict)],
        trigger: Trigger,
    ) -> DuePaths {
        let workspace = &reviewed.record.workspace;
        let mut waiting: Vec<(&Path, &str)> = Vec::new();
        let mut unshared_git_directories = Vec::new();
        for (repository, verdict) in verdicts {
            if *verdict == RepositoryVerdict::WorkingTree {
                unshared_git_directories.push(&repository.common);
            }
            if let RepositoryVerdict::Wait(reason) = verdict {
                let roots = repository.worktrees.iter().map(|worktree| below(&worktree.root, workspace));
                waiting.extend(roots.map(|root| (root.unwrap_or(Path::new("")), *reason)));
            }
        }
        let mounted = reviewed.record.baseline.iter().flat_map(|baseline| &baseline.mounted);
        let mount_points: Vec<&PathBuf> = self.mount_points.iter().chain(mounted).collect();
        let mut due = DuePaths { paths: Vec::new(), is_bulk_behind: false, waits_because: None };
        for path in &self.pending {
            let is_gone = self.listing().directory(path).is_none();
            if mount_points.iter().any(|point| is_within(path, point) || (is_gone && is_within(point, path)))
            {
                continue;
            }
            if unshared_git_directories.iter().any(|common| is_within(&workspace.join(path), common)) {
                continue;
            }
            if let Some((_, why)) = waiting.iter().find(|(root, _)| is_within(path, root)) {
                due.waits_because = Some((*why).to_owned());
            } else if trigger != Trigger::User && self.is_in_bulk(path) {
                due.is_bulk_behind = true;
            } else {
                due.paths.push(path.clone());
            }
        }
        due
    }

    /// Whether `path` is in a large ignored tree. Those come only on request, because a build on the host would
    /// otherwise be copied in as it goes, and be mixed with the sandbox's own.
    fn is_in_bulk(&self, path: &Path) -> bool {
        let is_bulk = |tree: &Tree| {
            let nearest = path.ancestors().find_map(|above| tree.directory(above));
            nearest.is_some_and(|directory| directory.kind == TreeKind::Bulk)
        };
        is_bulk(self.listing()) || is_bulk(self.baseline.workspace())
    }
}

/// Puts the drafts in place. Returns the paths that were brought, or `None` if git is at work inside.
fn commit(
    reviewed: ReviewedSandbox<'_>,
    mut ledger: Ledger,
    texts: &Texts,
    planned: SyncPlan<'_>,
    git_updates: Vec<GitStateUpdate<'_>>,
) -> Result<Option<Vec<PathBuf>>> {
    let mut locks = Vec::new();
    for staged in &git_updates {
        match staged.lock(reviewed, &ledger)? {
            Some(lock) => locks.push(lock),
            None => return Ok(None),
        }
    }
    // With this on disk first, a kill or a full disk cannot leave a version inside that the ledger does not know.
    ledger.incoming = planned.expected_bases();
    save(reviewed, &ledger, texts)?;
    ledger.incoming = BTreeMap::new();
    let arrived: Vec<(PathBuf, BaseEntry)> = planned.execute();
    let brought = arrived.iter().map(|(path, _)| path.clone()).collect::<BTreeSet<_>>();
    ledger.origins.extend(arrived.into_iter().map(|(path, base_entry)| (StoredPath(path), base_entry)));
    for staged in git_updates {
        staged.execute(&mut ledger).map_err(cannot_sync)?;
    }
    save(reviewed, &ledger, texts)?;
    drop(locks);
    Ok(Some(brought.into_iter().collect()))
}

fn save(reviewed: ReviewedSandbox<'_>, ledger: &Ledger, texts: &Texts) -> Result<()> {
    let path = reviewed.sandbox.ledger_path(reviewed.record.epoch);
    let bytes = ledger.encode(texts)?;
    gabion_store::write_durably(&path, &bytes).cannot_on("write", &path).map_err(cannot_sync)
}

fn cannot_sync(error: Error) -> Error {
    let error = error.at("cannot bring in the host's edits");
    if error.is_out_of_space() {
        return error.fix("free some space where the state directory is; nothing was lost");
    }
    error
}

fn ledger_stamp(reviewed: ReviewedSandbox<'_>) -> Option<Stamp> {
    fs::stat(reviewed.sandbox.ledger_path(reviewed.record.epoch)).ok().as_ref().map(Stamp::of)
}

/// Adds the secrets that the host has come to have, so that `apply` leaves them alone. Returns whether there are any.
fn note_secrets(reviewed: ReviewedSandbox<'_>, project: &Project<'_>, ledger: &mut Ledger) -> bool {
    let known: BTreeSet<&PathBuf> = reviewed.record.withheld.iter().chain(&ledger.withheld).collect();
    let mut new = Vec::new();
    for (path, exception) in &project.exceptions {
        let Some(inner) = below(path, project.workspace()).map(Path::to_owned) else { continue };
        let is_withheld = match exception {
            Exception::Hidden => true,
            Exception::Replaced { .. } => !git::is_bookkeeping(&inner),
            Exception::Shown | Exception::Omitted | Exception::Added(_) => false,
        };
        if is_withheld && !known.contains(&inner) {
            new.push(inner);
        }
    }
    let has_new = !new.is_empty();
    ledger.withheld.extend(new);
    has_new
}

/// Returns how long ago `time` was.
fn age(time: Time) -> Duration {
    Time::now().since(time)
}
