//! Puts back what an apply changed, and gives the changes back to their sandbox.

use std::collections::HashSet;
use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};

use gabion_base::{Context, Error, Result, Time, text, tree};
use gabion_store::{Record, Repository, Sandbox, Store, StoredPath};
use gabion_survey::git_refs;

use crate::ancestor::Ancestor;
use crate::content::{self, Fingerprint, Stamp};
use crate::journal::{
    self, BACKUPS, DraftSource, Header, Journal, JournalLock, JournalOutcome, LedgerEdits, Plan,
    ProgressCallback, Step,
};
use crate::ledger::{BaseEntry, BaseFile, Ledger, Texts};
use crate::{Changes, ReviewedSandbox, compare, git, undo_databases};

/// What an undo has done, or would do after a dry run.
#[derive(Default)]
pub struct UndoReport {
    /// The files that have their old version again.
    pub restored: Vec<PathBuf>,
    /// The files that the apply added, and that are gone again.
    pub removed: Vec<PathBuf>,
    pub refs: Vec<UndoneRef>,
    /// What was edited since, and so left alone.
    pub edited: Vec<Edited>,
    /// The sandbox that the changes went back to.
    pub sandbox: Option<String>,
    /// Where the files that were taken out are, if no sandbox has them all.
    pub only_copy: Option<PathBuf>,
}

/// Something that has changed since the apply, and that an undo leaves alone.
pub struct Edited {
    /// A file, a repository or a ref.
    pub name: PathBuf,
    /// Where its old version has been put.
    pub before: Option<PathBuf>,
}

/// A ref that an undo moves back.
pub struct UndoneRef {
    pub directory: PathBuf,
    pub name: String,
    /// The ref's value before the undo. `to` is its value afterwards.
    pub from: Option<String>,
    pub to: Option<String>,
    /// The ref that keeps its commits, if no sandbox has them.
    pub kept_as: Option<String>,
}

/// Undoes the apply that `apply_journal` records. Unless `keep_edited`, it refuses if anything that the apply changed
/// has been changed again.
pub fn undo(
    store: &Store,
    journal_lock: &JournalLock,
    apply_journal: &Journal,
    keep_edited: bool,
    dry_run: bool,
    watch: ProgressCallback<'_>,
) -> Result<UndoReport> {
    let project =
        tree::open_root(apply_journal.project()).cannot_on("open the project", apply_journal.project())?;
    let journal_directory = tree::open_root(&apply_journal.path).cannot_on("read", &apply_journal.path)?;
    let steps: Vec<Step> = apply_journal.read("steps")?;
    let applied = apply_journal.outcome()?;
    let mut planner = UndoPlanner {
        plan: Plan::new(project.as_fd()),
        journal: journal_directory.as_fd(),
        keep_edited,
        undone: UndoReport::default(),
        repositories_in_use: Vec::new(),
        files_in_use: undo_databases::files_in_use(project.as_fd(), &steps, apply_journal.time()),
    };
    planner.find_moved_refs(&steps, &applied);
    planner.find_used_new_repositories(apply_journal.project(), &steps, &applied);
    for step in steps.iter().rev() {
        planner.reverse(apply_journal.project(), step);
    }
    let UndoPlanner { plan, mut undone, repositories_in_use, .. } = planner;
    if !undone.edited.is_empty() && !keep_edited {
        let edited =
            undone.edited.iter().map(|edited| text::path(&edited.name)).collect::<Vec<_>>().join(", ");
        return Err(Error::new(format!(
            "nothing was undone, because these have changed since the apply, or are in use: {edited}"
        ))
        .fix("to leave them as they are and undo the rest: gabion undo --keep-edited"));
    }
    if dry_run {
        return Ok(undone);
    }
    let header =
        Header { time: Time::now(), undoes: Some(apply_journal.id.clone()), ..apply_journal.header.clone() };
    let finished = Journal::commit(store, journal_lock, header, plan, watch, |journal, _| {
        let Some((sandbox, record)) = find_sandbox(store, apply_journal) else {
            return Ok(JournalOutcome::default());
        };
        let reviewed = ReviewedSandbox { store, sandbox: &sandbox, record: &record };
        let ledger =
            ledger_after_undo(reviewed, project.as_fd(), &steps, &applied.amendment, &repositories_in_use)?;
        journal.create(journal::LEDGER, |out| out.write_all(&ledger))?;
        Ok(JournalOutcome {
            ledger: Some(StoredPath(sandbox.ledger_path(record.epoch))),
            ..JournalOutcome::default()
        })
    })?;
    let sandbox = find_sandbox(store, apply_journal);
    undone.sandbox = sandbox.as_ref().map(|(sandbox, _)| sandbox.name.clone());
    let reviewed = sandbox.as_ref().map(|(sandbox, record)| ReviewedSandbox { store, sandbox, record });
    keep_what_no_sandbox_has(store, reviewed, &finished, &applied.amendment, &mut undone)?;
    Ok(undone)
}

