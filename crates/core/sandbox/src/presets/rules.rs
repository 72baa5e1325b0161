//! Works out the rules that one preset stands for.

use gabion_base::Error;
use gabion_policy::{Host, NetworkRule, Preset, Rule};

use super::lookup::Lookup;
use super::parse::rule_for;
use super::{apk, apt, cargo, composer, conda, dnf, go, hubs, java, npm, nuget, pip, rubygems};

/// How many hosts an image may add to one preset, since its files are a stranger's.
const MAX_OF_IMAGE: usize = 32;

/// Returns a preset's rules, which are none if its hosts cannot be found.
pub(super) fn find_rules(preset: Preset, lookup: &Lookup<'_>) -> Vec<Rule> {
    let mut rules = rules_for_urls(preset, lookup);
    if lookup.image.is_some() {
        // An address would open the host's own network, or its metadata service, so only the host may give one.
        if !rules.iter().all(has_name) {
            let of_host = rules_for_urls(preset, &lookup.on_host());
            rules.retain(|rule| has_name(rule) || of_host.contains(rule));
        }
        rules.truncate(MAX_OF_IMAGE);
    }
    if preset == Preset::HuggingFace
        && !rules.is_empty()
        && let Ok(NetworkRule::Rule(storage)) = NetworkRule::parse(hubs::HUGGING_FACE_STORAGE)
    {
        rules.push(storage);
    }
    rules
}

fn has_name(rule: &Rule) -> bool {
    rule.host().is_some_and(|host| matches!(host.with_canonical_loopback(), Host::Name(_)))
}

fn rules_for_urls(preset: Preset, lookup: &Lookup<'_>) -> Vec<Rule> {
    /// This bounds the search for duplicates.
    const MAX_URLS: usize = 1000;

    let urls = match preset {
        Preset::Apk => apk::urls(lookup),
        Preset::Apt => apt::urls(lookup),
        Preset::Cargo => cargo::urls(lookup),
        Preset::Composer => composer::urls(lookup),
        Preset::Conda => conda::urls(lookup),
        Preset::Dnf => dnf::urls(lookup),
        Preset::GitHub => hubs::github_urls(lookup),
        Preset::Go => go::urls(lookup),
        Preset::Gradle => java::gradle_urls(lookup),
        Preset::HuggingFace => hubs::hugging_face_urls(lookup),
        Preset::Maven => java::maven_urls(lookup),
        Preset::Npm => npm::urls(lookup),
        Preset::NuGet => nuget::urls(lookup),
        Preset::Pip => pip::urls(lookup),
        Preset::RubyGems => rubygems::urls(lookup),
        Preset::Yarn => npm::yarn_urls(lookup),
    };
    let mut rules = Vec::new();
    for url in urls.iter().take(MAX_URLS) {
        if let Some(rule) = rule_for(url)
            && !rules.contains(&rule)
        {
            rules.push(rule);
        }
    }
    rules
}

/// Returns the error for a preset whose hosts cannot be found.
pub(super) fn not_found(preset: Preset, has_image: bool) -> Error {
    let name = preset.name();
    if preset == Preset::HuggingFace {
        return Error::new(format!(
            "cannot find the hosts of {name}: huggingface_hub is not installed outside the project"
        ))
        .fix("set HF_ENDPOINT to the Hub's address, or run: uv tool install huggingface_hub");
    }
    let tool = &name[1..];
    let place = if has_image { "in the image or on the host" } else { "on the host" };
    Error::new(format!("cannot find the hosts of {name}: {tool} is not installed, or names no registry"))
        .fix(format!("check that {tool} works {place}, or name the hosts with --allow HOST"))
}
