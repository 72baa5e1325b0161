//! Decides which of the host's changed files come into the sandbox, and drafts them.

use std::collections::{BTreeMap, HashSet};
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use gabion_base::{Context, Result, tree};
use gabion_baseline::{CopyOutcome, Exception, File, Project, Storage, Tree, WaitPolicy, copy_consistently};
use gabion_store::{Stack, StoredPath};
use gabion_survey::EntryKind as FileKind;
use rustix::fs::{self, Stat};

use super::Trigger;
use super::target::{Draft, ExpectedFile, Stage};
use crate::content::{self, Stamp};
use crate::database_files;
use crate::ledger::{BaseEntry, BaseFile, SharedVersion, Texts};
use crate::merge_base::MergeBase;
use crate::sandbox_view::{SandboxEntry, SandboxView};

/// How long a command's start waits for the files that are being written.
const WRITER_TIMEOUT: Duration = Duration::from_millis(300);

/// One change that a sync makes in the sandbox.
enum SyncStep {
    RemoveFile(ExpectedFile),
    RemoveDirectory,
    /// Makes a directory, or sets the mode of one that exists.
    Directory,
    /// The sandbox has made the same directory or the same deletion itself, so only the base changes.
    UpdateBase,
    File(Draft, ExpectedFile),
}

/// What one round does to the sandbox's files. The drafts are written, and nothing is in place yet.
pub(super) struct SyncPlan<'a> {
    stage: &'a Stage<'a>,
    /// The sandbox's own layers.
    sandbox_layers: Stack,
    /// The steps in the order in which they are taken, each with its path and that path's base afterwards.
    steps: Vec<(PathBuf, SyncStep, BaseEntry)>,
    /// The paths that turned out to need nothing.
    pub up_to_date: Vec<PathBuf>,
    /// The paths that the sandbox has changed too.
    pub kept: Vec<PathBuf>,
    /// The files that would take the round past its limit on bytes.
    pub too_large: Vec<PathBuf>,
    /// The files that have a key or a token in them, by their paths on the host.
    pub suspects: Vec<PathBuf>,
}

pub(super) struct SyncPlanner<'a, 'b> {
    base: &'b MergeBase<'b>,
    project: &'b Project<'b>,
    host: OwnedFd,
    /// The project's listing in the baseline. `now` is the latest scan.
    start: &'b Tree,
    now: &'b Tree,
    view: SandboxView<'b>,
    patience: WaitPolicy,
    bytes_left: u64,
    /// The paths that earlier steps remove, and the directories that they make.
    removed: HashSet<PathBuf>,
    created: HashSet<PathBuf>,
    planned: SyncPlan<'a>,
}

impl<'a, 'b> SyncPlanner<'a, 'b> {
    pub fn new(
        base: &'b MergeBase<'b>,
        project: &'b Project<'b>,
        start: &'b Tree,
        now: &'b Tree,
        stage: &'a Stage<'a>,
        trigger: Trigger,
        bytes_left: u64,
    ) -> Result<Self> {
        let view = SandboxView::new(base.reviewed, project.workspace(), start)?;
        let sandbox_layers = view.directory(Path::new("")).unwrap_or_else(|| Stack::new([]));
        Ok(Self {
            base,
            project,
            host: tree::open_root(project.workspace()).cannot_on("read", project.workspace())?,
            start,
            now,
            view,
            patience: match trigger {
                Trigger::Save => WaitPolicy::UntilClosed,
                _ => WaitPolicy::Until(Instant::now() + WRITER_TIMEOUT),
            },
            bytes_left,
            removed: HashSet::new(),
            created: HashSet::new(),
            planned: SyncPlan {
                stage,
                sandbox_layers,
                steps: Vec::new(),
                up_to_date: Vec::new(),
                kept: Vec::new(),
                too_large: Vec::new(),
                suspects: Vec::new(),
            },
        })
    }

