//! An agent in one sandbox: its profile, the credential that it gets, and where that may go.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use gabion_base::Result;
use gabion_policy::agent::{self, Credential, Profile};
use gabion_policy::paths::Anchors;
use gabion_policy::{Binding, NetworkRule, Settings};
use gabion_sandbox::config;
use gabion_store::{Launch, Store};
use gabion_survey::scrub::scrub_urls;

use crate::inside_login::InsideLogin;
use crate::settings;
use crate::stored_login::{self, StoredLogin};

mod additions;
mod credential;

/// An agent's profile, with the credential and the network rules that it has in one sandbox.
#[derive(Clone)]
pub struct ConfiguredAgent {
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

impl ConfiguredAgent {
    /// Sets up the agent for the sandbox of `gabion login`, which gets no key.
    pub fn signing_in(mut profile: Profile, login: InsideLogin) -> Result<Self> {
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
            credential: Some((stored_login::secret_name(&profile.name), credential)),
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
    pub fn for_new_sandbox(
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

    /// Returns the login that Gabion holds for the agent, if `secret` is the name of that.
    pub(crate) fn login_named(&self, secret: &str) -> Option<&Arc<StoredLogin>> {
        if stored_login::secret_name(&self.profile.name) == secret { self.login.as_ref() } else { None }
    }
}

impl gabion_sandbox::Agent for ConfiguredAgent {
    fn profile(&self) -> &Profile {
        &self.profile
    }

    fn bindings(&self) -> &[Binding] {
        &self.bindings
    }

    fn allowed(&self) -> &[NetworkRule] {
        &self.allow
    }

    fn denied(&self) -> &[NetworkRule] {
        &self.deny
    }

    fn held_login(&self, secret: &str) -> Option<Arc<dyn gabion_net::Login>> {
        Some(self.login_named(secret)?.clone())
    }

    fn inside_login(&self) -> Option<&agent::Login> {
        self.inside_login.as_ref().map(|login| &login.profile)
    }

    fn change_of_account(&self) -> Option<gabion_base::Error> {
        self.inside_login.as_ref()?.change_of_account()
    }

    fn credential_name(&self) -> Option<String> {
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

    fn lacks_credential(&self) -> bool {
        self.credential.is_none() && !self.has_own_key
    }

    fn without_credential(&self) -> Arc<dyn gabion_sandbox::Agent> {
        Arc::new(Self { bindings: Vec::new(), inside_login: None, ..self.clone() })
    }

    fn add_to_sandbox(&self, store: &Store, config: &mut config::Config) -> Result<()> {
        additions::Setup { config }.add_agent(store, self)
    }
}
