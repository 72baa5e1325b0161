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
pub struct HidePattern {
    glob: Pattern,
    /// The pattern is matched against the whole absolute path. One with no slash matches a name at any depth of the
    /// workspace and of mounts instead.
    pub is_path: bool,
    /// The pattern ended in a slash, so it matches no file. It does match a link, which may lead to a directory.
    pub is_for_directories: bool,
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
        let is_for_directories = value.ends_with('/');
        if !trimmed.contains('/') && trimmed != "~" {
            return Ok(Self { glob: compile(trimmed)?, is_path: false, is_for_directories });
        }
        // The directories that anchor a pattern are literal, even if their names hold `*` or `[`.
        let base = Pattern::escape(&anchors.base.to_string_lossy());
        let home = Pattern::escape(&anchors.home.to_string_lossy());
        let absolute = Anchors { base: Path::new(&base), home: Path::new(&home) }.resolve(trimmed);
        Ok(Self { glob: compile(&absolute.to_string_lossy())?, is_path: true, is_for_directories })
    }

    /// Whether the pattern matches an absolute path. `is_file` says that this is known to be neither a directory nor a
    /// link. A name that is not UTF-8 is matched with its stray bytes replaced.
    pub fn matches(&self, path: &Path, is_file: bool) -> bool {
        if is_file && self.is_for_directories {
            return false;
        }
        let matched = if self.is_path { path.as_os_str() } else { path.file_name().unwrap_or_default() };
        self.glob.matches_with(&matched.to_string_lossy(), MATCH_OPTIONS)
    }

    /// Whether the pattern matches `path` or a directory above it.
    pub fn covers(&self, path: &Path, is_file: bool) -> bool {
        self.matches(path, is_file) || path.ancestors().skip(1).any(|above| self.matches(above, false))
    }
}

impl fmt::Display for HidePattern {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}{}", self.glob, if self.is_for_directories { "/" } else { "" })
    }
}
