//! Finds the git indexes that list a masked file, and masks them with a patched copy. Otherwise a hidden file would look
//! deleted.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use gabion_base::{Time, tree};
use gabion_policy::paths::below;
use gabion_policy::secrets;
use gabion_store::Store;
use gabion_survey::{git_index, git_refs};

use super::{DotGit, is_shared};
use crate::{IndexPatch, Mask, View};

/// An index up to this size is quicker to read again than to look up in the cache.
const MAX_UNCACHED_INDEX_SIZE: u64 = 128 * 1024;

/// Masks each index that needs a patch, and notes the secrets that git tracks.
pub(crate) fn patch_indexes(view: &mut View, store: &Store, dot_gits: &[DotGit]) {
    for dot_git in dot_gits {
        let Some(worktree) = dot_git.worktree() else { continue };
        let Some(patch) = make_patch(view, store, &dot_git.share_source, worktree) else { continue };
        for entry in &patch.masked_entries {
            let path = worktree.join(OsStr::from_bytes(entry));
            let name = path.file_name().unwrap_or_default().as_bytes();
            if view.hides(&path) || secrets::classify(b"", name, false).is_some() {
                view.tracked_secrets.push(path);
            }
        }
        view.masks.entry(patch.git_directory.join("index")).or_insert(Mask::GitIndex(patch));
    }
}

/// Returns `None` if the index needs no patch, is not shared, or cannot be read.
fn make_patch(view: &View, store: &Store, share_source: &Path, worktree: &Path) -> Option<IndexPatch> {
    let masked: Vec<&[u8]> = view
        .masks
        .range(worktree.to_owned()..)
        .map_while(|(path, _)| below(path, worktree))
        .map(|path| path.as_os_str().as_bytes())
        .filter(|path| !path.starts_with(b".git/"))
        .collect();
    let shared_part = below(share_source, worktree).unwrap_or(Path::new("")).to_owned();
    let is_wholly_shared = shared_part.as_os_str().is_empty();
    if masked.is_empty() && is_wholly_shared {
        return None;
    }
    let (git_directory, common) = git_refs::locate(worktree);
    if !is_shared(view, share_source, &git_directory) || !is_shared(view, share_source, &common) {
        return None;
    }

    let stat = tree::stat(tree::open_absolute(&git_directory).ok()?, "index").ok()?;
    let version = format!("{} {} {} {shared_part:?}", stat.st_ino, Time::changed(&stat).0, stat.st_size);
    let key = gabion_base::digest(&[version.as_bytes(), &masked.join(&0)].concat());
    let is_large = stat.st_size as u64 > MAX_UNCACHED_INDEX_SIZE;

    let cache = store.cache_file("tracked", worktree.as_os_str().as_bytes());
    let masked_entries = if is_large && let Some(entries) = read_cache(&cache, &key) {
        entries
    } else {
        let entries = find_masked_entries(&git_directory, &common, masked)?;
        if is_large {
            write_cache(&cache, &key, &entries);
        }
        entries
    };
    if masked_entries.is_empty() && is_wholly_shared {
        return None;
    }
    Some(IndexPatch { git_directory, common, masked_entries, shared_part, key, is_large })
}

/// Returns the paths in the index that are among `masked`, or that lie in a directory that is.
fn find_masked_entries(git_directory: &Path, common: &Path, masked: Vec<&[u8]>) -> Option<Vec<Vec<u8>>> {
    let masked: HashSet<&[u8]> = masked.into_iter().collect();
    let is_masked = |path: &[u8]| {
        let mut slashes = memchr::memchr_iter(b'/', path);
        slashes.any(|slash| masked.contains(&path[..slash])) || masked.contains(path)
    };
    let stored = git_index::IndexFile::read(git_directory, common)?;
    Some(stored.index()?.paths(is_masked))
}

fn read_cache(cache: &Path, key: &str) -> Option<Vec<Vec<u8>>> {
    let bytes = std::fs::read(cache).ok()?;
    let (cached_key, entries): (String, Vec<Vec<u8>>) = postcard::from_bytes(&bytes).ok()?;
    if cached_key == key { Some(entries) } else { None }
}

/// A failure is ignored, since it only makes the next start read the index again.
fn write_cache(cache: &Path, key: &str, entries: &[Vec<u8>]) {
    if let Ok(bytes) = postcard::to_stdvec(&(key, entries)) {
        let _ = gabion_store::write_atomically(cache, &bytes);
    }
}
