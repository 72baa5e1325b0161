//! Changes the project all at once or not at all.
//!
//! New files are first written to a stage, which is a temporary directory in the project. Each then trades places with
//! the old one, so that both exist at every moment. The files in `journals/ID` say how far things had come:
//!
//! | File | Means | After a kill |
//! | --- | --- | --- |
//! | `plan` | The stages may exist | They are removed |
//! | `steps` | The project may have been changed, and `old/` has what was replaced | Each step is reversed |
//! | `outcome` | All of it is on disk | What is left is tidied up |
//!
//! The directory then moves to `undo/`. An apply's also has `origins`, which says how it changed the sandbox's ledger.

mod deleted;
mod plan;
mod swap;

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use gabion_base::{Context, Error, Result, Time, text, tree};
use gabion_store::{DirectoryIdentity, Repository, Store, StoredPath};
use rustix::fs::{self, FlockOperation};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub(crate) use plan::{DraftSource, Plan};
pub(crate) use swap::{Step, beside};

use crate::git;
use crate::ledger::{self, LedgerEdit};
use swap::Stages;

/// How many applies of one project can be undone.
const MAX_UNDOABLE: usize = 20;
/// The directory in a finished journal that holds a sandbox which the apply left empty.
const SPENT_SANDBOX: &str = "sandbox";
/// The directory in a journal that holds the files that were replaced or deleted.
pub(crate) const BACKUPS: &str = "old";
/// The file in a journal that has the apply's edits of the ledger.
pub(crate) const ORIGINS: &str = "origins";
/// The sandbox's next ledger, which is moved into place at the end.
pub(crate) const LEDGER: &str = "ledger";

/// Receives the number of files that are done, and the total. An error stops the work, unless the project is being
/// changed already.
pub type ProgressCallback<'a> = &'a dyn Fn(u64, u64) -> Result<()>;

/// The content of a journal's `plan` file.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Header {
    pub time: Time,
    pub project: StoredPath,
    #[serde(default)]
    pub project_identity: Option<DirectoryIdentity>,
    pub sandbox: String,
    pub sandbox_id: String,
    /// For an undo, the id of the apply that it takes back.
    pub undoes: Option<String>,
    pub stages: Vec<StoredPath>,
}

/// How an apply changed its sandbox's ledger, for `undo` to change it back.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct LedgerEdits {
    /// State format 2 has these edits in the outcome. Later formats have them in the file `origins`.
    #[serde(default, skip_serializing)]
    pub origins: Vec<LedgerEdit>,
    /// Each repository as the two sides agreed on it before the apply, and after it.
    pub repositories: Vec<[Repository; 2]>,
}

/// The content of a journal's `outcome` file.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct JournalOutcome {
    pub amendment: LedgerEdits,
    /// Where the journal's `ledger` goes.
    pub ledger: Option<StoredPath>,
    /// What each working tree of the changed repositories had checked out afterwards.
    pub heads: Vec<(StoredPath, String)>,
}

