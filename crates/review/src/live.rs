//! What changed in a directory that the sandbox wrote to directly. There is no layer to read, so this
//! compares the directory with its survey, and cannot tell the sandbox's changes from the user's.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};

use gabion_base::{Context, Result, Time, tree};
use gabion_store::Record;
use gabion_survey::{Kind as FileKind, Listing, Survey};

use crate::change::{Change, Changes, Kind};
use crate::git;

pub fn live_changes(root: &Path, survey: &Survey, since: Time) -> Result<Changes> {
    let directory = tree::open_root(root).cannot_on("read", root)?;
    let mut walk = Walk {
        base: survey.listing().cannot_on("read the survey of", root)?,
        since,
        changes: Changes::default(),
    };
    walk.directory(directory.as_fd(), Path::new(""));
    let record = Record { workspace: root.to_owned(), ..Record::default() };
    crate::ignored::mark(directory.as_fd(), &record, &mut walk.changes.all, &mut []);
    Ok(walk.changes)
}

struct Walk<'a> {
    base: Listing<'a>,
    since: Time,
    changes: Changes,
}

impl Walk<'_> {
    fn add(&mut self, path: PathBuf, kind: Kind) {
        if !git::is_bookkeeping(&path) {
            self.changes.all.push(Change::new(path, kind, FileKind::File));
        }
    }

    fn directory(&mut self, directory: BorrowedFd<'_>, path: &Path) {
        let mut base: BTreeMap<_, _> =
            self.base.entries(path).map(|(name, kind)| (name.to_owned(), kind)).collect();
        for (name, file_type) in tree::entries(directory).unwrap_or_default() {
            let (path, now) = (path.join(&name), FileKind::from(file_type));
            let existed = base
                .get(&name)
                .is_some_and(|was| (*was == FileKind::Directory) == (now == FileKind::Directory));
            if existed {
                base.remove(&name);
            }
            if now == FileKind::Directory {
                // One that existed but was not surveyed is hidden.
                let is_visible = !existed || self.base.directory(&path).is_some();
                if let Some(inner) = tree::open_dir(directory, &name)
                    .ok()
                    .filter(|_| is_visible && path.iter().count() <= tree::MAX_DEPTH)
                {
                    self.directory(inner.as_fd(), &path);
                }
            } else if !existed {
                self.add(path, Kind::Added);
            } else if tree::stat_entry(directory, &name).is_ok_and(|stat| Time::changed(&stat) >= self.since)
            {
                self.add(path, Kind::Modified);
            }
        }
        base.into_iter().for_each(|(name, was)| self.deleted(path.join(name), was));
    }

    fn deleted(&mut self, path: PathBuf, was: FileKind) {
        if was != FileKind::Directory {
            return self.add(path, Kind::Deleted);
        }
        let entries: Vec<_> = self.base.entries(&path).map(|(name, kind)| (path.join(name), kind)).collect();
        entries.into_iter().for_each(|(inner, was)| self.deleted(inner, was));
    }
}
