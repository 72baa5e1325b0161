//! The list of a sandbox's changes, and access to both sides' files for each change.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use gabion_base::Time;
use gabion_policy::paths::below;
use gabion_store::Stack;
use gabion_survey::EntryKind as FileKind;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::content::{self, Fingerprint};
use crate::databases::Database;
use crate::git::{History, RepositoryDiff};
use crate::ledger::BaseEntry;
use crate::merge::{Ancestor, Unmerged};

/// What happened to a path. The variants are in the order in which changes are listed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Deleted,
    Modified,
    Added,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Deleted => "deleted",
            Self::Modified => "modified",
            Self::Added => "added",
        }
    }
}

/// How a change is held back, with the reason that the user is shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hold {
    /// The change is applied only when the user asks for it by name.
    UntilNamed(&'static str),
    /// The change is never applied.
    Always(&'static str),
}

impl Hold {
    pub fn reason(self) -> &'static str {
        let (Self::UntilNamed(reason) | Self::Always(reason)) = self;
        reason
    }
}

/// One file or directory that the sandbox has added, modified or deleted.
#[derive(Clone, Debug)]
pub struct Change {
    /// The path, relative to the project.
    pub path: PathBuf,
    /// Where the sandbox has the file, if the user has renamed it to `path` meanwhile.
    pub path_inside: Option<PathBuf>,
    pub kind: Kind,
    pub is_directory: bool,
    pub hold: Option<Hold>,
    /// Why the change deserves a closer look, although it is not held back.
    pub mark: Option<&'static str>,
    /// The outermost path at or above this one that the host's ignore rules match.
    pub ignored: Option<PathBuf>,
    /// The host changed the same path meanwhile, and the two cannot be merged.
    pub conflict: bool,
    /// A process of the host has the file open for writing, or locked, and that makes it a conflict.
    pub is_in_use: bool,
    /// The database that the file is a part of.
    pub database: Option<Arc<Database>>,
    /// The content and mode that keep both sides' edits.
    pub merged: Option<(Vec<u8>, u32)>,
    /// If `merged` has secrets in it, the host's content and the merged content, both redacted.
    pub(crate) redacted: Option<Box<[Vec<u8>; 2]>>,
    /// The other half of a rename.
    pub counterpart: Option<PathBuf>,
    /// The change is committed on a branch that the user does not have checked out, and arrives only with that branch.
    pub on_branch: bool,
    /// What the host had there when the change was listed.
    pub host: Option<Fingerprint>,
    /// The sandbox's file, or `None` for a deletion.
    pub own: Option<Fingerprint>,
    /// When the sandbox's file was last written or moved.
    pub written: Option<Time>,
    /// Which of the area's layers has the sandbox's file.
    pub(crate) level: usize,
    /// For a child, which of its inherited layers has the file that `host` describes.
    pub(crate) inherited_level: usize,
    /// The change is a deleted directory, which is not listed because the deletions inside it stand for it.
    pub(crate) implied: bool,
    /// What the merge base has at this path.
    pub(crate) base_entry: BaseEntry,
}

impl Change {
    pub(crate) fn new(path: PathBuf, kind: Kind, file_kind: FileKind) -> Self {
        Self {
            hold: gabion_policy::trusted_later::reason(&path).map(Hold::UntilNamed),
            mark: gabion_policy::trusted_later::mark(&path),
            path,
            path_inside: None,
            kind,
            is_directory: file_kind == FileKind::Directory,
            ignored: None,
            conflict: false,
            is_in_use: false,
            database: None,
            merged: None,
            redacted: None,
            counterpart: None,
            on_branch: false,
            host: None,
            own: None,
            written: None,
            level: 0,
            inherited_level: 0,
            implied: false,
            base_entry: BaseEntry::Absent,
        }
    }

    /// The path that the sandbox and the ledger know the file by.
    pub fn sandbox_path(&self) -> &Path {
        self.path_inside.as_ref().unwrap_or(&self.path)
    }

    /// Whether this is the deletion half of a rename, which the other half stands for in a report.
    pub fn is_renamed_away(&self) -> bool {
        self.kind == Kind::Deleted && self.counterpart.is_some()
    }
}

/// The open directories from which the host's and the sandbox's files are read.
#[derive(Default)]
pub(crate) struct ComparedTrees {
    pub project: Option<OwnedFd>,
    /// The project has been removed, and `project` is only a snapshot's copy of it.
    pub is_project_gone: bool,
    /// The project's areas, by their paths in it.
    pub areas: Vec<(PathBuf, Stack)>,
    /// For a child, the areas as it inherited them from its parent. They stand for the host's side.
    pub inherited_areas: Vec<(PathBuf, Stack)>,
    /// For a child, the versions that it inherited of the files that the host has changed since.
    pub rewound: BTreeMap<PathBuf, Ancestor>,
}

