//! The index of a log: where each event is in the file, and the little that filters need to know about it.

use std::borrow::Cow;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Instant;

use serde::Deserialize;
use serde_json::Value;

use super::blocked::BlockedHosts;
use super::lines::{Block, read_block};
use super::tree::{ProgramId, ProgramTree};

const MAX_EVENTS: usize = 20_000_000;

/// A group of types of event, which the page can hide as a whole.
#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum EventGroup {
    Commands,
    Output,
    Files,
    Network,
    Other,
}

/// What the index has of one event. `offset` and `length` locate its line in the file.
pub struct Entry {
    pub offset: u64,
    pub length: u32,
    /// The program that the event's process was running.
    pub owner: Option<ProgramId>,
    pub group: EventGroup,
    pub is_refused: bool,
}

/// The fields of a record that the index needs.
#[derive(Deserialize)]
struct IndexedFields<'a> {
    #[serde(rename = "type", borrow)]
    kind: Cow<'a, str>,
    pid: Option<u32>,
    ppid: Option<u32>,
    allowed: Option<bool>,
}

impl<'a> IndexedFields<'a> {
    /// Returns `None` if the line is not a record.
    fn parse(line: &'a [u8]) -> Option<Self> {
        let line = std::str::from_utf8(line).ok()?;
        if !line.starts_with('{') {
            return None;
        }
        serde_json::from_str(line).ok()
    }
}

pub struct Index {
    file: File,
    bytes_read: u64,
    pub entries: Vec<Entry>,
    pub tree: ProgramTree,
    pub blocked: BlockedHosts,
    /// The number of lines that were not records, such as one cut short by a full disk.
    pub damaged: usize,
}

impl Index {
    pub fn open(path: &Path) -> io::Result<Self> {
        Ok(Self {
            file: File::open(path)?,
            bytes_read: 0,
            entries: Vec::new(),
            tree: ProgramTree::default(),
            blocked: BlockedHosts::default(),
            damaged: 0,
        })
    }

    /// Indexes more of the log until the deadline, and at least one block. Returns whether there is no more to read for now.
    pub fn advance(&mut self, deadline: Instant) -> io::Result<bool> {
        while !self.is_full() {
            match read_block(&self.file, self.bytes_read)? {
                Block::End => break,
                // These bytes are skipped, and the end of their line then counts as damaged.
                Block::Overlong(length) => self.bytes_read += length as u64,
                Block::Lines(bytes) => {
                    let mut start = 0;
                    for end in memchr::memchr_iter(b'\n', &bytes) {
                        self.add(&bytes[start..end], self.bytes_read + start as u64);
                        start = end + 1;
                    }
                    self.bytes_read += bytes.len() as u64;
                }
            }
            if Instant::now() >= deadline {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn add(&mut self, line: &[u8], offset: u64) {
        let Some(IndexedFields { kind, pid, ppid, allowed }) = IndexedFields::parse(line) else {
            self.damaged += 1;
            return;
        };
        let group = match &*kind {
            "exec" | "exit" => EventGroup::Commands,
            "output" => EventGroup::Output,
            "file" => EventGroup::Files,
            "dns" | "connect" | "http" => EventGroup::Network,
            _ => EventGroup::Other,
        };
        match (&*kind, pid) {
            ("exec", Some(pid)) => self.tree.add(self.entries.len(), pid, ppid.unwrap_or(0)),
            ("connect" | "http", _) => self.blocked.record_attempt(line, allowed == Some(true)),
            ("lifecycle", _) => {
                let record: Value = serde_json::from_slice(line).unwrap_or_default();
                if record["event"] == "started" {
                    self.tree.forget_processes();
                }
                self.blocked.record_lifecycle(&record);
            }
            _ => {}
        }
        let owner = pid.and_then(|pid| self.tree.program_of(pid));
        let is_refused = allowed == Some(false);
        self.entries.push(Entry { offset, length: line.len() as u32, owner, group, is_refused });
    }

    pub fn is_full(&self) -> bool {
        self.entries.len() >= MAX_EVENTS
    }

    /// Returns the share of the file that has been indexed, from 0 to 1.
    pub fn progress(&self) -> f64 {
        let size = self.file.metadata().map_or(0, |metadata| metadata.len());
        self.bytes_read as f64 / size.max(self.bytes_read).max(1) as f64
    }

    /// Reads the bytes from the first of these entries to the end of the last.
    pub fn bytes(&self, entries: &[Entry]) -> io::Result<Vec<u8>> {
        let (Some(first), Some(last)) = (entries.first(), entries.last()) else { return Ok(Vec::new()) };
        let mut bytes = vec![0; (last.offset - first.offset) as usize + last.length as usize];
        self.file.read_exact_at(&mut bytes, first.offset)?;
        Ok(bytes)
    }

    /// Reads the event with this number. Returns null if there is none, or if it is nested too deeply to parse.
    pub fn record(&self, number: usize) -> io::Result<Value> {
        let entry = self.entries.get(number).map_or(&[][..], std::slice::from_ref);
        Ok(serde_json::from_slice(&self.bytes(entry)?).unwrap_or_default())
    }
}
