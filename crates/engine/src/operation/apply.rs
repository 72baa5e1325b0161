//! Brings a sandbox's changes into the project.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use gabion_base::text::{self, count};
use gabion_base::{Error, Result, raw};
use gabion_review::{
    Change, Changes, Fingerprint, HistoryPlan, Hold, IgnoredFiles, Prefer, Request, Selection,
};
use gabion_store::{Store, StoredPath};
use serde::{Deserialize, Serialize};

use super::interruption::InterruptGuard;
use super::preparation::open_expected;
use super::shown::ShownChanges;
use super::{Activity, Frontend, Outcome, paths_in_project, review, take_turn};
use crate::report::ApplyReport;
use gabion_sandbox::sandboxes::{State, StoredSandbox};

#[derive(Default, Serialize, Deserialize)]
pub struct ApplyRequest {
    /// The name of the sandbox.
    pub name: String,
    /// The id of the sandbox that the caller has looked at. Another that has got its name since is refused.
    pub id: Option<String>,
    /// The files and directories to apply, as the user typed them. With none, all that is not held back is applied.
    #[serde(with = "raw::list")]
    pub paths: Vec<PathBuf>,
    pub ignored: IgnoredFiles,
    pub dry_run: bool,
    /// The side whose version settles each conflict.
    pub prefer: Option<Prefer>,
    pub resolution: Resolution,
    /// What the user said when they were asked about the changes one by one.
    pub answers: Option<Answers>,
    /// The digest of a [`super::Review`]. Nothing is applied if the changes are no longer those that it showed.
    pub reviewed_digest: Option<String>,
    /// The user is asked before anything is taken that has changed or appeared since a diff on a terminal.
    pub asks_about_unseen: bool,
    pub output: ApplyOutput,
}

/// What an apply writes to the front end's output.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub enum ApplyOutput {
    /// A line for each file and ref.
    #[default]
    List,
    Json,
    /// The output belongs to a sandbox's command.
    Nothing,
}

/// How conflicts between two versions of a text are settled.
#[derive(Default, Serialize, Deserialize)]
pub enum Resolution {
    /// Each conflict stays one.
    #[default]
    None,
    /// The file gets both versions, between git's markers.
    Markers,
    /// The user has merged these files in a merge tool.
    Merged(HashMap<StoredPath, MergedFile>),
}

/// What the user has made of a file, and from which versions.
#[derive(Serialize, Deserialize)]
pub struct MergedFile {
    pub host_version: Option<Fingerprint>,
    pub sandbox_version: Option<Fingerprint>,
    pub text: Vec<u8>,
}

/// What the user said yes to.
#[derive(Default, Serialize, Deserialize)]
pub struct Answers {
    /// The keys are each change's path and the name of its kind.
    files: HashMap<(StoredPath, String), Answer>,
    /// The `.git` of each repository that was accepted, and the held-back files and refs that were.
    #[serde(with = "raw::list")]
    pub named: Vec<PathBuf>,
    /// The history of every repository that is not ignored is accepted.
    pub takes_all_history: bool,
    /// The user was asked about every file, so no other is applied.
    pub is_exhaustive: bool,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Answer {
    /// The version that the user saw. The answer does not hold for a later one.
    version: Option<Fingerprint>,
    prefer: Option<Prefer>,
}

impl Answers {
    /// Records that the user wants `change`. `prefer` settles it if it is a conflict.
    pub fn accept(&mut self, change: &Change, prefer: Option<Prefer>) {
        self.files.insert(Self::key(change), Answer { version: change.own, prefer });
        if change.hold.is_some() {
            self.named.push(change.path.clone());
        }
    }

    fn key(change: &Change) -> (StoredPath, String) {
        (StoredPath(change.path.clone()), change.kind.name().to_owned())
    }

    fn answer_to(&self, change: &Change) -> Option<&Answer> {
        self.files.get(&Self::key(change)).filter(|answer| answer.version == change.own)
    }

