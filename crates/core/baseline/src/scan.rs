//! Lists the project as it is now. This is all that a start does when nothing has changed, so it costs one `stat` for
//! each copied file, and none for a hard link in a directory that has not changed.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use gabion_base::{Context, Error, Result, Time, tree};
use gabion_policy::paths::{below, is_within};
use gabion_survey::{EntryKind, Listing, is_settled};
use rustix::fs::{self, FileType};

use crate::manifest::{Directory, File, Manifest, Stamp, Storage, Tree};
use crate::parallel;
use crate::project::{Exception, Project, Root};

const DIRECTORIES_PER_THREAD: usize = 40;
/// The start of the name of the directory in which `apply` and `undo` stage their files.
const STAGE_PREFIX: &[u8] = b".gabion-apply-";

/// Lists the project. A file that is as `previous` has it keeps its entry from there. Any other is marked to be copied, until
/// [`crate::classify`] decides otherwise.
pub fn scan(project: &Project<'_>, previous: &Manifest) -> Result<Manifest> {
    let mut trees = Vec::new();
    for (index, root) in project.roots.iter().enumerate() {
        let mut exceptions: HashMap<&Path, HashMap<&OsStr, &Exception<'_>>> = HashMap::new();
        for (path, exception) in &project.exceptions {
            if let Some(relative) = below(path, root.path)
                && let Some(parent) = relative.parent()
                && let Some(name) = relative.file_name()
            {
                exceptions.entry(parent).or_default().insert(name, exception);
            }
        }
        let scanner = Scanner {
            root,
            handle: tree::open_root(root.path).cannot_on("read", root.path)?,
            listing: root.survey.listing().cannot_on("read the survey of", root.path)?,
            exceptions,
            mounted: if index == 0 { &project.mounted } else { &[] },
            previous: previous.tree(index),
            now: Time::now(),
            user: rustix::process::geteuid().as_raw(),
        };
        trees.push(scanner.scan_tree()?);
    }
    Ok(Manifest { trees })
}

/// Lists one root of the project.
struct Scanner<'a> {
    root: &'a Root<'a>,
    handle: OwnedFd,
    listing: Listing<'a>,
    /// The exceptions, by their directories, and then by their names.
    exceptions: HashMap<&'a Path, HashMap<&'a OsStr, &'a Exception<'a>>>,
    mounted: &'a [PathBuf],
    previous: &'a Tree,
    now: Time,
    user: u32,
}

impl<'a> Scanner<'a> {
    /// Goes through the tree one depth at a time, so that the directories of each depth can be listed in parallel.
    fn scan_tree(&self) -> Result<Tree> {
        let unchanged = self.unchanged_directories()?;
        let mut found = Vec::new();
        let mut level = vec![PathBuf::new()];
        while !level.is_empty() {
            let level_start = found.len();
            let mut to_list = Vec::new();
            for path in level {
                match unchanged.get(path.as_os_str()) {
                    Some(directory) => found.push((path, Arc::clone(directory))),
                    None => to_list.push(path),
                }
            }
            let list = |path: &PathBuf, _| Ok::<_, Error>(Arc::new(self.scan_directory(path)));
            let listed = parallel::map(&to_list, DIRECTORIES_PER_THREAD, list)?;
            found.extend(to_list.into_iter().zip(listed));

            level = Vec::new();
            for (path, directory) in &found[level_start..] {
                level.extend(directory.directories.iter().map(|name| path.join(name)));
            }
        }
        Ok(Tree::from_directories(found.into_iter()))
    }

    /// Returns the previous tree's directories that still hold. Most do, and checking one costs less than listing it.
    fn unchanged_directories(&self) -> Result<HashMap<&'a OsStr, &'a Arc<Directory>>> {
        let earlier: Vec<(&Path, &Arc<Directory>)> = self.previous.shared_directories().collect();
        let check = |(path, directory): &(&Path, &Arc<Directory>), _| {
            Ok::<_, Error>(self.is_unchanged(path, directory))
        };
        let verdicts = parallel::map(&earlier, DIRECTORIES_PER_THREAD, check)?;
        let mut unchanged = HashMap::with_capacity(earlier.len());
        for ((path, directory), is_unchanged) in earlier.into_iter().zip(verdicts) {
            if is_unchanged {
                unchanged.insert(path.as_os_str(), directory);
            }
        }
        Ok(unchanged)
    }

