//! Applies a sandbox's changes to the project: decides what becomes of each, and has the journal carry out the steps.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use gabion_base::{Context, Error, Result, Time, text, tree};
use gabion_policy::paths::{below, is_within};
use gabion_store::{Repository, StoredPath};
use rustix::fs::FileType;

use crate::ReviewedSandbox;
use crate::change::{Change, Kind};
use crate::change_list::Changes;
use crate::content::{self, Fingerprint};
use crate::git::{self, HistoryPlan, Import};
use crate::journal::{
    self, DraftSource, Header, Journal, JournalLock, LedgerEdits, Plan, ProgressCallback, Step,
};
use crate::ledger::Ledger;
use crate::ledger_edits::{CompletedChange, LedgerEditor, sandbox_directory_mode};
use crate::merge_base::MergeBase;
use crate::trees::ComparedTrees;

/// Whose version settles a conflict.
#[derive(Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Prefer {
    Host,
    Sandbox,
}

/// What the user has asked to apply, and how.
pub struct Request<'a> {
    /// Says whether a change is to be applied.
    pub wanted: &'a dyn Fn(&Change) -> bool,
    /// Says whose version wins if a change is a conflict.
    pub prefer: &'a dyn Fn(&Change) -> Option<Prefer>,
    pub dry_run: bool,
    pub watch: ProgressCallback<'a>,
}

/// What became of one change.
#[derive(Debug, PartialEq, Eq)]
pub enum Outcome {
    Applied,
    /// The host's version stays, and the sandbox's needs no applying any more.
    Declined,
    /// The host's version stays. The sandbox's is at this path, if it could be put anywhere.
    Conflict(Option<PathBuf>),
}

/// The result of [`apply`].
pub struct Applied<'c> {
    pub outcomes: Vec<(&'c Change, Outcome)>,
    /// The finished journal. It is `None` if there was nothing to do, and after a dry run.
    pub entry: Option<Journal>,
    /// The sandbox is known to have nothing left.
    pub is_everything: bool,
}

/// Applies the wanted `changes` and the `history` to the project, all at once or not at all.
///
/// A repository of `history` whose objects fail their check moves to its failures, and the rest goes on.
pub fn apply<'c>(
    reviewed: ReviewedSandbox<'_>,
    journal_lock: &JournalLock,
    changes: &'c Changes,
    history: &mut HistoryPlan,
    request: &Request<'_>,
) -> Result<Applied<'c>> {
    let Ok(project) = changes.trees.project() else {
        return Ok(Applied { outcomes: Vec::new(), entry: None, is_everything: false });
    };
    if changes.trees.is_project_gone {
        return Err(Error::new(format!("the project {} is gone", text::path(&reviewed.record.workspace)))
            .fix(format!(
                "put it back there, or take the files out: gabion cp {}:. DIRECTORY",
                reviewed.sandbox.name
            )));
    }
    let packs = history.check();
    if let Some(error) = history.failures.iter().find(|error| error.is_out_of_space()) {
        return Err(Error::new(format!("{error}; nothing was changed"))
            .with_kind(error.kind)
            .fix("free some space in the state directory"));
    }
    let built = build_new_repositories(reviewed, &history.imports, &packs)?;

    let mut planner =
        ApplyPlanner { reviewed, trees: &changes.trees, plan: Plan::new(project), configs: Vec::new() };
    let PlannedFiles { outcomes, completed } = planner.plan_files(changes, history, request);
    let is_everything = completed.len() == changes.all.len()
        && changes.repo_diffs.is_empty()
        && !changes.has_unfinished_rename;
    for ((import, pack), built) in history.imports.iter().zip(packs).zip(&built) {
        planner.plan_import(import, pack, built.as_ref())?;
    }
    let ApplyPlanner { plan, configs, .. } = planner;
    let agreed =
        history.imports.iter().filter(|import| import.agreed[0] != import.agreed[1] || import.is_new);
    let repositories: Vec<_> = agreed.map(|import| import.agreed.clone()).collect();
    if request.dry_run || (plan.is_empty() && completed.is_empty() && repositories.is_empty()) {
        return Ok(Applied { outcomes, entry: None, is_everything: false });
    }
    let ReviewedSandbox { sandbox, record, .. } = reviewed;
    let header = Header {
        time: Time::now(),
        project: StoredPath(record.workspace.clone()),
        project_identity: gabion_store::DirectoryIdentity::of(&record.workspace),
        sandbox: sandbox.name.clone(),
        sandbox_id: record.id.clone(),
        undoes: None,
        stages: Vec::new(),
    };
    let entry =
        Journal::commit(reviewed.store, journal_lock, header, plan, request.watch, |journal, steps| {
            write_ledger(reviewed, journal, steps, &changes.trees, &completed, &configs, &repositories)?;
            let heads = repositories.iter().flat_map(|[before, _]| git::heads(&before.common));
            let heads = heads.map(|(directory, head)| (StoredPath(directory), head)).collect();
            let amendment = LedgerEdits { origins: Vec::new(), repositories };
            Ok(journal::JournalOutcome {
                amendment,
                ledger: Some(StoredPath(sandbox.ledger_path(record.epoch))),
                heads,
            })
        })?;
    Ok(Applied { outcomes, entry: Some(entry), is_everything })
}

