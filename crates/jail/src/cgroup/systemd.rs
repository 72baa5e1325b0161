//! Asks systemd for a transient scope, over the manager's private socket.

use std::io;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use rustix::process::Pid;

use super::Limits;
use super::dbus::{self, Kind, Writer};

const PATIENCE: Duration = Duration::from_secs(25);

pub(super) fn connect() -> Option<UnixStream> {
    let runtime_directories = match rustix::process::geteuid().as_raw() {
        0 => [Some(PathBuf::from("/run")), None],
        uid => [gabion_base::path_from_env("XDG_RUNTIME_DIR"), Some(format!("/run/user/{uid}").into())],
    };
    let mut sockets =
        runtime_directories.into_iter().flatten().map(|directory| directory.join("systemd/private"));
    let manager = sockets.find_map(|socket| UnixStream::connect(socket).ok())?;
    // A manager outside this PID namespace would take our process ids for those of other processes.
    let peer = nix::sys::socket::getsockopt(&manager, nix::sys::socket::sockopt::PeerCredentials).ok()?;
    (peer.pid() != 0).then_some(manager)
}

/// Returns once the processes have been moved, which is later than the reply.
pub(super) fn start_scope(
    mut manager: UnixStream,
    scope: &str,
    limits: Limits,
    members: &[Pid],
) -> io::Result<()> {
    manager.set_read_timeout(Some(PATIENCE))?;
    dbus::authenticate(&mut manager)?;

    let mut body = Writer::default();
    body.string(scope);
    body.string("fail");
    body.array(8, |properties| {
        properties.property("Description", "s").string("Gabion sandbox");
        properties
            .property("PIDs", "au")
            .array(4, |pids| members.iter().for_each(|pid| pids.u32(pid.as_raw_nonzero().get() as u32)));
        properties.property("CollectMode", "s").string("inactive-or-failed");
        // Without this, newer versions stop the whole scope when one process runs out of memory.
        properties.property("Delegate", "b").u32(1);
        properties.property("MemoryMax", "t").u64(limits.memory);
        properties.property("MemorySwapMax", "t").u64(0);
        properties.property("TasksMax", "t").u64(limits.tasks);
        properties.property("CPUQuotaPerSecUSec", "t").u64(limits.cpus * 1000);
    });
    body.array(8, |_| {});
    let method = ["/org/freedesktop/systemd1", "org.freedesktop.systemd1.Manager", "StartTransientUnit"];
    dbus::call(&mut manager, method, "ssa(sv)a(sa(sv))", body)?;

    loop {
        let message = dbus::receive(&mut manager)?;
        match message.kind {
            Kind::Error => return Err(io::Error::other(message.first_string())),
            Kind::Signal if message.mentions("JobRemoved") && message.mentions(scope) => return Ok(()),
            _ => {}
        }
    }
}
