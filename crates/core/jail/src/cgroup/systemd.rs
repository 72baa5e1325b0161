//! Asks systemd for a transient scope, over the manager's private socket.

use std::io;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use rustix::process::Pid;

use super::Limits;
use super::dbus::{self, MessageKind, Method, Writer};

const REPLY_TIMEOUT: Duration = Duration::from_secs(25);
const START_TRANSIENT_UNIT: Method = Method {
    path: "/org/freedesktop/systemd1",
    interface: "org.freedesktop.systemd1.Manager",
    member: "StartTransientUnit",
    signature: "ssa(sv)a(sa(sv))",
};

/// Connects to this user's manager, if there is one that can be used.
pub(super) fn connect() -> Option<UnixStream> {
    let manager = connect_to_private_socket()?;
    // A manager outside this PID namespace, whose id shows as 0, would take our process ids for those of
    // other processes.
    let peer = nix::sys::socket::getsockopt(&manager, nix::sys::socket::sockopt::PeerCredentials).ok()?;
    if peer.pid() == 0 { None } else { Some(manager) }
}

fn connect_to_private_socket() -> Option<UnixStream> {
    let runtime_directories = match rustix::process::geteuid().as_raw() {
        0 => [Some(PathBuf::from("/run")), None],
        uid => [gabion_base::path_from_env("XDG_RUNTIME_DIR"), Some(format!("/run/user/{uid}").into())],
    };
    for directory in runtime_directories.into_iter().flatten() {
        if let Ok(manager) = UnixStream::connect(directory.join("systemd/private")) {
            return Some(manager);
        }
    }
    None
}

/// Starts a scope with `members` in it. Returns once they have been moved, which is later than the reply.
pub(super) fn start_scope(
    mut manager: UnixStream,
    scope: &str,
    limits: Limits,
    members: &[Pid],
) -> io::Result<()> {
    manager.set_read_timeout(Some(REPLY_TIMEOUT))?;
    dbus::authenticate(&mut manager)?;

    // The arguments are the unit's name, what to do about a conflicting job, its properties, and no auxiliary
    // units.
    let mut body = Writer::default();
    body.string(scope);
    body.string("fail");
    body.array(8, |properties| {
        properties.property("Description", "s").string("Gabion sandbox");
        properties.property("PIDs", "au").array(4, |pids| {
            for pid in members {
                pids.u32(pid.as_raw_nonzero().get() as u32);
            }
        });
        properties.property("CollectMode", "s").string("inactive-or-failed");
        // Without this, newer versions stop the whole scope when one process runs out of memory.
        properties.property("Delegate", "b").u32(1);
        properties.property("MemoryMax", "t").u64(limits.memory);
        properties.property("MemorySwapMax", "t").u64(0);
        properties.property("TasksMax", "t").u64(limits.tasks);
        properties.property("CPUQuotaPerSecUSec", "t").u64(limits.cpus * 1000);
    });
    body.array(8, |_| {});
    dbus::call(&mut manager, &START_TRANSIENT_UNIT, body)?;

    loop {
        let message = dbus::receive(&mut manager)?;
        match message.kind {
            MessageKind::Error => return Err(io::Error::other(message.first_string())),
            MessageKind::Signal if message.mentions("JobRemoved") && message.mentions(scope) => return Ok(()),
            _ => {}
        }
    }
}
