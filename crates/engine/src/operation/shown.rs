//! Remembers which versions of a sandbox's changes `diff` has shown on a terminal, so that `apply` can ask before it takes
//! others. The console has one digest for all of a [`super::Review`], but here each file and ref needs its own, since
//! `diff` and `apply` may each be about only some of them.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::path::PathBuf;
use std::time::Duration;

use gabion_base::{Context, Result, Time};
use gabion_review::{Action, Change, Changes, HistoryPlan, Kind, RefChange};
use gabion_store::StoredPath;
use serde::{Deserialize, Serialize};

use crate::sandboxes::StoredSandbox;

/// The times of files lag behind the clock by up to a tick.
const FILE_CLOCK_LAG: Duration = Duration::from_millis(20);

/// Which change at a path is meant.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
enum Item {
    Deletion,
    Content,
    Ref,
    /// All stashes have the same path.
    Stash(Option<String>),
}

type Key = (StoredPath, Item);

/// The version of each of some changes. It depends on the sandbox's side alone, unless a file is merged.
#[derive(Default)]
pub(super) struct Versions(BTreeMap<Key, String>);

impl Versions {
    pub fn of_files(stored: &StoredSandbox, changes: &Changes, files: &[&Change]) -> Self {
        let mut digests = HashMap::new();
        for (change, patch) in changes.patches(&stored.record, files) {
            if change.kind != Kind::Deleted {
                digests.insert(&change.path, patch.new_digest());
            }
        }
        let mut versions = Self::default();
        for change in files {
            versions.add_file(change, digests.get(&change.path).cloned().flatten());
        }
        versions
    }

    /// `digest` is that of the new content. A file that is too large for one is known by its status.
    pub fn add_file(&mut self, change: &Change, digest: Option<String>) {
        let version = match (change.own, digest) {
            (None, _) => String::new(),
            (Some(own), _) if change.is_directory => format!("directory {:o}", own.permissions()),
            (Some(own), Some(digest)) => format!("{} {:o} {digest}", own.type_name(), own.permissions()),
            (Some(own), None) => format!("{:?}", (own, change.written)),
        };
        self.0.insert(key_of_file(change), version);
    }

    pub fn add_ref(&mut self, change: &RefChange) {
        let item = if change.action == Action::Stashed { Item::Stash(change.to.clone()) } else { Item::Ref };
        self.0.insert((StoredPath(change.path()), item), change.in_sandbox.clone().unwrap_or_default());
    }

    /// Returns the versions of all that the sandbox has, apart from the ignored files that it has written.
    fn of_sandbox(stored: &StoredSandbox) -> Result<Self> {
        let mut changes = stored.changes()?;
        let history = HistoryPlan::new(stored.subject(), &mut changes, &[], |_, is_ignored| !is_ignored);
        let mut files = changes.listed();
        files.retain(|change| !is_known_by_time(change));
        let mut versions = Self::of_files(stored, &changes, &files);
        for change in history.refs() {
            versions.add_ref(change);
        }
        Ok(versions)
    }
}

fn key_of_file(change: &Change) -> Key {
    let item = if change.kind == Kind::Deleted { Item::Deletion } else { Item::Content };
    (StoredPath(change.path.clone()), item)
}

/// Whether a change needs no version unless it is shown. A build may write any number of ignored files.
pub(super) fn is_known_by_time(change: &Change) -> bool {
    change.ignored.is_some() && change.kind != Kind::Deleted
}

/// What the user has been shown of a sandbox's changes.
pub(super) struct ShownChanges {
    /// An ignored file that has no version counts as seen if it was written before this time.
    time: Time,
    versions: Versions,
}

impl ShownChanges {
    /// Returns `None` if no diff is remembered.
    pub fn load(stored: &StoredSandbox) -> Option<Self> {
        let bytes = std::fs::read(stored.sandbox.shown_path()).ok()?;
        // Nothing counts as seen if the file is damaged.
        let (time, versions): (Time, Vec<(Key, String)>) = serde_json::from_slice(&bytes).unwrap_or_default();
        Some(Self { time, versions: Versions(versions.into_iter().collect()) })
    }

    /// Returns what a diff adds to. If the first diff is of only a part, the rest counts from that moment too.
    pub fn load_or_begin(stored: &StoredSandbox, is_whole: bool) -> Result<Self> {
        let time = Time::now();
        if let Some(earlier) = Self::load(stored) {
            return Ok(if is_whole { Self { time, ..earlier } } else { earlier });
        }
        let versions = if is_whole { Versions::default() } else { Versions::of_sandbox(stored)? };
        Ok(Self { time, versions })
    }

    pub fn save(&self, stored: &StoredSandbox) -> Result<()> {
        let path = stored.sandbox.shown_path();
        let versions: Vec<_> = self.versions.0.iter().collect();
        let bytes = serde_json::to_vec(&(self.time, versions)).cannot_on("write", &path)?;
        gabion_store::write_atomically(&path, &bytes).cannot_on("write", &path)?;
        Ok(())
    }

    /// Notes that the content of these versions has been shown. Returns whether that is news.
    pub fn add_contents(&mut self, shown: Versions) -> bool {
        let is_news = shown.0.iter().any(|(key, version)| self.versions.0.get(key) != Some(version));
        self.versions.0.extend(shown.0);
        is_news
    }

    /// Notes that only the names of these versions have been shown, which does not vouch for a new content.
    pub fn add_names(&mut self, shown: Versions) {
        for (key, version) in shown.0 {
            self.versions.0.entry(key).or_insert(version);
        }
    }

    /// Returns the paths of those `files` and refs that have changed or appeared since they were shown.
    pub fn find_unseen(
        &self,
        stored: &StoredSandbox,
        changes: &Changes,
        mut files: Vec<&Change>,
        history: &HistoryPlan,
    ) -> BTreeSet<PathBuf> {
        files.retain(|change| {
            let is_old = change.written.is_none_or(|written| written < self.time.minus(FILE_CLOCK_LAG));
            !(is_known_by_time(change) && is_old) || self.versions.0.contains_key(&key_of_file(change))
        });
        let mut now = Versions::of_files(stored, changes, &files);
        for change in history.refs() {
            if change.hold.is_none() && !matches!(change.action, Action::Kept(_)) {
                now.add_ref(change);
            }
        }
        let unseen = now.0.into_iter().filter(|(key, version)| self.versions.0.get(key) != Some(version));
        unseen.map(|((path, _), _)| path.0).collect()
    }

    /// Forgets what an apply has dealt with. Once that is all that was shown, a later apply has no diff to go by.
    pub fn forget_applied(stored: &StoredSandbox, remaining: &Changes) -> Result<()> {
        let Some(mut shown) = Self::load(stored) else { return Ok(()) };
        let files: HashSet<Key> = remaining.listed().into_iter().map(key_of_file).collect();
        let has_history = remaining.count_changes().history.changed;
        shown.versions.0.retain(|key, _| match key.1 {
            Item::Deletion | Item::Content => files.contains(key),
            Item::Ref | Item::Stash(_) => has_history,
        });
        if !shown.versions.0.is_empty() {
            return shown.save(stored);
        }
        let path = stored.sandbox.shown_path();
        std::fs::remove_file(&path).cannot_on("remove", &path)
    }
}
