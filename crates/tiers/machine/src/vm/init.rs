//! The first process of a microVM. It stays in the initramfs as the tunnel, and passes the kernel's file requests on. The
//! guest is its child, with the sandbox's files for a root, in namespaces and a cgroup of its own.

use std::fs::File;
use std::io;
use std::net::{SocketAddrV4, UdpSocket};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use gabion_base::channel::{Channel, PollSource};
use gabion_base::{Context, Error, Result};
use gabion_jail::{network, sys};
use rustix::event::PollFlags;
use rustix::fs::{self, Mode, OFlags};
use rustix::mount::MountFlags;
use rustix::process::{Resource, Rlimit};
use rustix::thread::UnshareFlags;

use super::confine::{
    SANDBOX_ROOT, WORKLOAD_CGROUP, confine_guest, mount_new, switch_controllers, write_setting,
};
use super::{MODPROBE, modules};
use crate::connections::Connections;
use crate::files::MAX_WRITE_SIZE;
use crate::tunnel::{Overruns, Platform, Tunnel};
use crate::wire::{FromTunnel, ToTunnel, WakeInfo, Wire};

const MAX_DESCRIPTORS: u64 = 1 << 20;
/// Linux allows no more tasks than this. See `pid_max` in proc(5).
const MAX_TASKS: u64 = 4 << 20;

/// The tunnel's platform in a microVM.
struct VmPlatform {
    fuse: OwnedFd,
    request_buffer: Vec<u8>,
    /// Whether the machine has been woken before, and so may have cached files.
    has_run: bool,
}

pub fn main() -> Result<()> {
    if std::process::id() != 1 {
        return Err(Error::new("this is not a microVM's first process"));
    }
    // As much as possible is done before `Booted`, since that is where the boot is saved.
    set_up_kernel()?;
    let resolver = network::set_up().cannot("set up the sandbox's network")?;
    network::add_addresses().cannot("set up the sandbox's network")?;
    network::allow_ping(0, i32::MAX as u32);
    // A container cannot reach the first resolver, so it gets one at the sandbox's own address.
    let container_resolver = network::bind_resolver_socket(SocketAddrV4::new(network::OWN_ADDRESS, 53))
        .cannot("listen for DNS")?;
    std::fs::create_dir_all(format!("{WORKLOAD_CGROUP}/commands")).cannot("make a cgroup")?;
    switch_controllers("/sys/fs/cgroup", '+');
    switch_controllers(WORKLOAD_CGROUP, '+');
    let limit = Rlimit { current: Some(MAX_DESCRIPTORS), maximum: Some(MAX_DESCRIPTORS) };
    let _ = rustix::process::setrlimit(Resource::Nofile, limit);
    let mut wire = Wire::duplex(wait_for_port()).cannot("open the wire")?;
    wire.queue(&FromTunnel::Booted).cannot("reach the relay")?;
    let (setup, mounts, wake_info) = loop {
        match wire.receive(Duration::MAX).cannot("hear the relay")? {
            Some(ToTunnel::Start(setup, mounts, wake_info)) => break (setup, mounts, wake_info),
            _ => std::thread::sleep(Duration::from_millis(1)),
        }
    };

    let fuse = mount_sandbox_files()?;
    write_setting(&format!("{WORKLOAD_CGROUP}/memory.max"), setup.memory)?;
    write_setting(&format!("{WORKLOAD_CGROUP}/pids.max"), setup.tasks.min(MAX_TASKS))?;
    let mut platform =
        VmPlatform { fuse, request_buffer: vec![0; MAX_WRITE_SIZE as usize + 8192], has_run: false };
    platform.wake(&wake_info).cannot("set the clock and the name")?;
    let (tunnel_end, guest_end) = UnixStream::pair().cannot("make a socket pair")?;
    if sys::fork(UnshareFlags::NEWPID | UnshareFlags::NEWNS).cannot("start the guest")?.is_none() {
        sys::run_detached(Channel::new(guest_end, usize::MAX), |mut tunnel| {
            let walls = confine_guest(setup, &mounts, &mut tunnel);
            gabion_guest::main(tunnel, walls)
        })
    }
    drop(guest_end);
    let mut guest = Channel::new(tunnel_end, usize::MAX);
    guest.send_with(&(), vec![resolver]).cannot("run the tunnel")?;
    Tunnel::run(platform, wire, guest, vec![UdpSocket::from(container_resolver)], None)
        .cannot("run the tunnel")
}

