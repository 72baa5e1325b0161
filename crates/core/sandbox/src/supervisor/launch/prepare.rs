//! The first phases of a launch, which set up the supervisor's own process, fork the others and claim a directory.

use std::time::Duration;

use gabion_base::{Context, Error, Result};
use gabion_jail::{Identity, Jail, sys};
use gabion_policy::WorkspaceMode;
use gabion_store::{Lease, Sandbox, Store};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::Launcher;
use crate::config::Config;
use crate::config::Parent;
use crate::doors::Doors;
use crate::sandboxes::{lock_within, supervisor_title};
use crate::supervisor::{Past, Run};

/// How long a restart waits for another process to let go of the sandbox.
const LOCK_TIMEOUT: Duration = Duration::from_secs(5);

/// Puts the supervisor out of reach of the terminal's signals, and of a kill of the caller's whole job.
pub(super) fn detach_from_caller(run: &Run) -> Result<()> {
    if run.is_lasting() {
        rustix::process::setsid().cannot("start a process group")?;
    } else {
        rustix::process::setpgid(None, None).cannot("start a process group")?;
    }
    // If the caller ignores SIGCHLD, children could not be waited for. See wait(2).
    sys::restore_default_action(nix::libc::SIGCHLD);
    Ok(())
}

/// Whether this process has, or will have, a secret in its memory.
fn has_secrets(config: &Config) -> bool {
    config.has_held_credentials
        || !config.secrets.is_empty()
        || !config.agents.is_empty()
        || config.launch.service.as_ref().is_some_and(|service| !service.headers.is_empty())
}

/// Starts the guest, which then waits to be told what to mount.
///
/// If this process has secrets in its memory already, the guest is a new run of the program and not a copy of this one.
pub(super) fn fork_guest(store: &Store, run: &Run, identity: Identity) -> Result<Jail> {
    let tier = run.config.tier();
    tier.spawn_guest(store, identity, has_secrets(&run.config))
        .map_err(|error| tier.explain_failure(error, store))
}

/// Keeps secrets out of a core file. A sandbox of the server may be given some later.
pub(super) fn forbid_core_files(config: &Config) {
    if has_secrets(config) || config.launch.service.is_some() {
        // With a limit of one byte, the kernel does not run a program that handles core files either.
        let _ = setrlimit(Resource::Core, Rlimit { current: Some(1), ..getrlimit(Resource::Core) });
    }
}

/// Keeps the layers that the sandbox is going to lie on from being collected. Returns `None` if it will lie on none.
pub(super) fn lease_layers(store: &Store, run: &Run) -> Result<Option<Lease>> {
    if let Past::Saved(saved) = &run.past {
        return store.lease_saved_layers(saved).map(Some);
    }
    if run.config.image.is_some() || run.config.mode() != WorkspaceMode::None {
        return store.lease_layers().map(Some);
    }
    Ok(None)
}

/// Locks the directory of a sandbox that has run before, or makes a new one. Returns it with the sandbox's id.
pub(super) fn claim_sandbox(store: &Store, run: &Run) -> Result<(Sandbox, String)> {
    let (Past::Own { record, .. }, Some(name)) = (&run.past, &run.name) else {
        return store.create_sandbox(run.name.as_deref());
    };
    let sandbox = store.sandbox(name)?;
    let is_locked = lock_within(&sandbox, LOCK_TIMEOUT);
    if !is_locked {
        return Err(Error::new(format!("{name} is in use")));
    }
    Ok((sandbox, record.id.clone()))
}

/// Deletes the directory of a new sandbox that has failed to start.
pub(super) fn delete_sandbox(store: &Store, name: &str) -> Result<()> {
    let sandbox = store.sandbox(name)?;
    store.discard_sandbox(&sandbox)?.delete()
}

/// Names the process after its sandbox, and allows it as many descriptors as it may have.
pub(super) fn set_up_supervisor_process(name: &str) -> Result<()> {
    sys::set_title(&supervisor_title(name)).cannot("set the process title")?;
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    Ok(())
}

impl Launcher<'_> {
    /// Forks the processes that answer at `gabion.internal`. A sandbox that runs no program needs none.
    pub(super) fn open_doors(&self, name: &str) -> Result<Doors> {
        if self.run.is_only_for_copies() {
            return Ok(Doors::default());
        }
        Doors::open(&Parent { store: self.store, config: &self.run.config, name, id: &self.id })
    }
}
