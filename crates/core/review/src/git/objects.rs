//! Writes single objects, and builds trees, in the scratch repository.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::path::PathBuf;

use gabion_base::{Context, Result};
use gabion_survey::git_scratch::parse_listing;

use super::scratch::{ScratchGit, TreeItem};
use crate::content::object_id;

impl ScratchGit {
    /// Stores a loose object, and returns its id.
    pub fn write_object(&self, kind: &str, content: &[u8]) -> Result<String> {
        let header = format!("{kind} {}\0", content.len());
        let write = || -> io::Result<String> {
            let id = object_id(header.as_bytes().chain(content), self.sha256)?;
            let directory = self.path("objects").join(&id[..2]);
            if !directory.join(&id[2..]).exists() {
                let mut encoder = flate2::write::ZlibEncoder::new(Vec::new(), flate2::Compression::fast());
                encoder.write_all(header.as_bytes())?;
                encoder.write_all(content)?;
                std::fs::create_dir_all(&directory)?;
                std::fs::write(directory.join(&id[2..]), encoder.finish()?)?;
            }
            Ok(id)
        };
        write().cannot("write a git object")
    }

    /// Replaces the scratch index with one for `commit`, or with an empty one.
    pub fn read_tree(&self, commit: Option<&str>) -> Result<()> {
        let _ = std::fs::remove_file(self.path("index"));
        self.run(&["read-tree", commit.unwrap_or("--empty")])?;
        Ok(())
    }

    /// Stores the scratch index as a tree, and returns its id.
    pub fn write_tree(&self) -> Result<String> {
        Ok(String::from_utf8_lossy(&self.run(&["write-tree", "--missing-ok"])?).trim().to_owned())
    }

    /// Returns what the scratch index has.
    pub fn staged(&self) -> Result<BTreeMap<PathBuf, TreeItem>> {
        let staged = self.run(&["ls-files", "--stage", "-z"])?;
        Ok(parse_listing(&staged).map(|(path, [mode, id, _])| (path, format!("{mode} {id}"))).collect())
    }
}
