//! Writes the parts of a diff: the list of changes, their patches, and the content of commits.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use gabion_base::text::{self, count};
use gabion_policy::paths::is_within;
use gabion_review::{Change, Changes, FilePatch, HistoryPlan, IgnoredFiles, Kind, PatchFormat, Selection};
use gabion_store::Record;

use super::colours::{BOLD, CYAN, Colours, GREEN, PLAIN, RED, YELLOW};
use super::{ChangeInfo, DiffJson, RefInfo, change_line, change_notes, commit_lines, ref_line};

const MAX_BAR_WIDTH: usize = 40;
const MAX_NAME_WIDTH: usize = 60;

/// A change whose patch has been written, with the digest of its new content.
type WrittenPatch = (Change, Option<String>);

pub(crate) struct DiffReport<'a> {
    record: &'a Record,
    changes: &'a Changes,
    history: &'a HistoryPlan,
    selection: &'a Selection<'a>,
    colours: Colours,
    /// The changes that get a line each.
    listed: Vec<&'a Change>,
    /// The ignored directories that get one line for all of their files, and how many files each has.
    folded: BTreeMap<&'a Path, usize>,
    /// If this is set, it gets each patch that is written.
    pub written: Option<RefCell<Vec<WrittenPatch>>>,
}

impl<'a> DiffReport<'a> {
    pub fn new(
        record: &'a Record,
        changes: &'a Changes,
        history: &'a HistoryPlan,
        selection: &'a Selection<'a>,
        colours: Colours,
    ) -> Self {
        let is_chosen = |path: &PathBuf| {
            selection.paths.is_empty() || selection.paths.iter().any(|chosen| is_within(path, chosen))
        };
        let mut listed = changes.listed();
        listed.retain(|change| is_chosen(&change.path) || change.counterpart.as_ref().is_some_and(is_chosen));
        Self { record, changes, history, selection, colours, listed, folded: BTreeMap::new(), written: None }
    }

    /// Counts the files of each ignored directory that was not asked for, instead of listing them.
    pub fn fold_ignored_directories(&mut self) {
        for change in std::mem::take(&mut self.listed) {
            match &change.ignored {
                Some(root) if *root != change.path && !self.shows_ignored(root) => {
                    *self.folded.entry(root).or_default() += 1;
                }
                _ => self.listed.push(change),
            }
        }
    }

    fn shows_ignored(&self, root: &Path) -> bool {
        self.selection.ignored == IgnoredFiles::All
            || self.selection.paths.iter().any(|path| is_within(path, root))
    }

    fn note_written(&self, change: &Change, patch: &FilePatch) {
        if let Some(written) = &self.written {
            written.borrow_mut().push((change.clone(), patch.new_digest()));
        }
    }

