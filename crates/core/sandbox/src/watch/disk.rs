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
const MIN_BYTES_PER_FILE: u64 = 512;
/// The unit of `st_blocks`, as in inode(7).
const STAT_BLOCK_SIZE: u64 = 512;
/// Others may free space as fast as the sandbox takes it, so there is a walk now and then anyway. Such walks take about
/// one part in this many of the time.
const IDLE_WALK_SHARE: u32 = 100;
const MIN_IDLE_WALK_INTERVAL: Duration = Duration::from_secs(2);
/// With less than this free, all that the filesystem lost is put down to the sandbox, which may be
/// holding files where no walk finds them.
const LOW_FREE_SPACE: u64 = 512 * MIB;
/// What a sandbox that starts over its limit may still write.
const ROOM_TO_TIDY: u64 = 16 * MIB;
/// A limit that no real files reach.
const UNLIMITED: u64 = 1 << 56;
/// A time before that of any file, so that every file counts.
const ALL_TIME: Time = Time(i64::MIN);

/// Returns the bytes of disk that these directories take up. A file that several have counts once.
pub fn measure(directories: &[PathBuf]) -> u64 {
    // This takes off what `charge` adds for a tree that is too deep.
    charge(directories) % UNLIMITED
}

/// Like [`measure`], but for comparing with a limit: a tree that is too deep to measure is over any.
pub fn charge(directories: &[PathBuf]) -> u64 {
    let mut tally = Tally::up_to(UNLIMITED);
    tally.add_trees(directories);
    tally.bytes
}

/// How a caller needs the disk to be measured.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Precision {
    /// The free space may stand in for a walk of the files.
    Estimate,
    Exact,
}

/// A directory or file whose growth counts against the limit.
struct MeteredPath {
    handle: OwnedFd,
    device: u64,
    /// Only what has changed since this time counts.
    since: Time,
    /// Whether it is the sandbox's own directory, and not one of the host's.
    is_sandbox_directory: bool,
}

impl MeteredPath {
    fn open(path: &Path, since: Time, is_sandbox_directory: bool) -> Result<Self> {
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        let handle = rustix::fs::open(path, flags, Mode::empty()).cannot_on("measure", path)?;
        let device = rustix::fs::fstat(&handle).cannot_on("measure", path)?.st_dev;
        Ok(Self { handle, device, since, is_sandbox_directory })
    }
}

pub(crate) struct DiskMeter {
    limit: u64,
    paths: Vec<MeteredPath>,
    /// The free bytes of each filesystem that the paths are on, at the start and at the last walk.
    free_at_start: Vec<u64>,
    free_at_walk: Vec<u64>,
    used_at_walk: u64,
    /// The bytes of the allocations that were allowed since the last walk, and that may not have happened yet.
    reserved: u64,
    next_walk: Instant,
    /// Finds more directories that count, at each walk.
    pub(super) find_other_directories: Option<Box<dyn Fn() -> Vec<PathBuf> + Send>>,
}

impl DiskMeter {
    /// `host_paths` are those that the sandbox writes to directly. In them, only what changes from `since` on counts.
    pub fn new(limit: u64, sandbox_directory: &Path, host_paths: &[PathBuf], since: Time) -> Result<Self> {
        let mut paths = vec![MeteredPath::open(sandbox_directory, ALL_TIME, true)?];
        for path in host_paths {
            paths.push(MeteredPath::open(path, since, false)?);
        }
        let free = free_space(&paths);
        Ok(Self {
            limit,
            paths,
            free_at_start: free.clone(),
            free_at_walk: free,
            used_at_walk: 0,
            reserved: 0,
            next_walk: Instant::now() + MIN_IDLE_WALK_INTERVAL,
            find_other_directories: None,
        })
    }

    /// Makes the next check a walk. If the sandbox `may_be_over` its limit and is, raises the limit and returns true.
    pub(super) fn account_for_existing_files(&mut self, may_be_over: bool) -> bool {
        self.next_walk = Instant::now();
        let used = if may_be_over { self.walk(&Processes::Unknown, UNLIMITED) } else { 0 };
        let is_over = used >= self.limit;
        if is_over {
            self.limit = used + ROOM_TO_TIDY;
        }
        is_over
    }

    /// Returns how much more may be written at least, or `None` once the limit is reached.
    pub(super) fn headroom(&mut self, processes: &Processes, precision: Precision) -> Option<u64> {
        let free = free_space(&self.paths);
        let mut used = self.used_at_walk + self.reserved + space_lost(&self.free_at_walk, &free);
        if precision == Precision::Exact || used >= self.limit || Instant::now() >= self.next_walk {
            let began = Instant::now();
            used = self.walk(processes, self.limit);
            self.used_at_walk = used;
            self.reserved = 0;
            self.free_at_walk.clone_from(&free);
            self.next_walk = Instant::now() + (began.elapsed() * IDLE_WALK_SHARE).max(MIN_IDLE_WALK_INTERVAL);
        }
        if free.iter().any(|free| *free < LOW_FREE_SPACE) {
            used = used.max(space_lost(&self.free_at_start, &free));
        }
        if used < self.limit { Some(self.limit - used) } else { None }
    }

