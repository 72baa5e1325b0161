//! Finds the sandbox that the user means, and asks them what to apply of it.

use std::collections::HashMap;
use std::io::Write;
use std::path::{Path, PathBuf};

use clap::ColorChoice;
use gabion_base::{Error, Result, text};
use gabion_engine::operation::{Answers, find_log, is_log_of_project};
use gabion_engine::report::{self, Colours};
use gabion_engine::sandboxes::{self, StoredSandbox};
use gabion_review::{
    Change, ChangeCounts, Changes, HistoryPlan, Hold, PatchFormat, Prefer, RefChange, Selection,
};
use gabion_store::{Record, Store};

use super::{current_directory, diff};
use crate::{arguments, ask, say};

/// Opens the sandbox that the user named. Returns `None` for one that has run and was not kept.
pub fn named(store: &Store, name: &str) -> Result<Option<StoredSandbox>> {
    let error = match StoredSandbox::open(store, name) {
        Ok(stored) => return Ok(Some(stored)),
        Err(error) => error,
    };
    if store.sandbox(name).is_ok() {
        return Err(error);
    }
    if store.logs().iter().any(|log| log.name == name) {
        return Ok(None);
    }
    if Path::new(name).symlink_metadata().is_ok() {
        return Err(error.fix(format!("put -- before a path: -- {}", text::word(name))));
    }
    Err(error)
}

/// The sandboxes that a command with no name may mean. One that is damaged may be the one, so that is an error.
pub fn candidates(store: &Store) -> Result<Vec<StoredSandbox>> {
    let current = current_directory()?;
    let (readable, damaged) = sandboxes::all(store);
    for name in damaged {
        if find_log(store, Some(&name)).ok().is_none_or(|log| is_log_of_project(&log, &current)) {
            let name = text::escape(&name);
            return Err(Error::new(format!(
                "{name} has a damaged record, and may be the sandbox that you mean"
            ))
            .fix("name one of those that `gabion ls` lists"));
        }
    }
    Ok(sandboxes::of_project(readable, &current))
}

/// The project's one sandbox with something to apply, or the one that the user picks.
pub fn sandbox_to_apply(store: &Store, arguments: &arguments::Apply) -> Result<Option<StoredSandbox>> {
    let wants_ignored = arguments.ignored || !arguments.paths.is_empty();
    let mut found = Vec::new();
    let mut tallies = Vec::new();
    for stored in candidates(store)? {
        let tally = stored.changes().ok().map(|changes| changes.count_changes());
        if tally.is_none_or(|tally| tally.has_work() || (wants_ignored && tally.ignored > 0)) {
            found.push(stored);
            tallies.push(tally);
        }
    }
    let names: Vec<String> = found.iter().map(|stored| stored.sandbox.name.clone()).collect();
    let [.., _, latest] = names.as_slice() else { return Ok(found.pop()) };
    if ask::is_possible()
        && !arguments.format.json
        && let Some(index) = ask_which_sandbox(&names, &tallies)
    {
        return Ok(Some(found.swap_remove(index)));
    }
    Err(Error::new(format!("several sandboxes have changes: {}", names.join(", ")))
        .fix(format!("name one, such as the latest: gabion apply {latest}")))
}

fn ask_which_sandbox(names: &[String], tallies: &[Option<ChangeCounts>]) -> Option<usize> {
    let mut lines = vec!["several sandboxes have changes:".to_owned()];
    for (index, (name, tally)) in names.iter().zip(tallies).enumerate() {
        let changes = tally.as_ref().map_or("unknown".to_owned(), report::describe_tally);
        lines.push(format!("{}. {name}: {changes}", index + 1));
    }
    say::lines(lines);
    let answer = ask::line("        which one?")?;
    (0..names.len()).find(|index| answer == names[*index] || answer == (index + 1).to_string())
}

/// What `apply` asks the user about.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AskAbout {
    HeldBack,
    Everything,
}

/// Shows each selected file and then each repository, and returns what the user agreed to.
pub fn ask_about_changes(
    stored: &StoredSandbox,
    selection: &Selection<'_>,
    about: AskAbout,
) -> Result<Answers> {
    let mut changes = stored.changes()?;
    let history = selection.plan_history(stored.subject(), &mut changes);
    selection.check_paths(&stored.sandbox.name, &changes, &history)?;
    changes.find_renames();
    let mut offered = changes.listed();
    offered.retain(|change| selection.covers(change));

    let is_terminal = rustix::termios::isatty(rustix::stdio::stderr());
    let mut interview = Interview {
        record: &stored.record,
        changes: &changes,
        about,
        colours: Colours(diff::uses_colours(ColorChoice::Auto, is_terminal)),
        takes_the_rest: about == AskAbout::HeldBack,
        answers: Answers::default(),
    };
    if interview.ask_about_files(&offered) {
        interview.ask_about_history(&history);
    }
    let mut answers = interview.answers;
    answers.is_exhaustive = about == AskAbout::Everything;
    answers.named.extend(selection.paths.iter().cloned());
    Ok(answers)
}

