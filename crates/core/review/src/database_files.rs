//! Recognizes the files that make up a database, and whether a process of the host is using one.

use std::ffi::OsStr;
use std::io::Read;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use gabion_base::tree;
use gabion_jail::sys;

use crate::content;

/// What SQLite, DuckDB and LMDB add to a database's name for the files beside it.
const SIDE_FILE_SUFFIXES: [&str; 5] = ["-wal", "-shm", "-journal", ".wal", "-lock"];
/// A directory that has all the files of one of these sets is one database: LMDB, LevelDB, RocksDB, MongoDB, PostgreSQL
/// or MySQL.
pub(crate) const DIRECTORY_MARKERS: [&[&str]; 5] = [
    &["data.mdb", "lock.mdb"],
    &["CURRENT", "LOCK"],
    &["WiredTiger", "WiredTiger.turtle"],
    &["PG_VERSION", "pg_wal"],
    &["ibdata1"],
];

/// A database that one or more of the changed files belong to.
#[derive(Debug, PartialEq, Eq)]
pub struct Database {
    /// The database's main file, or its directory.
    pub path: PathBuf,
    pub is_directory: bool,
    /// The host has changed one of its files that the sandbox has not, so the sandbox's changes alone cannot replace
    /// it.
    pub(crate) has_host_only_change: bool,
}

impl Database {
    /// Whether `path` is one of the database's files.
    pub fn holds(&self, path: &Path) -> bool {
        if self.is_directory {
            path.starts_with(&self.path)
        } else {
            files_of(&self.path).any(|file| file == path)
        }
    }
}

/// Returns the main file of the database that `path` would be a side file of.
pub(crate) fn main_file_of(path: &Path) -> Option<PathBuf> {
    let name = path.file_name()?.as_bytes();
    let stem = SIDE_FILE_SUFFIXES.iter().find_map(|ending| name.strip_suffix(ending.as_bytes()))?;
    if stem.is_empty() { None } else { Some(path.with_file_name(OsStr::from_bytes(stem))) }
}

/// Returns the main file, and then each side file that it could have.
pub(crate) fn files_of(main: &Path) -> impl Iterator<Item = PathBuf> {
    [""].into_iter().chain(SIDE_FILE_SUFFIXES).map(|ending| {
        let mut path = main.as_os_str().to_owned();
        path.push(ending);
        PathBuf::from(path)
    })
}

/// Whether a directory is one database. `has` says whether the directory has an entry of a given name.
pub(crate) fn is_database_directory(has: impl Fn(&str) -> bool) -> bool {
    DIRECTORY_MARKERS.iter().any(|marks| marks.iter().all(|mark| has(mark)))
}

/// Whether the file only coordinates the processes that have a database open, or is an empty log.
pub(crate) fn holds_no_data(path: &Path, database: &Path, size: u64) -> bool {
    let name = path.file_name().unwrap_or_default().as_bytes();
    let is_beside = main_file_of(path).is_some_and(|main| main == database);
    name == b"lock.mdb" || (is_beside && (size == 0 || name.ends_with(b"-shm") || name.ends_with(b"-lock")))
}

/// Whether a process of the host has the file open for writing, or locked. Replacing it would leave that process at
/// work on a file that nobody else sees.
pub(crate) fn is_in_use(project: BorrowedFd<'_>, path: &Path) -> bool {
    tree::open_file(project, path)
        .is_ok_and(|file| sys::is_open_for_writing(file.as_fd()) || sys::is_locked(file.as_fd()))
}

/// Whether a file could be a database's main file, which starts with a binary header or is still empty.
pub(crate) fn is_database_file(root: BorrowedFd<'_>, path: &Path) -> bool {
    let Ok(file) = tree::open_file(root, path) else { return false };
    let mut start = Vec::new();
    if file.take(512).read_to_end(&mut start).is_err() {
        return false;
    }
    start.is_empty() || content::is_binary(&start)
}
