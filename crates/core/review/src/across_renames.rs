//! Merges a file that one side has renamed and the other has edited, as git would. Path by path, that looks like an
//! edit on one side and a deletion on the other. A file that both sides have renamed alike looks like two new files.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};

use gabion_base::{Result, tree};
use gabion_policy::{secrets, trusted_later};
use gabion_survey::EntryKind as FileKind;
use gabion_survey::git_ignore::IgnoreRules;
use rustix::fs::FileType;

use crate::ancestor::Ancestor;
use crate::ancestor_finder::AncestorFinder;
use crate::change::{Change, Kind};
use crate::content::{self, Fingerprint, MAX_READ_SIZE};
use crate::layered_file::LayeredFile;
use crate::ledger::BaseEntry;
use crate::merge::{self, SideContent};
use crate::merge_base::{HostDirectory, MergeBase};
use crate::renames::{self, Candidate};
use crate::trees::ComparedTrees;
use crate::{database_files, new_secrets};

/// Resolves the conflicts in `all` that turn out to be a rename on one side and an edit on the other.
pub(crate) fn merge(
    base: &MergeBase<'_>,
    trees: &ComparedTrees,
    project: BorrowedFd<'_>,
    all: &mut [Change],
) -> Result<()> {
    // Without a baseline, nothing says which of the host's files are new.
    if base.lacks_baseline() {
        return Ok(());
    }
    if all.iter().any(is_edited_on_host) {
        follow_sandbox_renames(base, trees, all)?;
    }
    if all.iter().any(is_gone_from_host) {
        follow_host_renames(base, trees, project, all)?;
    }
    Ok(())
}

/// Whether the sandbox has deleted a file that the user has edited.
fn is_edited_on_host(change: &Change) -> bool {
    change.kind == Kind::Deleted && change.conflict && change.database.is_none() && change.may_be_renamed()
}

/// Whether the sandbox has edited a file that the user has deleted.
fn is_gone_from_host(change: &Change) -> bool {
    change.kind == Kind::Modified && change.conflict && change.database.is_none() && change.may_be_renamed()
}

/// Some files that may be halves of renames, each with the index of its change.
#[derive(Default)]
struct CandidateList<'a> {
    indexes: Vec<usize>,
    files: Vec<Candidate<'a>>,
}

/// Merges the user's edits into the files that the sandbox has renamed, so that the old paths can be deleted.
fn follow_sandbox_renames(base: &MergeBase<'_>, trees: &ComparedTrees, all: &mut [Change]) -> Result<()> {
    let ancestors =
        merge::ancestors(base, &all.iter().filter(|change| is_edited_on_host(change)).collect::<Vec<_>>())?;
    let mut gone = CandidateList::default();
    let mut added = CandidateList::default();
    for (index, change) in all.iter().enumerate().filter(|(_, change)| change.may_be_renamed()) {
        let (list, candidate) = match (change.kind, ancestors.get(&change.path)) {
            (Kind::Deleted, Some(ancestor)) => (&mut gone, candidate_for(&change.path, ancestor)),
            _ if change.conflict || change.database.is_some() => continue,
            (Kind::Deleted, None) => (&mut gone, Candidate::of(change, trees)),
            _ => (&mut added, Candidate::of(change, trees)),
        };
        list.indexes.push(index);
        list.files.push(candidate);
    }
    let pairs = without_ambiguous(renames::pair(&gone.files, &added.files), &added.files);
    let pairs: Vec<(usize, usize)> =
        pairs.into_iter().map(|(old, new)| (gone.indexes[old], added.indexes[new])).collect();
    drop(gone);
    drop(added);

    for (old, new) in pairs {
        let merged = || {
            let host = SideContent {
                file: all[old].host?,
                bytes: trees.read_host_file(&all[old], MAX_READ_SIZE).ok()?,
            };
            let own = SideContent {
                file: all[new].own?,
                bytes: trees.read_sandbox_file(&all[new], MAX_READ_SIZE).ok()?,
            };
            merge::merge_files(base, &all[old].path, ancestors.get(&all[old].path)?, host, own)
        };
        if let Some(merged) = merged() {
            all[new].merged = Some(merged);
            all[old].conflict = false;
            renames::link(all, old, new);
        }
    }
    Ok(())
}

