//! Chooses what a sandbox sees of `/etc`, `/opt` and `/var`: what a package installed and every user may read, without
//! credentials. A link into the system's programs is shown whoever made it, since it reveals nothing. All of NixOS's `/etc` is such
//! links.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use gabion_base::{Time, raw, tree};
use gabion_policy::paths::normalize;
use gabion_policy::secret_contents;
use gabion_policy::secrets::Secrecy;
use gabion_store::{Store, StoredPath};
use gabion_survey::{is_only_certificates, is_settled, scrub};
use serde::{Deserialize, Serialize};

use super::{is_in_program_directory, packages};
use crate::host_list::{HOST_LIST, matches_any};
use crate::links;
use crate::secret_paths::secrecy_of;

/// Past either of these limits, no more is copied.
const MAX_ENTRIES: usize = 20_000;
const MAX_BYTES: u64 = 64 << 20;
/// Each foreign entry of a tree in `/opt` costs a mask at every start, so a tree with more is not shown.
const MAX_FOREIGN_ENTRIES: usize = 64;
/// Each start looks at this many directories of a tree in `/opt`, from the top down, to see whether it has changed.
const MAX_WATCHED_DIRECTORIES: usize = 64;
/// In `/opt`, the files with these extensions are searched for credentials.
const SETTINGS_EXTENSIONS: [&str; 5] = ["cfg", "cnf", "conf", "ini", "properties"];

/// What is shown, as of one moment.
#[derive(Default)]
pub(super) struct Selection {
    /// What is copied from `/etc` and `/var`. Each directory comes before its entries.
    pub copies: BTreeMap<PathBuf, Node>,
    pub trees: Vec<InstalledTree>,
    /// The selection holds for as long as none of these changes.
    pub watched: Vec<Watched>,
}

/// One entry of the copy.
#[derive(Serialize)]
pub(super) enum Node {
    Directory,
    File {
        is_executable: bool,
        content: Vec<u8>,
    },
    /// Its target is absolute, since the copy is mounted elsewhere.
    Link(StoredPath),
}

/// A directory of `/opt` that packages installed. It is too large to copy, so it is shared.
#[derive(Serialize, Deserialize)]
pub(super) struct InstalledTree {
    pub root: StoredPath,
    /// The entries that no package installed.
    pub foreign: Vec<StoredPath>,
    /// The settings files that have credentials, each with its content without them.
    pub scrubbed: Vec<(StoredPath, Vec<u8>)>,
}

/// A path, with its inode and change time if it exists.
#[derive(Serialize, Deserialize)]
pub(super) struct Watched {
    #[serde(with = "raw")]
    path: PathBuf,
    version: Option<(u64, Time)>,
    /// False if it had changed so recently that another change could leave its time the same.
    is_settled: bool,
}

impl Watched {
    fn new(path: &Path) -> Self {
        let version = version_of(path);
        let is_settled = version.is_none_or(|(_, changed)| is_settled(changed, Time::now()));
        Self { path: path.to_owned(), version, is_settled }
    }

    pub fn is_unchanged(&self) -> bool {
        self.is_settled && version_of(&self.path) == self.version
    }
}

fn version_of(path: &Path) -> Option<(u64, Time)> {
    let stat = rustix::fs::lstat(path).ok()?;
    Some((stat.st_ino, Time::changed(&stat)))
}

impl Selection {
    pub fn of_host(store: &Store) -> Self {
        let mut selection = Self::default();
        // A link is copied with its final target, which the alternatives may decide.
        selection
            .watched
            .extend(packages::databases().chain([Path::new("/etc/alternatives")]).map(Watched::new));
        let installed = packages::installed_paths(store);
        let mut selector = Selector { selection, installed: &installed, bytes: 0 };
        selector.select_below(Path::new("/etc"), false);
        for path in &installed {
            if path.starts_with("/var") {
                selector.select_in_var(path);
            } else if path.parent() == Some(Path::new("/opt")) && !is_left_out(path) {
                selector.select_tree(path);
            }
        }
        selector.selection
    }
}

struct Selector<'a> {
    selection: Selection,
    installed: &'a BTreeSet<PathBuf>,
    /// How much has been copied so far.
    bytes: u64,
}

