//! A stored sandbox's ancestors and descendants.

use std::collections::BTreeSet;
use std::path::PathBuf;

use gabion_base::{Context, Error, Result};
use gabion_store::{Ancestor, FAMILY_DIRECTORY, Record, Sandbox, Store};

use super::StoredSandbox;

/// The limit on one sandbox's children, of which the stopped ones count too.
pub(crate) const MAX_CHILDREN: usize = 16;

impl StoredSandbox {
    /// Returns the name of the sandbox's parent, if it is a child.
    pub fn parent(&self) -> Option<&str> {
        self.record.ancestors().first().map(|parent| parent.name.as_str())
    }

    /// Returns an error that says which descendant has unapplied changes, if one has.
    pub fn child_with_work(&self) -> Option<Error> {
        child_with_work(&self.store, &self.sandbox, &self.record)
    }

    /// Refuses `command` if the sandbox is a child, with which only its parent can do that.
    pub fn refuse_child(&self, command: &str) -> Result<()> {
        let Some(parent) = self.parent() else { return Ok(()) };
        let name = &self.sandbox.name;
        Err(Error::new(format!("{name} is a child of {parent}, which alone can {command} it"))
            .fix(format!("while {parent} runs: gabion exec {parent} -- gabion {command} {name}")))
    }
}

/// Opens an ancestor, and not a later sandbox that has taken its name.
pub(crate) fn open_ancestor(store: &Store, ancestor: &Ancestor) -> Result<StoredSandbox> {
    match StoredSandbox::find(store, &ancestor.name) {
        Some(stored) if stored.record.id == ancestor.id => Ok(stored),
        _ => Err(Error::new(format!("its parent {} has gone", ancestor.name))),
    }
}

/// Returns the descendants of the sandbox with this id, oldest first.
pub(crate) fn descendants(store: &Store, id: &str) -> Vec<StoredSandbox> {
    let (all, _) = super::all(store);
    all.into_iter().filter(|stored| stored.record.descends_from(id)).collect()
}

pub(crate) fn has_had_children(sandbox: &Sandbox) -> bool {
    sandbox.path().join(FAMILY_DIRECTORY).exists()
}

/// Returns an error if a descendant has unapplied changes. That keeps a parent that has no changes of its own, because
/// a child's can be applied nowhere else.
pub(crate) fn child_with_work(store: &Store, sandbox: &Sandbox, record: &Record) -> Option<Error> {
    if !has_had_children(sandbox) {
        return None;
    }
    let family = descendants(store, &record.id);
    let child = family.iter().find(|child| child.unapplied().map_or(true, |counts| counts.has_work()))?;
    let child = &child.sandbox.name;
    let name = &sandbox.name;
    Some(Error::new(format!("{name}'s child {child} has changes that were not applied")).fix(format!(
        "see them with `gabion diff {child}`; apply them inside, after `gabion start {name}`; or throw them away with: gabion rm --force {name}"
    )))
}

/// Removes the descendants of a sandbox that is going, since they could apply their changes nowhere else.
pub(crate) fn remove_descendants(store: &Store, id: &str) {
    for stored in descendants(store, id).into_iter().rev() {
        let _ = super::remove(store, &stored.sandbox.name, true, |_| true);
    }
}

/// Links a child's log into the directory of each of its ancestors.
pub(crate) fn share_log(store: &Store, record: &Record, name: &str) -> Result<()> {
    let log = store.log_path(&record.id, name);
    for ancestor in record.ancestors() {
        let directory = open_ancestor(store, ancestor)?.sandbox.path().join(FAMILY_DIRECTORY);
        std::fs::create_dir_all(&directory).cannot_on("write in", &directory)?;
        let link = directory.join(log.file_name().unwrap_or_default());
        gabion_store::share_file(&log, &link).cannot_on("write in", &directory)?;
    }
    Ok(())
}

/// Returns the directories that are on the disk for the descendants of `record` alone.
pub(crate) fn footprint(store: &Store, record: &Record) -> Vec<PathBuf> {
    let family = descendants(store, &record.id);
    let layers: BTreeSet<_> = family
        .iter()
        .flat_map(|stored| stored.record.references())
        .filter(|layer| record.references().all(|own| own != *layer))
        .collect();
    let mut directories: Vec<PathBuf> =
        family.iter().map(|stored| stored.sandbox.path().to_owned()).collect();
    directories.extend(layers.into_iter().map(|layer| store.layer_path(layer)));
    directories
}