/// Builds each repository that the host lacks in its scratch directory. Returns one element for each of the `imports`,
/// which is the built git directory if the repository is new.
fn build_new_repositories(
    reviewed: ReviewedSandbox<'_>,
    imports: &[Import],
    packs: &[git::ObjectFiles],
) -> Result<Vec<Option<OwnedFd>>> {
    let mut built = Vec::new();
    for (import, pack) in imports.iter().zip(packs) {
        if import.is_new {
            let directory = import.build_new(reviewed, pack)?;
            built.push(Some(tree::open_root(&directory).cannot_on("read", &directory)?));
        } else {
            built.push(None);
        }
    }
    Ok(built)
}

/// Writes into the journal what the apply changes in the ledger, and the ledger that results.
fn write_ledger(
    reviewed: ReviewedSandbox<'_>,
    journal: &Journal,
    steps: &[Step],
    trees: &ComparedTrees,
    completed: &[CompletedChange<'_>],
    configs: &[PathBuf],
    repositories: &[[Repository; 2]],
) -> Result<()> {
    let mut ledger = Ledger::load(reviewed)?;
    let mut texts = Ledger::texts(reviewed)?;
    let named_texts = MergeBase::with(reviewed, &ledger, |base| {
        journal.create(journal::ORIGINS, |out| {
            let mut editor = LedgerEditor {
                base,
                trees,
                project: trees.project()?,
                steps,
                texts: &mut texts,
                out,
                named_texts: HashSet::new(),
            };
            editor.write_edits(completed, configs)?;
            Ok(editor.named_texts)
        })
    })?;
    for [_, after] in repositories {
        ledger.set_repository(after.clone());
    }
    ledger.is_amended = true;
    journal.create(journal::LEDGER, |out| {
        ledger.write(out, &texts, &named_texts)?;
        std::io::copy(&mut File::open(journal.path.join(journal::ORIGINS))?, out)?;
        Ok(())
    })
}

/// What is to become of a change.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Decision {
    NotWanted,
    Apply,
    /// The change is a conflict, and the user has chosen a side.
    Resolve(Prefer),
    /// The change stays a conflict. With `is_copied`, the sandbox's version is put beside the host's.
    LeaveConflict {
        is_copied: bool,
    },
}

fn decide(change: &Change, request: &Request<'_>) -> Decision {
    if !(request.wanted)(change) {
        return Decision::NotWanted;
    }
    match (request.prefer)(change) {
        _ if !change.conflict => Decision::Apply,
        Some(side) => Decision::Resolve(side),
        None => Decision::LeaveConflict { is_copied: true },
    }
}

/// What the plan does with the changes to files.
struct PlannedFiles<'c> {
    outcomes: Vec<(&'c Change, Outcome)>,
    /// The changes that need no applying afterwards.
    completed: Vec<CompletedChange<'c>>,
}

/// Turns changes into the steps of a journal's plan.
struct ApplyPlanner<'a> {
    reviewed: ReviewedSandbox<'a>,
    trees: &'a ComparedTrees,
    plan: Plan<'a>,
    /// The `config` files that Gabion writes for new repositories, and that the sandbox's own may replace later.
    configs: Vec<PathBuf>,
}

