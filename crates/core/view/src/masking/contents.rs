//! Corrects what the names of the project's files say about secrets, by their content and by what is committed.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};

use gabion_base::{Result, entry, tree};
use gabion_policy::paths::{below, is_within};
use gabion_policy::{WorkspaceMode, trusted_later};
use gabion_survey::contents::{FileJudge, Verdict, is_in_dependency};
use gabion_survey::{EntryKind, git_index, git_refs, sweep};
use rustix::fs::{self, Mode, OFlags};

use super::findings::Findings;
use crate::{HideReason, Mask, Request, View, git};

const EXCLUDE_FILE: &str = "info/exclude";

/// Updates `findings` by the contents of the project's files. Returns the files that lie in a secret directory, and
/// are shown because they are committed.
pub(super) fn judge(view: &mut View, request: &Request<'_>, findings: &mut Findings) -> Result<Vec<PathBuf>> {
    let project = request.workspace;
    let Some(survey) = view.surveys.get(project) else { return Ok(Vec::new()) };
    // In the other cases, files with secrets in their content are found while the project is copied.
    let suspects = if (is_live(request) || request.additions.searches_contents) && project != Path::new("/") {
        sweep::find_suspects(request.store, project, survey)?
    } else {
        Vec::new()
    };
    forget_dependencies(findings, project);

    let worktrees = readable_worktrees(view, request, findings);
    let mut content_judge = FileJudge::new(request.store, project, worktrees.iter().cloned());
    let secret_directories = secrets_in_project(findings, project, EntryKind::Directory).collect();
    let in_secret_directories = tracked_files_in(&secret_directories, &worktrees);
    let mut secret_by_name: Vec<&Path> = secrets_in_project(findings, project, EntryKind::File).collect();
    secret_by_name.extend(in_secret_directories.iter().map(PathBuf::as_path));
    let verdicts = content_judge.judge(&secret_by_name, &suspects)?;

    let secret_by_name = secret_by_name.into_iter().map(Path::to_owned).collect();
    let visible = apply_verdicts(view, request, findings, &mut content_judge, verdicts, &secret_by_name);
    findings.hidden.retain(|hidden| !visible.contains(&hidden.path));
    note_scrubbed_settings(view, request, findings);
    exclude_from_git(view, request, findings, &worktrees);

    let mut committed = Vec::new();
    for path in in_secret_directories {
        if !visible.contains(&path) {
            continue;
        }
        if view.shows_as_committed(&path) {
            committed.push(path);
        } else {
            findings.replaced_in_secret_directories.push(path);
        }
    }
    Ok(committed)
}

fn is_live(request: &Request<'_>) -> bool {
    request.settings.workspace_mode == Some(WorkspaceMode::Live)
}

/// Drops the findings for files of the project's dependencies, which are not the user's secrets.
fn forget_dependencies(findings: &mut Findings, project: &Path) {
    findings.settings_files.retain(|path| !is_in_dependency(path, project));
    findings.hidden.retain(|hidden| {
        let is_secret_file = hidden.reason == HideReason::Secret && hidden.kind == EntryKind::File;
        !(is_secret_file && is_in_dependency(&hidden.path, project))
    });
}

fn secrets_in_project<'a>(
    findings: &'a Findings,
    project: &Path,
    kind: EntryKind,
) -> impl Iterator<Item = &'a Path> {
    findings
        .hidden
        .iter()
        .filter(move |hidden| hidden.kind == kind && hidden.reason == HideReason::Secret)
        .map(|hidden| hidden.path.as_path())
        .filter(move |path| is_within(path, project))
}

/// Records what becomes of each judged file. Returns the files that stay visible, as they are or with another content.
fn apply_verdicts(
    view: &mut View,
    request: &Request<'_>,
    findings: &mut Findings,
    content_judge: &mut FileJudge<'_>,
    verdicts: BTreeMap<PathBuf, Verdict>,
    secret_by_name: &BTreeSet<PathBuf>,
) -> BTreeSet<PathBuf> {
    let mut visible = BTreeSet::new();
    for (path, verdict) in verdicts {
        if request.asks_to_hide(&path) {
            continue;
        }
        // In `live` mode, a withheld file is replaced by its committed version. That mode has no layer, so a hidden
        // file's name stays, and git would stop at one that it tracks and cannot read. A redacted file would end up
        // in the user's history at the next `git commit -a`.
        let is_withheld = matches!(verdict, Verdict::Hidden | Verdict::Redacted(_));
        let committed_version =
            if is_live(request) && is_withheld { content_judge.committed(&path) } else { None };
        if matches!(verdict, Verdict::Redacted(_)) && !is_shown(request, &path) {
            view.redacted.push(path.clone());
        }
        match (verdict, committed_version) {
            (Verdict::Committed(digest), _) => {
                view.committed_files.insert(path.clone(), digest);
                visible.insert(path);
            }
            (_, Some(content)) | (Verdict::Redacted(content), None) => {
                findings.replaced.push((path.clone(), Mask::Scrubbed(content)));
                visible.insert(path);
            }
            (Verdict::Hidden | Verdict::Harmless, None) => {
                if !secret_by_name.contains(&path) {
                    findings.hide(path, EntryKind::File, HideReason::Secret);
                }
            }
        }
    }
    visible
}

