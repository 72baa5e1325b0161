//! The scratch repository in which a sandbox's history is examined. It borrows the host's objects, and gets a checked
//! copy of the sandbox's.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek};
use std::ops::Deref;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use gabion_base::{Context, Result, blocks, tree};
use gabion_store::{Stack, Store};
use gabion_survey::git_refs;
use gabion_survey::git_scratch::{ScratchRepository, output_of, parse_listing};
use rustix::fs::FileType;

use super::sandbox_view::GitDirectory;
use crate::ReviewedSandbox;
use crate::ancestor::Ancestor;
use crate::content::object_id;

const MAX_OBJECT_SIZE: u64 = 2 << 30;
const MAX_LFS_FILE_SIZE: u64 = 64 << 30;
/// The mode of a submodule's commit in a tree.
pub(super) const GITLINK_MODE: u32 = 0o160_000;

/// A file's mode and object id in a tree or an index: `100644 ID`.
pub(super) type TreeItem = String;

pub(super) fn split_item(item: &str) -> (&str, &str) {
    item.split_once(' ').unwrap_or_default()
}

/// The checked files for a git directory: each one's path in there, and where it is now.
pub(crate) type ObjectFiles = Vec<(PathBuf, PathBuf)>;

/// A scratch repository, with the commands that review runs in it.
pub(crate) struct ScratchGit {
    repository: ScratchRepository,
    /// The host's repository is a partial clone, so it lacks some of the objects that its commits name.
    is_partial: bool,
}

impl From<ScratchRepository> for ScratchGit {
    fn from(repository: ScratchRepository) -> Self {
        Self { repository, is_partial: false }
    }
}

impl Deref for ScratchGit {
    type Target = ScratchRepository;

    fn deref(&self) -> &ScratchRepository {
        &self.repository
    }
}

impl ScratchGit {
    /// Makes a scratch repository that borrows the objects of the host's at `common`. If the host has none there,
    /// `sandbox_side` says what kind of repository it is.
    pub(super) fn open(
        store: &Store,
        project: &Path,
        common: &Path,
        sandbox_side: Option<&GitDirectory>,
    ) -> Result<Self> {
        let Some(host) = tree::open_absolute(common).ok().filter(|host| tree::stat(host, "HEAD").is_ok())
        else {
            let read = |name: &str| {
                sandbox_side.and_then(|sandbox_side| sandbox_side.read(name)).unwrap_or_default()
            };
            return ScratchRepository::new(store, project, &read("config"), &read("shallow")).map(Self::from);
        };
        let read = |name: &str| git_refs::read_list(&host, name);
        let repository = ScratchRepository::new(store, project, &read("config"), &read("shallow"))?;
        repository.borrow("host", &common.join("objects"))?;
        let packs = gabion_store::names_in(&common.join("objects/pack"));
        Ok(Self { repository, is_partial: packs.iter().any(|name| name.ends_with(".promisor")) })
    }

    /// Makes a scratch repository for a question about the host's own objects.
    pub fn open_host(store: &Store, project: &Path, common: &Path) -> Result<Self> {
        Self::open(store, project, common, None)
    }

    pub fn is_commit(&self, id: &str) -> Result<bool> {
        Ok(self.types([id].into_iter())?.into_values().all(|kind| kind == "commit"))
    }

    pub fn is_ancestor(&self, older: &str, newer: &str) -> bool {
        self.run(&["merge-base", "--is-ancestor", older, newer]).is_ok()
    }

    /// Lets git read the objects that the sandbox started with, of which the host's `gc` may have dropped some since.
    pub fn borrow_baseline(&self, reviewed: ReviewedSandbox<'_>, common: &Path) -> Result<()> {
        let Some(baseline) = &reviewed.record.baseline else { return Ok(()) };
        for root in &baseline.roots {
            let Some(inner) = gabion_policy::paths::below(common, &root.0) else { continue };
            for (number, layer) in reviewed.store.baseline_directories(baseline, &root.0).iter().enumerate() {
                let objects = layer.join(inner).join("objects");
                if tree::open_absolute(&objects).is_ok() {
                    self.borrow(&format!("baseline-{number}"), &objects)?;
                }
            }
        }
        Ok(())
    }

