//! Makes the packs, commits and indexes that a sandbox gets in place of those that have a withheld blob.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use gabion_base::{Context, Error, Result, digest, tree};
use gabion_store::{CachedDirectory, Store, StoredPath};

use super::classification::Classification;
use super::files::{self, SurveyedFiles};
use super::{SecretSearch, as_lines};
use crate::git_scratch::{ScratchRepository, output_of, parse_listing};
use crate::{git_refs, reftable, scrub};

/// Returns a directory with a pack that has the objects of the one with this `index`, less those that are `withheld`.
pub(super) fn pack_without(
    search: &SecretSearch<'_>,
    index: &Path,
    withheld: &[String],
) -> Result<CachedDirectory> {
    let slot = [b"pack without secrets ", index.as_os_str().as_bytes()].concat();
    search.store.cached_directory(&slot, withheld.concat().as_bytes(), |directory| {
        let git = search.scratch()?;
        let withheld: BTreeSet<&str> = withheld.iter().map(String::as_str).collect();
        let mut kept = String::new();
        files::for_each_packed_object(index, git.sha256, |id| {
            if !withheld.contains(id) {
                kept.extend([id, "\n"]);
            }
        })?;
        if kept.is_empty() {
            return Ok(());
        }
        // The deltas that the pack has are kept, and no time is spent looking for others.
        let packing = ["pack-objects", "--quiet", "--delta-base-offset", "--window=1", "objects/pack/pack"];
        git.run_with_input(&packing, kept.as_bytes())?;
        move_packs(&git, directory)
    })
}

/// Moves the packs that git has written into `directory`, readable by a workload that is another user.
fn move_packs(git: &ScratchRepository, directory: BorrowedFd<'_>) -> Result<()> {
    for name in gabion_store::names_in(&git.path("objects/pack")) {
        let path = git.path("objects/pack").join(&name);
        std::fs::set_permissions(&path, PermissionsExt::from_mode(0o444)).cannot_on("write", &path)?;
        rustix::fs::renameat(rustix::fs::CWD, &path, directory, &name).cannot_on("move", &path)?;
    }
    Ok(())
}

/// The plan for a repository's stand-ins.
pub(super) struct Script {
    /// The input for `git fast-import`.
    pub text: Vec<u8>,
    /// The commits that need no stand-in.
    pub unchanged: BTreeSet<String>,
}

/// Plans a stand-in for each commit that a reflog or a stash leads to, and that has a secret or comes after one that has.
pub(super) fn plan_script(
    git: &ScratchRepository,
    files: &SurveyedFiles<'_>,
    classification: &Classification,
) -> Result<Script> {
    let named: BTreeSet<String> = files.naming_commits()?.into_iter().flat_map(|(_, ids)| ids).collect();
    let types = git.run_with_input(
        &["cat-file", "--batch-check=%(objectname) %(objecttype)"],
        as_lines("", &named).as_bytes(),
    )?;
    // An export takes only commits that have a ref.
    let mut refs = String::new();
    for id in String::from_utf8_lossy(&types).lines().filter_map(|line| line.strip_suffix(" commit")) {
        refs += &format!("{id} refs/logged/{id}\n");
    }
    std::fs::write(git.path("packed-refs"), refs).cannot_on("write", git.path("packed-refs"))?;
    let export = [
        "fast-export",
        "--no-data",
        "--reference-excluded-parents",
        "--show-original-ids",
        "--reencode=no",
        "--ignore-missing",
        "--all",
        "--stdin",
    ];
    let exported = git.run_with_input(&export, as_lines("^", &classification.history).as_bytes())?;
    without_secrets(&exported, &classification.secrets)
        .ok_or_else(|| Error::new("git's export of the stashes is damaged"))
}

/// Keeps those commits of an export that need a stand-in, and drops each change that brings a secret. Such a file then
/// stays as the first parent has it.
fn without_secrets(mut exported: &[u8], secrets: &BTreeMap<String, StoredPath>) -> Option<Script> {
    let mut script = Vec::new();
    // These describe the commit that is being read.
    let mut commit = Vec::new();
    let mut mark = "";
    let mut original = None;
    let mut needs_stand_in = false;
    // This has the id of each commit that stays as it is, by its mark.
    let mut unchanged: BTreeMap<&str, &str> = BTreeMap::new();
    while let Some(end) = memchr::memchr(b'\n', exported) {
        let line = exported.split_off(..=end)?;
        let mut words =
            line[..end].split(|byte| *byte == b' ').map(|word| std::str::from_utf8(word).unwrap_or_default());
        let keyword = words.next()?;
        let argument = words.next();
        match (keyword, argument) {
            ("commit", _) => {
                // Without the reset, a commit that has no parent would follow the previous one.
                commit = b"reset refs/stand-in\ncommit refs/stand-in\n".to_vec();
                needs_stand_in = false;
            }
            ("mark", Some(number)) => {
                mark = number;
                commit.extend(line);
            }
            ("original-oid", Some(id)) => {
                original = Some(id);
                commit.extend(line);
            }
            ("data", Some(length)) => {
                commit.extend(line);
                commit.extend(exported.split_off(..length.parse().ok()?)?);
            }
            (link @ ("from" | "merge"), Some(parent)) => {
                let parent = unchanged.get(parent).copied().unwrap_or(parent);
                // A parent that is still named by its mark has a stand-in.
                needs_stand_in |= parent.starts_with(':');
                commit.extend(format!("{link} {parent}\n").bytes());
            }
            ("M", _) => {
                let blob = words.next()?;
                if secrets.contains_key(blob) {
                    needs_stand_in = true;
                } else {
                    commit.extend(line);
                }
            }
            // An empty line ends a commit, and also a `reset`, which has no id.
            ("", None) => match original.take() {
                Some(id) if needs_stand_in => {
                    script.append(&mut commit);
                    script.extend(format!("\nprogress {id}\nget-mark {mark}\n").bytes());
                }
                Some(id) => {
                    unchanged.insert(mark, id);
                }
                None => {}
            },
            _ => commit.extend(line),
        }
    }
    Some(Script { text: script, unchanged: unchanged.into_values().map(str::to_owned).collect() })
}

