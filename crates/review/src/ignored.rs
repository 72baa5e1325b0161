//! Which paths git would ignore. The rules come from the host's copy, so a sandbox cannot tuck a change
//! out of sight by editing `.gitignore`.

use std::collections::{HashMap, HashSet};
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use gabion_base::tree;
use gabion_survey::git_index::{self, Index};
use ignore::gitignore::{Gitignore, GitignoreBuilder};

use crate::change::{Change, Hold, Kind};
use crate::content::Fingerprint;

const MAX_RULES_SIZE: u64 = 1 << 20;

pub(crate) fn mark(project: BorrowedFd<'_>, changes: &mut [Change]) {
    if changes.is_empty() {
        return;
    }
    let mut rules = Rules {
        project,
        general: [load(project, Path::new(".git/info/exclude")), GitignoreBuilder::new("").build_global().0],
        by_directory: HashMap::new(),
        verdicts: HashMap::new(),
    };
    // What can never be applied must not be offered as merely ignored.
    for change in changes.iter_mut().filter(|change| !matches!(change.hold, Some(Hold::Always(_)))) {
        change.ignored = rules.outermost_match(&change.path, change.is_directory);
    }
    unmark_tracked(project, changes);
    // Applying only the deletion half of a move would lose the file.
    let deleted = changes.iter().filter(|change| change.kind == Kind::Deleted && change.ignored.is_none());
    let deleted: HashSet<_> = deleted.filter_map(|change| change.host).map(Fingerprint::portable).collect();
    let is_moved = |change: &&mut Change| change.own.is_some_and(|own| deleted.contains(&own.portable()));
    changes.iter_mut().filter(is_moved).for_each(|change| change.ignored = None);
}

/// Ignore rules do not apply to a tracked file. One that the project's own index has no say on may be tracked.
fn unmark_tracked(project: BorrowedFd<'_>, changes: &mut [Change]) {
    let mut doubtful: Vec<&mut Change> =
        changes.iter_mut().filter(|change| change.ignored.is_some() && change.kind != Kind::Added).collect();
    if doubtful.is_empty() {
        return;
    }
    let paths: HashSet<&[u8]> = doubtful.iter().map(|change| change.path.as_os_str().as_bytes()).collect();
    let read = |name: &str| tree::read(project, name, git_index::MAX_SIZE).unwrap_or_default();
    let tracked = Index::parse(&read(".git/index"), &read(".git/config"))
        .map(|index| index.paths(|path| paths.contains(path)));
    let tracked: Option<HashSet<Vec<u8>>> = tracked.map(HashSet::from_iter);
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
    project: BorrowedFd<'a>,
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
        for directory in path.ancestors().skip(1) {
            let rules = self.by_directory.entry(directory.to_owned());
            let rules = rules.or_insert_with(|| load(self.project, &directory.join(".gitignore")));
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
