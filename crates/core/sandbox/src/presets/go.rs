//! `@go`: Go's module proxies and its checksum database.

use super::lookup::Lookup;
use super::parse::{ini_values, urls_in};
use super::system::System;

pub(super) fn urls(lookup: &Lookup<'_>) -> Vec<String> {
    let mut urls = urls_of_setting(lookup, "GOPROXY", proxy_urls);
    if !urls.is_empty() {
        urls.extend(urls_of_setting(lookup, "GOSUMDB", checksum_database_urls));
    }
    urls
}

/// Returns the URLs that `parse` finds in one of Go's settings. A variable overrides what `go env -w` has written, and
/// that overrides the toolchain's default.
fn urls_of_setting(lookup: &Lookup<'_>, name: &str, parse: fn(&str) -> Vec<String>) -> Vec<String> {
    let written = lookup.settings(&["$GOENV", "$XDG_CONFIG_HOME/go/env", "~/.config/go/env"]);
    if let Some(value) = lookup.variable(&[name]).or_else(|| value_in_file(&written, name)) {
        return parse(&value);
    }
    lookup.first_found(|system| lookup.ask(system, "go", name, || parse(&default_value(system, name))))
}

fn value_in_file(text: &str, name: &str) -> Option<String> {
    ini_values(text, &name.to_ascii_lowercase()).pop()
}

/// Since Go 1.21 the defaults are in a file of the toolchain's. An older toolchain has to be asked.
fn default_value(system: &dyn System, name: &str) -> String {
    if let Some(root) = system.installation_of("go")
        && let Some(value) = value_in_file(&system.read(&root.join("go.env")), name)
    {
        return value;
    }
    system.run("go", &["env", name], &[("GOENV", "off"), ("GOTOOLCHAIN", "local")]).unwrap_or_default()
}

/// Parses a list of proxies. One that has no scheme speaks HTTPS, and the words `direct` and `off` name none.
fn proxy_urls(value: &str) -> Vec<String> {
    let mut urls = Vec::new();
    for proxy in value.split([',', '|']).map(str::trim) {
        if proxy.contains("://") {
            urls.push(proxy.to_owned());
        } else if proxy.contains('.') {
            urls.push(format!("https://{proxy}"));
        }
    }
    urls
}

/// Parses `NAME[+KEY] [URL]`, or `off`.
fn checksum_database_urls(value: &str) -> Vec<String> {
    let urls = urls_in(value);
    if urls.is_empty() { proxy_urls(value.split('+').next().unwrap_or_default()) } else { urls }
}
