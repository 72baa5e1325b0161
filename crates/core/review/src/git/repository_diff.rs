//! Finds how a sandbox's repositories differ from what it and the host last agreed on. This is cheap: it reads no
//! object and runs nothing.

use std::cell::LazyCell;
use std::collections::{BTreeMap, HashSet};
use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use gabion_base::{Context, Result, tree};
use gabion_policy::paths::{below, is_within};
use gabion_store::{Branch, Repository, Stack, Worktree};
use gabion_survey::git_index;
use gabion_survey::git_refs::{self, BRANCHES, MAX_LIST_SIZE, NOTES, STASH, TAGS};
use gabion_survey::reftable::{Sections, Tables};
use rustix::fs::FileType;

use super::deleted_refs;
use super::sandbox_view::{GitDirectory, sandbox_layers_at};
use super::unreferenced::{self, StagedWork, UnreferencedWork};
use super::worktrees::{self, AddedWorktree};
use crate::ReviewedSandbox;
use crate::change::Change;
use crate::layered_file::LayeredFile;
use crate::ledger::Ledger;
use crate::merge_base::MergeBase;
use crate::trees::ComparedTrees;

const MAX_REFS: usize = 100_000;
/// The kinds of ref that `apply` brings to the host.
const APPLIED_REFS: [&str; 3] = [BRANCHES, TAGS, NOTES];

/// What a sandbox has done in one repository.
pub(crate) struct RepositoryDiff {
    /// The repository as the sandbox and the host last agreed on it.
    pub agreed: Repository,
    /// The sandbox's side of the common directory.
    pub common: GitDirectory,
    /// The host has no such repository.
    pub is_new: bool,
    /// The repository is new, in a directory that the project's rules ignore.
    pub is_ignored: bool,
    /// The branches, tags and notes that the sandbox changed, with `None` for one that it deleted.
    pub refs: BTreeMap<String, Option<String>>,
    /// The value that each deleted tag or note had at the start, unless `agreed` lists it.
    pub deleted_from_baseline: BTreeMap<String, String>,
    /// The sandbox's `HEAD` for each working tree of `agreed`.
    pub heads: Vec<String>,
    /// The sandbox has checked out another branch or commit than the host has.
    pub has_switched: bool,
    /// The git directories in which the sandbox has a merge or a rebase under way.
    pub unfinished: Vec<PathBuf>,
    /// The sandbox has staged something in an index that cannot be read, so that has to stay in the sandbox.
    pub has_unreadable_index: bool,
    /// The sandbox has worked in a submodule of a working tree that it added. The host has no place for that, so it
    /// stays too.
    pub has_submodule_work: bool,
    pub stashes: Vec<String>,
    /// The working trees that the sandbox has added.
    pub added_worktrees: Vec<AddedWorktree>,
    pub unreferenced: Vec<UnreferencedWork>,
    /// How many commits the sandbox has made, by its reflogs.
    pub commits: usize,
    /// Why its history cannot be brought over.
    pub obstacle: Option<&'static str>,
}

/// Returns a diff for each repository that the sandbox has written to, with or without work in it. `dot_gits` may lead
/// to repositories that the sandbox made.
pub(crate) fn find_repo_diffs(
    base: &MergeBase<'_>,
    trees: &ComparedTrees,
    dot_gits: &[PathBuf],
) -> Result<Vec<RepositoryDiff>> {
    let mut repositories = base.repositories.clone();
    for found in
        dot_gits.iter().filter_map(|dot_git| find_unrecorded_repository(base.reviewed, trees, dot_git))
    {
        let is_known = |known: &Repository| {
            known.common == found.common || known.worktrees.iter().any(|tree| tree.directory == found.common)
        };
        if !repositories.iter().any(is_known) {
            repositories.push(found);
        }
    }
    let mut repo_diffs: Vec<RepositoryDiff> = Vec::new();
    for repository in repositories {
        let common = repository.common.clone();
        // A submodule of a working tree that the sandbox added has no place on the host.
        let mut added_worktrees = repo_diffs.iter().flat_map(|repo_diff| &repo_diff.added_worktrees);
        if added_worktrees.any(|added| is_within(&common, &added.path)) {
            continue;
        }
        if let Some(repo_diff) = RepositoryDiff::find(base.reviewed, base.ledger, repository)
            .cannot_on("read the sandbox's", common)?
        {
            repo_diffs.push(repo_diff);
        }
    }
    Ok(repo_diffs)
}

