//! What the sandbox's processes use, as its own `/proc` shows it.

use std::io::Read;
use std::os::fd::OwnedFd;
use std::path::PathBuf;

use gabion_base::tree;
use rustix::fs::{AtFlags, FileType, Stat};

pub(super) struct Processes(pub Option<OwnedFd>);

#[derive(Default)]
pub(super) struct Usage {
    pub memory: u64,
    pub tasks: u64,
}

impl Processes {
    /// Their directories, without the guest's own.
    fn all(&self) -> Vec<OwnedFd> {
        let Some(proc) = &self.0 else { return Vec::new() };
        let entries = tree::open_dir(proc, "").and_then(tree::entries).unwrap_or_default();
        let is_workload =
            |name: &std::ffi::OsString| name != "1" && name.as_encoded_bytes().iter().all(u8::is_ascii_digit);
        entries
            .into_iter()
            .filter(|(name, _)| is_workload(name))
            .filter_map(|(name, _)| tree::open_dir(proc, name).ok())
            .collect()
    }

    /// Pages that processes share count for each of them, unless that would pass `limit`.
    pub fn usage(&self, limit: u64) -> Usage {
        let (processes, mut usage) = (self.all(), Usage::default());
        for status in processes.iter().map(|process| read(process, "status")) {
            usage.memory += 1024 * sum(&status, &["RssAnon:", "RssShmem:", "VmSwap:"]);
            usage.tasks += sum(&status, &["Threads:"]);
        }
        if usage.memory > limit {
            let share = |process| {
                1024 * sum(&read(process, "smaps_rollup"), &["Pss_Anon:", "Pss_Shmem:", "SwapPss:"])
            };
            usage.memory = processes.iter().map(share).sum();
        }
        usage
    }

    /// Files that are open but have no name, which no walk of a directory finds.
    pub fn unlinked_files(&self) -> Vec<Stat> {
        let open_files = |process: OwnedFd| {
            let names = tree::open_dir(&process, "fd").and_then(tree::entries).unwrap_or_default();
            let stat = move |(name, _)| {
                rustix::fs::statat(
                    &process,
                    PathBuf::from("fd").join::<std::ffi::OsString>(name),
                    AtFlags::empty(),
                )
                .ok()
            };
            names.into_iter().filter_map(stat)
        };
        let is_unlinked = |stat: &Stat| stat.st_nlink == 0 && tree::kind(stat) == FileType::RegularFile;
        self.all().into_iter().flat_map(open_files).filter(is_unlinked).collect()
    }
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
