//! The command's environment: a clean one, with what tools need in order to find their files and mirrors.

use std::collections::BTreeMap;
use std::ffi::OsString;

use gabion_policy::{NetworkRule, Preset};
use gabion_survey::scrub::scrub_urls;

use super::{Request, View, certificates, dotfiles, tools};

#[rustfmt::skip]
const PASSED: &[&str] = &[
    "CI", "COLORTERM", "CONDA_PREFIX", "EDITOR", "GOPATH", "GOROOT", "JAVA_HOME", "LANG", "LANGUAGE", "LC_ALL",
    "LC_COLLATE", "LC_CTYPE", "LC_MESSAGES", "LC_NUMERIC", "LC_TIME", "NO_COLOR", "PAGER", "PATH", "PYENV_VERSION",
    "RUSTUP_TOOLCHAIN", "SHELL", "SSL_CERT_DIR", "TERM", "TZ", "VIRTUAL_ENV",
];
/// Passed with any login taken out.
#[rustfmt::skip]
const MIRRORS: &[&str] = &[
    "COREPACK_NPM_REGISTRY", "GOPROXY", "NPM_CONFIG_REGISTRY", "PIP_EXTRA_INDEX_URL", "PIP_INDEX_URL",
    "UV_DEFAULT_INDEX", "UV_EXTRA_INDEX_URL", "UV_INDEX_URL", "npm_config_registry",
];
/// These tools would retry a refused connection for up to a minute.
const NO_RETRIES: [(Preset, &str); 4] = [
    (Preset::Cargo, "CARGO_NET_RETRY"),
    (Preset::Npm, "npm_config_fetch_retries"),
    (Preset::Pip, "PIP_RETRIES"),
    (Preset::Pip, "UV_HTTP_RETRIES"),
];
/// npm looks for a newer npm once a week, and so would in every new sandbox, where that shows as a blocked host.
const NPM_UPDATE_CHECK: &str = "npm_config_update_notifier";
/// Of the host's own, an image gets only these and the mirrors.
const PASSED_TO_IMAGE: [&str; 5] = ["CI", "COLORTERM", "NO_COLOR", "TERM", "TZ"];
pub const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// The variables that decide what a sandbox gets of the host, and that it keeps from one start to the next.
pub fn kept_names() -> impl Iterator<Item = &'static str> {
    let locations =
        tools::MANAGERS.iter().chain(tools::CACHES).map(|(_, name)| name).filter(|name| !name.is_empty());
    let files = dotfiles::SETTINGS_VARIABLES.iter().chain(dotfiles::CA_VARIABLES);
    let own = tools::XDG.iter().map(|(name, _)| name).chain(&["HOME", "USER"]);
    PASSED.iter().chain(locations).chain(files).chain(MIRRORS).chain(own).copied()
}

/// Their values, without any login.
pub fn kept_variables() -> impl Iterator<Item = (&'static str, OsString)> {
    kept_names().filter_map(|name| {
        let value = std::env::var_os(name)?;
        Some((name, if MIRRORS.contains(&name) { scrub_urls(value.to_str()?).into() } else { value }))
    })
}

