//! Parses and matches the patterns of `--hide` and `--show`.

use std::fmt;
use std::path::Path;

use gabion_base::{Error, Result, text};
use glob::{MatchOptions, Pattern};

use crate::paths::Anchors;

/// How patterns are matched: case counts, and `*` matches a leading dot but no slash.
pub const MATCH_OPTIONS: MatchOptions = MatchOptions {
    case_sensitive: true,
    require_literal_separator: true,
    require_literal_leading_dot: false,
};

/// A glob pattern for files to hide or to show.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum HidePattern {
    /// A pattern with no slash, which matches a name at any depth of the workspace and of mounts.
    Name(Pattern),
    /// A pattern that is matched against the whole absolute path.
    Path(Pattern),
}

/// A value of `--hide` or `--show` as the user wrote it, kept so that one that matches nothing can be
/// reported.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PatternArgument {
    /// True for `--hide`, and false for `--show`.
    pub is_to_hide: bool,
    pub text: String,
    /// The patterns that the text stands for. See [`HidePattern::meanings`].
    pub meanings: Vec<HidePattern>,
}

impl HidePattern {
    /// Returns every pattern that `value` may stand for. A leading slash means the top of the project in a
    /// `.gitignore`, and the root of the machine elsewhere, so here it means both.
    pub fn meanings(value: &str, anchors: Anchors<'_>) -> Result<Vec<Self>> {
        let mut meanings = vec![Self::parse(value, anchors)?];
        if value.starts_with('/') {
            meanings.push(Self::parse(&format!(".{value}"), anchors)?);
        }
        Ok(meanings)
    }

    pub fn parse(value: &str, anchors: Anchors<'_>) -> Result<Self> {
        let invalid = |reason: &str| {
            Error::new(format!("`{}` is not a pattern to hide: {reason}", text::escape(value)))
                .fix("write a name such as '*.sqlite', or a path such as config/prod.yml or 'data/**/*.csv'")
        };
        let compile = |pattern: &str| Pattern::new(pattern).map_err(|error| invalid(error.msg));
        let trimmed = value.trim_end_matches('/');
        if matches!(trimmed, "" | "." | "..") {
            return Err(invalid("it names no file"));
        }
        if trimmed.starts_with('!') {
            return Err(invalid(
                "there is no negation, so reveal the file with --show, or put `./` before its name",
            ));
        }
        if trimmed.contains('{') && trimmed.contains(',') {
            return Err(invalid("braces are not expanded, so give each alternative by itself"));
        }
        if !trimmed.contains('/') && trimmed != "~" {
            return compile(trimmed).map(Self::Name);
        }
        // The directories that anchor a pattern are literal, even if their names hold `*` or `[`.
        let base = Pattern::escape(&anchors.base.to_string_lossy());
        let home = Pattern::escape(&anchors.home.to_string_lossy());
        let absolute = Anchors { base: Path::new(&base), home: Path::new(&home) }.resolve(trimmed);
        compile(&absolute.to_string_lossy()).map(Self::Path)
    }

    /// Whether the pattern matches an absolute path. A name that is not UTF-8 is matched with its stray bytes
    /// replaced.
    pub fn matches(&self, path: &Path) -> bool {
        match self {
            Self::Name(pattern) => {
                pattern.matches_with(&path.file_name().unwrap_or_default().to_string_lossy(), MATCH_OPTIONS)
            }
            Self::Path(pattern) => pattern.matches_with(&path.to_string_lossy(), MATCH_OPTIONS),
        }
    }

    /// Whether the pattern matches `path` or a directory above it.
    pub fn covers(&self, path: &Path) -> bool {
        path.ancestors().any(|ancestor| self.matches(ancestor))
    }
}

impl fmt::Display for HidePattern {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Name(pattern) | Self::Path(pattern)) = self;
        pattern.fmt(formatter)
    }
}
