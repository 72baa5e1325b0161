//! Searches the content of a project's files for suspects, which [`crate::contents`] then judges. Usually the copy into a
//! baseline finds those, so this is for where no copy is made, as in `live` mode.
//!
//! Each search has to `stat` every file, and reads only those that have changed since the last search.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use gabion_base::{Context, Result, Time, tree};
use gabion_policy::secret_contents;
use gabion_store::{Store, StoredPath};
use serde::{Deserialize, Serialize};

use crate::cache::ProjectCache;
use crate::contents::is_in_dependency;
use crate::{EntryKind, Survey, is_settled};

/// Build tools mark their output with this file.
const BUILD_OUTPUT_MARKER: &str = "CACHEDIR.TAG";

/// The result of one search, which is cached for the next.
#[derive(Default, Serialize, Deserialize)]
struct Sweep {
    began: Time,
    /// The inode of each directory that was searched. The files in one that is moved keep their change times.
    directories: BTreeMap<StoredPath, u64>,
    suspects: BTreeSet<StoredPath>,
}

/// Returns the files of the project that have a key or a token in them.
pub fn find_suspects(store: &Store, project: &Path, survey: &Survey) -> Result<Vec<PathBuf>> {
    let cache = ProjectCache::new(store, "sweep", project);
    let previous: Sweep = cache.load();
    let mut sweep = Sweep { began: Time::now(), ..Sweep::default() };
    let root = tree::open_root(project).cannot_on("read", project)?;
    let listing = survey.listing().cannot_on("search for secrets in", project)?;
    let mut build_outputs: Vec<&Path> = Vec::new();
    for directory in &survey.directories {
        let relative = directory.path.as_path();
        if !relative.as_os_str().is_empty()
            && listing.entries(relative).any(|(name, _)| name == BUILD_OUTPUT_MARKER)
        {
            build_outputs.push(relative);
        }
        let is_skipped = relative.iter().any(|part| part == ".git")
            || build_outputs.iter().any(|output| relative.starts_with(output))
            || is_in_dependency(&project.join(relative).join("file"), project);
        if is_skipped {
            continue;
        }
        let Ok(handle) = tree::open_dir(&root, relative) else { continue };
        let was_searched = previous.directories.get(relative) == Some(&directory.inode);
        sweep.directories.insert(StoredPath(relative.to_owned()), directory.inode);
        let is_unchanged = |name: &OsStr| {
            tree::stat_entry(&handle, name).is_ok_and(|stat| is_settled(Time::changed(&stat), previous.began))
        };
        for (name, _) in listing.entries(relative).filter(|(_, kind)| *kind == EntryKind::File) {
            let path = project.join(relative).join(name);
            let is_suspect = if was_searched && is_unchanged(name) {
                previous.suspects.contains(path.as_path())
            } else {
                let content = tree::read(&handle, name, secret_contents::MAX_SIZE);
                content.is_ok_and(|content| !secret_contents::find(&path, &content).is_empty())
            };
            if is_suspect {
                sweep.suspects.insert(StoredPath(path));
            }
        }
    }
    cache.save(&sweep)?;
    Ok(sweep.suspects.into_iter().map(|path| path.0).collect())
}
