//! Chooses which key or login an agent gets, and which hosts that may go to.

use std::sync::Arc;

use gabion_base::Result;
use gabion_policy::agent::{Credential, Profile};
use gabion_policy::{Binding, NetworkRule, Settings};
use gabion_store::{Launch, Store};

use super::{ConfiguredAgent, host_variable, kept_variable, origin_of, parse_rules};
use crate::inside_login::InsideLogin;
use crate::stored_login::{self, StoredLogin};
use gabion_sandbox::messages::CarriedSecrets;

/// A credential, with the name of the secret that holds it.
type NamedCredential = (String, Credential);

impl ConfiguredAgent {
    /// Sets up an agent as `launch` has recorded it. `carried` is of the running sandbox that this one takes over from.
    pub fn new(
        store: &Store,
        profile: Profile,
        settings: &Settings,
        launch: &Launch,
        carried: Option<&CarriedSecrets>,
    ) -> Result<Self> {
        let base_url = base_url(&profile, settings, launch);
        let sources =
            CredentialSources { profile: &profile, settings, launch, carried, base_url: base_url.as_deref() };
        let has_own_key = sources.has_own_key();
        let mut login = None;
        let mut inside_login = None;
        if !has_own_key {
            login = StoredLogin::find(store, &profile).map(Arc::new);
            let is_users_own =
                launch.ancestors.is_empty() && launch.service.is_none() && launch.mcp_server.is_none();
            if is_users_own {
                inside_login = InsideLogin::of(store, &profile).filter(InsideLogin::exists);
            }
        }
        let credential = sources.choose(has_own_key, login.is_some() || inside_login.is_some());
        if let Some((name, credential)) = &credential
            && *name == stored_login::secret_name(&profile.name)
            && let Some(inside_login) = inside_login
        {
            return Self::with_login_inside(profile, credential.clone(), inside_login, base_url);
        }

        let mut bindings = Vec::new();
        let mut written_allow = profile.allow.clone();
        if let Some((name, credential)) = &credential
            && !sources.is_bound_by_user(name)
        {
            bindings = sources.bindings_for(name, credential)?;
            if base_url.is_none() {
                written_allow.extend(credential.allow.iter().cloned());
            }
        } else if has_own_key || (credential.is_none() && base_url.is_some()) {
            for binding in sources.bindings_for("its key", &Credential::default())? {
                written_allow.push(binding.rule().to_string());
            }
        }
        let mut allow = parse_rules(&written_allow)?;
        let mut deny = parse_rules(&profile.deny)?;
        // Rules on requests guard a secret, and would have the gateway open TLS for nothing without one.
        if credential.is_none() {
            allow.retain(|rule| !matches!(rule, NetworkRule::Request(_)));
            deny.retain(|rule| !matches!(rule, NetworkRule::Request(_)));
        }
        Ok(Self {
            profile,
            credential,
            login,
            inside_login: None,
            base_url,
            has_own_key,
            bindings,
            allow,
            deny,
        })
    }
}

/// Returns the address of the agent's server, if `--env` or a recorded variable has moved that.
fn base_url(profile: &Profile, settings: &Settings, launch: &Launch) -> Option<String> {
    let name = profile.base_url.as_ref()?;
    let given = settings.env.iter().rfind(|variable| variable.name == *name);
    given.and_then(|variable| variable.value.clone()).or_else(|| kept_variable(launch, name))
}

/// All that has a say in which credential an agent gets.
struct CredentialSources<'a> {
    profile: &'a Profile,
    settings: &'a Settings,
    launch: &'a Launch,
    carried: Option<&'a CarriedSecrets>,
    base_url: Option<&'a str>,
}

