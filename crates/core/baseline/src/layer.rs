//! Writes one layer of a baseline: the files that differ from the layers below, and whiteouts for those that have gone.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use gabion_base::entry::{self, EntryRef};
use gabion_base::ids::Ids;
use gabion_base::{Context, Error, Result, Time, tree, whiteout};
use gabion_policy::paths::{self, below};
use gabion_survey::git_index::{self, FileStatus};
use rustix::fs::{self, AtFlags, Mode, Stat, Timestamps};

use crate::copy::{CopyOutcome, SecretCheck, WaitPolicy, copy_consistently, secrecy_by_content};
use crate::manifest::{File, Manifest, Stamp, Storage, Tree, owner_of_copy};
use crate::parallel;
use crate::project::{Exception, Project, Root};

const FILES_PER_BATCH: usize = 128;
const BATCHES_PER_THREAD: usize = 8;
/// How long the files of one directory may keep a copy waiting, because they are being written.
const WRITER_TIMEOUT: Duration = Duration::from_millis(600);

/// A callback that is told how many of how many files have been copied. An error stops the copy.
pub type Progress<'a> = &'a (dyn Fn(u64, u64) -> Result<()> + Sync);

/// What a layer has to hold for one root. Its keys are strings, which compare many times faster than deep paths do.
#[derive(Default)]
pub(crate) struct Contents {
    /// The directories that it needs, each after its parent.
    directories: BTreeSet<OsString>,
    whiteouts: Vec<PathBuf>,
    /// The files to store, by their directories.
    files: BTreeMap<OsString, Vec<File>>,
}

impl Contents {
    /// Works out what has to lie over `below` so that the two together show `wanted`.
    pub fn between(below: &Tree, wanted: &Tree) -> Self {
        let mut contents = Self { directories: BTreeSet::from([OsString::new()]), ..Self::default() };
        let mut changed = wanted.changed_since(below, true);
        changed.sort_unstable_by(|left, right| left.as_os_str().cmp(right.as_os_str()));
        changed.dedup();
        for path in changed {
            let Some(parent) = path.parent() else { continue };
            // What was in a directory that has gone needs no whiteout of its own.
            if wanted.directory(parent).is_none() {
                continue;
            }
            let is_stored = |file: &&File| file.storage.is_in_layer();
            if wanted.directory(&path).is_some() {
                contents.add_directory(&path);
            } else if let Some(file) = wanted.file(&path).filter(is_stored) {
                contents.add_directory(parent);
                contents.files.entry(parent.into()).or_default().push(file.clone());
            } else if below.file(&path).filter(is_stored).is_some() || below.directory(&path).is_some() {
                contents.add_directory(parent);
                contents.whiteouts.push(path);
            }
        }
        contents
    }

    fn add_directory(&mut self, path: &Path) {
        for above in path.ancestors() {
            if self.directories.contains(above.as_os_str()) {
                break;
            }
            self.directories.insert(above.into());
        }
    }

    pub fn files(&self) -> impl Iterator<Item = &File> {
        self.files.values().flatten()
    }

    /// Estimates the work of writing these contents, in units of one small file.
    pub fn cost(&self) -> u64 {
        const BYTES_PER_UNIT: u64 = 16 << 10;
        let copied = self.files().filter(|file| !matches!(file.storage, Storage::Link | Storage::Object));
        let bytes: u64 = copied.map(|file| file.stamp.size).sum();
        (self.directories.len() + self.whiteouts.len() + self.files().count()) as u64 + bytes / BYTES_PER_UNIT
    }
}

/// The files that could not be stored, by their paths on the host.
pub(crate) struct LeftOut {
    pub all: Vec<PathBuf>,
    /// The files among those that have a key or a token in them.
    pub suspects: Vec<PathBuf>,
}