/// Describes the repository that the sandbox's `dot_git` leads to, which the record may not know of.
fn find_unrecorded_repository(
    reviewed: ReviewedSandbox<'_>,
    trees: &ComparedTrees,
    dot_git: &Path,
) -> Option<Repository> {
    let workspace = &reviewed.record.workspace;
    let root = gabion_policy::paths::join(workspace, dot_git.parent()?);
    let (area, rest) = trees.area(dot_git).ok()?;
    let common = match LayeredFile::read(area, rest, 4096) {
        LayeredFile::Content(pointer) => git_index::linked_directory(&pointer, &root, workspace)?,
        _ => root.join(".git"),
    };
    // The files of a git directory anywhere else are ordinary changes.
    if !below(&common, workspace).is_some_and(super::is_in_repository) {
        return None;
    }
    // A linked working tree has no refs of its own.
    if sandbox_layers_at(reviewed, &common).ok()??.find(OsStr::new("commondir")).is_some() {
        return None;
    }
    let head = tree::open_absolute(&common).ok().and_then(git_refs::read_head);
    let worktree =
        Worktree { root, directory: common.clone(), head: head.unwrap_or_default(), merge_base: None };
    Some(Repository { common, worktrees: vec![worktree], ..Repository::default() })
}

impl RepositoryDiff {
    /// Returns `None` if the sandbox has not written to the repository, or has removed it.
    pub(super) fn find(
        reviewed: ReviewedSandbox<'_>,
        ledger: &Ledger,
        agreed: Repository,
    ) -> io::Result<Option<Self>> {
        let Some(common) = GitDirectory::open(reviewed, &agreed.common)? else { return Ok(None) };
        // Removing a repository inside removes no history outside.
        if matches!(LayeredFile::read(&common.layers, "HEAD", 4096), LayeredFile::Gone) {
            return Ok(None);
        }
        let host = tree::open_absolute(&agreed.common).ok().filter(|host| tree::stat(host, "HEAD").is_ok());
        let mut repo_diff = Self {
            added_worktrees: worktrees::find(reviewed, &agreed, &common)?,
            common,
            is_new: host.is_none(),
            is_ignored: false,
            refs: BTreeMap::new(),
            deleted_from_baseline: BTreeMap::new(),
            heads: Vec::new(),
            has_switched: false,
            unfinished: Vec::new(),
            has_unreadable_index: false,
            has_submodule_work: false,
            stashes: Vec::new(),
            unreferenced: Vec::new(),
            commits: 0,
            obstacle: None,
            agreed,
        };
        // Over anything but its own baseline, a tag that the sandbox lacks may be one that the user has made since.
        if repo_diff.agreed.has_refs_of_baseline && reviewed.record.baseline.is_some() {
            let mut deleted = deleted_refs::find(&repo_diff.common)?;
            deleted.retain(|name, _| !repo_diff.is_recorded(name));
            repo_diff.deleted_from_baseline = deleted;
        }
        repo_diff.read_refs(host.as_ref())?;
        repo_diff.read_stashes(host.as_ref());
        for worktree in repo_diff.agreed.worktrees.clone() {
            repo_diff.read_worktree(reviewed, ledger, &worktree)?;
        }
        for added in std::mem::take(&mut repo_diff.added_worktrees) {
            repo_diff.read_added_worktree(reviewed, &added)?;
            repo_diff.added_worktrees.push(added);
        }
        repo_diff.drop_referenced_work();
        Ok(Some(repo_diff))
    }

    /// Whether the sandbox has anything in this repository that the host lacks.
    pub fn has_work(&self) -> bool {
        self.has_moved_refs()
            || !self.unreferenced.is_empty()
            || !self.unfinished.is_empty()
            || self.has_unreadable_index
            || self.has_submodule_work
    }

    pub fn has_moved_refs(&self) -> bool {
        self.has_switched || !self.refs.is_empty() || !self.stashes.is_empty() || self.obstacle.is_some()
    }

    /// Returns the repository's settings, as the sandbox has them.
    pub fn config(&self) -> Vec<u8> {
        self.common.read("config").unwrap_or_default()
    }