impl Selector<'_> {
    /// Selects from a directory of `/etc`. With `is_listed`, all of its entries count as installed.
    fn select_below(&mut self, directory: &Path, is_listed: bool) {
        self.selection.watched.push(Watched::new(directory));
        for (path, metadata) in entries_of(directory) {
            if is_left_out(&path) || self.is_full() {
                continue;
            }
            let is_listed = is_listed || matches_any(&HOST_LIST.copied_paths, &path);
            let is_installed = is_listed || self.installed.contains(&path);
            if metadata.is_symlink() {
                self.select_link(&path, is_installed);
            } else if metadata.is_file() && is_installed {
                self.select_file(&path);
            } else if metadata.is_dir() && is_public(&metadata) && secrecy_of(&path, true).is_none() {
                if is_installed {
                    self.add(&path, Node::Directory);
                }
                self.select_below(&path, is_listed);
            }
        }
    }

    /// A package's file in `/var` that has been written to since is the machine's state. It is told by its time, which a package
    /// gives in whole seconds.
    fn select_in_var(&mut self, path: &Path) {
        let Ok(metadata) = path.symlink_metadata() else { return };
        if metadata.is_dir()
            || metadata.mtime_nsec() != 0
            || self.is_full()
            || path.ancestors().any(is_left_out)
        {
            return;
        }
        let is_reachable = path.ancestors().skip(1).all(|directory| {
            directory.symlink_metadata().is_ok_and(|metadata| metadata.is_dir() && is_public(&metadata))
        });
        if is_reachable && metadata.is_symlink() {
            self.select_link(path, true);
        } else if is_reachable && metadata.is_file() {
            self.select_file(path);
        }
    }

    fn select_link(&mut self, path: &Path, is_installed: bool) {
        let Ok(resolved) = links::trace(path) else { return };
        if is_in_program_directory(&resolved.path) {
            self.add(path, Node::Link(StoredPath(resolved.path)));
        } else if is_installed && let Some((_, target)) = resolved.links.first() {
            self.add(path, Node::Link(StoredPath(normalize(&path.with_file_name(target)))));
        }
    }

    fn select_file(&mut self, path: &Path) {
        self.selection.watched.push(Watched::new(path));
        let Some((metadata, original)) = read_public_file(path) else { return };
        let content = match secrecy_of(path, false) {
            Some(Secrecy::Secret) => return,
            Some(Secrecy::Pem) if !is_only_certificates(&original) => return,
            Some(Secrecy::Settings) => {
                scrub::scrub(&path.file_name().unwrap_or_default().to_string_lossy(), &original)
            }
            Some(Secrecy::Pem) | None => original,
        };
        self.bytes += metadata.len();
        let content = scrub::scrub_system_file(path, &content);
        self.add(path, Node::File { is_executable: metadata.mode() & 0o001 != 0, content });
    }

    /// Adds an entry to the copy, with the directories above it.
    fn add(&mut self, path: &Path, node: Node) {
        for directory in path.ancestors().skip(1).filter(|directory| directory.parent().is_some()) {
            self.selection.copies.entry(directory.to_owned()).or_insert(Node::Directory);
        }
        self.selection.copies.insert(path.to_owned(), node);
    }

    fn is_full(&self) -> bool {
        self.selection.copies.len() >= MAX_ENTRIES || self.bytes >= MAX_BYTES
    }

    /// Selects a directory of `/opt`.
    fn select_tree(&mut self, root: &Path) {
        if !root.symlink_metadata().is_ok_and(|metadata| metadata.is_dir() && is_public(&metadata)) {
            return;
        }
        let mut tree =
            InstalledTree { root: StoredPath(root.to_owned()), foreign: Vec::new(), scrubbed: Vec::new() };
        let mut waiting = VecDeque::from([root.to_owned()]);
        let mut directories_read = 0;
        while let Some(directory) = waiting.pop_front() {
            directories_read += 1;
            if directories_read <= MAX_WATCHED_DIRECTORIES {
                self.selection.watched.push(Watched::new(&directory));
            }
            for (path, metadata) in entries_of(&directory) {
                if metadata.is_symlink() || path.ends_with("__pycache__") {
                    continue;
                }
                if !self.installed.contains(&path) || !is_public(&metadata) {
                    tree.foreign.push(StoredPath(path));
                } else if metadata.is_dir() {
                    waiting.push_back(path);
                } else if let Some(content) = self.scrub_if_edited(&path, &metadata) {
                    tree.scrubbed.push((StoredPath(path), content));
                }
            }
            if tree.foreign.len() > MAX_FOREIGN_ENTRIES {
                return;
            }
        }
        self.selection.trees.push(tree);
    }

    /// Returns the content of a settings file without its credentials, if it has been given any.
    fn scrub_if_edited(&mut self, path: &Path, metadata: &Metadata) -> Option<Vec<u8>> {
        let extension = path.extension()?.to_str()?;
        if !SETTINGS_EXTENSIONS.contains(&extension) {
            return None;
        }
        self.selection.watched.push(Watched::new(path));
        // What still has the package's time is the package's own text, which is public.
        if metadata.mtime_nsec() == 0 {
            return None;
        }
        let (_, original) = read_public_file(path)?;
        let content = scrub::scrub_system_file(path, &original);
        if content == original { None } else { Some(content) }
    }
}

/// Whether a path is never shown, or is shared whole and so needs no copy.
fn is_left_out(path: &Path) -> bool {
    matches_any(&HOST_LIST.skipped_paths, path) || matches_any(&HOST_LIST.system_paths, path)
}

fn entries_of(directory: &Path) -> Vec<(PathBuf, Metadata)> {
    let entries = std::fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter_map(|entry| Some((entry.path(), entry.metadata().ok()?))).collect()
}

/// Whether every user may read the file, or list and enter the directory.
fn is_public(metadata: &Metadata) -> bool {
    let needed = if metadata.is_dir() { 0o005 } else { 0o004 };
    metadata.mode() & needed == needed
}

/// Returns `None` also for a file that is too large to search for secrets.
fn read_public_file(path: &Path) -> Option<(Metadata, Vec<u8>)> {
    let metadata = path.symlink_metadata().ok().filter(is_public)?;
    let directory = tree::open_absolute(path.parent()?).ok()?;
    Some((metadata, tree::read(directory, path.file_name()?, secret_contents::MAX_SIZE).ok()?))
}