/// Plans the reverse of each of an apply's steps.
struct UndoPlanner<'a> {
    plan: Plan<'a>,
    journal: BorrowedFd<'a>,
    keep_edited: bool,
    undone: UndoReport,
    /// The repositories that the user has gone on with, which stay whole.
    repositories_in_use: Vec<PathBuf>,
    files_in_use: HashSet<PathBuf>,
}

impl<'a> UndoPlanner<'a> {
    /// Finds the repositories in which the user has moved a ref that the apply changed, or switched to it or away from
    /// it.
    fn find_moved_refs(&mut self, steps: &[Step], applied: &JournalOutcome) {
        for step in steps {
            let Step::Git(step) = step else { continue };
            let git::Step::Ref { name, .. } = step else { continue };
            // After a switch, the index no longer goes with the ref.
            let now = git::heads(step.common());
            let then = &applied.heads;
            let value = format!("ref: {name}");
            let is_switched = now.iter().any(|(directory, head)| {
                (*head == value) != then.iter().any(|(known, head)| known.0 == *directory && *head == value)
            });
            if step.moved_ref().is_some() || is_switched {
                self.repositories_in_use.push(step.common().to_owned());
                self.undone.edited.push(Edited { name: name.into(), before: None });
            }
        }
    }

    /// Finds the repositories that the apply made, and that the user has worked in since.
    fn find_used_new_repositories(&mut self, project: &Path, steps: &[Step], applied: &JournalOutcome) {
        let written = steps.iter().filter_map(|step| match step {
            Step::File { path, new: Some(new), .. } if git::is_bookkeeping(&path.0) => {
                Some((project.join(&path.0), (&path.0, new)))
            }
            _ => None,
        });
        let written: std::collections::HashMap<_, _> = written.collect();
        for [repository, _] in applied
            .amendment
            .repositories
            .iter()
            .filter(|[repository, _]| written.contains_key(&repository.common.join("HEAD")))
        {
            let refs = tree::open_absolute(&repository.common)
                .map(|common| git_refs::read_refs(common.as_fd(), "refs"));
            let has_more = refs
                .unwrap_or_default()
                .keys()
                .any(|name| !written.contains_key(&repository.common.join(name)));
            let mut files = written
                .iter()
                .filter(|(whole, (path, _))| whole.starts_with(&repository.common) && !is_index(path));
            let is_edited = files.any(|(_, (path, new))| {
                content::digest_at(self.plan.project, path).as_ref() != Some(&new.digest)
            });
            if has_more || is_edited || git::heads(&repository.common).len() > 1 {
                self.repositories_in_use.push(repository.common.clone());
                let name = repository.common.strip_prefix(project).unwrap_or(&repository.common).to_owned();
                self.undone.edited.push(Edited { name, before: None });
            }
        }
    }

    fn reverse(&mut self, project: &Path, step: &Step) {
        let place = match step {
            Step::Git(step) => step.common().to_owned(),
            Step::File { path, .. } | Step::Directory { path, .. } => project.join(&path.0),
        };
        let is_history =
            !matches!(step, Step::File { path, old: Some(_), .. } if git::is_in_repository(&path.0));
        if is_history && self.repositories_in_use.iter().any(|common| place.starts_with(common)) {
            return;
        }
        match step {
            Step::Git(step) => {
                match step.clone() {
                    git::Step::Ref { directory, name, old, new, .. } => {
                        self.undone.refs.push(UndoneRef {
                            directory: directory.0,
                            name,
                            from: new,
                            to: old,
                            kept_as: None,
                        });
                    }
                    git::Step::Stash { common, id, .. } => {
                        let name = "refs/stash".to_owned();
                        self.undone.refs.push(UndoneRef {
                            directory: common.0,
                            name,
                            from: Some(id),
                            to: None,
                            kept_as: None,
                        });
                    }
                    git::Step::Index { .. } => {}
                }
                self.plan.add_git_steps([step.reversed()]);
            }
            Step::Directory { path, old: None, .. } => {
                self.plan.remove_if_emptied(&path.0);
            }
            Step::Directory { path, old: Some(old), new: None } => {
                self.plan.make_directory(&path.0, &|_| old.mode);
            }
            Step::Directory { path, old: Some(old), new: Some(new) } => {
                if self.plan.existing(&path.0).is_some_and(|now| content::permissions(&now) == new.mode) {
                    self.plan.set_mode(&path.0, old.mode);
                }
            }
            Step::File { path, old, new, .. } => {
                self.reverse_file(&path.0, *old, new.as_ref().map(|new| &new.digest))
            }
        }
    }

