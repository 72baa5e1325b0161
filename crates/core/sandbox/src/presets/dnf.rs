//! `@dnf`: the repositories of dnf and yum, with some of the mirrors that their mirror lists name.

use std::cmp::Reverse;
use std::path::Path;

use gabion_base::Time;

use super::lookup::Lookup;
use super::parse::{enclosed, ini_values, rule_for, urls_in, without_comments};
use super::system::System;

/// How many mirrors of each list are allowed. When one is refused, dnf goes on to the next.
const MAX_MIRRORS: usize = 6;
/// How many mirror lists are fetched.
const MAX_MIRROR_LISTS: usize = 8;
/// A mirror list is fetched again after this many seconds.
const MIRROR_LIST_LIFETIME: u64 = 24 * 60 * 60;

pub(super) fn urls(lookup: &Lookup<'_>) -> Vec<String> {
    lookup.first_found(|system| urls_of_system(lookup, system))
}

fn urls_of_system(lookup: &Lookup<'_>, system: &dyn System) -> Vec<String> {
    let mut urls = Vec::new();
    let mut mirror_lists = Vec::new();
    for repository in enabled_repositories(system) {
        urls.extend(urls_in(&ini_values(&repository, "baseurl").join(" ")));
        for key in ["metalink", "mirrorlist"] {
            mirror_lists.extend(ini_values(&repository, key));
        }
    }
    urls.extend_from_slice(&mirror_lists);
    let period = Time::now().since(Time(0)).as_secs() / MIRROR_LIST_LIFETIME;
    for list in mirror_lists.iter().take(MAX_MIRROR_LISTS) {
        urls.extend(lookup.remembered(&format!("mirrors {period} {list}"), || fetch_mirrors(lookup, list)));
    }
    urls
}

/// Returns the text of each repository's section, with its variables expanded.
fn enabled_repositories(system: &dyn System) -> Vec<String> {
    let mut text = String::new();
    for directory in ["/etc/yum.repos.d", "/etc/distro.repos.d", "/usr/share/dnf5/repos.d"] {
        for path in system.list(Path::new(directory)) {
            if path.extension().is_some_and(|ending| ending == "repo") {
                text.push('\n');
                text.push_str(&system.read(&path));
            }
        }
    }
    for (name, value) in variables(system) {
        text = text.replace(&format!("${{{name}}}"), &value).replace(&format!("${name}"), &value);
    }
    text.split("\n[").filter(|section| is_enabled(section)).map(str::to_owned).collect()
}

fn is_enabled(section: &str) -> bool {
    let value = ini_values(section, "enabled").pop().unwrap_or_default().to_ascii_lowercase();
    !["0", "false", "no", "off"].contains(&value.as_str())
}

/// Returns the variables of dnf.conf(5). A longer name comes first, since a shorter one may be the start of it.
fn variables(system: &dyn System) -> Vec<(String, String)> {
    /// An image could otherwise make the text grow without bound, with values that name other variables.
    const MAX_VALUE_LENGTH: usize = 100;

    let mut variables = Vec::new();
    for directory in ["/etc/dnf/vars", "/etc/yum/vars"] {
        for path in system.list(Path::new(directory)) {
            let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
            variables.push((name, system.read(&path).trim().to_owned()));
        }
    }
    let release =
        ini_values(&system.read(Path::new("/etc/os-release")), "version-id").pop().unwrap_or_default();
    let major_release = release.trim_matches('"').split('.').next().unwrap_or_default();
    for name in ["releasever", "releasever_major"] {
        variables.push((name.to_owned(), major_release.to_owned()));
    }
    for name in ["arch", "basearch"] {
        variables.push((name.to_owned(), std::env::consts::ARCH.to_owned()));
    }
    variables.retain(|(_, value)| value.len() <= MAX_VALUE_LENGTH && !value.contains('$'));
    variables.sort_by_key(|(name, _)| Reverse(name.len()));
    variables
}

/// Returns the first few hosts of a mirror list, which is either a metalink in XML or has a URL on each line.
fn fetch_mirrors(lookup: &Lookup<'_>, list: &str) -> Vec<String> {
    let page = lookup.fetch(list).unwrap_or_default();
    let candidates = if page.contains("<metalink") {
        urls_in(&enclosed(&page, "<url", "</url>").join(" "))
    } else {
        urls_in(&without_comments(&page, "#"))
    };
    let mut mirrors: Vec<String> = Vec::new();
    for url in candidates {
        if mirrors.len() < MAX_MIRRORS && !mirrors.iter().any(|known| rule_for(known) == rule_for(&url)) {
            mirrors.push(url);
        }
    }
    mirrors
}
