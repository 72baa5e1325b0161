use std::path::PathBuf;

use super::read;

pub(super) fn urls() -> Vec<String> {
    let parts = std::fs::read_dir("/etc/apt/sources.list.d")
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path());
    let lists =
        parts.filter(|path| path.extension().is_some_and(|ending| ending == "list" || ending == "sources"));
    let text =
        lists.chain([PathBuf::from("/etc/apt/sources.list")]).map(read).collect::<Vec<_>>().join("\n\n");
    let enabled = text
        .split("\n\n")
        .filter(|stanza| !stanza.lines().any(|line| line.trim().eq_ignore_ascii_case("Enabled: no")));
    let words = enabled
        .flat_map(str::lines)
        .flat_map(|line| line.split('#').next().unwrap_or_default().split_whitespace());
    // A mirror list is a file of more addresses.
    let expand = |word: &str| word.strip_prefix("mirror+file:").map_or_else(|| word.to_owned(), read);
    words
        .map(expand)
        .flat_map(|text| text.split_whitespace().map(str::to_owned).collect::<Vec<_>>())
        .collect()
}
