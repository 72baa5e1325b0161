//! Reads Gabion's own environment: where the user's directories are, and which variables a restart needs.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use gabion_base::path_from_env;
use gabion_policy::paths::normalize;
use gabion_policy::{Settings, Source};
use gabion_store::Store;

/// Returns `NAME=VALUE`.
pub fn assignment(name: &str, value: &OsStr) -> OsString {
    [name.as_ref(), "=".as_ref(), value].into_iter().collect()
}

/// Returns the variables that `-e NAME` passes on, and the proxies. They may hold credentials, so they are handed
/// from one supervisor to the next, and never stored.
pub(crate) fn carried_variables(settings: &Settings) -> Vec<OsString> {
    let mut carried = Vec::new();
    for (name, value) in std::env::vars_os() {
        if let Some(name) = name.to_str()
            && is_carried(settings, name)
        {
            carried.push(assignment(name, &value));
        }
    }
    carried
}

fn is_carried(settings: &Settings, name: &str) -> bool {
    // The gateway's MCP servers start later, and look for their variables and secrets then.
    let is_needed_by_server = settings.granted_servers().any(|server| {
        passes_variable(&server.settings, name) || has_secret_in_variable(&server.settings, name)
    });
    passes_variable(settings, name) || is_needed_by_server || name.to_ascii_lowercase().ends_with("_proxy")
}

fn passes_variable(settings: &Settings, name: &str) -> bool {
    settings.env.iter().any(|variable| variable.name == name && variable.value.is_none())
}

fn has_secret_in_variable(settings: &Settings, name: &str) -> bool {
    settings.secrets.iter().any(|secret| secret.name == name)
        || settings
            .secret_sources
            .iter()
            .any(|secret| matches!(&secret.source, Source::Variable(variable) if variable == name))
}

/// Returns `$HOME`, or a stand-in if that is unset or is `/`.
pub fn home() -> PathBuf {
    match path_from_env("HOME").map(|home| normalize(&home)) {
        Some(home) if home != Path::new("/") => home,
        _ => "/home/user".into(),
    }
}

/// Returns the home directory with its symbolic links resolved.
pub(crate) fn real_home() -> PathBuf {
    let home = home();
    home.canonicalize().unwrap_or(home)
}

/// Returns the directory of the user's `config.toml` and agent profiles.
pub fn user_directory(home: &Path) -> PathBuf {
    path_from_env("XDG_CONFIG_HOME").unwrap_or_else(|| home.join(".config")).join("gabion")
}

/// Returns the directories of Gabion's own state and settings.
pub(super) fn private_directories(store: &Store, home: &Path) -> Vec<PathBuf> {
    let mut directories = Vec::new();
    for path in [Store::usual_location(), Some(user_directory(home))].into_iter().flatten() {
        directories.push(path.canonicalize().unwrap_or(path));
    }
    directories.push(store.path().to_owned());
    directories
}
