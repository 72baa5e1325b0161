//! Turns a sandbox's layers into a list of changes, applies those to the host, and undoes them.
//!
//! | Step | Modules |
//! | --- | --- |
//! | Find what each file was before either side changed it | `merge_base`, `ledger` |
//! | List the changes | `compare`, `merge`, `renames`, `databases`, `ignored`, `patch` |
//! | Change the project, all at once or not at all | `apply`, `undo`, `journal` |
//! | Bring commits and refs to the host | `git` |
//! | Bring the host's edits into a running sandbox | `sync` |
//! | Prepare a sandbox for a newer baseline | `cleanup`, `carry`, `missing_whiteouts` |
//! | Give a child's changes to its parent | `child` |
//!
//! In this crate "own" means "the sandbox's", and "base" means the base of a merge. In a merge, "ours" is the sandbox's
//! version and "theirs" is the host's.

mod across_renames;
mod apply;
mod carry;
mod change;
mod child;
mod cleanup;
mod compare;
mod content;
mod databases;
mod format2;
mod git;
mod ignored;
mod journal;
pub mod layers;
mod ledger;
mod ledger_edits;
mod live;
mod merge;
mod merge_base;
mod missing_whiteouts;
mod patch;
mod redacted;
mod renames;
mod selection;
mod sync;
mod undo;
mod undo_databases;
mod unfinished_renames;

use gabion_store::{Record, Sandbox, Store};

pub use apply::{Applied, Outcome, Prefer, Request, apply};
pub use carry::{carry_ledger_over, renew_ledger};
pub use change::{Change, ChangeCounts, Changes, Hold, Kind};
pub use child::{ChildChange, ChildImport, FileVersion};
pub use cleanup::{CleanupPlan, LowerLayers, plan_cleanup};
pub use content::Fingerprint;
pub use databases::Database;
pub use git::{Action, Commit, Content, History, HistoryPlan, RefChange, has_git_work, run_merge_tool};
pub use journal::{
    FinishedJournals, Journal, JournalLock, ProgressCallback, Recovery, finished_journals, recover,
};
pub use ledger::Ledger;
pub use live::live_changes;
pub use merge::ConflictTexts;
pub use missing_whiteouts::{add_missing_whiteouts, forget_obsolete};
pub use patch::{FilePatch, Line, PatchFormat};
pub use selection::{IgnoredFiles, Selection, names_history};
pub use sync::{HostGit, SyncOutcome, SyncReport, SyncTarget, Syncer, Trigger};
pub use undo::{Edited, UndoReport, UndoneRef, undo};
pub use unfinished_renames::roll_back_renames;

/// The sandbox under review, with its record and the state directory that holds it.
#[derive(Clone, Copy)]
pub struct ReviewedSandbox<'a> {
    pub store: &'a Store,
    pub sandbox: &'a Sandbox,
    pub record: &'a Record,
}

/// Lists the changes that are still to be applied: to the host, or by a child to its parent.
pub fn changes(reviewed: ReviewedSandbox<'_>) -> gabion_base::Result<Changes> {
    if reviewed.record.ancestors().is_empty() { compare::changes(reviewed) } else { child::changes(reviewed) }
}
