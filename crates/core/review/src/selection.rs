//! Decides which changes an `apply` takes, from the paths that the user named.
//!
//! This is where a held-back file is refused. The host runs or obeys such a file unasked, so it is applied only when its
//! own path is named. Naming a directory above it is not enough. `gabion_policy::trusted_later` says which files those are.

use std::path::{Path, PathBuf};

use gabion_base::{Error, Result, text};
use gabion_policy::paths::is_within;
use serde::{Deserialize, Serialize};

use crate::{Change, Changes, HistoryPlan, Hold, ReviewedSandbox};

/// Which of the files that git ignores are selected.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum IgnoredFiles {
    /// Only those in an ignored directory that is named, or named themselves.
    #[default]
    IfNamed,
    All,
    /// None, whatever is named. This is for a front end that does not show them.
    Never,
}

/// The changes that the user has asked for.
pub struct Selection<'a> {
    /// The paths that were named, relative to the project. With none, the whole project is meant.
    pub paths: &'a [PathBuf],
    pub ignored: IgnoredFiles,
}

impl Selection<'_> {
    /// Whether `apply` takes this change.
    pub fn takes(&self, change: &Change) -> bool {
        self.covers(change) && !self.holds_back(change)
    }

    /// Whether the change is refused although it may be covered.
    pub fn holds_back(&self, change: &Change) -> bool {
        match change.hold {
            None => false,
            Some(Hold::UntilNamed(_)) => !self.paths.contains(&change.path),
            Some(Hold::Always(_)) => true,
        }
    }

    /// Whether the change is among those that were asked for, whether or not it is held back.
    pub fn covers(&self, change: &Change) -> bool {
        let is_of_named_database = self.names_database_of(change);
        let is_below_named_path = self.paths.iter().any(|path| is_within(&change.path, path));
        if !self.paths.is_empty() && !is_below_named_path && !is_of_named_database {
            return false;
        }
        let Some(ignored_root) = &change.ignored else { return true };
        match self.ignored {
            IgnoredFiles::All => true,
            IgnoredFiles::Never => false,
            IgnoredFiles::IfNamed => {
                is_of_named_database || self.paths.iter().any(|path| is_within(path, ignored_root))
            }
        }
    }

    /// To name one file of a database is to name them all.
    fn names_database_of(&self, change: &Change) -> bool {
        let Some(database) = &change.database else { return false };
        self.paths.iter().any(|path| database.holds(path))
    }

    /// Whether the history of the repository at `dot_git` was asked for.
    fn covers_history(&self, dot_git: &Path, is_ignored: bool) -> bool {
        if is_ignored && self.ignored == IgnoredFiles::Never {
            return false;
        }
        let is_in_whole_project = !is_ignored || self.ignored == IgnoredFiles::All;
        if self.paths.is_empty() {
            return is_in_whole_project;
        }
        self.paths.iter().any(|path| {
            let is_whole_project = path.as_os_str().is_empty();
            names_history(path, dot_git) && (is_in_whole_project || !is_whole_project)
        })
    }

    /// Plans what becomes of the sandbox's commits and refs.
    pub fn plan_history(&self, subject: ReviewedSandbox<'_>, changes: &mut Changes) -> HistoryPlan {
        let released = self.released_repositories(subject, changes);
        let is_wanted = |dot_git: &Path, is_ignored| {
            self.covers_history(dot_git, is_ignored) || released.iter().any(|path| path == dot_git)
        };
        HistoryPlan::new(subject, changes, self.paths, is_wanted)
    }

    /// Naming the last held-back file also moves the branch that waited for it. Returns the `.git` of each such branch.
    fn released_repositories(&self, subject: ReviewedSandbox<'_>, changes: &mut Changes) -> Vec<PathBuf> {
        let is_left_out =
            |change: &&Change| change.hold.is_none() && change.ignored.is_none() && !self.takes(change);
        if self.paths.is_empty() || changes.listed().iter().any(is_left_out) {
            return Vec::new();
        }
        let plan = HistoryPlan::new(subject, changes, self.paths, |_, is_ignored| !is_ignored);
        let released = plan.refs().into_iter().filter(|change| !change.approved_by.is_empty());
        released.map(|change| change.repository.join(".git")).collect()
    }

    /// Fails if a named path matches neither a change nor a ref of the sandbox called `name`.
    pub fn check_paths(&self, name: &str, changes: &Changes, history: &HistoryPlan) -> Result<()> {
        if self.paths.is_empty() {
            return Ok(());
        }
        let files = changes.listed();
        let refs = history.refs();
        for path in self.paths {
            let matches_file = files.iter().any(|change| {
                is_within(&change.path, path)
                    || change.database.as_ref().is_some_and(|database| database.holds(path))
            });
            let matches_ref = refs
                .iter()
                .any(|change| is_within(&change.path(), path) || change.approved_by.contains(path));
            let matches_refused_history = path.ends_with(".git") && !history.failures.is_empty();
            if !matches_file && !matches_ref && !matches_refused_history {
                let shown = if path.as_os_str().is_empty() { ".".to_owned() } else { text::path(path) };
                return Err(Error::new(format!("{name} has no change at {shown}"))
                    .fix(format!("list them with: gabion diff {name}")));
            }
        }
        Ok(())
    }
}

/// Whether naming `path` asks for the history of the repository at `dot_git`.
pub fn names_history(path: &Path, dot_git: &Path) -> bool {
    is_within(dot_git, path)
        || is_within(path, &dot_git.join("refs"))
        || is_within(path, &dot_git.join("HEAD"))
}
