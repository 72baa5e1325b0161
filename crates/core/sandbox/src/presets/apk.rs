//! `@apk`: the repositories of Alpine's package manager.

use std::path::{Path, PathBuf};

use super::lookup::Lookup;
use super::parse::{urls_in, without_comments};

pub(super) fn urls(lookup: &Lookup<'_>) -> Vec<String> {
    lookup.first_found(|system| {
        let mut lists = vec![PathBuf::from("/etc/apk/repositories")];
        for directory in ["/etc/apk/repositories.d", "/lib/apk/repositories.d"] {
            let paths = system.list(Path::new(directory)).into_iter();
            lists.extend(paths.filter(|path| path.extension().is_some_and(|ending| ending == "list")));
        }
        lists.iter().flat_map(|list| urls_in(&without_comments(&system.read(list), "#"))).collect()
    })
}
