//! The disk limit. An ordinary user has no quota, so the supervisor measures what the sandbox has written.
//!
//! Walking the files is exact but slow, and the filesystem's free space is quick but counts everyone's
//! writes. So the free space decides when a walk is worth its cost.

use std::collections::HashSet;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use gabion_base::{Context, Result, Time, tree};
use gabion_policy::units::MIB;
use rustix::fs::{FileType, Mode, OFlags, Stat};

use super::processes::Processes;

/// Even an empty file uses an inode and a name.
const LEAST_PER_FILE: u64 = 512;
/// Others may free space as fast as the sandbox takes it, so there is a walk now and then anyway. They
/// take up about this share of the time.
const IDLE_WALK_SHARE: u32 = 100;
const IDLE_WALK_PAUSE: Duration = Duration::from_secs(2);
/// With less than this free, all that the filesystem lost is put down to the sandbox, which may be
/// holding files where no walk finds them.
const RESERVE: u64 = 512 * MIB;

/// What a sandbox that starts over its limit may still write.
const ROOM_TO_TIDY: u64 = 16 * MIB;
const UNLIMITED: u64 = 1 << 56;

/// The disk that these directories take up. A file that several have counts once.
pub fn measure(directories: &[PathBuf]) -> u64 {
    charge(directories) % UNLIMITED
}

/// The same for a limit, which a tree that is too deep to measure is over.
pub fn charge(directories: &[PathBuf]) -> u64 {
    let mut tally = Tally { limit: UNLIMITED, ..Tally::default() };
    for directory in directories.iter().filter_map(|path| tree::open_root(path).ok()) {
        tally.directory(directory.as_fd(), Time(i64::MIN), 0, true);
    }
    tally.bytes
}

struct Area {
    root: OwnedFd,
    device: u64,
    /// In the host's own directories, only what changed since this time counts.
    since: Time,
}

pub(super) struct DiskMeter {
    limit: u64,
    areas: Vec<Area>,
    free_at_start: Vec<u64>,
    free_at_walk: Vec<u64>,
    used_at_walk: u64,
    /// Allocations that were allowed since the walk, and that may not have happened yet.
    promised: u64,
    next_walk: Instant,
    pub others: Option<Box<dyn Fn() -> Vec<PathBuf> + Send>>,
}

impl DiskMeter {
    pub fn new<'a>(
        limit: u64,
        own: &Path,
        live: impl Iterator<Item = &'a Path>,
        since: Time,
    ) -> Result<Self> {
        let open = |path: &Path, since| {
            let root = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
            root.and_then(|root| Ok(Area { device: rustix::fs::fstat(&root)?.st_dev, root, since }))
                .cannot_on("measure", path)
        };
        let areas = std::iter::once(open(own, Time(i64::MIN)))
            .chain(live.map(|path| open(path, since)))
            .collect::<Result<Vec<_>>>()?;
        let free = free_space(&areas);
        let next_walk = Instant::now() + IDLE_WALK_PAUSE;
        Ok(Self {
            limit,
            areas,
            free_at_start: free.clone(),
            free_at_walk: free,
            used_at_walk: 0,
            promised: 0,
            next_walk,
            others: None,
        })
    }

    pub fn take_over(&mut self, may_be_over: bool) -> bool {
        self.next_walk = Instant::now();
        let limit = std::mem::replace(&mut self.limit, UNLIMITED);
        let used = if may_be_over { self.walk(&Processes::Unknown) } else { 0 };
        self.limit = if used >= limit { used + ROOM_TO_TIDY } else { limit };
        used >= limit
    }

    /// How much more may be written at least. `None` once the limit is reached.
    pub fn headroom(&mut self, processes: &Processes, exactly: bool) -> Option<u64> {
        let free = free_space(&self.areas);
        let mut used = self.used_at_walk + self.promised + taken(&self.free_at_walk, &free);
        if exactly || used >= self.limit || Instant::now() >= self.next_walk {
            let began = Instant::now();
            used = self.walk(processes);
            (self.used_at_walk, self.promised) = (used, 0);
            self.free_at_walk.clone_from(&free);
            self.next_walk = Instant::now() + (began.elapsed() * IDLE_WALK_SHARE).max(IDLE_WALK_PAUSE);
        }
        if free.iter().any(|free| *free < RESERVE) {
            used = used.max(taken(&self.free_at_start, &free));
        }
        self.limit.checked_sub(used).filter(|headroom| *headroom > 0)
    }

    pub fn admits(&mut self, bytes: u64, processes: &Processes) -> bool {
        let fits = [false, true]
            .into_iter()
            .any(|exactly| self.headroom(processes, exactly).is_some_and(|room| bytes < room));
        self.promised += if fits { bytes } else { 0 };
        fits
    }

    fn walk(&self, processes: &Processes) -> u64 {
        let mut tally = Tally { limit: self.limit, ..Tally::default() };
        for (index, area) in self.areas.iter().enumerate() {
            match tree::open_dir(&area.root, "") {
                // The files at the top of the sandbox's directory are Gabion's own.
                Ok(directory) => tally.directory(directory.as_fd(), area.since, 0, index > 0),
                Err(_) => rustix::fs::fstat(&area.root).iter().for_each(|file| tally.file(file, area.since)),
            }
        }
        for other in self.others.iter().flat_map(|find| find()).flat_map(|path| tree::open_root(&path)) {
            tally.directory(other.as_fd(), Time(i64::MIN), 0, true);
        }
        processes.unlinked_files().iter().for_each(|file| tally.file(file, Time(i64::MIN)));
        tally.bytes
    }
}

/// For each filesystem once.
fn free_space(areas: &[Area]) -> Vec<u64> {
    let is_first =
        |(index, area): &(usize, &Area)| areas[..*index].iter().all(|other| other.device != area.device);
    let free = |(_, area): (usize, &Area)| {
        rustix::fs::fstatvfs(&area.root).map_or(0, |disk| disk.f_bavail.saturating_mul(disk.f_frsize))
    };
    areas.iter().enumerate().filter(is_first).map(free).collect()
}

fn taken(before: &[u64], now: &[u64]) -> u64 {
    before.iter().zip(now).map(|(before, now)| before.saturating_sub(*now)).sum()
}

#[derive(Default)]
struct Tally {
    limit: u64,
    bytes: u64,
    /// Files that may be met again, through another link or descriptor.
    counted: HashSet<(u64, u64)>,
}

impl Tally {
    fn file(&mut self, stat: &Stat, since: Time) {
        let is_new = tree::kind(stat) == FileType::Directory
            || stat.st_nlink == 1
            || self.counted.insert((stat.st_dev, stat.st_ino));
        if is_new && Time::changed(stat) >= since {
            self.bytes += (stat.st_blocks as u64 * 512).max(LEAST_PER_FILE);
        }
    }

    fn directory(&mut self, directory: BorrowedFd<'_>, since: Time, depth: usize, with_files: bool) {
        if depth > tree::MAX_DEPTH {
            // What cannot be measured counts as too much.
            self.bytes += self.limit;
        }
        for (name, file_type) in tree::entries(directory).unwrap_or_default() {
            if self.bytes >= self.limit {
                return;
            }
            if with_files {
                tree::stat_entry(directory, &name).iter().for_each(|stat| self.file(stat, since));
            }
            if let Some(Ok(inner)) = (file_type == FileType::Directory
                && (with_files || name != gabion_store::MEMORY))
                .then(|| tree::open_dir(directory, &name))
            {
                self.directory(inner.as_fd(), since, depth + 1, true);
            }
        }
    }
}
