//! `apply`.

use std::io::Write;
use std::path::{Path, PathBuf};

use gabion_base::Result;
use gabion_base::text::{self, count};
use gabion_engine::sandboxes::Stored;
use gabion_policy::paths::is_within;
use gabion_review::{Action, Change, Changes, HistoryPlan, Hold, Outcome, Prefer, RefChange, Request};
use gabion_store::Store;
use serde_json::{Value, json};

use super::choose::{self, Answers};
use super::listing::{self, change_json, change_line, names_history};
use super::{summary, take_turn, uninterrupted};
use crate::arguments::{self, Side};
use crate::{FAILED, say};

pub fn apply(store: &Store, arguments: &arguments::Apply) -> Result<u8> {
    let stored = arguments
        .name
        .as_ref()
        .map_or_else(|| choose::sandbox(store, arguments), |name| listing::named(store, name))?;
    let Some(stored) = stored else {
        say::line("there is nothing to apply");
        let nothing = json!({ "name": arguments.name, "applied": [], "remaining": [], "history": [], "conflicts": [], "removed": false });
        return if arguments.format.json { say::json(&nothing).map(|()| 0) } else { Ok(0) };
    };
    apply_to(stored, arguments, true)
}

/// Which changes the flags and paths ask for.
struct Selection<'a> {
    chosen: &'a [PathBuf],
    ignored: bool,
}

impl Selection<'_> {
    fn covers(&self, change: &Change) -> bool {
        let is_asked_for =
            |root: &PathBuf| self.ignored || self.chosen.iter().any(|path| is_within(path, root));
        (self.chosen.is_empty() || self.chosen.iter().any(|path| is_within(&change.path, path)))
            && change.ignored.as_ref().is_none_or(is_asked_for)
    }

    fn wants(&self, change: &Change) -> bool {
        let is_released =
            |hold: Hold| matches!(hold, Hold::UntilNamed(_)) && self.chosen.contains(&change.path);
        self.covers(change) && change.hold.is_none_or(is_released)
    }

    fn wants_history(&self, dot_git: &Path, is_ignored: bool) -> bool {
        let is_named = |path: &PathBuf| {
            names_history(path, dot_git) && (self.ignored || !is_ignored || !path.as_os_str().is_empty())
        };
        if self.chosen.is_empty() { self.ignored || !is_ignored } else { self.chosen.iter().any(is_named) }
    }

    /// Naming the last held-back file also moves the branch that waited for it.
    fn history(&self, stored: &Stored, changes: &mut Changes) -> HistoryPlan {
        let is_left =
            |change: &&Change| change.hold.is_none() && change.ignored.is_none() && !self.wants(change);
        let may_approve = !self.chosen.is_empty() && !changes.listed().iter().any(is_left);
        let approved = may_approve
            .then(|| HistoryPlan::new(stored.subject(), changes, self.chosen, |_, is_ignored| !is_ignored));
        let approved: Vec<PathBuf> = (approved.iter().flat_map(HistoryPlan::refs))
            .filter(|change| !change.approved_by.is_empty())
            .map(|change| change.repository.join(".git"))
            .collect();
        let wanted = |dot_git: &Path, is_ignored| {
            self.wants_history(dot_git, is_ignored) || approved.iter().any(|path| path == dot_git)
        };
        HistoryPlan::new(stored.subject(), changes, self.chosen, wanted)
    }
}

fn ask_about_each(stored: &Stored, selection: &Selection<'_>) -> Result<Answers> {
    let mut changes = stored.changes()?;
    let history = selection.history(stored, &mut changes);
    listing::check_chosen(selection.chosen, &stored.sandbox.name, &changes, &history)?;
    changes.find_renames();
    let mut offered = changes.listed();
    offered.retain(|change| selection.covers(change));
    let mut answers = choose::file_by_file(&stored.record, &changes, &offered, &history);
    answers.named.extend(selection.chosen.iter().cloned());
    Ok(answers)
}