/// Fills the empty directory `layer` with one subdirectory for each root, and corrects `manifest` to say what was
/// really stored.
pub(crate) fn write(
    project: &Project<'_>,
    layer: &Path,
    contents: &[Contents],
    below: &Manifest,
    manifest: &mut Manifest,
    progress: Progress<'_>,
) -> Result<LeftOut> {
    let total = contents.iter().map(|contents| contents.files().count() as u64).sum();
    let done = AtomicU64::new(0);
    let count_batch = |files: u64, is_caller: bool| {
        let done = done.fetch_add(files, Ordering::Relaxed) + files;
        if is_caller { progress(done, total) } else { Ok(()) }
    };
    let owner = Ids::of(&fs::stat(project.workspace()).cannot_on("read", project.workspace())?);
    let mut left_out = Vec::new();
    let mut writers = Vec::new();
    for (index, (root, contents)) in project.roots.iter().zip(contents).enumerate() {
        let writer = Writer::open(project, root, &layer.join(index.to_string()), owner)?;
        let tree = &mut manifest.trees[index];
        inherit_entries(below.tree(index), tree);
        writer.make_directories(contents).cannot_on("copy", root.path)?;
        left_out.extend(writer.store_files(contents, below.tree(index), tree, count_batch)?);
        writers.push(writer);
    }
    for (index, (writer, contents)) in writers.iter().zip(contents).enumerate() {
        writer.refresh_indexes(manifest).cannot_on("copy the index of", writer.root.path)?;
        writer.finish_directories(contents, manifest.tree(index)).cannot_on("copy", writer.root.path)?;
    }
    progress(total, total)?;
    let suspects = writers.into_iter().flat_map(|writer| writer.suspects.into_inner().unwrap_or_default());
    Ok(LeftOut { all: left_out, suspects: suspects.collect() })
}

/// A file that the layers `below` have keeps what their manifest says of how it is stored.
fn inherit_entries(below: &Tree, tree: &mut Tree) {
    for (path, directory) in tree.directories_mut() {
        let Some(before) = below.directory(path) else { continue };
        for file in &mut directory.files {
            if let Some(old) = before.file(&file.name)
                && old.is_settled
                && old.is_like(file)
            {
                file.clone_from(old);
            }
        }
    }
}

/// Replaces a file's entry with the one that was `stored`, or removes it if none was.
fn replace_entry(tree: &mut Tree, directory: &Path, name: &OsStr, stored: Option<File>) {
    let Some(directory) = tree.directory_mut(directory) else { return };
    let Ok(position) = directory.files.binary_search_by(|file| file.name.as_os_str().cmp(name)) else {
        return;
    };
    match stored {
        Some(file) => directory.files[position] = file,
        None => {
            directory.files.remove(position);
        }
    }
}

/// Writes one root's part of a layer, from the host's directory `source` into `target`.
struct Writer<'a> {
    project: &'a Project<'a>,
    root: &'a Root<'a>,
    source: OwnedFd,
    target: OwnedFd,
    /// The owner of the project.
    owner: Ids,
    caller: Ids,
    suspects: Mutex<Vec<PathBuf>>,
}

impl<'a> Writer<'a> {
    fn open(project: &'a Project<'a>, root: &'a Root<'a>, target: &Path, owner: Ids) -> Result<Self> {
        let made = fs::mkdir(target, Mode::RWXU).and_then(|()| tree::open_root(target));
        Ok(Self {
            project,
            root,
            source: tree::open_root(root.path).cannot_on("read", root.path)?,
            target: made.cannot_on("make", target)?,
            owner,
            caller: Ids::of_caller(),
            suspects: Mutex::default(),
        })
    }

    /// Makes the directories and the whiteouts. The first directory is the root, which exists.
    fn make_directories(&self, contents: &Contents) -> io::Result<()> {
        for path in contents.directories.iter().skip(1) {
            fs::mkdirat(&self.target, path, Mode::RWXU)?;
        }
        for path in &contents.whiteouts {
            let (parent, name) = tree::open_parent(&self.target, path)?;
            whiteout::make(parent, name)?;
        }
        Ok(())
    }

    /// Gives each directory its original's time, owner and mode. The topmost layer's directories are the ones that a sandbox
    /// sees, and filling them has changed their times.
    fn finish_directories(&self, contents: &Contents, tree: &Tree) -> io::Result<()> {
        for path in contents.directories.iter().rev().map(Path::new) {
            let directory = tree::open_dir(&self.target, path)?;
            let mut owner = owner_of_copy(self.owner, self.owner);
            if let Ok(original) = tree::stat(&self.source, path) {
                owner = owner_of_copy(Ids::of(&original), self.owner);
                set_time(directory.as_fd(), Time::modified(&original))?;
            }
            self.set_owner(directory.as_fd(), owner)?;
            let mode = tree.directory(path).map_or(0o755, |entry| entry.mode);
            fs::fchmod(&directory, Mode::from_raw_mode(mode))?;
        }
        Ok(())
    }

    fn set_owner(&self, file: BorrowedFd<'_>, owner: Ids) -> io::Result<()> {
        if owner != self.caller {
            let (uid, gid) = owner.for_chown();
            fs::fchown(file, uid, gid)?;
        }
        Ok(())
    }

