//! The merge base: for each path, the version that the sandbox and the host last had in common. It is what the sandbox
//! started with, except where the ledger says otherwise.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use gabion_base::entry::EntryRef;
use gabion_base::{Context, Result, Time, tree};
use gabion_baseline::{Manifest, Storage, Tree};
use gabion_policy::paths::is_within;
use gabion_store::{Baseline, Repository, RootFilesystem, Worktree};
use gabion_survey::{EntryKind as FileKind, Listing, Survey};
use rustix::fs::{self, Stat};

use crate::ReviewedSandbox;
use crate::content::{self, Stamp};
use crate::ledger::{BaseEntry, BaseFile, Ledger};

/// What the sandbox started with.
enum StartingTree<'a> {
    Baseline {
        baseline: &'a Baseline,
        listing: &'a Tree,
        files: RootFilesystem,
    },
    /// The sandbox's overlay lay on the host's own directory, or on a snapshot's copy. Only the names and the time are
    /// known.
    Survey(Listing<'a>),
}

/// Answers what the merge base has at a path, and whether either side's file still equals it.
pub(crate) struct MergeBase<'a> {
    pub reviewed: ReviewedSandbox<'a>,
    pub ledger: &'a Ledger,
    pub repositories: Vec<Repository>,
    /// The paths where the host has a secret, or had one.
    pub withheld: HashSet<&'a Path>,
    start: StartingTree<'a>,
    /// What the ledger and `withheld` add to each directory, or with `None` take from it.
    corrections: HashMap<&'a Path, Vec<(&'a OsStr, Option<FileKind>)>>,
}

/// A directory as the host has it now, and how that bears on what the base says of its entries.
pub(crate) struct HostDirectory {
    pub directory: Option<OwnedFd>,
    /// This is not the directory that the sandbox started with, so the times of its files prove nothing.
    pub replaced: bool,
    /// The host has removed this directory or one above it, or put something else there.
    pub lost: bool,
    /// Only the ledger knows what the base has in this directory.
    is_only_in_ledger: bool,
}

impl HostDirectory {
    pub fn stat(&self, name: &OsStr) -> Option<Stat> {
        tree::stat_entry(self.directory.as_ref()?, name).ok()
    }
}

impl<'a> MergeBase<'a> {
    /// Loads the baseline's manifest or the survey, and calls `visit` with the merge base that borrows it.
    pub fn with<T>(
        reviewed: ReviewedSandbox<'_>,
        ledger: &Ledger,
        visit: impl FnOnce(&MergeBase<'_>) -> Result<T>,
    ) -> Result<T> {
        if let Some(baseline) = &reviewed.record.baseline {
            let manifest = Manifest::load(reviewed.store, &baseline.layers)?;
            return visit(&MergeBase::on_baseline(reviewed, ledger, baseline, &manifest)?);
        }
        let path = reviewed.sandbox.survey_path(reviewed.record.epoch);
        let survey = Survey::open(&path).cannot_on("read", &path)?;
        visit(&MergeBase::new(
            reviewed,
            ledger,
            StartingTree::Survey(survey.listing().cannot_on("read", &path)?),
        ))
    }

    pub fn on_baseline(
        reviewed: ReviewedSandbox<'a>,
        ledger: &'a Ledger,
        baseline: &'a Baseline,
        manifest: &'a Manifest,
    ) -> Result<Self> {
        let files = RootFilesystem::new(reviewed.store.baseline_stack(baseline, &reviewed.record.workspace)?);
        Ok(Self::new(
            reviewed,
            ledger,
            StartingTree::Baseline { baseline, listing: manifest.workspace(), files },
        ))
    }

    fn new(reviewed: ReviewedSandbox<'a>, ledger: &'a Ledger, start: StartingTree<'a>) -> Self {
        let withheld = reviewed.record.withheld.iter().chain(&ledger.withheld);
        let withheld: HashSet<&Path> = withheld.map(|path| path.as_path()).collect();
        let mut corrections: HashMap<_, Vec<_>> = HashMap::new();
        let mut correct = |path: &'a Path, kind| {
            if let Some(parent) = path.parent()
                && let Some(name) = path.file_name()
            {
                corrections.entry(parent).or_default().push((name, kind));
            }
        };
        // A baseline lacks the secrets, but a file that the sandbox writes there still stands for the host's.
        if let StartingTree::Baseline { listing, .. } = &start {
            for path in withheld.iter().filter(|path| listing.directory(path).is_none()) {
                correct(path, Some(FileKind::File));
            }
        }
        for (path, base_entry) in &ledger.origins {
            correct(&path.0, base_entry.kind());
        }
        Self {
            reviewed,
            ledger,
            repositories: ledger.repositories(reviewed.record),
            withheld,
            start,
            corrections,
        }
    }

