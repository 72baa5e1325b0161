//! The ledger corrects a sandbox's base where that is not what the sandbox last started with: for what it changed
//! before that start or inherited from a snapshot, and for what has been applied or synced since.
//!
//! The file has two lines of JSON. The second has the texts of bases, and is read only for a merge. An apply adds one
//! more line for each path that it has settled, and the next rewrite takes those into the first.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use gabion_base::{Context, Result, raw};
use gabion_store::{Record, Repository, StoredPath};
use gabion_survey::EntryKind as FileKind;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::ReviewedSandbox;
use crate::content::{self, Stamp};
use crate::sandbox_view::{SandboxEntry, SandboxView};
use crate::text_merge::MAX_MERGED_SIZE;

/// How much text a ledger keeps in all. Past that, a file that both sides change is a conflict.
const MAX_TEXTS_SIZE: usize = 64 << 20;

/// What the merge base has at a path.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum BaseEntry {
    Absent,
    /// A regular file or a symbolic link.
    File(Box<BaseFile>),
    Directory {
        mode: u32,
        /// The ledger has an entry for everything that was in the directory.
        listed: bool,
    },
}

/// What is known of a file of the merge base. Any of it may be missing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct BaseFile {
    /// The host's file, while that is known to be this version.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stamp: Option<Stamp>,
    /// The topmost layer of the baseline that has this version.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub layer: Option<String>,
    /// The file's [`content::digest`], for when that baseline is gone.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub digest: Option<String>,
    /// The key of the file's content in [`Texts`], and whether the file was executable.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub text: Option<(String, bool)>,
    /// Set once this version has been applied or synced.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub taken: Option<SharedVersion>,
    /// In a sandbox of state format 2, the commit that may have the file's content.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub commit: Option<String>,
}

/// A version of a file that the sandbox's own layers have, and that needs no applying because it was applied or synced.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct SharedVersion {
    pub digest: String,
    /// The host's file just after the apply or the sync.
    pub host: Option<Stamp>,
    /// The version came from the host, so it was never the sandbox's work.
    #[serde(default)]
    pub is_synced: bool,
}

