//! `undo`.

use std::io::Write;
use std::path::PathBuf;

use gabion_base::text::{self, count};
use gabion_base::{Error, Result};
use gabion_engine::sandboxes;
use gabion_policy::paths::is_within;
use gabion_review::Undoable;
use gabion_store::Store;
use serde_json::json;

use super::{current_directory, listing, take_turn, uninterrupted};
use crate::{arguments, say};

/// The latest apply to the innermost project that holds the current directory, or to the named sandbox's.
fn latest(store: &Store, name: Option<&str>) -> Result<Undoable> {
    let (mut applies, current) = (gabion_review::undoable(store), current_directory()?);
    applies.retain(Undoable::is_apply);
    let project = match name {
        Some(name) => applies.iter().find(|apply| apply.sandbox() == name).map(Undoable::project),
        None => applies.iter().map(Undoable::project).filter(|project| is_within(&current, project)).max(),
    };
    let Some(index) = applies.iter().position(|apply| Some(apply.project()) == project) else {
        let meant = name.and_then(|name| gabion_policy::nearest(name, applies.iter().map(Undoable::sandbox)));
        return Err(Error::new(format!(
            "there is no apply {} to undo",
            name.map_or("in this project".to_owned(), |name| format!("of {}", text::escape(name)))
        ))
        .fix(
            meant.map_or("an apply can be undone for 7 days".to_owned(), |meant| {
                format!("did you mean {meant}?")
            }),
        ));
    };
    let latest = applies.swap_remove(index);
    if name.is_some_and(|name| name != latest.sandbox()) {
        return Err(Error::new(format!("{} was applied after that", latest.sandbox()))
            .fix(format!("undo it first: gabion undo {}", latest.sandbox())));
    }
    Ok(latest)
}

pub fn undo(store: &Store, arguments: &arguments::Undo) -> Result<()> {
    let turn = take_turn(store)?;
    let apply = latest(store, arguments.name.as_deref())?;
    let own = || sandboxes::all(store).0.into_iter().find(|stored| stored.record.id == apply.sandbox_id());
    let mut occupied = own();
    occupied.as_mut().map(sandboxes::Stored::occupy).transpose()?;
    let undone = uninterrupted(|| {
        gabion_review::undo(store, &turn, &apply, arguments.keep_edited, arguments.dry_run)
    })?;
    own().filter(|_| !arguments.dry_run).inspect(|stored| stored.log("undone", None));
    if arguments.format.json {
        let list = |paths: &[PathBuf]| paths.iter().map(|path| listing::lossy(path)).collect::<Vec<_>>();
        let refs: Vec<_> =
            undone.refs.iter().map(|(name, was)| json!({ "ref": name, "from": was })).collect();
        say::json(&json!({
            "name": undone.sandbox,
            "restored": list(&undone.restored),
            "removed": list(&undone.removed),
            "history": refs,
            "edited": undone.edited,
        }))?;
    } else {
        say::report(|out| {
            for (word, paths) in [("removed", &undone.removed), ("restored", &undone.restored)] {
                paths.iter().rev().try_for_each(|path| writeln!(out, "{word:8}  {}", text::path(path)))?;
            }
            undone.refs.iter().try_for_each(|(name, was)| {
                let was = was.as_ref().map(|was| format!("  (was at {})", listing::short(was)));
                writeln!(out, "{:8}  {}{}", "put back", listing::short(name), was.unwrap_or_default())
            })
        })?;
    }
    let (verb, files) = (
        if arguments.dry_run { "would undo" } else { "undid" },
        undone.restored.len() + undone.removed.len(),
    );
    let mut lines = vec![format!("{verb} the apply of {}: {}", apply.sandbox(), count(files, "file"))];
    lines.extend(undone.edited.iter().map(|edited| format!("left alone, as it has changed since: {edited}")));
    lines.extend(match &undone.sandbox {
        _ if arguments.dry_run => None,
        Some(name) => Some(format!("the changes are in the sandbox again: gabion diff {name}")),
        None => Some(format!(
            "the sandbox is gone, so the files that were taken out are in {}",
            text::path(&undone.displaced)
        )),
    });
    say::lines(lines);
    Ok(())
}
