//! Copies of the settings that tools need, without their credentials, and the CAs that those name.

use std::path::{Path, PathBuf};

use gabion_base::path_from_env;
use gabion_policy::paths::{Anchors, is_within};
use gabion_survey::{holds_only_certificates, scrub};

use super::links::Links;
use super::tools::in_home;
use super::{Request, Role, Share, View};

const IN_HOME: &[&str] = &[
    ".condarc",
    ".config/git/attributes",
    ".config/git/config",
    ".config/git/ignore",
    ".config/pip/pip.conf",
    ".config/uv/uv.toml",
    ".gitconfig",
    ".gradle/gradle.properties",
    ".m2/settings.xml",
    ".npmrc",
    ".pip/pip.conf",
    ".tool-versions",
    ".yarnrc",
    ".yarnrc.yml",
];
const OF_SYSTEM: &[&str] = &[
    "/etc/gitconfig",
    "/etc/maven/settings.xml",
    "/etc/npmrc",
    "/etc/pip.conf",
    "/etc/uv/uv.toml",
    "/etc/xdg/pip/pip.conf",
    "/usr/etc/npmrc",
    "/usr/local/etc/gitconfig",
    "/usr/local/etc/npmrc",
];
pub(super) const SETTINGS_VARIABLES: &[&str] = &[
    "GIT_CONFIG_GLOBAL",
    "NPM_CONFIG_USERCONFIG",
    "PIP_CONFIG_FILE",
    "UV_CONFIG_FILE",
    "npm_config_userconfig",
];
pub(super) const CA_VARIABLES: &[&str] = &[
    "CARGO_HTTP_CAINFO",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "NODE_EXTRA_CA_CERTS",
    "NPM_CONFIG_CAFILE",
    "PIP_CERT",
    "REQUESTS_CA_BUNDLE",
    "SSL_CERT_FILE",
    "npm_config_cafile",
];
const CA_KEYS: [&str; 5] = ["cafile", "cainfo", "cert", "httpscafilepath", "sslcainfo"];
/// Git's keys that name more of its settings.
const INCLUDE_KEYS: [&str; 3] = ["attributesfile", "excludesfile", "path"];
const MAX_INCLUDE_DEPTH: usize = 4;
pub(super) const MAX_SETTINGS_SIZE: u64 = 1 << 20;

pub(super) fn add(view: &mut View, request: &Request<'_>, links: &Links<'_>) {
    add_files(view, request, links);
    for bundle in view
        .named_certificates
        .clone()
        .into_iter()
        .chain(CA_VARIABLES.iter().copied().filter_map(path_from_env))
    {
        add_certificates(view, links, &bundle);
    }
}

/// It only notes the CAs that they name.
pub(super) fn add_files(view: &mut View, request: &Request<'_>, links: &Links<'_>) {
    let cargo = path_from_env("CARGO_HOME").unwrap_or_else(|| view.home.join(".cargo"));
    let files: Vec<PathBuf> = (IN_HOME.iter().map(|file| in_home(&view.home, file)))
        .chain(OF_SYSTEM.iter().map(PathBuf::from))
        .chain(SETTINGS_VARIABLES.iter().copied().filter_map(path_from_env))
        .chain([cargo.join("config.toml")])
        .collect();
    let (is_anonymous, own) =
        (request.additions.is_step || request.additions.is_served, path_from_env("GIT_CONFIG_GLOBAL"));
    for file in
        files.into_iter().filter(|file| !(is_anonymous && (is_gits(file) || Some(file) == own.as_ref())))
    {
        add_settings(view, request, links, &file, 0);
    }
}

/// The content of a settings file with its credentials taken out, and whether it had any.
pub(super) fn read_scrubbed(file: &Path) -> Option<(Vec<u8>, bool)> {
    file.metadata().ok().filter(|about| about.is_file() && about.len() <= MAX_SETTINGS_SIZE)?;
    let content = std::fs::read(file).ok()?;
    let scrubbed = scrub::scrub(&file.file_name()?.to_string_lossy(), &content);
    let changed = scrubbed != content;
    Some((scrubbed, changed))
}

pub(super) fn is_gits(file: &Path) -> bool {
    file.ends_with("git/config") || file.as_os_str().as_encoded_bytes().ends_with(b"gitconfig")
}

fn add_settings(view: &mut View, request: &Request<'_>, links: &Links<'_>, file: &Path, depth: usize) {
    let is_shown = request.settings.show.iter().any(|shown| is_within(file, shown));
    let Some((content, changed)) = read_scrubbed(file).filter(|_| !is_shown) else { return };
    let Some(directory) = file.parent().and_then(|parent| view.follow(links, parent)) else { return };
    let file = directory.join(file.file_name().unwrap_or_default());
    let is_git = depth > 0 || is_gits(&file);
    for line in String::from_utf8_lossy(&content).lines() {
        let Some((key, value)) = line.split_once('=').or_else(|| line.split_once(": ")) else { continue };
        let key = key.trim().rsplit('.').next().unwrap_or_default().to_ascii_lowercase();
        let path = || {
            Anchors { base: &directory, home: request.home }.resolve(value.trim().trim_matches(['"', '\'']))
        };
        if CA_KEYS.contains(&key.as_str()) {
            view.named_certificates.push(path());
        } else if is_git && INCLUDE_KEYS.contains(&key.as_str()) && depth < MAX_INCLUDE_DEPTH {
            add_settings(view, request, links, &path(), depth + 1);
        }
    }
    if view.share_showing(&file).is_none() {
        view.files.insert(file, content);
    } else if let Ok(real) = file.canonicalize() {
        // A link into a dotfiles repository dangles inside, unless a copy stands where it leads.
        if view.share_showing(&real).is_none() {
            view.follow(links, &file);
            view.files.insert(real, content);
        } else if changed {
            view.covers.insert(real, super::Cover::Scrubbed(content));
        }
    }
}

fn add_certificates(view: &mut View, links: &Links<'_>, bundle: &Path) {
    if view.share_showing(bundle).is_none()
        && let Some(bundle) = view.follow(links, bundle)
        && view.share_showing(&bundle).is_none()
        && holds_only_certificates(&bundle)
    {
        view.shares.push(Share::in_place(bundle, false, Role::Tool));
    }
}
