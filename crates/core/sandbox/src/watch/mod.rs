//! Watches the limits that the kernel does not enforce or does not announce.
//!
//! Those are the disk always, memory and processes where there is no cgroup, and the counters of the cgroups. A thread
//! checks them, and reports to the supervisor's inbox. A command that ends within moments never starts that thread.

mod disk;
mod meminfo;
mod processes;

use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use gabion_base::{Context, Result, tree};
use gabion_jail::cgroup::{self, Cgroup, Controller};
use gabion_policy::Settings;
use rustix::process::Pid;

use crate::limits::{Limits, Resource};
use crate::messages::{LimitShare, Usage};
pub(crate) use disk::DiskMeter;
use disk::Precision;
pub use disk::{charge, measure};
pub(crate) use meminfo::Meminfo;
use processes::Processes;

/// This is also how long after the sandbox's start the thread starts.
const MIN_CHECK_INTERVAL: Duration = Duration::from_millis(10);
const MAX_CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// How fast a sandbox is taken to be able to fill memory or disk, in bytes a microsecond.
const FILL_RATE: u64 = 4000;

/// How many of a sandbox's tasks may be the guest's and not a command's, such as the leaders of sessions.
pub(crate) const GUEST_TASKS: u64 = 2;

/// The limits and the means to measure them, which the thread and the event loop share.
struct Meters {
    limits: Limits,
    cgroup: Cgroup,
    /// Every busy sandbox meets the default CPU limit, so only one that was asked for is reported.
    reports_throttling: bool,
    /// A disk limit that was asked for is measured exactly at the end, however little seems to have been written.
    precision_at_end: Precision,
    /// Whether the host runs another kernel or an interpreter, which does not survive the loss of one of its processes.
    is_machine: bool,
    disk: DiskMeter,
    /// The sandbox's `/proc/meminfo`, which each check brings up to date.
    meminfo: Option<Meminfo>,
    processes: Processes,
}

fn lock(meters: &Mutex<Meters>) -> MutexGuard<'_, Meters> {
    meters.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The event loop's handle on the watching of limits.
pub(crate) struct LimitWatcher {
    meters: Arc<Mutex<Meters>>,
    /// A copy of what the meters have, which can be read while those are locked for a walk of the files.
    processes: Processes,
    /// Tells the thread, once it has started, whether anything may be running. Dropping this ends the thread.
    busy_sender: Option<mpsc::Sender<bool>>,
    is_busy: bool,
    /// What children have of the limits. The meters' and the cgroup's limits are lower by this much.
    lent: LimitShare,
    /// The cgroup's limits with nothing lent.
    full_cgroup_limits: cgroup::Limits,
}

impl LimitWatcher {
    /// `settings` say which of the `limits` the user has asked for.
    pub fn new(
        limits: Limits,
        settings: &Settings,
        cgroup: Cgroup,
        cgroup_limits: cgroup::Limits,
        disk: DiskMeter,
    ) -> Self {
        let meters = Meters {
            limits,
            cgroup,
            reports_throttling: settings.cpus.is_some(),
            precision_at_end: if settings.disk.is_some() { Precision::Exact } else { Precision::Estimate },
            is_machine: false,
            disk,
            meminfo: None,
            processes: Processes::Unknown,
        };
        Self {
            meters: Arc::new(Mutex::new(meters)),
            processes: Processes::Unknown,
            busy_sender: None,
            is_busy: true,
            lent: LimitShare::default(),
            full_cgroup_limits: cgroup_limits,
        }
    }

    /// Lowers or raises the sandbox's own limits, so that `lent` is all that its children have from now on.
    pub fn set_lent(&mut self, lent: LimitShare) -> io::Result<()> {
        let mut meters = lock(&self.meters);
        let full = self.full_cgroup_limits;
        let without = |share: LimitShare| cgroup::Limits {
            memory: full.memory.saturating_sub(share.memory),
            cpus: full.cpus.saturating_sub(share.cpus),
            tasks: full.tasks.saturating_sub(share.pids),
        };
        let before = without(self.lent);
        let after = without(lent);
        if let Err(error) = meters.cgroup.resize(before, after) {
            // Some of the limits may have been changed already.
            let _ = meters.cgroup.resize(after, before);
            return Err(error);
        }
        meters.limits.memory = (meters.limits.memory + self.lent.memory).saturating_sub(lent.memory);
        meters.limits.pids = (meters.limits.pids + self.lent.pids).saturating_sub(lent.pids);
        self.lent = lent;
        Ok(())
    }