/// The lock that must be held to change a project. There is one for the whole state directory.
pub struct JournalLock(#[allow(dead_code)] OwnedFd);

impl JournalLock {
    /// Waits for the lock, and then finishes or rolls back whatever was cut short.
    pub fn take(store: &Store) -> Result<(Self, Vec<Recovery>)> {
        let path = store.path().join("journals");
        let journal_lock =
            Self(gabion_store::lock(&path, FlockOperation::LockExclusive).cannot_on("lock", &path)?);
        Ok((journal_lock, recover_all(store, false)))
    }
}

/// The record of an apply or an undo that has happened, or is happening.
pub struct Journal {
    pub id: String,
    pub path: PathBuf,
    pub(crate) header: Header,
}

impl Journal {
    fn open(store: &Store, parent_name: &str, id: String) -> Result<Self> {
        let path = store.path().join(parent_name).join(&id);
        Ok(Self { header: read(&path.join("plan"))?, id, path })
    }

    pub fn project(&self) -> &Path {
        &self.header.project.0
    }

    pub fn project_identity(&self) -> Option<DirectoryIdentity> {
        self.header.project_identity
    }

    /// Lets `rewrite` change the paths in the journal's files. The file with the project's path comes last, so after a
    /// kill the journal still looks as if it needed this.
    pub fn rewrite_paths(&self, _: &JournalLock, rewrite: impl Fn(&mut serde_json::Value)) -> Result<()> {
        for file in ["steps", "outcome", "plan"] {
            let mut value = self.read(file)?;
            rewrite(&mut value);
            self.write(file, &value)?;
        }
        Ok(())
    }

    pub fn sandbox(&self) -> &str {
        &self.header.sandbox
    }

    pub fn sandbox_id(&self) -> &str {
        &self.header.sandbox_id
    }

    pub fn time(&self) -> Time {
        self.header.time
    }

    pub fn is_apply(&self) -> bool {
        self.header.undoes.is_none()
    }

    /// Returns where a sandbox that this apply left empty is kept, for `undo` to bring back.
    pub fn spent_sandbox(&self) -> PathBuf {
        self.path.join(SPENT_SANDBOX)
    }

    /// Whether this is an undo that took out files which no sandbox has.
    pub fn has_only_copy(&self) -> bool {
        self.path.join("only-copy").exists()
    }

    pub(crate) fn mark_only_copy(&self) -> Result<()> {
        self.write("only-copy", &true)
    }

    pub(crate) fn read<T: DeserializeOwned>(&self, file: &str) -> Result<T> {
        read(&self.path.join(file))
    }

    /// Reads what an apply has done, with all of its edits of the ledger.
    pub(crate) fn outcome(&self) -> Result<JournalOutcome> {
        let mut outcome: JournalOutcome = self.read("outcome")?;
        let path = self.path.join(ORIGINS);
        if path.exists() {
            let lines = File::open(&path).and_then(|file| ledger::read_edits(BufReader::new(file)).collect());
            outcome.amendment.origins = lines.cannot_on("read", &path)?;
        }
        Ok(outcome)
    }

    /// Makes a file of the journal, which `fill` writes.
    pub(crate) fn create<T>(
        &self,
        file: &str,
        fill: impl FnOnce(&mut BufWriter<File>) -> io::Result<T>,
    ) -> Result<T> {
        let path = self.path.join(file);
        let create = || -> io::Result<T> {
            let mut out = BufWriter::new(File::create(&path)?);
            let result = fill(&mut out)?;
            out.flush()?;
            Ok(result)
        };
        create().cannot_on("write", &path)
    }

    /// Writes a file of the journal as JSON. The file is whole and on the disk before it gets its name.
    fn write(&self, file: &str, value: &impl Serialize) -> Result<()> {
        self.create("draft", |out| {
            serde_json::to_writer(&mut *out, value)?;
            out.flush()?;
            out.get_ref().sync_all()
        })?;
        let path = self.path.join(file);
        std::fs::rename(self.path.join("draft"), &path)
            .and_then(|()| File::open(&self.path)?.sync_all())
            .cannot_on("write", &path)
    }

    pub(crate) fn writer<'a>(&'a self, store: &'a Store, reason: &'a str) -> git::RepositoryWriter<'a> {
        git::RepositoryWriter { store, project: self.project(), tag: &self.id, reason }
    }

    /// Carries out `plan`. When the project has been changed, `conclude` is given the steps, writes the sandbox's new
    /// ledger into the journal, and returns the outcome. On any failure the project is put back.
    pub(crate) fn commit(
        store: &Store,
        _: &JournalLock,
        header: Header,
        plan: Plan<'_>,
        progress: ProgressCallback<'_>,
        conclude: impl FnOnce(&Self, &[Step]) -> Result<JournalOutcome>,
    ) -> Result<Self> {
        let id = gabion_store::unique_id();
        let path = store.path().join("journals").join(&id);
        let stages = plan.stage_paths(&id);
        let journal = Self { id, path, header: Header { stages, ..header } };
        match journal.execute(store, plan, progress, conclude) {
            Ok(()) => journal.finish(store),
            Err(error) => Err(match journal.roll_back(store) {
                Ok(notes) if notes.is_empty() => {
                    Error { message: error.message + "; nothing was changed", ..error }
                }
                Ok(notes) => Error { message: format!("{}; {}", error.message, notes.join("; ")), ..error },
                Err(second) => Error::new(format!("{error}; then: {second}"))
                    .fix("mend that, and the next command rolls back"),
            }),
        }
    }

    fn execute(
        &self,
        store: &Store,
        plan: Plan<'_>,
        progress: ProgressCallback<'_>,
        conclude: impl FnOnce(&Self, &[Step]) -> Result<JournalOutcome>,
    ) -> Result<()> {
        let directory = std::fs::create_dir(&self.path).and_then(|()| Ok(tree::open_root(&self.path)?));
        let directory = directory.cannot_on("make", &self.path)?;
        self.write("plan", &self.header)?;
        let stages = Stages::make_or_open(plan.project, &self.header.stages)?;
        let (steps, packs) =
            stages.with_background_flush(plan.step_count(), || plan.write_drafts(&stages, progress))?;
        let reason = format!("gabion {}: {}", if self.is_apply() { "apply" } else { "undo" }, self.sandbox());
        let writer = self.writer(store, &reason);
        stages.sync()?;
        // Writing the files is most of the work, and the rest gets the last quarter of the progress.
        let total = steps.len() as u64;
        progress(total * 3 / 4, total)?;
        self.write("steps", &steps)?;
        for step in &steps {
            stages.back_up(step, directory.as_fd())?;
        }
        for (common, files) in &packs {
            writer.add_pack(common, files)?;
        }
        for (number, step) in steps.iter().enumerate() {
            match step {
                Step::Git(step) => {
                    writer.perform(step)?;
                    writer.remove_leftovers(step);
                }
                _ => stages.perform(number, step)?,
            }
            if number % plan::STEPS_PER_REPORT == 0 {
                // From here on, finishing is quicker than going back.
                let _ = progress((total * 3 + number as u64) / 4, total);
            }
        }
        let outcome = conclude(self, &steps)?;
        stages.sync()?;
        fs::syncfs(&directory).cannot_on("sync", &self.path)?;
        let written = self.write("outcome", &outcome);
        if written.is_err() {
            // If only its sync failed, the file must not be taken for written.
            let _ = std::fs::remove_file(self.path.join("outcome"));
        }
        written
    }

    /// Puts the new ledger in place, tidies up, and moves the journal to `undo/`. It can be repeated after a kill.
    fn finish(self, store: &Store) -> Result<Self> {
        let outcome: JournalOutcome = self.read("outcome")?;
        if let Some(target) = &outcome.ledger {
            match fs::rename(self.path.join(LEDGER), &target.0) {
                Ok(()) | Err(rustix::io::Errno::NOENT) => {}
                failed => failed.cannot_on("write", &target.0)?,
            }
        }
        Stages::remove(self.project(), &self.header.stages)?;
        if let Some(id) = &self.header.undoes {
            self.remove_undone_apply(store, id)?;
        }
        let path = store.path().join("undo").join(&self.id);
        std::fs::rename(&self.path, &path).cannot_on("move", &self.path)?;
        self.forget_old_applies(store);
        Ok(Self { path, ..self })
    }

    /// Removes the journal of the apply that this undo has taken back, and restores the sandbox that was kept in it.
    fn remove_undone_apply(&self, store: &Store, id: &str) -> Result<()> {
        let undone = store.path().join("undo").join(id);
        if !undone.exists() {
            return Ok(());
        }
        if undone.join(SPENT_SANDBOX).exists() {
            store.restore_sandbox(&undone.join(SPENT_SANDBOX), self.sandbox())?;
        }
        store.discard(&undone).cannot_on("remove", &undone)?.delete()?;
        Ok(())
    }

    /// Removes the project's applies beyond [`MAX_UNDOABLE`], except those with the last copy of a deleted file.
    fn forget_old_applies(&self, store: &Store) {
        let older = finished_journals(store)
            .readable
            .into_iter()
            .filter(|other| other.project() == self.project() && other.is_apply())
            .skip(MAX_UNDOABLE);
        for journal in older {
            if !journal.has_last_copy_of_deleted_file(store) {
                journal.forget(store);
            }
        }
    }

    /// Reverses the steps and removes the journal. Returns what the user should know of files that they have edited
    /// since.
    fn roll_back(&self, store: &Store) -> Result<Vec<String>> {
        let mut notes = Vec::new();
        if self.path.join("steps").exists() {
            let steps: Vec<Step> = self.read("steps")?;
            let project = tree::open_root(self.project()).cannot_on("open the project", self.project())?;
            let stages = Stages::make_or_open(project.as_fd(), &self.header.stages)?;
            let directory = tree::open_root(&self.path);
            let writer = self.writer(store, "gabion: rolled back");
            for (number, step) in steps.iter().enumerate().rev() {
                match step {
                    Step::Git(step) => {
                        writer.remove_leftovers(step);
                        // A ref that the user has moved since stays where it is.
                        if step.moved_ref().is_none() {
                            writer.perform(&step.reversed())?;
                        }
                    }
                    _ => {
                        if let Ok(directory) = &directory {
                            stages.restore_lost_backup(number, step, directory.as_fd())?;
                        }
                        notes.extend(stages.reverse(number, step)?);
                    }
                }
            }
            stages.sync()?;
            std::fs::remove_file(self.path.join("steps")).cannot_on("remove", &self.path)?;
        }
        Stages::remove(self.project(), &self.header.stages)?;
        remove(&self.path)?;
        Ok(notes)
    }

    /// Deletes the journal, after which the apply cannot be undone.
    pub fn forget(self, store: &Store) {
        if let Ok(discarded) = store.discard(&self.path) {
            let _ = discarded.delete();
        }
    }
}

