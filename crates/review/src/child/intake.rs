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

use super::{Offer, Version};
use crate::apply::Prefer;
use crate::change::Kind;
use crate::content::{self, Fingerprint, LARGEST_READ};
use crate::merge::merge;

/// Nothing is written until all is known to fit, so all is held in memory.
const MOST_HELD: usize = 1 << 30;

pub struct Intake {
    project: OwnedFd,
    /// With [`Prefer::Host`] the parent's version stays.
    prefer: Option<Prefer>,
    steps: Vec<(PathBuf, Kind, Option<Version>)>,
    deleted: HashSet<PathBuf>,
    held: usize,
    pub conflicts: Vec<PathBuf>,
}

fn merged(before: &Version, now: &Version, after: &Version) -> Option<Version> {
    [before, now, after].iter().all(|version| version.kind() == FileType::RegularFile).then_some(())?;
    let mode = if before.mode == after.mode { now.mode } else { after.mode };
    Some(Version { mode, bytes: merge(&before.bytes, &now.bytes, &after.bytes)? })
}

impl Intake {
    pub fn new(project: &Path, prefer: Option<Prefer>) -> Result<Self> {
        let project = tree::open_root(project).cannot_on("open", project)?;
        let (steps, deleted, conflicts) = Default::default();
        Ok(Self { project, prefer, steps, deleted, held: 0, conflicts })
    }

    fn current(&self, path: &Path) -> Result<Option<Version>> {
        let stat = tree::stat(&self.project, path).ok().filter(|_| !self.deleted.contains(path));
        let read = || content::read(self.project.as_fd(), path, LARGEST_READ);
        stat.map(|stat| Version::new(Fingerprint::of(&stat), read)).transpose().cannot_on("read", path)
    }

    /// The parent has a file where the change needs a directory.
    fn is_obstructed(&self, path: &Path) -> bool {
        let is_file = |above: &Path| {
            tree::stat(&self.project, above).is_ok_and(|stat| tree::kind(&stat) != FileType::Directory)
        };
        path.ancestors().skip(1).any(|above| !self.deleted.contains(above) && is_file(above))
    }

    /// Writes nothing yet.
    pub fn consider(&mut self, Offer { path, before, after, is_conflict }: Offer) -> Result<()> {
        let now = self.current(&path)?;
        let fitting = match (&before, &now, &after) {
            _ if now == after => return Ok(()),
            _ if is_conflict || self.is_obstructed(&path) => None,
            _ if now == before => Some(after.clone()),
            (Some(before), Some(now), Some(after)) => merged(before, now, after).map(Some),
            _ => None,
        };
        let version = match (fitting, self.prefer) {
            (Some(version), _) => version,
            (None, Some(Prefer::Sandbox)) if !self.is_obstructed(&path) => after,
            (None, Some(Prefer::Host)) => return Ok(()),
            (None, _) => {
                self.conflicts.push(path);
                return Ok(());
            }
        };
        self.held += version.as_ref().map_or(0, |version| version.bytes.len());
        if self.held > MOST_HELD {
            return Err(Error::new("the changes come to over 1 GiB")
                .fix("apply them in parts, by naming paths after --"));
        }
        let kind = match (&now, &version) {
            (_, None) => Kind::Deleted,
            (None, _) => Kind::Added,
            _ => Kind::Modified,
        };
        self.deleted.extend((kind == Kind::Deleted).then(|| path.clone()));
        self.steps.push((path, kind, version));
        Ok(())
    }

    pub fn steps(&self) -> impl Iterator<Item = (&Path, Kind)> {
        self.steps.iter().map(|(path, kind, _)| (path.as_path(), *kind))
    }

    /// If it is cut short, doing it again finishes it.
    pub fn carry_out(&self) -> Result<()> {
        self.steps
            .iter()
            .try_for_each(|(path, _, version)| self.put(path, version.as_ref()).cannot_on("write", path))
    }

    fn put(&self, path: &Path, version: Option<&Version>) -> io::Result<()> {
        let Some(version) = version else {
            let (parent, name) = tree::open_parent(&self.project, path)?;
            return match fs::unlinkat(&parent, name, AtFlags::empty()) {
                // What the parent has put in it since keeps it.
                Err(Errno::ISDIR) => match fs::unlinkat(&parent, name, AtFlags::REMOVEDIR) {
                    Err(Errno::NOTEMPTY) => Ok(()),
                    removed => Ok(removed?),
                },
                removed => Ok(removed?),
            };
        };
        let (parent, name) = tree::make_parent(self.project.as_fd(), path, 0o777)?;
        let draft = format!(".gabion-{}", gabion_store::unique());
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
        placed.inspect_err(|_| _ = fs::unlinkat(&parent, &draft, AtFlags::empty()))
    }
}
