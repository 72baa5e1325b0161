//! Takes a child's changes into its parent's project. This runs inside the parent, with no more rights than it has.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use gabion_base::{Context, Error, Result, entry, tree};
use rustix::fs::{self, AtFlags, FileType, Mode};
use rustix::io::Errno;

use super::{ChildChange, FileVersion};
use crate::apply::Prefer;
use crate::change::Kind;
use crate::content::{self, Fingerprint, MAX_READ_SIZE};
use crate::text_merge::merge;

/// Nothing is written until all is known to fit, so all is held in memory.
const MAX_BUFFERED_BYTES: usize = 1 << 30;

/// A child's changes, checked against the parent's project and ready to be written.
pub struct ChildImport {
    project: OwnedFd,
    /// Whose version settles a conflict. With [`Prefer::Host`] the parent's version stays.
    prefer: Option<Prefer>,
    steps: Vec<(PathBuf, Kind, Option<FileVersion>)>,
    deleted: HashSet<PathBuf>,
    buffered_bytes: usize,
    pub conflicts: Vec<PathBuf>,
}

fn merge_versions(before: &FileVersion, now: &FileVersion, after: &FileVersion) -> Option<FileVersion> {
    if [before, now, after].iter().any(|version| version.kind() != FileType::RegularFile) {
        return None;
    }
    let mode = if before.mode == after.mode { now.mode } else { after.mode };
    Some(FileVersion { mode, bytes: merge(&before.bytes, &now.bytes, &after.bytes)? })
}

impl ChildImport {
    pub fn new(project: &Path, prefer: Option<Prefer>) -> Result<Self> {
        let project = tree::open_root(project).cannot_on("open", project)?;
        Ok(Self {
            project,
            prefer,
            steps: Vec::new(),
            deleted: HashSet::new(),
            buffered_bytes: 0,
            conflicts: Vec::new(),
        })
    }

    /// Reads the parent's file at `path`, unless an earlier step deletes it.
    fn current(&self, path: &Path) -> Result<Option<FileVersion>> {
        let Ok(stat) = tree::stat(&self.project, path) else { return Ok(None) };
        if self.deleted.contains(path) {
            return Ok(None);
        }
        let read = || content::read(self.project.as_fd(), path, MAX_READ_SIZE);
        FileVersion::new(Fingerprint::of(&stat), read).map(Some).cannot_on("read", path)
    }

    /// Whether the parent has a file where the change needs a directory.
    fn is_obstructed(&self, path: &Path) -> bool {
        let is_file = |above: &Path| {
            tree::stat(&self.project, above).is_ok_and(|stat| tree::kind(&stat) != FileType::Directory)
        };
        path.ancestors().skip(1).any(|above| !self.deleted.contains(above) && is_file(above))
    }

    /// Adds a step or a conflict for one of the child's changes. Nothing is written yet.
    pub fn consider(&mut self, change: ChildChange) -> Result<()> {
        let ChildChange { path, before, after, is_conflict } = change;
        let now = self.current(&path)?;
        let resolved = match (&before, &now, &after) {
            _ if now == after => return Ok(()),
            _ if is_conflict || self.is_obstructed(&path) => None,
            _ if now == before => Some(after.clone()),
            (Some(before), Some(now), Some(after)) => merge_versions(before, now, after).map(Some),
            _ => None,
        };
        let version = match (resolved, self.prefer) {
            (Some(version), _) => version,
            (None, Some(Prefer::Sandbox)) if !self.is_obstructed(&path) => after,
            (None, Some(Prefer::Host)) => return Ok(()),
            (None, _) => {
                self.conflicts.push(path);
                return Ok(());
            }
        };
        self.buffered_bytes += version.as_ref().map_or(0, |version| version.bytes.len());
        if self.buffered_bytes > MAX_BUFFERED_BYTES {
            return Err(Error::new("the changes come to over 1 GiB")
                .fix("apply them in parts, by naming paths after --"));
        }
        let kind = match (&now, &version) {
            (_, None) => Kind::Deleted,
            (None, _) => Kind::Added,
            _ => Kind::Modified,
        };
        if kind == Kind::Deleted {
            self.deleted.insert(path.clone());
        }
        self.steps.push((path, kind, version));
        Ok(())
    }

    pub fn steps(&self) -> impl Iterator<Item = (&Path, Kind)> {
        self.steps.iter().map(|(path, kind, _)| (path.as_path(), *kind))
    }

    /// Writes the changes into the parent's project. If that is cut short, doing it again finishes it.
    pub fn carry_out(&self) -> Result<()> {
        for (path, _, version) in &self.steps {
            self.write_version(path, version.as_ref()).cannot_on("write", path)?;
        }
        Ok(())
    }

    fn write_version(&self, path: &Path, version: Option<&FileVersion>) -> io::Result<()> {
        let Some(version) = version else {
            let (parent, name) = tree::open_parent(&self.project, path)?;
            return match fs::unlinkat(&parent, name, AtFlags::empty()) {
                // What the parent has put in the directory since keeps it.
                Err(Errno::ISDIR) => match fs::unlinkat(&parent, name, AtFlags::REMOVEDIR) {
                    Err(Errno::NOTEMPTY) => Ok(()),
                    removed => Ok(removed?),
                },
                removed => Ok(removed?),
            };
        };
        let (parent, name) = entry::make_parent(self.project.as_fd(), path, 0o777)?;
        let draft = format!(".gabion-{}", gabion_store::unique_id());
        let made = match version.kind() {
            FileType::Directory => return Ok(fs::mkdirat(&parent, name, Mode::from_raw_mode(0o777))?),
            FileType::Symlink => {
                fs::symlinkat(OsStr::from_bytes(&version.bytes), &parent, &draft).map_err(Into::into)
            }
            _ => entry::create((parent.as_fd(), draft.as_ref())).and_then(|mut file| {
                file.write_all(&version.bytes)?;
                Ok(fs::fchmod(&file, Mode::from_raw_mode(version.mode & 0o777))?)
            }),
        };
        let placed = made.and_then(|()| Ok(fs::renameat(&parent, &draft, &parent, name)?));
        if placed.is_err() {
            let _ = fs::unlinkat(&parent, &draft, AtFlags::empty());
        }
        placed
    }
}
