//! Writes down what each of a sandbox's changes is based on, so that a new start can take a new baseline.

use std::collections::HashSet;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};

use gabion_base::{Context, Result, tree};
use gabion_store::{Stack, StoredPath};
use gabion_survey::EntryKind as FileKind;
use rustix::fs::FileType;

use crate::ancestor::Ancestor;
use crate::ancestor_finder::AncestorFinder;
use crate::content::{self, Stamp};
use crate::ledger::{BaseEntry, BaseFile, Ledger, SharedVersion, Texts};
use crate::merge_base::{HostDirectory, MergeBase};
use crate::sandbox_view::SYNC_DRAFTS;
use crate::trees::ComparedTrees;
use crate::{ReviewedSandbox, git};

/// Returns the content of a ledger that records the base of each of the sandbox's files, or `None` if they need no
/// ledger. The files that are `left_out`, by their paths inside, are not going to be in its layers.
pub fn carry_ledger_over(
    reviewed: ReviewedSandbox<'_>,
    left_out: &HashSet<PathBuf>,
) -> Result<Option<Vec<u8>>> {
    let trees = ComparedTrees::open(reviewed)?;
    let Some(project) = &trees.project else { return Ok(None) };
    MergeBase::with(reviewed, &Ledger::load(reviewed)?, |base| {
        let mut builder = LedgerBuilder {
            base,
            left_out,
            ledger: Ledger::default(),
            project: project.as_fd(),
            ancestors: AncestorFinder::new(base)?,
            texts: Ledger::texts(reviewed)?,
        };
        for (prefix, stack) in &trees.areas {
            builder.record_directory(
                stack,
                prefix,
                &base.host_directory(prefix, tree::open_dir(project, prefix).ok(), None),
            )?;
        }
        builder.ledger.encode(&builder.texts).map(Some)
    })
}

/// Returns the content of the ledger for a start that keeps the base. The repositories are left out, because that
/// start's record has them.
pub fn renew_ledger(reviewed: ReviewedSandbox<'_>) -> Result<Option<Vec<u8>>> {
    let ledger = Ledger { repositories: Vec::new(), ..Ledger::load(reviewed)? };
    if ledger.origins.is_empty() && ledger.withheld.is_empty() && ledger.indexes.is_empty() {
        return Ok(None);
    }
    ledger.encode(&Ledger::texts(reviewed)?).map(Some)
}

/// Walks the sandbox's layers, and fills a new ledger.
struct LedgerBuilder<'a> {
    base: &'a MergeBase<'a>,
    left_out: &'a HashSet<PathBuf>,
    ledger: Ledger,
    project: BorrowedFd<'a>,
    ancestors: AncestorFinder<'a>,
    texts: Texts,
}

