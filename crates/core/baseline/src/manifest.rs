//! A manifest lists a project's files, with what each looked like on the host.
//!
//! A layer's `manifest` file holds, in postcard form, only the directories that differ from those of the layers below.

use std::borrow::Borrow;
use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use gabion_base::ids::Ids;
use gabion_base::{Context, Result, Time, raw};
use gabion_store::Store;
use rustix::fs::{FileType, Stat};
use serde::{Deserialize, Serialize};

const FILE_NAME: &str = "manifest";

/// What `stat` says of a file. No write leaves it the same, unless it comes within one tick of the clock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    pub inode: u64,
    pub changed: Time,
    pub modified: Time,
    pub size: u64,
    /// The permissions and the type of the file.
    pub mode: u32,
}

impl Stamp {
    pub fn of(stat: &Stat) -> Self {
        Self {
            inode: stat.st_ino,
            changed: Time::changed(stat),
            modified: Time::modified(stat),
            size: stat.st_size as u64,
            mode: stat.st_mode,
        }
    }

    pub fn is_symlink(self) -> bool {
        FileType::from_raw_mode(self.mode) == FileType::Symlink
    }

    /// Compares all but the change time, which also moves whenever a baseline makes or drops a hard link to the file.
    pub fn has_content_of(self, other: Self) -> bool {
        Self { changed: other.changed, ..self } == other
    }
}

/// How a baseline holds a file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Storage {
    Copy,
    /// A hard link, where the filesystem allows one, and otherwise a copy.
    Link,
    /// Like [`Self::Link`], for one of git's objects, which never change.
    Object,
    /// Other content, with the key of its [`crate::Exception::Replaced`].
    Replacement(String),
    /// It is a secret that is shown, or a file that the user cannot read.
    NotStored,
    /// It lies in a directory that has an overlay of its own, on the host's files.
    Mounted,
}

impl Storage {
    pub(crate) fn is_in_layer(&self) -> bool {
        !matches!(self, Self::NotStored | Self::Mounted)
    }
}

/// A manifest's entry for a regular file or a symbolic link.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct File {
    #[serde(with = "raw")]
    pub name: OsString,
    pub stamp: Stamp,
    pub storage: Storage,
    /// False if the file had changed so recently that another write could leave its stamp the same.
    pub is_settled: bool,
    /// The baseline's file is the host's own inode, so a write in place reaches the baseline too.
    pub is_hard_link: bool,
    /// The inode and change time of the baseline's file, which git's index has to know.
    pub(crate) stored_as: (u64, Time),
}

impl File {
    /// Whether `other`, from another scan, describes the same version of the file.
    pub fn is_like(&self, other: &Self) -> bool {
        match (&self.storage, &other.storage) {
            (Storage::Object, Storage::Object) => true,
            (Storage::Mounted, Storage::Mounted) => self.stamp.inode == other.stamp.inode,
            (Storage::Link, Storage::Link) if self.is_hard_link || other.is_hard_link => {
                self.stamp.inode == other.stamp.inode
            }
            (Storage::Link, Storage::Link) => self.stamp.has_content_of(other.stamp),
            (own, others) => own == others && self.stamp == other.stamp,
        }
    }
}

/// What sort of tree a directory belongs to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum TreeKind {
    #[default]
    Ordinary,
    /// Part of a large ignored tree of installed packages, such as `node_modules`.
    Dependencies,
    /// Part of any other large ignored tree, such as a build's output.
    Bulk,
}

/// A manifest's entry for a directory.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Directory {
    /// The permissions alone.
    pub mode: u32,
    pub kind: TreeKind,
    /// Its inode and change time, unless it had changed too recently for those to prove that its names are the same.
    pub(crate) identity: Option<(u64, Time)>,
    /// Its files and symbolic links, in the order of their names.
    pub files: Vec<File>,
    /// Its subdirectories, in the same order.
    #[serde(with = "raw::list")]
    pub directories: Vec<OsString>,
}

impl Directory {
    pub fn file(&self, name: &OsStr) -> Option<&File> {
        let position = self.files.binary_search_by(|file| file.name.as_os_str().cmp(name)).ok()?;
        self.files.get(position)
    }

    pub fn has_directory(&self, name: &OsStr) -> bool {
        self.directories.binary_search_by(|known| known.as_os_str().cmp(name)).is_ok()
    }
}

/// A relative path that is ordered by its bytes, which is much quicker than by its components.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct PathKey(#[serde(with = "raw")] OsString);

impl Borrow<OsStr> for PathKey {
    fn borrow(&self) -> &OsStr {
        &self.0
    }
}

/// The directories of one root, by their relative paths. Each comes after its parent.
///
/// A scan shares the directories that have not changed with the tree that it started from.
#[derive(Clone, Debug, Default)]
pub struct Tree(BTreeMap<PathKey, Arc<Directory>>);

impl Tree {
    pub fn directory(&self, path: &Path) -> Option<&Directory> {
        self.0.get(path.as_os_str()).map(Arc::as_ref)
    }

    pub(crate) fn directory_mut(&mut self, path: &Path) -> Option<&mut Directory> {
        self.0.get_mut(path.as_os_str()).map(Arc::make_mut)
    }

    pub fn file(&self, path: &Path) -> Option<&File> {
        self.directory(path.parent()?)?.file(path.file_name()?)
    }

