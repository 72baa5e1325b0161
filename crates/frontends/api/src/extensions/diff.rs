//! Lists what a sandbox has changed since it was created. Its layers are read from outside, and no link is
//! followed.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use gabion_base::confined::normalize_from_root;
use gabion_base::{Context, Result, text, tree};
use gabion_http::Outcome;
use gabion_review::layers::{Entry, Overlay};
use gabion_store::Store;
use rustix::fs::FileType;
use serde::Serialize;

use crate::call::Call;
use crate::served::ServedSandbox;

const MAX_CHANGES: usize = 10_000;
const MAX_TEXT_SIZE: u64 = 1 << 20;
/// The limit on the size of all the patches together.
const PATCH_BUDGET: usize = 16 << 20;
const TIMEOUT: Duration = Duration::from_millis(200);

#[derive(Serialize)]
pub struct Diff {
    pub changes: Vec<Change>,
    /// Whether there are more changes than are listed.
    pub truncated: bool,
}

#[derive(Serialize)]
pub struct Change {
    pub path: String,
    /// This is `added`, `deleted` or `modified`.
    pub kind: &'static str,
    #[serde(rename = "type")]
    file_type: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub patch: Option<String>,
}

/// Reads one side of a change, unless it is not text or is too large. A side that does not exist is empty.
fn text_of(side: Option<&Entry<'_>>, name: &OsStr) -> Option<String> {
    let Some(entry) = side else { return Some(String::new()) };
    let bytes = tree::read(entry.directory, name, MAX_TEXT_SIZE).ok()?;
    String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'))
}

/// The state of a comparison of a sandbox's files with those that it started from.
struct Walk<'a> {
    /// Only changes at or below this path are listed.
    within: &'a Path,
    /// The layer that is the host's own `/`, of which only `usr` counts. Its files are never shown: the server may have
    /// rights to them that the sandbox lacks.
    host_level: Option<usize>,
    patch_budget: usize,
    changes: Vec<Change>,
    is_truncated: bool,
}

impl Walk<'_> {
    fn add_change(
        &mut self,
        path: &Path,
        name: &OsStr,
        before: Option<&Entry<'_>>,
        after: Option<&Entry<'_>>,
    ) {
        if !path.starts_with(self.within) {
            return;
        }
        if self.changes.len() >= MAX_CHANGES {
            self.is_truncated = true;
            return;
        }
        let kind = if before.is_none() {
            "added"
        } else if after.is_none() {
            "deleted"
        } else {
            "modified"
        };
        let Some(latest) = after.or(before) else { return };
        let file_type = match tree::kind(&latest.stat) {
            FileType::RegularFile => "file",
            FileType::Directory => "directory",
            FileType::Symlink => "symlink",
            _ => "other",
        };
        let patch = self.make_patch(path, name, before, after);
        let path = text::lossy(path.as_os_str().as_encoded_bytes());
        self.changes.push(Change { path, kind, file_type, patch });
    }

    /// Returns a unified diff, if both sides are text that may be shown, and the budget for patches is not used up.
    fn make_patch(
        &mut self,
        path: &Path,
        name: &OsStr,
        before: Option<&Entry<'_>>,
        after: Option<&Entry<'_>>,
    ) -> Option<String> {
        if self.patch_budget == 0 || before.is_some_and(|side| Some(side.level) == self.host_level) {
            return None;
        }
        let old = text_of(before, name)?;
        let new = text_of(after, name)?;
        let shown = text::path(path);
        let lines = similar::TextDiff::configure().timeout(TIMEOUT).diff_lines(&old, &new);
        let patch = lines.unified_diff().header(&format!("a{shown}"), &format!("b{shown}")).to_string();
        self.patch_budget = self.patch_budget.saturating_sub(patch.len().max((old.len() + new.len()) / 16));
        Some(patch)
    }

    fn is_unchanged(&self, name: &OsStr, before: &Entry<'_>, after: &Entry<'_>) -> bool {
        // Even a comparison would tell something of a host's file that the sandbox may not read.
        let is_private = Some(before.level) == self.host_level && before.stat.st_mode & 0o004 == 0;
        let has_same_owner = before.stat.st_uid == after.stat.st_uid;
        after.is_in_foundation || (!is_private && has_same_owner && before.is_same_as(after, name))
    }

    fn compare_directory(
        &mut self,
        path: &Path,
        current: &Overlay,
        base: &Overlay,
    ) -> rustix::io::Result<()> {
        for name in current.names_with(base)? {
            let path = path.join(&name);
            self.is_truncated |= path.iter().count() > tree::MAX_DEPTH;
            if self.is_truncated {
                break;
            }
            if !path.starts_with(self.within) && !self.within.starts_with(&path) {
                continue;
            }
            let is_visible =
                |entry: &Entry<'_>| Some(entry.level) != self.host_level || path.starts_with("/usr");
            let before = base.find(&name).filter(is_visible);
            let after = current.find(&name);
            match (&before, &after) {
                (None, Some(new)) if new.is_in_foundation => continue,
                (Some(old), Some(new)) if self.is_unchanged(&name, old, new) => continue,
                (Some(old), Some(new)) if old.is_directory() && new.is_directory() => {}
                _ => self.add_change(&path, &name, before.as_ref(), after.as_ref()),
            }
            if after.as_ref().is_some_and(Entry::is_directory) {
                self.compare_directory(
                    &path,
                    &current.enter(&name, after.as_ref())?,
                    &base.enter(&name, before.as_ref())?,
                )?;
            }
        }
        Ok(())
    }
}

