//! An agent in one sandbox: its profile, the credential that it gets, and where that may go.

mod additions;
mod credential;
pub(crate) mod history;
mod inside_login;
pub mod login;
mod settings;
mod sign_in;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use gabion_base::{Error, Result, text};
use gabion_policy::agent::{self, Credential, Profile};
use gabion_policy::paths::Anchors;
use gabion_policy::{BUILT_IN_AGENTS, Binding, NetworkRule, Settings};
use gabion_store::{Launch, Store};
use gabion_survey::scrub::scrub_urls;

use crate::config::{self, Config, user_directory};
use login::{InsideLogin, StoredLogin};

/// What an agent is given for a browser. The supervisor sees the address in the record of that program's start.
pub(crate) const BROWSER_INSIDE: &str = "/bin/true";

/// An agent's profile, with the credential and the network rules that it has in one sandbox.
pub struct Agent {
    pub profile: Profile,
    /// The credential that the agent gets, with the name of its secret.
    credential: Option<(String, Credential)>,
    login: Option<Arc<StoredLogin>>,
    /// The login whose tokens are in the sandbox, if that is the agent's credential.
    inside_login: Option<InsideLogin>,
    /// The address of the agent's server, if that is not the vendor's.
    base_url: Option<String>,
    /// Whether the user has passed a key in with `-e`.
    has_own_key: bool,
    pub(crate) bindings: Vec<Binding>,
    pub(crate) allow: Vec<NetworkRule>,
    pub(crate) deny: Vec<NetworkRule>,
}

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

fn not_installed(profile: &Profile) -> Error {
    let fix = profile
        .install
        .as_ref()
        .map_or("put it on your PATH".to_owned(), |command| format!("install it: {command}"));
    Error::new(format!("{} is not installed", profile.command)).fix(fix)
}

/// Returns a variable that the launch has recorded, unless it is empty.
fn kept_variable(launch: &Launch, name: &str) -> Option<String> {
    let value = launch
        .environment
        .iter()
        .find_map(|entry| entry.as_bytes().strip_prefix(name.as_bytes())?.strip_prefix(b"="));
    String::from_utf8(value?.to_vec()).ok().filter(|value| !value.is_empty())
}

/// Returns a variable of this process without the credentials of any URL in it, unless it is empty.
fn host_variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty()).map(|value| scrub_urls(&value))
}

fn origin_of(url: &str) -> String {
    let parts: Vec<&str> = url.splitn(4, '/').take(if url.contains("://") { 3 } else { 1 }).collect();
    parts.join("/")
}

fn parse_rules(rules: &[String]) -> Result<Vec<NetworkRule>> {
    rules.iter().map(|rule| NetworkRule::parse(rule)).collect()
}

/// Resolves a path of a profile as the sandbox sees it.
fn path_inside(home: &Path, path: &str) -> PathBuf {
    Anchors { base: Path::new("/"), home }.resolve(path)
}

/// Resolves a path of a profile on the host, where a variable may have moved its directory.
fn path_on_host(profile: &Profile, launch: &Launch, home: &Path, path: &str) -> PathBuf {
    let moved = profile.moved_by.iter().find_map(|(usual, variable)| {
        Some(PathBuf::from(kept_variable(launch, variable)?).join(Path::new(path).strip_prefix(usual).ok()?))
    });
    moved.filter(|path| path.is_absolute()).unwrap_or_else(|| path_inside(home, path))
}

/// Returns the address of the server that one of the agent's settings files on the host names.
fn base_url_in_files(profile: &Profile, launch: &Launch) -> Option<String> {
    for (path, file) in &profile.files {
        if let Some(pointer) = &file.base_url
            && let Ok(table) = settings::read(&path_on_host(profile, launch, &config::home(), path))
            && let Some(serde_json::Value::String(url)) = serde_json::Value::from(table).pointer(pointer)
            && !url.is_empty()
        {
            return Some(scrub_urls(url));
        }
    }
    None
}

impl Config {
    /// Returns the profiles of the logins whose tokens are in the sandbox.
    pub(crate) fn inside_logins(&self) -> impl Iterator<Item = &agent::Login> {
        self.agents.iter().flat_map(|agent| &agent.inside_login).map(|login| &login.profile)
    }

    /// Returns a warning for each login that may be of another account at the end of a run. The next start warns again.
    pub(crate) fn changes_of_account(&self) -> Vec<Error> {
        if self.is_signing_in {
            return Vec::new();
        }
        let logins = self.agents.iter().flat_map(|agent| &agent.inside_login);
        logins.filter_map(InsideLogin::change_of_account).collect()
    }
}