    /// Plans to put `backup` at `place`, or without one to delete the file there. Returns false if something is in the
    /// way.
    fn restore_backup(
        &mut self,
        place: &Path,
        expected: Option<Fingerprint>,
        backup: Option<PathBuf>,
    ) -> bool {
        let Some(parent) = place.parent() else { return false };
        if !self.plan.make_directory(parent, &|_| 0o755) {
            return false;
        }
        self.plan.set_file(place, expected, backup.map(|backup| DraftSource::Backup(self.journal, backup)))
    }

    /// `old` is the file that the apply replaced, and `new` is the digest of the file that it wrote.
    fn reverse_file(&mut self, path: &Path, old: Option<(Fingerprint, Stamp)>, new: Option<&String>) {
        let now = self.plan.existing(path).as_ref().map(Fingerprint::of);
        let backup = old.map(|_| Path::new(BACKUPS).join(path));
        let digest = if now.is_some() { content::digest_at(self.plan.project, path) } else { None };
        let is_as_applied = match new {
            Some(new) => digest.as_ref() == Some(new) || (is_index(path) && now.is_some()),
            None => now.is_none(),
        };
        let is_in_use = self.files_in_use.contains(path);
        if is_as_applied && !is_in_use && self.restore_backup(path, now, backup.clone()) {
            let list = if old.is_some() { &mut self.undone.restored } else { &mut self.undone.removed };
            if !git::is_bookkeeping(path) {
                list.push(path.to_owned());
            }
            return;
        }
        let before = backup.as_ref().and_then(|backup| content::digest_at(self.journal, backup));
        if is_in_use || now.is_some() != old.is_some() || digest != before {
            let mut before = None;
            if let Some(place) = journal::beside(path, "before").find(|place| self.plan.is_free(place))
                && old.is_some()
                && self.keep_edited
                && self.restore_backup(&place, None, backup)
            {
                before = Some(place);
            }
            self.undone.edited.push(Edited { name: path.to_owned(), before });
        }
    }
}

/// Whether `path` is the index of a repository that the apply made. Even `git status` rewrites an index.
fn is_index(path: &Path) -> bool {
    git::is_bookkeeping(path) && path.ends_with("index") && !path.iter().any(|part| part == "refs")
}

fn find_sandbox(store: &Store, apply_journal: &Journal) -> Option<(Sandbox, Record)> {
    let all = store
        .sandbox_at(&apply_journal.spent_sandbox(), apply_journal.sandbox())
        .into_iter()
        .chain(store.sandboxes());
    let mut all = all.filter_map(|sandbox| sandbox.record().ok().flatten().map(|record| (sandbox, record)));
    all.find(|(_, record)| record.id == apply_journal.sandbox_id())
}

/// Returns the content of the sandbox's ledger with the apply's edits taken back. What a reset, a rollback or a later
/// apply has replaced is left as it is.
fn ledger_after_undo(
    reviewed: ReviewedSandbox<'_>,
    project: BorrowedFd<'_>,
    steps: &[Step],
    amendment: &LedgerEdits,
    repositories_in_use: &[PathBuf],
) -> Result<Vec<u8>> {
    let mut ledger = Ledger::load(reviewed)?;
    let mut texts = Ledger::texts(reviewed)?;
    let rebased = bases_of_synced_merges(&ledger, &mut texts, project, steps);
    for (path, before, after) in amendment.origins.iter().rev() {
        if ledger.base_entry(&path.0).is_some_and(|now| now.is_like(after)) {
            ledger.origins.insert(path.clone(), before.clone());
        }
    }
    ledger.origins.extend(rebased);
    restore_repositories(&mut ledger, reviewed.record, steps, amendment, repositories_in_use);
    ledger.encode(&texts)
}

/// A sync may have given the sandbox the merged file that the apply wrote. That file is now the sandbox's work on top
/// of the restored one, so this returns the restored file as its new base.
fn bases_of_synced_merges(
    ledger: &Ledger,
    texts: &mut Texts,
    project: BorrowedFd<'_>,
    steps: &[Step],
) -> Vec<(StoredPath, BaseEntry)> {
    let mut rebased = Vec::new();
    for step in steps {
        if let Step::File { path, new: Some(written), .. } = step
            && let Some(taken) = ledger.base_entry(&path.0).and_then(BaseEntry::shared_version)
            && (taken.is_synced && taken.digest == written.digest)
        {
            let Some(restored) = Ancestor::read(project, &path.0) else {
                rebased.push((path.clone(), BaseEntry::Absent));
                continue;
            };
            let digest = content::digest_at(project, &path.0);
            let permissions = if restored.executable { 0o755 } else { 0o644 };
            let text = if restored.is_link { None } else { texts.keep(restored.bytes, permissions) };
            if digest.as_ref() != Some(&written.digest) {
                rebased.push((
                    path.clone(),
                    BaseEntry::File(Box::new(BaseFile { digest, text, ..BaseFile::default() })),
                ));
            }
        }
    }
    rebased
}

