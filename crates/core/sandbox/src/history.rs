//! An agent's history in one project. It is kept in the state directory, where no program of the host looks, and a
//! sandbox sees it copy-on-write. Only plain files come back out.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::UNIX_EPOCH;

use gabion_base::{Time, digest, tree};
use gabion_policy::{Key, WorkspaceMode};
use gabion_review::ReviewedSandbox;
use gabion_store::Store;
use rustix::fs::FileType;

use crate::config::Config;

/// The limits of each history directory. Past either, the files that were written longest ago go.
const MAX_BYTES: u64 = 1 << 30;
const MAX_FILES: usize = 20_000;
const MAX_DEPTH: usize = 12;

/// Returns the directory of a project's histories. `None` stands for the sandboxes that have no project.
pub fn project_directory(store: &Store, project: Option<&Path>) -> PathBuf {
    match project {
        Some(path) => store.histories().join(digest(path.as_os_str().as_encoded_bytes())),
        None => store.histories().join("none"),
    }
}

/// Returns where the history is kept that the agent has at the path `inside`.
pub fn directory(store: &Store, config: &Config, agent: &str, inside: &str) -> PathBuf {
    // Only the flag counts. A project's file can set that mode too, and must not get to read other projects' histories.
    let has_no_project = config.mode() == WorkspaceMode::None && config.has_flag(Key::WorkspaceMode);
    let project = if has_no_project { None } else { Some(config.workspace.as_path()) };
    project_directory(store, project).join(agent).join(inside.trim_start_matches(['~', '/', '.']))
}

/// Copies out what the sandbox has written. `histories` are the directories, each with its path inside.
pub(crate) fn keep(subject: ReviewedSandbox<'_>, histories: &[(PathBuf, PathBuf)]) {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _lock = ONE_AT_A_TIME.lock();
    for (directory, target) in histories {
        let Some(area) = subject.record.areas.iter().find(|area| area.target == *target) else { continue };
        let Some(upper) = &area.upper else { continue };
        let Ok(written) = tree::open_dir(subject.sandbox, &upper.0) else { continue };
        let has_copied = copy_newer_files(subject.store, written.as_fd(), directory);
        if has_copied && let Ok(kept) = tree::open_root(directory) {
            for file in list_files(kept.as_fd()).surplus {
                let _ = std::fs::remove_file(directory.join(file.path));
            }
        }
    }
}

/// Copies the files of `written` that are newer than their copies in `directory`. Returns whether it has copied any.
fn copy_newer_files(store: &Store, written: BorrowedFd<'_>, directory: &Path) -> bool {
    let mut has_copied = false;
    let created = directory.metadata().and_then(|metadata| metadata.created()).ok();
    for file in list_files(written).within_limits {
        // What was written before the directory was made has been forgotten on purpose.
        if created.is_some_and(|created| UNIX_EPOCH + file.modified.since(Time::default()) < created) {
            continue;
        }
        let kept = directory.join(&file.path);
        // A sandbox can give a file any time, and one in the future would shut other sandboxes' versions out.
        let time = file.modified.min(Time::now());
        if rustix::fs::lstat(&kept).is_ok_and(|stat| Time::modified(&stat) >= time) {
            continue;
        }
        let draft = store.path().join("cache").join(format!(".draft-{}", gabion_store::unique_id()));
        match copy_through_draft(written, &file.path, &draft, &kept, time) {
            Ok(()) => has_copied = true,
            Err(_) => {
                let _ = std::fs::remove_file(&draft);
            }
        }
    }
    has_copied
}

fn copy_through_draft(
    written: BorrowedFd<'_>,
    path: &Path,
    draft: &Path,
    kept: &Path,
    time: Time,
) -> io::Result<()> {
    io::copy(&mut io::Read::take(tree::open_file(written, path)?, MAX_BYTES), &mut File::create_new(draft)?)?;
    gabion_base::entry::set_time((rustix::fs::CWD, draft.as_os_str()), time)?;
    if let Some(parent) = kept.parent() {
        std::fs::create_dir_all(parent)?;
    }
    std::fs::rename(draft, kept)
}

/// Files are ordered by their fields, so by their times first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct HistoryFile {
    modified: Time,
    size: u64,
    path: PathBuf,
}

/// The files of a history, newest first.
struct HistoryListing {
    within_limits: Vec<HistoryFile>,
    surplus: Vec<HistoryFile>,
}

fn list_files(root: BorrowedFd<'_>) -> HistoryListing {
    let mut files = Vec::new();
    let mut pending = vec![PathBuf::new()];
    let mut entries_seen = 0;
    while entries_seen < 4 * MAX_FILES
        && let Some(path) = pending.pop()
    {
        let Ok(directory) = tree::open_dir(root, &path) else { continue };
        for (name, kind) in tree::entries(&directory).unwrap_or_default() {
            entries_seen += 1;
            match (kind, tree::stat_entry(&directory, &name)) {
                (FileType::Directory, _) if path.iter().count() < MAX_DEPTH => pending.push(path.join(name)),
                (FileType::RegularFile, Ok(stat)) if stat.st_size as u64 <= MAX_BYTES / 4 => {
                    files.push(HistoryFile {
                        modified: Time::modified(&stat),
                        size: stat.st_size as u64,
                        path: path.join(name),
                    });
                }
                _ => {}
            }
        }
    }
    files.sort_unstable_by(|left, right| right.cmp(left));
    let mut count = 0;
    let mut total_bytes = 0;
    for file in files.iter().take(MAX_FILES) {
        total_bytes += file.size;
        if total_bytes > MAX_BYTES {
            break;
        }
        count += 1;
    }
    let surplus = files.split_off(count);
    HistoryListing { within_limits: files, surplus }
}
