//! Copies the objects that a repository borrows from another through `objects/info/alternates`.
//!
//! That file could name any private repository of the user's, so a sandbox never sees the lender. In the lender's place
//! it gets a directory of packs, with only the objects that the project's own refs, reflogs and indexes reach.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use gabion_base::{Context, Result, tree};
use gabion_policy::paths::normalize;
use gabion_store::{CachedDirectory, Store};
use gabion_survey::git_scratch::ScratchRepository;
use gabion_survey::{git_index, git_refs};
use rustix::fs::FlockOperation;
use serde::{Deserialize, Serialize};

/// Git follows no more lenders than this either.
const MAX_LENDERS: usize = 64;
const GITLINK_MODE: u32 = 0o160_000;

/// What the packs were last brought up to date for.
#[derive(Default, PartialEq, Serialize, Deserialize)]
struct Coverage {
    tips: BTreeSet<String>,
    /// The repository's own packs. A `gc` replaces those, and drops from them what the lender has too.
    own_packs: BTreeSet<Vec<u8>>,
}

impl Coverage {
    /// Returns `None` if there is no record, or if one of its packs is no longer among `own_packs`.
    fn load(path: &Path, own_packs: &BTreeSet<Vec<u8>>) -> Option<Self> {
        let coverage: Self = postcard::from_bytes(&std::fs::read(path).ok()?).ok()?;
        if coverage.own_packs.is_subset(own_packs) { Some(coverage) } else { None }
    }
}

/// Returns the directories that the repository at `common` borrows objects from.
pub fn lenders(common: &Path) -> Vec<PathBuf> {
    let Ok(directory) = tree::open_absolute(common) else { return Vec::new() };
    let alternates = git_refs::read_list(directory, "objects/info/alternates");
    let lines =
        alternates.split(|byte| *byte == b'\n').filter(|line| !line.is_empty() && !line.starts_with(b"#"));
    let paths = lines.map(|line| normalize(&common.join("objects").join(OsStr::from_bytes(line))));
    paths.filter(|path| path.ends_with("objects")).take(MAX_LENDERS).collect()
}

/// Returns a directory that has all that the repository at `common` needs of its lenders now.
pub fn copy_borrowed(store: &Store, project: &Path, common: &Path) -> Result<CachedDirectory> {
    let slot = [b"borrowed by ", common.as_os_str().as_bytes()].concat();
    let copy = store.cached_directory(&slot, b"", |_| Ok(()))?;
    let packs = copy.path.join("pack");
    let coverage_file = copy.path.join("coverage");
    std::fs::create_dir_all(&packs).cannot_on("make", &packs)?;
    let _lock = gabion_store::lock(&packs, FlockOperation::LockExclusive).cannot_on("lock", &packs)?;

    let repository = tree::open_absolute(common).cannot_on("read", common)?;
    let now = Coverage { tips: tips(common, repository.as_fd()), own_packs: own_packs(repository.as_fd()) };
    let before = Coverage::load(&coverage_file, &now.own_packs).unwrap_or_default();
    if now.tips.is_subset(&before.tips) {
        return Ok(copy);
    }
    let read = |name: &str| git_refs::read_list(&repository, name);
    let open = || ScratchRepository::new(store, project, &read("config"), &read("shallow"));
    // The first repository sees the lenders' objects. The second sees what a sandbox has so far.
    let with_lenders = open()?;
    let sandbox_view = open()?;
    with_lenders.borrow("project", &common.join("objects"))?;
    sandbox_view.borrow("project", &without_lenders(&sandbox_view, common)?)?;
    sandbox_view.borrow("copied", &copy.path)?;

    let reached = newly_reached(&with_lenders, &now.tips, &before.tips)?;
    let borrowed = missing_from(&sandbox_view, &reached)?;
    if !borrowed.is_empty() {
        with_lenders.run_with_input(
            &["pack-objects", "--quiet", "--delta-base-offset", "objects/pack/pack"],
            borrowed.as_bytes(),
        )?;
        publish(&with_lenders.path("objects/pack"), &packs).cannot_on("write", &packs)?;
    }
    rustix::fs::syncfs(&copy).cannot_on("sync", &copy.path)?;
    let bytes = postcard::to_stdvec(&now).cannot_on("write", &coverage_file)?;
    gabion_store::write_atomically(&coverage_file, &bytes).cannot_on("write", &coverage_file)?;
    Ok(copy)
}

