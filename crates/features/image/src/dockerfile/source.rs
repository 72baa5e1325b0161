//! The tree that a step copies from: the build's context, an earlier stage, or an image.
//!
//! A path in it with no symbolic links left is called `real` here.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use gabion_base::ids::IdMap;
use gabion_base::{Context, Error, Result, text};
use gabion_policy::paths::normalize;
use gabion_store::RootFilesystem;

use super::ignore::{self, Ignore, WILDCARDS};

const MAX_DEPTH: usize = 256;

/// A tree to copy from, with the rules for what may be copied of it.
pub struct CopySource {
    pub root: RootFilesystem,
    /// For the context, whose files all belong to root in an image, this is [`IdMap::Single`].
    pub map: IdMap,
    pub ignore: Ignore,
    /// The files that hold secrets, by their real paths. A sandbox would not see those with `None`, and would see the
    /// others with the content that is given here.
    pub withheld: BTreeMap<PathBuf, Option<Vec<u8>>>,
    /// Those of `withheld` that a step has come across.
    pub withheld_encountered: RefCell<BTreeSet<PathBuf>>,
}

/// An entry that a word of `COPY` stands for.
pub(super) struct SelectedPath {
    /// The path as the word names it, with any wildcards expanded.
    pub named: PathBuf,
    pub real: PathBuf,
}

impl CopySource {
    /// Makes a source of which everything may be copied.
    pub fn new(root: RootFilesystem, map: IdMap) -> Self {
        Self {
            root,
            map,
            ignore: Ignore::default(),
            withheld: BTreeMap::new(),
            withheld_encountered: RefCell::default(),
        }
    }

    /// Whether a sandbox would not see the path, or a directory above it.
    fn is_hidden(&self, real: &Path) -> bool {
        real.ancestors().any(|ancestor| self.withheld.get(ancestor) == Some(&None))
    }

    /// Returns whether a step may copy the path. If it is withheld, and not ignored anyway, that is noted.
    pub(super) fn visit(&self, real: &Path) -> bool {
        if self.ignore.covers(real) {
            return self.visit_ignored(real);
        }
        if self.withheld.contains_key(real) {
            self.withheld_encountered.borrow_mut().insert(real.to_owned());
        }
        !self.is_hidden(real)
    }

    /// An ignored directory is still copied if an exception lets something in it be copied.
    fn visit_ignored(&self, real: &Path) -> bool {
        if real.iter().count() >= MAX_DEPTH
            || !self.ignore.may_have_exception_below(real)
            || self.is_hidden(real)
        {
            return false;
        }
        for name in self.root.names(real).unwrap_or_default() {
            if self.visit(&real.join(name)) {
                return true;
            }
        }
        false
    }

    /// Returns the entries that a word of `COPY` stands for. A pattern may match nothing, but a plain path has to be
    /// there.
    pub(super) fn select(&self, word: &str) -> Result<Vec<SelectedPath>> {
        let mut candidates = vec![PathBuf::new()];
        for part in normalize(&Path::new("/").join(word)).iter().skip(1) {
            candidates = self.expand_part(candidates, part)?;
        }
        let mut selected = Vec::new();
        for named in candidates {
            let real = self.root.resolve(&named).cannot_on("follow", &named)?;
            let exists = real.as_os_str().is_empty() || self.root.stat(&real).is_some();
            if exists && self.visit(&named) && self.visit(&real) {
                selected.push(SelectedPath { named, real });
            } else if !word.contains(WILDCARDS) {
                return Err(self.explain_missing(&named, &real, exists));
            }
        }
        Ok(selected)
    }

    /// Returns the paths that one more part of a word leads to, from each of `parents`.
    fn expand_part(&self, parents: Vec<PathBuf>, part: &OsStr) -> Result<Vec<PathBuf>> {
        let pattern = match part.to_str() {
            Some(text) if text.contains(WILDCARDS) => ignore::parse_pattern(text)?,
            _ => return Ok(parents.iter().map(|parent| parent.join(part)).collect()),
        };
        let mut expanded = Vec::new();
        for parent in parents {
            if part == "**" {
                self.collect_directories(parent, &mut expanded);
                continue;
            }
            let real = self.root.resolve(&parent).cannot_on("read", &parent)?;
            for name in self.root.names(&real).cannot_on("read", &parent)? {
                if name == part || ignore::matches(&pattern, name.as_ref()) {
                    expanded.push(parent.join(name));
                }
            }
        }
        Ok(expanded)
    }

    /// Adds every directory below `real` that may be copied to `found`, and then `real` itself.
    fn collect_directories(&self, real: PathBuf, found: &mut Vec<PathBuf>) {
        if let Ok(names) = self.root.names(&real)
            && real.iter().count() < MAX_DEPTH
        {
            for name in names {
                let child = real.join(name);
                if self.root.is_directory(&child) && self.visit(&child) {
                    self.collect_directories(child, found);
                }
            }
        }
        found.push(real);
    }

    fn explain_missing(&self, named: &Path, real: &Path, exists: bool) -> Error {
        let shown = text::path(named);
        if !exists {
            Error::new(format!("{shown} was not found"))
                .fix("name a path in the context, or in the stage of --from")
        } else if self.ignore.covers(named) || self.ignore.covers(real) {
            Error::new(format!("{shown} is left out by .dockerignore"))
                .fix(format!("add the line !{shown} there"))
        } else {
            Error::new(format!("{shown} is hidden, as it is from any sandbox"))
                .fix(format!("to put it in the image, add: --show {shown}"))
        }
    }
}
