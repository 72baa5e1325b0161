//! `.dockerignore`. Unlike git's, its patterns start at the top, and an exception works below an ignored directory.

use std::path::Path;

use gabion_base::{Error, Result, text};
use gabion_policy::paths::normalize;
use glob::{MatchOptions, Pattern};

const WITHIN_NAMES: MatchOptions = MatchOptions {
    case_sensitive: true,
    require_literal_separator: true,
    require_literal_leading_dot: false,
};

/// Each pattern with whether it ignores. The last that matches counts.
#[derive(Default)]
pub struct Ignore(Vec<(Pattern, bool)>);

/// Go's syntax, in which `**` may also be a part of a name.
pub(super) fn pattern(written: &str) -> Result<Pattern> {
    let mut translated = String::new();
    let mut rest = written.chars();
    while let Some(character) = rest.next() {
        match character {
            '\\' => translated += &Pattern::escape(&rest.next().unwrap_or('\\').to_string()),
            '^' if translated.ends_with('[') => translated.push('!'),
            _ => translated.push(character),
        }
    }
    let part = |part: &str| match part.strip_prefix("**") {
        Some("") => part.to_owned(),
        Some(rest) => format!("**/*{}", rest.trim_start_matches('*').replace("**", "*")),
        None => part.replace("**", "*"),
    };
    Pattern::new(&translated.split('/').map(part).collect::<Vec<_>>().join("/")).map_err(|_| {
        Error::new(format!("`{}` is not a pattern", text::escape(written)))
            .fix("close its [, or put \\ before it")
    })
}

pub(super) fn matches(pattern: &Pattern, path: &Path) -> bool {
    pattern.matches_with(&path.to_string_lossy(), WITHIN_NAMES)
}

impl Ignore {
    /// `name` stands for the file in errors.
    pub fn parse(source: &str, name: &str) -> Result<Self> {
        let lines =
            (1..).zip(source.lines()).filter(|(_, line)| !line.starts_with('#') && !line.trim().is_empty());
        let rule = |(number, line): (usize, &str)| {
            let (line, ignores) =
                line.trim().strip_prefix('!').map_or((line.trim(), true), |rest| (rest.trim(), false));
            let cleaned = normalize(&Path::new("/").join(line));
            Ok((
                pattern(&cleaned.to_string_lossy()[1..])
                    .map_err(|error| error.at(format!("{name}:{number}")))?,
                ignores,
            ))
        };
        lines.map(rule).collect::<Result<_>>().map(Self)
    }

    pub(super) fn covers(&self, path: &Path) -> bool {
        let applies = |pattern: &Pattern| {
            path.ancestors().any(|above| !above.as_os_str().is_empty() && matches(pattern, above))
        };
        self.0.iter().rfind(|(pattern, _)| applies(pattern)).is_some_and(|(_, ignores)| *ignores)
    }

    /// Whether an exception could be for something below a directory.
    pub(super) fn may_spare_below(&self, path: &Path) -> bool {
        self.0.iter().filter(|(_, ignores)| !ignores).any(|(pattern, _)| {
            let literal = pattern.as_str().split(['*', '?', '[']).next().unwrap_or_default();
            let path = format!("{}/", path.to_string_lossy());
            literal.starts_with(&path) || (literal != pattern.as_str() && path.starts_with(literal))
        })
    }
}
