//! Counts the workload's processes and memory for the supervisor, which cannot see into the other kernel.

use std::collections::BTreeSet;
use std::io::Read;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::{Duration, Instant};

use gabion_base::tree;
use gabion_guest::protocol::Census;

const MIN_INTERVAL: Duration = Duration::from_millis(500);
/// Without this bound, one slow count on a busy host would leave the limits unwatched for a long time.
const MAX_INTERVAL: Duration = Duration::from_secs(4);
/// The wait after a count is this many times as long as the count took.
const INTERVAL_FACTOR: u32 = 50;

/// How many times the workload has run into each of its limits.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Overruns {
    pub memory: u64,
    pub processes: u64,
}

pub struct CensusTaker {
    /// The tunnel's own name in `/proc`, where the workload can see it. It is not counted.
    excluded_pid: Option<String>,
    /// The guest's `/proc` and `/dev/shm`.
    directories: Option<[OwnedFd; 2]>,
    live_jobs: BTreeSet<u32>,
    next_count: Instant,
    overruns: Overruns,
    was_shared_memory_full: bool,
    last_census: Option<Census>,
}

impl CensusTaker {
    pub fn new(excluded_pid: Option<u32>) -> Self {
        Self {
            excluded_pid: excluded_pid.map(|pid| pid.to_string()),
            directories: None,
            live_jobs: BTreeSet::new(),
            next_count: Instant::now() + MIN_INTERVAL,
            overruns: Overruns::default(),
            was_shared_memory_full: false,
            last_census: None,
        }
    }

    pub fn set_directories(&mut self, processes: OwnedFd, shared_memory: OwnedFd) {
        self.directories = Some([processes, shared_memory]);
    }

    pub fn add_job(&mut self, job: u32) {
        self.live_jobs.insert(job);
    }

    pub fn remove_job(&mut self, job: u32) {
        self.live_jobs.remove(&job);
    }

    /// Returns when the next periodic count is due. There is none while no job is alive.
    pub fn deadline(&self) -> Option<Instant> {
        if self.live_jobs.is_empty() { None } else { Some(self.next_count) }
    }

    /// Makes the next count return its census even if nothing has changed.
    pub fn forget_last(&mut self) {
        self.last_census = None;
    }

    /// Takes a census. Returns `None` if the guest is not ready, or if nothing has changed since the last one.
    pub fn count(&mut self, overruns: Overruns) -> Option<Census> {
        let began = Instant::now();
        let [processes, shared_memory] = self.directories.as_ref()?;
        let list = |directory| tree::open_dir(directory, "").and_then(tree::entries).unwrap_or_default();
        let earlier = std::mem::replace(&mut self.overruns, overruns);
        // `/dev/shm` is as large as `--memory`, so it can refuse a write before the kernel runs out.
        let is_full =
            rustix::fs::fstatvfs(shared_memory).is_ok_and(|usage| usage.f_blocks > 0 && usage.f_bavail == 0);
        let was_full = std::mem::replace(&mut self.was_shared_memory_full, is_full);
        let mut census = Census {
            has_shared_memory: !list(shared_memory).is_empty(),
            ran_out_of_memory: overruns.memory > earlier.memory || (is_full && !was_full),
            ran_out_of_processes: overruns.processes > earlier.processes,
            ..Census::default()
        };
        for (name, _) in list(processes) {
            if let Some(name) = name.to_str()
                && self.is_workload(name)
            {
                add_process(&mut census, processes, name);
            }
        }
        self.next_count =
            Instant::now() + (began.elapsed() * INTERVAL_FACTOR).clamp(MIN_INTERVAL, MAX_INTERVAL);
        let previous = self.last_census.replace(census);
        if previous != Some(census) || overruns != earlier { Some(census) } else { None }
    }

    /// Returns whether an entry of `/proc` is one of the workload's processes.
    fn is_workload(&self, name: &str) -> bool {
        name.parse::<u32>().is_ok_and(|pid| pid > 1) && Some(name) != self.excluded_pid.as_deref()
    }
}

/// Adds a process to the census, unless its status cannot be read.
fn add_process(census: &mut Census, processes: &OwnedFd, pid: &str) {
    let mut status = Vec::with_capacity(2048);
    if let Ok(mut file) = tree::open_file(processes, Path::new(pid).join("status")) {
        let _ = file.read_to_end(&mut status);
    }
    let status = String::from_utf8_lossy(&status);
    let field = |name: &str| {
        status
            .lines()
            .find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse::<u64>().ok())
    };
    census.processes += u64::from(!status.is_empty());
    census.tasks += field("Threads:").unwrap_or(0);
    census.memory += 1024 * field("VmRSS:").unwrap_or(0);
}