    /// Makes the directories that `find` returns count against the disk limit too.
    pub fn charge_other_directories(&self, find: impl Fn() -> Vec<PathBuf> + Send + 'static) {
        lock(&self.meters).disk.find_other_directories = Some(Box::new(find));
    }

    pub fn set_meminfo(&self, meminfo: Option<Meminfo>) {
        lock(&self.meters).meminfo = meminfo;
    }

    /// Takes the sandbox's own `/proc`. It is not used if [`Self::watch_machine`] has named the processes.
    pub fn set_proc(&mut self, proc: Option<OwnedFd>) {
        if matches!(self.processes, Processes::Unknown)
            && let Some(proc) = proc
        {
            self.processes = Processes::InProc(Arc::new(proc));
        }
        lock(&self.meters).processes = self.processes.clone();
    }

    /// Holds a sandbox that has a kernel of its own to `outer_limits` as a whole.
    ///
    /// `members` are its processes, if the jail's `/proc` will not show them.
    pub fn watch_machine(&mut self, outer_limits: cgroup::Limits, members: &[Pid]) -> Result<()> {
        if !members.is_empty() {
            let mut directories = Vec::new();
            for pid in members {
                let path = format!("/proc/{}", pid.as_raw_nonzero());
                directories.push(tree::open_root(Path::new(&path)).cannot("watch the microVM")?);
            }
            self.processes = Processes::Listed(Arc::new(directories));
        }
        let mut meters = lock(&self.meters);
        meters.limits.memory = outer_limits.memory;
        meters.limits.pids = outer_limits.tasks;
        meters.is_machine = true;
        Ok(())
    }

    /// Returns how long after the sandbox's start the thread is due, or `None` once it runs.
    pub fn start_delay(&self) -> Option<Duration> {
        if self.busy_sender.is_none() { Some(MIN_CHECK_INTERVAL) } else { None }
    }

    /// Starts the thread if the sandbox has been up long enough, and returns true the one time that it does.
    ///
    /// The thread calls `report` with each limit that is hit, and with whether only ending the sandbox holds that limit.
    pub fn start_when_due(
        &mut self,
        elapsed: Duration,
        report: impl Fn(Resource, bool) + Send + 'static,
    ) -> Result<bool> {
        if self.start_delay().is_none_or(|delay| elapsed < delay) {
            return Ok(false);
        }
        let (busy_sender, busy_receiver) = mpsc::channel();
        let meters = self.meters.clone();
        let is_busy = self.is_busy;
        std::thread::Builder::new()
            .name("limits".into())
            .spawn(move || watch(&meters, &report, &busy_receiver, is_busy))
            .cannot("start watching the limits")?;
        self.busy_sender = Some(busy_sender);
        Ok(true)
    }

    /// Says whether anything may be running. A sandbox in which nothing runs needs no watching.
    pub fn set_busy(&mut self, is_busy: bool) {
        if self.is_busy == is_busy {
            return;
        }
        self.is_busy = is_busy;
        if let Some(sender) = &self.busy_sender {
            let _ = sender.send(is_busy);
        }
    }

    /// Prepares for a sandbox that has files already, and returns whether it is over its disk limit.
    ///
    /// That is measured only if it `may_be_over`. A sandbox that is over gets the room that it needs to delete some files.
    pub fn account_for_existing_files(&self, may_be_over: bool) -> bool {
        lock(&self.meters).disk.account_for_existing_files(may_be_over)
    }

    /// Whether nothing runs but the guest.
    pub fn has_no_processes(&self) -> bool {
        self.processes.is_empty()
    }

    pub fn usage(&self) -> Usage {
        self.processes.usage_with_cpu()
    }

    /// Returns whether the sandbox may take this much disk at a stroke, and if so counts it as taken.
    pub fn try_reserve_disk(&self, bytes: u64) -> bool {
        let meters = &mut *lock(&self.meters);
        meters.disk.try_reserve(bytes, &meters.processes)
    }

