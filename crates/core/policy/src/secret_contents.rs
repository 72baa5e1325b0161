//! Finds private keys and tokens in a file's content, by the rules in `data/secret-contents.toml`.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::Path;
use std::sync::{LazyLock, OnceLock};

use aho_corasick::AhoCorasick;
use regex::bytes::{Regex, RegexBuilder};
use serde::Deserialize;

/// The largest file whose content is searched. A larger one is judged by its name alone.
pub const MAX_SIZE: u64 = 1 << 20;
/// What a sandbox sees in the place of a secret.
pub const PLACEHOLDER: &[u8] = b"REDACTED";
const RULES: &str = include_str!("../data/secret-contents.toml");
/// Files with these extensions, or with none, hold settings or notes. In source code, a random value is far
/// more often a hash or an example than a secret.
const SETTINGS_EXTENSIONS: [&str; 33] = [
    "bak",
    "bat",
    "cfg",
    "cnf",
    "conf",
    "config",
    "csv",
    "dec",
    "dev",
    "fish",
    "hcl",
    "http",
    "ini",
    "json",
    "jsonc",
    "local",
    "md",
    "old",
    "orig",
    "ovpn",
    "prod",
    "properties",
    "ps1",
    "sh",
    "tf",
    "tfvars",
    "toml",
    "txt",
    "vars",
    "xml",
    "yaml",
    "yml",
    "zsh",
];
/// Source code with one of these words in its name counts as settings too.
const SETTINGS_WORDS: [&str; 6] = ["config", "credentials", "env", "secret", "secrets", "settings"];
/// A value with one of these words in it, in any case, is a placeholder and not a real secret.
const PLACEHOLDER_WORDS: [&str; 10] = [
    "example",
    "xxxxxx",
    "your_",
    "your-",
    "placeholder",
    "changeme",
    "redacted",
    "dummy",
    "123456",
    "abcdef",
];
/// These words mark a placeholder too, but not in a token, because some providers' own prefixes have them.
const PASSWORD_PLACEHOLDER_WORDS: [&str; 2] = ["password", "secret"];

/// What kind of secret a rule finds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// A private key.
    Key,
    /// A credential in a provider's own format.
    Token,
    /// A random value in a place where only a password stands.
    Password,
    /// A random value that a file of settings calls a secret.
    Setting,
}

/// A secret that was found, with the range of its bytes in the content.
pub struct SecretMatch {
    pub kind: Kind,
    pub range: Range<usize>,
}

/// One rule of the data file, whose header describes the fields.
#[derive(Deserialize)]
struct Rule {
    kind: Kind,
    #[serde(default)]
    hints: Vec<String>,
    #[serde(default)]
    names: Vec<String>,
    unless: Option<String>,
    pattern: String,
    /// The pattern is compiled on first use. Most starts meet no hint of most rules, and compiling them all
    /// would take longer than a start.
    #[serde(skip)]
    compiled: OnceLock<Option<Regex>>,
}

#[derive(Default, Deserialize)]
struct RulesFile {
    rule: Vec<Rule>,
}

struct Rules {
    all: Vec<Rule>,
    /// Searches for the hints of all the rules in one pass.
    hints: Option<AhoCorasick>,
    /// For each hint, the index of its rule.
    rule_of_hint: Vec<usize>,
}

static RULES_TABLE: LazyLock<Rules> = LazyLock::new(|| {
    // A test checks that the file and its patterns are valid.
    let all = toml::from_str::<RulesFile>(RULES).unwrap_or_default().rule;
    let rule_of_hint =
        all.iter().enumerate().flat_map(|(index, rule)| rule.hints.iter().map(move |_| index)).collect();
    let hints =
        AhoCorasick::builder().ascii_case_insensitive(true).build(all.iter().flat_map(|rule| &rule.hints));
    Rules { hints: hints.ok(), all, rule_of_hint }
});

impl Rule {
    fn regex(&self) -> Option<&Regex> {
        self.compiled.get_or_init(|| RegexBuilder::new(&self.pattern).unicode(false).build().ok()).as_ref()
    }

    /// Whether a file that has one of the rule's hints or names is to be searched.
    fn applies_to(&self, path: &Path, content: &[u8]) -> bool {
        if let Some(text) = &self.unless
            && content.windows(text.len()).any(|part| part == text.as_bytes())
        {
            return false;
        }
        self.kind != Kind::Setting || holds_settings(path, content)
    }

    /// Adds each match that looks like a real secret to `found`.
    fn search(&self, content: &[u8], found: &mut Vec<SecretMatch>) {
        let Some(regex) = self.regex() else { return };
        for captures in regex.captures_iter(content) {
            let Some(secret) = captures.get(1).or(captures.get(0)) else { continue };
            let is_public = self.kind == Kind::Setting && is_named_as_public(&content[..secret.start()]);
            if is_real(self.kind, secret.as_bytes()) && !is_public {
                found.push(SecretMatch { kind: self.kind, range: secret.range() });
            }
        }
    }
}

