//! Lists what changed in a directory that the sandbox wrote to directly. There is no layer to read, so this
//! compares the directory with its survey, and cannot tell the sandbox's changes from the user's.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};

use gabion_base::{Context, Result, Time, tree};
use gabion_store::Record;
use gabion_survey::{EntryKind as FileKind, Listing, Survey};

use crate::change::{Change, Kind};
use crate::change_list::Changes;
use crate::git;

/// Lists the files below `root` that have been added or deleted since `survey`, or changed at or after `since`.
pub fn live_changes(root: &Path, survey: &Survey, since: Time) -> Result<Changes> {
    let directory = tree::open_root(root).cannot_on("read", root)?;
    let mut finder = LiveChangeFinder {
        surveyed: survey.listing().cannot_on("read the survey of", root)?,
        since,
        changes: Changes::default(),
    };
    finder.compare_directory(directory.as_fd(), Path::new(""));
    let record = Record { workspace: root.to_owned(), ..Record::default() };
    crate::ignored::mark(directory.as_fd(), &record, &mut finder.changes.all, &mut []);
    Ok(finder.changes)
}

struct LiveChangeFinder<'a> {
    surveyed: Listing<'a>,
    since: Time,
    changes: Changes,
}

impl LiveChangeFinder<'_> {
    fn add(&mut self, path: PathBuf, kind: Kind) {
        if !git::is_bookkeeping(&path) {
            self.changes.all.push(Change::new(path, kind, FileKind::File));
        }
    }

    fn compare_directory(&mut self, directory: BorrowedFd<'_>, path: &Path) {
        let mut surveyed: BTreeMap<_, _> =
            self.surveyed.entries(path).map(|(name, kind)| (name.to_owned(), kind)).collect();
        for (name, file_type) in tree::entries(directory).unwrap_or_default() {
            let path = path.join(&name);
            let now = FileKind::from(file_type);
            let existed = surveyed
                .get(&name)
                .is_some_and(|was| (*was == FileKind::Directory) == (now == FileKind::Directory));
            if existed {
                surveyed.remove(&name);
            }
            if now == FileKind::Directory {
                // A directory that existed but was not surveyed is hidden from the sandbox.
                let is_visible = !existed || self.surveyed.directory(&path).is_some();
                if let Ok(inner) = tree::open_dir(directory, &name)
                    && is_visible
                    && path.iter().count() <= tree::MAX_DEPTH
                {
                    self.compare_directory(inner.as_fd(), &path);
                }
            } else if !existed {
                self.add(path, Kind::Added);
            } else if tree::stat_entry(directory, &name).is_ok_and(|stat| Time::changed(&stat) >= self.since)
            {
                self.add(path, Kind::Modified);
            }
        }
        for (name, was) in surveyed {
            self.add_deletion(path.join(name), was);
        }
    }

    fn add_deletion(&mut self, path: PathBuf, was: FileKind) {
        if was != FileKind::Directory {
            self.add(path, Kind::Deleted);
            return;
        }
        let entries: Vec<_> =
            self.surveyed.entries(&path).map(|(name, kind)| (path.join(name), kind)).collect();
        for (inner, was) in entries {
            self.add_deletion(inner, was);
        }
    }
}