    /// Whether [`Self::scan_directory`] would return `earlier` again. It is false wherever that is not plain to see.
    fn is_unchanged(&self, path: &Path, earlier: &Directory) -> bool {
        let Some(surveyed) = self.listing.directory(path) else { return false };
        let has_same_names = surveyed.settled && earlier.identity == Some((surveyed.inode, surveyed.changed));
        let has_left_nothing_out =
            self.listing.entries(path).count() == earlier.files.len() + earlier.directories.len();
        if !has_same_names || !has_left_nothing_out || self.exceptions.contains_key(path) {
            return false;
        }
        if earlier.directories.iter().any(|name| self.listing.directory(&path.join(name)).is_none()) {
            return false;
        }
        let storage = self.usual_storage(path);
        let mut handle = None;
        for file in &earlier.files {
            if is_same_without_looking(file, &storage, true) {
                continue;
            }
            if storage != Storage::Copy || file.storage != Storage::Copy || !file.is_settled {
                return false;
            }
            let Ok(handle) = handle.get_or_insert_with(|| tree::open_dir(&self.handle, path)) else {
                return false;
            };
            if !tree::stat_entry(handle.as_fd(), &file.name).is_ok_and(|stat| Stamp::of(&stat) == file.stamp)
            {
                return false;
            }
        }
        true
    }

    /// Returns how the files of a directory are stored, unless they have an exception.
    fn usual_storage(&self, path: &Path) -> Storage {
        if self.mounted.iter().any(|mounted| is_within(path, mounted)) {
            Storage::Mounted
        } else if self.root.in_git_directory(path).is_some_and(holds_objects) {
            Storage::Object
        } else {
            Storage::Copy
        }
    }

    /// A directory that has gone since the survey is listed as empty. The next scan then sees the difference.
    fn scan_directory(&self, path: &Path) -> Directory {
        let Some(surveyed) = self.listing.directory(path) else { return self.scan_shown_directory(path) };
        let previous = self.previous.directory(path);
        let identity = if surveyed.settled { Some((surveyed.inode, surveyed.changed)) } else { None };
        let has_same_names =
            identity.is_some() && previous.is_some_and(|earlier| earlier.identity == identity);
        let mut directory = Directory {
            mode: surveyed.mode,
            kind: previous.map(|earlier| earlier.kind).unwrap_or_default(),
            identity,
            ..Directory::default()
        };
        let in_git = self.root.in_git_directory(path);
        let usual_storage = self.usual_storage(path);
        let exceptions = self.exceptions.get(path);
        // The directory is opened only if one of its files has to be looked at.
        let mut handle = None;
        for (name, kind) in self.sorted_entries(path) {
            let exception = exceptions.and_then(|exceptions| exceptions.get(name)).copied();
            if is_left_out(name, kind, exception) || (in_git.is_some() && is_transient_in_git(name)) {
                continue;
            }
            if kind == EntryKind::Directory {
                if exception.is_some() || self.listing.directory(&path.join(name)).is_some() {
                    directory.directories.push(name.to_owned());
                }
                continue;
            }
            let storage = storage_for(exception, &usual_storage);
            let earlier = previous.and_then(|earlier| earlier.file(name));
            if let Some(earlier) = earlier
                && is_same_without_looking(earlier, &storage, has_same_names)
            {
                directory.files.push(earlier.clone());
            } else if let Some(Exception::Added(source)) = exception {
                if let Ok(source) = tree::open_root(source)
                    && let Some(file) = self.scan_file(source.as_fd(), name, storage, earlier)
                {
                    directory.files.push(file);
                }
            } else {
                let handle = handle.get_or_insert_with(|| tree::open_dir(&self.handle, path));
                if let Ok(handle) = handle
                    && let Some(file) = self.scan_file(handle.as_fd(), name, storage, earlier)
                {
                    directory.files.push(file);
                }
            }
        }
        directory
    }

    /// Returns the entries that the survey has for a directory, and the files that are added to it, sorted by name.
    fn sorted_entries(&self, path: &Path) -> Vec<(&OsStr, EntryKind)> {
        let mut entries: Vec<(&OsStr, EntryKind)> = self.listing.entries(path).collect();
        for (name, exception) in self.exceptions.get(path).into_iter().flatten() {
            if matches!(exception, Exception::Added(_)) {
                entries.push((name, EntryKind::File));
            }
        }
        entries.sort_unstable_by_key(|(name, _)| *name);
        entries.dedup_by_key(|(name, _)| *name);
        entries
    }

    /// A survey does not enter a secret directory, so one that the user has chosen to show is read here.
    fn scan_shown_directory(&self, path: &Path) -> Directory {
        let mut directory = Directory { mode: 0o700, ..Directory::default() };
        let Ok(handle) = tree::open_dir(&self.handle, path) else { return directory };
        if let Ok(stat) = fs::fstat(&handle) {
            directory.mode = stat.st_mode & 0o7777;
        }
        let mut entries: Vec<(OsString, FileType)> = tree::entries(&handle).unwrap_or_default();
        entries.sort_unstable_by(|left, right| left.0.cmp(&right.0));
        for (name, file_type) in entries {
            let exception = self.exceptions.get(path).and_then(|exceptions| exceptions.get(name.as_os_str()));
            if is_left_out(&name, file_type.into(), exception.copied()) {
                continue;
            }
            if file_type != FileType::Directory {
                if let Some(file) = self.scan_file(handle.as_fd(), &name, Storage::NotStored, None) {
                    directory.files.push(file);
                }
            } else if path.iter().count() < tree::MAX_DEPTH {
                directory.directories.push(name);
            }
        }
        directory
    }

