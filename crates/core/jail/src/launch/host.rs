//! The host's half of a launch: it starts the child, sends it each [`Step`], and ends it.
//!
//! A failure to send a step is ignored throughout. It means that the child has gone, which the caller learns
//! when it next reads the channel.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use gabion_base::channel::Channel;
use gabion_base::{Context, Error, Result};
use rustix::fs::CWD;
use rustix::mount::MountAttrFlags;
use rustix::process::{self, Pid, PidfdFlags, Signal, WaitId, WaitIdOptions, WaitOptions};
use rustix::thread::{self, UnshareFlags};

use super::{Step, Walls, child};
use crate::cgroup::CgroupMounts;
use crate::identity::Identity;
use crate::obstacles::user_namespace_error;
use crate::plan::{Entry, HostSource, Plan};
use crate::privileges::Kernel;
use crate::{Ids, filesystem, sys};

/// The namespaces that the child is forked into. It makes the others itself.
const FORK_NAMESPACES: UnshareFlags = UnshareFlags::NEWUSER.union(UnshareFlags::NEWPID);
/// The name under which this program only forks PID 1.
const FORKER_NAME: &str = "gabion-guest-forker";
/// The longest message that the host takes from inside.
const MAX_FRAME_FROM_INSIDE: usize = 2 << 20;

/// The host's handle on a jail. Dropping it ends every process inside.
///
/// After spawning one, call [`Self::begin`], [`Self::build`] and [`Self::seal`], in that order.
pub struct Jail {
    /// The channel to PID 1.
    pub channel: Channel,
    pid: Pid,
    pidfd: OwnedFd,
    identity: Identity,
    /// The user namespaces that have been made for idmapped mounts, which sources with the same owner share.
    idmaps: Vec<Idmap>,
    /// The children that have not been reaped yet. The first is PID 1, and the others made `idmaps`.
    children: Vec<Pid>,
}

/// A user namespace through which the files of `owner` belong to the workload.
struct Idmap {
    owner: Ids,
    is_written_through: bool,
    namespace: OwnedFd,
}

impl Jail {
    /// Forks PID 1, which calls `main` once it has built the walls or has failed to.
    pub fn spawn(identity: Identity, main: fn(Channel, Result<Walls>) -> i32) -> Result<Self> {
        let (host_end, child_end) = UnixStream::pair().cannot("make a socket pair")?;
        match sys::fork(FORK_NAMESPACES).map_err(user_namespace_error)? {
            Some(pid) => Self::for_child(pid, host_end, identity),
            None => child::run(child_end, main),
        }
    }

    /// Starts PID 1 from a new run of this program, so that it has nothing of this process's memory. That run
    /// has to call [`Self::run_forker_if_requested`].
    pub fn spawn_by_exec(identity: Identity) -> Result<Self> {
        let (host_end, child_end) = UnixStream::pair().cannot("make a socket pair")?;
        let mut forker = Command::new("/proc/self/exe");
        forker.arg0(FORKER_NAME).env_clear().stdin(OwnedFd::from(child_end));
        let output = forker.output().cannot("start the guest")?;
        let pid_or_errno =
            String::from_utf8_lossy(&output.stdout).parse::<i32>().cannot("start the guest")?;
        if pid_or_errno <= 0 {
            return Err(user_namespace_error(io::Error::from_raw_os_error(-pid_or_errno)));
        }
        let pid = Pid::from_raw(pid_or_errno).ok_or_else(|| Error::new("the guest has no id"))?;
        Self::for_child(pid, host_end, identity)
    }

    /// Returns at once, unless [`Self::spawn_by_exec`] started this process. In that case it forks PID 1,
    /// prints the id of that process or a negated error number, and exits.
    pub fn run_forker_if_requested(main: fn(Channel, Result<Walls>) -> i32) {
        if std::env::args_os().next().is_none_or(|name| name != FORKER_NAME) {
            return;
        }
        let pid_or_errno = match fork_for_parent(main) {
            Ok(pid) => pid.as_raw_nonzero().get(),
            Err(error) => -error.raw_os_error().unwrap_or(libc::EINVAL),
        };
        let written = rustix::io::write(io::stdout(), pid_or_errno.to_string().as_bytes());
        sys::exit(if written.is_ok() { 0 } else { 1 })
    }

    /// Takes charge of a child that has just started, and gives it its identity.
    pub(crate) fn for_child(pid: Pid, socket: UnixStream, identity: Identity) -> Result<Self> {
        let pidfd =
            process::pidfd_open(pid, PidfdFlags::empty()).cannot("watch the sandbox's first process")?;
        // The handle exists before the next step that can fail, so that dropping it then ends the child.
        let mut jail = Self {
            channel: Channel::new(socket, MAX_FRAME_FROM_INSIDE),
            pid,
            pidfd,
            identity,
            idmaps: Vec::new(),
            children: vec![pid],
        };
        // The maps are written before the child hears of its identity, since it cannot take ids that are not
        // mapped. A bare process has no user namespace.
        if identity.kernel != Kernel::None {
            identity.write_maps(pid).map_err(user_namespace_error)?;
        }
        let _ = jail.channel.send(&Step::<&Plan>::Identify(identity));
        Ok(jail)
    }