    fn read_worktree(
        &mut self,
        reviewed: ReviewedSandbox<'_>,
        ledger: &Ledger,
        worktree: &Worktree,
    ) -> io::Result<()> {
        let Some(directory) = GitDirectory::open(reviewed, &worktree.directory)? else {
            self.heads.push(worktree.head.clone());
            return Ok(());
        };
        let head = directory.head().unwrap_or_else(|| worktree.head.clone());
        let host = tree::open_absolute(&worktree.directory).ok();
        self.has_switched |=
            head != worktree.head && host.as_ref().and_then(git_refs::read_head).as_ref() != Some(&head);
        let log = directory.log("HEAD");
        if !log.is_empty() {
            let on_host = host.map(|host| git_refs::read_log(host.as_fd(), "HEAD")).unwrap_or_default();
            self.read_log(&log, &[on_host, directory.log_at_start("HEAD")].concat());
        }
        if directory.has_operation_in_progress() {
            self.unfinished.push(worktree.directory.clone());
        } else if let Some(index) = unreferenced::new_index(ledger, &directory, &worktree.directory, self) {
            match unreferenced::staged(reviewed, &directory, worktree, &index, self, &head)? {
                StagedWork::Found(work) => self.unreferenced.push(*work),
                StagedWork::Nothing => {}
                StagedWork::UnreadableIndex => self.has_unreadable_index = true,
            }
        }
        self.heads.push(head);
        Ok(())
    }

    fn read_added_worktree(
        &mut self,
        reviewed: ReviewedSandbox<'_>,
        added: &AddedWorktree,
    ) -> io::Result<()> {
        self.read_log(&added.directory.log("HEAD"), &[]);
        self.has_submodule_work |= worktrees::has_submodule_work(reviewed, added, self)?;
        if added.directory.has_operation_in_progress() {
            self.unfinished.push(added.path.clone());
            return Ok(());
        }
        if git_refs::is_object_id(&added.head) {
            self.unreferenced.push(UnreferencedWork::detached(&added.head));
        }
        let unreferenced = worktrees::unreferenced_work(reviewed, added, self)?;
        self.unreferenced.extend(unreferenced);
        Ok(())
    }

    /// Counts the commits in the reflog of a `HEAD`, and finds those that were left behind. `known` has the lines that
    /// came from the host.
    fn read_log(&mut self, log: &[u8], known: &[u8]) {
        let known: HashSet<&[u8]> = known.split(|byte| *byte == b'\n').collect();
        let mut lines: Vec<&[u8]> =
            log.split(|byte| *byte == b'\n').filter(|line| !known.contains(line)).collect();
        lines.retain(|line| {
            git_refs::logged_id(line).is_none_or(|id| !self.agreed.stand_ins.iter().any(|known| known == id))
        });
        let agreed = self.agreed_tips();
        let mut commits = 0;
        for line in lines.iter().rev() {
            let message = git_refs::logged_message(line);
            if !message.starts_with(b"commit") {
                continue;
            }
            if git_refs::logged_id(line).is_none_or(|id| agreed.contains(id)) {
                break;
            }
            if !message.starts_with(b"commit (amend)") {
                commits += 1;
            }
        }
        self.commits += commits;
        self.unreferenced.extend(unreferenced::left_behind(&lines));
    }

    /// Returns the commits that the host is known to have.
    fn agreed_tips(&self) -> HashSet<&str> {
        let branches = self.agreed.branches.values().map(|branch| &branch.commit);
        let heads = self.agreed.worktrees.iter().map(|tree| &tree.head);
        branches.chain(heads).chain(&self.agreed.rescued).map(String::as_str).collect()
    }

    /// Returns the objects that the sandbox's changed refs, its heads and its stashes name.
    pub fn sandbox_tips(&self) -> impl Iterator<Item = &String> {
        let all = self.refs.values().flatten().chain(&self.heads).chain(&self.stashes);
        all.filter(|value| git_refs::is_object_id(value))
    }

    /// Drops the duplicates, and the work that a ref leads to after all or that an earlier apply has rescued.
    fn drop_referenced_work(&mut self) {
        let mut covered: HashSet<String> = self.agreed_tips().into_iter().map(str::to_owned).collect();
        covered.extend(self.sandbox_tips().cloned());
        for work in std::mem::take(&mut self.unreferenced) {
            if !covered.contains(&work.token) {
                covered.insert(work.token.clone());
                self.unreferenced.push(work);
            }
        }
    }

