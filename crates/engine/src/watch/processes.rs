//! What the sandbox's processes use, as its own `/proc` shows it.

use std::ffi::OsString;
use std::io::Read;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use gabion_base::tree;
use rustix::fs::{AtFlags, FileType, Stat};

use crate::news::Usage;

#[derive(Clone)]
pub(super) enum Processes {
    Unknown,
    /// The jail's `/proc`.
    Of(Arc<OwnedFd>),
    /// The directories of a microVM's file server and VMM.
    These(Arc<Vec<OwnedFd>>),
}

impl Processes {
    /// Their directories, without the guest's own.
    fn all(&self) -> impl Iterator<Item = OwnedFd> {
        let these = if let Self::These(these) = self { &these[..] } else { &[] };
        self.proc()
            .into_iter()
            .flat_map(|proc| numbered(proc, ""))
            .chain(these.iter().flat_map(OwnedFd::try_clone))
    }

    fn proc(&self) -> Option<&OwnedFd> {
        if let Self::Of(proc) = self { Some(proc) } else { None }
    }

    pub fn is_empty(&self) -> bool {
        self.all().next().is_none()
    }

    /// With the time of all processes so far: one that has ended is counted by the one that reaped it.
    pub fn report(&self) -> Usage {
        let ticks = |process: OwnedFd| -> u64 {
            let stat = read(&process, "stat");
            let fields = stat.rsplit(')').next().unwrap_or_default().split_whitespace();
            fields.skip(11).take(4).filter_map(|field| field.parse::<u64>().ok()).sum()
        };
        let guest = self.proc().and_then(|proc| tree::open_dir(proc, "1").ok());
        let millis =
            self.all().chain(guest).map(ticks).sum::<u64>() * 1000 / rustix::param::clock_ticks_per_second();
        Usage { cpu: Duration::from_millis(millis), ..self.usage(0) }
    }

    /// Pages that processes share count for each of them, unless that would pass `limit`.
    pub fn usage(&self, limit: u64) -> Usage {
        // A process goes on after its first thread has exited, which then shows no memory.
        let living = |file: &'static str, sign: &'static str| {
            self.all().filter_map(move |process| {
                numbered(&process, "task").map(|task| read(&task, file)).find(|text| text.contains(sign))
            })
        };
        let mut usage = Usage::default();
        for status in living("status", "RssAnon:") {
            usage.memory += 1024 * sum(&status, &["RssAnon:", "RssShmem:", "VmSwap:"]);
            usage.processes += 1;
            usage.tasks += sum(&status, &["Threads:"]);
        }
        if usage.memory > limit {
            usage.memory = living("smaps_rollup", "Pss:")
                .map(|rollup| 1024 * sum(&rollup, &["Pss_Anon:", "Pss_Shmem:", "SwapPss:"]))
                .sum();
        }
        usage
    }

    /// Files that are open but have no name, which no walk of a directory finds.
    pub fn unlinked_files(&self) -> Vec<Stat> {
        let is_unlinked = |stat: &Stat| stat.st_nlink == 0 && tree::kind(stat) == FileType::RegularFile;
        let mut unlinked = Vec::new();
        for process in self.all() {
            // A thread can have descriptors of its own.
            for open in numbered(&process, "task").filter_map(|task| tree::open_dir(task, "fd").ok()) {
                let names = tree::entries(&open).unwrap_or_default();
                let files = names
                    .iter()
                    .filter_map(|(name, _)| rustix::fs::statat(&open, name, AtFlags::empty()).ok());
                unlinked.extend(files.filter(is_unlinked));
            }
        }
        unlinked
    }
}

/// The directories of the workload's processes or threads in `path`.
fn numbered(root: &OwnedFd, path: &'static str) -> impl Iterator<Item = OwnedFd> {
    let names = tree::open_dir(root, path)
        .and_then(tree::entries)
        .unwrap_or_default()
        .into_iter()
        .map(|(name, _)| name);
    let is_workload = |name: &OsString| {
        (name != "1" || !path.is_empty()) && name.as_encoded_bytes().iter().all(u8::is_ascii_digit)
    };
    names.filter(is_workload).filter_map(move |name| tree::open_dir(root, Path::new(path).join(name)).ok())
}

fn read(process: &OwnedFd, file: &str) -> String {
    let mut bytes = Vec::with_capacity(2048);
    let _ = tree::open_file(process, file).map(|mut file| file.read_to_end(&mut bytes));
    String::from_utf8_lossy(&bytes).into_owned()
}

fn sum(text: &str, fields: &[&str]) -> u64 {
    let value = |line: &str| {
        fields
            .iter()
            .find_map(|field| line.strip_prefix(field))?
            .split_whitespace()
            .next()?
            .parse::<u64>()
            .ok()
    };
    text.lines().filter_map(value).sum()
}
