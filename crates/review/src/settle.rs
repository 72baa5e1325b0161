//! Finds what a sandbox holds that needs no applying, and that keeps it from seeing the host's newer files.

use std::collections::HashSet;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use gabion_base::{Context, Result, tree};
use gabion_store::{Repository, Stack};
use rustix::fs::FileType;

use crate::change::Sides;
use crate::content::{self, Stamp};
use crate::ledger::{Ledger, Origin};
use crate::{Subject, compare, git};

#[derive(Default)]
pub struct Settlement {
    /// What can be taken out of the layers, by its path inside.
    pub obsolete: HashSet<PathBuf>,
    /// The repositories that the sandbox has work of its own in, which stay as it knows them.
    pub own_repositories: Vec<Repository>,
    /// A start would show the sandbox something newer.
    pub is_behind: bool,
}

/// With `eagerly`, a repository that has no work in it is given up even if the host's has not moved.
pub fn settlement(subject: Subject<'_>, eagerly: bool) -> Result<Settlement> {
    let mut settlement = Settlement::default();
    let (record, ledger) = (subject.record, Ledger::load(subject)?);
    if record.project.is_some() || !record.is_reviewed() {
        return Ok(Settlement { own_repositories: ledger.repositories(record), ..settlement });
    }
    let sides = compare::open_sides(subject)?;
    for (path, origin) in &ledger.origins {
        if is_obsolete(&sides, &path.0, origin).unwrap_or(false) {
            settlement.obsolete.insert(record.workspace.join(&path.0));
        }
    }
    settlement.is_behind = !settlement.obsolete.is_empty();
    for repository in ledger.repositories(record) {
        let has_moved = git::host_has_moved(&repository);
        let bookkeeping = (has_moved || eagerly).then(|| git::idle_bookkeeping(subject, &repository));
        match bookkeeping.transpose().cannot_on("read the sandbox's", &repository.common)?.flatten() {
            Some(paths) => {
                settlement.obsolete.extend(paths);
                settlement.is_behind |= has_moved;
            }
            None => settlement.own_repositories.push(repository),
        }
    }
    Ok(settlement)
}

/// Whether the sandbox's entry has been applied, and the host has since put something else there.
fn is_obsolete(sides: &Sides, path: &Path, origin: &Origin) -> Option<bool> {
    let now = tree::stat(sides.project.as_ref()?.as_fd(), path).ok().as_ref().map(Stamp::of);
    let is_outdated = match origin {
        Origin::Absent => now.is_some(),
        _ => origin.taken()?.host != now || now.is_none(),
    };
    let (area, rest) = sides.area(path).ok().filter(|_| is_outdated)?;
    let name = rest.file_name()?;
    let parent: Stack = area.descend(rest.parent()?).ok().filter(|parent| !parent.opaque)?;
    let (own, level) = parent.find(name)?;
    Some(match origin.taken() {
        Some(taken) => content::digest((parent.at(level).ok()?, name)).ok()? == taken.digest,
        None => tree::kind(&own) == FileType::CharacterDevice,
    })
}