fn read<T: DeserializeOwned>(path: &Path) -> Result<T> {
    std::fs::read(path).and_then(|bytes| Ok(serde_json::from_slice(&bytes)?)).cannot_on("read", path)
}

fn remove(path: &Path) -> Result<()> {
    let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else { return Ok(()) };
    tree::open_root(parent).and_then(|parent| tree::remove(parent, name)).cannot_on("remove", path)
}

/// The finished applies and undos of all projects, latest first.
#[derive(Default)]
pub struct FinishedJournals {
    pub readable: Vec<Journal>,
    /// The ids of the journals that cannot be read, each with the reason.
    pub damaged: Vec<(String, Error)>,
}

/// Reads the header of each journal in `undo/`.
pub fn finished_journals(store: &Store) -> FinishedJournals {
    let path = store.path().join("undo");
    let mut journals = FinishedJournals::default();
    let mut ids = gabion_store::names_in(&path);
    ids.sort_unstable_by(|left, right| right.cmp(left));
    for id in ids {
        match Journal::open(store, "undo", id.clone()) {
            Ok(journal) => journals.readable.push(journal),
            Err(error) if path.join(&id).exists() => journals.damaged.push((id, error)),
            // Another process has just removed it.
            Err(_) => {}
        }
    }
    journals
}

