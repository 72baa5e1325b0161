//! Snapshots: saved states that have a name.

use std::io;
use std::path::PathBuf;

use gabion_base::{Context, Error, Result};

use crate::record::Saved;
use crate::{Store, names};

impl Store {
    fn snapshot_path(&self, name: &str) -> Result<PathBuf> {
        names::check(name, "snapshot").map(|()| self.root.join(format!("snapshots/{name}.json")))
    }

    pub fn snapshot_names(&self) -> Vec<String> {
        let files = crate::names_in(&self.root.join("snapshots"));
        files.iter().filter_map(|file| Some(file.strip_suffix(".json")?.to_owned())).collect()
    }

    pub fn snapshot(&self, name: &str) -> Result<Saved> {
        let path = self.snapshot_path(name)?;
        match std::fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Err(self.no_snapshot(name)),
            read => read.and_then(|bytes| Ok(serde_json::from_slice(&bytes)?)).cannot_on("read", &path),
        }
    }

    fn no_snapshot(&self, name: &str) -> Error {
        let names = self.snapshot_names();
        let meant = gabion_policy::nearest(name, names.iter().map(String::as_str));
        Error::new(format!("there is no snapshot called {name}")).fix(
            meant.map_or("`gabion snapshots ls` lists them".to_owned(), |meant| {
                format!("did you mean {meant}?")
            }),
        )
    }

    pub fn check_snapshot_name(&self, name: &str, may_replace: bool) -> Result<()> {
        if !self.snapshot_path(name)?.exists() || may_replace {
            return Ok(());
        }
        Err(Error::new(format!("a snapshot called {name} exists")).fix("choose another name, or add --force"))
    }

    /// Its layers reach the disk first.
    pub fn save_snapshot(&self, name: &str, saved: &Saved, may_replace: bool) -> Result<()> {
        let (path, directory) = (self.snapshot_path(name)?, self.root.join("snapshots"));
        let lock = crate::lock(&directory, rustix::fs::FlockOperation::LockExclusive)
            .cannot_on("lock", &directory)?;
        self.check_snapshot_name(name, may_replace)?;
        rustix::fs::syncfs(&lock).cannot_on("sync", &directory)?;
        let bytes = serde_json::to_vec(saved).map_err(io::Error::from);
        bytes.and_then(|bytes| crate::write_durably(&path, &bytes)).cannot_on("write", &path)
    }

    pub fn remove_snapshot(&self, name: &str) -> Result<()> {
        let path = self.snapshot_path(name)?;
        match std::fs::remove_file(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Err(self.no_snapshot(name)),
            removed => removed.cannot_on("remove", &path),
        }
    }
}