    fn read_stashes(&mut self, host: Option<&OwnedFd>) {
        self.stashes = git_refs::logged_ids(&self.common.log(STASH));
        if !self.stashes.is_empty() {
            let on_host = host.map(|host| git_refs::read_stashes(host.as_fd())).unwrap_or_default();
            let known = [&on_host, &self.agreed.stashes, &self.agreed.stand_ins];
            self.stashes.retain(|id| !known.iter().any(|ids| ids.contains(id)));
        }
    }

    fn read_refs(&mut self, host: Option<&OwnedFd>) -> io::Result<()> {
        let mut now =
            if self.common.has_written_tables() { self.refs_in_tables() } else { self.refs_in_files()? };
        now.retain(|name, id| self.agreed.branches.get(name).map(|branch| &branch.commit) != id.as_ref());
        for prefix in [TAGS, NOTES] {
            self.drop_inherited(prefix, &mut now);
        }
        for name in self.deleted_from_baseline.keys() {
            now.insert(name.clone(), None);
        }
        if let Some(host) = host
            && !now.is_empty()
        {
            let on_host = git_refs::read_refs(host.as_fd(), "refs");
            now.retain(|name, id| on_host.get(name).map(|branch| &branch.commit) != id.as_ref());
        }
        self.refs = now;
        Ok(())
    }

    /// Whether `agreed` says what the two sides last had for this ref, so that the baseline no longer does.
    fn is_recorded(&self, name: &String) -> bool {
        self.agreed.branches.contains_key(name) || self.agreed.deleted_refs.contains(name)
    }

    /// Returns the value that the two sides last agreed on for a ref that the sandbox has changed.
    pub fn agreed_value(&self, name: &str) -> Option<&str> {
        let listed = self.agreed.branches.get(name).map(|branch| &branch.commit);
        listed.or(self.deleted_from_baseline.get(name)).map(String::as_str)
    }

    /// Returns `agreed` for use over another baseline. It lists the deleted tags and notes, so that they stay deleted.
    pub fn agreed_without_baseline(&self) -> Repository {
        let mut agreed = Repository { has_refs_of_baseline: false, ..self.agreed.clone() };
        for (name, id) in &self.deleted_from_baseline {
            let packed = matches!(LayeredFile::read(&self.common.layers, name, 0), LayeredFile::Untouched);
            agreed.branches.insert(name.clone(), Branch { commit: id.clone(), packed });
        }
        agreed
    }

    /// Drops from `now` the refs below `prefix` that the sandbox started with. A record lists only branches, and any
    /// other ref that the sandbox started with is not its work, even if the user has deleted it.
    fn drop_inherited(&self, prefix: &str, now: &mut BTreeMap<String, Option<String>>) {
        let is_unlisted = |name: &String| name.starts_with(prefix) && !self.is_recorded(name);
        if !now.keys().any(is_unlisted) {
            return;
        }
        let tables = Tables::read(|name| self.common.at_start(name), Sections::Refs).unwrap_or_default();
        let packed = self.common.at_start("packed-refs").unwrap_or_default();
        let listed: BTreeMap<&str, &str> = git_refs::parse_packed(&packed, prefix)
            .chain(git_refs::refs_in_tables(&tables, prefix))
            .collect();
        now.retain(|name, id| {
            let loose = || git_refs::parse_value(&self.common.at_start(name)?);
            let at_start = || loose().or_else(|| Some((*listed.get(name.as_str())?).to_owned()));
            !is_unlisted(name) || at_start() != *id
        });
    }

    /// Reads the sandbox's [`APPLIED_REFS`] from its reftable, with `None` for each agreed ref that is gone.
    fn refs_in_tables(&mut self) -> BTreeMap<String, Option<String>> {
        let Some(tables) = self.common.tables(Sections::Refs).filter(|tables| tables.refs.len() <= MAX_REFS)
        else {
            self.obstacle = Some("its reftable is damaged, or has over 100,000 refs");
            return BTreeMap::new();
        };
        let mut now: BTreeMap<_, _> = self.agreed.branches.keys().map(|name| (name.clone(), None)).collect();
        for prefix in APPLIED_REFS {
            let listed = git_refs::refs_in_tables(&tables, prefix);
            now.extend(listed.map(|(name, id)| (name.to_owned(), Some(id.to_owned()))));
        }
        now
    }

