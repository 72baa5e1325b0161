//! The `process` tier, in which the guest is a fork of the supervisor, in a jail on the host's kernel.

use gabion_base::Result;
use gabion_base::channel::Channel;
use gabion_jail::{Identity, Jail, Kernel, Walls, obstacles};
use gabion_policy::Isolation;
use gabion_store::Store;

use crate::tier::Tier;

pub struct ProcessTier;

impl Tier for ProcessTier {
    fn isolation(&self) -> Isolation {
        Isolation::Process
    }

    fn kernel(&self) -> Kernel {
        Kernel::Host
    }

    fn spawn_guest(&self, store: &Store, identity: Identity, has_secrets: bool) -> Result<Jail> {
        spawn_in_namespaces(store, identity, has_secrets, gabion_guest::main)
    }
}

/// Starts a jail whose PID 1 runs `init`, and returns its exit status.
///
/// If this process `has_secrets` in its memory, PID 1 comes from a new run of the program instead. It then runs the function
/// that `main` gives to [`Jail::run_forker_if_requested`].
pub fn spawn_in_namespaces(
    store: &Store,
    identity: Identity,
    has_secrets: bool,
    init: fn(Channel, Result<Walls>) -> i32,
) -> Result<Jail> {
    obstacles::check_attributes(store.path())?;
    if has_secrets { Jail::spawn_by_exec(identity) } else { Jail::spawn(identity, init) }
}
