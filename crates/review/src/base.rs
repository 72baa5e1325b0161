//! The project as the sandbox found it: the survey of its latest start, as the ledger corrects it.

use std::collections::{BTreeMap, HashMap};
use std::ffi::{OsStr, OsString};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use gabion_base::{Context, Result, Time, tree};
use gabion_policy::paths::is_within;
use gabion_store::{Repository, Worktree};
use gabion_survey::{Kind as FileKind, Listing, Survey};
use rustix::fs::{self, Stat};

use crate::Subject;
use crate::content::Stamp;
use crate::ledger::{Ledger, Origin};
use crate::restored::Restored;

pub(crate) struct Base<'a> {
    pub subject: Subject<'a>,
    pub ledger: &'a Ledger,
    pub repositories: Vec<Repository>,
    listing: Listing<'a>,
    children: HashMap<&'a Path, Vec<(&'a OsStr, &'a Origin)>>,
    restored: Restored,
}

/// A directory as the host has it now, and how that bears on what the base says of its entries.
pub(crate) struct HostSide {
    pub directory: Option<OwnedFd>,
    /// It is not the directory that the sandbox started with, so the times of its files prove nothing.
    pub replaced: bool,
    /// The host has removed it or one above it, or put something else there.
    pub lost: bool,
    /// The survey says nothing of it.
    closed: bool,
}

impl HostSide {
    pub fn stat(&self, name: &OsStr) -> Option<Stat> {
        tree::stat_entry(self.directory.as_ref()?, name).ok()
    }
}

impl Base<'_> {
    pub fn with<T>(
        subject: Subject<'_>,
        ledger: &Ledger,
        work: impl FnOnce(&Base<'_>) -> Result<T>,
    ) -> Result<T> {
        let path = subject.sandbox.survey_path(subject.record.epoch);
        let survey = Survey::open(&path).cannot_on("read", &path)?;
        let mut children: HashMap<_, Vec<_>> = HashMap::new();
        for (path, origin) in &ledger.origins {
            if let Some((parent, name)) = path.0.parent().zip(path.0.file_name()) {
                children.entry(parent).or_default().push((name, origin));
            }
        }
        work(&Base {
            subject,
            ledger,
            repositories: ledger.repositories(subject.record),
            listing: survey.listing().cannot_on("read", &path)?,
            children,
            restored: Restored::load(subject.store, &subject.record.workspace),
        })
    }

    /// The side of the directory at `path`, or of the top of one of the project's areas.
    pub fn side(&self, path: &Path, directory: Option<OwnedFd>, parent: Option<&HostSide>) -> HostSide {
        let inode =
            directory.as_ref().and_then(|directory| fs::fstat(directory).ok()).map(|stat| stat.st_ino);
        let is_listed = |origin: &Origin| !matches!(origin, Origin::Directory { listed: false, .. });
        HostSide {
            directory,
            replaced: parent.is_some_and(|parent| parent.replaced)
                || self.listing.directory(path).is_some_and(|base| Some(base.inode) != inode),
            lost: parent.is_some_and(|parent| parent.lost),
            closed: parent.is_some_and(|parent| parent.closed)
                || self.ledger.origin(path).is_some_and(is_listed),
        }
    }

    pub fn below(&self, parent: &HostSide, path: &Path) -> HostSide {
        let open = |directory: &OwnedFd| tree::open_dir(directory.as_fd(), path.file_name()?).ok();
        self.side(path, parent.directory.as_ref().and_then(open), Some(parent))
    }

    pub fn entries(&self, path: &Path, side: &HostSide) -> BTreeMap<OsString, FileKind> {
        let surveyed = self.listing.entries(path).filter(|_| !side.closed);
        let mut entries: BTreeMap<_, _> = surveyed.map(|(name, kind)| (name.to_owned(), kind)).collect();
        for (name, origin) in self.children.get(path).into_iter().flatten() {
            match origin {
                Origin::Absent => entries.remove(*name),
                Origin::File { .. } => entries.insert(name.into(), FileKind::File),
                Origin::Directory { .. } => entries.insert(name.into(), FileKind::Directory),
            };
        }
        entries
    }

    /// Of a directory that was there.
    pub fn mode(&self, path: &Path) -> Option<u32> {
        match self.ledger.origin(path) {
            Some(Origin::Directory { mode, .. }) => Some(*mode),
            Some(_) => None,
            None => self.listing.directory(path).map(|base| base.mode & 0o777),
        }
    }

    /// Whether the host's file, in the directory `side`, is still the one that was there.
    pub fn is_unchanged(&self, path: &Path, now: &Stat, side: &HostSide) -> bool {
        let (stamp, since) = (Stamp::of(now), self.subject.record.since);
        let mut earlier = self.restored.earlier(stamp);
        match self.ledger.origin(path) {
            Some(Origin::File { stamp: Some(known), .. }) => {
                stamp == *known || earlier.any(|(was, _)| was == *known)
            }
            Some(_) => false,
            None if Time::changed(now) < since => !side.replaced,
            // A sandbox that started while the file was away saw another.
            None => earlier.any(|(was, away)| was.1 < since && since < away),
        }
    }

    /// What the ledger would have to say of `path` to do without the survey.
    pub fn origin(&self, path: &Path, was: Option<FileKind>, side: &HostSide) -> Origin {
        let explicit = || match was {
            None | Some(FileKind::Special) => Origin::Absent,
            Some(FileKind::Directory) => {
                Origin::Directory { mode: self.mode(path).unwrap_or(0o755), listed: false }
            }
            Some(FileKind::File | FileKind::Symlink) => {
                let now = path.file_name().and_then(|name| side.stat(name));
                Origin::File {
                    stamp: now.filter(|now| self.is_unchanged(path, now, side)).as_ref().map(Stamp::of),
                    commit: self.worktree_of(path).and_then(|(_, worktree)| worktree.merge_base.clone()),
                    taken: None,
                    text: None,
                }
            }
        };
        self.ledger.origin(path).cloned().unwrap_or_else(explicit)
    }

    /// The innermost that holds `path`.
    pub fn worktree_of(&self, path: &Path) -> Option<(&Repository, &Worktree)> {
        let path = self.subject.record.workspace.join(path);
        let all =
            self.repositories.iter().flat_map(|known| known.worktrees.iter().map(move |tree| (known, tree)));
        all.filter(|(_, tree)| is_within(&path, &tree.root))
            .max_by_key(|(_, tree)| tree.root.as_os_str().len())
    }
}
