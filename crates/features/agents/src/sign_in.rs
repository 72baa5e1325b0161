//! `gabion login`, for a login that Gabion may hold: runs the agent's own login on the host, in an empty home directory, and takes
//! the token from there. So the browser and its call back work as they always do, and the host's own login is never touched.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Stdio};

use gabion_base::{Context, Error, Result, text};
use gabion_policy::agent::{Login, Profile};
use gabion_store::Store;
use serde_json::Value;

use crate::profiles::installed_program;
use crate::settings;
use crate::stored_login::Tokens;

/// The variables that the agent gets beside those that any sandbox gets.
const PASSED_VARIABLES: [&str; 3] = ["DISPLAY", "SSH_CONNECTION", "WAYLAND_DISPLAY"];
/// The browser gets these back.
const DESKTOP_VARIABLES: [&str; 13] = [
    "BROWSER",
    "DBUS_SESSION_BUS_ADDRESS",
    "HOME",
    "KDE_SESSION_VERSION",
    "PATH",
    "XAUTHORITY",
    "XDG_CACHE_HOME",
    "XDG_CONFIG_HOME",
    "XDG_CURRENT_DESKTOP",
    "XDG_DATA_DIRS",
    "XDG_DATA_HOME",
    "XDG_RUNTIME_DIR",
    "XDG_SESSION_TYPE",
];
/// What the shims of version managers need in order to find the agent.
const VERSION_MANAGER_PATHS: [&str; 7] =
    [".asdf", ".bun", ".config/mise", ".local/share/mise", ".nvm", ".tool-versions", ".volta"];

/// Runs the agent's login, and stores the tokens that it leaves.
pub fn sign_in(store: &Store, profile: &Profile, arguments: &[std::ffi::OsString]) -> Result<()> {
    let login = profile.login.as_ref().ok_or_else(|| {
        let key = profile.keys.iter().find_map(|key| key.variable.clone()).unwrap_or("a key".to_owned());
        Error::new(format!("the profile of {} has no login", profile.name)).fix(format!("set {key} instead"))
    })?;
    let program = installed_program(profile)?;
    let (home, _in_use) = store.login_home()?;
    let tokens =
        run_login(&program, login, arguments, &home).and_then(|()| read_tokens(profile, login, &home));
    let removed = store.discard(&home).cannot_on("remove", &home).and_then(gabion_store::Discarded::delete);
    let _lock = store.lock_logins()?;
    tokens?.save(store, &profile.name)?;
    removed
}

/// Returns a script that opens the user's browser with the desktop's own variables.
fn opener_script() -> String {
    let mut script = "#!/bin/sh\n".to_owned();
    for name in DESKTOP_VARIABLES {
        script += &match std::env::var_os(name) {
            Some(value) => format!("export {name}='{}'\n", value.to_string_lossy().replace('\'', r"'\''")),
            None => format!("unset {name}\n"),
        };
    }
    script + "cd /\nexec ${BROWSER:-xdg-open} \"$@\"\n"
}

/// Fills the empty home directory with the script `opener`, and with links for version managers.
fn prepare_home(home: &Path, opener: &Path) -> std::io::Result<()> {
    for directory in ["bin", ".config", ".local/share"] {
        fs::create_dir_all(home.join(directory))?;
    }
    fs::write(opener, opener_script())?;
    fs::set_permissions(opener, fs::Permissions::from_mode(0o700))?;
    let real_home = gabion_sandbox::config::home();
    for path in VERSION_MANAGER_PATHS {
        if real_home.join(path).exists() {
            std::os::unix::fs::symlink(real_home.join(path), home.join(path))?;
        }
    }
    Ok(())
}

/// Writes the settings files that the profile asks for during a login.
fn write_login_settings(login: &Login, home: &Path) -> Result<()> {
    for (written, values) in &login.set {
        let path = home.join(written.trim_start_matches("~/"));
        let mut table = settings::Table::new();
        settings::set(&mut table, values, &settings::Facts::new());
        let content = settings::serialize(&path, &table)?;
        if let Some(parent) = path.parent() {
            fs::create_dir_all(parent).cannot_on("write", &path)?;
        }
        fs::write(&path, content).cannot_on("write", &path)?;
    }
    Ok(())
}

fn run_login(program: &Path, login: &Login, arguments: &[std::ffi::OsString], home: &Path) -> Result<()> {
    let opener = home.join("bin/xdg-open");
    prepare_home(home, &opener).cannot_on("prepare", home)?;
    write_login_settings(login, home)?;

    let kept = gabion_view::kept_variables().into_iter().filter(|(name, _)| !name.starts_with("XDG_"));
    let passed = std::env::vars_os().filter(|(name, _)| {
        name.to_str().is_some_and(|name| {
            PASSED_VARIABLES.contains(&name) || name.to_ascii_lowercase().ends_with("_proxy")
        })
    });
    let search_path =
        [home.join("bin").into_os_string(), std::env::var_os("PATH").unwrap_or_default()].join(":".as_ref());
    let mut command = Command::new(program);
    command
        .args(&login.arguments)
        .args(arguments)
        .current_dir(home)
        .env_clear()
        .envs(kept)
        .envs(passed)
        .envs(&login.env);
    // With a keyring in reach, an agent would put the tokens in the place of the host's.
    command
        .env("HOME", home)
        .env("PATH", search_path)
        .env("BROWSER", &opener)
        .env("DBUS_SESSION_BUS_ADDRESS", "disabled:");
    gabion_jail::sys::restore_default_action(nix::libc::SIGCHLD);
    // The exit status says little, since some agents go on to other work after the login.
    command.status().cannot_on("run", program)?;
    Ok(())
}

fn read_tokens(profile: &Profile, login: &Login, home: &Path) -> Result<Tokens> {
    let file = Value::from(settings::read(&home.join(login.file.trim_start_matches("~/")))?);
    Tokens::in_file(&file, login).ok_or_else(|| unfinished(profile))
}

/// Returns the error for a login that has left no token.
pub fn unfinished(profile: &Profile) -> Error {
    let file = profile.login.as_ref().map(|login| text::escape(&login.file)).unwrap_or_default();
    Error::new(format!("the login did not finish: {} left no token in {file}", profile.command))
        .fix(format!("try again: gabion login {}", profile.name))
}

/// If there is no browser, the user still has the address that the agent prints.
pub fn open_in_browser(url: &str) {
    let mut command = Command::new("/bin/sh");
    command.args(["-c", "${BROWSER:-xdg-open} \"$1\" &", "sh", url]).current_dir("/");
    let _ = command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).status();
}
