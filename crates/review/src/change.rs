use std::path::PathBuf;

use gabion_survey::Kind as FileKind;
use serde::{Deserialize, Serialize};

use crate::content::Fingerprint;
use crate::history::History;

/// In the order in which they are listed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Deleted,
    Modified,
    Added,
}

impl Kind {
    pub fn name(self) -> &'static str {
        ["deleted", "modified", "added"][self as usize]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hold {
    /// Applied only when it is asked for by name.
    UntilNamed(&'static str),
    Always(&'static str),
}

impl Hold {
    pub fn reason(self) -> &'static str {
        let (Self::UntilNamed(reason) | Self::Always(reason)) = self;
        reason
    }
}

#[derive(Clone, Debug)]
pub struct Change {
    /// Relative to the project.
    pub path: PathBuf,
    pub kind: Kind,
    pub is_directory: bool,
    pub hold: Option<Hold>,
    /// The outermost path at or above this one that the host's ignore rules match.
    pub ignored: Option<PathBuf>,
    /// The host changed the same path after the sandbox started.
    pub conflict: bool,
    /// A deleted directory that the deletions in it already stand for.
    pub(crate) implied: bool,
    /// What the host had there when the change was listed.
    pub(crate) host: Option<Fingerprint>,
    /// The sandbox's own file.
    pub(crate) own: Option<Fingerprint>,
}

impl Change {
    pub(crate) fn new(path: PathBuf, kind: Kind, file_kind: FileKind) -> Self {
        let hold = gabion_policy::trusted_later::reason(&path).map(Hold::UntilNamed);
        let is_directory = file_kind == FileKind::Directory;
        Self {
            path,
            kind,
            is_directory,
            hold,
            ignored: None,
            conflict: false,
            implied: false,
            host: None,
            own: None,
        }
    }
}

#[derive(Debug, Default)]
pub struct Changes {
    /// In the order in which they can be applied.
    pub(crate) all: Vec<Change>,
    pub history: History,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tally {
    pub deleted: usize,
    pub modified: usize,
    pub added: usize,
    pub held_back: usize,
    pub ignored: usize,
    pub history: History,
}

impl Tally {
    /// Whether there is anything but ignored files.
    pub fn has_work(&self) -> bool {
        self.deleted + self.modified + self.added + self.held_back > 0 || self.history.changed
    }

    pub fn is_empty(&self) -> bool {
        !self.has_work() && self.ignored == 0
    }
}

impl Changes {
    /// Deletions and held-back files come first.
    pub fn listed(&self) -> Vec<&Change> {
        let mut listed: Vec<&Change> = self.all.iter().filter(|change| !change.implied).collect();
        listed.sort_by_key(|change| {
            (change.ignored.is_some(), change.hold.is_none(), change.kind, &change.path)
        });
        listed
    }

    pub fn tally(&self) -> Tally {
        let mut tally = Tally { history: self.history, ..Tally::default() };
        for change in self.all.iter().filter(|change| !change.implied) {
            *match change.kind {
                _ if change.ignored.is_some() => &mut tally.ignored,
                _ if change.hold.is_some() => &mut tally.held_back,
                Kind::Deleted => &mut tally.deleted,
                Kind::Modified => &mut tally.modified,
                Kind::Added => &mut tally.added,
            } += 1;
        }
        tally
    }
}
