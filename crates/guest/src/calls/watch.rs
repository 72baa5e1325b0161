//! Watches a directory with inotify.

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

use super::{Answer, Caller, EventKind};

/// That wait for a poll.
const MOST_EVENTS: usize = 16_384;
/// Watches count against the limit of the user on the host.
const MOST_DIRECTORIES: usize = 8192;
const KINDS: [(ReadFlags, EventKind); 5] = [
    (ReadFlags::CREATE.union(ReadFlags::MOVED_TO), EventKind::Create),
    (ReadFlags::MODIFY, EventKind::Write),
    (ReadFlags::DELETE, EventKind::Remove),
    (ReadFlags::MOVED_FROM, EventKind::Rename),
    (ReadFlags::ATTRIB, EventKind::Chmod),
];

struct Watcher<'a> {
    queue: OwnedFd,
    top: &'a Path,
    is_recursive: bool,
    /// Relative to the top.
    directories: HashMap<i32, PathBuf>,
}

pub(super) fn watch(
    caller: &mut Caller,
    top: &Path,
    is_recursive: bool,
    has_entries: bool,
    is_polled: bool,
) -> io::Result<()> {
    let queue = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
    let mut watcher = Watcher { queue, top, is_recursive, directories: HashMap::new() };
    watcher.add(&caller.root, Path::new(""), &mut Vec::new())?;
    let (mut waiting, mut is_asked, mut has_lost) = (Vec::new(), true, false);
    loop {
        if is_asked || !is_polled {
            if has_lost {
                return Err(Errno::OVERFLOW.into());
            }
            waiting
                .drain(..)
                .chain(is_asked.then_some(Answer::Done))
                .try_for_each(|answer| caller.say(&answer))?;
            caller.out.flush()?;
        }
        let sources = [watcher.queue.as_fd(), rustix::stdio::stdin()].map(|fd| Some((fd, PollFlags::IN)));
        let [_, input] = wait(sources, None)?;
        is_asked = !input.is_empty();
        if is_asked && rustix::io::read(rustix::stdio::stdin(), &mut [0])? == 0 {
            return Ok(());
        }
        let events = watcher.events(&caller.root);
        has_lost |= events.as_ref().map_or(true, |events| waiting.len() + events.len() > MOST_EVENTS);
        for (name, kind) in events.into_iter().flatten().filter(|_| !has_lost) {
            let is_there = has_entries && !matches!(kind, EventKind::Remove | EventKind::Rename);
            let entry =
                is_there.then(|| caller.describer.describe(&caller.root, &top.join(&name)).ok()).flatten();
            waiting.push(Answer::Event { name: name.to_string_lossy().into_owned(), kind, entry });
        }
    }
}

impl Watcher<'_> {
    /// Notes in `found` what is there already, since a new directory fills before it is watched.
    fn add(
        &mut self,
        root: &Confined,
        inner: &Path,
        found: &mut Vec<(PathBuf, EventKind)>,
    ) -> rustix::io::Result<()> {
        if self.directories.len() >= MOST_DIRECTORIES || inner.iter().count() > tree::MAX_DEPTH {
            return Err(Errno::TOOBIG);
        }
        let directory = root.open(&self.top.join(inner), OFlags::DIRECTORY, 0)?;
        let wanted = WatchFlags::CREATE
            | WatchFlags::MOVE
            | WatchFlags::MODIFY
            | WatchFlags::DELETE
            | WatchFlags::ATTRIB;
        let watch =
            inotify::add_watch(&self.queue, tree::proc_path(&directory), wanted).map_err(|_| Errno::MFILE)?;
        self.directories.insert(watch, inner.to_owned());
        for (name, kind) in if self.is_recursive { tree::entries(&directory)? } else { Vec::new() } {
            found.push((inner.join(&name), EventKind::Create));
            if kind == FileType::Directory {
                self.add_if_there(root, &inner.join(name), found)?;
            }
        }
        Ok(())
    }

    fn add_if_there(
        &mut self,
        root: &Confined,
        inner: &Path,
        found: &mut Vec<(PathBuf, EventKind)>,
    ) -> rustix::io::Result<()> {
        match self.add(root, inner, found) {
            Err(Errno::NOENT | Errno::NOTDIR | Errno::ACCESS) => Ok(()),
            added => added,
        }
    }

    /// An error means that some were lost.
    fn events(&mut self, root: &Confined) -> rustix::io::Result<Vec<(PathBuf, EventKind)>> {
        let (mut buffer, mut found) = ([MaybeUninit::uninit(); 8192], Vec::new());
        let queue = self.queue.try_clone().map_err(|_| Errno::MFILE)?;
        let mut reader = inotify::Reader::new(queue, &mut buffer);
        while found.len() < MOST_EVENTS / 2 || !reader.is_buffer_empty() {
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
            let Some((directory, name)) = self.directories.get(&event.wd()).zip(event.file_name()) else {
                continue;
            };
            let path = directory.join(OsStr::from_bytes(name.to_bytes()));
            found.extend(
                KINDS
                    .iter()
                    .find(|(known, _)| flags.intersects(*known))
                    .map(|(_, kind)| (path.clone(), *kind)),
            );
            if self.is_recursive && flags.contains(ReadFlags::ISDIR) {
                if flags.intersects(KINDS[0].0) {
                    self.add_if_there(root, &path, &mut found)?;
                } else if flags.contains(ReadFlags::MOVED_FROM) {
                    for (watch, _) in self.directories.extract_if(|_, inner| inner.starts_with(&path)) {
                        let _ = inotify::remove_watch(&self.queue, watch);
                    }
                }
            }
        }
        Ok(found)
    }
}
