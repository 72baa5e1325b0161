//! Gives whiteouts to the deletions that have left none.
//!
//! An overlay marks a deletion only where a lower layer has the file. One that came by sync, or that the sandbox made
//! and `apply` took, is in the upper layer alone, and vanishes without a trace. The ledger still has it, so review sees
//! the deletion, but a newer baseline would bring the file back.

use std::collections::{BTreeSet, HashSet};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};

use gabion_base::{Context, Result, entry, tree, whiteout};
use gabion_policy::paths::below;
use gabion_store::{Area, Lease, Stack, copy_directory_metadata};
use rustix::fs::{self, Mode};

use crate::ledger::Ledger;
use crate::merge_base::MergeBase;
use crate::trees::ComparedTrees;
use crate::{ReviewedSandbox, git};

/// Puts a layer with those whiteouts on the project's area among `areas`, which are about to get a newer baseline.
pub fn add_missing_whiteouts(reviewed: ReviewedSandbox<'_>, lease: &Lease, areas: &mut [Area]) -> Result<()> {
    let ledger = Ledger::load(reviewed)?;
    let workspace = &reviewed.record.workspace;
    let Some(area) = areas.iter_mut().find(|area| area.target == *workspace) else { return Ok(()) };
    if ledger.origins.is_empty() || reviewed.record.baseline.is_none() {
        return Ok(());
    }
    let trees = ComparedTrees::open(reviewed)?;
    let Ok(project) = trees.project() else { return Ok(()) };
    let Ok((sandbox_layers, _)) = trees.area(Path::new("")) else { return Ok(()) };
    let mut vanished: BTreeSet<&Path> = BTreeSet::new();
    MergeBase::with(reviewed, &ledger, |base| {
        for path in ledger.origins.keys().map(|path| path.0.as_path()) {
            if base.is_only_in_sandbox_layers(path)
                && !git::is_bookkeeping(path)
                && !path.ancestors().any(|above| vanished.contains(above))
                && lacks_entry(sandbox_layers, path)
                && tree::stat(project, path).is_ok()
            {
                vanished.insert(path);
            }
        }
        Ok(())
    })?;
    if !vanished.is_empty() {
        let layer =
            reviewed.store.make_layer(lease, |layer| write_whiteouts(layer, sandbox_layers, &vanished))?;
        area.layers.insert(0, layer);
        reviewed.store.compact(lease, area)?;
    }
    Ok(())
}

/// Whether a lower layer's file at `path` would show through.
fn lacks_entry(sandbox_layers: &Stack, path: &Path) -> bool {
    let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else { return false };
    sandbox_layers.descend(parent).is_ok_and(|parent| !parent.opaque && parent.find(name).is_none())
}

/// Writes a whiteout for each of the `paths`. The layer's directories may become the topmost ones, so they get the
/// attributes of the sandbox's own.
fn write_whiteouts(layer: BorrowedFd<'_>, sandbox_layers: &Stack, paths: &BTreeSet<&Path>) -> io::Result<()> {
    let directories: BTreeSet<&Path> = paths.iter().flat_map(|path| path.ancestors().skip(1)).collect();
    for directory in directories.iter().skip(1) {
        fs::mkdirat(layer, *directory, Mode::RWXU)?;
    }
    for path in paths {
        let (parent, name) = tree::open_parent(layer, path)?;
        whiteout::make(parent, name)?;
    }
    for directory in directories.iter().rev() {
        if let Some(original) = sandbox_layers.descend(directory)?.top() {
            let made = tree::open_dir(layer, directory)?;
            entry::copy_attributes(original, made.as_fd());
            copy_directory_metadata(made.as_fd(), &fs::fstat(original)?)?;
        }
    }
    Ok(())
}

/// Takes the `obsolete` paths out of the ledger, before their files go from the sandbox's layers. Otherwise a kill in
/// between would make them look deleted.
pub fn forget_obsolete(reviewed: ReviewedSandbox<'_>, obsolete: &HashSet<PathBuf>) -> Result<()> {
    let mut ledger = Ledger::load(reviewed)?;
    let count = ledger.origins.len();
    for path in obsolete.iter().filter_map(|path| below(path, &reviewed.record.workspace)) {
        ledger.origins.remove(path);
    }
    if ledger.origins.len() == count {
        return Ok(());
    }
    let path = reviewed.sandbox.ledger_path(reviewed.record.epoch);
    gabion_store::write_durably(&path, &ledger.encode(&Ledger::texts(reviewed)?)?).cannot_on("write", &path)
}