impl Agent {
    /// Sets up the agent for the sandbox of `gabion login`, which gets no key.
    pub(crate) fn signing_in(mut profile: Profile, login: InsideLogin) -> Result<Self> {
        let mut credential = login.profile.credential.clone();
        credential.env.extend(login.profile.env.clone());
        credential.set.extend(login.profile.set.clone());
        profile.history.clear();
        Self::with_login_inside(profile, credential, login, None)
    }

    /// Sets up an agent that holds its login itself.
    ///
    /// The gateway opens TLS only to those hosts whose requests the login's own rules limit, so most of the agent's traffic
    /// reaches its vendor untouched.
    fn with_login_inside(
        profile: Profile,
        credential: Credential,
        login: InsideLogin,
        base_url: Option<String>,
    ) -> Result<Self> {
        let mut written = profile.allow.clone();
        if let Some(refresh) = &login.profile.refresh {
            written.push(refresh.rule()?);
        }
        let hosts = match &base_url {
            Some(url) => vec![origin_of(url)],
            None => {
                written.extend(credential.allow.iter().cloned());
                credential.hosts.as_ref().unwrap_or(&profile.hosts).clone()
            }
        };
        let allow = agent::rules_for(hosts.iter(), written.iter())?;
        let mut deny = parse_rules(&profile.deny)?;
        deny.retain(|rule| !matches!(rule, NetworkRule::Request(_)));
        Ok(Self {
            credential: Some((login::secret_name(&profile.name), credential)),
            profile,
            login: None,
            inside_login: Some(login),
            base_url,
            has_own_key: false,
            bindings: Vec::new(),
            allow,
            deny,
        })
    }

    /// Sets up the agent of a new sandbox. It records in `launch` what was chosen, so that no later start sends a key
    /// elsewhere.
    pub(crate) fn for_new_sandbox(
        store: &Store,
        mut profile: Profile,
        settings: &Settings,
        launch: &mut Launch,
    ) -> Result<Self> {
        for name in profile.pass.iter().chain(&profile.base_url).chain(profile.moved_by.values()) {
            if let Some(value) = host_variable(name) {
                launch.environment.push(config::assignment(name, value.as_ref()));
            }
        }
        if let Some(url) = base_url_in_files(&profile, launch)
            && let Some(variable) = &profile.base_url
            && host_variable(variable).is_none()
        {
            launch.environment.push(config::assignment(variable, url.as_ref()));
            // Such a file has that server's own key too, which is not copied. The vendor's login is no stand-in.
            profile.login = None;
        }
        let agent = Self::new(store, profile, settings, launch, None)?;
        if agent.base_url.is_some() {
            let chosen = agent.credential.as_ref().map(|(name, _)| name.clone());
            launch.credentials.insert(agent.profile.name.clone(), chosen);
        }
        Ok(agent)
    }

    /// Describes the credential that the agent has a placeholder for, unless the user has bound that.
    pub fn credential_name(&self) -> Option<String> {
        let Binding { name, host, port, is_plain, .. } = self.bindings.first()?;
        let credential = match self.login_named(name) {
            Some(_) => format!("your {} login", self.profile.name),
            None => name.clone(),
        };
        if self.base_url.is_none() {
            return Some(credential);
        }
        let transport = if *is_plain { ", over plain HTTP" } else { "" };
        Some(format!("{credential} at {}{transport}", host.with_port(*port)))
    }

    /// Returns whether the tokens of the agent's login are in the sandbox.
    pub fn has_login_inside(&self) -> bool {
        self.inside_login.is_some()
    }

    /// Takes the credential away, for a sandbox that runs no program.
    pub(crate) fn drop_credential(&mut self) {
        self.bindings.clear();
        self.inside_login = None;
    }

    pub fn lacks_credential(&self) -> bool {
        self.credential.is_none() && !self.has_own_key
    }

    /// Returns the login that Gabion holds for the agent, if `secret` is the name of that.
    pub(crate) fn login_named(&self, secret: &str) -> Option<&Arc<StoredLogin>> {
        if login::secret_name(&self.profile.name) == secret { self.login.as_ref() } else { None }
    }

    /// Returns whether the agent asks `host` for its tokens.
    pub(crate) fn is_login_host(&self, host: &gabion_policy::Host) -> bool {
        let Some(login) = &self.profile.login else { return false };
        let Some(refresh) = &login.refresh else { return false };
        refresh.url.split('/').nth(2) == Some(host.to_string().as_str())
    }
}