impl LedgerBuilder<'_> {
    fn base_entry(&self, path: &Path, was: Option<FileKind>, host: &HostDirectory) -> BaseEntry {
        if self.base.withheld.contains(path) {
            BaseEntry::Absent
        } else {
            self.base.base_entry(path, was, host)
        }
    }

    fn insert(&mut self, path: &Path, base_entry: BaseEntry) {
        self.ledger.origins.insert(StoredPath(path.to_owned()), base_entry);
    }

    fn record_directory(&mut self, layers: &Stack, path: &Path, host: &HostDirectory) -> Result<()> {
        let mut base = self.base.entries(path, host);
        for (name, (file_type, level)) in layers.entries().cannot_on("read the sandbox's", path)? {
            let path = path.join(&name);
            let was = base.remove(&name);
            if self.left_out.contains(&self.base.reviewed.record.workspace.join(&path)) {
                continue;
            }
            if file_type != FileType::Directory {
                self.record_covered(&path, was, host);
                let shared = self.base.ledger.base_entry(&path).and_then(BaseEntry::shared_version);
                let is_synced = shared.is_some_and(|shared| shared.is_synced);
                if !is_synced && let Some(base_entry) = base_if_same_as_host(layers, level, &path, host) {
                    self.insert(&path, base_entry);
                }
                if file_type == FileType::RegularFile {
                    self.keep_text(&path);
                }
                continue;
            }
            if git::holds_only_bookkeeping(&path)
                || name == SYNC_DRAFTS
                || path.iter().count() > tree::MAX_DEPTH
            {
                continue;
            }
            let inner = layers.child(&name).cannot_on("read the sandbox's", &path)?;
            let host_subdirectory = self.base.host_subdirectory(host, &path);
            let base_entry = self.base_entry(&path, was, host);
            let base_entry = match (base_entry, host.stat(&name)) {
                (BaseEntry::Directory { mode, .. }, _) => BaseEntry::Directory { mode, listed: inner.opaque },
                // Both sides made the directory, and from now on the sandbox sees the host's files in it too.
                (_, Some(host_stat)) if host_subdirectory.directory.is_some() && !inner.opaque => {
                    BaseEntry::Directory { mode: content::permissions(&host_stat), listed: false }
                }
                (other, _) => other,
            };
            let is_directory = matches!(base_entry, BaseEntry::Directory { .. });
            self.insert(&path, base_entry);
            if is_directory || host_subdirectory.directory.is_some() {
                self.record_directory(&inner, &path, &host_subdirectory)?;
            }
        }
        for (name, was) in base {
            let path = path.join(&name);
            if layers.opaque || (self.base.is_only_in_sandbox_layers(&path) && host.stat(&name).is_some()) {
                self.record_covered(&path, Some(was), host);
            }
        }
        Ok(())
    }

    /// Keeps the content of the file that the sandbox's was made from, if that can be had.
    fn keep_text(&mut self, path: &Path) {
        let Some(BaseEntry::File(file)) = self.ledger.origins.get_mut(path) else { return };
        if self.ancestors.has_format2_copy(path) {
            file.commit = None;
        }
        if file.text.is_some() || !self.texts.has_room_for(1) {
            return;
        }
        // While the host's file is still the base, that will do too.
        let from_host = || {
            let ancestor = Ancestor::read(self.project, path)?;
            let now = tree::stat(self.project, path).ok()?;
            if file.stamp == Some(Stamp::of(&now)) { Some(ancestor) } else { None }
        };
        if let Some(Ancestor { bytes, executable, is_link: false }) =
            self.ancestors.find(path, None).or_else(from_host)
        {
            file.text = self.texts.keep(bytes, if executable { 0o755 } else { 0o644 });
        }
    }

    /// Records the base of `path` and of all below it, which the sandbox's layers hide.
    fn record_covered(&mut self, path: &Path, was: Option<FileKind>, host: &HostDirectory) {
        if git::holds_only_bookkeeping(path)
            || (was != Some(FileKind::Directory) && git::is_bookkeeping(path))
        {
            return;
        }
        match self.base_entry(path, was, host) {
            BaseEntry::Directory { mode, .. } => {
                self.insert(path, BaseEntry::Directory { mode, listed: true });
                let host_subdirectory = self.base.host_subdirectory(host, path);
                for (name, was) in self.base.entries(path, &host_subdirectory) {
                    self.record_covered(&path.join(name), Some(was), &host_subdirectory);
                }
            }
            BaseEntry::File(mut file) => {
                // The baseline is about to go, and the digest still tells whether the host has changed the file.
                let of_baseline = self.base.with_baseline_file(path, |slot, _| content::digest(slot).ok());
                file.digest = file.digest.or(of_baseline.flatten());
                file.layer = None;
                self.insert(path, BaseEntry::File(file));
            }
            BaseEntry::Absent => self.insert(path, BaseEntry::Absent),
        }
    }
}

/// Returns a base that equals the sandbox's file, if the host has the same file. Such a file is no change, whatever the
/// host does to it later.
fn base_if_same_as_host(
    layers: &Stack,
    level: usize,
    path: &Path,
    host: &HostDirectory,
) -> Option<BaseEntry> {
    let name = path.file_name()?;
    if git::is_bookkeeping(path) {
        return None;
    }
    let layer = layers.at(level).ok()?;
    let host_stat = host.stat(name)?;
    let sandbox_stat = tree::stat_entry(layer, name).ok()?;
    if !content::are_same((layer, name), &sandbox_stat, (host.directory.as_ref()?.as_fd(), name), &host_stat)
    {
        return None;
    }
    let stamp = Some(Stamp::of(&host_stat));
    let taken = SharedVersion { digest: content::digest((layer, name)).ok()?, host: stamp, is_synced: false };
    Some(BaseEntry::File(Box::new(BaseFile { stamp, taken: Some(taken), ..BaseFile::default() })))
}