    /// Plans the steps for `paths`, which has each directory before what is in it. Removals come first, from the inside
    /// out.
    pub fn plan(mut self, paths: &[PathBuf], texts: &mut Texts) -> Result<SyncPlan<'a>> {
        let databases = self.databases_among(paths);
        for path in paths.iter().rev() {
            let was = self.kind_in_base(path);
            let is = kind_in(self.now, path);
            // The sandbox keeps the harmless version of a file that has come to hold a secret. Git would take it for
            // deleted.
            let is_hidden = || {
                matches!(
                    self.project.exceptions.get(&self.project.workspace().join(path)),
                    Some(Exception::Hidden)
                )
            };
            if was.is_some() && was != is && !is_hidden() {
                self.plan_removal(path, was == Some(FileKind::Directory));
            } else if is.is_none() {
                self.planned.up_to_date.push(path.clone());
            }
        }
        for path in paths {
            if let Some(directory) = self.now.directory(path) {
                self.plan_directory(path, directory.mode & 0o777);
            } else if let Some(file) = self.now.file(path) {
                self.plan_file(path, file, texts).cannot_on("copy", path)?;
            }
        }
        for files in databases.values() {
            self.keep_together(files, paths);
        }
        Ok(self.planned)
    }

    /// Returns the files that either side may have of each database that one of `paths` belongs to.
    fn databases_among(&self, paths: &[PathBuf]) -> BTreeMap<PathBuf, Vec<PathBuf>> {
        let trees = [self.now, self.start];
        let mut found = BTreeMap::new();
        let parents: HashSet<&Path> = paths.iter().filter_map(|path| path.parent()).collect();
        let directories: HashSet<&Path> = parents.iter().flat_map(|parent| parent.ancestors()).collect();
        for directory in directories.into_iter().filter(|directory| directory.parent().is_some()) {
            if database_files::is_database_directory(|name| {
                kind_in(self.now, &directory.join(name)).is_some()
            }) {
                let listed = trees
                    .iter()
                    .flat_map(|tree| tree.directories())
                    .filter(|(path, _)| path.starts_with(directory));
                let files = listed
                    .flat_map(|(path, listing)| listing.files.iter().map(move |file| path.join(&file.name)));
                found.insert(directory.to_owned(), files.collect());
            }
        }
        for path in paths {
            let main = database_files::main_file_of(path).unwrap_or_else(|| path.clone());
            // Only the sandbox's own layers tell that it has a database open whose side files the host lacks.
            let is_in_sandbox_layers = |side: &Path| {
                self.planned.sandbox_layers.top().is_some_and(|top| tree::stat(top, side).is_ok())
            };
            let is_new = kind_in(self.start, &main).is_none() && self.base.ledger.base_entry(&main).is_none();
            let has_side_files = database_files::files_of(&main).skip(1).any(|side| {
                trees.iter().any(|tree| tree.file(&side).is_some())
                    || (!is_new && is_in_sandbox_layers(&side))
            });
            if has_side_files && database_files::is_database_file(self.host.as_fd(), &main) {
                found.insert(main.clone(), database_files::files_of(&main).collect());
            }
        }
        found
    }

    /// Takes back the steps for a database, unless all of its `files` that are `due` can come, and the sandbox has left
    /// all of them alone.
    fn keep_together(&mut self, files: &[PathBuf], due: &[PathBuf]) {
        let planned = &self.planned;
        let ready: HashSet<PathBuf> =
            planned.steps.iter().map(|(path, ..)| path).chain(&planned.up_to_date).cloned().collect();
        let due: HashSet<&PathBuf> = due.iter().collect();
        let mut is_whole = true;
        for path in files {
            if due.contains(path) {
                is_whole &= ready.contains(path)
                    || matches!(self.view.look_up(path), SandboxEntry::Absent)
                        && self.now.file(path).is_none();
            } else if !matches!(self.view.look_up(path), SandboxEntry::Absent | SandboxEntry::NoParent) {
                is_whole &= self.expected_file(path).is_some();
            }
        }
        if !is_whole {
            let files: HashSet<&PathBuf> = files.iter().collect();
            self.planned.steps.retain(|(path, ..)| !files.contains(path));
        }
    }

    fn kind_in_base(&self, path: &Path) -> Option<FileKind> {
        let ledger = self.base.ledger;
        match ledger.base_entry(path) {
            _ if self.removed.contains(path) => None,
            Some(base_entry) => base_entry.kind(),
            None if path.ancestors().skip(1).any(|above| ledger.hides_start_below(above)) => None,
            None => kind_in(self.start, path),
        }
    }

    /// Returns what a step may expect at `path`, or `None` if the sandbox has something else there than the base has.
    fn expected_file(&mut self, path: &Path) -> Option<ExpectedFile> {
        let is_new = self.kind_in_base(path).is_none();
        if self.removed.contains(path) || path.parent().is_some_and(|parent| self.created.contains(parent)) {
            return Some(ExpectedFile::Nothing);
        }
        match self.view.look_up(path) {
            SandboxEntry::Absent if is_new => Some(ExpectedFile::Nothing),
            SandboxEntry::Inherited => Some(ExpectedFile::Inherited),
            SandboxEntry::Written(layer, stat) if !is_new => {
                let slot = (layer, path.file_name()?);
                // The digest comes first, so that a write in between makes it wrong, and not the comparison.
                let digest = content::digest(slot).ok()?;
                if self.base.has_content_of(path, slot, &stat) {
                    Some(ExpectedFile::Digest(digest))
                } else {
                    None
                }
            }
            _ => None,
        }
    }

    fn plan_removal(&mut self, path: &Path, is_directory: bool) {
        let step = match self.view.look_up(path) {
            // Both sides have removed the path. Just after a save, the host's may be about to come back.
            SandboxEntry::Absent | SandboxEntry::NoParent if self.patience == WaitPolicy::UntilClosed => {
                return;
            }
            SandboxEntry::Absent | SandboxEntry::NoParent => Some(SyncStep::UpdateBase),
            SandboxEntry::Directory(_) if is_directory => Some(SyncStep::RemoveDirectory),
            _ if is_directory => None,
            _ => self.expected_file(path).map(SyncStep::RemoveFile),
        };
        match step {
            Some(step) => {
                self.removed.insert(path.to_owned());
                self.planned.steps.push((path.to_owned(), step, BaseEntry::Absent));
            }
            None => self.planned.kept.push(path.to_owned()),
        }
    }

    fn plan_directory(&mut self, path: &Path, mode: u32) {
        let host_path = self.project.workspace().join(path);
        if !tree::stat(&self.host, path).is_ok_and(|stat| self.project.lets_workload_read(&host_path, &stat))
        {
            return;
        }
        let (step, listed) = match self.kind_in_base(path) {
            Some(FileKind::Directory) => {
                let before = self.base.mode(path);
                let is_as_before = matches!(self.view.look_up(path), SandboxEntry::Directory(sandbox_directory_mode) if sandbox_directory_mode.is_none() || sandbox_directory_mode == before);
                if before == Some(mode) || !is_as_before || path.parent().is_none() {
                    self.planned.up_to_date.push(path.to_owned());
                    return;
                }
                (SyncStep::Directory, self.base.ledger.hides_start_below(path))
            }
            Some(_) => return,
            None if matches!(self.view.look_up(path), SandboxEntry::Directory(_)) => {
                (SyncStep::UpdateBase, true)
            }
            None if matches!(self.expected_file(path), Some(ExpectedFile::Nothing)) => {
                self.created.insert(path.to_owned());
                (SyncStep::Directory, true)
            }
            None => {
                self.planned.kept.push(path.to_owned());
                return;
            }
        };
        self.planned.steps.push((path.to_owned(), step, BaseEntry::Directory { mode, listed }));
    }

    fn plan_file(&mut self, path: &Path, file: &File, texts: &mut Texts) -> io::Result<()> {
        let Ok((parent, name)) = tree::open_parent(&self.host, path) else { return Ok(()) };
        let Ok(stat) = tree::stat_entry(&parent, name) else { return Ok(()) };
        let host_path = self.project.workspace().join(path);
        let was = self.kind_in_base(path);
        if was == Some(FileKind::Directory) {
            return Ok(());
        }
        if was.is_some() && self.is_base_version(path, file, parent.as_fd(), &stat) {
            self.planned.up_to_date.push(path.to_owned());
            return Ok(());
        }
        let Some(expected) = self.expected_file(path) else {
            self.planned.kept.push(path.to_owned());
            return Ok(());
        };
        let Some(bytes_left) = self.bytes_left.checked_sub(file.stamp.size) else {
            self.planned.too_large.push(path.to_owned());
            return Ok(());
        };
        let stage = self.planned.stage;
        // A source has to look newer than whatever the sandbox has built from its last version.
        let keeps_time = file.storage == Storage::Link;
        let source = HostFile { parent: parent.as_fd(), host_path: &host_path, entry: file, keeps_time };
        let Some((draft, copied)) =
            write_draft(source, self.project, stage, self.patience, &mut self.planned.suspects)?
        else {
            return Ok(());
        };
        self.bytes_left = bytes_left;

        let slot = stage.slot(&draft)?;
        let digest = content::digest(slot)?;
        let stamp = Some(Stamp::of(&copied));
        let mut text = None;
        let is_copied = matches!(file.storage, Storage::Copy | Storage::Replacement(_));
        if is_copied && !file.stamp.is_symlink() && texts.has_room_for(file.stamp.size) {
            text = texts.keep(tree::read(slot.0, slot.1, copied.st_size as u64)?, copied.st_mode);
        }
        let is_settled =
            gabion_survey::is_settled(gabion_base::Time::changed(&copied), gabion_base::Time::now());
        let base = BaseFile {
            stamp: if is_settled { stamp } else { None },
            text,
            taken: Some(SharedVersion { digest, host: stamp, is_synced: true }),
            ..BaseFile::default()
        };
        self.planned.steps.push((
            path.to_owned(),
            SyncStep::File(draft, expected),
            BaseEntry::File(Box::new(base)),
        ));
        Ok(())
    }

    /// Whether the host's file is still the base's version, perhaps with another time.
    fn is_base_version(&self, path: &Path, file: &File, parent: BorrowedFd<'_>, stat: &Stat) -> bool {
        let is_listed =
            |entry: &File| entry.is_like(file) && (entry.is_settled || entry.storage != Storage::Copy);
        let known = self.base.ledger.base_entry(path).and_then(BaseEntry::file);
        self.base.baseline_entry(path).is_some_and(is_listed)
            || known.is_some_and(|known| known.stamp == Some(Stamp::of(stat)))
            || self.base.has_content_of(path, (parent, &file.name), stat)
    }
}