impl<'a> ApplyPlanner<'a> {
    fn plan_files<'c: 'a>(
        &mut self,
        changes: &'c Changes,
        history: &HistoryPlan,
        request: &Request<'_>,
    ) -> PlannedFiles<'c> {
        let mut outcomes: Vec<(&Change, Outcome)> = Vec::new();
        let mut completed = Vec::new();
        let databases = self.decide_databases(changes, request);
        let mut renamed = self.plan_edited_renames(changes, request);
        for change in &changes.all {
            if change.implied {
                // The directory goes if the deletions have emptied it. Hidden and newer files keep it.
                let is_due = outcomes.last().is_some_and(|(last, _)| is_within(&last.path, &change.path))
                    || (request.wanted)(change);
                if is_due && self.plan.remove_if_emptied(&change.path) {
                    completed.push(CompletedChange { change, copied_by: None });
                }
                continue;
            }
            let decision = match &change.database {
                Some(database) => databases[database.path.as_path()],
                None => decide(change, request),
            };
            if decision == Decision::NotWanted || (change.on_branch && !history.failures.is_empty()) {
                continue;
            }
            let outcome = match renamed.remove(change.path.as_path()) {
                Some(outcome) => outcome,
                None => self.plan_change(change, decision),
            };
            if !matches!(outcome, Outcome::Conflict(_)) {
                let is_copy = outcome == Outcome::Applied && change.merged.is_none();
                let copied_by = if is_copy { self.plan.last_step() } else { None };
                completed.push(CompletedChange { change, copied_by });
            }
            outcomes.push((change, outcome));
        }
        PlannedFiles { outcomes, completed }
    }

    /// Plans one repository's history. A new repository, which has been `built`, arrives as files.
    fn plan_import(
        &mut self,
        import: &Import,
        pack: git::ObjectFiles,
        built: Option<&'a OwnedFd>,
    ) -> Result<()> {
        let common = &import.agreed[0].common;
        if let Some(built) = built
            && let Some(place) = below(common, &self.reviewed.record.workspace)
        {
            return self.add_repository(built.as_fd(), Path::new(""), place);
        }
        self.plan.add_pack(common, pack);
        self.plan.add_git_steps(import.steps.iter().cloned());
        Ok(())
    }

    fn make_directory(&mut self, path: &Path) -> bool {
        let trees = self.trees;
        self.plan.make_directory(path, &|path| sandbox_directory_mode(trees, path).unwrap_or(0o755))
    }

    fn sandbox_source(&self, change: &'a Change) -> Option<DraftSource<'a>> {
        self.trees
            .locate_sandbox_file(change)
            .ok()
            .map(|(layer, path)| DraftSource::Fresh(layer, path.into()))
    }

    /// Makes one decision for all files of each database. Returns the decisions by the databases' paths.
    fn decide_databases(&self, changes: &'a Changes, request: &Request<'_>) -> HashMap<&'a Path, Decision> {
        let mut groups: HashMap<&Path, Vec<&Change>> = HashMap::new();
        for change in &changes.all {
            if let Some(database) = &change.database {
                groups.entry(&database.path).or_default().push(change);
            }
        }
        let mut decisions = HashMap::new();
        for (path, members) in groups {
            let has_changed_since_listed = |change: &&Change| {
                self.plan.existing(&change.path).as_ref().map(Fingerprint::of) != change.host
            };
            let cannot_be_replaced = members.iter().any(|change| {
                change.is_in_use
                    || change.database.as_ref().is_some_and(|database| database.has_host_only_change)
            });
            // A copy of the main file is of use only if no other file has a part of the data.
            let is_copied = members.iter().all(|change| change.path == path || change.own.is_none());
            let first = decide(members[0], request);
            let decision = match first {
                _ if members.iter().any(|change| decide(change, request) != first) => Decision::NotWanted,
                Decision::NotWanted | Decision::Resolve(Prefer::Host) => first,
                Decision::Apply | Decision::Resolve(Prefer::Sandbox)
                    if !cannot_be_replaced && !members.iter().any(has_changed_since_listed) =>
                {
                    first
                }
                _ => Decision::LeaveConflict { is_copied },
            };
            decisions.insert(path, decision);
        }
        decisions
    }

    /// Plans the new place of each file that the sandbox has renamed and the user has edited. Its old place is deleted
    /// only if that goes well, since the edit would otherwise be lost. Returns the outcomes that are settled with this.
    fn plan_edited_renames(
        &mut self,
        changes: &'a Changes,
        request: &Request<'_>,
    ) -> HashMap<&'a Path, Outcome> {
        let mut outcomes = HashMap::new();
        for change in changes.all.iter().filter(|change| change.merged.is_some()) {
            let Some(old) = &change.counterpart else { continue };
            let is_wanted = (request.wanted)(change);
            if change.on_branch && is_wanted {
                outcomes.insert(old.as_path(), Outcome::Declined);
                continue;
            }
            let outcome =
                if is_wanted { self.plan_change(change, Decision::Apply) } else { Outcome::Conflict(None) };
            if outcome != Outcome::Applied {
                outcomes.insert(old.as_path(), Outcome::Conflict(None));
            }
            outcomes.insert(change.path.as_path(), outcome);
        }
        outcomes
    }

    fn plan_change(&mut self, change: &'a Change, decision: Decision) -> Outcome {
        // Once a conflict is resolved, the copy that an earlier apply put beside the file can go.
        if matches!(decision, Decision::Resolve(_))
            && let Some((copy, Some(file))) = self.find_conflict_copy(change)
        {
            self.plan.set_file(&copy, Some(file), None);
        }
        match decision {
            _ if change.on_branch => Outcome::Declined,
            Decision::Resolve(Prefer::Host) => Outcome::Declined,
            Decision::LeaveConflict { is_copied: false } => Outcome::Conflict(None),
            Decision::Apply | Decision::Resolve(Prefer::Sandbox) => {
                if self.plan_apply(change) {
                    Outcome::Applied
                } else {
                    Outcome::Conflict(self.plan_conflict_copy(change))
                }
            }
            Decision::LeaveConflict { is_copied: true } | Decision::NotWanted => {
                Outcome::Conflict(self.plan_conflict_copy(change))
            }
        }
    }

    /// Plans the steps that apply `change`. Returns false if the host does not have what the change expects.
    fn plan_apply(&mut self, change: &'a Change) -> bool {
        let path = &change.path;
        let parent = path.parent().unwrap_or(path);
        match (change.kind, change.is_directory) {
            (Kind::Deleted, true) => self.plan.remove_if_emptied(path),
            (Kind::Deleted, false) => self.plan.set_file(path, change.host, None),
            (Kind::Added, true) => self.make_directory(path),
            (Kind::Modified, true) => match change.own {
                Some(own) => self.plan.set_mode(path, own.permissions()),
                None => false,
            },
            (Kind::Added | Kind::Modified, false) => {
                let merged = change.merged.as_ref().map(|(bytes, mode)| DraftSource::Bytes(bytes, *mode));
                let source = merged.or_else(|| self.sandbox_source(change));
                if source.is_none() || !self.make_directory(parent) {
                    return false;
                }
                self.plan.set_file(path, change.host, source)
            }
        }
    }

    /// Returns the first path beside the change's that is free, or that has a copy of the sandbox's version already. In
    /// the second case it also returns that copy.
    fn find_conflict_copy(&self, change: &Change) -> Option<(PathBuf, Option<Fingerprint>)> {
        let (layer, path) = self.trees.locate_sandbox_file(change).ok()?;
        if change.is_directory || change.own.is_none() {
            return None;
        }
        let digest = content::digest_at(layer, path)?;
        for place in journal::beside(&change.path, &self.reviewed.sandbox.name) {
            match self.plan.existing(&place) {
                None if self.plan.is_free(&place) => return Some((place, None)),
                Some(stat) if content::digest_at(self.plan.project, &place).as_ref() == Some(&digest) => {
                    return Some((place, Some(Fingerprint::of(&stat))));
                }
                _ => {}
            }
        }
        None
    }

    /// Plans a copy of the sandbox's version beside the host's file, unless there is one. Returns the copy's path.
    fn plan_conflict_copy(&mut self, change: &'a Change) -> Option<PathBuf> {
        let (place, known) = self.find_conflict_copy(change)?;
        let has_parent =
            self.plan.existing(place.parent()?).is_some_and(|stat| tree::kind(&stat) == FileType::Directory);
        if known.is_some() {
            return Some(place);
        }
        if has_parent && self.plan.set_file(&place, None, self.sandbox_source(change)) {
            Some(place)
        } else {
            None
        }
    }

    /// Plans a copy at `place` of the git directory that was `built` for the host, from its subdirectory `inner` down.
    fn add_repository(&mut self, built: BorrowedFd<'a>, inner: &Path, place: &Path) -> Result<()> {
        let directory = gabion_policy::paths::join(place, inner);
        if !self.make_directory(&directory) {
            return Err(Error::new(format!(
                "cannot make {}: something else is in the way",
                text::path(&directory)
            ))
            .fix("move that aside, or apply only some paths"));
        }
        for (name, file_type) in
            tree::open_dir(built, inner).and_then(tree::entries).cannot_on("read", inner)?
        {
            let inner = inner.join(&name);
            let path = directory.join(&name);
            if file_type == FileType::Directory {
                self.add_repository(built, &inner, place)?;
                continue;
            }
            let is_planned =
                self.plan.set_file(&path, None, Some(DraftSource::Fresh(built, inner.clone().into())));
            if is_planned && inner == Path::new("config") {
                self.configs.push(path);
            }
        }
        Ok(())
    }
}
