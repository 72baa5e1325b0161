//! `@apt`: the mirrors in apt's lists of sources, in both of the formats of sources.list(5).

use std::path::{Path, PathBuf};

use super::lookup::Lookup;
use super::system::System;

pub(super) fn urls(lookup: &Lookup<'_>) -> Vec<String> {
    lookup.first_found(urls_of_system)
}

fn urls_of_system(system: &dyn System) -> Vec<String> {
    let mut lists = system.list(Path::new("/etc/apt/sources.list.d"));
    lists.retain(|path| path.extension().is_some_and(|ending| ending == "list" || ending == "sources"));
    lists.push(PathBuf::from("/etc/apt/sources.list"));
    let mut urls = Vec::new();
    for list in lists {
        for word in enabled_words(&system.read(&list)) {
            // A mirror list is a file of more URLs.
            match word.strip_prefix("mirror+file:") {
                Some(path) => urls.extend(enabled_words(&system.read(path.as_ref()))),
                None => urls.push(word),
            }
        }
    }
    urls.retain(|word| word.contains("://"));
    urls
}

/// Returns the words of a list, without its comments and the stanzas that are disabled.
fn enabled_words(list: &str) -> Vec<String> {
    let mut words = Vec::new();
    for stanza in list.split("\n\n") {
        if stanza.lines().any(|line| line.trim().eq_ignore_ascii_case("Enabled: no")) {
            continue;
        }
        for line in stanza.lines() {
            let content = line.split('#').next().unwrap_or_default();
            words.extend(content.split_whitespace().map(str::to_owned));
        }
    }
    words
}
