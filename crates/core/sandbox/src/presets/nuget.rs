//! `@nuget`: the package sources of NuGet and `dotnet`.

use super::lookup::Lookup;
use super::parse::{enclosed, without_enclosed, xml_elements};

/// NuGet writes this source into the user's settings when it first runs.
const PUBLIC_SOURCE: &str = "https://api.nuget.org";
/// The user's settings for `dotnet`, and for Mono.
const FILES: [&str; 2] = ["~/.nuget/NuGet/NuGet.Config", "~/.config/NuGet/NuGet.Config"];

pub(super) fn urls(lookup: &Lookup<'_>) -> Vec<String> {
    let text = FILES.map(|place| lookup.settings(&[place])).concat();
    if text.is_empty() {
        return vec![PUBLIC_SOURCE.to_owned()];
    }
    let settings = without_enclosed(&text, "<!--", "-->").replace('\'', "\"");
    let disabled = entries(&settings, "disabledPackageSources");
    let mut urls = Vec::new();
    for (name, url) in entries(&settings, "packageSources") {
        if !disabled.contains(&(name, "true")) {
            urls.push(url.to_owned());
        }
    }
    urls
}

/// Returns the key and the value of each `<add>` in a section.
fn entries<'a>(settings: &'a str, section: &str) -> Vec<(&'a str, &'a str)> {
    let mut entries = Vec::new();
    for content in xml_elements(settings, section) {
        for attributes in enclosed(content, "<add", ">") {
            if let Some(key) = enclosed(attributes, "key=\"", "\"").first()
                && let Some(value) = enclosed(attributes, "value=\"", "\"").first()
            {
                entries.push((*key, *value));
            }
        }
    }
    entries
}
