//! Notices a secret that the host has gained since the sandbox last looked, so that no change replaces it.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use gabion_baseline::Storage;
use gabion_policy::secrets::{self, Secrecy};

use crate::ancestor_finder::AncestorFinder;
use crate::ledger::BaseEntry;
use crate::merge_base::MergeBase;

/// Whether the host's file at `path` is a secret that the sandbox has never had, though nothing has noted that yet.
pub(crate) fn is_new_secret(base: &MergeBase<'_>, path: &Path) -> bool {
    let Some(listing) = base.baseline_listing() else { return false };
    let whole = base.reviewed.record.workspace.join(path);
    let is_synced =
        base.ledger.base_entry(path).and_then(BaseEntry::shared_version).is_some_and(|taken| taken.is_synced);
    let is_secret_by_name = |inner: &Path| {
        let parent = inner.parent().and_then(Path::file_name).unwrap_or_default();
        let name = inner.file_name();
        secrets::classify(parent.as_bytes(), name.unwrap_or_default().as_bytes(), inner != path)
            == Some(Secrecy::Secret)
    };
    if listing.file(path).is_some_and(|file| file.storage == Storage::NotStored)
        || (is_synced && path.ancestors().any(is_secret_by_name))
    {
        return false;
    }
    let text = base.ledger.base_entry(path).and_then(BaseEntry::file).and_then(|file| file.text.as_ref());
    let earlier = || AncestorFinder::new(base).ok()?.find(path, text);
    // A committed file with a secret's name was shown only while the user had not changed it.
    path.ancestors().any(is_secret_by_name)
        || gabion_baseline::has_secret_content(&whole, || Some(earlier()?.bytes))
}
