//! Lists a child's changes, by comparing its files with those that it inherited from its parent. They are shown to the
//! parent, so nothing of the host's is read that the child could not see.

mod import;
mod rewind;

use std::collections::HashSet;
use std::ffi::OsStr;
use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use gabion_base::{Context, Error, Result, entry, raw, text, tree, whiteout};
use gabion_policy::paths::below;
use gabion_store::{Area, AreaKind, HANDED_OVER_DIRECTORY};
use rustix::fs::{self, FileType, Mode, Stat};
use serde::{Deserialize, Serialize};

pub use import::ChildImport;

use crate::change::{Change, Kind};
use crate::change_list::Changes;
use crate::content::{Fingerprint, MAX_READ_SIZE};
use crate::layers::{Entry, Overlay};
use crate::merge_base::MergeBase;
use crate::sandbox_view::SYNC_DRAFTS;
use crate::trees::ComparedTrees;
use crate::{Ledger, ReviewedSandbox, compare, ignored};

/// One of a child's changes with the content before and after, as it is sent to the parent.
#[derive(Serialize, Deserialize)]
pub struct ChildChange {
    /// The path, relative to the project.
    #[serde(with = "raw")]
    pub path: PathBuf,
    pub before: Option<FileVersion>,
    pub after: Option<FileVersion>,
    /// What the child started from is lost, so `before` cannot be merged on.
    pub is_conflict: bool,
}

/// The mode and content of a file, link or directory.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileVersion {
    /// The mode, with the type of file.
    pub(crate) mode: u32,
    /// A file's content, or a link's target.
    #[serde(with = "serde_bytes")]
    pub(crate) bytes: Vec<u8>,
}

impl FileVersion {
    pub(crate) fn new(file: Fingerprint, read: impl FnOnce() -> io::Result<Vec<u8>>) -> io::Result<Self> {
        Ok(match file.file_type() {
            kind @ (FileType::RegularFile | FileType::Symlink) => {
                Self { mode: kind.as_raw_mode() | file.permissions(), bytes: read()? }
            }
            kind => Self { mode: kind.as_raw_mode(), bytes: Vec::new() },
        })
    }

    pub(crate) fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.mode)
    }
}

/// Finds an entry that may be handed over. Pipes and sockets are not, and what the child could not see of the project
/// is not there for it.
fn find_visible<'a>(side: &'a Overlay, name: &OsStr, sees_host: bool) -> Option<Entry<'a>> {
    let entry = side.find(name)?;
    let is_plain =
        matches!(tree::kind(&entry.stat), FileType::RegularFile | FileType::Directory | FileType::Symlink);
    if is_plain && (sees_host || !entry.is_in_foundation) { Some(entry) } else { None }
}

struct ChildChangeFinder<'a> {
    withheld: HashSet<&'a Path>,
    /// The project's owner. Root can read a stranger's private files in the project, and its sandboxes cannot.
    owner: u32,
    found: Vec<Change>,
    /// The area that is being walked has no baseline.
    lies_on_host: bool,
    /// The paths in such areas that differ, and that no inherited layer has.
    unlayered: HashSet<PathBuf>,
    being_renamed: Vec<PathBuf>,
}

