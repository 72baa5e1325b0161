//! Describes one change that a sandbox has made to a file or a directory.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use gabion_base::Time;
use gabion_survey::EntryKind as FileKind;

use crate::content::Fingerprint;
use crate::database_files::Database;
use crate::ledger::BaseEntry;

/// The reason for holding back a file that the record lists as trusted.
pub(crate) const TRUSTED_INDIRECTLY: &str = "git's settings or a start-up file lead to it";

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
