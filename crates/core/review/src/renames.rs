//! Pairs deleted files with added ones that have the same content, or at least half of the same lines.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::path::Path;

use crate::change::{Change, Kind};
use crate::change_list::Changes;
use crate::content::{MAX_READ_SIZE, blob_id, is_binary, lines};
use crate::trees::ComparedTrees;

/// Past these, only files with the same content are paired.
const MAX_COMPARED_PAIRS: usize = 10_000;
const MAX_COMPARED_SIZE: u64 = 1 << 20;

/// A file that may be one half of a rename.
pub(crate) struct Candidate<'a> {
    pub path: &'a Path,
    pub size: u64,
    pub read: Box<dyn Fn() -> Option<Vec<u8>> + 'a>,
}

impl Changes {
    /// Sets `counterpart` on each deleted and added file that together look like a rename.
    pub fn find_renames(&mut self) {
        let [deleted, added] = [Kind::Deleted, Kind::Added].map(|kind| {
            let is_wanted =
                |change: &Change| change.kind == kind && change.may_be_renamed() && !change.conflict;
            (0..self.all.len()).filter(|index| is_wanted(&self.all[*index])).collect::<Vec<_>>()
        });
        let candidates = |indexes: &[usize]| -> Vec<Candidate<'_>> {
            indexes.iter().map(|index| Candidate::of(&self.all[*index], &self.trees)).collect()
        };
        let pairs = pair(&candidates(&deleted), &candidates(&added));
        for (old, new) in pairs {
            link(&mut self.all, deleted[old], added[new]);
        }
    }
}

impl Change {
    /// Whether this is an ordinary file that is added or deleted, and that is not half of a rename already.
    pub(crate) fn may_be_renamed(&self) -> bool {
        !(self.is_directory || self.merged.is_some() || self.on_branch || self.is_in_use)
            && self.counterpart.is_none()
            && self.hold.is_none()
            && self.ignored.is_none()
            && (self.kind == Kind::Deleted || self.host.is_none())
            && self.own.or(self.host).is_some_and(|file| file.is_file())
    }
}

impl<'a> Candidate<'a> {
    /// Describes the sandbox's file, or the host's if the sandbox has deleted it.
    pub fn of(change: &'a Change, trees: &'a ComparedTrees) -> Self {
        let read = move || match change.own {
            Some(_) => trees.read_sandbox_file(change, MAX_READ_SIZE).ok(),
            None => trees.read_host_file(change, MAX_READ_SIZE).ok(),
        };
        Self {
            path: &change.path,
            size: change.own.or(change.host).map_or(0, |file| file.size),
            read: Box::new(read),
        }
    }
}

/// Makes two changes the halves of one rename.
pub(crate) fn link(all: &mut [Change], old: usize, new: usize) {
    all[old].counterpart = Some(all[new].path.clone());
    all[new].counterpart = Some(all[old].path.clone());
}

/// Returns the indexes of each file that has gone, and of the one that it has become. Empty files are never paired.
pub(crate) fn pair(gone: &[Candidate<'_>], new: &[Candidate<'_>]) -> Vec<(usize, usize)> {
    let mut pairs = identical_pairs(gone, new);
    let (mut paired_gone, mut paired_new): (HashSet<usize>, HashSet<usize>) = pairs.iter().copied().unzip();
    for (old, added) in similar_pairs(gone, &paired_gone, new, &paired_new) {
        if !paired_gone.contains(&old) && !paired_new.contains(&added) {
            paired_gone.insert(old);
            paired_new.insert(added);
            pairs.push((old, added));
        }
    }
    pairs
}

fn identical_pairs(gone: &[Candidate<'_>], new: &[Candidate<'_>]) -> Vec<(usize, usize)> {
    let [old_sizes, new_sizes] =
        [gone, new].map(|files| files.iter().map(|file| file.size).collect::<HashSet<_>>());
    let by_content = |files: &[Candidate<'_>]| {
        let mut groups: HashMap<String, Vec<usize>> = HashMap::new();
        for (index, file) in files.iter().enumerate() {
            if file.size > 0
                && old_sizes.contains(&file.size)
                && new_sizes.contains(&file.size)
                && let Some(content) = (file.read)()
            {
                groups.entry(blob_id(&content, false)).or_default().push(index);
            }
        }
        groups
    };
    let mut old_groups = by_content(gone);
    let mut pairs = Vec::new();
    for (id, added) in by_content(new) {
        // Among identical files, those with the same name belong together, as when a directory is moved.
        let mut by_name: HashMap<_, Vec<usize>> = HashMap::new();
        for old in old_groups.remove(&id).unwrap_or_default().into_iter().rev() {
            by_name.entry(gone[old].path.file_name()).or_default().push(old);
        }
        let mut unmatched = Vec::new();
        for index in added {
            match by_name.get_mut(&new[index].path.file_name()).and_then(Vec::pop) {
                Some(old) => pairs.push((old, index)),
                None => unmatched.push(index),
            }
        }
        let mut rest: Vec<usize> = by_name.into_values().flatten().collect();
        rest.sort_unstable();
        pairs.extend(rest.into_iter().zip(unmatched));
    }
    pairs
}

/// Returns the pairs of files that are not yet paired and that share at least half of their lines, the most alike
/// first.
fn similar_pairs(
    gone: &[Candidate<'_>],
    paired_gone: &HashSet<usize>,
    new: &[Candidate<'_>],
    paired_new: &HashSet<usize>,
) -> Vec<(usize, usize)> {
    let count = (gone.len() - paired_gone.len()) * (new.len() - paired_new.len());
    if count == 0 || count > MAX_COMPARED_PAIRS {
        return Vec::new();
    }
    let old_texts = unpaired_texts(gone, paired_gone);
    let new_texts = unpaired_texts(new, paired_new);
    let new_lines: Vec<_> = new_texts.iter().map(|(_, text)| counted_lines(text)).collect();
    let mut pairs = Vec::new();
    for (old, old_text) in &old_texts {
        let old_lines = counted_lines(old_text);
        for ((added, new_text), new_lines) in new_texts.iter().zip(&new_lines) {
            let mut common = 0;
            for (line, count) in &old_lines {
                common += line.len() * new_lines.get(line).map_or(0, |other| *other.min(count));
            }
            let percent = 100 * common / old_text.len().max(new_text.len()).max(1);
            let has_other_name = gone[*old].path.file_name() != new[*added].path.file_name();
            if percent >= 50 {
                pairs.push((Reverse(percent), has_other_name, *old, *added));
            }
        }
    }
    pairs.sort_unstable();
    pairs.into_iter().map(|(.., old, added)| (old, added)).collect()
}

fn unpaired_texts(files: &[Candidate<'_>], paired: &HashSet<usize>) -> Vec<(usize, Vec<u8>)> {
    let mut unpaired_texts = Vec::new();
    for (index, file) in files.iter().enumerate() {
        if !paired.contains(&index)
            && file.size <= MAX_COMPARED_SIZE
            && let Some(content) = (file.read)()
            && !is_binary(&content)
        {
            unpaired_texts.push((index, content));
        }
    }
    unpaired_texts
}

fn counted_lines(text: &[u8]) -> HashMap<&[u8], usize> {
    let mut counts = HashMap::new();
    for line in lines(text) {
        *counts.entry(line).or_default() += 1;
    }
    counts
}
