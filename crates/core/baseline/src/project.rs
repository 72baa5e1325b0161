//! Describes what a baseline is made from: the directories to copy, and the paths in them that are treated specially.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use gabion_base::tree;
use gabion_policy::paths::{below, is_within};
use gabion_store::Repository;
use gabion_survey::Survey;
use gabion_survey::contents::is_in_dependency;
use rustix::fs::{FileType, Stat};

use crate::copy::SecretCheck;
use crate::manifest::Storage;

/// A project on the host, with all that has been decided about its secrets.
pub struct Project<'a> {
    /// The workspace, followed by its git directory if that lies outside it.
    pub roots: Vec<Root<'a>>,
    /// The paths on the host that are not copied as they are.
    pub exceptions: BTreeMap<PathBuf, Exception<'a>>,
    /// The files that look like secrets and are none, each with the digest of the content that was judged.
    pub cleared: &'a BTreeMap<PathBuf, String>,
    pub repositories: &'a [Repository],
    /// The git directories whose objects could not be searched for secrets, and are all omitted.
    pub unsearched: Vec<&'a Path>,
    /// Directories of the workspace that have an overlay of their own on the host's files. The paths are relative.
    pub mounted: Vec<PathBuf>,
}

/// A directory of the host.
pub struct Root<'a> {
    pub path: &'a Path,
    /// Only the names in the survey are copied, because a file that has appeared since may be a secret.
    pub survey: &'a Survey,
    pub is_git_directory: bool,
}

/// Why a path is not copied as it is.
pub enum Exception<'a> {
    /// A secret, or a path that the user has chosen to hide.
    Hidden,
    /// A file of git's objects that has a secret in it, or that cannot be judged.
    Omitted,
    /// A file of git's objects that the host lacks. It is in this other directory, under the same name.
    Added(&'a Path),
    /// A secret that the user has chosen to show. It is listed, but never stored in a baseline.
    Shown,
    /// The sandbox gets other content, such as a settings file without its tokens.
    Replaced {
        /// This differs whenever the content would.
        key: String,
        content: Box<dyn Fn() -> Option<Vec<u8>> + Sync + 'a>,
    },
}

impl Project<'_> {
    pub fn workspace(&self) -> &Path {
        self.roots.first().map_or(Path::new("/"), |root| root.path)
    }

    /// Says how the copy of the host's file at `path` has to be checked for secrets.
    pub fn secret_check(&self, path: &Path, storage: &Storage) -> SecretCheck<'_> {
        if *storage == Storage::NotStored {
            return SecretCheck::None;
        }
        if let Some(digest) = self.cleared.get(path) {
            return SecretCheck::Exactly(digest);
        }
        if is_in_dependency(path, self.workspace()) {
            return SecretCheck::None;
        }
        let is_working_file =
            below(path, self.workspace()).is_some_and(|relative| relative.iter().all(|part| part != ".git"));
        if is_working_file && *storage == Storage::Copy { SecretCheck::Full } else { SecretCheck::ByName }
    }

    /// Opens the directory that has the file for `path`, if that is an [`Exception::Added`].
    pub fn source_of_added(&self, path: &Path) -> Option<OwnedFd> {
        match self.exceptions.get(path)? {
            Exception::Added(directory) => tree::open_root(directory).ok(),
            _ => None,
        }
    }

    /// Whether a sandbox may read `path`, which `stat` describes. Root can read another user's private files in the project,
    /// and its sandboxes must not.
    pub fn lets_workload_read(&self, path: &Path, stat: &Stat) -> bool {
        if !rustix::process::geteuid().is_root() {
            return true;
        }
        let Ok(owner) = rustix::fs::stat(self.workspace()) else { return false };
        let is_readable = |stat: &Stat| {
            let needed = if FileType::from_raw_mode(stat.st_mode) == FileType::Directory { 0o5 } else { 0o4 };
            let granted = if stat.st_gid == owner.st_gid { stat.st_mode >> 3 } else { stat.st_mode };
            stat.st_uid == owner.st_uid || granted & needed == needed
        };
        let is_in_root = |above: &&Path| self.roots.iter().any(|root| is_within(above, root.path));
        let mut directories = path.ancestors().skip(1).take_while(is_in_root);
        is_readable(stat)
            && directories.all(|above| rustix::fs::lstat(above).is_ok_and(|stat| is_readable(&stat)))
    }

    /// Whether one of the user's git commands is at work on a working tree or its `HEAD`.
    pub fn is_git_busy(&self) -> bool {
        let mut worktrees = self.repositories.iter().flat_map(|repository| &repository.worktrees);
        worktrees.any(|worktree| {
            let locks = ["index.lock", "HEAD.lock", "reftable/tables.list.lock"];
            locks.iter().any(|lock| worktree.directory.join(lock).symlink_metadata().is_ok())
        })
    }
}

impl Root<'_> {
    /// Returns the part of `path` below the git directory that holds it, or `None` if it is a file of the working tree.
    pub fn in_git_directory<'p>(&self, path: &'p Path) -> Option<&'p Path> {
        if self.is_git_directory {
            return Some(path);
        }
        let mut parts = path.iter();
        parts.find(|part| *part == ".git")?;
        Some(parts.as_path())
    }
}
