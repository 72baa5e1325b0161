//! The path of a request. Servers differ over `%2f`, case, `;` and empty segments, so a rule allows only what
//! it matches in every reading, and denies what it matches in any.

use std::fmt;

use percent_encoding::percent_decode;

const MOST_SEGMENTS: usize = 256;

/// As it was sent. It starts with a slash, and no reading of it climbs out of a directory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RequestPath(String);

/// `*` stands for a part of a segment, and `**` for any number of segments.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Pattern(pub RequestPath);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stance {
    Allowing,
    Denying,
}

type Segments = Vec<Vec<u8>>;

fn decode(bytes: &[u8]) -> Vec<u8> {
    percent_decode(bytes).collect()
}

/// What is left of a segment for a server that ignores parameters.
fn cut(segment: &[u8]) -> &[u8] {
    segment.split(|byte| b";?#".contains(byte)).next().unwrap_or(segment)
}

impl RequestPath {
    /// The error says what is ambiguous.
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
        if segments().any(|segment| matches!(cut(segment).trim_ascii(), b"." | b"..")) {
            return Err("its path has a `.` or `..` segment");
        }
        if segments().count() > MOST_SEGMENTS {
            return Err("its path has over 256 segments");
        }
        Ok(Self(text.to_owned()))
    }

    /// With `%2f` as a part of its segment and as a slash, each with its parameters and without.
    fn readings(&self, stance: Stance) -> [Segments; 4] {
        let bytes = &self.0.as_bytes()[1..];
        let within: Segments = bytes.split(|byte| *byte == b'/').map(decode).collect();
        let between = decode(&decode(bytes)).split(|byte| b"/\\".contains(byte)).map(Vec::from).collect();
        let bare = |segments: &Segments| segments.iter().map(|segment| cut(segment).to_vec()).collect();
        [bare(&within), bare(&between), within, between].map(|segments: Segments| match stance {
            Stance::Allowing => segments,
            Stance::Denying => {
                let loose = segments.iter().map(|segment| segment.trim_ascii().to_ascii_lowercase());
                loose.filter(|rest| !rest.is_empty()).collect()
            }
        })
    }

    /// What comes before `ending`, without any `.git`. A star in there stands for a segment.
    pub(super) fn repositories_before(&self, ending: &[&str], stance: Stance) -> Vec<Self> {
        let whole: Vec<String> = match stance {
            Stance::Allowing => vec![self.0.clone()],
            Stance::Denying => {
                let join =
                    |segments: Segments| format!("/{}", String::from_utf8_lossy(&segments.join(&b'/')));
                self.readings(stance).map(join).into()
            }
        };
        let before = |path: &String| {
            let rest = ending.iter().try_rfold(path.as_str(), |rest, wanted| {
                rest.rsplit_once('/')
                    .filter(|(_, last)| wanted == last || *wanted == "*")
                    .map(|(rest, _)| rest)
            });
            rest.map(Self::repository)
        };
        whole.iter().filter_map(before).collect()
    }

    pub(super) fn repository(path: &str) -> Self {
        let path = path.trim_end_matches('/');
        let path = path.strip_suffix(".git").unwrap_or(path).trim_end_matches('/');
        Self(if path.is_empty() { "/" } else { path }.to_owned())
    }
}

impl Pattern {
    pub fn matches(&self, path: &RequestPath, stance: Stance) -> bool {
        let pairs = self.0.readings(stance).into_iter().zip(path.readings(stance));
        let mut verdicts = pairs.map(|(mut wanted, found)| {
            // Denying a path denies what is below it.
            wanted.extend((stance == Stance::Denying).then(|| b"**".to_vec()));
            let is_same = |wanted: &Vec<u8>, found: &Vec<u8>| {
                wanted.is_empty() == found.is_empty() && wildcard(wanted, found)
            };
            with_stars(&wanted, &found, |segment| segment == b"**", is_same)
        });
        if stance == Stance::Allowing {
            verdicts.all(|is_match| is_match)
        } else {
            verdicts.any(|is_match| is_match)
        }
    }
}

pub(super) fn wildcard(pattern: &[u8], text: &[u8]) -> bool {
    with_stars(pattern, text, |byte| *byte == b'*', |wanted, found| wanted == found)
}

/// A star stands for any run of items. Only the latest is ever stretched, so the time is at most quadratic.
fn with_stars<T>(
    pattern: &[T],
    items: &[T],
    is_star: impl Fn(&T) -> bool,
    is_same: impl Fn(&T, &T) -> bool,
) -> bool {
    let (mut wanted, mut found, mut retry) = (0, 0, None);
    while let Some(item) = items.get(found) {
        (wanted, found, retry) = match (pattern.get(wanted), retry) {
            (Some(next), _) if is_star(next) => (wanted + 1, found, Some((wanted + 1, found + 1))),
            (Some(next), _) if is_same(next, item) => (wanted + 1, found + 1, retry),
            (_, Some((wanted, found))) => (wanted, found, Some((wanted, found + 1))),
            (_, None) => return false,
        };
    }
    pattern[wanted..].iter().all(is_star)
}

impl fmt::Display for RequestPath {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}