    /// Whether the sandbox has no baseline. The host's later edits then showed inside by themselves, so the sandbox may
    /// have built on them.
    pub fn lacks_baseline(&self) -> bool {
        matches!(self.start, StartingTree::Survey(_))
    }

    /// Describes the host's `directory`, which is at `path`. The top of one of the project's areas has no `parent`.
    pub fn host_directory(
        &self,
        path: &Path,
        directory: Option<OwnedFd>,
        parent: Option<&HostDirectory>,
    ) -> HostDirectory {
        let is_replaced = match &self.start {
            StartingTree::Baseline { .. } => false,
            StartingTree::Survey(listing) => {
                let inode = directory.as_ref().and_then(|open| fs::fstat(open).ok()).map(|stat| stat.st_ino);
                listing.directory(path).is_some_and(|surveyed| Some(surveyed.inode) != inode)
            }
        };
        HostDirectory {
            directory,
            replaced: is_replaced || parent.is_some_and(|parent| parent.replaced),
            lost: parent.is_some_and(|parent| parent.lost),
            is_only_in_ledger: parent.is_some_and(|parent| parent.is_only_in_ledger)
                || self.ledger.hides_start_below(path),
        }
    }

    /// Returns what the baseline has at `path`, whatever the ledger says.
    pub fn kind_in_baseline(&self, path: &Path) -> Option<FileKind> {
        let StartingTree::Baseline { listing, .. } = &self.start else { return None };
        if listing.directory(path).is_some() {
            return Some(FileKind::Directory);
        }
        listing.file(path).map(|_| FileKind::File)
    }

    /// Whether the base has something at `path` that nothing below the sandbox's layers has, so that deleting it leaves
    /// no whiteout.
    pub fn is_only_in_sandbox_layers(&self, path: &Path) -> bool {
        if self.ledger.base_entry(path).and_then(BaseEntry::kind).is_none() {
            return false;
        }
        match (&self.start, path.parent()) {
            (StartingTree::Baseline { .. }, _) => self.kind_in_baseline(path).is_none(),
            (StartingTree::Survey(listing), Some(parent)) if self.reviewed.record.project.is_some() => {
                !listing.entries(parent).any(|(name, _)| Some(name) == path.file_name())
            }
            (StartingTree::Survey(_), _) => false,
        }
    }