#[derive(Serialize, Deserialize)]
struct Text(#[serde(with = "raw")] OsString);

/// The contents of bases that no baseline has, by their digests.
#[derive(Default)]
pub(crate) struct Texts {
    by_digest: BTreeMap<String, Text>,
    size: usize,
}

impl Texts {
    pub fn get(&self, digest: &str) -> Option<&[u8]> {
        self.by_digest.get(digest).map(|text| text.0.as_bytes())
    }

    /// Whether a file of this size is worth reading for [`Self::keep`].
    pub fn has_room_for(&self, size: u64) -> bool {
        size <= MAX_MERGED_SIZE as u64 && self.size + size as usize <= MAX_TEXTS_SIZE
    }

    /// Stores `content`, and returns the value for [`BaseFile::text`]. Returns `None` for content that is binary or too
    /// large.
    pub fn keep(&mut self, content: Vec<u8>, permissions: u32) -> Option<(String, bool)> {
        if content::is_binary(&content) || !self.has_room_for(content.len() as u64) {
            return None;
        }
        let digest = gabion_base::digest(&content);
        self.size += content.len();
        self.by_digest.insert(digest.clone(), Text(OsString::from_vec(content)));
        Some((digest, permissions & 0o100 != 0))
    }
}

/// The corrections to a sandbox's merge base. The fields' names are part of the file's format.
#[derive(Default, Serialize, Deserialize)]
pub struct Ledger {
    /// The base of each path for which that is not what the sandbox started with.
    #[serde(with = "pairs")]
    pub(crate) origins: BTreeMap<StoredPath, BaseEntry>,
    /// The repositories as both sides last agreed on them. They replace the record's.
    pub(crate) repositories: Vec<Repository>,
    /// What a sync is about to bring in. Each entry counts once the sandbox really has that version.
    #[serde(default, with = "pairs")]
    pub(crate) incoming: BTreeMap<StoredPath, BaseEntry>,
    /// The secrets that a sync has found on the host, beyond the record's.
    #[serde(default, with = "raw::list")]
    pub(crate) withheld: Vec<PathBuf>,
    /// For each git directory, the digest of the entries of an index that holds nothing new.
    #[serde(default)]
    pub(crate) indexes: Vec<(StoredPath, String)>,
    /// The file has lines after the second, each with a [`LedgerEdit`].
    #[serde(default)]
    pub(crate) is_amended: bool,
}

/// Stores a map as a list of pairs, because JSON has no keys but strings, and a path need not be valid text.
mod pairs {
    use std::collections::BTreeMap;

    use gabion_store::StoredPath;
    use serde::Deserialize;

    use crate::ledger::BaseEntry;

    pub fn serialize<S: serde::Serializer>(
        map: &BTreeMap<StoredPath, BaseEntry>,
        to: S,
    ) -> Result<S::Ok, S::Error> {
        to.collect_seq(map)
    }

    pub fn deserialize<'de, D: serde::Deserializer<'de>>(
        from: D,
    ) -> Result<BTreeMap<StoredPath, BaseEntry>, D::Error> {
        Vec::deserialize(from).map(BTreeMap::from_iter)
    }
}

/// A path with its base before an apply, and after it.
pub(crate) type LedgerEdit = (StoredPath, BaseEntry, BaseEntry);

/// Gives `read` the ledger's file. A sandbox that has none has an empty ledger.
fn read_ledger_file<T: Default>(
    reviewed: ReviewedSandbox<'_>,
    read: impl FnOnce(&mut BufReader<File>) -> io::Result<T>,
) -> Result<T> {
    let path = reviewed.sandbox.ledger_path(reviewed.record.epoch);
    match File::open(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(T::default()),
        opened => opened.and_then(|file| read(&mut BufReader::new(file))).cannot_on("read", &path),
    }
}

fn read_line<T: DeserializeOwned>(file: &mut impl BufRead) -> io::Result<T> {
    let mut line = Vec::new();
    file.read_until(b'\n', &mut line)?;
    Ok(serde_json::from_slice(&line)?)
}

/// Reads the rest of `file`, which has one [`LedgerEdit`] on each line.
pub(crate) fn read_edits(file: impl BufRead) -> impl Iterator<Item = io::Result<LedgerEdit>> {
    file.split(b'\n').map(|line| Ok(serde_json::from_slice(&line?)?))
}

impl Ledger {
    /// Reads the sandbox's ledger, with an apply's edits and with what an unfinished sync has already put in place.
    pub fn load(reviewed: ReviewedSandbox<'_>) -> Result<Self> {
        let mut ledger = read_ledger_file(reviewed, |file| {
            let mut ledger: Self = read_line(file)?;
            if ledger.is_amended {
                ledger.is_amended = false;
                file.skip_until(b'\n')?;
                for line in read_edits(file) {
                    let (path, _, after) = line?;
                    ledger.origins.insert(path, after);
                }
            }
            Ok(ledger)
        })?;
        if !ledger.incoming.is_empty() {
            let arrived = arrived(reviewed, std::mem::take(&mut ledger.incoming))?;
            ledger.origins.extend(arrived);
        }
        Ok(ledger)
    }

    pub(crate) fn texts(reviewed: ReviewedSandbox<'_>) -> Result<Texts> {
        let by_digest: BTreeMap<String, Text> = read_ledger_file(reviewed, |file| {
            file.skip_until(b'\n')?;
            read_line(file)
        })?;
        Ok(Texts { size: by_digest.values().map(|text| text.0.len()).sum(), by_digest })
    }

    /// Returns the content of the ledger's file, with those of the `texts` that the ledger names.
    pub(crate) fn encode(&self, texts: &Texts) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.write(&mut bytes, texts, &HashSet::new()).cannot("write the ledger")?;
        Ok(bytes)
    }

    /// Writes the first two lines. Texts are left out unless the first names them, or `also_named` has them.
    pub(crate) fn write(
        &self,
        out: &mut impl Write,
        texts: &Texts,
        also_named: &HashSet<String>,
    ) -> io::Result<()> {
        let named: HashSet<&String> =
            self.origins.values().chain(self.incoming.values()).filter_map(BaseEntry::text).collect();
        let is_needed = |digest: &String| named.contains(digest) || also_named.contains(digest);
        let texts: BTreeMap<_, _> = texts.by_digest.iter().filter(|(digest, _)| is_needed(digest)).collect();
        serde_json::to_writer(&mut *out, self)?;
        out.write_all(b"\n")?;
        serde_json::to_writer(&mut *out, &texts)?;
        out.write_all(b"\n")
    }

    pub(crate) fn base_entry(&self, path: &Path) -> Option<&BaseEntry> {
        self.origins.get(path)
    }

    /// Whether what the sandbox started with says nothing of the entries below `path`.
    pub(crate) fn hides_start_below(&self, path: &Path) -> bool {
        self.base_entry(path)
            .is_some_and(|base_entry| !matches!(base_entry, BaseEntry::Directory { listed: false, .. }))
    }

    /// Returns each repository as the sandbox and the host last agreed on it.
    pub fn repositories(&self, record: &Record) -> Vec<Repository> {
        let is_replaced =
            |recorded: &&Repository| self.repositories.iter().any(|newer| newer.common == recorded.common);
        record
            .repositories
            .iter()
            .filter(|recorded| !is_replaced(recorded))
            .chain(&self.repositories)
            .cloned()
            .collect()
    }

    pub(crate) fn set_repository(&mut self, repository: Repository) {
        self.repositories.retain(|recorded| recorded.common != repository.common);
        self.repositories.push(repository);
    }

    pub(crate) fn set_index(&mut self, directory: &Path, digest: String) {
        self.indexes.retain(|(recorded, _)| recorded.0 != directory);
        self.indexes.push((StoredPath(directory.to_owned()), digest));
    }
}

