//! Recognizes the files that programs on the host run or obey without asking. A sandbox that could change one
//! would reach the host the next time the user commits, opens an editor or enters the directory, so such
//! changes are held back.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use glob::Pattern;
use serde::Deserialize;

/// The list of each tool's files, with the document that describes them.
const RULES: &str = include_str!("../data/trusted-later.toml");

/// What on the host runs or obeys a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Kind {
    Gabion,
    Git,
    Agent,
    Editor,
    Shell,
    PackageManager,
    /// Files of this kind and the next are not held back. They are only marked for whoever reviews them.
    Instructions,
    Ci,
}

impl Kind {
    fn is_held_back(self) -> bool {
        !matches!(self, Self::Instructions | Self::Ci)
    }

    fn reason(self) -> &'static str {
        match self {
            Self::Gabion => "Gabion's own policy",
            Self::Git => "git runs or obeys it",
            Self::Agent => "an agent loads it at start",
            Self::Editor => "an editor loads it at start",
            Self::Shell => "a shell loads it at start",
            Self::PackageManager => "a package manager runs or obeys it",
            Self::Instructions => "agents follow it",
            Self::Ci => "CI runs it",
        }
    }
}

#[derive(Default, Deserialize)]
struct RulesFile {
    rule: Vec<FileRule>,
}

#[derive(Deserialize)]
struct FileRule {
    kind: Kind,
    paths: Vec<String>,
}

struct Rule {
    kind: Kind,
    /// The pattern for each component, in lower case, from the last to the first.
    parts: Vec<Pattern>,
}

/// The rules, indexed for speed. An apply may ask about a million names, so most rules are found by their
/// last component.
#[derive(Default)]
struct Rules {
    by_name: HashMap<String, Vec<Rule>>,
    with_wildcard: Vec<WildcardRule>,
}

/// A rule whose last component has a `*` in it.
struct WildcardRule {
    /// The text before the first `*` of that component.
    prefix: String,
    /// The text after the last `*` of that component.
    suffix: String,
    rule: Rule,
}

static RULES_TABLE: LazyLock<Rules> = LazyLock::new(|| {
    let mut rules = Rules::default();
    // A test checks that the file is valid.
    for FileRule { kind, paths } in toml::from_str::<RulesFile>(RULES).unwrap_or_default().rule {
        for path in paths.iter().map(|path| path.to_ascii_lowercase()) {
            let rule = Rule { kind, parts: path.rsplit('/').flat_map(Pattern::new).collect() };
            let name = path.rsplit('/').next().unwrap_or_default();
            if let Some((prefix, _)) = name.split_once('*')
                && let Some((_, suffix)) = name.rsplit_once('*')
            {
                rules.with_wildcard.push(WildcardRule {
                    prefix: prefix.to_owned(),
                    suffix: suffix.to_owned(),
                    rule,
                });
            } else {
                rules.by_name.entry(name.to_owned()).or_default().push(rule);
            }
        }
    }
    rules
});

impl Rule {
    fn matches_end_of(&self, path: &Path) -> bool {
        let mut components = path.iter().rev();
        for pattern in &self.parts {
            let Some(component) = components.next() else { return false };
            if !pattern.matches(&lower_case(component)) {
                return false;
            }
        }
        true
    }
}

fn lower_case(name: &OsStr) -> String {
    name.to_string_lossy().to_ascii_lowercase()
}

/// Returns the kind of the first rule that matches the end of `path`, among the kinds that `is_wanted` picks.
fn kind_of_entry(path: &Path, is_wanted: fn(Kind) -> bool) -> Option<Kind> {
    let name = lower_case(path.file_name()?);
    let by_name = RULES_TABLE.by_name.get(&name).into_iter().flatten();
    let by_wildcard = RULES_TABLE
        .with_wildcard
        .iter()
        .filter(|wildcard| name.starts_with(&wildcard.prefix) && name.ends_with(&wildcard.suffix))
        .map(|wildcard| &wildcard.rule);
    let rule = by_name.chain(by_wildcard).find(|rule| is_wanted(rule.kind) && rule.matches_end_of(path))?;
    Some(rule.kind)
}

/// Entries of a git directory that decide what git runs.
pub const GIT_CONTROLS: [&str; 5] = ["commondir", "config", "config.worktree", "gitdir", "hooks"];

/// Returns why the host trusts the file or directory at `path` itself. Unlike [`reason`], it does not ask
/// about the directories above it.
pub fn reason_for_entry(path: &Path) -> Option<&'static str> {
    kind_of_entry(path, Kind::is_held_back).map(Kind::reason)
}

/// Returns why a change at `path` deserves a closer look, although it is not held back.
pub fn mark(path: &Path) -> Option<&'static str> {
    path.ancestors().find_map(|above| kind_of_entry(above, |kind| !kind.is_held_back())).map(Kind::reason)
}

pub fn is_git_directory(name: &OsStr) -> bool {
    name.eq_ignore_ascii_case(".git")
}

/// Returns why the host trusts this path of a project, or a directory above it. Returns `None` for an
/// ordinary file.
pub fn reason(path: &Path) -> Option<&'static str> {
    let mut parts = path.iter();
    let mut prefix = PathBuf::with_capacity(path.as_os_str().len());
    while let Some(part) = parts.next() {
        prefix.push(part);
        if is_git_directory(part) {
            let rest = parts.as_path();
            let is_control =
                |part: &OsStr| GIT_CONTROLS.iter().any(|control| part.eq_ignore_ascii_case(control));
            // Branches and their logs may be called `config` or `hooks`.
            let controls = rest.iter().take_while(|part| *part != "refs").any(is_control);
            let is_trusted = controls || rest.as_os_str().is_empty();
            return if is_trusted { Some(Kind::Git.reason()) } else { None };
        }
        if let Some(reason) = reason_for_entry(&prefix) {
            return Some(reason);
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_rule_is_valid_and_has_a_source() {
        let written = toml::from_str::<RulesFile>(RULES).unwrap();
        let whole = RULES.parse::<toml::Table>().unwrap();
        for (rule, table) in written.rule.iter().zip(whole["rule"].as_array().unwrap()) {
            assert!(!table["source"].as_str().unwrap().is_empty(), "{table}");
            for path in &rule.paths {
                let example = Path::new("some/where").join(path.replace('*', "x"));
                let found = if rule.kind.is_held_back() { reason(&example) } else { mark(&example) };
                assert!(found.is_some(), "{path}");
            }
        }
    }

    #[test]
    fn ordinary_files_are_neither_held_back_nor_marked() {
        let names = "package.json Cargo.toml src/config.toml src/hooks/use.js docs/mise.md .github/CODEOWNERS .nvmrc Makefile";
        for path in names.split(' ').map(Path::new) {
            assert_eq!((reason(path), mark(path)), (None, None), "{path:?}");
        }
    }
}