    /// Reads the same from loose and packed refs, but without the tags and notes that the sandbox has not written.
    fn refs_in_files(&mut self) -> io::Result<BTreeMap<String, Option<String>>> {
        let packed = match LayeredFile::read(&self.common.layers, "packed-refs", MAX_LIST_SIZE) {
            LayeredFile::Untouched => None,
            file => Some(file.content().unwrap_or_default()),
        };
        let mut now: BTreeMap<String, Option<String>> = BTreeMap::new();
        for prefix in APPLIED_REFS {
            let listed = packed.iter().flat_map(|packed| git_refs::parse_packed(packed, prefix));
            now.extend(listed.map(|(name, id)| (name.to_owned(), Some(id.to_owned()))));
        }
        let packed_at_start = LazyCell::new(|| self.common.at_start("packed-refs").unwrap_or_default());
        let listed_at_start = LazyCell::new(|| {
            let listed =
                APPLIED_REFS.iter().flat_map(|prefix| git_refs::parse_packed(&packed_at_start, prefix));
            listed.collect::<BTreeMap<&str, &str>>()
        });
        for (name, branch) in &self.agreed.branches {
            let is_untouched =
                if branch.packed { packed.is_none() } else { self.has_loose_ref_of_start(name) };
            if is_untouched {
                now.insert(name.clone(), Some(branch.commit.clone()));
            } else if packed.is_none() {
                // A ref that has lost its file still has any value that `packed-refs` gives it.
                now.insert(name.clone(), listed_at_start.get(name.as_str()).map(|id| (*id).to_owned()));
            } else {
                now.entry(name.clone()).or_default();
            }
        }
        for prefix in APPLIED_REFS {
            self.read_loose(&self.common.layers.descend(Path::new(prefix))?, prefix, &mut now)?;
        }
        Ok(now)
    }

    /// Whether the sandbox still has the file of the ref `name` that it started with.
    fn has_loose_ref_of_start(&self, name: &str) -> bool {
        if !matches!(LayeredFile::read(&self.common.layers, name, 0), LayeredFile::Untouched) {
            return false;
        }
        // A tag that came later leaves no whiteout when it is deleted. A branch's file may be a mask, which no layer has.
        name.starts_with(BRANCHES) || self.common.at_start(name).is_some()
    }

    fn read_loose(
        &mut self,
        directory: &Stack,
        prefix: &str,
        now: &mut BTreeMap<String, Option<String>>,
    ) -> io::Result<()> {
        for (file, (file_type, level)) in directory.entries()? {
            let name = format!("{prefix}/{}", file.to_string_lossy());
            if file_type == FileType::CharacterDevice || name.ends_with(".lock") {
                continue;
            }
            if file.to_str().is_none() || !git_refs::is_ref_name(&name) || now.len() > MAX_REFS {
                self.obstacle = Some("it has over 100,000 refs, or one whose name is not valid");
            } else if file_type == FileType::Directory {
                self.read_loose(&directory.child(&file)?, &name, now)?;
            } else if let Some(id) =
                git_refs::read_value(directory.at(level)?, &file).filter(|id| git_refs::is_object_id(id))
            {
                now.insert(name, Some(id));
            }
        }
        Ok(())
    }

    /// Returns the commit that the sandbox's `head` stands for.
    pub fn resolve<'a>(&'a self, head: &'a str) -> Option<&'a str> {
        let changed = head.strip_prefix("ref: ").and_then(|name| self.refs.get(name));
        let commit = match changed {
            Some(commit) => commit.as_deref(),
            None => self.agreed.resolve(head),
        };
        commit.filter(|id| git_refs::is_object_id(id))
    }
}

/// Whether the change is the `config` of a repository that the sandbox made, with nothing but what `git init`
/// writes. Applying the history writes such a file anyway.
pub(crate) fn is_default_config(trees: &ComparedTrees, change: &Change) -> bool {
    const DEFAULTS: [&str; 9] = [
        "[core]",
        "repositoryformatversion=0",
        "repositoryformatversion=1",
        "filemode=true",
        "bare=false",
        "logallrefupdates=true",
        "[extensions]",
        "objectformat=sha256",
        "refstorage=reftable",
    ];
    let is_default = |config: Vec<u8>| {
        let config = String::from_utf8_lossy(&config).to_ascii_lowercase().replace([' ', '\t'], "");
        config.lines().all(|line| DEFAULTS.contains(&line))
    };
    change.path.ends_with(".git/config")
        && (change.host.is_none() || trees.read_host_file(change, 4096).is_ok_and(is_default))
        && trees.read_sandbox_file(change, 4096).is_ok_and(is_default)
}