    /// Stores the files of `contents` in batches, and corrects their entries in `tree`. Returns the host's paths of those that
    /// could not be stored. `count_batch` is told the size of each finished batch, and whether it runs on the calling thread.
    fn store_files(
        &self,
        contents: &Contents,
        below: &Tree,
        tree: &mut Tree,
        count_batch: impl Fn(u64, bool) -> Result<()> + Sync,
    ) -> Result<Vec<PathBuf>> {
        let mut batches: Vec<(&Path, &[File])> = Vec::new();
        for (directory, files) in &contents.files {
            batches.extend(files.chunks(FILES_PER_BATCH).map(|batch| (Path::new(directory), batch)));
        }
        let stored = parallel::map(&batches, BATCHES_PER_THREAD, |(directory, files), is_caller| {
            let stored = self.store_batch(directory, files, below)?;
            count_batch(files.len() as u64, is_caller)?;
            Ok::<_, Error>(stored)
        })?;
        let mut left_out = Vec::new();
        for ((directory, files), stored) in batches.iter().zip(stored) {
            for (wanted, stored) in files.iter().zip(stored) {
                if stored.is_none() {
                    left_out.push(self.root.path.join(directory).join(&wanted.name));
                }
                replace_entry(tree, directory, &wanted.name, stored);
            }
        }
        Ok(left_out)
    }

    /// Returns each file's entry as it was stored, or `None` if it could not be.
    fn store_batch(&self, directory: &Path, files: &[File], below: &Tree) -> Result<Vec<Option<File>>> {
        let absolute = paths::join(self.root.path, directory);
        let target = tree::open_dir(&self.target, directory).cannot_on("copy", &absolute)?;
        let source = tree::open_dir(&self.source, directory).ok();
        let wait_policy = WaitPolicy::Until(Instant::now() + WRITER_TIMEOUT);
        let mut stored = Vec::with_capacity(files.len());
        for file in files {
            let path = absolute.join(&file.name);
            let added = self.project.source_of_added(&path);
            let entry = match added.as_ref().or(source.as_ref()) {
                Some(source) => self
                    .store_file(file, source.as_fd(), &path, target.as_fd(), wait_policy)
                    .cannot_on("copy", &path)?,
                None => None,
            };
            if entry.is_none() {
                // An older version in the layers below must not show through.
                let relative = directory.join(&file.name);
                if below.file(&relative).is_some() || below.directory(&relative).is_some() {
                    whiteout::make(&target, &file.name).cannot_on("copy", &path)?;
                }
            }
            stored.push(entry);
        }
        Ok(stored)
    }

    /// Links or copies the host's file at `path`, from the open directory `source` into `target`.
    fn store_file(
        &self,
        file: &File,
        source: BorrowedFd<'_>,
        path: &Path,
        target: BorrowedFd<'_>,
        wait_policy: WaitPolicy,
    ) -> io::Result<Option<File>> {
        let from = (source, file.name.as_os_str());
        let to = (target, file.name.as_os_str());
        if file.stamp.is_symlink() {
            return self.store_symlink(file, from, to);
        }
        let check = self.project.secret_check(path, &file.storage);
        let may_link = match (&file.storage, check) {
            (Storage::Object, _) | (Storage::Link, SecretCheck::None) => true,
            (Storage::Link, SecretCheck::ByName) => secrecy_by_content(path).is_none(),
            _ => false,
        };
        if may_link && let Some(linked) = self.link(file, from, to)? {
            return Ok(Some(linked));
        }
        let mut copy = entry::create(to)?;
        let copied = match self.project.exceptions.get(path) {
            Some(Exception::Replaced { content, .. }) => {
                let stat = tree::stat_entry(from.0, from.1);
                let content = content();
                match (stat, content) {
                    (Ok(stat), Some(content)) if Stamp::of(&stat) == file.stamp => {
                        copy.write_all(&content)?;
                        CopyOutcome::Whole { stat, is_settled: file.is_settled }
                    }
                    _ => CopyOutcome::Unavailable,
                }
            }
            _ => copy_consistently((source, path), &mut copy, wait_policy, check)?,
        };
        if matches!(copied, CopyOutcome::Suspect) {
            self.suspects.lock().unwrap_or_else(PoisonError::into_inner).push(path.to_owned());
        }
        let CopyOutcome::Whole { stat, is_settled } = copied else {
            fs::unlinkat(to.0, to.1, AtFlags::empty())?;
            return Ok(None);
        };
        if let Ok(original) = tree::open_file(from.0, from.1) {
            entry::copy_attributes(original.as_fd(), copy.as_fd());
        }
        self.set_owner(copy.as_fd(), owner_of_copy(Ids::of(&stat), self.owner))?;
        fs::fchmod(&copy, Mode::from_raw_mode(stat.st_mode & 0o777))?;
        set_time(copy.as_fd(), Time::modified(&stat))?;
        Ok(Some(File { is_settled, ..stored_entry(file, &stat, &fs::fstat(&copy)?) }))
    }

