//! Merges the files that both sides have changed, where the content of their base can be had.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use gabion_base::{Result, Time, tree};
use gabion_policy::paths::below;
use rustix::fs::{AtFlags, StatxFlags};
use similar::{MergeResolution, TextMergeConfig};

use crate::change::{Change, Changes, ComparedTrees, Hold, Kind};
use crate::content::{self, Fingerprint, MAX_READ_SIZE, is_binary, lines};
use crate::git::{self, Attributes};
use crate::ledger::{Ledger, Texts};
use crate::merge_base::MergeBase;
use crate::{compare, format2};

/// Larger texts are not merged line by line.
pub(crate) const MAX_MERGED_SIZE: usize = 4 << 20;

/// The content of a file's merge base: the version that both sides started from.
pub(crate) struct Ancestor {
    pub bytes: Vec<u8>,
    pub executable: bool,
    pub is_link: bool,
}

impl Ancestor {
    pub fn read(root: BorrowedFd<'_>, path: &Path) -> Option<Self> {
        let file = Fingerprint::of(&tree::stat(root, path).ok()?);
        let bytes = content::read(root, path, MAX_READ_SIZE).ok()?;
        Some(Self { bytes, executable: is_executable(file), is_link: !file.is_file() })
    }

    /// Whether `file`, whose content is `bytes`, equals this version as git would compare them.
    pub fn is(&self, file: Fingerprint, bytes: &[u8]) -> bool {
        self.bytes == bytes
            && self.is_link != file.is_file()
            && (self.is_link || self.executable == is_executable(file))
    }
}

/// The host's or the sandbox's version of a file.
pub(crate) struct SideContent {
    pub file: Fingerprint,
    pub bytes: Vec<u8>,
}

fn is_executable(file: Fingerprint) -> bool {
    file.permissions() & 0o100 != 0
}

/// A conflict between two versions of a text.
pub(crate) struct Unmerged {
    /// The base's content, which is empty if both sides made the file.
    ancestor: Vec<u8>,
    converts_line_ends: bool,
}

/// The three versions of a text that could not be merged.
pub struct ConflictTexts {
    pub ancestor: Vec<u8>,
    pub host: Vec<u8>,
    pub own: Vec<u8>,
    /// The versions have been given LF, and the host's file has CRLF.
    wants_crlf: bool,
}

impl ConflictTexts {
    fn new(versions: [&[u8]; 3], converts_line_ends: bool) -> Self {
        let wants_crlf = converts_line_ends && content::has_crlf(versions[1]);
        let [ancestor, host, own] =
            versions.map(|bytes| if converts_line_ends { content::with_lf(bytes) } else { bytes.to_vec() });
        Self { ancestor, host, own, wants_crlf }
    }

    /// Returns the merged text, with git's markers around each place where the two sides disagree.
    pub fn with_markers(&self, sandbox: &str) -> Vec<u8> {
        let mut merge =
            TextMergeConfig::default().merge_lines(&self.ancestor[..], &self.host[..], &self.own[..]);
        let mut marked = Vec::new();
        // Writing to memory cannot fail.
        let _ = merge.labels("base", "host", sandbox).to_writer(&mut marked);
        marked
    }

    /// Gives `text` the line ends of the host's file.
    pub fn in_style_of_host(&self, text: Vec<u8>) -> Vec<u8> {
        if self.wants_crlf { content::with_line_end(&text, b"\r\n") } else { text }
    }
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
    found.extend(format2::committed(base, &in_git));
    Ok(found)
}

/// Reads bases from wherever a sandbox has them, short of git.
pub(crate) struct AncestorFinder<'a> {
    base: &'a MergeBase<'a>,
    texts: Texts,
    project_copy: Option<OwnedFd>,
    format2_copies: format2::KeptCopies,
}

