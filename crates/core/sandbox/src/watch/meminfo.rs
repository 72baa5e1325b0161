//! Writes the file that a sandbox sees as `/proc/meminfo`, so that `free` and runtimes find its limit there and not the
//! host's memory. proc_meminfo(5) describes the fields.

use std::fmt::Write;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use gabion_store::Sandbox;
use gabion_tier::MEMINFO_FILE;
use rustix::fs::{self, Mode, OFlags};

/// These fields are sizes that the kernel was built with. Any other is about the host's use of memory.
const CONSTANT_FIELDS: [&str; 2] = ["Hugepagesize", "VmallocTotal"];

/// The file, which is in the sandbox's directory.
pub(crate) struct Meminfo {
    file: File,
    /// What the file has now.
    text: String,
}

impl Meminfo {
    /// Makes the file for a sandbox that uses none of its `limit` yet.
    pub fn create(sandbox: &Sandbox, limit: u64) -> io::Result<Self> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let mode = Mode::from_raw_mode(0o644);
        let file = File::from(fs::openat(sandbox, MEMINFO_FILE, flags, mode)?);
        // The umask may have cleared some bits, and root's workload is another user.
        fs::fchmod(&file, mode)?;
        let mut meminfo = Self { file, text: String::new() };
        meminfo.update(limit, 0)?;
        Ok(meminfo)
    }

    /// Rewrites the file in place. Each number has a fixed width, so a program that reads meanwhile finds every field.
    pub fn update(&mut self, limit: u64, used: u64) -> io::Result<()> {
        let text = describe(&std::fs::read_to_string("/proc/meminfo")?, limit / 1024, used / 1024);
        if text != self.text {
            self.file.write_all_at(text.as_bytes(), 0)?;
            self.text = text;
        }
        Ok(())
    }
}

/// Returns the fields of the `host`'s file, with the sandbox's numbers. The sizes are in KiB.
fn describe(host: &str, limit: u64, used: u64) -> String {
    let on_host = |name: &str| {
        let value =
            host.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok());
        value.unwrap_or(u64::MAX)
    };
    let total = limit.min(on_host("MemTotal:"));
    let used = used.min(total);
    let available = (total - used).min(on_host("MemAvailable:"));
    let mut text = String::with_capacity(2 * host.len());
    for (name, rest) in host.lines().filter_map(|line| line.split_once(':')) {
        let value = match name {
            "MemTotal" | "CommitLimit" => total,
            "MemFree" | "MemAvailable" => available,
            "Active" | "Active(anon)" | "AnonPages" | "Committed_AS" => used,
            _ if CONSTANT_FIELDS.contains(&name) => on_host(&format!("{name}:")),
            _ => 0,
        };
        let unit = if rest.ends_with("kB") { " kB" } else { "" };
        let _ = writeln!(text, "{name}: {value:>12}{unit}");
    }
    text
}
