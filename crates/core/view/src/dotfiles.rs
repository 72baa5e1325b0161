//! Gives the sandbox copies of the settings that tools need, without their credentials, and the CAs that those name.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use gabion_base::{path_from_env, tree};
use gabion_policy::paths::{Anchors, is_within};
use gabion_survey::{holds_only_certificates, scrub};

use crate::host_list::{HOST_LIST, matches_any};
use crate::links::LinkResolver;
use crate::tools::path_in_home;
use crate::{Mask, Request, Role, Share, View};

/// Variables that name a settings file.
pub(crate) const SETTINGS_VARIABLES: &[&str] = &[
    "GIT_CONFIG_GLOBAL",
    "MISE_GLOBAL_CONFIG_FILE",
    "NPM_CONFIG_USERCONFIG",
    "PIP_CONFIG_FILE",
    "UV_CONFIG_FILE",
    "npm_config_userconfig",
];
/// Variables that name a file of CAs.
pub(crate) const CA_VARIABLES: &[&str] = &[
    "CARGO_HTTP_CAINFO",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "NIX_SSL_CERT_FILE",
    "NODE_EXTRA_CA_CERTS",
    "NPM_CONFIG_CAFILE",
    "PIP_CERT",
    "REQUESTS_CA_BUNDLE",
    "SSL_CERT_FILE",
    "npm_config_cafile",
];
/// Keys in settings files that name a file of CAs, in lower case.
const CA_KEYS: [&str; 5] = ["cafile", "cainfo", "cert", "httpscafilepath", "sslcainfo"];
/// Git's keys that name another of its settings files.
const INCLUDE_KEYS: [&str; 3] = ["attributesfile", "excludesfile", "path"];
/// These tables of mise's settings are to mise what a start-up file is to a shell, and often have secrets under any name.
const MISE_SCRIPT_TABLES: [&str; 4] = ["env", "hooks", "tasks", "vars"];
const MAX_INCLUDE_DEPTH: usize = 4;
const MAX_SETTINGS_SIZE: u64 = 1 << 20;

/// The content of a settings file, with its credentials taken out.
pub(crate) struct ScrubbedFile {
    pub content: Vec<u8>,
    pub had_credentials: bool,
}

/// Copies the settings files, and shares the files of CAs that they or the environment name.
pub(crate) fn add(view: &mut View, request: &Request<'_>, resolver: &LinkResolver<'_>) {
    add_settings_files(view, request, resolver);
    add_inherited_files(view, request, resolver);
    let mut bundles = view.named_certificates.clone();
    bundles.extend(CA_VARIABLES.iter().copied().filter_map(path_from_env));
    for bundle in bundles {
        share_bundle(view, resolver, &bundle);
    }
}

/// Copies the settings files. The files of CAs that they name are only noted, and not shared.
pub(crate) fn add_settings_files(view: &mut View, request: &Request<'_>, resolver: &LinkResolver<'_>) {
    let cargo_home = path_from_env("CARGO_HOME").unwrap_or_else(|| view.home.join(".cargo"));
    let mut files = Vec::new();
    for listed in &HOST_LIST.settings_files {
        files.extend(expand_last_name(path_in_home(&view.home, listed)));
    }
    files.extend(SETTINGS_VARIABLES.iter().copied().filter_map(path_from_env));
    files.push(cargo_home.join("config.toml"));
    if !request.is_personal() {
        // Git's settings say who the user is.
        let global_git_config = path_from_env("GIT_CONFIG_GLOBAL");
        files.retain(|file| !is_git_config(file) && Some(file) != global_git_config.as_ref());
    }
    for file in files {
        add_settings_file(view, request, resolver, &file, 0);
    }
}

/// Returns the entries that `path` stands for if its name ends in a star, and otherwise `path` itself.
fn expand_last_name(path: PathBuf) -> Vec<PathBuf> {
    let pattern = path.file_name().and_then(|name| name.to_str()).filter(|name| name.ends_with('*'));
    let (Some(pattern), Some(directory)) = (pattern, path.parent()) else { return vec![path] };
    let entries = tree::open_root(directory).and_then(tree::entries).unwrap_or_default();
    entries
        .iter()
        .filter(|(name, _)| matches_any(&[pattern], name))
        .map(|(name, _)| directory.join(name))
        .collect()
}

/// Copies the files above the project that choose its tools' versions. Without them, another version would run inside.
///
/// They may be a stranger's, like the project, so a link among them is followed only in the home directory.
fn add_inherited_files(view: &mut View, request: &Request<'_>, resolver: &LinkResolver<'_>) {
    if !request.is_personal() || view.share_showing(request.workspace).is_none() {
        return;
    }
    let owners = [0, rustix::process::geteuid().as_raw()];
    for directory in request.workspace.ancestors().skip(1).filter(|directory| directory.parent().is_some()) {
        for name in &HOST_LIST.inherited_files {
            let file = directory.join(name);
            let Ok(metadata) = file.symlink_metadata() else { continue };
            if (metadata.is_file() || directory == view.home)
                && owners.contains(&metadata.uid())
                && let Some(scrubbed) = read_users_settings(&file)
            {
                install_copy(view, resolver, file, scrubbed);
            }
        }
    }
}

