//! Keeps the files of one database together. Half of the sandbox's files beside half of the host's would be a damaged
//! database, so they are applied all together or not at all, and never merged.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use gabion_base::tree;
use gabion_survey::EntryKind as FileKind;
use rustix::fs::{FileType, Stat};

use crate::change::{Change, Kind};
use crate::content::Fingerprint;
use crate::database_files::{
    DIRECTORY_MARKERS, Database, files_of, holds_no_data, is_database_directory, is_database_file, is_in_use,
    main_file_of,
};
use crate::merge_base::{HostDirectory, MergeBase};
use crate::trees::ComparedTrees;

/// Marks the changes that belong to a database, and gives all of one database the same verdict.
pub(crate) fn group(base: &MergeBase<'_>, trees: &ComparedTrees, all: &mut Vec<Change>) {
    let Ok(project) = trees.project() else { return };
    let mut groups: BTreeMap<(PathBuf, bool), Vec<usize>> = BTreeMap::new();
    let mut finder = DatabaseFinder::new(trees, project, all);
    for (index, change) in all.iter().enumerate().filter(|(_, change)| !change.is_directory) {
        if let Some(database) = finder.database_of(change) {
            groups.entry(database).or_default().push(index);
        }
    }
    let mut needless = HashSet::new();
    for ((path, is_directory), candidates) in groups {
        let mut members = Vec::new();
        for index in candidates {
            let change = &all[index];
            let is_empty = |file: Fingerprint| holds_no_data(&change.path, &path, file.size);
            // Merely reading a database writes such files, or removes them.
            let is_needless = change.own.into_iter().chain(change.host).all(is_empty);
            if is_needless {
                needless.insert(index);
            } else {
                members.push(index);
            }
        }
        if !members.is_empty() {
            mark_members(
                base,
                project,
                Database { path, is_directory, has_host_only_change: false },
                members,
                all,
            );
        }
    }
    let kept = std::mem::take(all).into_iter().enumerate().filter(|(index, _)| !needless.contains(index));
    *all = kept.map(|(_, change)| change).collect();
}

/// Compares all of the host's files of `database` with the base, and makes either all of its `members` conflicts or
/// none. The members are indexes into `all`.
fn mark_members(
    base: &MergeBase<'_>,
    project: BorrowedFd<'_>,
    mut database: Database,
    mut members: Vec<usize>,
    all: &mut Vec<Change>,
) {
    let changed: HashSet<PathBuf> = members.iter().map(|index| all[*index].path.clone()).collect();
    let mut has_conflict = members.iter().any(|index| all[*index].conflict);
    let mut is_open = false;
    visit_host_files(base, project, &database.path.clone(), database.is_directory, &mut |file| {
        is_open |= file.now.is_some() && is_in_use(project, file.path);
        let is_dataless =
            holds_no_data(file.path, &database.path, file.now.map_or(0, |now| now.st_size as u64));
        match (file.was_there, file.now) {
            _ if changed.contains(file.path) => {}
            (true, Some(now)) if is_dataless || base.is_unchanged(file.path, now, file.side) => {}
            (true, None) if main_file_of(file.path).is_some() => {}
            (true, _) => {
                has_conflict = true;
                database.has_host_only_change = true;
            }
            (false, Some(now)) if !is_dataless => {
                // The file belongs to the host's version, so it has to go if the sandbox's is preferred.
                has_conflict = true;
                members.push(all.len());
                let deletion = Change::new(file.path.to_owned(), Kind::Deleted, FileKind::File);
                all.push(Change { host: Some(Fingerprint::of(now)), ..deletion });
            }
            (false, _) => {}
        }
    });
    let database = Arc::new(database);
    for index in members {
        let change = &mut all[index];
        change.conflict = has_conflict || is_open;
        change.is_in_use = is_open;
        change.database = Some(Arc::clone(&database));
    }
}

/// A file of a database that the host has, or that the base has.
struct DatabaseFile<'a> {
    path: &'a Path,
    side: &'a HostDirectory,
    was_there: bool,
    now: Option<&'a Stat>,
}

