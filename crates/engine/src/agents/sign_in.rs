//! `gabion login`: runs the agent's own login on the host, in an empty home directory, and takes the tokens from
//! there. So the browser and its call back work as they always do, and the host's own login is never touched.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use gabion_base::{Context, Error, Result, Time, text};
use gabion_policy::agent::{Login, Profile};
use gabion_store::Store;
use serde_json::Value;

use super::login::{Tokens, claims};
use super::{not_installed, program, settings};

/// Beside the variables that any sandbox gets.
const PASSED: [&str; 3] = ["DISPLAY", "SSH_CONNECTION", "WAYLAND_DISPLAY"];
/// The browser gets these back.
const OF_DESKTOP: [&str; 13] = [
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
const LINKED: [&str; 7] =
    [".asdf", ".bun", ".config/mise", ".local/share/mise", ".nvm", ".tool-versions", ".volta"];
const LARGEST_SCRIPT: u64 = 64 << 20;

pub fn sign_in(store: &Store, profile: &Profile, arguments: &[std::ffi::OsString]) -> Result<()> {
    let login = profile.login.as_ref().ok_or_else(|| {
        let key = profile.keys.iter().find_map(|key| key.variable.clone()).unwrap_or("a key".to_owned());
        Error::new(format!("the profile of {} has no login", profile.name)).fix(format!("set {key} instead"))
    })?;
    let program = program(profile).ok_or_else(|| not_installed(profile))?;
    let prefix = login.refresh.as_ref().and_then(|refresh| refresh.client_secret_prefix.as_deref());
    let client_secret = prefix.map(|prefix| find_beside(&program, prefix)).transpose()?;
    let (home, _in_use) = store.login_home()?;
    let signed_in = run(&program, login, arguments, &home).and_then(|()| harvest(profile, login, &home));
    let removed = store.discard(&home).cannot_on("remove", &home).and_then(gabion_store::Discarded::delete);
    let _lock = store.lock_logins()?;
    Tokens { client_secret, ..signed_in? }.save(store, &profile.name).and(removed)
}

fn run(program: &Path, login: &Login, arguments: &[std::ffi::OsString], home: &Path) -> Result<()> {
    let (opener, real_home) = (home.join("bin/xdg-open"), crate::config::home());
    let restore = |name: &&str| match std::env::var_os(name) {
        Some(value) => format!("export {name}='{}'\n", value.to_string_lossy().replace('\'', r"'\''")),
        None => format!("unset {name}\n"),
    };
    let script = format!(
        "#!/bin/sh\n{}cd /\nexec ${{BROWSER:-xdg-open}} \"$@\"\n",
        OF_DESKTOP.iter().map(restore).collect::<String>()
    );
    let prepare = || {
        for inner in ["bin", ".config", ".local/share"] {
            fs::create_dir_all(home.join(inner))?;
        }
        fs::write(&opener, script)
            .and_then(|()| fs::set_permissions(&opener, fs::Permissions::from_mode(0o700)))?;
        let mut present = LINKED.iter().filter(|inner| real_home.join(inner).exists());
        present.try_for_each(|inner| std::os::unix::fs::symlink(real_home.join(inner), home.join(inner)))
    };
    prepare().cannot_on("prepare", home)?;
    for (inner, values) in &login.set {
        let (path, mut table) = (home.join(inner.trim_start_matches("~/")), settings::Table::new());
        settings::set(&mut table, values, &settings::Facts::new());
        let content = settings::write(&path, &table)?;
        path.parent()
            .map_or(Ok(()), fs::create_dir_all)
            .and_then(|()| fs::write(&path, content))
            .cannot_on("write", &path)?;
    }

    let kept = gabion_tiers::view::kept_variables().filter(|(name, _)| !name.starts_with("XDG_"));
    let passed = std::env::vars_os().filter(|(name, _)| {
        name.to_str()
            .is_some_and(|name| PASSED.contains(&name) || name.to_ascii_lowercase().ends_with("_proxy"))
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
    command.status().map(drop).cannot_on("run", program)
}

/// Its exit status says little, since some agents go on to other work after the login.
fn harvest(profile: &Profile, login: &Login, home: &Path) -> Result<Tokens> {
    let file = Value::from(settings::read(&home.join(login.file.trim_start_matches("~/")))?);
    let at = |pointer: &String| match pointer.split_once("/*") {
        Some((table, rest)) => file.pointer(table)?.as_object()?.values().next()?.pointer(rest),
        None => file.pointer(pointer),
    };
    let text_at = |pointer: &String| at(pointer)?.as_str().filter(|text| !text.is_empty()).map(str::to_owned);
    // Without its signature, a token still says who the user is, and proves nothing.
    let harmless = |fact: String| match fact.rsplit_once('.').filter(|_| claims(&fact).is_some()) {
        Some((unsigned, _)) => format!("{unsigned}.unsigned"),
        None => fact,
    };
    let unfinished = || {
        Error::new(format!(
            "the login did not finish: {} left no token in {}",
            profile.command,
            text::escape(&login.file)
        ))
        .fix(format!("try again: gabion login {}", profile.name))
    };
    Ok(Tokens {
        access: text_at(&login.access_token).ok_or_else(unfinished)?,
        refresh: login.refresh_token.as_ref().and_then(text_at),
        expires: login
            .expires
            .as_ref()
            .and_then(at)
            .and_then(Value::as_u64)
            .map(|ms| Time::default().plus(Duration::from_millis(ms))),
        facts: login
            .facts
            .iter()
            .filter_map(|(name, pointer)| Some((name.clone(), harmless(text_at(pointer)?))))
            .collect(),
        ..Tokens::default()
    })
}

/// The word that starts with `prefix` in one of the files beside the program.
fn find_beside(program: &Path, prefix: &str) -> Result<String> {
    let real = program.canonicalize().cannot_on("find", program)?;
    let beside =
        real.parent().and_then(|directory| directory.read_dir().ok()).into_iter().flatten().flatten();
    let mut scripts = beside
        .filter(|entry| entry.metadata().is_ok_and(|about| about.is_file() && about.len() <= LARGEST_SCRIPT));
    let found = scripts.find_map(|entry| {
        let content = fs::read_to_string(entry.path()).ok()?;
        content[content.find(prefix)?..].split(['"', '\'', '`']).next().map(str::to_owned)
    });
    found.ok_or_else(|| {
        Error::new(format!("cannot find what renews a login in the files beside {}", text::path(&real)))
            .fix("install the agent from npm, and put its own directory of programs first on your PATH")
    })
}
