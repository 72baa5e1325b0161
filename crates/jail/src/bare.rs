//! The walls of a process that runs no program, and so needs no namespace. Its interpreter is the sandbox's wall. These
//! are for the day that the interpreter has a bug.

use std::io;
use std::os::fd::AsFd;
use std::path::PathBuf;

use gabion_base::channel::Channel;
use gabion_base::{Context, Result};
use nix::sys::signal::{SigSet, Signal};
use rustix::process::{self, DumpableBehavior, Resource, Rlimit};
use rustix::thread::{self, CapabilitySet};

use crate::launch::{Step, join_cgroups, next_step, out_of_order};
use crate::{Enforced, Identity, Plan, landlock, privileges, seccomp, set_limits, sys};

/// The name under which this program is such a process.
pub const NAME: &str = "gabion-light";

/// A file or a tree that stays in reach.
pub struct Grant {
    pub path: PathBuf,
    pub is_writable: bool,
}

/// Gives `main` the channel to the supervisor, and no other descriptor.
pub fn run(main: impl FnOnce(&mut Channel)) -> ! {
    let Ok(host) = io::stdin().as_fd().try_clone_to_owned() else { sys::exit(125) };
    sys::detached(Channel::new(host.into(), usize::MAX), |mut host| {
        let _ = (process::setsid(), thread::set_name(c"gabion-light"));
        let maximum = process::getrlimit(Resource::Nofile).maximum;
        let _ = process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
        main(&mut host);
        0
    })
}

pub fn receive_plan(host: &mut Channel) -> Result<(Identity, Plan)> {
    match (next_step(host)?, next_step(host)?, next_step(host)?) {
        (Step::Identify(identity), Step::Begin(first), Step::Build(mut plan)) => {
            plan.entries.splice(..0, first);
            Ok((identity, plan))
        }
        _ => Err(out_of_order()),
    }
}

pub fn seal(host: &mut Channel, identity: Identity, largest_file: u64, grants: &[Grant]) -> Result<Enforced> {
    let Step::Seal { cgroups, .. } = next_step(host)? else { return Err(out_of_order()) };
    join_cgroups(host, cgroups)?;
    // A write past the limit then fails, where it would end every command.
    SigSet::from(Signal::SIGXFSZ).thread_block().cannot("block a signal")?;
    set_limits(largest_file, None)?;
    let enforced = Enforced { landlock: landlock::restrict_to(grants)? };
    step_down(identity).cannot("drop capabilities")?;
    // A change of identity clears this. Until here, a dead parent shows as the end of the channel.
    process::set_parent_process_death_signal(Some(process::Signal::KILL))
        .cannot("tie the sandbox to its supervisor")?;
    seccomp::restrict_bare(false).cannot("install the seccomp filter").map(|()| enforced)
}

/// Root writes as the workload of any other tier does. It has no idmapped mounts here, so it keeps the right to read.
fn step_down(identity: Identity) -> io::Result<()> {
    let held = thread::capabilities(None)?.permitted;
    let mut kept = CapabilitySet::empty();
    if let Some(ids) = identity.remapped {
        // A container's root has only the second.
        let readers = [CapabilitySet::DAC_READ_SEARCH, CapabilitySet::DAC_OVERRIDE];
        kept = readers.into_iter().find(|one| held.contains(*one)).unwrap_or(kept);
        thread::set_keep_capabilities(true)?;
        crate::identity::take_ids(ids)?;
    }
    privileges::hold(kept, kept)?;
    thread::set_no_new_privs(true)?;
    // The supervisor has to see its memory, and the deleted files that it holds.
    Ok(process::set_dumpable_behavior(DumpableBehavior::Dumpable)?)
}

/// For a helper that runs nothing of a sandbox's. It stays the caller's user, and may fork.
pub fn seal_helper(grants: &[Grant]) -> Result<()> {
    landlock::restrict_to(grants)?;
    let none = CapabilitySet::empty();
    privileges::hold(none, none)
        .and_then(|()| Ok(thread::set_no_new_privs(true)?))
        .cannot("drop capabilities")?;
    seccomp::restrict_bare(true).cannot("install the seccomp filter")
}
