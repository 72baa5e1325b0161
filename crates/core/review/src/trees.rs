//! Opens the host's and the sandbox's files, and reads both sides of a change.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use gabion_base::{Context, Result, text, tree};
use gabion_policy::paths::below;
use gabion_policy::secret_contents::{self, PLACEHOLDER};
use gabion_store::{AreaKind, Record, Stack};
use memchr::memmem;
use rustix::io::Errno;

use crate::ancestor::Ancestor;
use crate::change::Change;
use crate::layered_file::LayeredFile;
use crate::{ReviewedSandbox, content};

/// The open directories from which the host's and the sandbox's files are read.
#[derive(Default)]
pub(crate) struct ComparedTrees {
    pub project: Option<OwnedFd>,
    /// The project has been removed, and `project` is only a snapshot's copy of it.
    pub is_project_gone: bool,
    /// The project's areas, by their paths in it.
    pub areas: Vec<(PathBuf, Stack)>,
    /// For a child, the areas as it inherited them from its parent. They stand for the host's side.
    pub inherited_areas: Vec<(PathBuf, Stack)>,
    /// For a child, the versions that it inherited of the files that the host has changed since.
    pub rewound: BTreeMap<PathBuf, Ancestor>,
}

fn innermost_area<'s, 'p>(
    areas: &'s [(PathBuf, Stack)],
    path: &'p Path,
) -> io::Result<(&'s Stack, &'p Path)> {
    let enclosing = areas.iter().filter_map(|(prefix, stack)| Some((stack, below(path, prefix)?)));
    Ok(enclosing.min_by_key(|(_, rest)| rest.as_os_str().len()).ok_or(Errno::NOENT)?)
}

impl ComparedTrees {
    /// Opens the sandbox's layers. The project is opened only if the sandbox has written something that bears on it.
    pub fn open(reviewed: ReviewedSandbox<'_>) -> Result<Self> {
        let ReviewedSandbox { store, sandbox, record } = reviewed;
        let mut trees = Self::default();
        // The layers are empty again if the sandbox has deleted all that it had been synced.
        let mut is_written = record.has_base() && sandbox.ledger_path(record.epoch).exists();
        for area in record.areas.iter().filter(|area| area.part != AreaKind::Other && record.has_base()) {
            let stack = store.stack(sandbox, area)?;
            is_written |= !stack.entries().cannot_on("read", sandbox.path())?.is_empty();
            if area.part == AreaKind::Project
                && let Some(prefix) = below(&area.target, &record.workspace)
            {
                trees.areas.push((prefix.to_owned(), stack));
            }
        }
        if is_written {
            let mut project = tree::open_root(&record.workspace);
            if project.is_err()
                && let Some(copy) = reviewed.open_project_copy()
            {
                project = Ok(copy);
                trees.is_project_gone = true;
            }
            let project = project.cannot_on("read the project", &record.workspace).map_err(|error| {
                error.fix(format!(
                    "put it back there; the sandbox's files are in {}",
                    text::path(sandbox.path())
                ))
            })?;
            trees.project = Some(project);
        }
        Ok(trees)
    }

    pub fn project(&self) -> io::Result<BorrowedFd<'_>> {
        Ok(self.project.as_ref().ok_or(Errno::NOENT)?.as_fd())
    }

    /// Returns the area that holds `path`, and the path within that area.
    pub fn area<'p>(&self, path: &'p Path) -> io::Result<(&Stack, &'p Path)> {
        innermost_area(&self.areas, path)
    }

    /// Returns the layer that has the sandbox's file, and the file's path within that layer.
    pub fn locate_sandbox_file<'c>(&self, change: &'c Change) -> io::Result<(BorrowedFd<'_>, &'c Path)> {
        let (stack, rest) = self.area(change.sandbox_path())?;
        Ok((stack.at(change.level)?, rest))
    }

    pub fn read_sandbox_file(&self, change: &Change, limit: u64) -> io::Result<Vec<u8>> {
        let (layer, path) = self.locate_sandbox_file(change)?;
        content::read(layer, path, limit)
    }

    pub fn read_host_file(&self, change: &Change, limit: u64) -> io::Result<Vec<u8>> {
        if self.inherited_areas.is_empty() {
            return content::read(self.project()?, &change.path, limit);
        }
        if let Some(rewound) = self.rewound.get(&change.path) {
            return Ok(rewound.bytes.clone());
        }
        let (stack, rest) = innermost_area(&self.inherited_areas, &change.path)?;
        content::read(stack.at(change.inherited_level)?, rest, limit)
    }

    /// Whether the sandbox's file at `path` is a redacted one that it has moved or copied there.
    pub fn has_redacted_copy(&self, record: &Record, path: &Path) -> bool {
        let has_placeholder = || {
            let (area, rest) = self.area(path).ok()?;
            match LayeredFile::read(area, rest, secret_contents::MAX_SIZE) {
                LayeredFile::Content(bytes) => memmem::find(&bytes, PLACEHOLDER),
                _ => None,
            }
        };
        record.withheld.iter().any(|withheld| withheld.file_name() == path.file_name())
            && has_placeholder().is_some()
    }
}
