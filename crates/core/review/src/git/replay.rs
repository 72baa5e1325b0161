//! Puts a sandbox's commits on top of a branch that the user has moved, as `git rebase` would.
//!
//! Files are merged by the same code as the working tree's, so the branch and the files agree afterwards. The same
//! commits always give the same result, so `apply` makes the very commits that `diff` has shown.

use std::cell::LazyCell;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use gabion_base::Result;
use gabion_policy::paths::is_within;
use gabion_survey::git_objects::ObjectReader;
use gabion_survey::git_refs::TAGS;

use super::attributes;
use super::checkout::Differences;
use super::ref_planner::{Action, RefChange, RefPlanner};
use super::reverted_edits::RevertedEdits;
use super::scratch::{TreeItem, split_item};
use crate::text_merge;

/// The limit on replayed commits, since each needs a few runs of git. A longer history goes on a side branch.
const MAX_REPLAYED_COMMITS: usize = 1000;

impl RefPlanner<'_> {
    /// Replays what `sandbox_tip` has beyond `before` onto `onto`, and returns the new tip. Returns `None` if there is
    /// a merge among the commits, or if one of them conflicts.
    pub fn replay(
        &self,
        before: &str,
        sandbox_tip: &str,
        onto: &str,
        reverted_edits: RevertedEdits,
    ) -> Result<Option<String>> {
        let excluded = [before, onto].map(|id| format!("^{id}"));
        let listing =
            self.git.run(&["rev-list", "--reverse", "--parents", sandbox_tip, &excluded[0], &excluded[1]])?;
        let listing = String::from_utf8_lossy(&listing);
        if listing.lines().count() > MAX_REPLAYED_COMMITS {
            return Ok(None);
        }
        self.git.read_tree(Some(onto))?;
        let mut replay =
            Replay { planner: self, objects: self.git.objects()?, files: self.git.staged()?, reverted_edits };
        let mut tip = onto.to_owned();
        for line in listing.lines() {
            let [commit, parent] = line.split(' ').collect::<Vec<_>>()[..] else { return Ok(None) };
            match replay.replay_commit(commit, parent, &tip)? {
                Some(next) => tip = next,
                None => return Ok(None),
            }
        }
        Ok(Some(tip))
    }

    /// Marks each tag among `refs` whose commit is replayed. As after `git rebase`, it stays on the original.
    pub fn mark_tags_on_replayed_commits(&self, refs: &mut [RefChange]) -> Result<()> {
        let is_new_tag = |change: &RefChange| change.name.starts_with(TAGS) && !change.commits.is_empty();
        if !refs.iter().any(is_new_tag) {
            return Ok(());
        }
        let mut branch_of_original = BTreeMap::new();
        // A replay comes to nothing if the branch has all of its changes already.
        for branch in refs.iter().filter(|change| matches!(change.action, Action::Replayed | Action::Nothing))
        {
            if let Some(before) = self.repo_diff.agreed.branches.get(&branch.name)
                && let Some(Some(sandbox_tip)) = self.repo_diff.refs.get(&branch.name)
                && let Some(tip) = branch.to.as_ref().filter(|tip| *tip != sandbox_tip)
            {
                for original in self.commits(sandbox_tip, &[before.commit.clone(), tip.clone()])? {
                    branch_of_original.insert(original.id, branch.name.clone());
                }
            }
        }
        for tag in refs.iter_mut().filter(|change| is_new_tag(change)) {
            tag.replayed_onto = branch_of_original.get(&tag.commits[0].id).cloned();
        }
        Ok(())
    }
}

/// The state of one replay, from commit to commit.
struct Replay<'a> {
    planner: &'a RefPlanner<'a>,
    objects: ObjectReader,
    /// What the scratch index has, which is the tree of the tip so far.
    files: BTreeMap<PathBuf, TreeItem>,
    reverted_edits: RevertedEdits,
}

