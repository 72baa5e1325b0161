//! Keeps what a sandbox left outside the project: in its home, in `/tmp`, or beside the project.
//!
//! Those files are no change to the project, so the sandbox may be removed at once and its name used again. They may still
//! be work. `remains/ID/files` has a hard link to each under its path inside, and `gabion cp` finds them there.

use std::ffi::OsStr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use gabion_base::{Context, Result, Time, entry, text, tree};
use gabion_policy::paths::is_within;
use gabion_review::ReviewedSandbox;
use gabion_store::{Area, AreaKind, Record, Stack, Store};
use rustix::fs::FileType;
use serde::{Deserialize, Serialize};

/// How long remains are kept. So are a sandbox that has only ignored files, and what `undo` needs.
pub const EXPIRY: std::time::Duration = std::time::Duration::from_secs(7 * 86_400);

/// The budget for the remains of all sandboxes together. Past it, the oldest go first.
pub const MAX_BYTES: u64 = 2 << 30;
const MAX_FILES: usize = 100_000;
/// How many files and directories the summary names.
const MAX_NAMED: usize = 4;
const REMAINS_DIRECTORY: &str = "remains";

/// Caches, and the state that tools and agents keep for themselves. A `*` at the end stands for any ending.
#[rustfmt::skip]
const NOT_WORK: [&str; 44] = [
    ".aider*", ".bash_history", ".bun", ".cache", ".cargo", ".claude", ".claude.json*", ".codex", ".copilot", ".dotnet",
    ".gemini", ".gradle", ".lesshst", ".m2", ".node_repl_history", ".npm", ".nuget", ".nvm", ".pnpm-store", ".pyenv",
    ".python_history", ".qwen", ".rustup", ".sqlite_history", ".venv", ".viminfo", ".wget-hsts", ".yarn", ".zsh_history",
    "__pycache__", "go-build*", "hsperfdata_*", "node-compile-cache", "node_modules", "pytest-of-*", "v8-compile-cache*",
    ".config/go", ".config/opencode", ".local/share/opencode", ".local/share/pnpm", ".local/share/uv", ".local/state",
    "go/pkg", "tmp/claude-*",
];
/// In an image, what is written to these is installed software.
const SYSTEM_DIRECTORIES: [&str; 13] = [
    "/bin", "/boot", "/dev", "/etc", "/lib", "/lib64", "/opt", "/proc", "/run", "/sbin", "/sys", "/usr",
    "/var",
];

/// What the summary says about a sandbox's remains.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LeftBehind {
    /// The first few files and directories, and how many there are.
    pub places: (Vec<String>, usize),
    pub files: usize,
    /// How many of the files were not kept, because they are past the limits.
    pub dropped: usize,
}

/// The file `note` of one sandbox's remains, which says whose they are.
#[derive(Serialize, Deserialize)]
struct RemainsNote {
    sandbox: String,
    sandbox_id: String,
    time: Time,
    bytes: u64,
}

/// A file that the sandbox has left.
struct LeftFile {
    /// The index of the stack that has the file.
    stack: usize,
    /// The layer of that stack that has it.
    level: usize,
    path_in_stack: PathBuf,
    path_in_sandbox: PathBuf,
    bytes: u64,
}

/// Keeps the files of a sandbox that has stopped. `home` is its home directory, unless it has an image.
pub(crate) fn keep(subject: ReviewedSandbox<'_>, home: &Path) -> Result<LeftBehind> {
    let record = subject.record;
    let private_directories =
        [Path::new("/"), Path::new("/tmp"), home, record.workspace.parent().unwrap_or(home)];
    let mut stacks = Vec::new();
    let mut search = FileSearch::default();
    for area in &record.areas {
        if area.part == AreaKind::Other && private_directories.contains(&area.target.as_path()) {
            let stack = stack_without_origin(subject, area)?;
            search.add_directory(&stack, stacks.len(), Path::new(""), &area.target);
            stacks.push(stack);
        }
    }
    if !search.has_content {
        return Ok(LeftBehind::default());
    }
    let mut left_behind = search.summarize(record, home);

    let directory = subject.store.path().join(REMAINS_DIRECTORY).join(gabion_store::unique_id());
    let files_path = directory.join("files");
    std::fs::create_dir_all(&files_path).cannot_on("make", &directory)?;
    let files_root = tree::open_root(&files_path).cannot_on("make", &directory)?;
    let mut bytes = 0;
    search.files.sort_by_key(|file| file.bytes);
    for file in &search.files {
        if bytes + file.bytes > MAX_BYTES {
            left_behind.dropped += 1;
            continue;
        }
        match link_file(&stacks, file, files_root.as_fd()) {
            Ok(()) => bytes += file.bytes,
            Err(_) => left_behind.dropped += 1,
        }
    }
    let note = RemainsNote {
        sandbox: subject.sandbox.name.clone(),
        sandbox_id: record.id.clone(),
        time: Time::now(),
        bytes,
    };
    let note = serde_json::to_vec(&note).cannot_on("write", &directory)?;
    gabion_store::write_atomically(&directory.join("note"), &note).cannot_on("write", &directory)?;
    Ok(left_behind)
}

