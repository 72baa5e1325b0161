//! Decides what a sync may do in each repository, and moves git's state as a whole.
//!
//! Files from another branch must not come while the sandbox's `HEAD` stays, because its next `git commit -a` would
//! then put that branch's changes on its own.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use gabion_base::{Context, Result, Time, tree};
use gabion_baseline::{Manifest, Project, Storage, Tree, WaitPolicy};
use gabion_policy::paths::{below, is_within};
use gabion_store::{Branch, Repository, Stack};
use gabion_survey::{git_index, git_refs};
use rustix::fs::FileType;

use super::files::{HostFile, write_draft};
use super::target::{Draft, ExpectedFile, GitLock, Stage};
use super::{Trigger, age};
use crate::content::Stamp;
use crate::ledger::Ledger;
use crate::sandbox_view::{SandboxEntry, SandboxView};
use crate::{ReviewedSandbox, git};

const BUSY: &str = "your git is in the middle of something";

/// What a round brings of one repository.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum RepositoryVerdict {
    /// The repository's files come, and git's state in the sandbox stays.
    Files,
    /// The files come, and git's state moves to the host's.
    Move,
    /// The sandbox does not have this repository, so nothing of its git directory comes.
    WorkingTree,
    /// Nothing comes, for this reason.
    Wait(&'static str),
}

/// What shows that a git command has run in the host's working trees: each one's index and reflog of `HEAD`.
pub struct HostGit {
    read_at: Time,
    files: Vec<(PathBuf, Option<Stamp>)>,
}

impl HostGit {
    /// A checkout releases its lock on the index a moment before it moves `HEAD`. So git counts as at rest only when it
    /// has done nothing for this long.
    pub(super) const QUIET_PERIOD: Duration = Duration::from_millis(40);

    /// Notes the present state of the host's `repositories`.
    pub fn read(repositories: &[Repository]) -> Self {
        let read_at = Time::now();
        let mut files = Vec::new();
        for worktree in repositories.iter().flat_map(|repository| &repository.worktrees) {
            for name in ["index", "index.lock", "HEAD", "logs/HEAD", "reftable/tables.list"] {
                let path = worktree.directory.join(name);
                files.push((path.clone(), stamp_of(&path)));
            }
        }
        Self { read_at, files }
    }

    /// Returns how long to wait, if git had not been at rest when this was read.
    pub(super) fn time_until_quiet(&self) -> Option<Duration> {
        let latest = self.files.iter().filter_map(|(_, stamp)| Some(stamp.as_ref()?.1)).max()?;
        // A time that is far in the future comes from another machine's clock.
        let is_recent = self.read_at.since(latest) < Self::QUIET_PERIOD
            && latest.since(self.read_at) < Self::QUIET_PERIOD;
        if is_recent { Some(Self::QUIET_PERIOD.saturating_sub(age(latest))) } else { None }
    }

    /// Whether git has run on the host since this was read.
    pub fn has_changed(&self) -> bool {
        self.files.iter().any(|(path, stamp)| stamp_of(path) != *stamp)
    }
}

fn stamp_of(path: &Path) -> Option<Stamp> {
    rustix::fs::lstat(path).ok().as_ref().map(Stamp::of)
}

/// Returns the repository that a path in a git directory belongs to. A submodule's git directory lies inside its
/// parent's.
pub(super) fn repository_of<'a>(project: &Project<'a>, path: &Path) -> Option<&'a Repository> {
    let enclosing = project.repositories.iter().filter(|repository| is_within(path, &repository.common));
    enclosing.max_by_key(|repository| repository.common.as_os_str().len())
}

