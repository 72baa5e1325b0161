//! Finds agents' profiles, built in or the user's, and their programs.

use std::ffi::OsStr;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use gabion_base::{Error, Result, text};
use gabion_policy::BUILT_IN_AGENTS;
use gabion_policy::agent::{self, Profile};
use gabion_sandbox::config::{self, user_directory};

fn profile_path(home: &Path, name: &str) -> PathBuf {
    user_directory(home).join("agents").join(format!("{name}.toml"))
}

/// Returns the names of all profiles, built in or the user's.
pub fn names() -> Vec<String> {
    let own = gabion_store::names_in(&user_directory(&config::home()).join("agents"));
    let own = own
        .iter()
        .filter_map(|file| file.strip_suffix(".toml"))
        .filter(|name| agent::check_name(name).is_ok());
    let mut names: Vec<String> =
        BUILT_IN_AGENTS.iter().map(|known| known.name).chain(own).map(str::to_owned).collect();
    names.sort_unstable();
    names.dedup();
    names
}

/// Returns the name of the profile that a command's name chooses.
pub fn for_command(command: &OsStr) -> Option<String> {
    let name = Path::new(command).file_name()?.to_str().filter(|name| agent::check_name(name).is_ok())?;
    if let Some(built_in) = BUILT_IN_AGENTS.iter().find(|known| known.command == name) {
        return Some(built_in.name.to_owned());
    }
    if profile_path(&config::home(), name).exists() { Some(name.to_owned()) } else { None }
}

/// Returns the name of an agent's profile, for which the user may have typed the agent's command.
pub fn profile_name(typed: &str) -> String {
    BUILT_IN_AGENTS.iter().find(|known| known.command == typed).map_or(typed, |known| known.name).to_owned()
}

/// Loads the profile of this name.
pub fn profile(name: &str) -> Result<Profile> {
    agent::check_name(name)?;
    let path = profile_path(&config::home(), name);
    let found = Profile::load(name, config::read_settings_file(&path)?.as_deref())
        .map_err(|error| error.at(text::path(&path)))?;
    found.ok_or_else(|| {
        let names = names();
        let fix = match gabion_policy::nearest(name, names.iter().map(String::as_str)) {
            Some(meant) => format!("did you mean {meant}?"),
            None => format!("use {}, or write a profile in {}", names.join(", "), text::path(&path)),
        };
        Error::new(format!("there is no agent called {name}")).fix(fix)
    })
}

/// Finds the agent's program on the host's `PATH`.
pub fn program(profile: &Profile) -> Option<PathBuf> {
    let search_path = std::env::var_os("PATH").unwrap_or_default();
    let mut candidates = std::env::split_paths(&search_path)
        .filter(|path| path.is_absolute())
        .map(|path| path.join(&profile.command));
    candidates.find(|path| {
        path.metadata().is_ok_and(|about| about.is_file() && about.permissions().mode() & 0o111 != 0)
    })
}

/// Like [`program`], but a missing program is an error.
pub fn installed_program(profile: &Profile) -> Result<PathBuf> {
    program(profile).ok_or_else(|| not_installed(profile))
}

pub(crate) fn not_installed(profile: &Profile) -> Error {
    let fix = profile
        .install
        .as_ref()
        .map_or("put it on your PATH".to_owned(), |command| format!("install it: {command}"));
    Error::new(format!("{} is not installed", profile.command)).fix(fix)
}
