use std::ffi::OsString;
use std::path::{Path, PathBuf};

use gabion_policy::Host;
use gabion_store::Store;

use crate::config::Config;

const PARTS: &str = "/etc/apt/sources.list.d";
const MAX_LIST_SIZE: u64 = 1 << 20;
/// An image's lists are a stranger's.
const MAX_OF_IMAGE: usize = 32;

/// Those of the image as it was chosen, before any sandbox or step wrote to it. If it has none, the host's.
pub(super) fn urls(store: &Store, config: &Config) -> Vec<String> {
    let image = config.image.as_ref().and_then(|image| {
        store.rooted(&[], config.build_base.as_ref().map_or(&image.layers, |base| &base.layers)).ok()
    });
    let of_image = image.map(|root| {
        let parts = root.resolve(PARTS.as_ref()).and_then(|real| root.names(&real)).unwrap_or_default();
        in_lists(parts, |path| String::from_utf8_lossy(&root.read(path, MAX_LIST_SIZE)).into_owned())
    });
    // An address would open the host's own network, or its metadata service.
    let has_name = |url: &String| {
        super::rule_for(url)
            .and_then(|rule| rule.host())
            .is_some_and(|host| matches!(host.with_canonical_loopback(), Host::Name(_)))
    };
    let of_image: Vec<String> = of_image.into_iter().flatten().filter(has_name).take(MAX_OF_IMAGE).collect();
    if !of_image.is_empty() {
        return of_image;
    }
    let parts = std::fs::read_dir(PARTS).into_iter().flatten().flatten().map(|entry| entry.file_name());
    in_lists(parts.collect(), |path| super::read(path))
}

fn in_lists(parts: Vec<OsString>, read: impl Fn(&Path) -> String) -> Vec<String> {
    let parts = parts.into_iter().map(|name| Path::new(PARTS).join(name));
    let lists =
        parts.filter(|path| path.extension().is_some_and(|ending| ending == "list" || ending == "sources"));
    let text = lists
        .chain([PathBuf::from("/etc/apt/sources.list")])
        .map(|path| read(&path))
        .collect::<Vec<_>>()
        .join("\n\n");
    let enabled = text
        .split("\n\n")
        .filter(|stanza| !stanza.lines().any(|line| line.trim().eq_ignore_ascii_case("Enabled: no")));
    let words = enabled
        .flat_map(str::lines)
        .flat_map(|line| line.split('#').next().unwrap_or_default().split_whitespace());
    // A mirror list is a file of more addresses.
    let expand = |word: &str| {
        word.strip_prefix("mirror+file:").map_or_else(|| word.to_owned(), |path| read(path.as_ref()))
    };
    words
        .map(expand)
        .flat_map(|text| text.split_whitespace().map(str::to_owned).collect::<Vec<_>>())
        .collect()
}
