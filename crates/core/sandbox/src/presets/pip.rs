//! `@pip`: the package indexes of pip and uv.

use super::lookup::Lookup;
use super::parse::{enclosed, ini_values, rule_for, url_after, url_in_program, urls_in};
use super::python::read_module;
use super::system::System;

/// Prints pip's default index and the host of its files. Debian's Python has pip only as a wheel.
const PRINT_DEFAULT: &str = "import glob, sys, sysconfig
for place in sysconfig.get_config_var('WHEEL_PKG_DIR'), sysconfig.get_path('stdlib') + '/ensurepip/_bundled':
    sys.path += glob.glob(f'{place}/pip-*.whl') if place else []
from pip._internal.models.index import PyPI
print(PyPI.simple_url, 'https://' + PyPI.file_storage_domain)";
/// What precedes the default index in uv's help.
const UV_HELP: &str = "package index (by default: <";

/// pip's settings files. Each overrides those before it.
const PIP_FILES: [&[&str]; 5] = [
    &["/etc/xdg/pip/pip.conf"],
    &["/etc/pip.conf"],
    &["~/.pip/pip.conf"],
    &["$XDG_CONFIG_HOME/pip/pip.conf", "~/.config/pip/pip.conf"],
    &["$PIP_CONFIG_FILE"],
];
const UV_FILES: [&[&str]; 2] =
    [&["/etc/uv/uv.toml"], &["$UV_CONFIG_FILE", "$XDG_CONFIG_HOME/uv/uv.toml", "~/.config/uv/uv.toml"]];
const EXTRA_VARIABLES: [&str; 5] =
    ["PIP_EXTRA_INDEX_URL", "UV_DEFAULT_INDEX", "UV_EXTRA_INDEX_URL", "UV_INDEX", "UV_INDEX_URL"];

pub(super) fn urls(lookup: &Lookup<'_>) -> Vec<String> {
    let settings = PIP_FILES.map(|places| lookup.settings(places)).join("\n");
    let index = lookup.variable(&["PIP_INDEX_URL"]).or_else(|| ini_values(&settings, "index-url").pop());
    let default = lookup.first_found(|system| default_index(lookup, system, index.as_deref()));
    // The public index keeps its files on a second host, also when the user names it outright.
    let mut urls = match index {
        Some(index) if !is_same_host(&index, default.first()) => vec![index],
        _ => default,
    };

    let mut lists = ini_values(&settings, "extra-index-url");
    lists.extend(ini_values(&settings, "find-links"));
    lists.extend(EXTRA_VARIABLES.iter().filter_map(|name| lookup.variable(&[name])));
    for list in lists {
        urls.extend(list.split_whitespace().map(str::to_owned));
    }
    for places in UV_FILES {
        urls.extend(uv_indexes(&lookup.settings(places).parse().unwrap_or_default()));
    }
    urls
}

fn is_same_host(url: &str, other: Option<&String>) -> bool {
    other.is_some_and(|other| rule_for(other) == rule_for(url))
}

/// Returns the indexes that a `uv.toml` names.
fn uv_indexes(settings: &toml::Table) -> Vec<String> {
    let mut urls = Vec::new();
    for (key, value) in settings {
        match (key.as_str(), value) {
            ("pip", toml::Value::Table(section)) => urls.extend(uv_indexes(section)),
            ("index", toml::Value::Array(indexes)) => {
                urls.extend(indexes.iter().filter_map(|index| index.get("url")?.as_str()).map(str::to_owned));
            }
            ("index-url" | "extra-index-url" | "find-links", _) => urls.extend(urls_in(&value.to_string())),
            _ => {}
        }
    }
    urls
}

/// Returns the default index, and then the host of its files. `chosen` is the index that the user has named, if any.
fn default_index(lookup: &Lookup<'_>, system: &dyn System, chosen: Option<&str>) -> Vec<String> {
    let of_pip = lookup.ask(system, "python3", "pip", || {
        urls_in(&system.run("python3", &["-I", "-c", PRINT_DEFAULT], &[]).unwrap_or_default())
    });
    if !of_pip.is_empty() {
        return of_pip;
    }
    if let Some(in_source) = default_in_pips_source(system) {
        return in_source;
    }
    let mut urls = lookup.ask(system, "uv", "index", || Vec::from_iter(default_of_uv(system)));
    if let Some(index) = urls.first()
        && chosen.is_none_or(|chosen| is_same_host(chosen, Some(index)))
    {
        let file_hosts = lookup.remembered(&format!("files of {index}"), || file_hosts(lookup, index));
        urls.extend(file_hosts);
    }
    urls
}

/// Reads the definition `PyPI = PackageIndex("URL", file_storage_domain="HOST")`.
fn default_in_pips_source(system: &dyn System) -> Option<Vec<String>> {
    let source =
        read_module(system, &["pip", "python3"], "pip/_internal/models/index.py").replace('\'', "\"");
    let definition = *enclosed(&source, "\nPyPI = PackageIndex(", ")").first()?;
    let files = *enclosed(definition, "file_storage_domain=\"", "\"").first()?;
    Some(vec![urls_in(definition).pop()?, format!("https://{files}")])
}

/// Returns the default index that uv's help names.
fn default_of_uv(system: &dyn System) -> Option<String> {
    if let Some(help) = system.run("uv", &["pip", "install", "--help"], &[("COLUMNS", "1000")]) {
        let words: Vec<&str> = help.split_whitespace().collect();
        return url_after(&words.join(" "), UV_HELP);
    }
    let program = system.read_program(&system.find_program("uv")?);
    Some(url_in_program(&program, &format!("{UV_HELP}https://"))? + "/simple")
}

/// Asks an index where it keeps its files, which uv does not know beforehand. Its page for pip links to them.
fn file_hosts(lookup: &Lookup<'_>, index: &str) -> Vec<String> {
    let Some(page) = lookup.fetch(&format!("{}/pip/", index.trim_end_matches('/'))) else {
        return Vec::new();
    };
    let links = enclosed(&page, "<a href=\"", "\"");
    // A relative link leads to the index's own host.
    let link = links.into_iter().find(|link| rule_for(link).is_some());
    vec![link.unwrap_or(index).to_owned()]
}
