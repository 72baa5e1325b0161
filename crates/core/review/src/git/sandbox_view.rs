//! Reads a directory as a sandbox sees it: its own layers, over what it started with.

use std::ffi::OsStr;
use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use gabion_base::{Time, tree};
use gabion_policy::paths::below;
use gabion_store::{AreaKind, Stack};
use gabion_survey::git_index::{self, StagedFile};
use gabion_survey::git_refs::{self, MAX_LIST_SIZE};
use gabion_survey::reftable::{self, Sections, Tables};
use rustix::fs::{FileType, Stat};

use super::checkout::IN_PROGRESS_MARKERS;
use crate::ReviewedSandbox;
use crate::content::{self, MAX_READ_SIZE};
use crate::layered_file::LayeredFile;

/// Opens the sandbox's own layers for a directory of the project. Returns `None` if the sandbox cannot write there.
pub(super) fn sandbox_layers_at(
    reviewed: ReviewedSandbox<'_>,
    directory: &Path,
) -> io::Result<Option<Stack>> {
    let areas = reviewed.record.areas.iter().filter(|area| area.part != AreaKind::Other);
    let enclosing = areas.filter_map(|area| Some((area, below(directory, &area.target)?)));
    let Some((area, rest)) = enclosing.min_by_key(|(_, rest)| rest.as_os_str().len()) else {
        return Ok(None);
    };
    Ok(Some(reviewed.store.stack(reviewed.sandbox, area).map_err(io::Error::other)?.descend(rest)?))
}

/// Opens what lies below the sandbox's layers: the baseline, a snapshot's copy of the project, or else the host's own
/// directory.
fn starting_layers_at(reviewed: ReviewedSandbox<'_>, directory: &Path) -> Option<Stack> {
    let ReviewedSandbox { store, record, .. } = reviewed;
    if let Some(baseline) = &record.baseline {
        let (root, rest) =
            baseline.roots.iter().find_map(|root| Some((&root.0, below(directory, &root.0)?)))?;
        return store.baseline_stack(baseline, root).ok()?.descend(rest).ok();
    }
    if let Some(copy) = &record.project {
        let mut copies = copy.directories.iter();
        let (layer, rest) = copies.find_map(|(root, layer)| Some((layer, below(directory, &root.0)?)))?;
        return Stack::new([store.open_layer(layer).ok()?]).descend(rest).ok();
    }
    Some(Stack::new([tree::open_absolute(directory).ok()?]))
}

/// A git directory that the sandbox has written to.
pub(crate) struct GitDirectory {
    /// The sandbox's own layers.
    pub layers: Stack,
    /// What the sandbox started with.
    pub start: Stack,
}

impl GitDirectory {
    pub fn open(reviewed: ReviewedSandbox<'_>, path: &Path) -> io::Result<Option<Self>> {
        let Some(layers) = sandbox_layers_at(reviewed, path)?.filter(|layers| layers.top().is_some()) else {
            return Ok(None);
        };
        Ok(Some(Self { layers, start: starting_layers_at(reviewed, path).unwrap_or_else(|| Stack::new([])) }))
    }

    /// Reads a file, if the sandbox has written it.
    pub fn written(&self, name: &str) -> Option<Vec<u8>> {
        LayeredFile::read(&self.layers, name, MAX_LIST_SIZE).content()
    }

    pub fn at_start(&self, name: &str) -> Option<Vec<u8>> {
        LayeredFile::read(&self.start, name, MAX_LIST_SIZE).content()
    }

    /// Reads a file as the sandbox sees it now.
    pub fn read(&self, name: &str) -> Option<Vec<u8>> {
        match LayeredFile::read(&self.layers, name, MAX_LIST_SIZE) {
            LayeredFile::Untouched => self.at_start(name),
            file => file.content(),
        }
    }

    pub fn has_written_tables(&self) -> bool {
        self.written(reftable::LIST).is_some()
    }

    /// Returns `None` unless the sandbox has written to a reftable here, and left it readable.
    pub fn tables(&self, wanted: Sections) -> Option<Tables> {
        if self.has_written_tables() { Tables::read(|name| self.read(name), wanted) } else { None }
    }

    /// Returns `None` if the sandbox has left `HEAD` alone.
    pub fn head(&self) -> Option<String> {
        match self.tables(Sections::Refs) {
            Some(tables) => git_refs::parse_value(tables.refs.get("HEAD")?.as_bytes()),
            None => git_refs::parse_value(&self.written("HEAD")?),
        }
    }

    /// Reads a reflog that the sandbox has written to. Any other counts as empty.
    pub fn log(&self, name: &str) -> Vec<u8> {
        match self.tables(Sections::RefsAndLogs) {
            Some(tables) => tables.log_as_text(name),
            None => self.written(&format!("logs/{name}")).unwrap_or_default(),
        }
    }

    pub fn log_at_start(&self, name: &str) -> Vec<u8> {
        match Tables::read(|name| self.at_start(name), Sections::RefsAndLogs) {
            Some(tables) => tables.log_as_text(name),
            None => self.at_start(&format!("logs/{name}")).unwrap_or_default(),
        }
    }