/// Like [`read_scrubbed`], but it also leaves out what mise would run or export. `file` is the path at which the tool looks.
fn read_users_settings(file: &Path) -> Option<ScrubbedFile> {
    let scrubbed = read_scrubbed(file)?;
    if !is_mise_config(file) {
        return Some(scrubbed);
    }
    Some(ScrubbedFile {
        content: scrub::without_toml_tables(&scrubbed.content, &MISE_SCRIPT_TABLES),
        ..scrubbed
    })
}

fn is_mise_config(file: &Path) -> bool {
    let is_in_mises_directory = file.ancestors().skip(1).take(2).any(|directory| directory.ends_with("mise"));
    file.as_os_str().as_encoded_bytes().ends_with(b"mise.toml")
        || (is_in_mises_directory && file.extension().is_some_and(|extension| extension == "toml"))
        || path_from_env("MISE_GLOBAL_CONFIG_FILE").is_some_and(|named| named == file)
}

/// Reads and scrubs a settings file. Returns `None` if it is no regular file, is too large, or cannot be read.
pub(crate) fn read_scrubbed(file: &Path) -> Option<ScrubbedFile> {
    let metadata = file.metadata().ok()?;
    if !metadata.is_file() || metadata.len() > MAX_SETTINGS_SIZE {
        return None;
    }
    let original = std::fs::read(file).ok()?;
    let content = scrub::scrub(&file.file_name()?.to_string_lossy(), &original);
    let had_credentials = content != original;
    Some(ScrubbedFile { content, had_credentials })
}

pub(crate) fn is_git_config(file: &Path) -> bool {
    file.ends_with("git/config") || file.as_os_str().as_encoded_bytes().ends_with(b"gitconfig")
}

/// Copies one settings file, and those that it includes. `depth` counts the includes that led to it.
fn add_settings_file(
    view: &mut View,
    request: &Request<'_>,
    resolver: &LinkResolver<'_>,
    file: &Path,
    depth: usize,
) {
    if request.settings.show.iter().any(|shown| is_within(file, shown)) {
        return;
    }
    let Some(scrubbed) = read_users_settings(file) else { return };
    let Some(parent) = file.parent() else { return };
    let Some(directory) = view.resolve_and_mirror(resolver, parent) else { return };
    let file = directory.join(file.file_name().unwrap_or_default());
    let is_git = depth > 0 || is_git_config(&file);
    for line in String::from_utf8_lossy(&scrubbed.content).lines() {
        let Some((key, value)) = line.split_once('=').or_else(|| line.split_once(": ")) else { continue };
        let key = key.trim().rsplit('.').next().unwrap_or_default().to_ascii_lowercase();
        let named_path = || {
            Anchors { base: &directory, home: request.home }.resolve(value.trim().trim_matches(['"', '\'']))
        };
        if CA_KEYS.contains(&key.as_str()) {
            view.named_certificates.push(named_path());
        } else if is_git && INCLUDE_KEYS.contains(&key.as_str()) && depth < MAX_INCLUDE_DEPTH {
            add_settings_file(view, request, resolver, &named_path(), depth + 1);
        }
    }
    install_copy(view, resolver, file, scrubbed);
}

/// Makes the sandbox read the scrubbed content at `file`, as a generated file or as a mask within a share.
fn install_copy(view: &mut View, resolver: &LinkResolver<'_>, file: PathBuf, scrubbed: ScrubbedFile) {
    if view.share_showing(&file).is_none() {
        view.files.insert(file, scrubbed.content);
        return;
    }
    let Ok(real) = file.canonicalize() else { return };
    if view.share_showing(&real).is_none() {
        // A link into a dotfiles repository dangles inside, unless a copy stands where it leads.
        view.resolve_and_mirror(resolver, &file);
        view.files.insert(real, scrubbed.content);
    } else if scrubbed.had_credentials {
        view.masks.insert(real, Mask::Scrubbed(scrubbed.content));
    }
}

/// Shares a file of CAs, unless it is visible already or has anything but certificates in it.
fn share_bundle(view: &mut View, resolver: &LinkResolver<'_>, bundle: &Path) {
    if view.share_showing(bundle).is_some() {
        return;
    }
    let Some(real) = view.resolve_and_mirror(resolver, bundle) else { return };
    if view.share_showing(&real).is_none() && holds_only_certificates(&real) {
        view.shares.push(Share::at_same_path(real, false, Role::Tool));
    }
}