/// Returns the secrets in `content`, which is the file at `path`, sorted by where they start. They may
/// overlap.
pub fn find(path: &Path, content: &[u8]) -> Vec<SecretMatch> {
    let mut found = Vec::new();
    let Some(hints) = &RULES_TABLE.hints else { return found };
    let mut is_hinted = vec![false; RULES_TABLE.all.len()];
    for hint in hints.find_overlapping_iter(content) {
        is_hinted[RULES_TABLE.rule_of_hint[hint.pattern()]] = true;
    }
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_ascii_lowercase();
    for (rule, is_hinted) in RULES_TABLE.all.iter().zip(is_hinted) {
        let is_triggered = is_hinted || rule.names.iter().any(|part| name.contains(part));
        if is_triggered && rule.applies_to(path, content) {
            rule.search(content, &mut found);
        }
    }
    found.sort_by_key(|secret| secret.range.start);
    found
}

/// Whether a file is text with settings or notes in it, and not ordinary source code.
pub fn holds_settings(path: &Path, content: &[u8]) -> bool {
    let is_one_of =
        |part: &[u8], list: &[&str]| list.iter().any(|word| part.eq_ignore_ascii_case(word.as_bytes()));
    let name = path.file_name().unwrap_or_default().as_encoded_bytes();
    let has_extension = path
        .extension()
        .is_none_or(|extension| is_one_of(extension.as_encoded_bytes(), &SETTINGS_EXTENSIONS));
    let has_word = name.split(|byte| b".-_".contains(byte)).any(|word| is_one_of(word, &SETTINGS_WORDS));
    (has_extension || has_word) && !content.contains(&0) && !crate::secrets::is_example(name)
}

/// Whether the text `before` a value ends with a name that only sounds like a secret's.
fn is_named_as_public(before: &[u8]) -> bool {
    const PUBLIC_NAMES: [&str; 5] =
        ["publickeytoken", "pagetoken", "nexttoken", "continuationtoken", "synctoken"];
    let end = &before[before.len().saturating_sub(32)..];
    let letters: Vec<u8> =
        end.iter().filter(|byte| byte.is_ascii_alphabetic()).map(u8::to_ascii_lowercase).collect();
    PUBLIC_NAMES.iter().any(|name| letters.ends_with(name.as_bytes()))
}

/// Whether a value looks like a real credential, and not like a placeholder, a word or a name.
fn is_real(kind: Kind, value: &[u8]) -> bool {
    const MIN_DISTINCT_CHARACTERS: usize = 8;
    const MAX_PASSWORD_LENGTH: usize = 600;
    if kind == Kind::Key {
        return true;
    }
    let lower = String::from_utf8_lossy(value).to_ascii_lowercase();
    let has_any = |words: &[&str]| words.iter().any(|word| lower.contains(word));
    let is_placeholder =
        has_any(&PLACEHOLDER_WORDS) || (kind != Kind::Token && has_any(&PASSWORD_PLACEHOLDER_WORDS));
    if is_placeholder || value.iter().collect::<BTreeSet<_>>().len() < MIN_DISTINCT_CHARACTERS {
        return false;
    }
    let is_version =
        lower.trim_start_matches(['^', '~']).splitn(3, '.').take(2).all(|part| part.parse::<u16>().is_ok());
    // A longer value is far more often a secret that has been encrypted.
    kind == Kind::Token || (value.len() <= MAX_PASSWORD_LENGTH && !is_version && looks_random(value))
}

/// Whether a value looks random. Words keep to one class of character for several letters on end, and random
/// text does not.
fn looks_random(value: &[u8]) -> bool {
    let class = |byte: &u8| (byte.is_ascii_digit(), byte.is_ascii_uppercase());
    let characters: Vec<&u8> = value.iter().filter(|byte| byte.is_ascii_alphanumeric()).collect();
    // A capital that starts a word is no sign of randomness.
    let is_change = |pair: &&[&u8]| {
        class(pair[0]) != class(pair[1]) && !(pair[0].is_ascii_uppercase() && pair[1].is_ascii_lowercase())
    };
    let changes = characters.windows(2).filter(is_change).count();
    changes >= 4 && changes * 5 >= characters.len()
}

/// Returns the content with [`PLACEHOLDER`] in the place of each secret. `secrets` must be sorted as [`find`]
/// returns them.
pub fn redact(content: &[u8], secrets: &[SecretMatch]) -> Vec<u8> {
    let mut redacted = Vec::with_capacity(content.len());
    let mut offset = 0;
    for SecretMatch { range, .. } in secrets {
        if range.start >= offset {
            redacted.extend(&content[offset..range.start]);
            redacted.extend(PLACEHOLDER);
        }
        offset = offset.max(range.end);
    }
    redacted.extend(&content[offset..]);
    redacted
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_rule_is_valid() {
        assert!(RULES_TABLE.hints.is_some() && RULES_TABLE.all.len() == RULES.matches("[[rule]]").count());
        for rule in &RULES_TABLE.all {
            assert!(rule.regex().is_some(), "{}", rule.pattern);
        }
    }

    #[test]
    fn a_token_that_two_rules_find_is_redacted_once() {
        let content = format!("a = 1\ntoken = \"ghp_{}\"\nb = 2\n", "q7Zr2Lm9Xw4T".repeat(3));
        let found = find(Path::new("a.toml"), content.as_bytes());
        assert_eq!(found.len(), 2);
        assert_eq!(redact(content.as_bytes(), &found), b"a = 1\ntoken = \"REDACTED\"\nb = 2\n");
    }
}
