//! Finds the secrets that a repository holds outside its history, and what a sandbox gets in their place.
//!
//! `git stash -u`, `git add` and a commit that was amended all leave a secret's content among git's objects, where
//! `git cat-file` would print it. So a baseline lacks each such blob, and also each blob that nothing gives a name to,
//! since that cannot be judged. What a branch, a tag or a `HEAD` leads to is history, and stays whole.
//!
//! Git inside must not find anything missing. A stash or a reflog's commit that has a withheld blob is replaced by a
//! **stand-in**, which is the same commit without that change, and an index gets the version that `HEAD` has.
//! The originals are left out, and with them the commits that nothing leads to, since those may have the blob too.
//!
//! | Module | Job |
//! | --- | --- |
//! | `files` | Lists a git directory's objects, and the files that name commits |
//! | `classifier` | Decides which objects are withheld |
//! | `content_budget` | Limits how much of the history is searched by content |
//! | `classification` | Caches that decision, so that each object is judged once |
//! | `stand_ins` | Makes the packs, commits and indexes that replace the originals |

mod classification;
mod classifier;
mod content_budget;
mod files;
mod stand_ins;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use gabion_base::{Result, digest};
use gabion_policy::hide::HidePattern;
use gabion_store::{CachedDirectory, Store};

use crate::git_scratch::ScratchRepository;
use crate::listing::Survey;
use classification::Classification;
use files::{ObjectGroup, SurveyedFiles};
pub use stand_ins::{StagedSecrets, replace_ids};

/// A callback that is told how many of about how many objects have been read. An error stops the search.
pub type Progress<'a> = &'a dyn Fn(u64, u64) -> Result<()>;

/// One repository, and the rules that say what is secret in it.
#[derive(Clone, Copy)]
pub struct SecretSearch<'a> {
    pub store: &'a Store,
    pub project: &'a Path,
    /// The git directory that has the objects.
    pub common: &'a Path,
    /// The working tree that the paths in its commits belong to.
    pub worktree: &'a Path,
    /// A directory that holds `common`, with its survey. Only the objects in the survey are judged.
    pub surveyed: (&'a Path, &'a Survey),
    pub hide: &'a [HidePattern],
    /// The files that are hidden because a link with a secret's name leads to them.
    pub link_targets: &'a [PathBuf],
    /// The paths that the user has chosen to show, although they look like secrets.
    pub show: &'a [PathBuf],
    pub show_patterns: &'a [HidePattern],
}

/// How a sandbox's copy of a git directory has to differ from the host's. Paths are the host's.
#[derive(Default)]
pub struct Redaction {
    pub omitted: Vec<PathBuf>,
    /// Each file that the copy has in addition, with the directory that has it now.
    pub added: Vec<(PathBuf, PathBuf)>,
    /// The stand-in for each commit that has one.
    pub stand_ins: BTreeMap<String, String>,
    /// The files that name such a commit, which have to go through [`replace_ids`].
    pub naming_files: Vec<PathBuf>,
    pub indexes: Vec<StagedSecrets>,
    /// The secrets that are left out: each blob's id, with a path that it has in the working tree.
    pub secrets: BTreeMap<String, PathBuf>,
    /// The secrets that history has, by their paths there.
    pub committed: BTreeSet<PathBuf>,
    /// Keeps the added files from being pruned.
    directories: Vec<CachedDirectory>,
}

impl SecretSearch<'_> {
    /// Finds out how a sandbox's copy of the git directory has to differ from the host's.
    pub fn run(&self, progress: Progress<'_>) -> Result<Redaction> {
        let files = SurveyedFiles::of(self);
        let groups = files.groups()?;
        if groups.is_empty() {
            return Ok(Redaction::default());
        }
        let rules = format!(
            "{:?}",
            (
                gabion_policy::secrets::RULES_VERSION,
                self.common,
                self.hide,
                self.link_targets,
                self.show,
                self.show_patterns
            )
        );
        let cache = self.store.cache_file("objects", rules.as_bytes());
        let history = files::history_tips(self.common);
        let classification = match Classification::load(&cache) {
            Some(cached) if cached.is_current(&groups, &history, &files)? => cached,
            _ => classifier::classify(self, &files, &groups, history, &cache, progress)?,
        };
        self.redaction(&classification, &groups, &files)
    }

    fn redaction(
        &self,
        classification: &Classification,
        groups: &[ObjectGroup],
        files: &SurveyedFiles<'_>,
    ) -> Result<Redaction> {
        let mut redaction = Redaction {
            secrets: classification
                .withheld_secrets()
                .map(|(id, path)| (id.clone(), path.to_owned()))
                .collect(),
            committed: classification.committed.iter().map(|path| path.0.clone()).collect(),
            ..Redaction::default()
        };
        for group in groups {
            let withheld = classification.withheld_in(group);
            if withheld.is_empty() {
                continue;
            }
            match group {
                ObjectGroup::Loose { directory, .. } => {
                    redaction.omitted.extend(withheld.iter().map(|id| directory.join(&id[2..])));
                }
                ObjectGroup::Pack { index } => {
                    redaction.omitted.extend(files.belonging_to_pack(index)?);
                    redaction.add_packs(self, stand_ins::pack_without(self, index, &withheld)?);
                }
            }
        }
        redaction.omitted.extend(files.unfinished()?);
        redaction.omitted.extend(files.plain_copies());
        if !classification.withheld_commits.is_empty() {
            let graphs = ["objects/info/commit-graph", "objects/info/commit-graphs"];
            redaction.omitted.extend(graphs.map(|graph| self.common.join(graph)));
        }
        if !classification.stand_in_script.is_empty() {
            let (directory, stand_ins) = stand_ins::make_commits(self, &classification.stand_in_script)?;
            redaction.add_packs(self, directory);
            for (path, ids) in files.naming_commits()? {
                if ids.iter().any(|id| stand_ins.contains_key(id)) {
                    redaction.naming_files.push(path);
                }
            }
            redaction.stand_ins = stand_ins;
        }
        for (directory, paths) in &classification.staged {
            redaction.indexes.push(StagedSecrets::new(self, &directory.0, paths));
        }
        Ok(redaction)
    }

    /// Makes a repository in which git can read this one's objects, and nothing else of it.
    fn scratch(&self) -> Result<ScratchRepository> {
        ScratchRepository::for_objects_of(self.store, self.project, self.common)
    }
}

impl Redaction {
    fn add_packs(&mut self, search: &SecretSearch<'_>, directory: CachedDirectory) {
        for name in gabion_store::names_in(&directory.path) {
            if name.starts_with("pack-") {
                self.added.push((search.common.join("objects/pack").join(name), directory.path.clone()));
            }
        }
        self.directories.push(directory);
    }

    /// Returns a digest that differs whenever the stand-ins do.
    pub fn key(&self) -> String {
        digest(format!("{:?}", self.stand_ins).as_bytes())
    }
}

/// Formats object ids as git's `--stdin` takes them. With a `prefix` of `^` they are excluded.
fn as_lines<'i>(prefix: &str, ids: impl IntoIterator<Item = &'i String>) -> String {
    ids.into_iter().map(|id| format!("{prefix}{id}\n")).collect()
}
