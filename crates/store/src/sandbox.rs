//! A sandbox's directory. Whoever runs, applies or removes the sandbox holds a lock on it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::Duration;

use gabion_base::{Context, Error, Result, text, tree};
use rustix::fs::{self, FlockOperation, Mode};
use rustix::io::Errno;

use crate::record::Record;
use crate::{Discarded, Store, names};

const RECORD: &str = "record.json";

pub struct Sandbox {
    pub name: String,
    path: PathBuf,
    directory: OwnedFd,
}

impl Store {
    /// Claims a name, and returns the sandbox locked, with its id.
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
            return Ok((sandbox, crate::unique()));
        }
        let name = name.unwrap_or_default();
        Err(Error::new(format!("a sandbox called {name} exists"))
            .fix(format!("choose another name, or remove it: gabion rm {name}")))
    }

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

    fn sandbox_names(&self) -> Vec<String> {
        crate::names_in(&self.root.join("sandboxes"))
    }

    pub fn sandboxes(&self) -> impl Iterator<Item = Sandbox> {
        self.sandbox_names().into_iter().filter_map(|name| self.sandbox(&name).ok())
    }

    /// The caller holds the lock.
    pub fn discard_sandbox(&self, sandbox: &Sandbox) -> Result<Discarded> {
        self.discard(&sandbox.path).cannot_on("remove", &sandbox.path)
    }
}

impl Sandbox {
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The listing of the project as the sandbox found it.
    pub fn survey_path(&self) -> PathBuf {
        self.path.join("survey")
    }

    pub fn age(&self) -> Duration {
        crate::age(&self.path).unwrap_or_default()
    }

    /// False if another process has the sandbox, or has removed it.
    pub fn try_lock(&self) -> bool {
        let inode = |stat: fs::Stat| stat.st_ino;
        fs::flock(&self.directory, FlockOperation::NonBlockingLockExclusive).is_ok()
            && fs::stat(&self.path).map(inode) == fs::fstat(&self.directory).map(inode)
    }

    pub fn unlock(&self) {
        let _ = fs::flock(&self.directory, FlockOperation::Unlock);
    }

    /// Whether another process holds the lock.
    pub fn is_locked(&self) -> bool {
        let probe = tree::open_dir(&self.directory, "");
        probe.and_then(|probe| fs::flock(probe, FlockOperation::NonBlockingLockShared))
            == Err(Errno::WOULDBLOCK)
    }

    /// `None` while the sandbox is being made, or if that was cut short.
    pub fn record(&self) -> Result<Option<Record>> {
        let parsed = match tree::read(&self.directory, RECORD, u64::MAX) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            read => read.and_then(|bytes| Ok(serde_json::from_slice(&bytes)?)),
        };
        parsed.map(Some).cannot_on("read", self.path.join(RECORD)).map_err(|error| {
            error.fix(format!(
                "its changes are in {}; `gabion rm --force {}` deletes them",
                text::path(&self.path),
                self.name
            ))
        })
    }

    pub fn save(&self, record: &Record) -> Result<()> {
        let path = self.path.join(RECORD);
        let bytes = serde_json::to_vec(record).map_err(io::Error::from);
        bytes.and_then(|bytes| crate::write_atomically(&path, &bytes)).map(drop).cannot_on("write", &path)
    }
}

impl AsFd for Sandbox {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.directory.as_fd()
    }
}