    /// Returns the entry for a regular file or a symbolic link, or `None` for anything else.
    fn scan_file(
        &self,
        parent: BorrowedFd<'_>,
        name: &OsStr,
        mut storage: Storage,
        earlier: Option<&File>,
    ) -> Option<File> {
        let stat = tree::stat_entry(parent, name).ok()?;
        if !matches!(tree::kind(&stat), FileType::RegularFile | FileType::Symlink) {
            return None;
        }
        let stamp = Stamp::of(&stat);
        let is_surely_readable = self.user == 0 || (stat.st_uid == self.user && stat.st_mode & 0o400 != 0);
        if !is_surely_readable
            && !stamp.is_symlink()
            && storage.is_in_layer()
            && tree::open_file(parent, name).is_err()
        {
            storage = Storage::NotStored;
        }
        let mut file = File {
            name: name.to_owned(),
            stamp,
            storage,
            is_settled: is_settled(stamp.changed, self.now),
            is_hard_link: false,
            stored_as: (0, Time::default()),
        };
        if let Some(earlier) = earlier {
            if earlier.storage == Storage::Link && file.storage == Storage::Copy {
                file.storage = Storage::Link;
            }
            if earlier.is_like(&file) {
                file.is_hard_link = earlier.is_hard_link;
                file.stored_as = earlier.stored_as;
            }
        }
        Some(file)
    }
}

/// `usual` is the storage of the files in the same directory that have no exception.
fn storage_for(exception: Option<&Exception<'_>>, usual: &Storage) -> Storage {
    if *usual == Storage::Mounted {
        return Storage::Mounted;
    }
    match exception {
        Some(Exception::Replaced { key, .. }) => Storage::Replacement(key.clone()),
        Some(Exception::Added(_)) => Storage::Object,
        Some(_) => Storage::NotStored,
        None => usual.clone(),
    }
}

fn is_left_out(name: &OsStr, kind: EntryKind, exception: Option<&Exception<'_>>) -> bool {
    kind == EntryKind::Special
        || matches!(exception, Some(Exception::Hidden | Exception::Omitted))
        || name.as_bytes().starts_with(STAGE_PREFIX)
}

/// Whether a file's `earlier` entry still holds, with no need for a `stat`. An object is named after its content, and a hard
/// link is the host's own file for as long as the name leads to it.
fn is_same_without_looking(earlier: &File, storage: &Storage, has_same_names: bool) -> bool {
    match (&earlier.storage, storage) {
        (Storage::Object, Storage::Object) => true,
        (Storage::Link, Storage::Copy) => earlier.is_hard_link && has_same_names,
        (Storage::Mounted, Storage::Mounted) => has_same_names,
        _ => false,
    }
}

/// Whether this directory of a git directory holds packs, loose objects or the files of Git LFS.
fn holds_objects(path: &Path) -> bool {
    let is_fan_out = |part: &OsStr| part.len() == 2 && part.as_bytes().iter().all(u8::is_ascii_hexdigit);
    let mut parts = path.iter().rev().peekable();
    let mut is_below = parts.next_if(|part| *part == "pack").is_some();
    while parts.next_if(|part| is_fan_out(part)).is_some() {
        is_below = true;
    }
    // A branch may be called `objects/ab`.
    is_below && parts.next().is_some_and(|part| part == "objects") && parts.all(|part| part != "refs")
}

/// Whether `name` is one of git's locks or temporary files. A copy of a lock would never be released.
fn is_transient_in_git(name: &OsStr) -> bool {
    let name = name.as_bytes();
    name.ends_with(b".lock")
        || name == b"gc.pid"
        || [&b"tmp_obj_"[..], b"tmp_pack_", b"tmp_idx_", b".tmp-"].iter().any(|start| name.starts_with(start))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_directories_of_objects_are_taken_for_unchanging() {
        for path in ["objects/ab", "objects/pack", "lfs/objects/ab/cd", "modules/sub/objects/0f"] {
            assert!(holds_objects(Path::new(path)), "{path}");
        }
        for path in ["", "objects", "objects/info", "refs/heads/objects/ab", "logs/refs/heads/objects/pack"] {
            assert!(!holds_objects(Path::new(path)), "{path}");
        }
    }
}
