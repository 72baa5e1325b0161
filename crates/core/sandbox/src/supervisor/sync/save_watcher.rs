//! Learns from inotify(7) that something in the project was saved. What it was is left for a scan to find.

use std::collections::{HashMap, HashSet};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use gabion_base::channel::wait;
use gabion_baseline::{Tree, TreeKind};
use gabion_policy::paths;
use rustix::event::PollFlags;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;

/// An editor's save is several calls, so a round waits until there has been none for this long.
const QUIET_PERIOD: Duration = Duration::from_millis(25);
/// A round waits no longer than this, however much is being written.
const MAX_DELAY: Duration = Duration::from_millis(250);
/// The user's editor and build tools draw on the same allowance of watches.
const MAX_WATCHES: usize = 32_768;

pub(super) struct SaveWatcher {
    /// It is `None` if the user has no inotify instance left.
    inotify: Option<OwnedFd>,
    /// The relative paths of the watched directories, with their watch descriptors.
    watched: HashMap<PathBuf, i32>,
    lacks_watches: bool,
}

impl SaveWatcher {
    pub fn new() -> Self {
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok();
        Self { lacks_watches: inotify.is_none(), inotify, watched: HashMap::new() }
    }

    /// Returns a descriptor that becomes readable when something has been saved.
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.inotify.as_ref().map(AsFd::as_fd)
    }

    /// Returns false if some directory could not be watched, so that the caller has to poll.
    pub fn is_complete(&self) -> bool {
        !self.lacks_watches
    }

    /// Watches the directories of `listing` that are not watched yet, and returns whether there were any.
    pub fn add_watches(&mut self, workspace: &Path, listing: &Tree) -> bool {
        let Some(inotify) = &self.inotify else { return false };
        let flags = WatchFlags::CLOSE_WRITE
            | WatchFlags::ATTRIB
            | WatchFlags::CREATE
            | WatchFlags::DELETE
            | WatchFlags::MOVE
            | WatchFlags::MOVE_SELF
            | WatchFlags::ONLYDIR
            | WatchFlags::DONT_FOLLOW
            | WatchFlags::EXCL_UNLINK;
        self.watched.retain(|path, _| listing.directory(path).is_some());
        let count_before = self.watched.len();
        self.lacks_watches = false;
        for (path, _) in listing.directories() {
            if self.watched.contains_key(path) || !is_worth_watching(listing, path) {
                continue;
            }
            if self.watched.len() >= MAX_WATCHES {
                self.lacks_watches = true;
                break;
            }
            match inotify::add_watch(inotify, paths::join(workspace, path), flags) {
                Ok(descriptor) => {
                    self.watched.insert(path.to_owned(), descriptor);
                }
                Err(Errno::NOENT | Errno::NOTDIR) => {}
                Err(_) => self.lacks_watches = true,
            }
        }
        self.watched.len() > count_before
    }

    /// Returns when the burst of events that has begun is over.
    pub fn wait_for_quiet(&mut self) {
        let began = Instant::now();
        loop {
            self.read_events();
            let events = wait([self.descriptor().map(|fd| (fd, PollFlags::IN))], Some(QUIET_PERIOD));
            let has_more = events.is_ok_and(|[ready]| !ready.is_empty());
            if began.elapsed() > MAX_DELAY || !has_more {
                return;
            }
        }
    }

    /// Reads the events that have arrived, and forgets the watches that they have made stale.
    ///
    /// A directory that was removed or moved takes its watch with it, and another may have come to have its path.
    fn read_events(&mut self) {
        let Some(inotify) = &self.inotify else { return };
        let mut buffer = [MaybeUninit::uninit(); 16 << 10];
        let mut reader = inotify::Reader::new(inotify, &mut buffer);
        let mut has_moved = false;
        let mut removed = HashSet::new();
        while let Ok(event) = reader.next() {
            has_moved |= event.events().intersects(ReadFlags::MOVE_SELF | ReadFlags::QUEUE_OVERFLOW);
            if event.events().contains(ReadFlags::IGNORED) {
                removed.insert(event.wd());
            }
        }
        if has_moved {
            self.watched.clear();
        } else if !removed.is_empty() {
            self.watched.retain(|_, descriptor| !removed.contains(descriptor));
        }
    }
}

/// Git's own files do not come with a save, and neither does a build's output. Installing a package changes the top of
/// its tree, so the thousands of directories below need no watches.
fn is_worth_watching(listing: &Tree, path: &Path) -> bool {
    let kind_of = |path: &Path| listing.directory(path).map(|directory| directory.kind).unwrap_or_default();
    if path.iter().any(|part| part == ".git") {
        return false;
    }
    match kind_of(path) {
        TreeKind::Ordinary => true,
        TreeKind::Bulk => false,
        TreeKind::Dependencies => {
            let is_near_top = path.ancestors().take(3).any(|above| kind_of(above) == TreeKind::Ordinary);
            is_near_top || path.ends_with("site-packages")
        }
    }
}