    /// Returns the list of the baseline's files, if the sandbox has a baseline.
    pub fn baseline_listing(&self) -> Option<&'a Tree> {
        let StartingTree::Baseline { listing, .. } = &self.start else { return None };
        Some(listing)
    }

    pub fn directory_in_baseline(&self, path: &Path) -> Option<&'a gabion_baseline::Directory> {
        self.baseline_listing()?.directory(path)
    }

    /// Opens the host's directory at any `path` of the project.
    pub fn host_directory_at(&self, project: BorrowedFd<'_>, path: &Path) -> HostDirectory {
        let parent = path.parent().map(|parent| self.host_directory_at(project, parent));
        self.host_directory(path, tree::open_dir(project, path).ok(), parent.as_ref())
    }

    /// Opens the host's directory at `path`, which is an entry of `parent`.
    pub fn host_subdirectory(&self, parent: &HostDirectory, path: &Path) -> HostDirectory {
        let open = |directory: &OwnedFd| tree::open_dir(directory.as_fd(), path.file_name()?).ok();
        self.host_directory(path, parent.directory.as_ref().and_then(open), Some(parent))
    }

    /// Returns the entries that the base has in the directory at `path`.
    pub fn entries(&self, path: &Path, host: &HostDirectory) -> BTreeMap<OsString, FileKind> {
        let mut entries = BTreeMap::new();
        match &self.start {
            _ if host.is_only_in_ledger => {}
            StartingTree::Survey(listing) => {
                entries.extend(listing.entries(path).map(|(name, kind)| (name.to_owned(), kind)));
            }
            StartingTree::Baseline { listing, .. } => {
                if let Some(directory) = listing.directory(path) {
                    entries.extend(directory.files.iter().map(|file| (file.name.clone(), FileKind::File)));
                    entries
                        .extend(directory.directories.iter().map(|name| (name.clone(), FileKind::Directory)));
                }
            }
        }
        for (name, kind) in self.corrections.get(path).into_iter().flatten() {
            match kind {
                Some(kind) => entries.insert(name.into(), *kind),
                None => entries.remove(*name),
            };
        }
        entries
    }

    /// Returns the mode of a directory that the base has.
    pub fn mode(&self, path: &Path) -> Option<u32> {
        let mode = match (self.ledger.base_entry(path), &self.start) {
            (Some(BaseEntry::Directory { mode, .. }), _) => *mode,
            (Some(_), _) => return None,
            (None, StartingTree::Survey(listing)) => listing.directory(path)?.mode,
            (None, StartingTree::Baseline { listing, .. }) => listing.directory(path)?.mode,
        };
        Some(mode & 0o777)
    }

    /// Returns the baseline's entry for the file at `path`, unless the base has moved on from it.
    pub fn baseline_entry(&self, path: &Path) -> Option<&gabion_baseline::File> {
        let StartingTree::Baseline { baseline, listing, .. } = &self.start else { return None };
        match self.ledger.base_entry(path) {
            None => listing.file(path),
            Some(BaseEntry::File(known)) if known.layer.as_ref() == baseline.layers.first() => {
                listing.file(path)
            }
            Some(_) => None,
        }
    }

    /// Gives `visit` the baseline's file at `path`, whatever the base has become since.
    pub fn with_file_at_start<T>(
        &self,
        path: &Path,
        visit: impl FnOnce(EntryRef<'_>, &Stat) -> T,
    ) -> Option<T> {
        let StartingTree::Baseline { files, .. } = &self.start else { return None };
        files.with(path, visit)
    }

    /// Gives `visit` the baseline's own file at `path`, if that is the base.
    pub fn with_baseline_file<T>(
        &self,
        path: &Path,
        visit: impl FnOnce(EntryRef<'_>, &Stat) -> T,
    ) -> Option<T> {
        let StartingTree::Baseline { baseline, files, .. } = &self.start else { return None };
        let entry = self.baseline_entry(path)?;
        files.with(path, |slot, stat| {
            // The host may have written through a hard link, and then the version that the sandbox found is lost.
            let is_intact = !entry.is_hard_link || is_unwritten(entry, stat, baseline);
            if is_intact { Some(visit(slot, stat)) } else { None }
        })?
    }

    /// Whether the file in `slot`, of either side, has the base's content and mode.
    pub fn has_content_of(&self, path: &Path, slot: EntryRef<'_>, stat: &Stat) -> bool {
        match self.ledger.base_entry(path).and_then(BaseEntry::digest) {
            Some(known) => content::digest(slot).is_ok_and(|digest| digest == *known),
            None => {
                let compare =
                    |start: EntryRef<'_>, start_stat: &Stat| content::are_same(start, start_stat, slot, stat);
                self.with_baseline_file(path, compare).unwrap_or(false)
            }
        }
    }

    /// Whether the host's file, in the directory `host`, is still the base's version.
    pub fn is_unchanged(&self, path: &Path, now: &Stat, host: &HostDirectory) -> bool {
        let is_same_file = match (self.baseline_entry(path), self.ledger.base_entry(path), &self.start) {
            (Some(entry), _, StartingTree::Baseline { baseline, .. }) => is_as_listed(entry, now, baseline),
            (_, Some(BaseEntry::File(known)), _) => known.stamp == Some(Stamp::of(now)),
            (_, None, StartingTree::Survey(_)) => {
                is_older(Time::changed(now), self.reviewed.record.since) && !host.replaced
            }
            (_, None, StartingTree::Baseline { .. }) => self.withheld.contains(path),
            (_, Some(_), _) => false,
        };
        if is_same_file {
            return true;
        }
        let (Some(directory), Some(name)) = (&host.directory, path.file_name()) else { return false };
        self.has_content_of(path, (directory.as_fd(), name), now)
    }

    /// Returns the base at `path` in the form that the ledger has. `was` is what [`Self::entries`] lists there.
    pub fn base_entry(&self, path: &Path, was: Option<FileKind>, host: &HostDirectory) -> BaseEntry {
        if let Some(known) = self.ledger.base_entry(path) {
            return known.clone();
        }
        match was {
            None | Some(FileKind::Special) => BaseEntry::Absent,
            Some(FileKind::Directory) => {
                BaseEntry::Directory { mode: self.mode(path).unwrap_or(0o755), listed: false }
            }
            Some(FileKind::File | FileKind::Symlink) => {
                let now = path.file_name().and_then(|name| host.stat(name));
                let mut file = BaseFile {
                    stamp: now.filter(|now| self.is_unchanged(path, now, host)).as_ref().map(Stamp::of),
                    ..BaseFile::default()
                };
                match &self.start {
                    StartingTree::Baseline { baseline, .. } => file.layer = baseline.layers.first().cloned(),
                    StartingTree::Survey(_) => {
                        file.commit =
                            self.worktree_of(path).and_then(|(_, worktree)| worktree.merge_base.clone());
                    }
                }
                BaseEntry::File(Box::new(file))
            }
        }
    }

    /// Returns the innermost working tree that holds `path`, with its repository.
    pub fn worktree_of(&self, path: &Path) -> Option<(&Repository, &Worktree)> {
        let path = self.reviewed.record.workspace.join(path);
        let all =
            self.repositories.iter().flat_map(|known| known.worktrees.iter().map(move |tree| (known, tree)));
        all.filter(|(_, tree)| is_within(&path, &tree.root))
            .max_by_key(|(_, tree)| tree.root.as_os_str().len())
    }
}

/// Whether a file with this change time was last written before the start at `since`. A start waits out the kernel's
/// tick, but not that of a filesystem which counts in seconds.
fn is_older(changed: Time, since: Time) -> bool {
    if changed.is_whole_second() { gabion_survey::is_settled(changed, since) } else { changed < since }
}

/// Whether `now` describes the very file that a baseline lists, with nothing written to it since.
fn is_as_listed(entry: &gabion_baseline::File, now: &Stat, baseline: &Baseline) -> bool {
    if entry.is_hard_link || entry.storage == Storage::Mounted {
        return is_unwritten(entry, now, baseline);
    }
    // A file that is not stored cannot be compared, so its stamp has to do.
    (entry.is_settled || entry.storage == Storage::NotStored)
        && entry.stamp == gabion_baseline::Stamp::of(now)
}

/// Whether nothing has been written to a file that the sandbox shares with the host. A start does not look at such
/// files, so the entry's time may be from before a write that the sandbox has always seen.
fn is_unwritten(entry: &gabion_baseline::File, now: &Stat, baseline: &Baseline) -> bool {
    let now = gabion_baseline::Stamp::of(now);
    let was_written_earlier =
        now.modified > entry.stamp.modified && gabion_survey::is_settled(now.modified, baseline.taken);
    entry.stamp.has_content_of(now) || (now.inode == entry.stamp.inode && was_written_earlier)
}
