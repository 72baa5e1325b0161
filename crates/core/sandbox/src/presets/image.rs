//! A sandbox's image, as presets see it. That is the image as it was chosen, before any sandbox or any step of a build
//! wrote to it.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use gabion_store::{RootFilesystem, Store};
use gabion_view::{DEFAULT_PATH, find_account};

use super::system::System;
use crate::config::Config;

pub(super) struct ImageSystem<'a> {
    root: RootFilesystem,
    layers: &'a [String],
    environment: &'a [String],
    home: PathBuf,
}

impl<'a> ImageSystem<'a> {
    /// Returns `None` if the sandbox has no image.
    pub fn open(store: &Store, config: &'a Config) -> Option<Self> {
        let image = config.image.as_ref()?;
        let (layers, environment) = match &config.build_base {
            Some(base) => (&base.layers, &base.environment),
            None => (&image.layers, &image.environment),
        };
        let root = store.rooted(&[], layers).ok()?;
        let home = find_account(&root, &image.user).ok().and_then(|account| account.home);
        Some(Self { root, layers, environment, home: home.unwrap_or_else(|| "/".into()) })
    }
}

impl System for ImageSystem<'_> {
    fn variable(&self, name: &str) -> Option<String> {
        let mut entries = self.environment.iter().rev();
        let value = entries.find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='))?;
        if value.is_empty() { None } else { Some(value.to_owned()) }
    }

    fn home(&self) -> &Path {
        &self.home
    }

    fn is_in_project(&self, _: &Path) -> bool {
        false
    }

    fn read_bytes(&self, path: &Path, limit: u64) -> Vec<u8> {
        self.root.read(path, limit)
    }

    fn names(&self, directory: &Path) -> Vec<OsString> {
        self.root.resolve(directory).and_then(|real| self.root.names(&real)).unwrap_or_default()
    }

    fn resolve(&self, path: &Path) -> Option<PathBuf> {
        Some(Path::new("/").join(self.root.resolve(path).ok()?))
    }

    fn find_program(&self, name: &str) -> Option<PathBuf> {
        let directories = self.variable("PATH").unwrap_or_else(|| DEFAULT_PATH.to_owned());
        std::env::split_paths(&directories)
            .map(|directory| directory.join(name))
            .find(|path| self.root.has(path))
    }

    fn program_version(&self, path: &Path) -> Option<String> {
        Some(format!("{} {}", path.display(), self.layers.join(" ")))
    }

    fn run(&self, _: &str, _: &[&str], _: &[(&str, &str)]) -> Option<String> {
        None
    }
}