/// Returns a verdict for each of the host's repositories. `changed_repositories` has those whose state has changed.
pub(super) fn decide<'a>(
    reviewed: ReviewedSandbox<'_>,
    ledger: &Ledger,
    project: &Project<'a>,
    changed_repositories: &BTreeSet<PathBuf>,
    trigger: Trigger,
) -> Result<Vec<(&'a Repository, RepositoryVerdict)>> {
    let agreed = ledger.repositories(reviewed.record);
    let mut verdicts = Vec::new();
    for host in project.repositories {
        let is_locked = host.worktrees.iter().any(|tree| tree.directory.join("index.lock").exists());
        let is_in_progress =
            host.worktrees.iter().any(|tree| git::has_operation_in_progress(&tree.directory));
        let is_searched = !project.unsearched.contains(&host.common.as_path());
        let verdict = match agreed.iter().find(|known| known.common == host.common) {
            _ if is_locked || (is_in_progress && trigger == Trigger::Save) => RepositoryVerdict::Wait(BUSY),
            None if !is_checked_out(host)
                || !is_searched
                || git::has_sandbox_directory(reviewed, &host.common)? =>
            {
                RepositoryVerdict::WorkingTree
            }
            None => RepositoryVerdict::Move,
            Some(known) => {
                let may_move = trigger != Trigger::Save
                    && !is_in_progress
                    && changed_repositories.contains(&host.common);
                let CheckoutComparison { is_same_commit, is_same_branch } = compare_checkouts(known, host);
                if may_move && is_searched && !git::has_git_work_in(reviewed, ledger, known)? {
                    RepositoryVerdict::Move
                } else if is_same_commit || (is_same_branch && trigger != Trigger::Save) {
                    RepositoryVerdict::Files
                } else if is_same_branch {
                    RepositoryVerdict::Wait("you are on another commit than the sandbox started from")
                } else {
                    RepositoryVerdict::Wait("you are on another branch than the sandbox started from")
                }
            }
        };
        verdicts.push((host, verdict));
    }
    Ok(verdicts)
}

/// Returns false for a repository that is still being cloned, or that has no commit yet.
fn is_checked_out(host: &Repository) -> bool {
    host.worktrees
        .iter()
        .all(|tree| host.resolve(&tree.head).is_some() && tree.directory.join("index").exists())
}

/// Whether all of the host's working trees have checked out what the sandbox knows of.
struct CheckoutComparison {
    is_same_commit: bool,
    is_same_branch: bool,
}

fn compare_checkouts(known: &Repository, host: &Repository) -> CheckoutComparison {
    let mut is_same_commit = true;
    let mut is_same_branch = true;
    for now in &host.worktrees {
        if let Some(then) = known.worktrees.iter().find(|then| then.directory == now.directory) {
            is_same_commit &= known.resolve(&then.head) == host.resolve(&now.head);
            is_same_branch &= then.head == now.head;
        }
    }
    CheckoutComparison { is_same_commit, is_same_branch }
}

/// The host's files as the sandbox started with them, and as the latest scan found them.
pub(super) struct Manifests<'a> {
    pub baseline: &'a Manifest,
    pub now: &'a Manifest,
}

/// The drafts that make a sandbox's copy of a git directory equal to the host's.
pub(super) struct GitStateUpdate<'a> {
    pub repository: &'a Repository,
    stage: &'a Stage<'a>,
    /// The host's directory that the stage stands for.
    root: &'a Path,
    directories: BTreeSet<PathBuf>,
    writes: Vec<(PathBuf, Draft)>,
    removals: Vec<PathBuf>,
    /// The digest of the entries of each working tree's index.
    indexes: Vec<(PathBuf, String)>,
    /// The host's tags and notes.
    other_refs: BTreeMap<String, Branch>,
}

