//! The changes, `apply` and `undo`.

use gabion_base::{Error, Result};
use gabion_store::{LogFile, Store};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{program, sandboxes};

#[derive(Deserialize)]
pub struct Apply {
    /// Of the changes that the page shows. `apply` refuses any others.
    digest: String,
    /// None for all that is not held back.
    #[serde(default)]
    paths: Vec<String>,
    prefer: Option<Side>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Side {
    Host,
    Sandbox,
}

#[derive(Deserialize)]
pub struct Undo {
    /// The one that a dry run has described. Without it, this is that dry run.
    apply: Option<String>,
}

pub fn changes(store: &Store, log: &LogFile) -> Result<Value> {
    let name = sandboxes::current_name(store, log).ok();
    let review = name.map(|name| program::report(&["diff", "--for-console", name])).transpose()?;
    Ok(json!({ "review": review, "can_undo": last_apply(store, log).is_some() }))
}

pub fn apply(name: &str, request: &Apply) -> Result<Value> {
    let reviewed = format!("--reviewed={}", request.digest);
    let mut arguments = vec!["apply", "--json", &reviewed, name];
    arguments.extend(request.prefer.map(|side| match side {
        Side::Host => "--prefer=host",
        Side::Sandbox => "--prefer=sandbox",
    }));
    arguments.push("--");
    arguments.extend(request.paths.iter().map(String::as_str));
    let outcome = program::run(&arguments)?;
    // After a conflict it fails, and yet has applied the rest.
    match outcome.report {
        Some(_) => Ok(json!({ "is_complete": outcome.is_success, "notes": outcome.notes })),
        None => Err(outcome.error()),
    }
}

pub fn undo(store: &Store, log: &LogFile, request: &Undo) -> Result<Value> {
    let Some(last) = last_apply(store, log) else {
        return Err(Error::new(format!("there is no apply of {} to undo", log.name))
            .fix("an apply can be undone for 7 days"));
    };
    let reviewed = format!("--reviewed={}", request.apply.as_ref().unwrap_or(&last));
    if request.apply.is_some() {
        return program::act(&["undo", &reviewed, "--", &log.name]);
    }
    let plan = program::report(&["undo", "--json", "--dry-run", &reviewed, "--", &log.name])?;
    Ok(json!({ "apply": last, "plan": plan }))
}

/// Its id, if `gabion undo NAME` would mean this sandbox, and not another that has had its name.
fn last_apply(store: &Store, log: &LogFile) -> Option<String> {
    let applies = gabion_review::undos(store).readable;
    let latest = applies.iter().find(|apply| apply.is_apply() && apply.sandbox() == log.name);
    latest.filter(|apply| apply.sandbox_id() == log.id).map(|apply| apply.id.clone())
}