fn is_shown(request: &Request<'_>, path: &Path) -> bool {
    request.settings.show.iter().any(|shown| is_within(path, shown))
        || request.settings.show_patterns.iter().any(|pattern| pattern.covers(path, true))
}

/// Returns the tops of the project's working trees whose history the sandbox can read anyway.
fn readable_worktrees(view: &View, request: &Request<'_>, findings: &Findings) -> Vec<PathBuf> {
    let mut worktrees = Vec::new();
    for dot_git in &findings.dot_gits {
        let Some(worktree) = dot_git.worktree() else { continue };
        let (directory, common) = git_refs::locate(worktree);
        let objects = common.join("objects");
        if dot_git.share_source == request.workspace
            && git::is_shared(view, &dot_git.share_source, &directory)
            && git::is_shared(view, &dot_git.share_source, &common)
            && !findings.hidden.iter().any(|hidden| is_within(&objects, &hidden.path))
        {
            worktrees.push(worktree.to_owned());
        }
    }
    worktrees
}

/// Returns the files in secret `directories` that an index lists, as it may for a test's `.ssh`. Whether they are
/// committed is judged later.
fn tracked_files_in(directories: &BTreeSet<&Path>, worktrees: &[PathBuf]) -> Vec<PathBuf> {
    let mut tracked = Vec::new();
    for worktree in worktrees {
        if !directories.iter().any(|directory| is_within(directory, worktree)) {
            continue;
        }
        let (git_directory, common) = git_refs::locate(worktree);
        let Some(stored) = git_index::IndexFile::read(&git_directory, &common) else { continue };
        let Some(index) = stored.index() else { continue };
        index.for_each_path(|relative| {
            let path = worktree.join(relative);
            if path.ancestors().any(|ancestor| directories.contains(ancestor))
                && path.parent().is_some_and(|parent| tree::open_absolute(parent).is_ok())
            {
                tracked.push(path);
            }
        });
    }
    tracked
}

/// Counts the project's settings files that lose a credential among the redacted files.
fn note_scrubbed_settings(view: &mut View, request: &Request<'_>, findings: &Findings) {
    for path in &findings.settings_files {
        let is_in_git_directory = path.iter().any(trusted_later::is_git_directory);
        if is_within(path, request.workspace)
            && !is_in_git_directory
            && !is_shown(request, path)
            && !view.redacted.contains(path)
            && crate::dotfiles::read_scrubbed(path).is_some_and(|file| file.had_credentials)
        {
            view.redacted.push(path.clone());
        }
    }
}

/// Lists the withheld files in the sandbox's `info/exclude`. Otherwise `git add -A` would add a redacted file, and in
/// `live` mode it would stop at a hidden one.
fn exclude_from_git(view: &View, request: &Request<'_>, findings: &mut Findings, worktrees: &[PathBuf]) {
    let mut excluded = view.redacted.clone();
    if is_live(request) {
        excluded.extend(findings.hidden.iter().map(|hidden| hidden.path.clone()));
    }
    for worktree in worktrees {
        if let Some(replacement) = extended_exclude_file(worktree, &excluded, is_live(request)) {
            findings.replaced.push(replacement);
        }
    }
}

/// Returns the path of the working tree's `info/exclude`, and a mask that appends `excluded` to it. The patterns are
/// escaped as gitignore(5) describes.
fn extended_exclude_file(worktree: &Path, excluded: &[PathBuf], is_live: bool) -> Option<(PathBuf, Mask)> {
    let mut lines = Vec::new();
    for path in excluded.iter().filter_map(|path| below(path, worktree)) {
        lines.extend(b"\n/");
        for byte in path.as_os_str().as_encoded_bytes() {
            match byte {
                b'\n' => lines.push(b'?'),
                b'\\' | b'*' | b'?' | b'[' | b' ' => lines.extend([b'\\', *byte]),
                _ => lines.push(*byte),
            }
        }
    }
    if lines.is_empty() {
        return None;
    }
    let (_, common) = git_refs::locate(worktree);
    let directory = tree::open_absolute(&common).ok()?;
    if is_live && tree::stat(&directory, EXCLUDE_FILE).is_err() {
        // If the repository is read-only, then `git add` cannot work in it either way.
        create_exclude_file(directory.as_fd()).ok()?;
    }
    lines.push(b'\n');
    let mask = match tree::read(&directory, EXCLUDE_FILE, git_refs::MAX_LIST_SIZE) {
        Ok(original) => Mask::Scrubbed([original, lines].concat()),
        // A baseline can only replace a file that the host has, but a layer above it can add one.
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Mask::Pinned(lines),
        Err(_) => return None,
    };
    Some((common.join(EXCLUDE_FILE), mask))
}

/// Creates an empty `info/exclude` for the mask to be mounted on. A repository lacks one if it was made from a
/// template without one.
fn create_exclude_file(git_directory: BorrowedFd<'_>) -> std::io::Result<()> {
    let (info, name) = entry::make_parent(git_directory, Path::new(EXCLUDE_FILE), 0o777)?;
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    fs::openat(&info, name, flags, Mode::from_raw_mode(0o666))?;
    entry::set_owner((info.as_fd(), name), entry::owner(&fs::fstat(&info)?))?;
    Ok(())
}
