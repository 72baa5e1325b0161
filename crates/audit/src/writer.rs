use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use base64::Engine;
use gabion_base::{Time, text};

use crate::event::{Event, Record};

/// How much of a command's output is kept.
const MAX_OUTPUT: usize = 8 << 20;
/// Past this a sandbox is stopped. No record but output is ever dropped.
pub const MAX_LOG_SIZE: u64 = 1 << 30;

pub struct Writer {
    file: File,
    unwritten: Vec<u8>,
    size: u64,
    /// By the command's process id.
    outputs: BTreeMap<u32, Output>,
}

struct Output {
    /// `None` once it is no longer kept.
    room: Option<usize>,
    /// For each stream, the start of a character that a chunk ended in the middle of.
    partial: BTreeMap<&'static str, Vec<u8>>,
}

impl Writer {
    /// `file` is open for reading and appending. A line that a full disk cut short must not swallow the next.
    pub fn new(file: File) -> Self {
        let (last, mut byte) = (file.metadata().ok().and_then(|about| about.len().checked_sub(1)), [0]);
        let is_torn = last.is_some_and(|last| file.read_exact_at(&mut byte, last).is_ok() && byte != *b"\n");
        Self {
            file,
            unwritten: if is_torn { b"\n".into() } else { Vec::new() },
            size: 0,
            outputs: BTreeMap::new(),
        }
    }

    /// Adds to a log from outside its sandbox's supervisor.
    pub fn append_to(path: &Path, event: Event) -> io::Result<()> {
        let mut writer = Self::new(File::options().read(true).append(true).open(path)?);
        writer.record(event);
        writer.flush()
    }

    /// Takes effect at [`Self::flush`].
    pub fn record(&mut self, event: Event) {
        let _ = text::write_json(&mut self.unwritten, &Record { time: Time::now(), event });
    }

    pub fn output(&mut self, pid: u32, stream: &'static str, data: &[u8]) {
        let output =
            self.outputs.entry(pid).or_insert(Output { room: Some(MAX_OUTPUT), partial: BTreeMap::new() });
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

    /// Unless `is_last`, what the command left running may write more.
    pub fn end_output(&mut self, pid: u32, is_last: bool) {
        let partial = self.outputs.get_mut(&pid).map(|output| std::mem::take(&mut output.partial));
        partial
            .into_iter()
            .flatten()
            .for_each(|(stream, bytes)| self.record_output(pid, stream, bytes, false));
        self.outputs.retain(|known, _| *known != pid || !is_last);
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

    /// What could not be written stays, so the next flush writes it or fails too.
    pub fn flush(&mut self) -> io::Result<()> {
        while !self.unwritten.is_empty() {
            match self.file.write(&self.unwritten) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
                written => self.size += self.unwritten.drain(..written?).len() as u64,
            }
        }
        self.unwritten = Vec::new();
        Ok(())
    }

    pub fn size(&self) -> u64 {
        self.size
    }
}