/// Mounts the kernel's own filesystems, changes its settings, and loads the modules for the wire and the files.
fn set_up_kernel() -> Result<()> {
    for (kind, path) in
        [("proc", "/proc"), ("sysfs", "/sys"), ("devtmpfs", "/dev"), ("cgroup2", "/sys/fs/cgroup")]
    {
        mount_new(kind, path, MountFlags::empty(), "")?;
    }
    write_setting("/proc/sys/kernel/modprobe", MODPROBE)?;
    // Without overcommit, one allocation past the machine's size would only fail, and nothing would report the limit.
    write_setting("/proc/sys/vm/overcommit_memory", 1)?;
    for module in modules::REQUIRED {
        modules::load(module)?;
    }
    Ok(())
}

/// Opens the wire's virtio port, which appears a moment after its driver has been loaded.
fn wait_for_port() -> OwnedFd {
    loop {
        let mut paths = std::fs::read_dir("/dev").into_iter().flatten().flatten().map(|entry| entry.path());
        let path = paths.find(|path| {
            path.to_str().is_some_and(|path| path.starts_with("/dev/vport") && path.ends_with("p1"))
        });
        if let Some(path) = path
            && let Ok(port) = fs::open(path, OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())
        {
            return port;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Mounts the sandbox's files, and returns the FUSE device on which the kernel asks for them.
fn mount_sandbox_files() -> Result<OwnedFd> {
    let fuse = fs::open("/dev/fuse", OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())
        .cannot("open /dev/fuse")?;
    let options = format!(
        "fd={},rootmode=40000,user_id=0,group_id=0,default_permissions,allow_other",
        fuse.as_raw_fd()
    );
    mount_new("fuse", SANDBOX_ROOT, MountFlags::NODEV | MountFlags::NOATIME, &options)?;
    Ok(fuse)
}

/// Returns one of the workload's counters from a controller's `events` file.
fn count_events(controller: &str, key: &str) -> u64 {
    let count_in = |child: &str| {
        let events = std::fs::read_to_string(format!("{WORKLOAD_CGROUP}{child}/{controller}.events")).ok()?;
        events.lines().find_map(|line| line.strip_prefix(key)?.parse().ok())
    };
    // Older kernels count a refused fork only in the cgroup that tried it.
    ["", "/commands"].into_iter().filter_map(count_in).max().unwrap_or(0)
}

impl Platform for VmPlatform {
    fn sources(&self) -> Vec<PollSource<'_>> {
        vec![Some((self.fuse.as_fd(), PollFlags::IN))]
    }

    fn handle_ready(&mut self, ready: &[PollFlags], wire: &mut Wire) -> io::Result<()> {
        const MAX_REQUESTS_PER_TURN: usize = 16;
        if ready.iter().all(|flags| flags.is_empty()) {
            return Ok(());
        }
        for _ in 0..MAX_REQUESTS_PER_TURN {
            match rustix::io::read(&self.fuse, &mut self.request_buffer) {
                Ok(length) => wire.queue(&FromTunnel::Files(self.request_buffer[..length].to_vec()))?,
                Err(rustix::io::Errno::NODEV) => {
                    return Err(io::Error::other("the sandbox's files were unmounted"));
                }
                Err(_) => break,
            }
        }
        Ok(())
    }

    fn intercept(
        &mut self,
        message: ToTunnel,
        _: &mut Wire,
        _: &mut Connections,
    ) -> io::Result<Option<ToTunnel>> {
        let ToTunnel::Files(reply) = message else { return Ok(Some(message)) };
        // The write can fail, since the process that asked may have been killed meanwhile.
        let _ = rustix::io::write(&self.fuse, &reply);
        Ok(None)
    }

    fn awaits_verdict(&self) -> bool {
        false
    }

    fn overruns(&self) -> Overruns {
        Overruns { memory: count_events("memory", "oom_kill "), processes: count_events("pids", "max ") }
    }

    /// Freezes the workload, so that a copy of the machine runs no command before it has its own random bytes.
    fn freeze(&mut self) -> io::Result<()> {
        std::fs::write(format!("{WORKLOAD_CGROUP}/cgroup.freeze"), "1")
    }

    fn wake(&mut self, wake_info: &WakeInfo) -> io::Result<()> {
        rustix::time::clock_settime(rustix::time::ClockId::Realtime, wake_info.now.timespec())?;
        sys::reseed(File::open("/dev/urandom")?.as_fd(), wake_info.seed)?;
        if wake_info.is_copy {
            rustix::system::sethostname(wake_info.name.as_bytes())?;
            // A copy's files are not quite the same: it has its own CA and `/etc/hosts`, and the host may have changed.
            let had_run = std::mem::replace(&mut self.has_run, true);
            if had_run {
                std::fs::write("/proc/sys/vm/drop_caches", "3")?;
            }
        }
        std::fs::write(format!("{WORKLOAD_CGROUP}/cgroup.freeze"), "0")
    }
}
