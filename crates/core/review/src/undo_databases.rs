//! Finds the files that `undo` must leave alone although they look as the apply left them: those that a program has
//! open, and all files of a database that has been used since.

use std::collections::{HashMap, HashSet};
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};

use gabion_base::{Time, tree};
use rustix::fs::FileType;

use crate::content;
use crate::database_files::{self, holds_no_data, is_in_use};
use crate::journal::Step;

/// Returns the files that an undo of `steps` must leave alone. `applied_at` is when the apply began.
pub(crate) fn files_in_use(project: BorrowedFd<'_>, steps: &[Step], applied_at: Time) -> HashSet<PathBuf> {
    let mut written: HashMap<&Path, Option<&String>> = HashMap::new();
    for step in steps {
        if let Step::File { path, new, .. } = step {
            written.insert(&path.0, new.as_ref().map(|new| &new.digest));
        }
    }
    let mut in_use = HashSet::new();
    let mut found: HashMap<PathBuf, Vec<PathBuf>> = HashMap::new();
    let mut directories = HashMap::new();
    for path in written.keys() {
        if is_in_use(project, path) {
            in_use.insert(path.to_path_buf());
        }
        if let Some(directory) = outermost_database_directory(project, path, &mut directories) {
            found.entry(directory.to_owned()).or_insert_with(|| files_below(project, directory));
            continue;
        }
        let main = database_files::main_file_of(path).unwrap_or_else(|| path.to_path_buf());
        let is_there =
            |file: &PathBuf| written.contains_key(file.as_path()) || tree::stat(project, file).is_ok();
        if database_files::is_database_file(project, &main)
            && database_files::files_of(&main).skip(1).any(|side| is_there(&side))
        {
            found.insert(main.clone(), database_files::files_of(&main).collect());
        }
    }
    for (database, mut files) in found {
        files
            .extend(written.keys().filter(|path| path.starts_with(&database)).map(|path| path.to_path_buf()));
        let has_been_used = |file: &PathBuf| match written.get(file.as_path()) {
            _ if is_in_use(project, file) => true,
            Some(digest) => content::digest_at(project, file).as_ref() != *digest,
            None => tree::stat(project, file).is_ok_and(|stat| {
                Time::modified(&stat) > applied_at && !holds_no_data(file, &database, stat.st_size as u64)
            }),
        };
        if files.iter().any(has_been_used) {
            in_use.extend(files);
        }
    }
    in_use
}

/// Returns the outermost directory above `path` that is a database. `cache` remembers the answer for each directory.
fn outermost_database_directory<'p>(
    project: BorrowedFd<'_>,
    path: &'p Path,
    cache: &mut HashMap<PathBuf, bool>,
) -> Option<&'p Path> {
    let mut outermost = None;
    for directory in path.ancestors().skip(1).filter(|above| above.parent().is_some()) {
        let has = |name: &str| tree::stat(project, directory.join(name)).is_ok();
        let is_database = *cache
            .entry(directory.to_path_buf())
            .or_insert_with(|| database_files::is_database_directory(has));
        if is_database {
            outermost = Some(directory);
        }
    }
    outermost
}

fn files_below(project: BorrowedFd<'_>, directory: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    let mut waiting = vec![directory.to_owned()];
    while let Some(path) = waiting.pop() {
        for (name, file_type) in tree::open_dir(project, &path).and_then(tree::entries).unwrap_or_default() {
            if file_type == FileType::Directory {
                waiting.push(path.join(name));
            } else {
                files.push(path.join(name));
            }
        }
    }
    files
}
