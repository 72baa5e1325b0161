//! Lists a git directory's objects, and the files that name commits, without running git.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use gabion_base::{Context, Error, Result, Time, digest, hex, text, tree};
use gabion_policy::paths::{below, join};

use super::SecretSearch;
use crate::git_refs::{self, STASH};
use crate::listing::{Directory, EntryKind};
use crate::reftable::{Sections, Tables, is_table};

/// Outside the reflogs and the reftables, these files can name a commit that is not history.
const NAMING_FILES: [&str; 14] = [
    "CHERRY_PICK_HEAD",
    "FETCH_HEAD",
    "MERGE_AUTOSTASH",
    "MERGE_HEAD",
    "ORIG_HEAD",
    "REBASE_HEAD",
    "REVERT_HEAD",
    "autostash",
    "git-rebase-todo",
    "onto",
    "orig-head",
    "packed-refs",
    "stopped-sha",
    STASH,
];
const MAX_PACK_INDEX_SIZE: u64 = 4 << 30;

/// Objects that are judged together.
pub(super) enum ObjectGroup {
    /// One of the directories `objects/00` to `objects/ff`. Its version changes whenever its names do.
    Loose {
        directory: PathBuf,
        version: String,
    },
    Pack {
        index: PathBuf,
    },
}

impl ObjectGroup {
    /// Two groups with the same key have the same objects.
    pub fn key(&self) -> String {
        let name = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        match self {
            Self::Loose { directory, version } => format!("{} {version}", name(directory)),
            Self::Pack { index } => name(index),
        }
    }
}

/// The files of one git directory, as a survey found them.
pub(super) struct SurveyedFiles<'a> {
    search: &'a SecretSearch<'a>,
    /// The surveyed directories, by their paths in the git directory.
    directories: BTreeMap<&'a Path, &'a Directory>,
}

impl<'a> SurveyedFiles<'a> {
    pub fn of(search: &'a SecretSearch<'a>) -> Self {
        let (root, survey) = search.surveyed;
        let mut directories = BTreeMap::new();
        if let Some(common) = below(search.common, root) {
            for directory in &survey.directories {
                // A submodule's git directory is a repository of its own.
                if let Some(relative) = below(&directory.path, common)
                    && !relative.starts_with("modules")
                {
                    directories.insert(relative, directory);
                }
            }
        }
        Self { search, directories }
    }

    /// Returns the paths on the host of the files in a directory of the git directory.
    fn files_in(&self, relative: &Path) -> Result<Vec<PathBuf>> {
        let Some(directory) = self.directories.get(relative) else { return Ok(Vec::new()) };
        let (root, survey) = self.search.surveyed;
        let entries = survey.entries_of(directory).cannot_on("read the survey of", root)?;
        let files = entries.into_iter().filter(|(_, kind)| *kind != EntryKind::Directory);
        Ok(files.map(|(name, _)| join(self.search.common, relative).join(name)).collect())
    }

    /// Returns a group for each directory of loose objects, and for each pack that has to be judged.
    pub fn groups(&self) -> Result<Vec<ObjectGroup>> {
        let mut groups = Vec::new();
        for (relative, directory) in &self.directories {
            if relative.parent() == Some(Path::new("objects"))
                && relative.file_name().is_some_and(|name| name.len() == 2)
            {
                let version = if directory.settled {
                    format!("{} {}", directory.inode, directory.changed.0)
                } else {
                    gabion_store::unique_id()
                };
                groups.push(ObjectGroup::Loose { directory: self.search.common.join(relative), version });
            }
        }
        let files = self.files_in(Path::new("objects/pack"))?;
        for index in files.iter().filter(|file| file.extension() == Some(OsStr::new("idx"))) {
            // The remote of a partial clone has all that is in a promisor pack.
            if files.contains(&index.with_extension("pack"))
                && !files.contains(&index.with_extension("promisor"))
            {
                groups.push(ObjectGroup::Pack { index: index.clone() });
            }
        }
        Ok(groups)
    }

