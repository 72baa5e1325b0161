//! Pairs deleted files with added ones that have the same content, or at least half of the same lines.

use std::collections::HashMap;

use crate::change::{Change, Changes, Kind};
use crate::content::{LARGEST_READ, blob_id, is_binary, lines};

/// Past these, only files with the same content are paired.
const MOST_PAIRS_COMPARED: usize = 10_000;
const LARGEST_COMPARED: u64 = 1 << 20;

impl Changes {
    pub fn find_renames(&mut self) {
        let candidates = |kind: Kind| -> Vec<usize> {
            let is_plain = |change: &Change| {
                !(change.is_directory || change.conflict || change.merged.is_some() || change.on_branch)
                    && change.hold.is_none()
                    && change.ignored.is_none()
                    && (kind == Kind::Deleted || change.host.is_none())
                    && change.own.or(change.host).is_some_and(|file| file.size > 0 && file.is_file())
            };
            (0..self.all.len())
                .filter(|index| self.all[*index].kind == kind && is_plain(&self.all[*index]))
                .collect()
        };
        let (mut deleted, mut added) = (candidates(Kind::Deleted), candidates(Kind::Added));
        for find in [Self::same_pairs, Self::similar_pairs] {
            if deleted.is_empty() || added.is_empty() {
                return;
            }
            for (old, new) in find(self, &deleted, &added) {
                if self.all[old].counterpart.is_none() && self.all[new].counterpart.is_none() {
                    self.all[old].counterpart = Some(self.all[new].path.clone());
                    self.all[new].counterpart = Some(self.all[old].path.clone());
                }
            }
            deleted.retain(|index| self.all[*index].counterpart.is_none());
            added.retain(|index| self.all[*index].counterpart.is_none());
        }
    }

    fn content(&self, index: usize, limit: u64) -> Option<Vec<u8>> {
        let change = &self.all[index];
        if change.own.is_some() {
            self.sides.read_own(change, limit)
        } else {
            self.sides.read_host(change, limit)
        }
        .ok()
    }

    fn same_pairs(&self, deleted: &[usize], added: &[usize]) -> Vec<(usize, usize)> {
        let id = |index: &usize| self.content(*index, LARGEST_READ).map(|bytes| blob_id(&bytes, false));
        let mut by_content: HashMap<String, Vec<usize>> = HashMap::new();
        for (old, id) in deleted.iter().rev().filter_map(|old| Some((*old, id(old)?))) {
            by_content.entry(id).or_default().push(old);
        }
        added.iter().filter_map(|new| Some((by_content.get_mut(&id(new)?)?.pop()?, *new))).collect()
    }

    /// The most alike first.
    fn similar_pairs(&self, deleted: &[usize], added: &[usize]) -> Vec<(usize, usize)> {
        if deleted.len() * added.len() > MOST_PAIRS_COMPARED {
            return Vec::new();
        }
        let text = |index: &usize| {
            Some((*index, self.content(*index, LARGEST_COMPARED).filter(|bytes| !is_binary(bytes))?))
        };
        let (old_texts, new_texts): (Vec<_>, Vec<_>) =
            (deleted.iter().filter_map(text).collect(), added.iter().filter_map(text).collect());
        let new_lines: Vec<_> = new_texts.iter().map(|(_, text)| counted_lines(text)).collect();
        let mut pairs = Vec::new();
        for (old, old_text) in &old_texts {
            let old_lines = counted_lines(old_text);
            for ((new, new_text), new_lines) in new_texts.iter().zip(&new_lines) {
                let common = |(line, count): (&&[u8], &usize)| {
                    line.len() * new_lines.get(line).map_or(0, |own| *own.min(count))
                };
                let percent = 100 * old_lines.iter().map(common).sum::<usize>()
                    / old_text.len().max(new_text.len()).max(1);
                pairs.extend((percent >= 50).then_some((std::cmp::Reverse(percent), *old, *new)));
            }
        }
        pairs.sort_unstable();
        pairs.into_iter().map(|(_, old, new)| (old, new)).collect()
    }
}

fn counted_lines(text: &[u8]) -> HashMap<&[u8], usize> {
    let mut counts = HashMap::new();
    lines(text).into_iter().for_each(|line| *counts.entry(line).or_default() += 1);
    counts
}
