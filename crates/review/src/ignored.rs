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
    // Ignore rules do not apply to a file that is tracked.
    let is_doubtful = |change: &Change| change.ignored.is_some() && change.kind != Kind::Added;
    let doubtful: HashSet<&[u8]> =
        changes.iter().filter(|c| is_doubtful(c)).map(|c| c.path.as_os_str().as_bytes()).collect();
    if !doubtful.is_empty() {
        let read = |name: &str| tree::read(project, name, git_index::MAX_SIZE).unwrap_or_default();
        let tracked = Index::parse(&read(".git/index"), &read(".git/config"))
            .map(|index| index.paths(|path| doubtful.contains(path)));
        let tracked: HashSet<Vec<u8>> = tracked.into_iter().flatten().collect();
        changes
            .iter_mut()
            .filter(|c| tracked.contains(c.path.as_os_str().as_bytes()))
            .for_each(|c| c.ignored = None);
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
