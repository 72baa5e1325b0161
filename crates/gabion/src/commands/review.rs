//! `diff` and `apply`.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};

use gabion_base::text::{self, count};
use gabion_base::{Error, Result};
use gabion_engine::sandboxes::{self, Stored};
use gabion_policy::paths::{below, is_within, normalize};
use gabion_review::{Change, Changes, Hold, Outcome};
use gabion_store::Store;
use serde_json::{Value, json};

use super::{current_directory, store_for_review, summary};
use crate::{FAILED, arguments, say};

/// `None` for a sandbox that has run and was not kept.
fn named(store: &Store, name: &str) -> Result<Option<Stored>> {
    match Stored::open(store, name) {
        Err(_) if store.sandbox(name).is_err() && store.logs().iter().any(|log| log.name == name) => Ok(None),
        found => found.map(Some),
    }
}

fn lossy(path: &Path) -> String {
    text::lossy(path.as_os_str().as_encoded_bytes())
}

fn as_json(change: &Change) -> Value {
    json!({
        "path": lossy(&change.path),
        "kind": change.kind.name(),
        "directory": change.is_directory,
        "held_back": change.hold.is_some(),
        "reason": change.hold.map(Hold::reason),
        "ignored": change.ignored.is_some(),
        "conflict": change.conflict,
    })
}

fn as_line(change: &Change) -> String {
    let slash = if change.is_directory { "/" } else { "" };
    format!("{:8}  {}{slash}", change.kind.name(), text::path(&change.path))
}

pub fn diff(arguments: &arguments::Diff) -> Result<()> {
    let store = store_for_review()?;
    let stored = match &arguments.name {
        Some(name) => named(&store, name)?,
        None => sandboxes::of_project(&store, &current_directory()?).pop(),
    };
    let changes = stored.as_ref().map(Stored::changes).transpose()?.unwrap_or_default();
    let (name, tally) =
        (stored.as_ref().map(|stored| &stored.sandbox.name).or(arguments.name.as_ref()), changes.tally());
    if arguments.format.json {
        let listed: Vec<Value> = changes.listed().into_iter().map(as_json).collect();
        return say::json(&json!({ "name": name, "changes": listed, "commits": tally.history.commits }));
    }
    let overview = if tally.is_empty() { "no changes".to_owned() } else { summary::describe(&tally) };
    say::line(name.map_or_else(
        || "no sandbox of this project has changes".to_owned(),
        |name| format!("{name}: {overview}"),
    ));
    say::report(|out| {
        let mut folded: BTreeMap<&Path, usize> = BTreeMap::new();
        for change in changes.listed() {
            if let Some(root) =
                change.ignored.as_ref().filter(|root| !arguments.ignored && **root != change.path)
            {
                *folded.entry(root).or_default() += 1;
                continue;
            }
            let notes = [
                change.hold.map(|hold| format!("held back: {}", hold.reason())),
                change.ignored.as_ref().map(|_| "ignored".to_owned()),
                change.conflict.then(|| "conflict: the host changed it too".to_owned()),
            ];
            let notes: String = notes.into_iter().flatten().map(|note| format!("  ({note})")).collect();
            writeln!(out, "{}{notes}", as_line(change))?;
        }
        folded.into_iter().try_for_each(|(root, files)| {
            writeln!(out, "{:8}  {}/  ({})", "ignored", text::path(root), count(files, "file"))
        })
    })
}

/// The project's one sandbox with something to apply.
fn only_one(store: &Store, arguments: &arguments::Apply) -> Result<Option<Stored>> {
    let wants_ignored = arguments.ignored || !arguments.paths.is_empty();
    let has_changes = |stored: &Stored| {
        stored.changes().map_or(true, |changes| {
            changes.tally().has_work() || (wants_ignored && changes.tally().ignored > 0)
        })
    };
    let mut found = sandboxes::of_project(store, &current_directory()?);
    found.retain(has_changes);
    if let [.., _, latest] = found.as_slice() {
        let names: Vec<&str> = found.iter().map(|stored| stored.sandbox.name.as_str()).collect();
        return Err(Error::new(format!("several sandboxes have changes: {}", names.join(", ")))
            .fix(format!("name one, such as the latest: gabion apply {}", latest.sandbox.name)));
    }
    Ok(found.pop())
}

/// The paths that the user named, relative to the project. Each must match a change.
fn chosen_paths(paths: &[PathBuf], stored: &Stored, changes: &Changes) -> Result<Vec<PathBuf>> {
    let (current, project, listed) = (current_directory()?, &stored.record.workspace, changes.listed());
    let base = if stored.belongs_to(&current) { &current } else { project };
    let choose = |path: &PathBuf| {
        let relative = below(&normalize(&base.join(path)), project).map(Path::to_owned);
        relative.filter(|relative| listed.iter().any(|change| is_within(&change.path, relative))).ok_or_else(
            || {
                let name = &stored.sandbox.name;
                Error::new(format!("{name} has no change at {}", text::path(path)))
                    .fix(format!("list them with: gabion diff {name}"))
            },
        )
    };
    paths.iter().map(choose).collect()
}

