//! Stores the server's own records, as a directory of JSON files for each kind.

use std::io;
use std::marker::PhantomData;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use gabion_base::{Context, Result};
use gabion_http::observe;
use gabion_protocol::ids::is_id;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// A directory in which each record of type `T` is a file `ID.json`.
pub struct JsonTable<T>(PathBuf, PhantomData<T>);

/// Makes a directory and its parents, which only their owner can use.
pub fn make_directory(path: &Path) -> Result<()> {
    std::fs::DirBuilder::new().recursive(true).mode(0o700).create(path).cannot_on("make", path)
}

/// Writes a file, or removes it if `content` is `None`. The change has reached the disk when this returns.
pub fn set_file(directory: &Path, name: &str, content: Option<&str>) -> Result<()> {
    make_directory(directory)?;
    let path = directory.join(name);
    match content {
        Some(content) => gabion_store::write_durably(&path, content.as_bytes()).cannot_on("write", path),
        None if !path.exists() => Ok(()),
        None => {
            std::fs::remove_file(&path).cannot_on("remove", &path)?;
            let directory = std::fs::File::open(directory).cannot_on("remove", &path)?;
            directory.sync_all().cannot_on("remove", &path)
        }
    }
}

impl<T: Serialize + DeserializeOwned> JsonTable<T> {
    pub fn at(path: PathBuf) -> Self {
        Self(path, PhantomData)
    }

    fn path(&self, id: &str) -> PathBuf {
        self.0.join(format!("{id}.json"))
    }

    /// Reads a record. An invalid id is treated as one that has no record.
    pub fn get(&self, id: &str) -> Result<Option<T>> {
        if !is_id(id) {
            return Ok(None);
        }
        let parsed = match std::fs::read(self.path(id)) {
            Ok(bytes) => serde_json::from_slice(&bytes).map_err(io::Error::from),
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            Err(error) => Err(error),
        };
        parsed.cannot_on("read", self.path(id)).map_err(|error| error.fix("restore that file, or delete it"))
    }

    /// Reads all records. A damaged one is logged and left out, so that the others still work.
    pub fn all(&self) -> Vec<T> {
        let mut records = Vec::new();
        for file in gabion_store::names_in(&self.0) {
            let Some(id) = file.strip_suffix(".json") else { continue };
            match self.get(id) {
                Ok(Some(record)) => records.push(record),
                Ok(None) => {}
                Err(error) => observe::damaged(&error),
            }
        }
        records
    }

    pub fn put(&self, id: &str, record: &T) -> Result<()> {
        let text = serde_json::to_string(record).cannot_on("write", self.path(id))?;
        set_file(&self.0, &format!("{id}.json"), Some(&text))
    }

    pub fn remove(&self, id: &str) -> Result<()> {
        set_file(&self.0, &format!("{id}.json"), None)
    }
}