/// Takes back what the apply recorded in the ledger of each repository, except for those that are
/// `repositories_in_use`.
fn restore_repositories(
    ledger: &mut Ledger,
    record: &Record,
    steps: &[Step],
    amendment: &LedgerEdits,
    repositories_in_use: &[PathBuf],
) {
    for [before, after] in
        amendment.repositories.iter().filter(|[before, _]| !repositories_in_use.contains(&before.common))
    {
        let Some(mut now) = ledger.repositories(record).into_iter().find(|now| now.common == after.common)
        else {
            continue;
        };
        if now.has_same_refs(after) {
            ledger.set_repository(before.clone());
            continue;
        }
        // A sync may have moved a branch to the replayed commits. They are now the sandbox's work on top of the old
        // commit.
        for step in steps {
            if let Step::Git(git::Step::Ref { common, name, old: Some(old), new: Some(new), .. }) = step
                && common.0 == now.common
                && let Some(branch) =
                    now.branches.get_mut(name).filter(|branch| branch.commit == *new && !branch.packed)
            {
                branch.commit.clone_from(old);
            }
        }
        ledger.set_repository(now);
    }
}

/// Keeps the files and commits that the undo took out and that no sandbox has. The sandbox may have been reset or
/// removed since the apply, or have given up what it took to be on the host.
fn keep_what_no_sandbox_has(
    store: &Store,
    reviewed: Option<ReviewedSandbox<'_>>,
    finished: &Journal,
    amendment: &LedgerEdits,
    undone: &mut UndoReport,
) -> Result<()> {
    let changes = reviewed.and_then(|reviewed| compare::changes(reviewed).ok()).unwrap_or_default();
    let offered: HashSet<&PathBuf> =
        changes.all.iter().filter(|change| change.own.is_some()).map(|change| &change.path).collect();
    let taken_out: HashSet<&PathBuf> = undone.restored.iter().chain(&undone.removed).collect();
    let mut applied = amendment
        .origins
        .iter()
        .filter(|(path, _, after)| after.shared_version().is_some() && taken_out.contains(&path.0));
    let has_lost_repository = amendment.repositories.iter().any(|[repository, _]| {
        !repository.common.exists()
            && changes.repo_diffs.iter().all(|repo_diff| repo_diff.agreed.common != repository.common)
    });
    if has_lost_repository || applied.any(|(path, ..)| !offered.contains(&path.0)) {
        undone.only_copy = Some(finished.path.join(BACKUPS));
        finished.mark_only_copy()?;
    }
    keep_commits(store, &changes, finished, amendment, &mut undone.refs)
}

/// Makes a ref for each of the `undone_refs` whose commits the sandbox's `changes` could not bring again.
fn keep_commits(
    store: &Store,
    changes: &Changes,
    finished: &Journal,
    amendment: &LedgerEdits,
    undone_refs: &mut [UndoneRef],
) -> Result<()> {
    let tips: HashSet<&String> =
        changes.repo_diffs.iter().flat_map(git::RepositoryDiff::sandbox_tips).collect();
    // Replayed and rescued commits are not the sandbox's own, but another apply would make them again.
    let has_same_work = |[before, after]: &[Repository; 2]| {
        let Some(repo_diff) =
            changes.repo_diffs.iter().find(|repo_diff| repo_diff.agreed.common == after.common)
        else {
            return false;
        };
        let mut rescued = after.rescued.iter().filter(|token| !before.rescued.contains(token));
        let mut moved = after.branches.iter().filter(|(name, branch)| {
            before.branches.get(*name).is_none_or(|earlier| earlier.commit != branch.commit)
        });
        moved.all(|(_, branch)| tips.contains(&branch.commit))
            && rescued.all(|token| repo_diff.unreferenced.iter().any(|work| work.token == *token))
    };
    let has_all_branches = amendment.repositories.iter().all(has_same_work);
    let writer = finished.writer(store, "gabion undo");
    for moved in undone_refs {
        let Some(tip) = moved.from.clone().filter(|tip| git_refs::is_object_id(tip) && !tips.contains(tip))
        else {
            continue;
        };
        if has_all_branches && moved.name.starts_with(git_refs::BRANCHES) {
            continue;
        }
        let name = format!("refs/gabion/undone/{}", &tip[..12]);
        let common = StoredPath(
            git_refs::follow_pointer(&moved.directory, "commondir", "").unwrap_or(moved.directory.clone()),
        );
        writer.perform(&git::Step::Ref {
            directory: common.clone(),
            common,
            name: name.clone(),
            old: None,
            new: Some(tip),
        })?;
        moved.kept_as = Some(name);
    }
    Ok(())
}
