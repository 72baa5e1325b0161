//! What `apply` says when it is done: what arrived, and how to get what did not.

use std::collections::{HashMap, HashSet};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use gabion_base::text::{self, count};
use gabion_policy::paths::{below, is_within};
use gabion_review::{Action, Applied, Change, Changes, HistoryPlan, Hold, Kind, Outcome, RefChange};

use super::json::ConflictInfo;
use super::tally::describe_history;
use super::{ApplyJson, ChangeInfo, RefInfo, change_line, lossy_path, ref_line, short_ref};

struct Conflict<'a> {
    change: &'a Change,
    /// Where the sandbox's version was put.
    copy: Option<&'a PathBuf>,
}

pub(crate) struct ApplyReport<'a> {
    name: &'a str,
    project: &'a Path,
    applied: Vec<&'a Change>,
    conflicts: Vec<Conflict<'a>>,
    remaining: Vec<&'a Change>,
    changes: &'a Changes,
    history: &'a HistoryPlan,
    /// The changes that the sandbox has now. It is `None` after a dry run.
    afterwards: Option<&'a Changes>,
    can_be_undone: bool,
    /// The sandbox had nothing left, and was removed.
    pub is_removed: bool,
    /// The conflicts that were settled have markers in them.
    pub has_markers: bool,
}

impl<'a> ApplyReport<'a> {
    pub fn new(
        name: &'a str,
        project: &'a Path,
        changes: &'a Changes,
        result: &'a Applied<'a>,
        history: &'a HistoryPlan,
        afterwards: Option<&'a Changes>,
    ) -> Self {
        let key = |change: &'a Change| (&change.path, change.kind.name());
        let outcomes: HashMap<_, _> =
            result.outcomes.iter().map(|(change, outcome)| (key(change), outcome)).collect();
        let mut applied = Vec::new();
        let mut conflicts = Vec::new();
        let mut left = Vec::new();
        for change in changes.listed() {
            match outcomes.get(&key(change)) {
                Some(Outcome::Applied) => applied.push(change),
                Some(Outcome::Declined) => {}
                Some(Outcome::Conflict(copy)) => {
                    conflicts.push(Conflict { change, copy: copy.as_ref() });
                    left.push(change);
                }
                None => left.push(change),
            }
        }
        Self {
            name,
            project,
            applied,
            conflicts,
            remaining: afterwards.map_or(left, Changes::listed),
            changes,
            history,
            afterwards,
            can_be_undone: result.entry.is_some(),
            is_removed: false,
            has_markers: false,
        }
    }

    pub fn applied_count(&self) -> usize {
        self.applied.len()
    }

    /// Whether all that was asked for has happened. `named` are the paths that the user gave.
    pub fn is_complete(&self, named: &[PathBuf]) -> bool {
        let is_named_in_vain =
            |change: &&Change| matches!(change.hold, Some(Hold::Always(_))) && named.contains(&change.path);
        self.conflicts.is_empty()
            && self.history.failures.is_empty()
            && !self.remaining.iter().any(is_named_in_vain)
    }

