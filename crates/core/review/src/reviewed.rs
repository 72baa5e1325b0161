//! The handle on the sandbox under review, which nearly every function of this crate takes.

use std::os::fd::OwnedFd;

use gabion_store::{Record, Sandbox, Store};

/// The sandbox under review, with its record and the state directory that holds it.
#[derive(Clone, Copy)]
pub struct ReviewedSandbox<'a> {
    pub store: &'a Store,
    pub sandbox: &'a Sandbox,
    pub record: &'a Record,
}

impl ReviewedSandbox<'_> {
    /// Opens the copy that stands in for the project, in a sandbox from a snapshot that included the project.
    pub(crate) fn open_project_copy(self) -> Option<OwnedFd> {
        let Self { store, record, .. } = self;
        let (_, layer) =
            record.project.as_ref()?.directories.iter().find(|(target, _)| target.0 == record.workspace)?;
        store.open_layer(layer).ok()
    }
}
