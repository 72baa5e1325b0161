//! Decides which of a repository's objects are withheld.
//!
//! All that history leads to is cleared. Of the rest, trees and tags are cleared too, and a blob is cleared once a
//! commit or an index is found to have it at a path that is no secret's.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use gabion_base::{Result, tree};
use gabion_policy::paths::is_within;
use gabion_policy::secret_contents;
use gabion_policy::secrets::{self, Secrecy};
use gabion_store::StoredPath;

use super::classification::{Classification, ClearedObjects};
use super::content_budget::ContentBudget;
use super::files::{self, ObjectGroup, SurveyedFiles};
use super::stand_ins::{self, Script};
use super::{Progress, SecretSearch, as_lines};
use crate::git_objects::ObjectReader;
use crate::git_scratch::{ScratchRepository, parse_listing};
use crate::{contents, git_refs, is_only_certificates, scrub};

const OBJECTS_PER_PROGRESS: u64 = 10_000;
/// Of the secrets in history, the banner names a few and counts no more than this.
const MAX_COMMITTED: usize = 1000;

/// Brings the classification in the file `cache` up to date. `history` has the tips of the repository's history.
pub(super) fn classify(
    search: &SecretSearch<'_>,
    files: &SurveyedFiles<'_>,
    groups: &[ObjectGroup],
    history: BTreeSet<String>,
    cache: &Path,
    progress: Progress<'_>,
) -> Result<Classification> {
    let (classification, cleared) = Classification::load_with_cleared(cache).unwrap_or_default();
    let git = search.scratch()?;
    let objects = RefCell::new(git.objects()?);
    let (git_directory, _) = git_refs::locate(search.worktree);
    let head = git_refs::resolve_head(&git_directory, search.common);
    let mut classifier =
        Classifier { search, git, objects, head, classification, cleared, undecided: BTreeSet::new() };
    // An earlier tip may be gone or damaged, and then nothing is known of what it led to.
    if classifier.has_secret_left_history(&history).unwrap_or(true) {
        classifier.classification = Classification::default();
        classifier.cleared = ClearedObjects::default();
    }
    classifier.clear_history(history, groups, progress)?;

    let mut remaining = BTreeMap::new();
    for group in groups {
        remaining.insert(group.key(), classifier.uncleared_in(group, files)?);
    }
    classifier.clear_all_but_blobs(remaining.values().flatten())?;
    classifier.classify_staged_blobs(files)?;
    classifier.record_uncleared(remaining, files)?;
    classifier.plan_stand_ins(files)?;
    classifier.classification.save(cache, &classifier.cleared)?;
    Ok(classifier.classification)
}

/// The state of one pass over a repository's objects.
struct Classifier<'a> {
    search: &'a SecretSearch<'a>,
    git: ScratchRepository,
    objects: RefCell<ObjectReader>,
    /// The commit that is checked out. What that has of a file is no secret in another version of it.
    head: Option<String>,
    classification: Classification,
    cleared: ClearedObjects,
    /// The blobs that have not been cleared so far.
    undecided: BTreeSet<String>,
}

