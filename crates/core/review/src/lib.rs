//! Turns a sandbox's layers into a list of changes, applies those to the host, and undoes them.
//!
//! The modules lie in layers, and none imports from a layer above its own. Start reading at `compare` and `apply`.
//!
//! | Layer | Modules |
//! | --- | --- |
//! | Give a child's changes to its parent | `child` |
//! | Change the project, all at once or not at all | `apply`, `undo`, `undo_databases`, `selection`, `ledger_edits`, `journal` |
//! | Prepare a sandbox for its next start | `cleanup`, `carry`, `missing_whiteouts`, `unfinished_renames` |
//! | Bring the host's edits into a running sandbox | `sync` |
//! | Walk the files to list the changes | `compare`, `live` |
//! | Refine that list | `across_renames`, `redacted`, `merge`, `renames`, `databases`, `ignored` |
//! | Hold that list, and show it | `change_list`, `change_patches` |
//! | Bring commits and refs to the host | `git` |
//! | Describe one change, and read both of its sides | `change`, `trees` |
//! | Find what each file was before either side changed it | `new_secrets`, `ancestor_finder`, `merge_base`, `ledger`, `format2` |
//! | Read a sandbox's layers | `reviewed`, `sandbox_view`, `layers`, `layered_file` |
//! | Compare, merge and print single files | `content`, `ancestor`, `text_merge`, `patch`, `database_files` |
//!
//! In this crate "own" means "the sandbox's", and "base" means the base of a merge. In a merge, "ours" is the sandbox's
//! version and "theirs" is the host's.

mod across_renames;
mod ancestor;
mod ancestor_finder;
mod apply;
mod carry;
mod change;
mod change_list;
mod change_patches;
mod child;
mod cleanup;
mod compare;
mod content;
mod database_files;
mod databases;
mod format2;
mod git;
mod ignored;
mod journal;
mod layered_file;
pub mod layers;
mod ledger;
mod ledger_edits;
mod live;
mod merge;
mod merge_base;
mod missing_whiteouts;
mod new_secrets;
mod patch;
mod redacted;
mod renames;
mod reviewed;
mod sandbox_view;
mod selection;
mod sync;
mod text_merge;
mod trees;
mod undo;
mod undo_databases;
mod unfinished_renames;

pub use apply::{Applied, Outcome, Prefer, Request, apply};
pub use carry::{carry_ledger_over, renew_ledger};
pub use change::{Change, Hold, Kind};
pub use change_list::{ChangeCounts, Changes};
pub use child::{ChildChange, ChildImport, FileVersion};
pub use cleanup::{CleanupPlan, LowerLayers, plan_cleanup};
pub use content::Fingerprint;
pub use database_files::Database;
pub use git::{Action, Commit, Content, History, HistoryPlan, RefChange, has_git_work, run_merge_tool};
pub use journal::{
    FinishedJournals, Journal, JournalLock, ProgressCallback, Recovery, finished_journals, recover,
};
pub use ledger::Ledger;
pub use live::live_changes;
pub use missing_whiteouts::{add_missing_whiteouts, forget_obsolete};
pub use patch::{FilePatch, Line, PatchFormat};
pub use reviewed::ReviewedSandbox;
pub use selection::{IgnoredFiles, Selection, names_history};
pub use sync::{HostGit, SyncOutcome, SyncReport, SyncTarget, Syncer, Trigger};
pub use text_merge::ConflictTexts;
pub use undo::{Edited, UndoReport, UndoneRef, undo};
pub use unfinished_renames::roll_back_renames;

/// Lists the changes that are still to be applied: to the host, or by a child to its parent.
pub fn changes(reviewed: ReviewedSandbox<'_>) -> gabion_base::Result<Changes> {
    if reviewed.record.ancestors().is_empty() { compare::changes(reviewed) } else { child::changes(reviewed) }
}
