//! Decides what a working tree has checked out afterwards, and brings its index in line with that.

use std::cell::LazyCell;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use gabion_base::{Result, text, tree};
use gabion_policy::paths::below;
use gabion_policy::trusted_later::{self, GIT_CONTROLS};
use gabion_store::{Record, StoredPath, Worktree};
use gabion_survey::git_refs;
use gabion_survey::reftable::Sections;

use super::ref_planner::{Action, RefChange, RefPlanner};
use super::sandbox_view::GitDirectory;
use super::scratch::{TreeItem, split_item};
use super::step::Step;
use super::unreferenced;
use crate::content::{self, MAX_READ_SIZE};
use crate::layered_file::LayeredFile;
use crate::trees::ComparedTrees;

/// The files and refs that a git directory has while a merge, a rebase or the like is under way.
pub(super) const IN_PROGRESS_MARKERS: [&str; 6] =
    ["BISECT_LOG", "CHERRY_PICK_HEAD", "MERGE_HEAD", "REVERT_HEAD", "rebase-apply", "rebase-merge"];

/// Whether a merge, a rebase or the like is under way in the host's git `directory`.
pub(crate) fn has_operation_in_progress(directory: &Path) -> bool {
    let Ok(open) = tree::open_absolute(directory) else { return false };
    let refs =
        git_refs::read_tables(open.as_fd(), Sections::Refs).map(|tables| tables.refs).unwrap_or_default();
    IN_PROGRESS_MARKERS.iter().any(|name| tree::stat(&open, name).is_ok() || refs.contains_key(*name))
}

pub(super) fn head_of(directory: &Path) -> Option<String> {
    git_refs::read_head(tree::open_absolute(directory).ok()?)
}

/// Returns the git directory of each working tree of a repository, with its `HEAD`.
pub(crate) fn heads(common: &Path) -> Vec<(PathBuf, String)> {
    let directories = git_refs::working_trees(common).into_iter();
    directories.filter_map(|directory| head_of(&directory).map(|head| (directory, head))).collect()
}

/// The paths that differ between two commits, each with its old and its new item.
pub(super) type Differences = Vec<(PathBuf, [Option<TreeItem>; 2])>;

/// What a working tree's index needs when another commit is checked out.
#[derive(Default)]
pub(super) struct IndexUpdate {
    pub step: Option<Step>,
    /// The files that the commits change, by their paths on the host.
    pub paths: Vec<PathBuf>,
    /// The new objects that the index will name, and no commit does.
    pub merged_blobs: Vec<String>,
}

/// Plans the changes to one working tree's `HEAD` and index.
pub(super) struct Checkout<'a> {
    pub planner: RefPlanner<'a>,
    pub record: &'a Record,
    pub trees: &'a ComparedTrees,
    pub worktree: &'a Worktree,
    /// The sandbox's `HEAD`.
    pub sandbox_head: &'a str,
    /// The host's `HEAD`. For a new repository it is the sandbox's, if that names a branch.
    pub host_head: String,
}