impl Replay<'_> {
    /// Replays one commit onto `onto`, and returns the new tip. Returns `None` if it conflicts.
    fn replay_commit(&mut self, commit: &str, parent: &str, onto: &str) -> Result<Option<String>> {
        let git = self.planner.git;
        let differences = git.differences(Some(parent), Some(commit))?;
        let Some(edits) = self.edits(&differences, parent, commit, onto)? else { return Ok(None) };
        // A commit that needs no change stays the same, with its signature.
        let is_unchanged = parent == onto
            && edits.len() == differences.len()
            && differences.iter().all(|(path, [_, new])| edits.get(path) == Some(new));
        // The branch has all of it already. A commit that was empty to begin with is kept, as git keeps it.
        if edits.is_empty() && !differences.is_empty() {
            return Ok(Some(onto.to_owned()));
        }
        for (path, item) in &edits {
            match item {
                Some(item) => self.files.insert(path.clone(), item.clone()),
                None => self.files.remove(path),
            };
        }
        if edits.iter().any(|(path, item)| item.is_some() && self.clashes_with_directory(path)) {
            return Ok(None);
        }
        git.update_index(edits.iter().map(|(path, item)| (path.as_path(), item.as_ref())))?;
        if is_unchanged {
            return Ok(Some(commit.to_owned()));
        }
        let Some(original) = self.objects.read(commit)? else { return Ok(None) };
        git.write_object("commit", &with_new_links(&original, &git.write_tree()?, onto)).map(Some)
    }

    /// Returns what the `differences` between a commit and its parent change in the tip so far, or `None` if they
    /// conflict with it.
    fn edits(
        &mut self,
        differences: &Differences,
        parent: &str,
        commit: &str,
        onto: &str,
    ) -> Result<Option<BTreeMap<PathBuf, Option<TreeItem>>>> {
        let git = self.planner.git;
        let host_renames = LazyCell::new(|| git.renames(parent, onto));
        let sandbox_renames = LazyCell::new(|| git.renames(parent, commit));
        let is_renamed_differently = |path: &Path| match (sandbox_renames.get(path), host_renames.get(path)) {
            (Some(in_sandbox), Some(on_host)) => in_sandbox != on_host,
            _ => false,
        };
        let committed_at =
            |place: &Path| differences.iter().find(|(path, _)| path == place).map(|(_, [_, new])| new);
        let mut edits = BTreeMap::new();
        let mut merges = Vec::new();
        for (path, [old, new]) in differences {
            let current = self.files.get(path).cloned();
            let old = self.version_worked_from(path, old, new)?;
            match (old, current, new.clone()) {
                // Each side has renamed the file, to another place.
                (Some(_), None, None) if is_renamed_differently(path) => return Ok(None),
                (None, None, Some(_)) if self.is_in_removed_directory(path, parent)? => return Ok(None),
                (old, current, new) if current == new || old == new => {}
                (old, current, new) if current == old => {
                    edits.insert(path.clone(), new);
                }
                (Some(old), Some(current), Some(new)) => merges.push((path, [old, current, new])),
                // The commit edits a file that the user has renamed.
                (Some(old), None, Some(new)) => {
                    let place = host_renames.get(path).filter(|place| committed_at(place).is_none());
                    let Some((place, current)) =
                        place.and_then(|place| Some((place, self.files.get(place)?)))
                    else {
                        return Ok(None);
                    };
                    merges.push((place, [old, current.clone(), new]));
                }
                // The commit renames a file that the user has edited.
                (Some(old), Some(current), None) => {
                    let place = sandbox_renames.get(path).filter(|place| !self.files.contains_key(*place));
                    let Some((place, Some(new))) =
                        place.and_then(|place| Some((place, committed_at(place)?)))
                    else {
                        return Ok(None);
                    };
                    edits.insert(path.clone(), None);
                    merges.push((place, [old, current, new.clone()]));
                }
                // Both sides may have renamed one file to this place.
                (None, Some(current), Some(new)) => {
                    let is_origin = |origin: &PathBuf| {
                        sandbox_renames.get(origin) == Some(path) && host_renames.get(origin) == Some(path)
                    };
                    let Some((origin, [old, _])) = differences.iter().find(|(origin, _)| is_origin(origin))
                    else {
                        return Ok(None);
                    };
                    if self.files.contains_key(origin) {
                        return Ok(None);
                    }
                    let Some(old) = old.clone() else { return Ok(None) };
                    merges.push((path, [old, current, new]));
                }
                _ => return Ok(None),
            }
        }
        for (path, items) in merges {
            let Some(merged) = self.planner.merge_items(&mut self.objects, path, items.each_ref())? else {
                return Ok(None);
            };
            if self.files.get(path) != Some(&merged) {
                edits.insert(path.clone(), Some(merged));
            }
        }
        Ok(Some(edits))
    }

    /// Returns what a commit's change to a file counts from. That is its parent's version, unless the commit has swept
    /// up an edit that the user took back. Counted from the version with that edit, the change leaves the edit out.
    fn version_worked_from(
        &mut self,
        path: &Path,
        old: &Option<TreeItem>,
        new: &Option<TreeItem>,
    ) -> Result<Option<TreeItem>> {
        let Some(edited) = self.reverted_edits.get(path).cloned() else { return Ok(old.clone()) };
        let has_edit = match (old, &edited, new) {
            (Some(old), Some(edited), Some(new)) => self
                .planner
                .merge_items(&mut self.objects, path, [old, edited, new])?
                .is_none_or(|merged| merged == *new),
            _ => edited.is_some() == new.is_some(),
        };
        if !has_edit {
            return Ok(old.clone());
        }
        self.reverted_edits.remove(path);
        Ok(edited)
    }

    /// Whether the commit `parent` has a directory above `path` that the user has renamed or removed. The working file
    /// would have no place.
    fn is_in_removed_directory(&mut self, path: &Path, parent: &str) -> Result<bool> {
        let is_missing = |directory: &&Path| {
            self.files
                .range(directory.to_path_buf()..)
                .next()
                .is_none_or(|(next, _)| !is_within(next, directory))
        };
        let directories = path.ancestors().skip(1).filter(|directory| directory.parent().is_some());
        match directories.filter(is_missing).last() {
            Some(outermost) => self.objects.has_directory(parent, outermost),
            None => Ok(false),
        }
    }

    /// Whether a file lies above `path`, or below it.
    fn clashes_with_directory(&self, path: &Path) -> bool {
        let next = self.files.range(path.to_owned()..).nth(1);
        path.ancestors().skip(1).any(|above| self.files.contains_key(above))
            || next.is_some_and(|(next, _)| is_within(next, path))
    }
}

