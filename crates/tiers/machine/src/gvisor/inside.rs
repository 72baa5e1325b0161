//! The first process on gVisor. It forks the tunnel, and then becomes the guest, in a user namespace that has no power
//! over the tunnel.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use gabion_base::channel::Channel;
use gabion_base::{Context, Error, Result, tree};
use gabion_guest::GVISOR_TERMINAL_FD;
use gabion_jail::{Enforced, Ids, Kernel, Users, Walls, network, sys};
use rustix::fs::Uid;
use rustix::thread::{self, CapabilitySets, UnshareFlags};

use super::redirect::Redirect;
use crate::tunnel::{Platform, Tunnel};
use crate::wire::{Setup, ToTunnel, Wire};

/// This id is beyond the range that the workload has.
const TUNNEL_UID: u32 = 70_000;

pub fn main() -> Result<()> {
    tree::disable_openat2();
    let mut wire = open_wire().cannot("open the wire")?;
    let Some(ToTunnel::Start(setup, _, wake_info)) = wire.receive(Duration::MAX).cannot("hear the relay")?
    else {
        return Err(Error::new("the guest was not told to start"));
    };
    let (guest_end, tunnel_end) = UnixStream::pair().cannot("make a socket pair")?;
    // The parent stays PID 1 and becomes the guest. The child is the tunnel.
    if sys::fork(UnshareFlags::empty()).cannot("start the tunnel")?.is_some() {
        sys::run_detached(Channel::new(guest_end, usize::MAX), |mut tunnel| {
            let walls = confine_guest(setup, &mut tunnel);
            gabion_guest::main(tunnel, walls)
        })
    }
    drop(guest_end);
    let mut guest = Channel::new(tunnel_end, usize::MAX);
    let mut redirect = Redirect::default();
    redirect.wake(&wake_info).cannot("redirect the sandbox's connections")?;
    // The guest says when it has made its user namespace, and then waits for the maps.
    guest.receive::<()>().cannot("map the workload's ids")?;
    map_guest_ids(setup).cannot("map the workload's ids")?;
    become_tunnel_user().cannot("map the workload's ids")?;
    guest.send(&()).cannot("run the tunnel")?;
    Tunnel::run(redirect, wire, guest, Vec::new(), Some(std::process::id())).cannot("run the tunnel")
}

/// The wire is this process's standard input and output.
fn open_wire() -> io::Result<Wire> {
    let reader = io::stdin().as_fd().try_clone_to_owned()?;
    let writer = io::stdout().as_fd().try_clone_to_owned()?;
    Wire::new(reader, writer)
}

/// Sets the workload's limits, enters a user namespace, and drops the guest's capabilities.
fn confine_guest(setup: Setup, tunnel: &mut Channel) -> Result<Walls> {
    let resolver = network::bind_resolver_socket(network::RESOLVER).cannot("listen for DNS")?;
    replace_tty().cannot("replace /dev/tty")?;
    // Where there is only one id, the tunnel counts towards the limit on tasks too.
    let tunnel_tasks = u64::from(setup.confinement.users != Users::Many);
    gabion_jail::set_limits(setup.largest_file, Some(setup.tasks + tunnel_tasks))?;
    sys::unshare(UnshareFlags::NEWUSER).cannot("make a user namespace")?;
    tunnel.send(&()).cannot("make a user namespace")?;
    if tunnel.receive::<()>().cannot("make a user namespace")?.is_none() {
        return Err(Error::new("the tunnel has gone"));
    }
    let ids = if setup.confinement.users == Users::Many { Ids::ROOT } else { setup.owner };
    setup.confinement.become_guest_as(ids).cannot("drop capabilities")?;
    Ok(Walls {
        enforced: Enforced { landlock: 0 },
        resolver,
        confinement: setup.confinement,
        overlays: Vec::new(),
        hosted_kernel: Kernel::Host,
    })
}

/// Makes `/dev/tty` a link to the terminal's descriptor, since gVisor cannot open the device.
fn replace_tty() -> io::Result<()> {
    std::fs::remove_file("/dev/tty")?;
    std::os::unix::fs::symlink(format!("/proc/self/fd/{GVISOR_TERMINAL_FD}"), "/dev/tty")?;
    Ok(rustix::fs::chmod("/dev", rustix::fs::Mode::from_raw_mode(0o555))?)
}

/// Writes the maps of the guest's user namespace. Where there is only one id, runsc sees the project as root's, so the
/// project's owner is mapped to root.
fn map_guest_ids(Setup { confinement, owner, .. }: Setup) -> io::Result<()> {
    for (kind, id) in [("uid", owner.uid), ("gid", owner.gid)] {
        let map =
            if confinement.users == Users::Many { "0 0 65536\n".to_owned() } else { format!("{id} 0 1\n") };
        std::fs::write(format!("/proc/1/{kind}_map"), map)?;
    }
    Ok(())
}

/// Moves the tunnel and its streams to a user of their own, and keeps its capabilities. The workload can then neither
/// signal the tunnel nor open its streams, whose links in `/proc` gVisor shows to all.
fn become_tunnel_user() -> io::Result<()> {
    let uid = Uid::from_raw(TUNNEL_UID);
    let capabilities = thread::capabilities(None)?;
    for stream in [io::stdin().as_fd(), io::stdout().as_fd(), io::stderr().as_fd()] {
        rustix::fs::fchown(stream, Some(uid), None)?;
        rustix::fs::fchmod(stream, rustix::fs::Mode::empty())?;
    }
    thread::set_keep_capabilities(true)?;
    thread::set_thread_res_uid(uid, uid, uid)?;
    Ok(thread::set_capabilities(None, CapabilitySets { effective: capabilities.permitted, ..capabilities })?)
}
