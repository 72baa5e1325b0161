//! Measures how near the pod is to running out of memory or disk.

use std::path::Path;

const MAX_MEMORY_USED: f64 = 0.9;
const MIN_FREE_DISK: u64 = 1 << 30;

/// Reads the number that follows `name` at the start of a line of a file.
fn read_number(path: &str, name: &str) -> Option<f64> {
    let text = std::fs::read_to_string(path).ok()?;
    text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
}

/// Returns the share of memory that is in use, from 0 to 1: of the container's limit or of the machine, whichever
/// is higher. Cached files do not count.
pub fn memory_used() -> f64 {
    let of_cgroup = |[used, limit, stat]: [&str; 3], cached: &str| {
        let read = |file: &str, name: &str| read_number(&format!("/sys/fs/cgroup/{file}"), name);
        Some((read(used, "")? - read(stat, cached)?) / read(limit, "")?)
    };
    let machine = || {
        Some(
            1.0 - read_number("/proc/meminfo", "MemAvailable:")? / read_number("/proc/meminfo", "MemTotal:")?,
        )
    };
    let cgroup_v1 = ["memory/memory.usage_in_bytes", "memory/memory.limit_in_bytes", "memory/memory.stat"];
    let container = of_cgroup(["memory.current", "memory.max", "memory.stat"], "inactive_file ")
        .or_else(|| of_cgroup(cgroup_v1, "total_inactive_file "));
    container.into_iter().chain(machine()).fold(0.0, f64::max).min(1.0)
}

pub fn is_strained(memory_used: f64, state: &Path) -> bool {
    let is_short = |disk: rustix::fs::StatVfs| disk.f_bavail.saturating_mul(disk.f_frsize) < MIN_FREE_DISK;
    memory_used > MAX_MEMORY_USED || rustix::fs::statvfs(state).is_ok_and(is_short)
}