impl Checkout<'_> {
    /// Holds back what would check out a file that the host trusts later, or clash with what the user has staged.
    /// Returns the change of `HEAD`, if there is one, and the change of the index.
    pub fn decide(&self, refs: &mut [RefChange]) -> Result<(Option<RefChange>, IndexUpdate)> {
        let mut switch = self.decide_switch(refs)?;
        if let Some(moving) = switch.as_mut().filter(|switch| switch.moves()) {
            let update = self.check_out(moving, self.resolve(self.sandbox_head, refs))?;
            if moving.moves() {
                return Ok((switch, update));
            }
        }
        let branch =
            refs.iter_mut().find(|change| self.host_head.strip_prefix("ref: ") == Some(&change.name));
        let mut update = IndexUpdate::default();
        match branch.filter(|branch| branch.moves()) {
            Some(branch) if branch.to.is_none() => branch.action = Action::Kept("you have it checked out"),
            Some(branch) => update = self.check_out(branch, branch.to.clone())?,
            None => {}
        }
        Ok((switch, update))
    }

    /// Plans the index for `change`, which would check out `commit`. The update is empty if the change has to be held
    /// back.
    fn check_out(&self, change: &mut RefChange, commit: Option<String>) -> Result<IndexUpdate> {
        let differences =
            self.planner.git.differences(self.resolve(&self.host_head, &[]).as_deref(), commit.as_deref())?;
        self.hold_if_trusted(change, &differences);
        if !change.moves() || differences.is_empty() {
            return Ok(IndexUpdate::default());
        }
        let update = self.update_index(change, differences)?;
        Ok(if change.moves() { update } else { IndexUpdate::default() })
    }

    /// Returns the commit that `head` stands for on the host, once `refs` have moved.
    fn resolve(&self, head: &str, refs: &[RefChange]) -> Option<String> {
        let Some(name) = head.strip_prefix("ref: ") else {
            return if head.is_empty() { None } else { Some(head.to_owned()) };
        };
        match refs.iter().find(|change| change.name == name && change.moves()) {
            Some(moved) => moved.to.clone(),
            None => self.planner.host.refs.get(name).cloned(),
        }
    }

    /// Whether the sandbox's commits arrive, but not on what the host has checked out afterwards.
    pub fn arrives_elsewhere(&self, switch: Option<&RefChange>, refs: &[RefChange]) -> bool {
        let branch = refs.iter().find(|change| self.sandbox_head.strip_prefix("ref: ") == Some(&change.name));
        if self.planner.repo_diff.is_new
            || switch.into_iter().chain(branch).any(|change| change.hold.is_some())
        {
            return false;
        }
        let head = if switch.is_some_and(RefChange::moves) { self.sandbox_head } else { &self.host_head };
        let is_merged = branch.is_some_and(|branch| {
            matches!(branch.action, Action::Replayed | Action::Kept(_) | Action::Nothing)
        });
        if head == self.sandbox_head && is_merged {
            return false;
        }
        self.resolve(head, refs).as_deref() != self.planner.repo_diff.resolve(self.sandbox_head)
    }

    /// Decides whether the host's `HEAD` follows the sandbox's. Returns `None` if there is no switch to follow.
    fn decide_switch(&self, refs: &[RefChange]) -> Result<Option<RefChange>> {
        let RefPlanner { repo_diff, host, .. } = self.planner;
        if self.sandbox_head == self.worktree.head || self.sandbox_head == self.host_head {
            return Ok(None);
        }
        let mut change = self.planner.change("HEAD", Some(&self.host_head), Some(self.sandbox_head))?;
        let branch = self.sandbox_head.strip_prefix("ref: ");
        let is_as_found = self.host_head == self.worktree.head
            && (repo_diff.agreed.branches.is_empty()
                || self.resolve(&self.host_head, &[]).as_deref()
                    == repo_diff.agreed.resolve(&self.host_head));
        let is_free = (repo_diff.is_new || is_as_found)
            && !has_operation_in_progress(&self.worktree.directory)
            && branch.is_none_or(|branch| !host.pinned.contains_key(branch));
        let held =
            refs.iter().find(|held| Some(held.name.as_str()) == branch).and_then(|held| held.hold.clone());
        if is_free
            && (held.is_some()
                || self.resolve(self.sandbox_head, refs).as_deref() == repo_diff.resolve(self.sandbox_head))
        {
            change.action = Action::Switched;
            change.hold = held;
            if repo_diff.unfinished.contains(&self.worktree.directory) {
                self.planner
                    .hold(&mut change, "the sandbox is in the middle of a rebase, merge or bisection");
            }
        } else if !change.commits.is_empty() {
            change.action = self.planner.divert("HEAD", self.sandbox_head, "you moved it meanwhile");
        }
        Ok(Some(change))
    }

    fn host_has(&self, path: &Path, item: Option<&TreeItem>) -> bool {
        has_item(&self.worktree.root, path, item)
    }

    fn sandbox_has(&self, path: &Path, item: Option<&TreeItem>) -> bool {
        let Ok((area, rest)) = self.trees.area(path) else { return false };
        match (LayeredFile::read(area, rest, MAX_READ_SIZE), item) {
            (LayeredFile::Content(bytes), Some(item)) => content::is_blob(&bytes, split_item(item).1),
            (file, item) => matches!(file, LayeredFile::Gone) && item.is_none(),
        }
    }

    /// Holds `change` back if it would check out a file that the host trusts later, and that the user has not named.
    fn hold_if_trusted(&self, change: &mut RefChange, differences: &Differences) {
        let mut touched = Vec::new();
        let mut approvals = Vec::new();
        let is_trusted = |path: &Path| {
            self.record.trusted.iter().any(|trusted| path.starts_with(trusted) || trusted.starts_with(path))
        };
        let heads: Vec<&PathBuf> =
            differences.iter().map(|(path, _)| path).filter(|path| path.ends_with("HEAD")).collect();
        // Git takes a directory with a `HEAD` for a repository, whatever it is called.
        let is_git_control = |path: &Path| {
            let mut controls = path
                .ancestors()
                .filter(|above| GIT_CONTROLS.iter().chain(&["HEAD"]).any(|name| above.ends_with(name)));
            controls.any(|control| {
                heads.contains(&&control.with_file_name("HEAD"))
                    || self.worktree.root.join(control).with_file_name("HEAD").exists()
            })
        };
        for (path, [_, item]) in differences {
            let whole = self.worktree.root.join(path);
            let is_in =
                |paths: &[PathBuf], inner: &Path| paths.iter().any(|listed| inner.starts_with(listed));
            let approval = match below(&whole, &self.record.workspace)
                .filter(|inner| !is_in(&self.record.withheld, inner))
            {
                None => change.path(),
                Some(inner)
                    if trusted_later::reason(inner).is_some()
                        || is_trusted(inner)
                        || is_git_control(path)
                        || self.trees.has_redacted_copy(self.record, inner) =>
                {
                    // What the user has seen is the sandbox's working file.
                    if self.sandbox_has(inner, item.as_ref()) { inner.to_owned() } else { change.path() }
                }
                Some(_) => continue,
            };
            if self.planner.named.contains(&approval) {
                change.approved_by.push(approval);
            } else if !self.host_has(path, item.as_ref()) {
                touched.push(text::path(path));
                if !approvals.contains(&approval) {
                    approvals.push(approval);
                }
            }
        }
        if let Some(first) = touched.first()
            && !self.planner.named.contains(&change.path())
        {
            let more =
                if touched.len() > 1 { format!(" and {} more", touched.len() - 1) } else { String::new() };
            change.hold = Some((format!("it would check out a change to {first}{more}"), approvals));
        }
    }

    /// Returns the paths that a commit has changed, and that neither side has checked out.
    fn outside_sparse_checkout(&self, differences: &Differences) -> Vec<StoredPath> {
        let directory = GitDirectory::open(self.planner.reviewed, &self.worktree.directory).ok().flatten();
        let index = directory.and_then(|directory| directory.index(&self.planner.repo_diff.config()));
        let entries = unreferenced::entries_of(index.as_ref()).unwrap_or_default();
        // A sparse index has one entry for a whole directory.
        let is_skipped = |path: &Path| {
            path.ancestors().any(|above| entries.get(above).is_some_and(|entry| entry.is_skipped))
        };
        let paths = differences.iter().map(|(path, _)| path);
        paths.filter(|path| is_skipped(path) && self.host_has(path, None)).cloned().map(StoredPath).collect()
    }

    /// Merges what the user has staged with what the commits bring. Left as it is, the index would undo them at the
    /// next commit.
    fn update_index(&self, change: &mut RefChange, differences: Differences) -> Result<IndexUpdate> {
        let staged = self.planner.git.borrow_index(&self.worktree.directory)?;
        let skipped = self.outside_sparse_checkout(&differences);
        let mut objects = self.planner.git.objects()?;
        let mut update = IndexUpdate::default();
        let mut entries = Vec::new();
        let renames = LazyCell::new(|| {
            self.planner.git.staged_renames(&self.resolve(&self.host_head, &[]).unwrap_or_default())
        });
        for (path, [old, new]) in differences {
            update.paths.push(self.worktree.root.join(&path));
            let now = staged.get(&path);
            if now == new.as_ref() {
                continue;
            }
            // The user may have staged a rename of the file that the commits edit.
            if let (Some(old), None, Some(new)) = (&old, now, &new)
                && let Some((place, now)) = renames.get(&path).and_then(|place| staged.get_key_value(place))
                && let Some(item) = self.planner.merge_items(&mut objects, place, [old, now, new])?
            {
                update.merged_blobs.push(split_item(&item).1.to_owned());
                entries.push((StoredPath(place.clone()), Some(now.clone()), Some(item)));
                continue;
            }
            let merged = match (&old, now, &new) {
                _ if now == old.as_ref() => None,
                (Some(old), Some(now), Some(new)) => {
                    self.planner.merge_items(&mut objects, &path, [old, now, new])?
                }
                _ => None,
            };
            if let Some(item) = merged {
                update.merged_blobs.push(split_item(&item).1.to_owned());
                entries.push((StoredPath(path), now.cloned(), Some(item)));
            } else if now == old.as_ref() || self.host_has(&path, now) {
                entries.push((StoredPath(path), now.cloned(), new));
            } else {
                // The staged content is in no working file, so it stays even if the user names the ref.
                self.planner.hold(change, &format!("you have staged other changes to {}", text::path(&path)));
            }
        }
        let directory = StoredPath(self.worktree.directory.clone());
        let common = StoredPath(self.planner.repo_diff.agreed.common.clone());
        Ok(IndexUpdate { step: Some(Step::Index { directory, common, entries, skipped }), ..update })
    }
}

/// Whether the file at `path` in the host's working tree is what `item` says.
pub(super) fn has_item(root: &Path, path: &Path, item: Option<&TreeItem>) -> bool {
    let Ok(root) = tree::open_absolute(root) else { return item.is_none() };
    match item {
        Some(item) => content::read(root.as_fd(), path, MAX_READ_SIZE)
            .is_ok_and(|bytes| content::is_blob(&bytes, split_item(item).1)),
        None => tree::stat(&root, path).is_err(),
    }
}
