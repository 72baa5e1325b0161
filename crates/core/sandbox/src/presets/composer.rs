//! `@composer`: the repositories of PHP's Composer.

use serde_json::Value;

use super::lookup::Lookup;

/// Packagist has only metadata. Nearly all of its packages are downloaded through GitHub's API.
const PUBLIC_HOSTS: [&str; 4] = [
    "https://repo.packagist.org",
    "https://packagist.org",
    "https://api.github.com",
    "https://codeload.github.com",
];
/// A repository with one of these names replaces Packagist, or turns it off.
const PACKAGIST_NAMES: [&str; 2] = ["packagist", "packagist.org"];

pub(super) fn urls(lookup: &Lookup<'_>) -> Vec<String> {
    let places = [
        "$COMPOSER_HOME/config.json",
        "$XDG_CONFIG_HOME/composer/config.json",
        "~/.config/composer/config.json",
    ];
    let mut text = lookup.settings(&places);
    if text.is_empty() {
        text = lookup.settings(&["~/.composer/config.json"]);
    }
    let settings: Value = serde_json::from_str(&text).unwrap_or_default();
    let mut urls = Vec::new();
    let mut uses_packagist = true;
    for (name, repository) in repositories(&settings["repositories"]) {
        urls.extend(repository["url"].as_str());
        let turns_it_off = PACKAGIST_NAMES.iter().any(|name| repository[name] == false);
        if turns_it_off || PACKAGIST_NAMES.contains(&name) {
            uses_packagist = false;
        }
    }
    if uses_packagist {
        urls.extend(PUBLIC_HOSTS);
    }
    urls.into_iter().map(str::to_owned).collect()
}

/// Returns each repository with its name. They are written either as a map by name, or as a list.
fn repositories(written: &Value) -> Vec<(&str, &Value)> {
    match written {
        Value::Object(map) => map.iter().map(|(name, repository)| (name.as_str(), repository)).collect(),
        Value::Array(list) => list
            .iter()
            .map(|repository| (repository["name"].as_str().unwrap_or_default(), repository))
            .collect(),
        _ => Vec::new(),
    }
}
