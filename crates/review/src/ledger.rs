//! What a sandbox's changes are based on, where that is not the project at its latest start: for what it
//! changed in an earlier life or inherited from a snapshot, and for what has been applied since.
//!
//! The file has two lines of JSON. The second has the texts, and is read only for a merge.

use std::collections::{BTreeMap, HashSet};
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use gabion_base::{Context, Result};
use gabion_store::{Place, Record, Repository};
use serde::{Deserialize, Serialize};

use crate::Subject;
use crate::content::Stamp;

/// The largest file that is kept as the base of later merges.
pub(crate) const LARGEST_TEXT: u64 = 1 << 20;

/// How much text is kept for that at one time.
pub(crate) const MOST_TEXT: u64 = 32 << 20;

/// What the project had at a path.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Origin {
    Absent,
    File {
        /// The host's file, unless it is known to have changed.
        stamp: Option<Stamp>,
        /// Where git may have its content.
        commit: Option<String>,
        taken: Option<Taken>,
        /// Which of the texts is its content, and whether it was executable.
        text: Option<(String, bool)>,
    },
    Directory {
        mode: u32,
        /// The ledger has all that was in it.
        listed: bool,
    },
}

/// A version of the sandbox's that needs no applying any more.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Taken {
    pub digest: String,
    /// The host's file just afterwards.
    pub host: Option<Stamp>,
}

/// By digest.
pub(crate) type Texts = BTreeMap<String, String>;

#[derive(Default, Serialize, Deserialize)]
pub struct Ledger {
    #[serde(with = "pairs")]
    pub(crate) origins: BTreeMap<Place, Origin>,
    /// They replace the record's.
    pub(crate) repositories: Vec<Repository>,
}

/// JSON has no keys but strings, and a path need not be one.
mod pairs {
    use super::{BTreeMap, Deserialize, Origin, Place};

    pub fn serialize<S: serde::Serializer>(map: &BTreeMap<Place, Origin>, to: S) -> Result<S::Ok, S::Error> {
        to.collect_seq(map)
    }

    pub fn deserialize<'de, D: serde::Deserializer<'de>>(
        from: D,
    ) -> Result<BTreeMap<Place, Origin>, D::Error> {
        Vec::deserialize(from).map(BTreeMap::from_iter)
    }
}

fn read_line<T: Default + serde::de::DeserializeOwned>(subject: Subject<'_>, number: usize) -> Result<T> {
    let path = subject.sandbox.ledger_path(subject.record.epoch);
    let read = || -> io::Result<T> {
        let line = BufReader::new(std::fs::File::open(&path)?).split(b'\n').nth(number);
        Ok(serde_json::from_slice(&line.transpose()?.unwrap_or_default())?)
    };
    match read() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(T::default()),
        read => read.cannot_on("read", &path),
    }
}

impl Ledger {
    pub fn load(subject: Subject<'_>) -> Result<Self> {
        read_line(subject, 0)
    }

    pub(crate) fn texts(subject: Subject<'_>) -> Result<Texts> {
        read_line(subject, 1)
    }

    /// The file's content. Texts are left out unless it names them, or an undo would bring back what does.
    pub(crate) fn encode(&self, mut texts: Texts, replaced: &[&Origin]) -> Result<Vec<u8>> {
        let origins = self.origins.values().chain(replaced.iter().copied());
        let named: HashSet<&String> = origins.filter_map(|origin| Some(&origin.text()?.0)).collect();
        texts.retain(|digest, _| named.contains(digest));
        let lines = serde_json::to_vec(self).and_then(|first| Ok([first, serde_json::to_vec(&texts)?]));
        lines.map(|lines| lines.join(&b'\n')).cannot("write the ledger")
    }

    pub(crate) fn origin(&self, path: &Path) -> Option<&Origin> {
        self.origins.get(path)
    }

    /// Each repository as the sandbox and the host last agreed on it.
    pub fn repositories(&self, record: &Record) -> Vec<Repository> {
        let is_replaced =
            |known: &&Repository| self.repositories.iter().any(|newer| newer.common == known.common);
        record
            .repositories
            .iter()
            .filter(|known| !is_replaced(known))
            .chain(&self.repositories)
            .cloned()
            .collect()
    }

    pub(crate) fn set_repository(&mut self, repository: Repository) {
        self.repositories.retain(|known| known.common != repository.common);
        self.repositories.push(repository);
    }
}

impl Origin {
    /// Whether both stand for the same version, though a start may have renewed the details.
    pub(crate) fn is_like(&self, other: &Self) -> bool {
        std::mem::discriminant(self) == std::mem::discriminant(other)
            && self.taken().map(|taken| &taken.digest) == other.taken().map(|taken| &taken.digest)
    }

    pub(crate) fn text(&self) -> Option<&(String, bool)> {
        if let Self::File { text, .. } = self { text.as_ref() } else { None }
    }

    pub(crate) fn taken(&self) -> Option<&Taken> {
        if let Self::File { taken, .. } = self { taken.as_ref() } else { None }
    }
}
