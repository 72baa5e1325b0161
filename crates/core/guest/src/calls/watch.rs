//! Watches a directory with inotify(7).

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io::{self, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use gabion_base::channel::wait;
use gabion_base::confined::Confined;
use gabion_base::tree;
use rustix::event::PollFlags;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::fs::{FileType, OFlags};
use rustix::io::Errno;

use super::{Answer, CallHandler, EventKind};

/// The limit on the events that wait for a poll.
const MAX_PENDING_EVENTS: usize = 16_384;
/// The limit on watched directories. Watches count against the limit of the user on the host.
const MAX_DIRECTORIES: usize = 8192;
/// The flags that say that a name has appeared.
const APPEARED: ReadFlags = ReadFlags::CREATE.union(ReadFlags::MOVED_TO);
const EVENT_KINDS: [(ReadFlags, EventKind); 5] = [
    (APPEARED, EventKind::Create),
    (ReadFlags::MODIFY, EventKind::Write),
    (ReadFlags::DELETE, EventKind::Remove),
    (ReadFlags::MOVED_FROM, EventKind::Rename),
    (ReadFlags::ATTRIB, EventKind::Chmod),
];

struct Watcher<'a> {
    queue: OwnedFd,
    top: &'a Path,
    is_recursive: bool,
    /// The path of each watched directory relative to `top`, by its watch descriptor.
    directories: HashMap<i32, PathBuf>,
}

/// Sends the changes below `top` until standard input ends. `Action::Watch` describes the options.
pub(super) fn watch(
    handler: &mut CallHandler,
    top: &Path,
    is_recursive: bool,
    has_entries: bool,
    is_polled: bool,
) -> io::Result<()> {
    let queue = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
    let mut watcher = Watcher { queue, top, is_recursive, directories: HashMap::new() };
    watcher.add(&handler.root, Path::new(""), &mut Vec::new())?;
    let mut pending = Vec::new();
    // The first batch, which is empty, goes out unasked, to say that the watch has begun.
    let mut is_asked = true;
    let mut has_lost_events = false;
    loop {
        if is_asked || !is_polled {
            if has_lost_events {
                return Err(Errno::OVERFLOW.into());
            }
            for answer in pending.drain(..) {
                handler.send(&answer)?;
            }
            if is_asked {
                handler.send(&Answer::Done)?;
            }
            handler.out.flush()?;
        }
        let sources = [watcher.queue.as_fd(), rustix::stdio::stdin()].map(|fd| Some((fd, PollFlags::IN)));
        let [_, input] = wait(sources, None)?;
        is_asked = !input.is_empty();
        if is_asked {
            let length = rustix::io::read(rustix::stdio::stdin(), &mut [0])?;
            if length == 0 {
                return Ok(());
            }
        }
        match watcher.read_events(&handler.root) {
            Ok(events) if !has_lost_events && pending.len() + events.len() <= MAX_PENDING_EVENTS => {
                for (name, kind) in events {
                    let mut entry = None;
                    if has_entries && !matches!(kind, EventKind::Remove | EventKind::Rename) {
                        entry = handler.describer.describe(&handler.root, &top.join(&name)).ok();
                    }
                    pending.push(Answer::Event { name: name.to_string_lossy().into_owned(), kind, entry });
                }
            }
            _ => has_lost_events = true,
        }
    }
}

impl Watcher<'_> {
    /// Watches the directory at `relative`, and in a recursive watch those below it. That also notes in
    /// `found` what is there already, since a new directory fills before it is watched.
    fn add(
        &mut self,
        root: &Confined,
        relative: &Path,
        found: &mut Vec<(PathBuf, EventKind)>,
    ) -> rustix::io::Result<()> {
        if self.directories.len() >= MAX_DIRECTORIES || relative.iter().count() > tree::MAX_DEPTH {
            return Err(Errno::TOOBIG);
        }
        let directory = root.open(&self.top.join(relative), OFlags::DIRECTORY, 0)?;
        let mask = WatchFlags::CREATE
            | WatchFlags::MOVE
            | WatchFlags::MODIFY
            | WatchFlags::DELETE
            | WatchFlags::ATTRIB;
        let watch =
            inotify::add_watch(&self.queue, tree::proc_path(&directory), mask).map_err(|_| Errno::MFILE)?;
        self.directories.insert(watch, relative.to_owned());
        if !self.is_recursive {
            return Ok(());
        }
        for (name, kind) in tree::entries(&directory)? {
            found.push((relative.join(&name), EventKind::Create));
            if kind == FileType::Directory {
                self.add_if_there(root, &relative.join(name), found)?;
            }
        }
        Ok(())
    }

    /// Does the same as [`Self::add`] for a directory that may have gone meanwhile, or may be closed to this
    /// process.
    fn add_if_there(
        &mut self,
        root: &Confined,
        relative: &Path,
        found: &mut Vec<(PathBuf, EventKind)>,
    ) -> rustix::io::Result<()> {
        match self.add(root, relative, found) {
            Err(Errno::NOENT | Errno::NOTDIR | Errno::ACCESS) => Ok(()),
            added => added,
        }
    }

    /// Returns the events that are queued, each with its path relative to `top`. An error means that some
    /// were lost.
    fn read_events(&mut self, root: &Confined) -> rustix::io::Result<Vec<(PathBuf, EventKind)>> {
        let mut buffer = [MaybeUninit::uninit(); 8192];
        let mut found = Vec::new();
        let queue = self.queue.try_clone().map_err(|_| Errno::MFILE)?;
        let mut reader = inotify::Reader::new(queue, &mut buffer);
        while found.len() < MAX_PENDING_EVENTS / 2 || !reader.is_buffer_empty() {
            let event = match reader.next() {
                Err(Errno::AGAIN) => break,
                event => event?,
            };
            let flags = event.events();
            if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
                return Err(Errno::OVERFLOW);
            }
            if flags.contains(ReadFlags::IGNORED) {
                self.directories.remove(&event.wd());
            }
            let Some(directory) = self.directories.get(&event.wd()) else { continue };
            let Some(name) = event.file_name() else { continue };
            let path = directory.join(OsStr::from_bytes(name.to_bytes()));
            if let Some((_, kind)) = EVENT_KINDS.iter().find(|(kind_flags, _)| flags.intersects(*kind_flags))
            {
                found.push((path.clone(), *kind));
            }
            if self.is_recursive && flags.contains(ReadFlags::ISDIR) {
                if flags.intersects(APPEARED) {
                    self.add_if_there(root, &path, &mut found)?;
                } else if flags.contains(ReadFlags::MOVED_FROM) {
                    for (watch, _) in self.directories.extract_if(|_, relative| relative.starts_with(&path)) {
                        let _ = inotify::remove_watch(&self.queue, watch);
                    }
                }
            }
        }
        Ok(found)
    }
}