impl ChildChangeFinder<'_> {
    fn is_readable_by_sandbox(&self, stat: &Stat) -> bool {
        let needed = if tree::kind(stat) == FileType::Directory { 0o5 } else { 0o4 };
        stat.st_uid == self.owner || stat.st_mode & needed == needed
    }

    fn compare_directory(
        &mut self,
        path: &Path,
        inherited: &Overlay,
        own: &Overlay,
        sees_host: bool,
    ) -> rustix::io::Result<()> {
        if path.iter().count() > tree::MAX_DEPTH {
            return Err(rustix::io::Errno::NAMETOOLONG);
        }
        for name in inherited.names_with(own)?.iter().filter(|name| *name != ".git" && *name != SYNC_DRAFTS) {
            let path = path.join(name);
            let on_host = inherited.in_foundation(name).or_else(|| own.in_foundation(name));
            let sees_host = sees_host
                && !self.withheld.contains(path.as_path())
                && on_host.is_none_or(|stat| self.is_readable_by_sandbox(&stat));
            let before = find_visible(inherited, name, sees_host);
            let after = find_visible(own, name, sees_host);
            if whiteout::is_rename_holder(name) {
                self.being_renamed.extend(compare::paths_being_renamed(&own.stack, &path));
                continue;
            }
            if let (Some(old), Some(new)) = (&before, &after)
                && old.is_same_as(new, name)
            {
                continue;
            }
            if self.lies_on_host && sees_host && !inherited.is_layered(name) {
                self.unlayered.insert(path.clone());
            }
            let inner_inherited = inherited.enter(name, before.as_ref())?;
            let inner_own = own.enter(name, after.as_ref())?;
            self.add_changes(&path, [before.as_ref(), after.as_ref()], |finder| {
                finder.compare_directory(&path, &inner_inherited, &inner_own, sees_host)
            })?;
        }
        Ok(())
    }

    /// Adds the changes between the old and the new entry at `path`, in the order in which they can be applied.
    /// `descend` adds those inside a directory.
    fn add_changes(
        &mut self,
        path: &Path,
        entries: [Option<&Entry<'_>>; 2],
        descend: impl FnOnce(&mut Self) -> rustix::io::Result<()>,
    ) -> rustix::io::Result<()> {
        let change = |kind, old: Option<&Entry<'_>>, new: Option<&Entry<'_>>| Change {
            hold: None,
            is_directory: old.or(new).is_some_and(Entry::is_directory),
            host: old.map(|old| Fingerprint::of(&old.stat)),
            own: new.map(|new| Fingerprint::of(&new.stat)),
            inherited_level: old.map_or(0, |old| old.level),
            level: new.map_or(0, |new| new.level),
            ..Change::new(path.to_owned(), kind, gabion_survey::EntryKind::File)
        };
        let [old_file, new_file] = entries.map(|side| side.filter(|found| !found.is_directory()));
        let [old_directory, new_directory] = entries.map(|side| side.filter(|found| found.is_directory()));
        if old_file.is_some() && new_file.is_none() {
            self.found.push(change(Kind::Deleted, old_file, None));
        }
        let found_before = self.found.len();
        if old_directory.is_some() || new_directory.is_some() {
            descend(self)?;
        }
        let implied = self.found.len() > found_before;
        match (old_directory, new_directory) {
            (Some(_), None) => {
                self.found.push(Change { implied, ..change(Kind::Deleted, old_directory, None) })
            }
            (None, Some(_)) if !implied => self.found.push(change(Kind::Added, None, new_directory)),
            _ => {}
        }
        if new_file.is_some() {
            self.found.push(change(
                if old_file.is_some() { Kind::Modified } else { Kind::Added },
                old_file,
                new_file,
            ));
        }
        Ok(())
    }
}

