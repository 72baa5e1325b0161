//! `@cargo`: the indexes of cargo's registries, and the hosts of their downloads.

use std::path::Path;

use super::lookup::Lookup;
use super::parse::url_in_program;
use super::system::System;

/// A project that makes cargo look up one crate.
const PROBE_MANIFEST: &str =
    "package.name = 'probe'\nlib.path = 'lib.rs'\ndependencies.libc = '*'\n[workspace]";

pub(super) fn urls(lookup: &Lookup<'_>) -> Vec<String> {
    let mut text = lookup.settings(&["$CARGO_HOME/config.toml", "~/.cargo/config.toml"]);
    if text.is_empty() {
        text = lookup.settings(&["$CARGO_HOME/config", "~/.cargo/config"]);
    }
    let settings: toml::Table = text.parse().unwrap_or_default();
    let mut urls = values_in_section(&settings, "source", "registry");
    urls.extend(values_in_section(&settings, "registries", "index"));

    let mut used = lookup.first_found(|system| {
        let Some(home) = system.locate(&["$CARGO_HOME", "~/.cargo"]) else { return Vec::new() };
        registries_used(system, &home)
    });
    if used.is_empty()
        && let Some(image) = &lookup.image
    {
        used =
            lookup.ask(image, "cargo", "default", || default_in_program(lookup, image).unwrap_or_default());
    }
    if used.is_empty() {
        used = default_of_host(lookup, &settings);
    }
    urls.extend(used);
    urls
}

/// Returns the value of `key` in each table `[SECTION.NAME]`.
fn values_in_section(settings: &toml::Table, section: &str, key: &str) -> Vec<String> {
    let Some(toml::Value::Table(tables)) = settings.get(section) else { return Vec::new() };
    tables.values().filter_map(|table| table.get(key)?.as_str()).map(str::to_owned).collect()
}

/// Returns the URL for downloads that an index's `config.json` gives.
fn download_url(index_settings: &str) -> Option<String> {
    let settings: serde_json::Value = serde_json::from_str(index_settings).ok()?;
    Some(settings["dl"].as_str()?.to_owned())
}

/// Returns the registries that cargo has used. It keeps each index in a directory `HOST-HASH`.
fn registries_used(system: &dyn System, cargo_home: &Path) -> Vec<String> {
    let mut urls = Vec::new();
    for directory in system.list(&cargo_home.join("registry/index")) {
        // An old index is a git repository, whose host has much else.
        if system.names(&directory).iter().any(|name| name == ".git") {
            continue;
        }
        let name = directory.file_name().unwrap_or_default().to_string_lossy();
        if let Some((host, _)) = name.rsplit_once('-')
            && let Some(downloads) = download_url(&system.read(&directory.join("config.json")))
        {
            urls.extend([format!("https://{host}"), downloads]);
        }
    }
    urls
}

/// Finds the default index among the strings of an image's cargo, and asks that index where its downloads are.
fn default_in_program(lookup: &Lookup<'_>, image: &dyn System) -> Option<Vec<String>> {
    // With rustup, the `cargo` on `PATH` only starts that of a toolchain.
    let toolchains = image.list(&image.locate(&["$RUSTUP_HOME/toolchains", "~/.rustup/toolchains"])?);
    let program = match toolchains.first() {
        Some(toolchain) => toolchain.join("bin/cargo"),
        None => image.find_program("cargo")?,
    };
    let index = url_in_program(&image.read_program(&program), "sparse+https://index.")?;
    let downloads = download_url(&lookup.fetch(&format!("{index}/config.json"))?)?;
    Some(vec![index, downloads])
}

/// Has a cargo that was never used look up a crate, in a home of its own, and sees where it went.
fn default_of_host(lookup: &Lookup<'_>, settings: &toml::Table) -> Vec<String> {
    let mut sources = settings.clone();
    sources.retain(|key, _| key == "http" || key == "source");
    let sources = sources.to_string();
    lookup.ask(&lookup.host, "cargo", &sources, || look_up_crate(lookup, &sources).unwrap_or_default())
}

fn look_up_crate(lookup: &Lookup<'_>, settings: &str) -> Option<Vec<String>> {
    if !lookup.may_fetch {
        return None;
    }
    let scratch = lookup.store.scratch().ok()?;
    let home = &scratch.0;
    let manifest = home.join("Cargo.toml");
    std::fs::write(home.join("config.toml"), settings).ok()?;
    std::fs::write(&manifest, PROBE_MANIFEST).ok()?;
    let arguments = ["generate-lockfile", "--manifest-path", manifest.to_str()?];
    lookup.host.run("cargo", &arguments, &[("CARGO_HOME", home.to_str()?)])?;
    Some(registries_used(&lookup.host, home))
}