/// Lists the objects that `tips` lead to and `earlier_tips` do not, one id on each line.
fn newly_reached(
    git: &ScratchRepository,
    tips: &BTreeSet<String>,
    earlier_tips: &BTreeSet<String>,
) -> Result<Vec<u8>> {
    let mut revisions: String = tips.difference(earlier_tips).map(|id| format!("{id}\n")).collect();
    revisions.extend(earlier_tips.iter().map(|id| format!("^{id}\n")));
    let arguments =
        ["rev-list", "--objects", "--no-object-names", "--ignore-missing", "--missing=allow-any", "--stdin"];
    git.run_with_input(&arguments, revisions.as_bytes())
}

/// Returns those lines of `ids` that name an object that `git` cannot read.
fn missing_from(git: &ScratchRepository, ids: &[u8]) -> Result<String> {
    let answers = git.run_with_input(&["cat-file", "--batch-check=%(objectname)"], ids)?;
    let answers = String::from_utf8_lossy(&answers);
    let missing = answers.lines().filter_map(|line| line.strip_suffix(" missing"));
    Ok(missing.map(|id| format!("{id}\n")).collect())
}

/// Moves packs into place, readable by a workload that is another user. Git finds a pack by its index, so that is last.
fn publish(from: &Path, packs: &Path) -> std::io::Result<()> {
    let mut names = gabion_store::list(from)?;
    names.sort_by_key(|name| name.ends_with(".idx"));
    for name in names {
        std::fs::set_permissions(from.join(&name), PermissionsExt::from_mode(0o444))?;
        std::fs::rename(from.join(&name), packs.join(&name))?;
    }
    for directory in packs.ancestors().take(2) {
        std::fs::set_permissions(directory, PermissionsExt::from_mode(0o755))?;
    }
    Ok(())
}

/// Makes a directory of objects that has the repository's own, and does not name its lenders.
fn without_lenders(scratch: &ScratchRepository, common: &Path) -> Result<PathBuf> {
    let objects = common.join("objects");
    let own = scratch.path("own");
    std::fs::create_dir(&own).cannot_on("make", &own)?;
    for name in gabion_store::names_in(&objects).into_iter().filter(|name| name != "info") {
        std::os::unix::fs::symlink(objects.join(&name), own.join(&name)).cannot_on("write", &own)?;
    }
    Ok(own)
}

fn own_packs(repository: BorrowedFd<'_>) -> BTreeSet<Vec<u8>> {
    let entries = tree::open_dir(repository, "objects/pack").and_then(tree::entries).unwrap_or_default();
    entries
        .into_iter()
        .map(|(name, _)| name.into_encoded_bytes())
        .filter(|name| name.ends_with(b".pack"))
        .collect()
}

/// Returns the objects that the refs, the reflogs and the indexes of all working trees name.
fn tips(common: &Path, repository: BorrowedFd<'_>) -> BTreeSet<String> {
    let mut tips = BTreeSet::new();
    for (name, found) in git_refs::read_refs(repository, "refs") {
        tips.insert(found.commit);
        // Only a file of a reflog is cheap to look for. In a reftable, the logs of `HEAD` and the stash have to do.
        let log = git_refs::read_list(repository, format!("logs/{name}"));
        tips.extend(git_refs::logged_ids(&log));
    }
    tips.extend(git_refs::read_stashes(repository));
    for path in git_refs::working_trees(common) {
        let Ok(directory) = tree::open_absolute(&path) else { continue };
        if let Some(head) = git_refs::read_head(&directory)
            && git_refs::is_object_id(&head)
        {
            tips.insert(head);
        }
        tips.extend(git_refs::logged_ids(&git_refs::read_log(directory.as_fd(), "HEAD")));
        let index_file = git_index::IndexFile::read(&path, common);
        if let Some(index) = index_file.as_ref().and_then(git_index::IndexFile::index)
            && !index.is_a_known_tree()
        {
            let staged = index.entries().unwrap_or_default().into_values();
            tips.extend(staged.filter(|entry| entry.mode != GITLINK_MODE).map(|entry| entry.id));
        }
    }
    tips
}