/// Lists the changes that a child has not yet handed over to its parent.
pub(crate) fn changes(reviewed: ReviewedSandbox<'_>) -> Result<Changes> {
    let ReviewedSandbox { store, sandbox, record } = reviewed;
    if !record.is_reviewed() {
        return Ok(Changes::default());
    }
    let project = match reviewed.open_project_copy() {
        Some(copy) => Ok(copy),
        None => tree::open_root(&record.workspace),
    };
    let project = project.cannot_on("read the project", &record.workspace)?;
    let owner = fs::fstat(&project).cannot_on("read the project", &record.workspace)?.st_uid;
    let withheld = record.withheld.iter().map(PathBuf::as_path).collect();
    let mut finder = ChildChangeFinder {
        withheld,
        owner,
        found: Vec::new(),
        lies_on_host: true,
        unlayered: HashSet::new(),
        being_renamed: Vec::new(),
    };
    let mut trees = ComparedTrees::default();
    for area in record.areas.iter().filter(|area| area.part == AreaKind::Project) {
        let Some(prefix) = below(&area.target, &record.workspace) else { continue };
        let baseline = if area.target == record.workspace { record.baseline.as_ref() } else { None };
        finder.lies_on_host = baseline.is_none();
        let lowest = || match baseline {
            Some(baseline) => store.open_baseline(baseline, &record.workspace),
            None => Ok(Vec::from_iter(tree::open_dir(&project, prefix).ok())),
        };
        let overlay = |top: Option<PathBuf>, area: Option<&Area>| -> Result<Overlay> {
            let layers = area.iter().flat_map(|area| &area.layers).map(|id| store.open_layer(id));
            let top = top.and_then(|top| tree::open_dir(sandbox, top).ok()).map(Ok);
            Ok(Overlay::new(top.into_iter().chain(layers).collect::<Result<_>>()?, lowest()?))
        };
        let first =
            record.origin.iter().flat_map(|saved| &saved.areas).find(|first| first.target == area.target);
        let inherited = overlay(Some(Path::new(HANDED_OVER_DIRECTORY).join(prefix)), first)?;
        let own = overlay(area.upper.as_ref().map(|upper| upper.0.clone()), Some(area))?;
        finder
            .compare_directory(prefix, &inherited, &own, true)
            .cannot(&format!("read the files of {}", sandbox.name))?;
        trees.areas.push((prefix.to_owned(), own.stack));
        trees.inherited_areas.push((prefix.to_owned(), inherited.stack));
    }
    let has_unfinished_rename = compare::omit_unfinished_renames(&mut finder.found, &finder.being_renamed);
    if !finder.unlayered.is_empty() {
        let is_wanted =
            |change: &&mut Change| !change.is_directory && finder.unlayered.contains(&change.path);
        let files = finder.found.iter_mut().filter(is_wanted);
        trees.rewound = MergeBase::with(reviewed, &Ledger::load(reviewed)?, |merge_base| {
            rewind::rewind(merge_base, project.as_fd(), files)
        })?;
    }
    ignored::mark(project.as_fd(), record, &mut finder.found, &mut []);
    Ok(Changes { all: finder.found, trees, has_unfinished_rename, ..Changes::default() })
}

impl Changes {
    /// Reads each of a child's changes that `is_wanted`, for its parent.
    pub fn offers(&self, is_wanted: impl Fn(&Change) -> bool) -> impl Iterator<Item = Result<ChildChange>> {
        self.all.iter().filter(move |change| is_wanted(change)).map(|change| {
            let unreadable = |error: io::Error| {
                Error::new(format!("cannot hand over {}: {error}", text::path(&change.path)))
                    .fix("a file may have up to 64 MiB; name the other paths after --")
            };
            let before = change
                .host
                .map(|file| FileVersion::new(file, || self.trees.read_host_file(change, MAX_READ_SIZE)));
            let after = change
                .own
                .map(|file| FileVersion::new(file, || self.trees.read_sandbox_file(change, MAX_READ_SIZE)));
            let before = before.transpose().map_err(unreadable)?;
            let after = after.transpose().map_err(unreadable)?;
            Ok(ChildChange { path: change.path.clone(), before, after, is_conflict: change.conflict })
        })
    }

    /// Adds a child's changes that `is_wanted` to what it counts as inherited, so that they are changes no more.
    pub fn note_handed_over(
        &self,
        reviewed: ReviewedSandbox<'_>,
        is_wanted: impl Fn(&Change) -> bool,
    ) -> Result<()> {
        let note = |change: &Change| -> io::Result<()> {
            let mut parent = tree::open_dir(reviewed.sandbox, "")?;
            for name in
                Path::new(HANDED_OVER_DIRECTORY).join(change.path.parent().unwrap_or(&change.path)).iter()
            {
                if tree::open_dir(&parent, name).is_err() {
                    tree::remove(&parent, name)?;
                    fs::mkdirat(&parent, name, Mode::RWXU)?;
                }
                parent = tree::open_dir(&parent, name)?;
            }
            let name = change.path.file_name().unwrap_or_default();
            tree::remove(&parent, name)?;
            match change.kind {
                Kind::Deleted => Ok(whiteout::make(&parent, name)?),
                _ if change.is_directory => Ok(fs::mkdirat(&parent, name, Mode::RWXU)?),
                _ => {
                    let (layer, path) = self.trees.locate_sandbox_file(change)?;
                    entry::copy((tree::open_parent(layer, path)?.0.as_fd(), name), (parent.as_fd(), name))
                }
            }
        };
        for change in self.all.iter().filter(|change| is_wanted(change)) {
            note(change).cannot_on("note as applied", &change.path)?;
        }
        Ok(())
    }
}