fn kind_in(tree: &Tree, path: &Path) -> Option<FileKind> {
    if tree.directory(path).is_some() {
        return Some(FileKind::Directory);
    }
    tree.file(path).map(|_| FileKind::File)
}

/// A file of the host that is to be copied into the sandbox.
pub(super) struct HostFile<'a> {
    pub parent: BorrowedFd<'a>,
    pub host_path: &'a Path,
    pub entry: &'a File,
    /// The copy gets the host's modification time, and does not count as written now.
    pub keeps_time: bool,
}

/// Returns the draft with the `stat` of the version that it holds, or `None` if the file cannot be had just now. One
/// that has to be searched for secrets first is added to `suspects`.
pub(super) fn write_draft(
    source: HostFile<'_>,
    project: &Project<'_>,
    stage: &Stage<'_>,
    patience: WaitPolicy,
    suspects: &mut Vec<PathBuf>,
) -> io::Result<Option<(Draft, Stat)>> {
    let HostFile { parent, host_path, entry, keeps_time } = source;
    let Ok(stat) = tree::stat_entry(parent, &entry.name) else { return Ok(None) };
    if let Ok(destination) = fs::readlinkat(parent, &entry.name, []) {
        return Ok(Some((stage.draft_symlink(&destination)?, stat)));
    }
    if !project.lets_workload_read(host_path, &stat) {
        return Ok(None);
    }
    let (draft, mut file) = stage.draft_file()?;
    let stat = match project.exceptions.get(host_path) {
        Some(Exception::Replaced { content, .. }) => {
            let Some(content) = content() else { return Ok(None) };
            file.write_all(&content)?;
            stat
        }
        _ => {
            match copy_consistently(
                (parent, host_path),
                &mut file,
                patience,
                project.secret_check(host_path, &entry.storage),
            )? {
                CopyOutcome::Whole { stat, .. } => stat,
                CopyOutcome::Busy | CopyOutcome::Unavailable => return Ok(None),
                CopyOutcome::Suspect => {
                    suspects.push(host_path.to_owned());
                    return Ok(None);
                }
            }
        }
    };
    let time = if keeps_time { Some(gabion_base::Time::modified(&stat)) } else { None };
    stage.finish_file(&draft, file, stat.st_mode, time)?;
    Ok(Some((draft, stat)))
}

