//! A build's log. Each line is an entry in JSON, in the form that the SDKs take.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;

use gabion_base::{Context, Result, Time, text};
use gabion_http::to_json;
use gabion_protocol::key::Key;
use gabion_store::Store;
use serde::{Deserialize, Serialize};

use crate::keys;
use crate::records::json_table;

const MAX_SIZE: usize = 4 << 20;

#[derive(Serialize, Deserialize)]
pub(super) struct LogEntry {
    /// The time in the form of RFC 3339.
    timestamp: String,
    pub level: String,
    pub message: String,
}

fn path(store: &Store, key: &Key, build: &str) -> PathBuf {
    keys::directory(store, key, "templates").join(format!("{build}.log"))
}

pub(super) fn remove(store: &Store, key: &Key, build: &str) {
    let _ = std::fs::remove_file(path(store, key, build));
}

pub(super) fn read(store: &Store, key: &Key, build: &str) -> impl Iterator<Item = LogEntry> + use<> {
    let lines = File::open(path(store, key, build)).into_iter().flat_map(|file| BufReader::new(file).lines());
    lines.map_while(|line| serde_json::from_str(&line.ok()?).ok())
}

pub(super) struct BuildLog {
    file: File,
    size: usize,
    /// Whether an entry has been written since the log became full.
    is_truncated: bool,
}

impl BuildLog {
    pub fn begin(store: &Store, key: &Key, build: &str) -> Result<Self> {
        json_table::make_directory(&keys::directory(store, key, "templates"))?;
        File::create(path(store, key, build))
            .map(|file| Self { file, size: 0, is_truncated: false })
            .cannot("write the build's log")
    }

    /// Appends an entry. The message is escaped, since the SDKs print it. A full log takes no more `info` entries.
    pub fn add(&mut self, level: &str, mut message: &str) {
        let is_full = self.size >= MAX_SIZE;
        if is_full && level == "info" {
            if self.is_truncated {
                return;
            }
            message = "the log has reached 4 MiB, and the rest is left out";
        }
        let entry = LogEntry {
            timestamp: Time::now().to_string(),
            level: level.to_owned(),
            message: text::escape(message),
        };
        let line = format!("{}\n", to_json(entry));
        self.is_truncated = is_full;
        self.size += line.len();
        let _ = self.file.write_all(line.as_bytes());
    }
}