    pub fn directories(&self) -> impl Iterator<Item = (&Path, &Directory)> {
        self.shared_directories().map(|(path, directory)| (path, directory.as_ref()))
    }

    pub(crate) fn shared_directories(&self) -> impl Iterator<Item = (&Path, &Arc<Directory>)> {
        self.0.iter().map(|(path, directory)| (Path::new(&path.0), directory))
    }

    pub(crate) fn directories_mut(&mut self) -> impl Iterator<Item = (&Path, &mut Directory)> {
        self.0.iter_mut().map(|(path, directory)| (Path::new(&path.0), Arc::make_mut(directory)))
    }

    pub(crate) fn from_directories(directories: impl Iterator<Item = (PathBuf, Arc<Directory>)>) -> Self {
        Self(directories.map(|(path, directory)| (PathKey(path.into()), directory)).collect())
    }

    /// Returns the paths of the files and directories that differ from those of an `earlier` scan, in no particular order. With
    /// `distrusts_unsettled`, they include the files that were not yet settled in that scan.
    pub fn changed_since(&self, earlier: &Self, distrusts_unsettled: bool) -> Vec<PathBuf> {
        let mut changed = Vec::new();
        let empty = Directory::default();
        for (path, directory) in self.directories() {
            let before = earlier.directory(path);
            if before.is_none_or(|before| before.mode != directory.mode) {
                changed.push(path.to_owned());
            }
            let before = before.unwrap_or(&empty);
            let is_same =
                |old: &File, new: &File| old.is_like(new) && (old.is_settled || !distrusts_unsettled);
            // Nearly every directory has the same names as before, and then no name has to be searched for.
            let mut pairs = before.files.iter().zip(&directory.files);
            if before.files.len() == directory.files.len()
                && pairs.all(|(old, new)| old.name == new.name && is_same(old, new))
            {
                continue;
            }
            for file in &directory.files {
                if !before.file(&file.name).is_some_and(|old| is_same(old, file)) {
                    changed.push(path.join(&file.name));
                }
            }
            for old in &before.files {
                if directory.file(&old.name).is_none() {
                    changed.push(path.join(&old.name));
                }
            }
        }
        for (path, before) in earlier.directories() {
            if self.directory(path).is_none() {
                changed.push(path.to_owned());
                changed.extend(before.files.iter().map(|file| path.join(&file.name)));
            }
        }
        changed
    }
}

/// One tree for each of the project's roots.
#[derive(Clone, Debug, Default)]
pub struct Manifest {
    pub trees: Vec<Tree>,
}

static EMPTY_TREE: Tree = Tree(BTreeMap::new());

/// For each root, the directories that a layer changes. `None` stands for one that it removes.
type Delta<K, D> = Vec<Vec<(K, Option<D>)>>;

impl Manifest {
    /// Reads the manifest of the baseline that has these `layers`, topmost first.
    pub fn load(store: &Store, layers: &[String]) -> Result<Self> {
        let mut manifest = Self::default();
        for layer in layers.iter().rev() {
            let path = store.baseline_layer(layer).join(FILE_NAME);
            let bytes = std::fs::read(&path).cannot_on("read", &path)?;
            let delta: Delta<PathKey, Directory> = postcard::from_bytes(&bytes).cannot_on("read", &path)?;
            manifest.trees.resize_with(delta.len(), Tree::default);
            for (tree, changes) in manifest.trees.iter_mut().zip(delta) {
                for (path, directory) in changes {
                    match directory {
                        Some(directory) => tree.0.insert(path, Arc::new(directory)),
                        None => tree.0.remove(&path),
                    };
                }
            }
        }
        Ok(manifest)
    }

    /// Writes into the directory `layer` how this manifest differs from that of the layers below.
    pub(crate) fn save(&self, layer: &Path, below: &Self) -> io::Result<()> {
        let mut delta: Delta<&PathKey, &Directory> = Vec::new();
        for (root, tree) in self.trees.iter().enumerate() {
            let before = &below.tree(root).0;
            let mut changes = Vec::new();
            for (path, directory) in &tree.0 {
                if before.get(path) != Some(directory) {
                    changes.push((path, Some(directory.as_ref())));
                }
            }
            changes.extend(before.keys().filter(|path| !tree.0.contains_key(*path)).map(|path| (path, None)));
            delta.push(changes);
        }
        std::fs::write(layer.join(FILE_NAME), postcard::to_stdvec(&delta).map_err(io::Error::other)?)
    }

    /// Returns the tree of the root with this index, which is empty if the manifest has no such root.
    pub fn tree(&self, root: usize) -> &Tree {
        self.trees.get(root).unwrap_or(&EMPTY_TREE)
    }

    /// Returns the tree of the first root, which is the workspace.
    pub fn workspace(&self) -> &Tree {
        self.tree(0)
    }
}

/// Returns whom the copy of a file belongs to, in a project that belongs to `project`.
///
/// An overlay cannot copy up a file whose group the sandbox has no id for, so the owner's files all get the owner's group.
/// Only root can keep another user's file that user's, and has to, since the sandbox may have no right to read it.
pub(crate) fn owner_of_copy(original: Ids, project: Ids) -> Ids {
    let caller = Ids::of_caller();
    if caller.uid != 0 {
        caller
    } else if original.uid == project.uid {
        project
    } else {
        original
    }
}
