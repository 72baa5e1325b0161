//! Makes the patches that show what applying changes would do to the project as it is now.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use gabion_base::tree;
use gabion_policy::paths::below;
use gabion_store::Record;
use gabion_survey::git_refs;

use crate::change::{Change, Hold};
use crate::change_list::Changes;
use crate::content::{Fingerprint, MAX_READ_SIZE};
use crate::patch::{Blob, FilePatch};

impl Changes {
    /// Returns the patch of each of the `chosen` changes, made when it is asked for. A rename's patch comes with its
    /// new name.
    pub fn patches<'a>(
        &'a self,
        record: &Record,
        chosen: &'a [&'a Change],
    ) -> impl Iterator<Item = (&'a Change, FilePatch)> + use<'a> {
        let mut renamed: HashMap<&PathBuf, &Change> = HashMap::new();
        if chosen.iter().any(|change| change.counterpart.is_some()) {
            renamed.extend(
                self.all.iter().filter(|change| change.is_renamed_away()).map(|old| (&old.path, old)),
            );
        }
        // `git apply` takes paths from the top of the repository, wherever it is run.
        let outermost = record.repositories.iter().find_map(|repository| {
            let prefix =
                repository.worktrees.iter().find_map(|worktree| below(&record.workspace, &worktree.root))?;
            let config =
                tree::open_absolute(&repository.common).map(|common| git_refs::read_list(common, "config"));
            Some((prefix.to_owned(), git_refs::uses_sha256(&config.unwrap_or_default())))
        });
        let (prefix, sha256) = outermost.unwrap_or_default();
        chosen.iter().filter(|change| !change.is_directory && !change.is_renamed_away()).map(move |change| {
            let before = change.counterpart.as_ref().and_then(|old| renamed.get(old)).unwrap_or(change);
            (*change, self.patch_of(change, before, &prefix, sha256))
        })
    }

    /// `before` is the deletion half if `change` is a rename, and otherwise `change` itself. `prefix` is the project's
    /// path in its repository.
    fn patch_of(&self, change: &Change, before: &Change, prefix: &Path, sha256: bool) -> FilePatch {
        // The host's secret stays out of the report.
        if let (Some(texts), Some(host), Some((_, mode))) = (&change.redacted, change.host, &change.merged) {
            let blob = |mode, text: &Vec<u8>| {
                Some(Blob::new(prefix.join(&change.path), host, mode, Some(text.clone())))
            };
            return FilePatch::between(blob(host.permissions(), &texts[0]), blob(*mode, &texts[1]), sha256);
        }
        let is_shown = |host: &Fingerprint| {
            !matches!(change.hold, Some(Hold::Always(_))) && ["file", "symlink"].contains(&host.type_name())
        };
        let old = before.host.filter(is_shown).map(|host| {
            let bytes = self.trees.read_host_file(before, MAX_READ_SIZE).ok();
            Blob::new(prefix.join(&before.path), host, host.permissions(), bytes)
        });
        let new = change.own.map(|own| match &change.merged {
            Some((bytes, mode)) => Blob::new(prefix.join(&change.path), own, *mode, Some(bytes.clone())),
            None => {
                let bytes = self.trees.read_sandbox_file(change, MAX_READ_SIZE).ok();
                Blob::new(prefix.join(&change.path), own, own.permissions(), bytes)
            }
        });
        FilePatch::between(old, new, sha256)
    }
}