/// What became of an apply or an undo that was cut short: lines for the user.
pub type Recovery = Result<Vec<String>>;

/// Finishes or rolls back whatever was cut short, and calls `prepare` first if there is any such thing. When there is
/// nothing to do, this costs one look at a directory.
pub fn recover(store: &Store, prepare: impl FnOnce()) -> Vec<Recovery> {
    let path = store.path().join("journals");
    if gabion_store::names_in(&path).is_empty() {
        return Vec::new();
    }
    // If another process has the lock, the journal is that process's work in progress.
    let Ok(_lock) = gabion_store::lock(&path, FlockOperation::NonBlockingLockExclusive) else {
        return Vec::new();
    };
    prepare();
    recover_all(store, true)
}

fn recover_all(store: &Store, reports_damaged: bool) -> Vec<Recovery> {
    let mut recoveries = Vec::new();
    for id in gabion_store::names_in(&store.path().join("journals")) {
        recoveries.push(recover_one(store, id, reports_damaged));
    }
    recoveries
}

fn recover_one(store: &Store, id: String, reports_damaged: bool) -> Recovery {
    let path = store.path().join("journals").join(&id);
    if !path.join("plan").exists() {
        remove(&path)?;
        return Ok(Vec::new());
    }
    // Nothing says which project a damaged journal belongs to, so it cannot hold up any.
    let journal = match Journal::open(store, "journals", id) {
        Ok(journal) => journal,
        Err(_) if !reports_damaged => return Ok(Vec::new()),
        Err(error) => {
            return Ok(vec![
                format!("an apply or undo was cut short, and its journal is damaged: {}", error.message),
                format!(
                    "check its project against the old files in {}, and then delete that",
                    text::path(&path)
                ),
            ]);
        }
    };
    let what = if journal.is_apply() { "an apply" } else { "an undo" };
    let summary =
        format!("{what} of {} in {} was cut short", journal.sandbox(), text::path(journal.project()));
    let advise =
        |error: Error| error.at(&summary).fix(format!("mend that; its journal is {}", text::path(&path)));
    if path.join("outcome").exists() {
        journal.finish(store).map_err(advise)?;
        return Ok(vec![format!("{summary}, and is now finished")]);
    }
    let notes = journal.roll_back(store).map_err(advise)?;
    Ok(std::iter::once(format!("{summary}, and is now rolled back")).chain(notes).collect())
}