impl RefPlanner<'_> {
    /// Merges one file. `items` are the ancestor, the host's version and the sandbox's. Returns `None` if they
    /// conflict.
    pub fn merge_items(
        &self,
        objects: &mut ObjectReader,
        path: &Path,
        items: [&TreeItem; 3],
    ) -> Result<Option<TreeItem>> {
        let [(old_mode, old), (current_mode, current), (new_mode, new)] = items.map(|item| split_item(item));
        if [old_mode, current_mode, new_mode].iter().any(|mode| !mode.starts_with("100")) {
            return Ok(None);
        }
        let mode = if new_mode == old_mode { current_mode } else { new_mode };
        if old == new || old == current || current == new {
            return Ok(Some(format!("{mode} {}", if old == new { current } else { new })));
        }
        let repository = &self.repo_diff.agreed;
        let attributes =
            attributes::read(self.reviewed, repository, repository.worktrees.first(), &[path.to_owned()]);
        if attributes.get(path).is_some_and(|found| found.is_binary) {
            return Ok(None);
        }
        let old = objects.read(old)?;
        let current = objects.read(current)?;
        let new = objects.read(new)?;
        let (Some(old), Some(current), Some(new)) = (old, current, new) else {
            return Ok(None);
        };
        let Some(merged) = text_merge::merge(&old, &current, &new) else { return Ok(None) };
        Ok(Some(format!("{mode} {}", self.git.write_object("blob", &merged)?)))
    }
}

/// Returns the same commit with another tree and parent. Its signature would no longer be valid, so that is left out.
fn with_new_links(commit: &[u8], tree: &str, parent: &str) -> Vec<u8> {
    let mut rewritten = format!("tree {tree}\nparent {parent}\n").into_bytes();
    let mut is_in_message = false;
    let mut is_dropped = false;
    for line in commit.split_inclusive(|byte| *byte == b'\n') {
        is_in_message |= line == b"\n";
        // A line that starts with a space continues the header above it.
        if !line.starts_with(b" ") {
            is_dropped = [&b"tree "[..], b"parent ", b"gpgsig"].iter().any(|name| line.starts_with(name));
        }
        if is_in_message || !is_dropped {
            rewritten.extend(line);
        }
    }
    rewritten
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_replayed_commit_keeps_its_people_and_message_and_loses_its_signature() {
        let original = "tree a\nparent b\nauthor A\ncommitter C\ngpgsig begin\n \n end\nencoding x\n\ntree of life\n more\n";
        let expected = "tree t\nparent p\nauthor A\ncommitter C\nencoding x\n\ntree of life\n more\n";
        assert_eq!(with_new_links(original.as_bytes(), "t", "p"), expected.as_bytes());
    }
}
