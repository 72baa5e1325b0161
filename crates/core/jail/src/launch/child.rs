//! The child's half of a launch: PID 1 builds the walls around itself.
//!
//! The child starts in new user and PID namespaces, with every capability over them, and gives that power up
//! step by step. The order of the steps is the security argument, so each says why it comes where it does.
//! Nothing of the workload's runs until all of them have succeeded.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use gabion_base::channel::Channel;
use gabion_base::{Context, Result};
use rustix::process;
use rustix::thread::UnshareFlags;

use super::{
    Enforced, Step, Walls, die_with_supervisor, join_cgroups, out_of_order_error, receive_step, set_limits,
};
use crate::filesystem::{self, RootBuilder};
use crate::identity::Identity;
use crate::plan::Plan;
use crate::privileges::{self, Confinement, Kernel};
use crate::{landlock, network, sys};

/// Runs in the forked child. It builds the walls, and then calls `main` with them or with the failure.
pub(super) fn run(socket: UnixStream, main: fn(Channel, Result<Walls>) -> i32) -> ! {
    // The inherited descriptors are closed first, since each of them leads to the host whatever the mounts
    // are.
    sys::run_detached(Channel::new(socket, usize::MAX), |mut channel| {
        let walls = build_walls(&mut channel);
        main(channel, walls)
    })
}

fn build_walls(channel: &mut Channel) -> Result<Walls> {
    // 1. Leave the host. This needs nothing from the supervisor, so it overlaps with the planning.
    leave_host()?;
    // The network is set up next, because that takes CAP_NET_ADMIN and a `/proc/sys` that the stage does not
    // cover yet.
    let resolver = network::set_up().cannot("set up the sandbox's network")?;

    // 2. Limit what any later program can gain. This waits for the identity, which says what root inside may
    //    keep. It does not take away the capabilities that this process holds, which the mounts below need.
    let Step::Identify(identity) = receive_step(channel)? else { return Err(out_of_order_error()) };
    // runsc makes namespaces and mounts, which this limit and Landlock would forbid, and then confines
    // itself.
    let runs_gvisor = identity.kernel == Kernel::Gvisor;
    if !runs_gvisor {
        privileges::limit_bounding_set(identity.users().root_capabilities()).cannot("drop capabilities")?;
    }
    // Another kernel has a network of its own.
    if identity.kernel == Kernel::Host {
        network::add_addresses().cannot("set up the sandbox's network")?;
    }

    // 3. Become the workload's user. This comes after the host has written the maps, which make those ids
    //    valid, and before any file is made, so that the files belong to the workload.
    let Step::Begin(early_entries) = receive_step(channel)? else { return Err(out_of_order_error()) };
    identity.assume().cannot("take the workload's identity")?;
    // The change of identity would have cleared this, so it comes straight afterwards.
    die_with_supervisor()?;
    // This names the workload's group, so it too has to wait for the maps.
    if identity.kernel == Kernel::Host {
        identity.allow_ping();
    }

    // 4. Build the root and move into it. The entries that need no source are placed while the host still
    //    plans the rest. After `finish`, no path leads to the host's root.
    let mut root = RootBuilder::new().cannot("mount a tmpfs for the sandbox's root")?;
    root.place_all(&early_entries)?;
    let Step::Build(plan) = receive_step(channel)? else { return Err(out_of_order_error()) };
    rustix::system::sethostname(plan.hostname.as_bytes()).cannot("set the host name")?;
    let overlays = root.finish(&plan, || receive_source_mount(channel, identity))?;

    // 5. Come under the limits, and mount the cgroups. The host has been making them during the steps above.
    apply_limits(channel, identity, &plan)?;

    // 6. Turn Landlock on. This comes after the last mount, because Landlock forbids mounting, and because
    //    its rules name paths in the new root.
    let landlock_level = if runs_gvisor {
        0
    } else {
        landlock::restrict_to_entries(early_entries.iter().chain(&plan.entries), plan.root.is_some())?
    };

    // 7. Drop the capabilities. This is last, because the steps above need them.
    let confinement = Confinement {
        kernel: Kernel::Host,
        users: identity.users(),
        forbid_set_id: plan.forbid_set_id,
        visible_cores: plan.visible_cores,
    };
    if !runs_gvisor {
        confinement.become_guest().cannot("drop capabilities")?;
    }
    let enforced = Enforced { landlock: landlock_level };
    Ok(Walls { enforced, resolver, confinement, overlays, hosted_kernel: identity.kernel })
}

/// Sheds what the fork brought from the host, and makes the remaining namespaces but for the cgroup's.
fn leave_host() -> Result<()> {
    // The environment and the command line may hold secrets, and every process inside will be a fork of this
    // one.
    sys::wipe_environment().cannot("clear the environment")?;
    sys::set_title("gabion-guest").cannot("clear the environment")?;
    // A new session has no controlling terminal, so nothing inside can reach the user's through `/dev/tty`.
    process::setsid().cannot("leave the host's terminal")?;
    // These namespaces belong to the new user namespace, so this process has the capabilities to set them up.
    sys::unshare(UnshareFlags::NEWNS | UnshareFlags::NEWNET | UnshareFlags::NEWIPC | UnshareFlags::NEWUTS)
        .cannot("make the sandbox's namespaces")
        .map_err(|error| error.fix("check the limits in /proc/sys/user, and run `gabion doctor`"))?;
    // Propagation ends before the first mount, so that no mount event passes between the host and the
    // sandbox.
    filesystem::make_mounts_private().cannot("make the sandbox's mounts private")
}

/// Receives the mount of the next source. Returns `None` unless root started the sandbox, because any other
/// caller's child has the caller's ids and reaches the sources by path.
fn receive_source_mount(channel: &mut Channel, identity: Identity) -> Result<Option<OwnedFd>> {
    if identity.remapped.is_none() {
        return Ok(None);
    }
    let Step::Tree = receive_step(channel)? else { return Err(out_of_order_error()) };
    Ok(Some(channel.descriptor().cannot("receive a mount")?))
}

/// Waits for [`Step::Seal`], joins and mounts the cgroups, and lowers the resource limits.
fn apply_limits(channel: &mut Channel, identity: Identity, plan: &Plan) -> Result<()> {
    let Step::Seal { cgroups, cgroup_mounts, process_limit } = receive_step(channel)? else {
        return Err(out_of_order_error());
    };
    join_cgroups(channel, cgroups)?;
    // A cgroup namespace is rooted at the cgroups that its maker is in (see cgroup_namespaces(7)), so it is
    // made only after joining them.
    sys::unshare(UnshareFlags::NEWCGROUP).cannot("make a cgroup namespace")?;
    cgroup_mounts.mount().cannot("mount the sandbox's cgroups")?;
    // Another kernel applies the limit on file size inside, and keeps its own memory in large files.
    let max_file_size = if identity.kernel == Kernel::Host { plan.largest_file } else { u64::MAX };
    set_limits(max_file_size, process_limit)
}