impl<'a> GitStateUpdate<'a> {
    /// Writes the drafts. Returns `None` if the host's git has written to the repository since the project was
    /// surveyed.
    pub fn stage(
        reviewed: ReviewedSandbox<'_>,
        ledger: &Ledger,
        project: &Project<'a>,
        repository: &'a Repository,
        manifests: Manifests<'_>,
        stages: &'a [Stage<'a>],
        host_git: &HostGit,
    ) -> Result<Option<Self>> {
        let mut roots = project.roots.iter().zip(stages).enumerate();
        let Some((index, (root, stage))) =
            roots.rfind(|(_, (root, _))| is_within(&repository.common, root.path))
        else {
            return Ok(None);
        };
        let start = manifests.baseline.tree(index);
        let now = manifests.now.tree(index);
        let mut view = SandboxView::new(reviewed, root.path, start)?;
        let host = tree::open_root(root.path).cannot_on("read", root.path)?;
        let common = tree::open_absolute(&repository.common).cannot_on("read", &repository.common)?;
        let mut other_refs = git_refs::read_refs(common.as_fd(), git_refs::TAGS);
        other_refs.extend(git_refs::read_refs(common.as_fd(), git_refs::NOTES));
        let mut staged = Self {
            repository,
            stage,
            root: root.path,
            directories: BTreeSet::new(),
            writes: Vec::new(),
            removals: Vec::new(),
            indexes: Vec::new(),
            other_refs,
        };
        let mut paths = staged.candidates(reviewed, ledger, start, now, &view);
        paths.retain(|path| {
            let is_state = root.is_git_directory || git::is_bookkeeping(path);
            is_state
                && repository_of(project, &root.path.join(path))
                    .is_some_and(|found| found.common == repository.common)
        });
        for path in paths {
            let inside = view.look_up(&path);
            let is_missing = matches!(inside, SandboxEntry::Absent | SandboxEntry::NoParent);
            let Some(entry) = now.file(&path) else {
                if now.directory(&path).is_some() && is_missing {
                    staged.directories.extend(path.ancestors().map(Path::to_owned));
                } else if now.directory(&path).is_none()
                    && !matches!(inside, SandboxEntry::Directory(_))
                    && !is_object(start, &path)
                {
                    staged.removals.push(path);
                }
                continue;
            };
            let Ok((parent, name)) = tree::open_parent(&host, &path) else { return Ok(None) };
            let host_path = root.path.join(&path);
            let parent = project.source_of_added(&host_path).unwrap_or(parent);
            if !is_missing
                && (entry.storage == Storage::Object || stage.has_content_of(&path, (parent.as_fd(), name)))
            {
                continue;
            }
            let source = HostFile { parent: parent.as_fd(), host_path: &host_path, entry, keeps_time: true };
            let drafted =
                write_draft(source, project, stage, WaitPolicy::Until(Instant::now()), &mut Vec::new())
                    .cannot_on("copy", &host_path)?;
            // A ref that is newer than the survey may lead to objects that the survey lacks.
            let is_too_new = |changed: Time| {
                !gabion_survey::is_settled(changed, host_git.read_at) && changed <= Time::now()
            };
            match drafted {
                Some((draft, stat))
                    if entry.storage == Storage::Object || !is_too_new(Time::changed(&stat)) =>
                {
                    staged.add_write(path, draft, is_missing)?;
                }
                _ => return Ok(None),
            }
        }
        Ok(Some(staged))
    }

    /// Returns the paths where the sandbox's git directory may differ from the host's.
    fn candidates(
        &self,
        reviewed: ReviewedSandbox<'_>,
        ledger: &Ledger,
        start: &Tree,
        now: &Tree,
        view: &SandboxView<'_>,
    ) -> BTreeSet<PathBuf> {
        let mut paths: BTreeSet<PathBuf> = now.changed_since(start, true).into_iter().collect();
        let inner = |path: &Path| below(path, self.root).map(Path::to_owned);
        // The sandbox's git may have rewritten these without making anything new, or an earlier round may have brought
        // them.
        let directories =
            self.repository.worktrees.iter().map(|tree| &tree.directory).chain([&self.repository.common]);
        for directory in directories.filter_map(|directory| inner(directory)) {
            for name in
                ["HEAD", "index", "packed-refs", "shallow", "refs/stash", "logs/HEAD", "logs/refs/stash"]
            {
                paths.insert(directory.join(name));
            }
            for name in [git_refs::BRANCHES, git_refs::TAGS, git_refs::NOTES, "reftable"] {
                if let Some(layers) = view.directory(&directory.join(name)) {
                    add_entries(&layers, &directory.join(name), &mut paths);
                }
            }
        }
        // The branch that was checked out has a file of its own inside, also where the host's is packed.
        for known in ledger.repositories(reviewed.record).iter().chain(&reviewed.record.repositories) {
            let branches = known.worktrees.iter().filter_map(|tree| tree.head.strip_prefix("ref: "));
            paths.extend(branches.filter_map(|branch| inner(&known.common.join(branch))));
        }
        paths
    }

    fn add_write(&mut self, path: PathBuf, draft: Draft, is_missing: bool) -> Result<()> {
        let host_path = self.root.join(&path);
        if let Some(worktree) =
            self.repository.worktrees.iter().find(|tree| tree.directory.join("index") == host_path)
        {
            let read =
                self.stage.slot(&draft).and_then(|slot| tree::read(slot.0, slot.1, git_index::MAX_SIZE));
            let stored = git_index::IndexFile::with_bytes(
                read.cannot_on("read", &host_path)?,
                &self.repository.common,
            )
            .with_shared_index_in(&worktree.directory);
            if let Some(digest) = stored.entries_digest() {
                self.indexes.push((worktree.directory.clone(), digest));
            }
        }
        if is_missing {
            self.directories.extend(path.ancestors().skip(1).map(Path::to_owned));
        }
        self.writes.push((path, draft));
        Ok(())
    }

    /// Keeps git inside from committing or staging meanwhile. Returns `None` if it is at work, or has just made
    /// something.
    pub fn lock(&self, reviewed: ReviewedSandbox<'_>, ledger: &Ledger) -> Result<Option<Vec<GitLock<'a>>>> {
        let agreed = ledger.repositories(reviewed.record);
        let Some(known) = agreed.iter().find(|known| known.common == self.repository.common) else {
            return Ok(Some(Vec::new()));
        };
        let mut locks = Vec::new();
        for directory in known.worktrees.iter().filter_map(|tree| below(&tree.directory, self.root)) {
            match self.stage.lock(&directory.join("index.lock")) {
                Ok(Some(lock)) => locks.push(lock),
                Ok(None) => return Ok(None),
                Err(error) if error.kind() == std::io::ErrorKind::NotFound => {}
                Err(error) => return Err(error).cannot_on("lock the sandbox's", directory),
            }
        }
        if git::has_git_work_in(reviewed, ledger, known)? {
            return Ok(None);
        }
        Ok(Some(locks))
    }

    /// Puts the drafts in place. Objects come before the refs that lead to them, so a reader inside never meets a
    /// broken repository.
    pub fn execute(mut self, ledger: &mut Ledger) -> Result<()> {
        for directory in &self.directories {
            let is_git_state =
                git::is_in_repository(&self.root.join(directory)) || self.root == self.repository.common;
            if is_git_state && directory.parent().is_some() {
                self.stage.make_directory(directory, 0o755).cannot_on("make", directory)?;
            }
        }
        self.writes.sort_by_key(|(path, _)| write_order(path));
        for (path, draft) in &self.writes {
            self.stage.replace(path, draft, &ExpectedFile::Anything, || false).cannot_on("write", path)?;
        }
        for path in &self.removals {
            // Its directory may be missing too.
            let _ = self.stage.remove(path, &ExpectedFile::Anything, || false);
        }
        // The sandbox's own layers now have the host's tags and notes, which must not be taken for its work.
        let mut agreed = Repository { has_refs_of_baseline: false, ..self.repository.clone() };
        agreed.branches.extend(self.other_refs);
        ledger.set_repository(agreed);
        for (directory, digest) in self.indexes {
            ledger.set_index(&directory, digest);
        }
        Ok(())
    }
}

