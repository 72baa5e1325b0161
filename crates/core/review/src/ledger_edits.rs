//! Works out the new base of each path that an apply has dealt with, once the project has been changed.
//!
//! An apply may have hundreds of thousands of files, so each result is written out at once and never collected.

use std::collections::{BTreeSet, HashSet};
use std::io::{self, Write};
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};

use gabion_base::tree;
use gabion_store::StoredPath;
use rustix::fs;

use crate::change::{Change, Kind};
use crate::content::{self, Fingerprint, Stamp};
use crate::journal::Step;
use crate::ledger::{BaseEntry, BaseFile, SharedVersion, Texts};
use crate::merge_base::MergeBase;
use crate::trees::ComparedTrees;

/// A larger apply keeps no texts, so a file that both sides change after it is a conflict and is not merged.
const MAX_FILES_WITH_TEXTS: usize = 10_000;

/// A change that needs no applying any more.
pub(crate) struct CompletedChange<'a> {
    pub change: &'a Change,
    /// The number of the step that put an exact copy of the sandbox's file in the project.
    pub copied_by: Option<usize>,
}

/// Writes an apply's edits of the ledger.
pub(crate) struct LedgerEditor<'a> {
    pub base: &'a MergeBase<'a>,
    pub trees: &'a ComparedTrees,
    pub project: BorrowedFd<'a>,
    pub steps: &'a [Step],
    pub texts: &'a mut Texts,
    /// The output, which gets one line of JSON for each path, with its base before and after.
    pub out: &'a mut dyn Write,
    /// The texts that those lines name.
    pub named_texts: HashSet<String>,
}

/// Returns the mode that the sandbox's directory at `path` has.
pub(crate) fn sandbox_directory_mode(trees: &ComparedTrees, path: &Path) -> Option<u32> {
    let (area, rest) = trees.area(path).ok()?;
    Some(content::permissions(&fs::fstat(area.descend(rest).ok()?.top()?).ok()?))
}

impl LedgerEditor<'_> {
    /// Writes an edit for each change, and for each of the `configs`: the settings that Gabion wrote for new
    /// repositories.
    pub fn write_edits(&mut self, completed: &[CompletedChange<'_>], configs: &[PathBuf]) -> io::Result<()> {
        let keeps_texts = completed.len() <= MAX_FILES_WITH_TEXTS;
        let mut parents = BTreeSet::new();
        let mut deleted = HashSet::new();
        for CompletedChange { change, copied_by } in completed {
            let after = self.base_after(change, *copied_by, keeps_texts);
            self.write(change.sandbox_path(), &self.base_before(change), &after)?;
            if change.kind == Kind::Added {
                add_parents(&mut parents, &change.path);
                deleted.remove(change.path.as_path());
            } else if change.kind == Kind::Deleted {
                deleted.insert(change.path.as_path());
            }
        }
        for path in configs {
            let stamp = tree::stat(self.project, path).ok().as_ref().map(Stamp::of);
            self.write(
                path,
                &BaseEntry::Absent,
                &BaseEntry::File(Box::new(BaseFile { stamp, ..BaseFile::default() })),
            )?;
            add_parents(&mut parents, path);
        }
        // The directories that were made for the added files join the base too. Some stand where a file was deleted.
        for parent in parents {
            let before = match self.base.ledger.base_entry(parent) {
                _ if deleted.contains(parent) => BaseEntry::Absent,
                _ if self.base.mode(parent).is_some() => continue,
                known => known.cloned().unwrap_or(BaseEntry::Absent),
            };
            if let Some(mode) = sandbox_directory_mode(self.trees, parent) {
                self.write(parent, &before, &BaseEntry::Directory { mode, listed: true })?;
            }
        }
        Ok(())
    }

    fn write(&mut self, path: &Path, before: &BaseEntry, after: &BaseEntry) -> io::Result<()> {
        self.named_texts.extend([before, after].into_iter().filter_map(BaseEntry::text).cloned());
        serde_json::to_writer(&mut self.out, &(StoredPath(path.to_owned()), before, after))?;
        self.out.write_all(b"\n")
    }

    /// Returns the base that an undo restores. It gets a digest, because by then the sandbox may have another baseline.
    fn base_before(&self, change: &Change) -> BaseEntry {
        let mut base_entry = change.base_entry.clone();
        if let BaseEntry::File(file) = &mut base_entry
            && file.digest.is_none()
        {
            file.digest = self
                .base
                .with_baseline_file(change.sandbox_path(), |slot, _| content::digest(slot).ok())
                .flatten();
        }
        base_entry
    }

    /// Returns the base once `change` is complete, which is the sandbox's version whether or not the host took it.
    fn base_after(&mut self, change: &Change, copied_by: Option<usize>, keeps_texts: bool) -> BaseEntry {
        let Some(own) = change.own else { return BaseEntry::Absent };
        if change.is_directory {
            let listed = !matches!(change.base_entry, BaseEntry::Directory { listed: false, .. });
            return BaseEntry::Directory { mode: own.permissions(), listed };
        }
        let now = tree::stat(self.project, change.sandbox_path()).ok();
        let (digest, is_equal) = match copied_by.and_then(|number| self.steps.get(number)?.draft()) {
            Some(draft) => (draft.digest.clone(), now.as_ref().map(Fingerprint::of) == draft.fingerprint),
            None => {
                let own = self
                    .trees
                    .locate_sandbox_file(change)
                    .ok()
                    .and_then(|(layer, path)| content::digest_at(layer, path));
                let is_equal =
                    own.is_some() && content::digest_at(self.project, change.sandbox_path()) == own;
                (own.unwrap_or_default(), is_equal)
            }
        };
        let mut text = None;
        if keeps_texts && change.ignored.is_none() && own.is_file() && self.texts.has_room_for(own.size) {
            let content = self.trees.read_sandbox_file(change, own.size);
            text = content.ok().and_then(|content| self.texts.keep(content, own.permissions()));
        }
        let now = now.as_ref().map(Stamp::of);
        let host = if is_equal || change.merged.is_some() { now } else { None };
        BaseEntry::File(Box::new(BaseFile {
            stamp: if is_equal { now } else { None },
            taken: Some(SharedVersion { digest, host, is_synced: false }),
            text,
            ..BaseFile::default()
        }))
    }
}

fn add_parents<'p>(parents: &mut BTreeSet<&'p Path>, path: &'p Path) {
    for parent in path.ancestors().skip(1) {
        if parent.as_os_str().is_empty() || !parents.insert(parent) {
            break;
        }
    }
}
