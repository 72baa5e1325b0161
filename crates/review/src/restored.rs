//! Files that an undo put back as they were. Their change times moved, and without this note every other
//! sandbox of the project would take them for edited. Losing the note costs only false conflicts.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use gabion_base::Time;
use gabion_store::Store;

use crate::content::Stamp;

const MOST_NOTES: usize = 200_000;

/// The file now, the file before, and when it was taken away.
pub(crate) type Note = (Stamp, Stamp, Time);

pub(crate) struct Restored(HashMap<Stamp, (Stamp, Time)>);

fn file(store: &Store, project: &Path) -> PathBuf {
    store.cache_file("restored", project.as_os_str().as_encoded_bytes())
}

fn read(store: &Store, project: &Path) -> Vec<Note> {
    let bytes = std::fs::read(file(store, project)).ok();
    bytes.and_then(|bytes| serde_json::from_slice(&bytes).ok()).unwrap_or_default()
}

impl Restored {
    pub fn load(store: &Store, project: &Path) -> Self {
        let notes = read(store, project).into_iter().filter(|(now, before, _)| before.1 < now.1);
        Self(notes.map(|(now, before, away)| (now, (before, away))).collect())
    }

    pub fn add(store: &Store, project: &Path, notes: Vec<Note>) {
        if !notes.is_empty() {
            let all = [read(store, project), notes].concat();
            let latest = serde_json::to_vec(&all[all.len().saturating_sub(MOST_NOTES)..]);
            let _ = latest.map(|bytes| gabion_store::write_atomically(&file(store, project), &bytes));
        }
    }

    /// What the same file was before each time that it was put back, latest first.
    pub fn earlier(&self, stamp: Stamp) -> impl Iterator<Item = (Stamp, Time)> {
        std::iter::successors(self.0.get(&stamp).copied(), |(before, _)| self.0.get(before).copied())
    }
}
