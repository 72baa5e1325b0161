//! Caches what is known about a repository's objects from one start to the next.
//!
//! The file has two parts, each with its length and checksum: the [`Classification`] in postcard form, and the
//! [`ClearedObjects`]. A start that finds nothing changed reads only the first.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;
use std::path::Path;

use gabion_base::{Context, Result};
use gabion_store::StoredPath;
use serde::{Deserialize, Serialize};

use super::files::{ObjectGroup, SurveyedFiles};
use crate::reftable::crc32;

/// Which of a repository's objects a sandbox must not have, and what it gets in their place.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Classification {
    /// The tips of the history that has been read.
    pub history: BTreeSet<String>,
    /// The paths at which that history has a file with a secret's name.
    pub committed: BTreeSet<StoredPath>,
    /// The blobs to leave out and the commits that are not history, by the key of each group that has been judged.
    pub uncleared: BTreeMap<String, Vec<String>>,
    /// The commits that are not history, each with whether all of its objects had arrived when it was read.
    pub commits: BTreeMap<String, bool>,
    /// The commits among those that are left out.
    pub withheld_commits: BTreeSet<String>,
    /// The blobs that are known to be secrets, each with a path that it had. One stays here when it is no longer found,
    /// since a survey can miss an object that `git gc` is moving.
    pub secrets: BTreeMap<String, StoredPath>,
    /// The paths at which an index has a secret, by the git directory of its working tree.
    pub staged: BTreeMap<StoredPath, Vec<StoredPath>>,
    /// The input for `git fast-import` that makes the stand-ins.
    pub stand_in_script: Vec<u8>,
    /// The value of [`SurveyedFiles::private_state`] when the objects were classified.
    pub private_state: String,
}

impl Classification {
    pub fn load(path: &Path) -> Option<Self> {
        postcard::from_bytes(&read_part(&mut File::open(path).ok()?)?).ok()
    }

    /// Returns both parts of one version of the file, which another start may replace at any time.
    pub fn load_with_cleared(path: &Path) -> Option<(Self, ClearedObjects)> {
        let mut file = File::open(path).ok()?;
        let classification = postcard::from_bytes(&read_part(&mut file)?).ok()?;
        let sorted = read_part(&mut file)?.as_chunks().0.iter().copied().map(u64::from_be_bytes).collect();
        Some((classification, ClearedObjects { sorted, added: Vec::new() }))
    }

    pub fn save(&self, path: &Path, cleared: &ClearedObjects) -> Result<()> {
        let cleared: Vec<u8> = cleared.sorted.iter().flat_map(|prefix| prefix.to_be_bytes()).collect();
        let mut content = Vec::new();
        for part in [postcard::to_stdvec(self).cannot_on("write", path)?, cleared] {
            content.extend((part.len() as u64).to_be_bytes());
            content.extend(crc32(&part).to_be_bytes());
            content.extend(part);
        }
        gabion_store::write_atomically(path, &content).cannot_on("write", path)?;
        Ok(())
    }

    /// Whether nothing that this classification depends on has changed.
    pub fn is_current(
        &self,
        groups: &[ObjectGroup],
        history: &BTreeSet<String>,
        files: &SurveyedFiles<'_>,
    ) -> Result<bool> {
        if self.history != *history || !groups.iter().all(|group| self.uncleared.contains_key(&group.key())) {
            return Ok(false);
        }
        // An index or a reflog matters only to an object that is withheld.
        if self.uncleared.values().flatten().all(|id| self.commits.contains_key(id)) {
            return Ok(true);
        }
        Ok(self.private_state == files.private_state(self.has_secrets())?)
    }

    /// Returns the ids of the group's objects that are left out.
    pub fn withheld_in(&self, group: &ObjectGroup) -> Vec<String> {
        let mut ids = self.uncleared.get(&group.key()).cloned().unwrap_or_default();
        ids.retain(|id| !self.commits.contains_key(id) || self.withheld_commits.contains(id));
        ids
    }

    /// Returns the secrets among the withheld blobs, each with its path.
    pub fn withheld_secrets(&self) -> impl Iterator<Item = (&String, &Path)> {
        self.uncleared.values().flatten().filter_map(|id| Some((id, self.secrets.get(id)?.0.as_path())))
    }

    pub fn has_secrets(&self) -> bool {
        self.withheld_secrets().next().is_some()
    }
}

/// Reads the next part of the file. Returns `None` if it is cut short or damaged.
fn read_part(file: &mut File) -> Option<Vec<u8>> {
    let mut length = [0; 8];
    let mut checksum = [0; 4];
    let mut part = Vec::new();
    file.read_exact(&mut length).ok()?;
    file.read_exact(&mut checksum).ok()?;
    file.take(u64::from_be_bytes(length)).read_to_end(&mut part).ok()?;
    if crc32(&part) == u32::from_be_bytes(checksum) { Some(part) } else { None }
}

/// The objects that a sandbox may have, each by the first 64 bits of its id.
#[derive(Default)]
pub(super) struct ClearedObjects {
    sorted: Vec<u64>,
    /// These count only after [`Self::sort`].
    added: Vec<u64>,
}

impl ClearedObjects {
    pub fn add(&mut self, id: &str) {
        if let Some(prefix) = id_prefix(id) {
            self.added.push(prefix);
        }
    }

    pub fn sort(&mut self) {
        self.added.sort_unstable();
        self.sorted.append(&mut self.added);
        // This sort merges the two runs in one pass.
        self.sorted.sort();
        self.sorted.dedup();
    }

    pub fn contains(&self, id: &str) -> bool {
        id_prefix(id).is_some_and(|prefix| self.sorted.binary_search(&prefix).is_ok())
    }
}

fn id_prefix(id: &str) -> Option<u64> {
    u64::from_str_radix(id.get(..16)?, 16).ok()
}
