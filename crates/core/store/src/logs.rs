//! Where audit trails are kept. They outlive their sandboxes.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::time::Duration;

use gabion_base::{Context, Result};

use crate::Store;

/// The audit trail of the sandbox with this id and name.
pub struct LogFile {
    pub id: String,
    pub name: String,
    pub path: PathBuf,
}

impl LogFile {
    /// Returns the time since the log was last written.
    pub fn age(&self) -> Duration {
        crate::age(&self.path).unwrap_or_default()
    }
}

impl Store {
    pub fn log_path(&self, id: &str, name: &str) -> PathBuf {
        self.root.join(format!("logs/{id}.{name}.jsonl"))
    }

    /// Opens a sandbox's log for reading and appending, and makes it if need be.
    pub fn open_log(&self, id: &str, name: &str) -> Result<File> {
        let path = self.log_path(id, name);
        File::options()
            .read(true)
            .append(true)
            .create(true)
            .mode(0o600)
            .open(&path)
            .cannot_on("open the audit log", &path)
    }

    /// Returns all logs, newest first.
    pub fn logs(&self) -> Vec<LogFile> {
        let parse = |file: String| {
            let (id, name) = file.strip_suffix(".jsonl")?.split_once('.')?;
            Some(LogFile { id: id.to_owned(), name: name.to_owned(), path: self.log_path(id, name) })
        };
        let mut logs: Vec<LogFile> =
            crate::names_in(&self.root.join("logs")).into_iter().filter_map(parse).collect();
        logs.sort_by(|left, right| right.id.cmp(&left.id));
        logs
    }
}