pub fn apply(arguments: &arguments::Apply) -> Result<u8> {
    let store = store_for_review()?;
    let stored =
        arguments.name.as_ref().map_or_else(|| only_one(&store, arguments), |name| named(&store, name))?;
    let Some(mut stored) = stored else {
        say::line("there is nothing to apply");
        let nothing = json!({ "name": arguments.name, "applied": [], "remaining": [], "removed": false });
        return if arguments.format.json { say::json(&nothing).map(|()| 0) } else { Ok(0) };
    };
    stored.lock()?;
    let name = stored.sandbox.name.clone();
    if stored.predates_boot() {
        say::line(format!(
            "the machine has restarted since {name} ran; after a crash, its last writes may be incomplete"
        ));
    }
    let changes = stored.changes()?;
    let chosen = chosen_paths(&arguments.paths, &stored, &changes)?;
    let is_wanted = |change: &Change| {
        let is_chosen = chosen.is_empty() || chosen.iter().any(|path| is_within(&change.path, path));
        let is_asked_for =
            |root: &PathBuf| arguments.ignored || chosen.iter().any(|path| is_within(path, root));
        let is_released = |hold: Hold| matches!(hold, Hold::UntilNamed(_)) && chosen.contains(&change.path);
        is_chosen && change.ignored.as_ref().is_none_or(is_asked_for) && change.hold.is_none_or(is_released)
    };
    let outcomes = gabion_review::apply(&stored.sandbox, &stored.record, &changes, is_wanted)?;
    let (applied, refused): (Vec<_>, Vec<_>) =
        outcomes.into_iter().partition(|(_, outcome)| *outcome == Outcome::Applied);
    let applied: Vec<&Change> = applied.into_iter().map(|(change, _)| change).collect();
    stored.mark_applied(&store, applied.iter().map(|change| change.path.clone()).collect())?;

    let remaining = stored.changes()?;
    let removed = remaining.tally().is_empty();
    if removed {
        sandboxes::delete(&store, &stored.sandbox)?;
    }
    if arguments.format.json {
        let list = |changes: Vec<&Change>| changes.into_iter().map(as_json).collect::<Vec<_>>();
        say::json(
            &json!({ "name": name, "applied": list(applied.clone()), "remaining": list(remaining.listed()), "removed": removed }),
        )?;
    } else {
        say::report(|out| {
            applied
                .iter()
                .filter(|change| change.ignored.is_none())
                .try_for_each(|change| writeln!(out, "{}", as_line(change)))
        })?;
    }
    let mut lines = vec![format!(
        "{name}: applied {}{}",
        count(applied.len(), "change"),
        if removed { ", and removed the sandbox" } else { "" }
    )];
    lines.extend(refused.iter().map(|(change, outcome)| match outcome {
        Outcome::Failed(error) => error.message.clone(),
        _ => format!(
            "conflict: {} changed on the host meanwhile, and was left alone",
            text::path(&change.path)
        ),
    }));
    let layers =
        stored.record.layers.iter().map(|layer| text::path(&stored.sandbox.path().join(&layer.directory)));
    lines.extend(
        (!refused.is_empty())
            .then(|| format!("the sandbox's versions are in {}", layers.collect::<Vec<_>>().join(", "))),
    );
    lines.extend(left_over(&name, &remaining));
    say::lines(lines);
    let named_in_vain = remaining
        .listed()
        .iter()
        .any(|change| matches!(change.hold, Some(Hold::Always(_))) && chosen.contains(&change.path));
    Ok(if refused.is_empty() && !named_in_vain { 0 } else { FAILED })
}

fn left_over(name: &str, remaining: &Changes) -> Vec<String> {
    let describe = |change: &Change| match change.hold.filter(|_| change.ignored.is_none())? {
        Hold::Always(reason) => Some(format!("never applied: {} ({reason})", text::path(&change.path))),
        Hold::UntilNamed(reason) => {
            let path = text::word(change.path.as_os_str().as_encoded_bytes());
            Some(format!("held back, as {reason}; to take it: gabion apply {name} -- {path}"))
        }
    };
    let tally = remaining.tally();
    let mut lines: Vec<String> = remaining.listed().into_iter().filter_map(describe).collect();
    lines.extend((tally.ignored > 0).then(|| {
        format!(
            "{} left out; to take them: gabion apply --ignored {name}",
            count(tally.ignored, "ignored file")
        )
    }));
    lines
        .extend(summary::history(&tally).map(|history| {
            format!("git's history stays in the sandbox ({history}): only files are applied")
        }));
    lines
}