/// Unless `lists`, standard output is left to the sandbox's command.
pub fn apply_to(mut stored: Stored, arguments: &arguments::Apply, lists: bool) -> Result<u8> {
    let (name, dry_run) = (stored.sandbox.name.clone(), arguments.dry_run);
    let chosen = listing::in_project(&arguments.paths, &stored)?;
    let selection = Selection { chosen: &chosen, ignored: arguments.ignored };
    let answers = arguments.interactive.then(|| ask_about_each(&stored, &selection)).transpose()?;
    let turn = take_turn(&stored.store)?;
    if !dry_run {
        stored.hold_for_apply()?;
    }
    if stored.may_be_incomplete() {
        say::line(format!(
            "the machine has restarted since {name} ran; after a crash, its last writes may be incomplete"
        ));
    }
    let mut changes = stored.changes()?;
    let mut history = match &answers {
        Some(Answers { named, .. }) => {
            HistoryPlan::new(stored.subject(), &mut changes, named, |dot_git, _| {
                named.iter().any(|path| path == dot_git)
            })
        }
        None => selection.history(&stored, &mut changes),
    };
    answers.as_ref().map_or_else(|| listing::check_chosen(&chosen, &name, &changes, &history), |_| Ok(()))?;
    changes.find_renames();
    let preferred =
        arguments.prefer.map(|side| if let Side::Host = side { Prefer::Host } else { Prefer::Sandbox });
    let request = Request {
        wanted: &|change| {
            answers.as_ref().map_or_else(|| selection.wants(change), |answers| answers.get(change).is_some())
        },
        prefer: &|change| answers.as_ref().and_then(|answers| answers.get(change)?).or(preferred),
        dry_run,
    };
    let applied =
        uninterrupted(|| gabion_review::apply(stored.subject(), &turn, &changes, &mut history, &request))?;

    let order: Vec<&Change> = changes.listed();
    let outcomes: std::collections::HashMap<*const Change, &Outcome> =
        applied.outcomes.iter().map(|(change, outcome)| (std::ptr::from_ref(*change), outcome)).collect();
    let outcome_of = |change: &Change| outcomes.get(&std::ptr::from_ref(change)).copied();
    let done: Vec<&Change> =
        order.iter().copied().filter(|change| outcome_of(change) == Some(&Outcome::Applied)).collect();
    let conflicts: Vec<(&Change, Option<&PathBuf>)> = (order.iter().copied())
        .filter_map(|change| {
            if let Outcome::Conflict(copy) = outcome_of(change)? {
                Some((change, copy.as_ref()))
            } else {
                None
            }
        })
        .collect();
    let afterwards = if dry_run { None } else { Some(stored.changes()?) };
    let is_left =
        |change: &&Change| outcome_of(change).is_none_or(|outcome| matches!(outcome, Outcome::Conflict(_)));
    let remaining =
        afterwards.as_ref().map_or_else(|| order.iter().copied().filter(is_left).collect(), Changes::listed);
    let removed = !stored.record.lasting && afterwards.as_ref().is_some_and(|left| left.tally().is_empty());
    let (refs, held_refs): (Vec<&RefChange>, Vec<&RefChange>) =
        history.refs().into_iter().partition(|change| change.hold.is_none());
    let layers = (conflicts.iter().any(|(change, copy)| copy.is_none() && change.own.is_some()))
        .then(|| format!("to look at the sandbox's versions: gabion diff {name}"));
    if applied.entry.is_some() {
        stored.log("applied", Some(count(done.len(), "change")));
    }
    if removed {
        stored.retire(applied.entry.as_ref())?;
    }

    if arguments.format.json {
        let list = |changes: &[&Change]| changes.iter().copied().map(change_json).collect::<Vec<_>>();
        let conflict = |(change, copy): &(&Change, Option<&PathBuf>)| json!({ "path": listing::lossy(&change.path), "copy": copy.map(|copy| listing::lossy(copy)) });
        say::json(&json!({
            "name": name,
            "applied": list(&done),
            "remaining": list(&remaining),
            "history": history.refs().into_iter().map(listing::ref_json).collect::<Vec<Value>>(),
            "conflicts": conflicts.iter().map(conflict).collect::<Vec<_>>(),
            "removed": removed,
        }))?;
    } else if lists {
        say::report(|out| {
            let done_paths: std::collections::HashSet<&PathBuf> =
                done.iter().map(|change| &change.path).collect();
            for change in done.iter().filter(|change| change.ignored.is_none()) {
                match change.counterpart.as_ref().map(|other| done_paths.contains(other)) {
                    Some(true) if change.is_renamed_away() => {}
                    Some(false) => writeln!(out, "{:8}  {}", change.kind.name(), text::path(&change.path))?,
                    _ => writeln!(
                        out,
                        "{}{}",
                        change_line(change),
                        if change.merged.is_some() { "  (merged with the host's edits)" } else { "" }
                    )?,
                }
            }
            refs.iter().try_for_each(|change| writeln!(out, "{}", listing::ref_line(change)))
        })?;
    }

    let commits =
        refs.iter().filter(|change| change.action != Action::Stashed).flat_map(|change| &change.commits);
    let commits = commits.map(|commit| &commit.id).collect::<std::collections::HashSet<_>>().len();
    let mut lines = vec![format!(
        "{name}: {} {}{}{}{}",
        if dry_run { "would apply" } else { "applied" },
        count(done.len(), "change"),
        if commits > 0 { format!(" and {}", count(commits, "commit")) } else { String::new() },
        if removed { ", and removed the sandbox" } else { "" },
        if applied.entry.is_some() { "; to take it back: gabion undo" } else { "" },
    )];
    lines.extend(conflicts.iter().map(|(change, copy)| {
        let copy = copy.map(|copy| {
            format!(
                "; the sandbox's version {} {}",
                if dry_run { "would be" } else { "is" },
                text::path(copy)
            )
        });
        format!(
            "conflict: {} changed on the host meanwhile, and was left alone{}",
            text::path(&change.path),
            copy.unwrap_or_default()
        )
    }));
    lines.extend(layers);
    lines.extend(
        (!conflicts.is_empty())
            .then(|| format!("to settle one: gabion apply {name} --prefer host|sandbox -- PATH")),
    );
    lines.extend(refs.iter().filter_map(|change| diverted(change)));
    lines.extend(left_over(&name, &remaining, &held_refs));
    let unasked = afterwards.as_ref().filter(|_| history.refs().is_empty() && history.failures.is_empty());
    lines.extend(unasked.and_then(|left| summary::history(&left.tally())).map(|history| {
        format!("git's history stays in the sandbox ({history}); to take it: gabion apply {name}")
    }));
    say::lines(lines);
    history.failures.iter().for_each(say::error);
    let is_named_in_vain =
        |change: &&Change| matches!(change.hold, Some(Hold::Always(_))) && chosen.contains(&change.path);
    Ok(if conflicts.is_empty() && history.failures.is_empty() && !remaining.iter().any(is_named_in_vain) {
        0
    } else {
        FAILED
    })
}