/// Returns a directory with a pack of the stand-ins that `script` makes, and the stand-in for each original.
pub(super) fn make_commits(
    search: &SecretSearch<'_>,
    script: &[u8],
) -> Result<(CachedDirectory, BTreeMap<String, String>)> {
    const LIST: &str = "stand-ins";
    let slot = [b"stand-ins for ", search.common.as_os_str().as_bytes()].concat();
    let directory = search.store.cached_directory(&slot, script, |directory| {
        let git = search.scratch()?;
        let pairs = git.run_with_input(
            &["-c", "fastimport.unpackLimit=0", "fast-import", "--quiet", "--force"],
            script,
        )?;
        let list = Path::new(&tree::proc_path(&directory)).join(LIST);
        std::fs::write(&list, pairs).cannot_on("write", &list)?;
        move_packs(&git, directory)
    })?;
    let list = directory.path.join(LIST);
    let pairs = std::fs::read_to_string(&list).cannot_on("read", &list)?;
    let ids: Vec<&str> = pairs.split_ascii_whitespace().filter(|word| git_refs::is_object_id(word)).collect();
    let pairs =
        ids.as_chunks().0.iter().map(|[original, stand_in]| ((*original).to_owned(), (*stand_in).to_owned()));
    Ok((directory, pairs.collect()))
}

/// Returns the content of a reflog, a ref or a table of the host's, with each stand-in in its original's place, and with no
/// login in any URL.
pub fn replace_ids(path: &Path, stand_ins: &BTreeMap<String, String>) -> Option<Vec<u8>> {
    let directory = tree::open_absolute(path.parent()?).ok()?;
    let content = tree::read(directory, path.file_name()?, git_refs::MAX_LIST_SIZE).ok()?;
    if reftable::is_table(path) {
        return reftable::redact(&content, stand_ins);
    }
    let mut replaced = Vec::with_capacity(content.len());
    for piece in scrub::scrub_reflog(&content).split_inclusive(u8::is_ascii_whitespace) {
        let word = piece.trim_ascii_end();
        let stand_in = std::str::from_utf8(word).ok().and_then(|id| stand_ins.get(id));
        replaced.extend(stand_in.map_or(word, String::as_bytes));
        replaced.extend(&piece[word.len()..]);
    }
    Some(replaced)
}

/// An index that has a withheld blob.
pub struct StagedSecrets {
    /// The git directory of its working tree.
    pub directory: PathBuf,
    common: PathBuf,
    project: PathBuf,
    head: Option<String>,
    paths: Vec<StoredPath>,
}

impl StagedSecrets {
    pub(super) fn new(search: &SecretSearch<'_>, directory: &Path, paths: &[StoredPath]) -> Self {
        Self {
            head: git_refs::resolve_head(directory, search.common),
            directory: directory.to_owned(),
            common: search.common.to_owned(),
            project: search.project.to_owned(),
            paths: paths.to_vec(),
        }
    }

    /// Returns a digest that differs whenever the result for the same index would.
    pub fn key(&self) -> String {
        digest(format!("{:?}", (&self.head, &self.paths)).as_bytes())
    }

    /// Returns the same index, with each secret's entry as `HEAD` has it.
    pub fn unstaged(&self, store: &Store) -> Result<Vec<u8>> {
        let git = ScratchRepository::for_objects_of(store, &self.project, &self.common)?;
        git.copy_index_of(&self.directory)?;
        let paths: Vec<&OsStr> = self.paths.iter().map(|path| path.0.as_os_str()).collect();
        let mut edits: Vec<(PathBuf, Option<String>)> =
            paths.iter().map(|path| (path.into(), None)).collect();
        if let Some(head) = &self.head {
            let mut listing = git.command(&["--literal-pathspecs", "ls-tree", "-r", "-z", head, "--"]);
            for (path, [mode, _, id]) in parse_listing(&output_of(listing.args(paths))?) {
                edits.push((path, Some(format!("{mode} {id}"))));
            }
        }
        git.update_index(edits.iter().map(|(path, item)| (path.as_path(), item.as_ref())))?;
        git.run(&["update-index", "--clear-resolve-undo"])?;
        std::fs::read(git.path("index")).cannot_on("read", git.path("index"))
    }
}
