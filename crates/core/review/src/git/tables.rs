//! Changes the refs of a repository that keeps them in a reftable. Each change is one more table on the stack, which
//! git compacts at its next write.

use std::ffi::OsStr;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use gabion_base::{Time, entry, tree};
use gabion_survey::git_refs::{self, STASH, TAGS};
use gabion_survey::reftable::{self, LogEntry, Sections, Tables, Update};
use rustix::fs::{self, Mode};

use super::lock::Lock;
use super::step::{RepositoryWriter, resolve_ref_value};

/// Changes to reflogs: a ref's name, the number of an update, and the entry for it or `None` to delete that.
type LogEdits<'a> = Vec<(&'a str, u64, Option<LogEntry>)>;

impl RepositoryWriter<'_> {
    pub(super) fn set_ref_in_tables(
        &self,
        directory: BorrowedFd<'_>,
        common: BorrowedFd<'_>,
        name: &str,
        old: Option<&str>,
        new: Option<&str>,
    ) -> io::Result<()> {
        if git_refs::read_ref(directory, name).as_deref() == new {
            return Ok(());
        }
        let resolve = |value: &str| resolve_ref_value(common, value);
        self.add_table(directory, name, |tables| {
            if tables.refs.get(name).map(String::as_str) != old {
                return Err(io::Error::other("it has moved meanwhile"));
            }
            let mut logs = LogEdits::new();
            if new.is_none() {
                let updates = tables.logs.get(name).into_iter().flat_map(|log| log.keys());
                logs.extend(updates.map(|update| (name, *update, None)));
            } else if let Some(commit) = new.and_then(resolve)
                && !name.starts_with(TAGS)
            {
                let entry = log_entry(old.and_then(resolve), commit, self.reason);
                if tables.refs.get("HEAD") == Some(&format!("ref: {name}")) {
                    logs.push(("HEAD", tables.last_update + 1, Some(entry.clone())));
                }
                logs.push((name, tables.last_update + 1, Some(entry)));
            }
            Ok((new.map(str::to_owned), logs))
        })
    }

    /// Adds a stash with this message, or without one removes it. The list of stashes is the log of their ref.
    pub(super) fn set_stash_in_tables(
        &self,
        common: BorrowedFd<'_>,
        id: &str,
        message: Option<&String>,
    ) -> io::Result<()> {
        if git_refs::read_stashes(common).iter().any(|known| known == id) == message.is_some() {
            return Ok(());
        }
        self.add_table(common, STASH, |tables| {
            if let Some(message) = message {
                let entry = log_entry(tables.refs.get(STASH).cloned(), id.to_owned(), message);
                return Ok((Some(id.to_owned()), vec![(STASH, tables.last_update + 1, Some(entry))]));
            }
            let mut latest = None;
            let mut logs = LogEdits::new();
            for (update, entry) in tables.logs.get(STASH).into_iter().flatten() {
                if entry.new == id {
                    logs.push((STASH, *update, None));
                } else if entry.new.bytes().any(|digit| digit != b'0') {
                    latest = Some(entry.new.clone());
                }
            }
            Ok((latest, logs))
        })
    }

    /// Adds a table that changes the ref `name`. `decide` is given the stack while that is locked, and returns the
    /// ref's new value and the changes to the logs.
    pub(super) fn add_table<'n>(
        &self,
        directory: BorrowedFd<'_>,
        name: &'n str,
        decide: impl FnOnce(&Tables) -> io::Result<(Option<String>, LogEdits<'n>)>,
    ) -> io::Result<()> {
        let (lock, file) = Lock::take(directory, Path::new(reftable::LIST), self.tag)?;
        let tables = git_refs::read_tables(directory, Sections::RefsAndLogs);
        let tables = tables.ok_or_else(|| io::Error::other("its reftable is damaged"))?;
        let (value, logs) = decide(&tables)?;
        let uses_sha256 =
            tables.uses_sha256 || git_refs::uses_sha256(&git_refs::read_list(directory, "config"));
        let update =
            Update { number: tables.last_update + 1, uses_sha256, name, value: value.as_deref(), logs };

        // Git ignores a table that the list does not name, and its `gc` removes one that a kill has left.
        let table_name = update.file_name(Time::now().0 as u32);
        let slot = (lock.parent.as_fd(), OsStr::new(&table_name));
        let parent_stat = fs::fstat(&lock.parent)?;
        let mut table = entry::create(slot)?;
        entry::set_owner(slot, entry::owner(&parent_stat))?;
        fs::fchmod(&table, Mode::from_raw_mode(parent_stat.st_mode & 0o666))?;
        table.write_all(&update.encode()?)?;
        table.sync_all()?;
        let list = tree::read(directory, reftable::LIST, reftable::MAX_SIZE)?;
        lock.commit(file, &[&list[..], table_name.as_bytes(), b"\n"].concat())
    }
}

fn log_entry(old: Option<String>, new: String, message: &str) -> LogEntry {
    let old = old.unwrap_or_else(|| "0".repeat(new.len()));
    let seconds = Time::now().timespec().tv_sec as u64;
    LogEntry { old, new, seconds, message: message.into() }
}
