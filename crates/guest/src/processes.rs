//! The sandbox's processes, and which job each belongs to.
//!
//! A job's mark is its limit on file locks, which the kernel ignores and every child inherits.

use std::path::Path;

use gabion_base::tree;
use rustix::process::{self, Pid, Resource, Rlimit, Signal};

/// The numbers in a directory of `/proc`.
pub fn numbers_in(directory: impl AsRef<Path>) -> Vec<Pid> {
    let entries = tree::open_root(directory.as_ref()).and_then(tree::entries).unwrap_or_default();
    entries.into_iter().filter_map(|(name, _)| Pid::from_raw(name.to_str()?.parse().ok()?)).collect()
}

/// All but the guest and the caller.
pub fn others() -> impl Iterator<Item = Pid> {
    numbers_in("/proc").into_iter().filter(|pid| !pid.is_init() && *pid != process::getpid())
}

fn mark_of(job: u32) -> u64 {
    process::getrlimit(Resource::Locks).maximum.unwrap_or(1 << 40).saturating_sub(job.into())
}

pub fn mark_self(job: u32) -> rustix::io::Result<()> {
    let mark = Some(mark_of(job));
    process::setrlimit(Resource::Locks, Rlimit { current: mark, maximum: mark })
}

pub fn kill_marked(job: u32) {
    const MOST_PASSES: usize = 100;
    let mark = mark_of(job).to_string();
    let is_marked = |pid: &Pid| {
        let limits =
            std::fs::read_to_string(format!("/proc/{}/limits", pid.as_raw_nonzero())).unwrap_or_default();
        let line = limits.lines().find_map(|line| line.strip_prefix("Max file locks"));
        line.and_then(|line| line.split_whitespace().nth(1)) == Some(&mark)
    };
    let mut killed = std::collections::HashSet::new();
    for _ in 0..MOST_PASSES {
        let found: Vec<Pid> = others().filter(|pid| !killed.contains(pid)).filter(is_marked).collect();
        found.iter().for_each(|pid| _ = process::kill_process(*pid, Signal::KILL));
        if found.is_empty() {
            return;
        }
        killed.extend(found);
    }
}