fn diverted(change: &RefChange) -> Option<String> {
    let Action::Diverted(name, why) = &change.action else { return None };
    Some(format!(
        "{} stays where it is, because {why}; the sandbox's commits are on {}",
        listing::short(&change.name),
        listing::short(name)
    ))
}

fn left_over(name: &str, remaining: &[&Change], held_refs: &[&RefChange]) -> Vec<String> {
    let word = |path: &PathBuf| text::word(path.as_os_str().as_encoded_bytes());
    let describe = |change: &&Change| match change.hold.filter(|_| change.ignored.is_none())? {
        Hold::Always(reason) => Some(format!("never applied: {} ({reason})", text::path(&change.path))),
        Hold::UntilNamed(reason) => {
            Some(format!("held back, as {reason}; to take it: gabion apply {name} -- {}", word(&change.path)))
        }
    };
    let mut lines: Vec<String> = remaining.iter().filter_map(describe).collect();
    for (change, (reason, paths)) in
        held_refs.iter().filter_map(|change| Some((change, change.hold.as_ref()?)))
    {
        let paths: Vec<String> = paths.iter().map(word).collect();
        lines.push(format!(
            "{} is held back, as {reason}; to take it: gabion apply {name} -- {}",
            listing::short(&change.name),
            paths.join(" ")
        ));
    }
    let ignored = remaining.iter().filter(|change| change.ignored.is_some()).count();
    lines.extend((ignored > 0).then(|| {
        format!("{} left out; to take them: gabion apply --ignored {name}", count(ignored, "ignored file"))
    }));
    lines
}
