//! Merges the files that both sides have changed, where the content of their base can be had.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use gabion_base::{Result, Time, tree};
use gabion_policy::paths::below;
use rustix::fs::{AtFlags, StatxFlags};

use crate::ancestor::Ancestor;
use crate::ancestor_finder::AncestorFinder;
use crate::change::{Change, Hold, Kind};
use crate::change_list::Changes;
use crate::content::{Fingerprint, MAX_READ_SIZE, is_binary, lines};
use crate::git::{self, Attributes};
use crate::merge_base::MergeBase;
use crate::text_merge::{ConflictTexts, MAX_MERGED_SIZE, Unmerged, are_texts, merge};
use crate::trees::ComparedTrees;

/// The host's or the sandbox's version of a file.
pub(crate) struct SideContent {
    pub file: Fingerprint,
    pub bytes: Vec<u8>,
}

impl Changes {
    /// Whether `conflict` is between two versions of a text, which the user could merge by hand.
    pub fn is_between_texts(&self, conflict: &Change) -> bool {
        self.unmerged.contains_key(&conflict.path)
    }

    /// Returns `None` unless the change is a conflict between two versions of a text.
    pub fn conflict_texts(&self, change: &Change) -> Option<ConflictTexts> {
        let unmerged = self.unmerged.get(&change.path)?;
        if change.kind == Kind::Deleted {
            return None;
        }
        let limit = MAX_MERGED_SIZE as u64;
        let host = self.trees.read_host_file(change, limit).ok()?;
        let own = self.trees.read_sandbox_file(change, limit).ok()?;
        Some(ConflictTexts::new([&unmerged.ancestor, &host, &own], unmerged.converts_line_ends))
    }

    /// Asks `resolve` about each conflict. A text that it returns takes the place of the sandbox's version.
    pub fn resolve_conflicts(&mut self, resolve: impl Fn(&Self, &Change) -> Option<Vec<u8>>) {
        for index in 0..self.all.len() {
            let change = &self.all[index];
            if let Some(host) = change.host
                && change.conflict
                && !change.is_in_use
                && let Some(text) = resolve(self, change)
            {
                self.all[index].merged = Some((text, host.permissions()));
            }
        }
    }
}

/// Merges the conflicts in `all`, and removes the changes that turn out to change nothing. Returns the conflicts that
/// remain between two versions of a text. `renamed_ancestors` has the bases that lay at another path.
pub(crate) fn reconcile(
    base: &MergeBase<'_>,
    trees: &ComparedTrees,
    all: &mut Vec<Change>,
    renamed_ancestors: BTreeMap<PathBuf, Ancestor>,
) -> Result<BTreeMap<PathBuf, Unmerged>> {
    let may_be_merged = |change: &Change| {
        change.conflict
            && !change.is_directory
            && change.database.is_none()
            && !matches!(change.hold, Some(Hold::Always(_)))
    };
    let conflicts: Vec<&Change> = all.iter().filter(|change| may_be_merged(change)).collect();
    let mut unmerged = BTreeMap::new();
    if conflicts.is_empty() {
        return Ok(unmerged);
    }
    let on_both_sides = conflicts.iter().filter(|change| change.host.is_some() && change.own.is_some());
    let attributes = attributes_of(base, on_both_sides.map(|change| change.path.as_path()));
    let mut ancestors = ancestors(base, &conflicts)?;
    ancestors.extend(renamed_ancestors);
    all.retain_mut(|change| {
        if !may_be_merged(change) {
            return true;
        }
        let attributes = attributes.get(&change.path).copied().unwrap_or_default();
        let ancestor = ancestors.get(&change.path);
        FileMerger { trees, ancestor, attributes, lacks_baseline: base.lacks_baseline() }
            .merge_change(change, &mut unmerged)
    });
    Ok(unmerged)
}

/// Returns git's attributes for each of these files.
fn attributes_of<'p>(
    base: &MergeBase<'_>,
    files: impl Iterator<Item = &'p Path>,
) -> BTreeMap<PathBuf, Attributes> {
    let workspace = &base.reviewed.record.workspace;
    let mut by_worktree = BTreeMap::new();
    for file in files {
        if let Some((repository, worktree)) = base.worktree_of(file) {
            let (.., paths) = by_worktree.entry(&worktree.root).or_insert((repository, worktree, Vec::new()));
            paths.extend(below(&workspace.join(file), &worktree.root).map(Path::to_owned));
        }
    }
    let mut found = BTreeMap::new();
    for (repository, worktree, paths) in by_worktree.into_values() {
        for (path, attributes) in git::read_attributes(base.reviewed, repository, Some(worktree), &paths) {
            if let Some(path) = below(&worktree.root.join(path), workspace) {
                found.insert(path.to_owned(), attributes);
            }
        }
    }
    found
}