fn visit_host_files(
    base: &MergeBase<'_>,
    project: BorrowedFd<'_>,
    database: &Path,
    is_directory: bool,
    visit: &mut dyn FnMut(DatabaseFile<'_>),
) {
    let directory = if is_directory { database } else { database.parent().unwrap_or(database) };
    let side = base.host_directory_at(project, directory);
    let before = base.entries(directory, &side);
    let paths: Vec<PathBuf> = if is_directory {
        let now = side.directory.as_ref().and_then(|open| tree::entries(open).ok()).unwrap_or_default();
        let new_names = now.iter().map(|(name, _)| name).filter(|name| !before.contains_key(*name));
        before.keys().chain(new_names).map(|name| directory.join(name)).collect()
    } else {
        files_of(database).collect()
    };
    for path in paths {
        let name = path.file_name().unwrap_or_default();
        let was = before.get(name).copied();
        let now = side.stat(name);
        let now_kind = now.as_ref().map(|now| FileKind::from(tree::kind(now)));
        if ![was, now_kind].contains(&Some(FileKind::Directory)) {
            let now = now.as_ref().filter(|now| tree::kind(now) == FileType::RegularFile);
            visit(DatabaseFile { path: &path, side: &side, was_there: was == Some(FileKind::File), now });
        } else if is_directory && path.iter().count() < tree::MAX_DEPTH {
            visit_host_files(base, project, &path, true, visit);
        }
    }
}

/// Tells which database a change belongs to.
struct DatabaseFinder<'a> {
    trees: &'a ComparedTrees,
    project: BorrowedFd<'a>,
    /// The changes that could be a database's main file, because a side file has changed too.
    with_side_files: HashMap<PathBuf, Option<&'a Change>>,
    /// The changed files that mark a directory as a database.
    marks: HashSet<&'a Path>,
    /// For each directory, the outermost database at or above it.
    directories: HashMap<&'a Path, Option<&'a Path>>,
}

impl<'a> DatabaseFinder<'a> {
    fn new(trees: &'a ComparedTrees, project: BorrowedFd<'a>, all: &'a [Change]) -> Self {
        let mut with_side_files: HashMap<PathBuf, Option<&Change>> =
            all.iter().filter_map(|change| Some((main_file_of(&change.path)?, None))).collect();
        let mut marks = HashSet::new();
        for change in all {
            if let Some(main) = with_side_files.get_mut(&change.path) {
                *main = Some(change);
            }
            let name = change.path.file_name().unwrap_or_default();
            if DIRECTORY_MARKERS.iter().copied().flatten().any(|mark| name == *mark) {
                marks.insert(change.path.as_path());
            }
        }
        Self { trees, project, with_side_files, marks, directories: HashMap::new() }
    }

    /// Returns the path of the database that `change` belongs to, and whether that is a directory.
    fn database_of(&mut self, change: &'a Change) -> Option<(PathBuf, bool)> {
        if let Some(directory) = self.enclosing_database(change.path.parent()?) {
            return Some((directory.to_owned(), true));
        }
        let main = main_file_of(&change.path).unwrap_or_else(|| change.path.clone());
        let own = self.with_side_files.get(&main).copied();
        let has_side_files = own.is_some()
            || (change.host.is_some()
                && files_of(&main).skip(1).any(|side| tree::stat(self.project, side).is_ok()));
        if !has_side_files {
            return None;
        }
        // `yarn` is no database for having a `yarn-lock` beside it.
        let own = own.flatten().and_then(|change| self.trees.locate_sandbox_file(change).ok());
        let is_database = own.is_some_and(|(layer, path)| is_database_file(layer, path))
            || is_database_file(self.project, &main);
        if is_database { Some((main, false)) } else { None }
    }

    fn enclosing_database(&mut self, directory: &'a Path) -> Option<&'a Path> {
        let parent = directory.parent()?;
        if let Some(known) = self.directories.get(directory) {
            return *known;
        }
        let mut found = self.enclosing_database(parent);
        if found.is_none() {
            let host = tree::open_dir(self.project, directory).ok();
            let has = |name: &str| {
                host.as_ref().is_some_and(|host| tree::stat_entry(host, name.as_ref()).is_ok())
                    || (!self.marks.is_empty() && self.marks.contains(directory.join(name).as_path()))
            };
            if is_database_directory(has) {
                found = Some(directory);
            }
        }
        self.directories.insert(directory, found);
        found
    }
}
