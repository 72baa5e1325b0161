//! Compares three things: the sandbox's writable layer, the project as the sandbox found it, which the
//! survey lists, and the project now.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsStr;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};

use gabion_base::{Context, Result, Time, tree};
use gabion_policy::trusted_later::GIT_CONTROLS;
use gabion_store::{Record, Sandbox};
use gabion_survey::{Kind as FileKind, Listing, Survey};
use rustix::fs::{self, FileType, Stat};

use crate::change::{Change, Changes, Hold, Kind};
use crate::content::{self, Fingerprint};
use crate::{history, ignored};

/// What is still to be applied.
pub fn changes(sandbox: &Sandbox, record: &Record) -> Result<Changes> {
    let open = |name: &str| tree::open_dir(sandbox, name).cannot_on("read", sandbox.path().join(name));
    let mut written = Vec::new();
    for layer in &record.layers {
        if !tree::entries(open(&layer.directory)?).cannot_on("read", sandbox.path())?.is_empty() {
            written.push(layer);
        }
    }
    if written.is_empty() {
        return Ok(Changes::default());
    }
    let project = tree::open_root(&record.workspace).cannot_on("read the project", &record.workspace)?;
    let survey = Survey::open(&sandbox.survey_path()).cannot_on("read", sandbox.survey_path())?;
    let mut walk = Walk {
        base: survey.listing().cannot_on("read", sandbox.survey_path())?,
        created: record.created,
        withheld: record.withheld.iter().map(PathBuf::as_path).collect(),
        trusted: &record.trusted,
        changes: Changes::default(),
    };
    for layer in written {
        let host = tree::open_dir(&project, &layer.prefix).ok();
        let side = walk.host_side(&layer.prefix, host.as_ref().map(AsFd::as_fd), false);
        walk.directory(open(&layer.directory)?.as_fd(), &layer.prefix, side, false)?;
    }
    let mut changes = walk.changes;
    let applied: HashSet<&PathBuf> = record.applied.iter().collect();
    changes.all.retain(|change| !applied.contains(&change.path));
    ignored::mark(project.as_fd(), &mut changes.all);
    Ok(changes)
}

/// A directory as the host has it now.
#[derive(Clone, Copy)]
struct HostSide<'a> {
    directory: Option<BorrowedFd<'a>>,
    /// It is not the directory that the sandbox started with, so the times of its files prove nothing.
    replaced: bool,
}

impl HostSide<'_> {
    fn stat(self, name: &OsStr) -> Option<Stat> {
        tree::stat_entry(self.directory?, name).ok()
    }
}

struct Walk<'a> {
    base: Listing<'a>,
    created: Time,
    withheld: HashSet<&'a Path>,
    trusted: &'a [PathBuf],
    changes: Changes,
}

