//! A sandbox's directory. Its supervisor holds a lock on it, and so does whoever changes it while it is stopped.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::Duration;

use gabion_base::{Context, Error, Result, text, tree};
use rustix::fs::{self, FlockOperation, Mode, OFlags};
use rustix::io::Errno;

use crate::record::Record;
use crate::{Discarded, Store, names};

/// The subdirectory of a sandbox's directory into which its memory is written, on the way to a layer.
pub const MEMORY_DIRECTORY: &str = "memory";
/// The directory in a sandbox's directory with a link to the log of each descendant that it has had, so that those logs
/// count against its disk.
pub const FAMILY_DIRECTORY: &str = "family";
/// The layer in a child's directory with what the child has applied to its parent.
pub const HANDED_OVER_DIRECTORY: &str = "handed-over";
const RECORD_FILE: &str = "record.json";
const SHOWN_FILE: &str = "shown";

/// A sandbox's open directory.
pub struct Sandbox {
    pub name: String,
    path: PathBuf,
    directory: OwnedFd,
}

/// The lock of a command that is applying, saving or restarting a sandbox. It is empty if its file could not be made.
pub struct BusyLock(#[allow(dead_code)] Option<OwnedFd>);

fn name_taken_error(name: &str) -> Error {
    Error::new(format!("a sandbox called {name} exists"))
        .fix(format!("choose another name, or remove it: gabion rm {name}"))
}

impl Store {
    /// Claims `name`, or else a generated name. Returns the new sandbox, locked, with its id.
    pub fn create_sandbox(&self, name: Option<&str>) -> Result<(Sandbox, String)> {
        for attempt in 0.. {
            let chosen = name.map_or_else(|| names::generate(attempt), str::to_owned);
            names::check_name(&chosen)?;
            let path = self.root.join("sandboxes").join(&chosen);
            match fs::mkdir(&path, Mode::RWXU) {
                Err(Errno::EXIST) if name.is_none() => continue,
                Err(Errno::EXIST) => break,
                made => made.cannot_on("make", &path)?,
            }
            let sandbox = self.sandbox(&chosen)?;
            fs::flock(&sandbox.directory, FlockOperation::LockExclusive).cannot_on("lock", &path)?;
            return Ok((sandbox, crate::unique_id()));
        }
        Err(name_taken_error(name.unwrap_or_default()))
    }

    /// Fails if `name` is not valid, or if a sandbox has it.
    pub fn check_free(&self, name: &str) -> Result<()> {
        names::check_name(name)?;
        if self.root.join("sandboxes").join(name).exists() { Err(name_taken_error(name)) } else { Ok(()) }
    }

    /// Opens a sandbox. If there is none of that name, the error suggests a similar name.
    pub fn sandbox(&self, name: &str) -> Result<Sandbox> {
        names::check_name(name)?;
        let path = self.root.join("sandboxes").join(name);
        match tree::open_root(&path) {
            Err(Errno::NOENT) => {
                let names = self.sandbox_names();
                let fix = match gabion_policy::nearest(name, names.iter().map(String::as_str)) {
                    Some(meant) => format!("did you mean {meant}?"),
                    None => "`gabion ls --all` lists them; one that changed nothing is not kept".to_owned(),
                };
                Err(Error::new(format!("there is no sandbox called {name}")).fix(fix))
            }
            opened => {
                Ok(Sandbox { name: name.to_owned(), directory: opened.cannot_on("open", &path)?, path })
            }
        }
    }

    /// Opens a sandbox's directory at any path, such as one that was set aside.
    pub fn sandbox_at(&self, path: &Path, name: &str) -> Option<Sandbox> {
        Some(Sandbox { name: name.to_owned(), directory: tree::open_root(path).ok()?, path: path.to_owned() })
    }

    /// Brings back a directory that was set aside, under `name` if that is free. Returns its name.
    pub fn restore_sandbox(&self, from: &Path, name: &str) -> Result<String> {
        let mut names = std::iter::once(name.to_owned()).chain((0..).map(names::generate));
        loop {
            let name = names.next().unwrap_or_default();
            let to = self.root.join("sandboxes").join(&name);
            match fs::renameat_with(fs::CWD, from, fs::CWD, to, fs::RenameFlags::NOREPLACE) {
                Err(Errno::EXIST) => {}
                moved => {
                    moved.cannot_on("move", from)?;
                    return Ok(name);
                }
            }
        }
    }

    /// Like [`Self::sandbox`], but does not search for a similar name.
    pub fn sandbox_if_there(&self, name: &str) -> Option<Sandbox> {
        names::check_name(name).ok()?;
        self.sandbox_at(&self.root.join("sandboxes").join(name), name)
    }

    /// Whether a sandbox has this name. The answer is yes when that cannot be found out.
    pub fn has_sandbox(&self, name: &str) -> bool {
        names::check_name(name).is_ok() && self.root.join("sandboxes").join(name).try_exists().unwrap_or(true)
    }

    pub fn sandbox_names(&self) -> Vec<String> {
        crate::names_in(&self.root.join("sandboxes"))
    }

    pub fn sandboxes(&self) -> impl Iterator<Item = Sandbox> {
        self.sandbox_names().into_iter().filter_map(|name| self.sandbox(&name).ok())
    }

    /// Moves a sandbox's directory into the trash. The caller holds the sandbox's lock.
    pub fn discard_sandbox(&self, sandbox: &Sandbox) -> Result<Discarded> {
        self.discard(&sandbox.path).cannot_on("remove", &sandbox.path)
    }
}

impl Sandbox {
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Returns the path of the listing of the project as the sandbox found it.
    pub fn survey_path(&self, epoch: u32) -> PathBuf {
        self.path.join(if epoch == 0 { "survey".to_owned() } else { format!("survey-{epoch}") })
    }

    /// Returns the path of the ledger, which says what the changes are based on where that is not the survey.
    pub fn ledger_path(&self, epoch: u32) -> PathBuf {
        self.path.join(format!("ledger-{epoch}"))
    }

    /// From format 2: copies of the project's files as they were at the survey.
    pub fn bases_path(&self, record: &Record) -> PathBuf {
        self.path.join(format!("bases-{}", record.since.0))
    }

    /// Returns a path to the supervisor's socket that is short however long the state directory's is.
    pub fn socket_path(&self) -> PathBuf {
        Path::new(&tree::proc_path(&self.directory)).join("socket")
    }

    /// Waits for any other command that is applying, saving or restarting it, and keeps the next one waiting.
    pub fn occupy(&self) -> Result<BusyLock> {
        // A full disk must not keep the sandbox from being removed.
        let Ok(file) = self.open_busy_file() else { return Ok(BusyLock(None)) };
        rustix::io::retry_on_intr(|| fs::flock(&file, FlockOperation::LockExclusive))
            .cannot_on("lock", &self.path)?;
        if !self.is_in_place() {
            return Err(Error::new(format!("{} was removed meanwhile", self.name)));
        }
        Ok(BusyLock(Some(file)))
    }

    /// Like [`Self::occupy`], but returns `None` where that would wait.
    pub fn try_to_occupy(&self) -> Option<BusyLock> {
        let Ok(file) = self.open_busy_file() else { return Some(BusyLock(None)) };
        fs::flock(&file, FlockOperation::NonBlockingLockExclusive).ok()?;
        Some(BusyLock(Some(file)))
    }

    fn open_busy_file(&self) -> rustix::io::Result<OwnedFd> {
        let flags = OFlags::RDONLY | OFlags::CREATE | OFlags::CLOEXEC;
        fs::openat(&self.directory, "busy", flags, Mode::RUSR | Mode::WUSR)
    }

    /// Whether some command has the sandbox occupied.
    pub fn is_busy(&self) -> bool {
        is_locked_exclusively(tree::open_file(&self.directory, "busy"))
    }

    /// Whether the sandbox's path still leads to the directory that was opened.
    pub fn is_in_place(&self) -> bool {
        let inode = |stat: fs::Stat| stat.st_ino;
        fs::stat(&self.path).map(inode) == fs::fstat(&self.directory).map(inode)
    }

    /// Removes the directories, surveys and ledgers that `record` no longer names. The caller holds the lock.
    pub fn tidy(&self, record: &Record) {
        let uppers = record.areas.iter().filter_map(|area| area.upper.as_ref());
        let uppers = uppers.chain(record.freezing.iter().map(|(upper, _)| upper));
        let mut needed: Vec<PathBuf> =
            uppers.filter_map(|upper| upper.0.iter().next().map(PathBuf::from)).collect();
        needed.extend(
            [RECORD_FILE, FAMILY_DIRECTORY, HANDED_OVER_DIRECTORY, SHOWN_FILE, "busy", "copies", "socket"]
                .map(PathBuf::from),
        );
        let files = [self.survey_path(record.epoch), self.ledger_path(record.epoch), self.bases_path(record)];
        needed.extend(files.iter().filter_map(|path| path.file_name().map(PathBuf::from)));
        for name in crate::names_in(&self.path).iter().map(Path::new) {
            if !needed.iter().any(|needed| needed == name) {
                let _ = tree::remove(&self.directory, name.as_os_str());
            }
        }
    }

    /// Returns the file that says which versions of the sandbox's changes `diff` has shown on a terminal.
    pub fn shown_path(&self) -> PathBuf {
        self.path.join(SHOWN_FILE)
    }

    /// Returns the time since the sandbox's directory was last changed.
    pub fn age(&self) -> Duration {
        crate::age(&self.path).unwrap_or_default()
    }

    /// Takes the sandbox's lock. Returns false if another process has the lock, or has removed the sandbox.
    pub fn try_lock(&self) -> bool {
        fs::flock(&self.directory, FlockOperation::NonBlockingLockExclusive).is_ok() && self.is_in_place()
    }

    pub fn unlock(&self) {
        let _ = fs::flock(&self.directory, FlockOperation::Unlock);
    }

    /// Whether another process holds the lock.
    pub fn is_locked(&self) -> bool {
        is_locked_exclusively(tree::open_dir(&self.directory, ""))
    }

    /// Reads the record. Returns `None` while the sandbox is being made, or if that was cut short.
    pub fn record(&self) -> Result<Option<Record>> {
        let parsed = match tree::read(&self.directory, RECORD_FILE, u64::MAX) {
            Err(error) if error.kind() == io::ErrorKind::NotFound && !self.has_lost_record() => {
                return Ok(None);
            }
            read => read.and_then(|bytes| Ok(serde_json::from_slice(&bytes)?)),
        };
        parsed.map(Some).cannot_on("read", self.path.join(RECORD_FILE)).map_err(|error| {
            error.fix(format!(
                "its changes are in {}; `gabion rm --force {}` deletes them",
                text::path(&self.path),
                self.name
            ))
        })
    }

    /// No command starts before its record is written, so changes without a record mean that the record was lost.
    fn has_lost_record(&self) -> bool {
        let has_changes = |name: &String| {
            name.starts_with("changes-") && !crate::names_in(&self.path.join(name)).is_empty()
        };
        crate::names_in(&self.path).iter().any(has_changes)
            && !self.path.join(RECORD_FILE).exists()
            && self.is_in_place()
    }

    /// Replaces the record atomically, without syncing it.
    pub fn save(&self, record: &Record) -> Result<()> {
        let path = self.path.join(RECORD_FILE);
        let bytes = serde_json::to_vec(record).map_err(io::Error::from).cannot_on("write", &path)?;
        crate::write_atomically(&path, &bytes).cannot_on("write", &path)?;
        Ok(())
    }

    /// Replaces the record so that it survives a crash of the machine.
    pub fn save_durably(&self, record: &Record) -> Result<()> {
        let path = self.path.join(RECORD_FILE);
        let bytes = serde_json::to_vec(record).map_err(io::Error::from).cannot_on("write", &path)?;
        crate::write_durably(&path, &bytes).cannot_on("write", &path)
    }
}

impl AsFd for Sandbox {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.directory.as_fd()
    }
}

/// Tests a newly opened descriptor, since `flock(2)` sets a lock only against other open file descriptions.
fn is_locked_exclusively(opened: rustix::io::Result<impl AsFd>) -> bool {
    let probed = opened.and_then(|file| fs::flock(file, FlockOperation::NonBlockingLockShared));
    probed == Err(Errno::WOULDBLOCK)
}