impl SyncPlan<'_> {
    /// Returns the base that each path will have if its step is taken.
    pub fn expected_bases(&self) -> BTreeMap<StoredPath, BaseEntry> {
        self.steps
            .iter()
            .map(|(path, _, base_entry)| (StoredPath(path.clone()), base_entry.clone()))
            .collect()
    }

    /// Returns the new base of each path whose step was taken. The others stay pending, whatever kept them.
    pub fn execute(self) -> Vec<(PathBuf, BaseEntry)> {
        let mut arrived = Vec::new();
        for (path, step, base_entry) in self.steps {
            let is_in_sandbox_layers = || {
                let parent = path.parent().and_then(|parent| self.sandbox_layers.descend(parent).ok());
                match (parent, path.file_name()) {
                    (Some(parent), Some(name)) => parent.find(name).is_some(),
                    _ => true,
                }
            };
            let taken = match (&step, &base_entry) {
                (SyncStep::RemoveFile(expected), _) => {
                    self.stage.remove(&path, expected, is_in_sandbox_layers)
                }
                (SyncStep::RemoveDirectory, _) => self.stage.remove_directory(&path),
                (SyncStep::Directory, BaseEntry::Directory { mode, .. }) => {
                    self.stage.make_directory(&path, *mode)
                }
                (SyncStep::File(draft, expected), _) => {
                    self.stage.replace(&path, draft, expected, is_in_sandbox_layers)
                }
                (SyncStep::UpdateBase | SyncStep::Directory, _) => Ok(true),
            };
            if taken.unwrap_or(false) {
                arrived.push((path, base_entry));
            }
        }
        arrived
    }
}
