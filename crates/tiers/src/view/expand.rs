//! Finds what a pattern of `--hide` matches where no survey looks.

use std::path::{Path, PathBuf};

use gabion_base::{Error, Result, text, tree};
use gabion_policy::hide::MATCHING;
use glob::Pattern;
use rustix::fs::FileType;

/// An untrusted project may supply the pattern.
const MAX_ENTRIES: usize = 500_000;

/// Takes an absolute pattern. A wildcard never leads through a link, which could lead in circles.
pub(super) fn expand(pattern: &str) -> Result<Vec<PathBuf>> {
    let parts: Vec<&str> = pattern.split('/').filter(|part| !part.is_empty()).collect();
    let (mut waiting, mut found, mut budget) =
        (vec![(PathBuf::from("/"), parts.as_slice())], Vec::new(), MAX_ENTRIES);
    while let Some((path, parts)) = waiting.pop() {
        let Some((part, rest)) = parts.split_first() else {
            found.extend(in_real_parent(&path).filter(|path| path.symlink_metadata().is_ok()));
            continue;
        };
        if !part.contains(['*', '?', '[']) {
            waiting.push((path.join(part), rest));
            continue;
        }
        let entries = tree::open_root(&path).and_then(tree::entries).unwrap_or_default();
        budget = budget.checked_sub(entries.len() + 1).ok_or_else(|| {
            Error::new(format!("`{}` takes over {MAX_ENTRIES} names to search", text::escape(pattern)))
                .fix("start the pattern to hide in a directory further down")
        })?;
        let Ok(matcher) = Pattern::new(part) else { continue };
        for (name, file_type) in entries {
            let is_directory = file_type == FileType::Directory;
            if *part == "**" {
                waiting.extend(is_directory.then(|| (path.join(name), parts)));
            } else if (is_directory || rest.is_empty())
                && matcher.matches_with(&name.to_string_lossy(), MATCHING)
            {
                waiting.push((path.join(name), rest));
            }
        }
        waiting.extend((*part == "**").then_some((path, rest)));
    }
    Ok(found)
}

/// The same entry, by a path with no link before its last name.
pub(super) fn in_real_parent(path: &Path) -> Option<PathBuf> {
    Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?))
}