    /// Returns the limits that the kernel has had to hold. Ask while the guest lives, or the counters may be gone.
    ///
    /// Where nothing counts the refused processes, a command that left nearly `max_tasks` `orphans` is taken to have hit that.
    pub fn limits_held_by_kernel(&self, orphans: u64, max_tasks: u64) -> Vec<Resource> {
        let meters = lock(&self.meters);
        let mut hits: Vec<Resource> = meters.cgroup_hits().collect();
        let is_uncounted = meters.is_machine || !meters.cgroup.enforces(Controller::Pids);
        if is_uncounted && orphans > 0 && orphans.saturating_add(1) >= max_tasks {
            hits.push(Resource::Pids);
        }
        hits
    }

    /// Ends the thread, and returns whether the disk limit was reached at the very end.
    pub fn stop(&mut self) -> bool {
        self.busy_sender = None;
        let meters = &mut *lock(&self.meters);
        // An open `/proc` would hold the sandbox's mounts.
        self.processes = Processes::Unknown;
        meters.processes = Processes::Unknown;
        meters.disk.headroom(&meters.processes, meters.precision_at_end).is_none()
    }
}

/// The body of the thread. After the last process has gone it checks once more, and then sleeps until there is another.
fn watch(
    meters: &Mutex<Meters>,
    report: &dyn Fn(Resource, bool),
    busy_receiver: &mpsc::Receiver<bool>,
    mut is_busy: bool,
) {
    let mut next_check = Instant::now();
    let mut is_asleep = false;
    loop {
        let timeout =
            if is_asleep { Duration::MAX } else { next_check.saturating_duration_since(Instant::now()) };
        match busy_receiver.recv_timeout(timeout) {
            Ok(is_busy_now) => {
                is_busy = is_busy_now;
                is_asleep = false;
            }
            Err(RecvTimeoutError::Timeout) => {
                let mut meters = lock(meters);
                next_check = Instant::now() + meters.check(report);
                is_asleep = !is_busy && !meters.is_machine;
            }
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}

impl Meters {
    /// Returns the limits that the cgroups have counted a hit of, and that are worth reporting.
    fn cgroup_hits(&self) -> impl Iterator<Item = Resource> {
        let reported = Resource::CONTROLLED
            .into_iter()
            .filter(|(resource, _)| *resource != Resource::Cpus || self.reports_throttling);
        reported.filter(|(_, controller)| self.cgroup.hits(*controller) > 0).map(|(resource, _)| resource)
    }

    /// Reports each limit that has been hit, and returns how long the next check can wait.
    fn check(&mut self, report: &dyn Fn(Resource, bool)) -> Duration {
        for resource in self.cgroup_hits() {
            report(resource, self.is_machine && resource != Resource::Cpus);
        }

        let mut headrooms = vec![(Resource::Disk, self.disk.headroom(&self.processes, Precision::Estimate))];
        let polls_memory = !self.cgroup.enforces(Controller::Memory);
        let polls_tasks = !self.cgroup.enforces(Controller::Pids);
        let mut polled_memory = 0;
        if polls_memory || polls_tasks {
            let usage = self.processes.usage(self.limits.memory);
            polled_memory = usage.memory;
            if polls_memory {
                headrooms.push((Resource::Memory, self.limits.memory.checked_sub(usage.memory)));
            }
            if polls_tasks && usage.tasks >= self.limits.pids && usage.tasks > 1 {
                // RLIMIT_NPROC counts each of an image's users apart, so together they can pass the limit.
                report(Resource::Pids, usage.tasks > self.limits.pids + GUEST_TASKS);
            }
        }
        for &(resource, headroom) in &headrooms {
            if headroom.is_none() {
                report(resource, true);
            }
        }

        if let Some(meminfo) = &mut self.meminfo {
            let _ = meminfo.update(self.limits.memory, self.cgroup.memory_in_use().unwrap_or(polled_memory));
        }

        // The next check comes before the sandbox could have used up the smallest headroom.
        let smallest = headrooms.iter().filter_map(|(_, headroom)| *headroom).min().unwrap_or(0);
        Duration::from_micros(smallest / FILL_RATE).clamp(MIN_CHECK_INTERVAL, MAX_CHECK_INTERVAL)
    }
}
