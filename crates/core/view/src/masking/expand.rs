//! Expands a `--hide` pattern in the places where no survey looks.

use std::path::PathBuf;

use gabion_base::{Error, Result, text, tree};
use gabion_policy::hide::MATCH_OPTIONS;
use glob::Pattern;
use rustix::fs::FileType;

use crate::links::canonicalize_parent;

/// The search is bounded, because an untrusted project may supply the pattern.
const MAX_ENTRIES: usize = 500_000;

/// Returns the paths that match an absolute pattern. A wildcard never follows a link, which could form a cycle.
pub(super) fn expand(pattern: &str) -> Result<Vec<PathBuf>> {
    let components: Vec<&str> = pattern.split('/').filter(|component| !component.is_empty()).collect();
    // Each item is a path that matches so far, with the components that are left.
    let mut pending = vec![(PathBuf::from("/"), components.as_slice())];
    let mut matches = Vec::new();
    let mut entries_read = 0;
    while let Some((path, components)) = pending.pop() {
        let Some((&component, rest)) = components.split_first() else {
            if let Some(real) = canonicalize_parent(&path)
                && real.symlink_metadata().is_ok()
            {
                matches.push(real);
            }
            continue;
        };
        if !component.contains(['*', '?', '[']) {
            pending.push((path.join(component), rest));
            continue;
        }
        let entries = tree::open_root(&path).and_then(tree::entries).unwrap_or_default();
        entries_read += entries.len() + 1;
        if entries_read > MAX_ENTRIES {
            let message = format!("`{}` takes over {MAX_ENTRIES} names to search", text::escape(pattern));
            return Err(Error::new(message).fix("start the pattern to hide in a directory further down"));
        }
        let Ok(matcher) = Pattern::new(component) else { continue };
        if component == "**" {
            for (name, file_type) in entries {
                if file_type == FileType::Directory {
                    pending.push((path.join(name), components));
                }
            }
            pending.push((path, rest));
            continue;
        }
        for (name, file_type) in entries {
            if (file_type == FileType::Directory || rest.is_empty())
                && matcher.matches_with(&name.to_string_lossy(), MATCH_OPTIONS)
            {
                pending.push((path.join(name), rest));
            }
        }
    }
    Ok(matches)
}
