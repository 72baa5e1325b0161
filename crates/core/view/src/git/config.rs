//! Finds the files that git's settings tell the host's git to run or to obey.

use std::path::{Path, PathBuf};

use gabion_base::tree;
use gabion_policy::paths::Anchors;
use rustix::fs::FileType;

use crate::{View, dotfiles, links};

/// Includes may form a cycle, so only this many are read.
const MAX_INCLUDES: usize = 32;

/// A configuration file that has yet to be parsed.
struct ConfigFile {
    /// The directory from which its relative includes start.
    directory: PathBuf,
    content: Vec<u8>,
}

impl ConfigFile {
    fn read(path: &Path) -> Option<Self> {
        let content = dotfiles::read_scrubbed(path)?.content;
        Some(Self { directory: path.parent()?.to_owned(), content })
    }
}

/// Returns the hooks, programs and included settings that a repository's settings, or the user's, point git to.
pub(crate) fn trusted_paths(view: &View, dot_git: &Path) -> Vec<PathBuf> {
    let git_directory = match &view.outer {
        Some((root, common)) if dot_git.parent() == Some(root) => common,
        _ => dot_git,
    };
    let mut pending = Vec::new();
    for (path, content) in &view.files {
        if dotfiles::is_git_config(path) {
            let directory = path.parent().unwrap_or(&view.home).to_owned();
            pending.push(ConfigFile { directory, content: content.clone() });
        }
    }
    if let Some(config) = ConfigFile::read(&git_directory.join("config")) {
        pending.push(config);
    }

    let mut trusted = Vec::new();
    let mut includes = 0;
    while let Some(config) = pending.pop() {
        for line in String::from_utf8_lossy(&config.content).lines() {
            let Some((key, value)) = line.split_once('=') else { continue };
            let key = key.trim().to_ascii_lowercase();
            let base = match key.as_str() {
                "hookspath" | "fsmonitor" => dot_git.parent().unwrap_or(dot_git),
                "path" => &config.directory,
                _ => continue,
            };
            let path = Anchors { base, home: &view.home }.resolve(value.trim().trim_matches('"'));
            if key == "path" && includes < MAX_INCLUDES {
                includes += 1;
                if let Some(included) = ConfigFile::read(&path) {
                    pending.push(included);
                }
            }
            trusted.extend(reachable_paths(&path));
        }
    }
    trusted
}

/// Returns where `path` leads and, if it is a directory, where the links in it lead, with every link on the way.
fn reachable_paths(path: &Path) -> Vec<PathBuf> {
    let entries = tree::open_root(path).and_then(tree::entries).unwrap_or_default();
    let symlinks = entries.into_iter().filter(|(_, file_type)| *file_type == FileType::Symlink);
    let mut reachable = Vec::new();
    for start in symlinks.map(|(name, _)| path.join(name)).chain([path.to_owned()]) {
        if let Ok(resolved) = links::trace(&start) {
            reachable.extend(resolved.into_paths());
        }
    }
    reachable
}
