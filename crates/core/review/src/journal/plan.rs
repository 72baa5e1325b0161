//! Collects a journal's steps, and keeps track of what the project will look like after those so far.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};

use gabion_base::entry::{self, EntryRef};
use gabion_base::{Context, Result, Time, blocks, tree};
use gabion_store::StoredPath;
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, Stat, StatxFlags};
use rustix::io::Errno;

use super::ProgressCallback;
use super::swap::{DirectoryAttributes, Draft, Stages, Step};
use crate::content::{self, Fingerprint, Stamp};
use crate::git;

pub(super) const STEPS_PER_REPORT: usize = 256;

/// Where the content of a step's new file comes from.
pub(crate) enum DraftSource<'a> {
    /// A file or link below a directory. It arrives as a new file, with no set-id bit.
    Fresh(BorrowedFd<'a>, Cow<'a, Path>),
    /// A file or link in a journal's backups. It comes back just as it was, but for its time.
    Backup(BorrowedFd<'a>, PathBuf),
    /// A merged content, with its mode.
    Bytes(&'a [u8], u32),
}

/// The directory of a repository, and the objects for it.
type Pack = (PathBuf, git::ObjectFiles);

/// How a new entry of some directory is made.
#[derive(Clone, Copy)]
struct Placement {
    /// The index of the stage on the same mount.
    stage: usize,
    owner: (u32, u32),
}

/// The steps of an apply or an undo. Adding a step reads the project, and changes nothing yet.
pub(crate) struct Plan<'a> {
    pub project: BorrowedFd<'a>,
    steps: Vec<Step>,
    /// The new file of each step that has one, with that step's number.
    sources: Vec<(usize, DraftSource<'a>)>,
    /// The changes of directories' modes. They come last, since they could be in the way of the other steps.
    mode_steps: Vec<Step>,
    packs: Vec<Pack>,
    /// The paths whose present entry a step takes away.
    removed: HashSet<PathBuf>,
    /// The paths where a step puts something, each with whether that is a directory.
    created: HashMap<PathBuf, bool>,
    /// The directories that something is made in.
    filled: HashSet<PathBuf>,
    /// A rename cannot leave a mount, so each has its own stage. These are the directories that hold them.
    stage_parents: BTreeMap<PathBuf, usize>,
    /// The placement for each directory that has been asked about.
    placements: HashMap<PathBuf, Placement>,
}

impl<'a> Plan<'a> {
    pub fn new(project: BorrowedFd<'a>) -> Self {
        Self {
            project,
            steps: Vec::new(),
            sources: Vec::new(),
            mode_steps: Vec::new(),
            packs: Vec::new(),
            removed: HashSet::new(),
            created: HashMap::new(),
            filled: HashSet::new(),
            stage_parents: BTreeMap::new(),
            placements: HashMap::new(),
        }
    }

    pub(super) fn step_count(&self) -> usize {
        self.steps.len()
    }

    /// Returns the number of the step that was added last.
    pub fn last_step(&self) -> Option<usize> {
        self.steps.len().checked_sub(1)
    }

    pub fn is_empty(&self) -> bool {
        self.steps.is_empty() && self.mode_steps.is_empty()
    }

    /// Returns what the host has at `path`, unless a step does away with it.
    pub fn existing(&self, path: &Path) -> Option<Stat> {
        let is_gone =
            path.ancestors().any(|above| self.removed.contains(above) || self.created.contains_key(above));
        if is_gone { None } else { tree::stat(self.project, path).ok() }
    }

    /// Whether there will be nothing at `path` after the steps so far.
    pub fn is_free(&self, path: &Path) -> bool {
        !self.created.contains_key(path) && self.existing(path).is_none()
    }

    fn is_directory(&self, path: &Path) -> bool {
        let is_there = || self.existing(path).is_some_and(|stat| tree::kind(&stat) == FileType::Directory);
        self.created.get(path).copied().unwrap_or_else(is_there)
    }

    /// Returns the stage and the owner for a new entry of `directory`. A directory that is still to be made has its
    /// parent's.
    fn placement_in(&mut self, directory: &Path) -> Placement {
        if let Some(placement) = self.placements.get(directory) {
            return *placement;
        }
        let mount = |path: &Path| {
            let about = fs::statx(
                tree::open_dir(self.project, path).ok()?,
                "",
                AtFlags::EMPTY_PATH,
                StatxFlags::MNT_ID,
            )
            .ok()?;
            Some((about.stx_mnt_id, about.stx_dev_major, about.stx_dev_minor))
        };
        let owner = self.existing(directory).map(|stat| entry::owner(&stat));
        let placement = match directory.parent() {
            Some(parent) if owner.is_none() || mount(parent) == mount(directory) => {
                let above = self.placement_in(parent);
                Placement { stage: above.stage, owner: owner.unwrap_or(above.owner) }
            }
            _ => {
                let next = self.stage_parents.len();
                let stage = *self.stage_parents.entry(directory.to_owned()).or_insert(next);
                Placement { stage, owner: owner.unwrap_or_default() }
            }
        };
        self.placements.insert(directory.to_owned(), placement);
        placement
    }

    /// Makes a directory and those above it, unless they exist. Returns false if something else is in the way.
    pub fn make_directory(&mut self, path: &Path, mode_of: &dyn Fn(&Path) -> u32) -> bool {
        if self.is_directory(path) {
            return true;
        }
        let Some(parent) = path.parent() else { return false };
        if !self.is_free(path) || !self.make_directory(parent, mode_of) {
            return false;
        }
        let mode = mode_of(path);
        let owner = self.placement_in(parent).owner;
        // The directory has to be writable until the other steps have filled it.
        let writable = DirectoryAttributes { mode: mode | 0o700, owner };
        let wanted = DirectoryAttributes { mode, owner };
        self.steps.push(Step::Directory {
            path: StoredPath(path.to_owned()),
            old: None,
            new: Some(writable),
        });
        if writable != wanted {
            self.mode_steps.push(Step::Directory {
                path: StoredPath(path.to_owned()),
                old: Some(writable),
                new: Some(wanted),
            });
        }
        self.created.insert(path.to_owned(), true);
        self.filled.insert(parent.to_owned());
        true
    }

    /// Changes a directory's mode. Returns false if the host has no directory at `path`.
    pub fn set_mode(&mut self, path: &Path, mode: u32) -> bool {
        let Some(stat) = self.existing(path) else { return false };
        if !self.is_directory(path) {
            return false;
        }
        let old = DirectoryAttributes::of(&stat);
        self.mode_steps.push(Step::Directory {
            path: StoredPath(path.to_owned()),
            old: Some(old),
            new: Some(DirectoryAttributes { mode, ..old }),
        });
        true
    }

    /// Removes a directory that the steps so far have emptied. Returns false if anything in it stays.
    pub fn remove_if_emptied(&mut self, path: &Path) -> bool {
        let entries = tree::open_dir(self.project, path).and_then(tree::entries);
        let is_emptied =
            entries.is_ok_and(|entries| entries.iter().all(|(name, _)| self.is_free(&path.join(name))));
        let Some(old) = self.existing(path) else { return false };
        if !is_emptied || self.filled.contains(path) {
            return false;
        }
        self.steps.push(Step::Directory {
            path: StoredPath(path.to_owned()),
            old: Some(DirectoryAttributes::of(&old)),
            new: None,
        });
        self.removed.insert(path.to_owned());
        true
    }

    /// Replaces, adds or with no `source` deletes a file, in a directory that exists or has been made. Returns false
    /// if the host does not have what is `expected`.
    pub fn set_file(
        &mut self,
        path: &Path,
        expected: Option<Fingerprint>,
        source: Option<DraftSource<'a>>,
    ) -> bool {
        let now = self.existing(path);
        let is_file = now.as_ref().is_none_or(|now| tree::kind(now) != FileType::Directory);
        let Some(parent) = path.parent() else { return false };
        if !is_file || now.as_ref().map(Fingerprint::of) != expected || self.created.contains_key(path) {
            return false;
        }
        let Placement { stage, owner } = self.placement_in(parent);
        let old = now.as_ref().map(|now| (Fingerprint::of(now), Stamp::of(now)));
        let owner = now.as_ref().map_or(owner, entry::owner);
        if let Some(source) = source {
            self.created.insert(path.to_owned(), false);
            self.sources.push((self.steps.len(), source));
            if !self.filled.contains(parent) {
                self.filled.insert(parent.to_owned());
            }
        }
        if old.is_some() {
            self.removed.insert(path.to_owned());
        }
        self.steps.push(Step::File { path: StoredPath(path.to_owned()), stage, owner, old, new: None });
        true
    }

    pub fn add_git_steps(&mut self, steps: impl IntoIterator<Item = git::Step>) {
        self.steps.extend(steps.into_iter().map(Step::Git));
    }

    pub fn add_pack(&mut self, common: &Path, files: git::ObjectFiles) {
        self.packs.push((common.to_owned(), files));
    }

    pub(super) fn stage_paths(&self, id: &str) -> Vec<StoredPath> {
        let mut stage_parents: Vec<_> = self.stage_parents.iter().collect();
        stage_parents.sort_by_key(|(_, index)| **index);
        stage_parents
            .into_iter()
            .map(|(parent, _)| StoredPath(parent.join(format!(".gabion-apply-{id}"))))
            .collect()
    }

    /// Writes the new files into the stages. Returns the final steps, and the packs.
    pub(super) fn write_drafts(
        self,
        stages: &Stages<'_>,
        progress: ProgressCallback<'_>,
    ) -> Result<(Vec<Step>, Vec<Pack>)> {
        let Self { mut steps, sources, mode_steps, packs, removed, created, .. } = self;
        let is_removed = |path: &StoredPath| removed.contains(&path.0) && created.get(&path.0) != Some(&true);
        let is_due = |step: &Step| !matches!(step, Step::Directory { path, .. } if is_removed(path));
        steps.extend(mode_steps.into_iter().rev().filter(is_due));
        drop(removed);
        drop(created);
        let total = steps.len() as u64;
        for (written, (number, source)) in sources.into_iter().enumerate() {
            if written % STEPS_PER_REPORT == 0 {
                progress(number as u64 * 3 / 4, total)?;
            }
            if let Some(Step::File { path, stage, owner, new, .. }) = steps.get_mut(number) {
                let (directory, name) = stages.slot(*stage, number).cannot_on("write", &path.0)?;
                *new = Some(write_draft(&source, (directory, &name), *owner).cannot_on("write", &path.0)?);
            }
        }
        Ok((steps, packs))
    }
}

fn write_draft(source: &DraftSource<'_>, draft: EntryRef<'_>, owner: (u32, u32)) -> io::Result<Draft> {
    let mut written = None;
    match source {
        DraftSource::Backup(root, path) => {
            let (parent, name) = tree::open_parent(root, path)?;
            entry::link_or_copy((parent.as_fd(), name), draft)?;
            // With its old time, `make` would take what was built from the applied version for current.
            entry::set_time(draft, Time::now())?;
        }
        DraftSource::Bytes(bytes, mode) => {
            let mut file = entry::create(draft)?;
            file.write_all(bytes)?;
            fs::fchmod(file, Mode::from_raw_mode(*mode))?;
        }
        DraftSource::Fresh(root, path) => written = copy_fresh(*root, path, draft)?,
    }
    if !matches!(source, DraftSource::Backup(..)) {
        entry::set_owner(draft, owner)?;
    }
    let stat = tree::stat_entry(draft.0, draft.1)?;
    let digest = match written {
        Some(bytes) => content::digest_of_bytes(&stat, &bytes),
        None => content::digest(draft)?,
    };
    Ok(Draft { inode: stat.st_ino, digest, fingerprint: Some(Fingerprint::of(&stat)) })
}

/// Copies a file or link to `draft`. Returns the content of a small file, so that it need not be read again.
fn copy_fresh(root: BorrowedFd<'_>, path: &Path, draft: EntryRef<'_>) -> io::Result<Option<Vec<u8>>> {
    let source = match tree::open(root, path, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY) {
        Err(Errno::LOOP) => {
            let (parent, name) = tree::open_parent(root, path)?;
            fs::symlinkat(fs::readlinkat(&parent, name, [])?.as_c_str(), draft.0, draft.1)?;
            return Ok(None);
        }
        opened => File::from(opened?),
    };
    let stat = fs::fstat(&source)?;
    if tree::kind(&stat) != FileType::RegularFile {
        return Err(Errno::INVAL.into());
    }
    let mut file = entry::create(draft)?;
    let mut bytes = None;
    if stat.st_size as u64 <= blocks::BLOCK_SIZE {
        let content = blocks::read(&source, &(0..stat.st_size as u64))?;
        file.write_all(&content)?;
        bytes = Some(content);
    } else {
        blocks::copy(&source, &file)?;
    }
    fs::fchmod(file, Mode::from_raw_mode(content::permissions(&stat)))?;
    Ok(bytes)
}
