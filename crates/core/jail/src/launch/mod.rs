//! Launches a jail. The work has two halves: [`host`] runs in the supervisor, and [`child`] runs in the
//! process that becomes PID 1. The host drives the child with one [`Step`] at a time.
//!
//! The child is forked before there is a plan. The kernel then makes its namespaces while the host plans, and
//! nothing that the planner reads is ever in the child's memory.

mod child;
mod host;

use std::io;
use std::os::fd::OwnedFd;

use gabion_base::channel::Channel;
use gabion_base::{Context, Error, Result};
use rustix::process::{self, Resource, Rlimit, Signal};
use serde::{Deserialize, Serialize};

use crate::cgroup::CgroupMounts;
use crate::filesystem::OverlayHandle;
use crate::identity::Identity;
use crate::plan::{Entry, Plan};
use crate::privileges::{Confinement, Kernel};

pub use host::Jail;

/// A message from the host to the child. The steps come in the order in which they are listed.
///
/// `P` is `&Plan` for the sender and `Plan` for the receiver.
#[derive(Serialize, Deserialize)]
pub(crate) enum Step<P> {
    /// The host has written the child's maps of ids for this identity.
    Identify(Identity),
    /// The entries that need no source, which the child can place before the plan is complete.
    Begin(Vec<Entry>),
    /// The rest of the filesystem.
    Build(P),
    /// Comes with a detached mount of the next source. It is sent once for each source, and only by root.
    Tree,
    /// Tells the child to give up its privileges. It comes with the `tasks` files of `cgroups` cgroups to
    /// join.
    Seal { cgroups: usize, cgroup_mounts: CgroupMounts, process_limit: Option<u64> },
}

/// What the kernel really enforces, where that varies. Every other wall is there, or the launch fails.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Enforced {
    /// The level of Landlock's ABI that is in force, or 0 for none.
    pub landlock: u8,
}

/// What PID 1 starts with once the walls stand. It still has to install the filters of [`crate::seccomp`].
pub struct Walls {
    pub enforced: Enforced,
    /// The socket on which the sandbox's DNS queries arrive.
    pub resolver: OwnedFd,
    pub confinement: Confinement,
    /// The handles on overlays that PID 1 has to pass to the host.
    pub overlays: Vec<(OwnedFd, OverlayHandle)>,
    /// The kernel that the workload runs on. Unless that is the host's, PID 1 has to start it in this jail.
    pub hosted_kernel: Kernel,
}

pub(crate) fn receive_step(channel: &mut Channel) -> Result<Step<Plan>> {
    channel.receive().cannot("receive the plan")?.ok_or_else(|| Error::new("the supervisor has gone"))
}

pub(crate) fn out_of_order_error() -> Error {
    Error::new("the launch steps came out of order")
}

/// Moves this thread into the cgroups whose `tasks` files came with [`Step::Seal`].
pub(crate) fn join_cgroups(channel: &mut Channel, count: usize) -> Result<()> {
    for _ in 0..count {
        join_next_cgroup(channel).cannot("join a cgroup")?;
    }
    Ok(())
}

fn join_next_cgroup(channel: &mut Channel) -> io::Result<()> {
    let tasks = channel.descriptor()?;
    // The id 0 means the writer. A thread that moves itself skips the lock that makes other moves wait for an
    // RCU grace period.
    rustix::io::write(tasks, b"0")?;
    Ok(())
}

/// Has the kernel kill this process when its parent dies.
///
/// A change of identity clears that setting (see `PR_SET_PDEATHSIG` in prctl(2)), so this comes after one.
/// Until then, a dead parent shows as the end of the channel.
pub(crate) fn die_with_supervisor() -> Result<()> {
    process::set_parent_process_death_signal(Some(Signal::KILL)).cannot("tie the sandbox to its supervisor")
}

/// Lowers the resource limits of this process and of all that it starts, and turns core dumps off.
pub fn set_limits(max_file_size: u64, max_processes: Option<u64>) -> Result<()> {
    lower_limit(Resource::Fsize, max_file_size).cannot("set resource limits")?;
    // A limit of one byte makes the kernel skip a core dump handler too, which would run on the host as root.
    lower_limit(Resource::Core, 1).cannot("set resource limits")?;
    if let Some(max_processes) = max_processes {
        lower_limit(Resource::Nproc, max_processes).cannot("set resource limits")?;
    }
    Ok(())
}

/// Sets both the soft and the hard limit to `limit`, or to the inherited hard limit if that is lower.
fn lower_limit(resource: Resource, limit: u64) -> io::Result<()> {
    let limit = process::getrlimit(resource).maximum.map_or(limit, |inherited| inherited.min(limit));
    Ok(process::setrlimit(resource, Rlimit { current: Some(limit), maximum: Some(limit) })?)
}
