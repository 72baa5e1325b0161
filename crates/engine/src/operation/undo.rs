//! Takes an apply back.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use gabion_audit::{Event, Writer};
use gabion_base::text::{self, count};
use gabion_base::{Error, Result};
use gabion_policy::paths::is_within;
use gabion_policy::units::show_duration;
use gabion_review::{FinishedJournals, Journal, UndoReport};
use gabion_store::Store;
use serde::{Deserialize, Serialize};

use super::interruption::InterruptGuard;
use super::{Activity, Frontend, current_directory, take_turn};
use crate::report::{lossy_path, short_ref};
use gabion_sandbox::remains::EXPIRY;
use gabion_sandbox::{moved, sandboxes};

#[derive(Default, Serialize, Deserialize)]
pub struct UndoRequest {
    /// The sandbox whose apply is meant. Without one, it is the latest apply to the current directory's project.
    pub name: Option<String>,
    /// What was edited since the apply is left alone, and the rest is undone.
    pub keep_edited: bool,
    pub dry_run: bool,
    /// The id of the apply that the user was shown. Nothing is undone if the latest is another.
    pub reviewed_apply: Option<String>,
    /// A line for each file and ref goes to the front end's output.
    pub lists: bool,
}

/// What an undo did, or would do. This is the JSON of `gabion undo`.
#[derive(Serialize, Deserialize)]
pub struct UndoJson {
    /// The sandbox that the changes went back to.
    name: Option<String>,
    restored: Vec<String>,
    removed: Vec<String>,
    history: Vec<UndoneRefInfo>,
    edited: Vec<String>,
    /// For each edited file, where its version from before the apply has been put.
    old_versions: BTreeMap<String, String>,
    only_copy: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct UndoneRefInfo {
    git_directory: String,
    #[serde(rename = "ref")]
    name: String,
    from: Option<String>,
    to: Option<String>,
    kept_as: Option<String>,
}

pub(super) fn undo(store: &Store, request: &UndoRequest, frontend: &dyn Frontend) -> Result<UndoJson> {
    let turn = take_turn(store, frontend)?;
    moved::follow_moved_applies(store, &turn, &current_directory()?)?;
    let apply = latest_apply(store, request.name.as_deref(), frontend)?;
    if request.reviewed_apply.as_ref().is_some_and(|shown| *shown != apply.id) {
        return Err(Error::new("nothing was undone, as the last apply is no longer the one that was shown")
            .fix("review it again"));
    }
    // The changes go back into the sandbox, so nobody else may work on it meanwhile.
    let (all, _) = sandboxes::all(store);
    let mut sandbox = all.into_iter().find(|stored| stored.record.id == apply.sandbox_id());
    if let Some(stored) = &mut sandbox {
        stored.occupy()?;
    }

    let guard = InterruptGuard::new(Activity::Undoing, frontend);
    let watch = |done, total| guard.report_progress(done, total);
    let undone = gabion_review::undo(store, &turn, &apply, request.keep_edited, request.dry_run, &watch);
    guard.end_progress();
    if !request.dry_run {
        record_ending(store, &apply, undone.as_ref().err(), guard.is_interrupted(), frontend);
    }
    drop(guard);

    let undone = undone?;
    if request.lists {
        frontend.output(false, &mut |out| write_list(out, &undone, apply.project()))?;
    }
    frontend.notice(conclusion(&undone, &apply, request.dry_run));
    Ok(UndoJson::new(&undone, apply.project()))
}

/// Logs how the undo ended. After an interrupt it also tells the user, since the signal is about to end this process.
fn record_ending(
    store: &Store,
    apply: &Journal,
    error: Option<&Error>,
    is_interrupted: bool,
    frontend: &dyn Frontend,
) {
    let log = |event: &str, message: Option<String>| {
        let event = Event::lifecycle(event, apply.sandbox(), message);
        let _ = Writer::append_to(&store.log_path(apply.sandbox_id(), apply.sandbox()), event);
    };
    match error {
        None if is_interrupted => {
            log("undone", Some("finished after an interrupt".to_owned()));
            frontend.notice(vec!["interrupted too late to roll back, so the undo was finished".to_owned()]);
        }
        None => log("undone", None),
        Some(error) if is_interrupted => {
            log("undo-interrupted", Some(error.message.clone()));
            frontend.warn(error);
        }
        Some(_) => {}
    }
}

/// The project that an undo is about: the named sandbox's, or else the innermost one that holds the current directory.
fn project_to_undo<'a>(applies: &'a [Journal], name: Option<&str>, current: &Path) -> Option<&'a Path> {
    if let Some(name) = name {
        return applies.iter().find(|apply| apply.sandbox() == name).map(Journal::project);
    }
    let projects = || applies.iter().map(Journal::project);
    if let Some(project) = projects().filter(|project| is_within(current, project)).max() {
        return Some(project);
    }
    // From the top of a repository, an apply to one of its subdirectories will do.
    projects().find(|project| is_within(project, current) && current.join(".git").exists())
}

