use std::path::Path;

use gabion_base::path_from_env;

use super::read;
use super::tool::{Tools, output};

pub(super) fn urls(tools: &Tools<'_>) -> Vec<String> {
    let home = path_from_env("CARGO_HOME").unwrap_or_else(|| tools.config.home.join(".cargo"));
    let settings: toml::Table = ["config.toml", "config"]
        .iter()
        .find_map(|file| read(home.join(file)).parse().ok().filter(|table: &toml::Table| !table.is_empty()))
        .unwrap_or_default();
    let named = |section: &str, key: &'static str| {
        let entries =
            settings.get(section).and_then(toml::Value::as_table).into_iter().flat_map(toml::Table::values);
        entries.filter_map(move |entry| Some(entry.get(key)?.as_str()?.to_owned()))
    };
    let mut used = registries_used(&home);
    if used.is_empty() {
        used.extend(fetch_default(tools, &settings).iter().flat_map(|urls| urls.lines().map(str::to_owned)));
    }
    named("source", "registry").chain(named("registries", "index")).chain(used).collect()
}

/// Cargo names each index's directory after its host, and keeps there the address of its downloads.
fn registries_used(home: &Path) -> Vec<String> {
    let describe = |directory: std::path::PathBuf| {
        let index: serde_json::Value = serde_json::from_str(&read(directory.join("config.json"))).ok()?;
        let (host, _) = directory.file_name()?.to_str()?.rsplit_once('-')?;
        // An old index is a git repository, whose host has much else.
        if directory.join(".git").exists() {
            return None;
        }
        Some([format!("https://{host}"), index.get("dl")?.as_str()?.to_owned()])
    };
    home.join("registry/index")
        .read_dir()
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| describe(entry.path()))
        .flatten()
        .collect()
}

/// Has a cargo that was never used look up a crate, in a home of its own, and sees where it went.
fn fetch_default(tools: &Tools<'_>, settings: &toml::Table) -> Option<String> {
    let sources: toml::Table = settings
        .iter()
        .filter(|(key, _)| ["http", "source"].contains(&key.as_str()))
        .map(|(key, value)| (key.clone(), value.clone()))
        .collect();
    let sources = sources.to_string();
    tools.remembered("cargo", &sources, |mut cargo| {
        let home = tools.store.cache_file("cargo", std::process::id().to_string().as_bytes());
        let files = [
            ("config.toml", sources.as_str()),
            (
                "Cargo.toml",
                "package.name = 'probe'\nlib.path = 'lib.rs'\ndependencies.libc = '*'\n[workspace]",
            ),
        ];
        if !tools.may_fetch {
            return None;
        }
        std::fs::create_dir(&home).ok()?;
        for (name, content) in files {
            std::fs::write(home.join(name), content).ok()?;
        }
        output(
            cargo
                .arg("generate-lockfile")
                .arg("--manifest-path")
                .arg(home.join("Cargo.toml"))
                .env("CARGO_HOME", &home),
        );
        let urls = registries_used(&home).join("\n");
        let _ = std::fs::remove_dir_all(&home);
        Some(urls)
    })
}