/// Returns the base of each of the `conflicts`, where its content can be had.
pub(crate) fn ancestors(base: &MergeBase<'_>, conflicts: &[&Change]) -> Result<BTreeMap<PathBuf, Ancestor>> {
    let finder = AncestorFinder::new(base)?;
    let mut found = BTreeMap::new();
    let mut in_git = Vec::new();
    for change in conflicts {
        let Some(file) = change.base_entry.file() else { continue };
        if let Some(ancestor) = finder.find(&change.path, file.text.as_ref()) {
            found.insert(change.path.clone(), ancestor);
        } else if let Some(commit) = &file.commit
            && !finder.has_format2_copy(&change.path)
        {
            in_git.push((change.path.as_path(), commit.as_str()));
        }
    }
    found.extend(committed_ancestors(base, &in_git));
    Ok(found)
}

/// Reads each path of the project from the commit that goes with it, for a sandbox of state format 2. Without git or
/// that commit, a path has no base.
fn committed_ancestors(base: &MergeBase<'_>, wanted: &[(&Path, &str)]) -> Vec<(PathBuf, Ancestor)> {
    let workspace = &base.reviewed.record.workspace;
    let mut by_commit: BTreeMap<(&Path, &Path, &str), Vec<PathBuf>> = BTreeMap::new();
    for (path, commit) in wanted {
        if let Some((repository, worktree)) = base.worktree_of(path) {
            let tracked = below(&workspace.join(path), &worktree.root).map(Path::to_owned);
            by_commit.entry((&repository.common, &worktree.root, commit)).or_default().extend(tracked);
        }
    }
    let mut found = Vec::new();
    for ((common, root, commit), paths) in by_commit {
        for (path, ancestor) in
            git::committed_files(base.reviewed, common, commit, &paths).unwrap_or_default()
        {
            if let Some(path) = below(&root.join(path), workspace) {
                found.push((path.to_owned(), ancestor));
            }
        }
    }
    found
}

/// Merges one file.
struct FileMerger<'a> {
    trees: &'a ComparedTrees,
    ancestor: Option<&'a Ancestor>,
    attributes: Attributes,
    /// The sandbox had no baseline, so it may have seen the user's edit.
    lacks_baseline: bool,
}

impl FileMerger<'_> {
    /// Merges `change` if it can, and otherwise leaves it a conflict. Returns false if there turns out to be nothing to
    /// apply.
    fn merge_change(&self, change: &mut Change, unmerged: &mut BTreeMap<PathBuf, Unmerged>) -> bool {
        let trees = self.trees;
        let ours = change.own.and_then(|file| {
            Some(SideContent { file, bytes: trees.read_sandbox_file(change, MAX_READ_SIZE).ok()? })
        });
        let theirs = change.host.and_then(|file| {
            Some(SideContent { file, bytes: trees.read_host_file(change, MAX_READ_SIZE).ok()? })
        });
        let is_ancestor = |side: &Option<SideContent>| match (side, self.ancestor) {
            (Some(side), Some(ancestor)) => ancestor.is(side.file, &side.bytes),
            _ => false,
        };
        // The sandbox has the base's content. If it wrote that after the user's edit, it may have meant to take the
        // edit back.
        if is_ancestor(&ours) {
            return self.lacks_baseline && !is_ancestor(&theirs) && is_newer_than_host_edit(trees, change);
        }
        let is_untouched = is_ancestor(&theirs);
        let (ours, theirs) = match (ours, theirs) {
            (Some(ours), Some(theirs)) if ours.file.is_file() && theirs.file.is_file() => (ours, theirs),
            _ => {
                change.conflict = !is_untouched;
                return true;
            }
        };
        let SideContent { file: own, bytes: ours } = ours;
        let SideContent { file: host, bytes: theirs } = theirs;
        let ancestor = self.ancestor.filter(|ancestor| !ancestor.is_link);
        let mut merged = ancestor
            .and_then(|ancestor| merge_as_git_would(self.attributes, [&ancestor.bytes, &theirs, &ours]));
        if merged.is_none()
            && self.lacks_baseline
            && is_newer_than_host_edit(trees, change)
            && is_copied_up_from_host(trees, change)
            && has_all_lines_of(&ours, &theirs)
        {
            merged = Some(ours.clone());
        }
        let Some(bytes) = merged else {
            let ancestor = ancestor.map(|ancestor| ancestor.bytes.clone()).unwrap_or_default();
            if !self.attributes.is_binary && are_texts([&ancestor, &theirs, &ours]) {
                let converts_line_ends = self.attributes.converts_line_ends;
                unmerged.insert(change.path.clone(), Unmerged { ancestor, converts_line_ends });
            }
            return true;
        };
        let mode = merged_mode(ancestor, host, own);
        let is_change = bytes != theirs || mode != host.permissions();
        change.conflict = false;
        let differs_from_sandbox = !is_untouched || mode != own.permissions();
        change.merged = if differs_from_sandbox { Some((bytes, mode)) } else { None };
        is_change
    }
}

