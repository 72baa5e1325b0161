//! `@maven` and `@gradle`. Neither tool can be asked for its default repositories without downloading plugins or
//! starting a build, so those are listed here.

use super::lookup::Lookup;
use super::parse::{urls_in, without_comments, without_enclosed, xml_elements};
use super::system::System;

const CENTRAL: &str = "https://repo.maven.apache.org";
/// The plugin portal, the host of its files, and where the wrapper asks for Gradle itself.
const GRADLE_HOSTS: [&str; 3] =
    ["https://plugins.gradle.org", "https://plugins-artifacts.gradle.org", "https://services.gradle.org"];

/// Returns the mirrors and repositories of `settings.xml`, and Maven Central unless a mirror stands in for it.
pub(super) fn maven_urls(lookup: &Lookup<'_>) -> Vec<String> {
    let installed = lookup.systems().into_iter().find_map(installed_settings).unwrap_or_default();
    let text = lookup.settings(&["~/.m2/settings.xml"]) + &installed;
    let settings = without_enclosed(&text, "<!--", "-->");

    let mut urls = Vec::new();
    let mut uses_central = true;
    for mirror in xml_elements(&settings, "mirror") {
        // Maven's own settings have such a mirror, which only serves to refuse plain HTTP.
        if xml_elements(mirror, "blocked") == ["true"] {
            continue;
        }
        urls.extend(xml_elements(mirror, "url"));
        if xml_elements(mirror, "mirrorOf").into_iter().any(covers_central) {
            uses_central = false;
        }
    }
    for name in ["repository", "pluginRepository"] {
        for repository in xml_elements(&settings, name) {
            urls.extend(xml_elements(repository, "url"));
        }
    }
    if uses_central {
        urls.push(CENTRAL);
    }
    urls.into_iter().map(str::to_owned).collect()
}

/// Returns the settings that come with Maven, if it is installed.
fn installed_settings(system: &dyn System) -> Option<String> {
    Some(system.read(&system.installation_of("mvn")?.join("conf/settings.xml")))
}

fn covers_central(mirror_of: &str) -> bool {
    let patterns: Vec<&str> = mirror_of.split(',').map(str::trim).collect();
    !patterns.contains(&"!central")
        && ["*", "central", "external:*"].iter().any(|name| patterns.contains(name))
}

/// Returns the URLs in the user's init scripts, and Gradle's defaults. A script is a program, so it cannot be known
/// whether it replaces those.
pub(super) fn gradle_urls(lookup: &Lookup<'_>) -> Vec<String> {
    let mut urls = lookup.first_found(urls_in_init_scripts);
    urls.push(CENTRAL.to_owned());
    urls.extend(GRADLE_HOSTS.map(str::to_owned));
    urls
}

fn urls_in_init_scripts(system: &dyn System) -> Vec<String> {
    let Some(home) = system.locate(&["$GRADLE_USER_HOME", "~/.gradle"]) else { return Vec::new() };
    let mut scripts = vec![home.join("init.gradle"), home.join("init.gradle.kts")];
    scripts.extend(system.list(&home.join("init.d")));
    let mut urls = Vec::new();
    for script in scripts {
        if script.extension().is_some_and(|ending| ending == "gradle" || ending == "kts") {
            let code = without_enclosed(&system.read(&script), "/*", "*/");
            urls.extend(urls_in(&without_comments(&code, "//")));
        }
    }
    urls
}
