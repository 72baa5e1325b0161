//! Limits that need watching: the disk always, memory and processes where there is no cgroup, and the
//! counters of the cgroups. A command that ends within moments never starts the thread.

mod disk;
mod processes;

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use gabion_base::{Context, Result, Time};
use gabion_jail::cgroup::{self, Cgroup, Controller};
use gabion_policy::Settings;

use crate::limits::{Limits, Resource};
use crate::news::{Share, Usage};
use crate::supervisor::{Message, Postman};
use disk::DiskMeter;
pub use disk::{charge, measure};
use processes::Processes;

const SOONEST: Duration = Duration::from_millis(10);
const LATEST: Duration = Duration::from_millis(500);
/// How fast a sandbox is taken to be able to fill memory or disk, in bytes a microsecond.
const FILL_RATE: u64 = 4000;

/// Leaders of sessions and the like, which are not the command's.
pub(crate) const TASKS_OF_GUEST: u64 = 2;

struct Gauges {
    limits: Limits,
    cgroup: Cgroup,
    /// Every busy sandbox meets the default CPU limit, so only one that was asked for is reported.
    reports_throttling: bool,
    /// A limit that was asked for is measured at the end, however little seems to have been written.
    measures_at_end: bool,
    /// Another kernel does not survive the loss of one of its processes.
    is_machine: bool,
    disk: DiskMeter,
    processes: Processes,
}

pub(crate) struct Watch {
    gauges: Arc<Mutex<Gauges>>,
    /// The same as the gauges have, to be read while those are busy with a walk.
    processes: Processes,
    /// Tells the thread whether anything may be running. Dropping this ends it.
    thread: Option<mpsc::Sender<bool>>,
    is_busy: bool,
    /// What children have of the limits, by which the gauges' and the cgroup's are lower.
    lent: Share,
    /// The cgroup's with nothing lent.
    whole: cgroup::Limits,
}