struct Interview<'a> {
    record: &'a Record,
    changes: &'a Changes,
    about: AskAbout,
    colours: Colours,
    /// Only what is held back is still asked about.
    takes_the_rest: bool,
    answers: Answers,
}

impl Interview<'_> {
    /// Returns false if the user has quit.
    fn ask_about_files(&mut self, offered: &[&Change]) -> bool {
        // The first answer about a database counts for all of its files, except for those that are held back.
        let mut databases = HashMap::new();
        for change in offered {
            if change.is_renamed_away() || matches!(change.hold, Some(Hold::Always(_))) {
                continue;
            }
            let answer = match &change.database {
                Some(database) if change.hold.is_none() => {
                    *databases.entry(&database.path).or_insert_with(|| self.ask_about_file(change))
                }
                _ => self.ask_about_file(change),
            };
            self.takes_the_rest |= answer == Some('a');
            match answer {
                None | Some('q') => return false,
                Some('n') => {}
                Some('h') => self.answers.accept(change, Some(Prefer::Host)),
                Some('s') => self.answers.accept(change, Some(Prefer::Sandbox)),
                Some(_) => {
                    self.answers.accept(change, None);
                    let is_its_old_name = |old: &&&Change| {
                        Some(&old.path) == change.counterpart.as_ref() && old.is_renamed_away()
                    };
                    if change.counterpart.is_some()
                        && let Some(old) = offered.iter().find(is_its_old_name)
                    {
                        self.answers.accept(old, None);
                    }
                }
            }
        }
        true
    }

    /// Returns the first letter of the answer, or `None` at the end of the input.
    fn ask_about_file(&self, change: &Change) -> Option<char> {
        let needs_answer = change.hold.is_some() || (change.conflict && self.about == AskAbout::Everything);
        if self.takes_the_rest && !needs_answer {
            return Some('y');
        }
        let mut out = std::io::stderr().lock();
        for (_, patch) in self.changes.patches(self.record, &[change]) {
            let _ = self.colours.write_patch(&mut out, &patch, PatchFormat::Readable, "");
        }
        let _ = writeln!(out, "{}{}", report::change_line(change), report::change_notes(change));
        if change.conflict && !change.on_branch {
            let question = "keep the [h]ost's, the [s]andbox's or [b]oth, [n]ot now, [q]uit?";
            ask::choice(question, &["host", "sandbox", "both", "no", "quit"])
        } else if self.about == AskAbout::HeldBack {
            ask::choice("apply this too? [y]es, [n]o:", &["yes", "no"])
        } else {
            ask::choice("apply? [y]es, [n]o, [a]ll the rest, [q]uit:", &["yes", "no", "all", "quit"])
        }
    }

    fn ask_about_history(&mut self, history: &HistoryPlan) {
        // This includes the repositories that have no ref to list, or whose history is refused with an error.
        self.answers.takes_all_history = self.about == AskAbout::HeldBack;
        let mut repositories: Vec<&PathBuf> =
            history.refs().iter().map(|change| &change.repository).collect();
        repositories.sort_unstable();
        repositories.dedup();
        for repository in repositories {
            self.ask_about_repository(history, repository);
        }
    }

    fn ask_about_repository(&mut self, history: &HistoryPlan, repository: &Path) {
        let agrees = |question: &str| ask::choice(question, &["yes", "no"]) == Some('y');
        let is_in_repository = |change: &RefChange| change.repository == repository;
        if !self.takes_the_rest {
            let mut out = std::io::stderr().lock();
            let _ = history.each_content(self.record, is_in_repository, &mut |change, content| {
                self.colours.write_content(&mut out, change, &content, "")
            });
        }
        let mut refs = history.refs();
        refs.retain(|change| is_in_repository(change));
        let mut lines = Vec::new();
        for change in refs.iter().filter(|change| self.about == AskAbout::Everything || change.hold.is_some())
        {
            lines.push(report::ref_line(change));
            lines.extend(report::commit_lines(change));
        }
        say::lines(lines);
        if !self.takes_the_rest && !agrees("apply this history? [y]es, [n]o:") {
            return;
        }
        self.answers.named.push(repository.join(".git"));
        for change in refs {
            let Some((_, approving_paths)) = &change.hold else { continue };
            if approving_paths.iter().all(|path| self.answers.named.contains(path)) {
                continue;
            }
            if agrees(&format!("also {}, which is held back? [y]es, [n]o:", report::short_ref(&change.name)))
            {
                self.answers.named.push(change.path());
            }
        }
    }
}