    fn store_symlink(&self, file: &File, from: EntryRef<'_>, to: EntryRef<'_>) -> io::Result<Option<File>> {
        let Ok(stat) = tree::stat_entry(from.0, from.1) else { return Ok(None) };
        let Ok(destination) = fs::readlinkat(from.0, from.1, []) else { return Ok(None) };
        fs::symlinkat(destination.as_c_str(), to.0, to.1)?;
        let owner = owner_of_copy(Ids::of(&stat), self.owner);
        entry::set_owner(to, (owner.uid, owner.gid))?;
        entry::set_time(to, Time::modified(&stat))?;
        Ok(Some(stored_entry(file, &stat, &tree::stat_entry(to.0, to.1)?)))
    }

    /// Returns `None` where a link is impossible, or would leave the sandbox with a file that it cannot change.
    fn link(&self, file: &File, from: EntryRef<'_>, to: EntryRef<'_>) -> io::Result<Option<File>> {
        if fs::linkat(from.0, from.1, to.0, to.1, AtFlags::empty()).is_err() {
            return Ok(None);
        }
        let stat = tree::stat_entry(to.0, to.1)?;
        let is_changeable = Ids::of(&stat) == owner_of_copy(Ids::of(&stat), self.owner);
        if tree::kind(&stat) == fs::FileType::RegularFile
            && (is_changeable || file.storage == Storage::Object)
        {
            return Ok(Some(File {
                is_hard_link: true,
                is_settled: true,
                ..stored_entry(file, &stat, &stat)
            }));
        }
        fs::unlinkat(to.0, to.1, AtFlags::empty())?;
        Ok(None)
    }

    /// Git's index remembers each file's inode and change time, and a copy has others. Unless the index is told of
    /// those, the first `git status` in every sandbox reads every file again.
    fn refresh_indexes(&self, manifest: &Manifest) -> io::Result<()> {
        for repository in self.project.repositories {
            for worktree in &repository.worktrees {
                let Some(git_directory) = below(&worktree.directory, self.root.path) else { continue };
                let path = git_directory.join("index");
                // A layer that lacks the index has only a few files, and git reads those again.
                let Ok(bytes) = tree::read(&self.target, &path, git_index::MAX_SIZE) else { continue };
                let index_file = git_index::IndexFile::with_bytes(bytes, &repository.common);
                let status_of = |tracked: &Path| {
                    let absolute = worktree.root.join(tracked);
                    statuses_of(manifest.workspace().file(below(&absolute, self.project.workspace())?)?)
                };
                let owner = owner_of_copy(self.owner, self.owner);
                if let Some(index) = index_file.index()
                    && let Some(refreshed) = index.for_copies(owner, status_of)
                {
                    self.rewrite_index(&path, &refreshed)?;
                }
            }
        }
        Ok(())
    }

    /// Replaces an index but keeps its time, because git compares that with each file's.
    fn rewrite_index(&self, path: &Path, content: &[u8]) -> io::Result<()> {
        let before = tree::stat(&self.target, path)?;
        let (parent, name) = tree::open_parent(&self.target, path)?;
        fs::unlinkat(&parent, name, AtFlags::empty())?;
        let mut file = entry::create((parent.as_fd(), name))?;
        file.write_all(content)?;
        self.set_owner(file.as_fd(), Ids::of(&before))?;
        fs::fchmod(&file, Mode::from_raw_mode(before.st_mode & 0o777))?;
        set_time(file.as_fd(), Time::modified(&before))
    }
}

/// Returns what git would see of a file's original and of its copy, if the copy is known to have the same content.
fn statuses_of(file: &File) -> Option<(FileStatus, FileStatus)> {
    if !file.is_settled || !matches!(file.storage, Storage::Copy | Storage::Link) {
        return None;
    }
    let Stamp { inode, changed, modified, size, .. } = file.stamp;
    let original = FileStatus { inode, changed, modified, size };
    let (inode, changed) = file.stored_as;
    Some((original, FileStatus { inode, changed, ..original }))
}

/// Returns the manifest's entry for a file that has been stored.
fn stored_entry(file: &File, original: &Stat, stored: &Stat) -> File {
    File {
        stamp: Stamp::of(original),
        is_hard_link: false,
        stored_as: (stored.st_ino, Time::changed(stored)),
        ..file.clone()
    }
}

fn set_time(file: BorrowedFd<'_>, time: Time) -> io::Result<()> {
    Ok(fs::futimens(file, &Timestamps { last_access: time.timespec(), last_modification: time.timespec() })?)
}