fn lock(gauges: &Mutex<Gauges>) -> MutexGuard<'_, Gauges> {
    gauges.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Watch {
    /// `live` are the host's paths that the sandbox writes to directly, from `since` on.
    pub fn new<'a>(
        limits: Limits,
        asked: &Settings,
        (cgroup, whole): (Cgroup, cgroup::Limits),
        own: &Path,
        live: impl Iterator<Item = &'a Path>,
        since: Time,
    ) -> Result<Self> {
        let disk = DiskMeter::new(limits.disk, own, live, since)?;
        let (reports_throttling, measures_at_end) = (asked.cpus.is_some(), asked.disk.is_some());
        let gauges = Gauges {
            limits,
            cgroup,
            reports_throttling,
            measures_at_end,
            is_machine: false,
            disk,
            processes: Processes::Unknown,
        };
        Ok(Self {
            gauges: Arc::new(Mutex::new(gauges)),
            processes: Processes::Unknown,
            thread: None,
            is_busy: true,
            lent: Share::default(),
            whole,
        })
    }

    /// `lent` is all that its children have from now on.
    pub fn lend(&mut self, lent: Share) -> std::io::Result<()> {
        let (gauges, whole) = (&mut *lock(&self.gauges), self.whole);
        let without = |share: Share| cgroup::Limits {
            memory: whole.memory.saturating_sub(share.memory),
            cpus: whole.cpus.saturating_sub(share.cpus),
            tasks: whole.tasks.saturating_sub(share.pids),
        };
        let (before, after) = (without(self.lent), without(lent));
        gauges.cgroup.resize(before, after).inspect_err(|_| _ = gauges.cgroup.resize(after, before))?;
        gauges.limits.memory = (gauges.limits.memory + self.lent.memory).saturating_sub(lent.memory);
        gauges.limits.pids = (gauges.limits.pids + self.lent.pids).saturating_sub(lent.pids);
        self.lent = lent;
        Ok(())
    }

    /// The directories that `find` returns count against the disk too.
    pub fn charge_too(&self, find: impl Fn() -> Vec<PathBuf> + Send + 'static) {
        lock(&self.gauges).disk.others = Some(Box::new(find));
    }

    /// Takes the sandbox's own `/proc`.
    pub fn show_processes(&mut self, proc: Option<OwnedFd>) {
        if let (Processes::Unknown, Some(proc)) = (&self.processes, proc) {
            self.processes = Processes::Of(Arc::new(proc));
        }
        lock(&self.gauges).processes = self.processes.clone();
    }

    /// For a sandbox with a kernel of its own, which is held to `outer` as a whole. `members` are its processes, if
    /// the jail's `/proc` will not show them.
    pub fn watch_machine(&mut self, outer: cgroup::Limits, members: &[rustix::process::Pid]) -> Result<()> {
        let open = |pid: &rustix::process::Pid| {
            gabion_base::tree::open_root(Path::new(&format!("/proc/{}", pid.as_raw_nonzero())))
        };
        if !members.is_empty() {
            self.processes = Processes::These(Arc::new(
                members
                    .iter()
                    .map(open)
                    .collect::<std::result::Result<_, _>>()
                    .cannot("watch the microVM")?,
            ));
        }
        let gauges = &mut *lock(&self.gauges);
        (gauges.limits.memory, gauges.limits.pids, gauges.is_machine) = (outer.memory, outer.tasks, true);
        Ok(())
    }

    /// How long after the start the thread is due, until it runs.
    pub fn first_check(&self) -> Option<Duration> {
        self.thread.is_none().then_some(SOONEST)
    }

    /// True the one time that it does.
    pub fn start_when_due(&mut self, elapsed: Duration, inbox: &Postman) -> Result<bool> {
        if self.first_check().is_none_or(|due| elapsed < due) {
            return Ok(false);
        }
        let (gauges, inbox, (keep, stopped)) = (self.gauges.clone(), inbox.clone(), mpsc::channel());
        let mut is_busy = self.is_busy;
        let watch = move || {
            // There is one more check after the last process has gone.
            let (mut due, mut is_asleep) = (Instant::now(), false);
            loop {
                let pause =
                    if is_asleep { Duration::MAX } else { due.saturating_duration_since(Instant::now()) };
                match stopped.recv_timeout(pause) {
                    Ok(news) => (is_busy, is_asleep) = (news, false),
                    Err(RecvTimeoutError::Disconnected) => return,
                    Err(RecvTimeoutError::Timeout) => {
                        let gauges = &mut *lock(&gauges);
                        due = Instant::now()
                            + gauges.check(|resource, fatal| inbox.post(Message::Limit { resource, fatal }));
                        is_asleep = !is_busy && !gauges.is_machine;
                    }
                }
            }
        };
        std::thread::Builder::new().name("limits".into()).spawn(watch).cannot("start watching the limits")?;
        self.thread = Some(keep);
        Ok(true)
    }

    /// A sandbox in which nothing runs needs no watching.
    pub fn set_busy(&mut self, is_busy: bool) {
        if std::mem::replace(&mut self.is_busy, is_busy) != is_busy {
            self.thread.as_ref().map(|thread| thread.send(is_busy));
        }
    }

    /// For a sandbox that has files already. One that `may_be_over` its limit gets the room to delete some.
    /// Returns whether it is.
    pub fn take_over(&self, may_be_over: bool) -> bool {
        lock(&self.gauges).disk.take_over(may_be_over)
    }

    /// Whether nothing runs but the guest.
    pub fn is_empty(&self) -> bool {
        self.processes.is_empty()
    }

    pub fn usage(&self) -> Usage {
        self.processes.report()
    }

    /// Whether the sandbox may take this much disk at a stroke.
    pub fn admits(&self, bytes: u64) -> bool {
        let gauges = &mut *lock(&self.gauges);
        gauges.disk.admits(bytes, &gauges.processes)
    }

    /// The limits that the kernel held. Must be asked while the guest lives, or the counters may be gone.
    pub fn counted_hits(&self, orphans: u64, most: u64) -> Vec<Resource> {
        let gauges = lock(&self.gauges);
        let is_uncounted = gauges.is_machine || !gauges.cgroup.enforces(Controller::Pids);
        let out_of_processes = is_uncounted && orphans > 0 && orphans + 1 >= most;
        gauges.counted_hits().chain(out_of_processes.then_some(Resource::Pids)).collect()
    }

    /// Says whether the disk limit was reached at the very end.
    pub fn stop(&mut self) -> Option<Resource> {
        self.thread = None;
        let gauges = &mut *lock(&self.gauges);
        // It holds the sandbox's mounts.
        (self.processes, gauges.processes) = (Processes::Unknown, Processes::Unknown);
        gauges.disk.headroom(&gauges.processes, gauges.measures_at_end).is_none().then_some(Resource::Disk)
    }
}

impl Gauges {
    fn counted_hits(&self) -> impl Iterator<Item = Resource> {
        let reported = Resource::CONTROLLED
            .into_iter()
            .filter(|(resource, _)| *resource != Resource::Cpus || self.reports_throttling);
        reported.filter(|(_, controller)| self.cgroup.hits(*controller) > 0).map(|(resource, _)| resource)
    }

    /// Returns how long the next check can wait.
    fn check(&mut self, report: impl Fn(Resource, bool)) -> Duration {
        self.counted_hits()
            .for_each(|resource| report(resource, self.is_machine && resource != Resource::Cpus));
        let mut headrooms = vec![(Resource::Disk, self.disk.headroom(&self.processes, false))];
        if !self.cgroup.enforces(Controller::Memory) || !self.cgroup.enforces(Controller::Pids) {
            let usage = self.processes.usage(self.limits.memory);
            if !self.cgroup.enforces(Controller::Memory) {
                headrooms.push((Resource::Memory, self.limits.memory.checked_sub(usage.memory)));
            }
            if !self.cgroup.enforces(Controller::Pids) && usage.tasks >= self.limits.pids && usage.tasks > 1 {
                // The kernel counts each of an image's users apart.
                report(Resource::Pids, usage.tasks > self.limits.pids + TASKS_OF_GUEST);
            }
        }
        headrooms
            .iter()
            .filter(|(_, headroom)| headroom.is_none())
            .for_each(|(resource, _)| report(*resource, true));
        let least = headrooms.iter().filter_map(|(_, headroom)| *headroom).min().unwrap_or(0);
        Duration::from_micros(least / FILL_RATE).clamp(SOONEST, LATEST)
    }
}
