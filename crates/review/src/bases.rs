//! Copies of files as the sandbox found them, for merges. The commit at the start would be the wrong base for a
//! file with uncommitted edits: if the user then took those back, they would return as the sandbox's.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use gabion_base::{Time, tree};
use gabion_policy::paths::below;
use gabion_store::{Place, Repository, Worktree};
use gabion_survey::git_index::{self, Index};
use gabion_survey::git_refs;
use serde::{Deserialize, Serialize};

use crate::Subject;
use crate::change::{Change, Kind};
use crate::content::{self, Fingerprint};
use crate::ledger::{LARGEST_TEXT, MOST_TEXT, Origin};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Text {
    pub content: String,
    pub executable: bool,
}

impl Text {
    /// `None` unless it is a small text, that nobody wrote to while it was read.
    pub fn read(project: BorrowedFd<'_>, path: &Path) -> Option<Self> {
        let file =
            tree::stat(project, path).ok().as_ref().map(Fingerprint::of).filter(|file| file.is_file())?;
        let content = String::from_utf8(content::read(project, path, LARGEST_TEXT).ok()?).ok()?;
        let is_steady = tree::stat(project, path).ok().as_ref().map(Fingerprint::of) == Some(file);
        is_steady.then_some(Self { content, executable: file.permissions() & 0o100 != 0 })
    }
}

/// `None` for a file that differed from the commit, and that could not be kept.
pub(crate) type Bases = BTreeMap<Place, Option<Text>>;

pub(crate) fn load(subject: Subject<'_>) -> Bases {
    let bytes = std::fs::read(subject.sandbox.bases_path(subject.record)).unwrap_or_default();
    serde_json::from_slice::<Vec<_>>(&bytes).map(Bases::from_iter).unwrap_or_default()
}

/// Keeps the host's version of what the sandbox has modified, where that is still as it was.
pub fn keep_modified<'c>(subject: Subject<'_>, changes: impl IntoIterator<Item = &'c Change>) {
    // With no stamp, the host's file is known not to be the one that the sandbox found, however old it is.
    let is_wanted = |change: &&Change| {
        change.kind == Kind::Modified
            && change.ignored.is_none()
            && matches!(change.origin, Origin::File { stamp: Some(_), .. })
    };
    keep(subject, changes.into_iter().filter(is_wanted).map(|change| change.path.clone()).collect(), false);
}

/// Keeps the tracked files that differ from their commit. It looks at each tracked file once.
pub fn keep_uncommitted(subject: Subject<'_>) {
    let trees = subject
        .record
        .repositories
        .iter()
        .flat_map(|known| known.worktrees.iter().map(move |tree| (known, tree)));
    let paths = trees.filter_map(|(repository, tree)| uncommitted(repository, tree)).flatten();
    keep(
        subject,
        paths.filter_map(|path| below(&path, &subject.record.workspace).map(Path::to_owned)).collect(),
        true,
    );
}

fn uncommitted(repository: &Repository, worktree: &Worktree) -> Option<Vec<PathBuf>> {
    let (root, directory) =
        (tree::open_absolute(&worktree.root).ok()?, tree::open_absolute(&worktree.directory).ok()?);
    let bytes = tree::read(&directory, "index", git_index::MAX_SIZE).ok()?;
    let index =
        Index::parse(&bytes, &git_refs::read_list(tree::open_absolute(&repository.common).ok()?, "config"))?;
    // What is staged has been written since `HEAD` last moved.
    let moved = tree::stat(&directory, "logs/HEAD").map(|log| Time::modified(&log)).unwrap_or_default();
    let staged_from = (!index.is_a_known_tree()).then_some(moved);
    let mut found = Vec::new();
    index.each_file(|path, indexed| {
        let now = rustix::fs::statat(&root, path, rustix::fs::AtFlags::SYMLINK_NOFOLLOW).ok();
        let now = now.map(|now| (Time::modified(&now), now.st_size as u32));
        if now.is_some_and(|now| now != indexed || staged_from.is_some_and(|from| now.0 >= from)) {
            found.push(worktree.root.join(path));
        }
    });
    Some(found)
}

/// Does its best. A file that has changed since the start is too late to keep.
fn keep(subject: Subject<'_>, paths: Vec<PathBuf>, are_uncommitted: bool) {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let record = subject.record;
    let project = (!paths.is_empty() && record.project.is_none()).then(|| tree::open_root(&record.workspace));
    let Some(Ok(project)) = project else { return };
    let _turn = ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner);
    let mut bases = load(subject);
    let (known, mut size) =
        (bases.len(), bases.values().flatten().map(|text| text.content.len()).sum::<usize>());
    let is_as_found =
        |path: &Path| tree::stat(&project, path).is_ok_and(|now| Time::changed(&now) < record.since);
    let withheld: std::collections::HashSet<&Path> = record.withheld.iter().map(PathBuf::as_path).collect();
    for path in paths.into_iter().filter(|path| !path.ancestors().any(|above| withheld.contains(above))) {
        if bases.contains_key(path.as_path()) || !is_as_found(&path) {
            continue;
        }
        let text = (size < MOST_TEXT as usize)
            .then(|| Text::read(project.as_fd(), &path))
            .flatten()
            .filter(|_| is_as_found(&path));
        size += text.as_ref().map_or(0, |text| text.content.len());
        if text.is_some() || are_uncommitted {
            bases.insert(Place(path), text);
        }
    }
    if let Some(Ok(bytes)) = (bases.len() > known).then(|| serde_json::to_vec(&Vec::from_iter(bases))) {
        let _ = gabion_store::write_atomically(&subject.sandbox.bases_path(record), &bytes);
    }
}
