//! Plans the files from which programs on the host's kernel learn the sandbox's limits.

use std::path::Path;

use gabion_jail::{Content, MountOrigin, cgroup};
use rustix::thread::{CpuSet, sched_getaffinity};

use super::Builder;
use super::areas::SANDBOX_SOURCE;

/// The file in a sandbox's directory that is mounted over `/proc/meminfo`. The supervisor writes it.
pub const MEMINFO_FILE: &str = "meminfo";
/// The C library counts the cores in this list, for `sysconf(_SC_NPROCESSORS_ONLN)`.
const ONLINE_CORES: &str = "/sys/devices/system/cpu/online";

impl Builder<'_> {
    pub(super) fn add_limit_files(&mut self, visible_cores: Option<usize>) {
        let from = MountOrigin::Source(SANDBOX_SOURCE, MEMINFO_FILE.into());
        self.add_entry("/proc/meminfo", Content::Bind { from, is_directory: false, writable: false });
        // This empty file makes the directory on which the cgroups are mounted, once they exist.
        self.add_entry(Path::new(cgroup::MOUNT_POINT).join(".keep"), Content::File(Vec::new()));

        self.layout.plan.visible_cores = visible_cores;
        if let Some(count) = visible_cores
            && let Ok(allowed) = sched_getaffinity(None)
        {
            let cores = (0..CpuSet::MAX_CPU).filter(|core| allowed.is_set(*core)).take(count);
            let list: Vec<String> = cores.map(|core| core.to_string()).collect();
            self.add_entry(ONLINE_CORES, Content::Replacement(format!("{}\n", list.join(",")).into_bytes()));
        }
    }
}