/// Opens the area without the layers of the snapshot that the sandbox came from, which keeps those files itself.
fn stack_without_origin(subject: ReviewedSandbox<'_>, area: &Area) -> Result<Stack> {
    let inherited: Vec<&String> = subject.record.origin.iter().flat_map(|saved| saved.references()).collect();
    let mut area = area.clone();
    area.layers.retain(|layer| !inherited.contains(&layer));
    subject.store.stack(subject.sandbox, &area)
}

fn link_file(stacks: &[Stack], file: &LeftFile, files_root: BorrowedFd<'_>) -> std::io::Result<()> {
    let (source_parent, source_name) =
        tree::open_parent(stacks[file.stack].at(file.level)?, &file.path_in_stack)?;
    let target = file.path_in_sandbox.strip_prefix("/").unwrap_or(&file.path_in_sandbox);
    let (target_parent, target_name) = entry::make_parent(files_root, target, 0o755)?;
    entry::link_or_copy((source_parent.as_fd(), source_name), (target_parent.as_fd(), target_name))
}

/// Returns the file or directory by which the summary names `path`: the outermost one that the sandbox may have made
/// itself.
fn outermost_created<'p>(path: &'p Path, record: &Record, home: &Path) -> &'p Path {
    let was_provided = |directory: &Path| {
        is_within(&record.workspace, directory)
            || is_within(home, directory)
            || ["/home", "/root", "/tmp"].iter().any(|provided| directory == Path::new(provided))
            || directory.parent() == Some(Path::new("/home"))
    };
    path.ancestors().find(|ancestor| ancestor.parent().is_none_or(was_provided)).unwrap_or(path)
}

/// Collects the files that may be work.
#[derive(Default)]
struct FileSearch {
    files: Vec<LeftFile>,
    /// Whether any of the files has content. Empty files alone are not worth a word.
    has_content: bool,
    /// Whether there were more than [`MAX_FILES`].
    is_truncated: bool,
}

impl FileSearch {
    fn add_directory(&mut self, directory: &Stack, stack: usize, in_stack: &Path, in_sandbox: &Path) {
        let entries = directory.entries().unwrap_or_default();
        // Cargo, pytest and many other tools mark their caches with this file.
        if entries.contains_key(OsStr::new("CACHEDIR.TAG")) || in_stack.iter().count() > tree::MAX_DEPTH {
            return;
        }
        for (name, (file_type, level)) in entries {
            let path_in_stack = in_stack.join(&name);
            let path_in_sandbox = in_sandbox.join(&name);
            if is_not_work(&path_in_sandbox) {
                continue;
            }
            if file_type == FileType::Directory {
                if let Ok(child) = directory.child(&name) {
                    self.add_directory(&child, stack, &path_in_stack, &path_in_sandbox);
                }
                continue;
            }
            let Ok(stat) = directory.at(level).and_then(|layer| tree::stat_entry(layer, &name)) else {
                continue;
            };
            let is_generated = Time::modified(&stat) == gabion_jail::GENERATED_FILE_TIME;
            if is_generated || !matches!(file_type, FileType::RegularFile | FileType::Symlink) {
                continue;
            }
            if self.files.len() == MAX_FILES {
                self.is_truncated = true;
                return;
            }
            if file_type == FileType::RegularFile && stat.st_size > 0 {
                self.has_content = true;
            }
            let bytes = stat.st_blocks as u64 * 512;
            self.files.push(LeftFile { stack, level, path_in_stack, path_in_sandbox, bytes });
        }
    }