impl BaseEntry {
    /// Whether both stand for the same version, though a start may have renewed the details.
    pub(crate) fn is_like(&self, other: &Self) -> bool {
        self.kind() == other.kind()
            && self.shared_version().map(|taken| &taken.digest)
                == other.shared_version().map(|taken| &taken.digest)
    }

    pub(crate) fn kind(&self) -> Option<FileKind> {
        match self {
            Self::Absent => None,
            Self::File(_) => Some(FileKind::File),
            Self::Directory { .. } => Some(FileKind::Directory),
        }
    }

    pub(crate) fn file(&self) -> Option<&BaseFile> {
        if let Self::File(file) = self { Some(file) } else { None }
    }

    /// Returns the key of the file's content in [`Texts`].
    pub(crate) fn text(&self) -> Option<&String> {
        Some(&self.file()?.text.as_ref()?.0)
    }

    pub(crate) fn shared_version(&self) -> Option<&SharedVersion> {
        self.file()?.taken.as_ref()
    }

    /// The [`content::digest`] of the file, if it is known.
    pub(crate) fn digest(&self) -> Option<&String> {
        self.shared_version().map(|taken| &taken.digest).or(self.file()?.digest.as_ref())
    }
}

/// Returns those of the `incoming` versions that a sync, which was cut short or is still at work, has put in place.
fn arrived(
    reviewed: ReviewedSandbox<'_>,
    incoming: BTreeMap<StoredPath, BaseEntry>,
) -> Result<Vec<(StoredPath, BaseEntry)>> {
    let Some(baseline) = &reviewed.record.baseline else { return Ok(Vec::new()) };
    let manifest = gabion_baseline::Manifest::load(reviewed.store, &baseline.layers)?;
    let mut view = SandboxView::new(reviewed, &reviewed.record.workspace, manifest.workspace())?;
    let mut arrived = Vec::new();
    for (path, base_entry) in incoming {
        let has_arrived = match (&base_entry, view.look_up(&path.0)) {
            (BaseEntry::Absent, SandboxEntry::Absent | SandboxEntry::NoParent) => true,
            (BaseEntry::Directory { mode, .. }, SandboxEntry::Directory(inside_mode)) => {
                inside_mode == Some(*mode)
            }
            (BaseEntry::File(_), SandboxEntry::Written(layer, _)) => {
                content::digest((layer, path.0.file_name().unwrap_or_default())).ok().as_ref()
                    == base_entry.digest()
            }
            _ => false,
        };
        if has_arrived {
            arrived.push((path, base_entry));
        }
    }
    Ok(arrived)
}
