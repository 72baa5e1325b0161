//! Brings changes over. Every step is relative to an open directory and follows no link, and a file is
//! replaced by a rename, never written in place.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use gabion_base::{Context, Error, Result, Time, tree};
use gabion_policy::paths::{below, is_within};
use gabion_store::{Record, Sandbox};
use rustix::fs::{self, AtFlags, FileType, Gid, Mode, OFlags, RenameFlags, Stat, Uid};
use rustix::io::Errno;

use crate::change::{Change, Changes, Kind};
use crate::content::{self, Fingerprint, permissions};

#[derive(Debug, PartialEq, Eq)]
pub enum Outcome {
    Applied,
    /// The host changed it meanwhile, so it was left alone.
    Conflict,
    Failed(Error),
}

/// Applies the changes that `wanted` picks, and says how each went.
pub fn apply<'c>(
    sandbox: &Sandbox,
    record: &Record,
    changes: &'c Changes,
    wanted: impl Fn(&Change) -> bool,
) -> Result<Vec<(&'c Change, Outcome)>> {
    let project = tree::open_root(&record.workspace).cannot_on("open the project", &record.workspace)?;
    let mut applier = Applier { sandbox, record, project, new_directories: Vec::new() };
    let mut outcomes: Vec<(&Change, Outcome)> = Vec::new();
    for change in &changes.all {
        if change.implied {
            // It goes if the deletions just made have emptied it. Hidden and newer files keep it.
            let emptied = outcomes.last().is_some_and(|(last, _)| is_within(&last.path, &change.path));
            if !change.conflict && (emptied || wanted(change)) {
                let _ = applier.one(change);
            }
        } else if wanted(change) {
            let outcome = match if change.conflict { Ok(false) } else { applier.one(change) } {
                Ok(true) => Outcome::Applied,
                Ok(false) => Outcome::Conflict,
                Err(cause) => Outcome::Failed(Error::cannot(
                    &format!("apply {}", gabion_base::text::path(&change.path)),
                    &cause,
                )),
            };
            outcomes.push((change, outcome));
        }
    }
    // Last, because a mode may forbid adding files.
    for (path, mode) in applier.new_directories.iter().rev() {
        tree::open_dir(&applier.project, path)
            .and_then(|made| fs::fchmod(made, *mode))
            .cannot_on("set the mode of", path)?;
    }
    // The sandbox, which has the only other copy, is removed next.
    fs::syncfs(&applier.project).cannot_on("sync", &record.workspace)?;
    Ok(outcomes)
}

struct Applier<'a> {
    sandbox: &'a Sandbox,
    record: &'a Record,
    project: OwnedFd,
    new_directories: Vec<(std::path::PathBuf, Mode)>,
}

impl Applier<'_> {
    /// The sandbox's own copy of a directory.
    fn ours(&self, path: &Path) -> io::Result<OwnedFd> {
        let holders =
            self.record.layers.iter().filter_map(|layer| Some((layer, below(path, &layer.prefix)?)));
        let (layer, rest) = holders.min_by_key(|(_, rest)| rest.as_os_str().len()).ok_or(Errno::NOENT)?;
        Ok(tree::open_dir(tree::open_dir(self.sandbox, &layer.directory)?, rest)?)
    }

    /// The host's directory, made if need be.
    fn theirs(&mut self, path: &Path) -> io::Result<OwnedFd> {
        match (tree::open_dir(&self.project, path), path.parent().zip(path.file_name())) {
            (Err(Errno::NOENT), Some((parent, name))) => {
                let mode = Mode::from_raw_mode(permissions(&fs::fstat(self.ours(path)?)?));
                let parent = self.theirs(parent)?;
                fs::mkdirat(&parent, name, Mode::RWXU)?;
                give_owner(parent.as_fd(), name, &fs::fstat(&parent)?)?;
                self.new_directories.push((path.to_owned(), mode));
                Ok(tree::open_dir(parent, name)?)
            }
            (opened, _) => Ok(opened?),
        }
    }

    /// False if the host turns out to have changed the path.
    fn one(&mut self, change: &Change) -> io::Result<bool> {
        let (Some(parent), Some(name)) = (change.path.parent(), change.path.file_name()) else {
            return Ok(false);
        };
        let done = match (change.kind, change.is_directory) {
            (Kind::Deleted, true) => {
                Ok(fs::unlinkat(tree::open_dir(&self.project, parent)?, name, AtFlags::REMOVEDIR)
                    .map(|()| true)?)
            }
            (Kind::Deleted, false) => {
                delete(tree::open_dir(&self.project, parent)?.as_fd(), name, change.host)
            }
            (Kind::Added, true) => self.theirs(&change.path).map(|_| true),
            (Kind::Modified, true) => {
                let mode = Mode::from_raw_mode(permissions(&fs::fstat(self.ours(&change.path)?)?));
                Ok(fs::fchmod(self.theirs(&change.path)?, mode).map(|()| true)?)
            }
            (Kind::Added | Kind::Modified, false) => self
                .theirs(parent)
                .and_then(|theirs| put(self.ours(parent)?.as_fd(), theirs.as_fd(), name, change.host)),
        };
        let is_in_the_way = |error: &io::Error| {
            matches!(Errno::from_io_error(error), Some(Errno::EXIST | Errno::NOTDIR | Errno::LOOP))
        };
        done.or_else(|error| if is_in_the_way(&error) { Ok(false) } else { Err(error) })
    }
}

