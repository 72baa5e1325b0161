//! What a supervisor needs of a tier.

use std::path::Path;

use gabion_base::{Error, Result};
use gabion_guest::protocol::Job;
use gabion_jail::cgroup::Limits;
use gabion_jail::{Identity, Jail, Kernel, obstacles};
use gabion_policy::{Capabilities, Isolation};
use gabion_store::Store;
use gabion_view::{Additions, Request, View};

use crate::machine::{Machine, MachineRequest};

/// A way to isolate a sandbox. A launch calls the methods in the order in which they stand here.
///
/// The guest is stopped through the [`Jail`] that [`Self::spawn_guest`] returns, and its kernel through the [`Machine`].
pub trait Tier: Sync {
    fn isolation(&self) -> Isolation;

    fn capabilities(&self) -> Capabilities {
        self.isolation().capabilities()
    }

    /// Returns the kernel that the workload runs on.
    fn kernel(&self) -> Kernel;

    /// Starts the guest, which then waits to be told what to mount. If this process `has_secrets` in its memory, the guest
    /// must not be a copy of it.
    fn spawn_guest(&self, store: &Store, identity: Identity, has_secrets: bool) -> Result<Jail>;

    /// Finds the kernel of the sandbox's own, if the tier has one. A tier that is not installed is an error, and never a
    /// reason to use a weaker one.
    fn find_machine(&self, _request: MachineRequest<'_>) -> Result<Option<Box<dyn Machine>>> {
        Ok(None)
    }

    /// Returns the limits that the host puts on the guest, given the workload's. A [`Machine`] states its own.
    fn outer_limits(&self, workload: Limits) -> Limits {
        workload
    }

    /// Adds the files that the tier's guest needs. `program` is the command's first word, if that is a path.
    fn add_to_view(&self, _store: &Store, _program: Option<&Path>, _additions: &mut Additions) -> Result<()> {
        Ok(())
    }

    /// Tells the guest what it cannot learn from its files, just before the workload begins.
    fn brief_guest(&self, _jail: &mut Jail, _facts: GuestFacts<'_>) {}

    /// Adds to a failure to build the sandbox what about this host may have caused it.
    fn explain_failure(&self, error: Error, store: &Store) -> Error {
        if self.capabilities().namespaces { obstacles::explain(error, Some(store.path())) } else { error }
    }
}

/// What a tier may want to tell its guest.
pub struct GuestFacts<'a> {
    pub request: &'a Request<'a>,
    pub view: &'a View,
    /// The job whose environment and directory each command starts from.
    pub default_job: &'a Job,
    /// The workload's limit on memory, in bytes.
    pub memory: u64,
    /// The workload's limit on processes.
    pub processes: u64,
}
