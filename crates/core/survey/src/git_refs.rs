//! Reads where a repository is, and its refs, without running git. Anyone may have written them.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use gabion_base::tree;
use gabion_policy::paths::{is_within, normalize};
use gabion_store::{Branch, Repository, Worktree};
use rustix::fs::FileType;

use crate::reftable::{self, Sections, Tables};

pub const BRANCHES: &str = "refs/heads";
pub const TAGS: &str = "refs/tags";
pub const NOTES: &str = "refs/notes";
pub const STASH: &str = "refs/stash";
pub const STASH_LOG: &str = "logs/refs/stash";
/// The limit for files with many lines, such as `packed-refs` and reflogs.
pub const MAX_LIST_SIZE: u64 = 256 << 20;
/// The limit for files with one line, such as a ref's file or `commondir`.
const MAX_POINTER_SIZE: u64 = 4096;

pub fn is_object_id(text: &str) -> bool {
    [40, 64].contains(&text.len()) && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

/// Whether `name` is under `refs/` and follows the rules of `git check-ref-format`.
pub fn is_ref_name(name: &str) -> bool {
    let is_part = |part: &str| !part.is_empty() && !part.starts_with('.') && !part.ends_with(".lock");
    name.starts_with("refs/")
        && name.len() < 1024
        && name.split('/').all(is_part)
        && !(name.contains("..") || name.contains("@{") || name.ends_with('.'))
        && !name.contains(|character: char| character.is_control() || " ~^:?*[\\".contains(character))
}

/// Parses the content of a ref's file, which is an object id, or `ref: ` and a branch.
pub fn parse_value(bytes: &[u8]) -> Option<String> {
    let value = std::str::from_utf8(bytes).ok()?.trim_end();
    let is_valid = match value.strip_prefix("ref: ") {
        Some(name) => name.starts_with("refs/heads/") && is_ref_name(name),
        None => is_object_id(value),
    };
    if is_valid { Some(value.to_owned()) } else { None }
}

/// Reads a ref that has a file of its own.
pub fn read_value(directory: impl AsFd, name: impl AsRef<Path>) -> Option<String> {
    parse_value(&tree::read(directory, name, MAX_POINTER_SIZE).ok()?)
}

/// Returns the names and ids in a `packed-refs` file that are under `prefix`.
pub fn parse_packed<'a>(bytes: &'a [u8], prefix: &'a str) -> impl Iterator<Item = (&'a str, &'a str)> {
    bytes.split(|byte| *byte == b'\n').filter_map(move |line| {
        let (id, name) = std::str::from_utf8(line).ok()?.split_once(' ')?;
        if name.starts_with(prefix) && is_object_id(id) && is_ref_name(name) {
            Some((name, id))
        } else {
            None
        }
    })
}

/// Reads a file of a git directory. One that is missing, unreadable or too large counts as empty.
pub fn read_list(directory: impl AsFd, name: impl AsRef<Path>) -> Vec<u8> {
    tree::read(directory, name, MAX_LIST_SIZE).unwrap_or_default()
}

pub fn uses_reftable(directory: impl AsFd) -> bool {
    tree::stat(directory, reftable::LIST).is_ok()
}

/// Returns `None` if the git directory keeps its refs in files, or if its tables cannot be read.
pub fn read_tables(directory: BorrowedFd<'_>, sections: Sections) -> Option<Tables> {
    /// Git may replace some tables with one while they are being read.
    const MAX_ATTEMPTS: usize = 5;
    if !uses_reftable(directory) {
        return None;
    }
    let read = |path: &str| tree::read(directory, path, reftable::MAX_SIZE).ok();
    for _ in 0..MAX_ATTEMPTS {
        if let Some(tables) = Tables::read(read, sections) {
            return Some(tables);
        }
    }
    None
}

/// Reads the value of one ref, wherever it is kept.
pub fn read_ref(directory: BorrowedFd<'_>, name: &str) -> Option<String> {
    if let Some(value) = read_value(directory, name) {
        return Some(value);
    }
    if let Some(tables) = read_tables(directory, Sections::Refs) {
        return parse_value(tables.refs.get(name)?.as_bytes());
    }
    let packed = read_list(directory, "packed-refs");
    parse_packed(&packed, name).find(|(found, _)| *found == name).map(|(_, id)| id.to_owned())
}

/// Reads what a working tree has checked out, from its git directory.
pub fn read_head(directory: impl AsFd) -> Option<String> {
    read_ref(directory.as_fd(), "HEAD")
}

/// Reads the lines of a ref's reflog, oldest first.
pub fn read_log(directory: BorrowedFd<'_>, name: &str) -> Vec<u8> {
    match read_tables(directory, Sections::RefsAndLogs) {
        Some(tables) => tables.log_as_text(name),
        None => read_list(directory, format!("logs/{name}")),
    }
}

/// Reads the stashes' commits, oldest first.
pub fn read_stashes(common: BorrowedFd<'_>) -> Vec<String> {
    // The logs of a reftable take long to read, and most repositories have no stash.
    if uses_reftable(common) && read_ref(common, STASH).is_none() {
        return Vec::new();
    }
    logged_ids(&read_log(common, STASH))
}

/// Returns the refs of a reftable that are under `prefix`, and name an object.
pub fn refs_in_tables<'a>(tables: &'a Tables, prefix: &'a str) -> impl Iterator<Item = (&'a str, &'a str)> {
    let all = tables.refs.iter().map(|(name, id)| (name.as_str(), id.as_str()));
    all.filter(move |(name, id)| Path::new(name).starts_with(prefix) && is_object_id(id) && is_ref_name(name))
}

