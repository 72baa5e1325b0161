//! The page's calls for a sandbox's changes, for `apply` and for `undo`.

use std::path::PathBuf;

use gabion_base::{Error, Result};
use gabion_engine::operation::{
    ApplyOutput, ApplyRequest, Operation, Outcome, Review, UndoJson, UndoRequest,
};
use gabion_review::{IgnoredFiles, Prefer};
use gabion_store::{LogFile, Store};
use serde::{Deserialize, Serialize};

use crate::state::State;
use crate::{operations, sandboxes};

#[derive(Serialize)]
pub struct ChangesReply {
    /// It is `None` if the sandbox has been removed.
    review: Option<Review>,
    can_undo: bool,
}

#[derive(Deserialize)]
pub struct ApplyCall {
    /// The digest of the changes that the page shows. `apply` refuses any others.
    digest: String,
    /// With no paths, all that is not held back is applied.
    #[serde(default)]
    paths: Vec<PathBuf>,
    prefer: Option<Prefer>,
}

#[derive(Serialize)]
pub struct ApplyReply {
    is_complete: bool,
    notes: Vec<String>,
}

#[derive(Deserialize)]
pub struct UndoCall {
    /// The id of the apply that a dry run has described. Without it, this call is that dry run.
    apply: Option<String>,
}

#[derive(Serialize)]
pub struct UndoReply {
    apply: String,
    plan: UndoJson,
    notes: Vec<String>,
}

/// Lists the sandbox's changes, and says whether its latest apply can be undone.
pub fn changes(state: &State, log: &LogFile) -> Result<ChangesReply> {
    let mut review = None;
    if let Ok(name) = sandboxes::current_name(&state.store, log) {
        let (Outcome::Review(found), _) = operations::run(&state.workers, Operation::Review { name })? else {
            return Err(Outcome::unexpected());
        };
        review = Some(found);
    }
    Ok(ChangesReply { review, can_undo: last_apply(&state.store, log).is_some() })
}

pub fn apply(state: &State, name: String, call: ApplyCall) -> Result<ApplyReply> {
    let request = ApplyRequest {
        name,
        paths: call.paths,
        // The page shows nothing that is ignored, so not even its path asks for it.
        ignored: IgnoredFiles::Never,
        prefer: call.prefer,
        reviewed_digest: Some(call.digest),
        output: ApplyOutput::Nothing,
        ..ApplyRequest::default()
    };
    match operations::run(&state.workers, Operation::Apply(request))? {
        (Outcome::Applied { is_complete }, notes) => Ok(ApplyReply { is_complete, notes }),
        _ => Err(Outcome::unexpected()),
    }
}

pub fn undo(state: &State, log: &LogFile, call: UndoCall) -> Result<UndoReply> {
    let Some(last) = last_apply(&state.store, log) else {
        return Err(Error::new(format!("there is no apply of {} to undo", log.name))
            .fix("an apply can be undone for 7 days"));
    };
    let dry_run = call.apply.is_none();
    let apply = call.apply.unwrap_or(last);
    let request = UndoRequest {
        name: Some(log.name.clone()),
        dry_run,
        reviewed_apply: Some(apply.clone()),
        ..UndoRequest::default()
    };
    match operations::run(&state.workers, Operation::Undo(request))? {
        (Outcome::Undone(plan), notes) => Ok(UndoReply { apply, plan, notes }),
        _ => Err(Outcome::unexpected()),
    }
}

/// The id of the latest apply, if `gabion undo NAME` would mean this sandbox, and not another that has had its name.
fn last_apply(store: &Store, log: &LogFile) -> Option<String> {
    let applies = gabion_review::finished_journals(store).readable;
    let latest = applies.iter().find(|apply| apply.is_apply() && apply.sandbox() == log.name);
    latest.filter(|apply| apply.sandbox_id() == log.id).map(|apply| apply.id.clone())
}