fn is_as_listed(directory: BorrowedFd<'_>, name: &OsStr, listed: Option<Fingerprint>) -> bool {
    tree::stat_entry(directory, name).ok().as_ref().map(Fingerprint::of) == listed
}

fn delete(directory: BorrowedFd<'_>, name: &OsStr, listed: Option<Fingerprint>) -> io::Result<bool> {
    let unchanged = is_as_listed(directory, name, listed);
    if unchanged {
        fs::unlinkat(directory, name, AtFlags::empty())?;
    }
    Ok(unchanged)
}

fn put(
    ours: BorrowedFd<'_>,
    theirs: BorrowedFd<'_>,
    name: &OsStr,
    listed: Option<Fingerprint>,
) -> io::Result<bool> {
    let draft = OsString::from(format!(".gabion-apply-{}", Time::now().0));
    let placed = write_draft(ours, name, theirs, &draft, listed.is_some()).and_then(|()| {
        give_owner(theirs, &draft, &tree::stat_entry(theirs, name).or_else(|_| fs::fstat(theirs))?)?;
        // Checked last, as copying may take a while.
        if !is_as_listed(theirs, name, listed) {
            return Ok(false);
        }
        let flags = if listed.is_some() { RenameFlags::empty() } else { RenameFlags::NOREPLACE };
        match fs::renameat_with(theirs, &draft, theirs, name, flags) {
            // NFS has no flags for renames.
            Err(Errno::INVAL) => fs::renameat(theirs, &draft, theirs, name)?,
            renamed => renamed?,
        }
        Ok(true)
    });
    if !matches!(placed, Ok(true)) {
        let _ = fs::unlinkat(theirs, &draft, AtFlags::empty());
    }
    placed
}

fn write_draft(
    ours: BorrowedFd<'_>,
    name: &OsStr,
    theirs: BorrowedFd<'_>,
    draft: &OsStr,
    replaces: bool,
) -> io::Result<()> {
    let stat = tree::stat_entry(ours, name)?;
    if tree::kind(&stat) == FileType::Symlink {
        return Ok(fs::symlinkat(fs::readlinkat(ours, name, [])?.as_c_str(), theirs, draft)?);
    }
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let file = File::from(fs::openat(theirs, draft, flags, Mode::RUSR | Mode::WUSR)?);
    content::copy(&tree::open_file(ours, name)?, &file)?;
    fs::fchmod(&file, Mode::from_raw_mode(permissions(&stat)))?;
    // A crash must not leave an empty file where the user's was.
    if replaces { file.sync_data() } else { Ok(()) }
}

/// What root applies to another user's project stays that user's.
fn give_owner(directory: BorrowedFd<'_>, name: &OsStr, like: &Stat) -> io::Result<()> {
    if rustix::process::geteuid().is_root() {
        let (uid, gid) = (Uid::from_raw(like.st_uid), Gid::from_raw(like.st_gid));
        fs::chownat(directory, name, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW)?;
    }
    Ok(())
}