    fn takes_history(&self, dot_git: &Path, is_ignored: bool) -> bool {
        self.named.iter().any(|path| path == dot_git) || (self.takes_all_history && !is_ignored)
    }
}

impl Resolution {
    /// The text that settles the conflict of `change`, if there is one.
    fn text_for(&self, changes: &Changes, change: &Change, sandbox: &str) -> Option<Vec<u8>> {
        match self {
            Self::None => None,
            Self::Markers => {
                let texts = changes.conflict_texts(change)?;
                Some(texts.in_style_of_host(texts.with_markers(sandbox)))
            }
            Self::Merged(files) => {
                let merged = files.get(change.path.as_path())?;
                // Either side may have changed the file again while the tool was open.
                if merged.host_version != change.host || merged.sandbox_version != change.own {
                    return None;
                }
                Some(merged.text.clone())
            }
        }
    }
}

impl ApplyRequest {
    fn takes(&self, selection: &Selection<'_>, change: &Change) -> bool {
        // An answer releases a held-back file as its name does, but nothing releases these.
        if matches!(change.hold, Some(Hold::Always(_))) {
            return false;
        }
        match &self.answers {
            Some(answers) if answers.answer_to(change).is_some() => true,
            Some(answers) if answers.is_exhaustive => false,
            _ => selection.takes(change),
        }
    }

    fn preferred_side(&self, change: &Change) -> Option<Prefer> {
        let answer = self.answers.as_ref().and_then(|answers| answers.answer_to(change));
        if let Some(side) = answer.and_then(|answer| answer.prefer) {
            return Some(side);
        }
        // A merged text stands for the sandbox's version.
        if change.merged.is_some() && !change.is_in_use {
            return Some(Prefer::Sandbox);
        }
        self.prefer
    }

    /// Lists the sandbox's changes as they are to be applied, and plans its history.
    fn plan(&self, stored: &StoredSandbox, selection: &Selection<'_>) -> Result<(Changes, HistoryPlan)> {
        let mut changes = stored.changes()?;
        let history = match &self.answers {
            Some(answers) => {
                let is_wanted = |dot_git: &Path, is_ignored| answers.takes_history(dot_git, is_ignored);
                HistoryPlan::new(stored.subject(), &mut changes, &answers.named, is_wanted)
            }
            None => {
                let history = selection.plan_history(stored.subject(), &mut changes);
                selection.check_paths(&self.name, &changes, &history)?;
                history
            }
        };
        changes.find_renames();
        Ok((changes, history))
    }

