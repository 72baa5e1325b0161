//! Reads the records of an audit log.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use crate::event::Record;

/// Reads a log that may still be growing.
pub struct Reader {
    file: BufReader<File>,
    /// The start of a line whose end has not been written yet.
    line: Vec<u8>,
    /// How many lines were skipped because they were not records, such as one cut short by a full disk.
    pub damaged: usize,
}

impl Reader {
    pub fn open(path: &Path) -> io::Result<Self> {
        Ok(Self { file: BufReader::new(File::open(path)?), line: Vec::new(), damaged: 0 })
    }

    /// Returns the next record, or `None` at the end of what has been written so far.
    pub fn next_record(&mut self) -> io::Result<Option<Record>> {
        loop {
            self.file.read_until(b'\n', &mut self.line)?;
            if !self.line.ends_with(b"\n") {
                return Ok(None);
            }
            let parsed = serde_json::from_slice(&self.line);
            self.line.clear();
            match parsed {
                Ok(record) => return Ok(Some(record)),
                Err(_) => self.damaged += 1,
            }
        }
    }
}
