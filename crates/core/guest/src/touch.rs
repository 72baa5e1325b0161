//! Tells the watchers inside of files that the host has changed behind this kernel's back.

use std::path::Path;

use gabion_base::Time;
use rustix::fs::{self, AtFlags, CWD, Timespec, Timestamps, UTIME_OMIT};

/// Sets the modification time of `path` to what it is already, which inotify reports as a write. The same is
/// done for its directory, so that a watcher also notices a name that has come or gone.
pub fn notify_watchers(path: &Path) {
    for path in path.ancestors().take(2) {
        if let Ok(stat) = fs::lstat(path) {
            let times = Timestamps {
                last_access: Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
                last_modification: Time::modified(&stat).timespec(),
            };
            let _ = fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW);
        }
    }
}