    /// The changes whose content is shown.
    pub fn with_content(&self) -> Vec<&'a Change> {
        let is_shown = |change: &&Change| change.ignored.as_ref().is_none_or(|root| self.shows_ignored(root));
        self.listed.iter().copied().filter(is_shown).collect()
    }

    /// Whether `apply` would write this change to the project's files.
    fn is_applied(&self, change: &Change) -> bool {
        !self.selection.holds_back(change) && !change.conflict && !change.on_branch
    }

    pub fn json(&self, name: &str) -> DiffJson {
        DiffJson {
            name: Some(name.to_owned()),
            changes: self.listed.iter().copied().map(ChangeInfo::new).collect(),
            commits: self.history.commit_count(),
            history: self.history.refs().into_iter().map(RefInfo::new).collect(),
        }
    }

    pub fn write_title(&self, out: &mut dyn Write, title: &str) -> io::Result<()> {
        writeln!(out, "{}", self.colours.paint(BOLD, title))
    }

    pub fn write_names(&self, out: &mut dyn Write) -> io::Result<()> {
        for change in &self.listed {
            writeln!(out, "{}", text::path(&change.path))?;
        }
        for root in self.folded.keys() {
            writeln!(out, "{}/", text::path(root))?;
        }
        Ok(())
    }

    /// Writes a line for each change, ignored directory, ref and commit.
    pub fn write_list(&self, out: &mut dyn Write) -> io::Result<()> {
        for change in self.listed.iter().filter(|change| !change.is_renamed_away()) {
            let colour = match change.kind {
                Kind::Deleted => RED,
                Kind::Added if change.counterpart.is_none() => GREEN,
                _ => PLAIN,
            };
            let notes = self.colours.paint(YELLOW, &change_notes(change));
            writeln!(out, "{}{notes}", self.colours.paint(colour, &change_line(change)))?;
        }
        self.write_folded_and_refs(out)
    }

    fn write_folded_and_refs(&self, out: &mut dyn Write) -> io::Result<()> {
        for (root, files) in &self.folded {
            writeln!(out, "{:8}  {}/  ({})", "ignored", text::path(root), count(*files, "file"))?;
        }
        for change in self.history.refs() {
            let colour = if change.hold.is_some() { YELLOW } else { CYAN };
            writeln!(out, "{}", self.colours.paint(colour, &ref_line(change)))?;
            for line in commit_lines(change) {
                writeln!(out, "{line}")?;
            }
        }
        Ok(())
    }

    /// Writes the patches for a person, with all control characters escaped.
    pub fn write_readable_patches(&self, out: &mut dyn Write) -> io::Result<()> {
        for (change, patch) in self.changes.patches(self.record, &self.with_content()) {
            self.note_written(change, &patch);
            writeln!(out)?;
            self.colours.write_patch(out, &patch, PatchFormat::Readable, "")?;
        }
        Ok(())
    }

    /// Writes a patch for `git apply`. What `apply` would leave alone, and what is hard to read, is shown behind `#`.
    pub fn write_commented_patch(&self, out: &mut dyn Write) -> io::Result<()> {
        let shown = self.with_content();
        if !shown.is_empty() {
            writeln!(out)?;
        }
        for (change, patch) in self.changes.patches(self.record, &shown) {
            let is_in_patch = self.is_applied(change) && patch.is_complete();
            if !is_in_patch || patch.is_disguised() {
                self.colours.write_patch(out, &patch, PatchFormat::Readable, "# ")?;
            }
            if is_in_patch {
                self.colours.write_patch(out, &patch, PatchFormat::Exact, "")?;
            }
        }
        Ok(())
    }

    /// Writes a patch for `git apply`, and nothing else. `tell` hears of each change that `apply` would leave alone.
    /// Returns the paths of the files that are too large for a patch.
    pub fn write_bare_patch(&self, out: &mut dyn Write, tell: &dyn Fn(String)) -> io::Result<Vec<String>> {
        let mut too_large = Vec::new();
        for (change, patch) in self.changes.patches(self.record, &self.with_content()) {
            if !self.is_applied(change) {
                tell(format!("not in the patch: {}{}", text::path(&change.path), change_notes(change)));
            } else if patch.is_complete() {
                self.note_written(change, &patch);
                self.colours.write_patch(out, &patch, PatchFormat::Exact, "")?;
            } else {
                too_large.push(text::path(&change.path));
            }
        }
        Ok(too_large)
    }

    /// Writes the text and the patches of each commit, tag and stash, with `prefix` before each line.
    pub fn write_history(&self, out: &mut dyn Write, prefix: &str) -> io::Result<()> {
        self.history.each_content(self.record, |_| true, &mut |change, content| {
            self.colours.write_content(out, change, &content, prefix)
        })
    }

    /// Writes the list of changes as `git diff --stat` does.
    pub fn write_line_counts(&self, out: &mut dyn Write) -> io::Result<()> {
        // A binary file has no counts.
        let mut counts: BTreeMap<&PathBuf, Option<(usize, usize)>> = BTreeMap::new();
        let shown = self.with_content();
        for (change, patch) in self.changes.patches(self.record, &shown) {
            counts.insert(&change.path, patch.line_counts());
        }
        let mut total_added = 0;
        let mut total_removed = 0;
        let mut lines_in_full_bar = MAX_BAR_WIDTH;
        for (added, removed) in counts.values().flatten() {
            total_added += added;
            total_removed += removed;
            lines_in_full_bar = lines_in_full_bar.max(added + removed);
        }
        let bar = |colour: &str, sign: &str, lines: usize| {
            self.colours.paint(colour, &sign.repeat((lines * MAX_BAR_WIDTH).div_ceil(lines_in_full_bar)))
        };

        let rows: Vec<&Change> =
            self.listed.iter().copied().filter(|change| !change.is_renamed_away()).collect();
        let widest = rows.iter().map(|change| change_line(change).chars().count()).max();
        let width = widest.unwrap_or(0).min(MAX_NAME_WIDTH);
        for change in &rows {
            let size = match counts.get(&change.path) {
                Some(Some((added, removed))) => {
                    format!("{:5} {}{}", added + removed, bar(GREEN, "+", *added), bar(RED, "-", *removed))
                }
                Some(None) => "binary".to_owned(),
                None => String::new(),
            };
            let notes = self.colours.paint(YELLOW, &change_notes(change));
            writeln!(out, "{:width$} | {}{notes}", change_line(change), size.trim_end())?;
        }
        self.write_folded_and_refs(out)?;
        if !rows.is_empty() {
            let files = count(rows.len(), "file");
            let insertions = count(total_added, "insertion");
            let deletions = count(total_removed, "deletion");
            writeln!(out, "{files} changed, {insertions}(+), {deletions}(-)")?;
        }
        Ok(())
    }
}
