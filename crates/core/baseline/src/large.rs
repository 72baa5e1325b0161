//! Decides which files are too many or too large to copy. Those become hard links to the host's files.
//!
//! A hard link keeps the version that the host later replaces or deletes, which is how package managers and most
//! compilers change a file. Only a write in place shows through. Links keep the project one filesystem, so a sandbox can
//! rename or remove such a tree, which it could not do with a mount.

use std::collections::{BTreeMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use gabion_base::tree;
use gabion_policy::paths::below;
use gabion_survey::git_ignore::IgnoreRules;
use gabion_survey::git_index;

use crate::manifest::{Directory, Manifest, Storage, Tree, TreeKind};
use crate::project::Project;

/// An ignored directory is large if it has more files, or more bytes.
const MAX_FILES_IN_SMALL_TREE: u64 = 1000;
const MAX_BYTES_IN_SMALL_TREE: u64 = 64 << 20;
/// Any larger file is linked, wherever it is.
const MAX_COPIED_FILE_SIZE: u64 = 256 << 20;
/// Package managers install into these directories. A Python environment is known by its `pyvenv.cfg`, whatever its name.
const DEPENDENCY_DIRECTORIES: [&str; 7] =
    [".bundle", ".pnpm-store", ".yarn", "bower_components", "deps", "node_modules", "vendor"];

/// The size of a tree of files, such as an outermost ignored directory.
#[derive(Default)]
pub struct TreeSize {
    pub files: u64,
    pub bytes: u64,
}

impl TreeSize {
    fn add(&mut self, directory: &Directory) {
        self.files += directory.files.len() as u64;
        self.bytes += directory.files.iter().map(|file| file.stamp.size).sum::<u64>();
    }

    fn is_small(&self) -> bool {
        self.files <= MAX_FILES_IN_SMALL_TREE && self.bytes <= MAX_BYTES_IN_SMALL_TREE
    }
}

/// Sets each file's storage and each directory's kind. Returns the large trees of the workspace.
pub fn classify(project: &Project<'_>, manifest: &mut Manifest) -> BTreeMap<PathBuf, TreeSize> {
    let mut large = ignored_trees(project, manifest.workspace());
    let mut kinds = BTreeMap::new();
    for (path, size) in &large {
        if let Some(kind) = kind_of(manifest.workspace(), path, size) {
            kinds.insert(path.clone(), kind);
        }
    }
    large.retain(|path, _| kinds.contains_key(path));
    let tracked = if large.is_empty() { HashSet::new() } else { tracked_in(project, &large) };
    for (root, tree) in manifest.trees.iter_mut().enumerate() {
        for (path, directory) in tree.directories_mut() {
            // Only the first root, the workspace, has ignored trees.
            directory.kind = TreeKind::Ordinary;
            if root == 0
                && let Some(kind) = path.ancestors().find_map(|above| kinds.get(above))
            {
                directory.kind = *kind;
            }
            // The state of a repository that a package manager has cloned is still git's state.
            let is_in_git = root > 0 || path.iter().any(|part| part == ".git");
            for file in &mut directory.files {
                if !matches!(file.storage, Storage::Copy | Storage::Link) {
                    continue;
                }
                let is_in_large_tree = directory.kind != TreeKind::Ordinary
                    && !is_in_git
                    && (tracked.is_empty() || !tracked.contains(path.join(&file.name).as_os_str()));
                let is_linked = is_in_large_tree || file.stamp.size > MAX_COPIED_FILE_SIZE;
                file.storage = if is_linked { Storage::Link } else { Storage::Copy };
            }
        }
    }
    large
}

/// Returns the kind of the ignored tree at `path`, or `None` if it is small.
fn kind_of(workspace: &Tree, path: &Path, size: &TreeSize) -> Option<TreeKind> {
    if size.is_small() {
        return None;
    }
    let name = path.file_name().unwrap_or_default();
    let is_dependencies = DEPENDENCY_DIRECTORIES.iter().any(|known| name == *known)
        || workspace.file(&path.join("pyvenv.cfg")).is_some();
    Some(if is_dependencies { TreeKind::Dependencies } else { TreeKind::Bulk })
}

/// Measures each outermost ignored directory. `node_modules` counts as ignored even where no rule says so, as in a project
/// without git.
fn ignored_trees(project: &Project<'_>, workspace: &Tree) -> BTreeMap<PathBuf, TreeSize> {
    let mut found: BTreeMap<PathBuf, TreeSize> = BTreeMap::new();
    let mut total = TreeSize::default();
    for (_, directory) in workspace.directories() {
        total.add(directory);
    }
    // Compiling the ignore rules would take a small project longer than copying it.
    if total.is_small() {
        return found;
    }
    let Ok(handle) = tree::open_root(project.workspace()) else { return found };
    let mut rules = IgnoreRules::new(handle.as_fd(), project.workspace(), project.repositories);
    for (path, directory) in workspace.directories() {
        let top = match path.ancestors().find(|above| found.contains_key(*above)) {
            Some(top) => top,
            None if path.file_name() == Some(OsStr::new("node_modules")) => path,
            None if rules.outermost_match(path, true).is_some() => path,
            None => continue,
        };
        found.entry(top.to_owned()).or_default().add(directory);
    }
    found
}

/// Returns the files in the `large` trees that git tracks in spite of its ignore rules.
fn tracked_in(project: &Project<'_>, large: &BTreeMap<PathBuf, TreeSize>) -> HashSet<OsString> {
    let mut tracked = HashSet::new();
    for repository in project.repositories {
        for worktree in &repository.worktrees {
            let is_in_large_tree = |path: &Path| path.ancestors().any(|above| large.contains_key(above));
            // A repository inside an ignored tree is a dependency like any other.
            if below(&worktree.root, project.workspace()).is_some_and(is_in_large_tree) {
                continue;
            }
            let Some(index_file) = git_index::IndexFile::read(&worktree.directory, &repository.common) else {
                continue;
            };
            let Some(index) = index_file.index() else { continue };
            index.for_each_path(|path| {
                let absolute = worktree.root.join(path);
                if let Some(relative) = below(&absolute, project.workspace())
                    && large.keys().any(|tree| below(relative, tree).is_some())
                {
                    tracked.insert(relative.as_os_str().to_owned());
                }
            });
        }
    }
    tracked
}