/// Whether `path` is one of git's objects. Those are never removed, because the host's `gc` may have taken one that a
/// program inside is still using.
fn is_object(start: &Tree, path: &Path) -> bool {
    start.file(path).is_some_and(|file| file.storage == Storage::Object)
}

/// Returns a file's place in the order of writing: objects, packs' indexes, refs, and last what names the current
/// state. Git finds a pack by its index.
fn write_order(path: &Path) -> u8 {
    let is_in = |directory: &str| path.iter().any(|part| part == directory);
    if is_in("objects") && !is_in("refs") {
        return u8::from(path.extension().is_some_and(|ending| ending == "idx"));
    }
    if ["HEAD", "index", "tables.list"].iter().any(|last| path.ends_with(last)) { 3 } else { 2 }
}

/// Adds the path of each file and whiteout below `directory`.
fn add_entries(directory: &Stack, path: &Path, paths: &mut BTreeSet<PathBuf>) {
    for (name, (kind, _)) in directory.entries().unwrap_or_default() {
        let inner = path.join(&name);
        if kind != FileType::Directory {
            paths.insert(inner);
        } else if inner.iter().count() < tree::MAX_DEPTH
            && let Ok(child) = directory.child(&name)
        {
            add_entries(&child, &inner, paths);
        }
    }
}
