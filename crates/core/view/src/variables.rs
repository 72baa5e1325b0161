//! Chooses the host's variables that a sandbox gets, and takes the credentials out of their values.

use std::ffi::{OsStr, OsString};
use std::path::Path;

use gabion_policy::secret_contents;
use gabion_survey::scrub::{is_secret_key, scrub_flags, scrub_urls};

use crate::host_list::{HOST_LIST, matches_any, names_toolchain};
use crate::{View, dotfiles, tools};

/// Variables that name a package mirror. They are passed with any login taken out.
#[rustfmt::skip]
pub(crate) const MIRRORS: &[&str] = &[
    "CONDA_CHANNELS", "CONDA_CHANNEL_ALIAS", "COREPACK_NPM_REGISTRY", "GH_HOST", "GOPROXY", "HF_ENDPOINT",
    "NPM_CONFIG_REGISTRY", "PIP_EXTRA_INDEX_URL", "PIP_INDEX_URL", "UV_DEFAULT_INDEX", "UV_EXTRA_INDEX_URL", "UV_INDEX",
    "UV_INDEX_URL", "YARN_NPM_REGISTRY_SERVER", "YARN_REGISTRY", "npm_config_registry",
];
/// No token is shorter than this, so a value with no such run of letters and digits is not searched for one.
const MIN_TOKEN_LENGTH: usize = 16;

/// Whether a variable decides what a sandbox gets of the host. A sandbox keeps those from one start to the next.
pub fn is_kept_variable(name: &str, value: &OsStr) -> bool {
    let list = &*HOST_LIST;
    let mut locations = list.managers.iter().chain(&list.caches).flat_map(|location| &location.moved_by);
    let groups: [&[&str]; 8] = [
        &list.plain_variables,
        &list.sdk_variables,
        &list.library_variables,
        &list.program_variables,
        dotfiles::SETTINGS_VARIABLES,
        dotfiles::CA_VARIABLES,
        MIRRORS,
        &["HOME", "USER"],
    ];
    groups.iter().any(|group| matches_any(group, name))
        || locations.any(|(variable, _)| *variable == name)
        || tools::XDG_DIRECTORIES.iter().any(|(variable, _)| *variable == name)
        || holds_flags(name)
        || names_toolchain(name, value)
}

/// Returns the variables for which [`is_kept_variable`] holds, sorted by name, with no credentials in their values.
pub fn kept_variables() -> Vec<(String, OsString)> {
    let mut kept = Vec::new();
    for (name, value) in std::env::vars_os() {
        if let Ok(name) = name.into_string()
            && is_kept_variable(&name, &value)
            && let Some(value) = without_credentials(&name, value)
        {
            kept.push((name, value));
        }
    }
    kept.sort_unstable();
    kept
}

/// A pattern such as `CMAKE_*` must not bring a `CMAKE_SIGNING_KEY`.
fn holds_flags(name: &str) -> bool {
    let patterns = &HOST_LIST.flag_variables;
    patterns.contains(&name) || (matches_any(patterns, name) && !is_secret_key(name) && !name.contains("KEY"))
}

/// Returns `None` if the variable cannot be passed safely.
fn without_credentials(name: &str, value: OsString) -> Option<OsString> {
    if MIRRORS.contains(&name) {
        return Some(scrub_urls(value.to_str()?).into());
    }
    if !holds_flags(name) {
        return Some(value);
    }
    let mut flags = value.to_str()?;
    // What follows is the variables of the command line of some `make` that runs Gabion.
    if name == "MAKEFLAGS" {
        flags = flags.split(" -- ").next().unwrap_or_default();
    }
    let value = scrub_flags(flags)?;
    let may_have_token = value
        .split(|character: char| !character.is_ascii_alphanumeric())
        .any(|run| run.len() >= MIN_TOKEN_LENGTH);
    if may_have_token && !secret_contents::find(Path::new(name), value.as_bytes()).is_empty() {
        return None;
    }
    Some(value.into())
}

/// Whether a variable of flags names a file of the host that the sandbox cannot see. Every program that obeys it would then fail,
/// as Node does with the `--require` that an editor sets for its debugger.
pub(crate) fn names_unseen_file(view: &View, name: &str, value: &OsStr) -> bool {
    if !holds_flags(name) {
        return false;
    }
    let value = value.to_string_lossy();
    // A path with spaces is quoted, or is in a `file:` URL.
    for word in value.split(['"', '\'']).chain(value.split([' ', '=', ':', ',', '"', '\''])) {
        if word.starts_with('/')
            && let Ok(file) = Path::new(&word.replace("%20", " ")).canonicalize()
            && file.is_file()
            && (view.share_showing(&file).is_none() || view.hides(&file))
        {
            return true;
        }
    }
    false
}
