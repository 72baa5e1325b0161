//! Decides which paths git would ignore, by the host's copy of the rules.

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use gabion_base::tree;
use gabion_policy::paths::below;
use gabion_store::{Repository, Worktree};
use ignore::gitignore::{Gitignore, GitignoreBuilder};

const MAX_RULES_SIZE: u64 = 1 << 20;

/// Returns the repository whose working tree holds the whole project, that working tree, and the project's path in it.
pub fn enclosing<'a>(
    workspace: &'a Path,
    repositories: &'a [Repository],
) -> Option<(&'a Repository, &'a Worktree, &'a Path)> {
    for repository in repositories {
        for worktree in &repository.worktrees {
            if let Some(prefix) = below(workspace, &worktree.root) {
                return Some((repository, worktree, prefix));
            }
        }
    }
    None
}

/// A project's ignore rules. Each directory's `.gitignore` is read when it is first needed.
pub struct IgnoreRules<'a> {
    project: BorrowedFd<'a>,
    /// The top of the enclosing working tree, and the project's path in it.
    outer: Option<(OwnedFd, &'a Path)>,
    /// The repository's `info/exclude`, and the user's own file.
    general: [Gitignore; 2],
    by_directory: HashMap<PathBuf, Gitignore>,
    /// What [`Self::outermost_match`] has said of each directory.
    outermost_matches: HashMap<PathBuf, Option<PathBuf>>,
}

impl<'a> IgnoreRules<'a> {
    /// `project` is the open directory at `workspace`.
    pub fn new(project: BorrowedFd<'a>, workspace: &'a Path, repositories: &'a [Repository]) -> Self {
        let enclosing = enclosing(workspace, repositories);
        let common = enclosing.and_then(|(repository, ..)| tree::open_absolute(&repository.common).ok());
        let exclude = match common {
            Some(common) => load_rules(common.as_fd(), Path::new("info/exclude")),
            None => load_rules(project, Path::new(".git/info/exclude")),
        };
        Self {
            project,
            outer: enclosing
                .and_then(|(_, worktree, prefix)| Some((tree::open_absolute(&worktree.root).ok()?, prefix))),
            general: [exclude, GitignoreBuilder::new("").build_global().0],
            by_directory: HashMap::new(),
            outermost_matches: HashMap::new(),
        }
    }

    /// Returns the outermost path at or above `path` that the rules match. Both are relative to the project.
    pub fn outermost_match(&mut self, path: &Path, is_directory: bool) -> Option<PathBuf> {
        let parent = path.parent()?;
        if !self.outermost_matches.contains_key(parent) {
            let matched = self.outermost_match(parent, true);
            self.outermost_matches.insert(parent.to_owned(), matched);
        }
        if let Some(Some(above)) = self.outermost_matches.get(parent) {
            return Some(above.clone());
        }
        // A pattern such as `.*` says nothing about git's own directory.
        let is_in_git = path.iter().any(|part| part == ".git");
        if !is_in_git && self.matches(path, is_directory) { Some(path.to_owned()) } else { None }
    }

    /// The nearest `.gitignore` that says anything of `path` decides, and the general rules come last.
    fn matches(&mut self, path: &Path, is_directory: bool) -> bool {
        let (top, path) = match &self.outer {
            Some((top, prefix)) => (top.as_fd(), prefix.join(path)),
            None => (self.project, path.to_owned()),
        };
        for directory in path.ancestors().skip(1) {
            let rules = self.by_directory.entry(directory.to_owned());
            let rules = rules.or_insert_with(|| load_rules(top, &directory.join(".gitignore")));
            let matched = rules.matched(path.strip_prefix(directory).unwrap_or(&path), is_directory);
            if !matched.is_none() {
                return matched.is_ignore();
            }
        }
        for rules in &self.general {
            let matched = rules.matched(&path, is_directory);
            if !matched.is_none() {
                return matched.is_ignore();
            }
        }
        false
    }
}

fn load_rules(top: BorrowedFd<'_>, file: &Path) -> Gitignore {
    let Ok(bytes) = tree::read(top, file, MAX_RULES_SIZE) else { return Gitignore::empty() };
    let mut builder = GitignoreBuilder::new(".");
    for line in String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').lines() {
        let _ = builder.add_line(None, line);
    }
    builder.build().unwrap_or_else(|_| Gitignore::empty())
}
