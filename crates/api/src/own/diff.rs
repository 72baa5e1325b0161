//! What a sandbox has changed since it was created. Its layers are read from outside, and no link is followed.

use std::ffi::OsStr;
use std::path::Path;
use std::time::Duration;

use gabion_base::confined::cleaned;
use gabion_base::{Context, Result, Time, text, tree};
use gabion_store::{Stack, Store};
use rustix::fs::{FileType, Stat};
use serde_json::{Value, json};

use crate::control::Call;
use crate::http::{Outcome, Reply};
use crate::sandboxes::Served;

const MOST_CHANGES: usize = 10_000;
const LARGEST_TEXT: u64 = 1 << 20;
/// Of all the patches together.
const ROOM_FOR_PATCHES: usize = 16 << 20;
const PATIENCE: Duration = Duration::from_millis(200);

/// An entry, in the layer that has it.
struct Side<'a> {
    stack: &'a Stack,
    level: usize,
    stat: Stat,
}

impl<'a> Side<'a> {
    fn find(stack: &'a Stack, name: &OsStr) -> Option<Self> {
        let (stat, level) = stack.find(name)?;
        (tree::kind(&stat) != FileType::CharacterDevice).then_some(Self { stack, level, stat })
    }

    fn is_directory(&self) -> bool {
        tree::kind(&self.stat) == FileType::Directory
    }

    fn looks_like(&self, other: &Self) -> bool {
        let marks = |stat: &Stat| (stat.st_mode, stat.st_size, stat.st_uid, Time::modified(stat));
        marks(&self.stat) == marks(&other.stat)
    }

    fn text(&self, name: &OsStr) -> Option<String> {
        let is_fit =
            tree::kind(&self.stat) == FileType::RegularFile && self.stat.st_size as u64 <= LARGEST_TEXT;
        let bytes =
            is_fit.then(|| tree::read(self.stack.at(self.level).ok()?, name, LARGEST_TEXT).ok()).flatten()?;
        String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'))
    }
}

struct Walk<'a> {
    within: &'a Path,
    /// The layer that is the host's own `/`, of which only `usr` counts. Its files are never read: the server may have
    /// rights to them that the sandbox lacks.
    host_level: Option<usize>,
    room_for_patches: usize,
    changes: Vec<Value>,
    is_truncated: bool,
}

impl Walk<'_> {
    fn note(&mut self, path: &Path, name: &OsStr, before: Option<&Side<'_>>, after: Option<&Side<'_>>) {
        if !path.starts_with(self.within) {
            return;
        }
        if self.changes.len() >= MOST_CHANGES {
            return self.is_truncated = true;
        }
        let kind = if before.is_none() {
            "added"
        } else if after.is_none() {
            "deleted"
        } else {
            "modified"
        };
        let Some(latest) = after.or(before) else { return };
        let form = match tree::kind(&latest.stat) {
            FileType::RegularFile => "file",
            FileType::Directory => "directory",
            FileType::Symlink => "symlink",
            _ => "other",
        };
        let mut change =
            json!({ "path": text::lossy(path.as_os_str().as_encoded_bytes()), "kind": kind, "type": form });
        let may_read =
            self.room_for_patches > 0 && before.is_none_or(|side| Some(side.level) != self.host_level);
        let read = |side: Option<&Side<'_>>| {
            may_read.then(|| side.map_or(Some(String::new()), |side| side.text(name))).flatten()
        };
        if let Some((old, new)) = read(before).zip(read(after)) {
            let shown = text::path(path);
            let lines = similar::TextDiff::configure().timeout(PATIENCE).diff_lines(&old, &new);
            let patch = lines.unified_diff().header(&format!("a{shown}"), &format!("b{shown}")).to_string();
            self.room_for_patches =
                self.room_for_patches.saturating_sub(patch.len().max((old.len() + new.len()) / 16));
            change["patch"] = patch.into();
        }
        self.changes.push(change);
    }

    fn directory(&mut self, path: &Path, own: &Stack, base: &Stack) -> rustix::io::Result<()> {
        let mut names = own.entries()?;
        if own.opaque {
            names.extend(base.entries()?);
        }
        for name in names.into_keys() {
            let path = path.join(&name);
            self.is_truncated |= path.iter().count() > tree::MAX_DEPTH;
            if self.is_truncated {
                break;
            }
            if !path.starts_with(self.within) && !self.within.starts_with(&path) {
                continue;
            }
            let is_seen = |side: &Side<'_>| Some(side.level) != self.host_level || path.starts_with("/usr");
            let (before, after) = (Side::find(base, &name).filter(is_seen), Side::find(own, &name));
            match (&before, &after) {
                (Some(old), Some(new))
                    if (old.is_directory() && new.is_directory()) || old.looks_like(new) => {}
                _ => self.note(&path, &name, before.as_ref(), after.as_ref()),
            }
            if after.is_some_and(|side| side.is_directory()) {
                let below = before
                    .filter(Side::is_directory)
                    .and_then(|_| base.child(&name).ok())
                    .unwrap_or_else(|| Stack::new([]));
                self.directory(&path, &own.child(&name)?, &below)?;
            }
        }
        Ok(())
    }
}

fn compare(store: &Store, served: &Served, walk: &mut Walk<'_>) -> Result<()> {
    let (_lease, record) = (store.lease_layers()?, &served.stored.record);
    let (image, has_host_tools) = (&record.image, record.image.iter().any(|image| image.has_host_tools));
    // A light tier has no image, and so no root of its own: only a home and /tmp.
    let mut areas =
        Vec::from_iter(record.areas.iter().filter(|area| image.is_none() || area.target == Path::new("/")));
    areas.sort_by_key(|area| &area.target);
    for area in areas {
        let first =
            record.origin.iter().flat_map(|saved| &saved.areas).filter(|first| first.target == area.target);
        let unpacked = image.iter().flat_map(|image| &image.layers);
        let paths: Vec<_> = first
            .flat_map(|first| &first.layers)
            .map(|id| store.layer_path(id))
            .chain(unpacked.map(|id| store.shelf(gabion_store::Shelf::Unpacked).join(id)))
            .chain(has_host_tools.then(|| "/".into()))
            .collect();
        walk.host_level = has_host_tools.then(|| paths.len() - 1);
        let base = paths
            .iter()
            .map(|path| tree::open_root(path).cannot_on("read", path))
            .collect::<Result<Vec<_>>>()?;
        walk.directory(&area.target, &store.stack(&served.stored.sandbox, area)?, &Stack::new(base))
            .cannot("read the sandbox's files")?;
    }
    Ok(())
}

pub async fn diff(call: &Call, id: &str) -> Outcome<Reply> {
    let (query, (_turn, served)) = (call.query(&["path", "patch"])?, Served::for_change(call, id).await?);
    let within = cleaned(query.get("path").unwrap_or("/").as_ref());
    let room_for_patches = if query.value("patch")? == Some(true) { ROOM_FOR_PATCHES } else { 0 };
    let mut walk = Walk {
        within: &within,
        host_level: None,
        room_for_patches,
        changes: Vec::new(),
        is_truncated: false,
    };
    tokio::task::block_in_place(|| compare(&call.server.store, &served, &mut walk))?;
    Ok(Reply::ok(json!({ "changes": walk.changes, "truncated": walk.is_truncated })))
}