    /// Whether the sandbox has begun a merge, a rebase or the like, and has not finished it.
    pub fn has_operation_in_progress(&self) -> bool {
        let is_there = |(stat, _): (Stat, usize)| tree::kind(&stat) != FileType::CharacterDevice;
        let refs = self.tables(Sections::Refs).map(|tables| tables.refs).unwrap_or_default();
        IN_PROGRESS_MARKERS
            .iter()
            .any(|name| self.layers.find(OsStr::new(name)).is_some_and(is_there) || refs.contains_key(*name))
    }

    /// Reads the index, if the sandbox has written it. `config` is that of the repository.
    pub fn index(&self, config: &[u8]) -> Option<git_index::IndexFile> {
        let bytes = LayeredFile::read(&self.layers, "index", git_index::MAX_SIZE).content()?;
        Some(
            git_index::IndexFile::with_config(bytes, config.to_vec())
                .with_shared_index(|name| self.read(name)),
        )
    }

    pub fn index_at_start(&self, config: &[u8]) -> Option<git_index::IndexFile> {
        let bytes = LayeredFile::read(&self.start, "index", git_index::MAX_SIZE).content()?;
        Some(
            git_index::IndexFile::with_config(bytes, config.to_vec())
                .with_shared_index(|name| self.at_start(name)),
        )
    }
}

/// A file or link in a sandbox's working tree.
pub(crate) struct WorkingFile<'a> {
    pub directory: std::os::fd::BorrowedFd<'a>,
    pub name: &'a OsStr,
    pub stat: Stat,
    /// The file is in the sandbox's own layers.
    pub is_in_sandbox_layers: bool,
}

impl WorkingFile<'_> {
    /// Returns the mode that git would record.
    pub fn git_mode(&self) -> u32 {
        match tree::kind(&self.stat) {
            FileType::Symlink => 0o120_000,
            _ if self.stat.st_mode & 0o100 == 0 => 0o100_644,
            _ => 0o100_755,
        }
    }

    /// Whether the file is what `staged` says. The index's own note of the file decides first, since a filter such as
    /// Git LFS stages other bytes than the file has.
    pub fn is_as_staged(&self, staged: &StagedFile) -> bool {
        self.git_mode() == staged.mode
            && (staged.describes(Time::modified(&self.stat), self.stat.st_size as u64)
                || self.has_blob(&staged.id))
    }

    pub fn has_blob(&self, id: &str) -> bool {
        let bytes = content::read(self.directory.as_fd(), self.name.as_ref(), MAX_READ_SIZE);
        bytes.is_ok_and(|bytes| content::is_blob(&bytes, id))
    }
}

/// The files of one of a sandbox's working trees.
pub(crate) struct WorkingTree {
    /// The sandbox's own layers, and what lies below them.
    top: [Stack; 2],
    /// The part of the working tree that the sandbox has. Empty unless the project is a subdirectory.
    shared: PathBuf,
    /// The directory of the latest look-up. Paths mostly come in order.
    latest: Option<(PathBuf, Option<[Stack; 2]>)>,
}

impl WorkingTree {
    /// Opens a working tree that the host has at `root`.
    pub fn open(reviewed: ReviewedSandbox<'_>, root: &Path) -> io::Result<Self> {
        let workspace = reviewed.record.workspace.as_path();
        let (top, shared) = match below(workspace, root) {
            Some(shared) => (workspace, shared),
            None => (root, Path::new("")),
        };
        let top = [sandbox_layers_at(reviewed, top)?, starting_layers_at(reviewed, top)];
        Ok(Self {
            top: top.map(|side| side.unwrap_or_else(|| Stack::new([]))),
            shared: shared.to_owned(),
            latest: None,
        })
    }

    /// Opens a working tree that only the sandbox has.
    pub fn from_sandbox_layers(layers: Stack) -> Self {
        Self { top: [layers, Stack::new([])], shared: PathBuf::new(), latest: None }
    }

    pub fn sandbox_layers(&self) -> &Stack {
        &self.top[0]
    }

    pub fn find<'a>(&'a mut self, path: &'a Path) -> Option<WorkingFile<'a>> {
        let inner = below(path, &self.shared)?;
        let parent = inner.parent()?;
        let name = inner.file_name()?;
        if self.latest.as_ref().is_none_or(|(known, _)| known != parent) {
            let stacks = match self.top.each_ref().map(|side| side.descend(parent)) {
                [Ok(layers), Ok(start)] => Some([layers, start]),
                _ => None,
            };
            self.latest = Some((parent.to_owned(), stacks));
        }
        let [layers, start] = self.latest.as_ref()?.1.as_ref()?;
        let is_in_sandbox_layers = layers.opaque || layers.find(name).is_some();
        let side = if is_in_sandbox_layers { layers } else { start };
        let (stat, level) = side.find(name)?;
        if !matches!(tree::kind(&stat), FileType::RegularFile | FileType::Symlink) {
            return None;
        }
        Some(WorkingFile { directory: side.at(level).ok()?, name, stat, is_in_sandbox_layers })
    }
}
