//! Parses and matches the paths of requests.
//!
//! Servers differ in how they read `%2f`, case, `;` and empty segments. So an allow rule has to match a path
//! in every reading, and a deny rule in any one.

use std::fmt;

use percent_encoding::percent_decode;

const MAX_SEGMENTS: usize = 256;

/// A request's path as it was sent. It starts with a slash, and no reading of it climbs out of a directory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RequestPath(String);

/// A pattern for paths, in which `*` matches a part of a segment, and `**` any number of segments.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Pattern(pub RequestPath);

/// Whether a match is for an allow rule, and so strict, or for a deny rule, and so loose.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum MatchMode {
    Allowing,
    Denying,
}

type Segments = Vec<Vec<u8>>;

fn decode(bytes: &[u8]) -> Vec<u8> {
    percent_decode(bytes).collect()
}

/// Returns what is left of a segment for a server that ignores parameters.
fn without_parameters(segment: &[u8]) -> &[u8] {
    segment.split(|byte| b";?#".contains(byte)).next().unwrap_or(segment)
}

/// Returns the segments as a server sees them that ignores case, surrounding spaces and empty segments.
fn loosen(segments: Segments) -> Segments {
    let trimmed = segments.iter().map(|segment| segment.trim_ascii().to_ascii_lowercase());
    trimmed.filter(|segment| !segment.is_empty()).collect()
}

/// Returns `path` without its last segments, if those are `ending`, in which a star matches any segment.
fn strip_ending<'a>(mut path: &'a str, ending: &[&str]) -> Option<&'a str> {
    for expected in ending.iter().rev() {
        let (rest, last) = path.rsplit_once('/')?;
        if *expected != last && *expected != "*" {
            return None;
        }
        path = rest;
    }
    Some(path)
}

impl RequestPath {
    /// Checks a path. The error says what about it is malformed or ambiguous.
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        if !text.starts_with('/') || text.contains(['\\', '?', '#']) || text.contains(char::is_whitespace) {
            return Err("its path does not start with a slash, or has a space, `\\`, `?` or `#`");
        }
        let is_escape =
            |rest: &str| rest.as_bytes().get(..2).is_some_and(|two| two.iter().all(u8::is_ascii_hexdigit));
        if !text.split('%').skip(1).all(is_escape) {
            return Err("its path has a `%` that starts no escape");
        }
        let decoded = decode(&decode(text.as_bytes()));
        let segments = || decoded.split(|byte| b"/\\".contains(byte));
        if decoded.iter().any(u8::is_ascii_control) {
            return Err("its path has a control character");
        }
        if segments().any(|segment| matches!(without_parameters(segment).trim_ascii(), b"." | b"..")) {
            return Err("its path has a `.` or `..` segment");
        }
        if segments().count() > MAX_SEGMENTS {
            return Err("its path has over 256 segments");
        }
        Ok(Self(text.to_owned()))
    }

    /// Returns the segments as four kinds of server would see them: with `%2f` as a part of its segment or as
    /// a slash, and each with parameters or without.
    fn readings(&self, mode: MatchMode) -> [Segments; 4] {
        let bytes = &self.0.as_bytes()[1..];
        let split_first: Segments = bytes.split(|byte| *byte == b'/').map(decode).collect();
        let decoded_first: Segments =
            decode(&decode(bytes)).split(|byte| b"/\\".contains(byte)).map(Vec::from).collect();
        let bare = |segments: &Segments| {
            segments.iter().map(|segment| without_parameters(segment).to_vec()).collect()
        };
        let readings = [bare(&split_first), bare(&decoded_first), split_first, decoded_first];
        match mode {
            MatchMode::Allowing => readings,
            MatchMode::Denying => readings.map(loosen),
        }
    }

    /// Returns the repository that comes before the segments `ending`, for each reading of the path that ends
    /// so. A star in `ending` matches any segment.
    pub(super) fn repositories_before(&self, ending: &[&str], mode: MatchMode) -> Vec<Self> {
        let paths: Vec<String> = match mode {
            MatchMode::Allowing => vec![self.0.clone()],
            MatchMode::Denying => {
                let join =
                    |segments: Segments| format!("/{}", String::from_utf8_lossy(&segments.join(&b'/')));
                self.readings(mode).map(join).into()
            }
        };
        paths.iter().filter_map(|path| strip_ending(path, ending)).map(Self::repository).collect()
    }

    /// Normalizes a repository's path, by dropping `.git` and trailing slashes.
    pub(super) fn repository(path: &str) -> Self {
        let path = path.trim_end_matches('/');
        let path = path.strip_suffix(".git").unwrap_or(path).trim_end_matches('/');
        Self(if path.is_empty() { "/" } else { path }.to_owned())
    }
}

impl Pattern {
    /// Whether the pattern matches every reading of `path`, for an allow rule, or any reading, for a deny
    /// rule.
    pub fn matches(&self, path: &RequestPath, mode: MatchMode) -> bool {
        let mut readings = self.0.readings(mode).into_iter().zip(path.readings(mode));
        match mode {
            MatchMode::Allowing => readings.all(|(pattern, path)| match_segments(&pattern, &path)),
            MatchMode::Denying => readings.any(|(pattern, path)| {
                // Denying a path also denies what is below it.
                let with_descendants = [pattern, vec![b"**".to_vec()]].concat();
                match_segments(&with_descendants, &path)
            }),
        }
    }
}

fn match_segments(pattern: &Segments, path: &Segments) -> bool {
    // A `*` does not match an empty segment.
    let matches_segment = |pattern: &Vec<u8>, segment: &Vec<u8>| {
        pattern.is_empty() == segment.is_empty() && wildcard(pattern, segment)
    };
    match_with_stars(pattern, path, |segment| segment == b"**", matches_segment)
}

/// Whether `text` matches a pattern in which `*` stands for any run of bytes.
pub(super) fn wildcard(pattern: &[u8], text: &[u8]) -> bool {
    match_with_stars(pattern, text, |byte| *byte == b'*', |expected, byte| expected == byte)
}

/// Matches a pattern in which a star stands for any run of items. After a mismatch only the latest star is
/// stretched, so the time is at most quadratic.
fn match_with_stars<T>(
    pattern: &[T],
    items: &[T],
    is_star: impl Fn(&T) -> bool,
    is_same: impl Fn(&T, &T) -> bool,
) -> bool {
    let mut pattern_index = 0;
    let mut item_index = 0;
    // Where to resume in the pattern and in the items, if the latest star takes one more item.
    let mut retry = None;
    while let Some(item) = items.get(item_index) {
        match pattern.get(pattern_index) {
            Some(next) if is_star(next) => {
                pattern_index += 1;
                retry = Some((pattern_index, item_index + 1));
            }
            Some(next) if is_same(next, item) => {
                pattern_index += 1;
                item_index += 1;
            }
            _ => {
                let Some((after_star, next_item)) = retry else { return false };
                pattern_index = after_star;
                item_index = next_item;
                retry = Some((after_star, next_item + 1));
            }
        }
    }
    pattern[pattern_index..].iter().all(is_star)
}

impl fmt::Display for RequestPath {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}