    /// Copies the sandbox's objects in. Each is known by the hash of its content, whatever its file is called.
    pub fn take_objects(&self, sandbox_side: &Stack) -> Result<()> {
        let unreadable = "read the sandbox's git objects";
        let objects = sandbox_side.child(OsStr::new("objects")).cannot(unreadable)?;
        for group in
            objects.entries().cannot(unreadable)?.into_keys().filter_map(|name| name.into_string().ok())
        {
            let directory = objects.child(OsStr::new(&group)).cannot(unreadable)?;
            for (name, (file_type, level)) in directory.entries().cannot(unreadable)? {
                let path = Path::new(&group).join(&name);
                let id = format!("{group}{}", name.to_string_lossy());
                let is_pack = group == "pack" && id.ends_with(".pack");
                let is_loose = group.len() == 2 && git_refs::is_object_id(&id);
                // An overlay copies a file of the host's up when git only renews its time.
                if file_type != FileType::RegularFile
                    || !(is_pack || is_loose)
                    || self.path("host").join(&path).exists()
                {
                    continue;
                }
                let Ok(file) = directory.at(level).and_then(|layer| tree::open_file(layer, &name)) else {
                    continue;
                };
                if is_pack {
                    // A damaged pack matters only if a ref needs it, and then that fails.
                    let _ = output_of(self.command(&["index-pack", "--stdin"]).stdin(file));
                } else {
                    self.take_loose(&file, &self.path("objects").join(path), &id)
                        .cannot("copy a git object")?;
                }
            }
        }
        Ok(())
    }

    /// Copies a loose object to `target`, and removes the copy again unless its content has the hash `id`.
    fn take_loose(&self, file: &File, target: &Path, id: &str) -> io::Result<()> {
        if let Some(parent) = target.parent() {
            std::fs::create_dir_all(parent)?;
        }
        let mut copy = File::options().read(true).write(true).create_new(true).open(target)?;
        blocks::copy(file, &copy)?;
        copy.rewind()?;
        let stored = flate2::bufread::ZlibDecoder::new(BufReader::new(copy)).take(MAX_OBJECT_SIZE);
        if object_id(stored, self.sha256).is_ok_and(|found| found == id) {
            Ok(())
        } else {
            std::fs::remove_file(target)
        }
    }

    /// Packs what `tips` need beyond `known`, and has git check every object and link. Returns the pack's files.
    pub fn checked_pack(&self, tips: &[&str], known: &[String]) -> Result<ObjectFiles> {
        let revisions = self.input(self.revisions(tips, known).as_bytes())?;
        let draft = File::create(self.path("new.pack")).cannot("write a pack")?;
        let mut packing = vec!["pack-objects", "--revs", "--stdout", "--quiet", "--delta-base-offset"];
        let mut checks = "--strict";
        // In a partial clone a link may lead to an object that only the remote has, so the packing checks the links.
        if self.is_partial {
            packing = [&["-c", "remote.origin.promisor=true"], &packing[..], &["--missing=allow-promisor"]]
                .concat();
            checks = "--fsck-objects";
        }
        output_of(self.command(&packing).stdin(revisions).stdout(draft))?;
        let mut header = [0; 12];
        File::open(self.path("new.pack"))
            .and_then(|mut pack| pack.read_exact(&mut header))
            .cannot("read a pack")?;
        // The last four bytes of a pack's header are its number of objects; see gitformat-pack(5).
        if header[8..] == [0; 4] {
            return Ok(Vec::new());
        }
        let name = self.run(&["index-pack", checks, "new.pack"])?;
        let name = String::from_utf8_lossy(&name);
        let place = |ending: &str| {
            (format!("objects/pack/pack-{}.{ending}", name.trim()).into(), self.path(format!("new.{ending}")))
        };
        // Git finds a pack by its index, so that comes last.
        Ok(["pack", "idx"].map(place).into())
    }

    /// Copies in the sandbox's files of Git LFS that have the content that their names say.
    pub fn take_large_files(&self, sandbox_side: &Stack, common: &Path) -> Result<ObjectFiles> {
        let mut found = Vec::new();
        let mut waiting = vec![PathBuf::from("lfs/objects")];
        while let Some(path) = waiting.pop() {
            let directory = sandbox_side.descend(&path).cannot_on("read the sandbox's", &path)?;
            for (name, (file_type, level)) in directory.entries().cannot_on("read the sandbox's", &path)? {
                let id = name.to_string_lossy();
                let path = path.join(&name);
                if file_type == FileType::Directory && id.len() == 2 && path.iter().count() <= 4 {
                    waiting.push(path);
                } else if file_type == FileType::RegularFile
                    && git_refs::is_object_id(&id)
                    && !common.join(&path).exists()
                {
                    let target = self.path(format!("lfs-{id}"));
                    let copy = || -> io::Result<String> {
                        blocks::copy(
                            &tree::open_file(directory.at(level)?, &name)?,
                            &File::create(&target)?,
                        )?;
                        object_id(File::open(&target)?.take(MAX_LFS_FILE_SIZE), true)
                    };
                    let hash = copy().cannot_on("copy", &path)?;
                    if hash == id {
                        found.push((path, target));
                    }
                }
            }
        }
        Ok(found)
    }