fn compare(store: &Store, served: &ServedSandbox, walk: &mut Walk<'_>) -> Result<()> {
    let _lease = store.lease_layers()?;
    let record = &served.stored.record;
    let image = &record.image;
    let has_host_tools = image.as_ref().is_some_and(|image| image.has_host_tools);
    let unpacked = image.iter().flat_map(|image| &image.layers);
    let mut foundation: Vec<PathBuf> =
        unpacked.map(|id| store.image_directory(gabion_store::ImageDirectory::Unpacked).join(id)).collect();
    if has_host_tools {
        foundation.push("/".into());
    }
    let open = |paths: &[PathBuf]| -> Result<Vec<_>> {
        paths.iter().map(|path| tree::open_root(path).cannot_on("read", path)).collect()
    };
    // A light tier has no image, and so no root of its own: only a home and /tmp.
    let mut areas =
        Vec::from_iter(record.areas.iter().filter(|area| image.is_none() || area.target == Path::new("/")));
    areas.sort_by_key(|area| &area.target);
    for area in areas {
        let initial = record
            .origin
            .iter()
            .flat_map(|saved| &saved.areas)
            .filter(|initial| initial.target == area.target);
        let initial: Vec<PathBuf> =
            initial.flat_map(|initial| &initial.layers).map(|id| store.layer_path(id)).collect();
        walk.host_level = has_host_tools.then(|| initial.len() + foundation.len() - 1);
        let unreadable = "read the sandbox's files";
        let current =
            store.stack(&served.stored.sandbox, area)?.duplicate_layers().collect::<rustix::io::Result<_>>();
        let current = Overlay::new(current.cannot(unreadable)?, open(&foundation)?);
        walk.compare_directory(&area.target, &current, &Overlay::new(open(&initial)?, open(&foundation)?))
            .cannot(unreadable)?;
    }
    Ok(())
}

pub async fn diff(call: &Call, id: &str) -> Outcome<Diff> {
    let query = call.query(&["path", "patch"])?;
    let (_guard, served) = ServedSandbox::lock_for_change(call, id).await?;
    let within = normalize_from_root(query.get("path").unwrap_or("/").as_ref());
    let patch_budget = if query.value("patch")? == Some(true) { PATCH_BUDGET } else { 0 };
    let mut walk =
        Walk { within: &within, host_level: None, patch_budget, changes: Vec::new(), is_truncated: false };
    tokio::task::block_in_place(|| compare(&call.server.store, &served, &mut walk))?;
    Ok(Diff { changes: walk.changes, truncated: walk.is_truncated })
}
