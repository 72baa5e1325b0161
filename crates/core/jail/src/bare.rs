//! The walls of a bare process, which is one that interprets its workload. It runs no program, and so needs
//! no namespace.
//!
//! The interpreter is the sandbox's wall. These are a second one, for the day that the interpreter has a bug.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;

use gabion_base::channel::Channel;
use gabion_base::{Context, Result};
use nix::sys::signal::{SigSet, Signal};
use rustix::process::{self, DumpableBehavior, Pid, Resource, Rlimit};
use rustix::thread::{self, CapabilitySet};

use crate::launch::{Step, die_with_supervisor, join_cgroups, out_of_order_error, receive_step};
use crate::{Enforced, Grant, Identity, Jail, Plan, landlock, privileges, seccomp, set_limits, sys};

/// The name under which this program runs as a bare process.
pub const NAME: &str = "gabion-light";

impl Jail {
    /// Starts a bare process, from a new run of this program with these arguments.
    pub fn spawn_bare(identity: Identity, arguments: [&OsStr; 2]) -> Result<Self> {
        let (host_end, child_end) = UnixStream::pair().cannot("make a socket pair")?;
        let mut guest = Command::new("/proc/self/exe");
        guest.arg0(NAME).args(arguments).env_clear().current_dir("/").stdin(OwnedFd::from(child_end));
        let child = guest.spawn().cannot("start the guest")?;
        Self::for_child(Pid::from_child(&child), host_end, identity)
    }
}

/// Runs `main` with the channel to the supervisor, which came as standard input, and with no other
/// descriptor.
pub fn run(main: impl FnOnce(&mut Channel)) -> ! {
    let Ok(host) = io::stdin().as_fd().try_clone_to_owned() else { sys::exit(125) };
    sys::run_detached(Channel::new(host.into(), usize::MAX), |mut host| {
        let _ = process::setsid();
        let _ = thread::set_name(c"gabion-light");
        let maximum = process::getrlimit(Resource::Nofile).maximum;
        let _ = process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
        main(&mut host);
        0
    })
}

/// Receives the first three steps of the launch, and returns the identity and a plan that has all the
/// entries.
pub fn receive_plan(host: &mut Channel) -> Result<(Identity, Plan)> {
    let identify = receive_step(host)?;
    let begin = receive_step(host)?;
    let build = receive_step(host)?;
    match (identify, begin, build) {
        (Step::Identify(identity), Step::Begin(early_entries), Step::Build(mut plan)) => {
            plan.entries.splice(..0, early_entries);
            Ok((identity, plan))
        }
        _ => Err(out_of_order_error()),
    }
}

/// Receives the last step of the launch, and confines this process to `grants`.
pub fn seal(
    host: &mut Channel,
    identity: Identity,
    max_file_size: u64,
    grants: &[Grant],
) -> Result<Enforced> {
    let Step::Seal { cgroups, .. } = receive_step(host)? else { return Err(out_of_order_error()) };
    join_cgroups(host, cgroups)?;
    // The signal is blocked before the limit is set. A write past the limit then fails, where the signal
    // would end every command.
    SigSet::from(Signal::SIGXFSZ).thread_block().cannot("block a signal")?;
    set_limits(max_file_size, None)?;
    // Landlock opens each granted path, so it comes while this process still has the caller's ids.
    let enforced = Enforced { landlock: landlock::restrict_to_grants(grants)? };
    drop_privileges(identity).cannot("drop capabilities")?;
    // The change of identity would have cleared this, so it comes straight afterwards.
    die_with_supervisor()?;
    // The filter is last, because it forbids the calls that the steps above make.
    seccomp::restrict_bare(false).cannot("install the seccomp filter")?;
    Ok(enforced)
}

/// Drops the capabilities. A process that root started takes the ids that the workload has in any other tier,
/// and writes with those. It has no idmapped mounts here, so it keeps the right to read.
fn drop_privileges(identity: Identity) -> io::Result<()> {
    let permitted = thread::capabilities(None)?.permitted;
    let mut kept = CapabilitySet::empty();
    if let Some(ids) = identity.remapped {
        if permitted.contains(CapabilitySet::DAC_READ_SEARCH) {
            kept = CapabilitySet::DAC_READ_SEARCH;
        } else if permitted.contains(CapabilitySet::DAC_OVERRIDE) {
            // A container's root has only this wider capability.
            kept = CapabilitySet::DAC_OVERRIDE;
        }
        // This comes before the change of ids, which would otherwise clear every capability.
        thread::set_keep_capabilities(true)?;
        privileges::set_ids_without_groups(ids)?;
    }
    privileges::set_capabilities(kept, kept)?;
    thread::set_no_new_privs(true)?;
    // The supervisor has to see this process's memory, and the deleted files that it holds.
    Ok(process::set_dumpable_behavior(DumpableBehavior::Dumpable)?)
}

/// Confines a helper that runs nothing of a sandbox's to `grants`. It stays the caller's user, and may fork.
pub fn seal_helper(grants: &[Grant]) -> Result<()> {
    landlock::restrict_to_grants(grants)?;
    privileges::set_capabilities(CapabilitySet::empty(), CapabilitySet::empty())
        .cannot("drop capabilities")?;
    thread::set_no_new_privs(true).cannot("drop capabilities")?;
    // The filter is last, because it forbids the calls that the steps above make.
    seccomp::restrict_bare(true).cannot("install the seccomp filter")
}