    fn summarize(&self, record: &Record, home: &Path) -> LeftBehind {
        let mut paths: Vec<&Path> =
            self.files.iter().map(|file| outermost_created(&file.path_in_sandbox, record, home)).collect();
        paths.sort_unstable();
        paths.dedup();
        let named = paths.iter().take(MAX_NAMED).map(|path| text::path(path)).collect();
        LeftBehind {
            places: (named, paths.len()),
            files: self.files.len(),
            dropped: usize::from(self.is_truncated),
        }
    }
}

fn is_not_work(path: &Path) -> bool {
    let path = path.to_string_lossy();
    NOT_WORK.iter().any(|pattern| ends_with_pattern(&path, pattern)) || SYSTEM_DIRECTORIES.contains(&&*path)
}

/// Compares `pattern` with as many of the path's last components as it has itself.
fn ends_with_pattern(path: &str, pattern: &str) -> bool {
    let components = pattern.split('/').count();
    let start = path.rmatch_indices('/').nth(components - 1).map_or(0, |(slash, _)| slash + 1);
    match pattern.strip_suffix('*') {
        Some(prefix) => path[start..].starts_with(prefix),
        None => path[start..] == *pattern,
    }
}

/// Lists the directories of all remains with their notes, newest first. One that has no note is still being made, or
/// was cut short.
fn list_remains(store: &Store) -> Vec<(PathBuf, Option<RemainsNote>)> {
    let parent = store.path().join(REMAINS_DIRECTORY);
    let mut ids = gabion_store::names_in(&parent);
    ids.sort_unstable_by(|left, right| right.cmp(left));
    ids.iter().map(|id| (parent.join(id), read_note(&parent.join(id)))).collect()
}

fn read_note(directory: &Path) -> Option<RemainsNote> {
    serde_json::from_slice(&std::fs::read(directory.join("note")).ok()?).ok()
}

/// Finds the latest sandbox of this name that left anything at `path`, and opens its remains as that sandbox's root.
pub fn find(store: &Store, name: &str, path: &Path) -> Option<OwnedFd> {
    let relative = path.strip_prefix("/").ok()?;
    for (directory, note) in list_remains(store) {
        if note.is_some_and(|note| note.sandbox == name)
            && let Ok(root) = tree::open_root(&directory.join("files"))
            && tree::stat(&root, relative).is_ok()
        {
            return Some(root);
        }
    }
    None
}

/// Returns whether a sandbox of this name has left remains.
pub fn has_any(store: &Store, name: &str) -> bool {
    list_remains(store).iter().any(|(_, note)| note.as_ref().is_some_and(|note| note.sandbox == name))
}

fn discard(store: &Store, directory: &Path) {
    if let Ok(discarded) = store.discard(directory) {
        let _ = discarded.delete();
    }
}

/// Removes the remains of one sandbox, or with `None` those of all.
pub fn forget(store: &Store, sandbox_id: Option<&str>) {
    for (directory, note) in list_remains(store) {
        if note.is_some_and(|note| sandbox_id.is_none_or(|id| note.sandbox_id == id)) {
            discard(store, &directory);
        }
    }
}

/// Removes the remains that are too old, and the oldest of those that are past the budget.
pub fn expire(store: &Store) {
    let mut total_bytes = 0;
    for (directory, note) in list_remains(store) {
        let created = match note {
            Some(note) => {
                total_bytes += note.bytes;
                note.time
            }
            None => rustix::fs::stat(&directory).map_or(Time::now(), |stat| Time::modified(&stat)),
        };
        if total_bytes > MAX_BYTES || Time::now().since(created) > EXPIRY {
            discard(store, &directory);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn caches_are_told_from_work_by_whole_names() {
        for path in ["/home/me/.cache", "/home/me/go/pkg", "/tmp/claude-1000", "/tmp/a/node_modules", "/usr"]
        {
            assert!(is_not_work(Path::new(path)), "{path}");
        }
        for path in
            ["/home/me/cache.md", "/home/me/ago/pkg", "/home/me/claude-notes", "/tmp/usr", "/home/me/.config"]
        {
            assert!(!is_not_work(Path::new(path)), "{path}");
        }
    }
}