/// Reads the refs under `prefix` that name an object.
pub fn read_refs(common: BorrowedFd<'_>, prefix: &str) -> BTreeMap<String, Branch> {
    let mut refs = BTreeMap::new();
    if let Some(tables) = read_tables(common, Sections::Refs) {
        for (name, id) in refs_in_tables(&tables, prefix) {
            refs.insert(name.to_owned(), Branch { commit: id.to_owned(), packed: true });
        }
        return refs;
    }
    let mut waiting = vec![prefix.to_owned()];
    while let Some(directory) = waiting.pop() {
        let entries = tree::open_dir(common, &directory).and_then(tree::entries).unwrap_or_default();
        for (name, file_type) in entries {
            let Some(name) = name.to_str().map(|name| format!("{directory}/{name}")) else { continue };
            if file_type == FileType::Directory {
                waiting.push(name);
            } else if let Some(commit) = read_value(common, &name)
                && is_object_id(&commit)
                && is_ref_name(&name)
            {
                refs.insert(name, Branch { commit, packed: false });
            }
        }
    }
    // The packed refs are read last, because git packs a ref before it removes its file.
    for (name, id) in parse_packed(&read_list(common, "packed-refs"), prefix) {
        refs.entry(name.to_owned()).or_insert_with(|| Branch { commit: id.to_owned(), packed: true });
    }
    refs
}

/// Returns the id that a line of a reflog moved its ref to.
pub fn logged_id(line: &[u8]) -> Option<&str> {
    std::str::from_utf8(line.split(|byte| *byte == b' ').nth(1)?).ok().filter(|id| is_object_id(id))
}

/// Returns what a line of a reflog says was done, such as `commit: Fix the build`.
pub fn logged_message(line: &[u8]) -> &[u8] {
    memchr::memchr(b'\t', line).map_or(&[], |tab| &line[tab + 1..])
}

/// Returns the ids that a reflog has moved its ref to, oldest first.
pub fn logged_ids(log: &[u8]) -> Vec<String> {
    log.split(|byte| *byte == b'\n').filter_map(logged_id).map(str::to_owned).collect()
}

/// Returns where a file such as `.git` or `commondir` in the directory `holder` leads. The path in it follows `label`.
pub fn follow_pointer(holder: &Path, name: &str, label: &str) -> Option<PathBuf> {
    let content = tree::read(tree::open_absolute(holder).ok()?, name, MAX_POINTER_SIZE).ok()?;
    let target = content.strip_prefix(label.as_bytes())?.trim_ascii_end();
    Some(normalize(&holder.join(OsStr::from_bytes(target))))
}

/// Returns the git directory of the working tree at `root`, and the one that it shares with its other working trees.
pub fn locate(root: &Path) -> (PathBuf, PathBuf) {
    let directory = follow_pointer(root, ".git", "gitdir: ").unwrap_or_else(|| root.join(".git"));
    let common = follow_pointer(&directory, "commondir", "").unwrap_or_else(|| directory.clone());
    (directory, common)
}

/// Returns the git directory of each working tree of the repository at `common`. The main one's is last.
pub fn working_trees(common: &Path) -> Vec<PathBuf> {
    let linked = tree::open_absolute(&common.join("worktrees")).and_then(tree::entries).unwrap_or_default();
    let linked = linked.into_iter().filter(|(_, kind)| *kind == FileType::Directory);
    linked.map(|(name, _)| common.join("worktrees").join(name)).chain([common.to_owned()]).collect()
}

/// Returns the commit that the working tree with the git directory `directory` has checked out.
pub fn resolve_head(directory: &Path, common: &Path) -> Option<String> {
    let head = read_head(tree::open_absolute(directory).ok()?)?;
    match head.strip_prefix("ref: ") {
        Some(branch) => read_ref(tree::open_absolute(common).ok()?.as_fd(), branch),
        None => Some(head),
    }
}

/// Reads the repositories of the working trees at `roots`. One whose files lie outside `bounds` is left out.
pub fn read_repositories<'a>(roots: impl Iterator<Item = &'a Path>, bounds: &[&Path]) -> Vec<Repository> {
    let mut repositories: BTreeMap<PathBuf, Repository> = BTreeMap::new();
    for root in roots {
        let (directory, common) = locate(root);
        let is_bounded = |path: &Path| bounds.iter().any(|bound| is_within(path, bound));
        if !is_bounded(&directory) || !is_bounded(&common) {
            continue;
        }
        let Ok(own) = tree::open_absolute(&directory) else { continue };
        let Ok(shared) = tree::open_absolute(&common) else { continue };
        let repository = repositories.entry(common.clone()).or_insert_with(|| Repository {
            common,
            branches: read_refs(shared.as_fd(), BRANCHES),
            stashes: read_stashes(shared.as_fd()),
            ..Repository::default()
        });
        let head = read_head(&own).unwrap_or_default();
        if repository.worktrees.iter().all(|known| known.directory != directory) {
            repository.worktrees.push(Worktree { root: root.to_owned(), directory, head, merge_base: None });
        }
    }
    repositories.into_values().collect()
}

/// Whether a repository with these settings names its objects by SHA-256.
pub fn uses_sha256(config: &[u8]) -> bool {
    String::from_utf8_lossy(config)
        .to_ascii_lowercase()
        .replace([' ', '\t'], "")
        .contains("objectformat=sha256")
}