/// Finds the latest apply to that project. Only the latest can be undone.
fn latest_apply(store: &Store, name: Option<&str>, frontend: &dyn Frontend) -> Result<Journal> {
    let FinishedJournals { readable: mut applies, damaged } = gabion_review::finished_journals(store);
    applies.retain(Journal::is_apply);
    let project = project_to_undo(&applies, name, &current_directory()?);
    let found = applies.iter().position(|apply| Some(apply.project()) == project);

    let is_later = |(id, _): &(String, Error)| found.is_none_or(|index| *id > applies[index].id);
    if let Some((_, error)) = damaged.into_iter().find(is_later) {
        let doubt = error.at("the record of a later apply, perhaps in this project, is damaged");
        match found {
            None => return Err(doubt.fix("the files that it replaced are in `old`, beside that")),
            Some(index) if name.is_none() => {
                let sandbox = applies[index].sandbox();
                return Err(doubt.fix(format!("to undo the latest that can be read: gabion undo {sandbox}")));
            }
            Some(_) => frontend.notice(vec![doubt.message]),
        }
    }

    let Some(index) = found else { return Err(nothing_to_undo(name, &applies)) };
    let latest = applies.swap_remove(index);
    if name.is_some_and(|name| name != latest.sandbox()) {
        return Err(Error::new(format!("{} was applied after that", latest.sandbox()))
            .fix(format!("undo it first: gabion undo {}", latest.sandbox())));
    }
    Ok(latest)
}

fn nothing_to_undo(name: Option<&str>, applies: &[Journal]) -> Error {
    const EXPIRED: &str = "an apply can be undone for 7 days";
    let Some(name) = name else {
        return Error::new("there is no apply in this project to undo").fix(EXPIRED);
    };
    let error = Error::new(format!("there is no apply of {} to undo", text::escape(name)));
    match gabion_policy::nearest(name, applies.iter().map(Journal::sandbox)) {
        Some(meant) => error.fix(format!("did you mean {meant}?")),
        None => error.fix(EXPIRED),
    }
}

impl UndoJson {
    fn new(undone: &UndoReport, project: &Path) -> Self {
        let list = |paths: &[PathBuf]| paths.iter().map(|path| lossy_path(path)).collect();
        let mut history = Vec::new();
        for moved in &undone.refs {
            history.push(UndoneRefInfo {
                git_directory: lossy_path(moved.directory.strip_prefix(project).unwrap_or(&moved.directory)),
                name: moved.name.clone(),
                from: moved.from.clone(),
                to: moved.to.clone(),
                kept_as: moved.kept_as.clone(),
            });
        }
        let mut old_versions = BTreeMap::new();
        for edited in &undone.edited {
            if let Some(before) = &edited.before {
                old_versions.insert(lossy_path(&edited.name), lossy_path(before));
            }
        }
        Self {
            name: undone.sandbox.clone(),
            restored: list(&undone.restored),
            removed: list(&undone.removed),
            history,
            edited: undone.edited.iter().map(|edited| lossy_path(&edited.name)).collect(),
            old_versions,
            only_copy: undone.only_copy.as_deref().map(lossy_path),
        }
    }
}

fn write_list(out: &mut dyn Write, undone: &UndoReport, project: &Path) -> io::Result<()> {
    for (word, paths) in [("removed", &undone.removed), ("restored", &undone.restored)] {
        for path in paths.iter().rev() {
            writeln!(out, "{word:8}  {}", text::path(path))?;
        }
    }
    for moved in &undone.refs {
        let word = if moved.to.is_some() { "put back" } else { "removed" };
        write!(out, "{word:8}  {}", text::escape(&moved.name))?;
        if let Ok(inner) = moved.directory.strip_prefix(project)
            && inner != Path::new(".git")
        {
            write!(out, " in {}", text::path(inner))?;
        }
        if let Some(from) = &moved.from {
            write!(out, "  (was at {})", short_ref(from))?;
        }
        writeln!(out)?;
    }
    Ok(())
}

/// Says what was undone, and where the sandbox's work is now.
fn conclusion(undone: &UndoReport, apply: &Journal, dry_run: bool) -> Vec<String> {
    let verb = if dry_run { "would undo" } else { "undid" };
    let files = undone.restored.len() + undone.removed.len();
    let mut lines = vec![format!("{verb} the apply of {}: {}", apply.sandbox(), count(files, "file"))];
    for edited in &undone.edited {
        let mut line = format!("left alone, as it has changed since: {}", text::path(&edited.name));
        if let Some(before) = &edited.before {
            line += &format!(" (its old version is {})", text::path(before));
        }
        lines.push(line);
    }

    let mut kept_elsewhere = Vec::new();
    for moved in &undone.refs {
        if let Some(kept_as) = &moved.kept_as {
            let name = short_ref(&moved.name);
            kept_elsewhere
                .push(format!("no sandbox has the commits of {name}, so they are kept as {kept_as}"));
        }
    }
    if let Some(path) = &undone.only_copy {
        kept_elsewhere.push(format!(
            "no sandbox has all the files that were taken out, so for {} they are in {}",
            show_duration(EXPIRY),
            text::path(path)
        ));
    }
    if let Some(name) = &undone.sandbox
        && kept_elsewhere.is_empty()
    {
        lines.push(format!("the changes are in the sandbox again: gabion diff {name}"));
    }
    lines.extend(kept_elsewhere);
    lines
}
