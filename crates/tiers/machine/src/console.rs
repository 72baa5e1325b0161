//! Keeps the end of what a kernel and its runner have printed, to explain a failure.

use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use gabion_base::channel::{PollSource, wait};
use gabion_base::{Error, ErrorKind, text};
use rustix::event::PollFlags;

const MAX_REASON_LENGTH: usize = 2000;
const MAX_TAIL_SIZE: usize = 16 * MAX_REASON_LENGTH;
/// runsc warns that this call failed. Gabion's own seccomp filter makes it fail, so the warning explains nothing.
const EXPECTED_WARNING: &str = "MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED";
const FAILURE_MARKERS: [&str; 4] = ["cannot ", "panic:", "panic -", "failed:"];

pub(crate) struct Console {
    /// This is `None` once the stream has ended or failed.
    stream: Option<OwnedFd>,
    tail: Vec<u8>,
}

impl Console {
    pub fn new(stream: OwnedFd) -> Self {
        let is_nonblocking = rustix::io::ioctl_fionbio(&stream, true).is_ok();
        Self { stream: if is_nonblocking { Some(stream) } else { None }, tail: Vec::new() }
    }

    pub fn source(&self) -> PollSource<'_> {
        self.stream.as_ref().map(|stream| (stream.as_fd(), PollFlags::IN))
    }

    /// Reads what has been printed, without waiting.
    pub fn read(&mut self) {
        let Some(stream) = &self.stream else { return };
        let mut bytes = vec![0; 64 * 1024];
        match rustix::io::read(stream, &mut bytes) {
            Ok(count @ 1..) => self.tail.extend(&bytes[..count]),
            Err(rustix::io::Errno::AGAIN) => {}
            _ => self.stream = None,
        }
        self.tail.drain(..self.tail.len().saturating_sub(MAX_TAIL_SIZE));
    }

    pub fn contains(&self, text: &str) -> bool {
        String::from_utf8_lossy(&self.tail).contains(text)
    }

    /// Returns the error for a kernel that has ended, with the line of its output that best says why.
    pub fn ended_error(&mut self, kernel: &str) -> Error {
        let reason = self.failure_suffix();
        // runsc and QEMU give no other sign of why they failed than the system's words for the error.
        let kind = if is_about_full_disk(&reason) {
            ErrorKind::OutOfSpace
        } else if reason.contains("no such file") {
            ErrorKind::KernelLacksFile
        } else {
            ErrorKind::KernelEnded
        };
        Error::new(format!("{kernel} has ended{reason}")).with_kind(kind)
    }

    /// Waits briefly for the last output. Returns a colon and the line that best says what went wrong, or an empty string.
    pub fn failure_suffix(&mut self) -> String {
        for _ in 0..10 {
            if self.stream.is_none() {
                break;
            }
            if wait([self.source()], Some(Duration::from_millis(50))).is_ok() {
                self.read();
            }
        }
        let output = String::from_utf8_lossy(&self.tail);
        let lines: Vec<&str> = output
            .lines()
            .map(str::trim)
            .filter(|line| !line.is_empty() && !line.contains(EXPECTED_WARNING))
            .collect();
        let first_failure =
            lines.iter().find(|line| FAILURE_MARKERS.iter().any(|marker| line.contains(marker)));
        let Some(&line) = first_failure.or(lines.last()) else { return String::new() };
        let message = json_message(line).unwrap_or_else(|| line.to_owned());
        format!(": {}", text::escape(message.chars().take(MAX_REASON_LENGTH).collect::<String>()))
    }
}

/// Whether a line of runsc's or QEMU's reports ENOSPC. Go writes that in lower case, and the C library does not.
pub(crate) fn is_about_full_disk(line: &str) -> bool {
    line.to_ascii_lowercase().contains("no space left on device")
}

/// Returns the message of one of runsc's own lines, which are JSON.
fn json_message(line: &str) -> Option<String> {
    let record: serde_json::Value = serde_json::from_str(line).ok()?;
    Some(record["msg"].as_str()?.to_owned())
}
