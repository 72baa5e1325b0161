//! Shows a sandbox its own cgroups, read-only, as a container has them. Java, Node, Go and .NET find their limits there.

use std::ffi::CString;
use std::io;
use std::path::Path;

use rustix::mount::{self, MountFlags};
use serde::{Deserialize, Serialize};

use super::{Backend, Cgroup, Controller};

/// Where the cgroups are mounted. The plan has to make this directory.
pub const MOUNT_POINT: &str = "/sys/fs/cgroup";
/// Under v1, Java reads no limit unless it finds a mount for each of these controllers.
const V1_CONTROLLERS: [&str; 4] = ["cpu", "cpuacct", "cpuset", "memory"];
const FLAGS: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV).union(MountFlags::NOEXEC);
const READ_ONLY: MountFlags = FLAGS.union(MountFlags::RDONLY);

/// The cgroup filesystems to mount in a sandbox.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub enum CgroupMounts {
    #[default]
    None,
    V1(Vec<Hierarchy>),
    V2,
}

/// One hierarchy of cgroup v1.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Hierarchy {
    /// Its controllers, with commas between them.
    controllers: String,
    /// Whether the sandbox has a cgroup to itself there. Otherwise it shares the caller's, which it must not see.
    is_own: bool,
}

impl CgroupMounts {
    /// Returns the mounts that show the limits which `cgroup` enforces.
    pub fn showing(cgroup: &Cgroup) -> Self {
        if !cgroup.enforces(Controller::Memory) && !cgroup.enforces(Controller::Cpu) {
            return Self::None;
        }
        if cgroup.backend != Backend::V1 {
            return Self::V2;
        }
        let membership = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        let mut hierarchies = Vec::new();
        // Each line is `ID:CONTROLLERS:PATH`.
        for controllers in membership.lines().filter_map(|line| line.split(':').nth(1)) {
            let has = |wanted: &str| controllers.split(',').any(|name| name == wanted);
            if V1_CONTROLLERS.into_iter().any(has) {
                let is_own =
                    Controller::ALL.into_iter().any(|known| has(known.name()) && cgroup.enforces(known));
                hierarchies.push(Hierarchy { controllers: controllers.to_owned(), is_own });
            }
        }
        Self::V1(hierarchies)
    }

    /// Makes the mounts. The caller is in a new cgroup namespace, so each shows only the caller's cgroup.
    ///
    /// The limits hold whether or not they show, so it is no error if the host refuses to mount cgroups.
    pub(crate) fn mount(&self) -> io::Result<()> {
        match self {
            Self::None => {}
            Self::V2 => {
                let _ = mount::mount("cgroup2", MOUNT_POINT, "cgroup2", READ_ONLY, None);
            }
            Self::V1(hierarchies) => {
                mount::mount("tmpfs", MOUNT_POINT, "tmpfs", FLAGS, c"mode=755")?;
                for hierarchy in hierarchies {
                    hierarchy.mount()?;
                }
                mount::mount_remount(MOUNT_POINT, READ_ONLY, "")?;
            }
        }
        Ok(())
    }
}

impl Hierarchy {
    fn mount(&self) -> io::Result<()> {
        let top = Path::new(MOUNT_POINT);
        let directory = top.join(&self.controllers);
        std::fs::create_dir(&directory)?;
        for name in self.controllers.split(',').filter(|name| *name != self.controllers) {
            std::os::unix::fs::symlink(&self.controllers, top.join(name))?;
        }
        let options = CString::new(self.controllers.as_str())?;
        let is_mounted = mount::mount("cgroup", &directory, "cgroup", READ_ONLY, options.as_c_str()).is_ok();
        // Java needs only the line in the table of mounts, so an empty directory covers what is not the sandbox's.
        if is_mounted && !self.is_own {
            mount::mount("tmpfs", &directory, "tmpfs", READ_ONLY, c"mode=555")?;
        }
        Ok(())
    }
}
