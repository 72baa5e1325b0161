//! `@npm` and `@yarn`: the registries of Node's package managers.

use super::lookup::Lookup;
use super::parse::{ini_settings, ini_values, url_after, urls_in, without_comments, yaml_value};
use super::system::System;

const SYSTEM_FILES: [&str; 3] = ["/etc/npmrc", "/usr/etc/npmrc", "/usr/local/etc/npmrc"];
/// The files that hold npm's default registry, by their paths from its package. Debian installs the library beside npm.
const DEFAULT_FILES: [&str; 3] = [
    "node_modules/npm-registry-fetch/lib/default-opts.js",
    "../npm-registry-fetch/lib/default-opts.js",
    "lib/config/defaults.js",
];

/// Returns the registries of npm, pnpm and Bun, and those of Yarn if it is installed.
pub(super) fn urls(lookup: &Lookup<'_>) -> Vec<String> {
    let settings = lookup.settings(&["$npm_config_userconfig", "$NPM_CONFIG_USERCONFIG", "~/.npmrc"]);
    let variable = lookup.variable(&["npm_config_registry", "NPM_CONFIG_REGISTRY"]);
    let mut urls = match variable.or_else(|| ini_values(&settings, "registry").pop()) {
        Some(mirror) => vec![mirror],
        None => default_registries(lookup),
    };
    for (key, url) in ini_settings(&settings) {
        if key.ends_with(":registry") {
            urls.push(url);
        }
    }
    urls.extend(yarn_mirrors(lookup));
    urls
}

/// Returns all of [`urls`], and also Yarn's default registry and the hosts that Corepack gets Yarn from. A mirror does
/// not replace those, since `yarn.lock` has whole URLs.
pub(super) fn yarn_urls(lookup: &Lookup<'_>) -> Vec<String> {
    let mut all = urls(lookup);
    all.extend(lookup.first_found(|system| default_of_yarn(lookup, system)));
    all.extend(lookup.variable(&["COREPACK_NPM_REGISTRY"]));
    all.extend(lookup.first_found(|system| {
        lookup.ask(system, "corepack", "yarn", || yarn_hosts_of_corepack(system, "corepack"))
    }));
    all
}

fn default_registries(lookup: &Lookup<'_>) -> Vec<String> {
    let mut urls = lookup.first_found(|system| default_of_npm(lookup, system));
    if yarn_mirrors(lookup).is_empty() {
        urls.extend(lookup.first_found(|system| default_of_yarn(lookup, system)));
    }
    urls
}

/// Returns the registry that npm uses if the user's own settings name none.
fn default_of_npm(lookup: &Lookup<'_>, system: &dyn System) -> Vec<String> {
    let settings = SYSTEM_FILES.map(|path| system.read(path.as_ref())).join("\n");
    lookup.ask(system, "npm", &settings, || {
        let arguments = ["config", "get", "registry", "--userconfig=/dev/null", "--logs-max=0"];
        if let Some(answer) = system.run("npm", &arguments, &[]) {
            return urls_in(&answer);
        }
        Vec::from_iter(ini_values(&settings, "registry").pop().or_else(|| default_in_npms_source(system)))
    })
}

fn default_in_npms_source(system: &dyn System) -> Option<String> {
    let package = system.installation_of("npm")?;
    DEFAULT_FILES.iter().find_map(|file| url_after(&system.read(&package.join(file)), " registry: "))
}

/// Returns the registries that Yarn's own settings name. Yarn 1 has `.yarnrc`, and later versions `.yarnrc.yml`.
fn yarn_mirrors(lookup: &Lookup<'_>) -> Vec<String> {
    let mut urls = Vec::new();
    for name in ["YARN_NPM_REGISTRY_SERVER", "YARN_REGISTRY"] {
        urls.extend(lookup.variable(&[name]));
    }
    for line in without_comments(&lookup.settings(&["~/.yarnrc"]), "#").lines() {
        let key = line.split_whitespace().next().unwrap_or_default();
        if key.trim_matches('"').ends_with("registry") {
            urls.extend(urls_in(line));
        }
    }
    let settings = lookup.settings(&["~/.yarnrc.yml"]);
    urls.extend(urls_in(&yaml_value(&settings, "npmRegistryServer")));
    for line in yaml_value(&settings, "npmScopes").lines() {
        urls.extend(url_after(line, "npmRegistryServer:"));
    }
    urls
}

/// Returns Yarn's default registry. Its source comes first, since running Corepack's `yarn` would download Yarn.
fn default_of_yarn(lookup: &Lookup<'_>, system: &dyn System) -> Vec<String> {
    // A Yarn that is run answers with the user's mirror, so the answer holds only as long as that does.
    lookup.ask(system, "yarn", &yarn_mirrors(lookup).join(" "), || {
        if let Some(url) = url_after(&read_bundle(system, "yarn", "lib/cli.js"), "exports.YARN_REGISTRY = ") {
            return vec![url];
        }
        let of_corepack = yarn_hosts_of_corepack(system, "yarn");
        if !of_corepack.is_empty() {
            return of_corepack;
        }
        for key in ["npmRegistryServer", "registry"] {
            let answer = system.run("yarn", &["config", "get", key], &[("COREPACK_ENABLE_NETWORK", "0")]);
            let urls = urls_in(&answer.unwrap_or_default());
            if !urls.is_empty() {
                return urls;
            }
        }
        Vec::new()
    })
}

/// Returns the URLs that Corepack gets Yarn from, if `program` is one of Corepack's. Yarn 1 is in Yarn's own registry.
fn yarn_hosts_of_corepack(system: &dyn System, program: &str) -> Vec<String> {
    let mut urls = urls_in(&read_bundle(system, program, "dist/lib/corepack.cjs"));
    urls.retain(|url| url.contains("/yarn/-/yarn-") || url.contains("/yarnpkg-cli/bin/"));
    urls
}

/// Returns the text of a large script, by its path from the package that `program` belongs to.
fn read_bundle(system: &dyn System, program: &str, path: &str) -> String {
    let Some(package) = system.installation_of(program) else { return String::new() };
    String::from_utf8_lossy(&system.read_program(&package.join(path))).into_owned()
}
