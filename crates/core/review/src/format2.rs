//! Finds the bases of merges for a sandbox of state format 2, which had no baseline. Such a sandbox kept copies of some
//! files as it found them, and relied on the commit that was checked out for the others.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use gabion_policy::paths::below;
use gabion_store::StoredPath;
use serde::Deserialize;

use crate::merge::Ancestor;
use crate::merge_base::MergeBase;
use crate::{ReviewedSandbox, git};

#[derive(Deserialize)]
struct KeptCopy {
    content: String,
    executable: bool,
}

/// The kept copies. `None` stands for a file that differed from the commit, and that could not be kept.
pub(crate) struct KeptCopies(BTreeMap<StoredPath, Option<KeptCopy>>);

impl KeptCopies {
    pub fn load(reviewed: ReviewedSandbox<'_>) -> Self {
        let bytes = std::fs::read(reviewed.sandbox.bases_path(reviewed.record)).unwrap_or_default();
        Self(serde_json::from_slice::<Vec<_>>(&bytes).map(BTreeMap::from_iter).unwrap_or_default())
    }

    /// Whether the commit is known to be the wrong base for the file.
    pub fn has(&self, path: &Path) -> bool {
        self.0.contains_key(path)
    }

    pub fn ancestor(&self, path: &Path) -> Option<Ancestor> {
        let KeptCopy { content, executable } = self.0.get(path)?.as_ref()?;
        Some(Ancestor { bytes: content.clone().into(), executable: *executable, is_link: false })
    }
}

/// Reads each path of the project from the commit that goes with it. Without git or that commit, a path has no base.
pub(crate) fn committed(base: &MergeBase<'_>, wanted: &[(&Path, &str)]) -> Vec<(PathBuf, Ancestor)> {
    let workspace = &base.reviewed.record.workspace;
    let mut by_commit: BTreeMap<(&Path, &Path, &str), Vec<PathBuf>> = BTreeMap::new();
    for (path, commit) in wanted {
        if let Some((repository, worktree)) = base.worktree_of(path) {
            let tracked = below(&workspace.join(path), &worktree.root).map(Path::to_owned);
            by_commit.entry((&repository.common, &worktree.root, commit)).or_default().extend(tracked);
        }
    }
    let mut found = Vec::new();
    for ((common, root, commit), paths) in by_commit {
        for (path, ancestor) in
            git::committed_files(base.reviewed, common, commit, &paths).unwrap_or_default()
        {
            if let Some(path) = below(&root.join(path), workspace) {
                found.push((path.to_owned(), ancestor));
            }
        }
    }
    found
}
