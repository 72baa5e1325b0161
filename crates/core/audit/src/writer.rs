//! Appends records to an audit log, and limits how much of each command's output it keeps.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use base64::Engine;
use gabion_base::{Time, text};

use crate::event::{Event, Record};

/// How many bytes of one command's output are kept.
const MAX_OUTPUT: usize = 8 << 20;
/// A sandbox whose log grows past this size is stopped, because no record but output is ever dropped.
pub const MAX_LOG_SIZE: u64 = 1 << 30;

/// Buffers records, and appends them to a log when it is flushed.
pub struct Writer {
    file: File,
    unwritten: Vec<u8>,
    size: u64,
    /// The state of each command's output, by the command's process id.
    outputs: BTreeMap<u32, OutputState>,
}

struct OutputState {
    /// How many more bytes may be kept, or `None` once the output has been truncated.
    room: Option<usize>,
    /// For each stream, the start of a character that a chunk ended in the middle of.
    partial: BTreeMap<&'static str, Vec<u8>>,
}

impl Writer {
    /// Takes a log that is open for reading and appending.
    pub fn new(file: File) -> Self {
        // A line that a full disk cut short must not swallow the next record, so it is ended first.
        let unwritten = if ends_mid_line(&file) { b"\n".into() } else { Vec::new() };
        Self { file, unwritten, size: 0, outputs: BTreeMap::new() }
    }

    /// Appends one event to a log, for a process other than the sandbox's supervisor.
    pub fn append_to(path: &Path, event: Event) -> io::Result<()> {
        let mut writer = Self::new(File::options().read(true).append(true).open(path)?);
        writer.record(event);
        writer.flush()
    }

    /// Buffers an event with the current time. [`Self::flush`] writes it.
    pub fn record(&mut self, event: Event) {
        let _ = text::write_json(&mut self.unwritten, &Record { time: Time::now(), event });
    }

    /// Records a chunk of a command's output. A character that is split between two chunks is recorded whole,
    /// with the second.
    pub fn output(&mut self, pid: u32, stream: &'static str, data: &[u8]) {
        let output = self
            .outputs
            .entry(pid)
            .or_insert(OutputState { room: Some(MAX_OUTPUT), partial: BTreeMap::new() });
        let Some(room) = output.room else { return };
        output.room = room.checked_sub(data.len());
        let mut bytes = output.partial.remove(stream).unwrap_or_default();
        bytes.extend(&data[..data.len().min(room)]);
        if let Err(error) = std::str::from_utf8(&bytes)
            && error.error_len().is_none()
            && output.room.is_some()
        {
            output.partial.insert(stream, bytes.split_off(error.valid_up_to()));
        }
        let truncated = output.room.is_none();
        self.record_output(pid, stream, bytes, truncated);
    }

    /// Records the incomplete characters that a command's output ended with. Unless `is_last` is set,
    /// processes that the command left running may write more, so its limit stays in force.
    pub fn end_output(&mut self, pid: u32, is_last: bool) {
        if let Some(output) = self.outputs.get_mut(&pid) {
            for (stream, bytes) in std::mem::take(&mut output.partial) {
                self.record_output(pid, stream, bytes, false);
            }
        }
        if is_last {
            self.outputs.remove(&pid);
        }
    }

    fn record_output(&mut self, pid: u32, stream: &str, bytes: Vec<u8>, truncated: bool) {
        let (text, base64) = match String::from_utf8(bytes) {
            Ok(text) => (text, None),
            Err(error) => {
                let exact = base64::engine::general_purpose::STANDARD.encode(error.as_bytes());
                (String::from_utf8_lossy(error.as_bytes()).into_owned(), Some(exact))
            }
        };
        if truncated || !text.is_empty() {
            self.record(Event::Output { pid, stream: stream.to_owned(), text, base64, truncated });
        }
    }

    /// Writes the buffered records. Whatever could not be written stays in the buffer, so the next flush
    /// writes it or fails too.
    pub fn flush(&mut self) -> io::Result<()> {
        while !self.unwritten.is_empty() {
            match self.file.write(&self.unwritten) {
                Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
                Ok(count) => {
                    self.unwritten.drain(..count);
                    self.size += count as u64;
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        self.unwritten = Vec::new();
        Ok(())
    }

    /// Returns how many bytes this writer has written.
    pub fn size(&self) -> u64 {
        self.size
    }
}

/// Whether the file's last byte can be read and is not a newline.
fn ends_mid_line(file: &File) -> bool {
    let Ok(metadata) = file.metadata() else { return false };
    let Some(last_offset) = metadata.len().checked_sub(1) else { return false };
    let mut byte = [0];
    match file.read_exact_at(&mut byte, last_offset) {
        Ok(()) => byte != *b"\n",
        Err(_) => false,
    }
}
