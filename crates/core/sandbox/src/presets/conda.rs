//! `@conda`: the channels of conda, mamba and micromamba.

use super::lookup::Lookup;
use super::parse::{url_after, url_in_program, urls_in, yaml_value};
use super::python::read_module;
use super::system::System;

/// The settings files. Each overrides those before it.
const FILES: [&[&str]; 7] = [
    &["/etc/conda/.condarc"],
    &["/etc/conda/condarc"],
    &["$XDG_CONFIG_HOME/conda/.condarc", "~/.config/conda/.condarc"],
    &["~/.conda/.condarc"],
    &["~/.condarc"],
    &["~/.mambarc"],
    &["$CONDARC"],
];

pub(super) fn urls(lookup: &Lookup<'_>) -> Vec<String> {
    let mut files = vec![lookup.systems().into_iter().find_map(installed_settings).unwrap_or_default()];
    files.extend(FILES.map(|places| lookup.settings(places)));
    let settings = files.join("\n");
    let named = |key: &str| urls_in(&yaml_value(&settings, key));

    // A channel that is given by its name, such as `conda-forge`, lies below the alias.
    let mut urls = match lookup.variable(&["CONDA_CHANNEL_ALIAS"]).or_else(|| named("channel_alias").pop()) {
        Some(alias) => vec![alias],
        None => lookup.first_found(|system| default_alias(lookup, system)),
    };
    if named("default_channels").is_empty() {
        urls.extend(
            lookup.first_found(|system| Vec::from_iter(constant_of_conda(system, "DEFAULT_CHANNELS_UNIX"))),
        );
    }
    for key in
        ["channels", "default_channels", "custom_channels", "custom_multichannels", "mirrored_channels"]
    {
        urls.extend(named(key));
    }
    urls.extend(urls_in(&lookup.variable(&["CONDA_CHANNELS"]).unwrap_or_default()));
    urls
}

/// Returns the settings that come with conda, if it is installed.
fn installed_settings(system: &dyn System) -> Option<String> {
    Some(system.read(&system.installation_of("conda")?.join(".condarc")))
}

/// Returns the first URL in one of the constants in conda's source.
fn constant_of_conda(system: &dyn System, name: &str) -> Option<String> {
    url_after(&read_module(system, &["conda"], "conda/base/constants.py"), &format!("\n{name}"))
}

fn default_alias(lookup: &Lookup<'_>, system: &dyn System) -> Vec<String> {
    if let Some(alias) = constant_of_conda(system, "DEFAULT_CHANNEL_ALIAS") {
        return vec![alias];
    }
    for program in ["micromamba", "mamba", "conda"] {
        let urls = lookup.ask(system, program, "alias", || Vec::from_iter(ask_for_alias(system, program)));
        if !urls.is_empty() {
            return urls;
        }
    }
    Vec::new()
}

fn ask_for_alias(system: &dyn System, program: &str) -> Option<String> {
    let arguments: &[&str] = match program {
        "conda" => &["config", "--show", "channel_alias"],
        _ => &["config", "list", "--all", "--no-rc", "--no-env", "channel_alias"],
    };
    match system.run(program, arguments, &[]) {
        Some(answer) => url_after(&answer, "channel_alias:"),
        None => url_in_program(&system.read_program(&system.find_program(program)?), "\0https://conda."),
    }
}
