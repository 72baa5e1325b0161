//! Finds the versions that a child without a baseline started from.
//!
//! The host's project is below such a child's layers, and a live parent, the user or an apply may have changed it since
//! the child's start. With the present files for a base, the child's files would seem to take those changes back.

use std::collections::BTreeMap;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};

use gabion_base::{Result, tree};

use crate::ancestor::Ancestor;
use crate::change::Change;
use crate::ledger::BaseEntry;
use crate::merge;
use crate::merge_base::{HostDirectory, MergeBase};

/// Takes changes to files that no inherited layer has. Returns the earlier versions of those that the host has changed,
/// and marks a conflict where there is none to be had.
pub(super) fn rewind<'c>(
    base: &MergeBase<'_>,
    project: BorrowedFd<'_>,
    changes: impl Iterator<Item = &'c mut Change>,
) -> Result<BTreeMap<PathBuf, Ancestor>> {
    let mut by_directory: BTreeMap<PathBuf, Vec<&mut Change>> = BTreeMap::new();
    for change in changes {
        by_directory
            .entry(change.path.parent().map(Path::to_owned).unwrap_or_default())
            .or_default()
            .push(change);
    }
    let mut stale = Vec::new();
    for (directory, changes) in by_directory {
        let host = open_host_directory(base, project, &directory);
        let entries = base.entries(&directory, &host);
        for change in changes {
            let name = change.path.file_name().unwrap_or_default();
            change.base_entry = base.base_entry(&change.path, entries.get(name).copied(), &host);
            let existed = matches!(change.base_entry, BaseEntry::File(_));
            let on_host = if change.host.is_some() { host.stat(name) } else { None };
            match on_host {
                Some(now) if existed && base.is_unchanged(&change.path, &now, &host) => {}
                Some(_) if existed => stale.push(change),
                Some(_) => change.conflict = true,
                // If the ledger knows of the file, it was the parent that deleted it.
                None => change.conflict = existed && base.ledger.base_entry(&change.path).is_none(),
            }
        }
    }
    let mut earlier = merge::ancestors(base, &stale.iter().map(|change| &**change).collect::<Vec<_>>())?;
    for change in stale {
        let is_alike = |ancestor: &Ancestor| change.host.is_some_and(|now| ancestor.is(now, &ancestor.bytes));
        change.conflict = !earlier.get(&change.path).is_some_and(is_alike);
        if change.conflict {
            earlier.remove(&change.path);
        }
    }
    Ok(earlier)
}

fn open_host_directory(base: &MergeBase<'_>, project: BorrowedFd<'_>, directory: &Path) -> HostDirectory {
    let mut path = PathBuf::new();
    let mut host = base.host_directory(Path::new(""), tree::open_dir(project, "").ok(), None);
    for name in directory {
        path.push(name);
        host = base.host_subdirectory(&host, &path);
    }
    host
}