    /// Calls `visit` with the id of each of the group's objects.
    pub fn for_each_object(
        &self,
        group: &ObjectGroup,
        sha256: bool,
        mut visit: impl FnMut(&str),
    ) -> Result<()> {
        match group {
            ObjectGroup::Pack { index } => for_each_packed_object(index, sha256, visit)?,
            ObjectGroup::Loose { directory, .. } => {
                let prefix = directory.file_name().unwrap_or_default().to_string_lossy();
                for file in self.files_in(&Path::new("objects").join(&*prefix))? {
                    let id = format!("{prefix}{}", file.file_name().unwrap_or_default().to_string_lossy());
                    if git_refs::is_object_id(&id) {
                        visit(&id);
                    }
                }
            }
        }
        Ok(())
    }

    /// Returns a pack's own files, and those that list its objects along with other packs'.
    pub fn belonging_to_pack(&self, index: &Path) -> Result<Vec<PathBuf>> {
        let mut files = self.files_in(Path::new("objects/pack"))?;
        files.retain(|file| {
            let name = file.file_name().unwrap_or_default();
            file.file_stem() == index.file_stem() || name.as_encoded_bytes().starts_with(b"multi-pack-index")
        });
        files.push(index.with_file_name("multi-pack-index.d"));
        Ok(files)
    }

    /// Returns what git is still receiving, or has left half written. It cannot be judged, and git does not use it.
    pub fn unfinished(&self) -> Result<Vec<PathBuf>> {
        let files = self.files_in(Path::new("objects/pack"))?;
        let mut unfinished = Vec::new();
        for file in &files {
            if file.extension() == Some(OsStr::new("pack")) && !files.contains(&file.with_extension("idx")) {
                unfinished.push(file.clone());
            }
        }
        for relative in self.directories.keys() {
            if relative.parent() == Some(Path::new("objects"))
                && relative.to_string_lossy().contains("incoming-")
            {
                unfinished.push(self.search.common.join(relative));
            }
        }
        Ok(unfinished)
    }

    /// Returns where git leaves the text of files and of changes, with no path to judge it by. Git works without them.
    pub fn plain_copies(&self) -> Vec<PathBuf> {
        let common = self.search.common;
        let mut copies = vec![common.join("lost-found"), common.join("COMMIT_EDITMSG")];
        for relative in self.directories.keys() {
            match relative.parent().and_then(Path::to_str) {
                Some("rr-cache") => copies.push(common.join(relative)),
                Some("worktrees") => copies.push(common.join(relative).join("COMMIT_EDITMSG")),
                _ => {}
            }
        }
        copies
    }

    /// Returns the reflogs and the other files that may name a commit that is not history, each with the ids in it.
    pub fn naming_commits(&self) -> Result<Vec<(PathBuf, BTreeSet<String>)>> {
        let common = tree::open_absolute(self.search.common).cannot_on("read", self.search.common)?;
        let mut found = Vec::new();
        for relative in self.directories.keys().filter(|relative| !relative.starts_with("objects")) {
            // A linked working tree's own refs, as for a bisection, are not among the tips of history.
            let has_logs = relative.iter().any(|part| part == "logs")
                || (relative.starts_with("worktrees") && relative.iter().any(|part| part == "refs"));
            for file in self.files_in(relative)? {
                let read =
                    || git_refs::read_list(&common, relative.join(file.file_name().unwrap_or_default()));
                if is_table(&file) {
                    found.push((file.clone(), ids_in_table(&read())));
                } else if has_logs || NAMING_FILES.iter().any(|name| file.ends_with(name)) {
                    found.push((file.clone(), ids_in_text(&read())));
                }
            }
        }
        Ok(found)
    }