impl Classifier<'_> {
    /// Whether a secret was history when it was cleared, and may no longer be, as after `git commit --amend`.
    fn has_secret_left_history(&self, history: &BTreeSet<String>) -> Result<bool> {
        if self.classification.history.is_subset(history) {
            return Ok(false);
        }
        let revisions =
            as_lines("", self.classification.history.difference(history)) + &as_lines("^", history);
        let mut has_left = false;
        self.for_each_object(&["--missing=allow-any"], &revisions, |id, path| {
            if !has_left && self.is_secret(id, path) {
                has_left = true;
            }
            Ok(())
        })?;
        Ok(has_left)
    }

    /// Clears every object that `history` leads to. Only the part that no earlier pass has read is read.
    fn clear_history(
        &mut self,
        history: BTreeSet<String>,
        groups: &[ObjectGroup],
        progress: Progress<'_>,
    ) -> Result<()> {
        if !history.is_subset(&self.classification.history) {
            self.read_new_history(&history, count_packed_in(groups), progress)?;
        }
        self.classification.history = history;
        Ok(())
    }

    /// Clears the objects that are new in `history`, and notes the paths at which they hold secrets. `total` is an estimate
    /// of their number.
    fn read_new_history(
        &mut self,
        history: &BTreeSet<String>,
        total: u64,
        progress: Progress<'_>,
    ) -> Result<()> {
        let earlier = &self.classification.history;
        let revisions = as_lines("", history.difference(earlier)) + &as_lines("^", earlier);
        let mut cleared = std::mem::take(&mut self.cleared);
        let mut committed = std::mem::take(&mut self.classification.committed);
        let mut budget = ContentBudget::new(self.search.worktree, &self.git)?;
        let mut done = 0;
        self.for_each_object(&["--missing=allow-any", "--ignore-missing"], &revisions, |id, path| {
            cleared.add(id);
            if committed.len() < MAX_COMMITTED
                && !committed.contains(path)
                && (self.is_hidden_by_name(id, path)
                    || (budget.allows(id, path) && self.has_key_or_token(id, path)))
            {
                committed.insert(StoredPath(path.to_owned()));
            }
            done += 1;
            if done % OBJECTS_PER_PROGRESS == 0 {
                progress(done, total.max(done + 1))?;
            }
            Ok(())
        })?;
        progress(done, done)?;
        cleared.sort();
        self.cleared = cleared;
        self.classification.committed = committed;
        Ok(())
    }

    fn uncleared_in(&self, group: &ObjectGroup, files: &SurveyedFiles<'_>) -> Result<Vec<String>> {
        let mut ids = Vec::new();
        if let Some(withheld) = self.classification.uncleared.get(&group.key()) {
            ids.extend(withheld.iter().filter(|id| !self.cleared.contains(id)).cloned());
        } else {
            files.for_each_object(group, self.git.sha256, |id| {
                if !self.cleared.contains(id) {
                    ids.push(id.to_owned());
                }
            })?;
        }
        Ok(ids)
    }

    /// Clears the trees and tags among `ids`, and the blobs that the commits among them have at harmless paths.
    fn clear_all_but_blobs<'i>(&mut self, ids: impl Iterator<Item = &'i String>) -> Result<()> {
        let earlier = std::mem::take(&mut self.classification.commits);
        let mut asked = String::new();
        for id in ids {
            if earlier.get(id) == Some(&true) {
                self.classification.commits.insert(id.clone(), true);
            } else {
                asked.extend([id, "\n"]);
            }
        }
        if asked.is_empty() {
            return Ok(());
        }
        let commits = self.sort_by_type(&asked)?;
        self.classify_blobs_of(commits)
    }

    /// Asks git for the type of each object, of which `ids` has one on each line. Trees, tags and the empty blob are
    /// cleared, and the commits are returned. Anything else becomes undecided.
    fn sort_by_type(&mut self, ids: &str) -> Result<BTreeSet<String>> {
        let mut commits = BTreeSet::new();
        let answers = self.git.run_with_input(&["cat-file", "--batch-check"], ids.as_bytes())?;
        for answer in String::from_utf8_lossy(&answers).lines() {
            match answer.split(' ').collect::<Vec<_>>()[..] {
                [id, "commit", _] => {
                    commits.insert(id.to_owned());
                }
                [id, "tree" | "tag", _] | [id, "blob", "0"] => self.cleared.add(id),
                [id, ..] => {
                    self.undecided.insert(id.to_owned());
                }
                [] => {}
            }
        }
        Ok(commits)
    }

    /// Decides on each undecided blob that `commits` give a path to, and records those commits as read.
    fn classify_blobs_of(&mut self, commits: BTreeSet<String>) -> Result<()> {
        // During a conflict, git keeps the files with their markers in a tree that no commit has.
        let mut roots = commits.clone();
        for directory in git_refs::working_trees(self.search.common) {
            if let Ok(directory) = tree::open_absolute(&directory)
                && let Some(merged) = git_refs::read_ref(directory.as_fd(), "AUTO_MERGE")
            {
                roots.insert(merged);
            }
        }
        if roots.is_empty() {
            return Ok(());
        }
        let mut named = Vec::new();
        let mut is_complete = true;
        self.cleared.sort();
        // Each commit is read by itself, since the parent of one that nothing leads to may have been pruned.
        self.for_each_object(
            &["--missing=print", "--ignore-missing", "--no-walk"],
            &as_lines("", &roots),
            |id, path| {
                if self.undecided.contains(id) {
                    named.push((id.to_owned(), path.to_owned()));
                } else if !self.cleared.contains(id) && !commits.contains(id) {
                    // The object is missing, or git has written it since the survey.
                    is_complete = false;
                }
                Ok(())
            },
        )?;
        for (id, path) in named {
            self.classify_blob(id, path);
        }
        self.classification.commits.extend(commits.into_iter().map(|id| (id, is_complete)));
        Ok(())
    }

    /// Decides on each undecided blob that an index gives a path to, and records which indexes have secrets.
    fn classify_staged_blobs(&mut self, files: &SurveyedFiles<'_>) -> Result<()> {
        self.classification.staged.clear();
        for directory in files.with_index() {
            if self.undecided.is_empty() {
                break;
            }
            self.git.copy_index_of(&directory)?;
            let entries = self.git.run(&["ls-files", "--stage", "--resolve-undo", "-z"])?;
            for (path, [_, id, _]) in parse_listing(&entries) {
                if !self.undecided.contains(id) {
                    continue;
                }
                let is_secret = self.classify_blob(id.to_owned(), path.clone());
                if is_secret {
                    self.classification
                        .staged
                        .entry(StoredPath(directory.clone()))
                        .or_default()
                        .push(StoredPath(path));
                }
            }
        }
        Ok(())
    }

    /// Of the objects that history does not lead to, by their groups, records the commits and the undecided blobs.
    fn record_uncleared(
        &mut self,
        mut remaining: BTreeMap<String, Vec<String>>,
        files: &SurveyedFiles<'_>,
    ) -> Result<()> {
        self.cleared.sort();
        for ids in remaining.values_mut() {
            ids.retain(|id| self.undecided.contains(id) || self.classification.commits.contains_key(id));
        }
        self.classification.uncleared = remaining;
        self.classification.secrets.retain(|id, _| !self.cleared.contains(id));
        self.classification.private_state = files.private_state(self.classification.has_secrets())?;
        Ok(())
    }

    /// Decides which commits are withheld, and writes the script that makes their stand-ins.
    fn plan_stand_ins(&mut self, files: &SurveyedFiles<'_>) -> Result<()> {
        self.classification.stand_in_script.clear();
        self.classification.withheld_commits.clear();
        if self.classification.has_secrets() {
            let Script { text, unchanged } = stand_ins::plan_script(&self.git, files, &self.classification)?;
            let commits = self.classification.commits.keys();
            self.classification.withheld_commits =
                commits.filter(|id| !unchanged.contains(*id)).cloned().collect();
            self.classification.stand_in_script = text;
        }
        Ok(())
    }

    /// Decides on a blob that was found at `path`, and returns whether it is a secret.
    fn classify_blob(&mut self, id: String, path: PathBuf) -> bool {
        if self.classification.secrets.contains_key(&id) {
            return true;
        }
        if self.is_secret(&id, &path) {
            self.classification.secrets.insert(id, StoredPath(path));
            return true;
        }
        self.cleared.add(&id);
        self.undecided.remove(&id);
        false
    }

    /// Whether a file with this blob's content would be hidden or scrubbed at `path` of the working tree.
    fn is_secret(&self, id: &str, path: &Path) -> bool {
        if self.is_hidden_by_name(id, path) {
            return true;
        }
        let mut objects = self.objects.borrow_mut();
        let Some(blob) = objects.read_blob(id) else {
            return false;
        };
        if self.is_shown(path) || blob.len() as u64 > secret_contents::MAX_SIZE {
            return false;
        }
        let committed = || objects.read_file(self.head.as_ref()?, path).ok()?;
        !contents::new_secrets(path, &blob, committed).is_empty()
    }

    fn has_key_or_token(&self, id: &str, path: &Path) -> bool {
        let Some(blob) = self.objects.borrow_mut().read_blob(id) else {
            return false;
        };
        let is_key_or_token = |found: &secret_contents::SecretMatch| {
            matches!(found.kind, secret_contents::Kind::Key | secret_contents::Kind::Token)
        };
        let worktree = self.search.worktree;
        secret_contents::find(path, &blob).iter().any(is_key_or_token)
            && !self.is_shown(path)
            && !contents::is_in_dependency(&worktree.join(path), worktree)
    }

    fn is_shown(&self, path: &Path) -> bool {
        let absolute = self.search.worktree.join(path);
        self.search.show.iter().any(|shown| is_within(&absolute, shown))
            || self.search.show_patterns.iter().any(|pattern| pattern.covers(&absolute, true))
    }

    /// Whether the name of `path`, or of a directory above it, makes this blob a secret.
    fn is_hidden_by_name(&self, id: &str, path: &Path) -> bool {
        let SecretSearch { worktree, hide, show, link_targets, .. } = self.search;
        let read = || self.objects.borrow_mut().read_blob(id);
        for (depth, part) in path.ancestors().enumerate() {
            let Some(name) = part.file_name() else { break };
            let absolute = worktree.join(part);
            let is_listed = hide.iter().any(|pattern| pattern.matches(&absolute, depth == 0))
                || link_targets.contains(&absolute);
            if is_listed && !show.contains(&absolute) {
                return true;
            }
            let parent = absolute.parent().and_then(Path::file_name).unwrap_or_default();
            let is_secret = match secrets::classify(parent.as_bytes(), name.as_bytes(), depth > 0) {
                None => false,
                Some(_) if self.is_shown(path) => false,
                Some(Secrecy::Secret) => read().is_some(),
                Some(Secrecy::Pem) => read().is_some_and(|blob| !is_only_certificates(&blob)),
                Some(Secrecy::Settings) => {
                    read().is_some_and(|blob| scrub::scrub(&name.to_string_lossy(), &blob) != blob)
                }
            };
            if is_secret {
                return true;
            }
        }
        false
    }

    /// Calls `visit` with each object that `revisions` lead to, and with the first path at which it was found.
    fn for_each_object(
        &self,
        options: &[&str],
        revisions: &str,
        mut visit: impl FnMut(&str, &Path) -> Result<()>,
    ) -> Result<()> {
        let arguments = [&["rev-list", "--objects"], options, &["--stdin"]].concat();
        self.git.for_each_line(&arguments, revisions.as_bytes(), |line| {
            let mut fields = line.splitn(2, |byte| *byte == b' ');
            let id = fields.next().unwrap_or_default();
            let path = fields.next().unwrap_or_default();
            visit(&String::from_utf8_lossy(id), Path::new(OsStr::from_bytes(path)))
        })
    }
}

fn count_packed_in(groups: &[ObjectGroup]) -> u64 {
    let mut total = 0;
    for group in groups {
        if let ObjectGroup::Pack { index } = group {
            total += files::count_packed(index);
        }
    }
    total
}