fn innermost_area<'s, 'p>(
    areas: &'s [(PathBuf, Stack)],
    path: &'p Path,
) -> io::Result<(&'s Stack, &'p Path)> {
    let enclosing = areas.iter().filter_map(|(prefix, stack)| Some((stack, below(path, prefix)?)));
    Ok(enclosing.min_by_key(|(_, rest)| rest.as_os_str().len()).ok_or(Errno::NOENT)?)
}

impl ComparedTrees {
    pub fn project(&self) -> io::Result<BorrowedFd<'_>> {
        Ok(self.project.as_ref().ok_or(Errno::NOENT)?.as_fd())
    }

    /// Returns the area that holds `path`, and the path within that area.
    pub fn area<'p>(&self, path: &'p Path) -> io::Result<(&Stack, &'p Path)> {
        innermost_area(&self.areas, path)
    }

    /// Returns the layer that has the sandbox's file, and the file's path within that layer.
    pub fn locate_sandbox_file<'c>(&self, change: &'c Change) -> io::Result<(BorrowedFd<'_>, &'c Path)> {
        let (stack, rest) = self.area(change.sandbox_path())?;
        Ok((stack.at(change.level)?, rest))
    }

    pub fn read_sandbox_file(&self, change: &Change, limit: u64) -> io::Result<Vec<u8>> {
        let (layer, path) = self.locate_sandbox_file(change)?;
        content::read(layer, path, limit)
    }

    pub fn read_host_file(&self, change: &Change, limit: u64) -> io::Result<Vec<u8>> {
        if self.inherited_areas.is_empty() {
            return content::read(self.project()?, &change.path, limit);
        }
        if let Some(rewound) = self.rewound.get(&change.path) {
            return Ok(rewound.bytes.clone());
        }
        let (stack, rest) = innermost_area(&self.inherited_areas, &change.path)?;
        content::read(stack.at(change.inherited_level)?, rest, limit)
    }
}

/// Everything that a sandbox has and the host lacks.
#[derive(Default)]
pub struct Changes {
    /// The changes to files, in the order in which they can be applied.
    pub(crate) all: Vec<Change>,
    pub(crate) trees: ComparedTrees,
    /// The repositories whose refs are not as the host has them.
    pub(crate) repo_diffs: Vec<RepositoryDiff>,
    /// The conflicts that are between two versions of a text.
    pub(crate) unmerged: BTreeMap<PathBuf, Unmerged>,
    /// A directory is in the middle of being renamed, and its changes are left out.
    pub has_unfinished_rename: bool,
}

/// How many changes of each kind a sandbox has, for summaries. Each change counts in one field only.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ChangeCounts {
    pub deleted: usize,
    pub renamed: usize,
    pub modified: usize,
    pub added: usize,
    pub held_back: usize,
    pub ignored: usize,
    pub history: History,
}

impl ChangeCounts {
    /// Whether there is anything but ignored files.
    pub fn has_work(&self) -> bool {
        self.deleted + self.renamed + self.modified + self.added + self.held_back > 0 || self.history.changed
    }

    pub fn is_empty(&self) -> bool {
        !self.has_work() && self.ignored == 0
    }
}

impl Changes {
    /// Treats the files that would arrive only with their branch as ordinary changes again.
    pub fn disregard_branches(&mut self) {
        for change in &mut self.all {
            change.on_branch = false;
        }
    }

    /// Returns the changes to show. Held-back files come first, then marked ones, and then deletions.
    pub fn listed(&self) -> Vec<&Change> {
        let mut listed: Vec<&Change> = self.all.iter().filter(|change| !change.implied).collect();
        listed.sort_by_key(|change| {
            (
                change.ignored.is_some(),
                change.hold.is_none(),
                change.mark.is_none(),
                change.kind,
                &change.path,
            )
        });
        listed
    }

    pub fn count_changes(&self) -> ChangeCounts {
        let mut counts = ChangeCounts { history: History::of(&self.repo_diffs), ..ChangeCounts::default() };
        for change in self.all.iter().filter(|change| !change.implied && !change.is_renamed_away()) {
            if change.ignored.is_some() {
                counts.ignored += 1;
            } else if change.hold.is_some() {
                counts.held_back += 1;
            } else if change.counterpart.is_some() {
                counts.renamed += 1;
            } else {
                match change.kind {
                    Kind::Deleted => counts.deleted += 1,
                    Kind::Modified => counts.modified += 1,
                    Kind::Added => counts.added += 1,
                }
            }
        }
        counts
    }
}
