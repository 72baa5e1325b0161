//! Measures what the sandbox's processes use, from their directories in `/proc`. See proc(5) for the files.

use std::ffi::OsString;
use std::io::Read;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use gabion_base::tree;
use rustix::fs::{AtFlags, FileType, Stat};

use crate::messages::Usage;

/// The guest's directory in the jail's `/proc`.
const GUEST_PID: &str = "1";

/// Where the sandbox's processes are found.
#[derive(Clone)]
pub(super) enum Processes {
    /// Nowhere, before the guest is ready and after the sandbox's end.
    Unknown,
    /// In the jail's own `/proc`.
    InProc(Arc<OwnedFd>),
    /// In these directories of the host's `/proc`, such as those of a microVM's file server and VMM.
    Listed(Arc<Vec<OwnedFd>>),
}

impl Processes {
    /// Opens the processes' directories one by one. The guest's own is left out.
    fn directories(&self) -> impl Iterator<Item = OwnedFd> {
        let listed = if let Self::Listed(directories) = self { directories.as_slice() } else { &[] };
        let in_proc = self.proc().into_iter().flat_map(workload_directories);
        in_proc.chain(listed.iter().flat_map(OwnedFd::try_clone))
    }

    fn proc(&self) -> Option<&OwnedFd> {
        if let Self::InProc(proc) = self { Some(proc) } else { None }
    }

    pub fn is_empty(&self) -> bool {
        self.directories().next().is_none()
    }

    /// Returns the usage, with the CPU time of all processes so far. One that has ended counts for the one that reaped it.
    pub fn usage_with_cpu(&self) -> Usage {
        let guest = self.proc().and_then(|proc| tree::open_dir(proc, GUEST_PID).ok());
        let ticks: u64 = self.directories().chain(guest).map(|process| cpu_ticks(&process)).sum();
        let millis = ticks * 1000 / rustix::param::clock_ticks_per_second();
        Usage { cpu: Duration::from_millis(millis), ..self.usage(0) }
    }

    /// Returns the usage without the CPU time.
    ///
    /// Pages that processes share count for each of them, which is quick to find. If that passes `memory_limit`, the
    /// memory is measured again with each page counted once.
    pub fn usage(&self, memory_limit: u64) -> Usage {
        let mut usage = Usage::default();
        for status in self.read_from_living_threads("status", "RssAnon:") {
            usage.memory += 1024 * sum_fields(&status, &["RssAnon:", "RssShmem:", "VmSwap:"]);
            usage.processes += 1;
            usage.tasks += sum_fields(&status, &["Threads:"]);
        }
        if usage.memory > memory_limit {
            usage.memory = self
                .read_from_living_threads("smaps_rollup", "Pss:")
                .map(|rollup| 1024 * sum_fields(&rollup, &["Pss_Anon:", "Pss_Shmem:", "SwapPss:"]))
                .sum();
        }
        usage
    }

    /// Reads `file` for each process, from the first of its threads in which that has the field `marker`.
    ///
    /// A process goes on after its first thread has exited, and that thread then shows no memory.
    fn read_from_living_threads(&self, file: &str, marker: &str) -> impl Iterator<Item = String> {
        self.directories().filter_map(move |process| {
            thread_directories(&process)
                .map(|thread| read_text(&thread, file))
                .find(|text| text.contains(marker))
        })
    }

    /// Returns the files that are open but have no name, which no walk of a directory finds.
    pub fn unlinked_files(&self) -> Vec<Stat> {
        let mut unlinked = Vec::new();
        for process in self.directories() {
            // A thread can have descriptors of its own.
            for thread in thread_directories(&process) {
                let Ok(descriptors) = tree::open_dir(thread, "fd") else { continue };
                for (name, _) in tree::entries(&descriptors).unwrap_or_default() {
                    let Ok(stat) = rustix::fs::statat(&descriptors, &name, AtFlags::empty()) else {
                        continue;
                    };
                    if stat.st_nlink == 0 && tree::kind(&stat) == FileType::RegularFile {
                        unlinked.push(stat);
                    }
                }
            }
        }
        unlinked
    }
}

/// Opens the directory of each process in `proc` but the guest.
fn workload_directories(proc: &OwnedFd) -> impl Iterator<Item = OwnedFd> {
    let pids = numeric_names(proc, "").filter(|pid| pid != GUEST_PID);
    pids.filter_map(move |pid| tree::open_dir(proc, pid).ok())
}

fn thread_directories(process: &OwnedFd) -> impl Iterator<Item = OwnedFd> {
    numeric_names(process, "task")
        .filter_map(move |tid| tree::open_dir(process, Path::new("task").join(tid)).ok())
}

/// Lists the names in the directory `path` that are numbers.
fn numeric_names(root: &OwnedFd, path: &str) -> impl Iterator<Item = OsString> {
    let entries = tree::open_dir(root, path).and_then(tree::entries).unwrap_or_default();
    let names = entries.into_iter().map(|(name, _)| name);
    names.filter(|name| name.as_encoded_bytes().iter().all(u8::is_ascii_digit))
}

/// Returns the clock ticks that a process, and the children that it has reaped, have used.
fn cpu_ticks(process: &OwnedFd) -> u64 {
    let stat = read_text(process, "stat");
    // Field 2 is the program's name, in parentheses, and may have any character. Fields 14 to 17 are the times.
    let from_field_3 = stat.rsplit(')').next().unwrap_or_default().split_whitespace();
    from_field_3.skip(11).take(4).filter_map(|field| field.parse::<u64>().ok()).sum()
}

/// Returns what can be read of a file. A process that has gone gives an empty text.
fn read_text(directory: &OwnedFd, name: &str) -> String {
    let mut bytes = Vec::with_capacity(2048);
    if let Ok(mut file) = tree::open_file(directory, name) {
        let _ = file.read_to_end(&mut bytes);
    }
    String::from_utf8_lossy(&bytes).into_owned()
}

/// Sums the numbers on those lines of `text` that start with one of `fields`.
fn sum_fields(text: &str, fields: &[&str]) -> u64 {
    let value = |line: &str| {
        let rest = fields.iter().find_map(|field| line.strip_prefix(field))?;
        rest.split_whitespace().next()?.parse::<u64>().ok()
    };
    text.lines().filter_map(value).sum()
}