impl<'a> AncestorFinder<'a> {
    pub fn new(base: &'a MergeBase<'a>) -> Result<Self> {
        Ok(Self {
            base,
            texts: Ledger::texts(base.reviewed)?,
            project_copy: compare::project_copy(base.reviewed),
            format2_copies: format2::KeptCopies::load(base.reviewed),
        })
    }

    pub fn has_format2_copy(&self, path: &Path) -> bool {
        self.base.ledger.base_entry(path).is_none() && self.format2_copies.has(path)
    }

    /// Reads the file that the sandbox started with, whatever the base has become since.
    pub fn in_baseline(&self, path: &Path) -> Option<Ancestor> {
        self.base.with_file_at_start(path, |(parent, name), _| Ancestor::read(parent, name.as_ref()))?
    }

    /// Reads the base of the file at `path`. `text` is what the ledger says of the file's content.
    pub fn find(&self, path: &Path, text: Option<&(String, bool)>) -> Option<Ancestor> {
        if let Some((digest, executable)) = text
            && let Some(bytes) = self.texts.get(digest)
        {
            return Some(Ancestor { bytes: bytes.to_vec(), executable: *executable, is_link: false });
        }
        if let Some(found) =
            self.base.with_baseline_file(path, |(parent, name), _| Ancestor::read(parent, name.as_ref()))
        {
            return found;
        }
        if self.base.ledger.base_entry(path).is_some() {
            return None;
        }
        match &self.project_copy {
            Some(copy) => Ancestor::read(copy.as_fd(), path),
            None => self.format2_copies.ancestor(path),
        }
    }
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
    if ancestor.is_none_or(|ancestor| ancestor.executable != is_executable(own)) {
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

fn are_texts(versions: [&[u8]; 3]) -> bool {
    versions.iter().all(|bytes| !is_binary(bytes) && bytes.len() <= MAX_MERGED_SIZE)
}

/// Merges two versions of a file line by line. Returns `None` if they conflict.
pub(crate) fn merge(ancestor: &[u8], theirs: &[u8], ours: &[u8]) -> Option<Vec<u8>> {
    if ancestor == theirs || ancestor == ours {
        return Some(if ancestor == ours { theirs } else { ours }.to_vec());
    }
    if !are_texts([ancestor, theirs, ours]) {
        return None;
    }
    let merge = TextMergeConfig::default().merge_lines(ancestor, ours, theirs);
    let mut merged = Vec::new();
    for region in merge.regions() {
        let lines: Vec<&[u8]> = match region.resolution() {
            MergeResolution::Conflict => return None,
            MergeResolution::Theirs => {
                region.theirs_range().filter_map(|line| merge.theirs_line(line)).collect()
            }
            _ => region.ours_range().filter_map(|line| merge.ours_line(line)).collect(),
        };
        // A last line without its end must not be joined to what the other side put after it.
        if !lines.is_empty() && merged.last().is_some_and(|last| !b"\r\n".contains(last)) {
            return None;
        }
        merged.extend(lines.concat());
    }
    Some(merged)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn edits_apart_are_merged_and_edits_together_are_not() {
        let merged = |theirs: &str, ours: &str| merge(b"a\nb\nc\nd\n", theirs.as_bytes(), ours.as_bytes());
        assert_eq!(merged("A\nb\nc\nd\n", "a\nb\nc\nD\ne").unwrap(), b"A\nb\nc\nD\ne");
        assert_eq!(merged("b\nc\nd\n", "b\nc\nD\n").unwrap(), b"b\nc\nD\n");
        assert_eq!(merged("a\nB\nc\nd\n", "a\nbee\nc\nd\n"), None);
        assert_eq!(merged("a\nb\nc\nd\nhost\n", "a\nb\nc\nd\nsandbox\n"), None);
        assert_eq!(merged("a\nb\nc\nd", "a\nb\nc\nd\ne\n"), None);
        assert_eq!(merged("A\0\nb\nc\nd\n", "a\nb\nc\nD\n"), None);
    }
}
