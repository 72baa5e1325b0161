//! Keeps git from taking a hidden file for a deleted one.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use gabion_base::{Time, tree};
use gabion_policy::paths::{Anchors, below};
use gabion_store::Store;
use gabion_survey::git_index::{self, Index};

use super::{Cover, View};

/// A smaller index is quicker to read again than to look up.
const LARGE_INDEX: u64 = 128 * 1024;

/// A repository's index, with the entries of covered files marked.
#[derive(Clone, Debug)]
pub struct IndexPatch {
    /// The share that holds the git directory, and its path in there.
    root: PathBuf,
    directory: PathBuf,
    tracked: Vec<Vec<u8>>,
    /// Differs whenever the result would.
    pub key: String,
    pub is_large: bool,
}

impl IndexPatch {
    fn with_index<T>(&self, action: impl FnOnce(Index<'_>) -> Option<T>) -> Option<T> {
        let root = tree::open_root(&self.root).ok()?;
        let read = |name: &str| tree::read(&root, self.directory.join(name), git_index::MAX_SIZE).ok();
        action(Index::parse(&read("index")?, &read("config").unwrap_or_default())?)
    }

    pub fn content(&self) -> Option<Vec<u8>> {
        self.with_index(|index| index.skipping(&self.tracked))
    }
}

/// `repositories` has the source of a share, and the path of a `.git` in it.
pub(super) fn protect_tracked(view: &mut View, store: &Store, repositories: &[(PathBuf, PathBuf)]) {
    for (root, dot_git) in repositories {
        let Some(worktree) = dot_git.parent() else { continue };
        let Some(patch) = patch_for(view, store, root, worktree, dot_git) else { continue };
        view.tracked_secrets.extend(patch.tracked.iter().map(|path| worktree.join(OsStr::from_bytes(path))));
        view.covers.entry(root.join(&patch.directory).join("index")).or_insert(Cover::GitIndex(patch));
    }
}

/// The hooks, programs and further settings that a repository's settings, or the user's, point git to.
pub(super) fn named_by_settings(view: &View, dot_git: &Path) -> Vec<PathBuf> {
    let own = super::dotfiles::read_scrubbed(&dot_git.join("config")).map(|(content, _)| content);
    let global =
        view.files.iter().filter(|(path, _)| super::dotfiles::is_gits(path)).map(|(_, content)| content);
    let mut named = Vec::new();
    for line in own.iter().chain(global).flat_map(|content| content.split(|byte| *byte == b'\n')) {
        let line = String::from_utf8_lossy(line);
        let Some((key, value)) = line.split_once('=') else { continue };
        let base = match key.trim().to_ascii_lowercase().as_str() {
            "hookspath" | "fsmonitor" => dot_git.parent().unwrap_or(dot_git),
            "path" => dot_git,
            _ => continue,
        };
        let path = Anchors { base, home: &view.home }.resolve(value.trim().trim_matches('"'));
        named.extend(super::links::trace(&path).map(|resolved| resolved.path));
    }
    named
}

fn patch_for(view: &View, store: &Store, root: &Path, worktree: &Path, dot_git: &Path) -> Option<IndexPatch> {
    let within = view.covers.range(worktree.to_owned()..).map_while(|(path, _)| below(path, worktree));
    let covered: Vec<&[u8]> =
        within.map(|path| path.as_os_str().as_bytes()).filter(|path| !path.starts_with(b".git/")).collect();
    covered.first()?;
    let handle = tree::open_root(root).ok()?;
    let directory = match tree::read(&handle, below(dot_git, root)?, 4096) {
        Ok(link) => git_index::linked_directory(&link, worktree, root)?,
        Err(_) => dot_git.to_owned(),
    };
    let directory = below(&directory, root)?.to_owned();
    let stat = tree::stat(&handle, directory.join("index")).ok()?;
    let identity = format!("{} {} {}", stat.st_ino, Time::changed(&stat).0, stat.st_size);
    let key = gabion_base::digest(&[identity.as_bytes(), &covered.join(&0)].concat());
    let is_large = stat.st_size as u64 > LARGE_INDEX;
    let mut patch = IndexPatch { root: root.to_owned(), directory, tracked: Vec::new(), key, is_large };

    let note = store.cache_file("tracked", dot_git.as_os_str().as_bytes());
    let remembered = is_large.then(|| std::fs::read(&note).ok()).flatten();
    patch.tracked =
        match remembered.and_then(|bytes| postcard::from_bytes::<(String, Vec<Vec<u8>>)>(&bytes).ok()) {
            Some((key, tracked)) if key == patch.key => tracked,
            _ => {
                let covered: HashSet<&[u8]> = covered.into_iter().collect();
                let is_covered = |path: &[u8]| {
                    let directories =
                        path.iter().enumerate().filter(|(_, byte)| **byte == b'/').map(|(at, _)| &path[..at]);
                    directories.chain([path]).any(|part| covered.contains(part))
                };
                let tracked = patch.with_index(|index| Some(index.paths(is_covered)))?;
                if is_large {
                    let _ = postcard::to_stdvec(&(&patch.key, &tracked))
                        .map(|bytes| gabion_store::write_atomically(&note, &bytes));
                }
                tracked
            }
        };
    (!patch.tracked.is_empty()).then_some(patch)
}
