//! `@rubygems`: the sources of `gem`, and Bundler's mirrors.

use super::lookup::Lookup;
use super::parse::{urls_in, yaml_value};

/// The source that nearly every `Gemfile` names, and the host of its index.
const PUBLIC_HOSTS: [&str; 2] = ["https://rubygems.org", "https://index.rubygems.org"];
const GEM_FILES: [&[&str]; 4] =
    [&["/etc/gemrc"], &["~/.gemrc"], &["$XDG_CONFIG_HOME/gem/gemrc", "~/.config/gem/gemrc"], &["$GEMRC"]];

/// Returns the sources and the mirrors. Bundler ignores `gem`'s sources, so only a mirror replaces the public hosts.
pub(super) fn urls(lookup: &Lookup<'_>) -> Vec<String> {
    let mut urls = Vec::new();
    for places in GEM_FILES {
        urls.extend(urls_in(&yaml_value(&lookup.settings(places), ":sources")));
    }
    let mut uses_public_hosts = true;
    let bundler_settings =
        lookup.settings(&["$BUNDLE_USER_CONFIG", "$BUNDLE_USER_HOME/config", "~/.bundle/config"]);
    for line in bundler_settings.lines() {
        // The key goes on with `ALL`, or with the mirrored source in capitals and with `__` for each dot.
        let Some((source, value)) =
            line.strip_prefix("BUNDLE_MIRROR__").and_then(|rest| rest.split_once(": "))
        else {
            continue;
        };
        let mirrors = urls_in(value);
        if !mirrors.is_empty() && (source == "ALL" || source.contains("RUBYGEMS__ORG")) {
            uses_public_hosts = false;
        }
        urls.extend(mirrors);
    }
    if uses_public_hosts {
        urls.extend(PUBLIC_HOSTS.map(str::to_owned));
    }
    urls
}
