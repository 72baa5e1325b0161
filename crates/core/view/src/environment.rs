//! Builds the command's environment: a clean one, with what tools need in order to find their files and mirrors.

use std::collections::BTreeMap;
use std::ffi::OsString;

use gabion_policy::{NetworkRule, Preset};

use crate::variables::{self, MIRRORS, kept_variables};
use crate::{DEFAULT_PATH, Request, View, certificates, dotfiles};

/// Variables that turn off retries, each with the preset that allows its tool's registry. These tools would retry a
/// refused connection for up to a minute.
const RETRY_VARIABLES: [(Preset, &str); 4] = [
    (Preset::Cargo, "CARGO_NET_RETRY"),
    (Preset::Npm, "npm_config_fetch_retries"),
    (Preset::Pip, "PIP_RETRIES"),
    (Preset::Pip, "UV_HTTP_RETRIES"),
];
/// npm looks for a newer npm once a week, and so would in every new sandbox, where that shows as a blocked host.
const NPM_UPDATE_CHECK: &str = "npm_config_update_notifier";
/// Of the host's variables, an image gets only these and the mirrors.
const PASSED_TO_IMAGE: [&str; 5] = ["CI", "COLORTERM", "NO_COLOR", "TERM", "TZ"];

/// Returns the environment as `NAME=VALUE` entries. Each step overrides the ones before it.
pub(crate) fn build(request: &Request<'_>, view: &View) -> Vec<OsString> {
    let mut builder = EnvironmentBuilder { request, view, variables: BTreeMap::new() };
    builder.set("PATH", DEFAULT_PATH);
    builder.add_host_variables();
    if view.outer.as_ref().is_some_and(|(root, _)| root != request.workspace) {
        builder.set("GIT_DISCOVERY_ACROSS_FILESYSTEM", "1");
    }
    builder.add_account_and_image_variables();
    builder.set("GABION_SANDBOX", request.name);
    if request.runs_linux_programs() {
        builder.add_certificate_variables();
        builder.set_all(&request.additions.variables);
        builder.add_package_manager_settings();
        builder.add_git_settings();
    }
    builder.set_all(&request.additions.addresses);
    builder.set_all(&request.additions.placeholders);
    builder.add_user_variables();
    builder.extend_search_path();
    builder
        .variables
        .into_iter()
        .map(|(name, value)| OsString::from_iter([name.into(), "=".into(), value]))
        .collect()
}

struct EnvironmentBuilder<'a> {
    request: &'a Request<'a>,
    view: &'a View,
    variables: BTreeMap<String, OsString>,
}

impl<'a> EnvironmentBuilder<'a> {
    fn set(&mut self, name: &str, value: impl Into<OsString>) {
        self.variables.insert(name.to_owned(), value.into());
    }

    fn set_all(&mut self, variables: &[(String, String)]) {
        for (name, value) in variables {
            self.set(name, value);
        }
    }

    /// Returns the value that the image's configuration gives a variable.
    fn image_value(&self, name: &str) -> Option<&'a str> {
        let image = self.view.image.as_ref()?;
        image.base.environment.iter().find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='))
    }

    fn add_host_variables(&mut self) {
        let request = self.request;
        let has_host_tools = self.view.image.is_none() && request.runs_linux_programs();
        for (name, value) in kept_variables() {
            let name = name.as_str();
            if (has_host_tools && !variables::names_unseen_file(self.view, name, &value))
                || (MIRRORS.contains(&name) && request.runs_linux_programs())
                || (PASSED_TO_IMAGE.contains(&name) && request.is_personal())
            {
                self.set(name, value);
            }
        }
        // The record of what the user trusts names all of their projects, so it stays outside. In here, a project's settings can
        // do nothing that its commands cannot.
        if has_host_tools && self.view.has_mise() {
            self.set("MISE_TRUSTED_CONFIG_PATHS", "/");
        }
    }

    fn add_account_and_image_variables(&mut self) {
        let view = self.view;
        if let Some(image) = &view.image {
            self.set("HOME", &image.home);
            for (name, value) in image.base.environment.iter().filter_map(|entry| entry.split_once('=')) {
                self.set(name, value);
            }
        } else {
            self.set("HOME", self.request.home);
            self.set("USER", &view.user);
            self.set("LOGNAME", &view.user);
        }
    }

    fn add_certificate_variables(&mut self) {
        let has_shared_bundle = self.view.image.as_ref().is_some_and(|image| image.host_names_certificates);
        for name in dotfiles::CA_VARIABLES.iter().chain(&certificates::EXTRA_CA_VARIABLES) {
            if self.request.authority.is_some() {
                self.set(name, certificates::BUNDLE);
            } else if has_shared_bundle && self.image_value(name).is_none() {
                self.set(name, certificates::SHARED_BUNDLE);
            }
        }
    }

    fn add_package_manager_settings(&mut self) {
        for (preset, name) in RETRY_VARIABLES {
            // A rule that is no preset might allow the registry too.
            let is_other_preset =
                |rule: &NetworkRule| matches!(rule, NetworkRule::Preset(other) if *other != preset);
            if self.image_value(name).is_none() && self.request.settings.allow.iter().all(is_other_preset) {
                self.set(name, "0");
            }
        }
        if self.image_value(NPM_UPDATE_CHECK).is_none() {
            self.set(NPM_UPDATE_CHECK, "false");
        }
    }

    /// Configures git through `GIT_CONFIG_COUNT`, as git-config(1) describes, after any entries that the image has.
    fn add_git_settings(&mut self) {
        let request = self.request;
        let has_image = self.view.image.is_some();
        // The signing key is hidden.
        let mut settings = vec![("commit.gpgSign", "false"), ("tag.gpgSign", "false")];
        // When root starts the sandbox, and in an image, files have another owner than git remembers.
        if request.identity.remapped.is_some() || has_image {
            settings.push(("core.checkStat", "minimal"));
        }
        if has_image {
            settings.push(("safe.directory", "*"));
        }
        for (key, value) in &request.additions.git_settings {
            settings.push((key, value));
        }
        let image_count = self.image_value("GIT_CONFIG_COUNT").and_then(|count| count.parse::<u8>().ok());
        let first = usize::from(image_count.unwrap_or(0));
        self.set("GIT_CONFIG_COUNT", (first + settings.len()).to_string());
        for (index, (key, value)) in (first..).zip(settings) {
            self.set(&format!("GIT_CONFIG_KEY_{index}"), key);
            self.set(&format!("GIT_CONFIG_VALUE_{index}"), value);
        }
    }

    /// Adds the variables of `-e`, but for those that hold a secret's placeholder.
    fn add_user_variables(&mut self) {
        let request = self.request;
        for variable in &request.settings.env {
            if request.additions.placeholders.iter().any(|(name, _)| *name == variable.name) {
                continue;
            }
            if let Some(value) = &variable.value {
                self.set(&variable.name, value.clone());
            } else if let Some(value) = std::env::var_os(&variable.name) {
                self.set(&variable.name, value);
            }
        }
    }

    fn extend_search_path(&mut self) {
        let Some(search_path) = self.variables.get_mut("PATH") else { return };
        for directory in &self.request.additions.search_path {
            *search_path = OsString::from_iter([directory.as_os_str(), ":".as_ref(), search_path]);
        }
    }
}