    /// Returns the git directory of each working tree that has an index.
    pub fn with_index(&self) -> Vec<PathBuf> {
        let mut directories = git_refs::working_trees(self.search.common);
        directories.retain(|directory| directory.join("index").is_file());
        directories
    }

    /// Returns a digest that changes whenever an index does. With `has_secrets`, it also changes whenever a reflog or a stash
    /// names another commit.
    pub fn private_state(&self, has_secrets: bool) -> Result<String> {
        let mut state = String::new();
        for directory in self.with_index() {
            state += &index_version(&directory);
        }
        if has_secrets {
            state += &format!("{:?}", self.naming_commits()?);
        }
        Ok(digest(state.as_bytes()))
    }
}

fn index_version(directory: &Path) -> String {
    match rustix::fs::stat(directory.join("index")) {
        Ok(stat) => format!("{} {} {}\n", stat.st_ino, Time::changed(&stat).0, stat.st_size),
        Err(_) => String::new(),
    }
}

fn ids_in_text(content: &[u8]) -> BTreeSet<String> {
    let content = String::from_utf8_lossy(content);
    content.split_ascii_whitespace().filter(|word| git_refs::is_object_id(word)).map(str::to_owned).collect()
}

fn ids_in_table(table: &[u8]) -> BTreeSet<String> {
    let mut tables = Tables::default();
    tables.add(table, Sections::RefsAndLogs);
    let mut ids: BTreeSet<String> = tables.refs.into_values().collect();
    for entry in tables.logs.into_values().flat_map(BTreeMap::into_values) {
        ids.extend([entry.old, entry.new]);
    }
    ids.retain(|id| git_refs::is_object_id(id));
    ids
}

/// Returns the ids that every ref but the stash, and every detached `HEAD`, point to.
pub(super) fn history_tips(common: &Path) -> BTreeSet<String> {
    let mut tips = BTreeSet::new();
    if let Ok(directory) = tree::open_absolute(common) {
        for (name, found) in git_refs::read_refs(directory.as_fd(), "refs") {
            if name != STASH {
                tips.insert(found.commit);
            }
        }
    }
    for directory in git_refs::working_trees(common) {
        let Ok(directory) = tree::open_absolute(&directory) else { continue };
        if let Some(head) = git_refs::read_head(directory)
            && git_refs::is_object_id(&head)
        {
            tips.insert(head);
        }
    }
    tips
}

/// A pack's index of version 2 has a header, a table of 256 running counts, and then the ids in order. See gitformat-pack(5).
const INDEX_HEADER: &[u8] = b"\xfftOc\0\0\0\x02";
const INDEX_IDS_START: usize = INDEX_HEADER.len() + 256 * 4;

/// Returns how many objects the pack with this index has, or 0 if the index cannot be read.
pub(super) fn count_packed(index: &Path) -> u64 {
    let mut count = [0; 4];
    let Ok(file) = std::fs::File::open(index) else { return 0 };
    if file.read_exact_at(&mut count, INDEX_IDS_START as u64 - 4).is_err() {
        return 0;
    }
    u32::from_be_bytes(count).into()
}

pub(super) fn for_each_packed_object(index: &Path, sha256: bool, mut visit: impl FnMut(&str)) -> Result<()> {
    let directory = tree::open_absolute(index.parent().unwrap_or(index)).cannot_on("read", index)?;
    let content = tree::read(directory, index.file_name().unwrap_or_default(), MAX_PACK_INDEX_SIZE)
        .cannot_on("read", index)?;
    let id_length = if sha256 { 32 } else { 20 };
    let end = INDEX_IDS_START + count_packed(index) as usize * id_length;
    if !content.starts_with(INDEX_HEADER) || content.len() < end {
        return Err(Error::new(format!("{} is damaged, or from a git before 1.5.2", text::path(index))));
    }
    for id in content[INDEX_IDS_START..end].chunks(id_length) {
        visit(&hex(id));
    }
    Ok(())
}