    /// Returns the input with which `--stdin` and `--revs` select what `tips` have beyond `known`.
    pub fn revisions(&self, tips: &[&str], known: &[String]) -> String {
        let excluded = known.iter().map(|id| format!("^{id}\n"));
        tips.iter().map(|id| format!("{id}\n")).chain(excluded).collect()
    }

    /// Returns the type of each object, or `missing`.
    pub fn types<'i>(&self, ids: impl Iterator<Item = &'i str> + Clone) -> Result<BTreeMap<&'i str, String>> {
        let asked: String = ids.clone().map(|id| format!("{id}\n")).collect();
        let answer = self.run_with_input(&["cat-file", "--batch-check"], asked.as_bytes())?;
        let answer = String::from_utf8_lossy(&answer);
        Ok(ids
            .zip(answer.lines().map(|line| line.split(' ').nth(1).unwrap_or_default().to_owned()))
            .collect())
    }

    /// Returns the files that differ between two commits, with each side's item. `None` stands for the empty tree.
    pub fn differences(
        &self,
        from: Option<&str>,
        to: Option<&str>,
    ) -> Result<Vec<(PathBuf, [Option<TreeItem>; 2])>> {
        let empty_tree = object_id(&b"tree 0\0"[..], self.sha256).unwrap_or_default();
        let raw = self.run(&[
            "diff-tree",
            "-r",
            "-z",
            "--no-renames",
            from.unwrap_or(&empty_tree),
            to.unwrap_or(&empty_tree),
        ])?;
        let fields: Vec<&[u8]> = raw.split(|byte| *byte == 0).collect();
        let parse = |[modes_and_ids, path]: &[&[u8]; 2]| {
            let modes_and_ids: Vec<&str> =
                std::str::from_utf8(modes_and_ids.get(1..)?).ok()?.split(' ').collect();
            let item = |side: usize| {
                Some(format!(
                    "{} {}",
                    modes_and_ids.get(side).filter(|mode| **mode != "000000")?,
                    modes_and_ids.get(side + 2)?
                ))
            };
            Some((PathBuf::from(OsStr::from_bytes(path)), [item(0), item(1)]))
        };
        Ok(fields.as_chunks().0.iter().filter_map(parse).collect())
    }

    /// Returns the new path of each file that git takes to be renamed between two commits. The map is empty if git
    /// cannot tell, as when a blobless clone lacks the contents.
    pub fn renames(&self, from: &str, to: &str) -> BTreeMap<PathBuf, PathBuf> {
        self.renames_by(&["diff-tree", "-r", from, to])
    }

    /// Returns the same as [`Self::renames`], between a commit and the scratch index.
    pub fn staged_renames(&self, commit: &str) -> BTreeMap<PathBuf, PathBuf> {
        self.renames_by(&["diff-index", "--cached", commit])
    }

    fn renames_by(&self, command: &[&str]) -> BTreeMap<PathBuf, PathBuf> {
        let options = ["-z", "--find-renames", "--diff-filter=R", "--name-status"];
        let listed = self.run(&[&command[..1], &options, &command[1..]].concat()).unwrap_or_default();
        let fields: Vec<PathBuf> =
            listed.split(|byte| *byte == 0).map(|field| OsStr::from_bytes(field).into()).collect();
        fields.as_chunks().0.iter().cloned().map(|[_, old, new]| (old, new)).collect()
    }

    /// Makes a copy of a working tree's index the one that git uses here, and returns what is staged in it.
    pub fn borrow_index(&self, directory: &Path) -> Result<BTreeMap<PathBuf, TreeItem>> {
        self.copy_index_of(directory)?;
        self.staged()
    }
}

/// Reads the files at `paths` from one of the host's commits.
pub(crate) fn committed_files(
    reviewed: ReviewedSandbox<'_>,
    common: &Path,
    commit: &str,
    paths: &[PathBuf],
) -> Result<Vec<(PathBuf, Ancestor)>> {
    let git = ScratchGit::open(reviewed.store, &reviewed.record.workspace, common, None)?;
    let wanted: std::collections::HashSet<&PathBuf> = paths.iter().collect();
    let tree = git.run(&["ls-tree", "-r", "-z", commit])?;
    let mut objects = git.objects()?;
    let mut found = Vec::new();
    for (path, [mode, _, id]) in parse_listing(&tree).filter(|(path, _)| wanted.contains(path)) {
        if let Some(bytes) = objects.read(id)? {
            found.push((path, Ancestor { bytes, executable: mode == "100755", is_link: mode == "120000" }));
        }
    }
    Ok(found)
}