    /// Returns whether `bytes` more fit, and if so counts them as used. They are refused only after an exact measure.
    pub(super) fn try_reserve(&mut self, bytes: u64, processes: &Processes) -> bool {
        for precision in [Precision::Estimate, Precision::Exact] {
            let headroom = self.headroom(processes, precision);
            if headroom.is_some_and(|headroom| bytes < headroom) {
                self.reserved += bytes;
                return true;
            }
        }
        false
    }

    /// Returns the bytes that the sandbox's files take up. It stops walking once it has counted `limit`.
    fn walk(&self, processes: &Processes, limit: u64) -> u64 {
        let mut tally = Tally::up_to(limit);
        for path in &self.paths {
            match tree::open_dir(&path.handle, "") {
                Ok(directory) if path.is_sandbox_directory => tally.add_sandbox_directory(directory.as_fd()),
                Ok(directory) => tally.add_directory(directory.as_fd(), path.since, 0),
                Err(_) => {
                    if let Ok(stat) = rustix::fs::fstat(&path.handle) {
                        tally.add_file(&stat, path.since);
                    }
                }
            }
        }
        if let Some(find) = &self.find_other_directories {
            tally.add_trees(&find());
        }
        for stat in processes.unlinked_files() {
            tally.add_file(&stat, ALL_TIME);
        }
        tally.bytes
    }
}

/// Returns the free bytes of each filesystem that `paths` are on, once for each.
fn free_space(paths: &[MeteredPath]) -> Vec<u64> {
    let mut free = Vec::new();
    for (index, path) in paths.iter().enumerate() {
        if paths[..index].iter().all(|earlier| earlier.device != path.device) {
            let filesystem = rustix::fs::fstatvfs(&path.handle);
            free.push(
                filesystem.map_or(0, |filesystem| filesystem.f_bavail.saturating_mul(filesystem.f_frsize)),
            );
        }
    }
    free
}

/// Returns how much free space the filesystems have lost. One that has gained some counts as having lost none.
fn space_lost(before: &[u64], now: &[u64]) -> u64 {
    before.iter().zip(now).map(|(before, now)| before.saturating_sub(*now)).sum()
}

/// The sum of one walk.
struct Tally {
    /// The walk stops at this many bytes.
    limit: u64,
    bytes: u64,
    /// The device and inode of each counted file that may be met again, through another link or descriptor.
    counted: HashSet<(u64, u64)>,
}

impl Tally {
    fn up_to(limit: u64) -> Self {
        Self { limit, bytes: 0, counted: HashSet::new() }
    }

    fn is_full(&self) -> bool {
        self.bytes >= self.limit
    }

    /// Adds one file of any kind, if it has changed at `since` or later and has not been counted yet.
    fn add_file(&mut self, stat: &Stat, since: Time) {
        if tree::kind(stat) != FileType::Directory && stat.st_nlink != 1 {
            let is_new = self.counted.insert((stat.st_dev, stat.st_ino));
            if !is_new {
                return;
            }
        }
        if Time::changed(stat) >= since {
            self.bytes += (stat.st_blocks as u64 * STAT_BLOCK_SIZE).max(MIN_BYTES_PER_FILE);
        }
    }

    /// Adds all that is in `directories`, and skips one that cannot be opened.
    fn add_trees(&mut self, directories: &[PathBuf]) {
        for path in directories {
            if let Ok(directory) = tree::open_root(path) {
                self.add_directory(directory.as_fd(), ALL_TIME, 0);
            }
        }
    }

    /// Adds what is in the subdirectories of a sandbox's directory. Its saved memory and the files at its top are Gabion's.
    fn add_sandbox_directory(&mut self, directory: BorrowedFd<'_>) {
        for (name, file_type) in tree::entries(directory).unwrap_or_default() {
            if self.is_full() {
                return;
            }
            if file_type == FileType::Directory
                && name != gabion_store::MEMORY_DIRECTORY
                && let Ok(inner) = tree::open_dir(directory, &name)
            {
                self.add_directory(inner.as_fd(), ALL_TIME, 1);
            }
        }
    }

    /// Adds all that is below `directory`, which is `depth` levels down in its tree.
    fn add_directory(&mut self, directory: BorrowedFd<'_>, since: Time, depth: usize) {
        if depth > tree::MAX_DEPTH {
            // What cannot be measured counts as too much.
            self.bytes += self.limit;
        }
        for (name, file_type) in tree::entries(directory).unwrap_or_default() {
            if self.is_full() {
                return;
            }
            if let Ok(stat) = tree::stat_entry(directory, &name) {
                self.add_file(&stat, since);
            }
            if file_type == FileType::Directory
                && let Ok(inner) = tree::open_dir(directory, &name)
            {
                self.add_directory(inner.as_fd(), since, depth + 1);
            }
        }
    }
}
