//! Finds what a sandbox holds that needs no applying, and that would keep a new start from showing it the host's files.

use std::collections::HashSet;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use gabion_base::{Context, Result, tree};
use gabion_store::{Repository, Stack};
use gabion_survey::git_refs::{NOTES, TAGS};
use rustix::fs::FileType;

use crate::content::{self, Stamp};
use crate::ledger::{BaseEntry, Ledger};
use crate::trees::ComparedTrees;
use crate::{ReviewedSandbox, git};

/// What a sandbox can give up before its next start, and what it has to keep.
#[derive(Default)]
pub struct CleanupPlan {
    /// What can be taken out of the layers, by its path inside.
    pub obsolete: HashSet<PathBuf>,
    /// The repositories that the sandbox has work of its own in, which stay as it knows them.
    pub repositories_with_work: Vec<Repository>,
    /// A start would show the sandbox something newer.
    pub is_behind: bool,
}

/// What the sandbox's layers are going to lie on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LowerLayers {
    /// The layers go on lying on what they do now. A repository with no work in it is given up only if the host's has
    /// moved.
    Same,
    /// A baseline of the project as it is now.
    NewBaseline,
    /// The project as it is at some later time, as for a snapshot.
    Unknown,
}

/// Finds what can be taken out of the sandbox's layers, given what they are going to lie on.
pub fn plan_cleanup(reviewed: ReviewedSandbox<'_>, lower_layers: LowerLayers) -> Result<CleanupPlan> {
    let mut plan = CleanupPlan::default();
    let record = reviewed.record;
    let ledger = Ledger::load(reviewed)?;
    if record.project.is_some() || !record.has_base() {
        return Ok(CleanupPlan { repositories_with_work: ledger.repositories(record), ..plan });
    }
    let trees = ComparedTrees::open(reviewed)?;
    for (path, base_entry) in &ledger.origins {
        if is_obsolete(&trees, &path.0, base_entry).unwrap_or(false) {
            plan.obsolete.insert(record.workspace.join(&path.0));
        }
    }
    plan.is_behind = !plan.obsolete.is_empty();
    for repository in ledger.repositories(record) {
        let has_moved = git::host_has_moved(&repository);
        let mut bookkeeping = None;
        if has_moved || lower_layers != LowerLayers::Same {
            bookkeeping = git::discardable_bookkeeping(reviewed, &ledger, &repository)
                .cannot_on("read the sandbox's", &repository.common)?;
        }
        let Some(mut paths) = bookkeeping else {
            let kept = git::without_baseline(reviewed, &ledger, &repository)
                .cannot_on("read the sandbox's", &repository.common)?;
            plan.repositories_with_work.push(kept);
            continue;
        };
        // The sandbox keeps its own files of refs that it has applied, so that `undo` can give the commits back to it.
        let has_packed_refs = paths.contains(&repository.common.join("packed-refs"));
        if lower_layers == LowerLayers::NewBaseline && !has_packed_refs && git::host_has_refs_of(&repository)
        {
            paths.retain(|path| *path != repository.common.join("refs"));
            // A whiteout among these would hide a tag that the user makes later, which would then look deleted.
            paths.extend([TAGS, NOTES].map(|prefix| repository.common.join(prefix)));
        }
        plan.obsolete.extend(paths);
        plan.is_behind |= has_moved;
    }
    Ok(plan)
}

/// Whether the sandbox's entry came from the host, or has been applied and the host has since put something else there.
fn is_obsolete(trees: &ComparedTrees, path: &Path, base_entry: &BaseEntry) -> Option<bool> {
    let now = tree::stat(trees.project.as_ref()?.as_fd(), path).ok().as_ref().map(Stamp::of);
    let is_outdated = match base_entry {
        BaseEntry::Absent => now.is_some(),
        _ => {
            base_entry.shared_version()?.is_synced
                || base_entry.shared_version()?.host != now
                || now.is_none()
        }
    };
    if !is_outdated {
        return None;
    }
    let (area, rest) = trees.area(path).ok()?;
    let name = rest.file_name()?;
    let parent: Stack = area.descend(rest.parent()?).ok().filter(|parent| !parent.opaque)?;
    let (sandbox_stat, level) = parent.find(name)?;
    Some(match base_entry.shared_version() {
        Some(taken) => content::digest((parent.at(level).ok()?, name)).ok()? == taken.digest,
        None => tree::kind(&sandbox_stat) == FileType::CharacterDevice,
    })
}