impl CredentialSources<'_> {
    /// Takes the first of these that there is: a key that the user has bound to the agent's host, a key with a
    /// `--secret-from`, a login or a key in the environment, and a key that the user has bound to another host.
    fn choose(&self, has_own_key: bool, has_login: bool) -> Option<NamedCredential> {
        if let Some(key) = self.keys().find(|(name, key)| self.is_bound_to_agents_host(name, key)) {
            return Some(key);
        }
        let unbound_keys = || self.keys().filter(|(name, _)| !has_own_key && !self.is_bound_by_user(name));
        if let Some(key) = unbound_keys().find(|(name, _)| self.has_source(name)) {
            return Some(key);
        }
        let login_name = stored_login::secret_name(&self.profile.name);
        let login = match &self.profile.login {
            Some(login) if has_login && self.may_be_sent(&login_name) => {
                Some((login_name, login.credential.clone()))
            }
            _ => None,
        };
        let ambient_key = unbound_keys().find(|(name, _)| self.is_set(name) && self.may_be_sent(name));
        // A key in the environment is often there for other programs, unless it comes with a server of its own.
        let found = if self.base_url.is_some() { ambient_key.or(login) } else { login.or(ambient_key) };
        found.or_else(|| self.keys().find(|(name, _)| self.is_bound_by_user(name)))
    }

    /// Returns the profile's keys, each under the name of its variable.
    fn keys(&self) -> impl Iterator<Item = NamedCredential> {
        self.profile.keys.iter().filter_map(|key| Some((key.variable.clone()?, key.clone())))
    }

    /// Binds the secret `name` to the server that the agent was moved to, or else to the credential's usual hosts.
    fn bindings_for(&self, name: &str, credential: &Credential) -> Result<Vec<Binding>> {
        if let Some(url) = self.base_url
            && let Some(variable) = &self.profile.base_url
        {
            return Ok(vec![Binding::new(name, &origin_of(url)).map_err(|error| error.at(variable))?]);
        }
        let hosts = credential.hosts.as_ref().unwrap_or(&self.profile.hosts);
        hosts.iter().map(|host| Binding::new(name, host)).collect()
    }

    /// Returns whether the user has passed the value of one of the agent's keys in with `--env`.
    fn has_own_key(&self) -> bool {
        self.keys().any(|(name, _)| {
            let given = self.settings.env.iter().rfind(|variable| variable.name == name);
            let is_passed =
                given.is_some_and(|given| given.value.is_some() || host_variable(&name).is_some());
            is_passed && !self.is_bound_by_user(&name)
        })
    }

    fn is_bound_by_user(&self, name: &str) -> bool {
        self.settings.secrets.iter().any(|binding| binding.name == name)
    }

    fn is_bound_to_agents_host(&self, name: &str, key: &Credential) -> bool {
        let Ok(bindings) = self.bindings_for(name, key) else { return false };
        bindings.iter().any(|wanted| {
            // The user's own key for a host that the agent only calls at is not the agent's.
            let is_agents_host = self.base_url.is_some() || !self.profile.restricts_requests_to(wanted);
            is_agents_host
                && self
                    .settings
                    .secrets
                    .iter()
                    .any(|given| given.name == name && given.rule() == wanted.rule())
        })
    }

    fn has_source(&self, name: &str) -> bool {
        self.settings.secret_sources.iter().any(|secret| secret.name == name)
    }

    /// Returns whether the key has a value. One in the host's environment does not count if that environment now names
    /// another server than the launch has recorded.
    fn is_set(&self, name: &str) -> bool {
        if let Some(carried) = self.carried {
            return carried.secret(name).is_some();
        }
        let is_for_another_server = self.profile.base_url.as_ref().is_some_and(|variable| {
            host_variable(variable).is_some_and(|url| Some(url) != kept_variable(self.launch, variable))
        });
        host_variable(name).is_some() && !is_for_another_server
    }

    /// Returns false if the sandbox's first start has recorded another choice for this agent.
    fn may_be_sent(&self, name: &str) -> bool {
        self.launch.credentials.get(&self.profile.name).is_none_or(|chosen| chosen.as_deref() == Some(name))
    }
}
