//! The rules of `.dockerignore`. Unlike git's, its patterns start at the top, and an exception works even below an
//! ignored directory.

use std::path::Path;

use gabion_base::{Error, Result, text};
use gabion_policy::paths::normalize;
use glob::{MatchOptions, Pattern};

/// The characters that make a path a pattern.
pub(super) const WILDCARDS: [char; 3] = ['*', '?', '['];

/// A wildcard other than `**` does not match a slash.
const MATCH_OPTIONS: MatchOptions = MatchOptions {
    case_sensitive: true,
    require_literal_separator: true,
    require_literal_leading_dot: false,
};

/// The rules of one file. The last rule that matches a path counts.
#[derive(Default)]
pub struct Ignore {
    rules: Vec<IgnoreRule>,
}

struct IgnoreRule {
    pattern: Pattern,
    /// Whether the line starts with `!`.
    is_exception: bool,
}

/// Translates a pattern from Go's syntax into that of the `glob` crate.
pub(super) fn parse_pattern(text: &str) -> Result<Pattern> {
    let mut translated = String::new();
    let mut characters = text.chars();
    while let Some(character) = characters.next() {
        match character {
            '\\' => translated += &Pattern::escape(&characters.next().unwrap_or('\\').to_string()),
            '^' if translated.ends_with('[') => translated.push('!'),
            _ => translated.push(character),
        }
    }
    let parts: Vec<String> = translated.split('/').map(translate_double_stars).collect();
    Pattern::new(&parts.join("/")).map_err(|_| {
        Error::new(format!("`{}` is not a pattern", text::escape(text)))
            .fix("close its [, or put \\ before it")
    })
}

/// Docker takes `**` as a part of a name too, and the `glob` crate only between slashes.
fn translate_double_stars(part: &str) -> String {
    match part.strip_prefix("**") {
        Some("") => part.to_owned(),
        Some(rest) => format!("**/*{}", rest.trim_start_matches('*').replace("**", "*")),
        None => part.replace("**", "*"),
    }
}

pub(super) fn matches(pattern: &Pattern, path: &Path) -> bool {
    pattern.matches_with(&path.to_string_lossy(), MATCH_OPTIONS)
}

impl IgnoreRule {
    fn parse(line: &str) -> Result<Self> {
        let line = line.trim();
        let is_exception = line.starts_with('!');
        let path = line.strip_prefix('!').unwrap_or(line).trim();
        let absolute = normalize(&Path::new("/").join(path));
        Ok(Self { pattern: parse_pattern(&absolute.to_string_lossy()[1..])?, is_exception })
    }

    /// Whether the rule matches the path, or a directory above it.
    fn applies_to(&self, path: &Path) -> bool {
        path.ancestors().any(|ancestor| !ancestor.as_os_str().is_empty() && matches(&self.pattern, ancestor))
    }

    /// Whether the rule could match something below a directory, going by the text before its first wildcard.
    fn may_match_below(&self, directory: &Path) -> bool {
        let pattern = self.pattern.as_str();
        let literal_start = pattern.split(WILDCARDS).next().unwrap_or_default();
        let has_wildcard = literal_start != pattern;
        let directory = format!("{}/", directory.to_string_lossy());
        literal_start.starts_with(&directory) || (has_wildcard && directory.starts_with(literal_start))
    }
}

impl Ignore {
    /// Parses the text of a file. `name` stands for the file in errors.
    pub fn parse(source: &str, name: &str) -> Result<Self> {
        let mut rules = Vec::new();
        for (number, line) in (1_usize..).zip(source.lines()) {
            if !line.starts_with('#') && !line.trim().is_empty() {
                rules.push(IgnoreRule::parse(line).map_err(|error| error.at(format!("{name}:{number}")))?);
            }
        }
        Ok(Self { rules })
    }

    /// Whether the path is ignored.
    pub(super) fn covers(&self, path: &Path) -> bool {
        self.rules.iter().rfind(|rule| rule.applies_to(path)).is_some_and(|rule| !rule.is_exception)
    }

    /// Whether an exception could apply to something below a directory.
    pub(super) fn may_have_exception_below(&self, directory: &Path) -> bool {
        self.rules.iter().any(|rule| rule.is_exception && rule.may_match_below(directory))
    }
}