/// Merges the host's and the sandbox's versions of a file, which has the attributes of `path`. Returns the content and
/// mode.
pub(crate) fn merge_files(
    base: &MergeBase<'_>,
    path: &Path,
    ancestor: &Ancestor,
    host: SideContent,
    own: SideContent,
) -> Option<(Vec<u8>, u32)> {
    if ancestor.is_link {
        return None;
    }
    let attributes = attributes_of(base, [path].into_iter()).remove(path).unwrap_or_default();
    let merged = merge_as_git_would(attributes, [&ancestor.bytes, &host.bytes, &own.bytes])?;
    Some((merged, merged_mode(Some(ancestor), host.file, own.file)))
}

/// Returns the host's mode, with the sandbox's execute bits unless it is known to have left those alone.
fn merged_mode(ancestor: Option<&Ancestor>, host: Fingerprint, own: Fingerprint) -> u32 {
    if ancestor.is_none_or(|ancestor| ancestor.executable != own.is_executable()) {
        host.permissions() & !0o111 | own.permissions() & 0o111
    } else {
        host.permissions()
    }
}

fn merge_as_git_would(attributes: Attributes, versions: [&[u8]; 3]) -> Option<Vec<u8>> {
    let [ancestor, theirs, ours] = versions;
    if attributes.is_binary && ancestor != theirs && ancestor != ours {
        return None;
    }
    let merged = merge(ancestor, theirs, ours);
    if merged.is_some() || !attributes.converts_line_ends || !are_texts(versions) {
        return merged;
    }
    // One side's editor has changed the line ends, which git does not count as a change.
    let texts = ConflictTexts::new(versions, true);
    merge(&texts.ancestor, &texts.host, &texts.own).map(|merged| texts.in_style_of_host(merged))
}

/// Whether `ours` has every line of `theirs`, in order, so that taking it loses nothing of the user's.
fn has_all_lines_of(ours: &[u8], theirs: &[u8]) -> bool {
    let mut own = lines(ours).into_iter();
    !is_binary(theirs)
        && !theirs.is_empty()
        && lines(theirs).into_iter().all(|line| own.any(|found| found == line))
}

/// Whether the sandbox's file came into being after the user's last edit.
fn is_newer_than_host_edit(trees: &ComparedTrees, change: &Change) -> bool {
    let times = || -> Option<bool> {
        let (layer, path) = trees.locate_sandbox_file(change).ok()?;
        let own =
            rustix::fs::statx(tree::open_file(layer, path).ok()?, "", AtFlags::EMPTY_PATH, StatxFlags::BTIME)
                .ok()?;
        let born =
            Time(own.stx_btime.tv_sec.saturating_mul(1_000_000_000) + i64::from(own.stx_btime.tv_nsec));
        let host = tree::stat(trees.project().ok()?, &change.path).ok()?;
        // A copy that a snapshot made is born late, but keeps the time of its last write.
        Some(born.min(change.own?.time_and_size().0) >= Time::changed(&host))
    };
    times().unwrap_or(false)
}

/// Whether the overlay made the sandbox's file by copying the host's. One that a program made, or that came from a
/// layer, may have any age's content.
fn is_copied_up_from_host(trees: &ComparedTrees, change: &Change) -> bool {
    let check = || -> Option<bool> {
        let (layer, path) = trees.locate_sandbox_file(change).ok()?;
        let (area, _) = trees.area(&change.path).ok()?;
        let is_copied_up = rustix::fs::fgetxattr(
            tree::open_file(layer, path).ok()?,
            gabion_base::whiteout::ORIGIN,
            &mut [0_u8; 0],
        )
        .is_ok();
        Some(is_copied_up && area.descend(path.parent()?).ok()?.count(path.file_name()?) == 1)
    };
    check().unwrap_or(false)
}
