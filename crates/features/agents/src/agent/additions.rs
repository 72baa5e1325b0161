//! What the agents add to a sandbox: their programs, settings, history and placeholders.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use gabion_base::{Error, Result};
use gabion_policy::WorkspaceMode;
use gabion_policy::agent::{Credential, Profile};
use gabion_store::Store;
use gabion_view::{WORKSPACE, has_program};

use super::{ConfiguredAgent, kept_variable, path_inside, path_on_host};
use crate::inside_login::InsideLogin;
use crate::profiles::{not_installed, program};
use crate::settings::{self, Facts};
use gabion_sandbox::config::{BROWSER_INSIDE, Config};
use gabion_sandbox::secrets::contains_secret;
use gabion_sandbox::{Agent as _, history};

/// Claude Code remembers an approved key by this many of its last characters.
const PLACEHOLDER_END: usize = 20;

/// Adds an agent to a sandbox's settings.
pub(crate) struct Setup<'a> {
    pub config: &'a mut Config,
}

impl Setup<'_> {
    pub fn add_agent(&mut self, store: &Store, agent: &ConfiguredAgent) -> Result<()> {
        let profile = &agent.profile;
        self.add_agent_program(store, agent);

        let secret = agent.credential.as_ref().and_then(|(name, _)| self.config.secret(name)).cloned();
        let inside_login =
            if self.config.additions.is_build_step { None } else { agent.inside_login.as_ref() };
        let credential = match &agent.credential {
            Some((_, credential)) if secret.is_some() || inside_login.is_some() => Some(credential),
            _ => None,
        };
        if let Some(login) = inside_login {
            self.mount_login(&profile.name, login)?;
        }
        let mut facts = Facts::new();
        if let Some(secret) = &secret
            && let Some(credential) = credential
        {
            if let Some(login) = agent.login_named(&secret.name) {
                facts.extend(login.tokens()?.facts);
            }
            let placeholder = &secret.placeholder;
            facts.insert("placeholder-end".into(), placeholder[placeholder.len() - PLACEHOLDER_END..].into());
            facts.insert("placeholder".into(), placeholder.clone());
            if let Some(variable) = &credential.variable {
                self.config.additions.placeholders.push((variable.clone(), placeholder.clone()));
            }
        }
        facts.insert("workspace".into(), self.agent_directory().to_string_lossy().into_owned());
        if let Some(url) = &agent.base_url {
            facts.insert("base-url".into(), url.clone());
        }

        self.add_agent_variables(profile, credential, &facts);
        self.add_agent_settings(profile, credential, inside_login, &facts)?;
        for path in &profile.history {
            let directory = history::directory(store, self.config, &profile.name, path);
            store.make_history(&directory)?;
            self.config.additions.histories.push((directory, path_inside(&self.config.home, path)));
        }
        Ok(())
    }

    /// Shares the agent's program, and warns if the agent has no program or no credential.
    fn add_agent_program(&mut self, store: &Store, agent: &ConfiguredAgent) {
        let profile = &agent.profile;
        let on_host = match &self.config.launch.program {
            Some(path) if path.0.ends_with(&profile.command) && path.0.is_file() => Some(path.0.clone()),
            _ => program(profile),
        };
        if on_host.is_none() && !self.image_has_program(store, &profile.command) {
            self.config.warnings.push(not_installed(profile));
        } else if agent.lacks_credential() {
            self.config.warnings.extend(missing_credential_warning(store, profile));
        }
        self.config.additions.programs.extend(on_host);
    }

    fn image_has_program(&self, store: &Store, command: &str) -> bool {
        let Some(image) = &self.config.image else { return false };
        store.rooted(&[], &image.layers).is_ok_and(|root| has_program(image, &root, command.as_ref()))
    }

    /// Returns the directory that an agent works in, as the sandbox sees it.
    fn agent_directory(&self) -> &Path {
        match &self.config.image {
            Some(image) => image.directory.as_deref().unwrap_or(WORKSPACE.as_ref()),
            None if self.config.mode() == WorkspaceMode::None => &self.config.home,
            None => &self.config.workspace,
        }
    }

    fn add_agent_variables(&mut self, profile: &Profile, credential: Option<&Credential>, facts: &Facts) {
        for name in profile.pass.iter().chain(&profile.base_url) {
            if let Some(value) = kept_variable(&self.config.launch, name) {
                self.config.additions.variables.push((name.clone(), value));
            }
        }
        for (name, template) in
            profile.env.iter().chain(credential.iter().flat_map(|credential| &credential.env))
        {
            if let Some(value) = settings::fill_in(template, facts) {
                self.config.additions.variables.push((name.clone(), value));
            }
        }
    }

    /// Gives the sandbox the agent's settings files, without credentials and with the profile's values.
    fn add_agent_settings(
        &mut self,
        profile: &Profile,
        credential: Option<&Credential>,
        inside_login: Option<&InsideLogin>,
        facts: &Facts,
    ) -> Result<()> {
        let home = &self.config.home;
        for path in &profile.bring {
            self.config
                .additions
                .host_settings
                .push((path_on_host(profile, &self.config.launch, home, path), path_inside(home, path)));
        }
        let mut files = BTreeMap::new();
        for (path, file) in &profile.files {
            let copy = match settings::copy_without_secrets(
                &path_on_host(profile, &self.config.launch, home, path),
                file,
            ) {
                Ok(copy) => copy,
                Err(error) => {
                    self.config.warnings.push(
                        error.fix(format!("correct it; until then {} runs without it", profile.command)),
                    );
                    settings::Table::new()
                }
            };
            settings::set(files.entry(path).or_insert(copy), &file.set, facts);
        }
        if let Some(credential) = credential {
            for (path, values) in &credential.set {
                settings::set(files.entry(path).or_default(), values, facts);
            }
        }
        if let Some(login) = inside_login {
            files.remove(&login.profile.file);
        }
        for (path, mut values) in files {
            if values.is_empty() {
                continue;
            }
            settings::remove_texts(&mut values, &|_, text| {
                self.config.secrets.iter().any(|secret| contains_secret(text.as_bytes(), secret))
            });
            self.config
                .additions
                .files
                .push((path_inside(home, path), settings::serialize(Path::new(path), &values)?));
        }
        Ok(())
    }

    /// Mounts the file of a login that the agent holds itself, in the way that the agent needs.
    fn mount_login(&mut self, agent: &str, login: &InsideLogin) -> Result<()> {
        if !self.config.is_signing_in {
            self.config.warnings.extend(login.change_of_account());
            login.remember()?;
        }
        self.config.additions.variables.push(("BROWSER".to_owned(), BROWSER_INSIDE.to_owned()));
        let file = path_inside(&self.config.home, &login.profile.file);
        // Claude Code puts a lock beside its directory, and every user of an image can write in `/tmp`.
        let directory = PathBuf::from(format!("/tmp/.gabion-login-{agent}"));
        let mount = if let Some(variable) = &login.profile.directory_variable {
            self.config
                .additions
                .variables
                .push((variable.clone(), directory.to_string_lossy().into_owned()));
            (login.directory.clone(), directory)
        } else if !login.profile.linked {
            (login.directory.join(login.file_name()), file)
        } else if self.config.is_signing_in {
            // Such an agent removes its file before it signs in.
            (login.directory.clone(), file.parent().unwrap_or(&self.config.home).to_owned())
        } else {
            self.config.additions.login_links.push((file, directory.join(login.file_name())));
            (login.directory.clone(), directory)
        };
        self.config.additions.logins.push(mount);
        Ok(())
    }
}

/// Says how the agent can get a credential. Returns `None` if its profile has neither a login nor a key.
fn missing_credential_warning(store: &Store, profile: &Profile) -> Option<Error> {
    if InsideLogin::of(store, profile).is_some_and(|login| login.waits_to_be_carried_over()) {
        let message = format!(
            "only {} itself may hold its login, inside, and you have not agreed to that",
            profile.command
        );
        return Some(
            Error::new(message).fix(format!("run `gabion login {}`, which keeps that login", profile.name)),
        );
    }
    let mut fixes = Vec::new();
    if profile.login.is_some() {
        fixes.push(format!("log in once with `gabion login {}`", profile.name));
    }
    let keys: Vec<&str> = profile.keys.iter().filter_map(|key| key.variable.as_deref()).collect();
    if !keys.is_empty() {
        fixes.push(format!("set {}", keys.join(" or ")));
    }
    if fixes.is_empty() {
        return None;
    }
    let message = format!("{} has no key, and Gabion never uses its login on the host", profile.command);
    Some(Error::new(message).fix(fixes.join(", or ")))
}
