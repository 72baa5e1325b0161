//! Lists the sandbox's processes, and tells which job each belongs to.
//!
//! A job's mark is its limit on file locks, which the kernel ignores and every child inherits. The mark of
//! job N is the guest's own hard limit, or 2^40 if it has none, less N.

use std::collections::HashSet;
use std::path::Path;

use gabion_base::tree;
use gabion_jail::Kernel;
use rustix::process::{self, Pid, Resource, Rlimit, Signal};

/// Returns the ids of the processes or threads that a directory of `/proc` lists.
pub fn ids_in(directory: impl AsRef<Path>) -> Vec<Pid> {
    let entries = tree::open_root(directory.as_ref()).and_then(tree::entries).unwrap_or_default();
    entries.into_iter().filter_map(|(name, _)| Pid::from_raw(name.to_str()?.parse().ok()?)).collect()
}

/// Returns every process but the guest and the calling process.
pub fn others() -> impl Iterator<Item = Pid> {
    ids_in("/proc").into_iter().filter(|pid| !pid.is_init() && *pid != process::getpid())
}

/// Returns the members of a process group.
pub(crate) fn in_group(group: Option<Pid>) -> Vec<Pid> {
    others().filter(|pid| process::getpgid(Some(*pid)).ok() == group).collect()
}

/// Returns the value on one line of a thread's `/proc/ID/status`.
pub(crate) fn status_field(thread: Pid, name: &str) -> Option<String> {
    let status = std::fs::read(format!("/proc/{}/status", thread.as_raw_pid())).ok()?;
    let status = String::from_utf8_lossy(&status);
    let value = status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?;
    Some(value.trim().to_owned())
}

/// The resource limit that serves as the mark.
struct MarkLimit {
    resource: Resource,
    /// The start of its line in `/proc/PID/limits`.
    label: &'static str,
}

fn mark_limit(kernel: Kernel) -> MarkLimit {
    if kernel == Kernel::Gvisor {
        // gVisor lets nobody set the limit on locks, and ignores this one as Linux does.
        MarkLimit { resource: Resource::Rss, label: "Max resident set" }
    } else {
        MarkLimit { resource: Resource::Locks, label: "Max file locks" }
    }
}

/// Returns the number from which the marks count down.
fn base_mark(kernel: Kernel) -> u64 {
    process::getrlimit(mark_limit(kernel).resource).maximum.unwrap_or(1 << 40)
}

/// Marks this process, and all that it starts, as belonging to `job`.
pub(crate) fn mark_self(job: u32, kernel: Kernel) -> rustix::io::Result<()> {
    let mark = Some(base_mark(kernel).saturating_sub(job.into()));
    process::setrlimit(mark_limit(kernel).resource, Rlimit { current: mark, maximum: mark })
}

/// Returns the job whose mark a process has. A process that has changed its mark seems to belong to a job
/// that does not exist.
pub(crate) fn job_of(pid: Pid, kernel: Kernel) -> Option<u32> {
    let limits = std::fs::read_to_string(format!("/proc/{}/limits", pid.as_raw_nonzero())).ok()?;
    let values = limits.lines().find_map(|line| line.strip_prefix(mark_limit(kernel).label))?;
    let hard_limit = values.split_whitespace().nth(1)?;
    let job = base_mark(kernel).checked_sub(hard_limit.parse().ok()?)?;
    Some(job.try_into().unwrap_or(u32::MAX))
}

/// Returns the jobs whose mark some process has.
pub(crate) fn jobs_alive(kernel: Kernel) -> HashSet<u32> {
    others().filter_map(|pid| job_of(pid, kernel)).collect()
}

/// Kills every process that has the mark of `job`. That takes several passes, since they may fork meanwhile.
pub(crate) fn kill_marked(job: u32, kernel: Kernel) {
    const MAX_PASSES: usize = 100;
    let mut killed = HashSet::new();
    for _ in 0..MAX_PASSES {
        let found: Vec<Pid> =
            others().filter(|pid| !killed.contains(pid) && job_of(*pid, kernel) == Some(job)).collect();
        if found.is_empty() {
            return;
        }
        for pid in &found {
            let _ = process::kill_process(*pid, Signal::KILL);
        }
        killed.extend(found);
    }
}

/// Returns whether the set that is called `field` in the thread's status has `signal`.
pub(crate) fn has_signal(thread: Pid, field: &str, signal: i32) -> bool {
    let set = status_field(thread, field).and_then(|set| u64::from_str_radix(&set, 16).ok());
    (1..=64).contains(&signal) && set.is_some_and(|set| set & (1 << (signal - 1)) != 0)
}