impl Walk<'_> {
    fn host_side<'f>(&self, path: &Path, directory: Option<BorrowedFd<'f>>, replaced: bool) -> HostSide<'f> {
        let inode = directory.and_then(|directory| fs::fstat(directory).ok()).map(|stat| stat.st_ino);
        HostSide {
            directory,
            replaced: replaced || self.base.directory(path).is_some_and(|base| Some(base.inode) != inode),
        }
    }

    fn is_withheld(&self, path: &Path) -> bool {
        !self.withheld.is_empty() && path.ancestors().any(|above| self.withheld.contains(above))
    }

    fn add(&mut self, mut change: Change, host: Option<&Stat>, conflict: bool) {
        if self.trusted.iter().any(|trusted| change.path.starts_with(trusted)) {
            change.hold = Some(Hold::UntilNamed("git's settings or a start-up file lead to it"));
        }
        if self.is_withheld(&change.path) {
            change.hold = Some(Hold::Always("the host's file there holds a secret"));
        }
        self.changes.all.push(Change { host: host.map(Fingerprint::of), conflict, ..change });
    }

    /// `opaque` says that the sandbox made this directory anew, so nothing of the host's shows through.
    fn directory(
        &mut self,
        upper: BorrowedFd<'_>,
        path: &Path,
        host: HostSide<'_>,
        opaque: bool,
    ) -> Result<()> {
        let mut entries = tree::entries(upper).cannot_on("read the sandbox's", path)?;
        entries.sort_by(|left, right| left.0.cmp(&right.0));
        let (listed, head) = (self.changes.all.len(), OsStr::new("HEAD"));
        let has_head = entries.iter().any(|(name, _)| name == head) || host.stat(head).is_some();
        let mut base: BTreeMap<_, _> =
            self.base.entries(path).map(|(name, kind)| (name.to_owned(), kind)).collect();
        for (name, file_type) in entries {
            let (path, before) = (path.join(&name), base.remove(&name));
            let now = FileKind::from(file_type);
            // Whiteouts are special files. Pipes and sockets are too, and are not carried over.
            let is_gone = now == FileKind::Special
                || before.is_some_and(|was| (was == FileKind::Directory) != (now == FileKind::Directory));
            if let Some(was) = before.filter(|_| is_gone) {
                self.deleted(&path, was, host);
            }
            let existed = before.is_some() && !is_gone;
            match now {
                FileKind::Special => {}
                FileKind::Directory => self.subdirectory(upper, &path, host, opaque, (before, existed))?,
                FileKind::File | FileKind::Symlink => self.file(upper, path, host, before),
            }
        }
        for (name, was) in base.into_iter().filter(|_| opaque) {
            self.deleted(&path.join(name), was, host);
        }
        // Git takes a directory with a `HEAD` for a repository, whatever it is called.
        for change in self.changes.all[listed..].iter_mut().filter(|_| has_head) {
            let is_in = |entry: &&str| change.path.starts_with(path.join(entry));
            if GIT_CONTROLS.iter().chain(&["HEAD"]).any(is_in) {
                change.hold.get_or_insert(Hold::UntilNamed("git runs or obeys it"));
            }
        }
        Ok(())
    }

    fn subdirectory(
        &mut self,
        parent: BorrowedFd<'_>,
        path: &Path,
        host: HostSide<'_>,
        opaque: bool,
        (before, existed): (Option<FileKind>, bool),
    ) -> Result<()> {
        let name = path.file_name().unwrap_or_default();
        if path.iter().count() > tree::MAX_DEPTH {
            let hold = Some(Hold::Always("it is nested too deeply"));
            self.changes
                .all
                .push(Change { hold, ..Change::new(path.to_owned(), Kind::Added, FileKind::Directory) });
            return Ok(());
        }
        // A running sandbox may have removed it since it was listed.
        let upper = match tree::open_dir(parent, name) {
            Err(rustix::io::Errno::NOENT | rustix::io::Errno::NOTDIR | rustix::io::Errno::LOOP) => {
                return Ok(());
            }
            opened => opened.cannot_on("read the sandbox's", path)?,
        };
        let mut mark = [0; 1];
        let opaque =
            opaque || (fs::fgetxattr(&upper, "user.overlay.opaque", &mut mark) == Ok(1) && mark == *b"y");
        let (there, on_host) =
            (host.stat(name), host.directory.and_then(|host| tree::open_dir(host, name).ok()));
        // The host has put something else where the sandbox has a directory.
        let is_blocked = there.is_some() && on_host.is_none() && (existed || before.is_none());
        let side = self.host_side(path, on_host.as_ref().map(AsFd::as_fd), host.replaced || is_blocked);

        let listed = self.changes.all.len();
        self.directory(upper.as_fd(), path, side, opaque)?;
        if history::is_bookkeeping(&path.join("x")) {
            return Ok(());
        }
        let mode = fs::fstat(&upper)
            .map(|stat| content::permissions(&stat))
            .cannot_on("read the sandbox's", path)?;
        let (base_mode, host_mode) = (
            self.base.directory(path).map(|base| base.mode & 0o777),
            there.as_ref().map(content::permissions),
        );
        if !existed && on_host.is_none() && self.changes.all.len() == listed {
            self.add(Change::new(path.to_owned(), Kind::Added, FileKind::Directory), None, side.replaced);
        } else if base_mode.is_some_and(|base| base != mode) && on_host.is_some() && host_mode != Some(mode) {
            let conflict = side.replaced || host_mode != base_mode;
            self.add(
                Change::new(path.to_owned(), Kind::Modified, FileKind::Directory),
                there.as_ref(),
                conflict,
            );
        }
        Ok(())
    }

    fn file(&mut self, upper: BorrowedFd<'_>, path: PathBuf, host: HostSide<'_>, before: Option<FileKind>) {
        let name = path.file_name().unwrap_or_default();
        let Ok(ours) = tree::stat_entry(upper, name) else { return };
        let mut there = host.stat(name);
        if host
            .directory
            .zip(there.as_ref())
            .is_some_and(|theirs| content::are_same(name, (upper, &ours), theirs))
        {
            return;
        }
        if history::is_bookkeeping(&path) {
            return self.changes.history.note(&path, Some(upper), host.directory);
        }
        // A directory that the file replaces has its own deletion, which comes first.
        there
            .take_if(|there| before == Some(FileKind::Directory) && tree::kind(there) == FileType::Directory);
        let existed = before.is_some_and(|was| was != FileKind::Directory);
        let conflict = host.replaced
            || there.as_ref().map_or(existed, |there| !existed || Time::changed(there) >= self.created);
        let kind = if existed { Kind::Modified } else { Kind::Added };
        let change = Change { own: Some(Fingerprint::of(&ours)), ..Change::new(path, kind, FileKind::File) };
        self.add(change, there.as_ref(), conflict);
    }

    /// Covers only what was there at the start, and visible.
    fn deleted(&mut self, path: &Path, was: FileKind, host: HostSide<'_>) {
        let name = path.file_name().unwrap_or_default();
        let Some(there) =
            host.stat(name).filter(|_| was != FileKind::Special && !self.withheld.contains(path))
        else {
            return;
        };
        let change = Change::new(path.to_owned(), Kind::Deleted, was);
        if was != FileKind::Directory {
            if history::is_bookkeeping(path) {
                return self.changes.history.note(path, None, None);
            }
            return self.add(change, Some(&there), host.replaced || Time::changed(&there) >= self.created);
        }
        let on_host = host.directory.and_then(|host| tree::open_dir(host, name).ok());
        let side = self.host_side(path, on_host.as_ref().map(AsFd::as_fd), host.replaced);
        let mut entries: Vec<_> =
            self.base.entries(path).map(|(name, kind)| (path.join(name), kind)).collect();
        entries.sort_by(|left, right| left.0.cmp(&right.0));
        entries.iter().for_each(|(inner, was)| self.deleted(inner, *was, side));
        if !history::is_bookkeeping(&path.join("x")) {
            self.add(Change { implied: !entries.is_empty(), ..change }, Some(&there), side.replaced);
        }
    }
}
