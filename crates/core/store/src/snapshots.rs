//! Reads and writes snapshots, which are saved states that have a name.

use std::io;
use std::path::PathBuf;

use gabion_base::{Context, Error, Result};

use crate::record::SavedState;
use crate::{Store, names};

impl Store {
    fn snapshot_path(&self, name: &str) -> Result<PathBuf> {
        names::check(name, "snapshot")?;
        Ok(self.root.join(format!("snapshots/{name}.json")))
    }

    pub fn snapshot_names(&self) -> Vec<String> {
        let files = crate::names_in(&self.root.join("snapshots"));
        files.iter().filter_map(|file| Some(file.strip_suffix(".json")?.to_owned())).collect()
    }

    pub fn snapshot(&self, name: &str) -> Result<SavedState> {
        let path = self.snapshot_path(name)?;
        match std::fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Err(self.missing_snapshot_error(name)),
            read => read.and_then(|bytes| Ok(serde_json::from_slice(&bytes)?)).cannot_on("read", &path),
        }
    }

    fn missing_snapshot_error(&self, name: &str) -> Error {
        let names = self.snapshot_names();
        let fix = match gabion_policy::nearest(name, names.iter().map(String::as_str)) {
            Some(meant) => format!("did you mean {meant}?"),
            None => "`gabion snapshots ls` lists them".to_owned(),
        };
        Error::new(format!("there is no snapshot called {name}")).fix(fix)
    }

    /// Fails if `name` is not valid, or if it is taken and may not be replaced.
    pub fn check_snapshot_name(&self, name: &str, may_replace: bool) -> Result<()> {
        if !self.snapshot_path(name)?.exists() || may_replace {
            return Ok(());
        }
        Err(Error::new(format!("a snapshot called {name} exists")).fix("choose another name, or add --force"))
    }

    /// Writes a snapshot durably. The filesystem is synced first, so that its layers reach the disk before it does.
    pub fn save_snapshot(&self, name: &str, saved: &SavedState, may_replace: bool) -> Result<()> {
        let path = self.snapshot_path(name)?;
        let directory = self.root.join("snapshots");
        let lock = crate::lock(&directory, rustix::fs::FlockOperation::LockExclusive)
            .cannot_on("lock", &directory)?;
        self.check_snapshot_name(name, may_replace)?;
        rustix::fs::syncfs(&lock).cannot_on("sync", &directory)?;
        let bytes = serde_json::to_vec(saved).map_err(io::Error::from).cannot_on("write", &path)?;
        crate::write_durably(&path, &bytes).cannot_on("write", &path)
    }

    pub fn remove_snapshot(&self, name: &str) -> Result<()> {
        let path = self.snapshot_path(name)?;
        match std::fs::remove_file(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Err(self.missing_snapshot_error(name)),
            removed => removed.cannot_on("remove", &path),
        }
    }
}