/// Drops the pairs whose new file has a twin that is in no pair, since an edit could belong in either.
fn without_ambiguous(mut pairs: Vec<(usize, usize)>, new: &[Candidate<'_>]) -> Vec<(usize, usize)> {
    let paired: HashSet<usize> = pairs.iter().map(|(_, index)| *index).collect();
    let sizes: HashSet<u64> = paired.iter().map(|index| new[*index].size).collect();
    let digest_of = |file: &Candidate<'_>| (file.read)().map(|content| gabion_base::digest(&content));
    let others =
        new.iter().enumerate().filter(|(index, file)| !paired.contains(index) && sizes.contains(&file.size));
    let twins: HashSet<String> = others.filter_map(|(_, file)| digest_of(file)).collect();
    pairs.retain(|(_, index)| {
        twins.is_empty() || digest_of(&new[*index]).is_some_and(|digest| !twins.contains(&digest))
    });
    pairs
}

fn candidate_for<'a>(path: &'a Path, ancestor: &'a Ancestor) -> Candidate<'a> {
    Candidate { path, size: ancestor.bytes.len() as u64, read: Box::new(|| Some(ancestor.bytes.clone())) }
}

/// Turns the sandbox's edit of a file that the user has renamed into a change to the file at its new path.
fn follow_host_renames(
    base: &MergeBase<'_>,
    trees: &ComparedTrees,
    project: BorrowedFd<'_>,
    all: &mut [Change],
) -> Result<()> {
    let ancestors =
        merge::ancestors(base, &all.iter().filter(|change| is_gone_from_host(change)).collect::<Vec<_>>())?;
    let HostSearch { gone: others, new, .. } = HostSearch::run(base, project);

    // A file that the sandbox has left alone may be what a new one was renamed from, however like another's it is.
    let finder = AncestorFinder::new(base)?;
    let mut gone: Vec<Candidate<'_>> =
        ancestors.iter().map(|(path, ancestor)| candidate_for(path, ancestor)).collect();
    for (path, size) in others.iter().filter(|(path, _)| !ancestors.contains_key(path)) {
        let read = || finder.in_baseline(path).map(|ancestor| ancestor.bytes);
        gone.push(Candidate { path, size: *size, read: Box::new(read) });
    }
    let arrived = host_candidates(project, &new);
    let pairs = without_ambiguous(renames::pair(&gone, &arrived), &arrived);
    let new_paths: BTreeMap<&Path, _> =
        pairs.into_iter().map(|(old, renamed)| (gone[old].path, &new[renamed])).collect();

    let changed: HashSet<PathBuf> = all.iter().map(|change| change.path.clone()).collect();
    for change in all.iter_mut().filter(|change| is_gone_from_host(change)) {
        let Some((new_path, host)) = new_paths.get(change.path.as_path()) else { continue };
        if changed.contains(new_path) || !is_ordinary_path(base, project, new_path) {
            continue;
        }
        let merged = || {
            let host =
                SideContent { file: *host, bytes: content::read(project, new_path, MAX_READ_SIZE).ok()? };
            let own = SideContent {
                file: change.own?,
                bytes: trees.read_sandbox_file(change, MAX_READ_SIZE).ok()?,
            };
            merge::merge_files(base, new_path, ancestors.get(&change.path)?, host, own)
        };
        if let Some(merged) = merged() {
            change.path_inside = Some(std::mem::replace(&mut change.path, new_path.clone()));
            change.mark = trusted_later::mark(new_path);
            change.host = Some(*host);
            change.merged = Some(merged);
            change.conflict = false;
        }
    }
    Ok(())
}

fn host_candidates<'a>(project: BorrowedFd<'a>, files: &'a [(PathBuf, Fingerprint)]) -> Vec<Candidate<'a>> {
    let mut candidates = Vec::new();
    for (path, file) in files {
        let read = move || content::read(project, path, MAX_READ_SIZE).ok();
        candidates.push(Candidate { path, size: file.size, read: Box::new(read) });
    }
    candidates
}

/// Returns the base of each file that both sides have renamed to the same path, by that path.
pub(crate) fn ancestors_of_equal_renames(
    base: &MergeBase<'_>,
    trees: &ComparedTrees,
    all: &[Change],
) -> Result<BTreeMap<PathBuf, Ancestor>> {
    let mut found = BTreeMap::new();
    let is_added = |change: &&Change| {
        change.kind == Kind::Added && change.ignored.is_none() && change.own.is_some_and(Fingerprint::is_file)
    };
    let added: Vec<&Change> = all.iter().filter(is_added).collect();
    let Ok(project) = trees.project() else { return Ok(found) };
    if base.lacks_baseline() || !added.iter().any(|change| change.host.is_some()) {
        return Ok(found);
    }
    let HostSearch { gone, new, .. } = HostSearch::run(base, project);
    // The baseline lacks the files that were synced or applied since.
    let in_ledger =
        base.ledger.origins.iter().filter(|(_, entry)| entry.file().is_some()).map(|(path, _)| &path.0);
    let old_paths: BTreeSet<&PathBuf> = gone.iter().map(|(path, _)| path).chain(in_ledger).collect();

    let finder = AncestorFinder::new(base)?;
    let mut ancestors = Vec::new();
    for path in old_paths {
        let text = base.ledger.base_entry(path).and_then(BaseEntry::file).and_then(|file| file.text.as_ref());
        if tree::stat(project, path).is_err()
            && is_gone_from_sandbox(base, trees, path)
            && let Some(ancestor) = finder.find(path, text).or_else(|| finder.in_baseline(path))
        {
            ancestors.push((path, ancestor));
        }
    }

    let old: Vec<Candidate<'_>> =
        ancestors.iter().map(|(path, ancestor)| candidate_for(path, ancestor)).collect();
    let renamed_to = |new: Vec<Candidate<'_>>| -> BTreeMap<usize, PathBuf> {
        let pairs = without_ambiguous(renames::pair(&old, &new), &new);
        pairs.into_iter().map(|(old, renamed)| (old, new[renamed].path.to_owned())).collect()
    };
    let in_sandbox = renamed_to(added.iter().map(|change| Candidate::of(change, trees)).collect());
    let on_host = renamed_to(host_candidates(project, &new));
    drop(old);
    for (index, (_, ancestor)) in ancestors.into_iter().enumerate() {
        if let Some(path) = in_sandbox.get(&index).filter(|path| on_host.get(&index) == Some(path)) {
            found.insert(path.clone(), ancestor);
        }
    }
    Ok(found)
}