    /// Returns the id that PID 1 has on the host.
    pub fn pid(&self) -> Pid {
        self.pid
    }

    /// Has the child start on the entries that need no source, while the rest is still being planned.
    pub fn begin(&mut self, entries: Vec<Entry>) {
        let _ = self.channel.send(&Step::<&Plan>::Begin(entries));
    }

    /// Has the child complete its filesystem. A failure inside is reported by `main`, over the channel.
    pub fn build(&mut self, plan: &Plan) -> Result<()> {
        let _ = self.channel.send(&Step::Build(plan));
        // Root's child has ids from an unused range, with which it cannot reach a private source by path.
        if self.identity.remapped.is_some() && self.identity.kernel != Kernel::None {
            for source in &plan.sources {
                self.send_source_mount(source)?;
            }
        }
        self.idmaps.clear();
        // Every child but the first, which is PID 1, only made a user namespace for an idmap.
        for child in self.children.split_off(1) {
            reap(child);
        }
        Ok(())
    }

    /// Sends the child a detached copy of a source's mounts, in which the workload owns the files if it
    /// should.
    fn send_source_mount(&mut self, source: &HostSource) -> Result<()> {
        let tree = filesystem::clone_mounts(CWD, &source.path, MountAttrFlags::MOUNT_ATTR_NOSUID)
            .cannot_on("mount", &source.path)?;
        // The idmap is set here, because the kernel allows that only while the mount is still detached.
        if let Some(owner) = source.owner {
            let idmapped = self.apply_idmap(tree.as_fd(), owner, source.is_written_through);
            if source.must_own {
                idmapped.cannot_on("make an idmapped mount of", &source.path).map_err(|error| {
                    error.fix("its filesystem has none, so run Gabion as the files' owner and not as root")
                })?;
            }
        }
        let _ = self.channel.send_with(&Step::<&Plan>::Tree, vec![tree]);
        Ok(())
    }

    /// Makes the files of `owner` in the detached mount `tree` belong to the workload.
    fn apply_idmap(&mut self, tree: BorrowedFd<'_>, owner: Ids, is_written_through: bool) -> io::Result<()> {
        let is_match = |idmap: &Idmap| idmap.owner == owner && idmap.is_written_through == is_written_through;
        if !self.idmaps.iter().any(is_match) {
            let namespace = self.identity.make_idmap(owner, is_written_through, &mut self.children)?;
            self.idmaps.push(Idmap { owner, is_written_through, namespace });
        }
        let namespace = self.idmaps.iter().find(|idmap| is_match(idmap)).map(|idmap| idmap.namespace.as_fd());
        let set_idmap = |recursive| {
            sys::set_mount_attributes(tree, Path::new(""), MountAttrFlags::empty(), recursive, namespace)
        };
        // A mount further down may be of a filesystem that has no idmapping. Then only the top one is mapped.
        set_idmap(true).or_else(|_| set_idmap(false))
    }

    /// Has the child join its cgroups and give up its privileges. `cgroups` are the `tasks` files to write
    /// to.
    pub fn seal(&mut self, cgroups: Vec<OwnedFd>, cgroup_mounts: CgroupMounts, process_limit: Option<u64>) {
        let step = Step::<&Plan>::Seal { cgroups: cgroups.len(), cgroup_mounts, process_limit };
        let _ = self.channel.send_with(&step, cgroups);
    }

    /// Kills PID 1, upon which the kernel kills everything else in its namespace (see pid_namespaces(7)).
    pub fn kill(&self) {
        let _ = process::pidfd_send_signal(&self.pidfd, Signal::KILL);
    }

    /// Stops a jail that is only one process. Returns true once that process has stopped or exited.
    pub fn suspend(&self) -> bool {
        if process::pidfd_send_signal(&self.pidfd, Signal::STOP).is_err() {
            return false;
        }
        let options = WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        rustix::io::retry_on_intr(|| process::waitid(WaitId::PidFd(self.pidfd.as_fd()), options)).is_ok()
    }

    /// Undoes [`Self::suspend`].
    pub fn resume(&self) {
        let _ = process::pidfd_send_signal(&self.pidfd, Signal::CONT);
    }

    /// Kills the jail, and returns once nothing runs inside.
    pub fn end(&mut self) {
        self.kill();
        for child in self.children.drain(..) {
            reap(child);
        }
    }
}

impl Drop for Jail {
    fn drop(&mut self) {
        self.end();
    }
}

/// Forks PID 1 as a child of this process's parent, which is the supervisor. Standard input is the channel.
fn fork_for_parent(main: fn(Channel, Result<Walls>) -> i32) -> io::Result<Pid> {
    let socket = io::stdin().as_fd().try_clone_to_owned()?;
    thread::set_name(c"gabion")?;
    match sys::fork_sibling(FORK_NAMESPACES)? {
        Some(pid) => Ok(pid),
        None => child::run(socket.into(), main),
    }
}

fn reap(child: Pid) {
    let _ = rustix::io::retry_on_intr(|| process::waitpid(Some(child), WaitOptions::empty()));
}
