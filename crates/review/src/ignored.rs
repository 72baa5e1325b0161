//! Which paths git would ignore. The rules come from the host's copy, so a sandbox cannot tuck a change
//! out of sight by editing `.gitignore`.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use gabion_base::tree;
use gabion_policy::paths::below;
use gabion_store::{Record, Repository, Worktree};
use gabion_survey::git_index::{self, Index};
use ignore::gitignore::{Gitignore, GitignoreBuilder};

use crate::change::{Change, Hold, Kind};
use crate::content::Fingerprint;
use crate::git::Drift;

const MAX_RULES_SIZE: u64 = 1 << 20;

pub(crate) fn mark(project: BorrowedFd<'_>, record: &Record, changes: &mut [Change], drifts: &mut [Drift]) {
    if changes.is_empty() && drifts.is_empty() {
        return;
    }
    let outer = Outer::of(record);
    let opened = outer.and_then(|outer| tree::open_absolute(outer.root).ok());
    let exclude = match outer.and_then(|outer| tree::open_absolute(outer.common).ok()) {
        Some(common) => load(common.as_fd(), Path::new("info/exclude")),
        None => load(project, Path::new(".git/info/exclude")),
    };
    let mut rules = Rules {
        top: opened.as_ref().map_or(project, AsFd::as_fd),
        prefix: outer.filter(|_| opened.is_some()).map_or(Path::new(""), |outer| outer.prefix),
        general: [exclude, GitignoreBuilder::new("").build_global().0],
        by_directory: HashMap::new(),
        verdicts: HashMap::new(),
    };
    for drift in drifts.iter_mut().filter(|drift| drift.is_new) {
        let root = drift.base.worktrees.first().and_then(|worktree| below(&worktree.root, &record.workspace));
        drift.is_ignored = root.is_some_and(|root| rules.outermost_match(root, true).is_some());
    }
    // What can never be applied must not be offered as merely ignored.
    for change in changes.iter_mut().filter(|change| !matches!(change.hold, Some(Hold::Always(_)))) {
        change.ignored = rules.outermost_match(&change.path, change.is_directory);
    }
    unmark_tracked(project, outer, changes);
    // Applying only the deletion half of a move would lose the file.
    let deleted = changes.iter().filter(|change| change.kind == Kind::Deleted && change.ignored.is_none());
    let deleted: HashSet<_> = deleted.filter_map(|change| change.host).map(Fingerprint::portable).collect();
    let is_moved = |change: &&mut Change| change.own.is_some_and(|own| deleted.contains(&own.portable()));
    changes.iter_mut().filter(is_moved).for_each(|change| change.ignored = None);
}

/// The repository whose working tree holds the whole project.
#[derive(Clone, Copy)]
struct Outer<'a> {
    root: &'a Path,
    /// The project's path in there.
    prefix: &'a Path,
    directory: &'a Path,
    common: &'a Path,
}

impl<'a> Outer<'a> {
    fn of(record: &'a Record) -> Option<Self> {
        record.repositories.iter().find_map(|Repository { common, worktrees, .. }| {
            worktrees.iter().find_map(|Worktree { root, directory, .. }| {
                Some(Self { root, prefix: below(&record.workspace, root)?, directory, common })
            })
        })
    }
}

/// Ignore rules do not apply to a tracked file. One that the project's own index has no say on may be tracked.
fn unmark_tracked(project: BorrowedFd<'_>, outer: Option<Outer<'_>>, changes: &mut [Change]) {
    let mut doubtful: Vec<&mut Change> =
        changes.iter_mut().filter(|change| change.ignored.is_some() && change.kind != Kind::Added).collect();
    if doubtful.is_empty() {
        return;
    }
    let paths: HashSet<&[u8]> = doubtful.iter().map(|change| change.path.as_os_str().as_bytes()).collect();
    let read = |directory: Option<&Path>, name: &str| {
        let directory =
            directory.map_or_else(|| tree::open_dir(project, ".git"), tree::open_absolute).ok()?;
        tree::read(directory, name, git_index::MAX_SIZE).ok()
    };
    let index = read(outer.map(|outer| outer.directory), "index").unwrap_or_default();
    let config = read(outer.map(|outer| outer.common), "config").unwrap_or_default();
    let prefix = outer.map_or(Path::new(""), |outer| outer.prefix);
    let inner = |path: &[u8]| {
        Some(below(Path::new(OsStr::from_bytes(path)), prefix)?.as_os_str().as_bytes().to_vec())
    };
    let tracked = Index::parse(&index, &config)
        .map(|index| index.paths(|path| inner(path).is_some_and(|path| paths.contains(path.as_slice()))));
    let tracked: Option<HashSet<Vec<u8>>> =
        tracked.map(|paths| paths.iter().filter_map(|path| inner(path)).collect());
    let is_in_submodule = |ignored: &PathBuf| {
        let mut above = ignored.ancestors().skip(1).filter(|above| !above.as_os_str().is_empty());
        above.any(|above| tree::stat(project, above.join(".git")).is_ok())
    };
    for change in &mut doubtful {
        let may_be_tracked =
            tracked.as_ref().is_none_or(|tracked| tracked.contains(change.path.as_os_str().as_bytes()));
        change.ignored.take_if(|ignored| may_be_tracked || is_in_submodule(ignored));
    }
}

struct Rules<'a> {
    /// The top of the repository, and the project's path in there.
    top: BorrowedFd<'a>,
    prefix: &'a Path,
    general: [Gitignore; 2],
    by_directory: HashMap<PathBuf, Gitignore>,
    /// For directories.
    verdicts: HashMap<PathBuf, Option<PathBuf>>,
}

impl Rules<'_> {
    fn outermost_match(&mut self, path: &Path, is_directory: bool) -> Option<PathBuf> {
        let parent = path.parent()?;
        if !self.verdicts.contains_key(parent) {
            let verdict = self.outermost_match(parent, true);
            self.verdicts.insert(parent.to_owned(), verdict);
        }
        let above = self.verdicts.get(parent).cloned().flatten();
        // A pattern such as `.*` says nothing about git's own directory.
        above.or_else(|| {
            (!path.iter().any(|part| part == ".git") && self.matches(path, is_directory))
                .then(|| path.to_owned())
        })
    }

    fn matches(&mut self, path: &Path, is_directory: bool) -> bool {
        let path = &self.prefix.join(path);
        for directory in path.ancestors().skip(1) {
            let rules = self.by_directory.entry(directory.to_owned());
            let rules = rules.or_insert_with(|| load(self.top, &directory.join(".gitignore")));
            let verdict = rules.matched(path.strip_prefix(directory).unwrap_or(path), is_directory);
            if !verdict.is_none() {
                return verdict.is_ignore();
            }
        }
        let mut verdicts = self.general.iter().map(|rules| rules.matched(path, is_directory));
        verdicts.find(|verdict| !verdict.is_none()).is_some_and(|verdict| verdict.is_ignore())
    }
}

fn load(project: BorrowedFd<'_>, file: &Path) -> Gitignore {
    let bytes = tree::read(project, file, MAX_RULES_SIZE).unwrap_or_default();
    let mut builder = GitignoreBuilder::new(".");
    for line in String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').lines() {
        let _ = builder.add_line(None, line);
    }
    builder.build().unwrap_or_else(|_| Gitignore::empty())
}