/// Whether the sandbox no longer has the base's file at `path`.
fn is_gone_from_sandbox(base: &MergeBase<'_>, trees: &ComparedTrees, path: &Path) -> bool {
    let Ok((area, rest)) = trees.area(path) else { return false };
    match LayeredFile::read(area, rest, MAX_READ_SIZE) {
        LayeredFile::Gone => true,
        LayeredFile::Untouched => base.is_only_in_sandbox_layers(path),
        LayeredFile::Content(_) => false,
    }
}

/// Whether a change at `path` would be applied with no questions asked. Any other stays a conflict at its old place.
fn is_ordinary_path(base: &MergeBase<'_>, project: BorrowedFd<'_>, path: &Path) -> bool {
    let is_special = |above: &Path| {
        // Git takes a directory with a `HEAD` for a repository, whatever it is called.
        let is_in_repository = tree::stat(project, above.with_file_name("HEAD")).is_ok();
        is_in_repository || base.withheld.contains(above)
    };
    trusted_later::reason(path).is_none()
        && !base.reviewed.record.trusted.iter().any(|trusted| path.starts_with(trusted))
        && !path.ancestors().any(is_special)
        && !new_secrets::is_new_secret(base, path)
        && !database_files::is_in_use(project, path)
}

/// Finds the files that the host has gained and lost since the baseline, where git does not ignore them.
struct HostSearch<'a> {
    base: &'a MergeBase<'a>,
    rules: IgnoreRules<'a>,
    /// The files that the host has lost, each with the size that it had.
    gone: Vec<(PathBuf, u64)>,
    new: Vec<(PathBuf, Fingerprint)>,
}

impl<'a> HostSearch<'a> {
    fn run(base: &'a MergeBase<'a>, project: BorrowedFd<'a>) -> Self {
        let record = base.reviewed.record;
        let rules = IgnoreRules::new(project, &record.workspace, &record.repositories);
        let mut search = Self { base, rules, gone: Vec::new(), new: Vec::new() };
        search.search_directory(Path::new(""), &base.host_directory_at(project, Path::new("")));
        search
    }

    fn search_directory(&mut self, path: &Path, host: &HostDirectory) {
        let entries = host.directory.as_ref().and_then(|directory| tree::entries(directory).ok());
        let on_host: BTreeMap<_, _> = entries.unwrap_or_default().into_iter().collect();
        let mut directories = BTreeSet::new();
        if let Some(listed) = self.base.directory_in_baseline(path) {
            for file in listed.files.iter().filter(|file| !on_host.contains_key(&file.name)) {
                self.gone.push((path.join(&file.name), file.stamp.size));
            }
            directories.extend(&listed.directories);
        }
        for (name, file_type) in &on_host {
            let inner = path.join(name);
            if *file_type == FileType::Directory {
                directories.insert(name);
            } else if *file_type == FileType::RegularFile
                && self.base.kind_in_baseline(&inner) != Some(FileKind::File)
                && secrets::original_of_copy(name.as_encoded_bytes()).is_none()
                && self.rules.outermost_match(&inner, false).is_none()
                && let Some(stat) = host.stat(name)
            {
                self.new.push((inner, Fingerprint::of(&stat)));
            }
        }
        for inner in directories.into_iter().filter(|name| *name != ".git").map(|name| path.join(name)) {
            if inner.iter().count() < tree::MAX_DEPTH && self.rules.outermost_match(&inner, true).is_none() {
                self.search_directory(&inner, &self.base.host_subdirectory(host, &inner));
            }
        }
    }
}
