//! `@github` and `@huggingface`, which are services and not package managers.

use super::lookup::Lookup;
use super::parse::{url_after, urls_in};
use super::python::read_module;
use super::system::System;

/// The site with git, the API, archives of repositories, single files, and the files of releases.
const GITHUB_HOSTS: [&str; 6] = [
    "github.com",
    "api.github.com",
    "codeload.github.com",
    "raw.githubusercontent.com",
    "objects.githubusercontent.com",
    "release-assets.githubusercontent.com",
];
/// The Hub redirects the download of a large file to one of many hosts, which change.
pub(super) const HUGGING_FACE_STORAGE: &str = "*.hf.co";
const PRINT_ENDPOINT: &str = "from huggingface_hub import constants; print(constants.ENDPOINT)";

/// Returns GitHub's hosts, and each GitHub Enterprise server that the user's `gh` knows.
pub(super) fn github_urls(lookup: &Lookup<'_>) -> Vec<String> {
    let mut hosts = GITHUB_HOSTS.map(str::to_owned).to_vec();
    let mut servers = Vec::from_iter(lookup.variable(&["GH_HOST"]));
    let places = ["$GH_CONFIG_DIR/hosts.yml", "$XDG_CONFIG_HOME/gh/hosts.yml", "~/.config/gh/hosts.yml"];
    for line in lookup.settings(&places).lines() {
        if !line.starts_with([' ', '\t', '#'])
            && let Some(server) = line.trim_end().strip_suffix(':')
        {
            servers.push(server.to_owned());
        }
    }
    for server in servers {
        // An enterprise in GitHub's cloud has its API on a host of its own.
        if server.ends_with(".ghe.com") {
            hosts.push(format!("api.{server}"));
        }
        hosts.push(server);
    }
    hosts.iter().map(|host| format!("https://{host}")).collect()
}

/// Returns the Hub that the library `huggingface_hub` uses.
pub(super) fn hugging_face_urls(lookup: &Lookup<'_>) -> Vec<String> {
    match lookup.variable(&["HF_ENDPOINT"]) {
        Some(endpoint) => vec![endpoint],
        None => lookup.first_found(|system| default_endpoint(lookup, system)),
    }
}

fn default_endpoint(lookup: &Lookup<'_>, system: &dyn System) -> Vec<String> {
    let source = read_module(system, &["hf", "huggingface-cli", "python3"], "huggingface_hub/constants.py");
    if let Some(endpoint) = url_after(&source, "\n_HF_DEFAULT_ENDPOINT") {
        return vec![endpoint];
    }
    // A version manager's `python3` is only a script, which says nothing of where the packages are.
    lookup.ask(system, "python3", "huggingface", || {
        urls_in(&system.run("python3", &["-I", "-c", PRINT_ENDPOINT], &[]).unwrap_or_default())
    })
}