    fn moved_refs(&self) -> impl Iterator<Item = &'a RefChange> {
        self.history.refs().into_iter().filter(|change| change.hold.is_none())
    }

    pub fn json(&self) -> ApplyJson {
        let mut conflicts = Vec::new();
        for conflict in &self.conflicts {
            let copy = conflict.copy.map(|copy| lossy_path(copy));
            conflicts.push(ConflictInfo { path: lossy_path(&conflict.change.path), copy });
        }
        ApplyJson {
            name: Some(self.name.to_owned()),
            applied: self.applied.iter().copied().map(ChangeInfo::new).collect(),
            remaining: self.remaining.iter().copied().map(ChangeInfo::new).collect(),
            history: self.history.refs().into_iter().map(RefInfo::new).collect(),
            conflicts,
            removed: self.is_removed,
        }
    }

    /// Writes a line for each file and ref that arrived.
    pub fn write_list(&self, out: &mut dyn Write) -> io::Result<()> {
        let paths: HashSet<&PathBuf> = self.applied.iter().map(|change| &change.path).collect();
        for change in self.applied.iter().filter(|change| change.ignored.is_none()) {
            if let Some(counterpart) = &change.counterpart {
                // Half of a rename is listed as the addition or the deletion that it is.
                if !paths.contains(counterpart) {
                    writeln!(out, "{:8}  {}", change.kind.name(), text::path(&change.path))?;
                    continue;
                }
                if change.is_renamed_away() {
                    continue;
                }
            }
            let note = if self.has_markers_in(change) {
                "  (with conflict markers)"
            } else if change.merged.is_some() {
                "  (merged with the host's edits)"
            } else {
                ""
            };
            writeln!(out, "{}{note}", change_line(change))?;
        }
        for change in self.moved_refs() {
            writeln!(out, "{}", ref_line(change))?;
        }
        Ok(())
    }

    fn has_markers_in(&self, change: &Change) -> bool {
        self.has_markers && change.conflict && change.merged.is_some()
    }

    /// Says what was done, and how to get what was not.
    pub fn conclusion(&self) -> Vec<String> {
        let mut lines = vec![self.first_line()];
        self.add_conflicts(&mut lines);
        self.add_advice_on_conflicts(&mut lines);
        self.add_files_left(&mut lines);
        self.add_refs(&mut lines);
        self.add_history_left(&mut lines);
        lines
    }

    fn first_line(&self) -> String {
        let mut commits = HashSet::new();
        for change in self.moved_refs().filter(|change| change.action != Action::Stashed) {
            commits.extend(change.commits.iter().map(|commit| &commit.id));
        }
        let verb = if self.afterwards.is_some() { "applied" } else { "would apply" };
        let mut line = format!("{}: {verb} {}", self.name, count(self.applied.len(), "change"));
        if !commits.is_empty() {
            line += &format!(" and {}", count(commits.len(), "commit"));
        }
        if self.is_removed {
            line += ", and removed the sandbox";
        }
        if self.can_be_undone {
            line += "; to take it back: gabion undo";
        }
        line
    }

    /// Adds a line for each conflict. The files of one database share a line.
    fn add_conflicts(&self, lines: &mut Vec<String>) {
        let mut databases = HashSet::new();
        for Conflict { change, copy } in &self.conflicts {
            let mut path = &change.path;
            let mut copy = *copy;
            if let Some(database) = &change.database {
                if !databases.insert(&database.path) {
                    continue;
                }
                path = &database.path;
                let mut of_database =
                    self.conflicts.iter().filter(|other| other.change.database == change.database);
                copy = of_database.find_map(|other| other.copy);
            }
            let sandboxs_version = self.locate_sandboxs_version(change, copy);
            lines.push(format!(
                "conflict: {} {}; {sandboxs_version}",
                text::path(path),
                describe_conflict(change)
            ));
        }
    }

    fn locate_sandboxs_version(&self, change: &Change, copy: Option<&PathBuf>) -> String {
        let name = self.name;
        if let Some(copy) = copy {
            let verb = if self.afterwards.is_some() { "is" } else { "would be" };
            format!("the sandbox's version {verb} {}", text::path(copy))
        } else if change.database.is_some() {
            format!("the sandbox's files of it can be had with: gabion cp {name}:PATH")
        } else if change.own.is_some() {
            format!("the sandbox's version is in: gabion diff {name}")
        } else {
            "the sandbox deleted it".to_owned()
        }
    }

    fn add_advice_on_conflicts(&self, lines: &mut Vec<String>) {
        let has_conflict =
            |test: &dyn Fn(&Change) -> bool| self.conflicts.iter().any(|conflict| test(conflict.change));
        let mut again = format!("gabion apply {}", self.name);
        if has_conflict(&|change| change.ignored.is_some()) {
            again += " --ignored";
        }
        if has_conflict(&|change| change.is_in_use) {
            lines.push(format!("once the program on the host has closed it: {again}"));
        }
        if has_conflict(&|change| !change.is_in_use) {
            lines.push(format!("to settle one: {again} --prefer host|sandbox -- PATH"));
        }
        if has_conflict(&|change| !change.is_in_use && self.changes.is_between_texts(change)) {
            lines.push(format!("to merge texts by hand: {again} --markers, or --tool"));
        }
        for change in self.applied.iter().filter(|change| self.has_markers_in(change)) {
            lines.push(format!("{} has conflict markers to edit", text::path(&change.path)));
        }
    }

    /// Adds the files that stay in the sandbox because they are held back or ignored.
    fn add_files_left(&self, lines: &mut Vec<String>) {
        let name = self.name;
        let conflicts: HashSet<&PathBuf> =
            self.conflicts.iter().map(|conflict| &conflict.change.path).collect();
        let mut ignored = 0;
        for change in &self.remaining {
            if change.ignored.is_some() {
                ignored += usize::from(!conflicts.contains(&change.path));
                continue;
            }
            match change.hold {
                Some(Hold::Always(reason)) => {
                    lines.push(format!("never applied: {} ({reason})", text::path(&change.path)));
                }
                Some(Hold::UntilNamed(reason)) => {
                    let path = as_typed(&change.path, self.project);
                    lines.push(format!("held back, as {reason}; to take it: gabion apply {name} -- {path}"));
                }
                None => {}
            }
        }
        if ignored > 0 {
            let files = count(ignored, "ignored file");
            lines.push(format!("{files} left out; to take them: gabion apply --ignored {name}"));
        }
    }

    /// Adds the refs that were held back, or that did not end up as the sandbox has them.
    fn add_refs(&self, lines: &mut Vec<String>) {
        let name = self.name;
        for change in self.history.refs() {
            let short = short_ref(&change.name);
            if let Some((reason, paths)) = &change.hold {
                let paths: Vec<String> = paths.iter().map(|path| as_typed(path, self.project)).collect();
                let paths = paths.join(" ");
                lines.push(format!(
                    "{short} is held back, as {reason}; to take it: gabion apply {name} -- {paths}"
                ));
            } else if let Action::Diverted(other, why) = &change.action {
                let merge = if change.name.starts_with("refs/notes/") {
                    format!("git notes --ref={short} merge {}", text::escape(other))
                } else {
                    format!("git merge {}", short_ref(other))
                };
                lines.push(format!(
                    "{short} stays where it is, because {why}; to take the sandbox's commits: {merge}"
                ));
            } else if let Action::Kept(why) = &change.action {
                lines.push(format!("{short} is kept although the sandbox deleted it, because {why}"));
            } else if let Action::Rescued(what) = &change.action {
                lines.push(format!("the branch {short} keeps {what}"));
            } else if let Some(branch) = &change.replayed_onto {
                let branch = short_ref(branch);
                lines.push(format!(
                    "the tag {short} stays on the sandbox's own commit, and not on its replayed copy on {branch}"
                ));
            }
        }
    }

    /// Adds the work in git that stays in the sandbox.
    fn add_history_left(&self, lines: &mut Vec<String>) {
        let name = self.name;
        let Some(left) = self.afterwards.map(Changes::count_changes) else { return };
        let enter = format!("gabion start {name} && gabion shell {name}");
        if left.history.unfinished {
            lines.push(format!("an unfinished merge or rebase stays in the sandbox; to finish it: {enter}"));
        } else if left.history.submodule_work {
            lines.push(format!(
                "work in a submodule of a worktree stays in the sandbox; to get at it: {enter}"
            ));
        } else if let Some(history) = describe_history(&left)
            && self.history.refs().is_empty()
            && self.history.failures.is_empty()
        {
            lines.push(format!(
                "git's history stays in the sandbox ({history}); to take it: gabion apply {name}"
            ));
        }
    }
}

fn describe_conflict(change: &Change) -> &'static str {
    if change.is_in_use {
        "is open for writing or locked on the host, and was left alone"
    } else if change.database.is_some() {
        "is a database that changed on the host meanwhile, and was left alone"
    } else if change.host.is_some() {
        "changed on the host meanwhile, and was left alone"
    } else if change.kind == Kind::Modified {
        "was removed on the host meanwhile"
    } else {
        "has no place, as the host has removed or filled its directory meanwhile"
    }
}

/// A path of the project, as the user would type it in the current directory.
fn as_typed(path: &Path, project: &Path) -> String {
    let current = std::env::current_dir().unwrap_or_default();
    let here = below(&current, project).unwrap_or(Path::new(""));
    let shared = here.ancestors().find(|above| is_within(path, above)).unwrap_or(Path::new(""));
    let up = std::iter::repeat_n(Path::new(".."), here.iter().count() - shared.iter().count());
    text::word(up.chain(below(path, shared)).collect::<PathBuf>().as_os_str().as_encoded_bytes())
}
