//! Finds the content of a file's merge base: in the ledger, in the baseline, or in a copy that stands in for one.

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use gabion_base::Result;

use crate::ancestor::Ancestor;
use crate::format2;
use crate::ledger::{Ledger, Texts};
use crate::merge_base::MergeBase;

/// Reads bases from wherever a sandbox has them, short of git.
pub(crate) struct AncestorFinder<'a> {
    base: &'a MergeBase<'a>,
    texts: Texts,
    project_copy: Option<OwnedFd>,
    format2_copies: format2::KeptCopies,
}

impl<'a> AncestorFinder<'a> {
    pub fn new(base: &'a MergeBase<'a>) -> Result<Self> {
        Ok(Self {
            base,
            texts: Ledger::texts(base.reviewed)?,
            project_copy: base.reviewed.open_project_copy(),
            format2_copies: format2::KeptCopies::load(base.reviewed),
        })
    }

    pub fn has_format2_copy(&self, path: &Path) -> bool {
        self.base.ledger.base_entry(path).is_none() && self.format2_copies.has(path)
    }

    /// Reads the file that the sandbox started with, whatever the base has become since.
    pub fn in_baseline(&self, path: &Path) -> Option<Ancestor> {
        self.base.with_file_at_start(path, |(parent, name), _| Ancestor::read(parent, name.as_ref()))?
    }

    /// Reads the base of the file at `path`. `text` is what the ledger says of the file's content.
    pub fn find(&self, path: &Path, text: Option<&(String, bool)>) -> Option<Ancestor> {
        if let Some((digest, executable)) = text
            && let Some(bytes) = self.texts.get(digest)
        {
            return Some(Ancestor { bytes: bytes.to_vec(), executable: *executable, is_link: false });
        }
        if let Some(found) =
            self.base.with_baseline_file(path, |(parent, name), _| Ancestor::read(parent, name.as_ref()))
        {
            return found;
        }
        if self.base.ledger.base_entry(path).is_some() {
            return None;
        }
        match &self.project_copy {
            Some(copy) => Ancestor::read(copy.as_fd(), path),
            None => self.format2_copies.ancestor(path),
        }
    }
}