pub(super) fn build(request: &Request<'_>, view: &View) -> Vec<OsString> {
    let (mut variables, user): (BTreeMap<String, OsString>, &str) = (BTreeMap::new(), &view.user);
    let mut set = |name: &str, value: OsString| variables.insert(name.to_owned(), value);
    set("PATH", DEFAULT_PATH.into());
    let is_users = !request.additions.is_step && !request.additions.is_served;
    let suits = |name: &str| {
        let has_host_tools = view.image.is_none() && !request.is_light();
        has_host_tools
            || (MIRRORS.contains(&name) && !request.is_light())
            || (PASSED_TO_IMAGE.contains(&name) && is_users)
    };
    kept_variables().filter(|(name, _)| suits(name)).for_each(|(name, value)| drop(set(name, value)));
    if view.outer.as_ref().is_some_and(|(root, _)| root != request.workspace) {
        set("GIT_DISCOVERY_ACROSS_FILESYSTEM", "1".into());
    }
    if let Some(inside) = &view.image {
        set("HOME", inside.home.clone().into());
        let own = inside.base.environment.iter().filter_map(|entry| entry.split_once('='));
        own.for_each(|(name, value)| drop(set(name, value.into())));
    } else {
        set("HOME", request.home.into());
        set("USER", user.into());
        set("LOGNAME", user.into());
    }
    set("GABION_SANDBOX", request.name.into());
    if !request.is_light() {
        add_for_tools(request, view, &mut set);
    }
    request.additions.addresses.iter().for_each(|(name, value)| drop(set(name, value.into())));
    let placeholders = &request.additions.placeholders;
    placeholders.iter().for_each(|(name, placeholder)| drop(set(name, placeholder.into())));
    for variable in request
        .settings
        .env
        .iter()
        .filter(|variable| placeholders.iter().all(|(name, _)| *name != variable.name))
    {
        let value = variable.value.clone().map(OsString::from).or_else(|| std::env::var_os(&variable.name));
        value.and_then(|value| set(&variable.name, value));
    }
    for directory in &request.additions.search_path {
        let before =
            |rest: &mut OsString| *rest = [directory.as_os_str(), ":".as_ref(), rest].into_iter().collect();
        variables.entry("PATH".into()).and_modify(before);
    }
    variables
        .into_iter()
        .map(|(name, value)| [name.into(), "=".into(), value].into_iter().collect())
        .collect()
}

fn add_for_tools(
    request: &Request<'_>,
    view: &View,
    set: &mut impl FnMut(&str, OsString) -> Option<OsString>,
) {
    let of_image = |name: &str| {
        let mut own = view.image.iter().flat_map(|inside| &inside.base.environment);
        own.find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='))
    };
    for name in dotfiles::CA_VARIABLES.iter().chain(&certificates::MORE_VARIABLES) {
        if request.authority.is_some() {
            set(name, certificates::BUNDLE.into());
        } else if view.image.as_ref().is_some_and(|inside| inside.names_certificates)
            && of_image(name).is_none()
        {
            set(name, certificates::SHARED_BUNDLE.into());
        }
    }
    request.additions.variables.iter().for_each(|(name, value)| drop(set(name, value.into())));

    let allow = &request.settings.allow;
    for (preset, name) in NO_RETRIES.into_iter().filter(|(_, name)| of_image(name).is_none()) {
        if allow.iter().all(|rule| matches!(rule, NetworkRule::Preset(other) if *other != preset)) {
            set(name, "0".into());
        }
    }
    if of_image(NPM_UPDATE_CHECK).is_none() {
        set(NPM_UPDATE_CHECK, "false".into());
    }

    // The signing key is hidden. Started by root or in an image, files also have another owner than git remembers.
    let remapped = (request.identity.remapped.is_some() || view.image.is_some())
        .then_some(("core.checkStat", "minimal"));
    let added = request.additions.git_settings.iter().map(|(key, value)| (key.as_str(), value.as_str()));
    let git: Vec<_> = [("commit.gpgSign", "false"), ("tag.gpgSign", "false")]
        .into_iter()
        .chain(remapped)
        .chain(view.image.as_ref().map(|_| ("safe.directory", "*")))
        .chain(added)
        .collect();
    let first =
        usize::from(of_image("GIT_CONFIG_COUNT").and_then(|count| count.parse::<u8>().ok()).unwrap_or(0));
    set("GIT_CONFIG_COUNT", (first + git.len()).to_string().into());
    for (index, (key, value)) in (first..).zip(git) {
        set(&format!("GIT_CONFIG_KEY_{index}"), key.into());
        set(&format!("GIT_CONFIG_VALUE_{index}"), value.into());
    }
}