    /// Returns the paths of what would be taken, and is not as the user's diff showed it.
    fn find_unseen(
        &self,
        stored: &StoredSandbox,
        selection: &Selection<'_>,
        changes: &Changes,
        history: &HistoryPlan,
    ) -> BTreeSet<PathBuf> {
        let Some(shown) = ShownChanges::load(stored) else { return BTreeSet::new() };
        let mut files = changes.listed();
        files.retain(|change| self.takes(selection, change));
        shown.find_unseen(stored, changes, files, history)
    }
}

/// What came of one try at an apply.
enum Attempt {
    Done(Outcome),
    /// Nothing was applied, because the user has yet to agree to these paths.
    Unseen(BTreeSet<PathBuf>),
}

pub(super) fn apply(store: &Store, request: &ApplyRequest, frontend: &dyn Frontend) -> Result<Outcome> {
    // No lock is held while the user is asked, so the sandbox may change more paths meanwhile.
    let mut accepted = BTreeSet::new();
    loop {
        match try_to_apply(store, request, &accepted, frontend)? {
            Attempt::Done(outcome) => return Ok(outcome),
            Attempt::Unseen(paths) => {
                ask_about_unseen(&request.name, &paths, frontend)?;
                accepted.extend(paths);
            }
        }
    }
}

/// Fails unless the user agrees to apply these paths unseen.
fn ask_about_unseen(name: &str, paths: &BTreeSet<PathBuf>, frontend: &dyn Frontend) -> Result<()> {
    const MAX_LISTED: usize = 20;
    let mut lines =
        vec![format!("{name}: since your diff, {} changed or appeared:", count(paths.len(), "path"))];
    lines.extend(paths.iter().take(MAX_LISTED).map(|path| format!("  {}", text::path(path))));
    if paths.len() > MAX_LISTED {
        lines.push(format!("  and {} more", paths.len() - MAX_LISTED));
    }
    frontend.notice(lines);
    if frontend.confirm("apply anyway?") == Some(true) {
        return Ok(());
    }
    Err(Error::new("nothing was applied").fix(format!("look again: gabion diff {name}")))
}

/// `accepted` has the paths that the user has agreed to apply unseen.
fn try_to_apply(
    store: &Store,
    request: &ApplyRequest,
    accepted: &BTreeSet<PathBuf>,
    frontend: &dyn Frontend,
) -> Result<Attempt> {
    let name = &request.name;
    let mut stored = open_expected(store, name, request.id.as_deref())?;
    stored.refuse_child("apply")?;
    let project = stored.record.workspace.clone();
    let paths = paths_in_project(&request.paths, &stored)?;
    let selection = Selection { paths: &paths, ignored: request.ignored };

    // The sandbox is paused before its changes are read, so that what is checked is what is applied.
    let turn = take_turn(store, frontend)?;
    if !request.dry_run {
        stored.hold_still()?;
    }
    let guard = InterruptGuard::new(Activity::Applying, frontend);
    if let Some(digest) = &request.reviewed_digest {
        review::check_digest(&stored, digest)?;
    }
    if stored.may_be_incomplete() {
        frontend.notice(vec![format!(
            "the machine has restarted since {name} ran; after a crash, its last writes may be incomplete"
        )]);
    }
    let (mut changes, mut history) = request.plan(&stored, &selection)?;
    if request.asks_about_unseen {
        let unseen = &request.find_unseen(&stored, &selection, &changes, &history) - accepted;
        if !unseen.is_empty() {
            return Ok(Attempt::Unseen(unseen));
        }
    }
    changes.resolve_conflicts(|changes, change| request.resolution.text_for(changes, change, name));

    let choices = Request {
        wanted: &|change| request.takes(&selection, change),
        prefer: &|change| request.preferred_side(change),
        dry_run: request.dry_run,
        watch: &|done, total| guard.report_progress(done, total),
    };
    let applied = gabion_review::apply(stored.subject(), &turn, &changes, &mut history, &choices);
    guard.end_progress();
    let applied = match applied {
        Ok(applied) => applied,
        Err(error) if guard.is_interrupted() => {
            // The signal ends this process when the guard is dropped, so the error cannot be left to the caller.
            stored.log("apply-interrupted", Some(error.message.clone()));
            frontend.warn(&error.at(name));
            return Ok(Attempt::Done(Outcome::Applied { is_complete: false }));
        }
        Err(error) => return Err(error),
    };

    let remaining = if request.dry_run {
        None
    } else if applied.is_everything {
        Some(Changes::default())
    } else {
        Some(stored.changes()?)
    };
    if let Some(remaining) = &remaining
        && let Err(error) = ShownChanges::forget_applied(&stored, remaining)
    {
        frontend.warn(&error);
    }
    let mut report = ApplyReport::new(name, &project, &changes, &applied, &history, remaining.as_ref());
    report.is_removed = is_spent(&stored, remaining.as_ref(), frontend);
    report.has_markers = matches!(request.resolution, Resolution::Markers);
    if applied.entry.is_some() {
        let note = if guard.is_interrupted() { ", finished after an interrupt" } else { "" };
        stored.log("applied", Some(count(report.applied_count(), "change") + note));
    }
    // The locks go before the report is written, since a slow reader of it must keep nobody waiting.
    if report.is_removed {
        stored.retire(applied.entry.as_ref())?;
    } else {
        drop(stored);
    }
    drop(turn);
    if guard.is_interrupted() && !request.dry_run {
        frontend.notice(vec!["interrupted too late to roll back, so the apply was finished".to_owned()]);
        conclude(&report, &history, frontend);
    }
    drop(guard);

    match request.output {
        ApplyOutput::List => frontend.output(false, &mut |out| report.write_list(out))?,
        ApplyOutput::Json => {
            frontend.output(false, &mut |mut out| text::write_json(&mut out, &report.json()))?
        }
        ApplyOutput::Nothing => {}
    }
    conclude(&report, &history, frontend);
    Ok(Attempt::Done(Outcome::Applied { is_complete: report.is_complete(&paths) }))
}

/// Whether the sandbox ran one command and has nothing left, so that it can be removed.
fn is_spent(stored: &StoredSandbox, remaining: Option<&Changes>, frontend: &dyn Frontend) -> bool {
    if stored.record.lasting || stored.state() != State::Stopped {
        return false;
    }
    if !remaining.is_some_and(|changes| changes.count_changes().is_empty()) {
        return false;
    }
    if let Some(reason) = stored.child_with_work() {
        frontend.warn(&reason);
        return false;
    }
    true
}

fn conclude(report: &ApplyReport<'_>, history: &HistoryPlan, frontend: &dyn Frontend) {
    frontend.notice(report.conclusion());
    for failure in &history.failures {
        frontend.warn(failure);
    }
}
